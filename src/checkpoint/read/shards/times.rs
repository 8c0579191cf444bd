//! Judging from their times whether shards are of one save.

use super::ShardHistory;
use crate::checkpoint::read::settle::QUIET;
use crate::checkpoint::store::Fingerprint;
use crate::checkpoint::store::timeline::{
    BACK_TO_BACK, COPY_GAP, IdleTime, WriteSpan, idle_times, is_even, is_slow_copy, since,
};
use std::time::{Duration, SystemTime};

/// The longest that a copier which takes the files out of order may be idle between two of them.
const IDLE_IN_COPY: Duration = Duration::from_millis(100);
/// The longest for a trainer that writes the shards in turn and then the index.
const IDLE_IN_SAVE: Duration = Duration::from_millis(500);
/// The longest for such a trainer if it pauses equally long between any two shards.
const IDLE_IN_STEADY_SAVE: Duration = Duration::from_secs(60);

pub(super) struct Evidence<'a> {
    pub(super) index: Fingerprint,
    /// The shards are in the order of their names.
    pub(super) shards: &'a [Fingerprint],
    pub(super) history: ShardHistory<'a>,
    /// The folder's other files, which a copier may have been busy with between two shards.
    pub(super) others: &'a [Fingerprint],
    pub(super) folder_born: Option<SystemTime>,
    /// The folder is named for one step, so no other save is expected in it.
    pub(super) has_own_folder: bool,
    pub(super) is_local: bool,
}

/// Why shards may be of several saves.
#[derive(Debug, PartialEq)]
pub(super) enum Doubt {
    /// The first of these has changed since the save that is served, and the second has not.
    PartlyChanged(usize, usize),
    /// The shards up to this one are newer than the index, and the rest are older.
    Torn(usize),
    /// Nothing was written for this long between two shards.
    Pause(Duration),
}

