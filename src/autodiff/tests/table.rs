//! The cases: each a function in our ops and, where candle can differentiate it, in candle's.

use super::{GradientCase, case, joined};
use crate::error::Result;
use crate::graph::recurrent::{Cell, RecurrentLayer};
use crate::graph::{BinaryOp, GraphBuilder as G, Op, ReduceOp, Value, Window, WindowAxis};
use crate::shape;
use crate::tensor::{DType, Dim, Tensor};
use candle_core::{Device, Module, ModuleT, Tensor as Candle};
use candle_nn::{RNN, VarBuilder, ops};

type CandleResult = candle_core::Result<Candle>;

pub(super) fn all() -> impl Iterator<Item = GradientCase> {
    let families =
        [unary, binary, products, convolutions, pools, moves, picks, norms, scans, cells];
    families.into_iter().flat_map(|family| family())
}

fn unary() -> Vec<GradientCase> {
    let on =
        |x, name, ours: fn(&mut G, Value) -> Result<Value>, theirs: fn(&Candle) -> CandleResult| {
            case(name, x, move |g, x| ours(g, x[0])).candle(move |x| theirs(&x[0]))
        };
    let (any, positive) = ("n3 7", "+: n3 7");
    let through =
        |name, dtype| case(name, any, move |g, x| g.expr(x[0].cast(dtype).cast(DType::F32) * x[0]));
    vec![
        on(any, "neg", G::neg, Candle::neg),
        on(any, "abs", G::abs, Candle::abs),
        on(any, "relu", G::relu, Candle::relu),
        on(any, "floor", G::floor, Candle::floor),
        on(any, "round", G::round, Candle::round),
        on(positive, "sqrt", G::sqrt, Candle::sqrt),
        on(any, "exp", G::exp, Candle::exp),
        on(positive, "log", G::log, Candle::log),
        on(positive, "log1p", G::log1p, |x| (x + 1.0)?.log()),
        on(any, "tanh", G::tanh, Candle::tanh),
        on(any, "sigmoid", G::sigmoid, ops::sigmoid),
        on(any, "erf", G::erf, Candle::erf),
        on(any, "gelu", G::gelu, Candle::gelu_erf),
        on(any, "sin", G::sin, Candle::sin),
        on(any, "cos", G::cos, Candle::cos),
        on(any, "gelu_tanh", G::gelu_tanh, Candle::gelu),
        on(any, "silu", G::silu, Candle::silu),
        on(any, "softplus", G::softplus, |x| (x.exp()? + 1.0)?.log()),
        on(any, "elu of 1", |g, x| g.elu(x, 1.0), |x| x.elu(1.0)),
        on(any, "elu", |g, x| g.elu(x, 0.7), |x| x.elu(0.7)),
        on(any, "leaky_relu", |g, x| g.leaky_relu(x, 0.2), |x| ops::leaky_relu(x, 0.2)),
        on(any, "cube", |g, x| g.expr(x.pow(3.0)), |x| x.powf(3.0)),
        on(any, "square", G::square, Candle::sqr),
        on(any, "clamp", |g, x| g.clamp(x, -1.0, 0.5), |x| x.clamp(-1.0, 0.5)),
        on(any, "sum_all", G::sum_all, Candle::sum_all),
        on(any, "mean_all", G::mean_all, Candle::mean_all),
        // Half precision holds the drawn values and their steps exactly.
        through("cast to f16", DType::F16).candle(|x| x[0].sqr()),
        through("cast to f64", DType::F64).candle(|x| x[0].sqr()),
        through("cast to i32", DType::I32),
        case("stop_gradient", any, |g, x| {
            let stopped = g.stop_gradient(x[0])?;
            g.mul(stopped, x[0])
        })
        .candle(|x| x[0].detach() * &x[0])
        .without_differences(),
    ]
}

