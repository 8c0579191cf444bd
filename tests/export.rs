//! Graphs that `onnx::save` wrote, loaded again. Each is left in target/tmp/saved-graphs with inputs
//! and outputs, for python/tests/test_saved_graphs.py to run in ONNX Runtime.

mod common;

use common::*;
use std::path::{Path, PathBuf};
use steadygraph::nn::{self, Mode, Recurrent, RecurrentShape};
use steadygraph::{DType, Dim, ErrorKind, Graph, GraphBuilder, Model, Options, Result, Tensor};
use steadygraph::{Trainer, Value, Window, checkpoint, onnx, shape};

const TOLERANCE: f32 = 1e-5;
/// Drawn integers are below this.
const TOKENS: usize = 7;

/// Saves an entry in a fresh folder, and gives that with the model loaded from it.
fn saved(name: &str, graph: &Graph, entry: &str) -> Result<(PathBuf, Model)> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("saved-graphs").join(name);
    if folder.exists() {
        std::fs::remove_dir_all(&folder).unwrap();
    }
    std::fs::create_dir_all(&folder).unwrap();
    onnx::save(graph, entry, folder.join("model.onnx"))?;
    let model = Model::new(&onnx::load(folder.join("model.onnx"))?, Options::default())?;
    Ok((folder, model))
}

fn leave(folder: &Path, run: usize, inputs: &Tensors, outputs: &Tensors) -> Result<()> {
    checkpoint::write(folder.join(format!("{run}.in.safetensors")), inputs)?;
    checkpoint::write(folder.join(format!("{run}.out.safetensors")), outputs)
}

/// On the scale of each output, or outright if that is small.
#[track_caller]
fn assert_close(got: &Tensors, wanted: &Tensors, context: &str) {
    assert_eq!(Vec::from_iter(got.keys()), Vec::from_iter(wanted.keys()), "{context}");
    for (name, tensor) in wanted {
        let floats = tensor.as_slice::<f32>().unwrap_or_default();
        let scale = floats.iter().fold(1.0, |most, x| x.abs().max(most));
        let gap = distance(got, &[(name.clone(), tensor.clone())].into());
        assert!(gap <= TOLERANCE * scale, "{context}: `{name}` is off by {gap}");
    }
}

/// Inputs for the first entry, with this batch size. Any other named size is 6 more.
fn draw(graph: &Graph, batch: usize) -> Tensors {
    let mut random = fastrand::Rng::with_seed(batch as u64);
    let extent = |dim: &Dim| match dim.fixed() {
        Some(length) => length as usize,
        None if dim.name() == Some("batch") => batch,
        None => batch + 6,
    };
    let inputs = graph.entries()[0].inputs().iter().map(|input| {
        let shape: Vec<usize> = input.shape().iter().map(extent).collect();
        let floats = (0..shape.iter().product()).map(|_| random.f32());
        let tensor = match input.dtype() {
            DType::I64 => {
                Tensor::new(&Vec::from_iter(floats.map(|x| (x * TOKENS as f32) as i64)), &shape)
            }
            _ => Tensor::new(&Vec::from_iter(floats.map(|x| 4.0 * x - 2.0)), &shape),
        };
        (input.name().into(), tensor.unwrap())
    });
    inputs.collect()
}

fn run_in(trainer: &mut Trainer, entry: &str, inputs: &Tensors) -> Result<Tensors> {
    let order = trainer.entries()[0].inputs().iter();
    let inputs: Vec<_> = order.map(|input| inputs[input.name()].view()).collect();
    let outputs = trainer.run(entry, &inputs)?;
    outputs.iter().map(|(name, output)| Ok((name.into(), output.to_tensor()?))).collect()
}

