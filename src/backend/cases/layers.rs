//! Convolutions, pools, attention and scans, alone and in combinations that change their lowering.

use super::{CaseBuilder, Cases};
use crate::graph::BinaryOp::{Equal, Mul};
use crate::graph::recurrent::{Cell, RecurrentLayer};
use crate::graph::{Op, ReduceOp, UnaryOp, WindowAxis};
use crate::{DType, Dim, Result, Value, Window, shape};

pub(super) fn add_all(cases: &mut Cases) {
    for seed in 0..120 {
        cases.add(format!("random windows {seed}"), |s| random_windows(s, seed));
    }
    residual_networks(cases);
    epilogues(cases);
    attention(cases);
    scans(cases);
}

fn random_strides(s: &mut CaseBuilder, axes: usize) -> Vec<WindowAxis> {
    let stride = |_| {
        let padding = [0, 0].map(|_| s.rng.usize(..4).saturating_sub(1).into());
        WindowAxis { step: s.rng.usize(1..4), dilation: s.rng.usize(..3).max(1), padding }
    };
    (0..axes).map(stride).collect()
}

/// Applies each op twice, so that the second finds its input channels-last or already padded.
fn random_windows(s: &mut CaseBuilder, seed: usize) -> Result<Vec<Value>> {
    let (axes, groups) = (1 + seed % 3, [1, 1, 2, 3, 9, 41][seed / 3 % 6]);
    let per_group =
        |s: &mut CaseBuilder| if groups > 3 { 1 } else { [1, 3, 8, 19][s.rng.usize(..4)] };
    let (batch, mut inputs) = (s.varying([0, 1, 1, 2, 3][seed % 5]), per_group(s));
    let mut shape = vec![batch, (groups * inputs).into()];
    shape.extend(
        (0..axes)
            .map(|axis| if seed % 2 == axis { s.varying(7) } else { [23, 9, 5][axes - 1].into() }),
    );
    let (mut x, mut outputs) = (s.floats(&shape), Vec::new());
    for _ in 0..2 {
        let (strides, channels) = (random_strides(s, axes), per_group(s));
        let lengths = s.extents(&s.shape(x)?).split_off(2);
        let kernel = lengths
            .iter()
            .zip(&strides)
            .map(|(length, stride)| s.rng.usize(1..=3.min((length - 1) / stride.dilation + 1)));
        let kernel: Vec<usize> = kernel.collect();
        for op in [ReduceOp::Max, ReduceOp::Sum] {
            let kernel = kernel.iter().map(|&length| length.into()).collect();
            outputs.push(s.apply(Op::Pool { op, kernel, strides: strides.clone() }, &[x])?);
        }
        let (weight, bias) = (
            s.weight(&[&[groups * channels, inputs], &kernel[..]].concat()),
            s.weight(&[groups * channels]),
        );
        let sums = s.apply(Op::Conv { strides, groups }, &[x, weight])?;
        let biased = s.add_to_channels(sums, Some(bias))?;
        (x, inputs) = (s.relu(biased)?, channels);
        outputs.push(x);
    }
    Ok(outputs)
}

fn conv_and_norm(s: &mut CaseBuilder, x: Value, shape: [usize; 4], stride: usize) -> Result<Value> {
    let weight = s.weight(&shape);
    let window = Window::new().stride(&[stride]).padding(&[shape[2] / 2]);
    let sums = s.conv(x, weight, None, &window.groups(if shape[1] == 1 { shape[0] } else { 1 }))?;
    let [scale, bias, mean, root] = [(); 4].map(|()| s.weight(&shape[..1]));
    let variance = s.mul(root, root)?;
    s.batch_norm(sums, [scale, bias], [mean, variance], (shape[1] * shape[2] * shape[3]) as f32)
}

fn residual_networks(cases: &mut Cases) {
    for (batch, side, width) in [(1, 4, 16), (2, 19, 37), (1, 38, 32)] {
        cases.add(format!("a residual network on {batch} of {side} pixels"), |s| {
            let batch = s.varying(batch);
            let pixels = s.typed(DType::U8, shape![&batch, side, side, 3], 128);
            let (pixels, window) =
                (s.transpose(pixels, &[0, 3, 1, 2])?, Window::new().stride(&[2]).padding(&[1]));
            let pixels = s.cast(pixels, DType::F32)?;
            let stem = conv_and_norm(s, pixels, [width, 3, 3, 3], 1)?;
            let mut x = s.max_pool(stem, &[3], &window)?;
            for stride in [1, 2] {
                let inner = conv_and_norm(s, x, [width, width, 3, 3], stride)?;
                let inner = s.relu(inner)?;
                let branch = conv_and_norm(s, inner, [width, width, 3, 3], 1)?;
                let skip = if stride == 1 {
                    x
                } else {
                    conv_and_norm(s, x, [width, width, 1, 1], stride)?
                };
                x = s.expr((branch + skip).relu())?;
            }
            let (both, depthwise) =
                (s.concat(&[x, x], 1)?, conv_and_norm(s, x, [width, 1, 3, 3], 1)?);
            let depthwise = s.add(depthwise, x)?;
            Ok(vec![s.mean(both, &[2, 3])?, s.silu(depthwise)?, s.average_pool(x, &[3], &window)?])
        });
    }
}

