//! What the GPU gives and gets back, by the ledger and by the driver's own account.

use crate::embedder::Embedder;
use crate::{common::*, harness::*, networks::*};
use steadygraph::memory::{HeapUsage, Purpose};
use steadygraph::{Model, TensorView, Trainer, cuda};

/// What a real driver takes and keeps for the kernels' code, for streams and for graphs.
const BOOKKEEPING: usize = 32 * MIB;

fn reserved() -> usize {
    cuda::memory(0).map_or(0, |usage| usage.reserved_bytes)
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn taxi_maps_at_most_8_mib_through_ten_thousand_restores() {
    if !has_the_gpu_to_itself() {
        return;
    }
    let (embedder, graph) = (Embedder::on(0), taxi());
    let (before, model) = (embedder.used_bytes(), gpu_model(&graph));
    let (mut session, states) = (model.session().unwrap(), indices(&[499; 64]));
    let weights = [1, 2].map(|seed| random_weights(seed, &graph));
    let mut cycle = |restores: usize| {
        for at in 0..restores {
            model.assign(&weights[at % 2]).unwrap();
            if restores - at <= 6 {
                session.run(&[states.view()]).unwrap();
            }
        }
        (model.memory(), embedder.used_bytes())
    };
    let ((ledger, used), (later_ledger, later_used)) = (cycle(6), cycle(10_000));
    let (gpu, taken) = (ledger.gpu.unwrap(), used.saturating_sub(before));
    println!("measured: taxi has {gpu}; the driver counts {taken} bytes beyond its context");
    assert!(gpu.peak_bytes <= 8 * MIB && taken <= 8 * MIB + BOOKKEEPING);
    assert!(later_ledger == ledger && later_used <= used, "{later_used} after {used}");
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn trim_and_drop_give_everything_back() {
    if !has_the_gpu_to_itself() {
        return;
    }
    let embedder = Embedder::on(0);
    let before = embedder.used_bytes();
    let assert_driver_agrees = || {
        let (taken, reserved) = (embedder.used_bytes().saturating_sub(before), reserved());
        assert!(taken.abs_diff(reserved) <= BOOKKEEPING, "{taken} taken, {reserved} reserved");
    };
    let model = gpu_model(&hungry());
    let (loaded, mut session) = (model.memory(), model.session().unwrap());
    session.reserve(&[("batch", 400)]).unwrap();
    model.assign(&model.weights().unwrap()).unwrap();
    assert!(reserved() > 400 * MIB);
    assert_driver_agrees();

    session.trim();
    model.trim();
    assert_eq!(model.memory().blocks, loaded.blocks);
    assert!(reserved() <= 4 * MIB, "{}", model.memory());
    assert_driver_agrees();

    session.reserve(&[("batch", 200)]).unwrap();
    drop((model, session));
    assert_eq!(cuda::memory(0), None);
    assert_driver_agrees();
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_thousand_cycles_of_create_and_drop_end_at_the_baseline() {
    if !has_the_gpu_to_itself() {
        return;
    }
    // It keeps the kernels loaded, which takes a real driver long.
    let (embedder, graph, x) = (Embedder::on(0), mlp(&[4, 2]), random(0, &[1, 4]));
    let _resident = gpu_model(&graph);
    let after = |cycles| {
        for _ in 0..cycles {
            let mut session = gpu_model(&graph).snapshot().unwrap().session().unwrap();
            (0..2).for_each(|_| assert!(session.run(&[x.view()]).is_ok()));
        }
        (cuda::memory(0), HeapUsage::now().live_bytes, embedder.used_bytes())
    };
    let ((usage, heap, used), later) = (after(20), after(1000));
    assert_eq!((later.0, later.1), (usage, heap));
    assert!(later.2 <= used + 2 * MIB, "{} after {used}", later.2);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn the_pinned_buffer_stays_small_for_a_large_model() {
    if !is_alone() {
        return;
    }
    let graph = sealed(|g| {
        let table = g.variable("table", filled(0.0, &[16 << 20]))?;
        let index = g.input("index", steadygraph::DType::I64, steadygraph::shape![1])?;
        let y = g.gather(table, index, 0)?;
        g.entry("main", &[index], &[("y", y)])
    });
    let (model, weights) = (gpu_model(&graph), random_weights(1, &graph));
    model.assign(&weights).unwrap();
    let ledger = model.memory();
    let passing = ledger.blocks.iter().filter(|block| block.purpose != Purpose::Weights);
    let pinned = passing.clone().filter(|block| block.purpose == Purpose::Transfer);
    let pinned: usize = pinned.map(|block| block.committed_bytes).sum();
    println!("measured: 64 MiB of weights pass through {pinned} pinned bytes");
    assert!((1..=4 * MIB).contains(&pinned), "{ledger}");
    assert!(passing.map(|block| block.committed_bytes).sum::<usize>() <= 8 * MIB, "{ledger}");
    assert!(model.weights().unwrap() == weights);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn warm_runs_and_steps_take_nothing_from_the_heap_or_the_ledger() {
    if !is_alone() {
        return;
    }
    let model = Model::new(&accumulator(), on_gpu()).unwrap();
    let mut trainer = Trainer::new(&autoencoder(&[2, 3, 2]), on_gpu()).unwrap();
    let mut session = model.session().unwrap();
    let mut work = |batch: usize| {
        session.reset_state();
        for _ in 0..5 {
            session.run(&[TensorView::new(&[1i64; 40][..batch], &[batch]).unwrap()]).unwrap();
        }
        let x = TensorView::new(&[0.5f32; 80][..2 * batch], &[batch, 2]).unwrap();
        trainer.run("train", &[x]).unwrap();
    };
    work(40);
    let (gpu, heap) = (cuda::memory(0), HeapUsage::now());
    // More sizes than there are graphs, so that some are launched, built, replayed and evicted.
    (1..=40).flat_map(|batch| [batch, batch, 7]).for_each(work);
    assert_eq!((HeapUsage::now(), cuda::memory(0)), (heap, gpu));
}
