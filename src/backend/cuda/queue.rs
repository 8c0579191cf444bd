//! A stream and its pinned memory. A run is one upload, the kernels, the downloads, and one wait.
#![forbid(unsafe_code)]

use super::Cuda;
use super::blas::Blas;
use super::editor::{GpuEditor, Uploads};
use super::graph::Graph;
use super::launch::{Frame, Status, Tail, bank_of, most_launches, side_by_side, suits_blas};
use super::memory::{PinnedPages, address_in};
use super::replay::{Replays, Way};
use super::stream::Stream;
use crate::backend::{Editor, Memory, Queue, Transfers};
use crate::compile::kernel::Kernel;
use crate::compile::{Extent, Layout, Program};
use crate::device::Device;
use crate::error::{ErrorKind, Result};
use crate::memory::{Owner, Purpose, Region};
use crate::tensor::Elements;
use std::ops::Range;
use std::sync::Arc;

/// A graph takes the driver's memory for each launch, so a long loop gets none.
const MOST_NODES: usize = 8192;

/// Up to this size a kernel copies from or to pinned memory, since handing over to the copy engine
/// and back takes longer.
const MOST_BYTES_BY_KERNEL: usize = 64 << 10;

/// The fields drop in this order, with the stream last.
pub(super) struct GpuQueue {
    replays: Replays,
    blas: Option<Blas>,
    /// Until a product is large enough to try it.
    may_start_blas: bool,
    /// The status and the inputs, as in the arena's tail; the status on its way back; the outputs.
    pinned: Region,
    prepared: Prepared,
    uploads: Uploads,
    stream: Stream,
}

/// What [`Queue::prepare`] has worked out.
#[derive(Default)]
struct Prepared {
    tail: Tail,
    /// In pinned memory. It is empty unless the program may refuse.
    status: Range<usize>,
    /// In pinned memory. There are none if the outputs stay on the GPU.
    outputs: Vec<Range<usize>>,
}

impl GpuQueue {
    pub(super) fn new(Cuda { gpu, host, uses_blas }: &Cuda, owner: &Owner) -> Result<Self> {
        let pinned = || owner.region(Purpose::Transfer, Arc::new(PinnedPages(Arc::clone(gpu))));
        Ok(Self {
            replays: Replays::default(),
            blas: None,
            may_start_blas: *uses_blas,
            pinned: pinned(),
            prepared: Prepared::default(),
            uploads: Uploads::new(host, pinned(), owner.region(Purpose::Staging, gpu.clone())),
            stream: Stream::new(gpu)?,
        })
    }

    fn enqueue(&mut self, program: &Program, layout: &Layout, memory: &Memory<'_>) -> Result<()> {
        let Self { replays, blas, pinned, prepared, stream, .. } = self;
        let frame = Frame::new((stream, blas.as_ref()), (program, layout, prepared.tail), memory);
        let inputs = || memory.inputs.iter().zip(Tail::inputs(program, layout));
        Status::write_fresh(memory.key, pinned.bytes_mut());
        for (input, place) in inputs() {
            match input.elements() {
                Elements::Host(bytes) => pinned.bytes_mut()[place].copy_from_slice(bytes),
                // Its address may be another each time, so this copy is no part of a graph.
                Elements::Gpu { address, .. } => {
                    stream.copy(address, frame.status + place.start as u64, place.len())?
                }
            }
        }
        let launch = |frame: &Frame<'_>| {
            let is_small = |place: &Range<usize>| place.len() <= MOST_BYTES_BY_KERNEL;
            let on_host = |place: &Range<usize>| address_in(pinned, place.clone());
            let upload = |stretch: Range<usize>| {
                let to = frame.status + stretch.start as u64;
                match is_small(&stretch) {
                    true => {
                        frame.copy_each([[on_host(&stretch), to, stretch.len() as u64]].into_iter())
                    }
                    false => frame.sink.upload(pinned, stretch, to),
                }
            };
            let mut stretch = 0..Status::BYTES;
            for (input, place) in inputs() {
                match input.device() {
                    Device::Cpu if stretch.is_empty() => stretch = place,
                    Device::Cpu => stretch.end = place.end,
                    _ => upload(std::mem::take(&mut stretch))?,
                }
            }
            upload(stretch)?;
            frame.launch_all()?;
            let outputs = program.outputs.iter().map(|output| frame.buffer(output.buffer));
            let downloads = [(frame.status, &prepared.status)]
                .into_iter()
                .chain(outputs.zip(&prepared.outputs));
            let small = downloads.clone().filter(|(_, place)| is_small(place));
            frame
                .copy_each(small.map(|(from, place)| [from, on_host(place), place.len() as u64]))?;
            let mut large = downloads.filter(|(_, place)| !is_small(place));
            large.try_for_each(|(from, place)| frame.sink.download(from, pinned, place.clone()))
        };

