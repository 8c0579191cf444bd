//! Restores on several threads: the same bits as on one, and no trace of a failure in any of them.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod common;
#[path = "common/failing_reads.rs"]
mod failing_reads;

use common::*;
use failing_reads::{READS_BY_WORKERS, READS_LEFT};
use half::{bf16, f16};
use std::sync::atomic::Ordering::SeqCst;
use steadygraph::memory::{CountingAllocator, HeapUsage, ProcessUsage};
use steadygraph::{DType, ErrorKind, Graph, GraphBuilder, Model, Options, RestorePolicy, Tensor};
use steadygraph::{Publisher, checkpoint, shape};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

const SIDE: usize = 1024;
const TYPES: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// A tied embedding, a matrix that is packed by rows, and a bias.
fn layers() -> Graph {
    let mut g = GraphBuilder::new();
    let ids = g.input("ids", DType::I64, shape!["batch"]).unwrap();
    let [table, mix] = [("table", 3 * SIDE + 1), ("mix", SIDE)]
        .map(|(name, rows)| g.variable(name, filled(0.0, &[rows, SIDE])).unwrap());
    let bias = g.variable("bias", filled(0.0, &[SIDE])).unwrap();
    let hidden = g.gather(table, ids, 0).and_then(|rows| g.matmul(rows, mix)).unwrap();
    let (hidden, head) = (g.add(hidden, bias).unwrap(), g.transpose(table, &[1, 0]).unwrap());
    let logits = g.matmul(hidden, head).unwrap();
    g.entry("main", &[ids], &[("logits", logits)]).unwrap();
    g.seal().unwrap()
}

fn values(seed: u64) -> Vec<(String, Vec<usize>, Vec<f32>)> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let shapes =
        [("bias", vec![SIDE]), ("mix", vec![SIDE; 2]), ("table", vec![3 * SIDE + 1, SIDE])];
    let random = |(name, shape): (&str, Vec<usize>)| {
        let values = (0..shape.iter().product()).map(|_: usize| rng.f32() - 0.5).collect();
        (name.into(), shape, values)
    };
    shapes.into_iter().map(random).collect()
}

fn tensors(values: &[(String, Vec<usize>, Vec<f32>)], dtype: DType) -> Tensors {
    let tensor = |shape: &[usize], values: &[f32]| match dtype {
        DType::BF16 => {
            Tensor::new(&Vec::from_iter(values.iter().map(|&x| bf16::from_f32(x))), shape)
        }
        DType::F16 => Tensor::new(&Vec::from_iter(values.iter().map(|&x| f16::from_f32(x))), shape),
        _ => Tensor::new(values, shape),
    };
    values
        .iter()
        .map(|(name, shape, values)| (name.clone(), tensor(shape, values).unwrap()))
        .collect()
}

fn logits(model: &Model) -> Tensors {
    let ids = Tensor::new(&[0i64, 77, 3 * SIDE as i64], &[3]).unwrap();
    run(model, &[("ids".into(), ids)].into())
}

#[test]
fn the_threads_change_no_bit_and_a_tied_embedding_is_stored_once() {
    let (folder, graph, values) = (tempfile::tempdir().unwrap(), layers(), values(1));
    let path = folder.path().join("weights.safetensors");
    checkpoint::write(&path, &tensors(&values, DType::F32)).unwrap();
    for dtype in TYPES {
        let rounded = tensors(&values, dtype);
        let [alone, shared] = [1, 5].map(|threads| {
            let options = Options::default().dtype(dtype).threads(threads);
            let model = Model::new(&graph, options.clone()).unwrap();
            let report = model.restore(&path).unwrap();
            assert_eq!(report.converted().count(), if dtype == DType::F32 { 0 } else { 2 });
            let weights = model.weights().unwrap();
            assert!(["table", "mix"].iter().all(|&name| weights[name] == rounded[name]));

            let estimate = Model::estimate(&graph, &options, &[("batch", 3)]).unwrap();
            let file_bytes: usize =
                weights.values().map(|it| it.view().as_bytes().unwrap().len()).sum();
            assert!((file_bytes..file_bytes * 21 / 20).contains(&estimate.standby_bytes));
            let outputs = logits(&model);
            assert_eq!(model.memory().peak_bytes, estimate.total_bytes);
            assert_eq!(model.assign(&rounded).unwrap().converted().count(), 0);
            outputs
        });
        assert!(alone == shared, "{dtype}");
    }
}

