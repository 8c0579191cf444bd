//! A compiled graph on its device, without weights. A model shares it with its snapshots.

use super::report::Storage;
use crate::backend::{Backend, Queue, RestoreSizes, Sizing};
use crate::checkpoint::Variables;
use crate::compile::{Compiled, Layout, Packing, WeightLocation, compile};
use crate::error::{Result, error, quoted};
use crate::graph::{Entry, Graph, Structure};
use crate::memory::{
    ALIGNMENT, GpuUsage, Owner, Purpose, Region, Usage, available, return_free_heap,
};
use crate::tensor::{DType, Elements, Tensor, TensorView, fixed_extents};
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

pub(super) struct Engine {
    pub(super) graph: Arc<Structure>,
    pub(super) variables: Arc<Variables>,
    pub(super) compiled: Compiled,
    pub(super) backend: Arc<dyn Backend>,
    pub(super) constants: Region,
    /// It gives each session its own random numbers from the model's seed.
    pub(super) sessions_made: AtomicU64,
    pub(super) assign_layout: Layout,
    /// The most elements of a weight that are fed at a time.
    pub(super) largest_piece: usize,
    pub(super) storage: Arc<Storage>,
    /// The same graph with `f32` weights. It is compiled when the first adapter comes.
    widened: OnceLock<Arc<Engine>>,
    /// This field comes last, so that it drops last.
    _heap: ReturnsFreeHeap,
}

/// Compiling leaves holes all over the heap, which would stay resident after the model has gone.
struct ReturnsFreeHeap;

impl Drop for ReturnsFreeHeap {
    fn drop(&mut self) {
        return_free_heap();
    }
}

impl Engine {
    pub(super) fn compile(
        graph: &Graph,
        backend: Arc<dyn Backend>,
        dtype: DType,
        owner: &Owner,
    ) -> Result<Arc<Self>> {
        let variables = Variables::of_graph(graph.variables(), graph.structure.naming.clone());
        Self::of_structure(&graph.structure, Arc::new(variables), backend, dtype, owner)
    }

    /// The engine for weights with an adapter merged in, which a narrow type would round away.
    pub(super) fn for_adapter(self: &Arc<Self>, owner: &Owner) -> Result<Arc<Self>> {
        if self.storage.dtype == DType::F32 {
            return Ok(Arc::clone(self));
        } else if let Some(widened) = self.widened.get() {
            return Ok(Arc::clone(widened));
        }
        let (variables, backend) = (Arc::clone(&self.variables), Arc::clone(&self.backend));
        let widened = Self::of_structure(&self.graph, variables, backend, DType::F32, owner)?;
        Ok(Arc::clone(self.widened.get_or_init(|| widened)))
    }

    fn of_structure(
        graph: &Arc<Structure>,
        variables: Arc<Variables>,
        backend: Arc<dyn Backend>,
        dtype: DType,
        owner: &Owner,
    ) -> Result<Arc<Self>> {
        let compiled = compile(graph, backend.sizing().target(), dtype)?;
        compiled.steps.iter().try_for_each(|step| backend.load_kernels(step))?;
        let mut engine = Self {
            graph: Arc::clone(graph),
            variables,
            assign_layout: compiled.assign.layout(),
            constants: owner.region(Purpose::Constants, backend.pages()),
            largest_piece: largest_piece(&compiled, backend.sizing()),
            storage: Arc::new(Storage {
                dtype,
                of_variables: compiled.weights.iter().map(|it| it.dtype).collect(),
            }),
            compiled,
            backend,
            sessions_made: AtomicU64::new(0),
            widened: OnceLock::new(),
            _heap: ReturnsFreeHeap,
        };
        engine.load_constants(owner)?;
        Ok(Arc::new(engine))
    }

    fn load_constants(&mut self, owner: &Owner) -> Result<()> {
        let (constants, bytes) =
            (std::mem::take(&mut self.compiled.constants), self.compiled.constant_bytes);
        self.constants.grow_to(bytes)?;
        self.queue(owner)?.edit(
            &mut self.constants,
            bytes.min(self.backend.sizing().piece_length(DType::F32)),
            &mut |editor| {
                let mut each = constants.iter();
                each.try_for_each(|(tensor, extent)| {
                    editor.write(extent.start, Elements::Host(tensor.bytes()))
                })
            },
        )
    }

