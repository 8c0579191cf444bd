//! Models and samples as people have them.

use super::*;

const AREA: usize = SIDE * SIDE;

fn fit(bench: &Bench, model: &str, data: &str, flags: &str) -> Value {
    std::fs::remove_dir_all(bench.path("run")).ok();
    bench.report(&format!("fit {model} --data {data}.safetensors --dir run {flags}"))
}

#[track_caller]
fn assert_close(a: &Value, b: &Value) {
    assert!((a.as_f64().unwrap() - b.as_f64().unwrap()).abs() < 1e-4, "{a} is not {b}");
}

#[test]
fn what_was_learned_is_scored_alike_from_the_folder_the_file_and_the_checkpoint() {
    let bench = Bench::new();
    let end =
        fit(&bench, "model.onnx", "data", "--steps 60 --lr 0.02 --holdout 0.2 --normalize 0.4/0.2");
    assert!(
        end["validation_accuracy"].as_f64() >= Some(0.9) && end["loss"].as_f64() < Some(0.3),
        "{end}"
    );
    let validated =
        bench.metrics("run").into_iter().filter(|line| line["validation_loss"].is_f64());
    assert!(validated.map(|line| line["step"].clone()).eq((2..=60).step_by(2)));

    std::fs::copy(bench.path("run/model.onnx"), bench.path("served.onnx")).unwrap();
    for model in ["run", "run/model.onnx", "served.onnx", "model.onnx --weights run"] {
        let score =
            bench.report(&format!("eval {model} --data data.safetensors --holdout 0.2 --batch 3"));
        assert!(score["samples"] == 10 && score["accuracy"] == end["validation_accuracy"]);
        assert_close(&score["loss"], &end["validation_loss"]);
    }
    bench.assert_refuses("eval run --data data.safetensors --holdout 0.3", "with --holdout 0.2");
}

#[test]
fn bytes_are_normalised_and_floats_go_in_as_they_are() {
    let (bench, (x, labels)) = (Bench::new(), pictures(SAMPLES));
    let imagenet = |byte: f32, channel: usize| {
        (byte / 255.0 - [0.485, 0.456, 0.406][channel]) / [0.229, 0.224, 0.225][channel]
    };
    let cases: [(_, &dyn Fn(f32, usize) -> f32); 3] = [
        ("", &|byte, _| byte / 255.0),
        (" --normalize none", &|byte, _| byte),
        (" --normalize imagenet", &imagenet),
    ];
    for (flag, normalize) in cases {
        let bytes = x.as_slice::<u8>().unwrap().iter().enumerate();
        let floats: Vec<f32> =
            bytes.map(|(at, &byte)| normalize(byte.into(), at / AREA % 3)).collect();
        bench.save_data("floats.safetensors", &Tensor::new(&floats, x.shape()).unwrap(), &labels);
        assert_close(
            &bench.report(&format!("eval model.onnx --data data.safetensors{flag}"))["loss"],
            &bench.report("eval model.onnx --data floats.safetensors")["loss"],
        );
    }
}

#[test]
fn other_layouts_of_the_same_pictures_give_the_same_loss() {
    let (bench, (x, labels)) = (Bench::new(), pictures(SAMPLES));
    let bytes = x.as_slice::<u8>().unwrap();
    let loss = |model: &str, shape: &[usize], source: &dyn Fn(usize) -> usize| {
        let length: usize = shape.iter().product();
        let byte = |at| bytes[at / length * 3 * AREA + source(at % length)];
        let data: Vec<u8> = (0..SAMPLES * length).map(byte).collect();
        let data = Tensor::new(&data, &[&[SAMPLES], shape].concat()).unwrap();
        bench.save_data("laid.safetensors", &data, &labels);
        let command = format!("eval {model}.onnx --data laid.safetensors --normalize imagenet");
        bench.report(&command)["loss"].take()
    };
    bench.save_model("last.onnx", shape!["batch", SIDE, SIDE, 3], |g, x| {
        let x = g.transpose(x, &[0, 3, 1, 2])?;
        cnn(g, x, Mode::Eval)
    });
    let colour = loss("model", &[3, SIDE, SIDE], &|at| at);
    assert_close(&loss("model", &[3 * AREA], &|at| at), &colour);
    assert_close(&loss("model", &[SIDE, SIDE, 3], &|at| at % 3 * AREA + at / 3), &colour);
    assert_close(&loss("last", &[3, SIDE, SIDE], &|at| at), &colour);
    let grey = loss("model", &[3, SIDE, SIDE], &|at| at % AREA);
    assert_close(&loss("model", &[SIDE, SIDE], &|at| at), &grey);
    assert_close(&loss("last", &[1, SIDE, SIDE], &|at| at), &grey);
}

