//! A thread's own working memory.

use crate::memory::ALIGNMENT;

/// An elementwise kernel has a register in each row.
pub(crate) type Scratch = [ScratchRow];
pub(crate) type ScratchRow = [u64; 256];

/// Every kernel gets at least the minimum. The maximum is what Winograd's algorithm needs.
pub(crate) const MIN_SCRATCH_ROWS: usize = 48;
pub(crate) const MAX_SCRATCH_ROWS: usize = 416;

/// Bump-allocates `count` values from the front of scratch memory.
#[inline(always)]
pub(crate) fn bump<'a, T: bytemuck::Pod>(rest: &mut &'a mut [u64], count: usize) -> &'a mut [T] {
    let words = (count * size_of::<T>()).next_multiple_of(ALIGNMENT) / size_of::<u64>();
    let (taken, left) = std::mem::take(rest).split_at_mut(words);
    *rest = left;
    bytemuck::cast_slice_mut(
        &mut bytemuck::cast_slice_mut::<_, u8>(taken)[..count * size_of::<T>()],
    )
}
