//! Graphs for property tests. Each is made from a list of steps, which shrinks when a test fails.

use super::{Case, CaseBuilder, Cases, Oracle, random};
use crate::graph::BinaryOp::{Add, Div, Max, Min, Mul, Pow, Sub};
use crate::graph::{Op, ReduceOp, UnaryOp, WindowAxis};
use crate::tensor::{fixed_extents, shape_of};
use crate::{DType, Dim, Result, Value, shape};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

/// These lie on both sides of the widths of vectors and tiles.
const LENGTHS: [usize; 12] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 17, 33];
/// The reference evaluator is slow.
const MAX_ELEMENTS: usize = 2500;

#[derive(Clone, Debug)]
pub(in crate::backend) struct Recipe {
    batch: usize,
    /// The first input's shape, without its batch.
    lengths: Vec<usize>,
    steps: Vec<RandomOp>,
    has_gradients: bool,
}

#[derive(Clone, Copy, Debug)]
struct RandomOp {
    kind: usize,
    /// How far back its operands are.
    operands: [usize; 2],
    is_output: bool,
    seed: u64,
}

pub(in crate::backend) fn recipes() -> impl Strategy<Value = Recipe> {
    let back = || prop_oneof![2 => Just(0), 1 => 0..8usize];
    let step =
        (0..KINDS.len(), [back(), back()], prop::bool::weighted(0.15), any::<u64>().no_shrink())
            .prop_map(|(kind, operands, is_output, seed)| RandomOp {
                kind,
                operands,
                is_output,
                seed,
            });
    let lengths = vec(select(&LENGTHS[..]), 1..4)
        .prop_filter("too large", |lengths| lengths.iter().product::<usize>() <= MAX_ELEMENTS / 5);
    (select(&[1, 2, 3, 5, 0][..]), lengths, vec(step, 1..24), prop::bool::weighted(0.3)).prop_map(
        |(batch, lengths, steps, has_gradients)| Recipe { batch, lengths, steps, has_gradients },
    )
}

impl Recipe {
    pub(in crate::backend) fn case(&self) -> Case {
        let mut cases = Cases { all: Vec::new(), oracle: Oracle::Reference };
        cases.add("a generated graph", |sketch| self.build(sketch));
        let case = cases.all.remove(0);
        // The graph's sums may cancel, and a gradient multiplies what is left by other values.
        Case { min_scale: case.largest_value * if self.has_gradients { 10.0 } else { 1.0 }, ..case }
    }

    fn build(&self, s: &mut CaseBuilder) -> Result<Vec<Value>> {
        let shape = [&[s.varying(self.batch)], &shape_of(&self.lengths)[..]].concat();
        let (mut values, mut outputs) =
            (vec![s.floats(&shape), s.weight(&self.lengths)], Vec::new());
        values.reverse();
        for step in &self.steps {
            let [x, y] = step.operands.map(|back| values[(values.len() - 1).saturating_sub(back)]);
            s.rng.seed(step.seed);
            let (shape, is_smooth) = (s.shape(x)?, self.has_gradients);
            let (extents, axis) = (s.extents(&shape), s.rng.usize(..shape.len()));
            let at = OpInputs { x, y, shape, extents, axis, is_smooth };
            // Operands that do not fit are refused, and that step is skipped.
            let Ok(value) = KINDS[step.kind](s, &at) else { continue };
            let extents = s.extents(&s.shape(value)?);
            let room: usize = extents.iter().map(|&length| length.max(1)).product();
            if (1..=5).contains(&extents.len()) && room <= MAX_ELEMENTS {
                values.push(value);
                outputs.extend(step.is_output.then_some(value));
            }
        }
        let last = values[values.len() - 1];
        if self.has_gradients {
            let (bent, axes) = (s.tanh(last)?, Vec::from_iter(0..s.rank(last)? as isize));
            let loss = s.sum(bent, &axes)?;
            let variables = s.variables().into_iter().map(|variable| variable.1);
            let sources = Vec::from_iter(variables.chain(s.inputs.iter().map(|input| input.0)));
            outputs.extend(s.gradients(loss, &sources)?.into_iter().flatten());
        }
        Ok([outputs, vec![last]].concat())
    }
}

/// What a step works on. The shape and the axis are those of `x`.
struct OpInputs {
    x: Value,
    y: Value,
    shape: Vec<Dim>,
    extents: Vec<usize>,
    axis: usize,
    /// There must be no kink, at which rounding could tip a gradient.
    is_smooth: bool,
}

