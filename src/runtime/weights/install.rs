//! Putting new weights in a bank: feed the slots, copy the variables that are kept, and run the
//! assign program.

use super::bank::{Bank, Banks, served_from};
use super::initial::initial_source;
use super::lineage::Lineage;
use super::slots::{Pass, Slots};
use crate::backend::{Editor, Queue};
use crate::checkpoint::WeightSource;
use crate::error::{ErrorKind, Result, ensure, quoted};
use crate::graph::{Graph, InitialValue};
use crate::memory::{OWN_SIDES, Owner, Purpose, Region};
use crate::runtime::engine::Engine;
use crate::runtime::options::RestorePolicy;
use crate::runtime::report::RestoreReport;
use crate::runtime::version::Version;
use crate::sync::lock;
use crate::tensor::{Elements, Tensor};
use std::collections::BTreeMap;
use std::sync::Arc;

/// The queue and the working memory of restores. It belongs to a model, and not to the restoring
/// thread, so that memory does not grow with the number of threads.
pub(in crate::runtime) struct Installer {
    engine: Arc<Engine>,
    owner: Owner,
    queue: Box<dyn Queue>,
    assign_arena: Region,
    /// Until the first restore of a model without initial weights: the values of its frozen
    /// variables, which no checkpoint holds, by their indices.
    frozen: BTreeMap<usize, InitialValue>,
    /// The most threads that the next restore may use. The model's own number bounds it too.
    pub(in crate::runtime) threads: usize,
}

impl Installer {
    pub(in crate::runtime) fn new(engine: &Arc<Engine>, owner: &Owner) -> Result<Self> {
        Ok(Self {
            engine: Arc::clone(engine),
            owner: owner.clone(),
            queue: engine.queue(owner)?,
            assign_arena: engine.region(owner, Purpose::Staging),
            frozen: BTreeMap::new(),
            threads: usize::MAX,
        })
    }

    /// A bank of the graph's own weights, which are not checked.
    pub(in crate::runtime) fn initial_bank(mut self, graph: &Graph) -> Result<Bank> {
        let mut source = initial_source(graph.variables(), graph.initial.0.iter().enumerate());
        let mut bank = Bank::empty(&self.engine, &self.owner);
        self.reserve(&bank.engine)?;
        let written = self.write(&mut bank, None, &mut source, Pass::Write);
        source.data.check_unchanged().and(written).map(|()| bank)
    }

    /// A bank with no weights and no memory, which the first restore through this installer replaces.
    pub(in crate::runtime) fn unfilled_bank(&mut self, graph: &Graph) -> Result<Bank> {
        self.engine.check_restorable()?;
        for (index, (variable, value)) in
            graph.variables().iter().zip(graph.initial.0.iter()).enumerate()
        {
            if graph.structure.naming.frozen.contains(variable.name()) {
                self.frozen.insert(index, InitialValue::InMemory(value.clone().into_tensor()?));
            }
        }
        Ok(Bank { is_unfilled: true, ..Bank::empty(&self.engine, &self.owner) })
    }

    /// Makes the source's weights the live ones. A refusal leaves the live bank as it was.
    pub(in crate::runtime) fn install(
        &mut self,
        banks: &Banks,
        mut source: WeightSource<'_>,
        policy: RestorePolicy,
    ) -> Result<RestoreReport> {
        let engine = self.engine_for(banks, &source)?;
        let patches = (policy == RestorePolicy::InPlace)
            .then(|| self.patches_in_place(banks, &engine, &source));
        let version = match patches.flatten() {
            Some(is_patched) => self.write_in_place(banks, &engine, &mut source, &is_patched)?,
            None => self.swap_in(banks, &engine, &mut source)?,
        };
        Ok(RestoreReport::of_model(&engine, version, source.bound))
    }

    /// The engine whose layout the new weights get. A part of them has to fit in with those that stay.
    fn engine_for(&self, banks: &Banks, source: &WeightSource<'_>) -> Result<Arc<Engine>> {
        if source.has_adapter {
            self.engine.for_adapter(&self.owner)
        } else if self.engine.variables.takes_adapters() && !self.feeds_all(source) {
            Ok(Arc::clone(&banks.reader(self.owner.holder).read().engine))
        } else {
            Ok(Arc::clone(&self.engine))
        }
    }

    fn feeds_all(&self, source: &WeightSource<'_>) -> bool {
        source.bound.feeds.len() == self.engine.variables.list.len()
    }

    /// Nothing can be copied or kept from a bank of another layout.
    fn check_new_layout(&self, source: &WeightSource<'_>) -> Result<()> {
        ensure!(
            self.feeds_all(source),
            Mismatch,
            "a part of the weights cannot be shared on top of an adapter; restore a whole checkpoint first"
        );
        Ok(())
    }

