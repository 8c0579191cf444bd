//! The commands, as scripts call them.

mod common;

use common::*;
use serde_json::Value;
use std::process::{Command, Output, Stdio};
use steadygraph::Publisher;

const FIRST: &str = "examples/cartpole/checkpoints/step-256.safetensors";
const TRAINED: &str = "examples/cartpole/checkpoints";

fn command(line: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_steadygraph"));
    command.args(line.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

#[track_caller]
fn parsed(output: Output, code: i32) -> Value {
    assert_eq!(output.status.code(), Some(code), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

#[track_caller]
fn json(line: &str, code: i32) -> Value {
    parsed(command(line).arg("--json").output().unwrap(), code)
}

#[track_caller]
fn assert_fails(line: &str, code: i32, words: &str) {
    let output = command(line).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(code) && message.contains(words), "{line}: {message}");
}

#[test]
fn run_restores_in_order_and_writes_nothing_when_refused() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.safetensors");
    let run = format!("run {POLICY} --input {POLICY_INPUT} --output {}", out.display());
    assert_fails(&format!("{run} --weights {POLICY_INPUT}"), 1, "missing keys");
    assert_fails(&format!("{run} --device cuda:4096"), 1, "driver");
    assert_fails(
        &format!("run {POLICY} --input {FIRST} --output {}", out.display()),
        1,
        "inputs are `obs`",
    );
    for usage in ["--threads 0", "--device tpu", "--rename oops", "--instruction-set mmx"] {
        assert_fails(&format!("{run} {usage}"), 2, "invalid value");
    }
    assert!(!out.exists());

    assert_eq!(
        json(&format!("{run} --weights {FIRST} --weights {TRAINED} --instruction-set portable"), 0)
            ["version"],
        2
    );
    let logits = read("tests/fixtures/cartpole/expected.safetensors").remove("step-20224").unwrap();
    assert!(distance(&read(out), &Tensors::from([("logits".into(), logits)])) <= 1e-5);
}

#[test]
fn bench_reports_both_medians() {
    let report =
        json(&format!("bench {POLICY} --input {POLICY_INPUT} --weights {FIRST} --seconds 0.05"), 0);
    assert!(
        report["run_us"].as_f64().unwrap() > 0.0 && report["restore_us"].as_f64().unwrap() > 0.0
    );
}

#[test]
#[cfg(target_os = "linux")]
fn soak_is_flat_and_its_leaky_control_fails() {
    let soak = format!(
        "soak {POLICY} --input {POLICY_INPUT} --weights {FIRST} --weights {TRAINED} --restores"
    );
    let flat = json(&format!("{soak} 20000"), 0);
    assert!(flat["restores"] == 20000 && flat["runs"].as_u64().unwrap() > 0);
    let leaky = json(&format!("{soak} 500 --leaky-control"), 1);
    assert_eq!(flat["mixed_outputs"], 0);
    for key in ["nodes_added", "heap_growth_bytes"] {
        assert!(flat[key] == 0 && leaky[key].as_i64().unwrap() > 0, "{key}");
    }
    assert!(leaky["rss_growth_bytes"].as_i64().unwrap() > 1 << 20);
}

#[test]
fn inspect_describes_models_and_checkpoints() {
    let model = json(&format!("inspect {POLICY} --nodes --weights {TRAINED}"), 0);
    assert!(model["restorable"] == true && model["parameters"] == 4610);
    assert_eq!(model["inputs"][0]["shape"], serde_json::json!(["batch", 4]));
    assert_eq!(model["listing"].as_str().unwrap().matches(" = assign ").count(), 6);
    assert_eq!(json(&format!("inspect {POLICY} --weights {POLICY_INPUT}"), 1)["restorable"], false);
    let folded = json("inspect tests/fixtures/policies/mlp/dynamo_optimized.onnx", 0);
    assert!(folded["why_not_restorable"].as_str().unwrap().contains("optimize=False"));
    let checkpoint = json(&format!("inspect {TRAINED}"), 0);
    assert!(checkpoint["step"] == 20224 && checkpoint["tensors"].as_array().unwrap().len() == 6);
    assert_fails("inspect Cargo.toml", 1, "not a safetensors file");
}

#[test]
fn names_from_a_file_cannot_send_the_terminal_commands() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("odd.safetensors");
    steadygraph::checkpoint::write(&path, [("\x1b[2Jname", &filled(f32::NAN, &[1]))]).unwrap();
    let text = String::from_utf8(command("inspect").arg(path).output().unwrap().stdout).unwrap();
    assert!(
        text.contains("cannot be restored") && text.contains("[2Jname") && !text.contains('\x1b')
    );
}

#[test]
fn a_worker_follows_a_publisher_to_the_end_past_a_bad_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let mut publisher = Publisher::new(&folder).unwrap();
    let (line, other) = (
        format!("worker {POLICY} --env cartpole --envs 128 --seconds 60 --json --follow"),
        folder.path().join("other.safetensors"),
    );
    std::fs::copy(POLICY_INPUT, &other).unwrap();
    let refusal = parsed(command(&line).arg(folder.path()).output().unwrap(), 1);
    assert!(refusal.to_string().contains("other.safetensors"), "{refusal}");
    std::fs::write(other, "no checkpoint at all").unwrap();
    let mut worker = command(&line).arg(folder.path()).spawn().unwrap();
    let mut complaints = std::io::BufReader::new(worker.stderr.take().unwrap());
    let mut complaint = String::new();
    std::io::BufRead::read_line(&mut complaints, &mut complaint).unwrap();
    assert!(complaint.contains("other.safetensors"), "{complaint}");
    for (step, path) in (1..).zip(policy_checkpoints()) {
        publisher.publish(&read(path), step).unwrap();
    }
    publisher.finish().unwrap();
    let report = parsed(worker.wait_with_output().unwrap(), 0);
    assert!(
        report["finished"] == true && report["step"] == 8 && report["refused"] == 1,
        "{report}"
    );
    assert!(report["mean_return"].as_f64().unwrap() >= 475.0, "{report}");
    if cfg!(target_os = "linux") {
        let [private, resident, peak] = ["private_bytes", "rss_bytes", "peak_rss_bytes"]
            .map(|key| report[key].as_u64().unwrap());
        assert!(0 < private && private < resident && resident <= peak, "{report}");
    }
}

