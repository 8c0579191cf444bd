//! The Rust end of the protocol in `peerbench/contestant.py`, and its timing loop.

use std::hint::black_box;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;

const CHECKED_CALLS: usize = 3;
const CHUNK: Duration = Duration::from_millis(2);
/// Slow calls stretch a slice, within a limit, so that its median still sheds outliers.
const MIN_CHUNKS: usize = 5;
const STRETCH: Duration = Duration::from_secs(1);

/// Collects outputs from the checked calls, and costs the timed ones a branch.
pub struct Probe(Option<Vec<Vec<f32>>>);

impl Probe {
    /// Whether the checked calls are over.
    #[inline]
    pub fn is_timed(&self) -> bool {
        self.0.is_none()
    }

    /// Keeps what `output` returns, or skips it if this call is being timed.
    #[inline]
    pub fn record(&mut self, output: impl FnOnce() -> Result<Vec<f32>>) -> Result<()> {
        // Opaque, or the compiler could drop work whose result a timed call never reads.
        black_box(&output);
        if let Some(outputs) = &mut self.0 {
            outputs.push(output()?);
        }
        Ok(())
    }
}

/// Reports the outputs of `call`, then times it on request until standard input ends.
pub fn serve(mut call: impl FnMut(&mut Probe) -> Result<()>) -> Result<()> {
    let mut probe = Probe(Some(Vec::new()));
    for _ in 0..CHECKED_CALLS {
        call(&mut probe)?;
    }
    // As one string, megabytes of outputs would count towards the contestant's memory.
    serde_json::to_writer(io::stdout().lock(), &probe.0.take())?;
    println!();

    for line in io::stdin().lines() {
        let slice = Duration::try_from_secs_f64(line?.parse()?)?;
        println!("{}", seconds_per_call(|| call(&mut probe), slice)?);
    }
    Ok(())
}

/// Serves a job whose timed calls include taking the output.
pub fn serve_outputs(output: impl Fn() -> Result<Vec<f32>>) -> Result<()> {
    serve(|probe| output().and_then(|output| probe.record(|| Ok(output))))
}

/// Serves a side that restores by loading a new model from each of two files in turn.
///
/// A timed call loads one model and drops it. Only the checked calls ask for its `output`.
pub fn serve_reloads<M>(
    files: &[PathBuf; 2],
    load: impl Fn(&Path) -> Result<M>,
    output: impl Fn(M) -> Result<Vec<f32>>,
) -> Result<()> {
    let mut next = 0;
    serve(|probe| {
        let model = load(&files[next])?;
        next = 1 - next;
        probe.record(|| output(model))
    })
}

/// The median over chunks of calls, each long enough to hide the clock's cost.
fn seconds_per_call(mut call: impl FnMut() -> Result<()>, slice: Duration) -> Result<f64> {
    // Warms the caches and wakes the pool, so that the chunks are sized at full speed.
    let deadline = Instant::now() + slice / 5;
    while Instant::now() < deadline {
        call()?;
    }

    let mut chunk = |calls: u32| -> Result<Duration> {
        let start = Instant::now();
        for _ in 0..calls {
            call()?;
        }
        Ok(start.elapsed())
    };
    let mut calls = 1;
    let mut first = chunk(calls)?;
    while first < CHUNK {
        calls *= 2;
        first = chunk(calls)?;
    }

    let deadline = Instant::now() + slice * 4 / 5;
    let mut times = vec![first];
    while Instant::now() < if times.len() < MIN_CHUNKS { deadline + STRETCH } else { deadline } {
        times.push(chunk(calls)?);
    }
    times.sort_unstable();
    let median = (times[(times.len() - 1) / 2] + times[times.len() / 2]) / 2;
    Ok(median.as_secs_f64() / f64::from(calls))
}