fn binary() -> Vec<GradientCase> {
    type Theirs = fn(&Candle, &Candle) -> CandleResult;
    let ops: [(BinaryOp, Theirs); 6] = [
        (BinaryOp::Add, Candle::broadcast_add),
        (BinaryOp::Sub, Candle::broadcast_sub),
        (BinaryOp::Mul, Candle::broadcast_mul),
        (BinaryOp::Div, Candle::broadcast_div),
        (BinaryOp::Max, Candle::broadcast_maximum),
        (BinaryOp::Min, Candle::broadcast_minimum),
    ];
    let ours = |op, x| case(&format!("{op:?}"), x, move |g, x| g.binary(op, x[0], x[1]));
    let shapes = ["n3 4, +: n3 4", "n2 1 4, +: m3 1", "n3 4, +: 4", ", +: n3 4"];
    let each = |(op, theirs): (_, Theirs)| {
        shapes.map(|x| ours(op, x).candle(move |x| theirs(&x[0], &x[1])))
    };
    let others = [
        ours(BinaryOp::Pow, "+: n3 4, 4").candle(|x| x[0].broadcast_pow(&x[1])),
        ours(BinaryOp::Rem, "n3 4, +: n3 4"),
        case("select", "n3 4, 4, n3 1", |g, x| g.expr(x[0].less(x[1]).select(x[0], x[2]))).candle(
            |x| x[0].broadcast_lt(&x[1])?.where_cond(&x[0], &x[2].broadcast_as(x[0].shape())?),
        ),
    ];
    ops.into_iter().flat_map(each).chain(others).collect()
}

fn products() -> Vec<GradientCase> {
    let matmul = |x| case("matmul", x, |g, x| g.matmul(x[0], x[1]));
    let matrices = [
        "n3 4, 4 5",
        "3 k4, k4 m2",
        "n2 m3 4, 4 5",
        "n2 3 4, n2 4 5",
        "3 4, n2 4 5",
        "n2 1 3 4, m3 4 2",
    ];
    let matrices = matrices.map(|x| matmul(x).candle(|x| x[0].broadcast_matmul(&x[1])));
    let others = [
        matmul("k4, k4").candle(|x| (&x[0] * &x[1])?.sum_all()),
        matmul("n2 3 4, 4").candle(|x| x[0].broadcast_matmul(&x[1].unsqueeze(1)?)),
        matmul("4, n2 4 3").candle(|x| x[0].unsqueeze(0)?.broadcast_matmul(&x[1])),
        case("linear", "n2 m3 9, 17 9, 17", |g, x| g.linear(x[0], x[1], Some(x[2])))
            .candle(|x| candle_nn::Linear::new(x[1].clone(), Some(x[2].clone())).forward(&x[0])),
        case("transposed factors", "n2 4 m3, n2 5 4", |g, x| {
            let (a, b) = (g.transpose(x[0], &[0, 2, 1])?, g.transpose(x[1], &[0, 2, 1])?);
            g.matmul(a, b)
        })
        .candle(|x| x[0].t()?.matmul(&x[1].t()?)),
        case("one factor twice", "m3 4", |g, x| g.linear(x[0], x[0], None))
            .candle(|x| x[0].matmul(&x[0].t()?)),
        attention("n2 2 q3 4, n2 2 k4 4, n2 2 k4 3"),
        attention("n2 2 q3 4, n2 1 k4 4, n2 1 k4 3, q3 k4"),
    ];
    matrices.into_iter().chain(others).collect()
}

/// Candle's fused attention has no gradient, so it gets the definition.
fn attention(x: &'static str) -> GradientCase {
    case("attention", x, |g, x| g.attention(x[0], x[1], x[2], x.get(3).copied())).candle(|x| {
        let scores = (x[0].broadcast_matmul(&x[1].t()?)? / 2.0)?;
        let scores = x.get(3).map_or(Ok(scores.clone()), |mask| scores.broadcast_add(mask))?;
        ops::softmax(&scores, 3)?.broadcast_matmul(&x[2])
    })
}

