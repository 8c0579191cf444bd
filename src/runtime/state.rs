//! What a session keeps between runs.
//!
//! A state has two places that runs use in turn or, if it only grows, one with room at its end.
//! Either way a run writes nothing that the state consists of, so a failed one changes nothing.

use super::Version;
use super::sizes::NamedSizes;
use super::state_age::StateAge;
use super::workspace::Workspace;
use crate::compile::StateBuffers;
use crate::error::{Result, ensure, error};
use crate::graph::{Entry, Growth, TensorInfo};
use crate::memory::Region;
use crate::tensor::{Dim, Elements, Extents, Tensor, TensorView};
use std::ops::Range;

pub(super) struct Kept {
    pub(super) memory: Region,
    /// Empty, except while the state moves to a larger block.
    spare: Region,
    /// The named sizes of the state, unless it is fresh.
    sizes: NamedSizes,
    phase: Phase,
    flipped: bool,
    age: StateAge,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// It stands for zeros of any shape, and the memory holds nothing.
    Fresh,
    Given,
    Computed,
}

impl Kept {
    pub(super) fn new(entry: &Entry, memory: Region, spare: Region) -> Self {
        Self {
            memory,
            spare,
            sizes: NamedSizes::new(entry),
            phase: Phase::Fresh,
            flipped: false,
            age: StateAge::default(),
        }
    }

    pub(super) fn trim(&mut self) {
        if self.phase == Phase::Fresh {
            self.memory.trim();
        }
    }

    pub(super) fn length_of(&self, growth: &Growth) -> i64 {
        self.sizes.get(&growth.name).filter(|_| self.phase != Phase::Fresh).unwrap_or(0)
    }

    /// Leaves just the sizes that the state sets.
    pub(super) fn start_sizes(&self, entry: &Entry, sizes: &mut NamedSizes) {
        sizes.clear();
        sizes.set_growths(entry, |growth| self.length_of(growth));
    }

