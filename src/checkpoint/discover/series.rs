//! The newest of a series: checkpoints whose names differ only in their numbers.
//!
//! Names give one order, and times another. Where they disagree, the idle time between the files
//! tells a copy, whose times mean nothing, from a trainer that has gone back.

use super::candidate::Candidate;
use super::context::Context;
use super::meaning::NETWORKS;
use super::names;
use crate::checkpoint::store::timeline::{AT_ONCE, HICCUP, Idle, PAUSE, Span};
use crate::checkpoint::store::timeline::{idle_times, is_slow_copy, median, since};
use std::time::Duration;

/// A local copy is typically idle for less than this between two files. Clocks tick at up to 4 ms.
const IDLE_IN_LOCAL_COPY: Duration = Duration::from_millis(5);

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

    fn idle(self) -> Vec<Idle> {
        idle_times(&Vec::from_iter(self.0.iter().map(|one| one.span)))
    }

    /// If writing took no time.
    fn typical_idle(self) -> Duration {
        median(self.idle().iter().map(|one| one.most))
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
        median(idle.iter().map(|one| one.usual)) < IDLE_IN_LOCAL_COPY
            && idle.iter().all(|one| one.usual <= HICCUP)
    }

    fn is_in_order_of_text(self) -> bool {
        self.0.is_sorted_by_key(|one| &one.name)
    }
}

/// A series whose highest name was not written last.
struct Disagreement<'s, 'a> {
    all: Timeline<'s, 'a>,
    /// The way of reading the names.
    way: usize,
    /// The position of the highest name.
    top: usize,
    context: &'s Context<'s>,
}

/// `members` are in the order of their times.
pub(super) fn newest<'a>(members: &[&'a Candidate], context: &Context<'_>) -> Newest<'a> {
    let all = Timeline(members);
    let top_by = |way: usize| {
        let higher = |top: usize, at: usize| {
            members[at].place.ranks[way].as_ref()?;
            Some(if key(members[at], way) > key(members[top], way) { at } else { top })
        };
        (0..members.len()).try_rfold(members.len() - 1, higher)
    };
    let (way, top) = match [top_by(0), top_by(1)] {
        [Some(one), Some(other)] if one != other => return by_times(all, context),
        [Some(top), _] => (0, top),
        [None, Some(top)] => (1, top),
        [None, None] => return by_times(all, context),
    };
    if members[top].place.is_published() {
        return Newest::settled(members[top]);
    }
    if let [.., before, last] = *members
        && are_slots(all)
        && last.place.series.split('_').any(|word| NETWORKS.contains(&word))
        && all.is_unbroken()
    {
        // `q1` and `q2`, saved together, are two networks and no two steps.
        return Newest::unsettled(last, before);
    }
    // In a ring the names prove nothing, so the times alone must.
    if are_slots(all) && members.iter().any(|one| one.is_rewritten) {
        let last = by_one_clock(all, context);
        if last.rival.is_some() {
            return last;
        }
    }
    let is_tied = |one: &&Candidate| key(one, way) == key(members[top], way);
    let tied: Vec<&Candidate> = members.iter().copied().filter(is_tied).collect();
    let by_names = among_equal_names(Timeline(&tied), context);
    if top == members.len() - 1 {
        return by_names;
    }
    Disagreement { all, way, top, context }.settle(by_names)
}

impl<'a> Disagreement<'_, 'a> {
    fn settle(&self, by_names: Newest<'a>) -> Newest<'a> {
        let Self { all, top, context, .. } = *self;
        let (highest, last, stretch) = (all.0[top], all.last(), all.last_stretch());
        let unsettled = Newest::unsettled(highest, last);
        let has_gone_back = self.descents(Timeline(&all.0[all.0.len() - 2..])) > 0;
        if has_arrived_after(highest, last, context) {
            return if self.is_from_clock_behind() { by_names } else { unsettled };
        }
        if is_ring(all) && (all.typical_idle() >= IDLE_IN_LOCAL_COPY || last.is_rewritten) {
            let has_gone_back = has_gone_back && all.typical_idle() < AT_ONCE;
            return Newest { has_gone_back, ..Newest::settled(last) };
        }
        // As logs are rotated: each is written over with the one below it, and the lowest is new.
        let is_overwritten = |one: &&Candidate| one.is_rewritten || one.span.is_overwritten();
        if are_slots(all)
            && self.descents(all) == all.0.len() - 1
            && all.0.iter().any(is_overwritten)
        {
            return Newest { has_gone_back, ..Newest::settled(last) };
        }
        let is_before_pause = stretch.0.len() < all.0.len() - top;
        match () {
            _ if is_before_pause
                && context.is_bridged(highest.span, last.span, Span::of_writing) =>
            {
                by_names
            }
            _ if is_before_pause && self.may_be_slow_or_partial_copy() => unsettled,
            _ if is_before_pause => Newest { has_gone_back, ..newest(stretch.0, context) },
            _ if self.is_copy(stretch) => by_names,
            _ if self.is_quick_restart() => Newest::settled(last),
            _ if context.is_bridged(highest.span, last.span, Span::of_writing)
                && !self.is_live(stretch) =>
            {
                by_names
            }
            _ => unsettled,
        }
    }

    /// The highest name came last, with an earlier time. So would the checkpoint of a run that was
    /// given up, if it is copied back; but a trainer's steps go on at their pace.
    fn is_from_clock_behind(&self) -> bool {
        let value = |one: &&Candidate| {
            one.place.ranks[self.way].as_ref()?.last().copied().map(f64::from_bits)
        };
        let mut values: Vec<f64> = self.all.0.iter().filter_map(value).collect();
        values.sort_by(f64::total_cmp);
        let strides: Vec<f64> = values.windows(2).map(|pair| pair[1] - pair[0]).collect();
        let is_dated = self.all.last().place.rank().len() > 2;
        strides.split_last().is_none_or(|(last, before)| {
            is_dated || before.is_empty() || before.iter().any(|stride| *last <= stride * 3.0)
        })
    }

    /// A copier's pauses are short and even, and a trainer does not save twice at once.
    fn may_be_slow_or_partial_copy(&self) -> bool {
        let (all, stretch) = (self.all, self.all.last_stretch());
        (is_slow_copy(&all.idle()) && (all.is_in_order_of_text() || self.is_shuffled(all)))
            || (stretch.0.len() > 1 && stretch.is_unbroken())
    }

    fn is_copy(&self, stretch: Timeline<'_, '_>) -> bool {
        // Without birth times, large files may only seem to follow each other without a break.
        let is_sure = || {
            stretch.duration() <= PAUSE
                || stretch.typical_idle() < AT_ONCE
                || stretch.is_in_order_of_text()
        };
        self.is_shuffled(stretch) || (stretch.is_unbroken() && is_sure())
    }

    /// Whether nothing but checkpoints can have filled the time, which a trainer's may do too.
    fn is_live(&self, stretch: Timeline<'_, '_>) -> bool {
        stretch.idle().iter().all(|idle| idle.usual <= HICCUP)
    }

    /// A trainer that saves too often to leave a pause has gone on from a lower step.
    fn is_quick_restart(&self) -> bool {
        let since_top = Timeline(&self.all.0[self.top..]);
        since_top.0.len() > 2
            && self.descents(since_top) == 1
            && since_top.duration() > PAUSE
            && !since_top.is_unbroken()
    }

    fn is_shuffled(&self, stretch: Timeline<'_, '_>) -> bool {
        self.descents(stretch) >= 2.max(stretch.0.len() / 4)
    }

    fn descents(&self, stretch: Timeline<'_, '_>) -> usize {
        stretch.0.windows(2).filter(|pair| key(pair[0], self.way) > key(pair[1], self.way)).count()
    }
}

