//! Filling a bank, which is all that a restore does: feed the slots, carry the other variables
//! forward, and run the assign program.

use super::bank::Bank;
use super::engine::{Engine, piece};
use crate::backend::{Editor, Queue};
use crate::checkpoint::{Bound, Buffers, Copies, Feed, ReadBytes, Stored};
use crate::checkpoint::{check_finite, convert_integers, widen};
use crate::device::Device;
use crate::error::{ErrorKind, Result, ensure};
use crate::memory::{Owner, Purpose, Region};
use crate::tensor::{Elements, TensorView};
use bytemuck::cast_slice_mut;

/// What restores work with. It belongs to a model, and not to the restoring thread, so that memory
/// does not grow with threads.
pub(super) struct Loader {
    queue: Box<dyn Queue>,
    buffers: Buffers,
    /// Room for a piece once it is converted.
    spare: Region,
    /// The assign program's.
    arena: Region,
    owner: Owner,
}

/// A checkpoint whose names are bound.
pub(super) struct Supply<'a> {
    pub(super) bound: &'a Bound,
    pub(super) bytes: &'a mut dyn ReadBytes,
}

/// A loader that has its memory.
pub(super) struct Loading<'a> {
    slots: Slots<'a>,
    queue: &'a mut dyn Queue,
    arena: &'a mut Region,
    owner: &'a Owner,
}

/// The variables' assign ops.
struct Slots<'a> {
    engine: &'a Engine,
    spare: &'a mut [f32],
}

/// What is done with each value on its way.
#[derive(Clone, Copy)]
struct Pass {
    checks: bool,
    writes: bool,
}

impl Loader {
    pub(super) fn new(engine: &Engine, owner: &Owner) -> Result<Self> {
        Ok(Self {
            queue: engine.queue(owner)?,
            buffers: Buffers::new(owner),
            spare: owner.host_region(Purpose::Staging),
            arena: engine.region(owner, Purpose::Staging),
            owner: owner.clone(),
        })
    }

    /// Takes its memory if need be, and gives the buffers through which to read a checkpoint.
    pub(super) fn open<'a>(
        &'a mut self,
        engine: &'a Engine,
    ) -> Result<(&'a mut Buffers, Loading<'a>)> {
        self.buffers.widen_window(engine.largest_piece)?;
        let floats = engine.largest_piece * size_of::<f32>();
        self.spare.grow_to(floats)?;
        let assign = &engine.compiled.assign;
        if !assign.kernels.is_empty() {
            self.arena
                .grow_to(engine.backend.sizing().arena_bytes(assign, &engine.assign_layout))?;
        }
        let slots = Slots { engine, spare: cast_slice_mut(&mut self.spare.bytes_mut()[..floats]) };
        Ok((
            &mut self.buffers,
            Loading { slots, queue: &mut *self.queue, arena: &mut self.arena, owner: &self.owner },
        ))
    }

    pub(super) fn trim(&mut self) {
        self.queue.trim();
        self.buffers.trim();
        self.spare.trim();
        self.arena.trim();
    }
}