    /// Whether a run with these sizes can go on from the state, and leaves one that fits.
    pub(super) fn check_run(&self, entry: &Entry, sizes: &NamedSizes) -> Result<()> {
        let names = entry.state().iter().flat_map(TensorInfo::shape).filter_map(Dim::name);
        for name in names.filter(|_| self.phase != Phase::Fresh) {
            let (kept, given) = (self.sizes.get(name).unwrap_or(0), sizes.get(name).unwrap_or(0));
            ensure!(
                kept == given,
                InvalidInput,
                "the state has {name} = {kept} and the inputs have {given}; call `reset_state` first"
            );
        }
        for Growth { name, capacity, next } in &entry.growths {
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

    fn extents(&self, shape: &[Dim]) -> Extents {
        let length = |dim: &Dim| dim.evaluate(&|name| self.sizes.get(name)).unwrap_or(0) as usize;
        shape.iter().map(length).collect()
    }
}

impl Workspace {
    pub(super) fn has_run(&self) -> bool {
        self.kept.phase == Phase::Computed
    }

    pub(super) fn reset_state(&mut self) {
        (self.kept.phase, self.is_bound) = (Phase::Fresh, false);
        self.kept.age.reset();
    }

    /// After a run on `version`.
    #[inline]
    pub(super) fn state_version(&mut self, version: Version) -> Version {
        if self.has_run() { self.kept.age.after_run(version) } else { version }
    }

    pub(super) fn reserve_state(&mut self) -> Result<()> {
        let bytes = self.engine.compiled.steps[self.entry].place_state(&mut self.layout, false);
        let Kept { memory, spare, phase, .. } = &mut self.kept;
        if *phase == Phase::Fresh || bytes <= memory.len() {
            return memory.regrow_to(bytes);
        }
        // Growing may lose what the block holds.
        spare.grow_to(bytes)?;
        let moved = self.queue.edit(spare, 0, &mut |editor| editor.carry(memory, 0..memory.len()));
        if moved.is_ok() {
            std::mem::swap(memory, spare);
        }
        spare.trim();
        moved
    }

    /// For the sizes that the layout is bound to.
    pub(super) fn place_state(&mut self) -> Result<()> {
        let program = &self.engine.compiled.steps[self.entry];
        let (bytes, layout) =
            (program.place_state(&mut self.layout, self.kept.flipped), &self.layout);
        if self.kept.phase != Phase::Fresh || program.state.is_empty() {
            return self.kept.memory.grow_to(bytes);
        }
        self.kept.memory.regrow_to(bytes)?;
        self.queue.edit(&mut self.kept.memory, 0, &mut |editor| {
            let mut replaced = program.state.iter().filter(|state| state.current != state.next);
            replaced.try_for_each(|state| editor.zero(layout.extent(state.current).range()))
        })
    }

    /// After a run, its results are the state.
    #[inline(never)]
    pub(super) fn advance_state(&mut self) {
        let (entry, kept) = (&self.engine.graph.entries[self.entry], &mut self.kept);
        kept.sizes.copy_from(&self.sizes);
        let next =
            |growth: &Growth| growth.next.evaluate(&|name| self.sizes.get(name)).unwrap_or(0);
        kept.sizes.set_growths(entry, next);
        (kept.phase, kept.flipped) = (Phase::Computed, !kept.flipped);
        self.engine.compiled.steps[self.entry].place_state(&mut self.layout, kept.flipped);
        self.is_bound = entry.growths.is_empty();
    }

    pub(super) fn reset_state_of(&mut self, environment: usize) -> Result<()> {
        let entry = &self.engine.graph.entries[self.entry];
        ensure!(
            entry.growths.is_empty(),
            Unsupported,
            "all environments share the length of a growing state; give each a session of its own"
        );
        let axis_of = |state: &TensorInfo| {
            let mut named =
                (0..state.shape().len()).filter(|&axis| state.shape()[axis].fixed().is_none());
            named.next().filter(|_| named.next().is_none()).ok_or_else(|| {
                error!(Unsupported, "the state {state} needs exactly one axis with a named size")
            })
        };
        for state in entry.state() {
            let count = self.kept.extents(state.shape())[axis_of(state)?];
            let exists = self.kept.phase == Phase::Fresh || environment < count;
            ensure!(exists, InvalidArgument, "there is no environment {environment} among {count}");
        }
        for (index, state) in
            entry.state().iter().enumerate().filter(|_| self.kept.phase != Phase::Fresh)
        {
            let (shape, axis) = (self.kept.extents(state.shape()), axis_of(state)?);
            let part = shape[axis + 1..].iter().product::<usize>() * state.dtype().size();
            let start = self.state_start(index);
            self.queue.edit(&mut self.kept.memory, 0, &mut |editor| {
                (0..shape[..axis].iter().product()).try_for_each(|outer: usize| {
                    let start = start + (outer * shape[axis] + environment) * part;
                    editor.zero(start..start + part)
                })
            })?;
            if index == 0 {
                self.kept.age.reset_environment(environment, shape[axis]);
            }
        }
        Ok(())
    }

    pub(super) fn state(&self) -> Result<Option<Vec<Tensor>>> {
        let copy = |(index, state): (usize, &TensorInfo)| {
            Tensor::filled(state.dtype(), &self.kept.extents(state.shape()), |bytes| {
                self.stretches(index).try_for_each(|(dense, stored)| {
                    self.engine.backend.read(&self.kept.memory, stored, &mut bytes[dense])
                })
            })
        };
        let copies = || self.entry().state().iter().enumerate().map(copy).collect();
        (self.kept.phase != Phase::Fresh).then(copies).transpose()
    }

    pub(super) fn set_state(&mut self, tensors: &[TensorView<'_>]) -> Result<()> {
        let (entry, program) =
            (&self.engine.graph.entries[self.entry], &self.engine.compiled.steps[self.entry]);
        self.is_bound = false;
        self.sizes.clear();
        self.sizes.read_from("set_state", entry.state(), tensors)?;
        let given = tensors.iter().map(TensorView::as_bytes);
        given.clone().try_for_each(|bytes| bytes.map(drop))?;
        for Growth { name, capacity, .. } in &entry.growths {
            let length = self.sizes.get(name).unwrap_or(0);
            ensure!(
                length as usize <= *capacity,
                InvalidInput,
                "{name} = {length} is past the capacity of {capacity}"
            );
        }
        self.kept.memory.grow_to(program.state_start(
            usize::MAX,
            &|name| self.sizes.get(name),
            false,
        ))?;
        self.kept.sizes.copy_from(&self.sizes);
        self.kept.phase = Phase::Given;
        self.kept.age.reset();
        for (index, bytes) in given.flatten().enumerate() {
            let mut stretches = self.stretches(index);
            let written = self.queue.edit(&mut self.kept.memory, 1, &mut |editor| {
                stretches.try_for_each(|(dense, stored)| {
                    editor.write(stored, Elements::Host(&bytes[dense]))
                })
            });
            written.inspect_err(|_| self.reset_state())?;
        }
        Ok(())
    }

    fn state_start(&self, index: usize) -> usize {
        let size = |name: &str| self.kept.sizes.get(name);
        self.program().state_start(index, &size, self.kept.flipped)
    }

    /// Which bytes of a dense copy of a state lie where in its block.
    fn stretches(&self, index: usize) -> impl Iterator<Item = (Range<usize>, usize)> + use<> {
        let (entry, StateBuffers { current, next, .. }) =
            (self.entry(), self.program().state[index]);
        let state = &entry.state()[index];
        let growing = state.shape().iter().position(|dim| entry.growth_of(dim).is_some());
        let axis = growing.filter(|_| current == next).unwrap_or(0);
        let (shape, full) =
            (self.kept.extents(state.shape()), self.kept.extents(&entry.full_shape(state)));
        let [length, room] = [&shape, &full]
            .map(|shape| shape[axis..].iter().product::<usize>() * state.dtype().size());
        let start = self.state_start(index);
        (0..shape[..axis].iter().product())
            .map(move |outer: usize| (outer * length..(outer + 1) * length, start + outer * room))
    }
}
