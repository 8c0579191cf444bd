//! candle, from its own layers. `RAYON_NUM_THREADS` sizes its pool.

use std::path::Path;

use anyhow::{Context, Result};
use candle_core::{Device, Tensor, safetensors};
use candle_nn::{Activation, Conv2d, Conv2dConfig, Embedding, Linear, Module, Sequential};
use peers::{Job, Layer, Task, Values, serve, serve_reloads};

fn main() -> Result<()> {
    let task = Task::from_args()?;
    let case = task.case()?;
    let input = match case.values {
        Values::Float32(values) => Tensor::from_vec(values, case.shape, &Device::Cpu)?,
        Values::Int64(values) => Tensor::from_vec(values, case.shape, &Device::Cpu)?,
    };

    let files = task.weights();
    let load = |path: &Path| build(&task, &case.layers, path);

    // From outside the pool, each parallel product would pay for a hand-over to it.
    candle_core::utils::with_threadpool(|| match task.job {
        Job::Run => {
            let network = load(&files[0])?;
            serve(|probe| {
                let output = network.forward(&input)?;
                probe.record(|| elements(&output))
            })
        }
        Job::Restore => serve_reloads(&files, load, |network| elements(&network.forward(&input)?)),
        _ => anyhow::bail!("candle only runs and restores"),
    })
}

fn elements(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.flatten_all()?.to_vec1()?)
}

fn build(task: &Task, layers: &[Layer], checkpoint: &Path) -> Result<Sequential> {
    let mut weights = safetensors::load(checkpoint, &Device::Cpu)?;
    let mut network = candle_nn::seq();
    for (index, layer) in layers.iter().enumerate() {
        let mut take = |name: &str| {
            let key = format!("{index}.{name}");
            weights.remove(&key).with_context(|| format!("the checkpoint lacks {key}"))
        };
        network = match layer {
            &Layer::Conv2d { stride } => {
                let config = Conv2dConfig { stride, ..Default::default() };
                network.add(Conv2d::new(take("weight")?, Some(take("bias")?), config))
            }
            Layer::Embedding => {
                let table = take("weight")?;
                let width = table.dim(1)?;
                network.add(Embedding::new(table, width))
            }
            Layer::Flatten => network.add_fn(|x| x.flatten_from(1)),
            Layer::Linear => {
                let mut weight = take("weight")?;
                if task.convention == "transposed" {
                    // The same matrix, stored so that the product reads it row by row.
                    weight = weight.t()?.contiguous()?.t()?;
                }
                network.add(Linear::new(weight, Some(take("bias")?)))
            }
            Layer::ReLU => network.add(Activation::Relu),
            Layer::Tanh => network.add_fn(Tensor::tanh),
            Layer::Other => anyhow::bail!("layer {index} is of an unknown kind"),
        };
    }
    Ok(network)
}