const KINDS: [fn(&mut CaseBuilder, &OpInputs) -> Result<Value>; 18] = [
    basic,
    basic,
    basic,
    basic,
    with_other,
    with_other,
    with_number,
    twice,
    choice,
    product,
    conv,
    conv,
    pool,
    composite,
    attention,
    reduction,
    layout,
    scan,
];

fn one_of<T: Copy>(s: &mut CaseBuilder, options: &[T]) -> T {
    options[s.rng.usize(..options.len())]
}

/// An input, a variable or a constant, which may lie in memory in another order.
fn source(s: &mut CaseBuilder, shape: &[Dim]) -> Result<Value> {
    let mut order = Vec::from_iter(0..shape.len());
    if s.rng.u8(..3) == 0 {
        s.rng.shuffle(&mut order);
    }
    let mut stored = shape.to_vec();
    order.iter().zip(shape).for_each(|(&axis, length)| stored[axis] = length.clone());
    let value = match (fixed_extents(&stored), s.rng.u8(..4)) {
        (Some(extents), 0 | 1) => s.weight(&extents),
        (Some(extents), 2) => {
            let data = s.data(DType::F32, &extents, 1);
            s.constant(data)?
        }
        _ => s.floats(&stored),
    };
    if order.is_sorted() { Ok(value) } else { s.transpose(value, &order) }
}

/// A source that broadcasts to the shape.
fn partner(s: &mut CaseBuilder, shape: &[Dim]) -> Result<Value> {
    let mut shape = shape[s.rng.usize(..=shape.len()) * s.rng.usize(..2)..].to_vec();
    shape.iter_mut().filter(|_| s.rng.u8(..3) == 0).for_each(|length| *length = Dim::ONE);
    source(s, &shape)
}

fn basic(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    random::step(s, at.x, at.y, at.is_smooth)
}

fn with_other(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let op = one_of(s, &[Add, Add, Mul, Sub, Max, Min][..if at.is_smooth { 4 } else { 6 }]);
    let mut pair = [at.x, partner(s, &at.shape)?];
    s.rng.shuffle(&mut pair);
    s.binary(op, pair[0], pair[1])
}

fn with_number(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let smooth =
        [(Mul, 1.0), (Div, 1.0), (Add, 0.0), (Mul, 0.5), (Div, -3.0), (Pow, 2.0), (Pow, 3.0)];
    let (op, number) = match at.is_smooth || s.rng.bool() {
        true => one_of(s, &smooth),
        false => one_of(s, &[(Max, 0.0), (Max, -0.3), (Min, 0.6)]),
    };
    let x = if op == Pow { s.tanh(at.x)? } else { at.x };
    s.with_number(op, x, number)
}

/// A subexpression that is written out twice, and one that only looks like it.
fn twice(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let op = one_of(s, &[UnaryOp::Sigmoid, UnaryOp::Erf, UnaryOp::Gelu, UnaryOp::Tanh]);
    let [a, b] = [s.unary(op, at.x)?, s.unary(op, at.x)?];
    let [forth, back] = [s.sub(a, at.x)?, s.sub(at.x, b)?];
    s.expr(forth * 0.5 + back)
}

/// Compares sources, since rounding could tip a comparison of results.
fn choice(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let [a, b, other] = [(); 3].map(|()| partner(s, &at.shape));
    let condition = s.less(a?, b?)?;
    s.select(condition, at.x, other?)
}

fn product(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let (last, columns) = (at.shape.len() - 1, one_of(s, &LENGTHS));
    let batch = &at.shape[..last.saturating_sub(1) * s.rng.usize(..2)];
    let other = match s.rng.u8(..4) {
        0 if last > 0 => {
            let bounded = s.tanh(at.x)?;
            s.move_axis(bounded, last, last - 1)?
        }
        _ => source(s, &[batch, &[at.shape[last].clone(), columns.into()]].concat())?,
    };
    s.matmul(at.x, other)
}

/// `x` with at least one axis to slide along, and windows that fit it and never lie all in padding.
fn windows(s: &mut CaseBuilder, at: &OpInputs) -> Result<(Value, Vec<usize>, Vec<WindowAxis>)> {
    let mut x = at.x;
    while s.rank(x)? < 3 {
        x = s.unsqueeze(x, 1)?;
    }
    let lengths = s.extents(&s.shape(x)?).split_off(2);
    if lengths.contains(&0) {
        return Err(s.invalid("no window fits"));
    }
    let window = |length: usize| {
        let dilation = one_of(s, &[1, 1, 2]);
        let kernel = s.rng.usize(1..=3.min((length - 1) / dilation + 1));
        let padding = [0, 0].map(|_| s.rng.usize(..kernel).into());
        (kernel, WindowAxis { step: one_of(s, &[1, 1, 2, 3]), dilation, padding })
    };
    let (kernel, strides) = lengths.into_iter().map(window).unzip();
    Ok((x, kernel, strides))
}

