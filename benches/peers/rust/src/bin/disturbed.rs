//! Prints the 99th percentile of a small policy's runs, in seconds: with the other cores idle, and
//! while one of them restores the large model in the given folder once a second.

use anyhow::{Context, Result};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use steadygraph::{Model, Options, Session, TensorView, onnx};

const SECONDS: u32 = 3;
const BATCH: usize = 256;

fn main() -> Result<()> {
    let folder = PathBuf::from(std::env::args_os().nth(1).context("name a folder of fixtures")?);
    let policy = concat!(env!("CARGO_MANIFEST_DIR"), "/../../../examples/cartpole/policy.onnx");
    let options = || Options::default().threads(1);
    let mut session = Model::new(&onnx::load(policy)?, options())?.session()?;
    let large = Model::new(&onnx::load(folder.join("reloadable.onnx"))?, options())?;
    let restore =
        |turn: u32| large.restore(folder.join(format!("weights-{}.safetensors", turn % 2)));
    restore(1)?;

    let idle = slow_run(&mut session)?;
    let busy = std::thread::scope(|scope| {
        let restorer = scope.spawn(|| {
            (0..SECONDS).try_for_each(|turn| {
                restore(turn).map(|_| std::thread::sleep(Duration::from_secs(1)))
            })
        });
        let busy = slow_run(&mut session);
        restorer.join().ok().context("restoring panicked")??;
        busy
    })?;
    println!("[{idle}, {busy}]");
    Ok(())
}

fn slow_run(session: &mut Session) -> Result<f64> {
    let observations = [0.01f32; 4 * BATCH];
    let inputs = [TensorView::new(&observations[..], &[BATCH, 4])?];
    let (mut times, end) = (Vec::new(), Instant::now() + Duration::from_secs(SECONDS.into()));
    while Instant::now() < end {
        let start = Instant::now();
        session.run(&inputs)?;
        times.push(start.elapsed());
    }
    times.sort_unstable();
    Ok(times[times.len() * 99 / 100].as_secs_f64())
}
