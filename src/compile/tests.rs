//! Checks that the optimisations happen. The back ends' table of cases checks the results.

use super::kernel::Kernel;
use super::{Compiled, Program, Target, compile};
use crate::{DType, GraphBuilder, Result, Tensor, Value, Window, shape};

const TARGET: Target = Target {
    panel_width: 16,
    packs_row_major: false,
    register_length: Some(256),
    fuses_clamp: true,
    fuses_gate: true,
    fuses_sum: true,
    packs_on_the_fly: true,
    has_winograd: true,
    has_narrow_weights: true,
    gathers_packed: true,
    has_transposing_copy: false,
    microbatches: None,
};

fn compiled(build: impl FnOnce(&mut GraphBuilder, Value) -> Result<Value>) -> Compiled {
    let mut builder = GraphBuilder::new();
    let x = builder.input("x", DType::F32, shape!["batch", 16]).unwrap();
    let y = build(&mut builder, x).unwrap();
    builder.entry("main", &[x], &[("y", y)]).unwrap();
    compile(&builder.seal().unwrap().structure, TARGET, DType::F32).unwrap()
}

fn ones(shape: &[usize]) -> Tensor {
    Tensor::new(&vec![1f32; shape.iter().product()], shape).unwrap()
}

fn kinds(program: &Program) -> Vec<String> {
    let kind = |kernel: &Kernel| format!("{kernel:?}").split('(').next().unwrap().to_string();
    program.kernels.iter().map(kind).collect()
}

#[test]
fn a_layer_is_one_kernel_and_its_weight_is_kept_once() {
    let compiled = compiled(|g, x| {
        let (weight, bias) = (g.variable("w", ones(&[32, 16]))?, g.variable("b", ones(&[32]))?);
        let affine = g.linear(x, weight, Some(bias))?;
        g.tanh(affine)
    });
    assert_eq!(kinds(&compiled.steps[0]), ["MatMul"]);
    assert!(compiled.assign.kernels.is_empty());
    assert_eq!(compiled.bank_bytes, (32 * 16 + 32) * 4);
}

#[test]
fn an_elementwise_chain_is_one_kernel_without_its_repeats_or_dead_code() {
    let compiled = compiled(|g, x| {
        let (a, b, _dead) = (g.silu(x)?, g.silu(x)?, g.softmax(x, 1)?);
        g.add(a, b)
    });
    let [Kernel::Map(map)] = &compiled.steps[0].kernels[..] else { panic!() };
    assert_eq!(map.code.len(), ["load", "sigmoid", "mul", "add"].len());
}

#[test]
fn constants_are_folded_and_variables_are_hoisted_but_never_folded() {
    for (is_variable, assign_kernels) in [(false, 0), (true, 1)] {
        let compiled = compiled(|g, x| {
            let log_scale =
                if is_variable { g.variable("s", ones(&[16]))? } else { g.constant(ones(&[16]))? };
            g.expr(x * log_scale.exp())
        });
        assert_eq!(compiled.assign.kernels.len(), assign_kernels);
        let [Kernel::Map(map)] = &compiled.steps[0].kernels[..] else { panic!() };
        assert_eq!(map.code.len(), ["load", "load", "mul"].len());
    }
}

#[test]
fn equal_variables_stay_apart() {
    let compiled = compiled(|g, x| {
        let (a, b) = (g.variable("a", ones(&[16, 16]))?, g.variable("b", ones(&[16, 16]))?);
        let (a, b) = (g.matmul(x, a)?, g.matmul(x, b)?);
        g.sub(a, b)
    });
    assert_eq!(kinds(&compiled.steps[0]), ["MatMul", "MatMul", "Map"]);
    assert_ne!(compiled.weights[0].range.start, compiled.weights[1].range.start);
}

#[test]
fn a_deep_chain_needs_no_deep_stack_and_a_small_arena() {
    let compiled = compiled(|g, x| (0..30_000).try_fold(x, |x, _| g.tanh(x)));
    let mut layout = compiled.steps[0].layout();
    compiled.steps[0].bind(&mut layout, &|_| Some(10)).unwrap();
    assert_eq!(layout.arena_bytes(), 2 * 10 * 16 * 4);
}

#[test]
fn a_convolution_takes_over_its_norm_residual_and_activation_and_keeps_its_weight_once() {
    let compiled = compiled(|g, x| {
        let x = g.reshape(x, shape!["batch", 1, 4, 4])?;
        let (stem, weight) =
            (g.variable("stem", ones(&[16, 1, 1, 1]))?, g.variable("w", ones(&[16, 16, 3, 3]))?);
        let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| g.variable(name, ones(&[16])).unwrap());
        let x = g.conv(x, stem, None, &Window::new())?;
        let sums = g.conv(x, weight, None, &Window::new().padding(&[1]))?;
        let normed = g.batch_norm(sums, [a, b], [c, d], 1e-5)?;
        g.expr((normed + x).relu().transpose(&[0, 2, 3, 1]))
    });
    // The maps write the four sides of the padding, and nothing is copied.
    assert_eq!(kinds(&compiled.steps[0]), ["Map", "Map", "Map", "Map", "MatMul", "MatMul"]);
    assert_eq!(compiled.bank_bytes, (16 + 16 * 16 * 9 + 6 * 16) * 4);
}

