use super::arguments::{ComputeArgs, KeyArgs, count, needs_weights, sorted_values};
use super::dataset::TrainingDataArgs;
use super::optimizer::OptimizerArgs;
use super::progress::{StatusBar, rate_and_eta};
use super::report::Report;
use crate::Binding;
use crate::data::{Loader, Source};
use crate::error::ErrorKind::{Corrupt, Unsupported};
use crate::error::{Result, ensure};
use crate::fit::{
    self, Architecture, Classifier, FitCallback, FitConfig, FitProgress, MODEL_FILE, Normalization,
    Pretrained, SampleType,
};
use crate::memory::human_bytes;
use clap::value_parser;
use serde_json::json;
use std::collections::BTreeMap;
use std::path::{Component, PathBuf};

const MAX_CLASSES: usize = 1 << 20;

#[derive(clap::Args)]
#[command(mut_args = needs_weights)]
pub(super) struct FitCommand {
    /// An ONNX classifier, resnet18 or resnet50
    model: PathBuf,
    /// The folder for the model, checkpoints and metrics; it resumes from there
    #[arg(long)]
    dir: PathBuf,
    /// Stop at this step of the optimizer; raise it later to go on
    #[arg(long, value_name = "N")]
    steps: u64,
    /// Seeds the weights, the shuffle and the augmentation
    #[arg(long, value_name = "S", default_value = "0")]
    seed: u64,
    /// Save after every N steps [default: once a minute]
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    save_every: Option<u64>,
    /// Validate after every N steps, and at the end [default: those of an epoch]
    #[arg(long, value_name = "N", requires = "validating", value_parser = value_parser!(u64).range(1..))]
    validate_every: Option<u64>,
    /// The classes of a ResNet [default: as the data has]
    #[arg(long, value_name = "N", value_parser = count(MAX_CLASSES as u64))]
    classes: Option<usize>,
    /// Start from these weights; a ResNet gets a new head if theirs is for other classes
    #[arg(long, value_name = "CKPT")]
    weights: Option<PathBuf>,
    /// Do not take this layer from --weights, such as a ResNet's `fc`; may be repeated
    #[arg(long, value_name = "NAME", requires = "weights")]
    new_head: Vec<String>,
    #[command(flatten)]
    input: InputArgs,
    #[command(flatten)]
    compute: ComputeArgs,
    #[command(flatten)]
    optimizer_args: OptimizerArgs,
    #[command(flatten)]
    data: TrainingDataArgs,
    #[command(flatten)]
    keys: KeyArgs,
}

/// The flags of `fit` and `eval` for how samples reach a classifier.
#[derive(clap::Args)]
pub(super) struct InputArgs {
    /// The samples in a batch [default: 32, or what the model was exported for]
    #[arg(long, value_name = "B", value_parser = count(1 << 24))]
    batch: Option<usize>,
    /// How bytes become floats: imagenet, unit (0 to 1), none (0 to 255), or MEANS/DEVIATIONS as in
    /// 0.5/0.25 [default: as in the run that the weights are from; else imagenet for the ResNets,
    /// and unit for a file]
    #[arg(long, value_name = "HOW", alias = "normalise", allow_hyphen_values = true)]
    normalize: Option<Normalization>,
}

impl InputArgs {
    pub(super) fn batch(&self, architecture: &Architecture) -> Result<usize> {
        let fixed = architecture.fixed_batch();
        let batch = self.batch.or(fixed).unwrap_or(32);
        ensure!(
            fixed.is_none_or(|fixed| fixed == batch),
            InvalidArgument,
            "the model takes batches of just {}; leave --batch out, or export it with a dynamic \
             first axis, as `steadygraph.export` does",
            fixed.unwrap_or(batch)
        );
        Ok(batch)
    }

    /// A model that was trained on floats has no rule for bytes.
    pub(super) fn check_normalization(
        &self,
        config: &FitConfig,
        classifier: &Classifier,
    ) -> Result<()> {
        ensure!(
            self.normalize.is_some()
                || config.normalization.is_some()
                || classifier.normalization.is_none(),
            InvalidArgument,
            "the model was trained on {}, and these are bytes; say with --normalize how they become that",
            config.dtype
        );
        Ok(())
    }

    /// `fallback` is the normalization if none was asked for.
    pub(super) fn classifier(
        &self,
        architecture: Architecture,
        source: &dyn Source,
        fallback: Normalization,
        classes: impl FnOnce() -> Result<usize>,
        seed: u64,
    ) -> Result<Classifier> {
        let sample = SampleType { dtype: source.dtype(), shape: source.shape().into() };
        let normalization = self.normalize.clone().unwrap_or(fallback);
        let classifier = Classifier::new(architecture, &sample, normalization, classes, seed)?;
        ensure!(
            classifier.normalization.is_some()
                || self.normalize.as_ref().is_none_or(|how| *how == Normalization::None),
            InvalidArgument,
            "--normalize is for bytes and a model that takes floats; these {} go in as they are",
            sample.dtype
        );
        Ok(classifier)
    }
}

