//! Threads that share a GPU, other users of the driver, and forks.

use crate::embedder::{Embedder, GLOBAL, capture_mode, current_context};
use crate::{common::*, harness::*, networks::*};
use steadygraph::{ErrorKind, Model, Trainer, cuda};

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn readers_see_one_version_while_others_swap_grow_and_trim() {
    if is_alone() {
        for policy in POLICIES {
            assert_readers_see_one_version(on_gpu().restore_policy(policy), 150);
        }
        assert_eq!(cuda::memory(0), None);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn the_callers_context_is_left_as_it_was() {
    if !is_alone() {
        return;
    }
    let work = || {
        let before = current_context();
        let model = gpu_model(&graph());
        model.assign(&weights(2.0)).unwrap();
        assert_eq!((served(&model), current_context()), (2.0, before));
        drop(model);
        assert_eq!(current_context(), before);
    };
    assert!(!cuda::devices().unwrap().is_empty() && current_context().is_null());
    work();
    Embedder::on(0).within(|| {
        work();
        assert_eq!(capture_mode(), GLOBAL);
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn runs_and_restores_do_not_spoil_another_threads_capture() {
    if !is_alone() {
        return;
    }
    let (embedder, model) = (Embedder::on(0), gpu_model(&graph()));
    let mut session = model.session().unwrap();
    let mut follow = |k| {
        model.assign(&weights(k)).unwrap();
        assert_eq!(served_by(&mut session).0, k);
        model.weights().unwrap();
    };
    follow(1.0);
    // Meanwhile we launch, build graphs and replay them.
    embedder.capture_beside(|| (2..8).for_each(|k| follow(k as f32)));
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn another_threads_waits_for_the_whole_device_disturb_nothing_and_never_fail() {
    if !is_alone() {
        return;
    }
    let graph = mlp(&[4, 8, 2]);
    let [mut gpu, mut cpu] = [gpu_model(&graph), cpu_model(&graph)].map(|it| it.session().unwrap());
    Embedder::on(0).synchronize_beside(|| {
        // Each size gets a graph. That of the last has nodes for the copy engine.
        for batch in (1..300).chain([9000]) {
            let inputs = [("x".into(), random(batch as u64, &[batch, 4]))].into();
            let wanted = run_in(&mut cpu, &inputs);
            (0..3)
                .for_each(|_| assert_all_close(&run_in(&mut gpu, &inputs), &wanted, 2e-5, "a run"));
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_forked_child_is_refused_the_gpu_drops_its_models_and_works_on_the_cpu() {
    if !is_alone() {
        return;
    }
    let (model, x) = (gpu_model(&graph()), filled(1.0, &[1, WIDTH]));
    let mut trainer = Trainer::new(&autoencoder(&[WIDTH, WIDTH]), on_gpu()).unwrap();
    let mut session = model.session().unwrap();
    for _ in 0..3 {
        model.assign(&weights(1.0)).unwrap();
        served_by(&mut session);
        trainer.run("train", &[x.view()]).unwrap();
    }
    let (mut kept, has_passed) =
        passes_in_a_fork((model, session, trainer), |(model, mut session, mut trainer)| {
            let outcomes = [
                session.run(&[x.view()]).map(drop),
                session.run(&[filled(1.0, &[9000, WIDTH]).view()]).map(drop),
                trainer.run("train", &[x.view()]).map(drop),
                model.assign(&weights(2.0)).map(drop),
                model.weights().map(drop),
                model.snapshot().map(drop),
                model.session().map(drop),
                Model::new(&graph(), on_gpu()).map(drop),
                cuda::devices().map(drop),
            ];
            outcomes.into_iter().for_each(|o| assert_refused(o, ErrorKind::Device, &["forked"]));
            drop((model, session, trainer));
            let model = cpu_model(&graph());
            model.assign(&weights(3.0)).unwrap();
            assert_eq!(served(&model), 3.0);
        });
    assert!(has_passed);
    assert_eq!(served_by(&mut kept.1).0, 1.0);
}