fn epilogues(cases: &mut Cases) {
    for (rows, depth, columns) in [(1, 9, 70), (1, 600, 500), (8, 9, 5), (13, 300, 70)] {
        cases.add(format!("epilogues of {rows} x {depth} x {columns}"), |s| {
            let rows = s.varying(rows);
            let (x, turned) = (s.floats(shape![depth, &rows]), s.floats(shape![columns, &rows]));
            let (residual, mut outputs) = (s.transpose(turned, &[1, 0])?, Vec::new());
            let x = s.transpose(x, &[1, 0])?;
            for activation in [UnaryOp::Relu, UnaryOp::Gelu, UnaryOp::Elu] {
                let [weight, bias] =
                    [&[columns, depth][..], &[columns]].map(|shape| s.weight(shape));
                let product = s.linear(x, weight, Some(bias))?;
                for head in [product, s.standardize(residual, 1, activation as u8 as f32)?] {
                    let (scale, shift) = (s.weight(&[columns]), s.weight(&[1, columns]));
                    let sum = s.expr(residual + (scale * head + shift))?;
                    outputs.push(s.unary(activation, sum)?);
                }
            }
            Ok(outputs)
        });
    }
}

fn attention(cases: &mut Cases) {
    for (count, keys, width, value_width) in [
        (1, 1, 1, 1),
        (1, 150, 20, 9),
        (3, 0, 4, 4),
        (0, 5, 4, 4),
        (7, 70, 5, 33),
        (100, 130, 32, 16),
        (5, 3, 256, 256),
        (4, 4, 257, 3),
    ] {
        cases.add(format!("attention of {count} to {keys}, {width} wide"), |s| {
            let (batch, count, length) = (s.varying(2), s.varying(count), s.varying(keys));
            let queries = s.floats(shape![&batch, &count, 2, width]);
            let queries = s.move_axis(queries, 2, 1)?;
            let keys = s.floats(shape![&batch, 1, 1, &length, width]);
            let keys = s.broadcast(keys, shape![&batch, 1, 2, &length, width])?;
            let keys = s.reshape(keys, shape![&batch, 2, &length, width])?;
            let (values, bias) =
                (s.floats(shape![&batch, 2, &length, value_width]), s.floats(shape![&count, 1]));

            // The first query sees no key, and the others only late ones.
            let (key, query, last) = (s.iota(&length)?, s.iota(&count)?, s.size(&length - 1)?);
            let (behind, query) = (s.sub(last, key)?, s.unsqueeze(query, 1)?);
            let (sees, never) = (s.less(behind, query)?, s.scalar_like(bias, f64::NEG_INFINITY)?);
            let mask = s.select(sees, bias, never)?;

            let (halved, turned) = (s.with_number(Mul, queries, 0.5)?, s.move_axis(keys, 2, 3)?);
            let weights = s.expr((mask + halved.matmul(turned)).softmax(-1))?;
            let same = s.equal(weights, weights)?;
            let (is_nan, zero) = (s.with_number(Equal, same, 0.0)?, s.scalar_like(bias, 0.0)?);
            let guarded = s.select(is_nan, zero, weights)?;
            let masks = [None, Some(bias), Some(mask)].into_iter();
            let mut outputs = masks
                .map(|mask| s.attention(queries, keys, values, mask))
                .collect::<Result<Vec<_>>>()?;
            outputs.push(s.matmul(guarded, values)?);
            Ok(outputs)
        });
    }
}

fn scans(cases: &mut Cases) {
    for (steps, batch) in [(0, 2), (1, 1), (6, 1), (5, 3)] {
        cases.add(format!("recurrent layers of {steps} steps by {batch}"), |s| {
            let (steps, batch) = (s.varying(steps), s.varying(batch));
            let (mut x, first) = (s.floats(shape![&steps, &batch, 7]), s.floats(shape![&batch, 7]));
            let (lengths, mut outputs) = (s.typed(DType::I32, shape![&batch], 7), Vec::new());
            let lstm = Cell::Lstm { order: [0, 1, 2, 3], peepholes: None };
            let gru = |resets_after_product| Cell::Gru { order: [0, 1, 2], resets_after_product };
            for (cell, gates, reverse) in [
                (lstm, 4, false),
                (gru(true), 3, true),
                (gru(false), 3, false),
                (Cell::Plain(UnaryOp::Tanh), 1, true),
            ] {
                let [input_weight, hidden_weight] = [(); 2].map(|()| s.weight(&[gates * 7, 7]));
                let [input_bias, hidden_bias] = [(); 2].map(|()| Some(s.weight(&[gates * 7])));
                let layer = RecurrentLayer {
                    cell,
                    input_weight,
                    hidden_weight,
                    input_bias,
                    hidden_bias,
                    reverse,
                };
                let (all, last) = layer.run(
                    s,
                    x,
                    &vec![first; 1 + gates / 4],
                    (gates == 1).then_some(lengths),
                )?;
                outputs.extend(last.into_iter().chain([all]));
                x = all;
            }
            Ok(outputs)
        });
        cases.add(format!("carries that swap, stay or ignore {steps} steps"), |s| {
            let steps = s.varying(steps);
            let (x, a, b) = (s.floats(shape![2, &steps]), s.floats(shape![2]), s.weight(&[2]));
            let (x, counts) = (s.transpose(x, &[1, 0])?, s.iota(&steps)?);
            let (last, kept) =
                s.scan(&[x, counts], &[a, b, a, a, b], false, |g, items, carries| {
                    let (fixed, reversed) = (g.exp(b)?, g.reverse(carries[4], 0)?);
                    let wide = g.broadcast(items[1], &[Dim::from(3)])?;
                    Ok((
                        vec![carries[1], carries[0], carries[2], items[0], reversed],
                        vec![carries[0], fixed, wide, carries[0]],
                    ))
                })?;
            Ok([last, kept].concat())
        });
    }
}
