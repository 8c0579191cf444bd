//! What a restore asks of the driver, and what is left when the driver or a read fails during one.

use crate::controls::{self, INVALID_VALUE, count, levels, rise};
use crate::embedder::Embedder;
use crate::failing_reads::{READS_BY_WORKERS, READS_LEFT};
use crate::{common::*, harness::*, networks::*};
use std::sync::atomic::Ordering::SeqCst;
use steadygraph::memory::{HeapUsage, ProcessUsage};
use steadygraph::{DType, ErrorKind, Graph, Model, Options, RestorePolicy, checkpoint};

const WAITS: [&str; 2] = ["cuStreamSynchronize", "cuEventSynchronize"];
const COUNTERS: [&str; 6] =
    ["host_to_device_bytes", "cuMemcpyHtoDAsync_v2", "cuLaunchKernel", WAITS[0], WAITS[1], "calls"];
/// A tensor's row in a table, and the gap that aligns its bytes.
const OVERHEAD: usize = 72 + 63;

fn in_bf16() -> Options {
    on_gpu().dtype(DType::BF16).threads(3)
}

fn bf16_weights(seed: u64, graph: &Graph) -> Tensors {
    all_as(DType::BF16, &random_weights(seed, graph))
}

fn saved(tensors: &Tensors) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    checkpoint::write(file.path(), tensors).unwrap();
    file
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn the_files_bytes_are_uploaded_in_batches_whose_number_does_not_depend_on_the_tensors() {
    if !is_alone() {
        return;
    }
    let restore = |stored: DType, widths: &[usize]| {
        let graph = mlp(widths);
        let (model, weights) =
            (Model::new(&graph, in_bf16().dtype(stored)).unwrap(), bf16_weights(1, &graph));
        let (file, tensors) = (saved(&weights), weights.len());
        let bytes: usize = weights.values().map(|it| it.view().as_bytes().unwrap().len()).sum();
        model.restore(file.path()).unwrap();
        let from_file = rise(COUNTERS, || _ = model.restore(file.path()).unwrap());
        assert_eq!(rise(COUNTERS, || _ = model.assign(&weights).unwrap()), from_file);

        println!("measured: {bytes} bytes in {tensors} tensors, as {stored}: {from_file:?}");
        let [uploaded, uploads, launches, stream_waits, event_waits, _] = from_file;
        assert!((bytes..bytes + (tensors + launches) * OVERHEAD).contains(&uploaded));
        assert_eq!([uploads, stream_waits, event_waits], [launches, 1, launches - 1]);
        from_file[1..].to_vec()
    };
    for stored in [DType::BF16, DType::F32] {
        // Both have 2 MiB of matrices.
        assert_eq!(restore(stored, &[512; 5]), restore(stored, &[64; 257]));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn any_number_of_tensors_on_the_device_take_one_launch_and_one_wait() {
    if !is_alone() {
        return;
    }
    let embedder = Embedder::on(0);
    let [few, many] = [1, 600].map(|layers| {
        let graph = mlp(&vec![6; layers + 1]);
        let (model, weights) = (Model::new(&graph, in_bf16()).unwrap(), bf16_weights(1, &graph));
        let resident = embedder.upload_all(&weights);
        model.assign(resident.clone()).unwrap();
        let [uploaded, counts @ ..] = rise(COUNTERS, || _ = model.assign(resident).unwrap());
        assert!(uploaded < weights.len() * OVERHEAD);
        assert!(all_as(DType::BF16, &model.weights().unwrap()) == weights);
        counts
    });
    assert_eq!((&few[..4], few), (&[1, 1, 1, 0][..], many));
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn narrow_kernels_are_loaded_once_and_only_for_a_model_that_needs_them() {
    if !is_alone() {
        return;
    }
    let (graph, inputs) = (mlp(&[512, 512]), [("x".into(), random(0, &[256, 512]))].into());
    let (nothing, first) = (levels(), gpu_model(&graph));
    let loads = [DType::F32, DType::BF16, DType::BF16, DType::F16].map(|dtype| {
        rise(["cuModuleLoadData", "cublasSgemmStridedBatched"], || {
            run(&Model::new(&graph, on_gpu().dtype(dtype)).unwrap(), &inputs);
        })
    });
    assert_eq!(loads, [[0, 1], [1, 0], [0, 0], [1, 0]]);
    drop(first);
    assert_eq!(levels(), nothing);

    // The first model keeps the GPU open, so the second try meets what the failure has left.
    let first = gpu_model(&graph);
    controls::fail(Some(c"cuModuleGetFunction"), 3, 1, INVALID_VALUE);
    assert_refused(Model::new(&graph, in_bf16()), ErrorKind::Device, &["cuModuleGetFunction"]);
    run(&Model::new(&graph, in_bf16()).unwrap(), &inputs);
    drop(first);
    assert_eq!(levels(), nothing);
}

/// All that a restore could leak, on the GPU and on the host.
fn held(model: &Model) -> impl PartialEq + std::fmt::Debug + use<> {
    let ProcessUsage { threads, descriptors, .. } = ProcessUsage::now().unwrap();
    let committed = model.memory().committed_bytes;
    (levels(), committed, threads, descriptors, HeapUsage::now().live_bytes)
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_failure_of_any_call_or_read_among_the_batches_leaves_the_old_version_and_nothing_else() {
    if !is_alone() {
        return;
    }
    let graph = mlp(&[900, 700, 900]);
    let [old, new] = [1, 2].map(|seed| bf16_weights(seed, &graph));
    let (file, model) = (saved(&new), Model::new(&graph, in_bf16()).unwrap());
    let inputs = [("x".into(), random(0, &[1, 900]))].into();
    model.restore(file.path()).unwrap();
    let [calls, launches] =
        rise(["calls", "cuLaunchKernel"], || _ = model.restore(file.path()).unwrap());
    let restored = model.weights().unwrap();
    assert!(launches > 2, "the buffer's halves are not used again");

    let fail_a_call = |call| controls::fail(None, call, 1, INVALID_VALUE);
    let fail_a_read = |read| READS_LEFT.store(read as isize, SeqCst);
    let faults: [(&dyn Fn(usize), _, _); 2] =
        [(&fail_a_call, calls, ErrorKind::Device), (&fail_a_read, 20, ErrorKind::Io)];
    for (fail, times, kind) in faults {
        model.assign(&old).unwrap();
        let (served, mut refusals) = (run(&model, &inputs), 0);
        let before = held(&model);
        for at in 0..times {
            let version = model.version();
            fail(at);
            match model.restore(file.path()) {
                Err(cause) => {
                    assert_eq!((cause.kind(), model.version()), (kind, version), "{cause}");
                    assert!(run(&model, &inputs) == served, "{cause}");
                    refusals += 1;
                }
                // A wait, and leaving the context, are tried again.
                Ok(_) => {
                    assert!(kind == ErrorKind::Device && model.weights().unwrap() == restored);
                    model.assign(&old).unwrap();
                }
            }
            assert_eq!(held(&model), before, "{kind:?} at {at}");
        }
        assert!(2 * refusals > times, "{refusals} of {times}");
        model.restore(file.path()).unwrap();
        assert!(model.weights().unwrap() == restored);
    }
    eventually(|| model.restore(file.path()).is_ok() && READS_BY_WORKERS.load(SeqCst) > 0);

    let mut bytes = std::fs::read(file.path()).unwrap();
    bytes[1 << 20] ^= 1;
    std::fs::write(file.path(), bytes).unwrap();
    assert_refused(model.restore(file.path()), ErrorKind::Corrupt, &["fails its checksum"]);
    assert!(model.weights().unwrap() == restored);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_thousand_narrow_restores_are_flat_and_trim_gives_their_buffers_back() {
    if !is_alone() {
        return;
    }
    let (embedder, graph) = (Embedder::on(0), mlp(&[9, 33, 5]));
    let weights = bf16_weights(1, &graph);
    let (file, resident) = (saved(&weights), embedder.upload_all(&weights));
    for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
        let model = Model::new(&graph, in_bf16().restore_policy(policy)).unwrap();
        let cycle = |at: usize| match at % 3 {
            0 => _ = model.restore(file.path()).unwrap(),
            1 => _ = model.assign(&weights).unwrap(),
            _ => _ = model.assign(resident.clone()).unwrap(),
        };
        let loaded = model.memory().committed_bytes;
        (0..3).for_each(cycle);
        let before = held(&model);
        assert_eq!(rise(["allocations"], || (0..1000).for_each(cycle)), [0]);
        assert_eq!((held(&model), count("pinned_bytes")), (before, 128 << 10));
        model.trim();
        assert_eq!((model.memory().committed_bytes, count("pinned_bytes")), (loaded, 0));
    }
}
