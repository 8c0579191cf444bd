//! Networks whose kernels take a batch in parts, and layouts that the compiler rearranges for that.

use super::{CaseBuilder, Cases};
use crate::{Dim, Result, Value, Window, shape};

pub(super) fn add_all(cases: &mut Cases) {
    for (rows, widths) in [(23, [5, 70, 16, 3]), (300, [40, 130, 64, 17])] {
        cases.add(format!("{rows} rows through layers of {widths:?}"), |s| layers(s, rows, widths));
    }
    for is_named in [false, true] {
        cases.add(format!("MultiheadAttention, with a named batch: {is_named}"), |s| {
            let batch = if is_named { s.varying(5) } else { 4.into() };
            multihead_attention(s, &batch)
        });
    }
    cases.add("a residual block of five images", residual_block);
    cases.add("a 3 x 3 window over one pixel that is repeated", |s| {
        let (pixel, bias) = (s.floats(shape![1, 32, 1, 1]), s.weight(&[32]));
        let (first, second) = (s.weight(&[32, 32, 3, 3]), s.weight(&[4, 32, 1, 1]));
        let x = s.broadcast(pixel, shape![1, 32, 14, 14])?;
        let y = s.conv(x, first, Some(bias), &Window::new())?;
        Ok(vec![s.conv(y, second, None, &Window::new())?])
    });
    cases.add("rows that depend on the other rows", |s| {
        let rows = s.varying(6);
        let (x, weight) = (s.floats(shape![&rows, 6]), s.weight(&[6, 6]));
        let y = s.expr(x.matmul(weight).tanh())?;
        let (turned, reversed) = (s.transpose(y, &[1, 0])?, s.reverse(y, 0)?);
        let mean = s.mean(y, &[0])?;
        let formulas = [y.matmul(turned), reversed.matmul(weight), (y - mean).matmul(weight)];
        formulas.into_iter().map(|formula| s.expr(formula)).collect()
    });
    for (shape, order) in [
        ([1, 70, 131, 1], [0, 2, 1, 3]),
        ([3, 3, 18, 35], [0, 2, 3, 1]),
        ([3, 3, 18, 35], [3, 2, 0, 1]),
        ([2, 2, 33, 2], [2, 1, 3, 0]),
        ([2, 3, 1, 4200], [1, 0, 2, 3]),
    ] {
        cases.add(format!("{shape:?} copied in the order {order:?}"), |s| {
            let x = s.floats(&shape.map(Dim::from));
            let (turned, reversed) = (s.transpose(x, &order)?, s.reverse(x, 2)?);
            Ok(vec![turned, s.transpose(reversed, &order)?])
        });
    }
}

fn layers(s: &mut CaseBuilder, rows: usize, widths: [usize; 4]) -> Result<Vec<Value>> {
    let rows = s.varying(rows);
    let mut kept = vec![s.floats(shape![&rows, widths[0]])];
    for pair in widths.windows(2) {
        let (weight, bias) = (s.weight(&[pair[1], pair[0]]), s.weight(&pair[1..]));
        let sums = s.linear(kept[kept.len() - 1], weight, Some(bias))?;
        let normed = s.standardize(sums, 1, 1e-5)?;
        kept.push(s.expr(normed.tanh() * sums)?);
    }
    Ok(vec![kept[1], s.mean(kept[3], &[1])?])
}

/// The layer as PyTorch exports it, with the positions first and merged with the batch.
fn multihead_attention(s: &mut CaseBuilder, batch: &Dim) -> Result<Vec<Value>> {
    let (positions, heads, width) = (7, 2, 18);
    let all = heads * width;
    let x = s.floats(shape![batch, positions, all]);
    let turned = s.transpose(x, &[1, 0, 2])?;
    let mut project = || {
        let weight = s.weight(&[all, all]);
        let y = s.expr(turned.matmul(weight) * 0.2)?;
        let y = s.reshape(y, shape![positions, batch * heads, width])?;
        let y = s.transpose(y, &[1, 0, 2])?;
        s.reshape(y, shape![batch, heads, positions, width])
    };
    let (queries, keys, values) = (project()?, project()?, project()?);
    let y = s.attention(queries, keys, values, None)?;
    let y = s.transpose(y, &[2, 0, 1, 3])?;
    let y = s.reshape(y, shape![batch * positions, all])?;
    let (weight, bias) = (s.weight(&[all, all]), s.weight(&[all]));
    let y = s.linear(y, weight, Some(bias))?;
    let y = s.reshape(y, shape![positions, batch, all])?;
    let y = s.transpose(y, &[1, 0, 2])?;
    Ok(vec![s.add(x, y)?])
}

fn residual_block(s: &mut CaseBuilder) -> Result<Vec<Value>> {
    let (images, padded) = (s.varying(5), Window::new().padding(&[1]));
    let x = s.floats(shape![&images, 3, 6, 19]);
    let (first, depthwise) = (s.weight(&[16, 3, 3, 3]), s.weight(&[16, 1, 3, 3]));
    let second = s.weight(&[16, 16, 3, 3]);
    let x = s.conv(x, first, None, &padded)?;
    let x = s.max_pool(x, &[3], &padded.clone().stride(&[2]))?;
    let y = s.conv(x, depthwise, None, &padded.clone().groups(16))?;
    let y = s.expr((y + x).relu())?;
    let y = s.conv(y, second, None, &padded)?;
    Ok(vec![s.add(x, y)?])
}
