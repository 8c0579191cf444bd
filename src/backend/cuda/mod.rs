//! The CUDA back end. It needs only the driver, which is loaded when a GPU is first asked for.
//!
//! | module | job |
//! |---|---|
//! | `library`, `driver`, `context`, `stream`, `graph`, `blas` | the driver's and cuBLAS's calls, and the objects that they make |
//! | `gpu`, `memory` | an open device, and its page sources |
//! | `target`, `params`, `ptx`, `functions`, `products`, `launch` | the kernels of `kernels/`, and which of them runs how |
//! | `queue`, `replay`, `foreign` | runs, which of them are replayed, and what they wait for |
//! | `editor`, `staging` | restores, and the buffers that their bytes pass through |

pub mod api;
mod blas;
mod context;
mod driver;
mod editor;
mod foreign;
mod functions;
mod gpu;
mod graph;
mod launch;
mod library;
mod memory;
mod params;
mod products;
mod ptx;
mod queue;
mod replay;
mod staging;
mod stream;
mod target;

use super::cpu::{self, Cpu};
use super::{Backend, Queue, RestoreSizes, Sizing, Transfers};
use crate::compile::{Layout, Packing, Program, Target, WeightLocation};
use crate::device::{Device, Precision};
use crate::error::Result;
use crate::memory::{GpuUsage, Owner, PageSource, Region};
use crate::tensor::{DType, Tensor};
use context::Context;
pub use context::LocalCaptureMode;
pub use foreign::ForeignStreams;
pub(crate) use foreign::ForeignWork;
use gpu::Gpu;
use products::Cores;
use std::sync::Arc;
use target::VEC4;

pub(super) struct Cuda {
    gpu: Arc<Gpu>,
    host: Arc<Cpu>,
    cores: Cores,
    uses_blas: bool,
}

impl Cuda {
    pub(super) fn open(index: u32, host: Cpu, precision: Precision) -> Result<Self> {
        let gpu = Gpu::open(index)?;
        let cores = Cores::best(gpu.capability, precision);
        Ok(Self { gpu, host: Arc::new(host), cores, uses_blas: cores == Cores::Plain })
    }
}

pub(super) struct AnyGpu;

impl Sizing for AnyGpu {
    fn target(&self) -> Target {
        target::TARGET
    }

    /// A piece stays in the cache for its checksum, and a half of the staging buffer holds several for
    /// each thread, so that they finish together.
    fn piece_length(&self, _: DType) -> usize {
        64 << 10
    }

    fn arena_bytes(&self, program: &Program, layout: &Layout) -> usize {
        launch::ArenaTail::new(program, layout).end
    }

    fn transfer_bytes(&self, program: &Program, layout: &Layout) -> usize {
        let both = Transfers { inputs: true, outputs: true };
        queue::page_locked_ranges(program, layout, both).last().map_or(0, |place| place.end)
    }

    fn edit_bytes(&self, piece_bytes: usize) -> [usize; 2] {
        [2 * staging::half_for_writes(piece_bytes), 0]
    }

    fn restore_bytes(&self, sizes: RestoreSizes) -> [Vec<usize>; 2] {
        let half = staging::half_for_restores(sizes);
        [vec![2 * half], vec![half]]
    }

    /// With the usual granule. Small blocks share granules, and may leave gaps in them.
    fn reserved_bytes(&self, blocks: &[usize]) -> usize {
        const GRANULE: usize = 2 << 20;
        let whole = |&block: &usize| block.div_ceil(GRANULE).saturating_mul(GRANULE);
        let (small, large): (Vec<usize>, Vec<usize>) =
            blocks.iter().partition(|&&block| block < GRANULE / 4);
        large.iter().chain([&small.iter().sum()]).map(whole).fold(0, usize::saturating_add)
    }
}

impl Backend for Cuda {
    fn device(&self) -> Device {
        self.gpu.device()
    }

    fn precision(&self) -> Precision {
        self.cores.precision()
    }

    fn cache_dtype(&self, head_dim: usize) -> DType {
        self.cores.cache_dtype(head_dim)
    }

    fn load_kernels(&self, program: &Program) -> Result<()> {
        launch::load_kernels(&self.gpu.functions, program, self.cores)
    }

    fn host(&self) -> &Cpu {
        &self.host
    }

    fn sizing(&self) -> &dyn Sizing {
        &AnyGpu
    }

    fn pages(&self) -> Arc<dyn PageSource> {
        self.gpu.clone()
    }

    fn sharing_identity(&self) -> Result<String> {
        self.gpu.pool.check_shareable()?;
        Ok(format!("{:?}", self.gpu.context.card.uuid()?))
    }

    fn usage(&self) -> Option<GpuUsage> {
        Some(self.gpu.pool.usage())
    }

    fn queue(self: Arc<Self>, owner: &Owner) -> Result<Box<dyn Queue>> {
        Ok(Box::new(queue::GpuQueue::new(&self, owner)?))
    }

    fn read(&self, from: &Region, start: usize, to: &mut [u8]) -> Result<()> {
        self.gpu.context.download(memory::address_in(from, start..start + to.len()), to)
    }

    fn unpack(
        &self,
        bank: &Region,
        location: &WeightLocation,
        packing: Packing,
        to: &mut [u8],
    ) -> Result<()> {
        let pitch = packing.n.next_multiple_of(VEC4);
        let rows = Tensor::filled(location.dtype, &[packing.k, pitch], |rows| {
            self.read(bank, location.range.start, rows)
        })?;
        cpu::unpack(pitch, packing, (rows.bytes(), location.dtype.size()), to);
        Ok(())
    }
}

/// The GPU may be open for another library alone.
fn with_context(index: u32, work: impl FnOnce(&Context) -> Result<()>) -> Result<()> {
    driver::check_not_forked()?;
    match Gpu::if_open(index) {
        Some(gpu) => work(&gpu.context),
        None => work(&Context::open(index)?),
    }
}

pub(super) fn download(index: u32, address: u64, to: &mut [u8]) -> Result<()> {
    with_context(index, |context| context.download(address, to))
}

/// Waits for another library's stream, and disturbs no capture in another thread.
///
/// # Safety
/// `stream` is the handle of a live stream in that GPU's primary context, or of a default stream.
#[expect(unsafe_code)]
pub unsafe fn wait_for_stream(index: u32, stream: usize) -> Result<()> {
    // SAFETY: passed on from the caller.
    with_context(index, |context| unsafe { context.wait_for(stream as _) })
}

#[cfg(test)]
mod tests;
