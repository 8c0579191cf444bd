//! Convolutions and pools.

use super::Handler::{Many, One};
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Result, ensure, error};
use crate::graph::{Op, ReduceOp, Value, WindowAxis};
use crate::tensor::{DType, Dim, Shape, element_count};

pub(super) const OPS: OpTable = &[
    ("AveragePool", One(average_pool)),
    ("Conv", One(conv)),
    ("ConvTranspose", One(conv_transpose)),
    ("GlobalAveragePool", One(|c| global(c, |c, x, axes| c.reduce_mean(x, axes, true)))),
    ("GlobalMaxPool", One(|c| global(c, |c, x, axes| c.reduce(ReduceOp::Max, x, axes, true)))),
    ("LpPool", One(lp_pool)),
    ("MaxPool", Many(max_pool)),
];

#[derive(Clone, Copy, PartialEq)]
enum AutoPad {
    Stated,
    /// Pads so that there is a window for each stride, with any odd element of padding at the end
    /// or the start.
    Same {
        more_at_end: bool,
    },
    None,
}

fn auto_pad(c: &NodeContext) -> Result<AutoPad> {
    let same = |more_at_end| AutoPad::Same { more_at_end };
    c.choice(
        "auto_pad",
        &[
            ("NOTSET", AutoPad::Stated),
            ("", AutoPad::Stated),
            ("SAME_UPPER", same(true)),
            ("SAME_LOWER", same(false)),
            ("VALID", AutoPad::None),
        ],
    )
}

fn halves(total: &Dim, more_at_end: bool) -> [Dim; 2] {
    let less = total.floor_div(2);
    if more_at_end { [less.clone(), total - less] } else { [total - &less, less] }
}

/// Reads an attribute with `count` entries, none of them below `least`, which is also their
/// default.
fn list(c: &NodeContext, name: &str, count: usize, least: u32) -> Result<Vec<usize>> {
    let Some(given) = c.ints(name) else { return Ok(vec![least as usize; count]) };
    let entry = |&entry: &i64| {
        u32::try_from(entry).ok().filter(|&entry| entry >= least).map(|entry| entry as usize)
    };
    let list: Option<Vec<usize>> = given.iter().map(entry).collect();
    list.filter(|list| list.len() == count)
        .ok_or_else(|| error!(InvalidGraph, "`{name}` needs {count} entries of {least} or more"))
}

/// Gives the lengths after batch and channels.
fn spatial(c: &NodeContext, value: Value) -> Result<Vec<Dim>> {
    let shape = c.shape(value)?;
    Ok(shape[c.axis(2, shape.len())?..].into())
}

fn stated_strides(c: &NodeContext, axes: usize) -> Result<Vec<WindowAxis>> {
    let (steps, dilations) = (list(c, "strides", axes, 1)?, list(c, "dilations", axes, 1)?);
    let pads = list(c, "pads", 2 * axes, 0)?;
    let stride = |axis: usize| WindowAxis {
        step: steps[axis],
        dilation: dilations[axis],
        padding: [pads[axis].into(), pads[axes + axis].into()],
    };
    Ok((0..axes).map(stride).collect())
}

fn strides(c: &NodeContext, x: Value, kernel: &[Dim]) -> Result<Vec<WindowAxis>> {
    let (lengths, auto_pad) = (spatial(c, x)?, auto_pad(c)?);
    let mut strides = stated_strides(c, lengths.len())?;
    for ((stride, length), kernel) in strides.iter_mut().zip(&lengths).zip(kernel) {
        match auto_pad {
            AutoPad::Stated => {}
            AutoPad::None => stride.padding = [Dim::ZERO, Dim::ZERO],
            AutoPad::Same { more_at_end } => {
                let last = (length - 1).floor_div(stride.step) * stride.step;
                let span = stride.span(kernel);
                let total = last + &span - length;
                // A `max` that is not needed would hide the number of windows from the shape rule,
                // whose expression would then triple with each layer.
                let total = match span.at_least(stride.step) {
                    true => total,
                    false if span.is(1) => Dim::ZERO,
                    false => total.max(0),
                };
                stride.padding = halves(&total, more_at_end);
            }
        }
    }
    Ok(strides)
}

fn checked_weight(c: &NodeContext) -> Result<Value> {
    let (weight, stated) = (c.arg(1)?, c.ints("kernel_shape"));
    let own = spatial(c, weight)?;
    let agrees = stated.is_none_or(|stated| stated.iter().map(|&length| Dim::int(length)).eq(own));
    ensure!(agrees, InvalidGraph, "`kernel_shape` is not that of its weight");
    Ok(weight)
}

