//! The record of which block holds how much, and who made it.

use super::watch_counters::WatchCounters;
use super::{HostPages, PageSource, Region, alarm, budget, growth, human_bytes};
use crate::device::Device;
use crate::sync::lock;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};

/// What a block of memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Purpose {
    /// One of a model's two banks of weights.
    Weights,
    /// The graph's constants, which snapshots share.
    Constants,
    /// The buffers through which a restore reads, checks and derives weights.
    Staging,
    /// A session's activations and outputs.
    Arena,
    /// What a session keeps between runs, and a language model's KV cache.
    State,
    /// The host's page-locked memory, through which data passes to and from a GPU.
    Transfer,
    /// The samples that a loader has read ahead, and the images that it is decoding.
    Samples,
}

impl fmt::Display for Purpose {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One line of a ledger.
#[derive(Clone, Debug, Eq)]
#[non_exhaustive]
pub struct Block {
    /// What the block is for.
    pub purpose: Purpose,
    /// Where it lies.
    pub device: Device,
    /// The bytes of memory behind it.
    pub committed_bytes: usize,
    /// What holds it.
    pub owner: Holder,
    /// The sessions that have pinned it, if it is a bank. They hold up the next restore into it.
    pub pinned_by: Vec<Holder>,
    /// Ids are unique in the process, and later blocks have higher ones.
    pub(super) id: u64,
    /// The model that its owner belongs to, or the owner itself.
    pub(super) root: Holder,
}

/// Two are equal if all that they show is, as are a model's two banks.
impl PartialEq for Block {
    fn eq(&self, other: &Self) -> bool {
        let shown =
            |block: &Self| (block.purpose, block.device, block.committed_bytes, block.owner);
        shown(self) == shown(other) && self.pinned_by == other.pinned_by
    }
}

/// A model, a session or the like.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub(super) id: u64,
    /// Such as `model`, `session` or `trainer`.
    pub kind: &'static str,
    /// The source line that made it.
    pub made_at: &'static Location<'static>,
    /// The line of the Python script that asked for it, which is shown in place of `made_at`.
    script_line: Option<&'static str>,
}

thread_local! {
    pub(crate) static SCRIPT_LINE: Cell<Option<&'static str>> = const { Cell::new(None) };
}

impl Holder {
    fn new(kind: &'static str, made_at: &'static Location<'static>) -> Self {
        Self { id: next_id(), kind, made_at, script_line: SCRIPT_LINE.get() }
    }

    pub(super) fn line(&self) -> String {
        self.script_line.map_or_else(|| self.made_at.to_string(), Into::into)
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} made at {}", self.kind, self.line())
    }
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { purpose, device, committed_bytes, owner, .. } = self;
        write!(f, "{:>10}  {purpose:<9}  {device}  {owner}", human_bytes(*committed_bytes))?;
        self.pinned_by.iter().try_for_each(|holder| write!(f, ", pinned by {holder}"))
    }
}

/// What all the models of this process hold on one GPU, beyond the driver's context.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuUsage {
    /// The sum of their blocks.
    pub live_bytes: usize,
    /// What is taken from the driver for those, in whole granules.
    pub reserved_bytes: usize,
    /// The highest that the reserved bytes have been.
    pub peak_bytes: usize,
    /// The most that may be reserved: the limit if one is set, else all that the GPU has.
    pub limit_bytes: usize,
}

impl fmt::Display for GpuUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [live, reserved, peak, limit] =
            [self.live_bytes, self.reserved_bytes, self.peak_bytes, self.limit_bytes]
                .map(human_bytes);
        write!(f, "{live} live, {reserved} reserved, {peak} at the peak, limit {limit}")
    }
}

/// A model's ledger at one moment, its sessions included.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// The sum over all blocks, on whichever device.
    pub committed_bytes: usize,
    /// The [shared banks](crate::FollowOptions::shared) that the model maps. They are blocks only in
    /// the process that restores them, so a sum of `committed_bytes` over processes counts them once.
    pub shared_bytes: usize,
    /// The highest that the sum has been.
    pub peak_bytes: usize,
    /// How often a block has grown. Warm runs and restores leave it unchanged.
    pub growths: u64,
    /// The blocks that hold memory, oldest first.
    pub blocks: Vec<Block>,
    /// The state of the model's GPU, if it is on one.
    pub gpu: Option<GpuUsage>,
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.blocks.iter().try_for_each(|block| writeln!(f, "{block}"))?;
        let (total, peak) = (human_bytes(self.committed_bytes), human_bytes(self.peak_bytes));
        write!(f, "{total:>10}  in all, {peak} at the peak")?;
        if self.shared_bytes > 0 {
            write!(f, "\n{:>10}  of shared banks mapped", human_bytes(self.shared_bytes))?;
        }
        self.gpu.iter().try_for_each(|gpu| write!(f, "\nthe GPU: {gpu}"))
    }
}

/// Gives each pinned block's id, with the holder of the pin.
type FindPins = Box<dyn Fn() -> Vec<(u64, Holder)> + Send + Sync>;

struct Ledger {
    root: Holder,
    totals: Mutex<Totals>,
    find_pins: OnceLock<FindPins>,
}

