//! Fitting a classifier to a data set that streams, in a folder from which it resumes.
//!
//! Each step follows from the settings and the last checkpoint alone. So the weights at a step are
//! the same however often the run was killed, and wherever it is told to stop.
#![forbid(unsafe_code)]

mod classifier;
mod config;
mod folder;
mod input;
mod normalization;
mod schedule;
mod score;
mod trained;
mod training_loop;

pub(crate) use classifier::{Architecture, Classifier};
pub(crate) use config::FitConfig;
pub(crate) use folder::config_to_resume;
pub(crate) use input::SampleType;
pub(crate) use normalization::Normalization;
pub(crate) use schedule::{Decay, Schedule};
pub(crate) use score::{Score, evaluate};
pub(crate) use trained::{TrainedModel, classes_of_head, config_of_checkpoint};
pub(crate) use training_loop::{FitCallback, FitProgress};

use crate::checkpoint::Binding;
use crate::data::Loader;
use crate::error::{ErrorKind, Result, error};
use crate::nn::Optimizer;
use crate::rundir::RunFolder;
use crate::runtime::{Options, Trainer};
use folder::Saver;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use training_loop::TrainingLoop;

/// The name of the classifier's file, which has the weights of the run's last save.
pub(crate) const MODEL_FILE: &str = "model.onnx";

pub(crate) struct Fit {
    pub(crate) folder: PathBuf,
    pub(crate) config: FitConfig,
    /// The step to stop at.
    pub(crate) steps: u64,
    /// The size of the loader's batches, and how many of them make a step.
    pub(crate) batch: usize,
    pub(crate) accumulate: usize,
    pub(crate) seed: u64,
    pub(crate) optimizer: Optimizer,
    pub(crate) schedule: Schedule,
    pub(crate) start: Option<Pretrained>,
    /// The steps between checkpoints. Without it, saves go by the clock.
    pub(crate) save_every: Option<u64>,
    /// The steps between validations. Without it, each epoch has one.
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
        callback: &mut dyn FitCallback,
    ) -> Result<FitProgress> {
        let folder = RunFolder::inspect(&self.folder, MODEL_FILE)?;
        let model_step = folder::check_owner(&folder, &self.config)?;
        let (graph, skeleton) =
            classifier.training(&self.optimizer, self.accumulate > 1, self.seed)?;
        let mut trainer = Trainer::new(&graph, self.options.clone())?;
        // The graph holds a second copy of the weights and of the optimizer's state.
        drop(graph);
        let resumed = folder.resume(|checkpoint| {
            let resumed = trainer.resume(checkpoint).and_then(|()| training.resume(&trainer));
            resumed.map_err(|cause| folder::blame_other_run(&self.folder, cause))?;
            Ok(trainer.steps())
        })?;
        match (&resumed, &self.start) {
            (Some(resumed), _) => resumed.note.iter().for_each(|note| callback.note(note)),
            (None, Some(start)) => start.restore(&mut trainer, callback)?,
            (None, None) => {}
        }

        let mut saver = Saver::lock(&folder, &self.config, model_step, skeleton, &mut trainer)?;
        let run = TrainingLoop::new(self, &mut trainer, &mut saver, training, validation, callback);
        let end = run.until_stopped()?;
        if end.is_finished {
            saver.finish(&trainer)?;
        }
        Ok(end)
    }
}

impl Pretrained {
    fn restore(&self, trainer: &mut Trainer, callback: &mut dyn FitCallback) -> Result<()> {
        match (trainer.restore_with(&self.checkpoint, &self.binding), self.head) {
            (Err(cause), Some(head)) if cause.kind() == ErrorKind::Mismatch => {
                trainer.restore_with(&self.checkpoint, &self.binding.clone().keep(head))?;
                callback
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
