//! Attention, and the rotary embedding that goes with it.

use super::Handler::{Many, One};
use super::{Call, Item, Table, tensors};
use crate::error::{Result, ensure, error};
use crate::graph::BinaryOp::{Div, Equal, LessEqual, Mul};
use crate::graph::{ReduceOp, Value};
use crate::tensor::{DType, Dim};

pub(super) const OPS: Table = &[("Attention", Many(attention)), ("RotaryEmbedding", One(rotary))];

/// `[batch, heads, length, width]`, from that or from `[batch, length, heads * width]`.
fn by_heads(c: &mut Call, position: usize, heads: &str) -> Result<Value> {
    let x = c.arg(position)?;
    c.disregard(&[heads]);
    if c.rank(x)? == 4 {
        return Ok(x);
    }
    let ([batch, length, all], heads) = (c.shape_of(x)?, c.count(heads, 0)?);
    let split = c.reshape(x, &[batch, length, heads.into(), all.floor_div(heads)])?;
    c.move_axis(split, 2, 1)
}

/// Undoes [`by_heads`] for a result that is shaped like the first input.
fn as_given(c: &mut Call, x: Value) -> Result<Value> {
    if c.rank(c.arg(0)?)? == 4 {
        return Ok(x);
    }
    let ([batch, heads, length, width], moved) = (c.shape_of(x)?, c.move_axis(x, 1, 2)?);
    c.reshape(moved, &[batch, length, heads * width])
}

/// Repeats each head for the query heads that share it.
fn shared(c: &mut Call, x: Value, query_heads: &Dim) -> Result<Value> {
    let ([batch, heads, length, width], x) = (c.shape_of(x)?, c.unsqueeze(x, 2)?);
    let repeats = query_heads.floor_div(&heads);
    let repeated =
        c.broadcast(x, &[batch.clone(), heads, repeats, length.clone(), width.clone()])?;
    c.reshape(repeated, &[batch, query_heads.clone(), length, width])
}

fn attention(c: &mut Call) -> Result<Vec<Item>> {
    c.disregard(&["softmax_precision"]);
    let queries = by_heads(c, 0, "q_num_heads")?;
    let mut cache = [by_heads(c, 1, "kv_num_heads")?, by_heads(c, 2, "kv_num_heads")?];
    for (present, position) in cache.iter_mut().zip(4..) {
        if let Some(past) = c.optional(position)? {
            *present = c.concat(&[past, *present], 2)?;
        }
    }
    let [_, heads, count, width] = c.shape_of(queries)?;
    let (keys, values) = (shared(c, cache[0], &heads)?, shared(c, cache[1], &heads)?);
    let usual = width.fixed().map(|width| (width as f64).sqrt().recip());
    let scale = c.attribute("scale").map(|scale| f64::from(scale.float())).or(usual);
    let scale = scale.ok_or_else(|| error!(Unsupported, "the width of a head must be fixed"))?;

    let (total, keys) = (c.shape_of::<4>(keys)?[2].clone(), c.move_axis(keys, 2, 3)?);
    let products = c.matmul(queries, keys)?;
    let scores = c.with_number(Mul, products, scale)?;
    let (mut capped, cap) = (scores, f64::from(c.float("softcap", 0.0)));
    if cap > 0.0 {
        let small = c.with_number(Div, scores, cap)?;
        let bent = c.tanh(small)?;
        capped = c.with_number(Mul, bent, cap)?;
    }
    let bias = bias(c, &count, &total)?;
    let masked = bias.map_or(Ok(capped), |bias| c.add(capped, bias))?;
    let [weights, mixed] = mix(c, capped, bias, values)?;
    let stage =
        [scores, capped, masked, weights].get(c.int("qk_matmul_output_mode", 0) as usize).copied();
    Ok(tensors([as_given(c, mixed)?, cache[0], cache[1]].into_iter().chain(stage)))
}

