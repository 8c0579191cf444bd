//! What a run leaves behind is trained, stays so, and is right wherever it is copied.

use super::*;

const FIT: &str = "fit model.onnx --data data.safetensors --dir run --lr 0.02 --steps";

fn checkpoints(bench: &Bench) -> Vec<PathBuf> {
    let mut files = files_in(&bench.path("run"));
    files.retain(|path| path.extension().is_some_and(|end| end == "safetensors"));
    files
}

/// Three classes in `all`, and the last two of them in `some`.
fn with_folders() -> Bench {
    let bench = Bench::new();
    for (class, form) in [("ant", "grey.png"), ("bee", "rgb.png"), ("cat", "one-bit.png")] {
        for set in ["all", "some"].into_iter().filter(|&set| (set, class) != ("some", "ant")) {
            let folder = bench.path(set).join(class);
            std::fs::create_dir_all(&folder).unwrap();
            copy_into(&folder, &PathBuf::from("tests/fixtures/pictures/forms").join(form));
        }
    }
    bench
}

#[test]
fn a_run_whose_checkpoints_are_gone_keeps_its_model_and_its_metrics() {
    let removals: [&[&str]; 4] =
        [&[], &[".finished"], &[".finished", "metrics.jsonl"], &["model.onnx"]];
    for removed in removals {
        let bench = Bench::new();
        bench.report(&format!("{FIT} 5"));
        let gone = removed.iter().map(|name| bench.path("run").join(name));
        gone.chain(checkpoints(&bench)).for_each(|path| std::fs::remove_file(path).unwrap());
        let before = bench.contents("run");
        for flags in ["5", "9", "1 --seed 1"] {
            bench.assert_refuses(&format!("{FIT} {flags}"), "would be overwritten");
        }
        assert!(bench.contents("run") == before, "{removed:?}");
    }
}

#[test]
fn a_model_that_was_put_into_a_run_s_folder_is_not_replaced() {
    let bench = Bench::new();
    bench.report(&format!("{FIT} 5").replace("dir run", "dir other --seed 1"));
    for (steps, model) in [(0, "model.onnx"), (2, "other/model.onnx")] {
        std::fs::remove_dir_all(bench.path("run")).ok();
        bench.report(&format!("{FIT} {steps}"));
        std::fs::copy(bench.path(model), bench.path("run/model.onnx")).unwrap();
        let before = bench.contents("run");
        bench.assert_refuses(&format!("{FIT} 3"), "would be overwritten");
        assert!(bench.contents("run") == before);
    }
}

#[test]
fn a_run_that_goes_back_keeps_its_later_model_until_it_has_caught_up() {
    let bench = Bench::new();
    let step = || bench.report("eval run/model.onnx --data data.safetensors")["step"].take();
    bench.report(&format!("{FIT} 6 --save-every 2"));
    std::fs::remove_file(checkpoints(&bench).pop().unwrap()).unwrap();
    assert!(bench.report(&format!("{FIT} 5"))["resumed_from"] == 4 && step() == 6);
    bench.report(&format!("{FIT} 7"));
    assert_eq!(step(), 7);
}

#[test]
fn after_a_kill_the_model_is_trained_and_at_most_one_save_behind() {
    let bench = Bench::new();
    let score = |model: &str| bench.report(&format!("eval {model} --data data.safetensors"));
    for _ in 0..3 {
        let lines = bench.metrics("run").len();
        let mut run = bench.start(&format!("{FIT} 1000000000 --save-every 3"));
        eventually(|| {
            bench.metrics("run").len() > lines + 3 && bench.path("run/model.onnx").exists()
        });
        run.kill().and_then(|()| run.wait()).unwrap();
        let (file, folder) = (score("run/model.onnx"), score("run"));
        let behind = folder["step"].as_i64().unwrap() - file["step"].as_i64().unwrap();
        assert!(behind == 3 || (behind == 0 && file["loss"] == folder["loss"]), "{file} {folder}");
        assert!(file["step"] != 0);
    }
}

