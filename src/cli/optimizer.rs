//! The arguments that choose an optimizer and its rate.

use super::arguments::{count, sorted_values};
use crate::error::{Result, ensure};
use crate::fit::{Decay, Schedule};
use crate::nn::Optimizer;
use clap::{ValueEnum, value_parser};

#[derive(clap::Args)]
#[command(next_help_heading = "Learning")]
pub(super) struct OptimizerArgs {
    /// Each has PyTorch's defaults, but sgd has momentum
    #[arg(long, value_enum, default_value = "adam")]
    optimizer: OptimizerName,
    /// The learning rate at its peak [default: 0.001, and 0.01 for sgd]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    lr: Option<f64>,
    /// The momentum, or Adam's first beta [default: 0.9, and 0 for rmsprop]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    momentum: Option<f64>,
    /// The decay of every trained variable [default: 0, and 0.01 for adamw]
    #[arg(long, value_name = "X", value_parser = non_negative)]
    weight_decay: Option<f64>,
    /// Scale the gradients down to at most this norm
    #[arg(long, value_name = "X", value_parser = non_negative)]
    clip_norm: Option<f64>,
    /// Take each step along the mean gradient of N batches
    #[arg(long, value_name = "N", default_value = "1", value_parser = count(1 << 24))]
    pub(super) accumulate: usize,
    /// Raise the rate in a line over the first N steps
    #[arg(long, value_name = "N", default_value = "0")]
    warmup: u64,
    /// How the rate then falls [default: it stays]
    #[arg(long, value_enum, requires = "decay_steps")]
    schedule: Option<Decay>,
    /// The schedule's length, counted from step 0; it is not --steps, so that a run can go on
    #[arg(long, value_name = "N", requires = "schedule", value_parser = value_parser!(u64).range(1..))]
    decay_steps: Option<u64>,
    /// Train just this layer, or those under this prefix; may be repeated
    #[arg(long, value_name = "NAME")]
    train_only: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OptimizerName {
    Adam,
    Adamw,
    Sgd,
    Rmsprop,
}

impl OptimizerArgs {
    pub(super) fn optimizer(&self) -> Optimizer {
        let optimizer = match self.optimizer {
            OptimizerName::Adam => Optimizer::adam(),
            OptimizerName::Adamw => Optimizer::adamw(),
            OptimizerName::Sgd => Optimizer::sgd(),
            OptimizerName::Rmsprop => Optimizer::rmsprop(),
        };
        let optimizer = optimizer.momentum(self.momentum()).weight_decay(self.weight_decay());
        let optimizer = self.clip_norm.into_iter().fold(optimizer, Optimizer::clip_norm);
        self.train_only.iter().fold(optimizer, |optimizer, name| optimizer.only(name))
    }

    pub(super) fn schedule(&self) -> Result<Schedule> {
        let (warmup, decay) = (self.warmup, self.schedule.zip(self.decay_steps));
        ensure!(
            decay.is_none_or(|(decay, end)| decay == Decay::Step || end > warmup),
            InvalidArgument,
            "--decay-steps counts from step 0, so it must be more than --warmup"
        );
        Ok(Schedule { peak: self.lr(), warmup, decay })
    }

    /// Each flag with its value, whether that was given or is the default.
    pub(super) fn settings(&self) -> [(&'static str, Option<String>); 10] {
        [
            ("--optimizer", name(self.optimizer)),
            ("--lr", Some(self.lr().to_string())),
            ("--momentum", Some(self.momentum().to_string())),
            ("--weight-decay", Some(self.weight_decay().to_string())),
            ("--clip-norm", self.clip_norm.map(|norm| norm.to_string())),
            ("--accumulate", Some(self.accumulate.to_string())),
            ("--warmup", Some(self.warmup.to_string())),
            ("--schedule", self.schedule.and_then(name)),
            ("--decay-steps", self.decay_steps.map(|steps| steps.to_string())),
            ("--train-only", sorted_values(&self.train_only)),
        ]
    }

    fn lr(&self) -> f64 {
        self.lr.unwrap_or(if self.optimizer == OptimizerName::Sgd { 0.01 } else { 0.001 })
    }

    fn momentum(&self) -> f64 {
        self.momentum.unwrap_or(if self.optimizer == OptimizerName::Rmsprop { 0.0 } else { 0.9 })
    }

    fn weight_decay(&self) -> f64 {
        self.weight_decay.unwrap_or(if self.optimizer == OptimizerName::Adamw { 0.01 } else { 0.0 })
    }
}

fn name(value: impl ValueEnum) -> Option<String> {
    value.to_possible_value().map(|value| value.get_name().into())
}

fn non_negative(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok().filter(|number: &f64| *number >= 0.0 && number.is_finite());
    number.ok_or("expected a number that is at least 0, such as 0.1 or 3e-4")
}
