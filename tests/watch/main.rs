//! `watch`, on real processes.
#![cfg(all(feature = "cli", target_os = "linux"))]

mod report;
mod running;

use running::*;
use std::fs;

#[test]
fn the_verdict_is_right() {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libnvidia-ml.so.1");
    let mut compile = command(&["cc", "-shared", "-fPIC", "tests/watch/nvml.c", "-o"]);
    assert!(compile.arg(library).status().unwrap().success());
    let plateau = program(&["shape", "plateau"]);
    let on_gpu =
        [&["sh", "-c", r#"echo $$ >"$NVML_PROCESS"; exec "$@""#, "sh"], &plateau[..]].concat();
    let mut on_gpu = command(&wrapped(&["watch"], &on_gpu));
    on_gpu.env("LD_LIBRARY_PATH", folder.path()).env("NVML_PROCESS", folder.path().join("id"));
    let on_gpu = on_gpu.spawn().unwrap();

    let watch = |words: &[&str]| {
        start(&["watch", "--fail-on-leak", "--memory-limit", "1g"], &program(words))
    };
    let steady = ["plateau", "sawtooth", "warm-up", "step"].map(|name| watch(&["shape", name]));
    let leaking = ["leak", "leak-under-sawtooth"].map(|name| watch(&["shape", name]));
    let descended = ["awaited", "orphaned"].map(|fate| watch(&["grandchild", fate]));

    for ended in steady.map(finish) {
        assert!(
            ended.code == 0 && ended.json["leak"] == false && ended.json["judged"] == true,
            "{ended:?}"
        );
    }
    let (leaking, descended) = (leaking.map(finish), descended.map(finish));
    for ended in leaking.iter().chain(&descended) {
        assert!(ended.code == 1 && ended.json["leak"] == true, "{ended:?}");
        assert!((0.8..1.2).contains(&(ended.number("growth_bytes_per_s") / MIB)), "{ended:?}");
        assert!((800.0..1300.0).contains(&ended.number("seconds_to_limit")), "{ended:?}");
    }
    for ended in descended {
        assert_eq!(ended.json["leaking_pid"].to_string(), ended.stdout.lines().next().unwrap());
    }
    let ended = finish(on_gpu);
    assert!(ended.json["leak"] == true && ended.number("growth_bytes_per_s") == 0.0, "{ended:?}");
    assert!((1.6..2.4).contains(&(ended.number("gpu_growth_bytes_per_s") / MIB)), "{ended:?}");
    assert!((210.0..300.0).contains(&(ended.number("gpu_peak_bytes") / MIB)), "{ended:?}");
}

#[test]
fn a_gigabyte_that_ten_children_share_counts_once() {
    for kind in ["inherited", "mapped"] {
        let ended = run(&["watch"], &program(&["shared", kind]));
        for key in ["peak_bytes", "peak_held_bytes"] {
            assert!((0.95e9..1.1e9).contains(&ended.number(key)), "{ended:?}");
        }
        assert_eq!(ended.json["processes"].as_array().unwrap().len(), 9);
    }
}

#[test]
fn memory_counts_once_while_its_sharers_come_and_go() {
    let watch = |manner| start(&["watch", "--threshold", "260m"], &program(&["churns", manner]));
    for ended in ["orphans", "execs", "spawns"].map(watch).map(finish) {
        assert!((200.0..260.0).contains(&(ended.number("peak_held_bytes") / MIB)), "{ended:?}");
        assert!(ended.json["threshold_seconds"].is_null(), "{ended:?}");
    }
}

#[test]
fn a_process_is_counted_after_its_first_thread_has_ended() {
    let ended = run(&["watch"], &program(&["outlives_its_first_thread"]));
    assert!((100.0..140.0).contains(&(ended.number("peak_held_bytes") / MIB)), "{ended:?}");
}

#[test]
fn attaching_leaves_the_process_alone_and_a_mapped_file_is_not_held() {
    let mut process = command(&program(&["maps_a_file"])).spawn().unwrap();
    let id = announced(&mut process).to_string();
    let ended = run(&["watch", "--pid", &id, "--seconds", "0.3"], &[]);
    assert!(ended.code == 0 && ended.number("peak_bytes") > 200.0 * MIB, "{ended:?}");
    assert!((MIB..50.0 * MIB).contains(&ended.number("peak_held_bytes")), "{ended:?}");
    assert_eq!(process.try_wait().unwrap(), None);

    let mut watcher = start(&["watch", "--pid", &id, "--threshold", "1"], &[]);
    std::io::Read::read_exact(watcher.stderr.as_mut().unwrap(), &mut [0]).unwrap();
    process.kill().unwrap();
    assert_eq!(finish(watcher).code, 0);
    process.wait().unwrap();
    let ended = run(&["watch", "--pid", &id], &[]);
    assert!(ended.code == 1 && ended.stderr.contains("there is no process"), "{ended:?}");
}

#[test]
fn the_output_and_the_exit_code_are_the_commands() {
    let child = ["sh", "-c", "printf 'no newline'; exit 7"];
    let ended = run(&["watch"], &child);
    assert!(ended.code == 7 && ended.stdout.starts_with("no newline\n{"), "{ended:?}");
    assert!(ended.json["leak"] == false && ended.json["judged"] == false, "{ended:?}");
    assert!(ended.number("peak_bytes") > 0.0);
    let ended = finish(command(&[&[STEADYGRAPH, "watch"], &child[..]].concat()).spawn().unwrap());
    assert!(ended.stdout == "no newline" && ended.stderr.contains("too short"), "{ended:?}");

    let ended = run(&["watch"], &["sh", "-c", "kill -KILL $$"]);
    assert!(ended.code == 137 && ended.json["oom_killed"] == false, "{ended:?}");
    assert!(ended.json["oom_evidence"].is_string(), "{ended:?}");
}

#[test]
fn what_cannot_work_is_refused_before_the_command_runs() {
    let cases: [(&[&str], &[&str], i32, &str); 5] = [
        (&["watch"], &["/no/such/program"], 1, "cannot run `/no/such/program`"),
        (&["watch", "--report", "/no/such/folder/a.html"], &["echo"], 1, "cannot write"),
        (&["watch", "--pause"], &["echo"], 2, "--threshold"),
        (&["watch", "--pid", "1"], &["echo"], 2, "cannot be used with"),
        (&["watch"], &[], 2, "COMMAND"),
    ];
    for (own, child, code, words) in cases {
        let ended = run(own, child);
        let only_the_error = if code == 1 { format!("\n{}\n", ended.json) } else { String::new() };
        assert!(
            ended.code == code && ended.stderr.contains(words) && ended.stdout == only_the_error,
            "{ended:?}"
        );
    }
}

#[test]
fn a_signal_reaches_the_command_once() {
    let counting = program(&["counts_signals"]);
    let mut watcher = start(&["watch"], &counting);
    announced(&mut watcher);
    send("USR1", watcher.id());
    send("TERM", watcher.id());
    assert_eq!(finish(watcher).code, 11);

    let typed = [program(&["presses_ctrl_c"]), wrapped(&["watch", "--quiet"], &counting)].concat();
    assert_eq!(finish(command(&typed).spawn().unwrap()).code, 1);
}

#[test]
fn ctrl_c_and_the_time_limit_leave_no_process_behind() {
    // A shell's background job ignores Ctrl-C.
    let child = ["sh", "-c", "sleep 600 & echo $!; wait"];
    let typed = [program(&["presses_ctrl_c"]), wrapped(&["watch", "--quiet"], &child)].concat();
    for (words, code) in [(typed, 130), (wrapped(&["watch", "--seconds", "1"], &child), 0)] {
        let mut watcher = command(&words).spawn().unwrap();
        let orphan = announced(&mut watcher);
        assert_eq!((finish(watcher).code, state(orphan)), (code, None));
    }
}

#[test]
fn the_threshold_pauses_the_largest_process_and_runs_a_command() {
    let folder = tempfile::tempdir().unwrap();
    let [told, page] =
        ["told", "page.html"].map(|name| folder.path().join(name).display().to_string());
    let tell = format!("echo $STEADYGRAPH_PID $STEADYGRAPH_BYTES >'{told}'");
    let own =
        ["watch", "--threshold", "40m", "--pause", "--on-threshold", &tell, "--report", &page];
    let child = [&["sh", "-c", r#""$@"; exit"#, "sh"], &program(&["hold", "60"])[..]].concat();
    let watcher = start(&own, &child);
    wait_until(|| fs::read_to_string(&told).is_ok_and(|text| text.ends_with('\n')));
    let told = fs::read_to_string(&told).unwrap();
    let (largest, bytes) = told.trim().split_once(' ').unwrap();
    let largest = largest.parse().unwrap();
    assert!(bytes.parse::<f64>().unwrap() >= 40.0 * MIB);
    wait_until(|| state(largest) == Some('T'));
    assert!(fs::read_to_string(format!("/proc/{largest}/comm")).unwrap().starts_with("python"));
    assert!(fs::read_to_string(&page).unwrap().contains("threshold 40.0 MiB"));

    send("TERM", watcher.id());
    let ended = finish(watcher);
    assert!(ended.stderr.contains(&format!("gdb -p {largest}")), "{ended:?}");
    assert!(ended.code == 143 && ended.number("threshold_seconds") > 0.0, "{ended:?}");
    assert_eq!(state(largest), None);
}

#[test]
fn a_check_that_is_too_short_to_judge_does_not_pass() {
    let ended = run(&["watch", "--fail-on-leak"], &["true"]);
    assert!(ended.code == 1 && ended.json["judged"] == false, "{ended:?}");
}
