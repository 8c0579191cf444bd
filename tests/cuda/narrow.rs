//! Weights in bf16 and f16, and restores that convert on the GPU, against the CPU and PyTorch.

use crate::embedder::Embedder;
use crate::{common::*, harness::*, networks::*};
use half::{bf16, f16};
use steadygraph::{Binding, DType, ErrorKind, Graph, Model, Options, Tensor, TensorView};
use steadygraph::{checkpoint, nn, onnx, shape};

const STORED: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

fn width(dtype: DType) -> usize {
    as_type(dtype, &filled(0.0, &[1])).view().as_bytes().unwrap().len()
}

fn on_both(graph: &Graph, options: Options) -> [Model; 2] {
    let on_gpu = options.clone().device(steadygraph::Device::Cuda(0));
    [on_gpu, options].map(|options| Model::new(graph, options).unwrap())
}

/// PyTorch's outputs come from unrounded weights, so they differ by some roundings of that type.
fn check_fixtures(exports: &[&str]) {
    let types = [(DType::BF16, bf16::EPSILON.to_f32()), (DType::F16, f16::EPSILON.to_f32())];
    for (export, (dtype, epsilon)) in exports.iter().flat_map(|it| types.map(|each| (it, each))) {
        let path = std::path::Path::new("tests/fixtures").join(export);
        let file = |name: &str| path.with_file_name(format!("{name}.safetensors"));
        let (graph, inputs) = (onnx::load(&path).unwrap(), read(file("input")));
        let [warm, cpu] = on_both(&graph, Options::default().dtype(dtype));
        let (mut session, subject) = (warm.session().unwrap(), format!("{export} in {dtype}"));
        let [_, _, outputs] = ["a", "b", "b"].map(|weights| {
            [&warm, &cpu].iter().for_each(|model| _ = model.restore(file(weights)).unwrap());
            let outputs = run_in(&mut session, &inputs);
            let by_pytorch = read(file(&format!("{weights}.out")));
            assert_all_close(&outputs, &by_pytorch, 4.0 * epsilon, &subject);
            assert_all_close(&outputs, &run(&cpu, &inputs), 2e-5, &subject);
            outputs
        });
        let rounded = warm.snapshot().unwrap().weights().unwrap();
        assert!(rounded == cpu.weights().unwrap(), "{subject}");
        assert!(rounded.values().any(|weight| weight.dtype() == dtype), "{subject}");

        let cold = Model::new(&graph, on_gpu().dtype(dtype).restore_policy(POLICIES[1])).unwrap();
        cold.restore(file("b")).unwrap();
        assert!(run(&cold, &inputs) == outputs, "{subject}: warm differs from cold");
        let wide = gpu_model(&graph);
        let rules = rounded.keys().fold(Binding::new(), |rules, name| rules.allow_infinite(name));
        wide.assign_with(&rounded, &rules).unwrap();
        assert!(run(&wide, &inputs) == outputs, "{subject} differs from f32 with those weights");
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn policies_and_cnns_match_the_cpu_and_pytorch() {
    if is_alone() {
        check_fixtures(&[
            "policies/mlp/dynamo.onnx",
            "policies/taxi/dynamo.onnx",
            "models/resnet/sg.onnx",
        ]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn recurrent_networks_and_transformers_match_the_cpu_and_pytorch() {
    if is_alone() {
        check_fixtures(&[
            "models/lstm/sg.onnx",
            "models/gru/sg.onnx",
            "models/transformer_encoder/sg.onnx",
            "models/gpt2/sg.onnx",
            "models/llama/sg.onnx",
        ]);
    }
}

/// It has each way of storing a weight, in sizes that fill no vector and in several pieces.
fn every_layout() -> Graph {
    sealed(|g| {
        let ids = g.input("ids", DType::I64, shape![3])?;
        let pixels = nn::Embedding::new(g, "table", 3701, 18)?.forward(g, ids)?;
        let pixels = g.reshape(pixels, shape![3, 2, 3, 3])?;
        let y = nn::Conv::new(g, "conv", 2, 67, &[3, 3], Default::default())?.forward(g, pixels)?;
        let y = g.reshape(y, shape![3, 67])?;
        let (y, by_rows) = (layers(g, y, &[67, 1001, 132])?, random(0, &[132, 531]));
        let by_rows = g.variable("by_rows", by_rows)?;
        let y = g.matmul(y, by_rows)?;
        g.entry("main", &[ids], &[("y", y)])
    })
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_type_from_every_source_is_stored_as_on_the_cpu() {
    if !is_alone() {
        return;
    }
    let (embedder, graph, folder) = (Embedder::on(0), every_layout(), tempfile::tempdir().unwrap());
    let (path, inputs) = (folder.path().join("w.safetensors"), indices(&[0, 3700, 1900]));
    let inputs = [("ids".into(), inputs)].into();
    for (stored, policy) in STORED.into_iter().zip(POLICIES.into_iter().cycle()) {
        let options = Options::default().dtype(stored).restore_policy(policy).threads(3);
        let [gpu, cpu] = on_both(&graph, options);
        for (seed, given) in (0..).step_by(3).zip(FLOATS) {
            let [filed, on_host, on_device] =
                [0, 1, 2].map(|at| all_as(given, &random_weights(seed + at, &graph)));
            let subject = format!("{given} stored as {stored}");
            let assert_holds = |tensors: &Tensors, rules: &Binding| {
                cpu.assign_with(tensors, rules).unwrap();
                assert!(gpu.weights().unwrap() == cpu.weights().unwrap(), "{subject}");
            };
            checkpoint::write(&path, &filed).unwrap();
            gpu.restore(&path).unwrap();
            assert_holds(&filed, &Binding::new());
            gpu.assign(embedder.upload_all(&on_device)).unwrap();
            assert_holds(&on_device, &Binding::new());
            let part = Binding::new().only("fc1").only("table");
            gpu.assign_with(&on_host, &part).unwrap();
            assert_holds(&on_host, &part);
            assert_all_close(&run(&gpu, &inputs), &run(&cpu, &inputs), 2e-5, &subject);
        }
    }
}

/// PyTorch's parameters may be views into one flat buffer.
#[test]
#[ignore = "needs a GPU or the stand-in driver"]
#[allow(unsafe_code)]
fn a_tensor_on_the_device_need_not_be_aligned() {
    if !is_alone() {
        return;
    }
    let (embedder, only) = (Embedder::on(0), Binding::new().only("fc0.weight"));
    let [gpu, cpu] = on_both(&mlp(&[8, 8]), Options::default().dtype(DType::BF16));
    for (seed, dtype) in (0..).zip(FLOATS) {
        let flat = embedder.upload(&as_type(dtype, &random(seed, &[65])));
        let address = flat.cuda_address().unwrap() + width(dtype) as u64;
        // SAFETY: these are the last 64 elements of a tensor that the embedder keeps.
        let view = unsafe { TensorView::on_cuda(0, address, dtype, &[8, 8]) }.unwrap();
        gpu.assign_with([("fc0.weight", view.clone())], &only).unwrap();
        cpu.assign_with([("fc0.weight", &view.to_tensor().unwrap())], &only).unwrap();
        assert!(gpu.weights().unwrap() == cpu.weights().unwrap(), "{dtype}");
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_narrow_value_and_every_tie_is_rounded_as_on_the_cpu() {
    if !is_alone() {
        return;
    }
    let graph = sealed(|g| {
        let rows = g.input("rows", DType::I64, shape![4])?;
        let table = g.variable("table", filled(0.0, &[4, 1 << 16]))?;
        let values = g.gather(table, rows, 0)?;
        g.entry("main", &[rows], &[("values", values)])
    });
    let inputs = [("rows".into(), indices(&[0, 1, 2, 3]))].into();
    let widen: [fn(u16) -> f32; 2] =
        [|bits| bf16::from_bits(bits).to_f32(), |bits| f16::from_bits(bits).to_f32()];
    for (stored, widen) in [DType::BF16, DType::F16].into_iter().zip(widen) {
        let values = (0..=u16::MAX).flat_map(|bits| {
            let (own, next) = (widen(bits), widen(bits.wrapping_add(1)));
            let tie = ((f64::from(own) + f64::from(next)) / 2.0) as f32;
            let values = [own, tie.next_down(), tie, tie.next_up()];
            if tie.is_finite() { values } else { [if own.is_nan() { 0.0 } else { own }; 4] }
        });
        let table = Tensor::new(&Vec::from_iter(values), &[4, 1 << 16]).unwrap();
        let [gpu, cpu] = on_both(&graph, Options::default().dtype(stored));
        for model in [&gpu, &cpu] {
            let rules = Binding::new().allow_infinite("table");
            model.assign_with([("table", &table)], &rules).unwrap();
        }
        assert!(gpu.weights().unwrap() == cpu.weights().unwrap(), "{stored}");
        assert!(run(&gpu, &inputs) == run(&cpu, &inputs), "{stored}");
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn values_are_refused_as_on_the_cpu_and_in_the_same_words() {
    if !is_alone() {
        return;
    }
    let bf16_overflow = f32::from_bits(0x7f7f_8000);
    let edges = [65520.0, bf16_overflow].into_iter().flat_map(|x: f32| [x.next_down(), -x]);
    let singles = edges.chain([f32::MAX, f32::NAN, f32::NEG_INFINITY]).map(f64::from);
    let values = Vec::from_iter(singles.chain([1e39]));
    let (embedder, graph, mut refusals) = (Embedder::on(0), mlp(&[5, 8, 8]), 0);
    for (stored, policy) in STORED.into_iter().zip(POLICIES.into_iter().cycle()) {
        let [gpu, cpu] = on_both(&graph, Options::default().dtype(stored).restore_policy(policy));
        for (at, (given, &value)) in
            FLOATS.into_iter().flat_map(|it| [it; 8]).zip(values.iter().cycle()).enumerate()
        {
            // One matrix is read an element at a time, and the other a vector at a time.
            for (name, shape) in [("fc0.weight", [8, 5]), ("fc1.weight", [8, 8])] {
                let mut elements = vec![0.5; shape[0] * shape[1]];
                elements[39 - at] = value;
                let mut tensors = random_weights(at as u64, &graph);
                tensors
                    .insert(name.into(), as_type(given, &Tensor::new(&elements, &shape).unwrap()));
                for rules in [Binding::new(), Binding::new().allow_infinite(name)] {
                    let wanted = cpu.assign_with(&tensors, &rules).err();
                    let on_device = gpu.assign_with(embedder.upload_all(&tensors), &rules);
                    for got in [on_device, gpu.assign_with(&tensors, &rules)] {
                        let [got, wanted] = [got.err(), wanted.clone()]
                            .map(|cause| cause.map(|cause| (cause.kind(), cause.to_string())));
                        assert_eq!(got, wanted, "{value} as {given}, stored as {stored}");
                    }
                    assert!(gpu.weights().unwrap() == cpu.weights().unwrap());
                    refusals += usize::from(wanted.is_some());
                }
            }
        }
        let mut bad = random_weights(0, &graph);
        bad.values_mut().for_each(|tensor| *tensor = filled(f32::NAN, tensor.shape()));
        let first = cpu.assign(&bad).unwrap_err().to_string();
        assert_refused(gpu.assign(embedder.upload_all(&bad)), ErrorKind::NonFinite, &[&first]);
    }
    assert!((100..300).contains(&refusals), "{refusals} of 384 were refused");
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_tied_embedding_is_stored_once_and_the_estimate_is_the_peak() {
    const ROWS: usize = 4099;
    const COLUMNS: usize = 72;
    if !is_alone() {
        return;
    }
    let graph = sealed(|g| {
        let ids = g.input("ids", DType::I64, shape!["batch"])?;
        let table = g.variable("table", random(0, &[ROWS, COLUMNS]))?;
        let (rows, head) = (g.gather(table, ids, 0)?, g.transpose(table, &[1, 0])?);
        let logits = g.matmul(rows, head)?;
        g.entry("main", &[ids], &[("rows", rows), ("logits", logits)])
    });
    let (inputs, weights) =
        ([("ids".into(), indices(&[5, -1, 0]))].into(), random_weights(1, &graph));
    for dtype in STORED {
        let [gpu, cpu] = on_both(&graph, Options::default().dtype(dtype));
        [&gpu, &cpu].iter().for_each(|model| _ = model.assign(&weights).unwrap());
        let (outputs, wanted) = (run(&gpu, &inputs), run(&cpu, &inputs));
        assert!(outputs["rows"] == wanted["rows"], "{dtype}");
        assert_all_close(&outputs, &wanted, 2e-5, "the tied model");

        let estimate = Model::estimate(&graph, &on_gpu().dtype(dtype), &[("batch", 3)]).unwrap();
        let once = ROWS * COLUMNS * width(dtype);
        assert!((once..once + 8192).contains(&estimate.standby_bytes), "{estimate:?}");
        assert_eq!(gpu.memory().peak_bytes, estimate.total_bytes);
        let outside = step(&mut gpu.session().unwrap(), &[indices(&[ROWS as i64]).view()]);
        assert_refused(outside, ErrorKind::InvalidInput, &["4099"]);
    }
}

/// These files have tensors that are strided or compressed, and integers among their floats.
#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn tensors_that_are_streamed_arrive_as_pytorch_and_numpy_saved_them() {
    if !is_alone() {
        return;
    }
    for name in ["layouts.pth", "layouts_z.npz", "plain_z.npz", "sharded_bin"] {
        let saved = expected(name);
        let [gpu, cpu] = [on_gpu(), Options::default()].map(|options| holder(&saved, options));
        gpu.restore(format_fixture(name)).unwrap();
        cpu.assign(&saved).unwrap();
        assert!(gpu.weights().unwrap() == cpu.weights().unwrap(), "{name}");
    }
}
