//! The training step that `bench` times and `estimate` sizes.

use crate::error::error;
use crate::nn::{Loss, Mode, Optimizer, TrainingGraph};
use crate::{DType, Graph, Result};

/// Gives the position of the output that is trained.
pub(super) fn trained_output(network: &Graph) -> Result<usize> {
    let position =
        network.entries()[0].outputs().iter().position(|output| output.dtype() == DType::F32);
    position.ok_or_else(|| error!(Unsupported, "the model has no f32 output to train on"))
}

/// Builds a graph that trains that output towards a target, which is passed after the network's
/// inputs.
pub(super) fn regression(network: &Graph) -> Result<Graph> {
    let mut graph = TrainingGraph::new(network, 0)?;
    let prediction = graph.forward(Mode::Train)?[trained_output(network)?];
    let loss = graph.loss(Loss::Mse, prediction)?;
    graph.minimize("train", loss, &Optimizer::adam())
}
