//! Copies of a value: readers use the live one and never wait, while one writer fills another and
//! then swaps it in. A model uses two sides for its own banks, and the rest to map shared ones.
//!
//! Each reader has a mark of its own, on its own cache line, that says which side it is using. To
//! enter, it marks *all* sides, looks which is live, and narrows the mark to that. The writer
//! touches the standby side only after it has seen every mark clear of it. A reader whose mark the
//! writer saw clear looks at `live` later than the last swap (all three accesses are sequentially
//! consistent), so it finds the side that the writer leaves alone.
//!
//! None of this relies on x86's strong ordering. Each side's contents pass from the writer to the
//! readers through `live`, and back through the marks: every store to those releases, and every
//! load of them acquires. Only a store that must precede a later load needs more, and Arm keeps
//! that order for sequentially consistent accesses (`stlr`, then `ldar`).
//!
//! Where there is no room for a second copy, the writer pauses instead: it sets a flag beside
//! `live`, and waits until every mark is clear. A reader that finds the flag steps back, and waits
//! for the writer's turn to end.
//!
//! A forked child inherits pins that nobody in it may ever end. So a writer takes back a pin that
//! was last used before a fork, by one exchange, which fails while its reader is reading.
//!
//! `tests/swap` model-checks this file, so all that it synchronises with comes from `sync`.
#![allow(unsafe_code)]

use super::Holder;
use crate::sync::{AtomicU8, AtomicUsize, Mutex, MutexGuard, SPINS, lock, sleep, spin_loop};
use crate::sync::{fork_depth, gives_up_on_pin};
use std::cell::UnsafeCell;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::{Duration, Instant};

pub(crate) const SIDES: usize = 6;
/// A set of sides has a bit for each.
pub(crate) const OWN_SIDES: u8 = 0b11;
const NO_SIDE: u8 = 0;
const ALL_SIDES: u8 = (1 << SIDES) - 1;
/// This bit says that a mark lasts beyond one read.
const PINNED: u8 = 1 << SIDES;
/// This bit says that a pinned reader is reading.
const READING: u8 = PINNED << 1;

/// These bits of `live` hold the side's number, and the next ones say which readers have to wait.
const NUMBER: usize = 0b111;
const PINS_WAIT: usize = 0b1000;
const ALL_WAIT: usize = 0b1_0000;

#[repr(align(128))]
struct Mark {
    /// A bit for each side.
    sides: AtomicU8,
    holder: Holder,
    /// The depth of forks at which its pin was last used. The next store to `sides` publishes it.
    depth: AtomicUsize,
}

impl Mark {
    /// Whether it has any of these bits, once a pin from before a fork has been taken back.
    fn holds(&self, bits: u8) -> bool {
        let sides = self.sides.load(SeqCst);
        let is_inherited =
            || (sides ^ PINNED).is_power_of_two() && self.depth.load(Relaxed) != fork_depth();
        sides & bits != 0
            && !(is_inherited()
                && self.sides.compare_exchange(sides, NO_SIDE, SeqCst, SeqCst).is_ok())
    }
}

pub(crate) struct SwapCell<T> {
    sides: [UnsafeCell<T>; SIDES],
    live: AtomicUsize,
    marks: Mutex<Vec<Arc<Mark>>>,
    writer: Mutex<()>,
}

// SAFETY: as for `RwLock`: a side is either shared among readers or held by the one writer.
unsafe impl<T: Send + Sync> Sync for SwapCell<T> {}

impl<T> SwapCell<T> {
    /// The first side is live.
    pub(crate) fn new(sides: [T; SIDES]) -> Self {
        Self {
            sides: sides.map(UnsafeCell::new),
            live: AtomicUsize::new(0),
            marks: Mutex::default(),
            writer: Mutex::default(),
        }
    }

    pub(crate) fn into_live(self) -> T {
        let live = self.live_side();
        self.sides.into_iter().nth(live).expect("a side is live").into_inner()
    }

    pub(crate) fn live_side(&self) -> usize {
        self.live.load(SeqCst) & NUMBER
    }

