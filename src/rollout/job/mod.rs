//! A trainer and its workers on one machine.

mod progress;
mod restart;

pub use progress::{Process, Progress};

pub(crate) use restart::start_workers_with;

use super::env::EnvList;
use super::pool::{
    self, Assignment, POLICY_FILE, PoolSettings, RestoringWorker, WorkerPool, load_policy,
};
use super::worker::evaluate_while;
use super::{Agent, Env, Spaces};
use crate::device::{Device, Precision};
use crate::error::{Result, ensure, error};
use crate::onnx::metadata::ModelTemplate;
use crate::rundir::RunFolder;
use crate::runtime::Options;
use progress::ProgressTracker;
use std::fmt;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How long an evaluation may go on past the time limit.
const EVALUATION_GRACE: Duration = Duration::from_secs(1);
/// The least time between two saves of the policy's file, since rounds may be far shorter.
const POLICY_INTERVAL: Duration = Duration::from_secs(1);

/// Trains an [`Agent`] on experience from worker processes, in rounds: take a batch from each
/// worker, learn, publish.
///
/// The folder gets `policy.onnx`, the newest checkpoints, and `metrics.jsonl`. Workers restore from
/// it, and send their experience back through a socket, one batch for each request. One that dies
/// or falls silent is replaced. A job whose folder has checkpoints resumes from the newest good one.
///
/// **A worker is this program, started again with the same arguments.** In it, [`run`](Self::run)
/// serves the job and never returns. So do nothing before that call that must happen only once.
/// Only a program's first job may have workers.
///
/// ```
/// use steadygraph::rollout::{CartPole, Dqn, DqnSettings, Job};
/// use steadygraph::{Options, onnx};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let network = onnx::load("examples/cartpole/policy.onnx")?;
/// let (settings, options) = (DqnSettings::default(), Options::default());
/// let make_agent = || Dqn::new(&CartPole::default(), &network, settings, options);
/// let job = Job::new(&folder, CartPole::default).workers(0).max_steps(10);
/// assert!(job.run(make_agent, |_| {})?.step >= 10);
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[must_use]
pub struct Job<E> {
    folder: PathBuf,
    make_env: Box<dyn Fn() -> E>,
    workers: usize,
    devices: Vec<Device>,
    precision: Precision,
    envs: usize,
    staleness: usize,
    seed: u64,
    goal: Option<Goal<E>>,
    stops_at_goal: bool,
    max_steps: u64,
    max_time: Duration,
    patience: Duration,
    stop: Arc<AtomicBool>,
}

/// The mean return at which a [`Job`] counts as solved.
#[derive(Debug)]
#[must_use]
pub struct Goal<E> {
    envs: Vec<E>,
    mean_return: f64,
    every: u64,
}

impl<E> Goal<E> {
    /// The policy, as it was published, must earn at least this when it is
    /// [evaluated](super::evaluate) in these environments.
    pub fn new(envs: Vec<E>, mean_return: f64) -> Self {
        Self { envs, mean_return, every: 1 }
    }

    /// Evaluates every so many optimizer steps. By default each round has an evaluation.
    pub fn every(self, steps: u64) -> Self {
        Self { every: steps, ..self }
    }
}

impl<E: Env> Job<E> {
    /// A job with one worker of 8 environments, that runs until it is stopped.
    pub fn new(folder: impl AsRef<Path>, make_env: impl Fn() -> E + 'static) -> Self {
        Self {
            folder: folder.as_ref().into(),
            make_env: Box::new(make_env),
            workers: 1,
            devices: Vec::new(),
            precision: Precision::F32,
            envs: 8,
            staleness: 0,
            seed: 0,
            goal: None,
            stops_at_goal: true,
            max_steps: u64::MAX,
            max_time: Duration::MAX,
            patience: Duration::from_secs(300),
            stop: Arc::default(),
        }
    }

    /// The number of worker processes. With 0, this process collects the experience.
    pub fn workers(self, workers: usize) -> Self {
        Self { workers, ..self }
    }

    /// Spreads the workers over these devices, in turn. By default they act on the CPU, wherever
    /// the trainer is.
    pub fn worker_devices(self, devices: impl IntoIterator<Item = Device>) -> Self {
        Self { devices: devices.into_iter().collect(), ..self }
    }