/// Each axis has a stride, a dilation, and the padding before and after.
fn strides(axes: &[[usize; 4]]) -> Vec<WindowAxis> {
    let stride = |&[step, dilation, before, after]: &[usize; 4]| WindowAxis {
        step,
        dilation,
        padding: [before.into(), after.into()],
    };
    axes.iter().map(stride).collect()
}

fn convolutions() -> Vec<GradientCase> {
    let ours = |x, axes: &'static [[usize; 4]], groups| {
        case(&format!("conv {axes:?}"), x, move |g, x| {
            g.apply(Op::Conv { strides: strides(axes), groups }, x)
        })
    };
    // Candle has one step and dilation for both axes. Its gradients are wrong for `conv1d`, and for
    // `conv2d` unless the windows leave as much of the width as of the height. So it gets planes,
    // cut to what the windows cover.
    let both = |x, axes: &'static [[usize; 4]], groups| {
        ours(x, axes, groups).candle(move |x| {
            let (mut input, mut weight) = (x[0].clone(), x[1].clone());
            for (axis, &[step, dilation, before, after]) in (2..).zip(axes) {
                input = input.pad_with_zeros(axis, before, after)?;
                let (length, span) = (input.dim(axis)?, (weight.dim(axis)? - 1) * dilation + 1);
                input = input.narrow(axis, 0, length - (length - span) % step)?.contiguous()?;
            }
            if axes.len() == 1 {
                (input, weight) = (input.unsqueeze(2)?, weight.unsqueeze(2)?);
            }
            input.conv2d(&weight, 0, axes[0][0], axes[0][1], groups)
        })
    };
    vec![
        both("n2 2 w6, 3 2 3", &[[1, 1, 0, 0]], 1),
        both("n2 2 w7, 3 2 3", &[[2, 1, 2, 1]], 1),
        both("n2 4 w9, 6 2 3", &[[3, 2, 0, 1]], 2),
        both("n2 2 w9, 2 2 2", &[[4, 1, 0, 0]], 1),
        both("n2 2 w8, 2 2 3", &[[2, 2, 1, 0]], 1),
        both("n2 2 w3, 2 2 2", &[[2, 1, 3, 4]], 1),
        both("n2 2 h4 w5, 3 2 3 2", &[[1, 1, 1, 1], [1, 1, 0, 2]], 1),
        both("n2 2 h6 w4, 3 2 3 3", &[[2, 1, 0, 0], [2, 1, 1, 1]], 1),
        both("n2 2 h5 w6, 2 2 2 3", &[[1, 2, 1, 0], [1, 2, 0, 1]], 1),
        both("n2 4 h3 w5, 6 2 2 2", &[[2, 1, 1, 0], [2, 1, 0, 1]], 2),
        both("n2 3 h4 w4, 3 1 3 3", &[[1, 1, 1, 1], [1, 1, 1, 1]], 3),
        both("n2 2 h4 w6, 4 1 3 3", &[[2, 1, 1, 1], [2, 1, 1, 1]], 2),
        both("n2 3 h4 w4, 5 3 1 1", &[[2, 1, 0, 0], [2, 1, 0, 0]], 1),
        both("n2 2 h6 w7, 2 2 4 5", &[[2, 1, 1, 1], [2, 1, 2, 2]], 1),
        both("n1 2 h8 w9, 2 2 7 7", &[[2, 1, 3, 3], [2, 1, 3, 3]], 1),
        both("n2 2 h7 w9, 2 2 5 2", &[[3, 1, 2, 2], [3, 1, 1, 4]], 1),
        both("n2 3 h3 w5, 2 3 1 1", &[[1, 1, 0, 0], [1, 1, 0, 0]], 1),
        ours("n2 2 h7 w6, 4 1 2 3", &[[3, 2, 0, 1], [2, 1, 2, 0]], 2),
        ours("n2 2 d3 h3 w4, 2 2 2 1 3", &[[1, 1, 1, 0], [2, 1, 0, 0], [2, 1, 1, 1]], 1),
        case("conv with a bias", "n2 2 h4 w4, 3 2 3 3, 3", |g, x| {
            g.conv(x[0], x[1], Some(x[2]), &Window::new().padding(&[1]))
        })
        .candle(|x| x[0].conv2d(&x[1], 1, 1, 1, 1)?.broadcast_add(&x[2].reshape((3, 1, 1))?)),
        case("conv_transpose", "n2 2 h3 w3, 2 3 3 3", |g, x| {
            g.conv_transpose(x[0], x[1], &strides(&[[2, 1, 1, 1]; 2]), 1)
        })
        .candle(|x| x[0].conv_transpose2d(&x[1], 1, 0, 2, 1)),
    ]
}

