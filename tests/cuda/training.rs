//! Training, against PyTorch's recorded steps and the CPU's.

use crate::{common::*, harness::*, networks::*};
use steadygraph::nn::{self, Mode, Network, Optimizer};
use steadygraph::{DType, GraphBuilder, Options, Result, Tensor, TensorView, Trainer};
use steadygraph::{Value, onnx, shape};

const TOLERANCE: f32 = 1e-4;

fn recorded(name: &str) -> String {
    format!("tests/fixtures/training/{name}.safetensors")
}

/// Ten steps from the weights in `start`. `build` gives the inputs and the loss.
fn assert_trains_as_recorded(
    (model, variant): (&str, &str),
    (start, shared_inputs): (&str, Tensors),
    optimizer: Optimizer,
    build: impl FnOnce(&mut GraphBuilder) -> Result<(Vec<Value>, Value)>,
) {
    let graph = sealed(|g| {
        let ((inputs, loss), rate) = (build(g)?, g.input("rate", DType::F32, shape![])?);
        let step = optimizer.minimize(g, loss, rate)?;
        g.training_entry("train", &[&[rate], &inputs[..]].concat(), &[("loss", loss)], step)
    });
    let mut batches = read(recorded(&format!("{model}.batches")));
    batches.extend(shared_inputs);
    let mut wanted = read(recorded(&format!("{model}.{variant}")));
    let rates = wanted.remove("rates").unwrap();
    wanted.retain(|name, _| !name.ends_with("num_batches_tracked"));

    let [gpu, cpu] = [on_gpu(), Options::default()].map(|options| {
        let (mut trainer, mut losses) = (Trainer::new(&graph, options).unwrap(), Vec::new());
        trainer.restore(start).unwrap();
        for (at, rate) in rates.as_slice::<f32>().unwrap().chunks(1).enumerate() {
            let batch = graph.entries()[0].inputs()[1..].iter().map(|input| {
                let own = batches.get(&format!("{at}.{}", input.name()));
                own.unwrap_or_else(|| &batches[input.name()]).view()
            });
            let inputs = Vec::from_iter(TensorView::new(rate, &[]).into_iter().chain(batch));
            let outputs = trainer.run("train", &inputs).unwrap();
            losses.push(outputs.get(0).unwrap().as_slice::<f32>().unwrap()[0]);
        }
        let mut got = trainer.weights().unwrap();
        got.insert("losses".into(), Tensor::new(&losses, &[10]).unwrap());
        got
    });
    assert_all_close(&gpu, &wanted, TOLERANCE, &format!("{model} beside PyTorch"));
    assert_all_close(&gpu, &cpu, TOLERANCE, &format!("{model} beside the CPU"));
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn an_mlp_and_a_transformer_train_as_in_pytorch() {
    if !is_alone() {
        return;
    }
    let start = (&*recorded("mlp"), Tensors::new());
    assert_trains_as_recorded(("mlp", "adamw"), start, Optimizer::adamw(), |g| {
        let x = g.input("x", DType::F32, shape!["batch", 5])?;
        let target = g.input("target", DType::F32, shape!["batch", 3])?;
        let y = nn::Linear::new(g, "0", 5, 17)?.forward(g, x)?;
        let y = g.relu(y)?;
        let y = nn::Linear::new(g, "2", 17, 9)?.forward(g, y)?;
        let y = g.tanh(y)?;
        let y = nn::Linear::new(g, "4", 9, 3)?.forward(g, y)?;
        Ok((vec![x, target], nn::mse(g, y, target)?))
    });
    let start = (&*recorded("transformer"), Tensors::new());
    assert_trains_as_recorded(("transformer", "sgd"), start, Optimizer::sgd().momentum(0.9), |g| {
        let tokens = g.input("tokens", DType::I64, shape!["batch", "queries"])?;
        let memory = g.input("memory", DType::F32, shape!["batch", "keys", 8])?;
        let mask = g.input("mask", DType::F32, shape!["queries", "keys"])?;
        let labels = g.input("labels", DType::I64, shape!["batch", "queries"])?;
        let x = nn::Embedding::new(g, "embedding", 11, 8)?.forward(g, tokens)?;
        let (attention, values) =
            (nn::MultiheadAttention::new(g, "attention", 8, 2)?, g.tanh(memory)?);
        let mixed = attention.forward(g, [x, memory, values], Some(mask))?;
        let y = g.add(x, mixed)?;
        let y = nn::LayerNorm::new(g, "norm", &[8])?.forward(g, y)?;
        let logits = nn::Linear::without_bias(g, "head", 8, 11)?.forward(g, y)?;
        Ok((vec![tokens, memory, mask, labels], nn::cross_entropy(g, logits, labels)?))
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn an_imported_cnn_and_lstm_train_as_in_pytorch() {
    if !is_alone() {
        return;
    }
    for model in ["resnet", "lstm"] {
        let file = |name: &str| format!("tests/fixtures/models/{model}/{name}");
        let graph = onnx::load(file("sg.onnx")).unwrap();
        let start = (&*file("a.safetensors"), read(file("input.safetensors")));
        let recording = (&*format!("imported_{model}"), "train");
        assert_trains_as_recorded(recording, start, Optimizer::sgd().momentum(0.9), |g| {
            let inputs = graph.entries()[0].inputs().iter();
            let inputs = inputs.map(|input| g.input(input.name(), input.dtype(), input.shape()));
            let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
            let y = Network::new(g, "", &graph)?.forward(g, &inputs, Mode::Train)?[0];
            let target = g.input("target", DType::F32, &g.shape(y)?)?;
            inputs.push(target);
            Ok((inputs, nn::huber(g, y, target, 1.0)?))
        });
    }
}

fn batch(at: u64) -> [Tensor; 3] {
    [random(at, &[4, 2, 5, 5]), indices(&[0, 1, 2, at as i64 % 3]), filled(0.01, &[])]
}

fn learn(trainer: &mut Trainer, inputs: &[Tensor; 3]) -> Result<()> {
    trainer.run("train", &inputs.each_ref().map(Tensor::view)).map(drop)
}

fn train_to(trainer: &mut Trainer, end: u64) {
    (trainer.steps()..end).for_each(|at| learn(trainer, &batch(at)).unwrap());
}

fn trained(options: Options, steps: u64) -> Trainer {
    let mut trainer = Trainer::new(&trainable(), options).unwrap();
    train_to(&mut trainer, steps);
    trainer
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_resumed_run_with_dropout_goes_on_bit_for_bit() {
    if !is_alone() {
        return;
    }
    let (mut straight, file) = (trained(on_gpu(), 4), tempfile::NamedTempFile::new().unwrap());
    straight.save(file.path()).unwrap();
    train_to(&mut straight, 8);
    for policy in POLICIES {
        // It has a graph of the step by now, which must not outlive its bank.
        let mut resumed = trained(on_gpu().restore_policy(policy), 3);
        resumed.seed(99);
        resumed.resume(file.path()).unwrap();
        train_to(&mut resumed, 8);
        assert!(everything(&resumed) == everything(&straight), "{policy:?}");
    }
    let mut reseeded = trained(on_gpu(), 4);
    reseeded.seed(99);
    train_to(&mut reseeded, 8);
    assert!(reseeded.weights().unwrap() != straight.weights().unwrap(), "dropout drew nothing");
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_bad_step_is_refused_in_the_cpus_words_and_changes_nothing() {
    if !is_alone() {
        return;
    }
    let faults = [
        (0, filled(f32::NAN, &[4, 2, 5, 5])),
        (1, indices(&[0, 1, 3, 1])),
        (1, indices(&[0, -7, 2, 1])),
        (2, filled(f32::INFINITY, &[])),
    ];
    for (position, bad) in faults {
        let mut inputs = batch(0);
        inputs[position] = bad;
        let wanted = learn(&mut trained(Options::default(), 0), &inputs).unwrap_err();
        let mut trainer = trained(on_gpu(), 0);
        // The first refusal is launched, and the second replayed.
        for at in 0..2 {
            let before = everything(&trainer);
            assert_refused(learn(&mut trainer, &inputs), wanted.kind(), &[&wanted.to_string()]);
            assert!(everything(&trainer) == before);
            train_to(&mut trainer, at + 1);
        }
        assert!(everything(&trainer) == everything(&trained(on_gpu(), 2)));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_gradient_that_is_not_finite_is_refused_by_name() {
    if !is_alone() {
        return;
    }
    let graph = autoencoder(&[1, 1]);
    let [mut gpu, mut cpu] =
        [on_gpu(), Options::default()].map(|options| Trainer::new(&graph, options).unwrap());
    let (huge, before) = (filled(1e30, &[1, 1]), everything(&gpu));
    let wanted = cpu.run("train", &[huge.view()]).unwrap_err();
    for _ in 0..3 {
        let outcome = gpu.run("train", &[huge.view()]);
        assert_refused(outcome, wanted.kind(), &[&wanted.to_string(), "gradient of `fc0."]);
    }
    assert!(everything(&gpu) == before);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn more_variables_than_a_launch_takes_are_all_guarded_and_updated() {
    const VARIABLES: usize = 70;
    if !is_alone() {
        return;
    }
    let length = |index: usize| if index == 20 { 530_001 } else { 1 + index * index };
    let graph = sealed(|g| {
        let mut loss = g.input("base", DType::F32, shape![])?;
        let mut inputs = vec![loss];
        for index in 0..VARIABLES {
            let x = g.input(&format!("x{index}"), DType::F32, shape![length(index)])?;
            let weight = g.variable(&format!("w{index}"), filled(0.0, &[length(index)]))?;
            let terms = g.mul(x, weight)?;
            let sum = g.sum(terms, &[0])?;
            loss = g.add(loss, sum)?;
            inputs.push(x);
        }
        let rate = g.scalar_like(loss, 0.01)?;
        let step = Optimizer::sgd().momentum(0.9).minimize(g, loss, rate)?;
        g.training_entry("train", &inputs, &[], step)
    });
    let [mut gpu, mut cpu] =
        [on_gpu(), Options::default()].map(|options| Trainer::new(&graph, options).unwrap());
    let learn = |trainer: &mut Trainer, bad: &[usize]| {
        let gradients = (0..VARIABLES).map(|index| {
            let mut x = random(index as u64, &[length(index)]).as_slice::<f32>().unwrap().to_vec();
            x[length(index) - 1] = if bad.contains(&index) { 1e30 } else { 1.0 };
            Tensor::new(&x, &[x.len()]).unwrap()
        });
        let inputs = Vec::from_iter([filled(0.0, &[])].into_iter().chain(gradients));
        trainer.run("train", &Vec::from_iter(inputs.iter().map(Tensor::view))).map(drop)
    };
    for bad in [&[69][..], &[20], &[3, 4, 68], &[65, 66]] {
        let wanted = learn(&mut cpu, bad).unwrap_err();
        assert_refused(learn(&mut gpu, bad), wanted.kind(), &[&wanted.to_string(), "gradient"]);
    }
    for trainer in [&mut gpu, &mut cpu] {
        (0..2).for_each(|_| learn(trainer, &[]).unwrap());
    }
    assert_all_close(&everything(&gpu), &everything(&cpu), TOLERANCE, "two steps");
}
