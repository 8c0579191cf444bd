//! Streams one epoch of the data set that `STEADYGRAPH_DATA` names, and prints what that took.
//! `scripts/check-streaming` compares it with a plain read.

use std::hint::black_box;
use std::time::Instant;
use steadygraph::data::{self, Loader, Loading, Reading};

fn main() -> steadygraph::Result<()> {
    let Some(path) = std::env::var_os("STEADYGRAPH_DATA") else {
        eprintln!("set STEADYGRAPH_DATA to a data set, or run scripts/check-streaming");
        return Ok(());
    };
    let start = Instant::now();
    let source = data::open(path, &Reading::default())?;
    let mut loader = Loader::training(source, Loading::batches_of(32))?;
    while loader.epoch() == 0 {
        black_box(loader.next_batch()?);
    }
    let (samples, seconds) = (loader.samples_per_epoch(), start.elapsed().as_secs_f64());
    println!(r#"{{"samples": {samples}, "seconds": {seconds}}}"#);
    Ok(())
}
