//! Each primitive in ONNX's ops.

use super::writer::NodeWriter;
use super::writer::attribute::{float, int, ints, text};
use crate::error::{Result, error};
use crate::graph::{BinaryOp, Composite, Node, Op, ReduceOp, Type, UnaryOp, WindowAxis};
use crate::onnx::proto::{self, mark};
use crate::onnx::tensors;
use crate::tensor::{DType, Dim, element_count};

/// Writes a node's ONNX form, and gives the name of its value.
pub(super) fn export(
    w: &mut NodeWriter,
    node: &Node,
    x: &[&str],
    types: &[&Type],
) -> Result<String> {
    let (shape, axis) = (&node.ty.shape, |axis: &usize| int("axis", *axis as i64));
    Ok(match &node.op {
        Op::Constant(tensor) => w.constant(tensor),
        Op::Size(dim) => scalar_size(w, dim),
        Op::Iota(length) => {
            let [start, end, step] = [&Dim::ZERO, length, &Dim::ONE].map(|dim| scalar_size(w, dim));
            w.emit("Range", &[&start, &end, &step], Vec::new())
        }
        Op::Random { .. } => {
            let like = filled(w, 0.0, shape)?;
            w.emit("RandomUniformLike", &[&like], vec![float("low", f32::MIN_POSITIVE)])
        }
        Op::Assume(_) | Op::BatchNormInTraining | Op::MaxPoolGradient { .. } => x[0].into(),
        Op::StopGradient => w.emit_marked("Identity", x, mark::STOP_GRADIENT),
        Op::Dropout(probability) => {
            let ratio = w.scalar(probability.get())?;
            w.emit("Dropout", &[x[0], &ratio], Vec::new())
        }
        Op::SelectByMode => {
            let is_training = w.scalar(false)?;
            w.emit_marked("Where", &[&is_training, x[1], x[0]], mark::BY_MODE)
        }
        Op::AssertZero(_) => w.emit("Gather", x, Vec::new()),
        Op::Unary(UnaryOp::Log1p) => {
            let one = w.scalar(1f32)?;
            let sum = w.emit("Add", &[x[0], &one], Vec::new());
            w.emit("Log", &[&sum], Vec::new())
        }
        Op::Unary(op) => w.emit(&format!("{op:?}"), x, Vec::new()),
        Op::Binary(op) => binary(w, *op, x, types[0].dtype),
        Op::Select => widened_to_i32(w, &x[1..], node.ty.dtype, node.ty.dtype, |w, y| {
            w.emit("Where", &[x[0], y[0], y[1]], Vec::new())
        }),
        Op::Cast(dtype) => cast(w, x[0], *dtype),
        Op::Reduce { op, axis: along } => {
            widened_to_i32(w, x, types[0].dtype, node.ty.dtype, |w, x| match op.gives_index() {
                true => w.emit(&format!("{op:?}"), x, vec![axis(along)]),
                false => {
                    let axes = w.dim(*along);
                    w.emit(&format!("Reduce{op:?}"), &[x[0], &axes], Vec::new())
                }
            })
        }
        Op::MatMul => w.emit("MatMul", x, Vec::new()),
        Op::Conv { strides, groups } => {
            w.emit("Conv", x, [window(strides)?, vec![int("group", *groups as i64)]].concat())
        }
        Op::Pool { op, kernel, strides } => pool(w, *op, kernel, strides, x[0])?,
        Op::Reshape(_) | Op::Broadcast(_) => {
            let lengths = w.dims(shape);
            match node.op {
                Op::Reshape(_) => w.emit("Reshape", &[x[0], &lengths], vec![int("allowzero", 1)]),
                _ => w.emit("Expand", &[x[0], &lengths], Vec::new()),
            }
        }
        Op::Transpose(order) => w.emit(
            "Transpose",
            x,
            vec![ints("perm", order.iter().map(|&axis| axis as i64).collect())],
        ),
        Op::Slice { axis, start, length, step } => {
            // With a negative step the end is counted from the back, since -1 would mean the last
            // element.
            let back = if *step < 0 { &types[0].shape[*axis] } else { &Dim::ZERO };
            let end = start + length * Dim::int(*step) - back;
            let [start, end, axis, step] =
                [start.clone(), end, (*axis).into(), Dim::int(*step)].map(|dim| w.dim(dim));
            w.emit("Slice", &[x[0], &start, &end, &axis, &step], Vec::new())
        }
        Op::Concat { axis: along } => w.emit("Concat", x, vec![axis(along)]),
        Op::Gather { axis: along } => w.emit("Gather", x, vec![axis(along)]),
        Op::GatherElements { axis: along } => w.emit("GatherElements", x, vec![axis(along)]),
        Op::Scatter { axis: along, per_element: true, combine } => {
            let reduction = combine.map_or("none".into(), |op| format!("{op:?}").to_lowercase());
            w.emit("ScatterElements", x, vec![axis(along), text("reduction", &reduction)])
        }
        Op::Composite(Composite::Normalize { epsilon }) => {
            let scale = filled(w, 1.0, &shape[shape.len() - 1..])?;
            w.emit("LayerNormalization", &[x[1], &scale], vec![float("epsilon", epsilon.get())])
        }
        Op::Composite(kind @ (Composite::Softmax | Composite::LogSoftmax)) => {
            w.emit(&format!("{kind:?}"), &x[1..], Vec::new())
        }
        Op::BatchNorm { epsilon, momentum } => {
            let attributes =
                vec![float("epsilon", epsilon.get()), float("momentum", 1.0 - momentum.get())];
            w.emit("BatchNormalization", &x[1..], attributes)
        }
        op => return Err(error!(Unsupported, "{op} cannot be exported")),
    })
}

