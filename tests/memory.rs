//! Nothing grows with repetition. The counters are the whole process's, so each test runs in a
//! process of its own.
#![cfg(target_os = "linux")]

#[path = "common/aim.rs"]
mod aim;
mod common;

use common::*;
use steadygraph::memory::{CountingAllocator, HeapUsage, ProcessUsage, Purpose};
use steadygraph::{ErrorKind, Model, Options, Tensor, TensorView, onnx};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn policy(threads: usize) -> Model {
    Model::new(&onnx::load(POLICY).unwrap(), Options::default().threads(threads)).unwrap()
}

fn process() -> ProcessUsage {
    ProcessUsage::now().unwrap()
}

#[track_caller]
fn assert_flat(mut cycle: impl FnMut(), warm_up: usize, cycles: usize) {
    (0..warm_up).for_each(|_| cycle());
    process();
    let (before, heap) = (process(), HeapUsage::now().live_bytes);
    (0..cycles).for_each(|_| cycle());
    // A joined thread takes a moment more to leave the kernel's count.
    eventually(|| process().threads <= before.threads);
    let after = process();
    assert_eq!(HeapUsage::now().live_bytes, heap);
    assert_eq!((after.descriptors, after.mappings), (before.descriptors, before.mappings));
    assert!(after.rss_bytes <= before.rss_bytes + 128 * KIB, "{before:?} {after:?}");
}

#[test]
fn ten_thousand_unseen_batch_sizes_allocate_nothing_and_commit_no_page() {
    if !has_its_own_process() {
        return;
    }
    let (model, data) = (policy(2), vec![0.1f32; 4 * 10_000]);
    let mut session = model.session().unwrap();
    session.reserve(&[("batch", 10_000)]).unwrap();
    let (ledger, heap) = (model.memory(), HeapUsage::now());
    for batch in (0..=10_000).map(|index| index * 7919 % 10_001) {
        let outputs =
            session.run(&[TensorView::new(&data[..4 * batch], &[batch, 4]).unwrap()]).unwrap();
        assert_eq!(outputs.named("logits").unwrap().shape(), [batch, 2]);
    }
    assert_eq!(HeapUsage::now(), heap);
    assert_eq!(model.memory(), ledger);
}

#[test]
fn warm_runs_of_every_fixture_allocate_nothing_at_smaller_batches_and_across_restores() {
    if !has_its_own_process() {
        return;
    }
    for folder in
        std::fs::read_dir("tests/fixtures/policies").unwrap().map(|entry| entry.unwrap().path())
    {
        let (model, inputs) =
            (load(folder.join("legacy.onnx")), read(folder.join("input.safetensors")));
        let mut session = model.session().unwrap();
        let first_rows = |tensor: &Tensor, rows: usize| {
            let (bytes, shape) = (tensor.view().as_bytes().unwrap(), tensor.shape());
            Tensor::from_bytes(
                tensor.dtype(),
                &bytes[..bytes.len() / shape[0] * rows],
                &[&[rows], &shape[1..]].concat(),
            )
            .unwrap()
        };
        for (round, rows) in [5, 1, 4, 2, 5].into_iter().enumerate() {
            let names = model.entries()[0].inputs().iter().map(|input| input.name());
            let batch: Vec<Tensor> = names.map(|name| first_rows(&inputs[name], rows)).collect();
            let views: Vec<_> = batch.iter().map(Tensor::view).collect();
            model.assign(&model.weights().unwrap()).unwrap();
            let growths = model.memory().growths;
            let heap = HeapUsage::now();
            session.run(&views).unwrap();
            let is_warm = HeapUsage::now() == heap && model.memory().growths == growths;
            assert_eq!(is_warm, round > 0, "{}", folder.display());
        }
    }
}