    /// Registers a reader. `holder` is what a blocked writer reports.
    pub(crate) fn reader(self: &Arc<Self>, holder: Holder) -> SwapReader<T> {
        let mark =
            Arc::new(Mark { sides: AtomicU8::new(NO_SIDE), holder, depth: AtomicUsize::new(0) });
        lock(&self.marks).push(Arc::clone(&mark));
        SwapReader { cell: Arc::clone(self), mark, pinned: None }
    }

    /// Each pinned side, with the holder of the pin.
    pub(crate) fn pins(&self) -> Vec<(usize, Holder)> {
        let pin = |mark: &Arc<Mark>| {
            let side =
                (0..SIDES).find(|side| mark.sides.load(SeqCst) & !READING == 1 << side | PINNED)?;
            Some((side, mark.holder))
        };
        lock(&self.marks).iter().filter_map(pin).collect()
    }

    /// Takes one of these sides that is not live, once its readers have left. After `timeout`, names
    /// those that stay.
    pub(crate) fn writer(
        &self,
        among: u8,
        timeout: Duration,
    ) -> Result<StandbyGuard<'_, T>, Vec<String>> {
        let turn = lock(&self.writer);
        let live = self.live_side();
        let among = among & ALL_SIDES & !(1 << live);
        if among == NO_SIDE {
            return Err(Vec::new());
        }
        let sides = (0..SIDES).map(|side| 1 << side).filter(|side| among & side != 0);
        let standby = self.wait_for_marks(sides, timeout)?.trailing_zeros() as usize;
        Ok(StandbyGuard { cell: self, live, standby, _turn: turn })
    }

    /// Takes the live side from its readers. Plain reads go on for as long as a pin holds this up.
    pub(crate) fn pause(&self, timeout: Duration) -> Result<PauseGuard<'_, T>, Vec<String>> {
        let paused = PauseGuard { _turn: lock(&self.writer), cell: self };
        self.live.fetch_or(PINS_WAIT, SeqCst);
        self.wait_for_marks([PINNED].into_iter(), timeout)?;
        self.live.fetch_or(ALL_WAIT, SeqCst);
        self.wait_for_marks([ALL_SIDES].into_iter(), timeout)?;
        Ok(paused)
    }

    /// Waits until there is a choice of bits that no mark has any of, and gives that.
    fn wait_for_marks(
        &self,
        choices: impl Iterator<Item = u8> + Clone,
        timeout: Duration,
    ) -> Result<u8, Vec<String>> {
        let bits = choices.clone().fold(0, |all, choice| all | choice);
        let is_clear = |&choice: &u8| !lock(&self.marks).iter().any(|mark| mark.holds(choice));
        let holds = |mark: &&Arc<Mark>| mark.holds(bits);
        let is_pin = |mark: &Arc<Mark>| mark.holds(bits) && mark.holds(PINNED);
        let (mut tries, mut since) = (0u32, None);
        loop {
            if let Some(choice) = choices.clone().find(is_clear) {
                return Ok(choice);
            }
            tries = tries.saturating_add(1);
            if tries < SPINS {
                spin_loop();
                continue;
            }
            let waited = since.get_or_insert_with(Instant::now).elapsed();
            if waited >= timeout
                || (lock(&self.marks).iter().any(is_pin) && gives_up_on_pin(waited))
            {
                let marks = lock(&self.marks);
                let holders: Vec<String> =
                    marks.iter().filter(holds).map(|mark| mark.holder.to_string()).collect();
                if !holders.is_empty() {
                    return Err(holders);
                }
            }
            // The reader may have lost its core; sleeping gives it one.
            sleep((waited / 8).clamp(Duration::from_micros(10), Duration::from_millis(1)));
        }
    }
}

pub(crate) struct SwapReader<T> {
    cell: Arc<SwapCell<T>>,
    mark: Arc<Mark>,
    pinned: Option<usize>,
}

