//! Inputs, outputs and assigned values that are on the GPU already.

use crate::embedder::Embedder;
use crate::{common::*, harness::*, networks::*};
use steadygraph::ErrorKind::{InvalidArgument, InvalidInput, Mismatch, NonFinite};
use steadygraph::{Binding, DType, Device, Model, Options, Publisher, Tensor, TensorView, Trainer};
use steadygraph::{checkpoint, shape};

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_mixture_of_host_and_device_inputs_gives_the_same_outputs() {
    if !is_alone() {
        return;
    }
    let graph = sealed(|g| {
        let a = g.input("a", DType::F32, shape!["batch", 3])?;
        let flags = g.input("flags", DType::Bool, shape!["batch", 3])?;
        let b = g.input("b", DType::F32, shape!["batch", 3])?;
        let y = g.select(flags, a, b)?;
        g.entry("main", &[a, flags, b], &[("y", y), ("a_again", a)])
    });
    let (embedder, mut rng) = (Embedder::on(0), fastrand::Rng::with_seed(0));
    let [mut gpu, mut cpu] = [gpu_model(&graph), cpu_model(&graph)].map(|m| m.session().unwrap());
    // Each kind of run comes three times, with other values at other addresses.
    for kind in (0..3).flat_map(|_| 0..16) {
        let flags = Tensor::new(&[(); 21].map(|()| rng.bool()), &[7, 3]).unwrap();
        let inputs = [random(rng.u64(..), &[7, 3]), flags, random(rng.u64(..), &[7, 3])];
        let placed = [0, 1, 2].map(|position| match kind >> position & 1 {
            0 => inputs[position].view(),
            // Only an aligned input is read in place.
            _ => embedder.upload_at(&inputs[position], 4 * rng.usize(..2)),
        });
        gpu.keep_outputs_on_device(kind >= 8);
        let wanted = cpu.run(&inputs.each_ref().map(Tensor::view)).unwrap();
        for (name, output) in gpu.run(&placed).unwrap().iter() {
            assert_eq!(output.device(), if kind >= 8 { Device::Cuda(0) } else { Device::Cpu });
            let wanted = wanted.named(name).unwrap().to_tensor().unwrap();
            assert!(output.to_tensor().unwrap() == wanted, "`{name}` in kind {kind:04b}");
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
#[allow(unsafe_code)]
fn a_sessions_own_output_can_be_its_next_input() {
    if !is_alone() {
        return;
    }
    let (model, x) = (gpu_model(&mlp(&[200, 200])), random(0, &[70, 200]));
    let [mut kept, mut copied] = [(); 2].map(|()| model.session().unwrap());
    kept.keep_outputs_on_device(true);
    let (mut given, mut wanted) = (x.view(), x.clone());
    for _ in 0..4 {
        let output = kept.run(&[given]).unwrap().get(0).unwrap();
        wanted = step(&mut copied, &[wanted.view()]).unwrap();
        assert!(output.to_tensor().unwrap() == wanted);
        let address = output.cuda_address().unwrap();
        // SAFETY: the run reads it before it writes anything there.
        given = unsafe { TensorView::on_cuda(0, address, DType::F32, &[70, 200]) }.unwrap();
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn one_models_output_feeds_a_trainer_without_leaving_the_gpu() {
    if !is_alone() {
        return;
    }
    let [kept, copied] = [true, false].map(|keep| {
        let mut encoder = gpu_model(&mlp(&[4, 6])).session().unwrap();
        let mut trainer = Trainer::new(&autoencoder(&[6, 2, 6]), on_gpu()).unwrap();
        encoder.keep_outputs_on_device(keep);
        trainer.keep_outputs_on_device(keep);
        for seed in 0..4 {
            let features = encoder.run(&[random(seed, &[5, 4]).view()]).unwrap().get(0).unwrap();
            let loss = trainer.run("train", &[features]).unwrap().get(0).unwrap();
            assert_eq!(loss.cuda_address().is_some(), keep);
        }
        everything(&trainer)
    });
    assert!(kept == copied);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn values_of_every_type_are_assigned_from_the_device_as_from_the_host() {
    if !is_alone() {
        return;
    }
    let graph = sealed(|g| {
        let x = g.input("x", DType::F32, shape![1, 2, 3, 3])?;
        let conv = steadygraph::nn::Conv::new(g, "conv", 2, 5, &[3, 3], Default::default())?;
        let y = conv.forward(g, x)?;
        let y = g.reshape(y, shape![1, 5])?;
        let (y, by_rows) = (layers(g, y, &[5, 7])?, g.variable("rows", random(0, &[7, 3]))?);
        let (y, order) = (g.matmul(y, by_rows)?, g.variable("order", indices(&[0, 0]))?);
        let (y, flags) = (g.gather(y, order, 1)?, Tensor::new(&[false; 2], &[2])?);
        let flags = g.variable("flags", flags)?;
        let small = g.variable("small", Tensor::new(&[0i32; 3], &[3])?)?;
        g.entry("main", &[x], &[("y", y), ("flags_again", flags), ("small_again", small)])
    });
    let (embedder, inputs) = (Embedder::on(0), [("x".into(), random(1, &[1, 2, 3, 3]))].into());
    for policy in POLICIES {
        let model = Model::new(&graph, on_gpu().restore_policy(policy)).unwrap();
        for (seed, dtype) in (0..).zip(FLOATS) {
            let mut values = random_weights(seed, &graph);
            values.insert("order".into(), indices(&[2, seed as i64 % 3]));
            values.insert("flags".into(), Tensor::new(&[true, seed == 1], &[2]).unwrap());
            values.insert("small".into(), Tensor::new(&[seed as i32, -1, 9], &[3]).unwrap());
            let values = all_as(dtype, &values);
            let (from_host, mut placed) = (gpu_model(&graph), embedder.upload_all(&values));
            from_host.assign(&values).unwrap();
            let (name, view) = &mut placed[seed as usize];
            *view = values[name].view();
            model.assign(placed).unwrap();
            assert!(model.weights().unwrap() == from_host.weights().unwrap(), "{dtype}");
            assert!(run(&model, &inputs) == run(&from_host, &inputs), "{dtype}");
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn bad_values_on_the_device_are_refused_as_on_the_host() {
    if !is_alone() {
        return;
    }
    let embedder = Embedder::on(0);
    let with = |name: &str, tensor: Tensor| {
        let mut tensors = weights(2.0);
        tensors.insert(name.into(), tensor);
        tensors
    };
    for policy in POLICIES {
        let model = Model::new(&graph(), on_gpu().restore_policy(policy)).unwrap();
        model.assign(embedder.upload_all(&weights(1.0))).unwrap();
        let mut values = [2f32; WIDTH * WIDTH];
        for (dtype, bad) in FLOATS.into_iter().flat_map(|t| [(t, f32::NAN), (t, -f32::INFINITY)]) {
            values[61] = bad;
            let tensor = as_type(dtype, &Tensor::new(&values, &[WIDTH, WIDTH]).unwrap());
            let tensors = with("fc3.weight", tensor);
            let wanted = model.assign(&tensors).unwrap_err().to_string();
            let outcome = model.assign(embedder.upload_all(&tensors));
            assert_refused(outcome, NonFinite, &[&wanted, "`fc3.weight`", "position 61"]);
        }
        let tied = Binding::new().tie("head", "fc0.bias");
        let twice = |k| embedder.upload_all(&with("head", filled(k, &[WIDTH])));
        assert_refused(model.assign_with(twice(3.0), &tied), Mismatch, &["`head`", "differ"]);
        assert_eq!((served(&model), model.version().sequence()), (1.0, 1));
        model.assign_with(twice(2.0), &tied).unwrap();
        assert_eq!(served(&model), 2.0);

        let masked = with("fc0.bias", filled(f32::NEG_INFINITY, &[WIDTH]));
        let binding = Binding::new().allow_infinite("fc0.bias");
        model.assign_with(embedder.upload_all(&masked), &binding).unwrap();
        assert!(model.weights().unwrap() == masked);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
#[allow(unsafe_code)]
fn what_needs_a_tensor_on_the_host_says_so() {
    if !is_alone() {
        return;
    }
    const WORDS: [&str; 2] = ["on cuda:0", "`to_tensor`"];
    let (embedder, folder) = (Embedder::on(0), tempfile::tempdir().unwrap());
    let (x, resident) =
        (embedder.upload(&filled(1.0, &[1, WIDTH])), embedder.upload_all(&weights(1.0)));
    let x = [x];
    for policy in POLICIES {
        let model = Model::new(&graph(), Options::default().restore_policy(policy)).unwrap();
        let mut session = model.session().unwrap();
        served_by(&mut session);
        assert_refused(session.run(&x), InvalidInput, &["`x`", "model is on cpu", WORDS[0]]);
        assert_refused(model.assign(resident.clone()), InvalidInput, &["`fc0.bias`", WORDS[0]]);
        assert_eq!(served_by(&mut session).0, 0.0);
    }
    let mut trainer = Trainer::new(&autoencoder(&[WIDTH, WIDTH]), Options::default()).unwrap();
    assert_refused(trainer.run("train", &x), InvalidInput, &WORDS);
    assert_refused(x[0].as_slice::<f32>(), InvalidArgument, &WORDS);

    let path = folder.path().join("weights.safetensors");
    assert_refused(checkpoint::write(&path, resident.clone()), InvalidArgument, &WORDS);
    let outcome = Publisher::new(&folder).unwrap().publish(resident, 1);
    assert_refused(outcome, InvalidArgument, &WORDS);
    assert!(checkpoint::read(&folder).is_err(), "something was written");

    for model in [cpu_model(&accumulator()), gpu_model(&accumulator())] {
        let (mut session, state) = (model.session().unwrap(), random(0, &[2, 3]));
        session.set_state(&[state.view()]).unwrap();
        let outcome = session.set_state(&[embedder.upload(&random(1, &[2, 3]))]);
        assert_refused(outcome, InvalidArgument, &WORDS);
        assert!(session.state().unwrap() == Some(vec![state]));
    }
    for address in [0, x[0].cuda_address().unwrap() + 1] {
        // SAFETY: it is refused, so nothing reads it.
        let outcome = unsafe { TensorView::on_cuda(0, address, DType::F32, &[1]) };
        assert_refused(outcome, InvalidArgument, &["address"]);
    }
}
