//! All that a model and its snapshots have in common.

use super::bank::Bank;
use super::loader::{Loader, Supply};
use crate::backend::{Backend, Queue, Sizing};
use crate::checkpoint::{Bound, InMemory, Variables};
use crate::compile::{Compiled, Home, Layout, Packing, compile};
use crate::error::{Result, error, quoted};
use crate::graph::{Entry, Graph, Structure, TensorInfo};
use crate::memory::{ALIGNMENT, Owner, Purpose, Region, Usage, return_free_heap};
use crate::tensor::{Elements, Tensor, TensorView, fixed_extents};
use bytemuck::cast_slice_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(super) struct Engine {
    pub(super) graph: Arc<Structure>,
    pub(super) variables: Arc<Variables>,
    pub(super) compiled: Compiled,
    pub(super) backend: Arc<dyn Backend>,
    pub(super) constants: Region,
    /// How many there have been, so that each draws its own random numbers from the model's seed.
    pub(super) sessions: AtomicU64,
    pub(super) assign_layout: Layout,
    /// The elements in the largest piece.
    pub(super) largest_piece: usize,
    /// It is the last to drop.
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
    /// Compiles a graph, and gives a bank with its initial weights.
    pub(super) fn start(
        graph: &Graph,
        backend: Arc<dyn Backend>,
        owner: &Owner,
    ) -> Result<(Self, Bank)> {
        let compiled = compile(&graph.structure, backend.sizing().target())?;
        let mut engine = Self {
            graph: Arc::clone(&graph.structure),
            variables: Arc::new(Variables::of_graph(
                graph.variables(),
                graph.structure.naming.clone(),
            )),
            assign_layout: compiled.assign.layout(),
            constants: owner.region(Purpose::Constants, backend.pages()),
            largest_piece: largest_piece(&compiled, backend.sizing()),
            compiled,
            backend,
            sessions: AtomicU64::new(0),
            _heap: ReturnsFreeHeap,
        };
        engine.load_constants(owner)?;

        let names = graph.variables().iter().map(TensorInfo::name);
        let (mut bytes, catalog) = InMemory::new(names.zip(graph.initial.iter()));
        let mut bank = Bank::new(&engine, owner);
        let supply = Supply { bound: &Bound::in_order(catalog), bytes: &mut bytes };
        Loader::new(&engine, owner)?.open(&engine)?.1.fill_unchecked(&mut bank, supply)?;
        Ok((engine, bank))
    }

    fn load_constants(&mut self, owner: &Owner) -> Result<()> {
        let (constants, bytes) =
            (std::mem::take(&mut self.compiled.constants), self.compiled.constant_bytes);
        self.constants.grow_to(bytes)?;
        self.queue(owner)?.edit(
            &mut self.constants,
            bytes.min(self.backend.sizing().piece()),
            &mut |editor| {
                let mut each = constants.iter();
                each.try_for_each(|(tensor, extent)| {
                    editor.write(extent.start, Elements::Host(tensor.bytes()))
                })
            },
        )
    }

    /// An empty one, on the device.
    pub(super) fn region(&self, owner: &Owner, purpose: Purpose) -> Region {
        owner.region(purpose, self.backend.pages())
    }

    pub(super) fn queue(&self, owner: &Owner) -> Result<Box<dyn Queue>> {
        Arc::clone(&self.backend).queue(owner)
    }

    pub(super) fn usage(&self, owner: &Owner) -> Usage {
        Usage { gpu: self.backend.usage(), ..owner.usage() }
    }

    pub(super) fn entry_named(&self, entry: &str) -> Result<usize> {
        let names = self.graph.entries.iter().map(Entry::name);
        let found = names.clone().position(|name| name == entry);
        found.ok_or_else(|| error!(InvalidArgument, "no entry `{entry}` among {}", quoted(names)))
    }

    pub(super) fn check_restorable(&self) -> Result<()> {
        match &self.graph.naming.why_not_restorable {
            Some(reason) => Err(error!(NotRestorable, "this model cannot be restored: {reason}")),
            None => Ok(()),
        }
    }

    /// A variable's value where it lies, unless it is packed or on a GPU.
    pub(super) fn view<'a>(&self, bank: &'a Region, variable: usize) -> Option<TensorView<'a>> {
        let (info, home) = (&self.graph.variables[variable], &self.compiled.homes[variable]);
        let shape = fixed_extents(info.shape()).filter(|_| home.packing.is_none())?;
        Some(TensorView::trusted(info.dtype(), &shape, bank.bytes().get(home.extent.range())?))
    }

    /// A variable's value, as it was fed.
    pub(super) fn read_back(&self, bank: &Region, variable: usize) -> Result<Tensor> {
        let (info, home) = (&self.graph.variables[variable], &self.compiled.homes[variable]);
        Tensor::filled(info.dtype(), &fixed_extents(info.shape()).unwrap_or_default(), |bytes| {
            match home.packing {
                Some(packing) => {
                    self.backend.unpack(bank, home.extent, packing, cast_slice_mut(bytes))
                }
                None => self.backend.read(bank, home.extent.start, bytes),
            }
        })
    }
}

/// How many elements of a variable are fed at a time: whole rows, or whole panels of them.
pub(super) fn piece(home: &Home, sizing: &dyn Sizing) -> usize {
    let unit = match home.packing {
        None => 1,
        Some(Packing { n, by_columns: false, .. }) => n,
        Some(Packing { k, by_columns: true, .. }) => k * sizing.target().panel_width,
    };
    (sizing.piece().min(home.extent.bytes / 4) / unit).max(1) * unit
}

pub(super) fn largest_piece(compiled: &Compiled, sizing: &dyn Sizing) -> usize {
    let pieces = compiled.homes.iter().map(|home| piece(home, sizing));
    pieces.max().unwrap_or(0).next_multiple_of(ALIGNMENT)
}