    pub(super) fn restore_sizes(&self) -> RestoreSizes {
        restore_sizes(&self.compiled, self.largest_piece, self.backend.host().threads())
    }

    /// An empty region on the device.
    pub(super) fn region(&self, owner: &Owner, purpose: Purpose) -> Region {
        owner.region(purpose, self.backend.pages())
    }

    pub(super) fn queue(&self, owner: &Owner) -> Result<Box<dyn Queue>> {
        Arc::clone(&self.backend).queue(owner)
    }

    pub(super) fn usage(&self, owner: &Owner) -> Usage {
        Usage { gpu: self.backend.usage(), ..owner.usage() }
    }

    /// How many more bytes the device's limit allows now.
    pub(super) fn room(&self) -> usize {
        let left = |usage: GpuUsage| usage.limit_bytes.saturating_sub(usage.reserved_bytes);
        self.backend.usage().map_or_else(available, left)
    }

    pub(super) fn entry_named(&self, entry: &str) -> Result<usize> {
        let names = self.graph.entries.iter().map(Entry::name);
        let found = names.clone().position(|name| name == entry);
        found.ok_or_else(|| error!(InvalidArgument, "no entry `{entry}` among {}", quoted(names)))
    }

    pub(super) fn check_restorable(&self) -> Result<()> {
        self.variables.check_restorable()
    }

    /// Borrows a variable's value from the bank, unless it is packed, narrow or on a GPU.
    pub(super) fn view<'a>(&self, bank: &'a Region, variable: usize) -> Option<TensorView<'a>> {
        let (info, location) = (&self.graph.variables[variable], &self.compiled.weights[variable]);
        let shape = fixed_extents(info.shape())
            .filter(|_| location.packing.is_none() && location.dtype == info.dtype())?;
        Some(TensorView::trusted(info.dtype(), &shape, bank.bytes().get(location.range.range())?))
    }

    /// Copies a variable's value to the host, in the type that it is stored in.
    pub(super) fn read_stored(&self, bank: &Region, variable: usize) -> Result<Tensor> {
        let (shape, location) =
            (&self.variables.list[variable].shape, &self.compiled.weights[variable]);
        Tensor::filled(location.dtype, shape, |bytes| match location.packing {
            Some(packing) => self.backend.unpack(bank, location, packing, bytes),
            None => self.backend.read(bank, location.range.start, bytes),
        })
    }

    /// Copies a variable's value to the host, in the type that it has in the graph.
    pub(super) fn read_back(&self, bank: &Region, variable: usize) -> Result<Tensor> {
        self.read_stored(bank, variable)?.widened()
    }
}

pub(super) fn restore_sizes(
    compiled: &Compiled,
    largest_piece: usize,
    threads: usize,
) -> RestoreSizes {
    let (variables, bank_bytes) = (compiled.weights.len(), compiled.bank_bytes);
    RestoreSizes { largest_piece, variables, bank_bytes, threads }
}

/// How many elements of a variable are fed at a time: whole rows, or whole panels of them.
pub(super) fn piece_length(location: &WeightLocation, sizing: &dyn Sizing) -> usize {
    let unit = match location.packing {
        None => 1,
        Some(Packing { n, by_columns: false, .. }) => n,
        Some(Packing { k, by_columns: true, .. }) => k * sizing.target().panel_width,
    };
    let elements = location.range.bytes / location.dtype.size();
    (sizing.piece_length(location.dtype).min(elements) / unit).max(1) * unit
}

pub(super) fn largest_piece(compiled: &Compiled, sizing: &dyn Sizing) -> usize {
    let pieces = compiled.weights.iter().map(|location| piece_length(location, sizing));
    pieces.max().unwrap_or(0).next_multiple_of(ALIGNMENT)
}
