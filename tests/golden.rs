//! What each release stored still opens, and what a later one may store is refused by name.
//! `scripts/fixtures/write_golden.py` wrote the files. Python's tests open the pickle.
#![cfg(feature = "cli")]

mod common;

use common::*;
use serde_json::Value;
use std::iter::repeat;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use steadygraph::{ErrorKind, Publisher, Tensor, checkpoint};
use tempfile::TempDir;

const FIT: &str =
    "fit model.onnx --data pack --batch 2 --flip --lr 0.1 --seed 1 --dir fit --steps 8";
const CROPS: &str = "fit model.onnx --data pictures --batch 2 --crop resized --holdout 0.2 --lr 0.1 \
                     --dir crops --steps 8";
const TRAIN: &str = "train cartpole --dir job --workers 0 --steps 100";

/// A copy of each release's files, oldest first.
fn releases() -> Vec<TempDir> {
    let copy = |release: PathBuf| {
        let folder = tempfile::tempdir().unwrap();
        files_in(&release).iter().for_each(|path| _ = copy_into(folder.path(), path));
        folder
    };
    let copies: Vec<_> = files_in(Path::new("tests/golden")).into_iter().map(copy).collect();
    assert!(!copies.is_empty());
    copies
}

fn command(folder: &Path, arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_steadygraph"));
    command.arg("--json").args(arguments.split(' ')).current_dir(folder).output().unwrap()
}

