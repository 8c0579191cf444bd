//! Setting a share of a source aside for validation.

use super::sampler::{fraction, part_containing, random_below};
use super::{Samples, Source};
use crate::error::{Result, ensure};
use crate::graph::mix;
use crate::tensor::DType;
use std::ops::Range;
use std::sync::Arc;

/// This is enough to reach every class of a sorted set, and few enough to leave reads long.
const MAX_STRIPES: u64 = 8192;

/// Splits a source into the samples to train on and the `share` that is held out.
///
/// The held samples are spread evenly over the source, so a set in class order keeps its
/// proportions. They do not depend on a seed, so a later evaluation finds the same ones.
pub fn hold_out(source: Arc<dyn Source>, share: f64) -> Result<(Arc<dyn Source>, Arc<dyn Source>)> {
    let held = (source.samples() as f64 * share).round() as u64;
    ensure!(
        (1..source.samples()).contains(&held),
        InvalidArgument,
        "holding out {share} of {} samples leaves one side empty",
        source.samples()
    );
    let kept = source.samples() - held;
    let side = |is_held| Arc::new(HoldoutSide { source: Arc::clone(&source), kept, held, is_held });
    Ok((side(false), side(true)))
}

/// The training or the held-out side of a source. The source is cut into stripes, each with one run
/// of held samples somewhere in it.
struct HoldoutSide {
    source: Arc<dyn Source>,
    kept: u64,
    held: u64,
    is_held: bool,
}

impl HoldoutSide {
    /// The source's indices for sample `index` and for the rest of its run of neighbours.
    fn run_at(&self, index: u64) -> Range<u64> {
        let stripes = self.held.min(self.kept).min(MAX_STRIPES);
        let stripe = part_containing(index, self.samples(), stripes);
        let [kept, held] = [self.kept, self.held]
            .map(|all| fraction(all, stripe, stripes)..fraction(all, stripe + 1, stripes));
        // At a fixed place, the run could fall on one class of a set whose classes take turns.
        let cut = kept.start + random_below(mix(3, stripe), kept.end - kept.start + 1);
        match (self.is_held, index < cut) {
            (true, _) => cut + index..cut + held.end,
            (false, true) => held.start + index..held.start + cut,
            (false, false) => held.end + index..held.end + kept.end,
        }
    }
}

impl Source for HoldoutSide {
    fn samples(&self) -> u64 {
        if self.is_held { self.held } else { self.kept }
    }

    fn dtype(&self) -> DType {
        self.source.dtype()
    }

    fn shape(&self) -> &[usize] {
        self.source.shape()
    }

    fn classes(&self) -> Result<usize> {
        self.source.classes()
    }

    fn read(&self, first: u64, to: &mut Samples<'_>) -> Result<()> {
        let mut place = 0;
        while place < to.labels.len() {
            let run = self.run_at(first + place as u64);
            let count = (to.labels.len() - place).min((run.end - run.start) as usize);
            self.source.read(run.start, &mut to.slice(place, count))?;
            place += count;
        }
        Ok(())
    }

    fn prefetch(&self, mut samples: Range<u64>) {
        while !samples.is_empty() {
            let run = self.run_at(samples.start);
            let count = (samples.end - samples.start).min(run.end - run.start);
            self.source.prefetch(run.start..run.start + count);
            samples.start += count;
        }
    }

    fn class_names(&self) -> &[String] {
        self.source.class_names()
    }

    fn name(&self, index: u64) -> String {
        self.source.name(self.run_at(index).start)
    }

    fn prefers_runs(&self) -> bool {
        self.source.prefers_runs()
    }

    fn identity(&self) -> u64 {
        mix(mix(self.source.identity(), self.held), self.is_held.into())
    }

    fn checksums(&self) -> Result<Vec<(String, Option<u32>)>> {
        self.source.checksums()
    }

    fn revision(&self, index: u64) -> u64 {
        self.source.revision(self.run_at(index).start)
    }
}