/// Candle has gradients only for windows that tile the input, and that of its max pool is too small
/// by the size of the window.
fn pools() -> Vec<GradientCase> {
    let both = |x, kernel: &'static [usize], axes: &'static [[usize; 4]]| {
        [ReduceOp::Sum, ReduceOp::Max].map(|op| {
            case(&format!("{op:?} pool {kernel:?} {axes:?}"), x, move |g, x| {
                let kernel = kernel.iter().map(|&length| length.into()).collect();
                g.apply(Op::Pool { op, kernel, strides: strides(axes) }, x)
            })
        })
    };
    let pairs = [
        both("n2 2 w7", &[3], &[[1, 1, 0, 0]]),
        both("n2 2 w9", &[2], &[[3, 2, 1, 0]]),
        both("n2 2 h4 w5", &[2, 2], &[[2, 1, 0, 0], [2, 1, 0, 0]]),
        both("n2 2 h5 w6", &[3, 3], &[[2, 1, 1, 1], [2, 1, 1, 1]]),
        both("n2 2 h6 w5", &[2, 3], &[[1, 2, 0, 1], [3, 1, 2, 0]]),
        both("n2 1 d3 h3 w4", &[2, 1, 2], &[[1, 1, 0, 1], [2, 1, 0, 0], [2, 1, 1, 0]]),
    ];
    let tiled = case("average_pool", "n2 c2 4 6", |g, x| {
        g.average_pool(x[0], &[2, 3], &Window::new().stride(&[2, 3]))
    });
    pairs.into_iter().flatten().chain([tiled.candle(|x| x[0].avg_pool2d((2, 3)))]).collect()
}

fn moves() -> Vec<GradientCase> {
    let x = "n2 m3 4";
    vec![
        case("sum", x, |g, x| g.sum(x[0], &[1])).candle(|x| x[0].sum(1)),
        case("sum apart", x, |g, x| g.sum(x[0], &[0, 2])).candle(|x| x[0].sum((0, 2))),
        case("mean", x, |g, x| g.mean(x[0], &[0, 1])).candle(|x| x[0].mean((0, 1))),
        case("max", x, |g, x| g.max(x[0], &[-1])).candle(|x| x[0].max(2)),
        case("max apart", x, |g, x| g.max(x[0], &[0, 2])).candle(|x| x[0].max(2)?.max(0)),
        case("min", x, |g, x| g.min(x[0], &[1])).candle(|x| x[0].min(1)),
        case("reshape", x, |g, x| {
            let shape = g.shape(x[0])?;
            g.reshape(x[0], shape![2, &shape[1], &shape[0], 2])
        })
        .candle(|x| x[0].flatten_all()),
        case("transpose", x, |g, x| g.transpose(x[0], &[1, 2, 0]))
            .candle(|x| x[0].permute((1, 2, 0))),
        case("broadcast", "n2 1 m3 1", |g, x| {
            let shape = g.shape(x[0])?;
            g.broadcast(x[0], shape![&shape[2], &shape[0], 2, &shape[2], 1])
        })
        .candle(|x| x[0].broadcast_as((x[0].dim(2)?, x[0].dim(0)?, 2, x[0].dim(2)?, 1))),
        case("concat", "n2 m3, n2 2, n2 k1", |g, x| g.concat(&[x[0], x[1], x[0], x[2]], 1))
            .candle(|x| Candle::cat(&[&x[0], &x[1], &x[0], &x[2]], 1)),
        case("concat rows", "n2 3, 2 3", |g, x| g.concat(x, 0)).candle(|x| Candle::cat(x, 0)),
    ]
}

