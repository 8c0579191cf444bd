//! What is refused, and that a refusal loses nothing.

use super::*;

const FIT: &str = "fit model.onnx --data data.safetensors --dir run --steps 4";

#[test]
fn a_folder_belongs_to_one_model_one_data_set_and_one_set_of_settings() {
    let bench = Bench::new();
    bench.report(FIT);
    let before = bench.contents("run");
    bench.save_model("other.onnx", shape!["batch", 3, SIDE, SIDE], |g, x| cnn(g, x, Mode::Train));
    let ((x, mut labels), fewer) = (pictures(SAMPLES), pictures(SAMPLES - 1));
    labels.reverse();
    bench.save_data("relabelled.safetensors", &x, &labels);
    bench.save_data("fewer.safetensors", &fewer.0, &fewer.1);
    for (command, words) in [
        (FIT.replace("model.onnx", "other.onnx"), "another model"),
        (FIT.replace("data.safe", "fewer.safe"), "another data set: 50 samples"),
        (FIT.replace("data.safe", "relabelled.safe"), "other files or labels"),
        (format!("{FIT} --batch 8"), "started with --batch 32, and this command has --batch 8"),
        (format!("{FIT} --clip-norm 1"), "started with no --clip-norm"),
        (format!("{FIT} --seed 1"), "--seed 0"),
        (format!("{FIT} --normalize none"), "--normalize unit"),
        (format!("{FIT} --optimizer sgd"), "--optimizer adam"),
    ] {
        bench.assert_refuses(&command, words);
    }
    assert!(bench.contents("run") == before);

    // Defaults may be spelt out, and files may move.
    std::fs::rename(bench.path("model.onnx"), bench.path("moved.onnx")).unwrap();
    let same = FIT.replace("model.onnx", "moved.onnx").replace("steps 4", "steps 5");
    assert_eq!(bench.report(&format!("{same} --lr 1e-3 --batch 32"))["resumed_from"], 4);
}

#[test]
fn files_that_no_run_wrote_are_never_overwritten() {
    let bench = Bench::new();
    bench.assert_refuses(&FIT.replace("dir run", "dir ."), "no fit.json");
    std::fs::create_dir(bench.path("run")).unwrap();
    copy_into(&bench.path("run"), &bench.path("model.onnx"));
    bench.assert_refuses(FIT, "model.onnx and no fit.json");
    bench.assert_refuses("eval run --data data.safetensors", "`fit` did not make it");
}

#[test]
fn a_folder_has_one_run_at_a_time() {
    let bench = Bench::new();
    let mut first = bench.start(&FIT.replace("steps 4", "steps 1000000000"));
    eventually(|| !bench.metrics("run").is_empty());
    let second = bench.start(FIT).wait_with_output().unwrap();
    first.kill().and_then(|()| first.wait()).unwrap();
    assert_eq!(second.status.code(), Some(1));
    assert!(bench.metrics("run").iter().zip(1..).all(|(line, step)| line["step"] == step));
}

#[test]
fn a_run_that_fails_before_its_first_checkpoint_may_be_tried_with_other_settings() {
    let bench = Bench::new();
    bench.assert_refuses(&format!("{FIT} --batch 4096 --memory-limit 3m"), "smaller --batch");
    bench.assert_refuses(&format!("{FIT} --optimizer sgd --lr 1e18"), "lower --lr");
    assert_eq!(bench.report(FIT)["step"], 4);
    assert_eq!(bench.metrics("run").len(), 4);
}

#[test]
fn a_label_out_of_range_stops_the_run_unless_it_may_be_skipped() {
    let (bench, (x, mut labels)) = (Bench::new(), pictures(SAMPLES));
    labels[17] = 3;
    bench.save_data("data.safetensors", &x, &labels);
    for command in [FIT, "eval model.onnx --data data.safetensors"] {
        bench.assert_refuses(command, "row 17");
        assert_eq!(bench.report(&format!("{command} --skip-bad"))["skipped"], 1);
    }
}

#[test]
fn what_is_no_classifier_of_the_data_is_named() {
    let bench = Bench::new();
    let picture = shape!["batch", 3, SIDE, SIDE];
    bench.save_model("map.onnx", picture, |g, x| g.relu(x));
    bench.save_model("large.onnx", shape!["batch", 3, 9, 9], |g, x| cnn(g, x, Mode::Eval));
    bench.save_data("floats.safetensors", &filled(0.0, &[2, 3, SIDE, SIDE]), &[0, 1]);
    for (command, words) in [
        (FIT.replace("model.onnx", "resnet34"), "built-in models are resnet18 and resnet50"),
        (FIT.replace("model.onnx", "map.onnx"), "two or more classes"),
        (FIT.replace("model.onnx", "large.onnx"), "each sample is u8[3, 6, 6]"),
        (format!("{FIT} --classes 5"), "the model has 3 classes"),
        (format!("{FIT} --normalize 0,0/1,1"), "for 2 channels"),
        (format!("{FIT} --validation floats.safetensors"), "--validation has 2 samples of f32"),
        (FIT.replace("data.safe", "floats.safe") + " --normalize imagenet", "go in as they are"),
        ("eval resnet18 --data data.safetensors".into(), "give --weights"),
    ] {
        bench.assert_refuses(&command, words);
    }
    assert!(!bench.path("run").exists());
}
