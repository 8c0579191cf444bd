//! A stream and its page-locked memory. A run is one upload, the kernels, the downloads, and one wait.
#![forbid(unsafe_code)]

use super::Cuda;
use super::blas::Blas;
use super::editor::GpuEditor;
use super::graph::GraphExec;
use super::launch::{
    ArenaTail, Launcher, Status, aligned_ranges, bank_of, max_launches, suits_blas,
};
use super::memory::{PageLockedPages, address_in};
use super::replay::{GraphCache, RunMode};
use super::staging::{Staging, half_for_restores, half_for_writes};
use super::stream::Stream;
use crate::backend::cpu::Cpu;
use crate::backend::{Editor, Queue, RestoreSizes, RunMemory, Transfers};
use crate::compile::kernel::Kernel;
use crate::compile::{ByteRange, Layout, Program};
use crate::device::Device;
use crate::error::{ErrorKind, Result};
use crate::memory::{Owner, Purpose, Region};
use crate::tensor::Elements;
use std::ops::Range;
use std::sync::Arc;

/// A graph takes the driver's memory for each launch, so a long loop gets none.
const MOST_NODES: usize = 8192;

/// Up to this size a kernel copies from or to page-locked memory, since handing over to the copy engine
/// and back takes longer.
const MOST_BYTES_BY_KERNEL: usize = 64 << 10;

/// The fields drop in this order, with the stream last.
pub(super) struct GpuQueue {
    graphs: GraphCache,
    blas: Option<Blas>,
    /// Until a product is large enough to try it.
    may_start_blas: bool,
    /// The status and the inputs, as in the arena's tail; the status on its way back; the outputs.
    page_locked: Region,
    prepared: Prepared,
    staging: Staging,
    host: Arc<Cpu>,
    stream: Stream,
}

/// What [`Queue::prepare`] has worked out.
#[derive(Default)]
struct Prepared {
    tail: ArenaTail,
    /// In page-locked memory. It is empty unless the program may refuse.
    status: Range<usize>,
    /// In page-locked memory. There are none if the outputs stay on the GPU.
    outputs: Vec<Range<usize>>,
}

impl GpuQueue {
    pub(super) fn new(Cuda { gpu, host, uses_blas }: &Cuda, owner: &Owner) -> Result<Self> {
        let page_locked =
            || owner.region(Purpose::Transfer, Arc::new(PageLockedPages(Arc::clone(gpu))));
        Ok(Self {
            graphs: GraphCache::default(),
            blas: None,
            may_start_blas: *uses_blas,
            page_locked: page_locked(),
            prepared: Prepared::default(),
            staging: Staging::new(page_locked(), owner.region(Purpose::Staging, gpu.clone())),
            host: Arc::clone(host),
            stream: Stream::new(gpu)?,
        })
    }

    fn enqueue(
        &mut self,
        program: &Program,
        layout: &Layout,
        memory: &RunMemory<'_>,
    ) -> Result<()> {
        let Self { graphs, blas, page_locked, prepared, stream, .. } = self;
        let launcher =
            Launcher::new((stream, blas.as_ref()), (program, layout, prepared.tail), memory);
        let inputs = || memory.inputs.iter().zip(ArenaTail::inputs(program, layout));
        Status::write_fresh(memory.key, page_locked.bytes_mut());
        for (input, place) in inputs() {
            match input.elements() {
                Elements::Host(bytes) => page_locked.bytes_mut()[place].copy_from_slice(bytes),
                // Its address may be another each time, so this copy is no part of a graph.
                Elements::Gpu { address, .. } => {
                    stream.copy(address, launcher.status + place.start as u64, place.len())?
                }
            }
        }
        let launch = |launcher: &Launcher<'_>| {
            let is_small = |place: &Range<usize>| place.len() <= MOST_BYTES_BY_KERNEL;
            let on_host = |place: &Range<usize>| address_in(page_locked, place.clone());
            let upload = |span: Range<usize>| {
                let to = launcher.status + span.start as u64;
                match is_small(&span) {
                    true => {
                        launcher.copy_each([[on_host(&span), to, span.len() as u64]].into_iter())
                    }
                    false => launcher.sink.upload(page_locked, span, to),
                }
            };
            let mut span = 0..Status::BYTES;
            for (input, place) in inputs() {
                match input.device() {
                    Device::Cpu if span.is_empty() => span = place,
                    Device::Cpu => span.end = place.end,
                    _ => upload(std::mem::take(&mut span))?,
                }
            }
            upload(span)?;
            launcher.launch_all()?;
            let outputs = program.outputs.iter().map(|output| launcher.buffer(output.buffer));
            let downloads = [(launcher.status, &prepared.status)]
                .into_iter()
                .chain(outputs.zip(&prepared.outputs));
            let small = downloads.clone().filter(|(_, place)| is_small(place));
            launcher
                .copy_each(small.map(|(from, place)| [from, on_host(place), place.len() as u64]))?;
            let mut large = downloads.filter(|(_, place)| !is_small(place));
            large.try_for_each(|(from, place)| {
                launcher.sink.download(from, page_locked, place.clone())
            })
        };

