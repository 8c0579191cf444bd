//! Runs the manual's examples in Rust. Each stands here word for word, amid what it needs.
//!
//! An example that a release has shown stays here after it leaves the manual, since users' programs
//! are written that way.
#![cfg(all(feature = "candle", feature = "cli"))]

mod common;

use candle_nn::Module;
use common::*;
use std::path::Path;
use std::time::Duration;
use steadygraph::data::{self, Crop, Loader, Loading, Reading};
use steadygraph::rollout::{Agent, CartPole, Dqn, DqnSettings};
use steadygraph::{
    Binding, DType, Device, ErrorKind, GraphBuilder, Model, Options, Publisher, State, Tensor,
    TensorView, Trainer, memory, nn, onnx, shape,
};

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Without comments, spaces and the commas that rustfmt adds.
fn bare(code: &str) -> String {
    let lines = code.lines().map(|line| line.split("// ").next().unwrap());
    let code: String = lines.flat_map(str::split_whitespace).collect();
    code.replace(",)", ")").replace(",]", "]").replace(",}", "}")
}

#[test]
fn every_example_stands_in_code_that_runs() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let text = |path: &Path| std::fs::read_to_string(root.join(path)).unwrap();
    let sources = [
        "tests/manual.rs",
        "tests/ops.rs",
        "src/graph/composites.rs",
        "src/onnx/ops/activations.rs",
    ];
    let code = bare(&sources.map(|path| text(path.as_ref())).concat());
    let mut pages = files_in(&root.join("docs"));
    pages.retain(|path| path.extension().unwrap() == "md");
    pages.extend(["README.md", "CONTRIBUTING.md"].map(Into::into));
    let mut examples = 0;
    for page in pages {
        for rest in text(&page).split("```rust\n").skip(1) {
            let example = rest.split("```").next().unwrap();
            assert!(code.contains(&bare(example)), "{} has another:\n{example}", page.display());
            examples += 1;
        }
    }
    assert!(examples > 15);
}

/// The examples name files in the current folder, which all tests share. So each runs alone.
fn in_a_folder(examples: fn() -> Outcome) {
    if !has_its_own_process() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    for file in files_in("examples/cartpole".as_ref()) {
        copy_into(folder.path(), &file);
    }
    for class in ["pets/cat", "pets/dog"].map(|class| folder.path().join(class)) {
        std::fs::create_dir_all(&class).unwrap();
        copy_into(&class, "tests/fixtures/pictures/forms/rgb.png".as_ref());
    }
    std::env::set_current_dir(&folder).unwrap();
    examples().unwrap();
}

mod whole_program {
    #[rustfmt::skip]
    use steadygraph::{DType, GraphBuilder, Model, Options, Tensor, TensorView, checkpoint, nn, shape};

    fn main() -> steadygraph::Result<()> {
        let mut g = GraphBuilder::new();
        let x = g.input("x", DType::F32, shape!["batch", 2])?;
        let y = nn::Linear::without_bias(&mut g, "fc", 2, 1)?.forward(&mut g, x)?;
        g.entry("main", &[x], &[("y", y)])?;

        let model = Model::new(&g.seal()?, Options::default())?;
        let mut session = model.session()?;
        let inputs = [TensorView::new(&[1f32, 2.0], &[1, 2])?];
        assert_eq!(session.run(&inputs)?.version().sequence(), 0);

        let weight = Tensor::new(&[10f32, 100.0], &[1, 2])?;
        checkpoint::write("weights.safetensors", [("fc.weight", &weight)])?;
        println!("{}", model.restore("weights.safetensors")?);
        assert_eq!(session.run(&inputs)?.named("y")?.as_slice::<f32>()?, [210.0]);
        Ok(())
    }

    #[test]
    fn runs() {
        super::in_a_folder(|| Ok(main()?));
    }
}

mod fitting_a_line {
    use steadygraph::{DType, GraphBuilder, Options, TensorView, Trainer, nn, shape};

    fn main() -> steadygraph::Result<()> {
        let mut g = GraphBuilder::with_seed(1);
        let x = g.input("x", DType::F32, shape!["batch", 1])?;
        let y = nn::Linear::new(&mut g, "line", 1, 1)?.forward(&mut g, x)?;
        g.entry("predict", &[x], &[("y", y)])?;

        let target = g.input("target", DType::F32, shape!["batch", 1])?;
        let rate = g.input("rate", DType::F32, shape![])?;
        let loss = nn::mse(&mut g, y, target)?;
        let step = nn::Optimizer::sgd().minimize(&mut g, loss, rate)?;
        g.training_entry("train", &[x, target, rate], &[("loss", loss)], step)?;

        let mut trainer = Trainer::new(&g.seal()?, Options::default())?;
        let inputs = [
            TensorView::new(&[0f32, 1.0, 2.0], &[3, 1])?,
            TensorView::new(&[1f32, 3.0, 5.0], &[3, 1])?,
            TensorView::new(&[0.1f32], &[])?,
        ];
        for _ in 0..200 {
            trainer.run("train", &inputs)?;
        }
        let outputs = trainer.run("predict", &[TensorView::new(&[10f32], &[1, 1])?])?;
        let y = outputs.named("y")?.as_slice::<f32>()?[0];
        assert!((y - 21.0).abs() < 0.005);
        println!("y(10) = {y:.2}");
        Ok(())
    }

