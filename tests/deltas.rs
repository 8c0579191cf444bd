//! Delta checkpoints: what they cost, what is kept, and that they restore as full ones do.

mod common;
#[path = "common/deltas.rs"]
mod deltas;

use common::*;
use deltas::*;
use std::path::{Path, PathBuf};
use std::time::Duration;
use steadygraph::memory::{CountingAllocator, assert_no_growth};
use steadygraph::{Binding, DType, ErrorKind, Model, Options, Publisher, RestorePolicy, Tensor};
use steadygraph::{FollowUpdate, Trainer, checkpoint};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

struct Run {
    folder: tempfile::TempDir,
    publisher: Publisher,
    trainer: SlowTrainer,
    published: Vec<(PathBuf, Tensors)>,
}

impl Run {
    fn new(keep: usize) -> Self {
        let (folder, graph) = (tempfile::tempdir().unwrap(), every_kind_of_weight());
        let publisher = Publisher::new(&folder).unwrap().deltas(true).keep(keep);
        Self {
            folder,
            publisher,
            trainer: SlowTrainer::new(&graph, DType::BF16, 1),
            published: Vec::new(),
        }
    }

    fn publish(&mut self, share: f32) -> PathBuf {
        let tensors = self.trainer.step(share);
        let path = self.publisher.publish(&tensors, self.published.len() as u64).unwrap();
        self.published.push((path.clone(), tensors));
        path
    }

    fn steps_there(&self) -> Vec<usize> {
        (0..self.published.len()).filter(|&step| self.published[step].0.exists()).collect()
    }

    #[track_caller]
    fn assert_served(&self, model: &Model, step: usize) {
        assert_eq!(model.version().step(), Some(step as u64));
        assert_holds(model, &worker(), &self.published[step].1);
    }
}

fn in_bf16() -> Options {
    Options::default().dtype(DType::BF16).poll_interval(Duration::from_millis(1))
}

fn worker() -> Model {
    Model::new(&every_kind_of_weight(), in_bf16()).unwrap()
}

fn size(path: &Path) -> u64 {
    path.metadata().unwrap().len()
}

#[test]
fn after_any_publishes_skips_restarts_and_damage_a_delta_equals_a_cold_load() {
    let sets = steadygraph::InstructionSet::available();
    let counts = (0..36).map(|seed| {
        let options = Options::default().instruction_set(sets[seed / 12 % sets.len()]);
        assert_deltas_restore_as_cold_loads(&options, seed as u64, 40)
    });
    let [deltas, without_base, refused] =
        counts.fold([0; 3], |sums, counts| [0, 1, 2].map(|at| sums[at] + counts[at]));
    assert!(deltas > 500 && without_base > 3 && refused > 20, "{deltas} {without_base} {refused}");
}

#[test]
fn a_worker_that_has_the_base_reads_only_deltas_and_a_late_one_says_what_it_lacks() {
    for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
        let mut run = Run::new(100);
        let model = Model::new(&every_kind_of_weight(), in_bf16().restore_policy(policy)).unwrap();
        let base = run.publish(0.0);
        let paths = [(); 4].map(|()| run.publish(0.002));
        model.restore(&base).unwrap();
        std::fs::remove_file(&base).unwrap();
        for step in [1, 2, 4] {
            model.restore(&paths[step - 1]).unwrap();
            run.assert_served(&model, step);
        }
        let name = base.file_name().unwrap().to_str().unwrap();
        assert_refused(worker().restore(&run.folder), ErrorKind::Incomplete, &["its base", name]);
        assert_refused(model.restore(&paths[0]), ErrorKind::Incomplete, &["missing"]);

        // The publisher notices, and writes a new base.
        let (late, full) = (worker(), run.publish(0.002));
        assert!(!is_delta(&full) && is_delta(&run.publish(0.002)));
        late.restore(&run.folder).unwrap();
        run.assert_served(&late, 6);
    }
}

