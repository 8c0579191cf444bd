//! Finding what an evaluation needs, from however the user names a trained model.

use super::card::CARD_FILE;
use super::{Architecture, Card, MODEL_FILE};
use crate::checkpoint::{self, Binding, discover::recovery, store};
use crate::error::{Result, ensure, error};
use std::path::{Path, PathBuf};

pub(crate) struct Trained {
    pub(crate) architecture: Architecture,
    pub(crate) weights: Option<PathBuf>,
    /// Of the run that the weights came from, if they lie in its folder.
    pub(crate) card: Option<Card>,
}

impl Trained {
    /// `model` is a run's folder, a file or the name of a ResNet.
    pub(crate) fn find(model: &Path, mut weights: Option<PathBuf>) -> Result<Self> {
        let mut model = model.to_owned();
        if Card::read(&model)?.is_some() {
            // After a kill, the newest checkpoint is ahead of the file's weights.
            let has_checkpoints = !recovery::checkpoints_in(&model)?.is_empty();
            weights = weights.or(has_checkpoints.then(|| model.clone()));
            model.push(MODEL_FILE);
        }
        let architecture = Architecture::open(&model).map_err(|cause| match model.is_dir() {
            true => {
                error!(NotFound, "{} has no {CARD_FILE}, so `fit` did not make it", model.display())
            }
            false => cause,
        })?;
        ensure!(
            weights.is_some() || matches!(architecture, Architecture::Imported(_)),
            InvalidArgument,
            "{} has no weights of its own, so give --weights",
            model.display()
        );
        let of_weights =
            weights.iter().map(|path| if path.is_dir() { path } else { store::folder_of(path) });
        let of_model = model.ends_with(MODEL_FILE).then(|| store::folder_of(&model));
        let card = of_weights.chain(of_model).find_map(|folder| Card::read(folder).transpose());
        Ok(Self { architecture, card: card.transpose()?, weights })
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
