//! Sizes at which a GPU takes another path: larger tiles, split-K, cuBLAS, weights in pieces.

use super::{CaseBuilder, Cases};
use crate::graph::BinaryOp::{Add, Max, Mul};
use crate::graph::ReduceOp;
use crate::{DType, Dim, Result, Tensor, Value, Window, shape};

pub(super) fn add_all(cases: &mut Cases) {
    add_products(cases);
    reductions(cases);
    attention(cases);
    elementwise(cases);
}

pub(super) fn add_products(cases: &mut Cases) {
    products(cases);
    convolutions(cases);
}

/// `x` scaled so that sums over `depth` stay near 1, by a power of two so that it gains no bits.
fn damped(s: &mut CaseBuilder, shape: &[Dim], depth: usize) -> Result<Value> {
    let x = s.floats(shape);
    s.with_number(Mul, x, 1.0 / f64::from(1 << (depth.ilog2() / 2)))
}

fn products(cases: &mut Cases) {
    let tiles = [(2050, 20, 1930), (32_800, 7, 50), (300, 36, 31), (16, 40, 130)];
    let split_k = [(1, 5000, 70), (7, 1030, 33), (70, 4099, 20), (100, 2000, 90)];
    let for_blas = [(300, 500, 452), (333, 401, 509)];
    for (m, k, n) in tiles.into_iter().chain(split_k).chain(for_blas) {
        cases.add(format!("{m} x {k} x {n}"), |s| {
            let rows = s.varying(m);
            let (x, turned) = (damped(s, shape![&rows, k], k)?, damped(s, shape![k, &rows], k)?);
            let [by_columns, by_rows, bias] =
                [&[n, k][..], &[k, n], &[n]].map(|shape| s.weight(shape));
            let (affine, turned) =
                (s.linear(x, by_columns, Some(bias))?, s.transpose(turned, &[1, 0])?);
            let plain = s.matmul(turned, by_rows)?;
            Ok(vec![plain, s.expr((affine + plain).tanh())?])
        });
    }
    let small_tiles = [(4, 300, 20), (12, 132, 36), (100, 132, 50), (20, 36, 8898)];
    let tiles = [(300, 20, 1018), (16_772, 20, 20), (1412, 20, 1400), (8196, 20, 508)];
    for (m, k, n) in small_tiles.into_iter().chain(tiles) {
        cases.add(format!("{m} x {k} x {n}, with vectors along k, m and neither"), |s| {
            let (x, turned) = (damped(s, shape![m, k], k)?, damped(s, shape![k, m], k)?);
            let (turned, shifted) = (s.transpose(turned, &[1, 0])?, s.slice(x, 1, 1, k - 1)?);
            let [first, second, third] = [k, k, k - 1].map(|depth| s.weight(&[depth, n]));
            let mut sum = s.matmul(x, first)?;
            for (left, right) in [(turned, second), (shifted, third)] {
                sum = s.expr(left.matmul(right) + sum)?;
            }
            Ok(vec![sum])
        });
    }
    cases.add("a batch of products whose matrices lie apart", |s| {
        let (a, b) = (damped(s, shape![200, 3, 400], 400)?, s.floats(shape![3, 400, 300]));
        Ok(vec![s.expr(a.transpose(&[1, 0, 2]).matmul(b))?])
    });
}

fn convolutions(cases: &mut Cases) {
    let layers = [
        (1, 7, 256, 130, 3, 1),
        (2, 40, 32, 64, 3, 2),
        (4, 36, 128, 128, 1, 1),
        (2, 84, 4, 32, 8, 1),
    ];
    for (batch, side, inputs, outputs, kernel, groups) in layers {
        cases.add(
            format!("{kernel} x {kernel} windows of {inputs} channels in {groups} group(s)"),
            |s| {
                let (batch, depth) = (s.varying(batch), inputs / groups * kernel * kernel);
                let pixels = damped(s, shape![&batch, side, side, inputs], depth)?;
                let x = s.transpose(pixels, &[0, 3, 1, 2])?;
                let (weight, bias) =
                    (s.weight(&[outputs, inputs / groups, kernel, kernel]), s.weight(&[outputs]));
                let window =
                    Window::new().stride(&[kernel / 4 + 1]).padding(&[kernel / 2]).groups(groups);
                let sums = s.conv(x, weight, Some(bias), &window)?;
                Ok(vec![s.relu(sums)?])
            },
        );
    }
}

