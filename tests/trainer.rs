//! What a trainer promises: it resumes exactly, refuses bad steps whole, and feeds models.

mod common;

use common::*;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use steadygraph::nn::{self, Optimizer};
use steadygraph::{
    DType, ErrorKind, GraphBuilder, Model, Options, Publisher, Tensor, Trainer, shape,
};

fn trainer(threads: usize) -> Trainer {
    let mut trainer = Trainer::new(&trainable(), Options::default().threads(threads)).unwrap();
    trainer.seed(11);
    trainer
}

/// The data and the rate follow from the step.
fn batch(step: u64, rows: usize) -> [Tensor; 3] {
    let mut rng = fastrand::Rng::with_seed(step);
    let labels: Vec<i64> = (0..rows).map(|_| rng.i64(0..3)).collect();
    let pixels: Vec<f32> = (0..50 * rows)
        .map(|at| rng.f32() + f32::from(at as i64 % 50 % 3 == labels[at / 50]))
        .collect();
    let rate = 0.01 * (1.0 - step as f32 / 300.0);
    [
        Tensor::new(&pixels, &[rows, 2, 5, 5]),
        Tensor::new(&labels, &[rows]),
        Tensor::new(&[rate], &[]),
    ]
    .map(Result::unwrap)
}

fn step(trainer: &mut Trainer, inputs: &[Tensor; 3]) -> steadygraph::Result<f32> {
    Ok(trainer.run("train", &inputs.each_ref().map(Tensor::view))?.get(0)?.as_slice()?[0])
}

fn train_to(trainer: &mut Trainer, end: u64) {
    (trainer.steps()..end).for_each(|at| _ = step(trainer, &batch(at, 16)).unwrap());
}

fn everything(trainer: &Trainer) -> Tensors {
    let file = tempfile::NamedTempFile::new().unwrap();
    trainer.save(file.path()).unwrap();
    read(file.path())
}

#[test]
fn two_hundred_steps_equal_a_hundred_a_kill_a_resume_and_a_hundred_more() {
    if let Some(folder) = std::env::var_os("STEADYGRAPH_TEST_VICTIM") {
        let mut trainer = trainer(1);
        train_to(&mut trainer, 100);
        trainer.publish(&mut Publisher::new(folder).unwrap()).unwrap();
        println!("published");
        train_to(&mut trainer, 150);
        return std::thread::sleep(PATIENCE);
    }
    let (folder, name) =
        (tempfile::tempdir().unwrap(), std::thread::current().name().unwrap().to_string());
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", &name, "--nocapture"]).env("STEADYGRAPH_TEST_VICTIM", folder.path());
    let mut victim = command.stdout(Stdio::piped()).spawn().unwrap();
    assert!(
        BufReader::new(victim.stdout.take().unwrap())
            .lines()
            .any(|line| line.unwrap().contains("published"))
    );
    victim.kill().unwrap();
    victim.wait().unwrap();

    let (mut straight, mut resumed) =
        (trainer(1), Trainer::new(&trainable(), Options::default()).unwrap());
    resumed.resume(&folder).unwrap();
    assert_eq!(resumed.steps(), 100);
    // Evaluating on the way changes nothing.
    resumed.run("classify", &[batch(0, 3)[0].view()]).unwrap();
    train_to(&mut resumed, 200);
    train_to(&mut straight, 200);
    assert_eq!(everything(&resumed), everything(&straight));
    let losses =
        [&mut trainer(1), &mut resumed].map(|trainer| step(trainer, &batch(200, 256)).unwrap());
    assert!(losses[1] < losses[0] / 4.0, "{losses:?}");

    let mut reseeded = trainer(1);
    reseeded.seed(12);
    train_to(&mut reseeded, 200);
    assert_ne!(reseeded.weights().unwrap(), straight.weights().unwrap(), "dropout drew nothing");
}

#[test]
fn steps_do_not_depend_on_the_threads() {
    let [alone, shared] = [1, 3].map(|threads| {
        let mut trainer = trainer(threads);
        (0..3).for_each(|at| _ = step(&mut trainer, &batch(at, 3000)).unwrap());
        everything(&trainer)
    });
    assert!(alone == shared);
}