impl Loading<'_> {
    /// Fills `bank` from the supply, and from `live` where that feeds no slot.
    pub(super) fn fill(&mut self, bank: &mut Bank, live: &Bank, supply: Supply<'_>) -> Result<()> {
        self.write(&mut bank.memory, Some(live), supply, true)
    }

    /// For a graph's own weights, which are what they are.
    pub(super) fn fill_unchecked(&mut self, bank: &mut Bank, supply: Supply<'_>) -> Result<()> {
        self.write(&mut bank.memory, None, supply, false)
    }

    /// Makes the checks of [`fill`](Self::fill) alone, and takes the memory for writing.
    pub(super) fn check(&mut self, supply: &mut Supply<'_>) -> Result<()> {
        let (piece_bytes, slots) = (size_of_val(self.slots.spare), &mut self.slots);
        self.queue.edit(self.arena, piece_bytes, &mut |editor| {
            slots.feed_all(editor, supply, Pass { checks: true, writes: false })
        })
    }

    /// Copies a checkpoint to the host and [checks](Self::check) it there, to be written over the
    /// live weights. The file itself cannot be trusted to stay as it was checked.
    pub(super) fn stage(&mut self, bound: &Bound, file: &mut dyn ReadBytes) -> Result<Copies> {
        let used = bound.feeds.iter().flat_map(|feed| {
            let compared = feed.tied.iter().filter(|&&other| !bound.are_twins(feed.tensor, other));
            [&feed.tensor].into_iter().chain(compared).copied()
        });
        let mut copies = Copies::new(self.owner.host_region(Purpose::Staging));
        copies.fill(&bound.tensors, used, file)?;
        self.check(&mut Supply { bound, bytes: &mut copies })?;
        Ok(copies)
    }

    /// Writes a supply that has been [checked](Self::check) over the live weights.
    pub(super) fn overwrite(&mut self, bank: &mut Bank, supply: Supply<'_>) -> Result<()> {
        let (engine, feeds) = (self.slots.engine, &supply.bound.feeds);
        let fed = || feeds.iter().map(|feed| feed.variable);
        if !bank.damaged.iter().all(|&damaged| fed().any(|variable| variable == damaged)) {
            bank.whole()?;
        }
        // Only running it shows whether the assign program takes the indices among the weights.
        let mut former = self.owner.host_region(Purpose::Staging);
        let saved =
            if engine.compiled.assign.may_refuse() { engine.compiled.bank_bytes } else { 0 };
        former.grow_to(saved)?;
        let former = &mut former.bytes_mut()[..saved];
        engine.backend.read(&bank.memory, 0, former)?;

        let Err(cause) = self.write(&mut bank.memory, None, supply, false) else {
            bank.damaged.clear();
            return Ok(());
        };
        let piece_bytes = size_of_val(self.slots.spare);
        let mut put_back = |editor: &mut dyn Editor| editor.write(0, Elements::Host(former));
        if cause.kind() != ErrorKind::InvalidInput
            || self.queue.edit(&mut bank.memory, piece_bytes, &mut put_back).is_err()
        {
            bank.damaged.extend(fed());
        }
        Err(cause)
    }

    fn write(
        &mut self,
        bank: &mut Region,
        live: Option<&Bank>,
        mut supply: Supply<'_>,
        checks: bool,
    ) -> Result<()> {
        let Self { slots, queue, arena, .. } = self;
        let (engine, compiled) = (slots.engine, &slots.engine.compiled);
        let mut is_fed = vec![false; compiled.homes.len()];
        supply.bound.feeds.iter().for_each(|feed| is_fed[feed.variable] = true);
        bank.grow_to(compiled.bank_bytes)?;
        queue.edit(bank, size_of_val(slots.spare), &mut |editor| {
            slots.feed_all(editor, &mut supply, Pass { checks, writes: true })?;
            for (variable, home) in compiled.homes.iter().enumerate() {
                if let Some(live) = live.filter(|_| !is_fed[variable]) {
                    let is_damaged = live.damaged.contains(&variable);
                    editor.carry(
                        if is_damaged { live.whole()? } else { &live.memory },
                        home.extent.range(),
                    )?;
                }
            }
            if compiled.assign.kernels.is_empty() {
                return Ok(());
            }
            editor.derive(&compiled.assign, &engine.assign_layout, arena, &engine.constants)
        })
    }
}

impl Slots<'_> {
    fn feed_all(
        &mut self,
        editor: &mut dyn Editor,
        supply: &mut Supply<'_>,
        pass: Pass,
    ) -> Result<()> {
        for feed in &supply.bound.feeds {
            let stored = &supply.bound.tensors[feed.tensor];
            match supply.bytes.view(feed.tensor).filter(|view| view.device() != Device::Cpu) {
                Some(view) => self.feed_resident(editor, feed, &stored.name, &view, pass)?,
                None => self.feed(editor, feed, stored, supply.bytes, pass)?,
            }
            if pass.checks {
                supply.bound.check_ties(feed, supply.bytes)?;
            }
        }
        Ok(())
    }

    fn feed(
        &mut self,
        editor: &mut dyn Editor,
        feed: &Feed,
        stored: &Stored,
        source: &mut dyn ReadBytes,
        Pass { checks, writes }: Pass,
    ) -> Result<()> {
        let (engine, float) = (self.engine, stored.dtype.as_float());
        let (home, wanted) =
            (&engine.compiled.homes[feed.variable], engine.variables.list[feed.variable].dtype);
        let piece =
            piece(home, engine.backend.sizing()).min(size_of_val(self.spare) / wanted.size());
        stored.stream(feed.tensor, source, piece.max(1), |first, bytes| {
            if let Some(dtype) = float {
                let values = widen(dtype, bytes, self.spare);
                if checks && !engine.backend.all_finite(values) {
                    stored.check_floats(first, bytes, values, feed.allow_infinite)?;
                }
                return if writes { editor.feed(home, first, values) } else { Ok(()) };
            }
            let bytes = convert_integers(stored, first, bytes, wanted, cast_slice_mut(self.spare))?;
            let start = home.extent.start + first * wanted.size();
            if writes { editor.write(start, Elements::Host(bytes)) } else { Ok(()) }
        })
    }

    /// A value that is on the GPU already never passes through the host.
    fn feed_resident(
        &self,
        editor: &mut dyn Editor,
        feed: &Feed,
        name: &str,
        view: &TensorView<'_>,
        Pass { checks, writes }: Pass,
    ) -> Result<()> {
        view.check_reachable(self.engine.backend.device(), format_args!("`{name}`"))?;
        let (home, is_float) =
            (&self.engine.compiled.homes[feed.variable], view.dtype().is_float());
        let wanted = self.engine.variables.list[feed.variable].dtype;
        ensure!(
            is_float || view.dtype() == wanted,
            Mismatch,
            "`{name}` is {view:?} where the model needs {wanted}; only integers on the host are converted"
        );
        if checks
            && is_float
            && let Some((position, value)) = editor.find_not_finite(view, feed.allow_infinite)?
        {
            check_finite(name, position, &[value], feed.allow_infinite)?;
        }
        match (writes, is_float) {
            (false, _) => Ok(()),
            (true, true) => editor.feed_resident(home, view),
            (true, false) => editor.write(home.extent.start, view.elements()),
        }
    }
}