    /// Fills a bank that no run reads, taking from `live` what the source does not give.
    pub(in crate::runtime) fn fill(
        &mut self,
        (standby, live): (&mut Bank, &Bank),
        source: &mut WeightSource<'_>,
    ) -> Result<()> {
        self.reserve(&standby.engine)?;
        let written = match live.is_unfilled {
            true => (self.prepare_first_restore(&mut standby.memory, source))
                .and_then(|()| self.write(standby, None, source, Pass::CheckAndWrite)),
            false if !live.has_layout_of(&standby.engine) => (self.check_new_layout(source))
                .and_then(|()| self.write(standby, None, source, Pass::CheckAndWrite)),
            false => self.write(standby, Some(live), source, Pass::CheckAndWrite),
        };
        source.conclude(written)?;
        (standby.version, standby.is_unfilled) = (live.version.next(source.stamp), false);
        Ok(())
    }

    /// The value that a variable will have unless a restore feeds it.
    pub(in crate::runtime) fn kept_value(&self, live: &Bank, variable: usize) -> Result<Tensor> {
        match self.frozen.get(&variable).filter(|_| live.is_unfilled) {
            Some(value) => value.clone().into_tensor()?.widened(),
            None => live.engine.read_back(live.intact()?, variable),
        }
    }

    pub(in crate::runtime) fn trim(&mut self) {
        self.queue.trim();
        self.assign_arena.trim();
    }

    fn reserve(&mut self, engine: &Engine) -> Result<()> {
        let Engine { compiled, backend, assign_layout, .. } = engine;
        self.queue.reserve_for_restores(engine.restore_sizes())?;
        if compiled.assign.kernels.is_empty() {
            return Ok(());
        }
        self.assign_arena.grow_to(backend.sizing().arena_bytes(&compiled.assign, assign_layout))
    }

    fn swap_in(
        &mut self,
        banks: &Banks,
        engine: &Arc<Engine>,
        source: &mut WeightSource<'_>,
    ) -> Result<Version> {
        let busy = |holders: Vec<_>| banks.busy("the previous version", &holders);
        let mut writer = banks.cell.writer(OWN_SIDES, banks.time_left()).map_err(busy)?;
        let (live, standby) = writer.sides();
        if !standby.has_layout_of(engine) {
            standby.trim();
            standby.engine = Arc::clone(engine);
        }
        self.fill((standby, live), source)?;
        self.frozen.clear();
        // The lock spans the swap, so that `Model::version` is never behind a run's.
        let mut served = lock(&banks.served);
        *served = served_from(source, standby.version);
        writer.swap();
        Ok(served.version)
    }

    /// With no live weights to keep, the source must feed every variable but the frozen ones, which
    /// this writes.
    fn prepare_first_restore(
        &mut self,
        bank: &mut Region,
        source: &WeightSource<'_>,
    ) -> Result<()> {
        let Self { engine, queue, frozen, threads, .. } = self;
        let variables = &engine.graph.variables;
        let is_fed = source.bound.fed(variables.len());
        let unfed =
            (0..variables.len()).filter(|index| !is_fed[*index] && !frozen.contains_key(index));
        let unfed = Vec::from_iter(unfed.map(|index| variables[index].name()));
        ensure!(
            unfed.is_empty(),
            Mismatch,
            "the model was made without initial weights, so its first restore must feed all \
             variables, and this one leaves out {}; restore a whole checkpoint first",
            quoted(&unfed)
        );
        let mut frozen =
            initial_source(variables, frozen.iter().map(|(&index, value)| (index, value)));
        let slots = Slots { engine, pass: Pass::Write, threads: *threads, is_patched: &[] };
        bank.grow_to(engine.compiled.bank_bytes)?;
        queue.edit(bank, 0, &mut |editor| {
            slots.feed_all(editor, &mut frozen)?;
            slots.check_refusals(editor, &mut frozen)
        })
    }

    /// Says which feeds can be patched into the live bank, if that can be written at all. A shared one
    /// cannot, and an unfilled one has no memory, so that swapping it out holds nothing twice.
    fn patches_in_place(
        &self,
        banks: &Banks,
        engine: &Arc<Engine>,
        source: &WeightSource<'_>,
    ) -> Option<Vec<bool>> {
        let mut reader = banks.reader(self.owner.holder);
        let live = reader.read();
        let is_patched = (source.bound.feeds.iter())
            .map(|feed| live.has_layout_of(engine) && Lineage::can_patch(source, feed, &live));
        (!live.is_unfilled && !live.memory.is_borrowed()).then(|| is_patched.collect())
    }

