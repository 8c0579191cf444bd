//! Walking a strided view by its position in row-major order.

use crate::compile::Layout;
use crate::compile::kernel::View;
use crate::tensor::MAX_RANK;

/// Consecutive elements of a view along its innermost axis.
#[derive(Clone, Copy)]
pub(super) struct ViewSegment {
    /// The offset in the buffer.
    pub(super) start: usize,
    pub(super) stride: isize,
    pub(super) length: usize,
}

impl ViewSegment {
    #[inline(always)]
    pub(super) fn position(self, index: usize) -> usize {
        self.start.wrapping_add_signed(index as isize * self.stride)
    }
}

/// Covers the view's elements `first..first + count` with segments. `visit` also gets the number of
/// elements before each.
#[inline(always)]
pub(super) fn for_each_segment(
    view: &View,
    layout: &Layout,
    first: usize,
    count: usize,
    mut visit: impl FnMut(usize, ViewSegment),
) {
    let offset = layout.signed(view.offset);
    let (inner_length, stride, outer) = match view.axes.split_last() {
        Some((inner, outer)) => (layout.size(inner.length), layout.signed(inner.stride), outer),
        None => (1, 0, &[][..]),
    };
    let (mut at, mut row_start, mut column) = ([0; MAX_RANK], offset, first);
    if !outer.is_empty() {
        let mut rest = first / inner_length;
        column = first % inner_length;
        for (index, axis) in at.iter_mut().zip(outer).rev() {
            (*index, rest) = (rest % layout.size(axis.length), rest / layout.size(axis.length));
            row_start += *index as isize * layout.signed(axis.stride);
        }
    }
    let mut done = 0;
    loop {
        let length = (inner_length - column).min(count - done);
        visit(
            done,
            ViewSegment { start: (row_start + column as isize * stride) as usize, stride, length },
        );
        (done, column) = (done + length, 0);
        if done == count {
            return;
        }
        for (index, axis) in at.iter_mut().zip(outer).rev() {
            *index += 1;
            row_start += layout.signed(axis.stride);
            if *index < layout.size(axis.length) {
                break;
            }
            row_start -= std::mem::take(index) as isize * layout.signed(axis.stride);
        }
    }
}

/// Panics unless every sum of one offset from each view, and the `extra` elements after it, lies
/// below `length`. No view may be empty.
#[inline]
pub(super) fn assert_within(views: &[&View], layout: &Layout, extra: usize, length: usize) {
    let (mut lowest, mut highest) = (0, extra as i128);
    for view in views {
        let offset = layout.signed(view.offset) as i128;
        (lowest, highest) = (lowest + offset, highest + offset);
        for axis in &view.axes {
            let reach =
                (layout.signed(axis.length) as i128 - 1) * layout.signed(axis.stride) as i128;
            assert!(reach.unsigned_abs() <= length as u128);
            (lowest, highest) = (lowest + reach.min(0), highest + reach.max(0));
        }
    }
    assert!(lowest >= 0 && highest < length as i128);
}

/// Where the view's element `index` lies in its buffer.
pub(super) fn position(view: &View, layout: &Layout, index: usize) -> usize {
    let mut found = 0;
    for_each_segment(view, layout, index, 1, |_, segment| found = segment.start);
    found
}