    /// The [precision](Options::precision) of workers that act on a GPU.
    pub fn worker_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The total number of environments, which are divided among the workers. It is rounded up to a
    /// multiple of the number of workers.
    pub fn envs(self, envs: usize) -> Self {
        Self { envs, ..self }
    }

    /// Lets workers run this many rounds ahead while the trainer learns, so that no experience is
    /// more than this many versions old. With 0, the default, trainer and workers take turns, and a
    /// job is reproducible.
    pub fn staleness(self, staleness: usize) -> Self {
        Self { staleness, ..self }
    }

    /// Seeds the episodes and the exploration.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Evaluates as it goes, and ends with the first weights that pass as the newest checkpoint.
    pub fn goal(self, goal: Goal<E>) -> Self {
        Self { goal: Some(goal), ..self }
    }

    /// Keeps training after the goal has been met.
    pub fn keep_going(self) -> Self {
        Self { stops_at_goal: false, ..self }
    }

    /// Ends after the round in which the optimizer reaches this step.
    pub fn max_steps(self, max_steps: u64) -> Self {
        Self { max_steps, ..self }
    }

    /// Ends once this much time has passed, without waiting for a slow worker. An evaluation gets
    /// one second more.
    pub fn max_time(self, max_time: Duration) -> Self {
        Self { max_time, ..self }
    }

    /// Replaces a worker that keeps a round waiting for this long. The default is five minutes.
    pub fn patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Ends once the flag is set, with all that was learned saved. See [`stop_on_signals`].
    pub fn stop_on(self, stop: Arc<AtomicBool>) -> Self {
        Self { stop, ..self }
    }

    /// Runs the job, and leaves no process behind. `watch` is called a few times a second.
    pub fn run<A: Agent>(
        mut self,
        make_agent: impl FnOnce() -> Result<A>,
        mut watch: impl FnMut(&Progress),
    ) -> Result<Progress> {
        static HAS_RUN: AtomicBool = AtomicBool::new(false);
        self.serve_if_worker();
        let is_first = !HAS_RUN.swap(true, Relaxed);
        ensure!(
            is_first || self.workers == 0,
            Unsupported,
            "only a program's first job can have workers, since they would serve that one; \
             give this job `workers(0)`, or a process of its own"
        );
        ensure!(self.envs > 0, InvalidArgument, "a job needs an environment");
        ensure!(
            self.staleness <= pool::MAX_STALENESS,
            InvalidArgument,
            "the staleness is at most {}",
            pool::MAX_STALENESS
        );
        let folder = RunFolder::inspect(&self.folder, POLICY_FILE)?;
        self.folder.clone_from(&folder.path);
        let mut agent = make_agent()?;
        let trainer = agent.trainer();
        let resumed =
            folder.resume_trainer(trainer, "each job needs a folder of its own", |it, _| {
                Ok(it.steps())
            })?;
        let policy = ModelTemplate::of(&trainer.graph()?, trainer.entries()[0].name())?;
        let mut writer = folder.lock(trainer.steps(), policy)?;
        // The checkpoint is written first, so a policy without one is never a job's.
        let mut published = writer.save_checkpoint_and_model(trainer)?;

        let mut tracker = ProgressTracker::new(trainer.steps(), resumed.is_some(), self.staleness);
        tracker.progress.note = resumed.and_then(|resumed| resumed.note);
        let (mut goal, eval_model) =
            (self.goal.take(), load_policy(&self.folder, Options::default())?);
        let (mut pool, mut next_evaluation) = (self.pool(agent.trainer().steps()), 0);
        let mut own_worker =
            (self.workers == 0).then(|| self.worker(&pool.assignment(0))).transpose()?;
        let (mut request, mut next_policy_save) = (None, Instant::now());
        let is_finished = loop {
            let step = agent.trainer().steps();
            let is_last = step >= self.max_steps || tracker.elapsed() >= self.max_time;
            if let Some(goal) = goal.as_mut().filter(|_| step >= next_evaluation || is_last) {
                eval_model.restore(&published)?;
                let limit = self.max_time.max(tracker.elapsed()).saturating_add(EVALUATION_GRACE);
                let mean = evaluate_while(&eval_model, &mut goal.envs, !self.seed, || {
                    tracker.report(&pool, &mut writer.metrics, &mut watch)?;
                    Ok(!self.stop.load(Relaxed) && tracker.elapsed() < limit)
                })?;
                let Some(mean) = mean else { break is_last || !self.stop.load(Relaxed) };
                (tracker.progress.evaluation_return, tracker.progress.solved) =
                    (Some(mean), mean >= goal.mean_return);
                next_evaluation = step.saturating_add(goal.every.max(1));
            }
            if is_last || (tracker.progress.solved && self.stops_at_goal) {
                break true;
            }
            if self.stop.load(Relaxed) {
                break false;
            }
            let wanted = *request.get_or_insert_with(|| agent.request());
            if let Some(worker) = &mut own_worker {
                pool.restores = worker.fill(pool.share_of(wanted), &mut pool.batches[0])?;
            }
            if own_worker.is_some() || pool.gather(wanted)? {
                request = None;
                let loss = agent.learn(&pool.batches)?;
                if agent.trainer().steps() > step {
                    // Saving it first keeps the initial weights from outliving a trained
                    // checkpoint.
                    if Instant::now() >= next_policy_save {
                        writer.save_model(agent.trainer())?;
                        next_policy_save = Instant::now() + POLICY_INTERVAL;
                    }
                    published = writer.save_checkpoint(agent.trainer())?;
                }
                tracker.add_round(&pool.batches, agent.trainer().steps(), loss);
            }
            tracker.report(&pool, &mut writer.metrics, &mut watch)?;
        };
        tracker.record(&pool, &mut writer.metrics)?;
        drop(pool);
        writer.save_model(agent.trainer())?;
        if is_finished {
            writer.finish()?;
        }
        Ok(tracker.progress)
    }