/// Every `step`th element of axis 1, but for the one at which it starts.
fn stepped(step: i64) -> GradientCase {
    let stride = step.unsigned_abs() as usize;
    case(&format!("slice by {step}"), "n2 m8 2", move |g, x| {
        let whole = g.shape(x[0])?.swap_remove(1);
        let start = if step < 0 { &whole - 2 } else { Dim::ONE };
        g.apply(Op::Slice { axis: 1, start, length: (whole - 2).floor_div(stride) + 1, step }, x)
    })
    .candle(move |x| {
        let mut indices: Vec<u32> = (0..x[0].dim(1)? as u32).collect();
        if step < 0 {
            indices.reverse();
        }
        let indices: Vec<u32> = indices.into_iter().skip(1).step_by(stride).collect();
        x[0].index_select(&Candle::new(indices, &Device::Cpu)?, 1)
    })
}

fn picks() -> Vec<GradientCase> {
    let add = Some(BinaryOp::Add);
    let distinct = |g: &mut G, shape: &[usize]| g.constant(Tensor::new(&[3i64, -4, 1], shape)?);
    let cases = [
        case("slice", "n2 m5 2", |g, x| g.slice(x[0], 1, 1, &g.shape(x[0])?[1] - 3))
            .candle(|x| x[0].narrow(1, 1, x[0].dim(1)? - 3)),
        case("empty slice", "n2 3", |g, x| {
            let nothing = g.slice(x[0], 1, 2, 0)?;
            g.concat(&[nothing, x[0]], 1)
        }),
        case("embedding", "4 3, 4: n2 m5", |g, x| g.gather(x[0], x[1], 0))
            .candle(|x| x[0].index_select(&x[1].flatten_all()?, 0)),
        case("gather", "n2 3 2, 3: m7", |g, x| g.gather(x[0], x[1], 1))
            .candle(|x| x[0].index_select(&x[1], 1)),
        case("gather from the end", "n2 m3, 3: k5", |g, x| g.expr(x[0].gather(x[1] - 3, 1))),
        case("gather_elements", "n2 3, 3: n2 m5", |g, x| g.gather_elements(x[0], x[1], 1))
            .candle(|x| x[0].gather(&x[1], 1)),
        case("gather_elements", "3 4, 3: m5 2", |g, x| g.gather_elements(x[0], x[1], 0))
            .candle(|x| x[0].narrow(1, 0, 2)?.contiguous()?.gather(&x[1], 0)),
        case("add slices", "n2 3 2, 3: m5, n2 m5 2", move |g, x| {
            g.scatter([x[0], x[1], x[2]], 1, false, add)
        })
        .candle(|x| x[0].index_add(&x[1], &x[2], 1)),
        // Candle's gradients for the data of `scatter` and of `scatter_add` have changed places.
        case("add elements", "n2 3, 3: n2 m5, n2 m5", move |g, x| {
            g.scatter([x[0], x[1], x[2]], 1, true, add)
        }),
        case("put slices", "n2 4, n2 3", move |g, x| {
            let indices = distinct(g, &[3])?;
            g.scatter([x[0], indices, x[1]], 1, false, None)
        }),
        case("put elements", "4 m2, 3 m2", move |g, x| {
            let column = distinct(g, &[3, 1])?;
            let indices = g.broadcast(column, &g.shape(x[1])?)?;
            g.scatter([x[0], indices, x[1]], 0, true, None)
        }),
    ];
    let combining = [BinaryOp::Mul, BinaryOp::Max, BinaryOp::Min].map(|op| {
        case("combine elements", "n2 3, 3: n2 m3, n2 m3", move |g, x| {
            g.scatter([x[0], x[1], x[2]], 1, true, Some(op))
        })
    });
    cases.into_iter().chain(combining).chain([2, 3, -1, -2, -3].map(stepped)).collect()
}

