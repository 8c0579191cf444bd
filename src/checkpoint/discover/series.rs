//! The newest of a series: checkpoints whose names differ only in their numbers.
//!
//! Names give one order, and times another. Where they disagree, the idle time between the files
//! tells a copy, whose times mean nothing, from a trainer that has gone back.

use super::candidate::Candidate;
use super::names;
use crate::checkpoint::store::timeline::{AT_ONCE, HICCUP, Idle, PAUSE, Span};
use crate::checkpoint::store::timeline::{idle_times, is_slow_copy, median, since};
use std::time::Duration;

/// A local copy is typically idle for less than this between two files. Clocks tick at up to 4 ms.
const IDLE_IN_COPY: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub(super) struct Newest<'a> {
    pub(super) candidate: &'a Candidate,
    /// One that may just as well be the newest.
    pub(super) rival: Option<&'a Candidate>,
    /// Its name is lower than the one before, which is also how a copy over the folder begins.
    pub(super) has_gone_back: bool,
}

impl<'a> Newest<'a> {
    pub(super) fn settled(candidate: &'a Candidate) -> Self {
        Self { candidate, rival: None, has_gone_back: false }
    }

    pub(super) fn unsettled(candidate: &'a Candidate, rival: &'a Candidate) -> Self {
        Self { candidate, rival: Some(rival), has_gone_back: false }
    }
}

/// Checkpoints in the order in which they were written. There is at least one.
#[derive(Clone, Copy)]
pub(super) struct Timeline<'s, 'a>(pub(super) &'s [&'a Candidate]);

impl<'a> Timeline<'_, 'a> {
    pub(super) fn last(self) -> &'a Candidate {
        self.0[self.0.len() - 1]
    }

    pub(super) fn idle(self) -> Vec<Idle> {
        idle_times(&Vec::from_iter(self.0.iter().map(|one| one.span)))
    }

    pub(super) fn duration(self) -> Duration {
        since(self.0[0].span.end, self.last().span.end)
    }

    /// What was written since the last pause.
    pub(super) fn last_stretch(self) -> Self {
        let follows_pause =
            |at: &usize| self.0[*at].span.idle_after(&self.0[at - 1].span).least > PAUSE;
        Self(&self.0[(1..self.0.len()).rfind(follows_pause).unwrap_or(0)..])
    }

    /// Whether each was written straight after the one before, as in one copy or one save.
    pub(super) fn is_unbroken(self) -> bool {
        let idle = self.idle();
        median(idle.iter().map(|one| one.usual)) < IDLE_IN_COPY
            && idle.iter().all(|one| one.usual <= HICCUP)
    }

    fn is_in_order_of_text(self) -> bool {
        self.0.is_sorted_by_key(|one| &one.name)
    }
}

/// `members` are in the order of their times.
pub(super) fn newest<'a>(members: &[&'a Candidate]) -> Newest<'a> {
    let all = Timeline(members);
    let top_by = |way: usize| {
        let higher = |top: usize, at: usize| {
            members[at].place.ranks[way].as_ref()?;
            Some(if key(members[at], way) > key(members[top], way) { at } else { top })
        };
        (0..members.len()).try_rfold(members.len() - 1, higher)
    };
    let (way, top) = match [top_by(0), top_by(1)] {
        [Some(one), Some(other)] if one != other => return by_times(all),
        [Some(top), _] => (0, top),
        [None, Some(top)] => (1, top),
        [None, None] => return by_times(all),
    };
    if members[top].place.is_published() {
        return Newest::settled(members[top]);
    }
    let is_level = |one: &&Candidate| key(one, way) == key(members[top], way);
    let level: Vec<&Candidate> = members.iter().copied().filter(is_level).collect();
    let by_names = among_level(Timeline(&level));
    // In a ring the names prove nothing, so the times alone must.
    if all.last().place.slot.is_some()
        && members.iter().any(|one| one.is_rewritten)
        && are_slots(all)
        && by_one_clock(all).rival.is_some()
    {
        return by_one_clock(all);
    }
    if top == members.len() - 1 || has_arrived_after(members[top], all.last()) {
        return by_names;
    }

    let descents = |stretch: Timeline| {
        stretch.0.windows(2).filter(|pair| key(pair[0], way) > key(pair[1], way)).count()
    };
    let is_shuffled = |stretch: Timeline| descents(stretch) >= 2.max(stretch.0.len() / 4);
    let has_gone_back = descents(Timeline(&members[members.len() - 2..])) > 0;
    let (unsettled, stretch, idle) =
        (Newest::unsettled(members[top], all.last()), all.last_stretch(), all.idle());
    let typical = median(idle.iter().map(|one| one.most));
    if is_ring(all) && (typical >= IDLE_IN_COPY || all.last().is_rewritten) {
        return Newest {
            has_gone_back: has_gone_back && typical < AT_ONCE,
            ..Newest::settled(all.last())
        };
    }
    if stretch.0.len() < members.len() - top {
        // The highest name was written before a pause.
        let may_be_slow_copy =
            is_slow_copy(&idle) && (all.is_in_order_of_text() || is_shuffled(all));
        return match may_be_slow_copy || (stretch.0.len() > 1 && stretch.is_unbroken()) {
            true => unsettled,
            false => Newest { has_gone_back, ..newest(stretch.0) },
        };
    }

    let since_top = Timeline(&members[top..]);
    // Without birth times, large files may only seem to follow each other without a break.
    let is_surely_unbroken = stretch.duration() <= PAUSE
        || median(stretch.idle().iter().map(|one| one.most)) < AT_ONCE
        || stretch.is_in_order_of_text();
    if is_shuffled(stretch) || (stretch.is_unbroken() && is_surely_unbroken) {
        return by_names;
    }
    // A trainer that saves too often to leave a pause has gone on from a lower step.
    let has_gone_on =
        since_top.0.len() > 2 && descents(since_top) == 1 && since_top.duration() > PAUSE;
    if has_gone_on && !since_top.is_unbroken() { Newest::settled(all.last()) } else { unsettled }
}

