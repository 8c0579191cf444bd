//! Arguments and batches that PyTorch refuses, or that would spoil a step, are refused by name.

mod common;

use common::*;
use steadygraph::ErrorKind::{InvalidArgument, InvalidGraph, InvalidInput, NonFinite};
use steadygraph::nn::{self, BatchNorm, LayerNorm, Mode, Network, Optimizer};
use steadygraph::nn::{Recurrent, RecurrentShape};
use steadygraph::{DType, Dim, GraphBuilder, Options, Result, Tensor, Trainer, Value, shape};

type Build = fn(&mut GraphBuilder) -> Result<Value>;

fn floats(g: &mut GraphBuilder, shape: &[Dim]) -> Result<Value> {
    g.input("x", DType::F32, shape)
}

fn labelled(g: &mut GraphBuilder, dtype: DType, labels: &[Dim]) -> Result<Value> {
    let (logits, labels) = (floats(g, shape![2, 3, 5])?, g.input("labels", dtype, labels)?);
    nn::cross_entropy(g, logits, labels)
}

fn huber(g: &mut GraphBuilder, delta: f32) -> Result<Value> {
    let x = floats(g, shape![2])?;
    nn::huber(g, x, x, delta)
}

fn batch_norm(
    g: &mut GraphBuilder,
    shape: &[Dim],
    tune: fn(BatchNorm) -> BatchNorm,
) -> Result<Value> {
    let x = floats(g, shape)?;
    tune(BatchNorm::new(g, "norm", 3)?).forward(g, x, Mode::Train)
}

fn layer_norm(g: &mut GraphBuilder, own: &[usize], shape: &[Dim], epsilon: f32) -> Result<Value> {
    let x = floats(g, shape)?;
    LayerNorm::new(g, "norm", own)?.epsilon(epsilon).forward(g, x)
}

fn gru(g: &mut GraphBuilder, state: &[Dim]) -> Result<Value> {
    let (x, state) = (floats(g, shape![2, 5, 3])?, g.input("state", DType::F32, state)?);
    Ok(Recurrent::gru(g, "gru", RecurrentShape::new(3, 4))?.forward(g, x, &[state])?.0)
}

#[test]
fn bad_arguments_are_refused_as_the_graph_is_built() {
    let cases: &[(Build, &str)] = &[
        (|g| labelled(g, DType::I64, shape![3, 2]), "shape [2, 3], not [3, 2]"),
        (|g| labelled(g, DType::I64, shape![2, 1]), "shape [2, 3], not [2, 1]"),
        (|g| labelled(g, DType::I64, shape![6]), "shape [2, 3], not [6]"),
        (|g| labelled(g, DType::F32, shape![2, 3]), "integers, not f32"),
        (|g| labelled(g, DType::Bool, shape![2, 3]), "integers, not bool"),
        (|g| huber(g, -1.0), "`delta`"),
        (|g| huber(g, 0.0), "`delta`"),
        (|g| huber(g, f32::NAN), "`delta`"),
        (|g| floats(g, shape![0]).and_then(|x| nn::mse(g, x, x)), "at least one term"),
        (|g| batch_norm(g, shape![2, 3], |norm| norm.momentum(f32::NAN)), "momentum"),
        (|g| batch_norm(g, shape![2, 3], |norm| norm.momentum(1.5)), "momentum"),
        (|g| batch_norm(g, shape![2, 3], |norm| norm.epsilon(-1.0)), "epsilon"),
        (|g| batch_norm(g, shape![2, 1], |norm| norm), "shape [2, 3], not [2, 1]"),
        (|g| batch_norm(g, shape![1, 3, 1], |norm| norm), "more than one value per channel"),
        (|g| layer_norm(g, &[3], shape![2, 1], 1e-5), "shape [2, 3], not [2, 1]"),
        (|g| layer_norm(g, &[1], shape![2, 3], 1e-5), "shape [2, 1], not [2, 3]"),
        (|g| layer_norm(g, &[2, 3], shape![3], 1e-5), "shape [2, 3], not [3]"),
        (|g| layer_norm(g, &[], shape![3], 1e-5), "one axis"),
        (|g| layer_norm(g, &[3], shape![3], f32::NAN), "epsilon"),
        (|g| gru(g, shape![3, 2, 4]), "shape [1, 2, 4], not [3, 2, 4]"),
        (|g| gru(g, shape![1, 2, 1]), "shape [1, 2, 4], not [1, 2, 1]"),
    ];
    for (build, words) in cases {
        assert_refused(build(&mut GraphBuilder::new()), InvalidGraph, &[words, file!()]);
    }
    let mut g = GraphBuilder::new();
    let x = floats(&mut g, shape![]).unwrap();
    let outcome = Optimizer::adam().epsilon(f64::INFINITY).minimize(&mut g, x, x);
    assert_refused(outcome, InvalidArgument, &["epsilon"]);
}

