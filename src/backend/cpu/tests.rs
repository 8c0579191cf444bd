//! Results are checked against the reference, and then have to repeat bit for bit between [guard
//! pages](super::guard_pages). After a segmentation fault, `--nocapture` shows the case.

use super::guard_pages::{Fence, FencedBuffer};
use super::isa::{AnyIsa, with_isa};
use super::matmul::pack;
use super::threads::SharedOutput;
use super::{Cpu, InstructionSet, ThreadPool, microbatch};
use crate::backend::Sizing;
use crate::backend::cases::{self, Case};
use crate::compile::{Packing, Target, compile};
use crate::nn::{BatchNorm, Conv, Linear, Mode, Optimizer, mse};
use crate::tests::seeded;
use crate::{DType, Graph, GraphBuilder, Model, Options, Result, Tensor, Trainer, Window, shape};
use proptest::prelude::*;
use std::sync::Arc;

fn model(case: &Case, isa: AnyIsa, threads: usize) -> Model {
    let cpu = Cpu { isa, pool: ThreadPool::new(threads) };
    Model::on(&case.graph, Arc::new(cpu), Options::default(), Default::default()).unwrap()
}

fn check(case: &Case, name: &str, isa: AnyIsa) {
    println!("{name}: {}", case.name);
    let alone = model(case, isa, 1);
    let outputs = case.run(&alone, 2);
    case.check(&outputs, name);
    assert!(case.run(&model(case, isa, 3), 2) == outputs, "{name}: {} with threads", case.name);
    for (items, threads) in [(1, 1), (2, 3)] {
        microbatch::FORCED.set(Some(items));
        let in_parts = case.run(&model(case, isa, threads), 1);
        microbatch::FORCED.set(None);
        assert!(in_parts == outputs, "{name}: {} in microbatches of {items}", case.name);
    }
    case.check_weights(&alone, name);
    Fence::all()[0].during(|| {
        case.check_narrow(name, |graph, options| {
            let cpu = Cpu { isa, pool: ThreadPool::new(2) };
            Model::on(graph, Arc::new(cpu), options, Default::default()).unwrap()
        })
    });
    for (&fence, threads) in Fence::all().iter().zip([3, 1]) {
        let fenced = fence.during(|| case.run(&model(case, isa, threads), 1));
        assert!(fenced == outputs, "{name}: {} with {fence:?}\n{}", case.name, case.graph);
    }
}

/// Audits the graph as compiled for this CPU and for a GPU, at several sets of unequal sizes.
fn audit_plans(graph: &Graph) {
    let gpu = Target {
        panel_width: 4,
        packs_row_major: true,
        register_length: None,
        fuses_clamp: false,
        fuses_gate: false,
        fuses_sum: false,
        packs_on_the_fly: false,
        has_winograd: false,
        has_narrow_weights: true,
        gathers_packed: true,
        has_transposing_copy: false,
        microbatches: None,
    };
    let cpu = Cpu::new(None, 1).unwrap().target();
    for (target, dtype) in [(cpu, DType::F32), (cpu, DType::BF16), (gpu, DType::F32)] {
        let compiled = compile(&graph.structure, target, dtype).unwrap();
        compiled.assign.audit(&|_| None);
        for most in [9, 64, 300] {
            let size = |name: &str| Some(1 + name.bytes().map(i64::from).sum::<i64>() * 37 % most);
            compiled.steps.iter().for_each(|step| step.audit(&size));
        }
    }
}

#[test]
fn every_case_agrees_with_the_reference_on_every_instruction_set_and_thread_count() {
    for case in cases::all() {
        audit_plans(&case.graph);
        AnyIsa::all().into_iter().for_each(|(name, isa)| check(&case, &name, isa));
    }
}

#[test]
#[ignore = "scripts/memcheck runs it, for which the test above is too slow"]
fn every_case_keeps_within_blocks_of_the_heap() {
    for case in cases::all_with_cpu_oracle() {
        for (name, isa) in AnyIsa::all() {
            println!("{name}: {}", case.name);
            case.check(&Fence::Heap.during(|| case.run(&model(&case, isa, 2), 1)), &name);
        }
    }
}

