//! A policy learns CartPole in candle-nn, by REINFORCE, while a steadygraph worker acts on the
//! checkpoints that it publishes.

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, ops};
use std::time::Duration;
use steadygraph::rollout::{self, Batch, CartPole, Exploration, Worker};
use steadygraph::{FollowUpdate, GraphBuilder, Model, Options, Publisher, candle, nn, shape};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const ENVS: usize = 16;
const STEPS_PER_UPDATE: usize = 200;
const HIDDEN: usize = 32;
const DISCOUNT: f32 = 0.98;

fn main() -> Result<()> {
    let folder = tempfile::tempdir()?;

    // The trainer is plain candle.
    let vars = VarMap::new();
    let builder = VarBuilder::from_varmap(&vars, DType::F32, &Device::Cpu);
    let hidden = candle_nn::linear(4, HIDDEN, builder.pp("hidden"))?;
    let head = candle_nn::linear(HIDDEN, 2, builder.pp("head"))?;
    let mut optimizer = AdamW::new_lr(vars.all_vars(), 0.02)?;
    let mut publisher = Publisher::new(&folder)?.in_background();

    // The worker has the same layers under the same names. It could as well be another process.
    let model = Model::new(&policy()?, Options::default())?;
    let follower = model.follow(&folder)?;
    let mut worker = Worker::new(&model, vec![CartPole::default(); ENVS], 0)?;
    let mut batch = Batch::new(&CartPole::default());

    for step in 0..300 {
        let before = model.version();
        candle::publish(&mut publisher, &candle::weights(&vars), step)?;
        if follower.wait_newer(before, Duration::from_secs(30)) == FollowUpdate::Pending {
            return Err(format!("the follower is stuck: {:?}", follower.status()).into());
        }
        if step % 10 == 0 {
            let mean = rollout::evaluate(&model, &mut vec![CartPole::default(); 100], step)?;
            println!("version {:<16} return {mean:>5.1}", model.version());
            if mean >= 475.0 {
                return Ok(publisher.finish()?);
            }
        }
        worker.collect(STEPS_PER_UPDATE, Exploration::Sample, &mut batch)?;

        let observations = Tensor::from_slice(
            batch.observations[0].as_slice::<f32>()?,
            (batch.len(), 4),
            &Device::Cpu,
        )?;
        let actions =
            Tensor::from_slice(batch.actions.as_slice::<i64>()?, (batch.len(), 1), &Device::Cpu)?;
        let logits = head.forward(&hidden.forward(&observations)?.tanh()?)?;
        let log_probs = ops::log_softmax(&logits, 1)?.gather(&actions, 1)?.squeeze(1)?;
        let returns = Tensor::new(discounted_returns(&batch), &Device::Cpu)?;
        let advantages = returns.broadcast_sub(&returns.mean_all()?)?;
        optimizer.backward_step(&(log_probs * advantages)?.mean_all()?.neg()?)?;
    }
    Err("it has not reached a return of 475".into())
}

fn policy() -> steadygraph::Result<steadygraph::Graph> {
    let mut g = GraphBuilder::new();
    let observations = g.input("obs", steadygraph::DType::F32, shape!["batch", 4])?;
    let hidden = nn::Linear::new(&mut g, "hidden", 4, HIDDEN)?.forward(&mut g, observations)?;
    let hidden = g.tanh(hidden)?;
    let logits = nn::Linear::new(&mut g, "head", HIDDEN, 2)?.forward(&mut g, hidden)?;
    g.entry("act", &[observations], &[("logits", logits)])?;
    g.seal()
}

/// An episode that is cut off counts as going on for ever, so only falling is punished.
fn discounted_returns(batch: &Batch) -> Vec<f32> {
    let endless = 1.0 / (1.0 - DISCOUNT);
    let mut returns = vec![endless; batch.len() + ENVS];
    for index in (0..batch.len()).rev() {
        let later = match (batch.terminated[index], batch.truncated[index]) {
            (true, _) => 0.0,
            (false, true) => endless,
            (false, false) => returns[index + ENVS],
        };
        returns[index] = batch.rewards[index] + DISCOUNT * later;
    }
    returns.truncate(batch.len());
    returns
}