fn key(one: &Candidate, way: usize) -> (Option<&[u64]>, u64) {
    (one.place.ranks[way].as_deref(), one.place.rerun)
}

/// For names that give no order.
fn by_times<'a>(all: Timeline<'_, 'a>, context: &Context<'_>) -> Newest<'a> {
    let stretch = all.last_stretch();
    match *stretch.0 {
        [.., before, last] if before.time() == last.time() || stretch.is_unbroken() => {
            Newest::unsettled(last, before)
        }
        _ => by_one_clock(all, context),
    }
}

/// The last, unless a writer whose clock is behind has come after it.
fn by_one_clock<'a>(all: Timeline<'_, 'a>, context: &Context<'_>) -> Newest<'a> {
    let rival = all.0.iter().copied().rfind(|one| has_arrived_after(one, all.last(), context));
    Newest { rival, ..Newest::settled(all.last()) }
}

/// They may be one save in several formats, several networks, or a run's repeat.
fn among_equal_names<'a>(tied: Timeline<'_, 'a>, context: &Context<'_>) -> Newest<'a> {
    let (stretch, last) = (tied.last_stretch(), tied.last());
    let is_same_save = |one: &Candidate| {
        names::stem(one.entry()) == names::stem(last.entry()) || names::is_usual_model(&one.name)
    };
    match stretch.0.iter().rfind(|one| !is_same_save(one)) {
        Some(_) if last.place.rank().is_empty() => by_times(tied, context),
        Some(other) => Newest::unsettled(last, other),
        None if stretch.0.len() > 1 && stretch.is_unbroken() => {
            let is_safetensors = |one: &&&Candidate| one.name.contains(".safetensors");
            Newest::settled(stretch.0.iter().rfind(is_safetensors).unwrap_or(&last))
        }
        None => by_one_clock(tied, context),
    }
}

/// Whether the names have bare numbers that count from 0 or 1.
fn are_slots(all: Timeline<'_, '_>) -> bool {
    let slots = || all.0.iter().map(|one| one.place.slot);
    let is_below = |end: u64| slots().rev().all(|slot| slot.is_some_and(|slot| slot < end));
    let count = all.0.len() as u64;
    is_below(count) || (is_below(count + 1) && slots().all(|slot| slot != Some(0)))
}

/// Whether they are slots that were written in turn, as in 1, 2, 0.
fn is_ring(all: Timeline<'_, '_>) -> bool {
    let slots = Vec::from_iter(all.0.iter().filter_map(|one| one.place.slot));
    let is_next =
        |pair: &[u64]| pair[1] == pair[0] + 1 || pair[1] + slots.len() as u64 == pair[0] + 1;
    are_slots(all) && slots.windows(2).all(is_next)
}

/// Whether `one` came to the store after `other`, and not as the next file of one copy.
pub(super) fn has_arrived_after(one: &Candidate, other: &Candidate, context: &Context<'_>) -> bool {
    let (own, theirs) = (one.arrival(), other.arrival());
    let was_written_here = since(other.span.end, theirs.end) <= AT_ONCE;
    let is_apart = || {
        own.idle_after(&theirs).usual > HICCUP && !context.is_bridged(theirs, own, Span::of_arrival)
    };
    one.fingerprint != other.fingerprint
        && one.linked_at.or(one.fingerprint.born).is_some_and(|born| born > theirs.end)
        && (was_written_here || is_apart())
}