        let states = program.state.iter().map(|state| layout.extent(state.current).start as i64);
        let on_host = memory.inputs.iter().map(|input| i64::from(input.device() == Device::Cpu));
        let ends = [prepared.status.start, prepared.outputs.len()].map(|number| number as i64);
        let key = layout.sizes().iter().copied().chain(states).chain(on_host).chain(ends);
        let epochs = [
            memory.arena.epoch(),
            pinned.epoch(),
            memory.state.as_deref().map_or(0, Region::epoch),
        ];
        let way = replays.sight(key, bank_of(memory).epoch(), epochs);
        if matches!(way, Way::Build) {
            let parts = (program, layout, prepared.tail);
            match Graph::build(&stream.gpu, |sink| launch(&Frame::new((sink, None), parts, memory)))
            {
                Ok(graph) => *way = Way::Replay(graph),
                // Launches need no memory, and the next run tries again.
                Err(cause) if cause.kind() == ErrorKind::OutOfMemory => {}
                // If the fault is the device's, the launches meet it too.
                Err(cause) => {
                    log::warn!(target: "steadygraph", "a run goes without a CUDA graph: {cause}");
                    *way = Way::Launch;
                }
            }
        }
        if let Way::Replay(graph) = way {
            return graph.replay(stream);
        }
        launch(&frame)?;
        if matches!(way, Way::First) {
            // Only a capture could put cuBLAS's kernels in a graph.
            let fits = !frame.has_used_blas.get() && most_launches(program, layout) <= MOST_NODES;
            *way = if fits { Way::Build } else { Way::Launch };
        }
        Ok(())
    }
}

/// In pinned memory, after the inputs: the status on its way back, and then each output.
pub(super) fn pinned_places(
    program: &Program,
    layout: &Layout,
    transfers: Transfers,
) -> impl Iterator<Item = Range<usize>> {
    let front = if transfers.inputs { Tail::front_bytes(program, layout) } else { Status::BYTES };
    let status = if program.may_refuse() { Status::BYTES } else { 0 };
    let outputs = program.outputs.iter().filter(move |_| transfers.outputs);
    side_by_side(
        front,
        [status].into_iter().chain(outputs.map(|output| layout.extent(output.buffer).bytes)),
    )
}

impl Queue for GpuQueue {
    fn prepare(&mut self, program: &Program, layout: &Layout, transfers: Transfers) -> Result<()> {
        let (mut places, prepared) =
            (pinned_places(program, layout, transfers), &mut self.prepared);
        (prepared.tail, prepared.status) =
            (Tail::new(program, layout), places.next().unwrap_or_default());
        prepared.outputs.clear();
        prepared.outputs.extend(places);
        self.pinned.regrow_to(prepared.outputs.last().unwrap_or(&prepared.status).end)?;
        self.replays.reserve(layout.sizes().len() + program.state.len() + program.inputs.len() + 2);

        let is_large = |kernel: &Kernel| matches!(kernel, Kernel::MatMul(product) if suits_blas(product, layout));
        if self.may_start_blas && program.all_kernels().any(is_large) {
            let _current = self.stream.gpu.context.enter()?;
            (self.blas, self.may_start_blas) = (Blas::on(&self.stream), false);
        }
        Ok(())
    }

    fn run(&mut self, program: &Program, layout: &Layout, memory: Memory<'_>) -> Result<()> {
        let _current = self.stream.gpu.context.enter()?;
        let queued = self.enqueue(program, layout, &memory);
        let finished = self.stream.finish();
        if self.blas.as_ref().is_some_and(Blas::take_failure) {
            // Our kernels took over, so the runs that it served can now have graphs.
            self.replays.clear();
            self.blas = None;
        }
        queued.and(finished)?;
        match &self.pinned.bytes()[self.prepared.status.clone()] {
            [] => Ok(()),
            status => Status::read(status).verdict(program, layout),
        }
    }

    /// The inputs are still on the GPU.
    fn step_through(
        &mut self,
        program: &Program,
        layout: &Layout,
        memory: Memory<'_>,
        lap: &mut dyn FnMut(),
    ) -> Result<()> {
        let (stream, _current) = (&self.stream, self.stream.gpu.context.enter()?);
        let frame = Frame::new(
            (stream, self.blas.as_ref()),
            (program, layout, self.prepared.tail),
            &memory,
        );
        lap();
        program
            .kernels
            .chunks(1)
            .try_for_each(|kernel| frame.launch_each(kernel).and(stream.finish()).map(|()| lap()))
    }

    fn output<'a>(&'a self, position: usize, arena: &'a Region, extent: Extent) -> Elements<'a> {
        match self.prepared.outputs.get(position) {
            Some(place) => Elements::Host(&self.pinned.bytes()[place.clone()]),
            None => Elements::Gpu {
                index: self.stream.gpu.context.card.index,
                address: address_in(arena, extent.range()),
                length: extent.bytes,
            },
        }
    }

    fn edit(
        &mut self,
        region: &mut Region,
        piece_bytes: usize,
        work: &mut dyn FnMut(&mut dyn Editor) -> Result<()>,
    ) -> Result<()> {
        let _current = self.stream.gpu.context.enter()?;
        self.uploads.reserve(&self.stream, piece_bytes)?;
        let queued =
            work(&mut GpuEditor { stream: &self.stream, uploads: &mut self.uploads, region });
        queued.and(self.stream.finish())
    }

    fn trim(&mut self) {
        self.replays.clear();
        self.may_start_blas |= self.blas.take().is_some();
        self.pinned.trim();
        self.uploads.trim();
    }
}