#[test]
fn restores_from_eight_rotating_threads_leave_the_process_flat() {
    if !has_its_own_process() {
        return;
    }
    let (model, checkpoints) = (policy(1), policy_checkpoints());
    std::thread::scope(|scope| {
        let start = |path| {
            let ((ask, asked), (answer, answered)) =
                (std::sync::mpsc::sync_channel(0), std::sync::mpsc::sync_channel(0));
            let model = &model;
            scope.spawn(move || {
                asked.iter().for_each(|()| answer.send(model.restore(path)).unwrap())
            });
            (ask, answered)
        };
        let threads: Vec<_> = checkpoints.iter().map(start).collect();
        assert_eq!(threads.len(), 8);
        let round = || {
            for (ask, answered) in &threads {
                ask.send(()).unwrap();
                answered.recv().unwrap().unwrap();
            }
        };
        assert_flat(round, 200, 1000);
    });
}

#[test]
fn refused_restores_leave_the_process_flat() {
    if has_its_own_process() {
        let (model, nan) = (model(), weights(f32::NAN));
        let refusals =
            || assert!(model.assign(&nan).is_err() && model.restore(POLICY_INPUT).is_err());
        assert_flat(refusals, 10, 5000);
    }
}

#[test]
fn a_thousand_cycles_of_create_and_drop_end_at_the_baseline() {
    if !has_its_own_process() {
        return;
    }
    let batch = filled(0.1, &[512, 4]);
    let cycle = || {
        let model = policy(2);
        let _follower = model.follow("examples/cartpole/checkpoints").unwrap();
        model.snapshot().unwrap().session().unwrap().run(&[batch.view()]).unwrap();
    };
    // glibc's per-thread cache takes some hundreds of cycles to fill. Without it, this is flat at once.
    assert_flat(cycle, 400, 1000);
}

#[test]
fn trimming_gives_memory_back_to_the_system_and_a_refused_size_breaks_nothing() {
    if !has_its_own_process() {
        return;
    }
    let model = policy(1);
    let banks =
        || model.memory().blocks.iter().filter(|block| block.purpose == Purpose::Weights).count();
    let (mut session, large, small) =
        (model.session().unwrap(), filled(0.1, &[200_000, 4]), filled(0.1, &[1, 4]));
    assert_eq!(banks(), 1);
    let (resident, ledger) = (process().rss_bytes, model.memory().committed_bytes);
    for path in policy_checkpoints() {
        model.restore(path).unwrap();
    }
    session.run(&[large.view()]).unwrap();
    assert_eq!(banks(), 2);
    let grown = process().rss_bytes - resident;
    assert!(grown > 90 * MIB && grown.abs_diff(model.memory().committed_bytes) < 2 * MIB);

    session.trim();
    model.trim();
    assert_eq!((banks(), model.memory().committed_bytes), (1, ledger));
    assert!(process().rss_bytes < resident + 2 * MIB);
    assert_refused(
        session.reserve(&[("batch", 1 << 40)]),
        ErrorKind::OutOfMemory,
        &["batch = ", "TiB"],
    );
    assert_refused(
        session.reserve(&[("batch", usize::MAX)]),
        ErrorKind::InvalidInput,
        &["overflows"],
    );
    model.restore(&policy_checkpoints()[0]).unwrap();
    session.run(&[small.view()]).unwrap();
}

#[test]
#[allow(unsafe_code)]
fn private_memory_leaves_out_code_and_what_a_fork_shares() {
    if !has_its_own_process() {
        return;
    }
    let (before, block) = (process(), std::hint::black_box(vec![1u8; 32 * MIB]));
    assert!(before.private_bytes + MIB < before.rss_bytes, "{before:?}");
    assert!(process().private_bytes.abs_diff(before.private_bytes + block.len()) < 3 * MIB);
    let mut status = -1;
    // SAFETY: the child leaves through `_exit`, and the parent only waits for it.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let own = process();
            libc::_exit(i32::from(own.private_bytes > 8 * MIB || own.rss_bytes < block.len()));
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}