/// Convolutions with a norm and a residual, and a head. `main` takes pixels and a target.
fn trainable([channels, side, outputs]: [usize; 3], layers: usize, method: usize) -> Result<Graph> {
    let mut builder = GraphBuilder::new();
    let g = &mut builder;
    let pixels = g.input("x", DType::F32, shape!["batch", channels, side, side])?;
    let target = g.input("target", DType::F32, shape!["batch", outputs])?;
    let mut x = pixels;
    for layer in 0..layers {
        let window = Window::new().padding(&[1]);
        let sums = Conv::new(g, &format!("c{layer}"), channels, channels, &[3, 3], window)?
            .forward(g, x)?;
        let normed =
            BatchNorm::new(g, &format!("n{layer}"), channels)?.forward(g, sums, Mode::Train)?;
        x = g.expr((normed + x).relu())?;
    }
    let pooled = g.max_pool(x, &[2], &Window::new())?;
    let features = g.mean(pooled, &[2, 3])?;
    let y = Linear::new(g, "head", channels, outputs)?.forward(g, features)?;
    let (loss, rate) = (mse(g, y, target)?, g.scalar_like(y, 0.01)?);
    let methods = [Optimizer::sgd(), Optimizer::rmsprop(), Optimizer::adamw().clip_norm(1.0)];
    let step = methods[method].minimize(g, loss, rate)?;
    g.training_entry("main", &[pixels, target], &[("loss", loss)], step)?;
    builder.seal()
}

fn random(shape: &[usize]) -> Tensor {
    let mut rng = fastrand::Rng::with_seed(0);
    Tensor::new(&Vec::from_iter((0..shape.iter().product()).map(|_| rng.f32() - 0.5)), shape)
        .unwrap()
}

proptest! {
    #![proptest_config(seeded(400))]

    #[test]
    fn a_generated_graph_gives_what_it_does_with_no_pass(
        recipe in cases::recipes(),
        isa in any::<prop::sample::Selector>(),
    ) {
        let (case, (name, isa)) = (recipe.case(), isa.select(AnyIsa::all()));
        audit_plans(&case.graph);
        check(&case, &name, isa);
    }

    #[test]
    fn packing_a_weight_stays_within_it(
        k in 1..70usize, n in 1..70usize, taps in prop::sample::select(&[0usize, 1, 1, 1, 2, 3, 4, 8, 9, 25]),
        width in prop::sample::select(&[2usize, 4]),
        streams in any::<bool>(),
    ) {
        let packing = Packing { k: k * taps.max(1), n, by_columns: taps > 0, taps: taps.max(1) };
        let weight = random(&[packing.k, n]);
        let weight = &weight.bytes()[..width * packing.k * n];
        for (&fence, (_, isa)) in Fence::all().iter().flat_map(|fence| AnyIsa::all().into_iter().map(move |isa| (fence, isa))) {
            let panel_width = Cpu { isa, pool: ThreadPool::new(1) }.target().panel_width;
            let [mut from, mut to] = [n, n.next_multiple_of(panel_width)].map(|n| FencedBuffer::new(fence, width * packing.k * n));
            let (values, panels) = (from.bytes(), to.bytes());
            values.copy_from_slice(weight);
            let bank = SharedOutput::new(&mut *panels);
            #[allow(unsafe_code)]
            // SAFETY: there is no other thread.
            unsafe { with_isa!(isa, isa => pack::pack_piece(isa, packing, 0, (values, width), (&bank, 0), streams)) };
            values.fill(0);
            pack::unpack(panel_width, packing, (panels, width), values);
            assert!(values == weight);
        }
    }
}

proptest! {
    #![proptest_config(seeded(24))]

    #[test]
    fn a_training_step_is_the_same_in_microbatches_and_between_guard_pages(
        sizes in [1..36usize, 2..10usize, 1..70usize],
        (batch, layers, method) in (1..4usize, 1..4usize, 0..3usize),
        set in prop::sample::select(InstructionSet::available()),
    ) {
        let (graph, [channels, side, outputs]) = (trainable(sizes, layers, method).unwrap(), sizes);
        audit_plans(&graph);
        let inputs = [random(&[batch, channels, side, side]), random(&[batch, outputs])];
        let train = || {
            let options = Options::default().threads(1).instruction_set(set);
            let mut trainer = Trainer::new(&graph, options).unwrap();
            for _ in 0..2 {
                trainer.run("main", &inputs.each_ref().map(Tensor::view)).unwrap();
            }
            trainer.weights().unwrap()
        };
        let weights = train();
        microbatch::FORCED.set(Some(1));
        assert!(train() == weights, "in microbatches");
        microbatch::FORCED.set(None);
        Fence::all().iter().for_each(|fence| assert!(fence.during(train) == weights, "{fence:?}"));
    }
}
