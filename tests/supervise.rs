//! `supervise`, on real jobs.
#![cfg(all(feature = "cli", target_os = "linux"))]

#[path = "watch/running.rs"]
mod running;

use running::*;
use std::fs;
use std::os::unix::process::CommandExt;

/// Runs jobs that leak 2 MiB a step side by side, and gives the steps that each took.
fn leaky_jobs<const N: usize>(
    cases: [(&[&str], &[&str], &str, usize); N],
) -> [(Ended, Vec<usize>); N] {
    let started = cases.map(|(flags, wrapper, manner, steps)| {
        let (folder, steps) = (tempfile::tempdir().unwrap(), steps.to_string());
        let job = program(&["job", folder.path().to_str().unwrap(), manner, &steps]);
        (
            start(
                &[&["supervise", "--memory-limit", "64m"], flags].concat(),
                &[wrapper, &job].concat(),
            ),
            folder,
        )
    });
    started.map(|(child, folder)| {
        let (ended, log) = (finish(child), fs::read_to_string(folder.path().join("log")).unwrap());
        assert!(ended.code == 0 && ended.json["finished"] == true, "{ended:?}");
        (ended, log.lines().map(|line| line.parse().unwrap()).collect())
    })
}

#[test]
fn a_job_that_needs_five_times_the_limit_finishes_with_each_step_taken_once() {
    const STEPS: usize = 5 * 64 / 2;
    // This shell dies of the request at once, and the job behind it must still get to save.
    let shell = ["sh", "-c", r#""$@"; exit"#, "sh"];
    let piped = ["sh", "-c", r#""$@" | cat >/dev/null"#, "sh"];
    let cases: [(&[&str], &[&str], _, _); 4] = [
        (&[], &piped, "orderly", STEPS),
        (&[], &[], "orderly", STEPS),
        (&[], &shell, "orderly", STEPS),
        (&["--signal", "usr1"], &[], "usr1", STEPS),
    ];
    for (ended, steps) in leaky_jobs(cases) {
        assert_eq!(steps, Vec::from_iter(0..STEPS));
        assert!(
            ended.number("restarts") >= 4.0 && ended.json["stops"] == ended.json["restarts"],
            "{ended:?}"
        );
        assert!((51.0 * MIB..80.0 * MIB).contains(&ended.number("peak_held_bytes")), "{ended:?}");
    }
}

#[test]
fn a_job_that_does_not_stop_well_goes_on_from_its_last_checkpoint() {
    let [unprepared, over_limit, past_grace, nearly_done] = leaky_jobs([
        (&[], &[], "unprepared", 70),
        (&[], &[], "ignoring", 70),
        (&["--stop-at", "30m", "--grace", "0.1"], &[], "ignoring", 30),
        (&["--stop-at", "20m"], &[], "ignoring", 20),
    ]);
    assert!(
        unprepared.0.number("restarts") >= 2.0 && unprepared.1.ends_with(&[69]),
        "{unprepared:?}"
    );
    for ((ended, _), reason) in [(over_limit, "over the limit"), (past_grace, "has not stopped in")]
    {
        assert!(ended.number("kills") >= 1.0 && ended.stderr.contains(reason), "{ended:?}");
    }
    let ended = nearly_done.0;
    assert!(ended.stderr.contains("asking it") && ended.number("restarts") == 0.0, "{ended:?}");
}

#[test]
fn a_job_behind_a_shell_that_sits_on_the_request_is_reached_after_one_kill() {
    let shell = ["sh", "-c", r#"trap : TERM; "$@"; exit"#, "sh"];
    let [(ended, steps)] = leaky_jobs([(&[], &shell, "orderly", 60)]);
    assert!(ended.number("kills") >= 1.0 && ended.number("stops") >= 1.0, "{ended:?}");
    assert!(steps.ends_with(&Vec::from_iter(0..60)));
}

#[test]
fn a_job_that_finishes_is_not_restarted_and_leaves_no_process() {
    let mut supervisor = start(&["supervise"], &["sh", "-c", "sleep 600 & echo $!"]);
    let orphan = announced(&mut supervisor);
    let ended = finish(supervisor);
    assert_eq!((ended.code, ended.number("restarts"), state(orphan)), (0, 0.0, None));
}

#[test]
fn crashes_are_retried_and_a_loop_of_them_is_given_up() {
    let folder = tempfile::tempdir().unwrap();
    let twice = r#"cd "$0"; mkdir first && kill -KILL $$; mkdir second && exit 3; exit 0"#;
    let ended = run(&["supervise"], &["sh", "-c", twice, folder.path().to_str().unwrap()]);
    assert_eq!((ended.code, ended.number("restarts")), (0, 2.0));
    for words in ["SIGKILL", "restart 1 in 250ms", "status 3; restart 2 in 500ms"] {
        assert!(ended.stderr.contains(words), "{ended:?}");
    }
    for (flag, reason) in
        [("--max-crashes=3", "crash loop"), ("--max-restarts=2", "--max-restarts")]
    {
        let ended = run(&["supervise", flag], &["sh", "-c", "exit 9"]);
        assert_eq!((ended.code, ended.number("restarts")), (1, 2.0));
        assert!(ended.stderr.contains(reason) && ended.stderr.contains("status 9"), "{ended:?}");
        assert!(ended.json["why_gave_up"].as_str().unwrap().contains(reason));
    }
}

#[test]
fn a_job_that_cannot_fit_or_start_is_given_up() {
    let ended = run(&["supervise", "--memory-limit", "1m"], &program(&["hold", "20"]));
    assert!(ended.code == 1 && ended.stderr.contains("needs a higher --memory-limit"), "{ended:?}");
    let ended = run(&["supervise"], &["/no/such/program"]);
    assert!(ended.code == 1 && ended.stderr.contains("cannot run"), "{ended:?}");
}

#[test]
fn an_interrupt_reaches_the_job_once_and_ends_it_all() {
    let job = [
        &["sh", "-c", r#"sleep 600 & echo $!; exec "$@" >/dev/null"#, "sh"],
        &program(&["hold", "1"])[..],
    ]
    .concat();
    let typed = [program(&["presses_ctrl_c"]), wrapped(&["supervise", "--quiet"], &job)].concat();
    let mut terminal = command(&typed).spawn().unwrap();
    let orphan = announced(&mut terminal);
    assert_eq!((finish(terminal).code, state(orphan)), (130, None));

    let counting = [
        &["sh", "-c", r#"trap : TERM; "$@" & wait; kill $!; wait $!; echo heard $?"#, "sh"],
        &program(&["counts_signals"])[..],
    ]
    .concat();
    let mut supervisor = start(&["supervise"], &counting);
    announced(&mut supervisor);
    send("TERM", supervisor.id());
    let ended = finish(supervisor);
    assert!(ended.code == 143 && ended.stdout.starts_with("heard 1\n"), "{ended:?}");
    assert_eq!(ended.number("restarts"), 0.0);
}

/// The process that a job is a child of.
fn supervising_child(supervisor: &std::process::Child) -> String {
    let id = supervisor.id();
    fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap()
}

#[test]
fn the_whole_job_ends_however_the_supervisor_is_killed() {
    let jobs = [
        "echo $$; exec sleep 600",
        "sh -c 'echo $$; exec sleep 600'; exit",
        "(setsid sh -c 'echo $$; exec sleep 600' &); sleep 600",
        "trap '' TERM; sh -c 'echo $$; exec sleep 600'; exit",
    ];
    // Only the end of its grace stops this one.
    let stubborn = ("0.2", "trap : TERM; sh -c 'echo $$; exec sleep 600'; exit");
    for (grace, job) in jobs.map(|job| ("600", job)).into_iter().chain([stubborn]) {
        for victim in ["the command", "its group", "its child"] {
            let mut supervisor =
                command(&wrapped(&["supervise", "--grace", grace], &["sh", "-c", job]));
            let mut supervisor = supervisor.process_group(0).spawn().unwrap();
            let (job, child) = (announced(&mut supervisor), supervising_child(&supervisor));
            let child = child.trim().parse().unwrap();
            match victim {
                "the command" => send("KILL", supervisor.id()),
                "its group" => send("KILL", format!("-{}", supervisor.id())),
                _ => send("KILL", child),
            }
            wait_until(|| [job, child].iter().all(|&id| matches!(state(id), None | Some('Z'))));
            let status = supervisor.wait().unwrap();
            assert_eq!(status.code(), (victim == "its child").then_some(137));
        }
    }
}

#[test]
fn a_job_gets_to_save_when_the_supervisor_is_killed_and_is_not_started_again() {
    let folder = tempfile::tempdir().unwrap();
    let job = program(&["job", folder.path().to_str().unwrap(), "orderly", "1000"]);
    let mut supervisor =
        start(&["supervise"], &[&["sh", "-c", r#""$@"; exit"#, "sh"], &job[..]].concat());
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap_or_default();
    wait_until(|| !read("log").is_empty());
    supervisor.kill().unwrap();
    // The output ends with the last process that could write to it.
    let stderr = String::from_utf8(supervisor.wait_with_output().unwrap().stderr).unwrap();
    assert!(stderr.contains("was killed") && !stderr.contains("restart"), "{stderr}");
    let steps = read("log").lines().count();
    assert!(steps < 1000 && read("checkpoint") == steps.to_string());
}

#[test]
fn the_job_reads_the_terminal_and_hears_ctrl_c_once() {
    let counting = program(&["counts_signals"]);
    let folder = tempfile::tempdir().unwrap();
    let heard = folder.path().join("heard");
    // Only the terminal's own group may set its modes.
    let script = r#"trap : INT TERM; stty -echo; "$@"; echo $? >"$0""#;
    let job = [&["sh", "-c", script, heard.to_str().unwrap()], &counting[..]].concat();
    let typed = [program(&["presses_ctrl_c"]), wrapped(&["supervise", "--quiet"], &job)].concat();
    assert_eq!(finish(command(&typed).spawn().unwrap()).code, 130);
    assert_eq!(fs::read_to_string(heard).unwrap(), "1\n");
}

#[test]
fn train_resumes_at_the_step_where_it_stopped() {
    // `train` does not leak, so in the first two segments a neighbour takes the memory once it has learned.
    let script = r#"cd "$0"; binary=$1; shift
        if mkdir first || mkdir second; then
            rm -f run/metrics.jsonl
            (until grep -qs '"loss":[^n]' run/metrics.jsonl; do sleep 0.1; done; exec "$@" >/dev/null) &
            end=--keep-going
        else end=--seconds=0.3; fi
        exec "$binary" train cartpole --dir run --workers 1 --json $end"#;
    let folder = tempfile::tempdir().unwrap();
    let job = [
        &["sh", "-c", script, folder.path().to_str().unwrap(), STEADYGRAPH],
        &program(&["hold", "200"])[..],
    ]
    .concat();
    let ended = run(&["supervise", "--memory-limit", "1g", "--stop-at", "200m"], &job);
    assert_eq!(
        (ended.code, ended.number("restarts"), ended.number("stops")),
        (0, 2.0, 2.0),
        "{ended:?}"
    );
    let segment = |line| serde_json::from_str::<serde_json::Value>(line).unwrap();
    let segments: Vec<_> = ended.stdout.lines().take(3).map(segment).collect();
    for pair in segments.windows(2) {
        assert!(
            pair[0]["step"].as_u64() > pair[0]["resumed_from"].as_u64().or(Some(0)),
            "{ended:?}"
        );
        assert_eq!(pair[1]["resumed_from"], pair[0]["step"]);
    }
}