#[test]
fn a_failure_at_any_piece_leaves_the_old_version_and_nothing_else() {
    if !has_its_own_process() {
        return;
    }
    let (folder, new) = (tempfile::tempdir().unwrap(), tensors(&values(2), DType::BF16));
    let path = folder.path().join("weights.safetensors");
    checkpoint::write(&path, &new).unwrap();
    let file = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
        let options = Options::default().dtype(DType::BF16).threads(4).restore_policy(policy);
        let model = Model::new(&layers(), options).unwrap();
        model.restore(&path).unwrap();
        model.assign(&tensors(&values(1), DType::BF16)).unwrap();
        let (served, version) = (logits(&model), model.version());
        let held = || {
            let ProcessUsage { threads, descriptors, .. } = ProcessUsage::now().unwrap();
            (HeapUsage::now().live_bytes, model.memory().committed_bytes, threads, descriptors)
        };
        let before = held();

        for at in (4096..file.metadata().unwrap().len()).step_by(255_001) {
            use std::os::unix::fs::FileExt;
            let mut byte = [0];
            file.read_exact_at(&mut byte, at).unwrap();
            file.write_all_at(&[byte[0] ^ 1], at).unwrap();
            assert_refused(model.restore(&path), ErrorKind::Corrupt, &["fails its checksum"]);
            file.write_all_at(&byte, at).unwrap();
        }
        let mut failures = 0;
        loop {
            assert_eq!((model.version(), held()), (version, before));
            assert!(failures % 16 != 0 || logits(&model) == served);
            READS_LEFT.store(failures, SeqCst);
            let Err(cause) = model.restore(&path) else { break };
            assert_eq!(cause.kind(), ErrorKind::Io, "{cause}");
            failures += 1;
        }
        READS_LEFT.store(-1, SeqCst);
        assert!(failures > 20 && model.weights().unwrap()["table"] == new["table"]);
    }
    assert!(READS_BY_WORKERS.load(SeqCst) > 0, "only the caller has read");
}

#[test]
fn the_first_bad_value_is_named_whichever_thread_finds_one() {
    let model = Model::new(&layers(), Options::default().dtype(DType::F16).threads(4)).unwrap();
    let good = values(3);
    model.assign(&tensors(&good, DType::F32)).unwrap();
    let served = logits(&model);
    let faults = [(f32::NAN, "NaN"), (f32::NEG_INFINITY, "allow_infinite"), (65520.0, "overflows")];
    for (position, (value, word)) in (0..SIDE * SIDE).step_by(131_071).zip(faults.iter().cycle()) {
        let mut bad = good.clone();
        bad[1].2[position..].fill(*value);
        bad[2].2[0] = f32::NAN;
        let words = ["`mix`", word, &format!("position {position}")];
        assert_refused(model.assign(&tensors(&bad, DType::F32)), ErrorKind::NonFinite, &words);
    }
    assert!(logits(&model) == served);

    // Allowing infinities does not allow a finite value to become one.
    let (mut edge, binding) = (good, steadygraph::Binding::new().allow_infinite("mix"));
    edge[1].2[..2].copy_from_slice(&[65519.0, f32::INFINITY]);
    model.assign_with(&tensors(&edge, DType::F32), &binding).unwrap();
    (edge[1].2[0], edge[1].2[5]) = (65280.0, -1e5);
    let refusal = model.assign_with(&tensors(&edge, DType::BF16), &binding);
    assert_refused(refusal, ErrorKind::NonFinite, &["position 5", "overflows to -inf as f16"]);
}

#[test]
fn a_delta_on_threads_gives_its_version_or_leaves_the_old_one() {
    let (folder, mut values) = (tempfile::tempdir().unwrap(), values(1));
    let mut publisher = Publisher::new(folder.path()).unwrap().deltas(true);
    let options = Options::default().dtype(DType::BF16).threads(4);
    let [model, cold] = [(); 2].map(|()| Model::new(&layers(), options.clone()).unwrap());
    for step in 0..4 {
        for (_, _, values) in &mut values {
            values.iter_mut().skip(step).step_by(101).for_each(|value| *value += 1.0);
        }
        let weights = tensors(&values, DType::BF16);
        let path = publisher.publish(&weights, step as u64).unwrap();
        assert_eq!(path.extension().unwrap() == "delta", step > 0);
        let (whole, served) = (std::fs::read(&path).unwrap(), logits(&model));
        let copy = folder.path().join("damaged");
        for tenth in 1..10 {
            let mut damaged = whole.clone();
            damaged[whole.len() * tenth / 10] ^= 1;
            std::fs::write(&copy, damaged).unwrap();
            assert_eq!(model.restore(&copy).unwrap_err().kind(), ErrorKind::Corrupt);
        }
        assert!(logits(&model) == served);
        model.restore(&path).unwrap();
        cold.assign(&weights).unwrap();
        assert!(model.weights().unwrap() == cold.weights().unwrap());
    }
}

#[test]
fn a_follower_leaves_the_models_threads_to_its_runs() {
    if !has_its_own_process() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    steadygraph::Publisher::new(&folder)
        .unwrap()
        .publish(&tensors(&values(1), DType::F32), 1)
        .unwrap();
    let model = Model::new(&layers(), Options::default().threads(4)).unwrap();
    let _follower = model.follow(&folder).unwrap();
    assert_eq!((model.version().step(), READS_BY_WORKERS.load(SeqCst)), (Some(1), 0));

    let model = Model::new(&layers(), Options::default().threads(4).follower_threads(2)).unwrap();
    eventually(|| model.follow(&folder).is_ok() && READS_BY_WORKERS.load(SeqCst) > 0);
}
