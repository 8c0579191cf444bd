//! Restores in place: the weights are held once, and all other promises of a restore still hold.

mod common;

use common::*;
use std::time::Duration;
use steadygraph::ErrorKind::{Busy, Corrupt, Incomplete, Mismatch, NonFinite, NotFound};
use steadygraph::memory::Purpose;
use steadygraph::{Binding, Model, Options, Publisher, RestorePolicy, Tensor, Trainer, checkpoint};

fn in_place() -> Options {
    Options::default().restore_policy(RestorePolicy::InPlace)
}

fn serving_one(options: Options) -> Model {
    let model = Model::new(&graph(), options).unwrap();
    model.assign(&weights(1.0)).unwrap();
    model
}

#[test]
fn the_weights_are_held_once_and_the_files_copy_is_given_back() {
    let model = Model::new(&steadygraph::onnx::load(POLICY).unwrap(), in_place()).unwrap();
    let (swapping, inputs, mut after_first) = (load(POLICY), read(POLICY_INPUT), None);
    for path in policy_checkpoints() {
        assert_eq!(
            model.restore(&path).unwrap().version(),
            swapping.restore(&path).unwrap().version()
        );
        assert!(run(&model, &inputs) == run(&swapping, &inputs));
        let blocks = model.memory().blocks;
        assert_eq!(*after_first.get_or_insert(blocks.clone()), blocks);
    }
    let banks = [model, swapping].map(|model| {
        model.memory().blocks.iter().filter(|block| block.purpose == Purpose::Weights).count()
    });
    assert_eq!(banks, [1, 2]);
}

#[test]
fn every_kind_of_bad_checkpoint_changes_nothing() {
    let (model, folder) = (serving_one(in_place()), tempfile::tempdir().unwrap());
    let path = folder.path().join("bad.safetensors");
    let assert_unchanged = || assert_eq!((served(&model), model.version().sequence()), (1.0, 1));
    let (tied, square) = (Binding::new().tie("twin", "fc3.weight"), [WIDTH, WIDTH]);
    for (name, tensor, kind) in [
        ("fc3.weight", Some(filled(f32::NAN, &square)), NonFinite),
        ("fc3.weight", Tensor::new(&[1e300; WIDTH * WIDTH], &square).ok(), NonFinite),
        ("fc3.weight", Tensor::new(&[2i64; WIDTH * WIDTH], &square).ok(), Mismatch),
        ("fc3.weight", Some(filled(2.0, &[WIDTH])), Mismatch),
        ("fc3.weight", None, Mismatch),
        ("stray", Some(filled(2.0, &square)), Mismatch),
        ("twin", Some(filled(3.0, &square)), Mismatch),
    ] {
        let mut tensors = weights(2.0);
        tensors.remove(name);
        tensors.extend(tensor.map(|tensor| (name.into(), tensor)));
        checkpoint::write(&path, &tensors).unwrap();
        assert_refused(model.assign_with(&tensors, &tied), kind, &[name]);
        assert_refused(model.restore_with(&path, &tied), kind, &[name, "bad.safetensors"]);
        assert_unchanged();
    }
    checkpoint::write(&path, &weights(2.0)).unwrap();
    let good = std::fs::read(&path).unwrap();
    let mut flipped = good.clone();
    flipped[good.len() - 4] ^= 1;
    for (bytes, kind) in [(&good[..good.len() - 1], Incomplete), (&flipped, Corrupt)] {
        std::fs::write(&path, bytes).unwrap();
        assert_refused(model.restore(&path), kind, &["`fc3.weight`"]);
    }
    assert_refused(model.restore(folder.path().join("none")), NotFound, &["none"]);
    assert_unchanged();
    std::fs::write(&path, good).unwrap();
    assert_eq!((model.restore(&path).unwrap().version().sequence(), served(&model)), (2, 2.0));
}

#[test]
fn an_index_that_the_assign_program_refuses_is_rolled_back() {
    assert_a_refused_index_changes_nothing(in_place());
}

#[test]
fn readers_never_see_a_mixed_version() {
    assert_readers_see_one_version(in_place(), 1000);
}