type Loss = fn(&mut GraphBuilder, Value) -> Result<Value>;

/// Gives the outcome of a step that must change nothing.
fn refused_step(loss: Loss, x: &Tensor, rate: f32) -> Result<()> {
    let mut g = GraphBuilder::new();
    let shape = ["a", "b"].map(Dim::from);
    let (input, speed) = (
        g.input("x", x.dtype(), &shape[..x.shape().len()])?,
        g.input("rate", DType::F32, shape![])?,
    );
    let loss = loss(&mut g, input)?;
    let step = Optimizer::sgd().clip_norm(1.0).minimize(&mut g, loss, speed)?;
    g.training_entry("train", &[input, speed], &[], step)?;
    let mut trainer = Trainer::new(&g.seal()?, Options::default().threads(1))?;
    let before = trainer.weights()?;
    let outcome = trainer.run("train", &[x.view(), filled(rate, &[]).view()]).map(drop);
    assert!(trainer.steps() == 0 && trainer.weights()? == before);
    outcome
}

/// Its gradient is `x`.
fn dot(g: &mut GraphBuilder, x: Value) -> Result<Value> {
    let weight = g.variable("weight", filled(0.0, &[3]))?;
    let terms = g.mul(x, weight)?;
    g.sum(terms, &[0])
}

fn against_zero(g: &mut GraphBuilder, y: Value) -> Result<Value> {
    let zero = g.sub(y, y)?;
    nn::mse(g, y, zero)
}

fn normed(g: &mut GraphBuilder, x: Value) -> Result<Value> {
    let y = BatchNorm::new(g, "norm", 3)?.forward(g, x, Mode::Train)?;
    against_zero(g, y)
}

fn normed_in_a_network(g: &mut GraphBuilder, x: Value) -> Result<Value> {
    let mut inner = GraphBuilder::new();
    let input = floats(&mut inner, shape!["batch", 3])?;
    let y = BatchNorm::new(&mut inner, "norm", 3)?.forward(&mut inner, input, Mode::Eval)?;
    inner.entry("main", &[input], &[("y", y)])?;
    let y = Network::new(g, "", &inner.seal()?)?.forward(g, &[x], Mode::Train)?[0];
    against_zero(g, y)
}

fn embedded(g: &mut GraphBuilder, x: Value) -> Result<Value> {
    let y = nn::Embedding::new(g, "table", 3, 2)?.forward(g, x)?;
    against_zero(g, y)
}

fn classified(g: &mut GraphBuilder, labels: Value) -> Result<Value> {
    let logits = g.variable("logits", filled(0.0, &[2, 3, 5]))?;
    nn::cross_entropy(g, logits, labels)
}

#[test]
fn bad_batches_are_refused_and_are_no_step() {
    let integers = |value: i64, shape: &[usize]| {
        Tensor::new(&vec![value; shape.iter().product()], shape).unwrap()
    };
    let cases: &[(Loss, _, _, _, _)] = &[
        (dot, filled(1.4e19, &[3]), 0.1, NonFinite, "the norm of the gradients"),
        (dot, filled(1.0, &[3]), -0.1, NonFinite, "the learning rate is negative"),
        (normed, filled(1.0, &[1, 3]), 0.1, InvalidInput, "more than one value per channel"),
        (normed_in_a_network, filled(1.0, &[1, 3]), 0.1, InvalidInput, "more than one value"),
        (embedded, integers(0, &[0]), 0.1, InvalidInput, "at least one term"),
        (embedded, integers(-1, &[1]), 0.1, InvalidInput, "negative index"),
        (embedded, integers(i64::MIN, &[1]), 0.1, InvalidInput, "out of range"),
        (embedded, integers(3, &[1]), 0.1, InvalidInput, "input `x`"),
        (classified, integers(0, &[3, 2]), 0.1, InvalidInput, "a = 3"),
        (classified, integers(-100, &[2, 3]), 0.1, NonFinite, "holds NaN"),
    ];
    for (loss, x, rate, kind, words) in cases {
        assert_refused(refused_step(*loss, x, *rate), *kind, &[words]);
    }
}
