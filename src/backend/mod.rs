//! What runs compiled programs. A back end takes a whole program, never a single op.
//!
//! No call returns while its work is pending, whether it succeeds or fails. So memory may be
//! swapped, grown or given back as soon as nothing borrows it.

pub(crate) mod cpu;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod pieces;
mod refusal;

#[cfg(test)]
mod cases;

use crate::compile::{ByteRange, Layout, Packing, Program, Target, WeightLocation};
use crate::device::{Device, Precision};
use crate::error::{Result, error};
use crate::memory::{GpuUsage, Owner, PageSource, PagedCache, Region};
use crate::tensor::{DType, Elements, Tensor, TensorView};
use cpu::Cpu;
pub(crate) use pieces::{
    Patch, PatchReader, Piece, PieceOptions, PieceReader, RestoreSizes, Scatter,
};
use std::ops::Range;
use std::sync::Arc;

/// A device, as one model and its snapshots use it.
pub(crate) trait Backend: Send + Sync {
    fn device(&self) -> Device;

    /// The precision in which it really computes products.
    fn precision(&self) -> Precision {
        Precision::F32
    }

    /// The type in which a paged cache holds keys and values of this length.
    fn cache_dtype(&self, _head_dim: usize) -> DType {
        DType::F32
    }

    /// Loads what a program needs, which may take seconds, so that no run has to.
    fn load_kernels(&self, _: &Program) -> Result<()> {
        Ok(())
    }

    fn host(&self) -> &Cpu;

    fn sizing(&self) -> &dyn Sizing;

    fn pages(&self) -> Arc<dyn PageSource>;

    /// What tells this device from others, for processes that want to share banks on it. It fails if
    /// the device cannot share any.
    fn sharing_identity(&self) -> Result<String>;

    fn usage(&self) -> Option<GpuUsage> {
        None
    }

    fn queue(self: Arc<Self>, owner: &Owner) -> Result<Box<dyn Queue>>;

    fn read(&self, from: &Region, start: usize, to: &mut [u8]) -> Result<()>;

    /// Reads a variable back from its panels, in the type that it is stored in.
    fn unpack(
        &self,
        bank: &Region,
        location: &WeightLocation,
        packing: Packing,
        to: &mut [u8],
    ) -> Result<()>;
}

/// How much memory a kind of device takes for what. It needs no such device.
pub(crate) trait Sizing: Send + Sync {
    fn target(&self) -> Target;

    /// How many elements of a weight of this type are best read, checked and packed at a time.
    fn piece_length(&self, dtype: DType) -> usize;

    /// The layout's buffers and the kernels' working memory. Smaller sizes never need more.
    fn arena_bytes(&self, program: &Program, layout: &Layout) -> usize;

    /// What a queue takes on the host for runs whose inputs and outputs are there.
    fn transfer_bytes(&self, _program: &Program, _layout: &Layout) -> usize {
        0
    }

    /// What a queue takes for an [edit](Queue::edit): on the host, and on the device.
    fn edit_bytes(&self, _piece_bytes: usize) -> [usize; 2] {
        [0; 2]
    }

    /// What [`Queue::reserve_for_restores`] takes: the blocks on the host, and those on the device.
    fn restore_bytes(&self, sizes: RestoreSizes) -> [Vec<usize>; 2];

    /// The most that blocks of these sizes count against the device's limit.
    fn reserved_bytes(&self, blocks: &[usize]) -> usize {
        blocks.iter().fold(0, |sum, &block| sum.saturating_add(block))
    }
}

/// One caller's way to a device.
pub(crate) trait Queue: Send + Sync {
    /// Takes all but the arena that runs with this layout need, so that they take nothing.
    fn prepare(&mut self, program: &Program, layout: &Layout, transfers: Transfers) -> Result<()>;

