//! Finding what an evaluation needs, from however the user names a trained model.
//!
//! Scores mean nothing without the order of the classes, so the model's file and each checkpoint
//! carry their run's card, and stay right wherever they are copied.

use super::card::CARD_FILE;
use super::{Architecture, Card, MODEL_FILE};
use crate::checkpoint::discover::{markers::FINISHED, recovery};
use crate::checkpoint::{self, Binding, store};
use crate::error::{Error, Result, ensure, error};
use crate::runtime::Trainer;
use crate::tensor::Tensor;
use serde_json::Value;
use std::path::{Path, PathBuf};

/// The name of the trainer's record, and its key in a checkpoint.
const RECORD: &str = "classifier";
const RECORD_KEY: &str = "steadygraph.record.classifier";
/// The importer refuses a longer property.
const MOST_CARD_BYTES: usize = 16 << 20;

pub(crate) struct Trained {
    pub(crate) architecture: Architecture,
    pub(crate) weights: Option<PathBuf>,
    /// Of the run that the weights came from, if that is known.
    pub(crate) card: Option<Card>,
    /// Of the weights in the model's file, if that is known.
    pub(crate) step: Option<u64>,
}

impl Trained {
    /// `model` is a run's folder, a file or the name of a ResNet.
    pub(crate) fn find(model: &Path, weights: Option<PathBuf>, binding: &Binding) -> Result<Self> {
        let is_run = Card::read(model)?.is_some();
        let file = if is_run { model.join(MODEL_FILE) } else { model.into() };
        if is_run && !file.exists() {
            return Err(no_model_in(model)?);
        }
        let (architecture, property) =
            Architecture::open(&file).map_err(|cause| match file.is_dir() {
                true => {
                    error!(
                        NotFound,
                        "{} has no {CARD_FILE}, so `fit` did not make it",
                        file.display()
                    )
                }
                false => cause,
            })?;
        let own = property.map(|text| parse_property(&text, &file)).transpose()?;
        let (mut of_model, step) = own.unzip();
        let folder = store::folder_of(&file);
        // A run's file that has no card may have the run's first weights.
        let mut takes_checkpoint = is_run;
        if of_model.is_none() && file.ends_with(MODEL_FILE) {
            of_model = Card::read(folder)?;
            takes_checkpoint = of_model.is_some();
        }
        let has_checkpoint = takes_checkpoint && !recovery::checkpoints_in(folder)?.is_empty();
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
        let of_weights =
            weights.as_deref().map(|path| card_of_checkpoint(path, binding)).transpose()?.flatten();
        if let (Some(built), Some(trained)) = (&of_model, &of_weights) {
            ensure!(
                built.normalization == trained.normalization,
                Mismatch,
                "{} normalises its samples otherwise than the run of these weights did; score \
                 them with that run's {MODEL_FILE}, or with the model that it was given",
                file.display()
            );
        }
        let step = step.filter(|_| weights.is_none());
        Ok(Self { architecture, card: of_weights.or(of_model), weights, step })
    }
}

/// Why a run's folder has no model's file.
fn no_model_in(folder: &Path) -> Result<Error> {
    let (has_saved, folder) = (!recovery::checkpoints_in(folder)?.is_empty(), folder.display());
    Ok(match has_saved {
        false => error!(Incomplete, "the run in {folder} has saved nothing yet"),
        true => error!(
            NotFound,
            "{folder} has no {MODEL_FILE}; run the same `fit` again to write it, or name the model \
             that it was given, with `--weights {folder}`"
        ),
    })
}

/// The card, with the step of the weights, as the model's file has it.
pub(super) fn property(card: &Card, step: u64) -> Result<String> {
    let mut json = card.to_json();
    json["step"] = step.into();
    let text = json.to_string();
    ensure!(
        text.len() <= MOST_CARD_BYTES,
        Unsupported,
        "the names of the classes take more than {} MiB; shorten them, or number the classes",
        MOST_CARD_BYTES >> 20
    );
    Ok(text)
}

fn parse_property(text: &str, file: &Path) -> Result<(Card, u64)> {
    let json: Value = serde_json::from_str(text).unwrap_or_default();
    let card = Card::from_json(&json)
        .map_err(|cause| cause.context(format_args!("the classes in {}", file.display())))?;
    Ok((card, json["step"].as_u64().unwrap_or(0)))
}

/// With the step of the file's weights.
pub(super) fn card_in_model(file: &Path) -> Result<Option<(Card, u64)>> {
    Architecture::open(file)?.1.map(|text| parse_property(&text, file)).transpose()
}

pub(super) fn record_card(trainer: &mut Trainer, card: &Card) -> Result<()> {
    let text = card.to_json().to_string();
    trainer.set_record(RECORD, Tensor::new(text.as_bytes(), &[text.len()])?);
    Ok(())
}

/// Its own, or else that of the run in whose folder it lies.
pub(crate) fn card_of_checkpoint(path: &Path, binding: &Binding) -> Result<Option<Card>> {
    let recorded = checkpoint::with_picks(path, binding, |picks| {
        let Some(index) = picks.tensors.iter().position(|tensor| tensor.name == RECORD_KEY) else {
            return Ok(None);
        };
        let text = picks.tensors[index].read_whole(index, picks.source)?;
        let json = serde_json::from_slice(text.as_slice::<u8>()?).unwrap_or_default();
        Card::from_json(&json).map(Some).map_err(|cause| cause.context(RECORD_KEY))
    })?;
    match recorded {
        None => Card::read(if path.is_dir() { path } else { store::folder_of(path) }),
        card => Ok(card),
    }
}

/// How many classes a ResNet's checkpoint is for.
pub(crate) fn classes_of_head(checkpoint: Option<&Path>, binding: &Binding) -> Result<usize> {
    const IMAGENET: usize = 1000;
    let Some(checkpoint) = checkpoint else { return Ok(IMAGENET) };
    let key = format!("{}.bias", Architecture::HEAD);
    checkpoint::with_picks(checkpoint, binding, |picks| {
        let mut tensors = picks.chosen.iter().map(|&index| &picks.tensors[index]);
        // Without one, the restore says what is missing.
        let bias = tensors.find(|tensor| tensor.name.ends_with(&key));
        Ok(bias.and_then(|bias| bias.shape.first().copied()).unwrap_or(IMAGENET))
    })
}