/// Saves the entry `act` before and after training. `forward` gives its outputs, the first of which
/// the loss is made of.
fn check(
    name: &str,
    mut g: GraphBuilder,
    inputs: &[Value],
    forward: impl Fn(&mut GraphBuilder, Mode) -> Result<Vec<Value>>,
) -> Result<()> {
    let outputs = forward(&mut g, Mode::Eval)?;
    let names: Vec<String> = (0..outputs.len()).map(|index| format!("y{index}")).collect();
    g.entry("act", inputs, &Vec::from_iter(names.iter().map(String::as_str).zip(outputs)))?;
    let y = forward(&mut g, Mode::Train)?[0];
    let (one, rate) = (g.scalar_like(y, 1.0)?, g.scalar_like(y, 0.02)?);
    let target = g.broadcast(one, &g.shape(y)?)?;
    let loss = nn::mse(&mut g, y, target)?;
    let updates = nn::Optimizer::adam().minimize(&mut g, loss, rate)?;
    g.training_entry("train", inputs, &[], updates)?;
    let graph = g.seal()?;

    let (mut trainer, batch) = (Trainer::new(&graph, Options::default())?, draw(&graph, 3));
    let (folder, untrained) = saved(name, &graph, "act")?;
    let before = run_in(&mut trainer, "act", &batch)?;
    assert_close(&run(&untrained, &batch), &before, name);
    for _ in 0..3 {
        run_in(&mut trainer, "train", &batch)?;
    }
    assert!(distance(&run_in(&mut trainer, "act", &batch)?, &before) > 100.0 * TOLERANCE);
    trainer.save(folder.join("checkpoint.safetensors"))?;
    untrained.restore(folder.join("checkpoint.safetensors"))?;

    let (folder, trained) = saved(name, &trainer.graph()?, "act")?;
    for size in [1, 4] {
        let inputs = draw(&graph, size);
        let wanted = run_in(&mut trainer, "act", &inputs)?;
        assert_close(&run(&untrained, &inputs), &wanted, &format!("{name}, restored"));
        assert_close(&run(&trained, &inputs), &wanted, &format!("{name}, trained"));
        leave(&folder, size, &inputs, &wanted)?;
    }
    Ok(())
}

#[test]
fn an_mlp_with_an_embedding_and_dropout() -> Result<()> {
    let mut g = GraphBuilder::new();
    let tokens = g.input("tokens", DType::I64, shape!["batch", 2])?;
    let embedding = nn::Embedding::new(&mut g, "embedding", TOKENS, 3)?;
    let hidden = nn::Linear::new(&mut g, "hidden", 6, 9)?;
    let (norm, head) =
        (nn::BatchNorm::new(&mut g, "norm", 9)?, nn::Linear::new(&mut g, "head", 9, 4)?);
    check("mlp", g, &[tokens], |g, mode| {
        let y = embedding.forward(g, tokens)?;
        let y = g.reshape(y, shape!["batch", 6])?;
        let y = hidden.forward(g, y)?;
        let y = norm.forward(g, y, mode)?;
        let y = g.relu(y)?;
        let y = nn::dropout(g, y, 0.2, mode)?;
        let logits = head.forward(g, y)?;
        Ok(vec![logits, g.argmax(logits, -1)?, g.log_softmax(logits, -1)?])
    })
}

#[test]
fn a_conv_net_with_batch_norm_and_pools() -> Result<()> {
    let mut g = GraphBuilder::new();
    let x = g.input("image", DType::F32, shape!["batch", 2, "height", "width"])?;
    let (padded, uneven) = (Window::new().padding(&[1]), Window::new().stride(&[1, 2]));
    let first = nn::Conv::without_bias(&mut g, "first", 2, 4, &[3, 3], padded.clone())?;
    let norm = nn::BatchNorm::new(&mut g, "norm", 4)?.epsilon(0.01).momentum(0.5);
    let uneven = uneven.dilation(&[2, 1]).padding(&[1, 0]);
    let second = nn::Conv::new(&mut g, "second", 4, 6, &[2, 2], uneven.groups(2))?;
    let line = nn::Conv::new(&mut g, "line", 6, 2, &[2], Window::new())?;
    check("conv", g, &[x], |g, mode| {
        let y = first.forward(g, x)?;
        let y = norm.forward(g, y, mode)?;
        let y = g.max_pool(y, &[3], &padded.clone().stride(&[2]))?;
        let y = second.forward(g, y)?;
        let planes = g.average_pool(y, &[3, 2], &padded.clone().stride(&[1]))?;
        let rows = g.mean(planes, &[2])?;
        let flat = g.shape(planes)?;
        let flat = g.reshape(planes, shape!["batch", &flat[2] * &flat[3] * 6])?;
        Ok(vec![line.forward(g, rows)?, flat])
    })
}

#[test]
fn lstms_and_grus_with_and_without_a_first_state() -> Result<()> {
    type Kind = fn(&mut GraphBuilder, &str, RecurrentShape) -> Result<Recurrent>;
    let kinds: [(&str, Kind, &[&str]); 4] = [
        ("lstm", Recurrent::lstm, &["h", "c"]),
        ("lstm-from-zeros", Recurrent::lstm, &[]),
        ("gru", Recurrent::gru, &["h"]),
        ("gru-from-zeros", Recurrent::gru, &[]),
    ];
    for (name, kind, state) in kinds {
        let mut g = GraphBuilder::new();
        let mut inputs = vec![g.input("x", DType::F32, shape!["batch", "steps", 3])?];
        for part in state {
            inputs.push(g.input(part, DType::F32, shape![4, "batch", 5])?);
        }
        let rnn = kind(&mut g, "rnn", RecurrentShape::new(3, 5).layers(2).bidirectional())?;
        check(name, g, &inputs, |g, _| {
            let (all, last) = rnn.forward(g, inputs[0], &inputs[1..])?;
            Ok([vec![all], last].concat())
        })?;
    }
    Ok(())
}

