//! Under `ulimit -v` and `ulimit -d`, what fits works and the rest is refused. Nothing aborts.
#![cfg(all(feature = "cli", target_os = "linux"))]

mod common;

use common::*;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Output};
use steadygraph::{DType, ErrorKind, GraphBuilder, Model, Options, Tensor, memory, onnx, shape};

const MIB: usize = 1 << 20;
const STEADYGRAPH: &str = env!("CARGO_BIN_EXE_steadygraph");

/// `{out}` in the words is a new folder.
fn limited(flag: &str, bytes: usize, words: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let script = format!(r#"ulimit -c 0; ulimit {flag} {}; exec "$0" --json "$@""#, bytes >> 10);
    let words = words.split(' ').map(|word| word.replace("{out}", folder.path().to_str().unwrap()));
    Command::new("sh").args(["-c", &script, STEADYGRAPH]).args(words).output().unwrap()
}

/// The least under which the system can load the program, and it can read its arguments.
fn least_limit(flag: &str) -> usize {
    let starts = |&bytes: &usize| limited(flag, bytes, "--version").status.success();
    (1..1000).map(|mebibytes| mebibytes * MIB).find(starts).unwrap() + MIB / 4
}

#[test]
fn every_command_works_or_refuses_at_every_limit() {
    let (weights, data) = ("examples/cartpole/checkpoints", "--data tests/golden/1/pack");
    let commands = [
        format!("run {POLICY} --input {POLICY_INPUT} --output {{out}}/y"),
        format!("bench {POLICY} --input {POLICY_INPUT} --weights {weights} --train --seconds 0.01"),
        format!("soak {POLICY} --input {POLICY_INPUT} --weights {weights} --restores 2"),
        format!("estimate {POLICY} --train"),
        format!("inspect {POLICY} --weights {weights}"),
        format!("convert {weights} {{out}}/converted"),
        format!("worker {POLICY} --env cartpole --follow {weights} --envs 20000 --seconds 0"),
        "train cartpole --dir {out} --workers 1 --steps 1".into(),
        format!("fit tests/golden/1/model.onnx {data} --dir {{out}} --steps 1"),
        format!("fit resnet18 {data} --dir {{out}} --steps 1 --batch 2"),
        format!("eval tests/golden/1/model.onnx {data}"),
        format!("pack {data} --out {{out}}/pack"),
        "watch -- true".into(),
        "supervise -- true".into(),
        "devices".into(),
        "completions bash".into(),
    ];
    for flag in ["-v", "-d"] {
        let least = least_limit(flag);
        for words in &commands {
            // The steps are small at first, where a command's own needs cross the limit.
            let limits = (0..64).map(|step| least + step * step * MIB / 4);
            let fits = limits.into_iter().any(|bytes| {
                let output = limited(flag, bytes, words);
                let stdout = String::from_utf8_lossy(&output.stdout);
                let last: serde_json::Value =
                    serde_json::from_str(stdout.lines().last().unwrap_or("")).unwrap_or_default();
                let message = last["error"]["message"].as_str().unwrap_or("");
                let is_refusal = output.status.code() == Some(1) && message.contains("`ulimit");
                assert!(
                    output.status.success() || is_refusal,
                    "{flag} {bytes} {words}: {output:?}"
                );
                output.status.success()
            });
            assert!(fits, "{flag} {words}");
        }
    }
}

#[test]
fn an_abort_for_another_reason_stays_one() {
    let output = limited("-v", 4096 * MIB, "watch -- sh -c kill${IFS}-ABRT${IFS}$PPID");
    assert_eq!(output.status.signal(), Some(libc::SIGABRT), "{output:?}");
}

#[allow(unsafe_code)]
fn allow_addresses(more_bytes: usize) {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let size = status.split_once("VmSize:").unwrap().1.split_whitespace().next().unwrap();
    let bytes = (size.parse::<usize>().unwrap() << 10) + more_bytes;
    let limit = libc::rlimit { rlim_cur: bytes as _, rlim_max: bytes as _ };
    // SAFETY: The call reads one `rlimit`, and is given one.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &raw const limit) }, 0);
}

#[test]
fn a_program_gets_nearly_all_its_addresses_and_goes_on_after_a_refusal() {
    if !has_its_own_process() {
        return;
    }
    let values = vec![0f32; 4 * MIB];
    allow_addresses(100 * MIB);
    assert!((80 * MIB..100 * MIB).contains(&memory::available()));
    let model = Model::new(&onnx::load(POLICY).unwrap(), Options::default().threads(4)).unwrap();
    let mut sessions = Vec::new();
    let refusal = loop {
        let mut session = model.session().unwrap();
        match session.reserve(&[("batch", 4096)]) {
            Ok(()) => sessions.push(session),
            refusal => break refusal,
        }
    };
    assert_refused(refusal, ErrorKind::OutOfMemory, &["`ulimit -v` allows"]);
    assert!(model.memory().committed_bytes > 60 * MIB, "{:?}", model.memory());
    let large = Tensor::new(&values, &[values.len()]);
    assert_refused(large, ErrorKind::OutOfMemory, &["`ulimit -v` allows"]);

    // The heap still has room, and the model works.
    let _heap = std::hint::black_box(vec![1u8; 4 * MIB]);
    sessions.truncate(1);
    model.restore(&policy_checkpoints()[0]).unwrap();
    sessions[0].run(&[filled(0.1, &[4096, 4]).view()]).unwrap();
}

#[test]
fn a_graph_too_large_to_build_or_to_compile_is_refused() {
    if !has_its_own_process() {
        return;
    }
    let chain = |length: usize| {
        let mut g = GraphBuilder::new();
        let x = g.input("x", DType::F32, shape!["batch", 8])?;
        let weight = g.variable("w", filled(0.1, &[8, 8]))?;
        let y = (0..length).try_fold(x, |y, _| g.matmul(y, weight))?;
        g.entry("main", &[x], &[("y", y)])?;
        Model::new(&g.seal()?, Options::default().threads(1)).map(drop)
    };
    allow_addresses(60 * MIB);
    for length in [1_000_000, 100_000, 30_000] {
        assert_refused(chain(length), ErrorKind::OutOfMemory, &["`ulimit -v` allows"]);
    }
    chain(1000).unwrap();
}
