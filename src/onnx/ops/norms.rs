//! Normalisation. Statistics are always taken in `f32`, whatever `stash_type` says.

use super::Handler::{Many, One};
use super::{NodeContext, OnnxValue, OpTable, float64, tensors};
use crate::error::{Result, ensure};
use crate::graph::{ReduceOp, Value, Window};
use crate::tensor::{DType, Dim, element_count};

pub(super) const OPS: OpTable = &[
    ("BatchNormalization", One(batch_norm)),
    ("GroupNormalization", One(|c| group_norm(c, Some(c.count("num_groups", 0)?)))),
    ("InstanceNormalization", One(|c| group_norm(c, None))),
    ("LRN", One(local_response_norm)),
    ("LayerNormalization", Many(layer_norm)),
    ("LpNormalization", One(lp_norm)),
    ("RMSNormalization", One(rms_norm)),
];

fn epsilon(c: &NodeContext) -> f32 {
    c.ignore_attributes(&["stash_type"]);
    c.float("epsilon", 1e-5)
}

/// Lists the attribute `axis` and all later axes.
fn trailing_axes(c: &NodeContext, x: Value) -> Result<Vec<isize>> {
    Ok((c.axis_of(x, -1)? as isize..c.rank(x)? as isize).collect())
}

fn batch_norm(c: &mut NodeContext) -> Result<Value> {
    let is_training =
        c.flag("training_mode", false) || (c.opset() < 14 && c.node.outputs.len() > 1);
    ensure!(!is_training, Unsupported, "it is in training mode; call `.eval()` before the export");
    let (x, epsilon) = (c.arg(0)?, epsilon(c));
    let (mut operands, momentum) =
        ([x, c.arg(1)?, c.arg(2)?, c.arg(3)?, c.arg(4)?], c.float("momentum", 0.9));
    let shape = c.shape(x)?;
    // Before opset 9, each element of a sample may have statistics of its own.
    if c.opset() < 9 && !c.flag("spatial", true) {
        let features = element_count(&shape[c.axis(1, shape.len())?..]);
        operands[0] = c.reshape(x, &[shape[0].clone(), features.clone()])?;
        for operand in &mut operands[1..] {
            *operand = c.reshape(*operand, std::slice::from_ref(&features))?;
        }
    }
    if c.type_in_file(0)? == DType::F64 {
        operands[1] = float64::checked_norm_weight(c, operands, epsilon)?;
    }
    let normalized = c.batch_norm_with_momentum(operands, epsilon, 1.0 - momentum)?;
    c.reshape(normalized, &shape)
}

/// Without a number of groups, each channel is a group, which is instance norm.
fn group_norm(c: &mut NodeContext, groups: Option<usize>) -> Result<Value> {
    let (x, epsilon) = (c.arg(0)?, epsilon(c));
    let shape = c.shape(x)?;
    let channels = &shape[c.axis(1, shape.len())?];
    let groups = groups.map_or(channels.clone(), Dim::from);
    let members = channels.floor_div(&groups);
    let grouped =
        c.reshape(x, &[shape[0].clone(), groups.clone(), &members * element_count(&shape[2..])])?;
    let normalized = c.expr(grouped.standardize(2, epsilon).reshape(&shape))?;
    let mut affine = [c.arg(1)?, c.arg(2)?];
    // Before opset 21 the weight and bias have one value per group.
    for values in &mut affine {
        if c.shape(*values)? != [channels.clone()] {
            *values = c.expr(values.unsqueeze(1).broadcast(&[groups.clone(), members.clone()]))?;
        }
    }
    let scale = c.per_channel(affine[0], x)?;
    let scaled = c.mul(normalized, scale)?;
    c.add_to_channels(scaled, Some(affine[1]))
}

fn layer_norm(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    let (x, weight, epsilon) = (c.arg(0)?, c.arg(1)?, epsilon(c));
    let axes = trailing_axes(c, x)?;
    let scaled = c.expr(x.standardize(axes[0], epsilon) * weight)?;
    let y = c.optional(2)?.map_or(Ok(scaled), |bias| c.add(scaled, bias))?;
    if c.node.outputs.len() == 1 {
        return Ok(tensors([y]));
    }
    let mean = c.reduce_mean(x, &axes, true)?;
    let centred = c.sub(x, mean)?;
    let (one, std_dev) = (c.scalar_like(x, 1.0)?, c.root_mean_square(centred, &axes, epsilon)?);
    Ok(tensors([y, mean, c.div(one, std_dev)?]))
}

fn rms_norm(c: &mut NodeContext) -> Result<Value> {
    let (x, weight, epsilon) = (c.arg(0)?, c.arg(1)?, epsilon(c));
    let axes = trailing_axes(c, x)?;
    let root = c.root_mean_square(x, &axes, epsilon)?;
    c.expr(x / root * weight)
}

fn lp_norm(c: &mut NodeContext) -> Result<Value> {
    let (x, power) = (c.arg(0)?, c.int("p", 2));
    ensure!(matches!(power, 1 | 2), InvalidGraph, "`p` must be 1 or 2");
    let (axis, terms) = (c.axis_of(x, -1)?, if power == 1 { c.abs(x)? } else { c.mul(x, x)? });
    let sum = c.reduce(ReduceOp::Sum, terms, &[axis as isize], true)?;
    let norm = if power == 1 { sum } else { c.sqrt(sum)? };
    c.expr(norm.equal(0).select(norm, x / norm))
}

fn local_response_norm(c: &mut NodeContext) -> Result<Value> {
    let (x, size) = (c.arg(0)?, c.count("size", 0)?);
    let (alpha, beta, bias) = (c.float("alpha", 1e-4), c.float("beta", 0.75), c.float("bias", 1.0));
    let shape = c.shape(x)?;
    let channels = shape[c.axis(1, shape.len())?].clone();
    let squares = c.mul(x, x)?;
    let planes =
        c.reshape(squares, &[shape[0].clone(), Dim::ONE, channels, element_count(&shape[2..])])?;
    let planes = c.pad(planes, 2, [&((size - 1) / 2).into(), &(size / 2).into()], None)?;
    let means = c.average_pool(planes, &[size, 1], &Window::new().stride(&[1]))?;
    c.expr(x / (means.reshape(&shape) * alpha + bias).pow(beta))
}
