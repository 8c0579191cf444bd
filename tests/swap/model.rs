//! The bank swap itself, under every schedule with up to three preemptions and every stale value
//! that the memory model allows. `LOOM_MAX_PREEMPTIONS` asks for more.

#[path = "../../src/memory/loans.rs"]
mod loans;
#[path = "../../src/memory/mapped_sides.rs"]
mod mapped_sides;
mod sharing;
#[path = "../../src/memory/swap.rs"]
mod swap;
mod sync;

use loom::thread::{JoinHandle, spawn};
use std::sync::Arc;
use std::time::Duration;
use swap::{OWN_SIDES, SwapCell, SwapReader};
use sync::{FENCES, FORK_DEPTH, Fences};

type Holder = &'static str;
type Banks = Arc<SwapCell<Bank>>;

const FOR_EVER: Duration = Duration::MAX;

/// Holds a version. loom fails if a write is not ordered with every other access.
struct Bank(loom::cell::UnsafeCell<u32>);

// SAFETY: loom runs one thread at a time.
unsafe impl Sync for Bank {}

impl Bank {
    fn get(&self) -> u32 {
        // SAFETY: as for `Sync`.
        self.0.with(|version| unsafe { *version })
    }

    fn set(&mut self, next: u32) {
        // SAFETY: as for `Sync`.
        self.0.with_mut(|version| unsafe { *version = next });
    }
}

fn check(scenario: impl Fn() + Copy + Send + Sync + 'static) {
    for fences in [Fences::AfterStores, Fences::BeforeLoads] {
        FENCES.set(fences);
        let mut checker = loom::model::Builder::new();
        checker.preemption_bound.get_or_insert(3);
        checker.check(scenario);
    }
}

fn model(scenario: fn(Banks)) {
    check(move || {
        let bank = |side| Bank(if side == 0 { 0 } else { u32::MAX }.into());
        scenario(Arc::new(SwapCell::new(std::array::from_fn(bank))));
    });
}

fn reading(banks: &Banks, work: fn(&mut SwapReader<Bank>)) -> JoinHandle<()> {
    let mut reader = banks.reader("session");
    spawn(move || work(&mut reader))
}

fn twice_and_never_back(reader: &mut SwapReader<Bank>) {
    let first = reader.read().get();
    assert!((first..=3).contains(&reader.read().get()));
}

fn pinned_and_then_not(reader: &mut SwapReader<Bank>) {
    reader.pin();
    let first = reader.read().get();
    assert!(reader.is_pinned() && reader.read().get() == first);
    reader.unpin();
    assert!((first..=3).contains(&reader.read().get()));
}

fn restore(banks: &Banks, patience: Duration) -> Result<(), Vec<String>> {
    let mut writer = banks.writer(OWN_SIDES, patience)?;
    let (live, standby) = writer.sides();
    standby.set(live.get() + 1);
    writer.swap();
    Ok(())
}

fn overwrite(banks: &Banks, patience: Duration) -> Result<(), Vec<String>> {
    let mut paused = banks.pause(patience)?;
    let live = paused.live();
    live.set(live.get() + 1);
    Ok(())
}

fn assert_ends_at(banks: &Banks, other: JoinHandle<()>, version: u32) {
    other.join().unwrap();
    assert_eq!(banks.reader("last").read().get(), version);
}

#[test]
fn no_restore_writes_a_bank_that_a_run_reads() {
    model(|banks| {
        let session = reading(&banks, twice_and_never_back);
        (0..3).for_each(|_| restore(&banks, FOR_EVER).unwrap());
        assert_ends_at(&banks, session, 3);
    });
}

#[test]
fn a_pin_keeps_its_version_through_restores() {
    model(|banks| {
        let session = reading(&banks, pinned_and_then_not);
        (0..2).for_each(|_| restore(&banks, FOR_EVER).unwrap());
        assert_ends_at(&banks, session, 2);
    });
}

#[test]
fn a_pin_from_before_a_fork_is_taken_back_but_never_from_a_read() {
    fn scenario(banks: Banks, write: fn(&Banks, Duration) -> Result<(), Vec<String>>) {
        let [mut forgotten, mut used] = ["forgotten", "used"].map(|name| banks.reader(name));
        forgotten.pin();
        used.pin();
        FORK_DEPTH.set(FORK_DEPTH.get() + 1);
        let session = spawn(move || {
            assert!(used.read().get() <= 2);
            used.unpin();
        });
        (0..2).for_each(|_| write(&banks, FOR_EVER).unwrap());
        assert_ends_at(&banks, session, 2);
        assert_eq!(forgotten.read().get(), 2);
    }
    model(|banks| scenario(banks, restore));
    model(|banks| scenario(banks, overwrite));
}

#[test]
fn restores_take_turns_while_a_session_comes_and_goes() {
    model(|banks| {
        let [theirs, also] = [(); 2].map(|()| Arc::clone(&banks));
        let session = spawn(move || assert!(theirs.reader("late").read().get() <= 2));
        let other = spawn(move || restore(&also, FOR_EVER).unwrap());
        restore(&banks, FOR_EVER).unwrap();
        session.join().unwrap();
        assert_ends_at(&banks, other, 2);
    });
}

#[test]
fn a_refused_restore_shows_to_nobody() {
    model(|banks| {
        let session = reading(&banks, twice_and_never_back);
        restore(&banks, FOR_EVER).unwrap();
        banks.writer(OWN_SIDES, FOR_EVER).unwrap().sides().1.set(u32::MAX);
        assert_ends_at(&banks, session, 1);
    });
}

#[test]
fn writing_in_place_pauses_runs_and_waits_for_pins() {
    fn scenario(banks: Banks, work: fn(&mut SwapReader<Bank>)) {
        let session = reading(&banks, work);
        (0..2).for_each(|_| overwrite(&banks, FOR_EVER).unwrap());
        assert_ends_at(&banks, session, 2);
    }
    model(|banks| scenario(banks, twice_and_never_back));
    model(|banks| scenario(banks, pinned_and_then_not));
}

#[test]
fn a_pin_that_stays_is_named_and_runs_go_on() {
    model(|banks| {
        let mut pinned = banks.reader("pin");
        pinned.pin();
        restore(&banks, FOR_EVER).unwrap();
        let session = reading(&banks, |reader| assert_eq!(reader.read().get(), 1));
        for write in [restore, overwrite] {
            assert!(write(&banks, Duration::ZERO).unwrap_err().contains(&"pin".into()));
        }
        assert_eq!((banks.pins(), pinned.read().get()), (vec![(0, "pin")], 0));
        assert_ends_at(&banks, session, 1);
    });
}

#[test]
fn the_value_that_is_left_at_the_end_is_the_last_that_was_swapped_in() {
    model(|banks| {
        let reader = reading(&banks, twice_and_never_back);
        let mut writer = banks.writer(OWN_SIDES, FOR_EVER).unwrap();
        writer.sides().1.set(1);
        writer.swap();
        reader.join().unwrap();
        assert_eq!(Arc::into_inner(banks).unwrap().into_live().get(), 1);
    });
}
