//! One run of the job, from its start until none of its processes is left.

use super::guard::Guard;
use super::{Event, Supervise};
use crate::error::Result;
use crate::memory::human_bytes;
use crate::monitor::processes::family::signal_name;
use crate::monitor::processes::procfs::Procfs;
use crate::monitor::processes::system::Signals;
use crate::monitor::processes::tree::{READING_SHARE, SHORTEST_INTERVAL, Tree};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// A job that passed the limit in one stride gets this long to save, unless it is far past.
const OVERRUN: Duration = Duration::from_secs(1);
/// Of one core, while unseen copies of shared pages could take the job to its limit.
const URGENT_READING_SHARE: f64 = 0.05;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cause {
    /// The job ended by itself.
    Own,
    Memory,
    /// This process got the signal.
    Interrupt(i32),
}

pub(super) struct Segment {
    pub(super) cause: Cause,
    pub(super) status: ExitStatus,
    /// Until it ended or was asked to.
    pub(super) lasted: Duration,
    pub(super) was_killed: bool,
    pub(super) peak_bytes: usize,
}

/// With `reaches_past_command`, the request goes to the largest process too.
pub(super) fn run(
    job: &Supervise,
    reaches_past_command: bool,
    (procfs, signals, guard): (&Procfs, &Signals, &Guard),
    mut each_sample: impl FnMut(),
    listen: &mut dyn FnMut(Event),
) -> Result<Segment> {
    let mut family = guard.start(job, procfs, signals)?;
    let (mut tree, started) = (Tree::new(procfs.clone()), Instant::now());
    let (mut ending, mut over_since) = (None::<(Cause, Instant)>, None::<Instant>);
    let (mut peak_bytes, mut is_killing, mut is_deaf) = (0, false, false);
    let mut main_orphan = None;
    loop {
        let heads = family.heads();
        if let Some(status) = family.status {
            let (cause, since) = *ending.get_or_insert((Cause::Own, Instant::now()));
            if heads.is_empty() {
                // One that cannot have heard the request did not end because of it.
                let has_finished = cause == Cause::Memory && is_deaf && status.success();
                let cause = if has_finished { Cause::Own } else { cause };
                return Ok(Segment {
                    cause,
                    status,
                    lasted: since - started,
                    was_killed: is_killing,
                    peak_bytes,
                });
            }
        }
        if tree.until_due().is_zero() {
            let is_urgent = tree.most_held_bytes() >= job.stop_bytes;
            tree.sample(&heads, if is_urgent { URGENT_READING_SHARE } else { READING_SHARE });
            each_sample();
            listen(Event::Sampled(tree.held_bytes()));
        }
        let held = tree.held_bytes();
        peak_bytes = peak_bytes.max(held);
        if ending.is_none() && held >= job.stop_bytes {
            ending = Some((Cause::Memory, Instant::now()));
            let largest = tree.members.iter().max_by_key(|(_, member)| member.share.held());
            let largest = largest.map(|(&id, _)| id).filter(|_| reaches_past_command);
            is_deaf = family.ignores(largest.unwrap_or(family.root), job.signal);
            family.ask(largest.as_slice(), job.signal);
            let (held, signal) = (human_bytes(held), signal_name(job.signal));
            listen(Event::Note(format!("the job holds {held}: asking it to stop, with {signal}")));
        }
        over_since = (held > job.limit_bytes).then(|| over_since.unwrap_or(Instant::now()));
        if let Some((cause, since)) = ending {
            // The job comes first, since it may still print to a `tee` as it saves.
            if main_orphan.is_none() && family.status.is_some() && cause != Cause::Own {
                main_orphan = family.largest_head(&heads, &tree);
            }
            let first = main_orphan.filter(|id| heads.contains(id));
            let asked = if first.is_some() { first.as_slice() } else { &heads };
            family.ask(asked, if cause == Cause::Own { libc::SIGTERM } else { job.signal });
            let is_far_over = held > job.limit_bytes.saturating_add(job.limit_bytes / 2);
            let fault = if is_far_over || over_since.is_some_and(|since| since.elapsed() >= OVERRUN)
            {
                Some(format!("it holds {}, which is over the limit", human_bytes(held)))
            } else if guard.is_gone() && family.are_deaf(&heads, job.signal) {
                Some("`supervise` was killed, and the job ignores the request to stop".into())
            } else {
                (since.elapsed() >= job.grace)
                    .then(|| format!("it has not stopped in {:?}", job.grace))
            };
            if let Some(fault) = fault.filter(|_| !is_killing) {
                listen(Event::Note(format!("killing the job: {fault}")));
                is_killing = true;
            }
        }
        if is_killing {
            family.kill(&heads);
        }
        let wait = if ending.is_some() {
            tree.until_due().min(SHORTEST_INTERVAL)
        } else {
            tree.until_due()
        };
        match (signals.wait(wait), ending) {
            (None, _) => {}
            (Some(signal), _) if !signal.asks_to_end() => family.pass_on(signal, &tree),
            (Some(signal), None) => {
                // Any other becomes the job's own request to save, at the next turn.
                if signal.is_from_keyboard {
                    family.pass_on(signal, &tree);
                }
                ending = Some((Cause::Interrupt(signal.number), Instant::now()));
                let note = match guard.is_gone() {
                    true => "`supervise` was killed; stopping its job",
                    false => "waiting for the job to stop; Ctrl-C kills it",
                };
                listen(Event::Note(note.into()));
            }
            // Tools such as `timeout` send one request twice, so only a person is taken to insist.
            (Some(signal), Some((Cause::Interrupt(_), since))) => {
                is_killing |= signal.is_from_keyboard || since.elapsed() > OVERRUN;
            }
            // It has been asked already, and a second signal could cut its checkpoint short.
            (Some(signal), Some((_, since))) => {
                ending = Some((Cause::Interrupt(signal.number), since))
            }
        }
    }
}
