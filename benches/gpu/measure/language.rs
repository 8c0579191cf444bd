//! A model with the 290 tensors of Qwen2.5-0.5B, which take 942 MiB in bf16.
//!
//! Only its restores are timed. So it has no attention, and uses each weight in a simpler way that
//! stores it alike.

use crate::Result;
use crate::large::Large;
use half::bf16;
use std::path::Path;
use steadygraph::{DType, Graph, GraphBuilder, Tensor, Value, nn, shape};

const LAYERS: usize = 24;
/// The vocabulary, the hidden width, the width of the keys and values, and that of the MLPs.
const SIZES: [usize; 4] = [151_936, 896, 128, 4864];

/// Each of the sizes is divided by `divisor`.
pub(crate) fn write(folder: &Path, divisor: usize) -> Result<Large> {
    let graph = graph(SIZES.map(|size| size / divisor))?;
    let variables = graph.variables().to_vec();
    let weights = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let each = variables.iter().map(|variable| {
            let shape = variable.shape().iter().filter_map(|dim| Some(dim.fixed()? as usize));
            let shape: Vec<usize> = shape.collect();
            // Matrices roughly keep the size of what they multiply.
            let scale = shape.get(1).map_or(1.0, |&inputs| (inputs as f32).sqrt().recip());
            let values = std::iter::repeat_with(|| bf16::from_f32((2.0 * rng.f32() - 1.0) * scale));
            let values: Vec<bf16> = values.take(shape.iter().product()).collect();
            Ok((variable.name().to_owned(), Tensor::new(&values, &shape)?))
        });
        each.collect()
    };
    Large::new(folder, (graph, DType::BF16), Tensor::new(&[7i64], &[1])?, weights)
}

fn graph([vocabulary, hidden, keys, inner]: [usize; 4]) -> Result<Graph> {
    let mut builder = GraphBuilder::new();
    let g = &mut builder;
    let ids = g.input("ids", DType::I64, shape!["batch"])?;
    let table = zeros(g, "embed_tokens.weight", &[vocabulary, hidden])?;
    let mut x = g.gather(table, ids, 0)?;
    for layer in 0..LAYERS {
        let linear = |g: &mut GraphBuilder, name: &str, x, inputs, outputs| {
            let has_bias = ["q_proj", "k_proj", "v_proj"].contains(&name);
            let new = if has_bias { nn::Linear::new } else { nn::Linear::without_bias };
            new(g, &format!("layers.{layer}.{name}"), inputs, outputs)?.forward(g, x)
        };
        let normed = norm(g, &format!("layers.{layer}.input_layernorm"), x, hidden)?;
        let q = linear(g, "q_proj", normed, hidden, hidden)?;
        let k = linear(g, "k_proj", normed, hidden, keys)?;
        let v = linear(g, "v_proj", normed, hidden, keys)?;
        let product = g.mul(k, v)?;
        let product = g.concat(&vec![product; hidden / keys], 1)?;
        let mixed = g.add(q, product)?;
        let mixed = linear(g, "o_proj", mixed, hidden, hidden)?;
        x = g.add(x, mixed)?;

        let normed = norm(g, &format!("layers.{layer}.post_attention_layernorm"), x, hidden)?;
        let gate = linear(g, "gate_proj", normed, hidden, inner)?;
        let (gate, up) = (g.silu(gate)?, linear(g, "up_proj", normed, hidden, inner)?);
        let gated = g.mul(gate, up)?;
        let down = linear(g, "down_proj", gated, inner, hidden)?;
        x = g.add(x, down)?;
    }
    let (x, head) = (norm(g, "norm", x, hidden)?, g.transpose(table, &[1, 0])?);
    let logits = g.matmul(x, head)?;
    g.entry("main", &[ids], &[("logits", logits)])?;
    Ok(builder.seal()?)
}

/// It has a norm's weight, and bounds its input as a norm does.
fn norm(g: &mut GraphBuilder, name: &str, x: Value, width: usize) -> Result<Value> {
    let (x, weight) = (g.tanh(x)?, zeros(g, &format!("{name}.weight"), &[width])?);
    Ok(g.mul(x, weight)?)
}

fn zeros(g: &mut GraphBuilder, name: &str, shape: &[usize]) -> Result<Value> {
    Ok(g.variable(name, Tensor::new(&vec![0f32; shape.iter().product()], shape)?)?)
}