impl Evidence<'_> {
    /// Gives how long the files must have gone unchanged to count as one save.
    pub(super) fn judge(&self) -> Result<Duration, Doubt> {
        let has_all_changed = self.compare_with_served()?;
        let times: Vec<SystemTime> = self.shards.iter().map(Fingerprint::written).collect();
        if let Some(last_new) =
            self.torn_after(&times).filter(|&at| !self.is_fresh_copy(times[at + 1..].len()))
        {
            return Err(Doubt::Torn(last_new));
        }
        let is_index_last = times.iter().all(|&time| time <= self.index.written());
        let is_in_turn = is_index_last && times.is_sorted();
        let writing = self.idle(WriteSpan::of_writing);
        let arrival = if self.shards.iter().any(has_kept_its_time) {
            self.idle(WriteSpan::of_arrival)
        } else {
            Vec::new()
        };
        let is_one_arrival = longest(&arrival, |idle| idle.usual) <= BACK_TO_BACK;

        // A copy that was made in one go is as good as its source.
        let (pause, limit) = match is_in_turn && is_one_arrival {
            true => (longest(&writing, |idle| (idle.least + idle.usual) / 2), IDLE_IN_SAVE),
            false => (longest(&writing, |idle| idle.usual), IDLE_IN_COPY),
        };
        // S3 has no `touch`, so there a prefix of its own vouches for a save in any order.
        let is_one_save = match self.is_local {
            true => is_in_turn && (self.has_own_folder || has_all_changed),
            false => is_index_last && (self.has_own_folder || (has_all_changed && is_in_turn)),
        };
        let is_slow_save = is_one_save && is_one_arrival;
        let is_steady = match is_in_turn {
            true => is_even(&writing) && pause <= IDLE_IN_STEADY_SAVE,
            false => is_slow_copy(&writing),
        };
        if pause > limit && !is_slow_save && !is_steady {
            return Err(Doubt::Pause(pause));
        }
        // A mirror that meets a save under way brings the rest of it in its next pass.
        let has_met_save =
            self.shards.iter().any(|shard| since(self.index.written(), shard.changed) <= COPY_GAP);
        let late = longest(&arrival, |idle| idle.least);
        if late > COPY_GAP
            && !(has_all_changed || has_met_save || self.has_own_folder || is_even(&arrival))
        {
            return Err(Doubt::Pause(late));
        }
        Ok(match is_in_turn && pause <= BACK_TO_BACK && is_one_arrival {
            true if arrival.is_empty() => Duration::ZERO,
            true => COPY_GAP,
            false => QUIET,
        })
    }

    /// Says whether all have changed since the served save, or since the following began.
    fn compare_with_served(&self) -> Result<bool, Doubt> {
        let ShardHistory { served, watched_since } = self.history;
        if served.len() != self.shards.len() {
            return Ok(watched_since
                .is_some_and(|time| self.shards.iter().all(|shard| shard.written() > time)));
        }
        // `chmod` changes a fingerprint and no data. Within one second on S3, only the tag changes.
        let is_same = |(now, then): (&Fingerprint, &Fingerprint)| {
            (now.modified, now.length, now.born) == (then.modified, then.length, then.born)
                && (now == then || now.changed != then.changed)
        };
        let find =
            |same: bool| self.shards.iter().zip(served).position(|pair| is_same(pair) == same);
        match (find(false), find(true)) {
            (Some(changed), Some(same)) => Err(Doubt::PartlyChanged(changed, same)),
            (_, same) => Ok(same.is_none()),
        }
    }

    /// A trainer that has stopped in mid-save leaves its last shards, its index, and then its first
    /// shards. Gives the last of those.
    fn torn_after(&self, times: &[SystemTime]) -> Option<usize> {
        let last_new = times.windows(2).position(|pair| pair[0] > pair[1])?;
        let (new, old) = times.split_at(last_new + 1);
        old.iter().chain([&self.index.written()]).chain(new).is_sorted().then_some(last_new)
    }

    /// `cp -r` may hit on the order of a torn save. But it starts as it makes the folder, writes
    /// each file once, and goes straight on from the `old` last shards and the index to the first.
    fn is_fresh_copy(&self, old: usize) -> bool {
        let seam = (self.shards[self.shards.len() - old].written(), self.shards[0].written());
        let all = || self.shards.iter().chain(self.others).chain([&self.index]);
        let mut spans: Vec<WriteSpan> =
            all().filter(|file| file.written() <= seam.1).map(WriteSpan::of_writing).collect();
        spans.extend(self.folder_born.map(WriteSpan::instant));
        spans.sort_by_key(|span| (span.end, span.start()));
        let is_written_once =
            spans.windows(2).all(|pair| pair[1].start().is_some_and(|start| start >= pair[0].end));
        let is_prompt = |(idle, span): (&IdleTime, &WriteSpan)| {
            let is_at_an_edge =
                Some(span.end) == self.folder_born || span.end >= self.index.written();
            idle.usual <= if is_at_an_edge { BACK_TO_BACK } else { IDLE_IN_COPY }
        };
        self.folder_born.is_some_and(|born| born <= seam.0)
            && is_written_once
            && idle_times(&spans).iter().zip(&spans).all(is_prompt)
    }

    /// The longest idle time between each shard and the next, by the times that `span_of` picks.
    fn idle(&self, span_of: fn(&Fingerprint) -> WriteSpan) -> Vec<IdleTime> {
        let mut shards: Vec<WriteSpan> = self.shards.iter().map(span_of).collect();
        WriteSpan::align_starts(&mut shards);
        shards.sort_by_key(|span| span.end);
        let mut others: Vec<WriteSpan> = self.others.iter().map(span_of).collect();
        others.sort_by_key(|span| span.end);
        let longest_between = |pair: &[WriteSpan]| {
            let [first, last] =
                [0, 1].map(|at| others.partition_point(|other| other.end <= pair[at].end));
            let spans = [&pair[..1], &others[first..last], &pair[1..]].concat();
            idle_times(&spans)
                .into_iter()
                .max_by_key(|idle| (idle.usual, idle.most))
                .unwrap_or_default()
        };
        shards.windows(2).map(longest_between).collect()
    }
}

/// Whether it is a copy that has the time of its source.
fn has_kept_its_time(file: &Fingerprint) -> bool {
    let was_written_here = WriteSpan::of_writing(file).start().is_some();
    !was_written_here && since(file.written(), file.changed) > BACK_TO_BACK
}

fn longest(idle: &[IdleTime], estimate: impl Fn(&IdleTime) -> Duration) -> Duration {
    idle.iter().map(estimate).max().unwrap_or_default()
}
