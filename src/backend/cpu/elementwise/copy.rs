//! Maps that only move 4-byte elements from one view to another, or zero them.
#![allow(unsafe_code)]

use crate::backend::cpu::frame::Frame;
use crate::backend::cpu::isa::Isa;
use crate::backend::cpu::matmul::transpose::transpose_square;
use crate::backend::cpu::simd::{CACHE_LINE, load_masked, store_masked};
use crate::backend::cpu::strided::assert_within;
use crate::backend::cpu::threads::{SharedOutput, Team};
use crate::compile::kernel::{Instruction, Map, View};
use crate::tensor::DType;
use smallvec::SmallVec;

/// A plane's rows and columns are cut to this length, so that its lines stay in L1 until they are whole.
const BLOCK: usize = 64;
/// Longer rows are cut, so that threads can share them.
const MAX_ROW: usize = 4 << 10;

/// An axis that both views have.
#[derive(Clone, Copy)]
struct Axis {
    length: usize,
    from: isize,
    to: isize,
}

const UNIT: Axis = Axis { length: 1, from: 0, to: 0 };

type Axes = SmallVec<[Axis; 16]>;

/// Does the map if it is of this kind, and says whether it is.
#[inline(never)]
pub(super) fn try_run<I: Isa>(
    isa: I,
    map: &Map,
    frame: &Frame,
    output: &mut [u8],
    (team, cost): (&mut Team, usize),
) -> bool {
    let source = match &map.code[..] {
        _ if map.output.dtype != DType::F32 || frame.size(map.count) == 0 => return false,
        [(Instruction::Load(view), _)] if view.dtype == DType::F32 => Some(view),
        [(Instruction::Zero, _)] => None,
        _ => return false,
    };
    let Some(mut axes) = common_axes(source, &map.output, frame) else { return false };
    let output: &mut [f32] = bytemuck::cast_slice_mut(output);
    assert_within(&[&map.output], frame, 0, output.len());
    let from = source.map_or(&[0.0][..], |view| {
        assert_within(&[view], frame, 0, frame.buffer::<f32>(view.buffer).len());
        frame.buffer(view.buffer)
    });
    let starts =
        [source.map_or(0, |view| frame.signed(view.offset)), frame.signed(map.output.offset)];

    // A plane has the output's innermost axis as its columns. If the source is contiguous along
    // another one, that gives the rows, and the plane is transposed. Axes that are too short for
    // vectors give way to the longest.
    let mut take = |is_suited: &dyn Fn(&Axis) -> bool| {
        let suited = axes.iter().position(|axis| is_suited(axis) && 3 * axis.length > I::LANES);
        let longest = || (0..axes.len()).max_by_key(|&index| axes[index].length);
        suited.or_else(longest).map_or(UNIT, |index| axes.remove(index))
    };
    let columns = take(&|axis| axis.to == 1);
    let rows = take(&|axis| axis.from == 1 || matches!(columns.from, 0 | 1));
    let width = if matches!(columns.from, 0 | 1) && columns.to == 1 { MAX_ROW } else { BLOCK };
    let height = BLOCK.min((MAX_ROW / columns.length.min(width)).max(1));
    let [row_blocks, column_blocks] =
        [rows.length.div_ceil(height), columns.length.div_ceil(width)];
    let count = axes.iter().fold(row_blocks * column_blocks, |count, axis| count * axis.length);
    let (output, axes) = (SharedOutput::new(output), &axes);
    team.for_each_range(cost, count, 1, move |blocks, _| {
        for block in blocks {
            let (column, block) = (block % column_blocks * width, block / column_blocks);
            let (row, mut rest) = (block % row_blocks * height, block / row_blocks);
            let mut at = starts;
            let mut advance = |axis: &Axis, steps: usize| {
                at = [at[0] + steps as isize * axis.from, at[1] + steps as isize * axis.to];
            };
            advance(&columns, column);
            advance(&rows, row);
            for axis in axes {
                advance(axis, rest % axis.length);
                rest /= axis.length;
            }
            let plane = Plane {
                from: from.as_ptr().wrapping_offset(at[0]),
                to: output.as_ptr().wrapping_offset(at[1]),
                rows: Axis { length: height.min(rows.length - row), ..rows },
                columns: Axis { length: width.min(columns.length - column), ..columns },
            };
            // SAFETY: the views were checked, and the output's has no element twice.
            unsafe { plane.copy(isa) };
        }
    });
    true
}