#[test]
fn a_delta_is_small_and_a_full_checkpoint_comes_when_deltas_stop_paying() {
    let mut run = Run::new(1000);
    let (full, first) = (size(&run.publish(0.0)), size(&run.publish(0.01)));
    assert!(first * 25 < full, "{first} of {full}");
    let paths = Vec::from_iter((0..60).map(|_| run.publish(0.01)));
    let bases = paths.iter().filter(|path| !is_delta(path)).count();
    assert!((3..10).contains(&bases), "{bases}");
    assert!(paths.iter().map(|path| size(path)).sum::<u64>() < 60 * full / 4);
    assert!((0..3).all(|_| !is_delta(&run.publish(3.0))) && is_delta(&run.publish(0.0)));

    let mut other = run.trainer.step(0.0);
    other.insert("more".into(), filled(1.0, &[1]));
    assert!(!is_delta(&run.publisher.publish(&other, 100).unwrap()));
    // The order in which the tensors are given does not matter.
    let path = run.publisher.publish(other.iter().rev(), 101).unwrap();
    assert!(is_delta(&path) && read(path) == other);
}

#[test]
fn retention_and_a_hold_keep_each_base_that_is_needed() {
    let (mut run, model) = (Run::new(2), worker());
    let follower = model.follow(&run.folder).unwrap();
    (0..5).for_each(|_| _ = run.publish(0.001));
    assert_eq!(run.steps_there(), [0, 3, 4]);
    steadygraph::hold(&run.folder, 3).unwrap();
    [3.0, 0.001, 0.001, 0.001].into_iter().for_each(|share| _ = run.publish(share));
    assert_eq!(run.steps_there(), [0, 3, 5, 7, 8]);
    eventually(|| follower.status().held_step == Some(3) && model.version().step() == Some(3));
    run.assert_served(&model, 3);

    steadygraph::release(&run.folder).unwrap();
    run.publish(0.001);
    assert_eq!(run.steps_there(), [5, 8, 9]);
    assert!(matches!(follower.wait_for(9, PATIENCE), FollowUpdate::Newer(_)));
    run.assert_served(&model, 9);
    run.publisher.finish().unwrap();
    eventually(|| follower.status().finished);
    assert!(follower.status().last_error.is_none());
}

#[test]
fn a_follower_falls_back_from_a_damaged_delta_and_says_why() {
    let (mut run, model) = (Run::new(10), worker());
    let paths = [(); 3].map(|()| run.publish(0.01));
    let mut bytes = std::fs::read(&paths[2]).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    overwrite(&paths[2], bytes);
    let follower = model.follow(&run.folder).unwrap();
    run.assert_served(&model, 1);
    assert_refused(
        follower.status().last_error.map_or(Ok(()), Err),
        ErrorKind::Corrupt,
        &["checksum"],
    );
    run.publish(0.01);
    follower.wait_for(3, PATIENCE);
    run.assert_served(&model, 3);
}

#[test]
fn any_damaged_byte_of_a_delta_is_refused_and_a_damaged_base_is_named() {
    let (mut run, warm) = (Run::new(10), worker());
    let (base, path, cold) = (run.publish(0.0), run.publish(0.001), worker());
    let bytes = std::fs::read(&path).unwrap();
    warm.restore(&base).unwrap();
    for at in 0..bytes.len() {
        let mut flipped = bytes.clone();
        flipped[at] ^= 1 << (at % 8);
        for damaged in [&flipped[..], &bytes[..at]] {
            overwrite(&path, damaged);
            assert!(warm.restore(&path).is_err() && cold.restore(&path).is_err(), "byte {at}");
        }
    }
    overwrite(&path, bytes);

    let mut other = std::fs::read(&base).unwrap();
    let last = other.len() - 1;
    other[last] ^= 1;
    overwrite(&base, other);
    assert_refused(cold.restore(&path), ErrorKind::Corrupt, &["its base", "checksum"]);
    checkpoint::write(&base, &run.published[1].1).unwrap();
    assert_refused(cold.restore(&path), ErrorKind::Corrupt, &["its base", "has been replaced"]);
    warm.restore(&path).unwrap();
    run.assert_served(&warm, 1);
}

