//! A queue's cache of CUDA graphs, each of which replays one kind of run with a single call.
//!
//! A kind gets its graph the second time that it is seen, so shapes that never come back, as in
//! decoding, cost none. The least recently used kind makes room for a new one.
#![forbid(unsafe_code)]

use super::graph::GraphExec;

/// Two banks and a state's two buffers make four kinds of run for each shape.
const CAPACITY: usize = 32;

#[derive(Default)]
pub(super) struct GraphCache {
    entries: Vec<CachedRun>,
    /// The epochs of all memory but the bank. Every graph holds addresses in that memory.
    epochs: [u64; 3],
    /// The epochs of the last two banks. A model has no more, so any other has gone.
    banks: [u64; 2],
    clock: u64,
}

struct CachedRun {
    /// The sizes, and all else that decides the launches.
    key: Vec<i64>,
    bank: u64,
    /// This is 0 in an empty entry.
    last_used: u64,
    mode: RunMode,
}

/// How the next run of a kind is made.
pub(super) enum RunMode {
    /// Launch the kernels, which shows whether a graph can hold them.
    First,
    /// Build a graph, and replay it.
    Build,
    Replay(GraphExec),
    /// Launch the kernels, and never try a graph.
    Launch,
}

impl CachedRun {
    fn forget(&mut self) {
        (self.last_used, self.mode) = (0, RunMode::First);
    }
}

impl GraphCache {
    /// Allocates the keys once, so that runs allocate nothing.
    pub(super) fn reserve(&mut self, key_length: usize) {
        let empty = || CachedRun {
            key: Vec::with_capacity(key_length),
            bank: 0,
            last_used: 0,
            mode: RunMode::First,
        };
        self.entries.resize_with(CAPACITY, empty);
    }

    pub(super) fn clear(&mut self) {
        self.entries.iter_mut().for_each(CachedRun::forget);
    }

    /// Finds or makes the entry of a run. [`reserve`](Self::reserve) must have been called.
    pub(super) fn lookup(
        &mut self,
        key: impl Iterator<Item = i64> + Clone,
        bank: u64,
        epochs: [u64; 3],
    ) -> &mut RunMode {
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
        self.clock += 1;
        let is_same = |entry: &CachedRun| {
            entry.last_used > 0 && entry.bank == bank && key.clone().eq(entry.key.iter().copied())
        };
        if let Some(known) = self.entries.iter().position(is_same) {
            self.entries[known].last_used = self.clock;
            return &mut self.entries[known].mode;
        }
        let oldest =
            self.entries.iter_mut().min_by_key(|entry| entry.last_used).expect("there are slots");
        (oldest.bank, oldest.last_used, oldest.mode) = (bank, self.clock, RunMode::First);
        oldest.key.clear();
        oldest.key.extend(key);
        &mut oldest.mode
    }
}
