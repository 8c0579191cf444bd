//! What a model is left with when the device fails under it.

use crate::controls::{self, ILLEGAL_ADDRESS, INVALID_VALUE, OUT_OF_MEMORY};
use crate::{common::*, harness::*, networks::*};
use steadygraph::nn::{Mode, Network, Optimizer};
use steadygraph::{Binding, ErrorKind, Model, Trainer, cuda};

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn after_a_failure_in_place_runs_are_refused_until_a_full_restore() {
    if !is_alone() {
        return;
    }
    let [swapping, in_place] = POLICIES.map(|policy| {
        let model = Model::new(&graph(), on_gpu().restore_policy(policy)).unwrap();
        model.assign(&weights(1.0)).unwrap();
        // In place, the first launch only checks the values.
        let checks = usize::from(policy == POLICIES[1]);
        controls::fail(Some(c"cuLaunchKernel"), checks, 1, INVALID_VALUE);
        assert_refused(model.assign(&weights(2.0)), ErrorKind::Device, &["cuLaunchKernel"]);
        assert_eq!(model.version().sequence(), 1);
        model
    });
    assert_eq!(served(&swapping), 1.0);

    let (mut session, part) = (in_place.session().unwrap(), Binding::new().only("fc0"));
    let outcomes = [
        session.run(&[filled(1.0, &[1, WIDTH]).view()]).map(drop),
        in_place.weights().map(drop),
        in_place.snapshot().map(drop),
        in_place.assign_with(&weights(3.0), &part).map(drop),
    ];
    outcomes
        .into_iter()
        .for_each(|o| assert_refused(o, ErrorKind::Device, &["in place", "restore"]));
    in_place.assign(&weights(3.0)).unwrap();
    assert_eq!(served_by(&mut session).0, 3.0);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_gpu_that_others_have_filled_is_left_as_it_was() {
    if !is_alone() {
        return;
    }
    controls::set(c"capacity", 100 * MIB);
    let others = crate::embedder::Embedder::on(0);
    others.upload(&filled(0.0, &[10 * MIB]));
    let model = gpu_model(&hungry());
    let (mut session, before) = (model.session().unwrap(), controls::levels());
    let words = ["requested", "CUDA_ERROR_OUT_OF_MEMORY"];
    assert_refused(session.reserve(&[("batch", 70)]), ErrorKind::OutOfMemory, &words);
    assert_eq!(controls::levels(), before);
    session.reserve(&[("batch", 50)]).unwrap();
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_step_that_fails_among_its_updates_is_not_saved() {
    if !is_alone() {
        return;
    }
    let (graph, x) = (autoencoder(&[2, 2]), random(0, &[1, 2]));
    let learn = |trainer: &mut Trainer| trainer.run("train", &[x.view()]).map(drop);
    let trainer = || Trainer::new(&graph, on_gpu()).unwrap();
    let (mut whole, file) = (trainer(), tempfile::NamedTempFile::new().unwrap());
    whole.save(file.path()).unwrap();
    let [launches] = controls::rise(["cuLaunchKernel"], || learn(&mut whole).unwrap());
    // 701 is a launch that finds no resources, which the context survives.
    for code in [INVALID_VALUE, OUT_OF_MEMORY, 701, 900] {
        let mut trainer = trainer();
        controls::fail(Some(c"cuLaunchKernel"), launches - 1, 1, code);
        assert!(!learn(&mut trainer).unwrap_err().to_string().contains("new process"));
        assert_refused(trainer.save(file.path()), ErrorKind::Device, &["resume"]);
        trainer.resume(file.path()).unwrap();
        learn(&mut trainer).unwrap();
        assert!(everything(&trainer) == everything(&whole));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_failed_trainer_resumes_although_its_file_freezes_a_buffer() {
    if !is_alone() {
        return;
    }
    let network = steadygraph::onnx::load("tests/fixtures/models/llama/sg.onnx").unwrap();
    let graph = sealed(|g| {
        let inputs = network.entries()[0].inputs().iter();
        let inputs = inputs.map(|input| g.input(input.name(), input.dtype(), input.shape()));
        let inputs = inputs.collect::<steadygraph::Result<Vec<_>>>()?;
        let y = Network::new(g, "", &network)?.forward(g, &inputs, Mode::Train)?[0];
        let (loss, rate) = (g.mean(y, &[0, 1, 2])?, g.scalar_like(y, 0.1)?);
        let step = Optimizer::sgd().minimize(g, loss, rate)?;
        g.training_entry("train", &inputs, &[], step)
    });
    let tensors = read("tests/fixtures/models/llama/input.safetensors");
    let inputs = graph.entries()[0].inputs().iter().map(|input| tensors[input.name()].view());
    let (inputs, file) = (Vec::from_iter(inputs), tempfile::NamedTempFile::new().unwrap());
    for policy in POLICIES {
        let mut trainer = Trainer::new(&graph, on_gpu().restore_policy(policy)).unwrap();
        trainer.save(file.path()).unwrap();
        controls::fail(Some(c"cuLaunchKernel"), 5, 1, INVALID_VALUE);
        assert_refused(trainer.run("train", &inputs), ErrorKind::Device, &["cuLaunchKernel"]);
        trainer.resume(file.path()).unwrap();
        assert!(everything(&trainer) == read(file.path()));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn once_the_context_is_lost_everything_says_so_and_the_cpu_works() {
    if !is_alone() {
        return;
    }
    let (model, index) = (gpu_model(&accumulator()), indices(&[1]));
    let (mut session, values) = (model.session().unwrap(), model.weights().unwrap());
    (0..6).for_each(|_| _ = session.run(&[index.view()]).unwrap());
    controls::fail(None, 2, i64::MAX, ILLEGAL_ADDRESS);
    let outcomes = [
        session.run(&[index.view()]).map(drop),
        session.run(&[index.view()]).map(drop),
        session.state().map(drop),
        session.reset_state_of(0),
        session.reserve(&[("batch", 1 << 20)]),
        model.assign(&values).map(drop),
        model.weights().map(drop),
        model.snapshot().map(drop),
        model.session().map(drop),
        Trainer::new(&trainable(), on_gpu()).map(drop),
    ];
    let words = ["CUDA_ERROR_ILLEGAL_ADDRESS", "only a new process"];
    outcomes.into_iter().for_each(|outcome| assert_refused(outcome, ErrorKind::Device, &words));
    session.trim();
    model.trim();
    drop((model, session));
    assert_eq!((cuda::memory(0), served(&cpu_model(&graph()))), (None, 0.0));
}
