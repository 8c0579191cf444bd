//! Ten steps of training against PyTorch's, as scripts/fixtures/record_training.py recorded them.

mod common;

use common::*;
use steadygraph::nn::{self, Mode, Network, Optimizer, Recurrent, RecurrentShape};
use steadygraph::{Binding, DType, Graph, GraphBuilder, Options, Result, Tensor, TensorView};
use steadygraph::{ErrorKind, Trainer, Value, Window, onnx, shape};

const TOLERANCE: f32 = 1e-4;
const DEFAULTS: [&str; 4] = ["sgd", "rmsprop", "adam", "adamw"];

fn fixture(name: &str) -> String {
    format!("tests/fixtures/training/{name}.safetensors")
}

fn optimizer(recipe: &str) -> Optimizer {
    let tuned = |optimizer: Optimizer| optimizer.square_decay(0.9).epsilon(0.01).weight_decay(0.1);
    match recipe {
        "sgd" => Optimizer::sgd().momentum(0.9),
        "rmsprop" => Optimizer::rmsprop(),
        "adam" => Optimizer::adam(),
        "adamw" => Optimizer::adamw(),
        "tuned_sgd" => Optimizer::sgd().weight_decay(0.1).clip_norm(0.7),
        "tuned_rmsprop" => tuned(Optimizer::rmsprop()).momentum(0.5).clip_value(0.05),
        "tuned_adam" => tuned(Optimizer::adam()).momentum(0.7).clip_norm(0.7).clip_value(0.1),
        "tuned_adamw" => Optimizer::adamw().momentum(0.0).square_decay(0.9).weight_decay(0.5),
        _ => panic!("no recipe `{recipe}`"),
    }
}

/// A model's inputs and its loss.
type Objective = (Vec<Value>, Value);

/// Adds the entry `train`, which takes the rate last.
fn trainer(mut g: GraphBuilder, (mut inputs, loss): Objective, recipe: &str) -> Result<Trainer> {
    let rate = g.input("rate", DType::F32, shape![])?;
    let updates = optimizer(recipe).minimize(&mut g, loss, rate)?;
    inputs.push(rate);
    g.training_entry("train", &inputs, &[("loss", loss)], updates)?;
    Trainer::new(&g.seal()?, Options::default())
}

/// What PyTorch was given, and what it made of that.
struct Recording {
    name: String,
    /// Under `step.input`, or under `input` if all steps share it.
    batches: Tensors,
    /// The last state dict, with `rates` and `losses`.
    outcome: Tensors,
}

impl Recording {
    fn new(model: &str, variant: &str) -> Self {
        let name = format!("{model}.{variant}");
        let batches = read(fixture(&format!("{model}.batches")));
        Self { batches, outcome: read(fixture(&name)), name }
    }

    /// For a model of tests/fixtures/models. An ONNX file has no count of batches.
    fn of_export(mut self, model: &str) -> Self {
        self.batches.extend(read(format!("tests/fixtures/models/{model}/input.safetensors")));
        self.outcome.retain(|key, _| !key.ends_with("num_batches_tracked"));
        self
    }

    fn assert_repeated_by(
        mut self,
        trainer: &mut Trainer,
        mut after_step: impl FnMut(&mut Trainer, usize) -> Result<()>,
    ) -> Result<()> {
        let entry = trainer.entries().iter().find(|entry| entry.name() == "train").unwrap();
        let mut names: Vec<String> = entry.inputs().iter().map(|info| info.name().into()).collect();
        names.pop();
        let (rates, mut losses) = (self.outcome.remove("rates").unwrap(), Vec::new());
        for (step, rate) in rates.as_slice::<f32>()?.chunks(1).enumerate() {
            let own = |name| self.batches.get(&format!("{step}.{name}"));
            let batch = names.iter().map(|name| own(name).unwrap_or_else(|| &self.batches[name]));
            let inputs: Vec<_> =
                batch.map(Tensor::view).chain([TensorView::new(rate, &[])?]).collect();
            losses.push(trainer.run("train", &inputs)?.named("loss")?.as_slice::<f32>()?[0]);
            after_step(trainer, step)?;
        }
        assert_eq!(trainer.steps(), 10);

        let mut got = trainer.weights()?;
        got.insert("losses".into(), Tensor::new(&losses, &[losses.len()])?);
        assert_eq!(Vec::from_iter(got.keys()), Vec::from_iter(self.outcome.keys()));
        let gaps = self
            .outcome
            .into_iter()
            .map(|(key, wanted)| (distance(&got, &[(key.clone(), wanted)].into()), key));
        let (gap, key) = gaps.max_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        println!("{}: within {gap:.1e}", self.name);
        assert!(gap <= TOLERANCE, "{}: `{key}` is off by {gap}", self.name);
        Ok(())
    }
}