#[test]
fn the_weights_of_a_dropped_graph_do_not_stay_resident() {
    if !has_its_own_process() {
        return;
    }
    let (before, mut builder) = (process().rss_bytes, steadygraph::GraphBuilder::new());
    // Small tensors come from the heap, and what is allocated between them holds it in place.
    let mut neighbours = Vec::new();
    for index in 0..512 {
        let name = index.to_string();
        let weight = builder.variable(&name, filled(1.0, &[16 * KIB])).unwrap();
        builder.entry(&name, &[], &[(&name, weight)]).unwrap();
        neighbours.push(vec![1u8; KIB]);
    }
    drop(builder.seal().unwrap());
    assert!(process().rss_bytes < before + 12 * MIB, "{}", neighbours.len());
}

#[test]
fn small_work_starts_no_thread_and_an_idle_pool_sleeps() {
    if !has_its_own_process() {
        return;
    }
    let (threads, model) = (process().threads, policy(3));
    let mut session = model.session().unwrap();
    session.run(&[filled(0.1, &[16, 4]).view()]).unwrap();
    assert_eq!(process().threads, threads);
    session.run(&[filled(0.1, &[4096, 4]).view()]).unwrap();
    assert_eq!(process().threads, threads + 2);
    let asleep = || {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        let states =
            tasks.map(|task| std::fs::read_to_string(task.unwrap().path().join("stat")).unwrap());
        states.filter(|stat| stat.contains("(steadygraph-") && stat.contains(") S ")).count()
    };
    // On crowded cores a worker first stands back, for up to 50 ms, and wakes once more.
    let pause = || std::thread::sleep(std::time::Duration::from_millis(1));
    eventually(|| std::iter::repeat_with(pause).take(100).all(|()| asleep() == 2));
}

#[test]
#[allow(unsafe_code)]
fn a_forked_child_runs_and_drops_a_model_whose_pool_has_started() {
    if !has_its_own_process() {
        return;
    }
    let (model, inputs) = (policy(2), Tensors::from([("obs".into(), filled(0.1, &[4096, 4]))]));
    let (expected, mut status) = (run(&model, &inputs), -1);
    // SAFETY: the child leaves through `_exit`, and the parent only waits for it.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let agrees = run(&model, &inputs) == expected;
            drop(model);
            libc::_exit(i32::from(!agrees));
        }
        libc::waitpid(child, &mut status, 0);
    }
    assert_eq!(status, 0);
}

#[test]
fn warm_runs_of_every_model_allocate_nothing() {
    if !has_its_own_process() {
        return;
    }
    for folder in
        std::fs::read_dir("tests/fixtures/models").unwrap().map(|entry| entry.unwrap().path())
    {
        let (model, inputs) =
            (load(folder.join("sg.onnx")), read(folder.join("input.safetensors")));
        let mut session = model.session().unwrap();
        let inputs: Vec<_> =
            session.entry().inputs().iter().map(|input| inputs[input.name()].view()).collect();
        session.run(&inputs).unwrap();
        model.restore(folder.join("a.safetensors")).unwrap();
        let ledger = model.memory();
        let heap = HeapUsage::now();
        (0..3).for_each(|_| assert!(session.run(&inputs).is_ok()));
        assert_eq!(HeapUsage::now(), heap, "{}", folder.display());
        assert_eq!(model.memory(), ledger);
    }
}

#[test]
fn a_growing_sequence_allocates_nothing_after_its_first_token() {
    if !has_its_own_process() {
        return;
    }
    for name in ["gpt2", "llama"] {
        let model = cached_language_model(name, 60);
        let (mut session, tokens) =
            (model.session().unwrap(), [TensorView::new(&[3i64; 4], &[4, 1]).unwrap()]);
        session.run(&tokens).unwrap();
        let ledger = model.memory();
        let heap = HeapUsage::now();
        for _ in 0..3 {
            session.reset_state();
            (0..60).for_each(|_| assert!(session.run(&tokens).is_ok()));
        }
        assert_eq!(HeapUsage::now(), heap);
        assert_eq!(model.memory(), ledger);
    }
}

