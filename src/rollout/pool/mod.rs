//! Worker processes: starting them, asking them for experience, and replacing those that fail.
//!
//! A worker takes the newest good checkpoint for each request, from banks that all workers on its
//! device share. A request is answered at most `staleness` rounds after it was sent, which is what
//! bounds the age of the experience.

mod channel;
mod serving;
mod with_weights;

pub use serving::{Assignment, RestoringWorker, serve};
pub(super) use serving::{POLICY_FILE, load_policy};
pub use with_weights::PoolWithWeights;

use super::{Batch, Request, Spaces};
use crate::error::{Error, Result, error};
use crate::graph::mix;
use crate::interrupt::wait_until;
use channel::{Channel, READ_TIMEOUT, Reply, RolloutRequest};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// This many requests fit any socket's buffer, so sending one never blocks.
pub(super) const MAX_STALENESS: usize = 64;
/// A worker that fails this often with no batch in between would fail for ever.
const MAX_FAILURES: u32 = 8;
/// A worker that is silent for this long is named in the job's progress.
const NOTABLE_SILENCE: Duration = Duration::from_secs(2);

pub struct PoolSettings {
    /// Gives the program that [serves](serve) as a worker.
    pub command: Box<dyn Fn() -> Command + Send>,
    /// It has the policy's file and the checkpoints.
    pub folder: PathBuf,
    pub workers: usize,
    /// The environments of all workers.
    pub envs: usize,
    pub staleness: usize,
    pub patience: Duration,
    pub seed: u64,
    /// Whether a worker that reports an error is replaced, as one that dies or falls silent is.
    /// Otherwise the error is returned.
    pub survives_errors: bool,
    pub stop: Arc<AtomicBool>,
}

pub struct WorkerPool {
    settings: PoolSettings,
    processes: Vec<WorkerProcess>,
    /// One for each worker, or one if there are none.
    pub batches: Vec<Batch>,
    pub(super) started: u64,
    pub(super) restores: u64,
    /// The index of the worker whose batch is next. Those before it have delivered in this round.
    awaited: usize,
    /// The failures since the last batch from any worker.
    failures: u32,
    /// Why a worker was last replaced.
    pub last_failure: Option<String>,
}

struct WorkerProcess {
    child: Child,
    channel: Channel,
    pending: usize,
    /// The count of restores in its last reply.
    restores: u64,
    /// The sum of read timeouts, so that time spent learning or suspended is not held against it.
    silence: Duration,
}

