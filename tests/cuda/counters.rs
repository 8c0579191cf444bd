//! What the driver is asked for, and what crosses the bus.

use crate::controls::{count, levels, rise};
use crate::embedder::Embedder;
use crate::{harness::*, networks::*};
use steadygraph::memory::Purpose;
use steadygraph::{Binding, Device, Model, Trainer, checkpoint};

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn ten_thousand_restores_and_warm_runs_make_no_driver_allocation() {
    if !is_alone() {
        return;
    }
    let (graph, file) = (mlp(&[3, 2]), tempfile::NamedTempFile::new().unwrap());
    checkpoint::write(file.path(), &random_weights(1, &graph)).unwrap();
    let inputs = [9, 1, 4].map(|batch| random(0, &[batch, 3]));
    for policy in POLICIES {
        let model = Model::new(&graph, on_gpu().restore_policy(policy)).unwrap();
        let mut session = model.session().unwrap();
        let mut cycle = |at: usize| {
            model.restore(file.path()).unwrap();
            if at % 100 < 18 {
                session.run(&[inputs[at % 3].view()]).unwrap();
            }
        };
        (0..18).for_each(&mut cycle);
        let before = levels();
        assert_eq!(rise(["allocations"], || (0..10_000).for_each(cycle)), [0], "{policy:?}");
        assert_eq!(levels(), before);
    }
}

#[track_caller]
fn assert_ledger_is_exact(model: &Model) {
    let ledger = model.memory();
    let blocks = || ledger.blocks.iter();
    let on_gpu = blocks().filter(|block| block.device != Device::Cpu);
    let pinned = blocks().filter(|block| block.purpose == Purpose::Transfer);
    let gpu = ledger.gpu.unwrap();
    assert_eq!(gpu.live_bytes, on_gpu.map(|block| block.committed_bytes).sum::<usize>());
    assert_eq!(count("pinned_bytes"), pinned.map(|block| block.committed_bytes).sum::<usize>());
    assert_eq!(count("device_bytes"), gpu.reserved_bytes);
    assert_eq!(count("peak_device_bytes"), gpu.peak_bytes);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn the_ledger_agrees_with_the_driver_to_the_byte_and_large_blocks_grow_in_place() {
    if !is_alone() {
        return;
    }
    let (nothing, model) = (levels(), gpu_model(&hungry()));
    let mut session = model.session().unwrap();
    let loaded = levels();
    session.reserve(&[("batch", 100)]).unwrap();
    // The first bank is then the live one again. The other may lie across two granules.
    (0..2).for_each(|_| _ = model.assign(&model.weights().unwrap()).unwrap());
    assert_ledger_is_exact(&model);
    let grow = || session.reserve(&[("batch", 110)]).unwrap();
    let [made, unmapped] = rise(["cuMemCreate", "cuMemUnmap"], grow);
    assert!((5..=6).contains(&made) && unmapped == 0, "{made} granules for 10 MiB");
    assert_ledger_is_exact(&model);
    session.trim();
    model.trim();
    assert_ledger_is_exact(&model);
    assert_eq!(levels()[..3], loaded[..3]);
    drop((model, session));
    assert_eq!(levels(), nothing);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn what_is_on_the_device_never_passes_through_the_host() {
    /// A run's status.
    const STATUS: usize = 24;
    /// An assignment uploads a task for each tensor, and reads one verdict on them all.
    const TASK: usize = 72;
    const VERDICT: usize = 8;
    const BUS: [&str; 2] = ["host_to_device_bytes", "device_to_host_bytes"];
    if !is_alone() {
        return;
    }
    let (embedder, graph) = (Embedder::on(0), mlp(&[64, 64]));
    let x = [embedder.upload(&random(0, &[8, 64]))];
    let mut values = embedder.upload_all(&random_weights(1, &graph));
    // As in a `state_dict`, two names for one tensor share its memory.
    values.push(("head".into(), values[1].1.clone()));
    let tied = Binding::new().tie("head", "fc0.weight");
    for policy in POLICIES {
        let model = Model::new(&graph, on_gpu().restore_policy(policy)).unwrap();
        let assign = || _ = model.assign_with(values.clone(), &tied).unwrap();
        let passes = if policy == POLICIES[0] { 1 } else { 2 };
        assert_eq!(rise(BUS, assign), [passes * 2 * TASK, passes * VERDICT]);
        assert_eq!(rise(BUS, || _ = model.snapshot().unwrap()), [0, 0]);
        let mut session = model.session().unwrap();
        for keep in [true, true, true, false] {
            session.keep_outputs_on_device(keep);
            let wanted = [STATUS, if keep { 0 } else { 8 * 64 * 4 }];
            assert_eq!(rise(BUS, || _ = session.run(&x).unwrap()), wanted);
        }
    }
    let mut trainer = Trainer::new(&autoencoder(&[64, 64]), on_gpu()).unwrap();
    trainer.keep_outputs_on_device(true);
    assert_eq!(rise(BUS, || _ = trainer.run("train", &x).unwrap()), [STATUS, STATUS]);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn reading_back_leaves_the_default_stream_alone() {
    if !is_alone() {
        return;
    }
    let (embedder, index) = (Embedder::on(0), indices(&[1, 2]));
    let resident = embedder.upload(&index);
    let (before, copy) = (levels(), resident.to_tensor().unwrap());
    assert!(copy == index && levels() == before);

    let model = gpu_model(&accumulator());
    let mut session = model.session().unwrap();
    session.keep_outputs_on_device(true);
    let output = step(&mut session, &[index.view()]).unwrap();
    let read_back = || {
        assert!(session.state().unwrap().unwrap() == [output]);
        assert!(model.weights().unwrap() == cpu_model(&accumulator()).weights().unwrap());
        assert!(resident.to_tensor().unwrap() == index);
    };
    assert_eq!(rise(["allocations"], read_back), [0]);
    // The stand-in refuses the default stream to every other copy.
    assert_eq!(count("cuMemcpyDtoH_v2"), 0);
}