#[test]
fn a_bad_step_is_refused_by_name_and_changes_nothing() {
    let mut trainer = trainer(1);
    train_to(&mut trainer, 5);
    let before = everything(&trainer);
    let faults = [
        (0, filled(f32::NAN, &[16, 2, 5, 5]), ErrorKind::NonFinite, "`norm.running_mean`"),
        (0, filled(f32::INFINITY, &[16, 2, 5, 5]), ErrorKind::NonFinite, "refused"),
        (1, Tensor::new(&[3i64; 16], &[16]).unwrap(), ErrorKind::InvalidInput, "`labels`"),
        (1, Tensor::new(&[-1i64; 16], &[16]).unwrap(), ErrorKind::InvalidInput, "`labels`"),
        (2, filled(f32::NAN, &[]), ErrorKind::NonFinite, "learning rate"),
    ];
    for (position, bad, kind, words) in faults {
        let mut inputs = batch(5, 16);
        inputs[position] = bad;
        assert_refused(step(&mut trainer, &inputs), kind, &[words]);
        assert!(everything(&trainer) == before && trainer.steps() == 5);
    }
    train_to(&mut trainer, 6);
}

#[test]
fn a_gradient_whose_square_would_overflow_is_refused() {
    let mut g = GraphBuilder::new();
    let (x, rate) = (
        g.input("x", DType::F32, shape![1]).unwrap(),
        g.input("rate", DType::F32, shape![]).unwrap(),
    );
    let loss = nn::Linear::without_bias(&mut g, "last", 1, 1).unwrap().forward(&mut g, x).unwrap();
    let step = Optimizer::adam().minimize(&mut g, loss, rate).unwrap();
    g.training_entry("train", &[x, rate], &[], step).unwrap();
    let graph = g.seal().unwrap();
    let outcome = Trainer::new(&graph, Options::default())
        .unwrap()
        .run("train", &[filled(1e20, &[1]).view(), filled(1.0, &[]).view()])
        .map(drop);
    assert_refused(outcome, ErrorKind::NonFinite, &["gradient of `last.weight`", "1e20"]);
    assert_refused(
        Model::new(&graph, Options::default()),
        ErrorKind::InvalidArgument,
        &["Trainer"],
    );
}

#[test]
fn a_model_takes_just_what_it_needs_and_a_trainer_takes_plain_weights() {
    let (mut trainer, folder) = (trainer(1), tempfile::tempdir().unwrap());
    train_to(&mut trainer, 20);
    trainer.publish(&mut Publisher::new(&folder).unwrap()).unwrap();
    let model = Model::new(&trainable(), Options::default()).unwrap();
    assert_eq!(model.restore(&folder).unwrap().version().step(), Some(20));
    assert_eq!((model.variables().len(), model.entries().len()), (7, 1));
    let [x, ..] = batch(99, 4);
    let own = trainer.run("classify", &[x.view()]).unwrap().get(0).unwrap().to_tensor().unwrap();
    assert!(
        distance(&run(&model, &[("x".into(), x)].into()), &[("logits".into(), own)].into()) < 1e-5
    );

    let (plain, mut fresh) = (folder.path().join("plain.safetensors"), self::trainer(1));
    steadygraph::checkpoint::write(&plain, &trainer.weights().unwrap()).unwrap();
    assert_refused(fresh.resume(&plain), ErrorKind::Mismatch, &["not a trainer's", "`restore`"]);
    fresh.restore(&plain).unwrap();
    assert_eq!((fresh.weights().unwrap(), fresh.steps()), (trainer.weights().unwrap(), 0));

    let (before, mut damaged) = (everything(&fresh), everything(&trainer));
    damaged.insert("norm.weight".into(), filled(f32::NAN, &[6]));
    steadygraph::checkpoint::write(&plain, &damaged).unwrap();
    assert_refused(fresh.resume(&plain), ErrorKind::NonFinite, &["norm.weight"]);
    assert!(everything(&fresh) == before);
}

#[test]
fn updates_all_see_the_old_values_and_no_derived_weight_goes_stale() {
    let matrix = |values: [f32; 4]| Tensor::new(&values, &[2, 2]).unwrap();
    let mut g = GraphBuilder::new();
    let [a, b, c] = [("a", 1.0), ("b", 5.0), ("c", 9.0)].map(|(name, first)| {
        g.variable(name, matrix([first, first + 1.0, first + 2.0, first + 3.0])).unwrap()
    });
    let (turned, x) =
        (g.transpose(c, &[1, 0]).unwrap(), g.input("x", DType::F32, shape![2, 2]).unwrap());
    let product = g.matmul(x, a).unwrap();
    g.entry("read", &[x], &[("product", product)]).unwrap();
    let updates =
        [(a, b), (b, a), (c, turned)].map(|(variable, value)| g.assign(variable, value).unwrap());
    let twice = updates[0].clone().and(g.assign(a, c).unwrap());
    assert_refused(
        g.training_entry("twice", &[], &[], twice),
        ErrorKind::InvalidGraph,
        &["`a` twice"],
    );
    assert_refused(g.assign(x, a), ErrorKind::InvalidGraph, &["not a variable"]);
    g.training_entry(
        "swap",
        &[],
        &[("old", a)],
        updates.into_iter().reduce(|all, one| all.and(one)).unwrap(),
    )
    .unwrap();

    let mut trainer = Trainer::new(&g.seal().unwrap(), Options::default()).unwrap();
    let first = |outputs: steadygraph::Outputs| outputs.get(0).unwrap().to_tensor().unwrap();
    assert_eq!(first(trainer.run("swap", &[]).unwrap()), matrix([1.0, 2.0, 3.0, 4.0]));
    assert_eq!(
        first(trainer.run("read", &[matrix([1.0, 0.0, 0.0, 1.0]).view()]).unwrap()),
        matrix([5.0, 6.0, 7.0, 8.0])
    );
    let weights = trainer.weights().unwrap();
    assert_eq!(
        [&weights["b"], &weights["c"]],
        [&matrix([1.0, 2.0, 3.0, 4.0]), &matrix([9.0, 11.0, 10.0, 12.0])]
    );
    assert_eq!(trainer.steps(), 0);
}

