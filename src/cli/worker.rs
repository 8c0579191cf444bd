use super::arguments::{BindingArgs, EnvName, ModelArgs, count, seconds};
use super::progress::StatusLine;
use super::report::Report;
use crate::memory::{ProcessUsage, human_bytes};
use crate::rollout::{self, Batch, CartPole, Env, Exploration, RecentReturns, Taxi};
use crate::{FollowOptions, FollowStatus, Model, Options, Result, Version};
use serde_json::json;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub(super) struct WorkerCommand {
    #[command(flatten)]
    model: ModelArgs,
    /// The environment to act in
    #[arg(long)]
    env: EnvName,
    /// A folder of checkpoints or one that is rewritten, also as an s3:// URL; it need not exist yet
    #[arg(long, value_name = "LOCATION")]
    follow: PathBuf,
    /// Wait this long for the first checkpoint, and fail if none is restored
    #[arg(long, value_name = "S", value_parser = seconds)]
    wait: Option<Duration>,
    /// Hold the weights once for all workers on this machine that follow the location so
    #[arg(long)]
    shared: bool,
    /// The most threads that a restore uses [default: 1 on the CPU, and --threads on a GPU]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    follower_threads: Option<usize>,
    /// Environments that step together, as one batch
    #[arg(long, value_name = "N", default_value = "1", value_parser = count(1 << 20))]
    envs: usize,
    /// Stop after this long, if the finished marker or a signal has not come first
    #[arg(long, value_name = "S", value_parser = seconds)]
    seconds: Option<Duration>,
    /// Seeds the starts of episodes, and a policy that samples [default: from the system]
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
    #[command(flatten)]
    names: BindingArgs,
}

struct WorkerStats {
    started: Instant,
    steps: u64,
    episodes: u64,
    recent: RecentReturns,
    /// The version that took the last action.
    version: Version,
}

impl WorkerCommand {
    pub(super) fn execute(self) -> Result<Report> {
        match self.env {
            EnvName::Cartpole => self.act_in::<CartPole>(CartPole::MAX_STEPS),
            EnvName::Taxi => self.act_in::<Taxi>(Taxi::MAX_STEPS),
        }
    }

    fn act_in<E: Env + Clone + Default>(self, longest_episode: u32) -> Result<Report> {
        /// How often the clock, the follower and signals are looked at.
        const STEPS_PER_POLL: usize = 64;
        let (interrupted, options) = (rollout::stop_on_signals()?, self.model.options()?);
        let options = self.follower_threads.into_iter().fold(options, Options::follower_threads);
        let model = self.model.model(self.names.adapt(options, self.wait.is_some()))?;
        let following = FollowOptions::new().binding(&self.names.binding()).shared(self.shared);
        let following = self.wait.into_iter().fold(following, FollowOptions::wait);
        let follower = model.follow_with_options(&self.follow, following)?;
        let seed = self.seed.unwrap_or_else(crate::seed::entropy);
        let mut worker = rollout::Worker::new(&model, vec![E::default(); self.envs], seed)?;

        let (started, recent) = (Instant::now(), RecentReturns::new(self.envs));
        let mut stats =
            WorkerStats { started, steps: 0, episodes: 0, recent, version: model.version() };
        let (mut batch, mut progress) = (Batch::new(&E::default()), StatusLine::new());
        let (mut last_error, mut last_step) = (None, None);
        let status = loop {
            stats.version = worker.collect(
                STEPS_PER_POLL.div_ceil(self.envs),
                Exploration::Greedy,
                &mut batch,
            )?;
            stats.steps += batch.len() as u64;
            stats.episodes += batch.episode_returns.len() as u64;
            stats.recent.add(&batch.episode_returns);

            let status = follower.status();
            let fault = status.last_error.as_ref().map(ToString::to_string);
            if let Some(fault) = fault.as_ref().filter(|_| fault != last_error) {
                progress.note(&format!("still on version {}: {fault}", status.version));
            }
            last_error = fault;
            progress.update(|| stats.summary(&status, &model));
            // The last weights get the time to fill the window of the mean return.
            let grace = u64::from(longest_episode) * (100 + 2 * self.envs as u64);
            last_step = status.finished.then(|| last_step.unwrap_or(stats.steps + grace));
            let is_over = last_step.is_some_and(|last| stats.steps >= last);
            let is_late = self.seconds.is_some_and(|limit| started.elapsed() >= limit);
            if is_over || is_late || interrupted.load(Relaxed) {
                break status;
            }
        };
        if status.restores == 0 {
            progress.note(
                "warning: no checkpoint was restored, so it acted on the model's own weights",
            );
        }
        let usage = ProcessUsage::now().ok();
        let json = json!({
            "steps": stats.steps, "episodes": stats.episodes, "mean_return": stats.recent.mean(),
            "restores": status.restores, "refused": status.refused, "last_error": last_error,
            "version": stats.version.sequence(), "generation": stats.version.generation(),
            "step": stats.version.step(),
            "stale_seconds": status.stale_for.as_secs_f64(),
            "age_seconds": status.age.map(|age| age.as_secs_f64()),
            "restore_seconds": status.restore_time.map(|time| time.as_secs_f64()),
            "held_step": status.held_step, "restorer": status.restorer, "stragglers": status.stragglers,
            "finished": status.finished, "seconds": started.elapsed().as_secs_f64(),
            "nodes": model.node_count(),
            "private_bytes": usage.map(|usage| usage.private_bytes),
            "rss_bytes": usage.map(|usage| usage.rss_bytes),
            "peak_rss_bytes": usage.map(|usage| usage.peak_rss_bytes),
        });
        Ok(Report::new(stats.summary(&status, &model), json))
    }
}

impl WorkerStats {
    fn summary(&self, status: &FollowStatus, model: &Model) -> String {
        let memory = ProcessUsage::now().map_or(String::new(), |usage| {
            let [private, resident] = [usage.private_bytes, usage.rss_bytes].map(human_bytes);
            format!("{private} private, {resident} resident")
        });
        format!(
            "return {}  version {}  refused {}  {:.2} M steps/s  {} nodes  {memory}",
            self.recent.mean().map_or("-".into(), |mean| format!("{mean:.1}")),
            self.version,
            status.refused,
            self.steps as f64 / self.started.elapsed().as_secs_f64() / 1e6,
            model.node_count(),
        )
    }
}
