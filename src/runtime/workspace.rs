//! A session's memory, laid out for the sizes of its run.

use super::engine::Engine;
use super::sizes::NamedSizes;
use super::squeeze::squeeze;
use super::state::Kept;
use crate::backend::{Bank, Memory, Queue, Transfers};
use crate::compile::{Layout, Program};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::graph::Entry;
use crate::memory::{self, Owner, Purpose, Region, human_bytes};
use crate::tensor::{DType, Extents, TensorView};
use std::sync::Arc;

pub(super) struct Workspace {
    pub(super) engine: Arc<Engine>,
    pub(super) entry: usize,
    /// The entry's step with recomputation, once its own arena has not fit.
    pub(super) lean: Option<Box<Program>>,
    pub(super) queue: Box<dyn Queue>,
    transfers: Transfers,
    pub(super) arena: Region,
    pub(super) sizes: NamedSizes,
    pub(super) layout: Layout,
    /// The inputs that the layout is for, if `is_bound`.
    bound_inputs: Vec<(DType, Device, Extents)>,
    pub(super) is_bound: bool,
    pub(super) output_shapes: Vec<Extents>,
    pub(super) kept: Kept,
}

impl Workspace {
    pub(super) fn new(engine: &Arc<Engine>, entry: usize, owner: &Owner) -> Result<Self> {
        let (info, region) =
            (&engine.graph.entries[entry], |purpose| engine.region(owner, purpose));
        Ok(Self {
            engine: Arc::clone(engine),
            entry,
            lean: None,
            queue: engine.queue(owner)?,
            transfers: Transfers { inputs: true, outputs: true },
            arena: region(Purpose::Arena),
            sizes: NamedSizes::new(info),
            layout: engine.compiled.steps[entry].layout(),
            bound_inputs: info
                .inputs()
                .iter()
                .map(|input| (input.dtype(), Device::Cpu, Extents::new()))
                .collect(),
            is_bound: false,
            output_shapes: vec![Extents::new(); info.outputs().len()],
            kept: Kept::new(info, region(Purpose::State), region(Purpose::State)),
        })
    }

    pub(super) fn entry(&self) -> &Entry {
        &self.engine.graph.entries[self.entry]
    }

    pub(super) fn program(&self) -> &Program {
        &self.engine.compiled.steps[self.entry]
    }

