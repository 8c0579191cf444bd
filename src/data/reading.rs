//! The choices in opening a data set.

use super::splits::Wanted;
use std::path::PathBuf;

/// The part of a picture that training sees. Evaluation always sees the centre.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Crop {
    /// The centre.
    #[default]
    Center,
    /// A part of the same size, anywhere.
    Random,
    /// From 8% to all of the area, with sides from 3:4 to 4:3, scaled to the size. It is
    /// torchvision's `RandomResizedCrop`.
    Resized,
}

/// How [`open`](super::open) finds labels and prepares pictures.
#[derive(Clone, Debug)]
#[must_use]
pub struct Reading {
    pub(super) labels: Option<PathBuf>,
    pub(super) label_column: Option<String>,
    pub(super) class_names: Vec<String>,
    /// The other data set had no names, so a class that is named by a number has that number.
    pub(super) keeps_numbers: bool,
    pub(super) is_for_evaluation: bool,
    pub(super) splits: Wanted,
    pub(super) kept_labels: Vec<String>,
    /// A run that has no names for its classes is going on, so shards give none.
    pub(super) has_no_names: bool,
    pub(super) size: Option<[usize; 2]>,
    /// For picture files, which need one.
    pub(super) default_size: [usize; 2],
    pub(super) resize: Option<usize>,
    pub(super) crop: Crop,
    pub(super) flip: bool,
    pub(super) grey: bool,
    pub(super) max_pixels: u64,
}

impl Default for Reading {
    fn default() -> Self {
        Self {
            labels: None,
            label_column: None,
            class_names: Vec::new(),
            keeps_numbers: false,
            is_for_evaluation: false,
            splits: Wanted::ByRole,
            kept_labels: Vec::new(),
            has_no_names: false,
            size: None,
            default_size: [224; 2],
            resize: None,
            crop: Crop::Center,
            flip: false,
            grey: false,
            max_pixels: 64_000_000,
        }
    }
}

impl Reading {
    /// A CSV file that labels the pictures of the folder.
    pub fn labels(self, file: impl Into<PathBuf>) -> Self {
        Self { labels: Some(file.into()), ..self }
    }

    /// The heading of its column of labels, where several could be that.
    pub fn label_column(self, heading: impl Into<String>) -> Self {
        Self { label_column: Some(heading.into()), ..self }
    }

    /// Numbers the classes as another data set does, such as the one that was trained on. A sample
    /// of any other class is bad. If that set has no names, folders named by numbers keep those.
    pub fn class_names(self, names: &[String]) -> Self {
        Self { class_names: names.into(), keeps_numbers: names.is_empty(), ..self }
    }

    /// [`class_names`](Self::class_names) for the very data set that gave them.
    #[cfg(feature = "cli")]
    pub(crate) fn own_class_names(self, names: &[String]) -> Self {
        Self { has_no_names: names.is_empty(), ..self.class_names(names) }
    }

    /// Takes a table's label for a class, though it is a word for a missing value, such as `NA`.
    pub fn keep_label(mut self, label: impl Into<String>) -> Self {
        self.kept_labels.push(label.into());
        self
    }

    /// Takes the splits with these names, whatever they are for.
    pub fn splits(self, names: &[String]) -> Self {
        Self { splits: Wanted::Named(names.into()), ..self }
    }

    /// Takes no name for that of a split: a folder `test` is a class, and all rows and shards are read.
    pub fn no_splits(self) -> Self {
        Self { splits: Wanted::Everything, ..self }
    }

    /// Of a data set with splits named `train` and `val` or `test`, takes the latter, not `train`.
    pub fn for_evaluation(self) -> Self {
        Self { is_for_evaluation: true, ..self }
    }

    /// That of a sample. By default arrays keep theirs, and picture files get 224 by 224.
    pub fn size(self, height: usize, width: usize) -> Self {
        Self { size: Some([height, width]), ..self }
    }

    /// Takes the size of picture files, and whether they are grey, from a model's
    /// `[channels, height, width]`. Any other shape changes nothing.
    pub fn for_input(self, shape: &[usize]) -> Self {
        match *shape {
            [channels @ (1 | 3), height, width] => {
                Self { default_size: [height, width], grey: channels == 1, ..self }
            }
            _ => self,
        }
    }

    /// Scales the shorter side to this before the crop. By default a picture file is scaled to just
    /// cover the size, and an array only if it is too small.
    pub fn resize(self, shorter_side: usize) -> Self {
        Self { resize: Some(shorter_side), ..self }
    }

    /// The part that training sees.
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

    /// A picture with more is bad, and is never decoded. It is 64 million by default.
    pub fn max_pixels(self, max_pixels: u64) -> Self {
        Self { max_pixels, ..self }
    }
}
