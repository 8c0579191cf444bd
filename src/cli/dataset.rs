//! The arguments that choose a data set, prepare its pictures and load it.

use super::arguments::count;
use super::progress::StatusLine;
use crate::data::{self, Crop, Loading, Reading, Source};
use crate::error::{Result, ensure};
use crate::fit::FitConfig;
use crate::memory::parse_size;
use clap::Args;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// This many skipped samples are named on stderr, and the rest only counted.
const MAX_NAMED_SKIPS: usize = 20;
const MAX_SIDE: u64 = 1 << 14;

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub(super) struct DataArgs {
    /// A folder of pictures by class, a CSV of pictures and labels, or shards (.npy pairs, or
    /// safetensors files with `x` and `y`)
    #[arg(long, value_name = "PATH")]
    pub(super) data: PathBuf,
    /// A CSV that labels the pictures in --data
    #[arg(long, value_name = "CSV")]
    labels: Option<PathBuf>,
    /// The heading of its column of labels, where several could be that
    #[arg(long, value_name = "NAME")]
    label_column: Option<String>,
    /// Take this label for a class, though it is a word for a missing one, such as NA; may be repeated
    #[arg(long, value_name = "WORD")]
    keep_label: Vec<String>,
    /// The splits of --data to take, as in train,extra; or `none` if no name in it is a split's
    /// [default: the one for training, or for evaluation]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    splits: Vec<String>,
    /// The size that pictures are cropped to, as N or HEIGHTxWIDTH [default: the model's or 224;
    /// shards keep theirs]
    #[arg(long, value_name = "N", value_parser = sides)]
    pub(super) size: Option<[usize; 2]>,
    /// Scale the shorter side to this before the crop [default: just enough for --size]
    #[arg(long, value_name = "N", value_parser = count(MAX_SIDE))]
    pub(super) resize: Option<usize>,
    /// Give picture files one channel instead of three [default: as the model has]
    #[arg(long, alias = "gray")]
    grey: bool,
    /// Refuse a larger picture file before decoding it [default: 64000000]
    #[arg(long, value_name = "N")]
    max_pixels: Option<u64>,
    /// Count and pass over corrupt pictures and labels out of range, instead of stopping
    #[arg(long)]
    skip_bad: bool,
    /// The threads that read and decode; results do not depend on it [default: one per core, 2 to 8]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    loader_threads: Option<usize>,
    /// Which share of the data to take, from 0
    #[arg(long, value_name = "R", requires = "ranks")]
    rank: Option<usize>,
    /// The number of shares
    #[arg(long, value_name = "N", requires = "rank", value_parser = count(1 << 20))]
    ranks: Option<usize>,
}

#[derive(Args)]
#[command(next_help_heading = "Data")]
pub(super) struct TrainingDataArgs {
    #[command(flatten)]
    pub(super) common: DataArgs,
    /// The part of each picture to train on; `resized` is a random area, scaled to --size
    #[arg(long, value_enum, default_value = "center")]
    crop: CropName,
    /// Mirror half of the pictures, left to right
    #[arg(long)]
    flip: bool,
    /// The memory in which small samples are mixed [default: 64MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    shuffle_memory: Option<usize>,
    /// A data set to validate on
    #[arg(long, value_name = "PATH", group = "validating")]
    validation: Option<PathBuf>,
    /// Validate on this share of --data, such as 0.1, and train on the rest
    #[arg(long, value_name = "SHARE", group = "validating", value_parser = share)]
    pub(super) holdout: Option<f64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CropName {
    #[value(alias = "centre")]
    Center,
    Random,
    Resized,
}

pub(super) struct OpenedData {
    pub(super) source: Arc<dyn Source>,
    /// Tells the user which splits were taken.
    pub(super) note: Option<String>,
}

fn open(flag: &str, path: &Path, reading: &Reading) -> Result<OpenedData> {
    let (source, splits) = data::open_with_splits(path, reading)?;
    Ok(OpenedData { source, note: splits.summary().map(|summary| format!("{flag} {summary}")) })
}

pub(super) struct TrainingData {
    pub(super) notes: Vec<String>,
    pub(super) training: Arc<dyn Source>,
    pub(super) validation: Option<Arc<dyn Source>>,
}

impl DataArgs {
    /// `input` is the shape of one sample as the model takes it, or empty if that is open.
    pub(super) fn reading(&self, input: &[usize]) -> Reading {
        let reading = Reading::default().for_input(input);
        let reading = self.label_column.iter().fold(reading, Reading::label_column);
        let reading = self.keep_label.iter().fold(reading, Reading::keep_label);
        let reading = if self.splits == ["none"] { reading.no_splits() } else { reading };
        let reading = self.size.iter().fold(reading, |r, &[height, width]| r.size(height, width));
        let reading = self.resize.into_iter().fold(reading, Reading::resize);
        let reading = self.max_pixels.into_iter().fold(reading, Reading::max_pixels);
        if self.grey { reading.grey() } else { reading }
    }

    /// Opens --data, with [`reading`](Self::reading) and whatever the command adds to it.
    pub(super) fn open(&self, reading: Reading) -> Result<OpenedData> {
        let reading = self.labels.iter().fold(reading, Reading::labels);
        let are_named = !self.splits.is_empty() && self.splits != ["none"];
        open("--data", &self.data, &if are_named { reading.splits(&self.splits) } else { reading })
    }

