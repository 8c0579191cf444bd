//! The pointers that the microkernel's loop advances, in Rust and in inline assembly alike.

/// A place in a matrix: a row of one panel, and the distance to the next panel.
#[derive(Clone, Copy)]
pub(crate) struct Panels {
    pub(crate) start: *const f32,
    pub(crate) stride: usize,
}

/// Memory that is asked for a little at each step, so that it arrives during the arithmetic.
pub(super) struct Fetch {
    pub(super) start: *const f32,
    /// In floats.
    pub(super) pace: usize,
}

/// Where a tile's loop stands.
pub(super) struct Progress<'a> {
    /// In each row.
    pub(super) at: isize,
    /// Of the steps that are left.
    pub(super) strides: &'a [isize],
    pub(super) b: *const f32,
    pub(super) fetch: Fetch,
}
