//! A bank holds one version of the weights. Runs read the live bank while a restore fills the other.

use super::lineage::Lineage;
use crate::checkpoint::{Stamp, WeightSource};
use crate::error::{Error, Result, ensure, error};
use crate::interrupt::time_left_for_pin;
use crate::memory::{
    BankId, Holder, MappedSides, Owner, Purpose, Region, SIDES, SwapCell, SwapReader,
};
use crate::runtime::engine::Engine;
use crate::runtime::follow::ServedWeights;
use crate::runtime::version::Version;
use crate::sync::lock;
use std::collections::BTreeSet;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(in crate::runtime) struct Bank {
    pub(in crate::runtime) memory: Region,
    pub(in crate::runtime) version: Version,
    /// The variables that a failing device may have left half written.
    pub(in crate::runtime) damaged: BTreeSet<usize>,
    /// The model has no initial weights, and awaits its first restore.
    pub(in crate::runtime) is_unfilled: bool,
    /// For each variable, which published tensor it holds, if that is known.
    pub(in crate::runtime) lineages: Vec<Option<Lineage>>,
    /// The engine whose layout the memory has. That is the model's own, except under an adapter.
    pub(in crate::runtime) engine: Arc<Engine>,
}

impl Bank {
    pub(in crate::runtime) fn empty(engine: &Arc<Engine>, owner: &Owner) -> Self {
        Self { lineages: vec![None; engine.compiled.weights.len()], ..Self::unused(engine, owner) }
    }

    fn unused(engine: &Arc<Engine>, owner: &Owner) -> Self {
        let (version, damaged, is_unfilled, lineages) = Default::default();
        Self {
            memory: engine.region(owner, Purpose::Weights),
            version,
            damaged,
            is_unfilled,
            lineages,
            engine: Arc::clone(engine),
        }
    }

    /// A bank that other processes can map by the descriptor.
    pub(in crate::runtime) fn shared(
        engine: &Arc<Engine>,
        owner: &Owner,
    ) -> Result<(Self, OwnedFd)> {
        let mut bank = Self::empty(engine, owner);
        let descriptor = bank.memory.make_shared(engine.compiled.bank_bytes.max(1))?;
        Ok((bank, descriptor))
    }

    #[inline]
    pub(in crate::runtime) fn has_layout_of(&self, engine: &Arc<Engine>) -> bool {
        Arc::ptr_eq(&self.engine, engine)
    }

    pub(in crate::runtime) fn trim(&mut self) {
        self.memory.trim();
        self.lineages.fill(None);
    }

    /// The bank's memory, unless it has no weights yet or a variable in it is damaged.
    #[inline]
    pub(in crate::runtime) fn intact(&self) -> Result<&Region> {
        ensure!(
            !self.is_unfilled,
            InvalidArgument,
            "the model was made without initial weights and has none yet; restore a checkpoint \
             first, or follow with `wait`"
        );
        ensure!(
            self.damaged.is_empty(),
            Device,
            "the device failed while the weights were written in place; restore them, or resume"
        );
        Ok(&self.memory)
    }
}

/// A shared bank that a restorer has lent to this process.
pub(in crate::runtime) struct Borrowed<'a> {
    pub(in crate::runtime) id: BankId,
    pub(in crate::runtime) memory: BorrowedFd<'a>,
    pub(in crate::runtime) lineages: Vec<Option<Lineage>>,
    pub(in crate::runtime) stamp: Stamp,
    pub(in crate::runtime) served: ServedWeights,
    /// The version whose very weights the bank holds, if it makes no new one.
    pub(in crate::runtime) same_as: Option<Version>,
}

/// The live bank, the standby bank, and room to map shared ones.
pub(in crate::runtime) struct Banks {
    pub(super) cell: Arc<SwapCell<Bank>>,
    mapped: MappedSides,
    /// Describes the live bank to callers that are not reading it.
    pub(super) served: Mutex<ServedWeights>,
    /// How long a restore waits for runs and pins to leave a bank.
    timeout: Duration,
    /// The id in the ledger of each side's block.
    blocks: [u64; SIDES],
}

