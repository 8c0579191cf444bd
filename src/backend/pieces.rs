//! The unit of a restore: a range of one tensor, which one thread reads, checks and packs.

use crate::compile::WeightLocation;
use crate::error::Result;
use crate::tensor::DType;
use crate::tensor::floats::Allowed;

/// Some of a variable's floats. For a packed variable they are whole rows, or whole panels of them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Piece {
    /// What [`first_refused`](super::Editor::first_refused) calls the piece's tensor.
    pub(crate) id: usize,
    pub(crate) location: WeightLocation,
    /// The position of the first element in its tensor, and the number of elements.
    pub(crate) first: usize,
    pub(crate) count: usize,
    /// The type in which the elements are given.
    pub(crate) dtype: DType,
    pub(crate) allowed: Allowed,
}

impl Piece {
    /// The size of the elements as they are given.
    pub(crate) fn bytes(&self) -> usize {
        self.count * self.dtype.size()
    }
}

/// Gives the bytes of a list of pieces, to any thread and in any order.
pub(crate) trait PieceReader: Sync {
    /// Reads piece number `index` into the front of `scratch`, or lends it from elsewhere. Each piece
    /// must be read exactly once, since reading also sums its checksum.
    fn read<'a>(&'a self, index: usize, scratch: &'a mut [u8]) -> Result<&'a [u8]>;
}

/// A single piece that is in memory.
impl PieceReader for &[u8] {
    fn read<'a>(&'a self, _: usize, _: &'a mut [u8]) -> Result<&'a [u8]> {
        Ok(self)
    }
}

/// A variable of which only some elements are replaced.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patch {
    /// What the caller calls the variable.
    pub(crate) id: usize,
    pub(crate) location: WeightLocation,
    pub(crate) count: usize,
}

/// Does what [`Editor::scatter`](super::Editor::scatter) does, for one variable.
pub(crate) type Scatter<'a> = &'a mut dyn FnMut(&mut [usize], &[u8]) -> Result<()>;

/// Passes all of a patch's changes to its `Scatter`, on any thread.
pub(crate) type PatchReader<'a> = &'a (dyn Fn(&Patch, Scatter<'_>) -> Result<()> + Sync);

/// How a list of pieces is handled.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PieceOptions {
    /// Otherwise the values are only checked, and the editor's region is not touched.
    pub(crate) writes: bool,
    /// The most threads to use, the caller's included.
    pub(crate) threads: usize,
}

/// What decides the working memory of a model's restores.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RestoreSizes {
    /// The most elements in a piece from the host.
    pub(crate) largest_piece: usize,
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    pub(crate) variables: usize,
    pub(crate) bank_bytes: usize,
    pub(crate) threads: usize,
}
