//! The commands on a GPU, and without one.

use crate::{common::*, harness::*};

const FIRST: &str = "examples/cartpole/checkpoints/step-256.safetensors";
const TRAINED: &str = "examples/cartpole/checkpoints";

/// The second GPU if there is one.
fn device() -> String {
    let count = json(&mut command("devices"))["gpus"].as_array().unwrap().len();
    format!("cuda:{}", usize::from(count > 1))
}

#[test]
fn without_a_gpu_the_commands_say_what_is_missing() {
    // This hides the stand-in's library and a real driver's GPUs.
    let hidden = |line: &str| {
        let mut command = command(line);
        command.env_remove("LD_LIBRARY_PATH").env("CUDA_VISIBLE_DEVICES", "");
        command
    };
    let listing = json(&mut hidden("devices"));
    assert_eq!(listing["gpus"], serde_json::json!([]));
    let reason = listing["why_no_gpu"].as_str().unwrap();
    assert!(printed(&mut hidden("devices"), 0).contains(&format!("no GPU: {reason}")));
    let words = if reason == "the driver sees none" { "CUDA_VISIBLE_DEVICES" } else { reason };
    assert!(words.contains("NVIDIA driver") || words.contains("CUDA_VISIBLE_DEVICES"), "{reason}");

    let folder = tempfile::tempdir().unwrap();
    for line in [
        format!("run {POLICY} --input {POLICY_INPUT} --device cuda --output"),
        format!("worker {POLICY} --env cartpole --device cuda --follow"),
        "train cartpole --device cuda --dir".into(),
    ] {
        assert_fails(hidden(&line).arg(folder.path().join("out")), words);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn devices_lists_the_gpus_as_text_and_as_json() {
    let (listing, text) = (json(&mut command("devices")), printed(&mut command("devices"), 0));
    let gpus = listing["gpus"].as_array().unwrap();
    assert!(listing["why_no_gpu"].is_null() && text.lines().count() == 1 + gpus.len(), "{text}");
    for (index, (gpu, line)) in gpus.iter().zip(text.lines().skip(1)).enumerate() {
        assert!(gpu["device"] == format!("cuda:{index}") && gpu["total_bytes"].as_u64() > Some(0));
        for key in ["device", "name", "compute_capability"] {
            assert!(line.contains(gpu[key].as_str().unwrap()), "{line}");
        }
        assert_eq!(gpu["has_virtual_memory"], !line.contains("no virtual memory"));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn run_matches_pytorch_under_each_policy_and_keeps_to_its_limit() {
    let (out, device) = (tempfile::NamedTempFile::new().unwrap(), device());
    let run = |options: &str| {
        let mut command = command(&format!(
            "run {POLICY} --input {POLICY_INPUT} --weights {FIRST} {TRAINED} --device {device} {options}"
        ));
        command.arg("--output").arg(out.path());
        command
    };
    let logits = read("tests/fixtures/cartpole/expected.safetensors").remove("step-20224").unwrap();
    let wanted = Tensors::from([("logits".into(), logits)]);
    for options in ["", "--memory-limit 4MiB --in-place", "--memory-limit 64m --preallocate"] {
        std::fs::write(out.path(), "").unwrap();
        assert_eq!(json(&mut run(options))["version"], 2);
        assert!(distance(&read(out.path()), &wanted) <= 2e-5, "{options}");
    }
    assert_fails(&mut run("--memory-limit 1MiB"), "limit 1.0 MiB");
    assert_fails(&mut run("--memory-limit 1m --preallocate"), "memory is taken in granules of");
    assert_fails(&mut run("--memory-limit 100t --preallocate"), "cannot give 100.0 TiB");
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn bench_times_a_run_a_restore_and_a_step() {
    let device = device();
    let report = json(&mut command(&format!(
        "bench {POLICY} --input {POLICY_INPUT} --weights {FIRST} --train --seconds 0.02 \
         --device {device} --memory-limit 16m --preallocate"
    )));
    assert_eq!(report["device"], device);
    assert!(["run_us", "restore_us", "step_us"].iter().all(|key| report[key].as_f64() > Some(0.0)));
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_soak_is_flat_under_both_policies() {
    let device = device();
    for options in ["", "--in-place --memory-limit 8m"] {
        let report = json(&mut command(&format!(
            "soak {POLICY} --input {POLICY_INPUT} --weights {FIRST} {TRAINED} --restores 30 \
             --sessions 1 --device {device} {options}"
        )));
        assert!(report["mixed_outputs"] == 0 && report["gpu_growth_bytes"] == 0, "{report}");
        assert!(report["runs"].as_u64() > Some(0), "{report}");
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_worker_acts_on_the_newest_checkpoint() {
    let report = json(&mut command(&format!(
        "worker {POLICY} --env cartpole --envs 16 --follow {TRAINED} --seconds 0.1 \
         --device {} --in-place --memory-limit 8m",
        device()
    )));
    assert!(report["step"] == 20224 && report["steps"].as_u64() > Some(0), "{report}");
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_trainer_and_its_workers_share_out_the_gpus() {
    let count = json(&mut command("devices"))["gpus"].as_array().unwrap().len();
    let (folder, workers) =
        (tempfile::tempdir().unwrap(), if count > 2 { "cuda:1,cuda:2" } else { "cuda:0" });
    let line = format!("train cartpole --device cuda --worker-devices {workers} --steps 1 --dir");
    let end = json(command(&line).arg(folder.path()));
    assert!(end["step"].as_u64() > Some(0) && end["replaced"] == 0, "{end}");
    let report = load(folder.path().join("policy.onnx")).restore(&folder).unwrap();
    assert_eq!(report.version().step(), end["step"].as_u64());
}