fn check(
    model: &str,
    recipes: &[&str],
    build: impl Fn(&mut GraphBuilder) -> Result<Objective>,
) -> Result<()> {
    for recipe in recipes {
        let mut g = GraphBuilder::new();
        let objective = build(&mut g)?;
        let mut trainer = trainer(g, objective, recipe)?;
        trainer.restore(fixture(model))?;
        Recording::new(model, recipe).assert_repeated_by(&mut trainer, |_, _| Ok(()))?;
    }
    Ok(())
}

#[test]
fn an_mlp_trains_as_in_pytorch() -> Result<()> {
    let tuned = ["tuned_sgd", "tuned_rmsprop", "tuned_adam", "tuned_adamw"];
    check("mlp", &[DEFAULTS, tuned].concat(), |g| {
        let x = g.input("x", DType::F32, shape!["batch", 5])?;
        let target = g.input("target", DType::F32, shape!["batch", 3])?;
        let y = nn::Linear::new(g, "0", 5, 17)?.forward(g, x)?;
        let y = g.relu(y)?;
        let y = nn::Linear::new(g, "2", 17, 9)?.forward(g, y)?;
        let y = g.tanh(y)?;
        let y = nn::Linear::new(g, "4", 9, 3)?.forward(g, y)?;
        Ok((vec![x, target], nn::mse(g, y, target)?))
    })
}

#[test]
fn a_conv_net_with_batch_norm_trains_as_in_pytorch() -> Result<()> {
    check("conv", &DEFAULTS, |g| {
        let x = g.input("x", DType::F32, shape!["batch", 2, 11, 12])?;
        let labels = g.input("labels", DType::I64, shape!["batch"])?;
        let (padded, narrowing) = (Window::new().padding(&[1]), Window::new().stride(&[1, 2]));
        let y = nn::Conv::without_bias(g, "0", 2, 4, &[3, 3], padded.clone())?.forward(g, x)?;
        let y = nn::BatchNorm::new(g, "1", 4)?.forward(g, y, Mode::Train)?;
        let y = g.relu(y)?;
        let y = g.max_pool(y, &[3], &padded.stride(&[2]))?;
        let y =
            nn::Conv::without_bias(g, "4", 4, 6, &[3, 2], narrowing.groups(2))?.forward(g, y)?;
        let norm = nn::BatchNorm::new(g, "5", 6)?.epsilon(1e-3).momentum(0.3);
        let y = norm.forward(g, y, Mode::Train)?;
        let y = g.tanh(y)?;
        let y = g.average_pool(y, &[2], &Window::new().stride(&[1]))?;
        let y = nn::Conv::new(g, "8", 6, 3, &[2, 2], Window::new())?.forward(g, y)?;
        let y = g.reshape(y, shape!["batch", 6])?;
        let logits = nn::Linear::new(g, "10", 6, 4)?.forward(g, y)?;
        Ok((vec![x, labels], nn::cross_entropy(g, logits, labels)?))
    })
}

type Kind = fn(&mut GraphBuilder, &str, RecurrentShape) -> Result<Recurrent>;

fn recurrent(g: &mut GraphBuilder, kind: Kind) -> Result<Objective> {
    let x = g.input("x", DType::F32, shape!["batch", "steps", 3])?;
    let target = g.input("target", DType::F32, shape!["batch", "steps", 2])?;
    let rnn = kind(g, "rnn", RecurrentShape::new(3, 5).layers(2).bidirectional())?;
    let (all, state) = rnn.forward(g, x, &[])?;
    let y = nn::Linear::new(g, "head", 10, 2)?.forward(g, all)?;
    let (errors, last) = (nn::huber(g, y, target, 0.7)?, state[state.len() - 1]);
    let squares = g.mul(last, last)?;
    let penalty = g.mean(squares, &[0, 1, 2])?;
    Ok((vec![x, target], g.add(errors, penalty)?))
}