fn conv(c: &mut NodeContext) -> Result<Value> {
    let (x, weight, bias) = (c.arg(0)?, checked_weight(c)?, c.optional(2)?);
    let op =
        Op::Conv { strides: strides(c, x, &spatial(c, weight)?)?, groups: c.count("group", 1)? };
    let sums = c.apply(op, &[x, weight])?;
    c.add_to_channels(sums, bias)
}

fn conv_transpose(c: &mut NodeContext) -> Result<Value> {
    let (x, weight, bias) = (c.arg(0)?, checked_weight(c)?, c.optional(2)?);
    let (lengths, kernel, auto_pad) = (spatial(c, x)?, spatial(c, weight)?, auto_pad(c)?);
    let (mut strides, extra) =
        (stated_strides(c, lengths.len())?, list(c, "output_padding", lengths.len(), 0)?);
    let stated =
        c.ints("output_shape").map(|_| list(c, "output_shape", lengths.len(), 0)).transpose()?;
    for (axis, (stride, kernel)) in strides.iter_mut().zip(&kernel).enumerate() {
        let full = (&lengths[axis] - 1) * stride.step + stride.span(kernel) + extra[axis];
        let wanted = match (&stated, auto_pad) {
            (Some(stated), _) => Some(stated[axis].into()),
            (None, AutoPad::Same { .. }) => Some(&lengths[axis] * stride.step),
            (None, AutoPad::None) => Some(full.clone()),
            (None, AutoPad::Stated) => None,
        };
        if let Some(wanted) = wanted {
            // What the full result lacks is added at its end.
            let surplus: Dim = full - wanted;
            let [before, _] =
                halves(&surplus.max(0), auto_pad == AutoPad::Same { more_at_end: true });
            stride.padding = [before.clone(), surplus - before];
        }
        stride.padding[1] = &stride.padding[1] - extra[axis];
    }
    let groups = c.count("group", 1)?;
    let sums = c.conv_transpose(x, weight, &strides, groups)?;
    c.add_to_channels(sums, bias)
}

/// Gives a pool's kernel, and its strides both as stated and with the padding that `ceil_mode`
/// adds.
fn pool_windows(c: &NodeContext, x: Value) -> Result<(Shape, Vec<WindowAxis>, Vec<WindowAxis>)> {
    let lengths = spatial(c, x)?;
    ensure!(c.ints("kernel_shape").is_some(), InvalidGraph, "`kernel_shape` is missing");
    let kernel: Shape =
        list(c, "kernel_shape", lengths.len(), 1)?.into_iter().map(Dim::from).collect();
    let stated = strides(c, x, &kernel)?;
    let mut extended = stated.clone();
    let rounds_up = c.flag("ceil_mode", false) && auto_pad(c)? == AutoPad::Stated;
    for (stride, kernel) in extended.iter_mut().zip(&kernel).filter(|_| rounds_up) {
        // A last window may overhang, but must not start in the padding at the end.
        stride.padding[1] = (&stride.padding[1] + (stride.step - 1)).min(stride.span(kernel) - 1);
    }
    Ok((kernel, stated, extended))
}

fn max_pool(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    let (x, is_column_major) = (c.arg(0)?, c.flag("storage_order", false));
    let ((kernel, _, strides), dtype) = (pool_windows(c, x)?, c.dtype(x)?);
    ensure!(dtype.size() == 1 || dtype.is_float(), InvalidGraph, "it needs floats or bytes");
    let floats = c.cast(x, DType::F32)?;
    let pool = Op::Pool { op: ReduceOp::Max, kernel: kernel.clone(), strides: strides.clone() };
    let largest = c.apply(pool, &[floats])?;
    let mut outputs = vec![c.cast(largest, dtype)?];
    if c.is_output_needed(1) {
        let indices = max_pool_indices(c, floats, &kernel, &strides, is_column_major)?;
        let shape = c.shape(largest)?;
        outputs.push(c.reshape(indices, &shape)?);
    }
    Ok(tensors(outputs))
}

