//! However a run is stopped, it ends as if it had not been.

use super::*;
use std::time::Duration;

const STEPS: u64 = 120;
const ENDLESS: u64 = 1 << 40;

/// A bench with an unbroken run in `whole`, and the command that makes the same run in `broken`.
fn unbroken(flags: &str) -> (Bench, String) {
    let bench = Bench::new();
    bench.save_model("model.onnx", shape!["batch", 3, SIDE, SIDE], |g, x| cnn(g, x, Mode::Train));
    let command = format!(
        "fit model.onnx --data data.safetensors --holdout 0.2 --batch 7 --seed 5 --clip-norm 1 \
         --warmup 5 --schedule cosine --decay-steps 100000 --steps {STEPS} {flags} --dir"
    );
    assert_eq!(bench.report(&format!("{command} whole"))["step"], STEPS);
    (bench, format!("{command} broken"))
}

#[track_caller]
fn assert_unbroken(bench: &Bench) {
    assert!(read(bench.path("broken")) == read(bench.path("whole")));
    let [broken, whole] = ["broken", "whole"].map(|run| {
        let mut lines = bench.metrics(run);
        for line in &mut lines {
            (line["step_seconds"], line["rss_bytes"]) = Default::default();
        }
        (lines, std::fs::read(bench.path(run).join("model.onnx")).unwrap())
    });
    assert!(whole.0.iter().map(|line| line["step"].as_u64()).eq((1..=saved_step(bench)).map(Some)));
    assert_eq!(broken.0, whole.0);
    assert!(broken.1 == whole.1);
}

/// Takes both runs to a step that neither has reached, and at which both validate anyway.
#[track_caller]
fn assert_goes_on_unbroken(bench: &Bench, command: &str) {
    let further = up_to(command, (saved_step(bench) + 1).next_multiple_of(STEPS));
    bench.report(&further);
    bench.report(&further.replace("broken", "whole"));
    assert_unbroken(bench);
}

fn up_to(command: &str, steps: u64) -> String {
    command.replace(&format!("--steps {STEPS}"), &format!("--steps {steps}"))
}

fn signal(name: &str, id: impl ToString) {
    Command::new("sh").args(["-c", &format!("kill -{name} {}", id.to_string())]).status().unwrap();
}

/// The step of the newest checkpoint in `broken`.
fn saved_step(bench: &Bench) -> u64 {
    let names = bench.path("broken").read_dir().into_iter().flatten().flatten();
    let step = |name: &str| name.strip_suffix(".safetensors")?.split_once("step")?.1.parse().ok();
    names.filter_map(|entry| step(entry.file_name().to_str()?)).max().unwrap_or(0)
}

#[test]
fn a_run_that_is_killed_at_random_moments_ends_bit_for_bit_the_same() {
    for accumulate in [1, 3] {
        let (bench, command) = unbroken(&format!("--accumulate {accumulate} --save-every 3"));
        let seed = std::time::UNIX_EPOCH.elapsed().unwrap().subsec_nanos();
        let (mut random, mut kills) = (fastrand::Rng::with_seed(seed.into()), 0);
        while saved_step(&bench) < STEPS {
            let threads = (random.u8(1..=5), random.u8(1..=3));
            let mut run = bench.start(&format!(
                "{command} --loader-threads {} --threads {}",
                threads.0, threads.1
            ));
            // Some kills fall into the start, and the rest among steps, saves and validations.
            let before = saved_step(&bench);
            if random.u8(..4) > 0 {
                eventually(|| saved_step(&bench) > before || run.try_wait().unwrap().is_some());
            }
            std::thread::sleep(Duration::from_micros(random.u64(..5000) << random.u8(..3)));
            run.kill().unwrap();
            let output = run.wait_with_output().unwrap();
            assert_ne!(
                output.status.code(),
                Some(1),
                "{}",
                String::from_utf8_lossy(&output.stderr)
            );
            kills += usize::from(!output.status.success());
        }
        println!("{kills} kills");
        assert!(bench.report(&command)["finished"] == true);
        assert_unbroken(&bench);
    }
}

#[test]
fn a_signal_saves_the_step_under_way() {
    let (bench, command) = unbroken("--accumulate 2");
    let mut step = 0;
    for name in ["TERM", "INT"] {
        let run = bench.start(&up_to(&command, ENDLESS));
        eventually(|| bench.metrics("broken").len() > step);
        signal(name, run.id());
        let end = report_of(run);
        assert!(
            end["finished"] == false && end["resumed_from"].as_u64().unwrap_or(0) == step as u64
        );
        step = bench.metrics("broken").len();
        assert!(end["step"] == step && saved_step(&bench) == step as u64);
    }
    assert_goes_on_unbroken(&bench, &command);
}

#[test]
fn raising_the_steps_goes_on_and_a_damaged_checkpoint_is_passed_over() {
    let (bench, command) = unbroken("--save-every 6");
    let first = bench.report(&up_to(&command, 24));
    let again = bench.report(&up_to(&command, 10));
    assert!(again["step"] == 24 && again["loss"] == first["loss"] && again["resumed_from"] == 24);

    let is_checkpoint = |path: &&PathBuf| path.extension().is_some_and(|end| end == "safetensors");
    let files = files_in(&bench.path("broken"));
    let newest = files.iter().rfind(is_checkpoint).unwrap();
    std::fs::File::options().write(true).open(newest).unwrap().set_len(100).unwrap();
    assert_eq!(bench.report(&command)["resumed_from"], 18);
    assert_unbroken(&bench);
}

#[test]
fn under_supervise_a_run_outlives_kills_and_stops_in_order() {
    let (bench, command) = unbroken("--save-every 5");
    let job = format!("echo $$ >pid; exec '{BINARY}' {}", up_to(&command, ENDLESS));
    std::fs::write(bench.path("job.sh"), job).unwrap();
    let supervisor = bench.start("supervise --memory-limit 1g -- sh job.sh");
    let job = || std::fs::read_to_string(bench.path("pid")).unwrap_or_default();
    let mut killed = String::new();
    for kills in (0..3).rev() {
        eventually(|| job().ends_with('\n') && job() != killed);
        let before = saved_step(&bench);
        eventually(|| saved_step(&bench) > before);
        if kills > 0 {
            killed = job();
            signal("KILL", &killed);
        }
    }
    signal("TERM", supervisor.id());
    let output = supervisor.wait_with_output().unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("\"restarts\":2"));
    assert_eq!(bench.metrics("broken").len() as u64, saved_step(&bench));
    assert_goes_on_unbroken(&bench, &command);
}

#[test]
fn the_weights_that_a_run_started_from_need_not_be_named_again() {
    let (bench, fit) = (Bench::new(), "fit model.onnx --data data.safetensors --dir");
    bench.report(&format!("{fit} first --steps 1"));
    bench.report(&format!("{fit} run --steps 1 --weights first"));
    assert_eq!(bench.report(&format!("{fit} run --steps 2 --weights ./first/"))["resumed_from"], 1);
    assert_eq!(bench.report(&format!("{fit} run --steps 3"))["resumed_from"], 2);
    bench.assert_refuses(&format!("{fit} run --steps 4 --weights other"), "--weights first");
}