#[test]
fn stacked_bidirectional_lstms_and_grus_train_as_in_pytorch() -> Result<()> {
    check("lstm", &DEFAULTS, |g| recurrent(g, Recurrent::lstm))?;
    check("gru", &["adam"], |g| recurrent(g, Recurrent::gru))
}

#[test]
fn embedding_attention_and_layer_norm_train_as_in_pytorch() -> Result<()> {
    check("transformer", &["sgd"], |g| {
        let tokens = g.input("tokens", DType::I64, shape!["batch", "queries"])?;
        let memory = g.input("memory", DType::F32, shape!["batch", "keys", 8])?;
        let mask = g.input("mask", DType::F32, shape!["queries", "keys"])?;
        let labels = g.input("labels", DType::I64, shape!["batch", "queries"])?;
        let x = nn::Embedding::new(g, "embedding", 11, 8)?.forward(g, tokens)?;
        let (attention, values) =
            (nn::MultiheadAttention::new(g, "attention", 8, 2)?, g.tanh(memory)?);
        let mixed = attention.forward(g, [x, memory, values], Some(mask))?;
        let y = g.add(x, mixed)?;
        let y = nn::LayerNorm::new(g, "norm", &[8])?.forward(g, y)?;
        let logits = nn::Linear::without_bias(g, "head", 8, 11)?.forward(g, y)?;
        Ok((vec![tokens, memory, mask, labels], nn::cross_entropy(g, logits, labels)?))
    })
}

fn inputs_of(g: &mut GraphBuilder, graph: &Graph) -> Result<Vec<Value>> {
    let inputs = graph.entries()[0].inputs().iter();
    inputs.map(|input| g.input(input.name(), input.dtype(), input.shape())).collect()
}

#[test]
fn imported_models_train_as_in_pytorch_in_both_modes() -> Result<()> {
    let exports = ["resnet", "lstm"].map(|model| ["sg", "dynamo", "legacy"].map(|by| (model, by)));
    for (model, exporter) in exports.concat() {
        let folder = format!("tests/fixtures/models/{model}");
        let (graph, weights) =
            (onnx::load(format!("{folder}/{exporter}.onnx"))?, format!("{folder}/a.safetensors"));
        // A file with a manifest needs no rules.
        let counters =
            read(&weights).into_keys().filter(|key| exporter != "sg" && key.ends_with("tracked"));
        let binding = counters.fold(Binding::new(), |binding, key| binding.ignore(&key));
        for (mode, variant) in [(Mode::Train, "train"), (Mode::Eval, "eval")] {
            let mut g = GraphBuilder::new();
            let mut inputs = inputs_of(&mut g, &graph)?;
            let y = Network::new(&mut g, "", &graph)?.forward(&mut g, &inputs, mode)?[0];
            let target = g.input("target", DType::F32, &g.shape(y)?)?;
            inputs.push(target);
            let loss = nn::huber(&mut g, y, target, 1.0)?;
            let mut trainer = trainer(g, (inputs, loss), "sgd")?;
            trainer.restore_with(&weights, &binding)?;
            let mut recording = Recording::new(&format!("imported_{model}"), variant);
            recording.name += &format!(" from {exporter}");
            recording.of_export(model).assert_repeated_by(&mut trainer, |_, _| Ok(()))?;
        }
    }
    Ok(())
}

#[test]
fn an_export_with_merged_or_folded_weights_is_not_trained() -> Result<()> {
    let mut refused = 0;
    for model in ["resnet", "lstm", "transformer_encoder"] {
        for exporter in ["dynamo_optimized", "legacy_folded", "legacy_unfolded"] {
            let graph = onnx::load(format!("tests/fixtures/models/{model}/{exporter}.onnx"))?;
            Network::frozen(&mut GraphBuilder::new(), "", &graph)?;
            let outcome = Network::new(&mut GraphBuilder::new(), "", &graph);
            let Some(reason) = graph.why_not_restorable() else {
                outcome?;
                continue;
            };
            assert_refused(outcome, ErrorKind::NotRestorable, &["cannot be trained", reason]);
            refused += 1;
        }
    }
    assert!(refused >= 3);
    Ok(())
}