#[test]
fn a_pin_times_the_restore_out_and_is_named() {
    let model = serving_one(in_place().restore_timeout(Duration::from_millis(5)));
    let (mut holder, line) = (model.session().unwrap(), line!());
    holder.pin();
    assert_refused(model.assign(&weights(2.0)), Busy, &[&format!("in_place.rs:{line}")]);
    assert_eq!((served_by(&mut holder).0, served(&model)), (1.0, 1.0));
    holder.unpin();
    model.assign(&weights(2.0)).unwrap();
    assert_eq!(served_by(&mut holder).0, 2.0);
}

#[test]
fn runs_go_on_while_a_restore_waits_for_a_pin() {
    let model = serving_one(in_place().restore_timeout(PATIENCE));
    let (mut pinned, mut free) = (model.session().unwrap(), model.session().unwrap());
    pinned.pin();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| model.assign(&weights(2.0)).unwrap());
        for _ in 0..200 {
            assert_eq!((served_by(&mut pinned).0, served_by(&mut free).0), (1.0, 1.0));
            std::thread::sleep(Duration::from_micros(200));
        }
        assert!(!writer.is_finished());
        pinned.unpin();
    });
    assert_eq!((served_by(&mut pinned).0, served_by(&mut free).0), (2.0, 2.0));
}

#[test]
fn a_partial_restore_equals_one_by_a_swap_also_in_derived_weights() {
    let file = |name: &str| format!("tests/fixtures/models/resnet/{name}");
    let (graph, inputs) =
        (steadygraph::onnx::load(file("sg.onnx")).unwrap(), read(file("input.safetensors")));
    let models =
        [in_place(), Options::default()].map(|options| Model::new(&graph, options).unwrap());
    let mut last = run(&models[0], &inputs);
    for variable in graph.variables() {
        let [own, swapped] = models.each_ref().map(|model| {
            let only = Binding::new().only(variable.name());
            (
                model.restore_with(file("b.safetensors"), &only).unwrap().version(),
                run(model, &inputs),
            )
        });
        assert!(own == swapped && own.1 != last, "{}", variable.name());
        last = own.1;
    }
}

#[test]
fn a_follower_passes_a_bad_checkpoint_and_outlasts_a_pin() {
    let brief = Duration::from_millis(1);
    let model = serving_one(in_place().poll_interval(brief).restore_timeout(brief));
    let (folder, mut session) = (tempfile::tempdir().unwrap(), model.session().unwrap());
    let (mut publisher, follower) =
        (Publisher::new(&folder).unwrap(), model.follow(&folder).unwrap());
    publisher.publish(weights(2.0).iter().skip(1), 2).unwrap();
    eventually(|| follower.status().refused == 1);
    session.pin();
    publisher.publish(&weights(3.0), 3).unwrap();
    eventually(|| follower.status().last_error.is_some_and(|cause| cause.kind() == Busy));
    assert_eq!(served(&model), 1.0);
    session.unpin();
    eventually(|| model.version().step() == Some(3));
    assert_eq!(served_by(&mut session).0, 3.0);
}

#[test]
fn a_trainer_resumes_in_place_or_not_at_all() {
    let folder = tempfile::tempdir().unwrap();
    let saved = |trainer: &Trainer, name: &str| {
        trainer.save(folder.path().join(name)).unwrap();
        read(folder.path().join(name))
    };
    let [mut ahead, mut behind] = [(); 2].map(|()| Trainer::new(&trainable(), in_place()).unwrap());
    let pixels = Tensor::new(&Vec::from_iter((0..100u8).map(f32::from)), &[2, 2, 5, 5]).unwrap();
    let batch = [pixels, Tensor::new(&[0i64, 2], &[2]).unwrap(), filled(0.1, &[])];
    ahead.run("train", &batch.each_ref().map(Tensor::view)).unwrap();
    let (before, mut bad) = (saved(&behind, "behind"), saved(&ahead, "ahead"));
    bad.insert("norm.weight".into(), filled(f32::NAN, &[6]));
    checkpoint::write(folder.path().join("bad"), &bad).unwrap();
    assert_refused(behind.resume(folder.path().join("bad")), NonFinite, &["`norm.weight`"]);
    assert!(saved(&behind, "behind") == before);
    behind.resume(folder.path().join("ahead")).unwrap();
    assert!(saved(&behind, "behind") == saved(&ahead, "ahead") && behind.steps() == 1);
}
