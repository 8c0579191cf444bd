//! The options of [`open`](super::open).

use std::path::PathBuf;

/// The part of a picture that training sees. Evaluation always sees the centre.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Crop {
    /// The centre.
    #[default]
    Center,
    /// A crop of the sample's size at a random position, as torchvision's `RandomCrop`.
    Random,
    /// From 8% to all of the area, with sides from 3:4 to 4:3, scaled to the size. It is
    /// torchvision's `RandomResizedCrop`.
    Resized,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum SplitChoice {
    /// The training or the evaluation split, going by the names.
    #[default]
    ByRole,
    Named(Vec<String>),
    /// No name is taken for a split's.
    Everything,
}

/// How [`open`](super::open) finds labels and prepares pictures.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Reading {
    pub(super) labels: Option<PathBuf>,
    pub(super) label_column: Option<String>,
    pub(super) class_names: Vec<String>,
    /// Whether a class that is named by a number gets that number as its label. That is so if the
    /// data set whose numbering is followed had no names.
    pub(super) keeps_numbers: bool,
    pub(super) is_for_evaluation: bool,
    pub(super) splits: SplitChoice,
    pub(super) kept_labels: Vec<String>,
    /// Set when a run that has no names for its classes resumes.
    pub(super) ignores_shard_class_names: bool,
    pub(super) size: Option<[usize; 2]>,
    /// The model's size, which picture files get if `size` is not given. Arrays keep their own.
    pub(super) input_size: Option<[usize; 2]>,
    pub(super) resize: Option<usize>,
    pub(super) crop: Crop,
    pub(super) flip: bool,
    pub(super) grey: bool,
    pub(super) max_pixels: Option<u64>,
}

impl Reading {
    /// A CSV file that labels the pictures of the folder.
    pub fn labels(self, file: impl Into<PathBuf>) -> Self {
        Self { labels: Some(file.into()), ..self }
    }

    /// The heading of that file's column of labels, where several could be it.
    pub fn label_column(self, heading: impl Into<String>) -> Self {
        Self { label_column: Some(heading.into()), ..self }
    }

    /// Numbers the classes as another data set does, such as the one that was trained on. A sample
    /// of any other class is bad. If that set has no names, folders named by numbers keep those.
    pub fn class_names(self, names: &[String]) -> Self {
        Self { class_names: names.into(), keeps_numbers: names.is_empty(), ..self }
    }

    /// Like [`class_names`](Self::class_names), for the very data set that the names came from.
    pub(crate) fn resumed_class_names(self, names: &[String]) -> Self {
        Self { ignores_shard_class_names: names.is_empty(), ..self.class_names(names) }
    }

    /// Treats this label in a table as a class, though it is a word for a missing value, such as
    /// `NA`.
    pub fn keep_label(mut self, label: impl Into<String>) -> Self {
        self.kept_labels.push(label.into());
        self
    }

    /// Takes the splits with these names, whatever they are for.
    pub fn splits(self, names: &[String]) -> Self {
        Self { splits: SplitChoice::Named(names.into()), ..self }
    }

    /// Turns off the detection of splits: `test` is then a class, and all rows and shards are read.
    pub fn no_splits(self) -> Self {
        Self { splits: SplitChoice::Everything, ..self }
    }

    /// Takes the `val` or `test` split of a data set, in place of `train`.
    pub fn for_evaluation(self) -> Self {
        Self { is_for_evaluation: true, ..self }
    }

    /// The size of a sample. By default arrays keep theirs, and picture files get 224 by 224.
    pub fn size(self, height: usize, width: usize) -> Self {
        Self { size: Some([height, width]), ..self }
    }

    /// Takes the size of picture files, and whether they are grey, from a model's
    /// `[channels, height, width]`. Any other shape changes nothing.
    pub fn for_input(self, shape: &[usize]) -> Self {
        match *shape {
            [channels @ (1 | 3), height, width] => {
                Self { input_size: Some([height, width]), grey: channels == 1, ..self }
            }
            _ => self,
        }
    }

    /// Scales the shorter side to this before the crop. By default a picture file is scaled to just
    /// cover the size, and an array only if it is too small.
    pub fn resize(self, shorter_side: usize) -> Self {
        Self { resize: Some(shorter_side), ..self }
    }

    /// How pictures are cropped in training.
    pub fn crop(self, crop: Crop) -> Self {
        Self { crop, ..self }
    }

    /// Mirrors half of the pictures in training, left to right.
    pub fn flip(self, flip: bool) -> Self {
        Self { flip, ..self }
    }

    /// Gives picture files one channel instead of three.
    pub fn grey(self) -> Self {
        Self { grey: true, ..self }
    }

    /// A picture with more pixels is a bad sample, and is never decoded. The default is 64 million.
    pub fn max_pixels(self, max_pixels: u64) -> Self {
        Self { max_pixels: Some(max_pixels), ..self }
    }
}
