//! Finds the newest of a series: checkpoints whose names differ only in their numbers.
//!
//! Names give one order, and times another. Where they disagree, the idle time between the files
//! tells a copy, whose times mean nothing, from a trainer that has gone back to an earlier step.

use super::candidate::Candidate;
use super::facts::FolderFacts;
use super::names;
use super::numbers::NETWORKS;
use crate::checkpoint::store::timeline::{BACK_TO_BACK, COPY_GAP, IdleTime, SAVE_GAP, WriteSpan};
use crate::checkpoint::store::timeline::{idle_times, is_slow_copy, median, since};
use std::time::Duration;

/// A local copy is typically idle for less than this between two files. Clocks tick at up to 4 ms.
const IDLE_IN_LOCAL_COPY: Duration = Duration::from_millis(5);

#[derive(Clone, Copy)]
pub(super) struct Newest<'a> {
    pub(super) candidate: &'a Candidate,
    /// Another checkpoint that may just as well be the newest, which makes the choice ambiguous.
    pub(super) rival: Option<&'a Candidate>,
    /// The name is lower than the one written before it, as also at the start of a copy.
    pub(super) has_gone_back: bool,
}

impl<'a> Newest<'a> {
    pub(super) fn certain(candidate: &'a Candidate) -> Self {
        Self { candidate, rival: None, has_gone_back: false }
    }

    pub(super) fn ambiguous(candidate: &'a Candidate, rival: &'a Candidate) -> Self {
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

    fn idle(self) -> Vec<IdleTime> {
        idle_times(&Vec::from_iter(self.0.iter().map(|one| one.span)))
    }

    /// The median idle time, supposing that writing took no time.
    fn typical_idle(self) -> Duration {
        median(self.idle().iter().map(|one| one.most))
    }

    pub(super) fn duration(self) -> Duration {
        since(self.0[0].span.end, self.last().span.end)
    }

    /// The checkpoints that were written since the last pause between saves.
    pub(super) fn last_burst(self) -> Self {
        let follows_pause =
            |at: &usize| self.0[*at].span.idle_after(&self.0[at - 1].span).least > SAVE_GAP;
        Self(&self.0[(1..self.0.len()).rfind(follows_pause).unwrap_or(0)..])
    }

    /// Whether each was written straight after the one before, as in one copy or one save.
    pub(super) fn is_unbroken(self) -> bool {
        let idle = self.idle();
        median(idle.iter().map(|one| one.usual)) < IDLE_IN_LOCAL_COPY
            && idle.iter().all(|one| one.usual <= COPY_GAP)
    }

    /// Whether the checkpoints alone leave no idle time, as those of a busy trainer may.
    fn is_never_idle(self) -> bool {
        self.idle().iter().all(|idle| idle.usual <= COPY_GAP)
    }

    fn is_in_alphabetical_order(self) -> bool {
        self.0.is_sorted_by_key(|one| &one.name)
    }
}

/// A series whose highest name was not written last.
struct Disagreement<'s, 'a> {
    all: Timeline<'s, 'a>,
    /// Which of the names' two sort keys is used.
    reading: usize,
    /// The position of the highest name.
    top: usize,
    facts: &'s FolderFacts<'s>,
}

/// `members` must be sorted by time.
pub(super) fn newest<'a>(members: &[&'a Candidate], facts: &FolderFacts<'_>) -> Newest<'a> {
    let all = Timeline(members);
    let highest_by = |reading: usize| {
        let higher = |top: usize, at: usize| {
            members[at].parsed.sort_keys[reading].as_ref()?;
            Some(if key(members[at], reading) > key(members[top], reading) { at } else { top })
        };
        (0..members.len()).try_rfold(members.len() - 1, higher)
    };
    let (reading, top) = match [highest_by(0), highest_by(1)] {
        [Some(one), Some(other)] if one != other => return by_times(all, facts),
        [Some(top), _] => (0, top),
        [None, Some(top)] => (1, top),
        [None, None] => return by_times(all, facts),
    };
    if members[top].parsed.is_published() {
        return Newest::certain(members[top]);
    }
    if let [.., before, last] = *members
        && are_slots(all)
        && last.parsed.series.split('_').any(|word| NETWORKS.contains(&word))
        && all.is_unbroken()
    {
        // `q1` and `q2`, saved together, are two networks and no two steps.
        return Newest::ambiguous(last, before);
    }
    // In a ring of reused names, such as `ckpt_0` to `ckpt_2`, only the times can decide.
    if are_slots(all) && members.iter().any(|one| one.is_rewritten) {
        let last = last_written(all, facts);
        if last.rival.is_some() {
            return last;
        }
    }
    let is_tied = |one: &&Candidate| key(one, reading) == key(members[top], reading);
    let tied: Vec<&Candidate> = members.iter().copied().filter(is_tied).collect();
    let by_names = among_equal_names(Timeline(&tied), facts);
    if top == members.len() - 1 {
        return by_names;
    }
    Disagreement { all, reading, top, facts }.resolve(by_names)
}