        let states =
            program.state.iter().map(|state| layout.byte_range(state.current).start as i64);
        let on_host = memory.inputs.iter().map(|input| i64::from(input.device() == Device::Cpu));
        let ends = [prepared.status.start, prepared.outputs.len()].map(|number| number as i64);
        let key = layout.sizes().iter().copied().chain(states).chain(on_host).chain(ends);
        let epochs = [
            memory.arena.epoch(),
            page_locked.epoch(),
            memory.state.as_deref().map_or(0, Region::epoch),
        ];
        let mode = graphs.lookup(key, bank_of(memory).epoch(), epochs);
        if matches!(mode, RunMode::Build) {
            let parts = (program, layout, prepared.tail);
            match GraphExec::build(&stream.gpu, |sink| {
                launch(&Launcher::new((sink, None), parts, memory))
            }) {
                Ok(graph) => *mode = RunMode::Replay(graph),
                // Launches need no memory, and the next run tries again.
                Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {}
                // If the fault is the device's, the launches meet it too.
                Err(cause) => {
                    log::warn!(target: "steadygraph", "a run goes without a CUDA graph: {cause}");
                    *mode = RunMode::Launch;
                }
            }
        }
        if let RunMode::Replay(graph) = mode {
            return graph.replay(stream);
        }
        launch(&launcher)?;
        if matches!(mode, RunMode::First) {
            // Only a capture could put cuBLAS's kernels in a graph.
            let fits = !launcher.has_used_blas.get() && max_launches(program, layout) <= MOST_NODES;
            *mode = if fits { RunMode::Build } else { RunMode::Launch };
        }
        Ok(())
    }
}

/// In page-locked memory, after the inputs: the status on its way back, and then each output.
pub(super) fn page_locked_ranges(
    program: &Program,
    layout: &Layout,
    transfers: Transfers,
) -> impl Iterator<Item = Range<usize>> {
    let front =
        if transfers.inputs { ArenaTail::front_bytes(program, layout) } else { Status::BYTES };
    let status = if program.may_refuse() { Status::BYTES } else { 0 };
    let outputs = program.outputs.iter().filter(move |_| transfers.outputs);
    aligned_ranges(
        front,
        [status].into_iter().chain(outputs.map(|output| layout.byte_range(output.buffer).bytes)),
    )
}

impl Queue for GpuQueue {
    fn prepare(&mut self, program: &Program, layout: &Layout, transfers: Transfers) -> Result<()> {
        let (mut places, prepared) =
            (page_locked_ranges(program, layout, transfers), &mut self.prepared);
        (prepared.tail, prepared.status) =
            (ArenaTail::new(program, layout), places.next().unwrap_or_default());
        prepared.outputs.clear();
        prepared.outputs.extend(places);
        self.page_locked.regrow_to(prepared.outputs.last().unwrap_or(&prepared.status).end)?;
        self.graphs.reserve(layout.sizes().len() + program.state.len() + program.inputs.len() + 2);

        for kernel in program.all_kernels() {
            if let Kernel::MatMul(product) = kernel {
                self.stream.gpu.functions.gemms(product.b_dtype)?;
            }
        }
        let is_large = |kernel: &Kernel| matches!(kernel, Kernel::MatMul(product) if suits_blas(product, layout));
        if self.may_start_blas && program.all_kernels().any(is_large) {
            let _current = self.stream.gpu.context.enter()?;
            (self.blas, self.may_start_blas) = (Blas::on(&self.stream), false);
        }
        Ok(())
    }

    fn run(&mut self, program: &Program, layout: &Layout, memory: RunMemory<'_>) -> Result<()> {
        let _current = self.stream.gpu.context.enter()?;
        let queued = self.enqueue(program, layout, &memory);
        let finished = self.stream.finish();
        if self.blas.as_ref().is_some_and(Blas::take_failure) {
            // Our kernels took over, so the runs that it served can now have graphs.
            self.graphs.clear();
            self.blas = None;
        }
        queued.and(finished)?;
        match &self.page_locked.bytes()[self.prepared.status.clone()] {
            [] => Ok(()),
            status => Status::read(status).verdict(program, layout),
        }
    }

    /// The inputs are still on the GPU.
    fn run_one_by_one(
        &mut self,
        program: &Program,
        layout: &Layout,
        memory: RunMemory<'_>,
        lap: &mut dyn FnMut(),
    ) -> Result<()> {
        let (stream, _current) = (&self.stream, self.stream.gpu.context.enter()?);
        let launcher = Launcher::new(
            (stream, self.blas.as_ref()),
            (program, layout, self.prepared.tail),
            &memory,
        );
        lap();
        program.kernels.chunks(1).try_for_each(|kernel| {
            launcher.launch_each(kernel).and(stream.finish()).map(|()| lap())
        })
    }

    fn output<'a>(&'a self, position: usize, arena: &'a Region, extent: ByteRange) -> Elements<'a> {
        match self.prepared.outputs.get(position) {
            Some(place) => Elements::Host(&self.page_locked.bytes()[place.clone()]),
            None => Elements::Gpu {
                index: self.stream.gpu.context.card.index,
                address: address_in(arena, extent.range()),
                length: extent.bytes,
            },
        }
    }

    fn reserve_for_restores(&mut self, sizes: RestoreSizes) -> Result<()> {
        let _current = self.stream.gpu.context.enter()?;
        self.staging.reserve_for_restores(&self.stream, half_for_restores(sizes))
    }

    fn edit(
        &mut self,
        region: &mut Region,
        piece_bytes: usize,
        work: &mut dyn FnMut(&mut dyn Editor) -> Result<()>,
    ) -> Result<()> {
        let _current = self.stream.gpu.context.enter()?;
        if piece_bytes > 0 {
            self.staging.reserve_for_writes(&self.stream, half_for_writes(piece_bytes))?;
        }
        let mut editor = GpuEditor::new(&self.stream, &self.host, &mut self.staging, region);
        let outcome = work(&mut editor);
        editor.finish(outcome)
    }

    fn trim(&mut self) {
        self.graphs.clear();
        self.may_start_blas |= self.blas.take().is_some();
        self.page_locked.trim();
        self.staging.trim();
    }
}