    fn pool(&self, step: u64) -> WorkerPool {
        let settings = PoolSettings {
            command: Box::new(restart::worker_command),
            folder: self.folder.clone(),
            workers: self.workers,
            envs: self.envs,
            staleness: self.staleness,
            patience: self.patience,
            // It depends on the step, so that a resumed job does not replay its first episodes.
            seed: crate::graph::mix(self.seed, step),
            survives_errors: true,
            stop: Arc::clone(&self.stop),
        };
        WorkerPool::new(settings, &Spaces::from(&(self.make_env)()))
    }

    fn worker(&self, assignment: &Assignment) -> Result<RestoringWorker<EnvList<Vec<E>>>> {
        let device = self.devices.iter().cycle().nth(assignment.index).copied().unwrap_or_default();
        let options = Options::default().device(device).precision(self.precision);
        let envs = (0..assignment.envs.max(1)).map(|_| (self.make_env)()).collect();
        RestoringWorker::new(assignment, EnvList(envs), options, self.workers > 1)
    }

    /// In a worker process, this serves requests until the trainer has gone, and then exits.
    fn serve_if_worker(&self) {
        let Some(assignment) = Assignment::of_this_process() else { return };
        let outcome =
            assignment.and_then(|own| pool::serve(|| self.worker(&own), &self.stop, |cause| cause));
        if let Err(cause) = &outcome {
            writeln!(io::stderr(), "worker {}: {cause}", std::process::id()).ok();
        }
        std::process::exit(outcome.is_err().into());
    }
}

impl<E> fmt::Debug for Job<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Job");
        fields.field("folder", &self.folder).field("workers", &self.workers).finish_non_exhaustive()
    }
}

/// A flag that Ctrl-C or SIGTERM sets, for an orderly end. A second signal ends the process at once.
pub fn stop_on_signals() -> Result<Arc<AtomicBool>> {
    let flag = Arc::default();
    for signal in [signal_hook::consts::SIGINT, signal_hook::consts::SIGTERM] {
        signal_hook::flag::register_conditional_default(signal, Arc::clone(&flag))
            .and_then(|_| signal_hook::flag::register(signal, Arc::clone(&flag)))
            .map_err(|cause| error!(Io, "cannot catch signals: {cause}"))?;
    }
    Ok(flag)
}