fn conv(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let (x, kernel, strides) = windows(s, at)?;
    let channels = s.shape(x)?[1].as_usize().ok_or_else(|| s.invalid("its channels vary"))?;
    let groups = one_of(s, &[1, 1, channels, 2 - channels % 2]);
    let outputs = groups * if groups > 2 { s.rng.usize(1..3) } else { one_of(s, &LENGTHS) };
    let weight = source(s, &shape_of(&[&[outputs, channels / groups], &kernel[..]].concat()))?;
    let sums = s.apply(Op::Conv { strides, groups }, &[x, weight])?;
    let bias = s.rng.bool().then(|| source(s, shape![outputs])).transpose()?;
    s.add_to_channels(sums, bias)
}

fn pool(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let (x, kernel, strides) = windows(s, at)?;
    let op = if at.is_smooth || s.rng.bool() { ReduceOp::Sum } else { ReduceOp::Max };
    s.apply(Op::Pool { op, kernel: shape_of(&kernel), strides }, &[x])
}

fn composite(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let (x, axis) = (at.x, one_of(s, &[-1, at.axis as isize]));
    match s.rng.u8(..7) {
        0 => s.softmax(x, axis),
        1 => s.log_softmax(x, axis),
        2 => s.standardize(x, axis, 0.5),
        3 => s.silu(x),
        4 => s.gelu_tanh(x),
        5 if at.shape.len() > 1 => {
            let [a, b, mean, variance] = [(); 4].map(|()| source(s, &at.shape[1..2]));
            s.batch_norm(x, [a?, b?], [mean?, variance?], 2.0)
        }
        _ => {
            let mean = s.reduce_mean(x, &[axis], true)?;
            let centred = s.sub(x, mean)?;
            s.silu(centred)
        }
    }
}

fn attention(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let [batch @ .., count, width] = &at.shape[..] else { return Ok(at.x) };
    if at.extents.last() == Some(&0) {
        return Ok(at.x);
    }
    let length = if s.rng.bool() { count.clone() } else { one_of(s, &LENGTHS).into() };
    let shape = [batch, &[length.clone(), width.clone()]].concat();
    let [keys, values] = [(); 2]
        .map(|()| if shape == at.shape && s.rng.bool() { s.tanh(at.x) } else { source(s, &shape) });
    let mask = s.rng.bool().then(|| partner(s, &[count.clone(), length])).transpose()?;
    s.attention(at.x, keys?, values?, mask)
}

fn reduction(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let axes = (0..at.shape.len()).filter(|&axis| axis == at.axis || s.rng.u8(..3) == 0);
    let axes = Vec::from_iter(axes.filter(|&axis| at.extents[axis] > 0).map(|axis| axis as isize));
    let keeps_axes = s.rng.bool();
    match one_of(s, &[ReduceOp::Sum, ReduceOp::Max, ReduceOp::Min]) {
        op if op == ReduceOp::Sum || at.is_smooth => s.reduce_mean(at.x, &axes, keeps_axes),
        op => s.reduce(op, at.x, &axes, keeps_axes),
    }
}

fn layout(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let (axis, count) = (at.axis as isize, s.rng.usize(1..4));
    match s.rng.u8(..4) {
        0 => {
            let (x, mut shape) = (s.unsqueeze(at.x, axis)?, at.shape.clone());
            shape.insert(at.axis, count.into());
            s.broadcast(x, &shape)
        }
        1 => s.pad(at.x, at.axis, [&(count - 1).into(), &Dim::ONE], None),
        2 if at.extents[at.axis] > 0 => {
            let indices = s.typed(DType::I64, shape![count], at.extents[at.axis] as i64);
            s.gather(at.x, indices, axis)
        }
        _ => {
            let length = at.shape[1..].iter().fold(Dim::ONE, |product, length| product * length);
            s.reshape(at.x, &[at.shape[0].clone(), length])
        }
    }
}

fn scan(s: &mut CaseBuilder, at: &OpInputs) -> Result<Value> {
    let (start, gain) = (source(s, &at.shape[1..])?, partner(s, &at.shape[1..])?);
    let (reverse, gives_last) = (s.rng.bool(), s.rng.bool());
    let (last, stacked) = s.scan(&[at.x], &[start], reverse, |g, items, carries| {
        let sum = g.expr(carries[0] * gain + items[0])?;
        Ok((vec![g.tanh(sum)?], vec![sum]))
    })?;
    Ok(if gives_last { last[0] } else { stacked[0] })
}
