use super::arguments::{ComputeArgs, EnvName, seconds};
use super::progress::StatusLine;
use super::report::Report;
use super::train_gymnasium::{self, GymnasiumArgs};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::rollout::{
    self, Agent, CartPole, Dqn, DqnSettings, Env, Goal, Job, Ppo, PpoSettings, Taxi,
};
use crate::{DType, Device, Graph, GraphBuilder, Value, nn, shape};
use clap::ValueEnum;
use serde_json::json;
use std::path::PathBuf;
use std::time::Duration;

/// A batch of the built-in environments takes milliseconds.
const WORKER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub(super) struct TrainCommand {
    /// cartpole or taxi, which are built in and learn by PPO and DQN; or, from the Python package,
    /// the id of any Gymnasium environment
    env: String,
    /// The folder for the policy, checkpoints and metrics; it resumes from there [default: runs/ENV]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// Worker processes; with 0 all is done in one process [default: 2, and 0 for Gymnasium]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=256))]
    workers: Option<u16>,
    /// Spread the workers over these, such as cuda:0,cuda:1; --device is the trainer's [default: cpu]
    #[arg(long, value_name = "DEVICES", value_delimiter = ',')]
    worker_devices: Vec<Device>,
    /// Let workers run this many versions behind, and not in turns with the trainer
    #[arg(long, value_name = "N", default_value = "0", value_parser = clap::value_parser!(u8).range(..=64))]
    staleness: u8,
    /// Seeds the weights, the episodes and the exploring
    #[arg(long, value_name = "S", default_value = "0")]
    seed: u64,
    /// Do not stop when it is solved
    #[arg(long)]
    keep_going: bool,
    /// Stop after this long
    #[arg(long, value_name = "S", value_parser = seconds)]
    seconds: Option<Duration>,
    /// Stop at this step of the optimizer
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    #[command(flatten)]
    compute: ComputeArgs,
    #[command(flatten)]
    gymnasium: GymnasiumArgs,
}

impl TrainCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let Ok(env) = EnvName::from_str(&self.env, false) else { return self.in_gymnasium() };
        ensure!(
            !self.gymnasium.is_given(),
            InvalidArgument,
            "--algorithm, --timesteps and --set are for a Gymnasium environment, such as CartPole-v1"
        );
        let (seed, options) = (self.seed, self.compute.options_with_devices(&self.worker_devices)?);
        match env {
            // The goal is above Gymnasium's 475, so that the policy also passes on other episodes.
            EnvName::Cartpole => self.run(
                "cartpole",
                Goal::new(vec![CartPole::default(); 100], 495.0).every(40),
                || {
                    let settings = PpoSettings { seed, ..PpoSettings::default() };
                    Ppo::new(&CartPole::default(), &actor_and_critic(seed)?, settings, options)
                },
            ),
            EnvName::Taxi => {
                self.run("taxi", Goal::new(Taxi::every_start(), 7.5).every(500), || {
                    let settings = DqnSettings { seed, ..DqnSettings::default() };
                    Dqn::new(&Taxi::default(), &taxi_network(seed)?, settings, options)
                })
            }
        }
    }

    fn in_gymnasium(self) -> Result<Report> {
        let own_flags = [
            ("--worker-devices", !self.worker_devices.is_empty()),
            ("--staleness", self.staleness > 0),
            ("--instruction-set", self.compute.instruction_set.is_some()),
            ("--in-place", self.compute.in_place),
        ];
        if let Some((flag, _)) = own_flags.iter().find(|(_, is_given)| *is_given) {
            return Err(error!(Unsupported, "{flag} is only for cartpole and taxi"));
        }
        // This also sets the process's memory limit.
        drop(self.compute.options()?);
        let folder = self.dir.as_deref().map(std::path::Path::to_str);
        ensure!(folder != Some(None), InvalidArgument, "--dir must be valid UTF-8");
        let arguments = json!({
            "env": self.env,
            "dir": folder,
            "workers": self.workers.unwrap_or(0),
            "seed": self.seed,
            "keep_going": self.keep_going,
            "seconds": self.seconds.map(|time| time.as_secs_f64()),
            "steps": self.steps,
            "device": self.compute.device.to_string(),
            "precision": self.compute.precision.to_string(),
            "threads": self.compute.threads,
            "gymnasium": self.gymnasium,
        });
        train_gymnasium::train(&self.env, &arguments)
    }

    fn run<E: Env + Default + 'static, A: Agent>(
        self,
        name: &str,
        goal: Goal<E>,
        make_agent: impl FnOnce() -> Result<A>,
    ) -> Result<Report> {
        let (folder, interrupted) =
            (self.dir.unwrap_or(["runs", name].iter().collect()), rollout::stop_on_signals()?);
        let job = Job::new(&folder, E::default)
            .workers(self.workers.unwrap_or(2).into())
            .worker_devices(self.worker_devices)
            .worker_precision(self.compute.precision)
            .staleness(self.staleness.into());
        let job = job.seed(self.seed).goal(goal).patience(WORKER_TIMEOUT).stop_on(interrupted);
        let job = self
            .seconds
            .into_iter()
            .fold(self.steps.into_iter().fold(job, Job::max_steps), Job::max_time);
        let mut display = StatusLine::new();
        let job = if self.keep_going { job.keep_going() } else { job };
        let mut noted = None;
        let mut show = |progress: &rollout::Progress| {
            if let Some(note) = progress.note.as_ref().filter(|_| progress.note != noted) {
                display.note(note);
                noted = Some(note.clone());
            }
            display.update(|| summary(progress));
        };
        let end = job.run(make_agent, &mut show).map_err(|cause| match cause.kind() {
            ErrorKind::Mismatch => error!(Mismatch, "{cause}, so give another --dir"),
            _ => cause,
        })?;
        show(&end);

        let outcome = match (end.solved, end.resumed_from == Some(end.step)) {
            (true, true) => "already solved; for a fresh start give another --dir".into(),
            (true, false) => format!("solved in {:.2} s", end.elapsed.as_secs_f64()),
            (false, _) if self.steps.is_some_and(|max| end.step >= max) => {
                "not solved yet; raise --steps to go on".into()
            }
            (false, _) => "not solved yet; the same command resumes".into(),
        };
        let text = format!(
            "{}\n{outcome}\nthe policy, checkpoints and metrics are in {}",
            summary(&end),
            folder.display()
        );
        Ok(Report::new(text, crate::stored::to_json(&end)))
    }
}

