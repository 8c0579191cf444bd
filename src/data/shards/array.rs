//! One array of a shard, read by rows.
//!
//! Files are never mapped: that would count as resident memory, and crash if a file shrank.

use crate::checkpoint::read::arrays::{self, Array};
use crate::checkpoint::{StoredTensor, StoredType};
use crate::error::{Error, Result, ensure, error, quoted};
use crate::files::read_soon;
use crate::sync::lock;
use crate::tensor::{DType, Extents};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock};

/// A checksum is taken in pieces of this size, which stay in the cache.
const PIECE_BYTES: usize = 64 << 10;

pub(super) struct ShardArray {
    pub(super) path: Box<Path>,
    /// If this is `None`, each read opens the file.
    file: Option<File>,
    start: u64,
    pub(super) bytes: u64,
    /// The array's CRC-32, if steadygraph wrote the file.
    pub(super) checksum: Option<u32>,
    /// Whether the array matches its checksum. One thread finds out, while the others wait.
    is_intact: OnceLock<bool>,
    verifying: Mutex<()>,
}

pub(super) struct ArrayLayout {
    pub(super) dtype: StoredType,
    pub(super) rows: u64,
    /// The shape of one row.
    pub(super) shape: Extents,
}

impl ShardArray {
    /// The array of an `.npy` file, or the tensor called `key`.
    pub(super) fn open(path: &Path, key: &str, stays_open: bool) -> Result<(Self, ArrayLayout)> {
        let named = |cause: Error| cause.context(path.display());
        let file = File::open(path).map_err(|cause| Error::io("open", path, &cause))?;
        let arrays = arrays::locate(path).map_err(named)?;
        let (stored, start, layout) = find(&arrays, key).map_err(named)?;
        let checksum = stored.stored_crc32();
        let array = Self {
            path: path.into(),
            file: stays_open.then_some(file),
            start,
            bytes: stored.byte_length().map_err(named)? as u64,
            checksum,
            is_intact: OnceLock::new(),
            verifying: Mutex::new(()),
        };
        Ok((array, layout))
    }

    /// Reads a small array of bytes whole, if the file has one called `key`.
    pub(super) fn read_whole(path: &Path, key: &str) -> Result<Option<Vec<u8>>> {
        let named = |cause: Error| cause.context(path.display());
        if !arrays::locate(path).map_err(named)?.iter().any(|array| array.stored.name == key) {
            return Ok(None);
        }
        let array = Self::open(path, key, true)?.0;
        array.verify().map_err(named)?;
        crate::memory::check_room(array.bytes as usize)?;
        let mut bytes = vec![0; array.bytes as usize];
        array.read(0, &mut bytes).map(|()| Some(bytes))
    }

    /// The first call reads the whole array, if it has a checksum.
    pub(super) fn verify(&self) -> Result<()> {
        let Some(checksum) = self.checksum else { return Ok(()) };
        if self.is_intact.get().is_none() {
            let _turn = lock(&self.verifying);
            if self.is_intact.get().is_none() {
                self.is_intact.set(self.crc32(0, 0..self.bytes)? == checksum).ok();
            }
        }
        ensure!(
            self.is_intact.get() == Some(&true),
            Corrupt,
            "the file fails its checksum, so it is damaged"
        );
        Ok(())
    }

    /// Extends the checksum `so_far` over these bytes.
    #[cold]
    pub(super) fn crc32(&self, so_far: u32, bytes: Range<u64>) -> Result<u32> {
        let (mut sum, mut piece) = (crc32fast::Hasher::new_with_initial(so_far), [0; PIECE_BYTES]);
        for offset in bytes.clone().step_by(PIECE_BYTES) {
            let piece = &mut piece[..PIECE_BYTES.min((bytes.end - offset) as usize)];
            self.read(offset, piece)?;
            sum.update(piece);
        }
        Ok(sum.finalize())
    }

    /// A failure here never counts as a bad sample, since the file was whole when it was opened.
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

fn find<'a>(arrays: &'a [Array], key: &str) -> Result<(&'a StoredTensor, u64, ArrayLayout)> {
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
    Ok((
        stored,
        start,
        ArrayLayout { dtype: stored.dtype.clone(), rows: rows as u64, shape: shape.into() },
    ))
}

#[derive(Clone, Copy)]
pub(super) enum LabelType {
    Integer { width: u8, is_signed: bool },
    F32,
    F64,
}

impl LabelType {
    pub(super) fn of(layout: &ArrayLayout) -> Result<Self> {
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