/// The weights, and the values mixed by them. A query whose keys are all masked gives zeros. The
/// mask tells which those are, so that a NaN in the inputs still shows and gradients have none.
fn mix(c: &mut Call, scores: Value, bias: Option<Value>, values: Value) -> Result<[Value; 2]> {
    let Some(bias) = bias else {
        let weights = c.softmax(scores, -1)?;
        return Ok([weights, c.matmul(weights, values)?]);
    };
    let (largest, zero) = (c.reduce(ReduceOp::Max, bias, &[-1], true)?, c.scalar_like(bias, 0.0)?);
    let sees_nothing = c.with_number(Equal, largest, f64::NEG_INFINITY)?;
    let bias = c.select(sees_nothing, zero, bias)?;
    let masked = c.add(scores, bias)?;
    let weights = c.softmax(masked, -1)?;
    let mixed = c.matmul(weights, values)?;
    Ok([c.select(sees_nothing, zero, weights)?, c.select(sees_nothing, zero, mixed)?])
}

/// What is added to the scores: the given mask, and minus infinity where a key is out of reach.
fn bias(c: &mut Call, queries: &Dim, keys: &Dim) -> Result<Option<Value>> {
    let like = c.arg(0)?;
    let (zero, never) = (c.scalar_like(like, 0.0)?, c.scalar_like(like, f64::NEG_INFINITY)?);
    let mut bias = c.optional(3)?;
    if let Some(mask) = &mut bias {
        if c.dtype(*mask)? == DType::Bool {
            *mask = c.select(*mask, zero, never)?;
        }
        let (shape, last) = (c.shape(*mask)?, c.axis(-1, c.rank(*mask)?)?);
        // Opset 23 broadcasts a short mask, and later ones pad it.
        if c.opset() > 23 {
            *mask = c.pad(*mask, last, [&Dim::ZERO, &(keys - &shape[last])], Some(never))?;
        }
    }
    for is_allowed in reach(c, queries, keys)? {
        bias = Some(c.select(is_allowed, bias.unwrap_or(zero), never)?);
    }
    Ok(bias)
}

/// The conditions that a key's position must meet.
fn reach(c: &mut Call, queries: &Dim, keys: &Dim) -> Result<Vec<Value>> {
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
    let query = c.unsqueeze(query, 1)?;
    let query = c.add(query, first)?;
    let (behind, ahead) = (c.sub(query, key)?, c.sub(key, query)?);
    let (left, right) = (c.int("left_window_size", -1), c.int("right_window_size", -1));
    ensure!(left.min(right) >= -1, InvalidGraph, "a window size is below -1");
    let right = if c.flag("is_causal", false) { 0 } else { right };
    for (distance, most) in [(behind, left), (ahead, right)].into_iter().filter(|side| side.1 >= 0)
    {
        conditions.push(c.with_number(LessEqual, distance, most as f64)?);
    }
    Ok(conditions)
}

fn rotary(c: &mut Call) -> Result<Value> {
    let x = by_heads(c, 0, "num_heads")?;
    let shape: [Dim; 4] = c.shape_of(x)?;
    let turned = match c.int("rotary_embedding_dim", 0) {
        0 => shape[3].clone(),
        stated => Dim::int(stated),
    };
    let half = turned.floor_div(2);
    let mut tables = [c.arg(1)?, c.arg(2)?];
    for table in &mut tables {
        if let Some(positions) = c.optional(3)? {
            *table = c.gather(*table, positions, 0)?;
        }
        let used = c.slice(*table, -1, 0, &half)?;
        *table = c.unsqueeze(used, 1)?;
    }
    // A pair's two parts are neighbours, or half the turned width apart.
    let (axis, pair) = match c.flag("interleaved", false) {
        true => (4, [half, 2.into()]),
        false => (3, [2.into(), half]),
    };
    let (front, rest) = (c.slice(x, 3, 0, &turned)?, c.slice(x, 3, &turned, &shape[3] - &turned)?);
    let pairs = c.reshape(front, &[&shape[..3], &pair].concat())?;
    let (real, imaginary) = (c.slice(pairs, axis, 0, 1)?, c.slice(pairs, axis, 1, 1)?);
    let (cos, sin) = (c.unsqueeze(tables[0], axis)?, c.unsqueeze(tables[1], axis)?);
    let products =
        [c.mul(real, cos)?, c.mul(imaginary, sin)?, c.mul(real, sin)?, c.mul(imaginary, cos)?];
    let parts = [c.sub(products[0], products[1])?, c.add(products[2], products[3])?];
    let joined = c.concat(&parts, axis)?;
    let mut whole = c.reshape(joined, &[&shape[..3], std::slice::from_ref(&turned)].concat())?;
    if turned != shape[3] {
        whole = c.concat(&[whole, rest], 3)?;
    }
    as_given(c, whole)
}
