//! Which sides of a model's swap cell map which shared banks.
//!
//! A bank stays mapped after it has been given back, so that switching to it again costs nothing.
//! `tests/swap` model-checks this file together with the swap.

use super::loans::{BankId, MOST_BANKS};
use super::swap::{OWN_SIDES, SIDES, StandbyGuard, SwapCell};
use crate::sync::{Mutex, lock};
use std::time::Duration;

const _: () = assert!(SIDES == OWN_SIDES.count_ones() as usize + MOST_BANKS);

#[derive(Default)]
pub(crate) struct MappedSides(Mutex<[Option<BankId>; SIDES]>);

impl MappedSides {
    /// Takes a side for a bank, and lets `switch` swap it in. `map` is called first, unless the side
    /// maps that bank already. If every side is being read, this names the readers.
    pub(crate) fn switch<T, R, E>(
        &self,
        (cell, timeout): (&SwapCell<T>, Duration),
        id: BankId,
        map: impl FnOnce(&mut T) -> Result<(), E>,
        switch: impl FnOnce(StandbyGuard<'_, T>) -> R,
    ) -> Result<Result<R, E>, Vec<String>> {
        let mut ids = lock(&self.0);
        let mut guard = (cell.writer(sides_with(&ids, Some(id)), Duration::ZERO))
            .or_else(|_| cell.writer(sides_with(&ids, None) & !OWN_SIDES, Duration::ZERO))
            .or_else(|_| cell.writer(!OWN_SIDES, timeout))?;
        let side = guard.side();
        if ids[side].take() != Some(id)
            && let Err(cause) = map(guard.sides().1)
        {
            return Ok(Err(cause));
        }
        ids[side] = Some(id);
        Ok(Ok(switch(guard)))
    }

    /// Whether no run reads this bank, and none will until it is switched to again.
    pub(crate) fn is_unread<T>(&self, cell: &SwapCell<T>, id: BankId) -> bool {
        let ids = lock(&self.0);
        let mut sides = (0..SIDES).filter(|&side| ids[side] == Some(id));
        sides.all(|side| cell.writer(1 << side, Duration::ZERO).is_ok())
    }

    pub(crate) fn live<T>(&self, cell: &SwapCell<T>) -> Option<BankId> {
        lock(&self.0)[cell.live_side()]
    }

    /// Calls `empty` on each side that is not live, except for those whose bank `is_wanted` and not
    /// mapped twice. An own side has no id. Says whether none was left out because it is being read.
    pub(crate) fn clear<T>(
        &self,
        (cell, timeout): (&SwapCell<T>, Duration),
        is_wanted: impl Fn(Option<BankId>) -> bool,
        empty: impl Fn(&mut T),
    ) -> bool {
        let (mut ids, live, mut is_done) = (lock(&self.0), cell.live_side(), true);
        for side in (0..SIDES).filter(|&side| side != live) {
            let is_in_use = ids[side].is_some() || OWN_SIDES >> side & 1 == 1;
            let is_twice = ids[side].is_some() && ids[side] == ids[live];
            if is_in_use && (is_twice || !is_wanted(ids[side])) {
                match cell.writer(1 << side, timeout) {
                    Ok(mut guard) => {
                        empty(guard.sides().1);
                        ids[side] = None;
                    }
                    Err(_) => is_done = false,
                }
            }
        }
        is_done
    }
}

fn sides_with(ids: &[Option<BankId>; SIDES], id: Option<BankId>) -> u8 {
    ids.iter().rfold(0, |sides, &other| sides << 1 | u8::from(other == id))
}
