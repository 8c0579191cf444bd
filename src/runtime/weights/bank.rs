//! A bank holds one version of the weights. Runs read the live bank while a restore fills the other.

use crate::checkpoint::WeightSource;
use crate::error::{Error, Result, ensure, error};
use crate::interrupt::time_left_for_pin;
use crate::memory::{Holder, Owner, Purpose, Region, SwapCell, SwapReader};
use crate::runtime::engine::Engine;
use crate::runtime::follow::ServedWeights;
use crate::runtime::version::Version;
use crate::sync::lock;
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub(in crate::runtime) struct Bank {
    pub(in crate::runtime) memory: Region,
    pub(in crate::runtime) version: Version,
    /// The variables that a failing device may have left half written.
    pub(in crate::runtime) damaged: BTreeSet<usize>,
    /// The model has no initial weights, and awaits its first restore.
    pub(in crate::runtime) is_unfilled: bool,
}

impl Bank {
    pub(in crate::runtime) fn empty(engine: &Engine, owner: &Owner) -> Self {
        let memory = engine.region(owner, Purpose::Weights);
        Self { memory, version: Version::default(), damaged: BTreeSet::new(), is_unfilled: false }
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

/// The live bank and the standby bank.
pub(in crate::runtime) struct Banks {
    pub(super) cell: Arc<SwapCell<Bank>>,
    /// Describes the live bank to callers that are not reading it.
    pub(super) served: Mutex<ServedWeights>,
    /// How long a restore waits for runs and pins to leave a bank.
    timeout: Duration,
}

impl Banks {
    pub(in crate::runtime) fn new(live: Bank, standby: Bank, timeout: Duration) -> Self {
        let served =
            Mutex::new(ServedWeights { version: live.version, ..ServedWeights::default() });
        Self { cell: Arc::new(SwapCell::new(live, standby)), served, timeout }
    }

    /// Lets the ledger say which session pins which of the two `blocks`.
    pub(in crate::runtime) fn show_pins(&self, owner: &Owner, blocks: [u64; 2]) {
        let cell = Arc::downgrade(&self.cell);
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

    /// Gives back the standby bank's memory, unless a session still uses it.
    pub(in crate::runtime) fn trim(&self) {
        if let Ok(mut writer) = self.cell.writer(Duration::from_millis(10)) {
            writer.sides().1.memory.trim();
        }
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
