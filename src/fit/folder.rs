//! A run's folder: which run may write there, and the model's file that goes with its checkpoints.
//!
//! The model is written before each checkpoint, so no kill leaves it behind them. A kill in the
//! first save can thus leave a trained model and no checkpoint, as removing the checkpoints of a
//! finished run does. [`UNSAVED_FILE`] tells the two apart.

use super::card::{CARD_FILE, Card};
use super::classifier::Servable;
use super::{METRICS_FILE, MODEL_FILE, trained};
use crate::checkpoint::{Publisher, discover::recovery, store};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::runtime::Trainer;
use std::path::{Path, PathBuf};

/// It is there from a run's start until its first checkpoint, while the run has nothing to lose.
const UNSAVED_FILE: &str = ".unsaved";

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
    servable: Servable,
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
        let is_unsaved = has(UNSAVED_FILE) && (written.is_some() || !has(MODEL_FILE));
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
        servable: Servable,
        trainer: &mut Trainer,
    ) -> Result<Self> {
        let resumes = vacancy.has_checkpoints;
        let publisher = Publisher::new(path)?.resuming(resumes);
        let is_as_checked = resumes || newest_in(path)?.is_none();
        ensure!(is_as_checked, Busy, "another `fit` has just saved in {}", path.display());
        trained::record_card(trainer, &card.portable())?;
        let mut folder = Self {
            path: path.into(),
            card: card.portable(),
            servable,
            publisher,
            model_step: vacancy.model_step,
        };
        if resumes {
            folder.mark_saved()?;
        } else {
            // In this order, a model without a card is never ours.
            crate::files::replace(&path.join(UNSAVED_FILE), |_| Ok(()))?;
            card.write(path)?;
        }
        folder.save_model(trainer)?;
        Ok(folder)
    }

    pub(super) fn save(&mut self, trainer: &mut Trainer) -> Result<()> {
        self.save_model(trainer)?;
        trainer.publish(&mut self.publisher)?;
        self.mark_saved()
    }

    pub(super) fn finish(self) -> Result<()> {
        self.publisher.finish()
    }

    /// A run that went back to an earlier checkpoint keeps the later model until it has caught up.
    fn save_model(&mut self, trainer: &mut Trainer) -> Result<()> {
        if trainer.steps() >= self.model_step {
            // The copies of the weights then take the place of the arena, and do not add to it.
            trainer.trim();
            let property = trained::property(&self.card, trainer.steps())?;
            self.servable.save(trainer, property, &self.path.join(MODEL_FILE))?;
            self.model_step = trainer.steps();
        }
        Ok(())
    }

    fn mark_saved(&self) -> Result<()> {
        let path = self.path.join(UNSAVED_FILE);
        match std::fs::remove_file(&path) {
            Err(cause) if cause.kind() != std::io::ErrorKind::NotFound => {
                Err(Error::io("remove", &path, &cause))
            }
            _ => Ok(()),
        }
    }
}