fn norms() -> Vec<GradientCase> {
    let along = |axis: usize| {
        let (x, signed) = ("m3 n2 k5", axis as isize);
        [
            case(&format!("softmax {axis}"), x, move |g, x| g.softmax(x[0], signed))
                .candle(move |x| ops::softmax(&x[0], axis)),
            case(&format!("log_softmax {axis}"), x, move |g, x| g.log_softmax(x[0], signed))
                .candle(move |x| ops::log_softmax(&x[0], axis)),
            // Candle's fused layer norm has no gradient.
            case(&format!("normalize {axis}"), x, move |g, x| g.standardize(x[0], signed, 0.01))
                .candle(move |x| {
                    let lines = x[0].flatten_from(axis)?;
                    let ones = lines.ones_like()?;
                    ops::layer_norm_slow(&lines, &ones, &ones, 0.01)
                }),
        ]
    };
    let batch_norm = |x, training: bool| {
        let statistics = [[0.5f32, -1.0, 0.25], [2.0, 0.5, 1.0]];
        case(&format!("batch norm, training: {training},"), x, move |g, x| {
            let mean = g.variable("mean", Tensor::new(&statistics[0], &[3])?)?;
            let variance = g.variable("variance", Tensor::new(&statistics[1], &[3])?)?;
            match training {
                true => g.batch_norm_in_training([x[0], x[1], x[2], mean, variance], 0.01, 0.1),
                false => g.batch_norm(x[0], [x[1], x[2]], [mean, variance], 0.01),
            }
        })
        .candle(move |x| {
            let [mean, variance] =
                statistics.map(|row| Candle::new(&row, &Device::Cpu)?.to_dtype(x[0].dtype()));
            let (weight, bias) = (x[1].clone(), x[2].clone());
            let norm = candle_nn::BatchNorm::new(3, mean?, variance?, weight, bias, 0.01)?;
            norm.forward_t(&x[0], training)
        })
    };
    let modes = |x| [batch_norm(x, true), batch_norm(x, false)];
    let batch_norms = ["m5 3, 3, 3", "n2 3 h2 w3, 3, 3"].into_iter().flat_map(modes);
    (0..3).flat_map(along).chain(batch_norms).collect()
}

fn scans() -> Vec<GradientCase> {
    type Body = fn(&mut G, &[Value], Value, &[Value]) -> Result<(Vec<Value>, Vec<Value>)>;
    // The operands are a sequence, two first carries and a weight.
    let bodies: [(&str, Body); 7] = [
        ("a weight in the body", |g, x, item, carries| {
            let product = g.matmul(carries[0], x[3])?;
            let (sum, total) = (g.add(product, item)?, g.add(carries[1], carries[0])?);
            let next = g.sin(sum)?;
            let small = g.with_number(BinaryOp::Mul, next, 0.3)?;
            Ok((vec![small, total], vec![next, product]))
        }),
        ("an unread carry", |g, _, item, carries| {
            let next = g.add(carries[0], item)?;
            Ok((vec![next, g.sin(next)?], Vec::new()))
        }),
        ("carries that swap", |g, _, item, carries| {
            Ok((vec![carries[1], carries[0]], vec![g.mul(item, carries[0])?]))
        }),
        ("a carry that stays", |g, _, item, carries| {
            Ok((vec![carries[0], g.expr(item * carries[0] + carries[1])?], vec![carries[1], item]))
        }),
        ("results from outside", |g, x, item, carries| {
            Ok((vec![x[2], item], vec![g.mul(carries[0], carries[1])?, x[3]]))
        }),
        ("one value in every place", |g, x, item, carries| {
            let (sum, outer) = (g.add(carries[0], item)?, g.tanh(x[1])?);
            let next = g.mul(sum, outer)?;
            Ok((vec![next, next], vec![next, next]))
        }),
        ("an unread sequence", |g, _, _, carries| {
            Ok((vec![g.sin(carries[1])?, g.softmax(carries[0], -1)?], vec![carries[0]]))
        }),
    ];
    let mut cases = Vec::new();
    for (name, body) in bodies {
        for (reverse, reads_all) in [(false, true), (true, true), (false, false), (true, false)] {
            let name = format!("scan with {name}, reverse: {reverse}, all read: {reads_all},");
            cases.push(case(&name, "t3 n2 3, n2 3, n2 3, 3 3", move |g, x| {
                let iteration =
                    |g: &mut G, items: &[Value], carries: &[Value]| body(g, x, items[0], carries);
                let (last, stacked) = g.scan(&x[..1], &x[1..3], reverse, iteration)?;
                let results = [last, stacked].concat();
                joined(g, if reads_all { &results } else { &results[results.len() - 1..] })
            }));
        }
    }
    cases
}

