//! A job's workers: starting them, asking them for experience, and replacing those that fail.
//!
//! A worker takes the newest good checkpoint for each request, from banks that all workers on its
//! device share. A request is answered at most `staleness` rounds after it was sent, which is what
//! bounds the age of the experience.

use super::channel::{Channel, READ_TIMEOUT, Reply, RolloutRequest};
use super::{Job, load_policy};
use crate::checkpoint::discover::recovery;
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::mix;
use crate::rollout::{Batch, Env, Request, Worker};
use crate::runtime::{FollowOptions, Follower, Model};
use std::ffi::{OsStr, OsString};
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// This many requests fit any socket's buffer, so sending one never blocks.
pub(super) const MAX_STALENESS: usize = 64;
/// A worker that fails this often with no batch in between would fail for ever.
const MAX_FAILURES: u32 = 8;
/// A worker that is silent for this long is named in the job's progress.
const NOTABLE_SILENCE: Duration = Duration::from_secs(2);
/// The environment variable that makes a process a worker: `index,seed,environments,folder`.
const WORKER_VARIABLE: &str = "STEADYGRAPH_WORKER";

/// Python sets the command that starts a worker, since the system knows only the interpreter.
static WORKER_COMMAND: OnceLock<Vec<OsString>> = OnceLock::new();

pub(crate) fn start_workers_with(command: Vec<OsString>) {
    WORKER_COMMAND.get_or_init(|| command);
}

fn worker_command() -> Command {
    let (program, arguments) = match WORKER_COMMAND.get().and_then(|given| given.split_first()) {
        Some((program, arguments)) => (program.into(), arguments.to_vec()),
        None => {
            // The file may have been replaced since, by a build or an upgrade.
            let program = std::env::current_exe().ok().filter(|path| path.exists());
            (program.unwrap_or("/proc/self/exe".into()), std::env::args_os().skip(1).collect())
        }
    };
    let mut command = Command::new(program);
    command.args(arguments);
    command
}

pub(super) struct WorkerPool<'a, E: Env> {
    job: &'a Job<E>,
    /// The trainer's own collector, for a job with `workers(0)`.
    in_process: Option<Collector<E>>,
    processes: Vec<WorkerProcess>,
    pub(super) batches: Vec<Batch<E>>,
    /// It depends on the step, so that a resumed job does not replay its first episodes.
    seed: u64,
    pub(super) started: u64,
    pub(super) restores: u64,
    /// The index of the worker whose batch is next. Those before it have delivered in this round.
    awaited: usize,
    /// The failures since the last batch from any worker.
    failures: u32,
    pub(super) last_failure: Option<String>,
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

impl<'a, E: Env> WorkerPool<'a, E> {
    pub(super) fn new(job: &'a Job<E>, step: u64) -> Result<Self> {
        let (seed, batch) = (mix(job.seed, step), job.empty_batch());
        let in_process = (job.workers == 0)
            .then(|| Collector::new(job, 0, &job.folder, job.envs, mix(seed, 0)))
            .transpose()?;
        let batches = (0..job.workers.max(1)).map(|_| batch.empty_like()).collect();
        Ok(Self {
            job,
            in_process,
            processes: Vec::new(),
            batches,
            seed,
            started: 0,
            restores: 0,
            awaited: 0,
            failures: 0,
            last_failure: None,
        })
    }

    pub(super) fn process_ids(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().map(|process| process.child.id())
    }

    /// The worker that has kept the round waiting for long.
    pub(super) fn silent_worker(&self) -> Option<u32> {
        let worker = self.processes.get(self.awaited)?;
        (worker.silence >= NOTABLE_SILENCE).then(|| worker.child.id())
    }

    fn envs_per_worker(&self) -> usize {
        self.job.envs.div_ceil(self.batches.len())
    }

    /// Returns whether all batches are filled. If not, it has waited a moment; call it again.
    pub(super) fn gather(&mut self, Request { transitions, exploration }: Request) -> Result<bool> {
        let steps = transitions.div_ceil(self.envs_per_worker() * self.batches.len()).max(1);
        let request = RolloutRequest { steps, exploration };
        if let Some(collector) = &mut self.in_process {
            self.restores = collector.fill(request, &mut self.batches[0])?;
            return Ok(true);
        }
        while self.processes.len() < self.job.workers {
            let process = self.start(self.processes.len())?;
            self.processes.push(process);
        }
        // A worker that has died is noticed when its reply is read.
        let waiting = &mut self.processes[self.awaited..];
        waiting.iter_mut().for_each(|process| process.send_requests(request, self.job.staleness));
        while let Some(process) = self.processes.get_mut(self.awaited) {
            match process.poll(&mut self.batches[self.awaited], self.job.patience) {
                Ok(Some(restores)) => {
                    self.restores += restores;
                    (self.awaited, self.failures) = (self.awaited + 1, 0);
                }
                Ok(None) => return Ok(false),
                // The signal that stops the job may have reached the worker too.
                Err(_) if self.job.stop.load(Relaxed) => return Ok(false),
                Err(cause) => return self.replace(cause).map(|()| false),
            }
        }
        self.awaited = 0;
        Ok(true)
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
        let mut assignment = OsString::from(format!(
            "{index},{},{},",
            mix(self.seed, self.started),
            self.envs_per_worker()
        ));
        assignment.push(&self.job.folder);
        self.started += 1;
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        let channel = Channel::new(ours).map_err(failed)?;
        let mut command = worker_command();
        command.env(WORKER_VARIABLE, assignment);
        // Ctrl-C does not reach a worker's own process group. A worker ends when its socket closes.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).process_group(0);
        let child = command.spawn().map_err(failed)?;
        Ok(WorkerProcess { child, channel, pending: 0, restores: 0, silence: Duration::ZERO })
    }
}

