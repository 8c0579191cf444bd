//! The loop: step, save, validate.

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
/// The steps that the recent loss is about the mean of.
const RECENT: f64 = 20.0;

/// Hears how a run is doing.
pub(crate) trait Watcher {
    /// Up to ten times a second.
    fn progress(&mut self, progress: &Progress);
    /// Something that the user should know.
    fn note(&mut self, note: &str);
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Progress {
    pub(crate) step: u64,
    /// The step that this start began at.
    pub(crate) first_step: u64,
    /// The whole epochs so far.
    pub(crate) epoch: u64,
    /// Of the last step.
    pub(crate) loss: Option<f64>,
    /// Of the last few.
    pub(crate) recent_loss: Option<f64>,
    /// Since this start's first step began.
    pub(crate) elapsed: Duration,
    pub(crate) rss_bytes: Option<usize>,
    /// Bad samples in training, each counted once.
    pub(crate) skipped: u64,
    /// The last validation, with its step.
    pub(crate) validation: Option<(u64, Score)>,
    /// The share that is done of a validation under way.
    pub(crate) validating: Option<f64>,
    /// It has reached its last step, and validated that.
    pub(crate) is_finished: bool,
}

/// A step's line in the metrics.
#[derive(Serialize)]
struct StepMetrics {
    step: u64,
    epoch: u64,
    loss: f64,
    lr: f64,
    step_seconds: f64,
    rss_bytes: Option<usize>,
}

/// What a validation adds to its step's line.
#[derive(Serialize)]
struct ValidationMetrics {
    validation_accuracy: f64,
    validation_loss: f64,
}

/// What a run that resumes reads back from its step's line.
#[derive(Default, Deserialize)]
struct ResumedMetrics {
    loss: Option<f64>,
    validation_accuracy: Option<f64>,
}

pub(super) struct Run<'a> {
    fit: &'a Fit,
    trainer: &'a mut Trainer,
    saver: &'a mut Saver,
    training: Loader,
    validation: Option<Loader>,
    /// The step and the time of the last checkpoint.
    saved: (u64, Instant),
    /// Whether the metrics have this step's validation.
    is_validated: bool,
    reporter: Reporter<'a>,
}

struct Reporter<'a> {
    progress: Progress,
    watcher: &'a mut dyn Watcher,
    started: Instant,
}

impl Reporter<'_> {
    fn is_due(&self) -> bool {
        self.started.elapsed() >= self.progress.elapsed + REPORT_INTERVAL
    }

    fn report(&mut self) {
        self.progress.elapsed = self.started.elapsed();
        self.progress.rss_bytes = rss_bytes_of(std::process::id());
        self.watcher.progress(&self.progress);
    }
}

impl<'a> Run<'a> {
    pub(super) fn new(
        fit: &'a Fit,
        trainer: &'a mut Trainer,
        saver: &'a mut Saver,
        training: Loader,
        validation: Option<Loader>,
        watcher: &'a mut dyn Watcher,
    ) -> Self {
        let (step, started) = (trainer.steps(), Instant::now());
        let resumed: ResumedMetrics = saver.writer.metrics.resumed_line().unwrap_or_default();
        let progress = Progress {
            step,
            first_step: step,
            epoch: training.epoch(),
            loss: resumed.loss,
            skipped: training.skipped(),
            ..Progress::default()
        };
        Self {
            fit,
            trainer,
            saver,
            training,
            validation,
            saved: (step, started),
            is_validated: resumed.validation_accuracy.is_some(),
            reporter: Reporter { progress, watcher, started },
        }
    }

    pub(super) fn until_stopped(mut self) -> Result<Progress> {
        let fit = self.fit;
        let epoch = self.training.samples_per_epoch().div_ceil((fit.batch * fit.accumulate) as u64);
        self.reporter.report();
        let is_finished = loop {
            let step = self.trainer.steps();
            let (is_last, is_at) =
                (step >= fit.steps, |every| step > 0 && step.is_multiple_of(every));
            // Saving comes first, since a validation may take long and a resume makes up for it.
            if is_last || fit.save_every.map_or(self.saved.1.elapsed() >= SAVE_INTERVAL, is_at) {
                self.save()?;
            }
            let is_due = is_at(fit.validate_every.unwrap_or(epoch)) && !self.is_validated;
            let was_interrupted = (is_last || is_due) && !self.validate()?;
            if is_last || fit.stop.load(Relaxed) {
                break is_last && !was_interrupted;
            }
            self.step()
                .map_err(|cause| with_cure(cause).context(format_args!("step {}", step + 1)))?;
        };
        self.save()?;
        self.reporter.report();
        Ok(Progress { is_finished, ..self.reporter.progress })
    }

    fn step(&mut self) -> Result<()> {
        let (started, rate) = (Instant::now(), self.fit.schedule.rate(self.trainer.steps()));
        let loss = self.learn(rate as f32)?;
        let progress = &mut self.reporter.progress;
        (progress.step, progress.epoch) = (self.trainer.steps(), self.training.epoch());
        (progress.loss, progress.skipped) = (Some(loss), self.training.skipped());
        let (recent, count) =
            (progress.recent_loss.unwrap_or(loss), progress.step - progress.first_step);
        progress.recent_loss = Some(recent + (loss - recent) / RECENT.min(count as f64));

        let (step_seconds, is_reported) = (started.elapsed().as_secs_f64(), self.reporter.is_due());
        if is_reported {
            self.reporter.report();
        }
        let Progress { step, epoch, rss_bytes, .. } = self.reporter.progress;
        self.is_validated = false;
        let log = &mut self.saver.writer.metrics;
        log.append(&StepMetrics { step, epoch, loss, lr: rate, step_seconds, rss_bytes })?;
        if is_reported { log.flush() } else { Ok(()) }
    }

    /// Gives the mean loss of the step's batches.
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
        if self.trainer.steps() > self.saved.0 {
            self.training.record(self.trainer)?;
            self.saver.save(self.trainer)?;
            self.saved = (self.trainer.steps(), Instant::now());
        }
        Ok(())
    }

    /// Whether it got to the end before the run was told to stop.
    fn validate(&mut self) -> Result<bool> {
        let Some(loader) = &mut self.validation else { return Ok(true) };
        let (reporter, samples) = (&mut self.reporter, loader.samples_per_epoch());
        // Each entry has its own arena and each loader its own buffers, so they take turns.
        self.trainer.trim();
        self.training.trim();
        let score = score::pass(self.trainer, loader, |score| {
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
                validation_loss: score.loss(),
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