#[test]
fn a_worker_takes_actions_as_well_as_scores_and_refuses_another_environments_policy() {
    let worker = |name: &str| {
        format!(
            "worker tests/fixtures/policies/{name}/dynamo.onnx --env cartpole --follow none --seconds 0.05"
        )
    };
    assert!(json(&worker("sb3_dqn"), 0)["steps"].as_u64().unwrap() > 0);
    assert_fails(&worker("taxi"), 1, "input `obs` must be i64");
}

#[test]
fn convert_and_inspect_work_on_every_format() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("out.safetensors");
    let others = [
        ("layouts.pth", "PyTorch"),
        ("nested.pt", "PyTorch"),
        ("lightning.ckpt", "Lightning"),
        ("sb3.zip", "Stable-Baselines3"),
        ("layouts_z.npz", "NumPy"),
        ("sharded_bin", "sharded"),
    ];
    let others = others.map(|(name, format)| (format_fixture(name), format));
    for (path, format) in
        others.into_iter().chain([(tensorflow_fixture("v1_sliced"), "TensorFlow")])
    {
        let report = json(&format!("convert {} {}", path.display(), out.display()), 0);
        assert!(read_plainly(&out) == read(&path) && report["tensor_count"] == read(&out).len());
        let report = json(&format!("inspect {}", path.display()), 0);
        assert!(
            report["format"] == format
                && report["checksums"] == true
                && report["restorable"] == true,
            "{report}"
        );
    }
    let convert = |name: &str, flags: &str| {
        format!("convert {} {} {flags}", format_fixture(name).display(), out.display())
    };
    json(&convert("ema.pt", "--select ema"), 0);
    assert_fails(&convert("refused/sparse.pt", ""), 1, "sparse");
    assert!(read(&out) == under("ema.", &expected("ema.pt")) && files_in(folder.path()).len() == 1);

    for name in ["tied.pt", "tied.safetensors"] {
        json(&convert(name, ""), 0);
        assert!(read(&out) == expected(name));
        model().restore(&out).unwrap();
    }
    json(&convert("rare_types.pt", ""), 0);
    let [ours, theirs] = [out.clone(), format_fixture("rare_types.pt.expected")]
        .map(|path| std::fs::read(path).unwrap());
    let [ours, theirs] =
        [&ours, &theirs].map(|bytes| safetensors::SafeTensors::deserialize(bytes).unwrap());
    assert!(
        ours.len() == 6 && theirs.iter().all(|(name, view)| ours.tensor(name).unwrap() == view)
    );
}