#[test]
fn a_last_softmax_or_a_fixed_batch_changes_nothing() {
    let bench = Bench::new();
    bench.save_model("softmax.onnx", shape!["batch", 3, SIDE, SIDE], |g, x| {
        let logits = cnn(g, x, Mode::Eval)?;
        g.softmax(logits, -1)
    });
    bench.save_model("fixed.onnx", shape![8, 3, SIDE, SIDE], |g, x| cnn(g, x, Mode::Eval));
    let plain = fit(&bench, "model.onnx", "data", "--steps 5 --holdout 0.2 --batch 8");
    for model in ["softmax.onnx --batch 8", "fixed.onnx"] {
        let end = fit(&bench, model, "data", "--steps 5 --holdout 0.2");
        assert_close(&end["loss"], &plain["loss"]);
        assert_close(&end["validation_loss"], &plain["validation_loss"]);
    }
    bench.assert_refuses("eval fixed.onnx --data data.safetensors --batch 4", "batches of just 8");
}

#[test]
fn fine_tuning_takes_all_but_the_head_and_trains_just_that() {
    let bench = Bench::new();
    fit(&bench, "model.onnx", "data", "--steps 5");
    let mut pretrained = bench.weights("run");
    pretrained.insert("head.weight".into(), filled(0.0, &[1000, 8]));
    checkpoint::write(bench.path("pretrained.safetensors"), &pretrained).unwrap();
    let command = "fit model.onnx --data data.safetensors --dir tuned --steps 5 \
                   --weights pretrained.safetensors --train-only head";
    bench.assert_refuses(command, "--new-head");
    bench.report(&format!("{command} --new-head head"));
    let tuned = bench.weights("tuned");
    assert!(
        tuned["conv.weight"] == pretrained["conv.weight"] && tuned["head.weight"].shape() == [3, 8]
    );
}

#[test]
fn a_resnet_has_the_classes_of_its_data_and_gets_a_new_head_for_others() {
    let bench = Bench::new();
    let flags = "--data data.safetensors --holdout 0.04 --steps 1 --batch 2 --optimizer sgd \
                 --momentum 0 --lr 0";
    bench.report(&format!("fit resnet18 --dir first {flags}"));
    bench
        .report(&format!("fit resnet18 --dir second --weights first --classes 5 --seed 1 {flags}"));
    let (first, second) = (bench.weights("first"), bench.weights("second"));
    assert!(first["fc.weight"].shape() == [3, 512] && second["fc.weight"].shape() == [5, 512]);
    assert!(
        first["layer4.1.conv2.weight"] == second["layer4.1.conv2.weight"] && first.len() == 122
    );

    // torchvision draws them with a variance of 2 over the outputs times the kernel's area.
    let drawn = first["layer3.0.conv1.weight"].as_slice::<f32>().unwrap();
    let variance = drawn.iter().map(|weight| weight * weight).sum::<f32>() / drawn.len() as f32;
    assert!((variance * 256.0 * 9.0 / 2.0 - 1.0).abs() < 0.02, "{variance}");
    let score =
        bench.report("eval resnet18 --weights second --data data.safetensors --holdout 0.04");
    assert!(score["samples"] == 2 && score["step"] == 1);
}

#[test]
fn pictures_are_scored_as_they_were_trained_on_and_their_classes_by_name() {
    let bench = Bench::new();
    bench.save_model("any.onnx", shape!["batch", 3, "height", "width"], |g, x| {
        cnn(g, x, Mode::Eval)
    });
    for (class, form) in [("all/cat", "grey.png"), ("all/dog", "rgb.png"), ("dogs/dog", "rgb.png")]
    {
        std::fs::create_dir_all(bench.path(class)).unwrap();
        copy_into(&bench.path(class), &PathBuf::from("tests/fixtures/pictures/forms").join(form));
    }
    let end = bench.report(
        "fit any.onnx --data all --validation dogs --dir run --steps 60 --batch 2 --lr 0.02 \
         --size 8 --resize 10 --crop random --flip --validate-every 100",
    );
    for model in ["run", "any.onnx --weights run"] {
        let score = bench.report(&format!("eval {model} --data dogs"));
        assert!(score["samples"] == 1 && score["correct"] == 1, "{score}");
        assert_close(&score["loss"], &end["validation_loss"]);
    }
}

#[test]
fn labels_that_were_numbers_in_training_stay_so_in_folders_and_packs() {
    let bench = Bench::new();
    for (class, form) in [("1", "grey.png"), ("2", "rgb.png")] {
        for folder in ["all", "copy"].map(|set| bench.path(set).join(class)) {
            std::fs::create_dir_all(&folder).unwrap();
            copy_into(&folder, &PathBuf::from("tests/fixtures/pictures/forms").join(form));
        }
    }
    std::fs::write(bench.path("labels.csv"), "1/grey.png,1\n2/rgb.png,2\n").unwrap();
    bench.report("pack --data all --out packed --size 6");
    let end = bench.report(
        "fit model.onnx --data all --labels labels.csv --validation copy --dir run --steps 20 \
         --batch 2 --lr 0.02",
    );
    for data in ["all --labels labels.csv", "all", "packed"] {
        let score = bench.report(&format!("eval run --data {data}"));
        assert_close(&score["loss"], &end["validation_loss"]);
    }
    bench.assert_refuses("eval run --data all --holdout 0.5", "with no --holdout");
}
