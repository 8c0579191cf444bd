//! A model with the 290 tensors of Qwen2.5-0.5B, which take 942 MiB in bf16.
//!
//! The graph here is for timing restores. So it has no attention, and uses each weight in a simpler
//! way that stores it alike.

use crate::Result;
use crate::large::Large;
use half::bf16;
use serde_json::json;
use std::collections::BTreeMap;
use std::path::Path;
use steadygraph::{DType, Graph, GraphBuilder, Tensor, Value, checkpoint, nn, shape};

const LAYERS: usize = 24;
/// The vocabulary, the hidden width, the width of the keys and values, and that of the MLPs.
const SIZES: [usize; 4] = [151_936, 896, 128, 4864];

/// Each of the sizes is divided by `divisor`.
pub(crate) fn write(folder: &Path, divisor: usize) -> Result<Large> {
    let graph = graph(SIZES.map(|size| size / divisor))?;
    let weights = |seed| weights(&graph, seed);
    Large::new(folder, (graph.clone(), DType::BF16), Tensor::new(&[7i64], &[1])?, weights)
}

/// Writes the real architecture, as transformers saves it.
pub(crate) fn save_pretrained(folder: &Path, divisor: usize) -> Result {
    let sizes @ [vocabulary, hidden, _, inner] = SIZES.map(|size| size / divisor);
    let config = json!({
        "model_type": "qwen2", "vocab_size": vocabulary, "hidden_size": hidden,
        "intermediate_size": inner, "num_hidden_layers": LAYERS, "num_attention_heads": 14,
        "num_key_value_heads": 2, "tie_word_embeddings": true,
    });
    std::fs::write(folder.join("config.json"), config.to_string())?;
    Ok(checkpoint::write(folder.join("model.safetensors"), &weights(&graph(sizes)?, 1)?)?)
}

fn weights(graph: &Graph, seed: u64) -> Result<BTreeMap<String, Tensor>> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let each = graph.variables().iter().map(|variable| {
        let shape = variable.shape().iter().filter_map(|dim| Some(dim.fixed()? as usize));
        let shape: Vec<usize> = shape.collect();
        // Matrices roughly keep the size of what they multiply.
        let scale = shape.get(1).map_or(1.0, |&inputs| (inputs as f32).sqrt().recip());
        let values = std::iter::repeat_with(|| bf16::from_f32((2.0 * rng.f32() - 1.0) * scale));
        let values: Vec<bf16> = values.take(shape.iter().product()).collect();
        Ok((variable.name().to_owned(), Tensor::new(&values, &shape)?))
    });
    each.collect()
}

fn graph([vocabulary, hidden, keys, inner]: [usize; 4]) -> Result<Graph> {
    let mut builder = GraphBuilder::new();
    let g = &mut builder;
    let ids = g.input("ids", DType::I64, shape!["batch"])?;
    let table = zeros(g, "model.embed_tokens.weight", &[vocabulary, hidden])?;
    let mut x = g.gather(table, ids, 0)?;
    for layer in 0..LAYERS {
        let linear = |g: &mut GraphBuilder, name: &str, x, inputs, outputs| {
            let has_bias = ["q_proj", "k_proj", "v_proj"].contains(&name);
            let new = if has_bias { nn::Linear::new } else { nn::Linear::without_bias };
            let part = if has_bias || name == "o_proj" { "self_attn" } else { "mlp" };
            new(g, &format!("model.layers.{layer}.{part}.{name}"), inputs, outputs)?.forward(g, x)
        };
        let normed = norm(g, &format!("model.layers.{layer}.input_layernorm"), x, hidden)?;
        let q = linear(g, "q_proj", normed, hidden, hidden)?;
        let k = linear(g, "k_proj", normed, hidden, keys)?;
        let v = linear(g, "v_proj", normed, hidden, keys)?;
        let product = g.mul(k, v)?;
        let product = g.concat(&vec![product; hidden / keys], 1)?;
        let mixed = g.add(q, product)?;
        let mixed = linear(g, "o_proj", mixed, hidden, hidden)?;
        x = g.add(x, mixed)?;

        let normed = norm(g, &format!("model.layers.{layer}.post_attention_layernorm"), x, hidden)?;
        let gate = linear(g, "gate_proj", normed, hidden, inner)?;
        let (gate, up) = (g.silu(gate)?, linear(g, "up_proj", normed, hidden, inner)?);
        let gated = g.mul(gate, up)?;
        let down = linear(g, "down_proj", gated, inner, hidden)?;
        x = g.add(x, down)?;
    }
    let (x, head) = (norm(g, "model.norm", x, hidden)?, g.transpose(table, &[1, 0])?);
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
