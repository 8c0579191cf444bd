//! Turns a program's kernels into launches. How work is split depends on its shape alone, and never
//! on the GPU, so results repeat. Nothing here allocates, except to report an error.
#![forbid(unsafe_code)]

mod attention;
mod decoding;
mod gather;
mod install;
mod layout;
mod map;
mod matmul;
mod pool;
mod reduce;
mod status;

pub(super) use install::{Install, install, patch, plan_installs};
pub(super) use matmul::suits_blas;
pub(super) use status::Status;

use super::blas::Blas;
use super::functions::{Function, Functions};
use super::params::{DeviceAxis, DeviceView, Divisor, EpilogueParams, MAX_COPIES, NO_OP, THREADS};
use super::products::Cores;
use super::stream::{Grid, Sink};
use crate::backend::{BankAccess, RunMemory};
use crate::compile::kernel::{BufferId, Epilogue, Kernel, Loop, SizeId, View};
use crate::compile::{Layout, Program, Space};
use crate::error::{Result, ensure};
use crate::memory::{ALIGNMENT, Region};
use crate::tensor::{DType, Elements, TensorView};
use std::ops::Range;

/// Enough blocks to fill the largest GPUs.
const MANY_BLOCKS: usize = 256;

/// What an arena holds after the layout's buffers: the status, a copy of the inputs, and scratch.
/// An input on the GPU is copied only if it cannot be [read in place](address_in_place).
#[derive(Clone, Copy, Default)]
pub(super) struct ArenaTail {
    pub(super) status: usize,
    scratch: usize,
    pub(super) end: usize,
}

impl ArenaTail {
    pub(super) fn new(program: &Program, layout: &Layout) -> Self {
        const SCRATCH_ALIGNMENT: usize = 256;
        let scratch_bytes = program.all_kernels().map(|kernel| scratch_bytes(kernel, layout));
        let status = layout.arena_bytes();
        let scratch = status.saturating_add(Self::front_bytes(program, layout));
        let scratch = scratch.checked_next_multiple_of(SCRATCH_ALIGNMENT).unwrap_or(usize::MAX);
        Self { status, scratch, end: scratch.saturating_add(scratch_bytes.max().unwrap_or(0)) }
    }

    /// Where each input lies, relative to the status.
    pub(super) fn inputs(program: &Program, layout: &Layout) -> impl Iterator<Item = Range<usize>> {
        aligned_ranges(Status::ROOM, program.inputs.iter().map(|&bytes| layout.size(bytes)))
    }

    /// The bytes of the status and the inputs.
    pub(super) fn front_bytes(program: &Program, layout: &Layout) -> usize {
        Self::inputs(program, layout).last().map_or(Status::ROOM, |input| input.end)
    }
}

fn scratch_bytes(kernel: &Kernel, layout: &Layout) -> usize {
    match kernel {
        Kernel::MatMul(kernel) => matmul::scratch_bytes(kernel, layout),
        Kernel::Reduce(kernel) => reduce::scratch_bytes(kernel, layout),
        _ => 0,
    }
}

/// An upper bound on a run's launches, with its copies.
pub(super) fn max_launches(program: &Program, layout: &Layout) -> usize {
    let copies = 1 + program.inputs.len() + 1 + program.outputs.len();
    max_launches_of(&program.kernels, layout).saturating_add(copies)
}

fn max_launches_of(kernels: &[Kernel], layout: &Layout) -> usize {
    let count = |kernel: &Kernel| match kernel {
        Kernel::Loop(Loop { iterations, items, carries, body, stacks, .. }) => {
            let [items, carries, stacks] = [items.len(), carries.len(), stacks.len()]
                .map(|copies| copies.div_ceil(MAX_COPIES));
            let iteration = max_launches_of(body, layout) + items + carries + stacks;
            layout.size(*iterations).saturating_mul(iteration).saturating_add(2 * carries)
        }
        Kernel::PagedAttention(_) => 2,
        // Only what has scratch can need a second launch to finish.
        _ => 1 + usize::from(scratch_bytes(kernel, layout) > 0),
    };
    kernels.iter().map(count).fold(0, usize::saturating_add)
}

/// The address of an input on the GPU, unless it is not aligned for the kernels' vector loads, or is
/// an earlier output, which this run overwrites.
pub(super) fn address_in_place(input: &TensorView<'_>, arena: &Region) -> Option<u64> {
    let Elements::Gpu { address, length, .. } = input.elements() else { return None };
    let overlaps = address < arena.address() + arena.len() as u64
        && arena.address() < address.saturating_add(length as u64);
    (length > 0 && address.is_multiple_of(16) && !overlaps).then_some(address)
}

