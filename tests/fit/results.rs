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
fn after_a_kill_the_model_is_never_behind_the_checkpoints() {
    let bench = Bench::new();
    let score = |model: &str| bench.report(&format!("eval {model} --data data.safetensors"));
    for _ in 0..3 {
        let lines = bench.metrics("run").len();
        let mut run = bench.start(&format!("{FIT} 1000000000 --save-every 3"));
        eventually(|| bench.metrics("run").len() > lines + 3 && !checkpoints(&bench).is_empty());
        run.kill().and_then(|()| run.wait()).unwrap();
        let (file, folder) = (score("run/model.onnx"), score("run"));
        let ahead = file["step"].as_i64().unwrap() - folder["step"].as_i64().unwrap();
        assert!(ahead == 3 || (ahead == 0 && file["loss"] == folder["loss"]), "{file} {folder}");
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
