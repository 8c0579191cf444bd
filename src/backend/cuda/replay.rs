//! A queue's graphs, each of which replays one kind of run with a single call.
//!
//! A kind gets its graph the second time that it is seen, so shapes that never come back, as in
//! decoding, cost none. The least recently used kind makes room for a new one.
#![forbid(unsafe_code)]

use super::graph::Graph;

/// Two banks and a state's two places make four kinds of one shape.
const MOST_KINDS: usize = 32;

#[derive(Default)]
pub(super) struct Replays {
    kinds: Vec<Kind>,
    /// The epochs of all memory but the bank, which every graph has the addresses of.
    epochs: [u64; 3],
    /// The epochs of the last two banks. A model has no more, so any other has gone.
    banks: [u64; 2],
    clock: u64,
}

struct Kind {
    /// Sizes, and all else that decides the launches.
    key: Vec<i64>,
    bank: u64,
    /// 0 if the slot is empty.
    last_used: u64,
    way: Way,
}

/// How the next run of a kind is made.
pub(super) enum Way {
    /// By launches, which show whether a graph can hold it.
    First,
    /// By a graph that is built for it.
    Build,
    Replay(Graph),
    /// By launches, for good.
    Launch,
}

impl Kind {
    fn forget(&mut self) {
        (self.last_used, self.way) = (0, Way::First);
    }
}

impl Replays {
    /// Takes the memory for keys of this length, once.
    pub(super) fn reserve(&mut self, key_length: usize) {
        let empty =
            || Kind { key: Vec::with_capacity(key_length), bank: 0, last_used: 0, way: Way::First };
        self.kinds.resize_with(MOST_KINDS, empty);
    }

    pub(super) fn clear(&mut self) {
        self.kinds.iter_mut().for_each(Kind::forget);
    }

    /// Notes a run, and gives its kind's way. [`reserve`](Self::reserve) has been called.
    pub(super) fn sight(
        &mut self,
        key: impl Iterator<Item = i64> + Clone,
        bank: u64,
        epochs: [u64; 3],
    ) -> &mut Way {
        if std::mem::replace(&mut self.epochs, epochs) != epochs {
            self.clear();
        }
        if self.banks[0] != bank {
            self.banks = [bank, self.banks[0]];
            self.kinds
                .iter_mut()
                .filter(|kind| !self.banks.contains(&kind.bank))
                .for_each(Kind::forget);
        }
        self.clock += 1;
        let is_same = |kind: &Kind| {
            kind.last_used > 0 && kind.bank == bank && key.clone().eq(kind.key.iter().copied())
        };
        if let Some(known) = self.kinds.iter().position(is_same) {
            self.kinds[known].last_used = self.clock;
            return &mut self.kinds[known].way;
        }
        let oldest =
            self.kinds.iter_mut().min_by_key(|kind| kind.last_used).expect("there are slots");
        (oldest.bank, oldest.last_used, oldest.way) = (bank, self.clock, Way::First);
        oldest.key.clear();
        oldest.key.extend(key);
        &mut oldest.way
    }
}
