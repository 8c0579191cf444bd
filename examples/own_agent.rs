//! A job with its own environment, network and loss: REINFORCE steers a point to the origin with
//! continuous actions, on experience from two worker processes.
//!
//! `cargo run --release --example own_agent [FOLDER]`

use steadygraph::rollout::{self, Agent, Batch, Env, Exploration, Goal, Job, Request, Step};
use steadygraph::{DType, GraphBuilder, Options, Result, TensorView, Trainer, nn, shape};

const EPISODE: u32 = 20;
const NOISE: f64 = 0.1;

/// Each step costs the squared distance that is left.
#[derive(Clone, Default)]
struct Point {
    position: [f32; 2],
    steps: u32,
}

impl Env for Point {
    type Observation = f32;
    type Action = f32;

    fn observation_shape(&self) -> &[usize] {
        &[2]
    }

    fn action_length(&self) -> usize {
        2
    }

    fn reset(&mut self, seed: u64, observation: &mut [f32]) -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(seed);
        *self = Self { position: [(); 2].map(|()| 2.0 * rng.f32() - 1.0), steps: 0 };
        observation.copy_from_slice(&self.position);
        Ok(())
    }

    fn step(&mut self, action: &[f32], observation: &mut [f32]) -> Result<Step> {
        for (x, push) in self.position.iter_mut().zip(action) {
            *x = (*x + push).clamp(-2.0, 2.0);
        }
        self.steps += 1;
        observation.copy_from_slice(&self.position);
        let reward = -self.position.iter().map(|x| x * x).sum::<f32>();
        Ok(Step::new(reward, false, self.steps == EPISODE))
    }
}

struct Reinforce {
    trainer: Trainer,
    all: Batch,
}

impl Reinforce {
    fn new() -> Result<Self> {
        let mut builder = GraphBuilder::new();
        let g = &mut builder;
        let obs = g.input("obs", DType::F32, shape!["batch", 2])?;
        let hidden = nn::Linear::new(g, "hidden", 2, 32)?.forward(g, obs)?;
        let hidden = g.tanh(hidden)?;
        let mean = nn::Linear::new(g, "mean", 32, 2)?.forward(g, hidden)?;

        // The first entry is what the workers run. It explores by itself.
        let draws = g.normal(shape!["batch", 2])?;
        let action = g.expr(mean + draws * NOISE)?;
        g.entry("act", &[obs], &[("action", action)])?;

        // Pull the mean towards actions that did better than the rest, and away from the others.
        let taken = g.input("taken", DType::F32, shape!["batch", 2])?;
        let reward = g.input("reward", DType::F32, shape!["batch"])?;
        let rate = g.input("rate", DType::F32, shape![])?;
        let surprise = (taken - mean).square().sum(&[1]);
        let loss = g.expr((surprise * reward.standardize(0, 1e-8)).mean_all())?;
        let step = nn::Optimizer::adam().minimize(g, loss, rate)?;
        g.training_entry("train", &[obs, taken, reward, rate], &[("loss", loss)], step)?;

        let trainer = Trainer::new(&builder.seal()?, Options::default())?;
        Ok(Self { trainer, all: Batch::new(&Point::default()) })
    }
}

impl Agent for Reinforce {
    fn trainer(&mut self) -> &mut Trainer {
        &mut self.trainer
    }

    fn request(&self) -> Request {
        Request::new(2000, Exploration::Greedy)
    }

    fn learn(&mut self, batches: &[Batch]) -> Result<Option<f32>> {
        self.all.clear();
        batches.iter().try_for_each(|batch| self.all.append(batch))?;
        let ([obs, _], rows) = (self.all.observation_views()?, self.all.len());
        let taken = self.all.actions.view();
        let (reward, rate) =
            (TensorView::new(&self.all.rewards, &[rows])?, TensorView::new(&[3e-3f32], &[])?);
        let outputs = self.trainer.run("train", &[obs, taken, reward, rate])?;
        Ok(Some(outputs.named("loss")?.as_slice()?[0]))
    }
}

fn main() -> Result<()> {
    let folder = std::env::args_os().nth(1).unwrap_or("runs/own_agent".into());
    // The noise alone costs 0.4.
    let goal = Goal::new(vec![Point::default(); 200], -0.45).every(10);
    let job = Job::new(folder, Point::default).workers(2).envs(100).goal(goal).max_steps(5000);
    let end = job.stop_on(rollout::stop_on_signals()?).run(Reinforce::new, |progress| {
        println!(
            "step {:>4}: mean return {:.2}",
            progress.step,
            progress.mean_return.unwrap_or(f64::NAN)
        );
    })?;
    println!(
        "{} at step {}: {:.2?}",
        if end.solved { "solved" } else { "stopped" },
        end.step,
        end.evaluation_return.unwrap_or(f64::NAN)
    );
    Ok(())
}