#[test]
fn frozen_variables_stay_and_have_no_optimizer_state() {
    let mut g = GraphBuilder::new();
    let (x, rate) = (
        g.input("x", DType::F32, shape![1, 2]).unwrap(),
        g.input("rate", DType::F32, shape![]).unwrap(),
    );
    let layers =
        ["first", "second", "third"].map(|name| nn::Linear::new(&mut g, name, 2, 2).unwrap());
    let y = layers.iter().fold(x, |x, layer| layer.forward(&mut g, x).unwrap());
    let loss = nn::mse(&mut g, y, x).unwrap();
    g.freeze("second").unwrap();
    assert_refused(g.freeze("sec"), ErrorKind::InvalidArgument, &["`sec`"]);
    assert_refused(
        Optimizer::sgd().only("second").minimize(&mut g, loss, rate),
        ErrorKind::InvalidGraph,
        &["no variable"],
    );
    let step = Optimizer::adam().only("*.weight").minimize(&mut g, loss, rate).unwrap();
    g.training_entry("train", &[x, rate], &[], step).unwrap();
    let mut trainer = Trainer::new(&g.seal().unwrap(), Options::default()).unwrap();
    let before = trainer.weights().unwrap();
    trainer.run("train", &[filled(1.0, &[1, 2]).view(), filled(0.1, &[]).view()]).unwrap();
    let after = everything(&trainer);
    let changed: Vec<_> = before.keys().filter(|&name| before[name] != after[name]).collect();
    assert_eq!(changed, ["first.weight", "third.weight"]);
    assert_eq!(after.keys().filter(|name| name.ends_with("exp_avg")).count(), 2);
}

#[test]
fn the_label_minus_100_leaves_its_term_out() {
    let mut g = GraphBuilder::new();
    let logits = g
        .constant(Tensor::new(&[1f32, 3.0, 1.0, 1.0, 4.0, 1.0].map(f32::ln), &[3, 2]).unwrap())
        .unwrap();
    let labels = g.constant(Tensor::new(&[1i32, -100, 1], &[3]).unwrap()).unwrap();
    let loss = nn::cross_entropy(&mut g, logits, labels).unwrap();
    g.entry("main", &[], &[("loss", loss)]).unwrap();
    let loss = run(&Model::new(&g.seal().unwrap(), Options::default()).unwrap(), &Tensors::new());
    assert!((loss["loss"].as_slice::<f32>().unwrap()[0] + (0.75f32 * 0.2).ln() / 2.0).abs() < 1e-6);
}

#[test]
fn draws_follow_the_builders_seed_and_change_with_each_run() -> steadygraph::Result<()> {
    let draws = |seed, reseed: Option<u64>| -> steadygraph::Result<Vec<u32>> {
        let mut g = GraphBuilder::with_seed(seed);
        let (draw, kept) = (g.uniform(shape![])?, g.variable("kept", filled(0.0, &[]))?);
        let updates = g.assign(kept, draw)?;
        g.entry("look", &[], &[("draw", draw)])?;
        g.training_entry("train", &[], &[("draw", draw)], updates)?;
        let mut trainer = Trainer::new(&g.seal()?, Options::default().threads(1))?;
        reseed.into_iter().for_each(|seed| trainer.seed(seed));
        let draw = |entry| Ok(trainer.run(entry, &[])?.get(0)?.as_slice::<f32>()?[0].to_bits());
        ["look", "look", "train", "look", "train"].into_iter().map(draw).collect()
    };
    assert_eq!(draws(1, None)?, draws(2, Some(1))?);
    let all = [draws(1, None)?, draws(2, None)?].concat();
    assert_eq!(std::collections::BTreeSet::from_iter(&all).len(), all.len());
    Ok(())
}