#[test]
fn causal_attention_with_a_layer_norm() -> Result<()> {
    let mut g = GraphBuilder::new();
    let x = g.input("x", DType::F32, shape!["batch", "steps", 8])?;
    let attention = nn::MultiheadAttention::new(&mut g, "attention", 8, 2)?;
    let norm = nn::LayerNorm::new(&mut g, "norm", &[8])?;
    check("attention", g, &[x], |g, _| {
        let keys = g.iota("steps")?;
        let queries = g.unsqueeze(keys, 1)?;
        let (zero, never) = (g.scalar_like(x, 0.0)?, g.scalar_like(x, f64::NEG_INFINITY)?);
        let is_past = g.less_equal(keys, queries)?;
        let mask = g.select(is_past, zero, never)?;
        let mixed = attention.forward(g, [x; 3], Some(mask))?;
        let y = g.add(x, mixed)?;
        Ok(vec![norm.forward(g, y)?])
    })
}

#[test]
fn the_builders_other_ops() -> Result<()> {
    type G = GraphBuilder;
    let mut g = G::new();
    let x = g.input("x", DType::F32, shape!["batch", "steps", 3])?;
    let picks = g.input("picks", DType::I64, shape!["batch", "steps", 2])?;
    let layer = nn::Linear::new(&mut g, "layer", 3, TOKENS)?;
    check("ops", g, &[x, picks], |g, _| {
        let y = layer.forward(g, x)?;
        let (positive, mut outputs) = (g.exp(y)?, vec![y]);
        let smooth = [G::neg, G::abs, G::tanh, G::sigmoid, G::erf, G::gelu, G::gelu_tanh, G::silu];
        for op in smooth.into_iter().chain([G::sin, G::cos, G::softplus, G::stop_gradient]) {
            outputs.push(op(g, y)?);
        }
        for op in [G::sqrt, G::log, G::log1p] {
            outputs.push(op(g, positive)?);
        }
        for op in [G::sub, G::div, G::pow, G::maximum, G::minimum] {
            let other = g.cos(y)?;
            outputs.push(op(g, positive, other)?);
        }
        for op in [G::sum, G::mean, G::max, G::min] {
            outputs.push(op(g, y, &[0, 2])?);
        }
        // What jumps is applied to the inputs, which are the same in every runtime.
        let (down, nearest) = (g.floor(x)?, g.round(x)?);
        let (is_down, is_small) = (g.equal(down, nearest)?, g.less(x, nearest)?);
        let (either, both) = (g.maximum(is_down, is_small)?, g.minimum(is_down, is_small)?);
        let (chosen, whole) = (g.select(is_down, either, both)?, g.cast(x, DType::I32)?);
        let (negative, two) = (g.neg(picks)?, g.scalar_like(picks, 2.0)?);
        outputs.extend([down, chosen, whole, g.max(is_small, &[2])?, g.div(negative, two)?]);
        outputs.extend([g.elu(y, 0.5)?, g.leaky_relu(y, 0.1)?, g.softmax(y, 1)?]);
        outputs.extend([g.standardize(y, 1, 1e-3)?, g.gather_elements(y, negative, 2)?]);
        outputs.extend([g.slice(y, 1, 2, Dim::named("steps").floor_div(2))?, g.size("steps")?]);

        let (sequence, first) = (g.transpose(y, &[1, 0, 2])?, g.mean(y, &[1])?);
        let (last, all) = g.scan(&[sequence], &[first], true, |g, items, carries| {
            let sum = g.add(items[0], carries[0])?;
            Ok((vec![g.tanh(sum)?], vec![carries[0], g.softmax(sum, -1)?]))
        })?;
        Ok([outputs, last, all].concat())
    })
}

#[test]
fn sampling_draws_the_same_from_the_same_seed() -> Result<()> {
    let mut g = GraphBuilder::new();
    let logits = g.input("logits", DType::F32, shape!["batch", 3])?;
    let shape = g.shape(logits)?;
    let (action, noise, chance) = (g.categorical(logits)?, g.normal(&shape)?, g.uniform(&shape)?);
    g.entry("act", &[logits], &[("action", action), ("noise", noise), ("chance", chance)])?;
    let graph = g.seal()?;

    // Enough rows that another runtime's draws can be compared by their moments.
    const ROWS: usize = 20_000;
    let inputs =
        [("logits".into(), Tensor::new(&[0f32, 1.5, -1.0].repeat(ROWS), &[ROWS, 3])?)].into();
    let (folder, _) = saved("sampling", &graph, "act")?;
    let seeded = |graph: &Graph| Model::new(graph, Options::default().seed(0));
    let (wanted, loaded) = (run(&seeded(&graph)?, &inputs), onnx::load(folder.join("model.onnx"))?);
    assert_close(&run(&seeded(&loaded)?, &inputs), &wanted, "sampling");
    leave(&folder, 0, &inputs, &wanted)
}