    #[test]
    fn runs() {
        main().unwrap();
    }
}

#[test]
fn serving() {
    in_a_folder(|| {
        let (observations, batch) = ([0f32; 12], 3);
        let graph = steadygraph::onnx::load("policy.onnx")?;
        let model = Model::new(&graph, Options::default())?;
        let follower = model.follow("checkpoints/")?;
        let mut session = model.session()?;

        let outputs = session.run(&[TensorView::new(&observations, &[batch, 4])?])?;
        let (logits, version) = (outputs.named("logits")?.as_slice::<f32>()?, outputs.version());
        assert_eq!((logits.len(), version.step()), (6, Some(20224)));
        drop(follower);

        let by_position = logits.to_vec();
        let obs = TensorView::new(&observations, &[batch, 4])?;
        let outputs = session.run_named(&[("obs", obs)])?;
        assert_eq!(outputs.named("logits")?.as_slice::<f32>()?, by_position);

        match model.restore("checkpoints/") {
            Ok(report) => println!("{report}"),
            Err(cause) if cause.kind() == ErrorKind::Incomplete => println!("still being written"),
            Err(cause) => eprintln!("the old weights serve on: {cause}"),
        }
        assert_eq!(model.version().sequence(), 2);

        let options = Options::default();
        let estimate = Model::estimate(&graph, &options, &[("batch", 256)])?;
        let batch = estimate.largest("batch", 2 << 30)?;
        assert!(batch > Some(256));

        let one_round = || model.restore("checkpoints/");
        let before = memory::Snapshot::take();
        one_round()?;
        println!("{}", memory::Snapshot::take().since(&before));
        assert_eq!(memory::Snapshot::take().since(&before).committed_bytes, 0);
        Ok(())
    });
}

#[test]
fn keeping_state() {
    in_a_folder(|| {
        let mut g = GraphBuilder::new();
        let x = g.input("x", DType::F32, shape!["batch", 1, 4])?;
        let [h, c] = ["h", "c"].map(|name| g.input(name, DType::F32, shape![1, "batch", 8]));
        let lstm = nn::Recurrent::lstm(&mut g, "lstm", nn::RecurrentShape::new(4, 8))?;
        let (h, c) = (h?, c?);
        let (y, next) = lstm.forward(&mut g, x, &[h, c])?;
        g.entry("main", &[x, h, c], &[("y", y), ("next_h", next[0]), ("next_c", next[1])])?;
        onnx::save(&g.seal()?, "main", "lstm.onnx")?;

        let recurrent = State::new().carry("h", "next_h").carry("c", "next_c");
        let graph = onnx::load("lstm.onnx")?.with_state(&recurrent)?;
        assert_eq!(graph.entries()[0].state().len(), 2);

        let mut session = Model::new(&graph, Options::default())?.session()?;
        session.run(&[TensorView::new(&[1f32; 8], &[2, 1, 4])?])?;
        let done = [false, true];
        session.reset_state_where(&done)?;
        let state = session.state()?.unwrap();
        let (going_on, ended) = state[0].as_slice::<f32>()?.split_at(8);
        assert!(going_on != [0.0; 8] && ended == [0.0; 8]);
        Ok(())
    });
}

#[test]
fn training_and_publishing() {
    in_a_folder(|| {
        let x_batch = TensorView::new(&[1f32; 8], &[2, 4])?;
        let (label_batch, inputs) = (TensorView::new(&[0i64, 2], &[2])?, [x_batch.clone()]);

        let mut g = GraphBuilder::with_seed(1);
        let x = g.input("x", DType::F32, shape!["batch", 4])?;
        let logits = nn::Linear::new(&mut g, "head", 4, 3)?.forward(&mut g, x)?;
        g.entry("classify", &[x], &[("logits", logits)])?;

        let labels = g.input("labels", DType::I64, shape!["batch"])?;
        let rate = g.input("rate", DType::F32, shape![])?;
        let loss = nn::cross_entropy(&mut g, logits, labels)?;
        let step = nn::Optimizer::adam().clip_norm(1.0).minimize(&mut g, loss, rate)?;
        g.training_entry("train", &[x, labels, rate], &[("loss", loss)], step)?;

        let mut trainer = Trainer::new(&g.seal()?, Options::default())?;
        trainer.run("train", &[x_batch, label_batch, TensorView::new(&[1e-3f32], &[])?])?;

        let mut publisher = Publisher::new("runs/ppo")?.keep(3).in_background();
        trainer.publish(&mut publisher)?;

        let model = Model::new(&trainer.graph()?, Options::default())?;
        let mut session = model.session()?;
        let before = model.version();
        let follower = model.follow("runs/ppo")?;
        follower.wait_newer(before, Duration::from_secs(60));
        let outputs = session.run(&inputs)?;
        println!(
            "step {:?}, stale for {:?}",
            outputs.version().step(),
            follower.status().stale_for
        );
        assert_eq!(outputs.version().step(), Some(1));

        let ([x_batch], label_batch) = (inputs, TensorView::new(&[0i64, 2], &[2])?);
        let rate = TensorView::new(&[1e-3f32], &[])?;
        trainer.run_named("train", &[("x", x_batch), ("labels", label_batch), ("rate", rate)])?;
        assert_eq!(trainer.steps(), 2);
        Ok(())
    });
}

