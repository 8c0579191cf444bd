//! The kernels' arguments. Each mirrors the struct of its name in `kernels/`, which explains it.
//! An address is a `u64`, and 0 is null.
#![forbid(unsafe_code)]

use crate::tensor::{DType, MAX_RANK};
use bytemuck::{Pod, Zeroable};

/// The threads in a block. Only the map kernels may have fewer.
pub(super) const THREADS: usize = 256;
pub(super) const NO_OP: u32 = 255;

pub(super) const MAX_TASKS: usize = 16;
/// This many cells fit the 4 KiB of a kernel's argument.
pub(super) const CELLS: usize = 238;
pub(super) const MAX_GUARDS: usize = 64;
pub(super) const SOME_GUARD: u32 = u32::MAX;
pub(super) const MAX_COPIES: usize = 8;

/// A type's place in the enum of `kernels/scalar.cuh`. A new type gets one only once the kernels read it.
pub(super) fn dtype_code(dtype: DType) -> u8 {
    match dtype {
        DType::Bool => 0,
        DType::U8 => 1,
        DType::I32 => 2,
        DType::I64 => 3,
        DType::F16 => 4,
        DType::BF16 => 5,
        DType::F32 => 6,
        DType::F64 => 7,
    }
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Divisor {
    pub(super) value: u32,
    magic: u32,
    shift: u32,
}

impl Divisor {
    /// `value` is below 2³¹. A divisor of 0 divides by 1, since its kernel has nothing to divide.
    pub(super) fn new(value: usize) -> Self {
        let by = value.max(1) as u64;
        let shift = by.next_power_of_two().ilog2();
        Self { value: value as u32, magic: ((((1 << shift) - by) << 32) / by + 1) as u32, shift }
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct DeviceAxis {
    pub(super) length: Divisor,
    pub(super) stride: i32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct DeviceView {
    pub(super) start: u64,
    pub(super) rank: u32,
    pub(super) axes: [DeviceAxis; MAX_RANK],
}

impl DeviceView {
    pub(super) fn at(start: u64) -> Self {
        Self { start, rank: 1, axes: [DeviceAxis { length: Divisor::new(1), stride: 0 }; MAX_RANK] }
    }

    /// The innermost axis comes first.
    pub(super) fn axes(&self) -> &[DeviceAxis] {
        &self.axes[..self.rank as usize]
    }

    /// Whether every position along the axes from number `first` on is aligned for a `float4`.
    pub(super) fn is_aligned_from(&self, first: usize) -> bool {
        let mut outer = self.axes()[first..].iter();
        self.start.is_multiple_of(16) && outer.all(|axis| axis.stride % 4 == 0)
    }
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct ThreadGroup {
    pub(super) low: u32,
    pub(super) high: u32,
}

#[repr(C)]
pub(super) struct EpilogueParams {
    pub(super) bias: u64,
    pub(super) scale: u64,
    pub(super) shift: u64,
    pub(super) residual: DeviceView,
    pub(super) activation: u32,
}

#[derive(Clone, Copy, Default)]
#[repr(u8)]
pub(super) enum Opcode {
    #[default]
    Load,
    Store,
    FloatBits,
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
    AlignedVec4,
    Repeated,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Instr {
    pub(super) immediate: u64,
    pub(super) opcode: Opcode,
    pub(super) op: u8,
    pub(super) dtype: u8,
    pub(super) operand_dtype: u8,
    pub(super) result: u8,
    pub(super) operands: [u8; 3],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) union CodeCell {
    pub(super) instr: Instr,
    pub(super) axis: DeviceAxis,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct MapTask {
    pub(super) count: u32,
    pub(super) first_block: u32,
    pub(super) blocks: u32,
    pub(super) first_instr: u16,
    pub(super) end_instr: u16,
}

#[repr(C)]
pub(super) struct MapParams {
    pub(super) status: u64,
    pub(super) task_count: u32,
    pub(super) register_count: u32,
    pub(super) writes_variables: u32,
    pub(super) tasks: [MapTask; MAX_TASKS],
    pub(super) cells: [CodeCell; CELLS],
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct GuardedTensor {
    pub(super) values: u64,
    pub(super) count: u32,
    pub(super) kernel: u32,
    pub(super) first_block: u32,
}

#[repr(C)]
pub(super) struct GuardParams {
    pub(super) status: u64,
    pub(super) count: u32,
    pub(super) limit: f32,
    pub(super) each: [GuardedTensor; MAX_GUARDS],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Taps {
    count: Divisor,
    channels: u32,
}

impl Taps {
    pub(super) fn new(count: usize, rows: usize) -> Self {
        Self { count: Divisor::new(count), channels: (rows / count.max(1)) as u32 }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct InstallTask {
    pub(super) from: u64,
    pub(super) to: u64,
    pub(super) taps: Taps,
    pub(super) column_tiles: Divisor,
    pub(super) first_block: u32,
    pub(super) count: u32,
    pub(super) rows: u32,
    pub(super) columns: u32,
    pub(super) pitch: u32,
    pub(super) tensor: u32,
    pub(super) from_dtype: u8,
    pub(super) to_dtype: u8,
    pub(super) transposes: u8,
    pub(super) allowed: u8,
}

#[repr(C)]
pub(super) struct PatchParams {
    pub(super) patches: u64,
    pub(super) bank: u64,
    pub(super) count: u32,
}

#[repr(C)]
pub(super) struct InstallParams {
    pub(super) tasks: u64,
    pub(super) verdict: u64,
    pub(super) task_count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(u32)]
pub(super) enum Vec4Axis {
    None,
    AlongK,
    AlongM,
}

#[repr(C)]
pub(super) struct GemmParams {
    pub(super) a: DeviceView,
    pub(super) k_offsets: DeviceView,
    pub(super) b: u64,
    pub(super) output: DeviceView,
    pub(super) epilogue: EpilogueParams,
    pub(super) partial_sums: u64,
    pub(super) m: Divisor,
    pub(super) vec4s_per_row: Divisor,
    pub(super) row_tiles: Divisor,
    pub(super) column_tiles: Divisor,
    pub(super) group: ThreadGroup,
    pub(super) batch: u32,
    pub(super) k: u32,
    pub(super) n: u32,
    pub(super) epilogue_stride: u32,
    pub(super) splits: u32,
    pub(super) k_per_split: u32,
    pub(super) a_vec4_axis: Vec4Axis,
    pub(super) stores_vec4: u32,
    pub(super) b_dtype: u32,
    pub(super) b_is_constant: u32,
}

#[repr(C)]
pub(super) struct PackParams {
    pub(super) matrices: DeviceView,
    pub(super) output: u64,
    pub(super) taps: Taps,
    pub(super) row_tiles: Divisor,
    pub(super) column_tiles: Divisor,
    pub(super) element_bytes: u32,
    pub(super) rows: u32,
    pub(super) columns: u32,
    pub(super) pitch: u32,
    pub(super) row_stride: i32,
    pub(super) column_stride: i32,
}

/// Each copy is a source address, a destination address and a number of bytes.
#[repr(C)]
pub(super) struct CopyParams(pub(super) [[u64; 3]; MAX_COPIES]);

#[repr(C)]
pub(super) struct ReduceParams {
    pub(super) input: u64,
    pub(super) output: u64,
    pub(super) start: i64,
    pub(super) inner: Divisor,
    pub(super) group: ThreadGroup,
    pub(super) dtype: u32,
    pub(super) op: u32,
    pub(super) outer: u32,
    pub(super) length: u32,
    pub(super) length_per_split: u32,
}

#[repr(C)]
pub(super) struct RowWiseParams {
    pub(super) input: u64,
    pub(super) output: u64,
    pub(super) epilogue: EpilogueParams,
    pub(super) group: ThreadGroup,
    pub(super) function: u32,
    pub(super) count: u32,
    pub(super) length: u32,
    pub(super) epsilon: f32,
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct WindowParams {
    pub(super) written: Divisor,
    pub(super) read: u32,
    pub(super) kernel: u32,
    pub(super) padding: u32,
    pub(super) step: u32,
    pub(super) dilation: u32,
}

#[repr(C)]
pub(super) struct PoolParams {
    pub(super) input: u64,
    pub(super) weights: u64,
    pub(super) output: u64,
    pub(super) epilogue: EpilogueParams,
    pub(super) axes: [WindowParams; 3],
    pub(super) channels: Divisor,
    pub(super) count: u32,
    pub(super) takes_maximum: u32,
}

#[repr(C)]
pub(super) struct UnpoolParams {
    pub(super) operands: [u64; 3],
    pub(super) output: u64,
    pub(super) axes: [WindowParams; 3],
    pub(super) channels: Divisor,
    pub(super) count: u32,
}

#[repr(C)]
pub(super) struct IndexParams {
    pub(super) status: u64,
    pub(super) indices: u64,
    pub(super) data: u64,
    pub(super) selected: u64,
    pub(super) inner: Divisor,
    pub(super) index_count: Divisor,
    pub(super) outer: u32,
    pub(super) length: u32,
    pub(super) per_element: u32,
    pub(super) index_dtype: u32,
    pub(super) kernel: u32,
    pub(super) unit_bytes: u32,
    pub(super) index_stride: u32,
    pub(super) column_stride: u32,
    pub(super) dtype: u32,
    pub(super) widens: u32,
    pub(super) combine: u32,
}

#[repr(C)]
pub(super) struct DeviceMatrices {
    pub(super) starts: DeviceView,
    pub(super) row_stride: i32,
}

#[repr(C)]
pub(super) struct AttentionParams {
    pub(super) queries: DeviceMatrices,
    pub(super) keys: DeviceMatrices,
    pub(super) values: DeviceMatrices,
    pub(super) mask: DeviceMatrices,
    pub(super) output: DeviceMatrices,
    pub(super) query_tiles: Divisor,
    pub(super) query_count: u32,
    pub(super) key_count: u32,
    pub(super) key_width: u32,
    pub(super) value_width: u32,
    pub(super) zeroes_nan: u32,
    pub(super) scale: f32,
}

#[repr(C)]
pub(super) struct PagedAttentionParams {
    pub(super) queries: u64,
    pub(super) keys: u64,
    pub(super) values: u64,
    pub(super) rotations: u64,
    pub(super) spans: u64,
    pub(super) pages: u64,
    pub(super) output: u64,
    pub(super) heads: u32,
    pub(super) kv_heads: u32,
    pub(super) head_dim: u32,
    pub(super) padded_dim: u32,
    pub(super) first_head: u32,
    pub(super) window: u32,
    pub(super) scale: f32,
}

#[repr(C)]
pub(super) struct SampleParams {
    pub(super) logits: u64,
    pub(super) settings: u64,
    pub(super) output: u64,
    pub(super) length: u32,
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
