//! One array of a shard, read by rows.
//!
//! It is never mapped: that would count as resident memory, and kill the process if the file shrank.

use crate::checkpoint::StoredType;
use crate::checkpoint::read::arrays::{self, Array};
use crate::error::{Error, Result, ensure, error, quoted};
use crate::files::read_soon;
use crate::tensor::{DType, Extents};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub(super) struct Column {
    pub(super) path: Box<Path>,
    /// Without one, each read opens the file.
    file: Option<File>,
    start: u64,
}

pub(super) struct Layout {
    pub(super) dtype: StoredType,
    pub(super) rows: u64,
    /// Of one row.
    pub(super) shape: Extents,
}

impl Column {
    /// The array of an `.npy` file, or the tensor called `key`.
    pub(super) fn open(path: &Path, key: &str, stays_open: bool) -> Result<(Self, Layout)> {
        let named = |cause: Error| cause.context(path.display());
        let file = File::open(path).map_err(|cause| Error::io("open", path, &cause))?;
        let (start, layout) = find(&arrays::locate(path).map_err(named)?, key).map_err(named)?;
        Ok((Self { path: path.into(), file: stays_open.then_some(file), start }, layout))
    }

    /// No failure is a bad sample's, since the file was whole when it was opened.
    pub(super) fn read(&self, offset: u64, to: &mut [u8]) -> Result<()> {
        let read = self.with_file(|file| file.read_exact_at(to, self.start + offset)).flatten();
        read.map_err(|cause| match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => {
                error!(Incomplete, "{} has shrunk since it was opened", self.path.display())
            }
            _ => error!(Io, "cannot read {}: {cause}", self.path.display()),
        })
    }

    pub(super) fn prefetch(&self, bytes: Range<u64>) {
        let bytes = self.start + bytes.start..self.start + bytes.end;
        self.with_file(|file| read_soon(file, bytes)).ok();
    }

    fn with_file<T>(&self, work: impl FnOnce(&File) -> T) -> std::io::Result<T> {
        match &self.file {
            Some(file) => Ok(work(file)),
            None => File::open(&self.path).map(|file| work(&file)),
        }
    }
}

fn find(arrays: &[Array], key: &str) -> Result<(u64, Layout)> {
    let found =
        arrays.iter().find(|array| [key, arrays::NAMELESS].contains(&&array.stored.name[..]));
    let Array { stored, start } = found.ok_or_else(|| {
        let names = quoted(arrays.iter().map(|array| &array.stored.name));
        error!(Mismatch, "a shard holds `x` and `y`, and this holds {names}")
    })?;
    let start = start.ok_or_else(|| {
        error!(
            Unsupported,
            "its rows cannot be read as they lie; save it little-endian and in C's order, as `numpy.ascontiguousarray` gives"
        )
    })?;
    let (&rows, shape) = (stored.shape.split_first())
        .ok_or_else(|| error!(Mismatch, "`{key}` is one number, not a row for each sample"))?;
    Ok((start, Layout { dtype: stored.dtype.clone(), rows: rows as u64, shape: shape.into() }))
}

/// How labels are stored.
#[derive(Clone, Copy)]
pub(super) enum LabelType {
    Integer { width: u8, is_signed: bool },
    F32,
    F64,
}

impl LabelType {
    pub(super) fn of(layout: &Layout) -> Result<Self> {
        let count: usize = layout.shape.iter().product();
        ensure!(
            count == 1,
            Mismatch,
            "it has {count} labels for each sample, not one; if they are one-hot, save their argmax"
        );
        match (&layout.dtype, layout.dtype.as_integer().zip(layout.dtype.width())) {
            (_, Some((is_signed, width))) => Ok(Self::Integer { width: width as u8, is_signed }),
            (StoredType::Ours(DType::F32), _) => Ok(Self::F32),
            (StoredType::Ours(DType::F64), _) => Ok(Self::F64),
            (dtype, _) => Err(error!(Unsupported, "its labels are {dtype}; save them as integers")),
        }
    }

    pub(super) fn width(self) -> usize {
        match self {
            Self::Integer { width, .. } => width.into(),
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// Widens the stored labels at the front of `labels`, from the last, so that none is overwritten
    /// before its turn. One that is no whole number becomes -1, and is the error.
    pub(super) fn widen(self, labels: &mut [i64]) -> Result<()> {
        let (width, mut outcome) = (self.width(), Ok(()));
        if matches!(self, Self::Integer { width: 8, .. }) {
            return outcome;
        }
        for index in (0..labels.len()).rev() {
            let stored = &bytemuck::cast_slice::<i64, u8>(labels)[index * width..][..width];
            let bits = stored.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            let unused = 64 - 8 * width;
            let mut whole = |float: f64| {
                if float.fract() == 0.0 {
                    return float as i64;
                }
                outcome = Err(error!(InvalidInput, "its label {float} is not a whole number"));
                -1
            };
            labels[index] = match self {
                Self::Integer { is_signed: true, .. } => (bits << unused).cast_signed() >> unused,
                Self::Integer { .. } => bits.cast_signed(),
                Self::F32 => whole(f32::from_bits(bits as u32).into()),
                Self::F64 => whole(f64::from_bits(bits)),
            };
        }
        outcome
    }
}