#[test]
fn training_on_pictures() {
    in_a_folder(|| {
        let mut g = GraphBuilder::new();
        let x = g.input("x", DType::U8, shape!["batch", 3, 224, 224])?;
        let labels = g.input("labels", DType::I64, shape!["batch"])?;
        let rate = g.input("rate", DType::F32, shape![])?;
        let floats = g.cast(x, DType::F32)?;
        let colours = g.mean(floats, &[2, 3])?;
        let logits = nn::Linear::new(&mut g, "head", 3, 2)?.forward(&mut g, colours)?;
        let loss = nn::cross_entropy(&mut g, logits, labels)?;
        let step = nn::Optimizer::sgd().named("plain").minimize(&mut g, loss, rate)?;
        g.training_entry("train", &[x, labels, rate], &[], step)?;

        let parts = nn::Optimizer::adam().clip_norm(1.0).accumulate(&mut g, loss, rate)?;
        g.training_entry("add", &[x, labels], &[("loss", loss)], parts.add)?;
        g.training_entry("step", &[rate], &[], parts.step)?;

        let (mut trainer, rate) = (Trainer::new(&g.seal()?, Options::default())?, filled(0.0, &[]));
        let none = Tensor::new(&[0u8; 3 * 224 * 224], &[1, 3, 224, 224])?;
        for _ in 0..998 {
            trainer.run("add", &[none.view(), TensorView::new(&[0i64], &[1])?])?;
            trainer.run("step", &[rate.view()])?;
        }

        let source = data::open("pets/", &Reading::default().crop(Crop::Resized).flip(true))?;
        let mut loader = Loader::training(source, Loading::batches_of(32).seed(1))?;
        while trainer.steps() < 1000
            && let Some(batch) = loader.next_batch()?
        {
            trainer.run("train", &[batch.x(), batch.labels(), rate.view()])?;
        }
        loader.record(&mut trainer)?;
        trainer.save("checkpoint.safetensors")?;
        assert_eq!((trainer.steps(), loader.epoch()), (1000, 32));
        Ok(())
    });
}

#[test]
fn starting_from_pretrained_weights() {
    in_a_folder(|| {
        let (network, pretrained) = (onnx::load("policy.onnx")?, "checkpoints");
        let (settings, options) = (DqnSettings::default(), Options::default());
        let mut dqn = Dqn::new(&CartPole::default(), &network, settings, options)?;
        dqn.trainer().restore_with(pretrained, &Binding::new().keep("target"))?;
        dqn.trainer().run("sync_target", &[])?;
        assert!(under("target.", &dqn.trainer().weights()?) == read(pretrained));
        Ok(())
    });
}

#[test]
fn following_from_candle() {
    in_a_folder(|| {
        use candle_core::{DType::F32, Device::Cpu};
        let vars = candle_nn::VarMap::new();
        let builder = candle_nn::VarBuilder::from_varmap(&vars, F32, &Cpu);
        let layer = |name, inputs, outputs| candle_nn::linear(inputs, outputs, builder.pp(name));
        let layers = [layer("0", 4, 64)?, layer("2", 64, 64)?, layer("4", 64, 2)?];
        let network = layers.into_iter().fold(candle_nn::seq(), candle_nn::Sequential::add);
        let batches = [candle_core::Tensor::zeros((3, 4), F32, &Cpu)?];
        let act = |logits: candle_core::Tensor| assert_eq!(logits.dims(), [3, 2]);

        let mut follower = steadygraph::candle::follow(&vars, "checkpoints", &Binding::new())?;
        for observations in batches {
            follower.update()?;
            act(network.forward(&observations)?);
        }
        assert_eq!(follower.version().step(), Some(20224));
        Ok(())
    });
}

#[test]
#[ignore = "needs two GPUs, or the stand-in driver"]
fn on_a_gpu() -> Outcome {
    let graph = graph();
    let model = Model::new(&graph, Options::default().device(Device::Cuda(1)))?;
    model.assign(&weights(2.0))?;
    assert_eq!((model.device(), served(&model)), (Device::Cuda(1), 2.0));
    Ok(())
}