#[test]
fn a_change_that_the_model_may_not_hold_is_refused_by_name_and_position() {
    let (folder, mut values) = (tempfile::tempdir().unwrap(), vec![0.5f32; 67 * 18]);
    let (graph, only) = (every_kind_of_weight(), Binding::new().only("by_rows"));
    let mut publisher =
        Publisher::new(&folder).unwrap().deltas(true).keep(9).allow_infinite("by_rows");
    let paths = [0.5, 1e5, f32::INFINITY, 0.25].into_iter().zip(0..).map(|(value, step)| {
        values[77] = value;
        publisher.publish([("by_rows", &Tensor::new(&values, &[67, 18]).unwrap())], step).unwrap()
    });
    let paths = Vec::from_iter(paths);
    for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
        let model = Model::new(&graph, in_bf16().dtype(DType::F16).restore_policy(policy)).unwrap();
        model.restore_with(&paths[0], &only).unwrap();
        let before = model.weights().unwrap();
        for (path, words) in [(&paths[1], "overflows"), (&paths[2], "allow_infinite")] {
            let refusal = model.restore_with(path, &only);
            assert_refused(refusal, ErrorKind::NonFinite, &["`by_rows`", "position 77", words]);
            assert!(is_delta(path) && model.weights().unwrap() == before);
        }
        model.restore_with(&paths[2], &only.clone().allow_infinite("by_rows")).unwrap();
        model.restore_with(&paths[3], &only).unwrap();
    }
}

#[test]
fn renamed_tied_and_transposed_keys_take_deltas() {
    let (mut run, model, cold) = (Run::new(1), worker(), worker());
    let rules = Binding::new().rename("net.", "").tie("head", "table").transpose("fc.weight");
    for step in 0..5 {
        let mut tensors = run.trainer.step(0.005);
        let weight = tensors["fc.weight"].view();
        let weight =
            Tensor::from_bytes(DType::BF16, weight.as_bytes().unwrap(), &[35, 67]).unwrap();
        tensors.insert("fc.weight".into(), weight);
        let mut keyed: Tensors =
            tensors.iter().map(|(name, it)| (format!("net.{name}"), it.clone())).collect();
        keyed.insert("head".into(), tensors["table"].clone());
        assert_eq!(is_delta(&run.publisher.publish(&keyed, step).unwrap()), step > 0);
        model.restore_with(&run.folder, &rules).unwrap();
        cold.assign_with(&keyed, &rules).unwrap();
        assert!(model.weights().unwrap() == cold.weights().unwrap());

        if step == 4 {
            keyed.insert("head".into(), run.trainer.step(0.001)["table"].clone());
            run.publisher.publish(&keyed, 5).unwrap();
            assert_refused(
                model.restore_with(&run.folder, &rules),
                ErrorKind::Mismatch,
                &["differ"],
            );
        }
    }
}

#[test]
fn deltas_leave_a_worker_and_a_publisher_flat() {
    if !has_its_own_process() {
        return;
    }
    let (Run { folder, mut publisher, mut trainer, .. }, model) = (Run::new(2), worker());
    let mut steps = 0..;
    let mut cycle = || {
        publisher.publish(&trainer.step(0.01), steps.next().unwrap()).unwrap();
        model.restore(&folder).unwrap();
    };
    (0..3).for_each(|_| cycle());
    let before = model.memory();
    assert_no_growth(&mut cycle);
    assert_eq!(model.memory(), before);
}

#[test]
fn in_the_background_steps_may_be_skipped_and_the_last_is_right() {
    let (Run { folder, publisher, mut trainer, .. }, model) = (Run::new(3), worker());
    let (mut publisher, mut last) = (publisher.in_background(), Tensors::new());
    let follower = model.follow(&folder).unwrap();
    for step in 0..40 {
        last = trainer.step(0.0005);
        publisher.publish(&last, step).unwrap();
        if step == 20 {
            publisher.flush().unwrap();
        }
    }
    publisher.finish().unwrap();
    eventually(|| follower.status().finished);
    assert_holds(&model, &worker(), &last);
    assert!(is_delta(files_in(folder.path()).last().unwrap()));
}

#[test]
fn a_trainer_resumes_from_a_delta_and_may_complete_one() {
    let (folder, graph) = (tempfile::tempdir().unwrap(), deep_trainable(1, 8));
    let (mut trainer, x) =
        (Trainer::new(&graph, Options::default()).unwrap(), filled(0.5, &[2, 3, 8, 8]));
    trainer.run("train", &[x.view()]).unwrap();
    let (file, mut publisher) = (
        folder.path().join("own"),
        Publisher::new(folder.path().join("run")).unwrap().deltas(true),
    );
    trainer.save(&file).unwrap();
    publisher.publish(&read(&file), 0).unwrap();
    assert!(is_delta(&trainer.publish(&mut publisher).unwrap()));
    let mut resumed = Trainer::new(&graph, Options::default()).unwrap();
    resumed.resume(folder.path().join("run")).unwrap();
    assert!(resumed.steps() == 1 && resumed.weights().unwrap() == trainer.weights().unwrap());

    let mut publisher = Publisher::new(folder.path().join("both")).unwrap().deltas(true);
    publisher.publish(&trainer.weights().unwrap(), 0).unwrap();
    assert!(is_delta(&trainer.publish_weights(&mut publisher).unwrap()));
    let whole = trainer.publish(&mut publisher).unwrap();
    assert!(!is_delta(&whole) && read(folder.path().join("both")) == read(whole));
}

