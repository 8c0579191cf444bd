use super::arguments::{ComputeArgs, KeyArgs, StorageArgs};
use super::dataset::{DataArgs, OpenedData, share};
use super::fit::{InputArgs, check_numbering};
use super::progress::{StatusBar, rate_and_eta};
use super::report::Report;
use crate::data::{self, Loader};
use crate::error::{Result, ensure};
use crate::fit::{self, Architecture, FitConfig, Score, TrainedModel};
use serde_json::json;
use std::path::PathBuf;
use std::time::Instant;

#[derive(clap::Args)]
pub(super) struct EvalCommand {
    /// A folder of `fit`, an ONNX classifier, resnet18 or resnet50
    model: PathBuf,
    /// Restore these first [default: a folder's newest checkpoint, or a file's own weights]
    #[arg(long, value_name = "CKPT")]
    weights: Option<PathBuf>,
    /// Score just the share of --data that `fit --holdout` did not train on
    #[arg(long, value_name = "SHARE", value_parser = share)]
    holdout: Option<f64>,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    compute: ComputeArgs,
    #[command(flatten)]
    storage: StorageArgs,
    #[command(flatten)]
    data: DataArgs,
    #[command(flatten)]
    keys: KeyArgs,
}

impl EvalCommand {
    pub(super) fn execute(mut self) -> Result<Report> {
        let (options, binding) =
            (self.compute.options()?.dtype(self.storage.dtype), self.keys.binding());
        let TrainedModel { architecture, weights, config, step: own_step } =
            TrainedModel::find(&self.model, self.weights.take(), &binding)?;
        let OpenedData { source, note } = self.open(&architecture, config.as_ref())?;
        let batch = self.input.batch(&architecture)?;
        let fallback = config.as_ref().and_then(|config| config.normalization.clone());
        let fallback = fallback.unwrap_or(architecture.normalization());
        let classes = || fit::classes_of_head(weights.as_deref(), &binding);
        let classifier = self.input.classifier(architecture, &*source, fallback, classes, 0)?;
        config.iter().try_for_each(|config| self.input.check_normalization(config, &classifier))?;
        let known = config.as_ref().map_or(&[][..], |config| &config.class_names);
        check_numbering(&*source, known, classifier.classes)?;
        let normalization = classifier.normalization.clone();
        let loading = self.data.loading(batch).classes(classifier.classes);
        let mut loader = Loader::evaluation(source, loading)?;

        let (samples, mut started) = (loader.samples_per_epoch(), None);
        let mut bar = StatusBar::new(samples);
        note.iter().for_each(|note| bar.note(note));
        normalization.iter().for_each(|how| bar.note(&format!("with --normalize {how}")));
        let weights = weights.as_deref().map(|checkpoint| (checkpoint, &binding));
        let (score, step) = fit::evaluate(classifier, weights, options, &mut loader, |score| {
            let (done, elapsed) =
                (score.samples, started.get_or_insert_with(Instant::now).elapsed());
            bar.update(done, || {
                format!("{done}/{samples}  {}", rate_and_eta(done, samples - done, elapsed))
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
    fn open(
        &mut self,
        architecture: &Architecture,
        config: Option<&FitConfig>,
    ) -> Result<OpenedData> {
        if let (Some(share), Some(config)) = (self.holdout, config) {
            let held = config.settings.get("--holdout");
            ensure!(
                held == Some(&share.to_string()),
                Mismatch,
                "the run was started with {}, so --holdout {share} is not what it set aside",
                held.map_or("no --holdout".into(), |held| format!("--holdout {held}"))
            );
        }
        let data = &mut self.data;
        let reading = match config {
            Some(config) => {
                (data.size, data.resize) =
                    (data.size.or(config.size), data.resize.or(config.resize));
                data.reading(&config.shape).class_names(&config.class_names)
            }
            None => data.reading(&architecture.picture_shape()),
        };
        let Some(share) = self.holdout else { return data.open(reading.for_evaluation()) };
        let OpenedData { source, note } = match config {
            Some(config) => data.open_to_resume(reading, config, Some(share))?,
            None => data.open(reading)?,
        };
        let (trained_on, held) = data::hold_out(source, share)?;
        let then = config.map_or(trained_on.samples(), |config| config.samples);
        ensure!(
            then == trained_on.samples(),
            Mismatch,
            "the run trained on {then} samples, and --holdout leaves {} of this data set, so these \
             are not the ones that it set aside; give the run's own data",
            trained_on.samples()
        );
        Ok(OpenedData { source: held, note })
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
