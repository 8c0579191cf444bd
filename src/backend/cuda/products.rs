//! The families of kernels for matrix products, and what their tiles cost.
#![forbid(unsafe_code)]

use super::ptx::ptx;
use crate::device::Precision;
use crate::tensor::DType;

/// The instructions that a model's products use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Cores {
    /// Multiply-adds in full `f32`.
    Plain,
    /// `mma.sync`, from Ampere on.
    Mma(Precision),
    /// `wgmma`, which only Hopper has.
    Wgmma(Precision),
}

impl Cores {
    pub(super) fn best(capability: (u32, u32), precision: Precision) -> Self {
        match (capability, precision) {
            ((..=7, _), _) | (_, Precision::F32) => Self::Plain,
            ((9, 0), _) => Self::Wgmma(precision),
            _ => Self::Mma(precision),
        }
    }

    pub(super) fn precision(self) -> Precision {
        match self {
            Self::Plain => Precision::F32,
            Self::Mma(precision) | Self::Wgmma(precision) => precision,
        }
    }

    /// The type of a paged cache. Attention runs on tensor cores only for the common sizes of a head.
    pub(super) fn cache_dtype(self, head_dim: usize) -> DType {
        match (self.precision(), head_dim) {
            (Precision::BF16, 64 | 128) => DType::BF16,
            _ => DType::F32,
        }
    }

    /// The index in [`FAMILIES`] of the kernels for a B of this type.
    pub(super) fn family(self, b_dtype: DType) -> usize {
        let suits = |it: &Family| it.cores == self && it.b_dtype.is_none_or(|only| only == b_dtype);
        FAMILIES
            .iter()
            .position(suits)
            .expect("each precision and each type of weights has kernels")
    }
}

/// A file of `kernels/` that has one kernel for each tile.
pub(super) struct Family {
    name: &'static str,
    cores: Cores,
    /// The only type of B that it reads, if there is one.
    b_dtype: Option<DType>,
    pub(super) ptx: &'static str,
    pub(super) tiles: &'static [TileConfig],
    /// The dynamic shared memory of a block.
    pub(super) shared_bytes: usize,
}

impl Family {
    pub(super) fn kernel_names(&self) -> impl Iterator<Item = String> {
        self.tiles.iter().map(|tile| format!("{}_{}x{}", self.name, tile.rows, tile.columns))
    }
}

macro_rules! family {
    ($file:ident, $cores:expr, $b_dtype:expr) => {
        Family {
            name: stringify!($file),
            cores: $cores,
            b_dtype: $b_dtype,
            ptx: ptx!($file),
            tiles: if matches!($cores, Cores::Plain) { &PLAIN_TILES } else { &TENSOR_TILES },
            shared_bytes: if matches!($cores, Cores::Plain) { 0 } else { TENSOR_SHARED_BYTES },
        }
    };
}

/// As in `kernels/tensor_gemm.cuh`.
const TENSOR_SHARED_BYTES: usize = 96 << 10;

pub(super) static FAMILIES: [Family; 7] = [
    family!(gemm, Cores::Plain, Some(DType::F32)),
    family!(gemm_bf16, Cores::Plain, Some(DType::BF16)),
    family!(gemm_f16, Cores::Plain, Some(DType::F16)),
    family!(mma_tf32, Cores::Mma(Precision::TF32), None),
    family!(mma_bf16, Cores::Mma(Precision::BF16), None),
    family!(wgmma_tf32, Cores::Wgmma(Precision::TF32), None),
    family!(wgmma_bf16, Cores::Wgmma(Precision::BF16), None),
];

/// A kernel, and estimates of what its blocks cost.
pub(super) struct TileConfig {
    pub(super) rows: usize,
    pub(super) columns: usize,
    /// The part of `k` that a block takes at a time.
    pub(super) k_step: usize,
    /// Whether one running sum takes a split's terms in order. All such tiles give the same bits.
    pub(super) sums_in_order: bool,
    /// The nanoseconds of such a step on a full multiprocessor, and for a block that runs alone.
    pub(super) busy_ns: usize,
    pub(super) alone_ns: usize,
    /// The nanoseconds of a block's prologue and epilogue, on a full multiprocessor.
    pub(super) fixed_ns: usize,
}

#[rustfmt::skip]
const PLAIN_TILES: [TileConfig; 7] = [
    TileConfig { rows: 1, columns: 32, k_step: 256, sums_in_order: false, busy_ns: 700, alone_ns: 900, fixed_ns: 300 },
    TileConfig { rows: 4, columns: 32, k_step: 128, sums_in_order: false, busy_ns: 400, alone_ns: 700, fixed_ns: 500 },
    TileConfig { rows: 32, columns: 32, k_step: 64, sums_in_order: false, busy_ns: 800, alone_ns: 1000, fixed_ns: 400 },
    TileConfig { rows: 128, columns: 32, k_step: 16, sums_in_order: true, busy_ns: 640, alone_ns: 900, fixed_ns: 700 },
    TileConfig { rows: 64, columns: 64, k_step: 16, sums_in_order: true, busy_ns: 600, alone_ns: 850, fixed_ns: 700 },
    TileConfig { rows: 128, columns: 64, k_step: 16, sums_in_order: true, busy_ns: 940, alone_ns: 1200, fixed_ns: 1400 },
    TileConfig { rows: 128, columns: 128, k_step: 16, sums_in_order: true, busy_ns: 1620, alone_ns: 1950, fixed_ns: 2800 },
];

/// Reading the `f32` operands from L2 bounds these, so both precisions cost about the same.
#[rustfmt::skip]
const TENSOR_TILES: [TileConfig; 4] = [
    TileConfig { rows: 32, columns: 128, k_step: 32, sums_in_order: true, busy_ns: 460, alone_ns: 500, fixed_ns: 500 },
    TileConfig { rows: 64, columns: 64, k_step: 32, sums_in_order: true, busy_ns: 370, alone_ns: 400, fixed_ns: 500 },
    TileConfig { rows: 128, columns: 64, k_step: 32, sums_in_order: true, busy_ns: 540, alone_ns: 600, fixed_ns: 1000 },
    TileConfig { rows: 128, columns: 128, k_step: 32, sums_in_order: true, busy_ns: 720, alone_ns: 900, fixed_ns: 2000 },
];