#[derive(Default)]
struct Totals {
    blocks: BTreeMap<u64, Block>,
    committed_bytes: usize,
    shared_bytes: usize,
    peak_bytes: usize,
    growths: u64,
}

/// Every ledger of the process, by the id of its root.
static LEDGERS: Mutex<BTreeMap<u64, Weak<Ledger>>> = Mutex::new(BTreeMap::new());

pub(super) fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Every block of the process that holds memory, ledger by ledger.
pub(super) fn all_blocks() -> Vec<Block> {
    let ledgers: Vec<_> = lock(&LEDGERS).values().filter_map(Weak::upgrade).collect();
    ledgers.iter().flat_map(|ledger| ledger.usage().blocks).collect()
}

impl Ledger {
    fn usage(&self) -> Usage {
        let pins = self.find_pins.get().map_or_else(Vec::new, |find| find());
        let with_pins = |block: &Block| {
            let own = pins.iter().filter(|pin| pin.0 == block.id);
            Block { pinned_by: own.map(|pin| pin.1).collect(), ..block.clone() }
        };
        let totals = lock(&self.totals);
        Usage {
            committed_bytes: totals.committed_bytes,
            shared_bytes: totals.shared_bytes,
            peak_bytes: totals.peak_bytes,
            growths: totals.growths,
            blocks: totals
                .blocks
                .values()
                .filter(|block| block.committed_bytes > 0)
                .map(with_pins)
                .collect(),
            gpu: None,
        }
    }
}

impl Drop for Ledger {
    fn drop(&mut self) {
        lock(&LEDGERS).remove(&self.root.id);
    }
}

/// A ledger, and the holder in whose name blocks are entered in it.
#[derive(Clone)]
pub(crate) struct Owner {
    ledger: Arc<Ledger>,
    pub(crate) holder: Holder,
}

impl Owner {
    /// Starts a ledger, with this owner as its root.
    pub(crate) fn new(kind: &'static str, line: &'static Location<'static>) -> Self {
        let holder = Holder::new(kind, line);
        let ledger =
            Arc::new(Ledger { root: holder, totals: Mutex::default(), find_pins: OnceLock::new() });
        lock(&LEDGERS).insert(holder.id, Arc::downgrade(&ledger));
        Self { ledger, holder }
    }

    /// Another owner in the same ledger.
    pub(crate) fn part(&self, kind: &'static str, line: &'static Location<'static>) -> Self {
        Self { ledger: Arc::clone(&self.ledger), holder: Holder::new(kind, line) }
    }

    /// `find` must not keep the blocks alive, since they keep the ledger alive.
    pub(crate) fn show_pins(&self, find: impl Fn() -> Vec<(u64, Holder)> + Send + Sync + 'static) {
        self.ledger.find_pins.get_or_init(|| Box::new(find));
    }

    /// Enters an empty region in the ledger.
    pub(crate) fn region(&self, purpose: Purpose, source: Arc<dyn PageSource>) -> Region {
        let (id, device, owner, root) = (next_id(), source.device(), self.holder, self.ledger.root);
        let block =
            Block { purpose, device, committed_bytes: 0, owner, pinned_by: Vec::new(), id, root };
        lock(&self.ledger.totals).blocks.insert(id, block);
        Region::new(source, Account { ledger: Arc::clone(&self.ledger), id, purpose })
    }

    pub(crate) fn host_region(&self, purpose: Purpose) -> Region {
        self.region(purpose, Arc::new(HostPages))
    }

    pub(crate) fn usage(&self) -> Usage {
        self.ledger.usage()
    }
}

/// One block's line in a ledger, struck out on drop.
pub(super) struct Account {
    ledger: Arc<Ledger>,
    pub(super) id: u64,
    pub(super) purpose: Purpose,
}

impl Account {
    pub(super) fn record_borrowed(&self, before: usize, now: usize) {
        let mut totals = lock(&self.ledger.totals);
        totals.shared_bytes = totals.shared_bytes - before + now;
    }

    pub(super) fn record(&self, bytes: usize) {
        let mut totals = lock(&self.ledger.totals);
        let Some(block) = totals.blocks.get_mut(&self.id) else { return };
        let (before, is_on_host) =
            (std::mem::replace(&mut block.committed_bytes, bytes), block.device == Device::Cpu);
        totals.committed_bytes = totals.committed_bytes - before + bytes;
        totals.peak_bytes = totals.peak_bytes.max(totals.committed_bytes);
        totals.growths += u64::from(bytes > before);
        drop(totals);
        if is_on_host {
            budget::record(before, bytes);
        }
        alarm::record(before, bytes);
        growth::record(before, bytes);
        WatchCounters::update(|counters| {
            let sum = if is_on_host { &mut counters.host_bytes } else { &mut counters.gpu_bytes };
            *sum = sum.wrapping_add(bytes.wrapping_sub(before) as u64);
        });
    }
}

impl Drop for Account {
    /// The region has been trimmed by now, so the sums stay as they are.
    fn drop(&mut self) {
        lock(&self.ledger.totals).blocks.remove(&self.id);
    }
}