    fn write_in_place(
        &mut self,
        banks: &Banks,
        engine: &Arc<Engine>,
        source: &mut WeightSource<'_>,
        is_patched: &[bool],
    ) -> Result<Version> {
        self.reserve(engine)?;
        source.detach_from_file(self.owner.host_region(Purpose::Staging), is_patched)?;
        let slots = Slots { engine, pass: Pass::Check, threads: self.threads, is_patched };
        let checked = self.queue.edit(&mut self.assign_arena, 0, &mut |editor| {
            slots.feed_all(editor, source)?;
            slots.check_refusals(editor, source)
        });
        source.conclude(checked)?;

        let busy = |holders: Vec<_>| banks.busy("the live version", &holders);
        let mut paused = banks.cell.pause(banks.time_left()).map_err(busy)?;
        let live = paused.live();
        ensure!(!live.memory.is_borrowed(), Busy, "a follower has just switched to a shared bank");
        if !live.has_layout_of(engine) {
            self.check_new_layout(source)?;
            // The memory comes first, so that a refusal of it leaves the weights as they are.
            live.memory.grow_to(engine.compiled.bank_bytes)?;
            live.lineages.fill(None);
            live.engine = Arc::clone(engine);
        }
        self.overwrite(live, source)?;
        live.version = live.version.next(source.stamp);
        *lock(&banks.served) = served_from(source, live.version);
        Ok(live.version)
    }

    /// Writes checked values over a bank. If that fails, it undoes the writes or marks the damage.
    fn overwrite(&mut self, bank: &mut Bank, source: &mut WeightSource<'_>) -> Result<()> {
        let is_fed = source.bound.fed(self.engine.variables.list.len());
        if !bank.damaged.iter().all(|&variable| is_fed[variable]) {
            bank.intact()?;
        }
        // Only running the assign program shows whether it accepts the indices among the weights.
        let compiled = &bank.engine.compiled;
        let backup_bytes = if compiled.assign.may_refuse() { compiled.bank_bytes } else { 0 };
        let mut backup = self.owner.host_region(Purpose::Staging);
        backup.grow_to(backup_bytes)?;
        let backup = &mut backup.bytes_mut()[..backup_bytes];
        self.engine.backend.read(&bank.memory, 0, backup)?;

        let Err(cause) = self.write(bank, None, source, Pass::Write) else {
            bank.damaged.clear();
            return Ok(());
        };
        let undo = &mut |editor: &mut dyn Editor| editor.write(0, Elements::Host(backup));
        if cause.kind() != ErrorKind::InvalidInput
            || self.queue.edit(&mut bank.memory, 0, undo).is_err()
        {
            bank.damaged.extend(source.bound.feeds.iter().map(|feed| feed.variable));
        }
        Err(cause)
    }

    /// Fills a bank from the source. `live` gives the variables that the source lacks, and those that a
    /// delta's changes apply to if the bank itself has none such.
    fn write(
        &mut self,
        bank: &mut Bank,
        live: Option<&Bank>,
        source: &mut WeightSource<'_>,
        pass: Pass,
    ) -> Result<()> {
        let Self { queue, assign_arena, threads, .. } = self;
        let engine = &Arc::clone(&bank.engine);
        let compiled = &engine.compiled;
        let (mut is_copied, mut is_patched) = (vec![true; compiled.weights.len()], Vec::new());
        for (id, feed) in source.bound.feeds.iter().enumerate() {
            let is_ready = Lineage::can_patch(source, feed, bank);
            is_copied[feed.variable] =
                !is_ready && live.is_some_and(|it| Lineage::can_patch(source, feed, it));
            if is_ready || is_copied[feed.variable] {
                is_patched.resize(source.bound.feeds.len(), false);
                is_patched[id] = true;
            }
        }
        source.bound.feeds.iter().for_each(|feed| bank.lineages[feed.variable] = None);
        let slots = Slots { engine, pass, threads: *threads, is_patched: &is_patched };
        bank.memory.grow_to(compiled.bank_bytes)?;
        let Bank { memory, lineages, .. } = bank;
        queue.edit(memory, 0, &mut |editor| {
            for (variable, location) in compiled.weights.iter().enumerate() {
                if let Some(live) = live.filter(|_| is_copied[variable]) {
                    let is_damaged = live.damaged.contains(&variable);
                    let from = if is_damaged { live.intact()? } else { &live.memory };
                    lineages[variable] = None;
                    editor.copy_from(from, location.range.range())?;
                }
            }
            slots.feed_all(editor, source)?;
            let (assign, layout) = (&compiled.assign, &engine.assign_layout);
            let assigned = match assign.kernels.is_empty() {
                true => Ok(()),
                false => editor.run_assign(assign, layout, assign_arena, &engine.constants),
            };
            // The checks are awaited last, so that a GPU is waited for once. Their error comes first.
            slots.check_refusals(editor, source).and(assigned)
        })?;
        for (variable, lineage) in live.iter().flat_map(|live| live.lineages.iter().enumerate()) {
            lineages[variable] = *lineage;
        }
        for feed in &source.bound.feeds {
            lineages[feed.variable] = Lineage::of(source, feed);
        }
        Ok(())
    }
}