fn reductions(cases: &mut Cases) {
    use ReduceOp::{ArgMax, ArgMin, Min, Sum};
    for (outer, length, inner) in [(1, 100_003, 1), (3, 20_000, 5), (2, 3000, 70)] {
        for dtype in [DType::U8, DType::I64, DType::F32] {
            cases.add(format!("reductions of {dtype} [{outer}, {length}, {inner}]"), |s| {
                let length = s.varying(length);
                let x = s.typed(dtype, shape![outer, &length, inner], 1 << 40);
                [Sum, ReduceOp::Max, Min, ArgMax, ArgMin]
                    .map(|op| s.reduce(op, x, &[1], false))
                    .into_iter()
                    .collect()
            });
        }
    }
    cases.add("long rows", |s| {
        let x = s.floats(shape![5, 5003]);
        let steep = s.with_number(Mul, x, 300.0)?;
        Ok(vec![s.softmax(steep, -1)?, s.log_softmax(x, -1)?, s.standardize(x, 1, 1e-5)?])
    });
    cases.add("many updates of few rows", |s| {
        let (data, places) = (s.floats(shape![37, 24]), s.typed(DType::I64, shape![900], 37));
        let updates = s.floats(shape![900, 24]);
        let scattered =
            [None, Some(Max), Some(Add)].map(|op| s.scatter([data, places, updates], 0, false, op));
        scattered.into_iter().chain([s.gather(data, places, 0)]).collect()
    });
}

fn attention(cases: &mut Cases) {
    for (count, keys, width, value_width) in
        [(1, 700, 64, 64), (2, 300, 200, 130), (70, 90, 128, 100), (33, 40, 130, 256)]
    {
        cases.add(format!("attention of {count} to {keys}, {width} wide"), |s| {
            let (queries, mask) =
                (s.floats(shape![2, count, width]), s.floats(shape![count, keys]));
            let (keys, values) =
                (s.floats(shape![2, keys, width]), s.floats(shape![2, keys, value_width]));
            let steep = s.with_number(Mul, mask, 20.0)?;
            Ok(vec![s.attention(queries, keys, values, Some(steep))?])
        });
    }
}

fn elementwise(cases: &mut Cases) {
    cases.add("draws", |s| Ok(vec![s.uniform(shape![1001])?, s.normal(shape![3, 70])?]));
    cases.add("every half float, and every tie between two", |s| {
        let bits: Vec<u16> = (0..=u16::MAX).collect();
        let mut outputs = Vec::new();
        for (dtype, half_step) in [(DType::F16, 1.0 / 2048.0), (DType::BF16, 1.0 / 256.0)] {
            let x = s.given(
                Tensor::from_bytes(dtype, bytemuck::cast_slice(&bits), &[1 << 16])?,
                shape![1 << 16],
            );
            let wide = s.cast(x, DType::F32)?;
            for factor in [1.0, 1.0 + half_step, 1.5, 0.5] {
                let moved = s.with_number(Mul, wide, factor)?;
                let narrow = s.cast(moved, dtype)?;
                // The ratio is checked, since outputs are compared on the scale of their largest.
                let back = s.cast(narrow, DType::F32)?;
                outputs.extend([narrow, s.div(back, wide)?]);
            }
        }
        Ok(outputs)
    });
    cases.add("views that start between vectors", |s| {
        let (x, row) = (s.floats(shape![9, 24]), s.floats(shape![9, 1]));
        let mut outputs = Vec::new();
        for (start, length) in [(0, 16), (1, 16), (4, 18), (2, 8)] {
            let part = s.slice(x, 1, start, length)?;
            let (scaled, weight) = (s.mul(part, row)?, s.weight(&[length, 8]));
            let tall = s.concat(&[part, scaled, part], 0)?;
            outputs.extend([s.concat(&[row, scaled, part], 1)?, s.matmul(tall, weight)?]);
        }
        Ok(outputs)
    });
    for (rows, columns) in [(4100, 128), (4099, 129)] {
        cases.add(format!("every kind of instruction on {rows} x {columns} elements"), |s| {
            let [x, row, column, turned] =
                [[rows, columns], [1, columns], [rows, 1], [columns, rows]]
                    .map(|[rows, columns]| s.floats(shape![rows, columns]));
            let (counts, turned) =
                (s.typed(DType::I64, shape![rows, columns], 9), s.transpose(turned, &[1, 0])?);
            let (counts, scaled) = (s.cast(counts, DType::F32)?, s.mul(x, row)?);
            let (is_less, bent) = (s.less(scaled, column)?, s.tanh(turned)?);
            Ok(vec![s.select(is_less, bent, counts)?])
        });
    }
    cases.add("more small maps than a launch takes, each reading what others wrote", |s| {
        let mut outputs = vec![s.floats(shape![31, 31])];
        for last in 0..40 {
            outputs.push(s.expr(outputs[0] + outputs[last].transpose(&[1, 0]))?);
        }
        Ok(outputs)
    });
    cases.add("a chain that keeps many wide integers alive", |s| {
        let terms: Vec<Value> =
            (0..15).map(|_| s.typed(DType::I64, shape![700], 1 << 50)).collect();
        let sum = terms.iter().skip(1).try_fold(terms[0], |sum, &term| s.add(sum, term))?;
        Ok(vec![terms.iter().try_fold(sum, |product, &term| s.mul(product, term))?])
    });
}