/// The status line. It stays under 80 columns, since a line that wraps cannot be redrawn.
fn summary(progress: &rollout::Progress) -> String {
    let mean = |mean: Option<f64>| mean.map_or("-".into(), |mean| format!("{mean:.1}"));
    let speed = match progress.waiting_for {
        Some(id) => format!("waiting for worker {id}"),
        None => format!(
            "{:.0}k steps/s  {} MiB",
            progress.transitions as f64 / progress.elapsed.as_secs_f64() / 1e3,
            memory(&progress.processes)
        ),
    };
    let (explored, greedy) = (mean(progress.mean_return), mean(progress.evaluation_return));
    format!("return {explored} (greedy {greedy})  version {}  {speed}", progress.step)
}

/// The resident MiB of the trainer and of each worker or, for many workers, of the largest.
fn memory(processes: &[rollout::Process]) -> String {
    let sizes: Vec<usize> =
        processes.iter().map(|process| process.rss_bytes.unwrap_or(0)).collect();
    let mebibytes = |bytes: &usize| format!("{:.1}", *bytes as f64 / f64::from(1 << 20));
    match &sizes[..] {
        [trainer, workers @ ..] if workers.len() > 2 => {
            let largest = workers.iter().max().unwrap_or(&0);
            format!("{}+{}x{}", trainer >> 20, workers.len(), largest >> 20)
        }
        few => few.iter().map(mebibytes).collect::<Vec<_>>().join("+"),
    }
}

type ActivationFn = fn(&mut GraphBuilder, Value) -> Result<Value>;

/// The layers are named as in a `torch.nn.Sequential`, from `prefix` and `first` on.
fn mlp(
    g: &mut GraphBuilder,
    prefix: &str,
    first: usize,
    mut x: Value,
    widths: &[usize],
    activation: ActivationFn,
) -> Result<Value> {
    for (index, pair) in widths.windows(2).enumerate() {
        if index > 0 {
            x = activation(g, x)?;
        }
        x = nn::Linear::new(g, &format!("{prefix}{}", first + 2 * index), pair[0], pair[1])?
            .forward(g, x)?;
    }
    Ok(x)
}

fn actor_and_critic(seed: u64) -> Result<Graph> {
    let mut g = GraphBuilder::with_seed(seed);
    let obs = g.input("obs", DType::F32, shape!["batch", 4])?;
    let logits = mlp(&mut g, "actor.", 0, obs, &[4, 64, 64, 2], GraphBuilder::tanh)?;
    let value = mlp(&mut g, "critic.", 0, obs, &[4, 64, 64, 1], GraphBuilder::tanh)?;
    g.entry("main", &[obs], &[("logits", logits), ("value", value)])?;
    g.seal()
}

fn taxi_network(seed: u64) -> Result<Graph> {
    let mut g = GraphBuilder::with_seed(seed);
    let obs = g.input("obs", DType::I64, shape!["batch", 1])?;
    let embedded = nn::Embedding::new(&mut g, "0", 500, 10)?.forward(&mut g, obs)?;
    let flat = g.reshape(embedded, shape!["batch", 10])?;
    let values = mlp(&mut g, "", 2, flat, &[10, 50, 50, 6], GraphBuilder::relu)?;
    g.entry("main", &[obs], &[("values", values)])?;
    g.seal()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_live_line_fits_80_columns() {
        for waiting_for in [None, Some(4_194_304)] {
            let progress = rollout::Progress {
                step: 999_999_999,
                elapsed: Duration::from_secs(1),
                transitions: 9_999_999,
                mean_return: Some(-2000.0),
                evaluation_return: Some(-2000.0),
                processes: vec![rollout::Process { pid: 1, rss_bytes: Some(3 << 20) }; 257],
                waiting_for,
                ..Default::default()
            };
            assert!(summary(&progress).len() < 80, "{}", summary(&progress));
        }
    }
}