impl Drop for WorkerProcess {
    /// A worker holds nothing that needs saving.
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl WorkerPool {
    /// The processes start with the first request.
    pub(super) fn new(settings: PoolSettings, spaces: &Spaces) -> Self {
        Self {
            batches: (0..settings.workers.max(1)).map(|_| Batch::new(spaces)).collect(),
            settings,
            processes: Vec::new(),
            started: 0,
            restores: 0,
            awaited: 0,
            failures: 0,
            last_failure: None,
        }
    }

    pub fn process_ids(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().map(|process| process.child.id())
    }

    /// The worker that has kept the round waiting for long.
    pub(super) fn silent_worker(&self) -> Option<u32> {
        let worker = self.processes.get(self.awaited)?;
        (worker.silence >= NOTABLE_SILENCE).then(|| worker.child.id())
    }

    pub(super) fn assignment(&self, index: usize) -> Assignment {
        let PoolSettings { seed, ref folder, .. } = self.settings;
        let (seed, envs) = (mix(seed, self.started), self.envs_per_worker());
        Assignment { index, seed, envs, folder: folder.clone() }
    }

    fn envs_per_worker(&self) -> usize {
        self.settings.envs.div_ceil(self.batches.len())
    }

    /// What each worker is asked for.
    pub(super) fn share_of(&self, Request { transitions, exploration }: Request) -> RolloutRequest {
        let steps = transitions.div_ceil(self.envs_per_worker() * self.batches.len()).max(1);
        RolloutRequest { steps, exploration }
    }

    /// Returns whether all batches are filled. If not, it has waited a moment; call it again.
    pub fn gather(&mut self, request: Request) -> Result<bool> {
        let request = self.share_of(request);
        let PoolSettings { workers, staleness, patience, survives_errors, .. } = self.settings;
        while self.processes.len() < workers {
            let process = self.start(self.processes.len())?;
            self.processes.push(process);
        }
        // A worker that has died is noticed when its reply is read.
        let waiting = &mut self.processes[self.awaited..];
        waiting.iter_mut().for_each(|process| process.send_requests(request, staleness));
        while let Some(process) = self.processes.get_mut(self.awaited) {
            match process.poll(&mut self.batches[self.awaited], patience) {
                Ok(Some(Reply::Batch { restores })) => {
                    self.restores += restores - std::mem::replace(&mut process.restores, restores);
                    (self.awaited, self.failures) = (self.awaited + 1, 0);
                }
                Ok(None) => return Ok(false),
                // The signal that stops the job may have reached the worker too.
                _ if self.settings.stop.load(Relaxed) => return Ok(false),
                Ok(Some(Reply::Failure(cause))) if !survives_errors => return Err(cause),
                Ok(Some(Reply::Failure(cause))) | Err(cause) => {
                    return self.replace(cause).map(|()| false);
                }
            }
        }
        self.awaited = 0;
        Ok(true)
    }

    /// Lets the workers end by themselves, for at most so long.
    fn dismiss(&mut self, most: Duration) {
        self.processes.iter().for_each(|process| process.channel.close());
        let is_running = |process: &mut WorkerProcess| matches!(process.child.try_wait(), Ok(None));
        wait_until(most, || Ok(!self.processes.iter_mut().any(is_running))).ok();
    }

    /// Replaces the worker whose batch is next.
    fn replace(&mut self, cause: Error) -> Result<()> {
        self.failures += 1;
        if self.failures == MAX_FAILURES {
            return Err(
                cause.context(format_args!("a worker failed {MAX_FAILURES} times in a row"))
            );
        }
        let id = self.processes[self.awaited].child.id();
        self.last_failure = Some(format!("replaced worker {id}: {cause}"));
        self.processes[self.awaited] = self.start(self.awaited)?;
        Ok(())
    }

    fn start(&mut self, index: usize) -> Result<WorkerProcess> {
        let failed = |cause| error!(Io, "cannot start a worker: {cause}");
        let assignment = self.assignment(index).encode();
        self.started += 1;
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        let channel = Channel::new(ours).map_err(failed)?;
        let mut command = (self.settings.command)();
        command.env(serving::WORKER_VARIABLE, assignment);
        // Ctrl-C does not reach a worker's own process group. A worker ends when its socket closes.
        command.stdin(OwnedFd::from(theirs)).process_group(0);
        let child = command.spawn().map_err(failed)?;
        Ok(WorkerProcess { child, channel, pending: 0, restores: 0, silence: Duration::ZERO })
    }
}

impl WorkerProcess {
    /// Returns its next reply if that has arrived, and fails if it has died or fallen silent.
    fn poll(&mut self, batch: &mut Batch, patience: Duration) -> Result<Option<Reply>> {
        match self.channel.receive_reply(batch) {
            Ok(Some(reply)) => {
                (self.pending, self.silence) = (self.pending - 1, Duration::ZERO);
                Ok(Some(reply))
            }
            Ok(None) if self.silence < patience => {
                self.silence += READ_TIMEOUT;
                Ok(None)
            }
            Ok(None) => Err(error!(
                Io,
                "it was silent for {patience:?}; if a batch takes that long, raise its `patience`"
            )),
            Err(cause) => {
                self.child.kill().ok();
                let end = self.child.wait().map_or(cause.to_string(), |status| status.to_string());
                Err(error!(Io, "it ended ({end})"))
            }
        }
    }

    fn send_requests(&mut self, request: RolloutRequest, staleness: usize) {
        while self.pending <= staleness {
            self.channel.send_request(request).ok();
            self.pending += 1;
        }
    }
}
