//! The training loop of `fit`: step, save, validate.

use super::classifier::{LEARN, STEP};
use super::folder::Saver;
use super::{Fit, Score, score};
use crate::data::Loader;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::rss_bytes_of;
use crate::runtime::Trainer;
use crate::tensor::TensorView;
use serde::{Deserialize, Serialize};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

const REPORT_INTERVAL: Duration = Duration::from_millis(100);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
/// `recent_loss` is a moving average over about this many steps.
const LOSS_WINDOW: f64 = 20.0;

/// Receives a run's progress, to show it.
pub(crate) trait FitCallback {
    /// Called up to ten times a second.
    fn progress(&mut self, progress: &FitProgress);
    /// Called with a message that the user should see.
    fn note(&mut self, note: &str);
}

#[derive(Clone, Debug, Default)]
pub(crate) struct FitProgress {
    pub(crate) step: u64,
    /// The step that this process resumed from, or 0.
    pub(crate) first_step: u64,
    /// The number of completed epochs.
    pub(crate) epoch: u64,
    pub(crate) loss: Option<f64>,
    pub(crate) recent_loss: Option<f64>,
    /// The time since this process began its first step.
    pub(crate) elapsed: Duration,
    pub(crate) rss_bytes: Option<usize>,
    /// The number of bad samples in the training data, each counted once.
    pub(crate) skipped: u64,
    /// The last validation, with its step.
    pub(crate) validation: Option<(u64, Score)>,
    /// The fraction that is done of a validation under way.
    pub(crate) validating: Option<f64>,
    /// Whether the run has reached its last step, and validated that.
    pub(crate) is_finished: bool,
}

/// A step's line in the metrics.
#[derive(Serialize, Deserialize)]
struct StepMetrics {
    step: u64,
    epoch: u64,
    loss: f64,
    lr: f64,
    step_seconds: f64,
    rss_bytes: Option<usize>,
}

/// What a validation adds to its step's line.
#[derive(Serialize, Deserialize)]
struct ValidationMetrics {
    validation_accuracy: f64,
    /// JSON has null for an infinite loss.
    validation_loss: Option<f64>,
}

pub(super) struct TrainingLoop<'a> {
    fit: &'a Fit,
    trainer: &'a mut Trainer,
    saver: &'a mut Saver,
    training: Loader,
    validation: Option<Loader>,
    saved_step: u64,
    saved_at: Instant,
    /// Whether the metrics have this step's validation.
    is_validated: bool,
    reporter: Reporter<'a>,
}

struct Reporter<'a> {
    progress: FitProgress,
    callback: &'a mut dyn FitCallback,
    started: Instant,
}

impl Reporter<'_> {
    fn is_due(&self) -> bool {
        self.started.elapsed() >= self.progress.elapsed + REPORT_INTERVAL
    }

    fn report(&mut self) {
        self.progress.elapsed = self.started.elapsed();
        self.progress.rss_bytes = rss_bytes_of(std::process::id());
        self.callback.progress(&self.progress);
    }
}

impl<'a> TrainingLoop<'a> {
    pub(super) fn new(
        fit: &'a Fit,
        trainer: &'a mut Trainer,
        saver: &'a mut Saver,
        training: Loader,
        validation: Option<Loader>,
        callback: &'a mut dyn FitCallback,
    ) -> Self {
        let (step, started) = (trainer.steps(), Instant::now());
        let is_validated = saver.writer.metrics.resumed_line::<ValidationMetrics>().is_some();
        let progress = FitProgress {
            step,
            first_step: step,
            epoch: training.epoch(),
            loss: saver.writer.metrics.resumed_line().map(|line: StepMetrics| line.loss),
            skipped: training.skipped(),
            ..FitProgress::default()
        };
        Self {
            fit,
            trainer,
            saver,
            training,
            validation,
            saved_step: step,
            saved_at: started,
            is_validated,
            reporter: Reporter { progress, callback, started },
        }
    }

