//! Recurrent layers.

use super::Handler::Many;
use super::{NodeContext, OnnxValue, OpTable, tensors};
use crate::error::{Result, ensure, error};
use crate::graph::recurrent::{Cell, RecurrentLayer};
use crate::graph::{UnaryOp, Value};

pub(super) const OPS: OpTable = &[
    ("GRU", Many(|c| layer(c, 1, gru))),
    ("LSTM", Many(|c| layer(c, 2, lstm))),
    ("RNN", Many(|c| layer(c, 1, plain))),
];

/// Reads the activations of one direction, if the node names them.
fn activations<'a>(
    c: &NodeContext<'_, 'a>,
    direction: usize,
    count: usize,
) -> Option<&'a [Vec<u8>]> {
    c.attribute("activations")?.texts.chunks(count).nth(direction)
}

fn check_activations(c: &NodeContext, direction: usize, usual: &[&str]) -> Result<()> {
    let named = activations(c, direction, usual.len());
    let is_usual =
        named.is_none_or(|named| named.iter().eq(usual.iter().map(|name| name.as_bytes())));
    ensure!(is_usual, Unsupported, "only the activations {} are supported", usual.join(", "));
    Ok(())
}

fn plain(c: &mut NodeContext, direction: usize) -> Result<Cell> {
    match activations(c, direction, 1).map(|named| &named[0][..]) {
        None | Some(b"Tanh") => Ok(Cell::Plain(UnaryOp::Tanh)),
        Some(b"Relu") => Ok(Cell::Plain(UnaryOp::Relu)),
        Some(_) => Err(error!(Unsupported, "only the activations Tanh and Relu are supported")),
    }
}

fn gru(c: &mut NodeContext, direction: usize) -> Result<Cell> {
    check_activations(c, direction, &["Sigmoid", "Tanh"])?;
    Ok(Cell::Gru { order: [1, 0, 2], resets_after_product: c.flag("linear_before_reset", false) })
}

fn lstm(c: &mut NodeContext, direction: usize) -> Result<Cell> {
    check_activations(c, direction, &["Sigmoid", "Tanh", "Tanh"])?;
    ensure!(!c.flag("input_forget", false), Unsupported, "coupled gates are not supported");
    let mut peepholes = None;
    if let Some(all) = c.optional(7)? {
        let all = of_direction(c, all, direction)?;
        peepholes = Some([chunk(c, all, 0, 3)?, chunk(c, all, 2, 3)?, chunk(c, all, 1, 3)?]);
    }
    Ok(Cell::Lstm { order: [0, 2, 3, 1], peepholes })
}

fn of_direction(c: &mut NodeContext, value: Value, direction: usize) -> Result<Value> {
    let one = c.slice(value, 0, direction, 1)?;
    c.squeeze(one, 0)
}

/// Takes one of `count` equal parts of a vector.
fn chunk(c: &mut NodeContext, vector: Value, index: usize, count: usize) -> Result<Value> {
    let [length] = c.shape_of(vector)?;
    c.slice(vector, 0, length.floor_div(count) * index, length.floor_div(count))
}

fn layer(
    c: &mut NodeContext,
    states: usize,
    cell: fn(&mut NodeContext, usize) -> Result<Cell>,
) -> Result<Vec<OnnxValue>> {
    let both = [false, true];
    let directions = c.choice(
        "direction",
        &[("forward", &both[..1]), ("reverse", &both[1..]), ("bidirectional", &both[..])],
    )?;
    let batch_axis = usize::from(!c.flag("layout", false));
    let (x, input_weights, hidden_weights) = (c.arg(0)?, c.arg(1)?, c.arg(2)?);
    let (batch, [count, _, width]) =
        (c.shape_of::<3>(x)?[batch_axis].clone(), c.shape_of(hidden_weights)?);
    let agrees = count == directions.len().into()
        && width.is(c.int("hidden_size", width.fixed().unwrap_or(0)));
    ensure!(agrees, InvalidGraph, "its weights do not suit its `direction` and `hidden_size`");
    let (x, lengths, zero) =
        (c.move_axis(x, batch_axis, 1)?, c.optional(4)?, c.scalar_like(x, 0.0)?);

    let mut results = vec![Vec::new(); 1 + states];
    for (direction, &reverse) in directions.iter().enumerate() {
        let biases = c.optional(3)?.map(|biases| of_direction(c, biases, direction)).transpose()?;
        let layer = RecurrentLayer {
            cell: cell(c, direction)?,
            input_weight: of_direction(c, input_weights, direction)?,
            hidden_weight: of_direction(c, hidden_weights, direction)?,
            input_bias: biases.map(|biases| chunk(c, biases, 0, 2)).transpose()?,
            hidden_bias: biases.map(|biases| chunk(c, biases, 1, 2)).transpose()?,
            reverse,
        };
        let mut initial = Vec::new();
        for position in 5..5 + states {
            let mut state = zero;
            if let Some(given) = c.optional(position)? {
                c.shape_of::<3>(given)?;
                let given = c.move_axis(given, batch_axis, 1)?;
                state = of_direction(c, given, direction)?;
            }
            initial.push(c.broadcast(state, &[batch.clone(), width.clone()])?);
        }
        let (all, last) = layer.run(c, x, &initial, lengths)?;
        for (parts, value) in results.iter_mut().zip([all].into_iter().chain(last)) {
            parts.push(c.unsqueeze(value, -3)?);
        }
    }
    let mut outputs = Vec::new();
    for parts in results {
        let joined = c.concat(&parts, -3)?;
        let batch = c.rank(joined)? - 2;
        outputs.push(c.move_axis(joined, batch, batch * batch_axis)?);
    }
    Ok(tensors(outputs))
}