    /// Opens --data as the run of `config` did, which set `holdout` aside. A run keeps every class
    /// and row that it has, even one that a new run would take for a split or for a missing label.
    /// If no way of reading gives the run's samples, this falls back on [`open`](Self::open).
    pub(super) fn open_to_resume(
        &self,
        reading: Reading,
        config: &FitConfig,
        holdout: Option<f64>,
    ) -> Result<OpenedData> {
        let is_same = |opened: &OpenedData| {
            let all = Arc::clone(&opened.source);
            let trained_on = holdout.map_or(Ok(Arc::clone(&all)), |share| {
                data::hold_out(all, share).map(|sides| sides.0)
            });
            trained_on.is_ok_and(|own| {
                own.samples() == config.samples
                    && data::are_same_classes(own.class_names(), &config.class_names)
            })
        };
        let fresh = self.open(reading.clone());
        if fresh.as_ref().is_ok_and(is_same) {
            return fresh;
        }
        let known = reading.resumed_class_names(&config.class_names);
        let open = |reading| self.open(reading).ok().filter(is_same);
        let note = Some("--data is read with `--splits none`, as at the run's start".into());
        let whole = || Some(OpenedData { note, ..open(known.clone().no_splits())? });
        open(known.clone()).or_else(whole).map_or(fresh, Ok)
    }

    /// The loader's settings. With --skip-bad it names the first skipped samples on stderr.
    pub(super) fn loading(&self, batch: usize) -> Loading {
        let loading =
            Loading::batches_of(batch).rank(self.rank.unwrap_or(0), self.ranks.unwrap_or(1));
        let loading = self.loader_threads.into_iter().fold(loading, Loading::threads);
        if !self.skip_bad {
            return loading;
        }
        let named = Mutex::new(Vec::new());
        loading.skip_bad(move |cause| {
            let mut named = crate::sync::lock(&named);
            // Each epoch meets the same bad samples.
            if named.len() < MAX_NAMED_SKIPS && !named.contains(&cause.to_string()) {
                named.push(cause.to_string());
                StatusLine::new().note(&format!("skipped {cause}"));
            }
        })
    }
}

impl TrainingDataArgs {
    /// `input` is as for [`DataArgs::reading`]. `resumed` is the run's config, if it has begun.
    pub(super) fn open(
        &self,
        input: &[usize],
        resumed: Option<&FitConfig>,
    ) -> Result<TrainingData> {
        let crop = match self.crop {
            CropName::Center => Crop::Center,
            CropName::Random => Crop::Random,
            CropName::Resized => Crop::Resized,
        };
        let reading = self.common.reading(input);
        let augmented = reading.clone().crop(crop).flip(self.flip);
        let OpenedData { source: all, note } = match resumed {
            Some(config) => self.common.open_to_resume(augmented, config, self.holdout)?,
            None => self.common.open(augmented)?,
        };
        let mut sets =
            TrainingData { notes: Vec::from_iter(note), training: all, validation: None };
        if let Some(share) = self.holdout {
            let (training, held) = data::hold_out(sets.training, share)?;
            (sets.training, sets.validation) = (training, Some(held));
        } else if let Some(path) = &self.validation {
            let reading = reading.class_names(sets.training.class_names()).for_evaluation();
            let OpenedData { source, note } = open("--validation", path, &reading)?;
            ensure!(
                !are_same_samples(&*source, &*sets.training)?,
                InvalidInput,
                "--validation {} gives the very samples that are trained on; give others, or set \
                 some aside with --holdout 0.1",
                path.display()
            );
            sets.notes.extend(note);
            sets.validation = Some(source);
        }
        Ok(sets)
    }

    pub(super) fn loading(&self, batch: usize, seed: u64) -> Loading {
        let loading = self.common.loading(batch).seed(seed);
        self.shuffle_memory.into_iter().fold(loading, Loading::shuffle_memory)
    }
}

/// Whether both read as many samples from the same files, by whatever path.
fn are_same_samples(a: &dyn Source, b: &dyn Source) -> Result<bool> {
    let files = |source: &dyn Source| -> Result<BTreeSet<PathBuf>> {
        let names = source.checksums()?.into_iter().map(|(name, _)| name);
        Ok(names.map(|name| std::fs::canonicalize(&name).unwrap_or_else(|_| name.into())).collect())
    };
    Ok(a.samples() == b.samples() && files(a)? == files(b)?)
}

fn sides(text: &str) -> Result<[usize; 2], &'static str> {
    let (height, width) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    let side = |text: &str| {
        text.trim().parse().ok().filter(|&side| (1..=MAX_SIDE as usize).contains(&side))
    };
    let sides = side(height).zip(side(width)).map(Into::into);
    sides.ok_or("expected a number of pixels, such as 224, or two, such as 96x128")
}

pub(super) fn share(text: &str) -> Result<f64, &'static str> {
    let share = match text.strip_suffix('%') {
        Some(percent) => percent.trim().parse().map(|percent: f64| percent / 100.0),
        None => text.parse(),
    };
    let share = share.ok().filter(|&share| 0.0 < share && share < 1.0);
    share.ok_or("expected a share between 0 and 1, such as 0.1 or 10%")
}
