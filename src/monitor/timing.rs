//! Medians of things that may be faster than the clock.

use crate::error::Result;
use std::time::{Duration, Instant};

/// The median time of a call in microseconds, over about `budget` after a warm-up.
pub(crate) fn median_micros(budget: Duration, mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    /// Calls are timed in batches this long, so that reading the clock does not count.
    const MIN_SAMPLE_TIME: Duration = Duration::from_micros(100);
    const MIN_SAMPLES: usize = 5;
    let mut time = |calls: u32| {
        let started = Instant::now();
        (0..calls).try_for_each(|_| call()).map(|()| started.elapsed())
    };
    let (mut calls, started) = (1, Instant::now());
    time(2)?;
    while started.elapsed() < budget / 10 {
        calls *= if time(calls)? < MIN_SAMPLE_TIME { 2 } else { 1 };
    }
    let mut samples = Vec::new();
    while samples.len() < MIN_SAMPLES || started.elapsed() < budget {
        samples.push(time(calls)?);
    }
    samples.sort_unstable();
    Ok(samples[samples.len() / 2].as_secs_f64() * 1e6 / f64::from(calls))
}
