//! A queue's cache of CUDA graphs, each of which replays one kind of run with a single call.
//!
//! A new kind, such as a new size, takes over a graph with the same [`Outline`], whose arguments are
//! updated. A kind that comes back gets a graph of its own while there is room. Kernels are launched
//! one by one only the first time that an outline is seen, so a single run builds nothing.
#![forbid(unsafe_code)]

use super::gpu::Gpu;
use super::graph::{GraphExec, MOST_NODES, Nodes, Outline, Work};
use crate::error::{ErrorKind, Result};
use crate::graph::mix;
use std::sync::Arc;

/// Two banks and a state's two buffers make four kinds of run for each shape.
const CAPACITY: usize = 32;

#[derive(Default)]
pub(super) struct GraphCache {
    entries: Vec<CachedRun>,
    /// The last kinds of run that had no graph of their own, and their outlines.
    kinds: Sightings,
    outlines: Sightings,
    /// Once the driver has refused an update, only a kind that comes back gets a graph.
    refuses_updates: bool,
    /// The epochs of all memory but the bank. Every graph holds addresses in that memory.
    epochs: [u64; 3],
    /// The epochs of the last two banks. A model has no more, so any other has gone.
    banks: [u64; 2],
    clock: u64,
}

/// Hashes, the latest first.
#[derive(Default)]
struct Sightings([u64; CAPACITY]);

impl Sightings {
    /// Says whether the hash was there already.
    fn note(&mut self, hash: u64) -> bool {
        let position = self.0.iter().position(|&seen| seen == hash);
        self.0[..=position.unwrap_or(CAPACITY - 1)].rotate_right(1);
        self.0[0] = hash;
        position.is_some()
    }
}

#[derive(Default)]
struct CachedRun {
    /// The sizes, and all else that decides the launches.
    key: Vec<i64>,
    bank: u64,
    /// This is 0 in an empty entry.
    last_used: u64,
    /// A kind that has run only once is the first to lose its graph.
    has_come_back: bool,
    /// A kind that has none is launched kernel by kernel.
    graph: Option<(Outline, GraphExec)>,
    nodes: Nodes,
}

impl CachedRun {
    fn forget(&mut self) {
        (self.last_used, self.graph) = (0, None);
    }

    fn has(&self, outline: Outline) -> bool {
        self.graph.as_ref().is_some_and(|(own, _)| *own == outline)
    }

    /// Updates the graph if there is one, and else builds it.
    fn take_on(&mut self, outline: Outline, gpu: &Arc<Gpu>, work: Work<'_>) -> Result<()> {
        match &mut self.graph {
            Some((_, graph)) => graph.update(work, &self.nodes)?,
            none => *none = Some((outline, GraphExec::build(gpu, work, &mut self.nodes)?)),
        }
        Ok(())
    }
}

fn hash_of(key: impl Iterator<Item = i64>, bank: u64) -> u64 {
    key.fold(mix(0, bank), |hash, number| mix(hash, number.cast_unsigned()))
}

impl GraphCache {
    /// Takes the room for keys and nodes, so that runs allocate nothing.
    pub(super) fn reserve(&mut self, key_length: usize, launches: usize) {
        let empty = || CachedRun { key: Vec::with_capacity(key_length), ..CachedRun::default() };
        self.entries.resize_with(CAPACITY, empty);
        for CachedRun { nodes, .. } in &mut self.entries {
            nodes.reserve(launches.min(MOST_NODES).saturating_sub(nodes.len()));
        }
    }

    pub(super) fn clear(&mut self) {
        self.entries.iter_mut().for_each(CachedRun::forget);
        (self.kinds, self.outlines) = Default::default();
    }

    /// Drops the graphs that hold addresses in memory which has moved or gone.
    pub(super) fn follow_memory(&mut self, bank: u64, epochs: [u64; 3]) {
        if std::mem::replace(&mut self.epochs, epochs) != epochs {
            self.clear();
        }
        if self.banks[0] != bank {
            self.banks = [bank, self.banks[0]];
            self.entries
                .iter_mut()
                .filter(|entry| !self.banks.contains(&entry.bank))
                .for_each(CachedRun::forget);
        }
    }

    /// The graph that does `work`, unless it is to be launched. [`reserve`](Self::reserve) and
    /// [`follow_memory`](Self::follow_memory) must have been called.
    pub(super) fn graph_for(
        &mut self,
        key: impl Iterator<Item = i64> + Clone,
        gpu: &Arc<Gpu>,
        work: Work<'_>,
    ) -> Option<&GraphExec> {
        let bank = self.banks[0];
        let is_same = |entry: &CachedRun| {
            entry.last_used > 0 && entry.bank == bank && key.clone().eq(entry.key.iter().copied())
        };
        let known = self.entries.iter().position(is_same);
        let index = known.or_else(|| self.make_entry(hash_of(key.clone(), bank), gpu, work))?;
        self.clock += 1;
        let entry = &mut self.entries[index];
        (entry.bank, entry.last_used) = (bank, self.clock);
        entry.has_come_back |= known.is_some();
        if known.is_none() {
            entry.key.clear();
            entry.key.extend(key);
        }
        entry.graph.as_ref().map(|(_, graph)| graph)
    }

    /// Gives the entry for a kind that has none: with a graph that does the work, or with no graph if
    /// the kind is always to be launched. `None` means that only this run is.
    fn make_entry(&mut self, kind: u64, gpu: &Arc<Gpu>, work: Work<'_>) -> Option<usize> {
        let oldest = (0..CAPACITY).min_by_key(|&index| self.entries[index].last_used)?;
        // The launches report what is wrong with the work.
        let Some(outline) = Outline::of(gpu, work).ok()? else {
            self.entries[oldest].forget();
            return Some(oldest);
        };
        let entries = self.entries.iter().enumerate().filter(|(_, entry)| entry.has(outline));
        let donor = entries.min_by_key(|(_, entry)| (entry.has_come_back, entry.last_used));
        let (has_come_back, knows_outline) =
            (self.kinds.note(kind), self.outlines.note(outline.hash));
        let gets_its_own = has_come_back && self.entries[oldest].last_used == 0;
        let may_build = if self.refuses_updates { has_come_back } else { knows_outline };
        let index = match donor.filter(|_| !self.refuses_updates) {
            Some((index, donor)) if !gets_its_own => {
                self.kinds.note(hash_of(donor.key.iter().copied(), donor.bank));
                index
            }
            None if !may_build => return None,
            _ => {
                self.entries[oldest].forget();
                oldest
            }
        };
        let entry = &mut self.entries[index];
        let is_update = entry.graph.is_some();
        entry.has_come_back = has_come_back;
        let Err(cause) = entry.take_on(outline, gpu, work) else { return Some(index) };
        entry.forget();
        // Launches need no memory. If the fault is the device's, they meet it too.
        if cause.kind() == ErrorKind::OutOfMemory {
            return None;
        }
        log::warn!(target: "steadygraph", "a run goes without a CUDA graph: {cause}");
        self.refuses_updates |= is_update;
        (!is_update).then_some(index)
    }
}