#[test]
fn estimate_agrees_with_bench_and_with_the_limit() {
    let batch = read(POLICY_INPUT).into_values().next().unwrap().shape()[0];
    let bench = json(
        &format!("bench {POLICY} --input {POLICY_INPUT} --weights {FIRST} --train --seconds 0.01"),
        0,
    );
    for (flag, peak) in [("", "peak_bytes"), ("--train", "step_peak_bytes")] {
        let estimate = json(&format!("estimate {POLICY} --dim batch={batch} {flag}"), 0);
        assert!(estimate["total_bytes"] == bench[peak] && estimate["fits"] == true, "{estimate}");
    }
    let (folder, limit) = (tempfile::tempdir().unwrap(), "--memory-limit 1.5M");
    let largest =
        json(&format!("estimate {POLICY} {limit}"), 0)["largest_batch"].as_u64().unwrap() as usize;
    let run = |batch: usize| {
        let (input, name) =
            (folder.path().join("in"), read(POLICY_INPUT).into_keys().next().unwrap());
        steadygraph::checkpoint::write(&input, [(name, &filled(0.0, &[batch, 4]))]).unwrap();
        // Only the second restore needs the standby bank.
        format!(
            "run {POLICY} --input {} --output /dev/null --weights {FIRST} --weights {FIRST} {limit}",
            input.display()
        )
    };
    json(&run(largest), 0);
    assert_fails(&run(largest + 1), 1, "the limit is 1.5 MiB");
    assert_eq!(
        json(&format!("estimate {POLICY} --device cuda:7"), 0)["largest_batch"],
        Value::Null
    );
    assert_fails(&format!("estimate {POLICY} --dim size=1"), 1, "`batch`");
    assert_fails(&format!("estimate {POLICY} --dim batch=-1"), 2, "whole number");
}

#[test]
fn a_profile_counts_each_layer_and_its_trace_has_the_same_kernels() {
    let (batch, trace) = (
        read(POLICY_INPUT).into_values().next().unwrap().shape()[0],
        tempfile::NamedTempFile::new().unwrap(),
    );
    let command = format!("bench {POLICY} --input {POLICY_INPUT} --seconds 0.01 --profile");
    let run = json(&format!("{command} --trace {}", trace.path().display()), 0);
    let kernels = run["profile"].as_array().unwrap();
    let flops: Vec<_> = kernels.iter().map(|kernel| kernel["flops"].as_f64().unwrap()).collect();
    assert_eq!(flops, [4 * 64, 64 * 64, 64 * 2].map(|weights| (2 * batch * weights) as f64));
    let trace: Value = serde_json::from_slice(&std::fs::read(trace.path()).unwrap()).unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    assert!(
        events
            .iter()
            .map(|event| &event["name"])
            .eq(kernels.iter().map(|kernel| &kernel["kernel"]))
    );
    let step = json(&format!("{command} --train"), 0);
    let last = step["profile"].as_array().unwrap().last().unwrap();
    assert!(last["kernel"].as_str().unwrap().starts_with("update"), "{last}");
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = String::from_utf8(command("completions bash").output().unwrap().stdout).unwrap();
    for (typed, wanted) in
        [("wor", "worker"), ("run --mem", "--memory-limit"), ("worker --env t", "taxi")]
    {
        let press_tab = format!(
            "COMP_WORDS=(steadygraph {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _steadygraph steadygraph ${{COMP_WORDS[COMP_CWORD]}} ${{COMP_WORDS[COMP_CWORD - 1]}}
            echo ${{COMPREPLY[@]}}"
        );
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{script}\n{press_tab}")).unwrap();
        let offered = Command::new("bash").arg(file.path()).output().unwrap().stdout;
        assert_eq!(String::from_utf8_lossy(&offered).trim(), wanted);
    }
    for shell in ["bash", "zsh", "fish", "elvish", "powershell"] {
        let script = command(&format!("completions {shell}")).output().unwrap().stdout;
        let unchanged = json(&format!("completions {shell}"), 0)["script"].take();
        assert_eq!(String::from_utf8_lossy(&script).trim(), unchanged.as_str().unwrap().trim());
    }
}

#[test]
fn a_flag_that_would_have_nothing_to_apply_to_is_wrong_usage() {
    let fit = "fit resnet18 --data none --dir none --steps 1";
    for command in ["run m --input i --output o", "bench m --input i", "inspect m", fit] {
        for rule in ["--select a", "--rename a=b", "--ignore a", "--transpose a"] {
            assert_fails(&format!("{command} {rule}"), 2, "--weights");
        }
    }
    assert_fails("run m --input i --output o --keep a", 2, "--weights");
    assert_fails(&format!("{fit} --validate-every 1"), 2, "--holdout");
}
