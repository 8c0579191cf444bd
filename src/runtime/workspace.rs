//! The memory for running one entry, laid out for the sizes of the last inputs.

#[cfg(feature = "cuda")]
use super::device_output::Spares;
use super::engine::Engine;
use super::recompute::recompute_to_fit;
use super::sizes::NamedSizes;
use super::state::SessionState;
use crate::backend::{BankAccess, Queue, RunMemory, Transfers};
use crate::compile::{Layout, Program};
use crate::device::Device;
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::graph::Entry;
use crate::memory::{Owner, PagedCache, Purpose, Region, human_bytes};
use crate::tensor::{DType, Elements, Extents, TensorView};
use std::sync::Arc;

pub(super) struct Workspace {
    pub(super) engine: Arc<Engine>,
    pub(super) entry: usize,
    /// The entry's step with recomputation, once its own arena has not fit.
    pub(super) recomputing: Option<Box<Program>>,
    pub(super) queue: Box<dyn Queue>,
    transfers: Transfers,
    pub(super) arena: Region,
    pub(super) sizes: NamedSizes,
    pub(super) layout: Layout,
    /// The inputs that the layout is for, if `is_bound`.
    bound_inputs: Vec<(DType, Device, Extents)>,
    pub(super) is_bound: bool,
    pub(super) output_shapes: Vec<Extents>,
    pub(super) state: SessionState,
    #[cfg(feature = "cuda")]
    pub(super) spares: Spares,
}

impl Workspace {
    pub(super) fn new(engine: &Arc<Engine>, entry: usize, owner: &Owner) -> Result<Self> {
        let info = &engine.graph.entries[entry];
        Ok(Self {
            engine: Arc::clone(engine),
            entry,
            recomputing: None,
            queue: engine.queue(owner)?,
            transfers: Transfers { inputs: true, outputs: true },
            arena: engine.region(owner, Purpose::Arena),
            sizes: NamedSizes::new(info),
            layout: engine.compiled.steps[entry].layout(),
            bound_inputs: info
                .inputs()
                .iter()
                .map(|input| (input.dtype(), Device::Cpu, Extents::new()))
                .collect(),
            is_bound: false,
            output_shapes: vec![Extents::new(); info.outputs().len()],
            state: SessionState::new(engine, entry, owner),
            #[cfg(feature = "cuda")]
            spares: Spares::new(owner.clone()),
        })
    }

    /// Takes the same graph as it is compiled for weights of another type.
    #[cold]
    pub(super) fn switch_to(&mut self, engine: &Arc<Engine>) {
        // Trimming the queue drops the CUDA graphs of the other program.
        self.queue.trim();
        self.layout = engine.compiled.steps[self.entry].layout();
        (self.engine, self.is_bound) = (Arc::clone(engine), false);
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
        bank: BankAccess<'_>,
        inputs: &[TensorView<'_>],
        (cache, key): (Option<&mut PagedCache>, u64),
    ) -> Result<()> {
        self.bind(inputs)?;
        let engine = &*self.engine;
        let program = self.recomputing.as_deref().unwrap_or(&engine.compiled.steps[self.entry]);
        let memory = RunMemory {
            arena: &mut self.arena,
            bank,
            constants: &engine.constants,
            inputs,
            state: Some(&mut self.state.memory),
            cache,
            key,
        };
        self.queue.run(program, &self.layout, memory)?;
        if !program.state.is_empty() {
            self.state.advance(&self.sizes, &mut self.layout);
            self.is_bound = self.entry().growths.is_empty();
        }
        Ok(())
    }

    /// The last run's output at this position.
    #[inline]
    pub(super) fn output(&self, position: usize) -> TensorView<'_> {
        let dtype = self.program().outputs[position].dtype;
        TensorView::of(dtype, &self.output_shapes[position], self.output_elements(position))
    }

    #[inline]
    pub(super) fn output_elements(&self, position: usize) -> Elements<'_> {
        let extent = self.layout.byte_range(self.program().outputs[position].buffer);
        self.queue.output(position, &self.arena, extent)
    }

    pub(super) fn reset_state(&mut self) {
        self.is_bound = false;
        self.state.reset();
    }

    pub(super) fn set_state(&mut self, tensors: &[TensorView<'_>]) -> Result<()> {
        self.is_bound = false;
        self.state.write(&mut *self.queue, &mut self.sizes, tensors)
    }

    /// Fails unless a run of these inputs gives an output the shape of the caller's array for it.
    pub(super) fn check_output(
        &mut self,
        inputs: &[TensorView<'_>],
        position: usize,
        given: &[usize],
    ) -> Result<()> {
        self.bind(inputs)?;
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
        self.state.reserve(&mut *self.queue, &self.sizes)
    }

    pub(super) fn trim(&mut self) {
        self.is_bound = false;
        self.queue.trim();
        self.arena.trim();
        self.state.trim();
        #[cfg(feature = "cuda")]
        self.spares.trim();
    }

    /// Lays the memory out for these inputs, unless it is already.
    #[inline(always)]
    pub(super) fn bind(&mut self, inputs: &[TensorView<'_>]) -> Result<()> {
        if self.is_bound_to(inputs) { Ok(()) } else { self.bind_to(inputs) }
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
        self.sizes.clear();
        self.sizes.set_growths(entry, |growth| self.state.length_of(growth));
        self.sizes.read_from(entry.name(), entry.inputs(), inputs)?;
        for (info, input) in entry.inputs().iter().zip(inputs) {
            input.check_reachable(
                self.engine.backend.device(),
                format_args!("input `{}`", info.name()),
            )?;
        }
        self.transfers.inputs = inputs.iter().any(|input| input.device() == Device::Cpu);
        self.state.check_run(&self.sizes)?;
        self.sizes.check(entry)?;
        if !entry.growths.is_empty() {
            // The arena is sized for the full state now, so that growing into it allocates nothing.
            self.sizes.set_growths(entry, |growth| growth.capacity as i64);
            self.lay_out()?;
            let entry = &self.engine.graph.entries[self.entry];
            self.sizes.set_growths(entry, |growth| self.state.length_of(growth));
        }
        self.lay_out()?;
        self.state.prepare_run(&mut *self.queue, &self.sizes, &mut self.layout)?;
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
        let program = self.recomputing.as_deref().unwrap_or(own);
        let bound = program.bind(&mut self.layout, &|name| sizes.get(name));
        bound
            .ok_or_else(|| error!(InvalidInput, "with {sizes} a size overflows or is undefined"))?;
        let bytes = self.engine.backend.sizing().arena_bytes(program, &self.layout);
        let grown = self.arena.regrow_to(bytes).or_else(|cause| self.recompute(cause));
        let program =
            self.recomputing.as_deref().unwrap_or(&self.engine.compiled.steps[self.entry]);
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
        let limit = self.engine.room().saturating_add(self.arena.len());
        let Some(step) = recompute_to_fit(self.program(), &self.sizes, backend.sizing(), limit)
        else {
            return Err(refusal);
        };
        if step.arena_bytes <= limit {
            // Trimming the queue also drops the CUDA graphs of the other program.
            self.queue.trim();
            self.arena.trim();
        }
        if step.arena_bytes > limit || self.arena.grow_to(step.arena_bytes).is_err() {
            let least = human_bytes(step.arena_bytes);
            return Err(refusal.context(format_args!("even recomputing, a step takes {least}")));
        }
        (self.recomputing, self.layout) = (Some(Box::new(step.program)), step.layout);
        Ok(())
    }
}
