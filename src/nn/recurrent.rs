//! LSTM and GRU.

use super::{Init, checks, parameter};
use crate::error::Result;
use crate::graph::recurrent::{Cell, RecurrentLayer};
use crate::graph::{GraphBuilder, Value};
use crate::tensor::Dim;

/// The sizes of a [`Recurrent`] network.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RecurrentShape {
    inputs: usize,
    hidden: usize,
    layers: usize,
    directions: usize,
}

impl RecurrentShape {
    /// One layer that reads forwards.
    pub fn new(inputs: usize, hidden: usize) -> Self {
        Self { inputs, hidden, layers: 1, directions: 1 }
    }

    /// Stacks this many layers, and at least one.
    pub fn layers(self, layers: usize) -> Self {
        Self { layers: layers.max(1), ..self }
    }

    /// Makes each layer read backwards too.
    pub fn bidirectional(self) -> Self {
        Self { directions: 2, ..self }
    }
}

/// `torch.nn.LSTM` or `torch.nn.GRU`, with `batch_first=True`.
#[derive(Clone, Debug)]
pub struct Recurrent {
    shape: RecurrentShape,
    /// One cell for each layer and direction, in the order of PyTorch's state.
    cells: Vec<RecurrentLayer>,
    states: usize,
}

impl Recurrent {
    /// Makes `name.weight_ih_l0` and so on. Its state is the hidden one and the cell's.
    #[track_caller]
    pub fn lstm(g: &mut GraphBuilder, name: &str, shape: RecurrentShape) -> Result<Self> {
        Self::new(g, name, shape, Cell::Lstm { order: [0, 1, 2, 3], peepholes: None })
    }

    /// Makes `name.weight_ih_l0` and so on. Its state is one tensor.
    #[track_caller]
    pub fn gru(g: &mut GraphBuilder, name: &str, shape: RecurrentShape) -> Result<Self> {
        Self::new(g, name, shape, Cell::Gru { order: [0, 1, 2], resets_after_product: true })
    }

    #[track_caller]
    fn new(g: &mut GraphBuilder, name: &str, shape: RecurrentShape, cell: Cell) -> Result<Self> {
        let (gates, states) = if matches!(cell, Cell::Lstm { .. }) { (4, 2) } else { (3, 1) };
        let RecurrentShape { hidden, directions, .. } = shape;
        let (rows, mut cells) = (hidden.saturating_mul(gates), Vec::new());
        for layer in 0..shape.layers {
            let inputs = if layer == 0 { shape.inputs } else { hidden * directions };
            for suffix in &["", "_reverse"][..directions] {
                let mut make = |part: &str, shape: &[usize]| {
                    let part = format!("{part}_l{layer}{suffix}");
                    parameter(g, name, &part, shape, Init::for_fan_in(hidden))
                };
                cells.push(RecurrentLayer {
                    cell,
                    input_weight: make("weight_ih", &[rows, inputs])?,
                    hidden_weight: make("weight_hh", &[rows, hidden])?,
                    input_bias: Some(make("bias_ih", &[rows])?),
                    hidden_bias: Some(make("bias_hh", &[rows])?),
                    reverse: !suffix.is_empty(),
                });
            }
        }
        Ok(Self { shape, cells, states })
    }

    /// Maps `[batch, steps, inputs]` to `[batch, steps, directions * hidden]` and the last state.
    /// Each tensor of a state is `[layers * directions, batch, hidden]`. An empty state means
    /// zeros.
    #[track_caller]
    pub fn forward(
        &self,
        g: &mut GraphBuilder,
        x: Value,
        state: &[Value],
    ) -> Result<(Value, Vec<Value>)> {
        let [batch, _, _] = &g.shape(x)?[..] else {
            return Err(g.invalid("the input must be [batch, steps, inputs]"));
        };
        let fits = state.is_empty() || state.len() == self.states;
        g.require(fits, format_args!("the state has {} tensor(s), or none", self.states))?;
        let (one, zero) = ([batch.clone(), Dim::from(self.shape.hidden)], g.scalar_like(x, 0.0)?);
        let (whole, mut given) = ([&[self.cells.len().into()], &one[..]].concat(), Vec::new());
        for &tensor in state {
            given.push(checks::with_exact_shape(g, tensor, &whole, "the state")?);
        }
        let (mut x, mut last) = (g.move_axis(x, 1, 0)?, vec![Vec::new(); self.states]);
        for (layer, directions) in self.cells.chunks(self.shape.directions).enumerate() {
            let mut outputs = Vec::new();
            for (index, cell) in (layer * directions.len()..).zip(directions) {
                let mut initial = vec![g.broadcast(zero, &one)?; self.states];
                for (initial, &given) in initial.iter_mut().zip(&given) {
                    let own = g.slice(given, 0, index, 1)?;
                    *initial = g.squeeze(own, 0)?;
                }
                let (output, state) = cell.run(g, x, &initial, None)?;
                outputs.push(output);
                for (parts, tensor) in last.iter_mut().zip(state) {
                    parts.push(g.unsqueeze(tensor, 0)?);
                }
            }
            x = g.concat(&outputs, 2)?;
        }
        let x = g.move_axis(x, 0, 1)?;
        Ok((x, last.iter().map(|parts| g.concat(parts, 0)).collect::<Result<_>>()?))
    }
}
