//! The recurrent state and the caches that a session keeps between runs.
//!
//! Each state tensor has two places that runs use in turn or, if it only grows, one place with room
//! at its end. Either way a run writes nothing that the state consists of, so a failed run changes
//! nothing.

use super::engine::Engine;
use super::sizes::NamedSizes;
use super::state_age::StateAge;
use super::version::Version;
use crate::backend::Queue;
use crate::compile::{ByteRange, Layout, Program, StateBuffers};
use crate::error::{Result, ensure, error};
use crate::graph::{Entry, Growth, TensorInfo};
use crate::memory::{Owner, Purpose, Region};
use crate::tensor::{Elements, Extents, Tensor, TensorView};
use std::ops::Range;
use std::sync::Arc;

pub(super) struct SessionState {
    engine: Arc<Engine>,
    entry: usize,
    pub(super) memory: Region,
    /// This region is empty, except while the state moves to a larger block.
    spare: Region,
    phase: Phase,
    /// The named sizes and each tensor's places. Neither means anything after a reset.
    sizes: NamedSizes,
    places: Vec<Places>,
    age: StateAge,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// The state stands for zeros of any shape, and its memory holds nothing.
    Reset,
    /// The caller has set the state, and no run has followed yet.
    Given,
    Computed,
}

/// Where a run reads a state tensor and where it writes the next. A run that appends has one place.
#[derive(Clone, Copy)]
struct Places {
    current: ByteRange,
    next: ByteRange,
}

/// Lays the state tensors side by side, with each growing size at its capacity.
fn places<'a>(
    entry: &'a Entry,
    program: &'a Program,
    sizes: &'a NamedSizes,
) -> impl Iterator<Item = Places> + 'a {
    entry.state().iter().zip(&program.state).scan(
        0,
        |end, (info, &StateBuffers { current, next })| {
            let shape = shape_at_capacity(entry, info, sizes);
            let bytes = shape.into_iter().fold(info.dtype().size(), usize::saturating_mul);
            let appends = current == next;
            let current = ByteRange { start: *end, bytes };
            let next =
                if appends { current } else { ByteRange { start: current.padded_end(), bytes } };
            *end = next.padded_end();
            Some(Places { current, next })
        },
    )
}

pub(super) fn state_bytes(entry: &Entry, program: &Program, sizes: &NamedSizes) -> usize {
    places(entry, program, sizes).last().map_or(0, |last| last.next.padded_end())
}

fn shape_at_capacity(entry: &Entry, info: &TensorInfo, sizes: &NamedSizes) -> Extents {
    let length = |dim| entry.growth_of(dim).map_or_else(|| sizes.length(dim), |it| it.capacity);
    info.shape().iter().map(length).collect()
}

impl SessionState {
    pub(super) fn new(engine: &Arc<Engine>, entry: usize, owner: &Owner) -> Self {
        let info = &engine.graph.entries[entry];
        Self {
            engine: Arc::clone(engine),
            entry,
            memory: engine.region(owner, Purpose::State),
            spare: engine.region(owner, Purpose::State),
            phase: Phase::Reset,
            sizes: NamedSizes::new(info),
            places: Vec::with_capacity(info.state().len()),
            age: StateAge::default(),
        }
    }

    fn entry(&self) -> &Entry {
        &self.engine.graph.entries[self.entry]
    }

    pub(super) fn has_run(&self) -> bool {
        self.phase == Phase::Computed
    }

    pub(super) fn reset(&mut self) {
        self.phase = Phase::Reset;
        self.age.reset();
    }

    pub(super) fn trim(&mut self) {
        if self.phase == Phase::Reset {
            self.memory.trim();
        }
    }

    /// Notes a run on `version`, and gives the oldest version that the state rests on.
    #[inline]
    pub(super) fn oldest_version(&mut self, version: Version) -> Version {
        if self.has_run() { self.age.after_run(version) } else { version }
    }

    pub(super) fn length_of(&self, growth: &Growth) -> i64 {
        self.sizes.get(&growth.name).filter(|_| self.phase != Phase::Reset).unwrap_or(0)
    }

