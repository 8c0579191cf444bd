//! When runs get graphs and are replayed, and when their graphs go.

use crate::controls::{self, INVALID_VALUE, OUT_OF_MEMORY, count, rise};
use crate::embedder::Embedder;
use crate::language::Decoder;
use crate::{common::*, harness::*, networks::*};
use steadygraph::generate::{LanguageModel, LanguageOptions, Sampling};
use steadygraph::{Binding, DType, Model, Precision, TensorView, Trainer, shape};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Launched,
    Built,
    Updated,
    Replayed,
}
use Way::{Built, Launched, Replayed, Updated};

const UPDATE: &str = "cuGraphExecKernelNodeSetParams_v2";

#[track_caller]
fn way_of(run: impl FnOnce()) -> Way {
    match rise(["cuLaunchKernel", "cuGraphInstantiateWithFlags", UPDATE, "cuGraphLaunch"], run) {
        [(1..), _, _, 0] => Launched,
        [0, 1, 0, 1] => Built,
        [0, 0, (1..), 1] => Updated,
        [0, 0, 0, 1] => Replayed,
        counts => panic!("one run made {counts:?} launches, graphs, updates and replays"),
    }
}

#[track_caller]
fn assert_starts_afresh(mut run: impl FnMut()) {
    assert_eq!([(); 3].map(|()| way_of(&mut run)), [Launched, Built, Replayed]);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_b_a_is_bit_exact_with_nothing_but_replays() {
    if !is_alone() {
        return;
    }
    let (graph, states) = (taxi(), indices(&[3, 499, 17]));
    let [a, b] = [1, 2].map(|seed| random_weights(seed, &graph));
    for policy in POLICIES {
        let model = Model::new(&graph, on_gpu().restore_policy(policy)).unwrap();
        let mut session = model.session().unwrap();
        let mut after = |weights, binding: &Binding| {
            model.assign_with(weights, binding).unwrap();
            let mut output = None;
            (way_of(|| output = step(&mut session, &[states.view()]).ok()), output.unwrap())
        };
        let (all, one) = (Binding::new(), Binding::new().only("fc1.weight"));
        let [(_, from_a), (_, from_b), ..] = [&a, &b, &a, &b].map(|weights| after(weights, &all));
        assert!(from_a != from_b);
        for (weights, wanted) in [(&a, &from_a), (&b, &from_b), (&b, &from_b), (&a, &from_a)] {
            assert_eq!(after(weights, &all), (Replayed, wanted.clone()));
        }
        let (way, mixed) = after(&b, &one);
        assert!(way == Replayed && mixed != from_a && mixed != from_b);
        assert_eq!(after(&a, &one), (Replayed, from_a));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn training_steps_and_their_refusals_are_replayed() {
    if !is_alone() {
        return;
    }
    let (mut trainer, x) =
        (Trainer::new(&trainable(), on_gpu()).unwrap(), random(0, &[2, 2, 5, 5]));
    let mut learn = |label, rate| {
        let inputs = [x.clone(), indices(&[0, label]), filled(rate, &[])];
        trainer.run("train", &inputs.each_ref().map(|input| input.view())).is_ok()
    };
    assert_starts_afresh(|| assert!(learn(1, 0.1)));
    for (label, rate, is_taken) in [(3, 0.1, false), (1, f32::NAN, false), (2, 0.05, true)] {
        assert_eq!(way_of(|| assert_eq!(learn(label, rate), is_taken)), Replayed);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn ten_thousand_shapes_keep_a_bounded_number_of_graphs() {
    if !is_alone() {
        return;
    }
    let graph = sealed(|g| {
        let sizes = ["a", "b"].map(|name| g.input(name, DType::F32, shape![name]).unwrap());
        let [a, b] = sizes.map(|input| g.relu(input).unwrap());
        g.entry("main", &sizes, &[("y", a), ("z", b)])
    });
    let mut session = gpu_model(&graph).session().unwrap();
    session.reserve(&[("a", 100), ("b", 100)]).unwrap();
    let mut run = |shape: usize| {
        let lengths = [1 + shape / 100, 1 + shape % 100];
        let inputs = lengths.map(|n| TensorView::new(&[1f32; 100][..n], &[n]).unwrap());
        let outputs = session.run(&inputs).unwrap();
        assert_eq!(outputs.get(1).unwrap().as_slice::<f32>().unwrap(), &[1.0; 100][..lengths[1]]);
    };
    assert_starts_afresh(|| run(0));
    let held = controls::levels()[..3].to_vec();
    let sweep = || {
        for shape in 1..10_000 {
            assert_eq!(rise(["allocations"], || assert_eq!(way_of(|| run(shape)), Updated)), [0]);
            if shape % 20 == 0 {
                let wanted = if shape == 20 { Built } else { Replayed };
                assert_eq!(way_of(|| run(0)), wanted, "a shape in use lost its graph");
            }
        }
    };
    assert_eq!(rise(["cuGraphInstantiateWithFlags"], sweep), [1]);
    // Shapes that come back get graphs of their own, until there is no room.
    let mut rng = fastrand::Rng::with_seed(0);
    let mut draw =
        || (0..2000).for_each(|_| assert_ne!(way_of(|| run(rng.usize(..100))), Launched));
    draw();
    assert_eq!(rise(["allocations"], draw), [0]);
    assert_eq!(count("graph_execs"), 32);
    assert_eq!(controls::levels()[..3], held);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn graphs_go_when_the_arena_or_a_bank_moves() {
    if !is_alone() {
        return;
    }
    let model = gpu_model(&graph());
    let mut session = model.session().unwrap();
    assert_starts_afresh(|| assert_eq!(served_by(&mut session).0, 0.0));
    session.reserve(&[("batch", 5000)]).unwrap();
    assert_starts_afresh(|| assert_eq!(served_by(&mut session).0, 0.0));
    assert_eq!(count("graph_execs"), 1);
    session.trim();
    assert_eq!(count("graph_execs"), 0);
    // A bank that is trimmed comes back, often at the same address.
    for k in [1.0, 2.0, 3.0, 4.0] {
        model.trim();
        model.assign(&weights(k)).unwrap();
        let ways = [(); 3].map(|()| way_of(|| assert_eq!(served_by(&mut session).0, k)));
        let first = if k == 1.0 { [Launched, Built] } else { [Updated, Replayed] };
        assert_eq!(ways, [first[0], first[1], Replayed]);
        assert!(count("graph_execs") <= 2);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn graphs_go_when_only_the_state_moves() {
    if !is_alone() {
        return;
    }
    let (mut session, index) = (gpu_model(&accumulator()).session().unwrap(), indices(&[1, 2]));
    let [first, second] = [(); 2].map(|()| {
        session.reset_state();
        let mut outputs = Vec::new();
        let ways =
            [(); 6].map(|()| way_of(|| outputs.push(step(&mut session, &[index.view()]).unwrap())));
        // Runs use the state's two places in turn.
        assert_eq!(ways, [Launched, Built, Built, Replayed, Replayed, Replayed]);
        session.set_state(&[random(0, &[5000, 3]).view()]).unwrap();
        outputs
    });
    assert!(first == second);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_run_whose_graph_cannot_be_built_is_launched() {
    if !is_alone() {
        return;
    }
    // The input is too large for a kernel to copy.
    let (graph, x) = (autoencoder(&[2, 2]), random(0, &[8200, 2]));
    let learn = |trainer: &mut Trainer| trainer.run("train", &[x.view()]).map(drop).unwrap();
    let mut undisturbed = Trainer::new(&graph, on_gpu()).unwrap();
    (0..3).for_each(|_| learn(&mut undisturbed));
    for function in [
        c"cuGraphCreate",
        c"cuGraphAddMemcpyNode",
        c"cuGraphAddKernelNode_v2",
        c"cuGraphAddDependencies_v2",
        c"cuGraphInstantiateWithFlags",
    ] {
        // Only memory may be there the next time.
        for (code, next) in [(OUT_OF_MEMORY, Built), (INVALID_VALUE, Launched)] {
            let mut trainer = Trainer::new(&graph, on_gpu()).unwrap();
            learn(&mut trainer);
            controls::fail(Some(function), 0, 1, code);
            let ways = [(); 2].map(|()| way_of(|| learn(&mut trainer)));
            assert_eq!(ways, [Launched, next], "{function:?} with {code}");
            assert!(everything(&trainer) == everything(&undisturbed));
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_small_policy_is_one_graph_of_kernels_alone() {
    if !is_alone() {
        return;
    }
    let (mut session, obs) = (
        gpu_model(&steadygraph::onnx::load(POLICY).unwrap()).session().unwrap(),
        random(0, &[1, 4]),
    );
    let [launches, nodes, copies] =
        rise(["cuLaunchKernel", "cuGraphAddKernelNode_v2", "cuGraphAddMemcpyNode"], || {
            assert_starts_afresh(|| _ = session.run(&[obs.view()]).unwrap());
        });
    assert_eq!((nodes, copies), (launches, 0));
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn an_updated_graph_gives_the_bits_of_launched_kernels_at_each_precision() {
    if !is_alone() {
        return;
    }
    // The larger inputs and outputs go through the copy engine, and the sizes take several tiles.
    let (graph, mut rng) = (mlp(&[300, 40, 260]), fastrand::Rng::with_seed(0));
    for precision in [Precision::F32, Precision::TF32, Precision::BF16] {
        let model = Model::new(&graph, on_gpu().precision(precision)).unwrap();
        let (mut session, mut ways) = (model.session().unwrap(), Vec::new());
        session.reserve(&[("batch", 150)]).unwrap();
        for seed in 0..60 {
            if seed % 7 == 0 {
                model.assign(&random_weights(seed, &graph)).unwrap();
            }
            let x = random(seed, &[rng.usize(1..=150), 300]);
            let wanted = step(&mut model.session().unwrap(), &[x.view()]).unwrap();
            ways.push(way_of(|| assert!(step(&mut session, &[x.view()]).unwrap() == wanted)));
        }
        assert!(ways.iter().filter(|&&way| way == Updated).count() >= 40, "{ways:?}");
    }
    assert!(count("cuGraphExecMemcpyNodeSetParams") > 0);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_graph_whose_update_fails_is_never_replayed() {
    if !is_alone() {
        return;
    }
    let (model, inputs) = (gpu_model(&mlp(&[3, 4, 2])), [20, 21].map(|n| random(n, &[n as _, 3])));
    let wanted =
        inputs.each_ref().map(|x| step(&mut model.session().unwrap(), &[x.view()]).unwrap());
    for node in 0..4 {
        let mut session = model.session().unwrap();
        session.reserve(&[("batch", 21)]).unwrap();
        let mut run =
            |at: usize| assert!(step(&mut session, &[inputs[at].view()]).unwrap() == wanted[at]);
        assert_starts_afresh(|| run(0));
        controls::fail(Some(c"cuGraphExecKernelNodeSetParams_v2"), node, 1, INVALID_VALUE);
        assert_eq!([1, 0, 1].map(|at| way_of(|| run(at))), [Launched, Built, Built]);
        assert_eq!([0, 1].map(|at| way_of(|| run(at))), [Replayed; 2]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn with_tensors_on_the_gpu_a_run_is_one_graph_and_one_wait() {
    if !is_alone() {
        return;
    }
    let graph = sealed(|g| {
        let x = g.input("x", DType::F32, shape!["batch", 7])?;
        let y = steadygraph::nn::Linear::new(g, "fc", 7, 7)?.forward(g, x)?;
        let y = g.elu(y, 1.0)?;
        g.entry("main", &[x], &[("y", y)])
    });
    let (embedder, model) = (Embedder::on(0), gpu_model(&graph));
    let [mut session, mut beside] = [(); 2].map(|()| model.session().unwrap());
    session.keep_outputs_on_device(true);
    for seed in 0..5 {
        let x = random(seed, &[9, 7]);
        let (resident, mut kept) = ([embedder.upload_at(&x, 0)], Vec::new());
        let run = || kept = session.run_to_device_outputs(&resident).unwrap().0;
        let calls =
            ["cuStreamSynchronize", "cuMemcpyDtoDAsync_v2", "cuLaunchKernel", "cuGraphLaunch"];
        // The kernels are the status's upload, the layer with its ELU, and the output's copy.
        assert_eq!(rise(calls, run), if seed == 0 { [1, 0, 3, 0] } else { [1, 0, 0, 1] });
        assert!(kept[0].view().to_tensor().unwrap() == step(&mut beside, &[x.view()]).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_decoding_step_is_one_replay_while_its_sequences_and_its_cache_grow() {
    if !is_alone() {
        return;
    }
    let folder = Decoder { intermediate: 8, ..Decoder::ODD }.save();
    let model = LanguageModel::load(&folder, LanguageOptions::new().runtime(on_gpu())).unwrap();
    let [short, long] = [8, 28].map(|tokens| {
        let (sampling, idle) = (Sampling::new().n(3).max_tokens(tokens), count("device_bytes"));
        let calls = ["cuLaunchKernel", "cuGraphInstantiateWithFlags", UPDATE, "cuGraphLaunch"];
        let counts = rise(calls, || drop(model.generate([vec![1; 5]], &sampling).unwrap()));
        assert_eq!(count("device_bytes"), idle);
        counts
    });
    assert_eq!(long, [short[0], short[1], short[2], short[3] + 20]);
}
