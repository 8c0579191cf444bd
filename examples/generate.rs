//! Streams a language model's reply, while it follows a folder of checkpoints.
//!
//! ```sh
//! cargo run --release --example generate -- HuggingFaceTB/SmolLM2-135M-Instruct "Name a colour." [FOLDER]
//! ```

use std::io::Write;
use std::time::Duration;
use steadygraph::generate::{Chat, LanguageModel, LanguageOptions, Sampling};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [source, prompt, folder @ ..] = &arguments[..] else {
        return Err("usage: generate MODEL PROMPT [FOLDER]".into());
    };
    let model = LanguageModel::load(source, LanguageOptions::new())?;
    let _follower = folder.first().map(|folder| model.follow(folder)).transpose()?;

    let mut generation = model.start([Chat::user(prompt)], &Sampling::new().max_tokens(200))?;
    let mut printed = 0;
    while !generation.is_finished() {
        generation.advance(Duration::MAX)?;
        let text = &generation.completions()[0].text;
        print!("{}", &text[printed..]);
        std::io::stdout().flush()?;
        printed = text.len();
    }
    let mut versions = generation.completions()[0].versions.clone();
    versions.dedup();
    println!("\n\nwritten by {} version(s) of the weights", versions.len());
    Ok(())
}
