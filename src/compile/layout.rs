//! What depends on a run's sizes. Each session keeps its own.

use super::kernel::{BufferId, SizeId};
use super::planner::ByteRange;

/// A program's sizes and offsets for one set of input shapes.
#[derive(Clone, Debug)]
pub(crate) struct Layout {
    pub(super) sizes: Vec<i64>,
    pub(super) ranges: Vec<ByteRange>,
    pub(super) arena_bytes: usize,
    /// Whether any group takes its batch in parts.
    pub(crate) has_microbatches: bool,
}

impl Layout {
    pub(super) fn set(&mut self, size: SizeId, value: usize) {
        self.sizes[size.0] = i64::try_from(value).unwrap_or(i64::MAX);
    }

    /// The value of an offset or a stride, which may be negative.
    #[inline(always)]
    pub(crate) fn signed(&self, size: SizeId) -> isize {
        self.sizes[size.0] as isize
    }

    /// The value of a length or a count.
    #[inline(always)]
    pub(crate) fn size(&self, size: SizeId) -> usize {
        self.sizes[size.0] as usize
    }

    /// Where a buffer lies in its space. An input is a space of its own, so it has no range here.
    #[inline(always)]
    pub(crate) fn byte_range(&self, buffer: BufferId) -> ByteRange {
        self.ranges[buffer]
    }

    /// Sets where a state's buffer lies. The session decides that, since the state outlives a run.
    #[inline]
    pub(crate) fn place_state(&mut self, buffer: BufferId, range: ByteRange) {
        self.ranges[buffer] = range;
    }

    pub(crate) fn sizes(&self) -> &[i64] {
        &self.sizes
    }

    #[inline]
    pub(crate) fn arena_bytes(&self) -> usize {
        self.arena_bytes
    }
}
