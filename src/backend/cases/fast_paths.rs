//! Shapes and patterns for which the CPU has a fast path.

use super::{CaseBuilder, Cases};
use crate::graph::BinaryOp::{Add, Div, Equal, Less, LessEqual, Max, Min, Mul, Pow, Sub};
use crate::graph::UnaryOp::{Abs, Elu, Neg, Relu, Sqrt, Tanh};
use crate::{Result, Value, Window, shape};

/// Images, their height and width, and the channels in and out. Patches overhang on each side, and
/// there are several blocks of each kind.
pub(in crate::backend) const THREE_BY_THREE: [[usize; 5]; 3] =
    [[1, 11, 14, 32, 32], [1, 8, 7, 80, 80], [13, 4, 8, 32, 32]];

pub(super) fn add_all(cases: &mut Cases) {
    for sizes in THREE_BY_THREE {
        cases.add(format!("3 x 3 windows of {sizes:?}"), |s| three_by_three(s, sizes));
    }
    for seed in 0..80 {
        cases.add(format!("float code {seed}"), float_code);
    }
    bounds(cases);
    few_columns(cases);
    gates(cases);
    flattening(cases);
    unpacked(cases);
}

fn three_by_three(s: &mut CaseBuilder, sizes: [usize; 5]) -> Result<Vec<Value>> {
    let ([images, height, width], [.., inputs, outputs]) =
        ([0, 1, 2].map(|axis| s.varying(sizes[axis])), sizes);
    let pixels = s.floats(shape![&images, &height, &width, inputs]);
    let (x, window) = (s.transpose(pixels, &[0, 3, 1, 2])?, Window::new().padding(&[1]));
    let [first, second] = [inputs, outputs].map(|inputs| s.weight(&[outputs, inputs, 3, 3]));
    let bias = s.weight(&[outputs]);
    let small = s.with_number(Mul, x, 0.05)?;
    let sums = s.conv(small, first, Some(bias), &window)?;
    let inner = s.tanh(sums)?;
    let sums = s.conv(inner, second, None, &window)?;
    Ok(vec![s.expr((sums + x).relu())?])
}

/// Whole chunks of float code, with values reused as either operand, and loads of each kind.
fn float_code(s: &mut CaseBuilder) -> Result<Vec<Value>> {
    let (rows, columns) = (s.varying(9), [64, 67, 300][s.rng.usize(..3)]);
    let turned = s.floats(shape![columns, &rows]);
    let mut values = vec![s.floats(shape![columns]), s.floats(shape![&rows, 1])];
    values.extend([s.floats(shape![]), s.transpose(turned, &[1, 0])?]);
    values.extend([(); 2].map(|()| s.floats(shape![&rows, columns])));
    for _ in 0..s.rng.usize(1..12) {
        let mut pick = || values[s.rng.usize(..values.len())];
        let (mut pair, other) = ([values[values.len() - 1], pick()], pick());
        s.rng.shuffle(&mut pair);
        let ([a, b], choice) = (pair, s.rng.usize(..15));
        values.push(match choice {
            0..5 => s.binary([Add, Sub, Mul, Max, Min][choice], a, b)?,
            5..9 => s.unary([Neg, Relu, Abs, Tanh][choice - 5], a)?,
            9..12 => {
                // Loads are compared, since rounding could tip a comparison of results.
                let [x, y] = [(); 2].map(|()| values[s.rng.usize(..6)]);
                let x = s.unary(Relu, x)?;
                let mut pair = [x, y];
                s.rng.shuffle(&mut pair);
                let condition = s.binary([Less, LessEqual, Equal][choice - 9], pair[0], pair[1])?;
                s.select(condition, a, other)?
            }
            12 => s.with_number(Pow, a, 3.0)?,
            _ => {
                let positive = s.expr(b.square() + 1)?;
                if choice == 13 { s.binary(Div, a, positive)? } else { s.unary(Sqrt, positive)? }
            }
        });
    }
    Ok(vec![values[values.len() - 1], values[values.len() - 2]])
}

fn few_columns(cases: &mut Cases) {
    for (rows, depth, columns) in [(2, 64, 1), (19, 71, 2), (9, 130, 3), (230, 64, 4), (3, 77, 75)]
    {
        cases.add(format!("dot products of {rows} x {depth} x {columns}"), |s| {
            let rows = s.varying(rows);
            let (x, stacked) = (s.floats(shape![&rows, depth]), s.floats(shape![2, &rows, depth]));
            let (packed, signed) = (s.weight(&[columns, depth]), s.weight(&[columns]));
            let (some_nan, each) = (s.unary(Sqrt, signed)?, s.weight(&[2, depth, columns]));
            let by_columns = s.floats(shape![columns, depth]);
            let by_rows = s.floats(shape![2, depth, columns]);
            let [first, second] = [packed, by_columns].map(|it| s.linear(x, it, Some(some_nan)));
            let formulas = [
                first?.clamp(-0.5, 0.5),
                second?.relu(),
                stacked.matmul(each).tanh(),
                stacked.matmul(by_rows),
            ];
            formulas.into_iter().map(|formula| s.expr(formula)).collect()
        });
    }
}

