use super::arguments::{ComputeArgs, KeyArgs};
use super::bar::{Bar, pace};
use super::dataset::{DataArgs, Opened, share};
use super::fit::{FeedingArgs, check_numbering};
use super::report::Report;
use crate::data::{self, Loader};
use crate::error::{Result, ensure};
use crate::fit::{self, Architecture, Card, Score, Trained};
use serde_json::json;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub(super) struct Eval {
    /// A folder of `fit`, an ONNX classifier, resnet18 or resnet50
    model: PathBuf,
    /// Restore these first [default: a folder's newest checkpoint, or a file's own weights]
    #[arg(long, value_name = "CKPT")]
    weights: Option<PathBuf>,
    /// Score just the share of --data that `fit --holdout` did not train on
    #[arg(long, value_name = "SHARE", value_parser = share)]
    holdout: Option<f64>,
    #[command(flatten)]
    feeding: FeedingArgs,
    #[command(flatten)]
    compute: ComputeArgs,
    #[command(flatten)]
    data: DataArgs,
    #[command(flatten)]
    keys: KeyArgs,
}

impl Eval {
    pub(super) fn execute(mut self) -> Result<Report> {
        let (options, binding) = (self.compute.options()?, self.keys.binding());
        let Trained { architecture, weights, card, step: own_step } =
            Trained::find(&self.model, self.weights.take(), &binding)?;
        let Opened { source, note } = self.open(&architecture, card.as_ref())?;
        let batch = self.feeding.batch(&architecture)?;
        let usual = card.as_ref().and_then(|card| card.normalization.clone());
        let usual = usual.unwrap_or(architecture.normalization());
        let classes = || fit::classes_of_head(weights.as_deref(), &binding);
        let classifier = self.feeding.classifier(architecture, &*source, usual, classes, 0)?;
        card.iter().try_for_each(|card| self.feeding.check_bytes(card, &classifier))?;
        let known = card.as_ref().map_or(&[][..], |card| &card.class_names);
        check_numbering(&*source, known, classifier.classes)?;
        let normalization = classifier.normalization.clone();
        let loading = self.data.loading(batch).classes(classifier.classes);
        let mut loader = Loader::evaluation(source, loading)?;

        let (samples, mut started) = (loader.samples_per_epoch(), None);
        let mut bar = Bar::new(samples);
        note.iter().for_each(|note| bar.note(note));
        normalization.iter().for_each(|how| bar.note(&format!("with --normalize {how}")));
        let weights = weights.as_deref().map(|checkpoint| (checkpoint, &binding));
        let (score, step) = fit::evaluate(classifier, weights, options, &mut loader, |score| {
            let (done, elapsed) =
                (score.samples, started.get_or_insert_with(Instant::now).elapsed());
            bar.update(done, || {
                format!("{done}/{samples}  {}", pace(done, samples - done, elapsed))
            });
        })?;

        let step = step.or(own_step);
        let text = step.map_or(String::new(), |step| format!("step {step}: ")) + &summary(&score);
        let json = json!({
            "accuracy": score.accuracy(), "top5_accuracy": score.top5_accuracy(), "loss": score.loss(),
            "samples": score.samples, "correct": score.correct, "skipped": score.skipped,
            "step": step,
        });
        Ok(Report::new(text, json))
    }

    /// Pictures are prepared, and classes numbered, as they were for training.
    fn open(&mut self, architecture: &Architecture, card: Option<&Card>) -> Result<Opened> {
        if let (Some(share), Some(card)) = (self.holdout, card) {
            let held = card.settings.get("--holdout");
            ensure!(
                held == Some(&share.to_string()),
                Mismatch,
                "the run was started with {}, so --holdout {share} is not what it set aside",
                held.map_or("no --holdout".into(), |held| format!("--holdout {held}"))
            );
        }
        let data = &mut self.data;
        let reading = match card {
            Some(card) => {
                (data.size, data.resize) = (data.size.or(card.size), data.resize.or(card.resize));
                data.reading(&card.shape).class_names(&card.class_names)
            }
            None => data.reading(&architecture.picture_shape()),
        };
        let Some(share) = self.holdout else { return data.open(reading.for_evaluation()) };
        let Opened { source, note } = match card {
            Some(card) => data.open_again(reading, card, Some(share))?,
            None => data.open(reading)?,
        };
        let (trained_on, held) = data::hold_out(source, share)?;
        let then = card.map_or(trained_on.samples(), |card| card.samples);
        ensure!(
            then == trained_on.samples(),
            Mismatch,
            "the run trained on {then} samples, and --holdout leaves {} of this data set, so these \
             are not the ones that it set aside; give the run's own data",
            trained_on.samples()
        );
        Ok(Opened { source: held, note })
    }
}

pub(super) fn summary(score: &Score) -> String {
    let (Score { correct, samples, skipped, .. }, loss) = (*score, score.loss());
    let percent = 100.0 * score.accuracy();
    let mut text =
        format!("{percent:.2}% right ({correct} of {samples}), with a loss of {loss:.4}");
    text.extend((skipped > 0).then(|| format!("; {skipped} bad sample(s) were skipped")));
    text
}