pub(super) fn load_kernels(functions: &Functions, program: &Program, cores: Cores) -> Result<()> {
    functions.layout()?;
    program.all_kernels().try_for_each(|kernel| match kernel {
        Kernel::Map(_) | Kernel::MapSum(_) | Kernel::Update(_) | Kernel::Guard(_) => {
            functions.map().map(drop)
        }
        Kernel::Pack(_) | Kernel::Loop(_) => Ok(()),
        Kernel::MatMul(kernel) => {
            functions.products(cores.family(kernel.b_dtype))?;
            functions.finish_gemm().map(drop)
        }
        Kernel::Pool(_) => functions.pool().map(drop),
        Kernel::Unpool(_) => functions.unpool().map(drop),
        Kernel::Attention(_) => functions.attention().map(drop),
        Kernel::PagedAttention(kernel) => match cores.cache_dtype(kernel.layer.head_dim) {
            DType::F32 => functions.paged_attention().map(drop),
            _ => functions.paged_attention_bf16().map(drop),
        },
        Kernel::Sample(_) => functions.sample().map(drop),
        Kernel::RowWise(_) => functions.rowwise().map(drop),
        Kernel::Reduce(_) => functions.reduce().map(drop),
        Kernel::Gather(_) | Kernel::Scatter(_) => functions.gather().map(drop),
    })
}

pub(super) fn aligned_ranges(
    start: usize,
    lengths: impl Iterator<Item = usize>,
) -> impl Iterator<Item = Range<usize>> {
    lengths.scan(start, |end, length| {
        let start = end.checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        *end = start.saturating_add(length);
        Some(start..*end)
    })
}

/// Launches a program's kernels, with the device addresses of one run.
pub(super) struct Launcher<'a> {
    pub(super) sink: &'a dyn Sink,
    blas: Option<&'a Blas>,
    cores: Cores,
    memory: &'a RunMemory<'a>,
    program: &'a Program,
    layout: &'a Layout,
    arena: u64,
    bank: u64,
    constants: u64,
    state: u64,
    pub(super) status: u64,
    scratch: u64,
}

impl<'a> Launcher<'a> {
    pub(super) fn new(
        (sink, cores, blas): (&'a dyn Sink, Cores, Option<&'a Blas>),
        (program, layout, tail): (&'a Program, &'a Layout, ArenaTail),
        memory: &'a RunMemory<'a>,
    ) -> Self {
        assert!(tail.end <= memory.arena.len());
        let arena = memory.arena.address();
        Self {
            sink,
            blas,
            cores,
            memory,
            program,
            layout,
            arena,
            bank: bank_of(memory).address(),
            constants: memory.constants.address(),
            state: memory.state.as_deref().map_or(0, Region::address),
            status: arena + tail.status as u64,
            scratch: arena + tail.scratch as u64,
        }
    }

    pub(super) fn launch_all(&self) -> Result<()> {
        self.launch_each(&self.program.kernels)
    }

    fn share_a_launch(&self, first: &Kernel, next: &Kernel) -> bool {
        match (first, next) {
            (Kernel::Map(first), Kernel::Map(next)) => self.is_small(first) && self.is_small(next),
            (Kernel::Update(_), Kernel::Update(_)) | (Kernel::Guard(_), Kernel::Guard(_)) => true,
            _ => false,
        }
    }

    pub(super) fn launch_each(&self, kernels: &[Kernel]) -> Result<()> {
        macro_rules! each {
            ($kind:ident in $kernels:ident) => {
                $kernels.iter().filter_map(|kernel| match kernel {
                    Kernel::$kind(kernel) => Some(kernel),
                    _ => None,
                })
            };
        }
        let mut batches = kernels.chunk_by(|first, next| self.share_a_launch(first, next));
        batches.try_for_each(|batch| match &batch[0] {
            Kernel::Map(_) => self.maps(each!(Map in batch)),
            Kernel::Update(_) => self.updates(each!(Update in batch)),
            Kernel::Guard(_) => self.guards(each!(Guard in batch)),
            Kernel::Pack(kernel) => self.pack(kernel),
            Kernel::Loop(kernel) => self.run_loop(kernel),
            Kernel::MatMul(kernel) => self.matmul(kernel),
            Kernel::Pool(kernel) => self.pool(kernel),
            Kernel::Unpool(kernel) => self.unpool(kernel),
            Kernel::MapSum(_) => unreachable!("the target asks for none"),
            Kernel::Attention(kernel) => self.attention(kernel),
            Kernel::PagedAttention(kernel) => self.paged_attention(kernel),
            Kernel::Sample(kernel) => self.sample(kernel),
            Kernel::RowWise(kernel) => self.rowwise(kernel),
            Kernel::Reduce(kernel) => self.reduce(kernel),
            Kernel::Gather(kernel) => self.gather(kernel),
            Kernel::Scatter(kernel) => self.scatter(kernel),
        })
    }

