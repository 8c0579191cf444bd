//! The graph of one decoding step, for every supported family. Its variables have transformers' names.

use super::config::{Config, Layer};
use crate::error::Result;
use crate::graph::decoding::{DecodingOp, SampleSettings, Sampled, TokenSpan, words_of};
use crate::graph::{Graph, GraphBuilder, InitialValue, Op, Value};
use crate::shape;
use crate::tensor::{DType, Tensor};

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";

struct Decoder<'a> {
    g: GraphBuilder,
    config: &'a Config,
}

/// The inputs are those of a [`Batch`](super::batch::Batch), and the output is a [`Sampled`] for each
/// of its rows.
pub(super) fn graph(config: &Config) -> Result<Graph> {
    let mut decoder = Decoder { g: GraphBuilder::new(), config };
    let g = &mut decoder.g;
    let inputs @ [tokens, positions, spans, pages, rows, settings] = [
        g.input("tokens", DType::I32, shape!["tokens"])?,
        g.input("positions", DType::F32, shape!["tokens", 1])?,
        g.input("spans", DType::I32, shape!["spans", words_of::<TokenSpan>()])?,
        g.input("pages", DType::I64, shape!["pages"])?,
        g.input("rows", DType::I32, shape!["rows"])?,
        g.input("settings", DType::I32, shape!["rows", words_of::<SampleSettings>()])?,
    ];
    let frequencies = g.constant(Tensor::new(&config.frequencies, &[config.frequencies.len()])?)?;
    let angles = g.mul(positions, frequencies)?;
    let halves = [g.cos(angles)?, g.sin(angles)?];
    let rotations = g.concat(&halves, 1)?;

    let embedding = decoder.variable(EMBEDDING, &[config.vocabulary, config.hidden])?;
    let mut x = decoder.g.gather(embedding, tokens, 0)?;
    for (index, layer) in config.layers.iter().enumerate() {
        let name = format!("model.layers.{index}");
        let mut attended = decoder.attend(&name, layer, x, [spans, pages, rotations])?;
        if index + 1 == config.layers.len() {
            // The other tokens have left their keys and values, and nothing reads their results.
            (x, attended) = (decoder.g.gather(x, rows, 0)?, decoder.g.gather(attended, rows, 0)?);
        }
        let output = format!("{name}.self_attn.o_proj");
        let projected = decoder.linear(&output, attended, config.hidden, config.has_output_bias)?;
        x = decoder.g.add(projected, x)?;
        x = decoder.feed_forward(&name, x)?;
    }
    let x = decoder.norm("model.norm", x)?;
    let logits = if config.ties_embeddings {
        decoder.g.naming.ties.insert("lm_head.weight".into(), EMBEDDING.into());
        decoder.g.linear(x, embedding, None)?
    } else {
        decoder.linear("lm_head", x, config.vocabulary, false)?
    };

    let mut g = decoder.g;
    let sampled = g.apply(Op::Decoding(DecodingOp::Sample), &[logits, settings])?;
    let sampled = g.slice(sampled, 1, 0, words_of::<Sampled>())?;
    // Old checkpoints hold the frequencies that the configuration gives.
    g.naming.unused.push("*.rotary_emb.inv_freq".into());
    g.naming.takes_adapters = true;
    g.entry("step", &inputs, &[("sampled", sampled)])?;
    g.seal()
}

impl Decoder<'_> {
    fn variable(&mut self, name: &str, shape: &[usize]) -> Result<Value> {
        self.g.variable_from(name, InitialValue::Absent(shape.into()))
    }

    fn width(&self, x: Value) -> Result<usize> {
        Ok(self.g.shape(x)?.last().and_then(|dim| dim.as_usize()).unwrap_or(0))
    }

    fn linear(&mut self, name: &str, x: Value, outputs: usize, has_bias: bool) -> Result<Value> {
        let weight = self.variable(&format!("{name}.weight"), &[outputs, self.width(x)?])?;
        let bias =
            has_bias.then(|| self.variable(&format!("{name}.bias"), &[outputs])).transpose()?;
        self.g.linear(x, weight, bias)
    }

    fn norm(&mut self, name: &str, x: Value) -> Result<Value> {
        let weight = self.variable(&format!("{name}.weight"), &[self.width(x)?])?;
        let normalized = self.g.rms_normalize(x, self.config.epsilon)?;
        self.g.mul(normalized, weight)
    }

    fn attend(&mut self, name: &str, layer: &Layer, x: Value, step: [Value; 3]) -> Result<Value> {
        let (attention, [spans, pages, rotations]) = (layer.attention, step);
        let x = self.norm(&format!("{name}.input_layernorm"), x)?;
        let mut operands = Vec::new();
        for (part, heads) in
            [("q", attention.heads), ("k", attention.kv_heads), ("v", attention.kv_heads)]
        {
            let (name, width) = (format!("{name}.self_attn.{part}"), heads * attention.head_dim);
            let mut projected =
                self.linear(&format!("{name}_proj"), x, width, self.config.has_qkv_bias)?;
            if self.config.has_qk_norm && part != "v" {
                let each =
                    self.g.reshape(projected, shape!["tokens", heads, attention.head_dim])?;
                let each = self.norm(&format!("{name}_norm"), each)?;
                projected = self.g.reshape(each, shape!["tokens", width])?;
            }
            operands.push(projected);
        }
        operands.extend([spans, pages].into_iter().chain(layer.is_rotary.then_some(rotations)));
        self.g.apply(Op::Decoding(DecodingOp::PagedAttention(attention)), &operands)
    }

    fn feed_forward(&mut self, name: &str, x: Value) -> Result<Value> {
        let Config { hidden, intermediate, has_mlp_bias, .. } = *self.config;
        let normed = self.norm(&format!("{name}.post_attention_layernorm"), x)?;
        let gate =
            self.linear(&format!("{name}.mlp.gate_proj"), normed, intermediate, has_mlp_bias)?;
        let up = self.linear(&format!("{name}.mlp.up_proj"), normed, intermediate, has_mlp_bias)?;
        let gated = self.g.expr(gate.silu() * up)?;
        let down = self.linear(&format!("{name}.mlp.down_proj"), gated, hidden, has_mlp_bias)?;
        self.g.add(down, x)
    }
}
