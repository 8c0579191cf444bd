//! Memory policies: a limit, a fixed amount, and weights that fit only once.

use crate::{common::*, harness::*, networks::*};
use steadygraph::ErrorKind::{Busy, OutOfMemory};
use steadygraph::cuda::{self, MemoryPolicy};
use steadygraph::memory::{GpuUsage, Purpose, Usage};
use steadygraph::nn::{self, Mode};
use steadygraph::{DType, Graph, Model, Tensor, Trainer, checkpoint, shape};

const CAP: usize = 400 * MIB;

fn usage() -> GpuUsage {
    cuda::memory(0).unwrap()
}

fn under_each_cap(check: impl Fn(MemoryPolicy, Model)) {
    for policy in [MemoryPolicy::Limit(CAP), MemoryPolicy::Fixed(CAP)] {
        cuda::set_memory_policy(0, policy).unwrap();
        check(policy, gpu_model(&hungry()));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn an_arena_grows_by_the_shortfall_up_to_the_cap() {
    if !is_alone() {
        return;
    }
    under_each_cap(|policy, model| {
        let mut session = model.session().unwrap();
        for rows in [1, 3, 40, 41, 100, 250, 385] {
            session.reserve(&[("batch", rows)]).unwrap();
            let GpuUsage { live_bytes, reserved_bytes, .. } = usage();
            assert!((rows * MIB..(rows + 6) * MIB).contains(&live_bytes), "{}", usage());
            match policy {
                MemoryPolicy::Fixed(_) => assert_eq!(reserved_bytes, CAP),
                _ => assert!(reserved_bytes <= live_bytes + 6 * MIB, "{}", usage()),
            }
        }
        assert!(usage().peak_bytes <= CAP && usage().limit_bytes == CAP);
        assert_refused(cuda::set_memory_policy(0, MemoryPolicy::OnDemand), Busy, &["in use"]);
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn mixed_sizes_fit_at_nine_tenths_of_the_cap() {
    if !is_alone() {
        return;
    }
    let grows_in_place = cuda::devices().unwrap()[0].has_virtual_memory;
    under_each_cap(|policy, model| {
        // One fixed segment cannot close its gaps, so there the sizes only come and stay.
        let churns = grows_in_place || matches!(policy, MemoryPolicy::Limit(_));
        let (mut rng, mut held) = (fastrand::Rng::with_seed(0), Vec::new());
        for _ in 0..if churns { 40 } else { 1 } {
            while let room @ 1.. = (CAP * 9 / 10).saturating_sub(usage().live_bytes) / MIB {
                let rows = if rng.bool() { rng.usize(1..8) } else { rng.usize(8..100) };
                let mut session = model.session().unwrap();
                session.reserve(&[("batch", rows.min(room))]).unwrap();
                held.push(session);
            }
            assert!(usage().live_bytes > CAP * 89 / 100 && usage().peak_bytes <= CAP);
            held.retain(|_| rng.bool());
        }
    });
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn past_the_cap_the_error_has_the_figures_and_the_next_run_works() {
    if !is_alone() {
        return;
    }
    under_each_cap(|_, model| {
        let (mut session, small) = (model.session().unwrap(), filled(3.0, &[1, 1]));
        let wanted = [(); 2].map(|()| step(&mut session, &[small.view()]).unwrap());
        let figures =
            ["MiB more requested of cuda:0", "MiB live", "MiB reserved", "limit 400.0 MiB"];
        assert_refused(session.run(&[filled(1.0, &[500, 1]).view()]), OutOfMemory, &figures);
        assert!(step(&mut session, &[small.view()]).unwrap() == wanted[1]);
    });
    let too_much = MemoryPolicy::Fixed(cuda::devices().unwrap()[0].total_bytes + 1);
    cuda::set_memory_policy(0, too_much).unwrap();
    assert_refused(Model::new(&taxi(), on_gpu()), OutOfMemory, &["cannot give"]);
}

/// Sets a limit of 1.2 times the variables' own bytes, plus the arena.
fn limit_to_one_copy(subject: &str, graph: &Graph, unlimited: &Usage) {
    let elements = graph.variables().iter().map(|variable| {
        variable.shape().iter().map(|dim| dim.fixed().unwrap() as usize).product::<usize>()
    });
    let weights = 4 * elements.sum::<usize>();
    let arenas = unlimited.blocks.iter().filter(|block| block.purpose == Purpose::Arena);
    let arena: usize = arenas.map(|block| block.committed_bytes).sum();
    let limit = weights * 6 / 5 + arena;
    println!("measured: {subject} has {weights} bytes of weights, {arena} of arena, limit {limit}");
    cuda::set_memory_policy(0, MemoryPolicy::Limit(limit)).unwrap();
}

fn assert_restores_only_in_place(subject: &str, graph: &Graph, x: Tensor) {
    let (file, inputs) = (tempfile::NamedTempFile::new().unwrap(), [("x".into(), x)].into());
    checkpoint::write(file.path(), &random_weights(1, graph)).unwrap();
    let (old, ledger) = {
        let model = gpu_model(graph);
        let mut session = model.session().unwrap();
        (run_in(&mut session, &inputs), model.memory())
    };
    limit_to_one_copy(subject, graph, &ledger);
    {
        let swapping = gpu_model(graph);
        assert_refused(swapping.restore(file.path()), OutOfMemory, &["weights", "limit"]);
        assert!(run(&swapping, &inputs) == old);
    }
    let model = Model::new(graph, on_gpu().restore_policy(POLICIES[1])).unwrap();
    let (mut session, cpu) = (model.session().unwrap(), cpu_model(graph));
    session.reserve(&[("batch", 1)]).unwrap();
    for model in [&model, &cpu] {
        model.restore(file.path()).unwrap();
    }
    assert_all_close(&run_in(&mut session, &inputs), &run(&cpu, &inputs), 1e-4, subject);
    println!("measured: {subject} in place has {}", usage());
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn an_mlp_that_fits_once_is_restored_in_place() {
    if is_alone() {
        assert_restores_only_in_place(
            "the MLP",
            &mlp(&[1024, 2500, 1500, 3]),
            random(0, &[1, 1024]),
        );
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_conv_net_that_fits_once_is_restored_in_place() {
    if !is_alone() {
        return;
    }
    let graph = sealed(|g| {
        let x = g.input("x", DType::F32, shape!["batch", 512, 5, 5])?;
        let y = nn::Conv::new(g, "first", 512, 700, &[3, 3], Default::default())?.forward(g, x)?;
        let y = nn::BatchNorm::new(g, "norm", 700)?.forward(g, y, Mode::Eval)?;
        let y = g.relu(y)?;
        let y = nn::Conv::new(g, "second", 700, 512, &[3, 3], Default::default())?.forward(g, y)?;
        g.entry("main", &[x], &[("y", y)])
    });
    assert_restores_only_in_place("the conv net", &graph, random(0, &[1, 512, 5, 5]));
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_trainer_that_fits_once_resumes_in_place() {
    if !is_alone() {
        return;
    }
    let (graph, x) = (autoencoder(&[1024, 1600, 1024]), random(0, &[1, 1024]));
    let file = tempfile::NamedTempFile::new().unwrap();
    let learn = |trainer: &mut Trainer| trainer.run("train", &[x.view()]).map(drop).unwrap();
    let ledger = {
        let mut trainer = Trainer::new(&graph, on_gpu()).unwrap();
        learn(&mut trainer);
        trainer.save(file.path()).unwrap();
        trainer.memory()
    };
    limit_to_one_copy("the trainer", &graph, &ledger);
    let [swap, in_place] = POLICIES.map(|policy| {
        let mut trainer = Trainer::new(&graph, on_gpu().restore_policy(policy)).unwrap();
        trainer.run("train", &[random(1, &[1, 1024]).view()]).unwrap();
        trainer.resume(file.path()).map(|()| everything(&trainer))
    });
    assert_refused(swap, OutOfMemory, &["weights", "limit"]);
    assert!(in_place.unwrap() == read(file.path()));
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn an_estimate_is_the_ledgers_peak_and_its_largest_batch_fits_the_limit() {
    if !is_alone() {
        return;
    }
    cuda::set_memory_policy(0, MemoryPolicy::Limit(16 * MIB)).unwrap();
    let estimate = |batch| Model::estimate(&graph(), &on_gpu(), &[("batch", batch)]).unwrap();
    let batch = estimate(1).largest("batch", 16 * MIB).unwrap().unwrap();
    let model = gpu_model(&graph());
    let mut session = model.session().unwrap();
    session.reserve(&[("batch", batch)]).unwrap();
    model.assign(&weights(1.0)).unwrap();
    let usage = model.memory();
    assert_eq!(estimate(batch).total_bytes, usage.peak_bytes);
    assert!(usage.gpu.unwrap().live_bytes > 12 * MIB, "{usage}");
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_trainer_recomputes_under_a_limit_with_the_same_bits() {
    if !is_alone() {
        return;
    }
    // Wide and shallow arithmetic, since the stand-in is slow.
    let graph = crate::networks::sealed(|g| {
        let first = g.input("x", steadygraph::DType::F32, steadygraph::shape!["batch", 64])?;
        let mut x = first;
        for layer in 0..24 {
            let scale = g.variable(&format!("scale{layer}"), random(layer, &[64]))?;
            let scaled = g.mul(x, scale)?;
            x = g.tanh(scaled)?;
        }
        let (loss, rate) = (steadygraph::nn::mse(g, x, first)?, g.scalar_like(x, 0.1)?);
        let step = steadygraph::nn::Optimizer::sgd().minimize(g, loss, rate)?;
        g.training_entry("train", &[first], &[("loss", loss)], step)
    });
    let steps = || crate::common::two_steps(&graph, on_gpu(), &[2048, 64]).unwrap();
    let (wanted, peak) = steps();
    assert!(peak > 12 * MIB);
    cuda::set_memory_policy(0, MemoryPolicy::Limit(10 * MIB)).unwrap();
    assert!(steps().0 == wanted);
}
