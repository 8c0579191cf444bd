//! A stream and its page-locked memory. A run is one upload, the kernels, the downloads, and one wait.
#![forbid(unsafe_code)]

use super::Cuda;
use super::blas::Blas;
use super::editor::GpuEditor;
use super::foreign::{ForeignStreams, ForeignWork};
use super::launch::{
    ArenaTail, Launcher, Status, address_in_place, aligned_ranges, bank_of, max_launches,
    suits_blas,
};
use super::memory::{PageLockedPages, address_in};
use super::products::Cores;
use super::replay::GraphCache;
use super::staging::{Staging, half_for_restores, half_for_writes};
use super::stream::{Sink, Stream};
use crate::backend::cpu::Cpu;
use crate::backend::{Editor, Queue, RestoreSizes, RunMemory, Transfers};
use crate::compile::kernel::Kernel;
use crate::compile::{ByteRange, Layout, Program};
use crate::error::Result;
use crate::memory::{Owner, Purpose, Region};
use crate::tensor::Elements;
use std::ops::Range;
use std::sync::Arc;

/// Up to this size a kernel copies from or to page-locked memory, since handing over to the copy engine
/// and back takes longer.
const MOST_BYTES_BY_KERNEL: usize = 64 << 10;

/// The fields drop in this order, with the stream last.
pub(super) struct GpuQueue {
    graphs: GraphCache,
    /// What writes the next run's inputs.
    producers: ForeignWork,
    /// Where on the GPU the next run copies its outputs, if anywhere.
    destinations: Vec<u64>,
    cores: Cores,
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
    pub(super) fn new(Cuda { gpu, host, cores, uses_blas }: &Cuda, owner: &Owner) -> Result<Self> {
        let page_locked =
            || owner.region(Purpose::Transfer, Arc::new(PageLockedPages(Arc::clone(gpu))));
        Ok(Self {
            graphs: GraphCache::default(),
            producers: ForeignWork::default(),
            destinations: Vec::new(),
            cores: *cores,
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
        let Self { graphs, destinations, cores, blas, page_locked, prepared, stream, .. } = self;
        self.producers.put_before(stream)?;
        self.producers.forget();
        Status::write_fresh(memory.key, page_locked.bytes_mut());
        let status = memory.arena.address() + prepared.tail.status as u64;
        for (input, place) in memory.inputs.iter().zip(ArenaTail::inputs(program, layout)) {
            match (input.elements(), address_in_place(input, memory.arena)) {
                (Elements::Host(bytes), _) => page_locked.bytes_mut()[place].copy_from_slice(bytes),
                (Elements::Gpu { address, .. }, None) => {
                    stream.copy(address, status + place.start as u64, place.len())?
                }
                (Elements::Gpu { .. }, Some(_)) => {}
            }
        }
        let work = |sink: &dyn Sink| {
            let parts = (program, layout, prepared.tail);
            let launcher = Launcher::new((sink, *cores, blas.as_ref()), parts, memory);
            let inputs = memory.inputs.iter().zip(ArenaTail::inputs(program, layout));
            let on_host =
                inputs.map(|(input, place)| input.cuda_address().is_none().then_some(place));
            upload(&launcher, page_locked, on_host)?;
            launcher.launch_all()?;
            let outputs = program.outputs.iter().map(|output| output.buffer);
            let on_gpu = outputs.clone().zip(destinations.iter()).map(|(buffer, &to)| {
                [launcher.buffer(buffer), to, layout.byte_range(buffer).bytes as u64]
            });
            let outputs = outputs.map(|buffer| launcher.buffer(buffer)).zip(&prepared.outputs);
            let to_host = [(launcher.status, &prepared.status)].into_iter().chain(outputs);
            download(&launcher, page_locked, to_host, on_gpu)
        };

        let states =
            program.state.iter().map(|state| layout.byte_range(state.current).start as i64);
        // No address is 0 or 1.
        let inputs = memory.inputs.iter().map(|input| {
            address_in_place(input, memory.arena).unwrap_or(input.cuda_address().is_some().into())
        });
        let addresses = inputs.chain(destinations.iter().copied()).map(u64::cast_signed);
        let ends = [prepared.status.start, prepared.outputs.len()].map(|number| number as i64);
        let key = layout.sizes().iter().copied().chain(states).chain(ends).chain(addresses);
        let state = memory.state.as_deref().map_or(0, Region::epoch);
        let epochs = [memory.arena.epoch(), page_locked.epoch(), state];
        graphs.follow_memory(bank_of(memory).epoch(), epochs);
        match graphs.graph_for(key, &stream.gpu, &work) {
            Some(graph) => graph.replay(stream),
            None => work(stream),
        }
    }
}

fn is_small(place: &Range<usize>) -> bool {
    place.len() <= MOST_BYTES_BY_KERNEL
}

/// Uploads the status and each input that has a place on the host. Neighbours go in one copy.
fn upload(
    launcher: &Launcher<'_>,
    page_locked: &Region,
    inputs: impl Iterator<Item = Option<Range<usize>>>,
) -> Result<()> {
    let copy = |span: Range<usize>| {
        let (from, to) =
            (address_in(page_locked, span.clone()), launcher.status + span.start as u64);
        match is_small(&span) {
            true => launcher.copy_each([[from, to, span.len() as u64]].into_iter()),
            false => launcher.sink.upload(page_locked, span, to),
        }
    };
    let mut span = 0..Status::BYTES;
    for input in inputs {
        match input {
            Some(place) if span.is_empty() => span = place,
            Some(place) => span.end = place.end,
            None => copy(std::mem::take(&mut span))?,
        }
    }
    copy(span)
}

/// Copies from each address to its place on the host. The copies `on_gpu` share a launch with those.
fn download<'a>(
    launcher: &Launcher<'_>,
    page_locked: &Region,
    to_host: impl Iterator<Item = (u64, &'a Range<usize>)> + Clone,
    on_gpu: impl Iterator<Item = [u64; 3]>,
) -> Result<()> {
    let small = to_host.clone().filter(|(_, place)| is_small(place));
    let small = small
        .map(|(from, place)| [from, address_in(page_locked, place.clone()), place.len() as u64]);
    launcher.copy_each(small.chain(on_gpu))?;
    let mut large = to_host.filter(|(_, place)| !is_small(place));
    large.try_for_each(|(from, place)| launcher.sink.download(from, page_locked, place.clone()))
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
        let tensors = program.state.len() + program.inputs.len() + program.outputs.len();
        self.graphs.reserve(layout.sizes().len() + tensors + 2, max_launches(program, layout));

        let is_large = |kernel: &Kernel| matches!(kernel, Kernel::MatMul(product) if suits_blas(product, layout));
        if self.may_start_blas && program.all_kernels().any(is_large) {
            let _current = self.stream.gpu.context.enter()?;
            (self.blas, self.may_start_blas) = (Blas::on(&self.stream), false);
        }
        Ok(())
    }

    fn run(&mut self, program: &Program, layout: &Layout, memory: RunMemory<'_>) -> Result<()> {
        let _current =
            self.stream.gpu.context.enter().inspect_err(|_| self.destinations.clear())?;
        let queued = self.enqueue(program, layout, &memory);
        self.destinations.clear();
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

    fn run_after(&mut self, streams: &ForeignStreams<'_>) -> Result<()> {
        self.producers.record_on(&self.stream.gpu, streams)
    }

    fn copy_outputs_to(&mut self, targets: &[(u64, &ForeignWork)]) -> Result<()> {
        let queued = targets.iter().try_for_each(|(_, readers)| readers.put_before(&self.stream));
        queued.map(|()| self.destinations.extend(targets.iter().map(|target| target.0)))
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
            (stream, self.cores, self.blas.as_ref()),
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
