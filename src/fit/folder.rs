//! A run's folder: which run may write there, and the model's file that goes with its checkpoints.
//!
//! The model is written after each checkpoint, which is thus never lost for its sake, and not before
//! the first. A kill can leave it one save behind, until the run resumes.

use super::card::{CARD_FILE, Card};
use super::classifier::PROPERTY;
use super::{METRICS_FILE, MODEL_FILE, trained};
use crate::checkpoint::discover::{markers::FINISHED, recovery};
use crate::checkpoint::{Publisher, store};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::onnx::metadata::Skeleton;
use crate::runtime::Trainer;
use crate::tensor::TensorView;
use std::path::{Path, PathBuf};

/// What a folder held when it was found fit for a run.
#[derive(Default)]
pub(super) struct Vacancy {
    has_checkpoints: bool,
    /// That of the model's file, if this run wrote it.
    model_step: u64,
}

/// A folder that one run has locked.
pub(super) struct Folder {
    path: PathBuf,
    card: Card,
    skeleton: Skeleton,
    publisher: Publisher,
    model_step: u64,
}

/// Refuses a folder in which the run of `card` would replace anything but its own past.
pub(super) fn check(folder: &Path, card: &Card) -> Result<Vacancy> {
    let is_local = !store::is_remote(folder);
    ensure!(is_local, Unsupported, "a run keeps its metrics in a folder, so --dir must be one");
    let newest = newest_in(folder)?;
    let has = |name: &str| folder.join(name).symlink_metadata().is_ok();
    let result = [MODEL_FILE, METRICS_FILE].into_iter().find(|name| has(name));
    let result = result.map(|name| folder.join(name));
    let Some(first) = Card::read(folder)? else {
        return newest.or(result).map_or(Ok(Vacancy::default()), |path| {
            Err(taken(folder, error!(Mismatch, "it has {} and no {CARD_FILE}", path.display())))
        });
    };
    // A run that resumes mends a model that is damaged.
    let written = trained::card_in_model(&folder.join(MODEL_FILE)).ok().flatten();
    if newest.is_none() {
        // Only `--steps 0` writes a model at step 0. Metrics alone are those of a run that failed
        // before it saved, unless it has finished.
        let is_unsaved = written.map_or(!has(MODEL_FILE) && !has(FINISHED), |(_, step)| step == 0);
        return result.filter(|_| !is_unsaved).map_or(Ok(Vacancy::default()), |path| {
            Err(error!(
                Mismatch,
                "{} would be overwritten, and has no checkpoint beside it to resume from; give \
                 another --dir, or remove this one",
                path.display()
            ))
        });
    }
    card.check_follows(&first).map_err(|cause| taken(folder, cause))?;
    let Some((own, model_step)) = written else {
        return Ok(Vacancy { has_checkpoints: true, model_step: 0 });
    };
    ensure!(
        card.portable().check_follows(&own).is_ok(),
        Mismatch,
        "{} is another run's model, and would be overwritten; move it away",
        folder.join(MODEL_FILE).display()
    );
    Ok(Vacancy { has_checkpoints: true, model_step })
}

/// That of the run in a folder, if it has a checkpoint.
pub(crate) fn card_to_resume(folder: &Path) -> Result<Option<Card>> {
    Ok(newest_in(folder)?.and(Card::read(folder)?))
}

/// A mismatch means that the folder is another run's.
pub(super) fn taken(folder: &Path, cause: Error) -> Error {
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

fn newest_in(folder: &Path) -> Result<Option<PathBuf>> {
    Ok(recovery::checkpoints_in(folder)?.into_iter().next())
}

impl Folder {
    /// The trainer has resumed from the folder, if that has a checkpoint.
    pub(super) fn lock(
        path: &Path,
        card: &Card,
        vacancy: Vacancy,
        skeleton: Skeleton,
        trainer: &mut Trainer,
    ) -> Result<Self> {
        let resumes = vacancy.has_checkpoints;
        let publisher = Publisher::new(path)?.resuming(resumes);
        let is_as_checked = resumes || newest_in(path)?.is_none();
        ensure!(is_as_checked, Busy, "another `fit` has just saved in {}", path.display());
        // What would fail at each save fails before the first step.
        trained::property(card, 0)?;
        trained::record_card(trainer, &card.portable())?;
        let mut folder = Self {
            path: path.into(),
            card: card.portable(),
            skeleton,
            publisher,
            model_step: vacancy.model_step,
        };
        if resumes {
            trainer.with_tensors(|tensors| folder.save_model(tensors, trainer.steps()))?;
        } else {
            // An untrained model must not come to lie beside checkpoints.
            let model = path.join(MODEL_FILE);
            match std::fs::remove_file(&model) {
                Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
                    return Err(Error::io("remove", &model, &cause));
                }
                _ => card.write(path)?,
            }
        }
        Ok(folder)
    }

    /// Both files are written from the trainer's own memory, or from one copy of a GPU's.
    pub(super) fn save(&mut self, trainer: &Trainer) -> Result<()> {
        let step = trainer.steps();
        trainer.with_tensors(|tensors| {
            self.publisher.publish(tensors.iter().cloned(), step)?;
            self.save_model(tensors, step).map_err(|cause| {
                let rest = format!("step {step} has its checkpoint, and the same command resumes");
                Error::new(cause.kind(), format!("{cause}\n{rest}"))
            })
        })
    }

    /// A run of no steps has no checkpoint, and gives the model that it would have started from.
    pub(super) fn finish(mut self, trainer: &Trainer) -> Result<()> {
        if trainer.steps() == 0 {
            trainer.with_tensors(|tensors| self.save_model(tensors, 0))?;
        }
        self.publisher.finish()
    }

    /// A run that went back to an earlier checkpoint keeps the later model until it has caught up.
    fn save_model(&mut self, weights: Vec<(&str, TensorView<'_>)>, step: u64) -> Result<()> {
        if step >= self.model_step {
            self.skeleton.set_property(PROPERTY, trained::property(&self.card, step)?);
            self.skeleton.write(&self.path.join(MODEL_FILE), weights)?;
            self.model_step = step;
        }
        Ok(())
    }
}