impl<'a> Disagreement<'_, 'a> {
    fn resolve(&self, by_names: Newest<'a>) -> Newest<'a> {
        let Self { all, top, facts, .. } = *self;
        let (highest, last, burst) = (all.0[top], all.last(), all.last_burst());
        let ambiguous = Newest::ambiguous(highest, last);
        let has_gone_back = self.descents(Timeline(&all.0[all.0.len() - 2..])) > 0;
        if has_arrived_after(highest, last, facts) {
            return if self.is_from_clock_behind() { by_names } else { ambiguous };
        }
        if is_ring(all) && (all.typical_idle() >= IDLE_IN_LOCAL_COPY || last.is_rewritten) {
            let has_gone_back = has_gone_back && all.typical_idle() < BACK_TO_BACK;
            return Newest { has_gone_back, ..Newest::certain(last) };
        }
        // As in log rotation, each file is overwritten by the one below, and the lowest is new.
        let is_overwritten = |one: &&Candidate| one.is_rewritten || one.span.is_overwritten();
        if are_slots(all)
            && self.descents(all) == all.0.len() - 1
            && all.0.iter().any(is_overwritten)
        {
            return Newest { has_gone_back, ..Newest::certain(last) };
        }
        let is_before_pause = burst.0.len() < all.0.len() - top;
        let is_filled = || facts.is_gap_filled(highest.span, last.span, WriteSpan::of_writing);
        match () {
            _ if is_before_pause && is_filled() => by_names,
            _ if is_before_pause && self.may_be_slow_or_partial_copy() => ambiguous,
            _ if is_before_pause => Newest { has_gone_back, ..newest(burst.0, facts) },
            _ if self.is_copy(burst) => by_names,
            _ if self.is_quick_restart() => Newest::certain(last),
            _ if is_filled() && !burst.is_never_idle() => by_names,
            _ => ambiguous,
        }
    }

    /// The highest name arrived last but has an earlier time. That is a writer's slow clock if the
    /// step goes on at the run's pace, and may otherwise be an abandoned run that was copied back.
    fn is_from_clock_behind(&self) -> bool {
        let value = |one: &&Candidate| {
            one.parsed.sort_keys[self.reading].as_ref()?.last().copied().map(f64::from_bits)
        };
        let mut values: Vec<f64> = self.all.0.iter().filter_map(value).collect();
        values.sort_by(f64::total_cmp);
        let strides: Vec<f64> = values.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let is_dated = self.all.last().sort_key().len() > 2;
        strides.split_last().is_none_or(|(last, before)| {
            is_dated || before.is_empty() || before.iter().any(|stride| *last <= stride * 3.0)
        })
    }

    /// A copier's pauses are short and even, and a trainer does not save twice at once.
    fn may_be_slow_or_partial_copy(&self) -> bool {
        let (all, burst) = (self.all, self.all.last_burst());
        (is_slow_copy(&all.idle()) && (all.is_in_alphabetical_order() || self.is_shuffled(all)))
            || (burst.0.len() > 1 && burst.is_unbroken())
    }

    fn is_copy(&self, burst: Timeline<'_, '_>) -> bool {
        // Without birth times, large files may only seem to follow each other without a break.
        let is_sure = || {
            burst.duration() <= SAVE_GAP
                || burst.typical_idle() < BACK_TO_BACK
                || burst.is_in_alphabetical_order()
        };
        self.is_shuffled(burst) || (burst.is_unbroken() && is_sure())
    }

    /// Whether a trainer that saves too often to leave a pause has restarted from a lower step.
    fn is_quick_restart(&self) -> bool {
        let since_top = Timeline(&self.all.0[self.top..]);
        since_top.0.len() > 2
            && self.descents(since_top) == 1
            && since_top.duration() > SAVE_GAP
            && !since_top.is_unbroken()
    }

    fn is_shuffled(&self, burst: Timeline<'_, '_>) -> bool {
        self.descents(burst) >= 2.max(burst.0.len() / 4)
    }

    /// How often a name is lower than the one that was written before it.
    fn descents(&self, burst: Timeline<'_, '_>) -> usize {
        let key = |at: usize| key(burst.0[at], self.reading);
        (1..burst.0.len()).filter(|&at| key(at - 1) > key(at)).count()
    }
}

