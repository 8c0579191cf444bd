//! How well a classifier does on a data set.

use super::classifier::{Classifier, SCORE};
use crate::checkpoint::Binding;
use crate::data::Loader;
use crate::error::{Result, ensure};
use crate::runtime::{Model, Options, Outputs, Session, Trainer};
use crate::tensor::{Tensor, TensorView};
use std::path::Path;

/// Sums over the samples so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Score {
    pub(crate) samples: u64,
    pub(crate) correct: u64,
    /// The number of bad samples, which are in none of the other sums.
    pub(crate) skipped: u64,
    correct_top5: u64,
    loss_sum: f64,
}

impl Score {
    pub(crate) fn accuracy(&self) -> f64 {
        self.correct as f64 / self.samples as f64
    }

    pub(crate) fn top5_accuracy(&self) -> f64 {
        self.correct_top5 as f64 / self.samples as f64
    }

    /// The mean cross entropy.
    pub(crate) fn loss(&self) -> f64 {
        self.loss_sum / self.samples as f64
    }

    fn add(&mut self, logits: &[f32], label: usize) {
        let (target, largest) = (logits[label], logits.iter().copied().fold(f32::MIN, f32::max));
        // A tie goes to the first, as in `argmax`.
        let is_ahead =
            |&(class, &logit): &(usize, &f32)| logit > target || (logit == target && class < label);
        let rank = logits.iter().enumerate().filter(is_ahead).count();
        let sum: f64 = logits.iter().map(|&logit| f64::from(logit - largest).exp()).sum();
        self.samples += 1;
        self.correct += u64::from(rank == 0);
        self.correct_top5 += u64::from(rank < 5);
        self.loss_sum += sum.ln() - f64::from(target - largest);
    }
}

/// A trainer or a session that has the entry [`SCORE`].
pub(super) trait Scorer {
    /// The model's batch size, if that is fixed.
    fn fixed_batch(&self) -> Option<usize>;
    fn score(&mut self, x: TensorView<'_>) -> Result<Outputs<'_>>;
}

impl Scorer for Trainer {
    fn fixed_batch(&self) -> Option<usize> {
        self.entries()[0].inputs()[0].shape()[0].as_usize()
    }

    fn score(&mut self, x: TensorView<'_>) -> Result<Outputs<'_>> {
        self.run(SCORE, &[x])
    }
}

impl Scorer for Session {
    fn fixed_batch(&self) -> Option<usize> {
        self.entry().inputs()[0].shape()[0].as_usize()
    }

    fn score(&mut self, x: TensorView<'_>) -> Result<Outputs<'_>> {
        self.run(&[x])
    }
}

/// Scores one epoch of a loader, with a checkpoint's weights or the classifier's own. Also returns
/// the checkpoint's step, if that is known.
pub(crate) fn evaluate(
    classifier: Classifier,
    weights: Option<(&Path, &Binding)>,
    options: Options,
    loader: &mut Loader,
    mut watch: impl FnMut(&Score),
) -> Result<(Score, Option<u64>)> {
    // A model that samples gets the same score each time.
    let model = Model::new(&classifier.scoring()?, options.seed(0))?;
    if let Some((checkpoint, binding)) = weights {
        model.restore_with(checkpoint, binding)?;
        model.trim();
    }
    let score = score_epoch(&mut model.session()?, loader, |score| {
        watch(score);
        true
    })?;
    Ok((score.unwrap_or_default(), model.version().step()))
}

/// Asks `keep_going` before each batch, and returns `None` if that says no.
pub(super) fn score_epoch(
    scorer: &mut impl Scorer,
    loader: &mut Loader,
    mut keep_going: impl FnMut(&Score) -> bool,
) -> Result<Option<Score>> {
    let mut score = Score::default();
    while keep_going(&score) {
        let Some(batch) = loader.next_batch()? else {
            return Ok(Some(Score { skipped: loader.skipped(), ..score }));
        };
        let full = scorer.fixed_batch().filter(|&full| full > batch.size());
        let padded = full.map(|full| padded(&batch.x(), full)).transpose()?;
        let logits = scorer.score(padded.as_ref().map_or(batch.x(), Tensor::view))?.get(0)?;
        let rows = logits.as_slice::<f32>()?.chunks(logits.shape()[1]);
        for (logits, &label) in rows.zip(batch.labels().as_slice::<i64>()?) {
            ensure!(
                logits.iter().all(|&logit| logit < f32::INFINITY),
                NonFinite,
                "the model's scores for sample {} are not finite",
                score.samples
            );
            // The loader has checked the label against the classes.
            score.add(logits, label as usize);
        }
    }
    Ok(None)
}

fn padded(x: &TensorView<'_>, samples: usize) -> Result<Tensor> {
    let given = x.as_bytes()?;
    Tensor::filled(x.dtype(), &[&[samples], &x.shape()[1..]].concat(), |bytes| {
        bytes[..given.len()].copy_from_slice(given);
        Ok(())
    })
}

#[cfg(test)]
mod tests {
    use super::Score;

    #[test]
    fn a_tie_is_right_only_for_the_first_class() {
        let mut score = Score::default();
        (0..8).for_each(|label| score.add(&[1000.0; 8], label));
        assert_eq!((score.accuracy(), score.top5_accuracy()), (1.0 / 8.0, 5.0 / 8.0));
        assert!((score.loss() - 8f64.ln()).abs() < 1e-12);
    }
}
