//! Finding what an evaluation needs, from however the user names a trained model.
//!
//! Scores mean nothing without the order of the classes, so the model's file and each checkpoint
//! carry their run's config, and stay right wherever they are copied.

use super::config::CONFIG_FILE;
use super::{Architecture, FitConfig, MODEL_FILE};
use crate::checkpoint::discover::markers::FINISHED;
use crate::checkpoint::{self, Binding, store};
use crate::error::{Error, Result, ensure, error};
use crate::rundir::newest_checkpoint_in;
use crate::runtime::Trainer;
use crate::stored;
use crate::tensor::Tensor;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};

/// The name of the trainer's record, and its key in a checkpoint.
const RECORD: &str = "classifier";
const RECORD_KEY: &str = "steadygraph.record.classifier";
/// The importer refuses a longer property.
const MAX_CONFIG_BYTES: usize = 16 << 20;

#[derive(Serialize, Deserialize)]
pub(super) struct ModelMetadata {
    #[serde(flatten)]
    pub(super) config: FitConfig,
    /// The step of the file's weights.
    #[serde(default)]
    pub(super) step: u64,
}

pub(crate) struct TrainedModel {
    pub(crate) architecture: Architecture,
    pub(crate) weights: Option<PathBuf>,
    /// The config of the run that the weights came from, if that is known.
    pub(crate) config: Option<FitConfig>,
    /// The step of the weights in the model's file, if that is known.
    pub(crate) step: Option<u64>,
}

impl TrainedModel {
    /// `model` is a run's folder, a file or the name of a ResNet.
    pub(crate) fn find(model: &Path, weights: Option<PathBuf>, binding: &Binding) -> Result<Self> {
        let is_run = FitConfig::read(model)?.is_some();
        let file = if is_run { model.join(MODEL_FILE) } else { model.into() };
        if is_run && !file.exists() {
            return Err(no_model_in(model)?);
        }
        let (architecture, property) =
            Architecture::open(&file).map_err(|cause| match file.is_dir() {
                true => {
                    error!(
                        NotFound,
                        "{} has no {CONFIG_FILE}, so `fit` did not make it",
                        file.display()
                    )
                }
                false => cause,
            })?;
        let metadata = property.map(|text| ModelMetadata::parse(&text, &file)).transpose()?;
        let (mut model_config, step) = metadata.map(|it| (it.config, it.step)).unzip();
        let folder = store::folder_of(&file);
        // A run's model that has no metadata may still have the run's initial weights.
        let mut takes_checkpoint = is_run;
        if model_config.is_none() && file.ends_with(MODEL_FILE) {
            model_config = FitConfig::read(folder)?;
            takes_checkpoint = model_config.is_some();
        }
        let has_checkpoint = takes_checkpoint && newest_checkpoint_in(folder)?.is_some();
        let weights = weights.or(has_checkpoint.then(|| folder.into()));
        let is_result = step.is_some_and(|step| step > 0) || folder.join(FINISHED).exists();
        ensure!(
            !is_run || weights.is_some() || is_result,
            Incomplete,
            "the run in {} has no checkpoint and has not finished, so its model may be untrained; \
             to score that all the same, name {}",
            model.display(),
            file.display()
        );
        ensure!(
            weights.is_some() || matches!(architecture, Architecture::Imported(_)),
            InvalidArgument,
            "{} has no weights of its own, so give --weights",
            file.display()
        );
        let weights_config =
            weights.as_deref().map_or(Ok(None), |it| config_of_checkpoint(it, binding))?;
        if let (Some(built), Some(trained)) = (&model_config, &weights_config) {
            ensure!(
                built.normalization == trained.normalization,
                Mismatch,
                "{} normalises its samples otherwise than the run of these weights did; score \
                 them with that run's {MODEL_FILE}, or with the model that it was given",
                file.display()
            );
        }
        let step = step.filter(|_| weights.is_none());
        Ok(Self { architecture, config: weights_config.or(model_config), weights, step })
    }
}

/// Why a run's folder has no model's file.
fn no_model_in(folder: &Path) -> Result<Error> {
    let (has_saved, folder) = (newest_checkpoint_in(folder)?.is_some(), folder.display());
    Ok(match has_saved {
        false => error!(Incomplete, "the run in {folder} has saved nothing yet"),
        true => error!(
            NotFound,
            "{folder} has no {MODEL_FILE}; run the same `fit` again to write it, or name the model \
             that it was given, with `--weights {folder}`"
        ),
    })
}

impl ModelMetadata {
    /// The result is `None` for a model that `fit` did not write.
    pub(super) fn read(file: &Path) -> Result<Option<Self>> {
        Architecture::open(file)?.1.map(|text| Self::parse(&text, file)).transpose()
    }

    fn parse(text: &str, file: &Path) -> Result<Self> {
        let parsed = stored::FIT.parse_json(text.as_bytes());
        parsed.map_err(|cause| cause.context(format_args!("the classes in {}", file.display())))
    }

    pub(super) fn to_text(&self) -> Result<String> {
        let text = stored::FIT.to_json(self).to_string();
        ensure!(
            text.len() <= MAX_CONFIG_BYTES,
            Unsupported,
            "the names of the classes take more than {} MiB; shorten them, or number the classes",
            MAX_CONFIG_BYTES >> 20
        );
        Ok(text)
    }
}

pub(super) fn record_config(trainer: &mut Trainer, config: &FitConfig) -> Result<()> {
    let text = stored::FIT.to_json(config).to_string();
    trainer.set_record(RECORD, Tensor::new(text.as_bytes(), &[text.len()])?);
    Ok(())
}

/// The config in a checkpoint, or else that of the run in whose folder it lies.
pub(crate) fn config_of_checkpoint(path: &Path, binding: &Binding) -> Result<Option<FitConfig>> {
    let recorded = checkpoint::with_selection(path, binding, |selection| {
        let Some(index) = selection.tensors.iter().position(|tensor| tensor.name == RECORD_KEY)
        else {
            return Ok(None);
        };
        let text = selection.tensors[index].read_whole(index, selection.source)?;
        let config = stored::FIT.parse_json(text.as_slice::<u8>()?);
        config.map(Some).map_err(|cause| cause.context(RECORD_KEY))
    })?;
    match recorded {
        None => FitConfig::read(if path.is_dir() { path } else { store::folder_of(path) }),
        config => Ok(config),
    }
}

/// The number of classes in a ResNet's checkpoint.
pub(crate) fn classes_of_head(checkpoint: Option<&Path>, binding: &Binding) -> Result<usize> {
    const IMAGENET: usize = 1000;
    let Some(checkpoint) = checkpoint else { return Ok(IMAGENET) };
    let key = format!("{}.bias", Architecture::HEAD);
    checkpoint::with_selection(checkpoint, binding, |selection| {
        let mut tensors = selection.chosen.iter().map(|&index| &selection.tensors[index]);
        // Without one, the restore says what is missing.
        let bias = tensors.find(|tensor| tensor.name.ends_with(&key));
        Ok(bias.and_then(|bias| bias.shape.first().copied()).unwrap_or(IMAGENET))
    })
}