#[test]
fn no_delta_is_applied_to_weights_that_have_been_trained_since() {
    let (folder, graph) = (tempfile::tempdir().unwrap(), deep_trainable(1, 8));
    let x = filled(0.5, &[2, 3, 8, 8]);
    for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
        let mut trainer = Trainer::new(&graph, Options::default().restore_policy(policy)).unwrap();
        let (file, start) = (folder.path().join("own"), trainer.weights().unwrap());
        trainer.save(&file).unwrap();
        let mut publisher = Publisher::new(folder.path().join("run")).unwrap().deltas(true);
        let [base, delta] = [0, 1].map(|step| publisher.publish(&read(&file), step).unwrap());
        assert!(is_delta(&delta));
        trainer.resume(base).unwrap();
        for resumes in [true, false, true] {
            trainer.run("train", &[x.view()]).unwrap();
            assert!(trainer.weights().unwrap() != start);
            if resumes { trainer.resume(&delta) } else { trainer.restore(&delta).map(drop) }
                .unwrap();
            assert!(trainer.weights().unwrap() == start);
        }
    }
}

#[test]
fn the_deltas_of_two_runs_from_one_start_are_not_mixed() {
    // A generation follows the last one of its folder, so these two get the same.
    let mut runs = [(); 2].map(|()| {
        let Run { folder, publisher, trainer, published } = Run::new(3);
        drop(publisher);
        let earlier = folder.path().join("gen9000000000000-step000000000.safetensors");
        checkpoint::write(earlier, &worker().weights().unwrap()).unwrap();
        let publisher = Publisher::new(&folder).unwrap().deltas(true);
        Run { folder, publisher, trainer, published }
    });
    assert_eq!(runs[0].publisher.generation(), runs[1].publisher.generation());
    for (run, share) in runs.iter_mut().zip([0.004, 0.001]) {
        run.publish(0.0);
        assert!(is_delta(&run.publish(share)) && is_delta(&run.publish(share)));
    }
    let model = worker();
    for (run, step) in [(0, 0), (1, 1), (0, 1), (1, 2), (0, 2), (1, 2)] {
        model.restore(&runs[run].published[step].0).unwrap();
        runs[run].assert_served(&model, step);
    }
}

#[test]
fn a_delta_without_its_base_is_not_held() {
    let mut run = Run::new(3);
    let (base, _) = (run.publish(0.0), run.publish(0.001));
    std::fs::remove_file(base).unwrap();
    assert_refused(steadygraph::hold(&run.folder, 1), ErrorKind::NotFound, &["its base"]);
    assert_eq!(steadygraph::release(&run.folder).unwrap(), None);
}

#[test]
#[cfg(feature = "cli")]
fn inspect_and_convert_take_a_delta() {
    let mut run = Run::new(3);
    let (base, path) = (run.publish(0.0), run.publish(0.01));
    let command = |words: &[&Path]| {
        let output = std::process::Command::new(env!("CARGO_BIN_EXE_steadygraph"))
            .args(words)
            .arg("--json")
            .output();
        serde_json::from_slice::<serde_json::Value>(&output.unwrap().stdout).unwrap()
    };
    let found = command(&["inspect".as_ref(), run.folder.path()]);
    assert_eq!((&found["format"], &found["restorable"]), (&"delta".into(), &true.into()));
    assert_eq!(found["base"], base.file_name().unwrap().to_str().unwrap());
    let plain = run.folder.path().join("plain.safetensors");
    command(&["convert".as_ref(), &path, &plain]);
    assert!(read_plainly(plain) == run.published[1].1);
    std::fs::remove_file(base).unwrap();
    assert_eq!(command(&["inspect".as_ref(), &path])["restorable"], false);
}