    #[inline]
    pub(super) fn run(
        &mut self,
        bank: Bank<'_>,
        inputs: &[TensorView<'_>],
        key: u64,
    ) -> Result<()> {
        if !self.is_bound_to(inputs) {
            self.bind_to(inputs)?;
        }
        let engine = &*self.engine;
        let program = self.lean.as_deref().unwrap_or(&engine.compiled.steps[self.entry]);
        let memory = Memory {
            arena: &mut self.arena,
            bank,
            constants: &engine.constants,
            inputs,
            state: Some(&mut self.kept.memory),
            key,
        };
        self.queue.run(program, &self.layout, memory)?;
        if !program.state.is_empty() {
            self.advance_state();
        }
        Ok(())
    }

    /// Fails unless a run of these inputs gives an output the shape of the caller's array for it.
    pub(super) fn check_output(
        &mut self,
        inputs: &[TensorView<'_>],
        position: usize,
        given: &[usize],
    ) -> Result<()> {
        if !self.is_bound_to(inputs) {
            self.bind_to(inputs)?;
        }
        let (name, shape) =
            (self.entry().outputs()[position].name(), &self.output_shapes[position][..]);
        ensure!(
            shape == given,
            InvalidInput,
            "in `out`, `{name}` must have the shape {shape:?}, not {given:?}"
        );
        Ok(())
    }

    pub(super) fn keep_outputs_on_device(&mut self, keep: bool) {
        self.is_bound &= self.transfers.outputs != keep;
        self.transfers.outputs = !keep;
    }

    pub(super) fn reserve(&mut self, sizes: &[(&str, usize)]) -> Result<()> {
        self.is_bound = false;
        self.sizes.set(&self.engine.graph.entries[self.entry], sizes)?;
        self.lay_out()?;
        self.reserve_state()
    }

    pub(super) fn trim(&mut self) {
        self.is_bound = false;
        self.queue.trim();
        self.arena.trim();
        self.kept.trim();
    }

    #[inline]
    fn is_bound_to(&self, inputs: &[TensorView<'_>]) -> bool {
        let same = |(input, (dtype, device, shape)): (&TensorView, &(DType, Device, Extents))| {
            input.dtype() == *dtype && input.device() == *device && input.shape().iter().eq(shape)
        };
        self.is_bound
            && inputs.len() == self.bound_inputs.len()
            && inputs.iter().zip(&self.bound_inputs).all(same)
    }

    #[inline(never)]
    fn bind_to(&mut self, inputs: &[TensorView<'_>]) -> Result<()> {
        self.is_bound = false;
        let entry = &self.engine.graph.entries[self.entry];
        self.kept.start_sizes(entry, &mut self.sizes);
        self.sizes.read_from(entry.name(), entry.inputs(), inputs)?;
        for (info, input) in entry.inputs().iter().zip(inputs) {
            input.check_reachable(
                self.engine.backend.device(),
                format_args!("input `{}`", info.name()),
            )?;
        }
        self.transfers.inputs = inputs.iter().any(|input| input.device() == Device::Cpu);
        self.kept.check_run(entry, &self.sizes)?;
        self.sizes.check(entry)?;
        if !entry.growths.is_empty() {
            // Room for the full state now, so that growing into it is warm.
            self.sizes.set_growths(entry, |growth| growth.capacity as i64);
            self.lay_out()?;
            let entry = &self.engine.graph.entries[self.entry];
            self.sizes.set_growths(entry, |growth| self.kept.length_of(growth));
        }
        self.lay_out()?;
        self.place_state()?;
        for (bound, input) in self.bound_inputs.iter_mut().zip(inputs) {
            (bound.1, bound.2) = (input.device(), input.shape().into());
        }
        let outputs = &self.engine.compiled.steps[self.entry].outputs;
        for (shape, output) in self.output_shapes.iter_mut().zip(outputs) {
            *shape = output.shape.iter().map(|&size| self.layout.size(size)).collect();
        }
        self.is_bound = true;
        Ok(())
    }

    fn lay_out(&mut self) -> Result<()> {
        let (own, sizes) = (&self.engine.compiled.steps[self.entry], &self.sizes);
        let program = self.lean.as_deref().unwrap_or(own);
        let bound = program.bind(&mut self.layout, &|name| sizes.get(name));
        bound
            .ok_or_else(|| error!(InvalidInput, "with {sizes} a size overflows or is undefined"))?;
        let bytes = self.engine.backend.sizing().arena_bytes(program, &self.layout);
        let grown = self.arena.regrow_to(bytes).or_else(|cause| self.recompute(cause));
        let program = self.lean.as_deref().unwrap_or(&self.engine.compiled.steps[self.entry]);
        let prepared =
            grown.and_then(|()| self.queue.prepare(program, &self.layout, self.transfers));
        prepared.map_err(|cause| cause.context(format_args!("with {}", self.sizes)))
    }

    /// Overcomes the refusal of a training step's arena, if computing activations twice will do.
    #[cold]
    fn recompute(&mut self, refusal: Error) -> Result<()> {
        if refusal.kind() != ErrorKind::OutOfMemory || !self.entry().trains() {
            return Err(refusal);
        }
        let backend = &self.engine.backend;
        let free = backend.usage().map_or_else(memory::available, |usage| {
            usage.limit_bytes.saturating_sub(usage.reserved_bytes)
        });
        let (room, size) =
            (free.saturating_add(self.arena.len()), |name: &str| self.sizes.get(name));
        let Some((lean, layout, bytes)) = squeeze(self.program(), &size, backend.sizing(), room)
        else {
            return Err(refusal);
        };
        if bytes <= room {
            // A GPU's graphs of the other program go with these.
            self.queue.trim();
            self.arena.trim();
        }
        if bytes > room || self.arena.grow_to(bytes).is_err() {
            let least = human_bytes(bytes);
            return Err(refusal.context(format_args!("even recomputing, a step takes {least}")));
        }
        (self.lean, self.layout) = (Some(Box::new(lean)), layout);
        Ok(())
    }
}