/// The operands are the input, two weights, two biases, the first state and maybe the lengths.
fn recurrent(name: &str, x: &'static str, cell: Cell, reverse: bool) -> GradientCase {
    case(name, x, move |g, x| {
        let (input_bias, hidden_bias) = (Some(x[3]), Some(x[4]));
        let layer = RecurrentLayer {
            cell,
            input_weight: x[1],
            hidden_weight: x[2],
            input_bias,
            hidden_bias,
            reverse,
        };
        let (state, lengths) = x[5..].split_at(1 + usize::from(matches!(cell, Cell::Lstm { .. })));
        let (all, last) = layer.run(g, x[0], state, lengths.first().copied())?;
        joined(g, &[&[all], &last[..]].concat())
    })
}

fn cells() -> Vec<GradientCase> {
    fn weights(x: &[Candle]) -> VarBuilder<'static> {
        let names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"].map(String::from);
        let named = names.into_iter().zip(x[1..].iter().cloned()).collect();
        VarBuilder::from_tensors(named, x[0].dtype(), &Device::Cpu)
    }
    let lstm = Cell::Lstm { order: [0, 1, 2, 3], peepholes: None };
    let gru = |resets_after_product| Cell::Gru { order: [0, 1, 2], resets_after_product };
    let for_gru = "t3 n2 3, 6 3, 6 2, 6, 6, n2 2";
    vec![
        recurrent("LSTM", "t3 n2 3, 8 3, 8 2, 8, 8, n2 2, n2 2", lstm, false).candle(|x| {
            let layer = candle_nn::lstm(3, 2, Default::default(), weights(x))?;
            let first = candle_nn::rnn::LSTMState::new(x[5].clone(), x[6].clone());
            let states = layer.seq_init(&x[0].transpose(0, 1)?, &first)?;
            let (all, last) = (states.iter().map(|state| state.h()), states.last().unwrap());
            Candle::cat(&all.chain([last.h(), last.c()]).collect::<Vec<_>>(), 0)
        }),
        recurrent("GRU", for_gru, gru(true), false).candle(|x| {
            let layer = candle_nn::gru(3, 2, Default::default(), weights(x))?;
            let first = candle_nn::rnn::GRUState { h: x[5].clone() };
            let states = layer.seq_init(&x[0].transpose(0, 1)?, &first)?;
            let all = states.iter().chain(states.last()).map(|state| state.h());
            Candle::cat(&all.collect::<Vec<_>>(), 0)
        }),
        recurrent("reverse LSTM", "t3 n2 3, 8 3, 8 2, 8, 8, n2 2, n2 2, 4: n2", lstm, true),
        recurrent("reverse GRU that resets first", for_gru, gru(false), true),
    ]
}