    pub(super) fn until_stopped(mut self) -> Result<FitProgress> {
        let fit = self.fit;
        let steps_per_epoch =
            self.training.samples_per_epoch().div_ceil((fit.batch * fit.accumulate) as u64);
        self.reporter.report();
        let is_finished = loop {
            let step = self.trainer.steps();
            let (is_last, is_at) =
                (step >= fit.steps, |every| step > 0 && step.is_multiple_of(every));
            // Saving comes first, since a validation may take long and a resume makes up for it.
            if is_last || fit.save_every.map_or(self.saved_at.elapsed() >= SAVE_INTERVAL, is_at) {
                self.save()?;
            }
            let is_due = is_at(fit.validate_every.unwrap_or(steps_per_epoch)) && !self.is_validated;
            let was_interrupted = (is_last || is_due) && !self.validate()?;
            if is_last || fit.stop.load(Relaxed) {
                break is_last && !was_interrupted;
            }
            self.step()
                .map_err(|cause| with_cure(cause).context(format_args!("step {}", step + 1)))?;
        };
        self.save()?;
        self.reporter.report();
        Ok(FitProgress { is_finished, ..self.reporter.progress })
    }

    fn step(&mut self) -> Result<()> {
        let (started, rate) = (Instant::now(), self.fit.schedule.rate(self.trainer.steps()));
        let loss = self.learn(rate as f32)?;
        let progress = &mut self.reporter.progress;
        (progress.step, progress.epoch) = (self.trainer.steps(), self.training.epoch());
        (progress.loss, progress.skipped) = (Some(loss), self.training.skipped());
        let (recent, count) =
            (progress.recent_loss.unwrap_or(loss), progress.step - progress.first_step);
        progress.recent_loss = Some(recent + (loss - recent) / LOSS_WINDOW.min(count as f64));

        let (step_seconds, is_reported) = (started.elapsed().as_secs_f64(), self.reporter.is_due());
        if is_reported {
            self.reporter.report();
        }
        let FitProgress { step, epoch, rss_bytes, .. } = self.reporter.progress;
        self.is_validated = false;
        let log = &mut self.saver.writer.metrics;
        log.append(&StepMetrics { step, epoch, loss, lr: rate, step_seconds, rss_bytes })?;
        if is_reported { log.flush() } else { Ok(()) }
    }

    /// Takes one optimizer step, and returns the mean loss of its batches.
    fn learn(&mut self, rate: f32) -> Result<f64> {
        let (rate, batches) = ([rate], self.fit.accumulate);
        let (rate, mut losses) = (TensorView::new(&rate, &[])?, 0.0);
        for _ in 0..batches {
            let batch = self.training.next_batch()?.expect("training has no end");
            let inputs = [batch.x(), batch.labels(), rate.clone()];
            let outputs =
                self.trainer.run(LEARN, if batches > 1 { &inputs[..2] } else { &inputs })?;
            losses += f64::from(outputs.get(0)?.as_slice::<f32>()?[0]);
        }
        if batches > 1 {
            self.trainer.run(STEP, &[rate])?;
        }
        Ok(losses / batches as f64)
    }

    fn save(&mut self) -> Result<()> {
        if self.trainer.steps() > self.saved_step {
            self.training.record(self.trainer)?;
            self.saver.save(self.trainer)?;
            (self.saved_step, self.saved_at) = (self.trainer.steps(), Instant::now());
        }
        Ok(())
    }

    /// Returns whether the validation reached its end before the run was told to stop.
    fn validate(&mut self) -> Result<bool> {
        let Some(loader) = &mut self.validation else { return Ok(true) };
        let (reporter, samples) = (&mut self.reporter, loader.samples_per_epoch());
        // Each entry has its own arena and each loader its own buffers, so they take turns.
        self.trainer.trim();
        self.training.trim();
        let score = score::score_epoch(self.trainer, loader, |score| {
            reporter.progress.validating = Some(score.samples as f64 / samples as f64);
            if reporter.is_due() {
                reporter.report();
            }
            !self.fit.stop.load(Relaxed)
        });
        self.trainer.trim();
        loader.trim();
        reporter.progress.validating = None;
        let score = score.map_err(|cause| cause.context("validating"))?;
        let Some(score) = score else { return Ok(false) };
        reporter.progress.validation = Some((self.trainer.steps(), score));
        if !std::mem::replace(&mut self.is_validated, true) {
            self.saver.writer.metrics.extend_last_line(&ValidationMetrics {
                validation_accuracy: score.accuracy(),
                validation_loss: Some(score.loss()),
            })?;
        }
        Ok(true)
    }
}

fn with_cure(cause: Error) -> Error {
    let cure = match cause.kind() {
        ErrorKind::NonFinite => "look for NaN in the data, or lower --lr",
        ErrorKind::OutOfMemory => "a smaller --batch takes less, and --accumulate makes up for it",
        _ => return cause,
    };
    Error::new(cause.kind(), format!("{cause}\n{cure}"))
}
