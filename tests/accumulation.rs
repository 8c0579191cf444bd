//! Steps along the mean gradient of several batches.

mod common;

use common::*;
use steadygraph::nn::{self, Mode, Optimizer};
use steadygraph::{DType, ErrorKind, GraphBuilder, Options, Result, TensorView, Trainer, shape};

const WIDTH: usize = 64;

/// `train` takes a whole step, or with `in_parts`, `add` and `step` do.
fn trainer(optimizer: &Optimizer, in_parts: bool, mode: Mode) -> Result<Trainer> {
    let mut builder = GraphBuilder::with_seed(1);
    let g = &mut builder;
    let x = g.input("x", DType::F32, shape!["batch", WIDTH])?;
    let labels = g.input("labels", DType::I64, shape!["batch"])?;
    let rate = g.input("rate", DType::F32, shape![])?;
    let hidden = nn::Linear::without_bias(g, "fc", WIDTH, 512)?.forward(g, x)?;
    let hidden = nn::BatchNorm::new(g, "norm", 512)?.forward(g, hidden, mode)?;
    let hidden = g.tanh(hidden)?;
    let hidden = nn::dropout(g, hidden, 0.2, mode)?;
    let logits = nn::Linear::new(g, "head", 512, 3)?.forward(g, hidden)?;
    let loss = nn::cross_entropy(g, logits, labels)?;
    if in_parts {
        let parts = optimizer.accumulate(g, loss, rate)?;
        g.training_entry("add", &[x, labels], &[("loss", loss)], parts.add)?;
        g.training_entry("step", &[rate], &[], parts.step)?;
    } else {
        let step = optimizer.minimize(g, loss, rate)?;
        g.training_entry("train", &[x, labels, rate], &[("loss", loss)], step)?;
    }
    Trainer::new(&builder.seal()?, Options::default())
}

/// Runs `add` or `train` on these samples of an endless set.
fn feed(trainer: &mut Trainer, entry: &str, samples: std::ops::Range<usize>) -> Result<()> {
    let elements = samples.start * WIDTH..samples.end * WIDTH;
    let x: Vec<f32> = elements.map(|at| ((at * at % 1013) as f32).sin()).collect();
    let labels: Vec<i64> = samples.map(|sample| sample as i64 % 3).collect();
    let inputs = [
        TensorView::new(&x, &[labels.len(), WIDTH])?,
        TensorView::new(&labels, &[labels.len()])?,
        TensorView::new(&[0.01f32], &[])?,
    ];
    trainer.run(entry, &inputs[..if entry == "add" { 2 } else { 3 }]).map(drop)
}

fn step(trainer: &mut Trainer, rate: f32) -> Result<()> {
    trainer.run("step", &[TensorView::new(&[rate], &[])?]).map(drop)
}

fn saved(trainer: &Trainer) -> Tensors {
    let folder = tempfile::tempdir().unwrap();
    trainer.save(folder.path().join("state.safetensors")).unwrap();
    read(folder.path())
}

#[test]
fn any_number_of_batches_step_as_one_that_holds_them_all() -> Result<()> {
    for optimizer in [
        Optimizer::sgd(),
        Optimizer::sgd().momentum(0.9).weight_decay(0.1).clip_norm(0.5).clip_value(0.01),
        Optimizer::rmsprop().epsilon(0.01),
        Optimizer::adamw().epsilon(0.01).clip_norm(0.5),
    ] {
        let mut whole = trainer(&optimizer, false, Mode::Eval)?;
        let mut in_parts = trainer(&optimizer, true, Mode::Eval)?;
        let (start, mut first) = (whole.weights()?, 0);
        for batches in [3, 1, 4, 2] {
            feed(&mut whole, "train", first..first + 5 * batches)?;
            for _ in 0..batches {
                feed(&mut in_parts, "add", first..first + 5)?;
                first += 5;
            }
            step(&mut in_parts, 0.01)?;
        }
        assert_eq!(in_parts.steps(), 4);
        assert!(distance(&whole.weights()?, &start) > 1e-4, "{optimizer:?}");
        assert!(distance(&in_parts.weights()?, &whole.weights()?) < 1e-6, "{optimizer:?}");
    }
    Ok(())
}

#[test]
fn each_batch_moves_the_statistics_and_a_checkpoint_between_two_goes_on_bit_for_bit() -> Result<()>
{
    let (optimizer, folder) = (Optimizer::adam().clip_norm(1.0), tempfile::tempdir().unwrap());
    let mut unbroken = trainer(&optimizer, true, Mode::Train)?;
    feed(&mut unbroken, "add", 0..4)?;
    unbroken.save(folder.path().join("half.safetensors"))?;
    let mut resumed = trainer(&optimizer, true, Mode::Train)?;
    resumed.resume(&folder)?;
    for trainer in [&mut unbroken, &mut resumed] {
        feed(trainer, "add", 4..8)?;
        step(trainer, 0.01)?;
    }
    let end = saved(&resumed);
    assert!(end == saved(&unbroken));
    assert_eq!(end["norm.num_batches_tracked"].as_slice::<i64>()?, [2]);
    assert!(end["steadygraph.optimizer.fc.weight.grad"] == filled(0.0, &[512, WIDTH]));
    Ok(())
}

#[test]
fn a_refused_part_changes_nothing() -> Result<()> {
    let mut trainer = trainer(&Optimizer::adam(), true, Mode::Train)?;
    assert_refused(step(&mut trainer, 0.01), ErrorKind::NonFinite, &["no batch was added"]);
    feed(&mut trainer, "add", 0..4)?;
    let before = saved(&trainer);
    let (x, labels) = (filled(f32::NAN, &[2, WIDTH]), TensorView::new(&[0i64, 1], &[2])?);
    assert_refused(trainer.run("add", &[x.view(), labels]), ErrorKind::NonFinite, &[]);
    assert_refused(step(&mut trainer, -1.0), ErrorKind::NonFinite, &["negative"]);
    assert!(saved(&trainer) == before);
    step(&mut trainer, 0.01)
}

#[test]
fn the_step_needs_no_copy_of_the_sums() -> Result<()> {
    let mut trainer = trainer(&Optimizer::adam(), true, Mode::Train)?;
    feed(&mut trainer, "add", 0..4)?;
    trainer.trim();
    let before = trainer.memory().committed_bytes;
    step(&mut trainer, 0.01)?;
    let taken = trainer.memory().committed_bytes - before;
    assert!(taken < 512 * WIDTH * 4, "{taken}");
    Ok(())
}