#[track_caller]
fn report(folder: &Path, arguments: &str) -> Value {
    let output = command(folder, arguments);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn checkpoint_in(folder: &Path) -> PathBuf {
    let is_one = |path: &PathBuf| path.extension().is_some_and(|ending| ending == "safetensors");
    files_in(folder).into_iter().find(is_one).unwrap()
}

#[test]
fn deltas_restore_on_their_base_and_on_each_other() {
    for release in releases() {
        let path = |name| release.path().join(name);
        let wanted = read_plainly(path("deltas-at-step-3.safetensors"));
        let [warm, plain] = [(); 2].map(|()| load(path("deltas.onnx")));
        files_in(&path("deltas")).iter().for_each(|file| _ = warm.restore(file).unwrap());
        plain.assign(&wanted).unwrap();
        assert!(
            warm.weights().unwrap() == plain.weights().unwrap() && read(path("deltas")) == wanted
        );
    }
}

#[test]
fn a_published_checkpoint_restores_into_an_export() {
    for release in releases() {
        let path = |name| release.path().join(name);
        let model = load(path("model.onnx"));
        let follower = model.follow(path("published")).unwrap();
        eventually(|| follower.status().finished);
        assert!(model.version().step() == Some(7) && model.version().generation().is_some());
        let outputs = run(&model, &read_plainly(path("input.safetensors")));
        assert!(distance(&outputs, &read_plainly(path("output.safetensors"))) < 1e-5);
    }
}

#[test]
fn a_hold_and_the_record_of_a_kept_run_are_obeyed() {
    for release in releases() {
        let folder = release.path().join("published");
        let old = checkpoint_in(&folder);
        let (name, tensors) = (old.file_stem().unwrap().display().to_string(), read(&old));
        std::fs::remove_file(folder.join(".finished")).unwrap();
        std::fs::write(folder.join(format!(".kept-{name}")), "").unwrap();
        let mut publisher = Publisher::new(&folder).unwrap().keep(1);
        let held = publisher.publish(&tensors, 1).unwrap();
        let hold = format!(r#"{{"generation":{},"step":1,"version":1}}"#, publisher.generation());
        std::fs::write(folder.join(".hold"), hold).unwrap();
        publisher.publish(&tensors, 2).unwrap();
        assert!(old.exists() && held.exists());
        assert_eq!(report(&folder, "inspect .")["step"], 1);
    }
}

#[test]
fn a_fit_goes_on_through_its_data_as_it_would_have() {
    let runs = [("fit", FIT), ("crops", CROPS)].into_iter();
    for (release, (run, fit)) in runs.flat_map(|run| releases().into_iter().zip(repeat(run))) {
        let folder = release.path();
        assert_eq!(report(folder, &format!("eval {run} --data pack"))["samples"], 10);
        assert_eq!(report(folder, fit)["resumed_from"], 3);
        let mut unbroken = read_plainly(folder.join(format!("{run}-at-step-8.safetensors")));
        unbroken.retain(|key, _| !key.starts_with("steadygraph."));
        assert!(distance(&read(folder.join(run)), &unbroken) < 1e-4);
        let metrics = std::fs::read_to_string(folder.join(run).join("metrics.jsonl")).unwrap();
        let steps = metrics.lines().map(|line| line.parse::<Value>().unwrap()["step"].as_u64());
        assert!(steps.eq((1..=8).map(Some)));
    }
}

#[test]
fn a_job_goes_on() {
    for release in releases() {
        let job = release.path().join("job");
        let step = load(job.join("policy.onnx")).restore(&job).unwrap().version().step().unwrap();
        let end = report(release.path(), TRAIN);
        assert!(step > 0 && end["resumed_from"] == step && end["step"].as_u64() >= Some(100));
    }
}

/// The keys in their order, and the kind of each value.
fn form_of(line: &str) -> String {
    let values =
        line.split(':').map(|part| part.trim_start_matches(|c| "0123456789.e-".contains(c)));
    values.collect::<String>().replace("null", "")
}

#[test]
fn a_resumed_run_keeps_its_metrics_and_adds_lines_of_the_same_form() {
    for (run, arguments) in [("fit", FIT), ("crops", CROPS), ("job", TRAIN)] {
        let release = releases().pop().unwrap();
        let log = release.path().join(run).join("metrics.jsonl");
        let stored = std::fs::read_to_string(&log).unwrap();
        std::fs::write(&log, format!("{stored}{{\"format\":1,\"step\":21}}\n{{\"for")).unwrap();
        report(release.path(), arguments);
        let text = std::fs::read_to_string(&log).unwrap();
        let added = text.strip_prefix(&stored).unwrap();
        // A job logs by the clock, so on a slow machine it does so before it has a loss.
        let losses = added.lines().map(|line| line.parse::<Value>().unwrap().get("loss").cloned());
        let mut losses = losses.skip_while(|loss| run == "job" && *loss == Some(Value::Null));
        assert!(losses.all(|loss| loss.is_some_and(|loss| loss.is_f64())), "{added}");
        let [then, now] = [&stored[..], added].map(|text| text.lines().last().unwrap());
        assert_eq!(form_of(now), form_of(then));
        // A loss is an `f32`, written with the digits of the equal `f64`.
        let loss = now.split("\"loss\":").nth(1).unwrap().split(',').next().unwrap();
        assert_eq!(loss, Value::from(f64::from(loss.parse::<f32>().unwrap())).to_string());
    }
}

#[test]
fn every_type_and_a_tie_pass_the_header_checksum() {
    for release in releases() {
        let found = report(release.path(), "inspect types.safetensors");
        assert!(found["checksums"] == true && found["restorable"] == true, "{found}");
        assert!(
            found["tensors"].as_array().unwrap().len() == 16 && found["ties"]["tied"] == "float32"
        );
    }
}

#[test]
fn the_same_tensors_give_the_same_file() {
    let folder = tempfile::tempdir().unwrap();
    let [first, second] = ["a", "b"].map(|name| {
        checkpoint::write(folder.path().join(name), &weights(1.0)).unwrap();
        std::fs::read(folder.path().join(name)).unwrap()
    });
    assert!(first == second);
}

/// Makes the digit after `key` a 9.
fn raise_digit(path: &Path, key: &str) {
    let mut bytes = std::fs::read(path).unwrap();
    let start = bytes.windows(key.len()).position(|part| part == key.as_bytes()).unwrap();
    *bytes[start..].iter_mut().find(|byte| byte.is_ascii_digit()).unwrap() = b'9';
    std::fs::write(path, bytes).unwrap();
}

/// A later version, with something in it that this release cannot even parse.
fn raise_and_replace(path: &Path, key: &str, [old, new]: [&str; 2]) {
    raise_digit(path, key);
    let mut bytes = std::fs::read(path).unwrap();
    let start = bytes.windows(old.len()).position(|part| part == old.as_bytes()).unwrap();
    bytes[start..][..new.len()].copy_from_slice(new.as_bytes());
    std::fs::write(path, bytes).unwrap();
}

/// Publishes the run's checkpoint again, with a 9 as a tensor's first number and one number more.
fn raise_tensor(run: &Path, key: &str) {
    let mut tensors = read(run);
    let numbers = [&[9], tensors[key].as_slice::<i64>().unwrap()].concat();
    tensors.insert(key.into(), Tensor::new(&numbers, &[numbers.len()]).unwrap());
    Publisher::new(run).unwrap().publish(&tensors, 4).unwrap();
}

fn add_later_metrics(run: &Path) {
    let text = std::fs::read_to_string(run.join("metrics.jsonl")).unwrap();
    std::fs::write(run.join("metrics.jsonl"), text + "{\"format\":9}\n").unwrap();
}

#[test]
fn a_later_version_of_each_format_is_refused_by_name_and_left_alone() {
    type Raise = fn(&Path);
    let cases: [(&str, &str, Raise); 12] = [
        ("model manifest", FIT, |at| {
            raise_and_replace(&at.join("model.onnx"), "\"version\"", ["\x04Gemm", "\x04Qemm"])
        }),
        ("checkpoint", FIT, |at| {
            raise_and_replace(&checkpoint_in(&at.join("fit")), ".format", ["F32", "Q4K"])
        }),
        ("model manifest", FIT, |at| raise_digit(&at.join("model.onnx"), "\"version\"")),
        ("pack", FIT, |at| raise_digit(&at.join("pack/steadygraph-pack.json"), "\"version\"")),
        ("fit folder", FIT, |at| raise_digit(&at.join("fit/fit.json"), "\"version\"")),
        ("checkpoint", FIT, |at| raise_digit(&checkpoint_in(&at.join("fit")), ".format")),
        ("checkpoint", TRAIN, |at| raise_digit(&checkpoint_in(&at.join("job")), ".format")),
        ("trainer state", FIT, |at| raise_tensor(&at.join("fit"), "steadygraph.trainer")),
        ("trainer state", TRAIN, |at| raise_tensor(&at.join("job"), "steadygraph.trainer")),
        ("metrics", FIT, |at| add_later_metrics(&at.join("fit"))),
        ("metrics", TRAIN, |at| add_later_metrics(&at.join("job"))),
        ("data position", FIT, |at| raise_tensor(&at.join("fit"), "steadygraph.record.loader")),
    ];
    for (format, arguments, raise) in cases {
        let release = releases().pop().unwrap();
        raise(release.path());
        let contents = || {
            let files = ["fit", "job"].map(|run| files_in(&release.path().join(run))).concat();
            files.into_iter().map(|path| (std::fs::read(&path).unwrap(), path)).collect::<Vec<_>>()
        };
        let (before, output) = (contents(), command(release.path(), arguments));
        let complaint = String::from_utf8_lossy(&output.stderr);
        let words = [&format!("version 9 of the {format} format"), "upgrade steadygraph"];
        assert!(words.iter().all(|words| complaint.contains(words)), "{format}: {complaint}");
        assert!(output.status.code() == Some(1) && contents() == before, "{format}");
        let printed: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(printed["error"]["kind"], "Unsupported");
    }
}

#[test]
fn a_worker_refuses_a_later_checkpoint_and_takes_the_weights_of_a_later_trainer() {
    let release = releases().pop().unwrap();
    let (model, fit) = (load(release.path().join("model.onnx")), release.path().join("fit"));
    let published = checkpoint_in(&release.path().join("published"));
    raise_digit(&published, ".format");
    assert_refused(model.restore(&published), ErrorKind::Unsupported, &["version 9"]);
    assert_refused(
        Publisher::new(published.parent().unwrap()),
        ErrorKind::Unsupported,
        &["version 9"],
    );
    raise_tensor(&fit, "steadygraph.trainer");
    assert_eq!(model.restore(&fit).unwrap().version().step(), Some(4));
}
