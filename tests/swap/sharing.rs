//! Shared banks: the restorer's loans, a member's mapped sides and its swap, as they are in the
//! library. A lock stands for the sockets, whose delays can only put off a loan or its return.

use crate::loans::{BankId, Borrower, Loans, MOST_BANKS, Standby};
use crate::mapped_sides::MappedSides;
use crate::swap::{SwapCell, SwapReader};
use crate::sync::{Mutex, lock};
use crate::{Bank, FOR_EVER, check};
use loom::thread::{JoinHandle, spawn};
use std::sync::Arc;
use std::time::Duration;

type Mapping = Option<Arc<Bank>>;

#[derive(Default)]
struct Restorer(Mutex<(Loans, Vec<Arc<Bank>>)>);

impl Restorer {
    /// Says whether there was a bank for the version.
    fn restore(&self, version: u32) -> bool {
        let (id, bank) = {
            let (loans, banks) = &mut *lock(&self.0);
            loans.drop_surplus();
            // The third version stands for one of another layout, which needs a new bank.
            if let (Standby::Free(id), 3) = (loans.standby(), version) {
                loans.forget(id);
            }
            let id = match loans.standby() {
                Standby::Free(id) => id,
                Standby::Blocked => return false,
                Standby::Missing | Standby::Extra => {
                    banks.push(Arc::new(Bank(u32::MAX.into())));
                    loans.add(banks.len() as BankId);
                    banks.len() as BankId
                }
            };
            assert!(loans.ids().count() <= MOST_BANKS && loans.current() != Some(id));
            (id, Arc::clone(&banks[id as usize - 1]))
        };
        // SAFETY: loom runs one thread at a time, and fails if any read is not ordered with this.
        bank.0.with_mut(|held| unsafe { *held = version });
        lock(&self.0).0.make_current(id);
        true
    }

    fn banks_made(&self) -> usize {
        lock(&self.0).1.len()
    }
}

struct Member {
    restorer: Arc<Restorer>,
    borrower: Borrower,
    cell: Arc<SwapCell<Mapping>>,
    sides: MappedSides,
    loans: Vec<BankId>,
}

impl Member {
    fn join(restorer: &Arc<Restorer>, process: u32) -> Self {
        let (restorer, borrower) =
            (Arc::clone(restorer), Borrower { connection: process.into(), process });
        let cell = Arc::new(SwapCell::new(Default::default()));
        let mut member =
            Self { restorer, borrower, cell, sides: MappedSides::default(), loans: Vec::new() };
        member.follow();
        member
    }

    fn follow(&mut self) {
        self.switch();
        self.give_back();
    }

    fn switch(&mut self) {
        let (id, bank) = {
            let (loans, banks) = &mut *lock(&self.restorer.0);
            let id = loans.lend(self.borrower).unwrap();
            (id, Arc::clone(&banks[id as usize - 1]))
        };
        self.loans.push(id);
        let map = |side: &mut Mapping| {
            *side = Some(bank);
            Ok::<_, ()>(())
        };
        self.sides
            .switch((&self.cell, FOR_EVER), id, map, |writer| writer.swap())
            .unwrap()
            .unwrap();
    }

    fn give_back(&mut self) {
        for id in self.loans.extract_if(.., |id| self.sides.is_unread(&self.cell, *id)) {
            lock(&self.restorer.0).0.give_back(self.borrower, id, false);
        }
    }

    fn leave(self) {
        lock(&self.restorer.0).0.leave(self.borrower);
    }

    fn reading(&self, work: fn(&mut SwapReader<Mapping>)) -> JoinHandle<()> {
        let mut reader = self.cell.reader("session");
        spawn(move || work(&mut reader))
    }
}

fn version(reader: &mut SwapReader<Mapping>) -> u32 {
    reader.read().as_ref().unwrap().get()
}

fn twice_and_never_back(reader: &mut SwapReader<Mapping>) {
    let first = version(reader);
    assert!((first..=9).contains(&version(reader)));
}

fn group() -> (Arc<Restorer>, Member) {
    let restorer = Arc::new(Restorer::default());
    assert!(restorer.restore(1));
    let member = Member::join(&restorer, 1);
    (restorer, member)
}

#[test]
fn no_restore_writes_a_bank_that_another_process_reads() {
    check(|| {
        let (restorer, mut member) = group();
        let session = member.reading(twice_and_never_back);
        for next in 2..=4 {
            assert!(restorer.restore(next));
            member.follow();
        }
        session.join().unwrap();
        assert_eq!(version(&mut member.cell.reader("last")), 4);
    });
}

#[test]
fn a_member_may_borrow_at_any_moment_of_a_restore() {
    check(|| {
        let (restorer, mut member) = group();
        let follower = spawn(move || {
            let (mut reader, mut last) = (member.cell.reader("session"), 1);
            for _ in 0..2 {
                member.follow();
                let now = version(&mut reader);
                assert!((std::mem::replace(&mut last, now)..=4).contains(&now));
            }
        });
        (2..=4).for_each(|next| assert!(restorer.restore(next)));
        follower.join().unwrap();
    });
}

#[test]
fn a_bank_that_is_not_given_back_is_never_written_again() {
    // A follower that is closed leaves its model running, and a killed one may have forked.
    let ends: [fn(Member); 2] = [Member::leave, |member| {
        lock(&member.restorer.0).0.give_back(member.borrower, member.loans[0], true);
    }];
    for end in ends {
        check(move || {
            let (restorer, member) = group();
            let session = member.reading(|reader| assert_eq!(version(reader), 1));
            let ending = spawn(move || end(member));
            (2..=4).for_each(|next| assert!(restorer.restore(next)));
            [ending, session].into_iter().for_each(|thread| thread.join().unwrap());
        });
    }
}

#[test]
fn unmapping_takes_no_bank_from_a_run() {
    check(|| {
        let (restorer, mut member) = group();
        let session = member.reading(twice_and_never_back);
        assert!(restorer.restore(2));
        member.switch();
        member.sides.clear((&member.cell, Duration::ZERO), |id| id.is_none(), |side| *side = None);
        member.give_back();
        assert!(restorer.restore(3));
        session.join().unwrap();
        assert_eq!(member.sides.live(&member.cell), Some(2));
    });
}

#[test]
fn one_stopped_member_never_blocks_the_others_and_two_are_named() {
    for is_stopped_in_a_switch in [false, true] {
        check(move || {
            let (restorer, mut stopped) = group();
            let mut other = Member::join(&restorer, 2);
            for next in 2..=8 {
                assert!(restorer.restore(next));
                other.follow();
                if next == 2 && is_stopped_in_a_switch {
                    stopped.switch();
                }
            }
            assert_eq!(restorer.banks_made(), 3 + usize::from(is_stopped_in_a_switch));

            assert!(restorer.restore(9) && !restorer.restore(10));
            assert_eq!(lock(&restorer.0).0.stragglers(Duration::ZERO), [1, 2]);
            assert!(lock(&restorer.0).0.since_switch() < FOR_EVER);
            stopped.follow();
            assert!(restorer.restore(10));
        });
    }
}