    /// Refuses a run whose sizes do not continue the state, or would take it past its capacity.
    pub(super) fn check_run(&self, sizes: &NamedSizes) -> Result<()> {
        let dims = self.entry().state().iter().flat_map(TensorInfo::shape);
        for dim in dims.filter(|_| self.phase != Phase::Reset) {
            let (kept, given) = (self.sizes.length(dim), sizes.length(dim));
            ensure!(
                kept == given,
                InvalidInput,
                "the state has {dim} = {kept} and the inputs have {given}; call `reset_state` first"
            );
        }
        for Growth { name, capacity, next } in &self.entry().growths {
            let next = next.evaluate(&|name| sizes.get(name)).unwrap_or(i64::MAX);
            ensure!(
                usize::try_from(next).is_ok_and(|next| next <= *capacity),
                InvalidInput,
                "this run would take the state to {name} = {next}, and its capacity is {capacity}; \
                 call `reset_state`, or declare a larger one"
            );
        }
        Ok(())
    }

    /// Takes the memory for a state of these sizes, and keeps the present state.
    pub(super) fn reserve(&mut self, queue: &mut dyn Queue, sizes: &NamedSizes) -> Result<()> {
        let bytes = state_bytes(self.entry(), &self.engine.compiled.steps[self.entry], sizes);
        let Self { memory, spare, phase, .. } = self;
        if *phase == Phase::Reset || bytes <= memory.len() {
            return memory.regrow_to(bytes);
        }
        // Growing in place may lose what the block holds.
        spare.grow_to(bytes)?;
        let moved = queue.edit(spare, 0, &mut |editor| editor.copy_from(memory, 0..memory.len()));
        if moved.is_ok() {
            std::mem::swap(memory, spare);
        }
        spare.trim();
        moved
    }

    /// Fixes the places, which then hold until the next reset. The memory must be there already.
    fn place(&mut self, sizes: &NamedSizes) {
        let Engine { graph, compiled, .. } = &*self.engine;
        self.sizes.copy_from(sizes);
        self.places.clear();
        self.places.extend(places(&graph.entries[self.entry], &compiled.steps[self.entry], sizes));
    }

    /// Tells the layout of a run where the state is. After a reset, it first makes a state of zeros.
    pub(super) fn prepare_run(
        &mut self,
        queue: &mut dyn Queue,
        sizes: &NamedSizes,
        layout: &mut Layout,
    ) -> Result<()> {
        if self.phase == Phase::Reset && !self.entry().state().is_empty() {
            self.reserve(queue, sizes)?;
            self.place(sizes);
            let replaced = self.places.iter().filter(|it| it.current.start != it.next.start);
            queue.edit(&mut self.memory, 0, &mut |editor| {
                replaced.clone().try_for_each(|places| editor.zero(places.current.range()))
            })?;
        }
        self.show_places(layout);
        Ok(())
    }

    /// Makes the results of a run the state.
    #[inline(never)]
    pub(super) fn advance(&mut self, sizes: &NamedSizes, layout: &mut Layout) {
        let next = |growth: &Growth| growth.next.evaluate(&|name| sizes.get(name)).unwrap_or(0);
        self.sizes.set_growths(&self.engine.graph.entries[self.entry], next);
        self.places.iter_mut().for_each(|it| std::mem::swap(&mut it.current, &mut it.next));
        self.phase = Phase::Computed;
        self.show_places(layout);
    }

    fn show_places(&self, layout: &mut Layout) {
        for (buffers, places) in
            self.engine.compiled.steps[self.entry].state.iter().zip(&self.places)
        {
            layout.place_state(buffers.current, places.current);
            layout.place_state(buffers.next, places.next);
        }
    }