#[test]
fn a_hundred_thousand_training_steps_at_new_rates_and_sizes_allocate_nothing() {
    if !has_its_own_process() {
        return;
    }
    let mut trainer = steadygraph::Trainer::new(&trainable(), Options::default()).unwrap();
    let (pixels, labels): (Vec<f32>, _) =
        ((0..200).map(|at| (at as f32).sin()).collect(), [0i64, 1, 2, 1]);
    let step = |trainer: &mut steadygraph::Trainer, batch: usize, rate: f32| {
        let (x, rate) =
            (TensorView::new(&pixels[..50 * batch], &[batch, 2, 5, 5]).unwrap(), [rate]);
        let (labels, rate) = (
            TensorView::new(&labels[..batch], &[batch]).unwrap(),
            TensorView::new(&rate, &[]).unwrap(),
        );
        trainer.run("train", &[x, labels, rate]).unwrap();
    };
    step(&mut trainer, 4, 1e-3);
    let ledger = trainer.memory();
    let heap = HeapUsage::now();
    (0..100_000).for_each(|at| step(&mut trainer, 1 + at / 1000 % 2, 1e-3 / (1 + at) as f32));
    assert_eq!(HeapUsage::now(), heap);
    assert_eq!((trainer.memory(), trainer.steps()), (ledger, 100_001));
}

#[test]
fn restores_from_each_format_leave_memory_flat() {
    if !has_its_own_process() {
        return;
    }
    let others = ["sharded", "layouts.pth", "lightning.ckpt", "sb3.zip", "layouts_z.npz"]
        .map(format_fixture);
    for path in others.into_iter().chain(["v1_sliced", "keras"].map(tensorflow_fixture)) {
        let model = holder(&read(&path), Options::default());
        assert_flat(|| _ = model.restore(&path).unwrap(), 20, 10_000);
    }
}

#[test]
fn an_agents_warm_rounds_allocate_nothing() -> steadygraph::Result<()> {
    use steadygraph::rollout::*;
    fn check<E: Env + Clone>(env: E, mut agent: impl Agent) -> steadygraph::Result<()> {
        let model = Model::new(&agent.trainer().graph()?, Options::default())?;
        let (mut batch, mut worker) = ([Batch::new(&env)], Worker::new(&model, vec![env; 4], 0)?);
        let mut round = || {
            worker.collect(8, agent.request().exploration, &mut batch[0])?;
            agent.learn(&batch)
        };
        (0..5).try_for_each(|_| round().map(drop))?;
        let heap = HeapUsage::now();
        (0..50).try_for_each(|_| round().map(|loss| assert!(loss.is_some())))?;
        assert_eq!(HeapUsage::now(), heap);
        Ok(())
    }
    if !has_its_own_process() {
        return Ok(());
    }
    let (aim, pole, options) = (aim::Aim::default(), CartPole::default(), Options::default);
    let (mut ppo, mut sac, mut dqn) =
        (PpoSettings::default(), SacSettings::default(), DqnSettings::default());
    (ppo.normalization.observations, ppo.normalization.rewards) = (Some(5.0), Some(5.0));
    (sac.capacity, sac.normalization, dqn.warmup, dqn.steps) = (200, ppo.normalization, 10, 2);
    let (continuous, discrete) = (Networks::new(&aim), Networks::new(&pole));
    check(pole.clone(), Ppo::new(&pole, &discrete.actor_critic(2, &[8], &[8])?, ppo, options())?)?;
    check(pole.clone(), Dqn::new(&pole, &discrete.q_network(2, &[8])?, dqn, options())?)?;
    let (actor, critic) = (continuous.squashed_actor(&[8])?, continuous.critics(2, &[8])?);
    check(aim.clone(), Sac::new(&aim, [&actor, &critic], sac, options())?)
}