/// Gives where each window's first largest element lies in the flattened input, as
/// `[batch, channels, windows, 1]`.
fn max_pool_indices(
    c: &mut NodeContext,
    x: Value,
    kernel: &[Dim],
    strides: &[WindowAxis],
    is_column_major: bool,
) -> Result<Value> {
    let (shape, lengths) = (c.shape(x)?, spatial(c, x)?);
    let (axes, zero) = (lengths.len(), c.size(0)?);
    // Both have an axis for each of the windows' axes, and then one for each of the kernel's.
    let (mut by_rows, mut by_columns) = (zero, zero);
    for (axis, length) in lengths.iter().enumerate() {
        let coordinates = window_coordinates(c, length, &kernel[axis], &strides[axis])?;
        let mut spread = vec![Dim::ONE; 2 * axes];
        [spread[axis], spread[axes + axis]] = c.shape_of(coordinates)?;
        let coordinates = c.reshape(coordinates, &spread)?;
        let row_pitch = c.size(element_count(&lengths[axis + 1..]))?;
        let column_pitch = c.size(element_count(&lengths[..axis]))?;
        by_rows = c.expr(by_rows + coordinates * row_pitch)?;
        by_columns = c.expr(by_columns + coordinates * column_pitch)?;
    }
    let table = [element_count(&c.shape(by_rows)?[..axes]), element_count(kernel)];
    let planes = |inner: &[Dim]| [&shape[..2], inner].concat();
    let area = element_count(&lengths);
    let candidates =
        c.expr(x.reshape(&planes(std::slice::from_ref(&area))).gather(by_rows.reshape(&table), 2))?;
    let best = c.reduce(ReduceOp::ArgMax, candidates, &[-1], true)?;
    let positions = if is_column_major { by_columns } else { by_rows };
    let in_plane = positions.reshape(&table).broadcast(&planes(&table)).gather_elements(best, -1);
    let (plane, area) = (c.iota(element_count(&shape[..2]))?, c.size(area)?);
    c.expr(in_plane + plane.reshape(&planes(&[Dim::ONE, Dim::ONE])) * area)
}

/// Gives the `[windows, kernel]` coordinates along one axis. An element in the padding repeats the
/// window's nearest real one, so that it cannot be chosen.
fn window_coordinates(
    c: &mut NodeContext,
    length: &Dim,
    kernel: &Dim,
    stride: &WindowAxis,
) -> Result<Value> {
    let (windows, taps) = (c.iota(stride.count(length, kernel))?, c.iota(kernel)?);
    let (before, last) = (c.size(&stride.padding[0])?, c.size(length - 1)?);
    let (step, dilation) = (stride.step as i64, stride.dilation as i64);
    let starts = c.expr(windows.unsqueeze(1) * step - before)?;
    let taps = taps.clamp((dilation - 1 - starts) / dilation, (last - starts) / dilation);
    c.expr((starts + taps * dilation).clamp(0, last))
}

fn average_pool(c: &mut NodeContext) -> Result<Value> {
    let x = c.arg(0)?;
    let (kernel, stated, strides) = pool_windows(c, x)?;
    let sum_pool = |strides| Op::Pool { op: ReduceOp::Sum, kernel: kernel.clone(), strides };
    let sums = c.apply(sum_pool(strides.clone()), &[x])?;
    // The divisors are the same pool of ones, which the stated padding joins if it is to count.
    let (mut lengths, mut over_ones) = (spatial(c, x)?, strides);
    let padding_counts = c.flag("count_include_pad", false);
    for ((length, stride), stated) in
        lengths.iter_mut().zip(&mut over_ones).zip(stated).filter(|_| padding_counts)
    {
        let after = stated.padding[1].min(&stride.padding[1]);
        ensure!(
            stride.dilation == 1 || after == stride.padding[1],
            Unsupported,
            "runtimes disagree on whether the overhang of a dilated window counts as padding"
        );
        *length = &*length + &stated.padding[0] + &after;
        stride.padding = [Dim::ZERO, &stride.padding[1] - after];
    }
    let one = c.scalar_like(x, 1.0)?;
    let ones = c.broadcast(one, &[&[Dim::ONE, Dim::ONE], &lengths[..]].concat())?;
    let counts = c.apply(sum_pool(over_ones), &[ones])?;
    c.div(sums, counts)
}

fn lp_pool(c: &mut NodeContext) -> Result<Value> {
    let (x, power) = (c.arg(0)?, c.count("p", 2)? as f64);
    let ((kernel, _, strides), sizes) = (pool_windows(c, x)?, c.abs(x)?);
    let powers = c.expr(sizes.pow(power))?;
    let sums = c.apply(Op::Pool { op: ReduceOp::Sum, kernel, strides }, &[powers])?;
    c.expr(sums.pow(power.recip()))
}

fn global(
    c: &mut NodeContext,
    reduce: fn(&mut NodeContext, Value, &[isize]) -> Result<Value>,
) -> Result<Value> {
    let x = c.arg(0)?;
    reduce(c, x, &(2..c.rank(x)? as isize).collect::<Vec<_>>())
}
