//! Generates text from a cache of keys and values, and replaces the weights between every two
//! tokens: with the model's own, or in turn with any other checkpoints of it.
//!
//! ```text
//! python examples/generate/export.py distilbert/distilgpt2 FOLDER
//! cargo run --release -p generate -- FOLDER PROMPT [CHECKPOINT...]
//! ```

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};
use steadygraph::{Model, Options, State, TensorView, onnx};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const NEW_TOKENS: u32 = 40;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome =
        match &arguments[..] {
            [folder, prompt, others @ ..] => {
                let own = Path::new(folder).join("weights.safetensors");
                let checkpoints: Vec<_> =
                    [own].into_iter().chain(others.iter().map(PathBuf::from)).collect();
                generate(Path::new(folder), &prompt.to_string_lossy(), &checkpoints)
            }
            _ => Err("usage: generate FOLDER PROMPT [CHECKPOINT...], with a folder from export.py"
                .into()),
        };
    outcome
        .inspect_err(|cause| eprintln!("error: {cause}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

/// Each input `past.*` is the output `present.*` of the run before.
fn with_cache(path: &Path, capacity: usize) -> Result<Model> {
    let state = State::new().carry("past.*", "present.*").capacity("past", capacity);
    Ok(Model::new(&onnx::load(path)?.with_state(&state)?, Options::default())?)
}

fn generate(folder: &Path, prompt: &str, checkpoints: &[PathBuf]) -> Result<()> {
    let path = folder.join("tokenizer.json");
    let tokenizer =
        Tokenizer::from_file(&path).map_err(|cause| format!("{}: {cause}", path.display()))?;
    let (prompt, mut text) = (tokenizer.encode(prompt, true)?, tokenizer.decode_stream(true));
    let mut tokens: Vec<i64> = prompt.get_ids().iter().map(|&token| token.into()).collect();
    if tokens.is_empty() {
        return Err("the prompt is empty".into());
    }
    let model = with_cache(&folder.join("model.onnx"), tokens.len() + NEW_TOKENS as usize)?;
    let (mut session, mut running, mut restoring) =
        (model.session()?, Duration::ZERO, Duration::ZERO);

    for checkpoint in checkpoints.iter().cycle().take(NEW_TOKENS as usize) {
        for &token in &tokens {
            print!("{}", text.step(token as u32)?.unwrap_or_default());
        }
        std::io::stdout().flush()?;
        let started = Instant::now();
        model.restore(checkpoint)?;
        restoring += started.elapsed();

        let started = Instant::now();
        let outputs = session.run(&[TensorView::new(&tokens, &[1, tokens.len()])?])?;
        running += started.elapsed();
        let logits: &[f32] = outputs.named("logits")?.as_slice()?;
        let best = logits.iter().zip(0..).max_by(|a, b| a.0.total_cmp(b.0));
        tokens.splice(.., best.map(|(_, token)| token));
    }
    let (token, restore) = (running / NEW_TOKENS, restoring / NEW_TOKENS);
    println!("\n\nversion {}: {token:.1?} a token, {restore:.1?} a restore", model.version());
    println!("{}", model.memory());
    Ok(())
}
