//! Large checkpoints, and a trainer's weights alone beside the checkpoints that it resumes from.

mod common;

use common::*;
use std::path::{Path, PathBuf};
use steadygraph::{ErrorKind, Model, Options, Publisher, Tensor, Trainer, checkpoint};

fn trainer() -> Trainer {
    Trainer::new(&trainable(), Options::default().threads(1)).unwrap()
}

fn step(trainer: &mut Trainer) {
    let pixels = Vec::from_iter((0..100).map(|at| (at + trainer.steps()) as f32 / 100.0));
    let inputs =
        [Tensor::new(&pixels, &[2, 2, 5, 5]), Tensor::new(&[0i64, 2], &[2]), Ok(filled(0.01, &[]))];
    trainer.run("train", &inputs.map(Result::unwrap).each_ref().map(Tensor::view)).unwrap();
}

/// Trains up to `end`, and publishes everything at the steps of `whole` and else the weights alone.
fn train(trainer: &mut Trainer, publisher: &mut Publisher, end: u64, whole: &[u64]) {
    while trainer.steps() < end {
        step(trainer);
        match whole.contains(&trainer.steps()) {
            true => trainer.publish(publisher).unwrap(),
            false => trainer.publish_weights(publisher).unwrap(),
        };
    }
}

fn published(folder: &Path) -> Vec<(u64, PathBuf)> {
    let step = |path: PathBuf| {
        let digits = path.to_str()?.strip_suffix(".safetensors")?.rsplit_once("-step")?.1;
        Some((digits.parse().ok()?, path.clone()))
    };
    files_in(folder).into_iter().filter_map(step).collect()
}

fn steps_in(folder: &Path) -> Vec<u64> {
    published(folder).into_iter().map(|(step, _)| step).collect()
}

fn resumed(folder: &Path) -> Trainer {
    let mut trainer = trainer();
    trainer.resume(folder).map(|()| trainer).unwrap()
}

#[test]
fn weights_alone_serve_workers_and_are_refused_for_a_resume() {
    let (folder, mut trainer) = (tempfile::tempdir().unwrap(), trainer());
    step(&mut trainer);
    trainer.set_record("position", filled(1.0, &[]));
    let path = trainer.publish_weights(&mut Publisher::new(&folder).unwrap()).unwrap();
    assert!(read_plainly(&path) == trainer.weights().unwrap());
    let model = Model::new(&trainable(), Options::default()).unwrap();
    assert_eq!(model.restore(&folder).unwrap().version().step(), Some(1));
    for location in [folder.path(), &path] {
        assert_refused(trainer.resume(location), ErrorKind::Mismatch, &["`publish`", "`restore`"]);
    }
}

#[test]
fn weights_alone_never_push_out_what_a_resume_needs() {
    let (folder, mut first) = (tempfile::tempdir().unwrap(), trainer());
    let folder = folder.path();
    train(&mut first, &mut Publisher::new(folder).unwrap().keep(2), 9, &[1, 3, 5]);
    assert_eq!(steps_in(folder), [3, 5, 8, 9]);
    // A file that is named is never exchanged for another.
    assert_refused(trainer().resume(&published(folder)[3].1), ErrorKind::Mismatch, &["trainer's"]);

    // The next publisher has only the files to tell the kinds by.
    let (mut second, mut publisher) = (resumed(folder), Publisher::new(folder).unwrap().keep(1));
    assert_eq!(second.steps(), 5);
    train(&mut second, &mut publisher, 9, &[]);
    assert!(second.weights().unwrap() == first.weights().unwrap());
    assert_eq!((steps_in(folder), resumed(folder).steps()), (vec![5, 9], 5));
    train(&mut second, &mut publisher, 12, &[11]);
    assert_eq!((steps_in(folder), resumed(folder).steps()), (vec![11, 12], 11));
}

#[test]
fn a_damaged_checkpoint_is_not_passed_over_in_silence() {
    let folder = tempfile::tempdir().unwrap();
    train(&mut trainer(), &mut Publisher::new(&folder).unwrap(), 3, &[1, 2]);
    let path = &published(folder.path())[1].1;
    overwrite(path, &std::fs::read(path).unwrap()[..100]);
    let refusal = trainer().resume(&folder).unwrap_err();
    assert!(refusal.to_string().contains("step000000002"), "{refusal}");
}

#[test]
fn a_whole_checkpoint_may_follow_the_weights_of_its_step() {
    let (folder, mut trainer) = (tempfile::tempdir().unwrap(), trainer());
    let mut publisher = Publisher::new(&folder).unwrap();
    train(&mut trainer, &mut publisher, 2, &[]);
    let model = Model::new(&trainable(), Options::default()).unwrap();
    let follower = model.follow(&folder).unwrap();
    trainer.publish(&mut publisher).unwrap();
    for again in [Trainer::publish, Trainer::publish_weights] {
        assert_refused(again(&trainer, &mut publisher), ErrorKind::InvalidArgument, &["step 2"]);
    }
    publisher.finish().unwrap();
    assert_eq!(resumed(folder.path()).steps(), 2);
    eventually(|| follower.status().finished);
    assert_eq!((model.version().step(), follower.status().refused), (Some(2), 0));
}

#[test]
fn in_the_background_a_whole_checkpoint_is_not_skipped_for_weights_alone() {
    let (folder, mut trainer) = (tempfile::tempdir().unwrap(), trainer());
    let mut publisher = Publisher::new(&folder).unwrap().keep(1).in_background();
    for round in 0..10 {
        let whole = 5 * round + 3;
        train(&mut trainer, &mut publisher, whole + 2, &[whole]);
        publisher.flush().unwrap();
        assert_eq!(steps_in(folder.path()), [whole, whole + 2]);
    }
}

/// It is large enough for several threads to check it, and for write-back to start early.
#[test]
fn a_large_checkpoint_is_whole_and_its_first_fault_is_named() {
    let count = 3_000_001;
    let ramp = |k: f32| Vec::from_iter((0..count).map(|at| at as f32 * k));
    let named = |values: &[Vec<f32>; 3]| {
        let tensors = values.iter().map(|values| Tensor::new(values, &[count]).unwrap());
        Tensors::from_iter(["a", "b", "c"].map(String::from).into_iter().zip(tensors))
    };
    let (folder, mut values) = (tempfile::tempdir().unwrap(), [1.0, -2.0, 0.5].map(ramp));
    let (mut publisher, tensors) = (Publisher::new(&folder).unwrap(), named(&values));
    let path = publisher.publish(&tensors, 1).unwrap();
    assert!(checkpoint::read(&path).unwrap() == tensors && read_plainly(&path) == tensors);

    (values[1][count - 1], values[2][0]) = (f32::NAN, f32::INFINITY);
    let refused = publisher.publish(&named(&values), 2);
    assert_refused(refused, ErrorKind::NonFinite, &["`b`", "position 3000000"]);
    assert_eq!(steps_in(folder.path()), [1]);
}