impl<T> SwapReader<T> {
    /// `kind` is 0, or has [`PINNED`].
    #[inline]
    fn enter(&self, kind: u8) -> usize {
        let barred_by = if kind & PINNED != 0 { PINS_WAIT } else { ALL_WAIT };
        loop {
            // With only `Release` and `Acquire`, the load could overtake the store.
            self.mark.sides.store(ALL_SIDES | kind, SeqCst);
            let live = self.cell.live.load(SeqCst);
            if live & barred_by == 0 {
                self.mark.sides.store(1 << (live & NUMBER) | kind, Release);
                return live & NUMBER;
            }
            self.step_back();
        }
    }

    #[cold]
    fn step_back(&self) {
        self.mark.sides.store(NO_SIDE, Release);
        drop(lock(&self.cell.writer));
    }

    /// Borrows the pinned side, or else the live one.
    #[inline]
    pub(crate) fn read(&mut self) -> ReadGuard<'_, T> {
        let (side, after) = match self.pinned {
            None => (self.enter(0), NO_SIDE),
            Some(side) => {
                let side = self.enter_pinned(side);
                (side, 1 << side | PINNED)
            }
        };
        // SAFETY: the mark keeps the writer off this side until the guard is dropped.
        let value = unsafe { &*self.cell.sides[side].get() };
        ReadGuard { value, mark: &self.mark.sides, after }
    }

    /// A pin that a writer has taken back moves to the live side.
    fn enter_pinned(&mut self, side: usize) -> usize {
        self.mark.depth.store(fork_depth(), Relaxed);
        match self.mark.sides.swap(1 << side | PINNED | READING, SeqCst) {
            NO_SIDE => *self.pinned.insert(self.enter(PINNED | READING)),
            _ => side,
        }
    }

    /// Keeps reading the side that is live now, whatever is swapped in.
    pub(crate) fn pin(&mut self) {
        self.mark.depth.store(fork_depth(), Relaxed);
        self.pinned = Some(self.enter(PINNED));
    }

    #[inline]
    pub(crate) fn is_pinned(&self) -> bool {
        self.pinned.is_some()
    }

    pub(crate) fn unpin(&mut self) {
        self.pinned = None;
        self.mark.sides.store(NO_SIDE, Release);
    }
}

impl<T> Drop for SwapReader<T> {
    fn drop(&mut self) {
        lock(&self.cell.marks).retain(|mark| !Arc::ptr_eq(mark, &self.mark));
    }
}

pub(crate) struct ReadGuard<'a, T> {
    value: &'a T,
    mark: &'a AtomicU8,
    /// What the mark is once the read has ended.
    after: u8,
}

impl<T> Deref for ReadGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> Drop for ReadGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // The release keeps this run's reads ahead of the writes of a writer that sees the mark.
        self.mark.store(self.after, Release);
    }
}

/// The right to change the standby side. Dropping it without a swap changes nothing for readers.
pub(crate) struct StandbyGuard<'a, T> {
    cell: &'a SwapCell<T>,
    live: usize,
    standby: usize,
    _turn: MutexGuard<'a, ()>,
}

impl<T> StandbyGuard<'_, T> {
    pub(crate) fn side(&self) -> usize {
        self.standby
    }

    /// The live side and the standby side.
    pub(crate) fn sides(&mut self) -> (&T, &mut T) {
        let sides = &self.cell.sides;
        // SAFETY: no reader is on the standby side and none can enter it before the swap; the live
        // side is only read; `_turn` keeps other writers out.
        unsafe { (&*sides[self.live].get(), &mut *sides[self.standby].get()) }
    }

    pub(crate) fn swap(self) {
        self.cell.live.store(self.standby, SeqCst);
    }
}

/// The right to change the live side. Readers go on when it is dropped.
pub(crate) struct PauseGuard<'a, T> {
    cell: &'a SwapCell<T>,
    _turn: MutexGuard<'a, ()>,
}

impl<T> PauseGuard<'_, T> {
    pub(crate) fn live(&mut self) -> &mut T {
        // SAFETY: every mark was seen clear after the flag was set, and no reader passes the flag.
        unsafe { &mut *self.cell.sides[self.cell.live_side()].get() }
    }
}

impl<T> Drop for PauseGuard<'_, T> {
    fn drop(&mut self) {
        self.cell.live.fetch_and(NUMBER, SeqCst);
    }
}