/// An activation's gradient after each kind of kernel. A gate is negative, 0, positive or NaN.
fn gates(cases: &mut Cases) {
    for (rows, op) in [1, 7].into_iter().flat_map(|rows| [Relu, Tanh, Elu].map(|op| (rows, op))) {
        cases.add(format!("gates of {op:?} after kernels on {rows} row(s)"), |s| {
            let (rows, pixels) = (s.varying(rows), s.floats(shape![1, 11, 14, 32]));
            let (x, weight) = (s.floats(shape![&rows, 3]), s.weight(&[3, 21]));
            let (pixels, padded) =
                (s.transpose(pixels, &[0, 3, 1, 2])?, Window::new().padding(&[1]));
            let (dense, depthwise) = (s.weight(&[32, 32, 3, 3]), s.weight(&[32, 1, 3, 3]));
            let heads = [
                s.matmul(x, weight)?,
                s.conv(pixels, dense, None, &padded)?,
                s.conv(pixels, depthwise, None, &padded.groups(32))?,
                s.standardize(x, 1, 1e-5)?,
            ];
            let gated = |head| {
                let shape = s.shape(head)?;
                let drawn = s.floats(&shape);
                let gate = s.expr(((drawn * 3.0).round() + 1.0).sqrt() - 1.0)?;
                s.expr(match op {
                    Relu => gate.less_equal(0.0).select(0.0, head),
                    Tanh => head * (1.0 - gate.square()),
                    _ => head * gate.less_equal(0.0).select(gate + 1.0, 1.0),
                })
            };
            heads.into_iter().map(gated).collect()
        });
    }
}

fn bounds(cases: &mut Cases) {
    let orders: [&[_]; 4] = [&[Max, Min], &[Min, Max], &[Max, Max], &[Min, Add]];
    for (rows, ops) in [1, 7].into_iter().flat_map(|rows| orders.map(|ops| (rows, ops))) {
        cases.add(format!("{ops:?} after kernels on {rows} row(s), with NaN"), |s| {
            let (rows, pixels) = (s.varying(rows), s.floats(shape![1, 21, 5, 4]));
            let (x, weight) = (s.floats(shape![&rows, 3]), s.weight(&[3, 21]));
            let (filters, window) = (s.weight(&[21, 1, 3, 3]), Window::new().groups(21));
            let signed = s.weight(&[21]);
            let some_nan = s.unary(Sqrt, signed)?;
            let product = s.matmul(x, weight)?;
            let heads = [
                s.add(product, some_nan)?,
                s.conv(pixels, filters, Some(some_nan), &window)?,
                s.standardize(x, 1, 1e-5)?,
            ];
            let mut bounded = |head| {
                let mut steps = ops.iter().zip([0.3, 0.6]);
                steps.try_fold(head, |x, (&op, bound)| s.with_number(op, x, bound))
            };
            heads.map(&mut bounded).into_iter().collect()
        });
    }
}

fn flattening(cases: &mut Cases) {
    for (images, side, channels) in [(1, 3, 5), (4, 7, 18), (2, 1, 4)] {
        cases.add(format!("{images} flattened image(s) of {channels} channels"), |s| {
            let (images, depth) = (s.varying(images), side * 2 * channels);
            let pixels = s.floats(shape![&images, side, 2, channels]);
            let flat = s.expr(pixels.transpose(&[0, 3, 1, 2]).reshape(shape![&images, depth]))?;
            let [by_columns, by_rows] = [[37, depth], [depth, 37]].map(|shape| s.weight(&shape));
            Ok(vec![s.linear(flat, by_columns, None)?, s.matmul(flat, by_rows)?])
        });
    }
}

/// B operands that are new in each run, with short and long strides, and transposed or not.
fn unpacked(cases: &mut Cases) {
    for (m, k, n) in [(9, 200, 48), (100, 20, 80), (100, 20, 64), (5, 33, 47)] {
        cases.add(format!("{m} x {k} x {n} of inputs"), |s| {
            let (a, b) = (s.floats(shape![2, m, k]), s.floats(shape![2, k, n + 3]));
            let (turned, row) = (s.floats(shape![2, n, k]), s.floats(shape![2, 1, n]));
            let b = s.slice(b, 2, 3, n)?;
            let rights = [
                b,
                s.reverse(b, 1)?,
                s.transpose(turned, &[0, 2, 1])?,
                s.broadcast(row, shape![2, k, n])?,
            ];
            rights.map(|right| s.matmul(a, right)).into_iter().collect()
        });
    }
}