    fn functions(&self) -> &'a Functions {
        &self.sink.gpu().functions
    }

    fn launch<P>(&self, function: &Function<P>, blocks: [usize; 2], params: &P) -> Result<()> {
        self.sink.launch(function, grid(blocks), params)
    }

    pub(super) fn buffer(&self, buffer: BufferId) -> u64 {
        let space = match self.program.spaces[buffer] {
            Space::Arena => self.arena,
            Space::Bank => self.bank,
            Space::Constants => self.constants,
            Space::State => self.state,
            Space::Local | Space::Slab { .. } => unreachable!("a GPU has no microbatches"),
            Space::Input(position) => {
                let copy = || {
                    let input = ArenaTail::inputs(self.program, self.layout).nth(position);
                    self.status + input.map_or(0, |input| input.start as u64)
                };
                let RunMemory { inputs, arena, .. } = self.memory;
                return address_in_place(&inputs[position], arena).unwrap_or_else(copy);
            }
        };
        space + self.layout.byte_range(buffer).start as u64
    }

    /// Whether no kernel of this run writes the buffer.
    fn is_constant(&self, buffer: BufferId) -> bool {
        match self.program.spaces[buffer] {
            Space::Constants => true,
            Space::Bank => matches!(self.memory.bank, BankAccess::ReadOnly { .. }),
            _ => false,
        }
    }

    fn count(&self, size: SizeId) -> Result<usize> {
        checked_size([self.layout.size(size)])
    }

    fn stride(&self, size: SizeId) -> Result<i32> {
        let stride = self.layout.signed(size);
        checked_size([stride.unsigned_abs()]).map(|_| stride as i32)
    }

    /// Fails unless every position and offset of the view fits the kernels' integers.
    fn view(&self, view: &View) -> Result<DeviceView> {
        let offset = self.layout.signed(view.offset).wrapping_mul(view.dtype.size() as isize);
        let mut result =
            DeviceView::at(self.buffer(view.buffer).wrapping_add_signed(offset as i64));
        result.rank = view.axes.len().max(1) as u32;
        let mut reach = 0;
        for (to, axis) in result.axes.iter_mut().zip(view.axes.iter().rev()) {
            let (length, stride) = (self.count(axis.length)?, self.stride(axis.stride)?);
            reach += checked_size([length.saturating_sub(1), stride.unsigned_abs() as usize])?;
            *to = DeviceAxis { length: Divisor::new(length), stride };
        }
        checked_size([reach])?;
        checked_size(view.axes.iter().map(|axis| self.layout.size(axis.length))).map(|_| result)
    }

    fn epilogue(&self, epilogue: &Epilogue) -> Result<EpilogueParams> {
        let [bias, scale, shift] = [epilogue.bias, epilogue.scale, epilogue.shift]
            .map(|row| row.map_or(0, |row| self.buffer(row)));
        let residual =
            epilogue.residual.as_ref().map_or(Ok(DeviceView::at(0)), |view| self.view(view))?;
        let activation = epilogue.activation.map_or(NO_OP, |op| op as u32);
        Ok(EpilogueParams { bias, scale, shift, residual, activation })
    }
}

pub(super) fn bank_of<'a>(memory: &'a RunMemory<'_>) -> &'a Region {
    match &memory.bank {
        BankAccess::ReadOnly { bank, .. } => bank,
        BankAccess::Writable(bank) => bank,
    }
}

fn grid(blocks: [usize; 2]) -> Grid {
    Grid { blocks, threads: THREADS, shared_bytes: 0 }
}

/// The product of the factors, which has to fit the kernels' 31 bits.
fn checked_size(factors: impl IntoIterator<Item = usize>) -> Result<usize> {
    let total = factors.into_iter().fold(1, usize::saturating_mul);
    ensure!(
        total <= i32::MAX as usize,
        Unsupported,
        "a tensor on a GPU has fewer than 2³¹ elements, and one here spans {total}; use a smaller batch"
    );
    Ok(total)
}