fn cast(w: &mut NodeWriter, x: &str, to: DType) -> String {
    w.emit("Cast", &[x], vec![int("to", tensors::code(to).into())])
}

fn scalar_size(w: &mut NodeWriter, dim: &Dim) -> String {
    let vector = w.dim(dim);
    w.emit("Squeeze", &[&vector], Vec::new())
}

fn filled(w: &mut NodeWriter, value: f32, shape: &[Dim]) -> Result<String> {
    let (value, shape) = (w.scalar(value)?, w.dims(shape));
    Ok(w.emit("Expand", &[&value, &shape], Vec::new()))
}

/// Runtimes lack most ops for bools and bytes, so those are computed as `i32`.
fn widened_to_i32(
    w: &mut NodeWriter,
    x: &[&str],
    given: DType,
    result: DType,
    op: impl FnOnce(&mut NodeWriter, &[&str]) -> String,
) -> String {
    if given.size() > 1 {
        return op(w, x);
    }
    let wide: Vec<String> = x.iter().map(|x| cast(w, x, DType::I32)).collect();
    let y = op(w, &wide.iter().map(String::as_str).collect::<Vec<_>>());
    cast(w, &y, result)
}

fn binary(w: &mut NodeWriter, op: BinaryOp, x: &[&str], dtype: DType) -> String {
    widened_to_i32(w, x, dtype, if op.compares() { DType::Bool } else { dtype }, |w, x| match op {
        BinaryOp::Rem => w.emit("Mod", x, vec![int("fmod", 1)]),
        BinaryOp::LessEqual => w.emit("LessOrEqual", x, Vec::new()),
        _ => w.emit(&format!("{op:?}"), x, Vec::new()),
    })
}

fn fixed<'a>(dims: impl Iterator<Item = &'a Dim>) -> Result<Vec<i64>> {
    dims.map(|dim| {
        dim.fixed().ok_or_else(|| error!(Unsupported, "in ONNX a window cannot depend on {dim}"))
    })
    .collect()
}

fn window(strides: &[WindowAxis]) -> Result<Vec<proto::Attribute>> {
    let list =
        |part: fn(&WindowAxis) -> usize| strides.iter().map(|stride| part(stride) as i64).collect();
    let pads =
        fixed((0..2).flat_map(|side| strides.iter().map(move |stride| &stride.padding[side])))?;
    Ok(vec![
        ints("strides", list(|stride| stride.step)),
        ints("dilations", list(|stride| stride.dilation)),
        ints("pads", pads),
    ])
}

fn pool(
    w: &mut NodeWriter,
    op: ReduceOp,
    kernel: &[Dim],
    strides: &[WindowAxis],
    x: &str,
) -> Result<String> {
    let attributes = [window(strides)?, vec![ints("kernel_shape", fixed(kernel.iter())?)]].concat();
    if op == ReduceOp::Max {
        return Ok(w.emit("MaxPool", &[x], attributes));
    }
    let means =
        w.emit("AveragePool", &[x], [attributes, vec![int("count_include_pad", 1)]].concat());
    let count = w.scalar(element_count(kernel).fixed().unwrap_or(1) as f32)?;
    Ok(w.emit("Mul", &[&means, &count], Vec::new()))
}