    /// Zeroes the state of the `chosen` environments, once `check` has accepted their number.
    pub(super) fn reset_environments(
        &mut self,
        queue: &mut dyn Queue,
        chosen: impl Iterator<Item = usize> + Clone,
        check: impl Fn(usize) -> Result<()>,
    ) -> Result<()> {
        let Self { engine, entry, memory, sizes, places, phase, age, .. } = self;
        let entry = &engine.graph.entries[*entry];
        ensure!(
            entry.growths.iter().all(|growth| growth.capacity == 0),
            Unsupported,
            "all environments share the length of a growing state; give each a session of its own"
        );
        let mut count = None;
        for info in entry.state().iter().filter(|info| !entry.is_always_empty(info)) {
            let axis = environment_axis(info)?;
            if *phase != Phase::Reset {
                let length = sizes.length(&info.shape()[axis]);
                check(length)?;
                count.get_or_insert(length);
            }
        }
        let Some(count) = count.filter(|_| chosen.clone().next().is_some()) else { return Ok(()) };
        queue.edit(memory, 0, &mut |editor| {
            let all = entry.state().iter().zip(&*places);
            for (info, places) in all.filter(|(info, _)| !entry.is_always_empty(info)) {
                let (shape, axis) = (sizes.shape(info), environment_axis(info)?);
                let row_bytes = shape[axis + 1..].iter().product::<usize>() * info.dtype().size();
                for outer in 0..shape[..axis].iter().product() {
                    for environment in chosen.clone() {
                        let row = outer * shape[axis] + environment;
                        let start = places.current.start + row * row_bytes;
                        editor.zero(start..start + row_bytes)?;
                    }
                }
            }
            Ok(())
        })?;
        chosen.for_each(|environment| age.reset_environment(environment, count));
        Ok(())
    }

    /// Copies the state to the host. After a reset there is none.
    pub(super) fn read(&self) -> Result<Option<Vec<Tensor>>> {
        let copy = |(index, info): (usize, &TensorInfo)| {
            Tensor::filled(info.dtype(), &self.sizes.shape(info), |bytes| {
                self.rows(index).try_for_each(|(dense, stored)| {
                    self.engine.backend.read(&self.memory, stored, &mut bytes[dense])
                })
            })
        };
        let copies = || self.entry().state().iter().enumerate().map(copy).collect();
        (self.phase != Phase::Reset).then(copies).transpose()
    }

    /// Replaces the state. `sizes` is scratch space.
    pub(super) fn write(
        &mut self,
        queue: &mut dyn Queue,
        sizes: &mut NamedSizes,
        tensors: &[TensorView<'_>],
    ) -> Result<()> {
        sizes.clear();
        sizes.read_from("set_state", self.entry().state(), tensors)?;
        let given = tensors.iter().map(TensorView::as_bytes);
        given.clone().try_for_each(|bytes| bytes.map(drop))?;
        for Growth { name, capacity, .. } in &self.entry().growths {
            let length = sizes.get(name).unwrap_or(0);
            ensure!(
                length as usize <= *capacity,
                InvalidInput,
                "{name} = {length} is past the capacity of {capacity}"
            );
        }
        let bytes = state_bytes(self.entry(), &self.engine.compiled.steps[self.entry], sizes);
        self.memory.grow_to(bytes)?;
        self.place(sizes);
        self.phase = Phase::Given;
        self.age.reset();
        for (index, bytes) in given.flatten().enumerate() {
            let mut rows = self.rows(index);
            let written = queue.edit(&mut self.memory, 1, &mut |editor| {
                rows.try_for_each(|(dense, stored)| {
                    editor.write(stored, Elements::Host(&bytes[dense]))
                })
            });
            written.inspect_err(|_| self.reset())?;
        }
        Ok(())
    }

    /// Pairs each contiguous range of a dense copy of a state tensor with its start in the block.
    /// A tensor that is appended to has a gap after each range, up to its capacity.
    fn rows(&self, index: usize) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        let (entry, Places { current, next }) = (self.entry(), self.places[index]);
        let info = &entry.state()[index];
        let growing = info.shape().iter().position(|dim| entry.growth_of(dim).is_some());
        let axis = growing.filter(|_| current.start == next.start).unwrap_or(0);
        let (shape, full) = (self.sizes.shape(info), shape_at_capacity(entry, info, &self.sizes));
        let [length, stride] = [&shape, &full]
            .map(|shape| shape[axis..].iter().product::<usize>() * info.dtype().size());
        (0..shape[..axis].iter().product())
            .map(move |row: usize| (row * length..(row + 1) * length, current.start + row * stride))
    }
}

/// Environments lie along a state tensor's one axis with a named size.
fn environment_axis(info: &TensorInfo) -> Result<usize> {
    let mut named = (0..info.shape().len()).filter(|&axis| info.shape()[axis].fixed().is_none());
    named.next().filter(|_| named.next().is_none()).ok_or_else(|| {
        error!(Unsupported, "the state {info} needs exactly one axis with a named size")
    })
}