impl FitCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let (stop, options) = (crate::rollout::stop_on_signals()?, self.compute.options()?);
        let (architecture, _) = Architecture::open(&self.model)?;
        let (model, batch) =
            (architecture.identity(&self.model)?, self.input.batch(&architecture)?);
        // The run refuses a folder that cannot be read, in its own words.
        let (start, resumed) =
            (self.pretrained(&architecture), fit::config_to_resume(&self.dir).ok().flatten());
        let sets = self.data.open(&architecture.picture_shape(), resumed.as_ref())?;
        let earlier = match (resumed, &start) {
            (None, Some(start)) => {
                match fit::config_of_checkpoint(&start.checkpoint, &self.keys.binding()) {
                    Err(cause) if matches!(cause.kind(), Corrupt | Unsupported) => {
                        return Err(cause);
                    }
                    // The restore says what else is wrong, and knows which of two networks fits.
                    config => config.ok().flatten(),
                }
            }
            (resumed, _) => resumed,
        };
        let fallback =
            earlier.and_then(|config| config.normalization).unwrap_or(architecture.normalization());
        let source = &*sets.training;
        let classes = || self.classes.map_or_else(|| classes_of(source), Ok);
        let classifier =
            self.input.classifier(architecture, source, fallback, classes, self.seed)?;
        let classes = classifier.classes;
        ensure!(
            self.classes.is_none_or(|wanted| wanted == classes),
            InvalidArgument,
            "the model has {classes} classes, and --classes changes only a ResNet's"
        );
        ensure!(
            source.class_names().len() != 1,
            InvalidInput,
            "all samples of --data are of the class `{}`, and a classifier needs two or more",
            source.class_names()[0]
        );
        let config = FitConfig {
            model,
            samples: source.samples(),
            dtype: source.dtype().to_string(),
            shape: source.shape().into(),
            classes,
            class_names: source.class_names().into(),
            size: self.data.common.size,
            resize: self.data.common.resize,
            normalization: classifier.normalization.clone(),
            settings: self.settings(batch),
        };

        let loading = self.data.loading(batch, self.seed).classes(classes);
        let validation = sets.validation.map(|held_out| {
            let (own, trained) =
                ((held_out.dtype(), held_out.shape()), (source.dtype(), source.shape()));
            ensure!(
                own == trained,
                InvalidInput,
                "--validation has {held_out:?}, and --data {source:?}"
            );
            check_numbering(&*held_out, source.class_names(), classes)?;
            Loader::evaluation(held_out, loading.clone())
        });
        let (validation, training) =
            (validation.transpose()?, Loader::training(sets.training, loading)?);
        let accumulate = self.optimizer_args.accumulate;
        let mut display = FitDisplay {
            bar: StatusBar::new(self.steps),
            steps: self.steps,
            samples_per_step: (batch * accumulate) as u64,
            opening_line: Some(opening_line(&config)),
            notes: sets.notes,
        };
        let fit = fit::Fit {
            folder: self.dir.clone(),
            config,
            steps: self.steps,
            batch,
            accumulate,
            seed: self.seed,
            optimizer: self.optimizer_args.optimizer(),
            schedule: self.optimizer_args.schedule()?,
            start,
            save_every: self.save_every,
            validate_every: self.validate_every,
            options,
            stop,
        };
        let end = fit.run(classifier, training, validation, &mut display)?;
        Ok(self.report(&end, display.samples_per_step))
    }

    fn pretrained(&self, architecture: &Architecture) -> Option<Pretrained> {
        let binding =
            self.new_head.iter().map(String::as_str).fold(self.keys.binding(), Binding::keep);
        let head = matches!(architecture, Architecture::ResNet(_)).then_some(Architecture::HEAD);
        self.weights.clone().map(|checkpoint| Pretrained { checkpoint, binding, head })
    }

    fn settings(&self, batch: usize) -> BTreeMap<String, String> {
        let tidy = |path: &PathBuf| {
            let parts = path.components().filter(|part| *part != Component::CurDir);
            PathBuf::from_iter(parts).display().to_string()
        };
        let own = [
            ("--batch", Some(batch.to_string())),
            ("--seed", Some(self.seed.to_string())),
            ("--holdout", self.data.holdout.map(|share| share.to_string())),
            ("--weights", self.weights.as_ref().map(tidy)),
            ("--new-head", sorted_values(&self.new_head)),
        ];
        let all = own.into_iter().chain(self.optimizer_args.settings());
        all.filter_map(|(flag, value)| Some((flag.into(), value?))).collect()
    }

    fn report(&self, end: &FitProgress, samples_per_step: u64) -> Report {
        let (seconds, done) = (end.elapsed.as_secs_f64(), end.step - end.first_step);
        let mut text = format!("step {} after {} whole epoch(s)", end.step, end.epoch);
        text.extend(end.loss.map(|loss| format!(", with a loss of {loss:.4}")));
        if let Some((step, score)) = end.validation {
            text += &format!("\nvalidation at step {step}: {}", super::eval::summary(&score));
        }
        if end.skipped > 0 {
            text += &format!("\n{} bad sample(s) were skipped in training", end.skipped);
        }
        text += &match (end.is_finished, done) {
            (false, _) => "\nstopped and saved; the same command resumes".into(),
            (true, 0) => "\nnothing was left to do; raise --steps to go on".into(),
            (true, _) => format!("\n{done} step(s) took {seconds:.1} s; raise --steps to go on"),
        };
        if end.step > 0 || end.is_finished {
            text += &format!("\nthe model is {}", self.dir.join(MODEL_FILE).display());
        }
        let score = end.validation.map(|validation| validation.1);
        let json = json!({
            "step": end.step, "loss": end.loss, "epoch": end.epoch, "finished": end.is_finished,
            "resumed_from": (end.first_step > 0).then_some(end.first_step),
            "seconds": seconds, "samples_per_s": (done * samples_per_step) as f64 / seconds,
            "skipped": end.skipped, "validation_step": end.validation.map(|validation| validation.0),
            "validation_accuracy": score.map(|score| score.accuracy()),
            "validation_loss": score.map(|score| score.loss()),
            "validation_skipped": score.map(|score| score.skipped),
        });
        Report::new(text, json)
    }
}