fn key(one: &Candidate, reading: usize) -> (Option<&[u64]>, u64) {
    (one.parsed.sort_keys[reading].as_deref(), one.parsed.version_suffix)
}

/// Chooses among names that give no order.
fn by_times<'a>(all: Timeline<'_, 'a>, facts: &FolderFacts<'_>) -> Newest<'a> {
    let burst = all.last_burst();
    match *burst.0 {
        [.., before, last] if before.time() == last.time() || burst.is_unbroken() => {
            Newest::ambiguous(last, before)
        }
        _ => last_written(all, facts),
    }
}

/// The last written, which is ambiguous if another with an earlier time arrived after it.
fn last_written<'a>(all: Timeline<'_, 'a>, facts: &FolderFacts<'_>) -> Newest<'a> {
    let rival = all.0.iter().copied().rfind(|one| has_arrived_after(one, all.last(), facts));
    Newest { rival, ..Newest::certain(all.last()) }
}

/// Equal sort keys may be one save in several formats, several networks, or a repeated run.
fn among_equal_names<'a>(tied: Timeline<'_, 'a>, facts: &FolderFacts<'_>) -> Newest<'a> {
    let (burst, last) = (tied.last_burst(), tied.last());
    let is_same_save = |one: &Candidate| {
        names::stem(one.entry()) == names::stem(last.entry()) || names::is_standard_name(&one.name)
    };
    match burst.0.iter().rfind(|one| !is_same_save(one)) {
        Some(_) if last.sort_key().is_empty() => by_times(tied, facts),
        Some(other) => Newest::ambiguous(last, other),
        None if burst.0.len() > 1 && burst.is_unbroken() => {
            let is_safetensors = |one: &&&Candidate| one.name.contains(".safetensors");
            Newest::certain(burst.0.iter().rfind(is_safetensors).unwrap_or(&last))
        }
        None => last_written(tied, facts),
    }
}

/// Whether the names have unlabelled numbers that count from 0 or 1, as the slots of a ring do.
fn are_slots(all: Timeline<'_, '_>) -> bool {
    let slots = || all.0.iter().map(|one| one.parsed.slot);
    let is_below = |end: u64| slots().rev().all(|slot| slot.is_some_and(|slot| slot < end));
    let count = all.0.len() as u64;
    is_below(count) || (is_below(count + 1) && slots().all(|slot| slot != Some(0)))
}

/// Whether the names are slots that were written in rotation, as in 1, 2, 0.
fn is_ring(all: Timeline<'_, '_>) -> bool {
    let slots = Vec::from_iter(all.0.iter().filter_map(|one| one.parsed.slot));
    let is_next =
        |pair: &[u64]| pair[1] == pair[0] + 1 || pair[1] + slots.len() as u64 == pair[0] + 1;
    are_slots(all) && slots.windows(2).all(is_next)
}

/// Whether `one` came to the store after `other`, and not as the next file of one copy.
pub(super) fn has_arrived_after(
    one: &Candidate,
    other: &Candidate,
    facts: &FolderFacts<'_>,
) -> bool {
    let (own, theirs) = (one.arrival(), other.arrival());
    let was_written_here = since(other.span.end, theirs.end) <= BACK_TO_BACK;
    let is_apart = || {
        own.idle_after(&theirs).usual > COPY_GAP
            && !facts.is_gap_filled(theirs, own, WriteSpan::of_arrival)
    };
    one.fingerprint != other.fingerprint
        && one.linked_at.or(one.fingerprint.born).is_some_and(|born| born > theirs.end)
        && (was_written_here || is_apart())
}
