//! Each primitive at sizes on both sides of every vector, tile and block boundary.

use super::Cases;
use crate::graph::BinaryOp::*;
use crate::graph::{Op, ReduceOp, UnaryOp};
use crate::{DType, Dim, Tensor, shape};

const COMPUTED: [DType; 5] = [DType::Bool, DType::U8, DType::I32, DType::I64, DType::F32];

pub(super) fn add_all(cases: &mut Cases) {
    elementwise(cases);
    casts(cases);
    products(cases);
    reductions(cases);
    gathers(cases);
    scatters(cases);
    hoisting(cases);
}

fn elementwise(cases: &mut Cases) {
    use UnaryOp::*;
    let odd = [0.0, -0.0, 0.5, -1.5, 2.5, 1e-20, -80.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
    for length in [0, 1, 7, 256, 531] {
        cases.add(format!("unary ops of {length}"), |s| {
            let length = s.varying(length);
            let operands = [s.floats(&[length]), s.given(Tensor::new(&odd, &[10])?, shape![10])];
            let ops = [
                Neg, Abs, Relu, Floor, Round, Sqrt, Exp, Log, Log1p, Tanh, Sigmoid, Erf, Gelu, Sin,
                Cos, Elu,
            ];
            let pairs = ops.into_iter().flat_map(|op| operands.map(|x| (op, x)));
            pairs.map(|(op, x)| s.unary(op, x)).collect()
        });
    }
    let ops = [Max, Min, Equal, Less, LessEqual, Add, Sub, Mul, Div, Rem, Pow];
    for dtype in COMPUTED {
        cases.add(format!("binary ops of {dtype}"), |s| {
            let rows = s.varying(19);
            let (a, b) =
                (s.typed(dtype, shape![&rows, 1, 5], 200), s.typed(dtype, shape![3, 5], 4));
            let ops = if dtype == DType::Bool { &ops[..5] } else { &ops[..] };
            let mut outputs: Vec<_> = ops.iter().map(|&op| s.binary(op, a, b).unwrap()).collect();
            outputs.push(s.select(outputs[3], a, b)?);
            Ok(outputs)
        });
    }
    cases.add("binary ops of odd floats", |s| {
        let a = s.given(Tensor::new(&odd, &[10, 1])?, shape![10, 1]);
        let b = s.given(Tensor::new(&odd, &[10])?, shape![10]);
        ops.into_iter().map(|op| s.binary(op, a, b)).collect()
    });
    cases.add("a chain too long for one kernel, on threads", |s| {
        let rows = s.varying(301);
        let (mut x, bias) = (s.floats(shape![&rows, 67]), s.weight(&[67]));
        for _ in 0..9 {
            let shifted = s.add(x, bias)?;
            let bent = s.gelu_tanh(shifted)?;
            x = s.tanh(bent)?;
        }
        Ok(vec![x])
    });
    for (rank, count) in [(6, 22), (8, 17), (8, 40)] {
        cases.add(format!("a sum of {count} terms whose {rank} axes do not merge"), |s| {
            let term = |index: i64| {
                s.floats(&Vec::from_iter((0..rank).map(|axis| Dim::int(1 + (axis + index) % 2))))
            };
            let terms = Vec::from_iter((0..count).map(term));
            Ok(vec![terms[1..].iter().try_fold(terms[0], |sum, &term| s.add(sum, term))?])
        });
    }
    cases.add("sizes and positions", |s| {
        let length = s.varying(300);
        let x = s.floats(shape![&length]);
        Ok(vec![s.iota(&length * 2)?, s.size(&length + 1)?, s.mean(x, &[0])?, x])
    });
}

fn casts(cases: &mut Cases) {
    let all = || COMPUTED.into_iter().chain([DType::F16, DType::BF16, DType::F64]);
    for from in all() {
        cases.add(format!("casts from {from}"), |s| {
            let x = s.typed(from, shape![300], 1000);
            let wide = s.cast(x, from.computed_as())?;
            let large = if from.is_float() { s.with_number(Mul, wide, 300.0)? } else { wide };
            all().flat_map(|to| [(x, to), (large, to)]).map(|(x, to)| s.cast(x, to)).collect()
        });
    }
}

fn products(cases: &mut Cases) {
    let activations = [None, Some(UnaryOp::Relu), Some(UnaryOp::Tanh)];
    let widths = [1, 2, 9, 17, 24, 33, 41, 50, 64, 81, 100, 130];
    let small =
        [1, 2, 3, 4, 5, 6, 13].into_iter().flat_map(|m| widths.map(|n| (m, 1 + (m * n) % 23, n)));
    let edges = [
        (0, 4, 4),
        (3, 0, 5),
        (1, 0, 5),
        (3, 4, 0),
        (7, 1100, 21),
        (1, 700, 400),
        (200, 70, 90),
        (8, 520, 270),
    ];
    for (index, (m, k, n)) in small.chain(edges).enumerate() {
        cases.add(format!("{m} x {k} x {n}"), |s| {
            let rows = s.varying(m);
            let (x, bias) = (s.floats(shape![&rows, k]), s.weight(&[n]));
            let x = s.with_number(Mul, x, 1.0 / (k as f64 + 1.0).sqrt())?;
            let (by_columns, by_rows) = (s.weight(&[n, k]), s.weight(&[k, n]));
            let affine = s.linear(x, by_columns, Some(bias))?;
            let layer = activations[index % 3].map_or(Ok(affine), |op| s.unary(op, affine))?;
            Ok(vec![layer, s.matmul(x, by_rows)?])
        });
    }
    cases.add("products of activations", |s| {
        let (batch, length) = (s.varying(3), s.varying(21));
        let (q, k) =
            (s.floats(shape![&batch, 2, &length, 10]), s.floats(shape![&batch, &length, 1, 10]));
        let (k, row) = (s.transpose(k, &[0, 2, 3, 1])?, s.slice(q, 2, 4, 1)?);
        let (vector, strided) = (s.floats(shape![10]), s.slice(q, 3, 2, 5)?);
        let weight = s.weight(&[5, 7]);
        Ok(vec![
            s.matmul(q, k)?,
            s.matmul(row, k)?,
            s.matmul(q, vector)?,
            s.matmul(vector, k)?,
            s.matmul(strided, weight)?,
        ])
    });
}

fn reductions(cases: &mut Cases) {
    use ReduceOp::*;
    for (dtype, rows) in COMPUTED.map(|dtype| (dtype, 5)).into_iter().chain([(DType::F32, 600)]) {
        cases.add(format!("reductions of {rows} rows of {dtype}"), |s| {
            let rows = s.varying(rows);
            let x = s.typed(dtype, shape![&rows, 7, 75], 100);
            let ops =
                [Sum, Max, Min, ArgMax, ArgMin].into_iter().skip(usize::from(dtype == DType::Bool));
            let pairs = ops.flat_map(|op| [0, 1, 2].map(|axis| (op, axis)));
            pairs.map(|(op, axis)| s.reduce(op, x, &[axis], false)).collect()
        });
    }
    cases.add("reductions of nothing and of NaN", |s| {
        let none = s.varying(0);
        let empty = s.floats(shape![2, &none]);
        let x = s.given(Tensor::new(&[1.0, f32::NAN, 3.0, f32::NAN], &[4])?, shape![4]);
        Ok(vec![
            s.sum(empty, &[1])?,
            s.max(empty, &[1])?,
            s.sum(empty, &[0])?,
            s.max(x, &[0])?,
            s.argmax(x, 0)?,
        ])
    });
    cases.add("composites", |s| {
        let x = s.floats(shape![3, 4, 37]);
        Ok(vec![
            s.softmax(x, -1)?,
            s.softmax(x, 1)?,
            s.log_softmax(x, 0)?,
            s.standardize(x, 1, 1e-5)?,
            s.mean(x, &[0, 2])?,
        ])
    });
}

fn gathers(cases: &mut Cases) {
    for (dtype, index_type) in
        COMPUTED.into_iter().zip([DType::I32, DType::I64].into_iter().cycle())
    {
        cases.add(format!("gathers of {dtype}"), |s| {
            let rows = s.varying(4);
            let data = s.typed(dtype, shape![5, 6, 7], 100);
            let indices = s.typed(index_type, shape![&rows, 3, 2], 5);
            let whole = [0, 1, 2].map(|axis| s.gather(data, indices, axis));
            whole
                .into_iter()
                .chain([0, 1, 2].map(|axis| s.gather_elements(data, indices, axis)))
                .collect()
        });
    }
}

fn scatters(cases: &mut Cases) {
    for dtype in COMPUTED {
        cases.add(format!("scatters of {dtype}"), |s| {
            let rows = s.varying(9);
            let data = s.typed(dtype, shape![4, 5, 3], 100);
            let (whole, each) = (
                s.typed(DType::I64, shape![&rows], 5),
                s.typed(DType::I32, shape![4, &rows, 3], 5),
            );
            let (updates, mut outputs) = (s.typed(dtype, shape![4, &rows, 3], 100), Vec::new());
            for combine in [None, Some(Max), Some(if dtype == DType::Bool { Min } else { Add })] {
                outputs.push(s.scatter([data, whole, updates], 1, false, combine)?);
                outputs.push(s.scatter([data, each, updates], 1, true, combine)?);
            }
            Ok(outputs)
        });
    }
}

/// Values that the assign program derives, and variables with more than one use.
fn hoisting(cases: &mut Cases) {
    cases.add("derived and shared weights", |s| {
        let rows = s.varying(3);
        let (ids, table) = (s.typed(DType::I64, shape![&rows], 40), s.weight(&[40, 9]));
        let embedded = s.gather(table, ids, 0)?;
        let (low, high, scale) = (s.weight(&[9, 2]), s.weight(&[2, 9]), s.weight(&[9]));
        let (delta, scale) = (s.matmul(low, high)?, s.exp(scale)?);
        let reversed = Op::Slice { axis: 0, start: 8.into(), length: 9.into(), step: -1 };
        let (reversed, joined) = (s.apply(reversed, &[delta])?, s.concat(&[high, delta], 0)?);
        let scaled = s.mul(embedded, scale)?;
        let part = s.slice(table, 0, Dim::ONE, &rows)?;
        let (tied, derived) =
            (s.linear(scaled, table, None)?, s.linear(embedded, reversed, Some(scale))?);
        Ok(vec![tied, derived, s.linear(part, joined, None)?, scale, low])
    });
}