#[test]
fn a_target_network_follows_as_in_pytorch() -> Result<()> {
    let (graph, mut g) = (onnx::load("tests/fixtures/models/resnet/sg.onnx")?, GraphBuilder::new());
    let online = Network::new(&mut g, "online.", &graph)?;
    let target = Network::frozen(&mut g, "target.", &graph)?;
    let share = g.input("share", DType::F32, shape![])?;
    let (hard, soft) =
        (target.copy_from(&mut g, &online)?, target.move_towards(&mut g, &online, share)?);
    g.training_entry("hard", &[], &[], hard)?;
    g.training_entry("soft", &[share], &[], soft)?;

    let image = inputs_of(&mut g, &graph)?[0];
    let values = online.forward(&mut g, &[image], Mode::Train)?[0];
    let later = target.forward(&mut g, &[image], Mode::Eval)?[0];
    let (reward, later) = (g.input("reward", DType::F32, &g.shape(later)?)?, g.tanh(later)?);
    let goal = g.add(later, reward)?;
    let loss = nn::huber(&mut g, values, goal, 1.0)?;
    let mut trainer = trainer(g, (vec![image, reward], loss), "sgd")?;
    for (weights, own, other) in [("a", "online.", "target"), ("b", "target.", "online")] {
        let binding = Binding::new().rename("", own).keep(other);
        trainer.restore_with(
            format!("tests/fixtures/models/resnet/{weights}.safetensors"),
            &binding,
        )?;
    }
    let recording = Recording::new("target", "sgd").of_export("resnet");
    recording.assert_repeated_by(&mut trainer, |trainer, step| match step {
        3 => trainer.run("hard", &[]).map(drop),
        _ => trainer.run("soft", &[TensorView::new(&[0.2f32], &[])?]).map(drop),
    })
}

fn initial_weights(seed: u64) -> Result<Tensors> {
    let mut builder = GraphBuilder::with_seed(seed);
    let g = &mut builder;
    nn::Linear::new(g, "linear", 12, 40)?;
    nn::Embedding::new(g, "embedding", 30, 10)?;
    nn::Conv::new(g, "conv", 3, 40, &[3, 2], Window::new())?;
    let _ = (nn::BatchNorm::new(g, "batch_norm", 4)?, nn::LayerNorm::new(g, "layer_norm", &[4])?);
    Recurrent::lstm(g, "lstm", RecurrentShape::new(3, 10).layers(2).bidirectional())?;
    Recurrent::gru(g, "gru", RecurrentShape::new(20, 12))?;
    nn::MultiheadAttention::new(g, "attention", 16, 2)?;
    let x = g.input("x", DType::F32, shape![])?;
    g.entry("main", &[x], &[("y", x)])?;
    Trainer::new(&builder.seal()?, Options::default().threads(1))?.weights()
}

#[test]
fn initial_weights_have_pytorchs_distributions() -> Result<()> {
    let draws = (0..200).map(initial_weights).collect::<Result<Vec<_>>>()?;
    let mut quantiles = read(fixture("quantiles"));
    let shares = quantiles.remove("shares").unwrap();
    assert_eq!(Vec::from_iter(draws[0].keys()), Vec::from_iter(quantiles.keys()));
    for (name, quantiles) in &quantiles {
        let floats = |draw: &Tensors| match draw[name].as_slice::<i64>() {
            Ok(counts) => counts.iter().map(|&count| count as f32).collect(),
            _ => draw[name].as_slice::<f32>().unwrap().to_vec(),
        };
        let (values, quantiles) =
            (Vec::from_iter(draws.iter().flat_map(floats)), quantiles.as_slice::<f32>()?);
        if quantiles.first() == quantiles.last() {
            assert!(values.iter().all(|&value| value == quantiles[0]), "{name}");
            continue;
        }
        // Kolmogorov and Smirnov's bound, which chance exceeds about once in 100,000.
        let (count, bound) = (values.len() as f32, 2.5 / (values.len() as f32).sqrt());
        for (quantile, share) in quantiles.iter().zip(shares.as_slice::<f32>()?) {
            let below = values.iter().filter(|&value| value < quantile).count() as f32 / count;
            assert!(
                (below - share).abs() < bound,
                "{name}: {below} and not {share} are below {quantile}"
            );
        }
    }
    assert_ne!(draws[0]["lstm.bias_ih_l0"], draws[0]["lstm.bias_hh_l0"]);
    Ok(())
}