/// Cuts the axes of two views of one shape at each other's borders. They come innermost first.
fn common_axes(source: Option<&View>, output: &View, frame: &Frame) -> Option<Axes> {
    let axes_of = |view: &View| {
        let all = view.axes.iter().map(|axis| (frame.size(axis.length), frame.signed(axis.stride)));
        SmallVec::<[_; 8]>::from_iter(all.filter(|axis| axis.0 != 1))
    };
    let (mut to, mut common) = (axes_of(output), Axes::new());
    let mut from = source.map_or_else(|| to.iter().map(|axis| (axis.0, 0)).collect(), axes_of);
    while let (Some(a), Some(b)) = (from.pop(), to.pop()) {
        let length = a.0.min(b.0);
        common.push(Axis { length, from: a.1, to: b.1 });
        for (axes, (whole, stride)) in [(&mut from, a), (&mut to, b)] {
            if whole > length {
                axes.push((
                    whole.is_multiple_of(length).then_some(whole / length)?,
                    stride * length as isize,
                ));
            }
        }
    }
    Some(common)
}

struct Plane {
    from: *const f32,
    to: *mut f32,
    rows: Axis,
    columns: Axis,
}

// Indexing by constants is what lets the compiler keep the array in registers.
#[allow(clippy::needless_range_loop)]
impl Plane {
    /// # Safety
    /// All of its elements are readable and writable, and nothing else touches those of the output.
    #[inline(never)]
    unsafe fn copy<I: Isa>(&self, isa: I) {
        let Self { rows, columns, .. } = *self;
        isa.vectorize(
            #[inline(always)]
            // SAFETY: passed on from the caller.
            || unsafe {
                match (rows.from, columns.from, columns.to) {
                    (_, 1, 1) => self.by_rows(
                        isa,
                        #[inline(always)]
                        |from, count| load_masked(isa, from, count),
                    ),
                    (_, 0, 1) => self.by_rows(
                        isa,
                        #[inline(always)]
                        |from, _| isa.splat(*from),
                    ),
                    (1, _, 1) if 3 * rows.length > I::LANES => self.by_squares(isa),
                    _ => self.by_elements(),
                }
            },
        );
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> (*const f32, *mut f32) {
        let (row, column) = (row as isize, column as isize);
        (
            self.from.wrapping_offset(row * self.rows.from + column * self.columns.from),
            self.to.wrapping_offset(row * self.rows.to + column * self.columns.to),
        )
    }

    /// # Safety
    /// As for [`copy`](Self::copy), and the output's rows are contiguous.
    #[inline(always)]
    unsafe fn by_rows<I: Isa>(&self, isa: I, load: impl Fn(*const f32, usize) -> I::Vector) {
        let (length, step) = (self.columns.length, self.columns.from * I::LANES as isize);
        for row in 0..self.rows.length {
            let (mut from, mut to) = self.at(row, 0);
            // SAFETY: passed on from the caller.
            unsafe {
                for _ in 0..length / I::LANES {
                    store_masked(isa, load(from, I::LANES), to, I::LANES);
                    (from, to) = (from.wrapping_offset(step), to.wrapping_add(I::LANES));
                }
                if let rest @ 1.. = length % I::LANES {
                    store_masked(isa, load(from, rest), to, rest);
                }
            }
        }
    }

    /// # Safety
    /// As for [`by_rows`](Self::by_rows), and the source's columns are contiguous.
    #[inline(always)]
    unsafe fn by_squares<I: Isa>(&self, isa: I) {
        for row in (0..self.rows.length).step_by(I::LANES) {
            for column in (0..self.columns.length).step_by(I::LANES) {
                let height = I::LANES.min(self.rows.length - row);
                let width = I::LANES.min(self.columns.length - column);
                let (mut square, (from, to)) = ([isa.splat(0.0); CACHE_LINE], self.at(row, column));
                // SAFETY: passed on from the caller.
                unsafe {
                    for own in 0..I::LANES {
                        if own < width {
                            let from = from.wrapping_offset(own as isize * self.columns.from);
                            square[own] = load_masked(isa, from, height);
                        }
                    }
                    transpose_square::<I>(&mut square);
                    for own in 0..I::LANES {
                        if own < height {
                            let to = to.wrapping_offset(own as isize * self.rows.to);
                            store_masked(isa, square[own], to, width);
                        }
                    }
                }
            }
        }
    }

    /// # Safety
    /// As for [`copy`](Self::copy).
    #[inline(always)]
    unsafe fn by_elements(&self) {
        let Self { rows, columns, .. } = *self;
        let [outer, inner] =
            if rows.length > columns.length { [columns, rows] } else { [rows, columns] };
        for line in 0..outer.length as isize {
            for at in 0..inner.length as isize {
                // SAFETY: passed on from the caller.
                unsafe {
                    *self.to.offset(line * outer.to + at * inner.to) =
                        *self.from.offset(line * outer.from + at * inner.from);
                }
            }
        }
    }
}
