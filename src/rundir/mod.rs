//! The folder of a training run, for `fit` and for rollout jobs alike: its checkpoints, the model as
//! an ONNX file, and `metrics.jsonl`.
//!
//! A run [inspects](RunFolder::inspect) the folder, resumes from it and decides whether it may write
//! there, all without changing anything. Only then does it [lock](RunFolder::lock) the folder.
#![forbid(unsafe_code)]

mod events;
mod metrics;

pub use events::EventFile;
pub(crate) use metrics::MetricsLog;

use crate::checkpoint::discover::recovery::{self, Resumed};
use crate::checkpoint::{Publisher, store};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::onnx::metadata::ModelTemplate;
use crate::runtime::Trainer;
use std::path::{Path, PathBuf};

const METRICS_FILE: &str = "metrics.jsonl";

/// A run's folder as it was found. Nothing here writes to it.
pub(crate) struct RunFolder {
    /// The path is absolute, so that a change of directory does not move the run.
    pub(crate) path: PathBuf,
    pub(crate) model_path: PathBuf,
    pub(crate) newest_checkpoint: Option<PathBuf>,
}

/// Writes to a run's folder, and keeps other runs out of it until it is dropped.
pub(crate) struct RunWriter {
    pub(crate) metrics: MetricsLog,
    /// The model's file without its weights, which come from the trainer at each save.
    pub(crate) model: ModelTemplate,
    model_path: PathBuf,
    /// The publisher holds the folder's lock.
    publisher: Publisher,
}

impl RunFolder {
    /// The folder need not exist. `model_file` is the name of the run's ONNX file in it.
    pub(crate) fn inspect(path: &Path, model_file: &str) -> Result<Self> {
        ensure!(
            !store::is_remote(path),
            Unsupported,
            "{} is a URL, and a run needs a folder, to keep its model and metrics beside its \
             checkpoints",
            path.display()
        );
        let path = store::absolute(path)?;
        metrics::check_version(&path.join(METRICS_FILE))?;
        let newest_checkpoint = newest_checkpoint_in(&path)?;
        Ok(Self { model_path: path.join(model_file), newest_checkpoint, path })
    }

    /// The model or the metrics that are there already, which a run from step 0 would overwrite.
    pub(crate) fn existing_result(&self) -> Option<PathBuf> {
        // A run that was killed before its first checkpoint leaves an empty log.
        let has_lines = |log: &PathBuf| log.metadata().is_ok_and(|log| log.len() > 0);
        let model = Some(self.model_path.clone()).filter(|path| path.symlink_metadata().is_ok());
        model.or(Some(self.path.join(METRICS_FILE)).filter(has_lines))
    }

    /// For a run that has nothing to resume from. `cure` ends the message.
    pub(crate) fn refuse_to_overwrite(&self, cure: &str) -> Result<()> {
        let Some(path) = self.existing_result() else { return Ok(()) };
        Err(error!(
            Mismatch,
            "{} would be overwritten, and has no checkpoint beside it to resume from; {cure}",
            path.display()
        ))
    }

    /// Tries `resume`, which returns the step, on each checkpoint from the newest until one is
    /// undamaged. The result is `None` if there are no checkpoints.
    pub(crate) fn resume(
        &self,
        resume: impl FnMut(&Path) -> Result<u64>,
    ) -> Result<Option<Resumed>> {
        recovery::resume_newest(&self.path, resume)
    }

    /// Resumes an agent's trainer, or makes sure that a fresh start overwrites nothing. `step_of`
    /// may refuse the checkpoint that was read, and `rule` ends a refusal's message.
    pub(crate) fn resume_trainer(
        &self,
        trainer: &mut Trainer,
        rule: &str,
        mut step_of: impl FnMut(&Trainer, &Path) -> Result<u64>,
    ) -> Result<Option<Resumed>> {
        let resumed = self.resume(|path| match trainer.resume(path) {
            Ok(()) => step_of(trainer, path),
            // The cause would advise rules for a binding, and a resume takes none.
            Err(cause) if cause.kind() == ErrorKind::Mismatch => Err(error!(
                Mismatch,
                "{} does not fit this agent, and may be another job's; {rule}",
                path.display()
            )),
            Err(cause) => Err(cause),
        })?;
        if resumed.is_none() {
            self.refuse_to_overwrite(rule)?;
        }
        Ok(resumed)
    }

    /// Takes the folder for a run that goes on from `step`, and drops the metrics of later steps.
    pub(crate) fn lock(&self, step: u64, model: ModelTemplate) -> Result<RunWriter> {
        let publisher = Publisher::new(&self.path)?.resuming(self.newest_checkpoint.is_some());
        ensure!(
            newest_checkpoint_in(&self.path)? == self.newest_checkpoint,
            Busy,
            "another run has just saved in {}",
            self.path.display()
        );
        let metrics = MetricsLog::open(&self.path.join(METRICS_FILE), step)?;
        Ok(RunWriter { metrics, model, model_path: self.model_path.clone(), publisher })
    }
}

pub(crate) fn newest_checkpoint_in(folder: &Path) -> Result<Option<PathBuf>> {
    Ok(recovery::checkpoints_in(folder)?.into_iter().next())
}

impl RunWriter {
    /// Returns the checkpoint's path.
    pub(crate) fn save_checkpoint(&mut self, trainer: &Trainer) -> Result<PathBuf> {
        self.save_checkpoint_as(trainer, trainer.steps())
    }

    /// For a run that counts other steps than its optimizer's.
    pub(crate) fn save_checkpoint_as(&mut self, trainer: &Trainer, step: u64) -> Result<PathBuf> {
        self.metrics.sync()?;
        trainer.with_tensors(|tensors| self.publisher.publish(tensors, step))
    }

    pub(crate) fn generation(&self) -> u64 {
        self.publisher.generation()
    }

    pub(crate) fn save_model(&self, trainer: &Trainer) -> Result<()> {
        trainer.with_tensors(|tensors| self.model.write(&self.model_path, tensors))
    }

    /// Writes both from the trainer's own memory, or from one copy of a GPU's. The checkpoint comes
    /// first, so that it is not lost if the model cannot be written.
    pub(crate) fn save_checkpoint_and_model(&mut self, trainer: &Trainer) -> Result<PathBuf> {
        let step = trainer.steps();
        self.metrics.sync()?;
        trainer.with_tensors(|tensors| {
            let checkpoint = self.publisher.publish(tensors.iter().cloned(), step)?;
            self.model.write(&self.model_path, tensors).map_err(|cause| {
                let cure = format!("step {step} has its checkpoint, and the same command resumes");
                Error::new(cause.kind(), format!("{cause}\n{cure}"))
            })?;
            Ok(checkpoint)
        })
    }

    /// Tells followers that the run has reached its end.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.metrics.sync()?;
        self.publisher.finish()
    }
}