impl Banks {
    pub(in crate::runtime) fn new(
        engine: &Arc<Engine>,
        owner: &Owner,
        live: Bank,
        timeout: Duration,
    ) -> Self {
        let served =
            Mutex::new(ServedWeights { version: live.version, ..ServedWeights::default() });
        let mut own = [live, Bank::empty(engine, owner)].into_iter();
        let sides = [(); SIDES].map(|()| own.next().unwrap_or_else(|| Bank::unused(engine, owner)));
        let blocks = sides.each_ref().map(|bank| bank.memory.id());
        Self {
            cell: Arc::new(SwapCell::new(sides)),
            mapped: MappedSides::default(),
            served,
            timeout,
            blocks,
        }
    }

    /// Lets the ledger say which session pins which block.
    pub(in crate::runtime) fn show_pins(&self, owner: &Owner) {
        let (cell, blocks) = (Arc::downgrade(&self.cell), self.blocks);
        owner.show_pins(move || {
            let pins = cell.upgrade().map_or_else(Vec::new, |cell| cell.pins());
            pins.into_iter().map(|(side, holder)| (blocks[side], holder)).collect()
        });
    }

    pub(in crate::runtime) fn reader(&self, holder: Holder) -> SwapReader<Bank> {
        self.cell.reader(holder)
    }

    pub(in crate::runtime) fn served(&self) -> ServedWeights {
        *lock(&self.served)
    }

    /// Gives back the memory of all banks but the live one, unless a session still uses it.
    pub(in crate::runtime) fn trim(&self) {
        self.mapped.clear((&self.cell, Duration::from_millis(10)), |_| false, Bank::trim);
    }

    /// Makes a shared bank the live one.
    pub(in crate::runtime) fn switch(
        &self,
        engine: &Arc<Engine>,
        borrowed: Borrowed<'_>,
    ) -> Result<Version> {
        const LONGEST_WAIT: Duration = Duration::from_millis(50);
        let Borrowed { id, memory, lineages, stamp, served: news, same_as } = borrowed;
        if same_as.is_some() && self.live_shared() == Some(id) {
            return Ok(self.served().version);
        }
        let map = |bank: &mut Bank| {
            bank.engine = Arc::clone(engine);
            bank.memory.borrow(memory, engine.compiled.bank_bytes.max(1))
        };
        let switched = self.mapped.switch((&self.cell, LONGEST_WAIT), id, map, |mut writer| {
            let ((live, standby), mut served) = (writer.sides(), lock(&self.served));
            match same_as {
                None => *served = ServedWeights { version: live.version.next(stamp), ..news },
                // Weights that were restored by hand stay until there is a new checkpoint.
                Some(version) if version != live.version => return live.version,
                Some(_) => {}
            }
            (standby.version, standby.lineages) = (served.version, lineages);
            writer.swap();
            served.version
        });
        switched.map_err(|holders| self.busy("each earlier version", &holders))?
    }

    pub(in crate::runtime) fn live_shared(&self) -> Option<BankId> {
        self.mapped.live(&self.cell)
    }

    pub(in crate::runtime) fn is_unread(&self, id: BankId) -> bool {
        self.mapped.is_unread(&self.cell, id)
    }

    /// Unmaps all shared banks but these and the live one. While that is shared, it also frees the
    /// model's own. Says whether no run has kept it from any of that.
    pub(in crate::runtime) fn keep_only(&self, wanted: &[BankId]) -> bool {
        let keeps_own = self.live_shared().is_none();
        let is_wanted = |id: Option<BankId>| id.map_or(keeps_own, |id| wanted.contains(&id));
        self.mapped.clear((&self.cell, Duration::ZERO), is_wanted, Bank::trim)
    }

    /// Frees the standby bank. There is no result while a reader exists.
    pub(in crate::runtime) fn into_live(self) -> Option<Bank> {
        Arc::into_inner(self.cell).map(SwapCell::into_live)
    }

    pub(super) fn time_left(&self) -> Duration {
        time_left_for_pin(self.timeout)
    }

    pub(super) fn busy(&self, bank: &str, holders: &[String]) -> Error {
        let (timeout, holders) = (self.timeout, holders.join(" and "));
        error!(
            Busy,
            "{bank} is still held by {holders}, and a restore waits up to {timeout:?}; unpin it"
        )
    }
}

pub(super) fn served_from(source: &WeightSource<'_>, version: Version) -> ServedWeights {
    ServedWeights {
        version,
        written: Some(source.written()),
        restore_time: Some(source.opened.elapsed()),
    }
}