#[test]
fn a_file_that_cannot_be_written_loses_nothing_else() {
    let bench = Bench::new();
    // Many nodes make the model's file larger than a checkpoint.
    bench.save_model("model.onnx", shape!["batch", 3, SIDE, SIDE], |g, x| {
        let x = (0..500).try_fold(x, |x, _| g.neg(x))?;
        cnn(g, x, Mode::Eval)
    });
    let fit_within = |blocks: u32| {
        let script = format!("trap '' XFSZ; ulimit -f {blocks}; exec '{BINARY}' {FIT} 2");
        let output =
            Command::new("sh").args(["-c", &script]).current_dir(&bench.0).output().unwrap();
        assert!(output.status.code() == Some(1) && !bench.path("run/model.onnx").exists());
        String::from_utf8(output.stderr).unwrap()
    };
    assert!(fit_within(4).contains(".safetensors") && checkpoints(&bench).is_empty());
    bench.assert_refuses("eval run --data data.safetensors", "saved nothing yet");
    let complaint = fit_within(32);
    assert!(complaint.contains("model.onnx") && complaint.contains("step 2 has its checkpoint"));
    bench.assert_refuses("eval run --data data.safetensors", "run the same `fit` again");
    bench.assert_refuses(&format!("{FIT} 2 --seed 1"), "belongs to another run");
    assert_eq!(bench.report(&format!("{FIT} 2"))["resumed_from"], 2);
    assert_eq!(bench.report("eval run/model.onnx --data data.safetensors")["step"], 2);
}

#[test]
fn only_a_run_of_no_steps_leaves_an_untrained_model() {
    let (bench, eval) = (Bench::new(), "eval run --data data.safetensors");
    bench.report(&format!("{FIT} 0"));
    assert_eq!(bench.report(eval)["step"], 0);
    let diverging = format!("{FIT} 9 --optimizer sgd").replace("0.02", "1e18");
    bench.assert_refuses(&diverging, "lower --lr");
    bench.assert_refuses(eval, "saved nothing yet");
    // A stored run may have left the model that it was given.
    copy_into(&bench.path("run"), &bench.path("model.onnx"));
    bench.assert_refuses(eval, "may be untrained");
}

#[test]
fn a_run_normalises_as_the_run_of_its_weights_did() {
    let bench = Bench::new();
    bench.report(&format!("{FIT} 1 --normalize 0.3/0.1"));
    std::fs::copy(&checkpoints(&bench)[0], bench.path("copy.safetensors")).unwrap();
    for (run, flags, wanted) in [
        ("a", "--weights run", "0.3/0.1"),
        ("b", "--weights copy.safetensors", "0.3/0.1"),
        ("c", "--weights run --normalize unit", "unit"),
    ] {
        let fit = FIT.replace("dir run", &format!("dir {run}"));
        bench.report(&format!("{fit} 1 {flags}"));
        assert_eq!(bench.report(&format!("{fit} 2"))["resumed_from"], 1);
        let card = std::fs::read_to_string(bench.path(run).join("fit.json")).unwrap();
        assert_eq!(card.parse::<Value>().unwrap()["normalization"], wanted);
    }
}

#[test]
fn a_copied_model_or_checkpoint_knows_its_classes_and_its_preparation() {
    let bench = with_folders();
    bench.save_model("any.onnx", shape!["batch", 3, "height", "width"], |g, x| {
        cnn(g, x, Mode::Eval)
    });
    let fit = "fit any.onnx --data all --validation some --steps 9 --batch 3 --size 8 --resize 12";
    let end = bench.report(&format!("{fit} --dir run --normalize 0.3/0.1"));
    std::fs::copy(bench.path("run/model.onnx"), bench.path("copy.onnx")).unwrap();
    std::fs::copy(&checkpoints(&bench)[0], bench.path("copy.safetensors")).unwrap();
    for model in ["run", "copy.onnx", "any.onnx --weights copy.safetensors"] {
        let score = bench.report(&format!("eval {model} --data some"));
        let [loss, validated] = [&score["loss"], &end["validation_loss"]].map(Value::as_f64);
        assert!((loss.unwrap() - validated.unwrap()).abs() < 1e-4, "{model}: {score} {end}");
        assert_eq!(score["step"], 9);
    }
    bench.report(&format!("{fit} --dir other"));
    bench.assert_refuses("eval copy.onnx --weights other --data some", "normalises its samples");
}

#[test]
fn a_score_that_would_rest_on_a_guess_is_refused() {
    let bench = with_folders();
    assert_eq!(bench.report("eval model.onnx --data all")["samples"], 3);
    bench.assert_refuses("eval model.onnx --data some", "which of the model's 3");
    bench.assert_refuses(&format!("{FIT} 1 --validation some"), "which of the model's 3");

    let (x, labels) = (filled(0.5, &[4, 3, SIDE, SIDE]), [0, 1, 2, 0]);
    bench.save_data("floats.safetensors", &x, &labels);
    bench.report(&format!("{FIT} 1 --holdout 0.5").replace("data.safe", "floats.safe"));
    bench.assert_refuses("eval run --data some", "--normalize");
    bench.assert_refuses("eval run --data some --normalize unit", "which of the model's 3");
    bench.assert_refuses("eval run --data data.safetensors --holdout 0.5", "the run's own data");

    std::fs::remove_dir_all(bench.path("some/bee")).unwrap();
    bench.assert_refuses("fit model.onnx --data some --dir one --steps 1", "two or more");
}
