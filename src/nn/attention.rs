//! Multi-head attention.

use super::{Init, Linear, parameter};
use crate::error::Result;
use crate::graph::{GraphBuilder, Value};
use crate::shape;

/// `torch.nn.MultiheadAttention`, with `batch_first=True`.
#[derive(Clone, Copy, Debug)]
pub struct MultiheadAttention {
    /// The projections of the queries, keys and values, concatenated along axis 0.
    weight: Value,
    bias: Value,
    output: Linear,
    width: usize,
    heads: usize,
}

impl MultiheadAttention {
    /// Makes `name.in_proj_weight`, `name.in_proj_bias` and the layer `name.out_proj`.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, name: &str, width: usize, heads: usize) -> Result<Self> {
        let divides = heads > 0 && width.is_multiple_of(heads);
        g.require(divides, format_args!("{heads} heads do not divide a width of {width}"))?;
        let mut make = |part, shape: &[usize], init| parameter(g, name, part, shape, init);
        let (rows, xavier) = (width.saturating_mul(3), Init::Uniform((1.5 / width as f32).sqrt()));
        let weight = make("in_proj_weight", &[rows, width], xavier)?;
        let bias = make("in_proj_bias", &[rows], Init::Constant(0.0))?;
        let output = Linear {
            weight: make("out_proj.weight", &[width, width], Init::for_fan_in(width))?,
            bias: Some(make("out_proj.bias", &[width], Init::Constant(0.0))?),
        };
        Ok(Self { weight, bias, output, width, heads })
    }

    /// Queries, keys and values are `[batch, count, width]`. The mask is added to the scores, which
    /// are `[batch, heads, queries, keys]`.
    #[track_caller]
    pub fn forward(
        &self,
        g: &mut GraphBuilder,
        mut inputs: [Value; 3],
        mask: Option<Value>,
    ) -> Result<Value> {
        let (width, shape) = (self.width, g.shape(inputs[0])?);
        for (index, x) in inputs.iter_mut().enumerate() {
            let [batch, count, _] = &g.shape(*x)?[..] else {
                return Err(g.invalid("each input must be [batch, count, width]"));
            };
            let weight = g.slice(self.weight, 0, index * width, width)?;
            let bias = g.slice(self.bias, 0, index * width, width)?;
            let projected = g.linear(*x, weight, Some(bias))?;
            let split = shape![batch, count, self.heads, width / self.heads];
            *x = g.expr(projected.reshape(split).transpose(&[0, 2, 1, 3]))?;
        }
        let attended = g.attention(inputs[0], inputs[1], inputs[2], mask)?;
        let attended = g.move_axis(attended, 1, 2)?;
        let joined = g.reshape(attended, &shape)?;
        self.output.forward(g, joined)
    }
}
