//! Attention, and the rotary embedding that goes with it.

use super::Handler::{Many, One};
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Result, ensure, error};
use crate::graph::{ReduceOp, Value};
use crate::tensor::{DType, Dim};

pub(super) const OPS: OpTable = &[("Attention", Many(attention)), ("RotaryEmbedding", One(rotary))];

/// Reads an input as `[batch, heads, length, width]`, from that or from `[batch, length, heads *
/// width]`.
fn split_heads(c: &mut NodeContext, position: usize, heads: &str) -> Result<Value> {
    let x = c.arg(position)?;
    c.ignore_attributes(&[heads]);
    if c.rank(x)? == 4 {
        return Ok(x);
    }
    let ([batch, length, all], heads) = (c.shape_of(x)?, c.count(heads, 0)?);
    let split = c.reshape(x, &[batch, length, heads.into(), all.floor_div(heads)])?;
    c.move_axis(split, 2, 1)
}

/// Undoes [`split_heads`] for a result that is shaped like the first input.
fn merge_heads(c: &mut NodeContext, x: Value) -> Result<Value> {
    if c.rank(c.arg(0)?)? == 4 {
        return Ok(x);
    }
    let ([batch, heads, length, width], moved) = (c.shape_of(x)?, c.move_axis(x, 1, 2)?);
    c.reshape(moved, &[batch, length, heads * width])
}

/// Repeats each head for the query heads that share it.
fn repeat_kv_heads(c: &mut NodeContext, x: Value, query_heads: &Dim) -> Result<Value> {
    let ([batch, heads, length, width], x) = (c.shape_of(x)?, c.unsqueeze(x, 2)?);
    let repeats = query_heads.floor_div(&heads);
    let repeated =
        c.broadcast(x, &[batch.clone(), heads, repeats, length.clone(), width.clone()])?;
    c.reshape(repeated, &[batch, query_heads.clone(), length, width])
}

fn attention(c: &mut NodeContext) -> Result<Vec<OnnxValue>> {
    c.ignore_attributes(&["softmax_precision"]);
    let queries = split_heads(c, 0, "q_num_heads")?;
    let mut cache = [split_heads(c, 1, "kv_num_heads")?, split_heads(c, 2, "kv_num_heads")?];
    for (present, position) in cache.iter_mut().zip(4..) {
        if let Some(past) = c.optional(position)? {
            *present = c.concat(&[past, *present], 2)?;
        }
    }
    let [_, heads, count, width] = c.shape_of(queries)?;
    let (keys, values) =
        (repeat_kv_heads(c, cache[0], &heads)?, repeat_kv_heads(c, cache[1], &heads)?);
    let default_scale = width.fixed().map(|width| (width as f64).sqrt().recip());
    let scale = c.attribute("scale").map(|scale| f64::from(scale.float())).or(default_scale);
    let scale = scale.ok_or_else(|| error!(Unsupported, "the width of a head must be fixed"))?;

    let (total, keys) = (c.shape_of::<4>(keys)?[2].clone(), c.move_axis(keys, 2, 3)?);
    let scores = c.expr(queries.matmul(keys) * scale)?;
    let (mut capped, cap) = (scores, f64::from(c.float("softcap", 0.0)));
    if cap > 0.0 {
        capped = c.expr((scores / cap).tanh() * cap)?;
    }
    let bias = bias(c, &count, &total)?;
    let masked = bias.map_or(Ok(capped), |bias| c.add(capped, bias))?;
    let [weights, output] = attend(c, capped, bias, values)?;
    let stage =
        [scores, capped, masked, weights].get(c.int("qk_matmul_output_mode", 0) as usize).copied();
    Ok(tensors([merge_heads(c, output)?, cache[0], cache[1]].into_iter().chain(stage)))
}

/// Gives the attention weights and the output. A query whose keys are all masked gives zeros. Those
/// are found from the mask, so that a NaN in the inputs still shows and the gradients have none.
fn attend(
    c: &mut NodeContext,
    scores: Value,
    bias: Option<Value>,
    values: Value,
) -> Result<[Value; 2]> {
    let Some(bias) = bias else {
        let weights = c.softmax(scores, -1)?;
        return Ok([weights, c.matmul(weights, values)?]);
    };
    let (largest, zero) = (c.reduce(ReduceOp::Max, bias, &[-1], true)?, c.scalar_like(bias, 0.0)?);
    let is_fully_masked = c.expr(largest.equal(f32::NEG_INFINITY))?;
    let weights = c.expr((scores + is_fully_masked.select(zero, bias)).softmax(-1))?;
    let output = c.matmul(weights, values)?;
    Ok([c.select(is_fully_masked, zero, weights)?, c.select(is_fully_masked, zero, output)?])
}

