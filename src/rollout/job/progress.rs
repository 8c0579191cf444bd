//! How a job is doing.

use crate::error::Result;
use crate::memory::rss_bytes_of;
use crate::rollout::pool::WorkerPool;
use crate::rollout::{Batch, RecentReturns};
use crate::rundir::MetricsLog;
use serde::{Serialize, Serializer};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_millis(200);

/// How a [`Job`](super::Job) is doing. Every count but `step` begins at zero when a job resumes.
///
/// It serializes as a line of the job's `metrics.jsonl`, without `format`.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// The optimizer's step, which is the version of the newest checkpoint.
    pub step: u64,
    /// The step of the checkpoint that the job resumed from, if it did.
    pub resumed_from: Option<u64>,
    /// The time so far.
    #[serde(rename = "seconds", serialize_with = "as_seconds")]
    pub elapsed: Duration,
    /// The number of environment steps, over all workers.
    pub transitions: u64,
    /// The mean return of the workers' last 100 episodes, exploration included.
    pub mean_return: Option<f64>,
    /// The mean return at the last evaluation.
    pub evaluation_return: Option<f64>,
    /// Whether the last evaluation met the goal.
    pub solved: bool,
    /// The last loss.
    pub loss: Option<f32>,
    /// The restores that the workers have reported with their batches.
    pub restores: u64,
    /// The most versions by which a batch was behind when it was learned from.
    pub staleness: usize,
    /// The number of workers that died, failed or fell silent, and were replaced.
    pub replaced: u64,
    /// The id of a worker that has kept this round waiting for two seconds or more.
    pub waiting_for: Option<u32>,
    /// The last fault that the job got past: a damaged checkpoint, or why a worker was replaced.
    pub note: Option<String>,
    /// The trainer's process, and then each worker's.
    pub processes: Vec<Process>,
}

/// One of a [`Job`](super::Job)'s processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Process {
    /// The process id.
    pub pid: u32,
    /// The resident memory, if the system reports it.
    pub rss_bytes: Option<usize>,
}

fn as_seconds<S: Serializer>(time: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(time.as_secs_f64())
}

pub(super) struct ProgressTracker {
    pub(super) progress: Progress,
    started: Instant,
    recent: RecentReturns,
    /// The steps of the last checkpoints, newest first.
    published: VecDeque<u64>,
}

impl ProgressTracker {
    pub(super) fn new(step: u64, resumes: bool, staleness: usize) -> Self {
        Self {
            progress: Progress {
                step,
                resumed_from: resumes.then_some(step),
                ..Progress::default()
            },
            started: Instant::now(),
            recent: RecentReturns::new(0),
            // It holds one more than the staleness allows, so that a broken bound would show.
            published: vec![step; staleness + 2].into(),
        }
    }

    pub(super) fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub(super) fn add_round(&mut self, batches: &[Batch], step: u64, loss: Option<f32>) {
        let progress = &mut self.progress;
        for batch in batches {
            let oldest = batch.versions.first().map_or(step, |version| version.cast_unsigned());
            let behind = self.published.iter().filter(|&&published| published > oldest).count();
            progress.staleness = progress.staleness.max(behind);
            progress.transitions += batch.len() as u64;
            self.recent.add(&batch.episode_returns);
        }
        if step > progress.step {
            self.published.pop_back();
            self.published.push_front(step);
        }
        (progress.step, progress.loss) = (step, loss.or(progress.loss));
    }

    /// Logs the progress and calls `watch`, at most once in each [`INTERVAL`].
    pub(super) fn report(
        &mut self,
        pool: &WorkerPool,
        log: &mut MetricsLog,
        watch: &mut impl FnMut(&Progress),
    ) -> Result<()> {
        if self.elapsed() >= self.progress.elapsed + INTERVAL {
            watch(self.record(pool, log)?);
        }
        Ok(())
    }

    pub(super) fn record(&mut self, pool: &WorkerPool, log: &mut MetricsLog) -> Result<&Progress> {
        let progress = &mut self.progress;
        (progress.elapsed, progress.mean_return) = (self.started.elapsed(), self.recent.mean());
        progress.replaced = pool.started - pool.process_ids().count() as u64;
        (progress.restores, progress.waiting_for) = (pool.restores, pool.silent_worker());
        progress.note = pool.last_failure.clone().or(progress.note.take());
        let ids = [std::process::id()].into_iter().chain(pool.process_ids());
        progress.processes.splice(.., ids.map(|pid| Process { pid, rss_bytes: rss_bytes_of(pid) }));
        log.append(progress)?;
        log.flush()?;
        Ok(progress)
    }
}
