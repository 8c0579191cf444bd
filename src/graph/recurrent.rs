//! Recurrent layers, as a cell under a scan. The input's projection is one matrix product for all
//! steps, before the loop.

use super::{GraphBuilder, UnaryOp, Value};
use crate::error::Result;
use crate::tensor::DType;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Cell {
    Plain(UnaryOp),
    /// `order` says where the input, forget, candidate and output gates are. Peepholes are for the
    /// input, forget and output gates.
    Lstm {
        order: [usize; 4],
        peepholes: Option<[Value; 3]>,
    },
    /// `order` says where the reset, update and candidate gates are. PyTorch applies the reset gate
    /// after the hidden state's projection, as ONNX's `linear_before_reset` does.
    Gru {
        order: [usize; 3],
        resets_after_product: bool,
    },
}

/// One direction of one layer. Weights are `[gates * hidden, inputs]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RecurrentLayer {
    pub(crate) cell: Cell,
    pub(crate) input_weight: Value,
    pub(crate) hidden_weight: Value,
    pub(crate) input_bias: Option<Value>,
    pub(crate) hidden_bias: Option<Value>,
    pub(crate) reverse: bool,
}

impl RecurrentLayer {
    /// Takes `[steps, batch, inputs]` and the initial state, and gives every hidden state and the
    /// last state. A sequence ends at its entry of `lengths`: later steps give zeros and keep its
    /// state.
    #[track_caller]
    pub(crate) fn run(
        &self,
        g: &mut GraphBuilder,
        x: Value,
        initial: &[Value],
        lengths: Option<Value>,
    ) -> Result<(Value, Vec<Value>)> {
        let mut sequences = vec![g.linear(x, self.input_weight, self.input_bias)?];
        if let Some(lengths) = lengths {
            let steps = g.iota(&g.shape(x)?[0])?;
            sequences.push(g.expr(steps.unsqueeze(1).less(lengths.cast(DType::I64)).unsqueeze(2))?);
        }
        let (last, all) =
            g.scan_or_inline(&sequences, initial, self.reverse, |g, items, state| {
                let mut next = self.step(g, items[0], state)?;
                let mut output = next[0];
                if let Some(&is_in_sequence) = items.get(1) {
                    output = g.expr(is_in_sequence.select(output, 0.0))?;
                    for (next, &old) in next.iter_mut().zip(state) {
                        *next = g.select(is_in_sequence, *next, old)?;
                    }
                }
                Ok((next, vec![output]))
            })?;
        Ok((all[0], last))
    }

    fn step(&self, g: &mut GraphBuilder, from_input: Value, state: &[Value]) -> Result<Vec<Value>> {
        let (hidden, width) = (state[0], g.shape(state[0])?.pop().unwrap_or(0.into()));
        let part =
            |g: &mut GraphBuilder, x, axis, gate: usize| g.slice(x, axis, &width * gate, &width);
        let from_hidden = g.linear(hidden, self.hidden_weight, self.hidden_bias)?;
        match self.cell {
            Cell::Plain(activation) => {
                let sum = g.add(from_hidden, from_input)?;
                Ok(vec![g.unary(activation, sum)?])
            }
            Cell::Lstm { order, peepholes } => {
                let sums = g.add(from_hidden, from_input)?;
                let gate = |g: &mut GraphBuilder, gate: usize, peephole: usize, cell: Value| {
                    let mut sum = part(g, sums, 1, order[gate])?;
                    if let Some(peepholes) = peepholes {
                        sum = g.expr(sum + cell * peepholes[peephole])?;
                    }
                    g.sigmoid(sum)
                };
                let (input, forget) = (gate(g, 0, 0, state[1])?, gate(g, 1, 1, state[1])?);
                let candidate = part(g, sums, 1, order[2])?;
                let candidate = g.tanh(candidate)?;
                let cell = g.expr(forget * state[1] + input * candidate)?;
                let output = gate(g, 3, 2, cell)?;
                Ok(vec![g.expr(output * cell.tanh())?, cell])
            }
            Cell::Gru { order, resets_after_product } => {
                let gate = |g: &mut GraphBuilder, gate: usize| {
                    let of_input = part(g, from_input, 1, order[gate])?;
                    let of_hidden = part(g, from_hidden, 1, order[gate])?;
                    g.expr((of_input + of_hidden).sigmoid())
                };
                let (reset, update) = (gate(g, 0)?, gate(g, 1)?);
                let reset_hidden = if resets_after_product {
                    let product = part(g, from_hidden, 1, order[2])?;
                    g.mul(reset, product)?
                } else {
                    let weight = part(g, self.hidden_weight, 0, order[2])?;
                    let bias =
                        self.hidden_bias.map(|bias| part(g, bias, 0, order[2])).transpose()?;
                    let reset = g.mul(reset, hidden)?;
                    g.linear(reset, weight, bias)?
                };
                let from_input = part(g, from_input, 1, order[2])?;
                let candidate = g.expr((from_input + reset_hidden).tanh())?;
                Ok(vec![g.expr(candidate + update * (hidden - candidate))?])
            }
        }
    }
}