/// Gives what is added to the scores: the mask, and minus infinity where a query may not attend to
/// a key.
fn bias(c: &mut NodeContext, queries: &Dim, keys: &Dim) -> Result<Option<Value>> {
    let like = c.arg(0)?;
    let (zero, minus_infinity) =
        (c.scalar_like(like, 0.0)?, c.scalar_like(like, f64::NEG_INFINITY)?);
    let mut bias = c.optional(3)?;
    if let Some(mask) = &mut bias {
        if c.dtype(*mask)? == DType::Bool {
            *mask = c.select(*mask, zero, minus_infinity)?;
        }
        let (shape, last) = (c.shape(*mask)?, c.axis(-1, c.rank(*mask)?)?);
        // Opset 23 broadcasts a short mask, and later ones pad it.
        if c.opset() > 23 {
            *mask =
                c.pad(*mask, last, [&Dim::ZERO, &(keys - &shape[last])], Some(minus_infinity))?;
        }
    }
    for is_allowed in position_conditions(c, queries, keys)? {
        bias = Some(c.select(is_allowed, bias.unwrap_or(zero), minus_infinity)?);
    }
    Ok(bias)
}

/// Gives the conditions that causality, sliding windows and key lengths put on a key's position.
fn position_conditions(c: &mut NodeContext, queries: &Dim, keys: &Dim) -> Result<Vec<Value>> {
    let (key, query, mut conditions) = (c.iota(keys)?, c.iota(queries)?, Vec::new());
    let first = match (c.optional(4)?, c.optional(6)?) {
        (None, None) => c.size(0)?,
        (Some(past), None) => {
            let [_, _, length, _] = c.shape_of(past)?;
            c.size(length)?
        }
        (None, Some(lengths)) => {
            let [batch] = c.shape_of(lengths)?;
            let (lengths, count) =
                (c.reshape(lengths, &[batch, Dim::ONE, Dim::ONE, Dim::ONE])?, c.size(queries)?);
            conditions.push(c.less(key, lengths)?);
            c.sub(lengths, count)?
        }
        (Some(_), Some(_)) => return Err(c.invalid("it has both a past and lengths of keys")),
    };
    let query = c.expr(query.unsqueeze(1) + first)?;
    let (behind, ahead) = (c.sub(query, key)?, c.sub(key, query)?);
    let (left, right) = (c.int("left_window_size", -1), c.int("right_window_size", -1));
    ensure!(left.min(right) >= -1, InvalidGraph, "a window size is below -1");
    let right = if c.flag("is_causal", false) { 0 } else { right };
    for (distance, limit) in [(behind, left), (ahead, right)].into_iter().filter(|side| side.1 >= 0)
    {
        conditions.push(c.expr(distance.less_equal(limit))?);
    }
    Ok(conditions)
}

fn rotary(c: &mut NodeContext) -> Result<Value> {
    let x = split_heads(c, 0, "num_heads")?;
    let shape: [Dim; 4] = c.shape_of(x)?;
    let rotated = match c.int("rotary_embedding_dim", 0) {
        0 => shape[3].clone(),
        stated => Dim::int(stated),
    };
    let half = rotated.floor_div(2);
    let mut tables = [c.arg(1)?, c.arg(2)?];
    for table in &mut tables {
        if let Some(positions) = c.optional(3)? {
            *table = c.gather(*table, positions, 0)?;
        }
        let used = c.slice(*table, -1, 0, &half)?;
        *table = c.unsqueeze(used, 1)?;
    }
    // The two parts of a pair are neighbours, or half the rotated width apart.
    let (axis, pair) = match c.flag("interleaved", false) {
        true => (4, [half, 2.into()]),
        false => (3, [2.into(), half]),
    };
    let (front, rest) =
        (c.slice(x, 3, 0, &rotated)?, c.slice(x, 3, &rotated, &shape[3] - &rotated)?);
    let pairs = c.reshape(front, &[&shape[..3], &pair].concat())?;
    let (real, imaginary) = (c.slice(pairs, axis, 0, 1)?, c.slice(pairs, axis, 1, 1)?);
    let (cos, sin) = (c.unsqueeze(tables[0], axis)?, c.unsqueeze(tables[1], axis)?);
    let parts = [c.expr(real * cos - imaginary * sin)?, c.expr(real * sin + imaginary * cos)?];
    let joined = c.concat(&parts, axis)?;
    let mut whole = c.reshape(joined, &[&shape[..3], std::slice::from_ref(&rotated)].concat())?;
    if rotated != shape[3] {
        whole = c.concat(&[whole, rest], 3)?;
    }
    merge_heads(c, whole)
}