/// Where no names are `known` from training, a set's named classes are numbered in their order. That
/// is the model's order only if the set has them all.
pub(super) fn check_numbering(source: &dyn Source, known: &[String], classes: usize) -> Result<()> {
    let names = source.class_names();
    ensure!(
        !known.is_empty() || names.is_empty() || names.len() == classes,
        InvalidInput,
        "the data has {} named class(es), {}, and nothing says which of the model's {classes} they \
         are; give samples of all classes, or a table with each picture's number (--labels)",
        names.len(),
        crate::error::quoted(names)
    );
    Ok(())
}

fn classes_of(source: &dyn Source) -> Result<usize> {
    let classes = source.classes()?;
    ensure!(
        (2..=MAX_CLASSES).contains(&classes),
        InvalidInput,
        "the labels make {classes} class(es), and a classifier has 2 to {MAX_CLASSES}; give --classes"
    );
    Ok(classes)
}

fn opening_line(config: &FitConfig) -> String {
    let mut line = format!("{} for {} classes", config.describe_data(), config.classes);
    line.extend(config.normalization.iter().map(|how| format!(", with --normalize {how}")));
    line
}

struct FitDisplay {
    bar: StatusBar,
    steps: u64,
    samples_per_step: u64,
    /// These are printed only once the run has passed its checks.
    opening_line: Option<String>,
    notes: Vec<String>,
}

impl FitCallback for FitDisplay {
    fn progress(&mut self, progress: &FitProgress) {
        self.notes.drain(..).for_each(|note| self.bar.note(&note));
        match self.opening_line.take() {
            Some(line) if progress.first_step == 0 => self.bar.note(&line),
            Some(_) => self.bar.note(&format!("resuming from step {}", progress.first_step)),
            None => {}
        }
        self.bar.update(progress.step, || summary(progress, self.steps, self.samples_per_step));
    }

    fn note(&mut self, note: &str) {
        self.bar.note(note);
    }
}

fn summary(progress: &FitProgress, steps: u64, samples_per_step: u64) -> String {
    let FitProgress { step, first_step, elapsed, .. } = *progress;
    let [done, left] = [step - first_step, steps.saturating_sub(step)]
        .map(|steps| steps.saturating_mul(samples_per_step));
    let speed = match progress.validating {
        Some(share) => format!("validating {:.0}%", 100.0 * share),
        None => rate_and_eta(done, left, elapsed),
    };
    let mut line = format!("{step}/{steps}  {speed}");
    line.extend(progress.recent_loss.map(|loss| format!("  loss {loss:.3}")));
    let accuracy = progress.validation.map(|(_, score)| 100.0 * score.accuracy());
    line.extend(accuracy.map(|accuracy| format!("  val {accuracy:.1}%")));
    line.extend(progress.rss_bytes.map(|bytes| format!("  {}", human_bytes(bytes))));
    line
}
