//! tract, reusing one state and one input tensor.

use std::path::Path;

use anyhow::Result;
use peers::{Job, Task, Values, serve, serve_outputs, serve_reloads};
use tract_linalg::multithread::{Executor, set_default_executor};
use tract_onnx::prelude::*;

fn main() -> Result<()> {
    let task = Task::from_args()?;
    let case = task.case()?;
    let input = TValue::from(match &case.values {
        Values::Float32(values) => Tensor::from_shape(&case.shape, values)?,
        Values::Int64(values) => Tensor::from_shape(&case.shape, values)?,
    });

    if task.threads > 1 {
        set_default_executor(Executor::multithread(task.threads));
    }
    let files = task.frozen();
    let load = |path: &Path| {
        tract_onnx::onnx().model_for_path(path)?.into_optimized()?.into_runnable()?.spawn()
    };

    match task.job {
        Job::Run => {
            let mut state = load(&files[0])?;
            serve(|probe| {
                let outputs = state.run(tvec![input.clone()])?;
                probe.record(|| elements(&outputs[0]))
            })
        }
        Job::Load => serve_outputs(|| elements(&load(&files[0])?.run(tvec![input.clone()])?[0])),
        Job::Restore => {
            serve_reloads(&files, load, |mut state| elements(&state.run(tvec![input.clone()])?[0]))
        }
        _ => anyhow::bail!("tract only loads, runs and restores"),
    }
}

fn elements(tensor: &Tensor) -> Result<Vec<f32>> {
    Ok(tensor.to_plain_array_view::<f32>()?.iter().copied().collect())
}