fn key(one: &Candidate, way: usize) -> (Option<&[u64]>, u64) {
    (one.place.ranks[way].as_deref(), one.place.rerun)
}

/// For names that give no order.
fn by_times<'a>(all: Timeline<'_, 'a>) -> Newest<'a> {
    let stretch = all.last_stretch();
    match *stretch.0 {
        [.., before, last] if before.time() == last.time() => Newest::unsettled(last, before),
        [.., before, last] if stretch.is_unbroken() => Newest::unsettled(last, before),
        _ => by_one_clock(all),
    }
}

/// The last, unless a writer whose clock is behind has come after it.
fn by_one_clock<'a>(all: Timeline<'_, 'a>) -> Newest<'a> {
    let rival = all.0.iter().copied().rfind(|one| has_arrived_after(one, all.last()));
    Newest { rival, ..Newest::settled(all.last()) }
}

/// For names with equal numbers: one save in several formats, several networks, or a run's repeat.
fn among_level<'a>(level: Timeline<'_, 'a>) -> Newest<'a> {
    let (stretch, last) = (level.last_stretch(), level.last());
    let is_same_save = |one: &Candidate| {
        names::stem(&one.name) == names::stem(&last.name) || names::is_usual_model(&one.name)
    };
    match stretch.0.iter().rfind(|one| !is_same_save(one)) {
        Some(_) if last.place.rank().is_empty() => by_times(level),
        Some(other) => Newest::unsettled(last, other),
        None if stretch.0.len() > 1 && stretch.is_unbroken() => {
            let is_safetensors = |one: &&&Candidate| one.name.contains(".safetensors");
            Newest::settled(stretch.0.iter().rfind(is_safetensors).unwrap_or(&last))
        }
        None => by_one_clock(level),
    }
}

/// Whether the names have bare numbers that count from 0 or 1.
fn are_slots(all: Timeline<'_, '_>) -> bool {
    let slots = || all.0.iter().map(|one| one.place.slot);
    let first = slots().min().flatten().filter(|&first| first <= 1);
    first.is_some_and(|first| slots().flatten().all(|slot| slot - first < all.0.len() as u64))
}

/// Whether they are slots that were written in turn, as in 1, 2, 0.
fn is_ring(all: Timeline<'_, '_>) -> bool {
    let slots = Vec::from_iter(all.0.iter().filter_map(|one| one.place.slot));
    let is_next =
        |pair: &[u64]| pair[1] == pair[0] + 1 || pair[1] + slots.len() as u64 == pair[0] + 1;
    are_slots(all) && slots.windows(2).all(is_next)
}

/// Whether `one` came to the store after `other`, although its own time is the earlier: its
/// writer's clock is behind.
pub(super) fn has_arrived_after(one: &Candidate, other: &Candidate) -> bool {
    let (own, theirs) = (&one.fingerprint, &other.fingerprint);
    let was_written_here = since(theirs.written(), theirs.changed) <= AT_ONCE;
    let idle = Span::of_arrival(own).idle_after(&Span::of_arrival(theirs)).usual;
    own.born.is_some_and(|born| born > theirs.changed) && (was_written_here || idle > HICCUP)
}