#[test]
fn imported_models_give_pytorchs_outputs_and_restore_its_checkpoints() -> Result<()> {
    let groups = ["policies", "models"].map(|group| Path::new("tests/fixtures").join(group));
    let mut count = 0;
    for source in groups.iter().flat_map(|group| group.read_dir().unwrap()) {
        let source = source.unwrap().path();
        let tensors = |name: &str| read(source.join(format!("{name}.safetensors")));
        for exporter in ["sg", "dynamo", "legacy"] {
            let path = source.join(format!("{exporter}.onnx"));
            if !path.exists() {
                continue;
            }
            let name = format!("{}-by-{exporter}", source.file_name().unwrap().display());
            let (folder, model) = saved(&name, &onnx::load(path)?, "main")?;
            let (inputs, wanted) = (tensors("input"), tensors("initial.out"));
            assert_close(&run(&model, &inputs), &wanted, &name);
            leave(&folder, 0, &inputs, &wanted)?;
            // The others have no manifest, so their checkpoints need rules.
            if exporter == "sg" {
                model.restore(source.join("a.safetensors"))?;
                assert_close(&run(&model, &inputs), &tensors("a.out"), &name);
            }
            count += 1;
        }
    }
    assert!(count >= 38, "only {count} exports were found");
    Ok(())
}

#[test]
fn what_cannot_be_saved_is_refused_and_leaves_no_file() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let mut g = GraphBuilder::new();
    let x = g.input("x", DType::F32, shape![2])?;
    let weight = g.variable("weight", filled(1.0, &[2]))?;
    let (y, updates) = (g.mul(x, weight)?, g.assign(weight, x)?);
    g.entry("clash", &[x], &[("weight", y)])?;
    g.training_entry("train", &[x], &[("y", y)], updates)?;
    let graph = g.seal()?;
    let save = |entry| onnx::save(&graph, entry, &path);
    assert_refused(save("act"), ErrorKind::InvalidArgument, &["`act`", "`clash`"]);
    assert_refused(save("clash"), ErrorKind::Unsupported, &["`weight`"]);
    assert_refused(save("train"), ErrorKind::Unsupported, &["updates"]);
    assert!(!path.exists());
    Ok(())
}

#[test]
fn what_training_needs_is_saved_too() -> Result<()> {
    let mut g = GraphBuilder::new();
    let x = g.input("x", DType::F32, shape!["batch", 2])?;
    let live = nn::Linear::new(&mut g, "live", 2, 8)?.forward(&mut g, x)?;
    let target = nn::Linear::new(&mut g, "target", 2, 8)?.forward(&mut g, x)?;
    let (live, target) = (nn::dropout(&mut g, live, 0.5, Mode::Eval)?, g.stop_gradient(target)?);
    let y = g.sub(live, target)?;
    g.entry("main", &[x], &[("y", y)])?;
    let built = g.seal()?;
    let (folder, model) = saved("marks", &built, "main")?;
    let inputs = draw(&built, 3);
    leave(&folder, 0, &inputs, &run(&model, &inputs))?;

    let trained = |network: &Graph, mode| {
        let mut g = GraphBuilder::new();
        let x = g.input("x", DType::F32, shape!["batch", 2])?;
        let y = nn::Network::new(&mut g, "", network)?.forward(&mut g, &[x], mode)?[0];
        let (loss, rate) = (g.mean(y, &[0, 1])?, g.scalar_like(y, 0.1)?);
        let step = nn::Optimizer::sgd().minimize(&mut g, loss, rate)?;
        g.training_entry("train", &[x], &[], step)?;
        let mut trainer = Trainer::new(&g.seal()?, Options::default())?;
        trainer.run("train", &[inputs["x"].view()])?;
        trainer.weights()
    };
    let loaded = onnx::load(folder.join("model.onnx"))?;
    let after = trained(&loaded, Mode::Train)?;
    assert_eq!(after, trained(&built, Mode::Train)?);
    assert_ne!(after, trained(&loaded, Mode::Eval)?, "dropout drew nothing");
    assert_eq!(after["target.bias"], model.weights()?["target.bias"]);
    Ok(())
}
