//! Timed calls of a language model on tensor cores.

use crate::serve::serve;
use crate::{Result, language, on_gpu};
use serde_json::json;
use std::path::Path;
use steadygraph::Precision;
use steadygraph::generate::{LanguageModel, LanguageOptions, Sampling};

/// What rounding to bf16 may do to a log-probability.
const TOLERANCE: f32 = 0.1;

/// A way is the number of sequences, and then `reading` or `decoding`, which reads the prompts too.
pub(crate) fn time(folder: &Path, divisor: usize) -> Result {
    language::save_pretrained(folder, divisor)?;
    let (length, steps) = (128 / divisor as u32, 32 / divisor);
    let prompt = |index: u32| Vec::from_iter((0..length).map(|at| index * length + at));
    let options = LanguageOptions::new().runtime(on_gpu().precision(Precision::BF16));
    let model = LanguageModel::load(folder, options)?;
    let wanted = LanguageModel::load(folder, LanguageOptions::new())?.score(&[prompt(0)], 1.0)?;
    let found = model.score(&[prompt(0)], 1.0)?;
    if !found[0].iter().zip(&wanted[0]).all(|(a, b)| (a - b).abs() <= TOLERANCE) {
        return Err("the log-probabilities are not the CPU's".into());
    }

    serve(&json!({"steps": steps}), |way| {
        let (sequences, job) = way.split_once(' ').ok_or("a way has two words")?;
        let tokens = if job == "decoding" { 1 + steps } else { 1 };
        let prompts = (0..sequences.parse::<usize>()?.div_ceil(divisor) as u32).map(prompt);
        model.generate(prompts, &Sampling::new().max_tokens(tokens).ignore_eos(true).seed(0))?;
        Ok(())
    })
}
