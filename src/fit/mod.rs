//! Fitting a classifier to a data set that streams, in a folder from which it resumes.
//!
//! Each step follows from the settings and the last checkpoint alone. So the weights at a step are
//! the same however often the run was killed, and wherever it is told to stop.
#![forbid(unsafe_code)]

mod card;
mod classifier;
mod input;
mod metrics;
mod pixels;
mod run;
mod schedule;
mod score;
mod trained;

pub(crate) use card::Card;
pub(crate) use classifier::{Architecture, Classifier};
pub(crate) use input::Sample;
pub(crate) use pixels::Normalization;
pub(crate) use run::{Progress, Watcher};
pub(crate) use schedule::{Decay, Schedule};
pub(crate) use score::{Score, evaluate};
pub(crate) use trained::{Trained, classes_of_head};

use crate::checkpoint::{Binding, Publisher, discover::recovery, store};
use crate::data::Loader;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::nn::Optimizer;
use crate::runtime::{Options, Trainer};
use card::CARD_FILE;
use run::Run;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

/// The classifier, with the weights from the run's start or, once it has stopped, its end.
pub(crate) const MODEL_FILE: &str = "model.onnx";
const METRICS_FILE: &str = "metrics.jsonl";

pub(crate) struct Fit {
    pub(crate) folder: PathBuf,
    pub(crate) card: Card,
    /// The step to stop at.
    pub(crate) steps: u64,
    /// The size of the loader's batches, and how many of them make a step.
    pub(crate) batch: usize,
    pub(crate) accumulate: usize,
    pub(crate) seed: u64,
    pub(crate) optimizer: Optimizer,
    pub(crate) schedule: Schedule,
    pub(crate) start: Option<Pretrained>,
    /// In steps. Without it, saves go by the clock.
    pub(crate) save_every: Option<u64>,
    /// In steps. Without it, those of an epoch.
    pub(crate) validate_every: Option<u64>,
    pub(crate) options: Options,
    /// Ends the run after the step under way, with all of it saved.
    pub(crate) stop: Arc<AtomicBool>,
}

/// The weights that a new run starts from.
pub(crate) struct Pretrained {
    pub(crate) checkpoint: PathBuf,
    pub(crate) binding: Binding,
    /// The layer that keeps its initial weights if the checkpoint fits only without it.
    pub(crate) head: Option<&'static str>,
}

impl Fit {
    /// A refusal leaves the folder as it was.
    pub(crate) fn run(
        &self,
        classifier: Classifier,
        mut training: Loader,
        validation: Option<Loader>,
        watcher: &mut dyn Watcher,
    ) -> Result<Progress> {
        self.check_folder()?;
        let (graph, servable) =
            classifier.training(&self.optimizer, self.accumulate > 1, self.seed)?;
        let mut trainer = Trainer::new(&graph, self.options.clone())?;
        // It has a copy of the weights and of the optimizer's state.
        drop(graph);
        let resumed = recovery::resume_newest(&self.folder, |checkpoint| {
            let resumed = trainer.resume(checkpoint).and_then(|()| training.resume(&trainer));
            resumed.map(|()| trainer.steps()).map_err(|cause| self.taken(cause))
        })?;
        match (&resumed, &self.start) {
            (Some(resumed), _) => resumed.note.iter().for_each(|note| watcher.note(note)),
            (None, Some(start)) => start.restore(&mut trainer, watcher)?,
            (None, None) => {}
        }

        let mut publisher = Publisher::new(&self.folder)?.resuming(resumed.is_some());
        let model = self.folder.join(MODEL_FILE);
        if resumed.is_none() {
            // In this order, a model without a card is never ours.
            self.card.write(&self.folder)?;
            servable.save(&trainer, &model)?;
        }
        let run = Run::new(self, &mut trainer, &mut publisher, training, validation, watcher)?;
        let end = run.until_stopped()?;
        trainer.trim();
        servable.save(&trainer, &model)?;
        if end.is_finished {
            publisher.finish()?;
        }
        Ok(end)
    }

    /// Until its first checkpoint a run has nothing to lose, so any other may take its place.
    fn check_folder(&self) -> Result<()> {
        let is_local = !store::is_remote(&self.folder);
        ensure!(is_local, Unsupported, "a run keeps its metrics in a folder, so --dir must be one");
        let newest = recovery::checkpoints_in(&self.folder)?.into_iter().next();
        let checked = match (Card::read(&self.folder)?, newest) {
            (Some(first), Some(_)) => self.card.check_follows(&first),
            (Some(_), None) => Ok(()),
            (None, newest) => {
                let ours = [MODEL_FILE, METRICS_FILE].map(|name| self.folder.join(name));
                let foreign =
                    newest.into_iter().chain(ours).find(|path| path.symlink_metadata().is_ok());
                foreign.map_or(Ok(()), |path| {
                    Err(error!(Mismatch, "it has {} and no {CARD_FILE}", path.display()))
                })
            }
        };
        checked.map_err(|cause| self.taken(cause))
    }

    /// A mismatch means that the folder is another run's.
    fn taken(&self, cause: Error) -> Error {
        if cause.kind() != ErrorKind::Mismatch {
            return cause;
        }
        let folder = self.folder.display();
        error!(
            Mismatch,
            "{folder} belongs to another run: {cause}. Give another --dir, with `--weights \
             {folder}` to start from that run's weights"
        )
    }
}

impl Pretrained {
    fn restore(&self, trainer: &mut Trainer, watcher: &mut dyn Watcher) -> Result<()> {
        match (trainer.restore_with(&self.checkpoint, &self.binding), self.head) {
            (Err(cause), Some(head)) if cause.kind() == ErrorKind::Mismatch => {
                trainer.restore_with(&self.checkpoint, &self.binding.clone().keep(head))?;
                watcher
                    .note(&format!("`{head}` starts afresh: --weights has none for these classes"));
                Ok(())
            }
            (Err(cause), None) if cause.kind() == ErrorKind::Mismatch => Err(error!(
                Mismatch,
                "{cause}\nto leave a layer as the model has it, give --new-head NAME"
            )),
            (restored, _) => restored.map(drop),
        }
    }
}
