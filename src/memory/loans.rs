//! A restorer's record of its shared banks, and of the processes that it has lent each of them to.
//!
//! The rule is that a bank is written again only once every loan of it has been given back. A borrower
//! that leaves without doing so may still be reading, so its banks are retired: they are never written
//! again, and the system frees them when the last process unmaps them.
//!
//! Processes share no atomics. A loan and its return are messages on a socket, and the kernel's locks
//! order the sender's earlier accesses to the bank before the receiver's later ones, on any processor.
//!
//! `tests/swap` model-checks this file together with the swap.

use std::time::{Duration, Instant};

/// It is random, so that the banks of two restorers differ.
pub(crate) type BankId = u64;

/// The current bank, one to restore into, and one for a straggler.
const USUAL_MOST_BANKS: usize = 3;
/// A process that is stopped in the middle of a switch has two banks, and must not hold up the others.
pub(crate) const MOST_BANKS: usize = USUAL_MOST_BANKS + 1;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Borrower {
    pub(crate) connection: u64,
    pub(crate) process: u32,
}

#[derive(Default)]
pub(crate) struct Loans {
    /// The most recently written comes last.
    banks: Vec<Lendable>,
    current: Option<BankId>,
}

struct Lendable {
    id: BankId,
    /// It has an entry for each loan, so one borrower may come twice.
    borrowers: Vec<Borrower>,
    is_retired: bool,
    /// When it stopped being the current one.
    replaced_at: Instant,
}

/// Where the next version can go.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Standby {
    Free(BankId),
    /// There are not yet two banks.
    Missing,
    /// All banks are on loan, and there may be one more.
    Extra,
    Blocked,
}

impl Loans {
    pub(crate) fn ids(&self) -> impl Iterator<Item = BankId> {
        self.banks.iter().map(|bank| bank.id)
    }

    pub(crate) fn current(&self) -> Option<BankId> {
        self.current
    }

    pub(crate) fn add(&mut self, id: BankId) {
        let bank =
            Lendable { id, borrowers: Vec::new(), is_retired: false, replaced_at: Instant::now() };
        self.banks.insert(0, bank);
    }

    pub(crate) fn make_current(&mut self, id: BankId) {
        let former = self.current.replace(id);
        self.each(former, |bank| bank.replaced_at = Instant::now());
        self.banks.sort_by_key(|bank| bank.id == id);
    }

    /// Lends the current bank.
    pub(crate) fn lend(&mut self, borrower: Borrower) -> Option<BankId> {
        self.each(self.current, |bank| bank.borrowers.push(borrower));
        self.current
    }

    /// Ends one loan. With `may_be_read`, the borrower cannot promise that nobody reads the bank.
    pub(crate) fn give_back(&mut self, borrower: Borrower, id: BankId, may_be_read: bool) {
        self.each(Some(id), |bank| {
            if let Some(loan) = bank.borrowers.iter().position(|other| *other == borrower) {
                bank.borrowers.swap_remove(loan);
                bank.is_retired |= may_be_read;
            }
        });
    }

    pub(crate) fn leave(&mut self, borrower: Borrower) {
        for bank in &mut self.banks {
            bank.is_retired |= bank.borrowers.contains(&borrower);
            bank.borrowers.retain(|other| *other != borrower);
        }
    }

    /// Only the current bank is ever lent, so a free one stays free.
    pub(crate) fn standby(&mut self) -> Standby {
        let current = self.current;
        self.banks
            .retain(|it| !it.is_retired || !it.borrowers.is_empty() || Some(it.id) == current);
        let has_two = |borrower: &Borrower| {
            self.old().filter(|bank| bank.borrowers.contains(borrower)).count() > 1
        };
        let is_stuck = self.old().flat_map(|bank| &bank.borrowers).any(has_two);
        match (self.free().last(), self.banks.len()) {
            (Some(id), _) => Standby::Free(id),
            (None, 0 | 1) => Standby::Missing,
            (None, count) if count < USUAL_MOST_BANKS + usize::from(is_stuck) => Standby::Extra,
            _ => Standby::Blocked,
        }
    }

    /// Forgets a bank that [`standby`](Self::standby) has given as free.
    pub(crate) fn forget(&mut self, id: BankId) {
        self.banks.retain(|bank| bank.id != id);
    }

    /// Forgets all free banks but the one that [`standby`](Self::standby) gives.
    pub(crate) fn drop_surplus(&mut self) {
        if let Standby::Free(kept) = self.standby() {
            let surplus = Vec::from_iter(self.free().filter(|&id| id != kept));
            self.banks.retain(|bank| !surplus.contains(&bank.id));
        }
    }

    /// The processes that still have a bank this long after it was replaced.
    pub(crate) fn stragglers(&self, after: Duration) -> Vec<u32> {
        let late = self.old().filter(|bank| bank.replaced_at.elapsed() >= after);
        let mut processes = Vec::from_iter(late.flat_map(|it| &it.borrowers).map(|it| it.process));
        processes.sort_unstable();
        processes.dedup();
        processes
    }

    /// How long ago the current bank took the place of another.
    pub(crate) fn since_switch(&self) -> Duration {
        self.old().map(|bank| bank.replaced_at.elapsed()).min().unwrap_or(Duration::MAX)
    }

    fn old(&self) -> impl Iterator<Item = &Lendable> {
        self.banks.iter().filter(|bank| Some(bank.id) != self.current)
    }

    fn free(&self) -> impl Iterator<Item = BankId> {
        self.old().filter(|bank| bank.borrowers.is_empty() && !bank.is_retired).map(|bank| bank.id)
    }

    fn each(&mut self, id: Option<BankId>, change: impl FnMut(&mut Lendable)) {
        self.banks.iter_mut().filter(|bank| Some(bank.id) == id).for_each(change);
    }
}