#[test]
#[cfg(feature = "onnx")]
fn exported_attention_is_fused_and_a_cache_is_never_copied() {
    for (name, mode) in [
        ("gpt2", "sg"),
        ("llama", "sg"),
        ("transformer_encoder", "sg"),
        ("transformer_encoder", "legacy"),
    ] {
        let graph = crate::onnx::load(format!("tests/fixtures/models/{name}/{mode}.onnx")).unwrap();
        let inputs = graph.entries()[0].inputs().iter().map(|input| input.name());
        let state = inputs
            .filter(|name| name.starts_with("past"))
            .fold(crate::State::new(), |state, past| {
                state.carry(past, &past.replace("past", "present")).capacity("past", 32)
            });
        let compiled = compile(&graph.with_state(&state).unwrap().structure, TARGET, DType::F32);
        let step = &compiled.unwrap().steps[0];
        let kinds = kinds(step);
        assert!(
            kinds.contains(&"Attention".into()) && !kinds.contains(&"Pack".into()),
            "{name}: {kinds:?}"
        );
        for state in &step.state {
            let readers =
                step.kernels.iter().filter(|kernel| kernel.reads().contains(&state.current));
            assert!(matches!(readers.collect::<Vec<_>>()[..], [Kernel::Attention(_)]), "{name}");
            assert_eq!(state.current, state.next);
        }
    }
}

#[test]
fn adam_writes_a_weight_and_its_averages_in_one_kernel_after_all_guards() {
    let mut g = GraphBuilder::new();
    let (x, rate) = (
        g.input("x", DType::F32, shape!["batch", 16]).unwrap(),
        g.input("rate", DType::F32, shape![]).unwrap(),
    );
    let y =
        crate::nn::Linear::without_bias(&mut g, "fc", 16, 16).unwrap().forward(&mut g, x).unwrap();
    let loss = crate::nn::mse(&mut g, y, x).unwrap();
    let step = crate::nn::Optimizer::adamw().clip_value(1.0).minimize(&mut g, loss, rate).unwrap();
    g.training_entry("train", &[x, rate], &[], step).unwrap();
    let compiled = compile(&g.seal().unwrap().structure, TARGET, DType::F32).unwrap();
    let (step, kinds) = (&compiled.steps[0], kinds(&compiled.steps[0]));
    assert_eq!(kinds[kinds.len() - 4..], ["Guard", "Guard", "Update", "Update"]);
    let Some(Kernel::Update(update)) = step.kernels.last() else { panic!() };
    let mut layout = step.layout();
    step.bind(&mut layout, &|_| Some(1)).unwrap();
    let is_whole = |kernel: &&Kernel| layout.byte_range(kernel.output()).bytes == 16 * 16 * 4;
    let whole: Vec<_> = step.kernels.iter().filter(is_whole).collect();
    assert!(matches!(whole[..], [Kernel::MatMul(_), Kernel::Update(_)]), "{whole:?}");
    assert_eq!(update.stores.len(), 3);
}

#[test]
fn training_a_block_keeps_two_activations_a_layer_and_copies_none() {
    use crate::nn::{BatchNorm, Conv, Mode, Optimizer, mse};
    let build = |g: &mut GraphBuilder, layers: usize| {
        let pixels = g.input("x", DType::F32, shape!["batch", 6, 6, 16])?;
        let (first, rate) = (g.transpose(pixels, &[0, 3, 1, 2])?, g.scalar_like(pixels, 0.1)?);
        let mut x = first;
        for layer in 0..layers {
            let window = Window::new().padding(&[1]);
            x = Conv::without_bias(g, &format!("c{layer}"), 16, 16, &[3, 3], window)?
                .forward(g, x)?;
            x = BatchNorm::new(g, &format!("n{layer}"), 16)?.forward(g, x, Mode::Train)?;
            x = g.relu(x)?;
        }
        let loss = mse(g, x, first)?;
        let step = Optimizer::sgd().minimize(g, loss, rate)?;
        g.training_entry("train", &[pixels], &[], step)
    };
    let (plain, allocate_padded) = (1000 * 6 * 6 * 16 * 4, 1000 * 8 * 8 * 16 * 4);
    let [few, many] = [2, 10].map(|layers| {
        let mut g = GraphBuilder::new();
        build(&mut g, layers).unwrap();
        let step = &compile(&g.seal().unwrap().structure, TARGET, DType::F32).unwrap().steps[0];
        let mut layout = step.layout();
        step.bind(&mut layout, &|_| Some(1000)).unwrap();
        let is_copy = |kernel: &&Kernel| match kernel {
            Kernel::Map(map) => map.code.len() == 1 && layout.size(map.count) * 4 >= plain,
            other => {
                matches!(other, Kernel::Pack(_)) && layout.byte_range(other.output()).bytes >= plain
            }
        };
        (layout.arena_bytes(), step.kernels.iter().filter(is_copy).count())
    });
    assert!(many.0 - few.0 < 9 * (plain + allocate_padded) && many.1 == few.1, "{few:?} {many:?}");
}
