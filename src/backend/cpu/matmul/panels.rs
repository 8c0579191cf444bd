//! The pointers that the microkernel advances.

/// A position in B: a row of one panel, and the distance to the next panel.
#[derive(Clone, Copy)]
pub(crate) struct Panels<T = f32> {
    pub(crate) start: *const T,
    pub(crate) stride: usize,
}

/// Memory that is prefetched a little at each step, so that it arrives during the arithmetic.
pub(super) struct Prefetch {
    pub(super) start: *const f32,
    /// The floats to advance at each step.
    pub(super) step: usize,
}

/// The variables of the microkernel's loop over `k`.
pub(super) struct LoopState<'a> {
    /// The offset in each row of A.
    pub(super) at: isize,
    /// The strides of the steps that are left.
    pub(super) strides: &'a [isize],
    pub(super) b: *const f32,
    pub(super) fetch: Prefetch,
}
