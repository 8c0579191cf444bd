//! The `train` command: a trainer and worker processes, and what becomes of them when one dies.
#![cfg(all(target_os = "linux", feature = "cli"))]

mod common;

use common::*;
use serde_json::Value;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

fn start(arguments: &str, folder: &Path) -> Child {
    let mut command = Command::new(env!("CARGO_BIN_EXE_steadygraph"));
    command
        .args(arguments.split(' ').map(|word| word.replace("DIR", folder.to_str().unwrap())))
        .arg("--json");
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).process_group(0).spawn().unwrap()
}

fn report(child: Child) -> Value {
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn refusal(child: Child) -> String {
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8_lossy(&output.stderr).into()
}

/// Waits for a last line of the metrics that meets the condition.
fn metrics(folder: &Path, condition: impl Fn(&Value) -> bool) -> Value {
    let mut last = Value::Null;
    eventually(|| {
        let text = std::fs::read_to_string(folder.join("metrics.jsonl")).unwrap_or_default();
        last = text
            .lines()
            .last()
            .and_then(|line| serde_json::from_str(line).ok())
            .unwrap_or_default();
        !last.is_null() && condition(&last)
    });
    last
}

fn workers(line: &Value) -> Vec<i64> {
    line["processes"].as_array().unwrap()[1..]
        .iter()
        .map(|process| process["pid"].as_i64().unwrap())
        .collect()
}

/// A negative id is a whole group, as Ctrl-C reaches.
fn signal(name: &str, id: i64) {
    assert!(
        Command::new("sh").args(["-c", &format!("kill -{name} {id}")]).status().unwrap().success()
    );
}

/// The inodes of the shared banks that a process maps.
fn shared_banks(id: i64) -> Vec<String> {
    let maps = std::fs::read_to_string(format!("/proc/{id}/maps")).unwrap();
    let banks = maps.lines().filter(|line| line.contains("steadygraph-bank"));
    banks.map(|line| line.split_whitespace().nth(4).unwrap().into()).collect()
}

fn is_running(id: i64) -> bool {
    std::fs::read_to_string(format!("/proc/{id}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn cartpole_is_solved_and_the_plain_worker_follows_the_folder() {
    let folder = tempfile::tempdir().unwrap();
    let folder = &folder.path().join("new, with a comma");
    let end = report(start("train cartpole --dir DIR --steps 20000", folder));
    assert!(end["solved"] == true && end["restores"].as_u64() > Some(0) && end["staleness"] == 0);
    assert!(!workers(&end).into_iter().any(is_running));
    let acted = report(start("worker DIR/policy.onnx --env cartpole --follow DIR", folder));
    assert!(
        acted["mean_return"].as_f64() >= Some(475.0) && acted["step"] == end["step"],
        "{acted}"
    );

    let again = report(start("train cartpole --dir DIR", folder));
    assert!(
        again["solved"] == true
            && again["resumed_from"] == end["step"]
            && again["step"] == end["step"]
    );
    let (policy, other) = (
        std::fs::read(folder.join("policy.onnx")).unwrap(),
        refusal(start("train taxi --dir DIR", folder)),
    );
    assert!(other.contains("another job's") && other.contains("give another --dir"), "{other}");
    assert_eq!(other.matches(" --").count(), 1, "{other}");
    assert!(
        policy == std::fs::read(folder.join("policy.onnx")).unwrap()
            && folder.join(".finished").exists()
    );
}

#[test]
fn taking_turns_repeats_and_running_ahead_keeps_its_bound() {
    let run = |options: &str| {
        let folder = tempfile::tempdir().unwrap();
        let end =
            report(start(&format!("train taxi --dir DIR --steps 2000 {options}"), folder.path()));
        assert!(report(start("worker DIR/policy.onnx --env taxi --follow DIR", folder.path()))["mean_return"].is_f64());
        assert!(end["step"] == 2000 && end["solved"] == false);
        (end, read(folder.path()))
    };
    let (end, weights) = run("--workers 0");
    assert!(workers(&end).is_empty());
    assert!(weights == run("--workers 1").1);
    assert!(weights != run("--workers 0 --seed 1").1);
    let (end, _) = run("--workers 3 --staleness 2");
    assert!(workers(&end).len() == 3 && end["staleness"].as_u64() <= Some(2), "{end}");
}

#[test]
fn a_killed_worker_is_replaced_a_killed_trainer_resumes_and_ctrl_c_leaves_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let (folder, command) =
        (folder.path(), "train taxi --dir DIR --keep-going --seconds 120 --staleness 1");
    let mut first = start(command, folder);
    let line = metrics(folder, |line| line["step"].as_u64() > Some(0));
    signal("KILL", workers(&line)[0]);
    let line = metrics(folder, |next| {
        next["replaced"] == 1 && next["step"].as_u64() > line["step"].as_u64()
    });
    assert_eq!(workers(&line).into_iter().filter(|&id| is_running(id)).count(), 2);
    // The new worker has joined the other's group.
    eventually(|| {
        let [one, other] = [0, 1].map(|index| shared_banks(workers(&line)[index]));
        one.iter().any(|bank| other.contains(bank))
    });

    first.kill().unwrap();
    first.wait().unwrap();
    eventually(|| !workers(&line).into_iter().any(is_running));

    let second = start(command, folder);
    let resumed =
        metrics(folder, |line| !line["resumed_from"].is_null() && workers(line).len() == 2);
    assert!(resumed["resumed_from"].as_u64() >= line["step"].as_u64());
    // Not even a worker that hangs is left behind.
    signal("STOP", workers(&resumed)[1]);
    signal("INT", -i64::from(second.id()));
    let end = report(second);
    assert!(!workers(&end).into_iter().any(is_running) && !folder.join(".finished").exists());
    assert_eq!(
        load(folder.join("policy.onnx")).restore(folder).unwrap().version().step(),
        end["step"].as_u64()
    );
}

#[test]
fn a_killed_job_leaves_a_trained_policy() {
    let (fresh, killed) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    report(start("train cartpole --dir DIR --workers 0 --steps 0", fresh.path()));
    let mut job = start("train cartpole --dir DIR --workers 0 --keep-going", killed.path());
    metrics(killed.path(), |line| line["step"].as_u64() > Some(0));
    job.kill().and_then(|()| job.wait()).unwrap();
    let [first, left] =
        [fresh, killed].map(|job| std::fs::read(job.path().join("policy.onnx")).unwrap());
    assert!(first.len() == left.len() && first != left);
}

const BRIEF: &str = "train cartpole --dir DIR --workers 0 --steps";

#[test]
fn a_damaged_checkpoint_is_passed_over_with_a_note() {
    let damages: [fn(&mut Vec<u8>); 4] = [
        |bytes| bytes.clear(),
        |bytes| bytes.truncate(3000),
        |bytes| bytes[20] ^= 1,
        |bytes| bytes[20_000] ^= 1,
    ];
    for damage in damages {
        let folder = tempfile::tempdir().unwrap();
        let spoil_newest = |count| {
            let paths = std::fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
            let paths =
                paths.filter(|path| path.extension().is_some_and(|end| end == "safetensors"));
            for path in std::collections::BTreeSet::from_iter(paths).iter().rev().take(count) {
                let mut bytes = std::fs::read(path).unwrap();
                damage(&mut bytes);
                std::fs::write(path, bytes).unwrap();
            }
        };
        let run = |steps| start(&format!("{BRIEF} {steps}"), folder.path());
        report(run(40));
        spoil_newest(1);
        let end = report(run(60));
        assert!(end["resumed_from"] == 20 && end["step"] == 60, "{end}");
        assert!(end["note"].as_str().unwrap().contains("step000000040"), "{end}");
        spoil_newest(3);
        assert!(refusal(run(80)).contains("every checkpoint is damaged"));
    }
}

#[test]
fn a_foreign_policy_is_kept_and_a_job_that_died_at_its_start_is_no_obstacle() {
    let (folder, command) = (tempfile::tempdir().unwrap(), format!("{BRIEF} 0"));
    let (folder, policy) = (folder.path(), folder.path().join("policy.onnx"));
    std::fs::write(&policy, "precious").unwrap();
    assert!(refusal(start(&command, folder)).contains("give another --dir"));
    assert_eq!(std::fs::read(&policy).unwrap(), b"precious");
    assert_eq!(std::fs::read_dir(folder).unwrap().count(), 1);

    // What a job leaves if it dies before its first checkpoint, and then just after it.
    drop(steadygraph::Publisher::new(folder).unwrap());
    for _ in 0..2 {
        std::fs::remove_file(&policy).unwrap();
        report(start(&command, folder));
    }
}

#[test]
fn metrics_without_a_checkpoint_are_kept_unless_they_are_empty() {
    let (folder, command) = (tempfile::tempdir().unwrap(), format!("{BRIEF} 0"));
    let log = folder.path().join("metrics.jsonl");
    std::fs::write(&log, "precious").unwrap();
    assert!(refusal(start(&command, folder.path())).contains("metrics.jsonl would be overwritten"));
    assert_eq!(std::fs::read(&log).unwrap(), b"precious");
    std::fs::write(&log, "").unwrap();
    report(start(&command, folder.path()));
}

#[test]
fn the_advice_at_the_end_fits_the_limit_that_was_reached() {
    for (limit, advice) in [("--steps", "raise --steps"), ("--seconds", "same command resumes")] {
        let folder = tempfile::tempdir().unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_steadygraph"));
        command.args(["train", "cartpole", limit, "0", "--dir"]).arg(folder.path());
        assert!(String::from_utf8_lossy(&command.output().unwrap().stdout).contains(advice));
    }
}
