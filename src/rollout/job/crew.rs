//! A job's workers: starting them, asking them for experience, and replacing those that fail.
//!
//! A worker restores the newest good checkpoint for each order. An order is answered at most
//! `staleness` rounds after it was given, which is what bounds the age of the experience.

use super::channel::{Answer, Channel, Order, TICK};
use super::{Job, load_policy};
use crate::checkpoint::discover::recovery;
use crate::error::{Error, ErrorKind, Result, error};
use crate::graph::mix;
use crate::rollout::{Batch, Env, Request, Worker};
use crate::runtime::Model;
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

/// So many orders fit any socket, so that giving one never waits.
pub(super) const MOST_AHEAD: usize = 64;
/// A worker that fails this often with no batch in between would fail for ever.
const MOST_FAILURES: u32 = 8;
/// A shorter silence is no news.
const NOTABLE_SILENCE: Duration = Duration::from_secs(2);
/// Tells a process that it is a worker: `number,seed,environments,folder`.
const ASSIGNMENT: &str = "STEADYGRAPH_WORKER";

/// The program and its arguments, where an interpreter knows them better than the system.
static RESTART: OnceLock<Vec<OsString>> = OnceLock::new();

#[cfg(feature = "cli")]
pub(crate) fn start_workers_with(command: Vec<OsString>) {
    RESTART.get_or_init(|| command);
}

