//! What `fit` adds to a run's folder: `fit.json`, which says whose it is, and the model's metadata.
//!
//! The model is written after each checkpoint, and not before the first. A kill can leave it one save
//! behind, until the run resumes.

use super::MODEL_FILE;
use super::classifier::PROPERTY;
use super::config::{CONFIG_FILE, FitConfig};
use super::trained::{self, ModelMetadata};
use crate::checkpoint::discover::markers::FINISHED;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::onnx::metadata::ModelTemplate;
use crate::rundir::{RunFolder, RunWriter, newest_checkpoint_in};
use crate::runtime::Trainer;
use std::path::Path;

/// Saves a fit to its folder, which it has locked.
pub(super) struct Saver {
    pub(super) writer: RunWriter,
    /// The metadata of the model's file as it is on disk.
    metadata: ModelMetadata,
}

/// Refuses a folder in which the run of `config` would replace anything but its own past. Returns the
/// step of the model that the run has written there, or 0.
pub(super) fn check_owner(folder: &RunFolder, config: &FitConfig) -> Result<u64> {
    let Some(first) = FitConfig::read(&folder.path)? else {
        let Some(path) = folder.newest_checkpoint.clone().or(folder.existing_result()) else {
            return Ok(0);
        };
        let cause = error!(Mismatch, "it has {} and no {CONFIG_FILE}", path.display());
        return Err(blame_other_run(&folder.path, cause));
    };
    // A run that resumes mends a model that is damaged.
    let model = ModelMetadata::read(&folder.model_path).ok().flatten();
    if folder.newest_checkpoint.is_none() {
        // Only `--steps 0` writes a model at step 0. Metrics alone are those of a run that failed
        // before it saved, unless it has finished.
        let has = |name: &str| folder.path.join(name).symlink_metadata().is_ok();
        if model.map_or(has(MODEL_FILE) || has(FINISHED), |model| model.step > 0) {
            folder.refuse_to_overwrite("give another --dir, or remove this one")?;
        }
        return Ok(0);
    }
    config.check_same_run(&first).map_err(|cause| blame_other_run(&folder.path, cause))?;
    let Some(model) = model else { return Ok(0) };
    ensure!(
        config.portable().check_same_run(&model.config).is_ok(),
        Mismatch,
        "{} is another run's model, and would be overwritten; move it away",
        folder.model_path.display()
    );
    Ok(model.step)
}

/// The config of the run in a folder, if that has a checkpoint to resume from.
pub(crate) fn config_to_resume(folder: &Path) -> Result<Option<FitConfig>> {
    Ok(newest_checkpoint_in(folder)?.and(FitConfig::read(folder)?))
}

/// Rewords a mismatch, which means that the folder is another run's.
pub(super) fn blame_other_run(folder: &Path, cause: Error) -> Error {
    if cause.kind() != ErrorKind::Mismatch {
        return cause;
    }
    let folder = folder.display();
    error!(
        Mismatch,
        "{folder} belongs to another run: {cause}. Give another --dir, with `--weights {folder}` \
         to start from that run's weights"
    )
}

impl Saver {
    /// The trainer has resumed from the folder, if that has a checkpoint. `model_step` is what
    /// [`check_owner`] returned.
    pub(super) fn lock(
        folder: &RunFolder,
        config: &FitConfig,
        model_step: u64,
        skeleton: ModelTemplate,
        trainer: &mut Trainer,
    ) -> Result<Self> {
        let metadata = ModelMetadata { config: config.portable(), step: model_step };
        // What would fail at each save fails before the first step.
        metadata.to_text()?;
        trained::record_config(trainer, &metadata.config)?;
        let mut saver = Self { writer: folder.lock(trainer.steps(), skeleton)?, metadata };
        if folder.newest_checkpoint.is_some() {
            saver.save_model(trainer)?;
            return Ok(saver);
        }
        // An untrained model must not come to lie beside checkpoints.
        match std::fs::remove_file(&folder.model_path) {
            Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
                Err(Error::io("remove", &folder.model_path, &cause))
            }
            _ => config.write(&folder.path).map(|()| saver),
        }
    }

    pub(super) fn save(&mut self, trainer: &Trainer) -> Result<()> {
        match self.advance_model_to(trainer.steps())? {
            true => self.writer.save_checkpoint_and_model(trainer).map(drop),
            false => self.writer.save_checkpoint(trainer).map(drop),
        }
    }

    /// A run of no steps has no checkpoint, and gives the model that it would have started from.
    pub(super) fn finish(mut self, trainer: &Trainer) -> Result<()> {
        if trainer.steps() == 0 {
            self.save_model(trainer)?;
        }
        self.writer.finish()
    }

    fn save_model(&mut self, trainer: &Trainer) -> Result<()> {
        if self.advance_model_to(trainer.steps())? {
            self.writer.save_model(trainer)?;
        }
        Ok(())
    }

    /// Returns whether the model is to be written at this step. A run that went back to an earlier
    /// checkpoint keeps the later model until it has caught up.
    fn advance_model_to(&mut self, step: u64) -> Result<bool> {
        if step < self.metadata.step {
            return Ok(false);
        }
        self.metadata.step = step;
        self.writer.model.set_property(PROPERTY, self.metadata.to_text()?);
        Ok(true)
    }
}