impl WorkerProcess {
    /// If its next batch has arrived, returns the number of restores since the one before.
    fn poll<E: Env>(&mut self, batch: &mut Batch<E>, patience: Duration) -> Result<Option<u64>> {
        match self.channel.receive_reply(batch) {
            Ok(Some(Reply::Batch { restores })) => {
                (self.pending, self.silence) = (self.pending - 1, Duration::ZERO);
                Ok(Some(restores - std::mem::replace(&mut self.restores, restores)))
            }
            Ok(Some(Reply::Failure(cause))) => Err(cause),
            Ok(None) if self.silence < patience => {
                self.silence += READ_TIMEOUT;
                Ok(None)
            }
            Ok(None) => Err(error!(
                Io,
                "it was silent for {patience:?}; if a batch takes that long, raise `Job::patience`"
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

/// A worker with the policy that it restores.
struct Collector<E: Env> {
    folder: PathBuf,
    model: Model,
    /// A worker that has nobody to share with, or no way to, restores for itself.
    follower: Option<Follower>,
    worker: Worker<E>,
}

impl<E: Env> Collector<E> {
    fn new(job: &Job<E>, index: usize, folder: &Path, envs: usize, seed: u64) -> Result<Self> {
        let model = load_policy(folder, job.options_of(index))?;
        let envs = (0..envs.max(1)).map(|_| (job.make_env)()).collect();
        let mut options = FollowOptions::new().shared(true);
        options.ignores_hold = true;
        let shares = job.workers > 1 && model.can_share();
        let follower = shares.then(|| model.follow_with_options(folder, options)).transpose()?;
        Ok(Self {
            folder: folder.into(),
            worker: Worker::new(&model, envs, seed)?,
            model,
            follower,
        })
    }

    /// Takes the newest checkpoint and collects a batch. Returns the model's count of restores.
    fn fill(&mut self, request: RolloutRequest, batch: &mut Batch<E>) -> Result<u64> {
        // If the group cannot give the newest, a restore of its own gets that or says why not.
        let status = self.follower.as_ref().map(Follower::catch_up);
        if status.is_none_or(|status| status.last_error.is_some()) {
            self.restore_newest()?;
        }
        Ok(self.worker.collect(request.steps, request.exploration, batch)?.sequence())
    }

    fn restore_newest(&self) -> Result<()> {
        const TRIES: usize = 100;
        let restore = || {
            recovery::resume_newest(&self.folder, |path| {
                Ok(self.model.restore(path)?.version().sequence())
            })?
            .ok_or_else(|| error!(NotFound, "{} has no checkpoint", self.folder.display()))
        };
        // The trainer may delete every listed checkpoint before one is opened.
        let is_final = |outcome: &Result<_>| {
            !outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
        };
        (1..TRIES).map(|_| restore()).find(is_final).unwrap_or_else(restore).map(drop)
    }
}

/// In a worker process, this serves requests until the trainer has gone, and then exits.
pub(super) fn serve_if_worker<E: Env>(job: &Job<E>) {
    let Some(assignment) = std::env::var_os(WORKER_VARIABLE) else { return };
    let outcome = serve(job, assignment.as_bytes());
    if let Err(cause) = &outcome {
        writeln!(io::stderr(), "worker {}: {cause}", std::process::id()).ok();
    }
    std::process::exit(outcome.is_err().into());
}

fn serve<E: Env>(job: &Job<E>, assignment: &[u8]) -> Result<()> {
    let mut parts = assignment.splitn(4, |&byte| byte == b',');
    let mut number = || str::from_utf8(parts.next()?).ok()?.parse::<u64>().ok();
    let ([Some(index), Some(seed), Some(envs)], Some(folder)) =
        ([number(), number(), number()], parts.next())
    else {
        return Err(error!(InvalidArgument, "{WORKER_VARIABLE} is for a job to set"));
    };
    let socket = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    let channel = socket.and_then(Channel::new);
    let mut channel =
        channel.map_err(|cause| Error::io("listen on", Path::new("standard input"), &cause))?;
    let folder = Path::new(OsStr::from_bytes(folder));
    Collector::new(job, index as usize, folder, envs as usize, seed)
        .and_then(|collector| serve_requests(job, collector, &mut channel))
        .or_else(|cause| channel.send_failure(&cause).map_err(|_| cause))
}

fn serve_requests<E: Env>(
    job: &Job<E>,
    mut collector: Collector<E>,
    channel: &mut Channel,
) -> Result<()> {
    let mut batch = job.empty_batch();
    while let Ok(request) = channel.receive_request()
        && !job.stop.load(Relaxed)
    {
        let Some(request) = request else { continue };
        let restores = collector.fill(request, &mut batch)?;
        if channel.send_batch(&batch, restores).is_err() {
            break;
        }
    }
    Ok(())
}