/// What starts this program again.
fn own_command() -> Command {
    let (program, arguments) = match RESTART.get().and_then(|given| given.split_first()) {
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

pub(super) struct Crew<'a, E: Env> {
    job: &'a Job<E>,
    /// If there are no processes.
    own: Option<Collector<E>>,
    processes: Vec<Process>,
    /// The last from each worker.
    pub(super) batches: Vec<Batch<E>>,
    /// So that a resumed job does not see its first episodes again.
    seed: u64,
    pub(super) started: u64,
    pub(super) restores: u64,
    /// How many of this round's batches are in.
    answered: usize,
    /// Since the last batch.
    failures: u32,
    /// Why a worker was last replaced.
    pub(super) last_failure: Option<String>,
}

struct Process {
    child: Child,
    channel: Channel,
    unanswered: usize,
    /// As it last reported them.
    restores: u64,
    /// Counted in ticks of waiting, so that time spent learning or suspended is not held against it.
    silence: Duration,
}

impl Drop for Process {
    /// A worker holds nothing that needs saving.
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}

impl<'a, E: Env> Crew<'a, E> {
    pub(super) fn new(job: &'a Job<E>, step: u64) -> Result<Self> {
        let (seed, batch) = (mix(job.seed, step), job.make_envs(1).1);
        let own = (job.workers == 0)
            .then(|| Collector::new(job, 0, &job.folder, job.envs, mix(seed, 0)))
            .transpose()?;
        let batches = (0..job.workers.max(1)).map(|_| batch.empty_like()).collect();
        Ok(Self {
            job,
            own,
            processes: Vec::new(),
            batches,
            seed,
            started: 0,
            restores: 0,
            answered: 0,
            failures: 0,
            last_failure: None,
        })
    }

    pub(super) fn process_ids(&self) -> impl Iterator<Item = u32> {
        self.processes.iter().map(|process| process.child.id())
    }

    /// The worker that has kept the round waiting for long.
    pub(super) fn silent(&self) -> Option<u32> {
        let awaited = self.processes.get(self.answered)?;
        (awaited.silence >= NOTABLE_SILENCE).then(|| awaited.child.id())
    }

    fn envs_each(&self) -> usize {
        self.job.envs.div_ceil(self.batches.len())
    }

    /// Whether the batches are filled. If not, it has waited a moment, and the next call goes on.
    pub(super) fn gather(&mut self, Request { transitions, exploration }: Request) -> Result<bool> {
        let steps = transitions.div_ceil(self.envs_each() * self.batches.len()).max(1);
        let order = Order { steps, exploration };
        if let Some(own) = &mut self.own {
            self.restores = own.fill(order, &mut self.batches[0])?;
            return Ok(true);
        }
        while self.processes.len() < self.job.workers {
            let process = self.start(self.processes.len())?;
            self.processes.push(process);
        }
        // One that has died shows it when its answer is read.
        let waiting = &mut self.processes[self.answered..];
        waiting.iter_mut().for_each(|process| process.ask(order, self.job.staleness));
        while let Some(process) = self.processes.get_mut(self.answered) {
            match process.hear(&mut self.batches[self.answered], self.job.patience) {
                Ok(Some(restores)) => {
                    self.restores += restores;
                    (self.answered, self.failures) = (self.answered + 1, 0);
                }
                Ok(None) => return Ok(false),
                // The signal that stops the job may have reached the worker too.
                Err(_) if self.job.stop.load(Relaxed) => return Ok(false),
                Err(cause) => return self.replace(cause).map(|()| false),
            }
        }
        self.answered = 0;
        Ok(true)
    }

    /// Replaces the worker whose batch is next.
    fn replace(&mut self, cause: Error) -> Result<()> {
        self.failures += 1;
        if self.failures == MOST_FAILURES {
            return Err(
                cause.context(format_args!("a worker failed {MOST_FAILURES} times in a row"))
            );
        }
        let id = self.processes[self.answered].child.id();
        self.last_failure = Some(format!("replaced worker {id}: {cause}"));
        self.processes[self.answered] = self.start(self.answered)?;
        Ok(())
    }

    fn start(&mut self, number: usize) -> Result<Process> {
        let failed = |cause| error!(Io, "cannot start a worker: {cause}");
        let mut assignment = OsString::from(format!(
            "{number},{},{},",
            mix(self.seed, self.started),
            self.envs_each()
        ));
        assignment.push(&self.job.folder);
        self.started += 1;
        let (ours, theirs) = UnixStream::pair().map_err(failed)?;
        let channel = Channel::new(ours).map_err(failed)?;
        let mut command = own_command();
        command.env(ASSIGNMENT, assignment);
        // In a group of its own, Ctrl-C does not reach it. It ends when its socket closes.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).process_group(0);
        let child = command.spawn().map_err(failed)?;
        Ok(Process { child, channel, unanswered: 0, restores: 0, silence: Duration::ZERO })
    }
}

impl Process {
    /// The restores since its last batch, if its next has come.
    fn hear<E: Env>(&mut self, batch: &mut Batch<E>, patience: Duration) -> Result<Option<u64>> {
        match self.channel.receive_answer(batch) {
            Ok(Some(Answer::Batch { restores })) => {
                (self.unanswered, self.silence) = (self.unanswered - 1, Duration::ZERO);
                Ok(Some(restores - std::mem::replace(&mut self.restores, restores)))
            }
            Ok(Some(Answer::Failure(cause))) => Err(cause),
            Ok(None) if self.silence < patience => {
                self.silence += TICK;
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

    fn ask(&mut self, order: Order, ahead: usize) {
        while self.unanswered <= ahead {
            self.channel.send_order(order).ok();
            self.unanswered += 1;
        }
    }
}

/// A worker with the policy that it restores.
struct Collector<E: Env> {
    folder: PathBuf,
    model: Model,
    worker: Worker<E>,
}

impl<E: Env> Collector<E> {
    fn new(job: &Job<E>, number: usize, folder: &Path, envs: usize, seed: u64) -> Result<Self> {
        let model = load_policy(folder, job.device_of(number))?;
        Ok(Self {
            folder: folder.into(),
            worker: Worker::new(&model, job.make_envs(envs).0, seed)?,
            model,
        })
    }

    /// Gives the number of the model's restores so far.
    fn fill(&mut self, order: Order, batch: &mut Batch<E>) -> Result<u64> {
        const TRIES: usize = 100;
        let restore = || {
            recovery::resume_newest(&self.folder, |path| {
                Ok(self.model.restore(path)?.version().sequence())
            })?
            .ok_or_else(|| error!(NotFound, "{} has no checkpoint", self.folder.display()))
        };
        // All that are listed may be retired before one is opened.
        let is_final = |outcome: &Result<_>| {
            !outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
        };
        (1..TRIES).map(|_| restore()).find(is_final).unwrap_or_else(restore)?;
        self.worker.collect(order.steps, order.exploration, batch).map(|version| version.sequence())
    }
}

/// In a worker process, this answers orders until the trainer has gone, and ends the process.
pub(super) fn serve_if_worker<E: Env>(job: &Job<E>) {
    let Some(assignment) = std::env::var_os(ASSIGNMENT) else { return };
    let outcome = serve(job, assignment.as_bytes());
    if let Err(cause) = &outcome {
        writeln!(io::stderr(), "worker {}: {cause}", std::process::id()).ok();
    }
    std::process::exit(outcome.is_err().into());
}

fn serve<E: Env>(job: &Job<E>, assignment: &[u8]) -> Result<()> {
    let mut parts = assignment.splitn(4, |&byte| byte == b',');
    let mut number = || str::from_utf8(parts.next()?).ok()?.parse::<u64>().ok();
    let ([Some(own), Some(seed), Some(envs)], Some(folder)) =
        ([number(), number(), number()], parts.next())
    else {
        return Err(error!(InvalidArgument, "{ASSIGNMENT} is for a job to set"));
    };
    let socket = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    let channel = socket.and_then(Channel::new);
    let mut channel =
        channel.map_err(|cause| Error::io("listen on", Path::new("standard input"), &cause))?;
    let folder = Path::new(OsStr::from_bytes(folder));
    Collector::new(job, own as usize, folder, envs as usize, seed)
        .and_then(|collector| answer_orders(job, collector, &mut channel))
        .or_else(|cause| channel.send_failure(&cause).map_err(|_| cause))
}

fn answer_orders<E: Env>(
    job: &Job<E>,
    mut collector: Collector<E>,
    channel: &mut Channel,
) -> Result<()> {
    let mut batch = job.make_envs(1).1;
    while let Ok(order) = channel.receive_order()
        && !job.stop.load(Relaxed)
    {
        let Some(order) = order else { continue };
        let restores = collector.fill(order, &mut batch)?;
        if channel.send_batch(&batch, restores).is_err() {
            break;
        }
    }
    Ok(())
}