    /// Runs the program that was prepared last. It allocates only to report why it refuses.
    fn run(&mut self, program: &Program, layout: &Layout, memory: RunMemory<'_>) -> Result<()>;

    /// Makes the next run wait, on the GPU, for the work that these streams have been given so far.
    #[cfg(feature = "cuda")]
    fn run_after(&mut self, _: &cuda::ForeignStreams<'_>) -> Result<()> {
        Ok(())
    }

    /// Makes the next run copy each output to its address on the GPU, which has room for it, once the
    /// work that still reads there is done.
    #[cfg(feature = "cuda")]
    fn copy_outputs_to(&mut self, _targets: &[(u64, &cuda::ForeignWork)]) -> Result<()> {
        Ok(())
    }

    /// Repeats the last run one kernel at a time, and calls `lap` at the start and after each.
    fn run_one_by_one(
        &mut self,
        program: &Program,
        layout: &Layout,
        memory: RunMemory<'_>,
        lap: &mut dyn FnMut(),
    ) -> Result<()>;

    /// The last run's output at `position`, which its kernels left at `extent`.
    fn output<'a>(&'a self, position: usize, arena: &'a Region, extent: ByteRange) -> Elements<'a>;

    /// Takes the memory for writing weights, which the queue then keeps until it is trimmed. It also
    /// serves [`Editor::write`] from the host, so later edits need not ask for that.
    fn reserve_for_restores(&mut self, sizes: RestoreSizes) -> Result<()>;

    /// Lets `work` change a region. `piece_bytes` is the most that it [writes](Editor::write) at once,
    /// or 0 if that takes nothing from the host. Memory for that is taken before `work` starts.
    fn edit(
        &mut self,
        region: &mut Region,
        piece_bytes: usize,
        work: &mut dyn FnMut(&mut dyn Editor) -> Result<()>,
    ) -> Result<()>;

    fn trim(&mut self) {}
}

/// The changes to one region, which happen in order.
pub(crate) trait Editor {
    /// The bytes are on the host or on this device.
    fn write(&mut self, start: usize, from: Elements<'_>) -> Result<()>;

    fn zero(&mut self, range: Range<usize>) -> Result<()>;

    /// Copies from the same range of another region.
    fn copy_from(&mut self, from: &Region, range: Range<usize>) -> Result<()>;

    /// Converts, checks and packs pieces of weights. The queue must have been
    /// [reserved](Queue::reserve_for_restores), and no two pieces may overlap.
    fn write_pieces(
        &mut self,
        pieces: &[Piece],
        reader: &dyn PieceReader,
        options: PieceOptions,
    ) -> Result<()>;

    /// Does the same for whole tensors, none of them empty, which lie at these addresses on this GPU.
    fn write_from_gpu(&mut self, _tensors: &[(Piece, u64)], _options: PieceOptions) -> Result<()> {
        Err(error!(Unsupported, "the CPU cannot read a GPU's memory"))
    }

    /// Replaces a variable's elements at these rising positions, which it may overwrite. The values
    /// have the type that the variable is stored in.
    fn scatter(
        &mut self,
        location: &WeightLocation,
        positions: &mut [usize],
        values: &[u8],
    ) -> Result<()>;

    /// Scatters into several variables, which all differ, on at most this many threads.
    fn patch(&mut self, patches: &[Patch], reader: PatchReader<'_>, _threads: usize) -> Result<()> {
        patches.iter().try_for_each(|patch| {
            reader(patch, &mut |positions, values| self.scatter(&patch.location, positions, values))
        })
    }

    /// Waits for the checks of this edit's pieces, and gives the lowest id of any that was refused.
    fn first_refused(&mut self) -> Result<Option<usize>>;

    /// Runs the assign program, with the region as its bank.
    fn run_assign(
        &mut self,
        program: &Program,
        layout: &Layout,
        arena: &mut Region,
        constants: &Region,
    ) -> Result<()>;
}

/// What has to pass between the host and a GPU in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Transfers {
    pub(crate) inputs: bool,
    pub(crate) outputs: bool,
}

pub(crate) enum BankAccess<'a> {
    /// For a session. Each version of a model's weights has a number of its own.
    ReadOnly { bank: &'a Region, version: u64 },
    /// For the assign program, and for a trainer.
    Writable(&'a mut Region),
}

pub(crate) struct RunMemory<'a> {
    /// It has the back end's [`arena_bytes`](Backend::arena_bytes).
    pub(crate) arena: &'a mut Region,
    pub(crate) bank: BankAccess<'a>,
    pub(crate) constants: &'a Region,
    pub(crate) inputs: &'a [TensorView<'a>],
    pub(crate) state: Option<&'a mut Region>,
    pub(crate) cache: Option<&'a mut PagedCache>,
    /// Decides the run's random draws.
    pub(crate) key: u64,
}

pub(crate) fn sizing(device: Device, host: Cpu) -> Result<Box<dyn Sizing>> {
    match device {
        Device::Cpu => Ok(Box::new(host)),
        #[cfg(feature = "cuda")]
        Device::Cuda(_) => Ok(Box::new(cuda::AnyGpu)),
        #[cfg(not(feature = "cuda"))]
        _ => Err(error!(Unsupported, "{device} needs steadygraph's feature `cuda`")),
    }
}

#[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
pub(crate) fn open(device: Device, host: Cpu, precision: Precision) -> Result<Arc<dyn Backend>> {
    match device {
        Device::Cpu => Ok(Arc::new(host)),
        #[cfg(feature = "cuda")]
        Device::Cuda(index) => Ok(Arc::new(cuda::Cuda::open(index, host, precision)?)),
        #[cfg(not(feature = "cuda"))]
        _ => Err(error!(Unsupported, "{device} needs steadygraph's feature `cuda`")),
    }
}

impl TensorView<'_> {
    /// An owned copy on the host.
    pub fn to_tensor(&self) -> Result<Tensor> {
        #[cfg(feature = "cuda")]
        if let Elements::Gpu { index, address, .. } = self.elements() {
            return Tensor::filled(self.dtype(), self.shape(), |to| {
                cuda::download(index, address, to)
            });
        }
        Tensor::from_bytes(self.dtype(), self.as_bytes()?, self.shape())
    }
}
