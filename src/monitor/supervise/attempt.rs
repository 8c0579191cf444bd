//! One run of the job, from its start until none of its processes is left.

use super::guard::GuardProcess;
use super::{SuperviseEvent, Supervisor};
use crate::error::Result;
use crate::memory::human_bytes;
use crate::monitor::processes::children::signal_name;
use crate::monitor::processes::tree::{MIN_INTERVAL, PSS_CPU_BUDGET, ProcessTree};
use std::process::ExitStatus;
use std::time::{Duration, Instant};

/// A job that jumped over the limit in one sample gets this long to save, unless it is far over.
const OVERRUN_GRACE: Duration = Duration::from_secs(1);
/// The budget while unseen copies of shared pages could take the job to its limit.
const URGENT_PSS_CPU_BUDGET: f64 = 0.05;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum StopReason {
    /// The job ended by itself.
    Exited,
    Memory,
    /// This process got the signal.
    Interrupt(i32),
}

pub(super) struct AttemptResult {
    pub(super) reason: StopReason,
    pub(super) status: ExitStatus,
    /// The time until it ended or was asked to stop.
    pub(super) uptime: Duration,
    pub(super) was_killed: bool,
    pub(super) peak_bytes: usize,
}

/// With `signals_largest`, the request goes to the largest process too.
pub(super) fn run(
    supervisor: &mut Supervisor,
    guard: &GuardProcess,
    signals_largest: bool,
    mut each_sample: impl FnMut(),
) -> Result<AttemptResult> {
    let (job, mut children) = (supervisor.job, guard.start_job(supervisor)?);
    let (mut tree, started) = (ProcessTree::new(supervisor.procfs.clone()), Instant::now());
    // Why the job is ending and since when, once it has ended or been asked to.
    let mut ending: Option<(StopReason, Instant)> = None;
    let mut over_since: Option<Instant> = None;
    let (mut peak_bytes, mut is_killing, mut ignores_request) = (0, false, false);
    let mut main_orphan = None;
    loop {
        let child_ids = children.reap_and_list();
        if let Some(status) = children.status {
            let (reason, since) = *ending.get_or_insert((StopReason::Exited, Instant::now()));
            if child_ids.is_empty() {
                // A job that ignores the signal did not end because of it.
                let has_finished =
                    reason == StopReason::Memory && ignores_request && status.success();
                let reason = if has_finished { StopReason::Exited } else { reason };
                let (uptime, was_killed) = (since - started, is_killing);
                return Ok(AttemptResult { reason, status, uptime, was_killed, peak_bytes });
            }
        }
        if tree.until_due().is_zero() {
            let is_urgent = tree.held_bytes_if_unshared() >= job.stop_bytes;
            tree.sample(&child_ids, if is_urgent { URGENT_PSS_CPU_BUDGET } else { PSS_CPU_BUDGET });
            each_sample();
            (supervisor.on_event)(SuperviseEvent::Sampled(tree.held_bytes()));
        }
        let held = tree.held_bytes();
        peak_bytes = peak_bytes.max(held);
        if ending.is_none() && held >= job.stop_bytes {
            ending = Some((StopReason::Memory, Instant::now()));
            let largest = tree.largest().map(|(&id, _)| id).filter(|_| signals_largest);
            ignores_request = children.ignores(largest.unwrap_or(children.root), job.signal);
            children.request_stop(largest.as_slice(), job.signal);
            let (held, signal) = (human_bytes(held), signal_name(job.signal));
            supervisor.note(format!("the job holds {held}: asking it to stop, with {signal}"));
        }
        over_since = (held > job.limit_bytes).then(|| over_since.unwrap_or(Instant::now()));
        if let Some((reason, since)) = ending {
            // The job comes first, since it may still print to a `tee` as it saves.
            if main_orphan.is_none() && children.status.is_some() && reason != StopReason::Exited {
                main_orphan = children.largest_subtree(&child_ids, &tree);
            }
            let first = main_orphan.filter(|id| child_ids.contains(id));
            let signal = if reason == StopReason::Exited { libc::SIGTERM } else { job.signal };
            children
                .request_stop(if first.is_some() { first.as_slice() } else { &child_ids }, signal);
            let is_far_over = held > job.limit_bytes.saturating_add(job.limit_bytes / 2);
            let is_long_over = over_since.is_some_and(|since| since.elapsed() >= OVERRUN_GRACE);
            let kill_reason = if is_far_over || is_long_over {
                Some(format!("it holds {}, which is over the limit", human_bytes(held)))
            } else if guard.is_gone() && children.all_ignore(&child_ids, job.signal) {
                Some("`supervise` was killed, and the job ignores the request to stop".into())
            } else {
                (since.elapsed() >= job.grace)
                    .then(|| format!("it has not stopped in {:?}", job.grace))
            };
            if let Some(kill_reason) = kill_reason.filter(|_| !is_killing) {
                supervisor.note(format!("killing the job: {kill_reason}"));
                is_killing = true;
            }
        }
        if is_killing {
            children.kill(&child_ids);
        }
        let wait =
            if ending.is_some() { tree.until_due().min(MIN_INTERVAL) } else { tree.until_due() };
        match (supervisor.signals.wait(wait), ending) {
            (None, _) => {}
            (Some(signal), _) if !signal.asks_to_end() => children.forward(signal, &tree),
            (Some(signal), None) => {
                // For any other signal, the next iteration sends the job's own request to save.
                if signal.is_from_keyboard {
                    children.forward(signal, &tree);
                }
                ending = Some((StopReason::Interrupt(signal.number), Instant::now()));
                let note = match guard.is_gone() {
                    true => "`supervise` was killed; stopping its job",
                    false => "waiting for the job to stop; Ctrl-C kills it",
                };
                supervisor.note(note.into());
            }
            // Tools such as `timeout` send one request twice, so only a person is taken to insist.
            (Some(signal), Some((StopReason::Interrupt(_), since))) => {
                is_killing |= signal.is_from_keyboard || since.elapsed() > OVERRUN_GRACE;
            }
            // The job has been asked already, and a second signal could cut its checkpoint short.
            (Some(signal), Some((_, since))) => {
                ending = Some((StopReason::Interrupt(signal.number), since))
            }
        }
    }
}
