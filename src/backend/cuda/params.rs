//! The kernels' arguments. Each mirrors the struct of its name in `kernels/`, which explains it.
//! An address is a `u64`, and 0 is null.
#![forbid(unsafe_code)]

use crate::tensor::MAX_RANK;

/// In a block, for every kernel but [`Map`]'s.
pub(super) const THREADS: usize = 256;
pub(super) const NO_OP: u32 = 255;

pub(super) const MOST_JOBS: usize = 16;
/// As many as fit the 4 KiB of a kernel's argument.
pub(super) const CELLS: usize = 238;
pub(super) const MOST_GUARDS: usize = 64;
pub(super) const SOME_GUARD: u32 = u32::MAX;
pub(super) const MOST_COPIES: usize = 8;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Divisor {
    pub(super) value: u32,
    magic: u32,
    shift: u32,
}

impl Divisor {
    /// `value` is below 2³¹. One of 0 divides by 1: a kernel that has it has nothing to divide.
    pub(super) fn new(value: usize) -> Self {
        let by = value.max(1) as u64;
        let shift = by.next_power_of_two().ilog2();
        Self { value: value as u32, magic: ((((1 << shift) - by) << 32) / by + 1) as u32, shift }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Axis {
    pub(super) length: Divisor,
    pub(super) stride: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct View {
    pub(super) start: u64,
    pub(super) rank: u32,
    pub(super) axes: [Axis; MAX_RANK],
}

impl View {
    /// The one element at `start`.
    pub(super) fn at(start: u64) -> Self {
        Self { start, rank: 1, axes: [Axis { length: Divisor::new(1), stride: 0 }; MAX_RANK] }
    }

    /// The innermost comes first.
    pub(super) fn axes(&self) -> &[Axis] {
        &self.axes[..self.rank as usize]
    }

    /// Whether every position along the axes from number `first` on is an aligned vector's.
    pub(super) fn is_aligned_from(&self, first: usize) -> bool {
        let mut outer = self.axes()[first..].iter();
        self.start.is_multiple_of(16) && outer.all(|axis| axis.stride % 4 == 0)
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Team {
    pub(super) low: u32,
    pub(super) high: u32,
}

#[repr(C)]
pub(super) struct Epilogue {
    pub(super) bias: u64,
    pub(super) scale: u64,
    pub(super) shift: u64,
    pub(super) addend: View,
    pub(super) activation: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(u8)]
pub(super) enum Kind {
    #[default]
    Load,
    Store,
    Number,
    Position,
    Random,
    Unary,
    Binary,
    Select,
    Cast,
}

#[repr(u8)]
pub(super) enum Access {
    Scattered,
    AlignedQuad,
    Repeated,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Step {
    pub(super) datum: u64,
    pub(super) kind: Kind,
    pub(super) op: u8,
    pub(super) dtype: u8,
    pub(super) operand_dtype: u8,
    pub(super) result: u8,
    pub(super) operands: [u8; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) union Cell {
    pub(super) step: Step,
    pub(super) axis: Axis,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Job {
    pub(super) count: u32,
    pub(super) first_block: u32,
    pub(super) blocks: u32,
    pub(super) first_step: u16,
    pub(super) end_step: u16,
}

#[repr(C)]
pub(super) struct Map {
    pub(super) status: u64,
    pub(super) job_count: u32,
    pub(super) register_count: u32,
    pub(super) commits: u32,
    pub(super) jobs: [Job; MOST_JOBS],
    pub(super) cells: [Cell; CELLS],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Guarded {
    pub(super) values: u64,
    pub(super) count: u32,
    pub(super) kernel: u32,
    pub(super) first_block: u32,
}

#[repr(C)]
pub(super) struct Guards {
    pub(super) status: u64,
    pub(super) count: u32,
    pub(super) limit: f32,
    pub(super) each: [Guarded; MOST_GUARDS],
}

#[repr(C)]
pub(super) struct Check {
    pub(super) status: u64,
    pub(super) values: u64,
    pub(super) dtype: u32,
    pub(super) count: u32,
    pub(super) allows_infinite: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u32)]
pub(super) enum Quads {
    None,
    AlongDepth,
    AlongRows,
}

#[repr(C)]
pub(super) struct Product {
    pub(super) a: View,
    pub(super) depth: View,
    pub(super) b: u64,
    pub(super) output: View,
    pub(super) epilogue: Epilogue,
    pub(super) partial_sums: u64,
    pub(super) m: Divisor,
    pub(super) quads_in_row: Divisor,
    pub(super) row_tiles: Divisor,
    pub(super) column_tiles: Divisor,
    pub(super) team: Team,
    pub(super) batch: u32,
    pub(super) k: u32,
    pub(super) n: u32,
    pub(super) column_step: u32,
    pub(super) parts: u32,
    pub(super) depth_per_part: u32,
    pub(super) left_quads: Quads,
    pub(super) stores_quads: u32,
}

#[repr(C)]
pub(super) struct Pack {
    pub(super) matrices: View,
    pub(super) output: u64,
    pub(super) taps: Divisor,
    pub(super) row_tiles: Divisor,
    pub(super) column_tiles: Divisor,
    pub(super) dtype: u32,
    pub(super) rows: u32,
    pub(super) rows_per_tap: u32,
    pub(super) columns: u32,
    pub(super) pitch: u32,
    pub(super) row_stride: i32,
    pub(super) column_stride: i32,
}

/// Each is from, to, and the bytes.
#[repr(C)]
pub(super) struct Copies(pub(super) [[u64; 3]; MOST_COPIES]);

#[repr(C)]
pub(super) struct Reduce {
    pub(super) input: u64,
    pub(super) output: u64,
    pub(super) start: i64,
    pub(super) inner: Divisor,
    pub(super) team: Team,
    pub(super) dtype: u32,
    pub(super) op: u32,
    pub(super) outer: u32,
    pub(super) length: u32,
    pub(super) length_per_part: u32,
}

#[repr(C)]
pub(super) struct Lines {
    pub(super) input: u64,
    pub(super) output: u64,
    pub(super) epilogue: Epilogue,
    pub(super) team: Team,
    pub(super) function: u32,
    pub(super) count: u32,
    pub(super) length: u32,
    pub(super) epsilon: f32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct WindowAxis {
    pub(super) output: Divisor,
    pub(super) input: u32,
    pub(super) kernel: u32,
    pub(super) padding: u32,
    pub(super) step: u32,
    pub(super) dilation: u32,
}

#[repr(C)]
pub(super) struct Pool {
    pub(super) input: u64,
    pub(super) weights: u64,
    pub(super) output: u64,
    pub(super) epilogue: Epilogue,
    pub(super) axes: [WindowAxis; 3],
    pub(super) channels: Divisor,
    pub(super) count: u32,
    pub(super) takes_maximum: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct UnpoolAxis {
    pub(super) input: Divisor,
    pub(super) output: u32,
    pub(super) kernel: u32,
    pub(super) padding: u32,
    pub(super) step: u32,
    pub(super) dilation: u32,
}

#[repr(C)]
pub(super) struct Unpool {
    pub(super) operands: [u64; 3],
    pub(super) output: u64,
    pub(super) axes: [UnpoolAxis; 3],
    pub(super) channels: Divisor,
    pub(super) count: u32,
}

#[repr(C)]
pub(super) struct Picks {
    pub(super) status: u64,
    pub(super) indices: u64,
    pub(super) data: u64,
    pub(super) picked: u64,
    pub(super) inner: Divisor,
    pub(super) picks: Divisor,
    pub(super) outer: u32,
    pub(super) length: u32,
    pub(super) per_element: u32,
    pub(super) index_dtype: u32,
    pub(super) kernel: u32,
    pub(super) unit_bytes: u32,
    pub(super) dtype: u32,
    pub(super) combine: u32,
}

#[repr(C)]
pub(super) struct Matrices {
    pub(super) starts: View,
    pub(super) row_stride: i32,
}

#[repr(C)]
pub(super) struct Attention {
    pub(super) queries: Matrices,
    pub(super) keys: Matrices,
    pub(super) values: Matrices,
    pub(super) mask: Matrices,
    pub(super) output: Matrices,
    pub(super) query_tiles: Divisor,
    pub(super) query_count: u32,
    pub(super) key_count: u32,
    pub(super) key_width: u32,
    pub(super) value_width: u32,
    pub(super) zeroes_nan: u32,
    pub(super) scale: f32,
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn a_divisor_is_exact_up_to_the_largest_position() {
        let (mut rng, most) = (fastrand::Rng::with_seed(3), i32::MAX as u32);
        for _ in 0..100_000 {
            let by = (rng.u32(..=most) >> rng.u32(..31)).max(1);
            let Divisor { magic, shift, .. } = Divisor::new(by as usize);
            let multiple = rng.u32(..=most) / by * by;
            for number in [multiple, multiple.saturating_sub(1), most, rng.u32(..=most)] {
                let high = ((u64::from(number) * u64::from(magic)) >> 32) as u32;
                assert_eq!((high + number) >> shift, number / by, "{number} / {by}");
            }
        }
    }
}
