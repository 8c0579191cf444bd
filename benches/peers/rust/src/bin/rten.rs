//! rten, with or without prepacked weights. `RTEN_NUM_THREADS` sizes its pool.

use std::path::Path;

use anyhow::Result;
use peers::{Job, Task, Values, serve, serve_outputs, serve_reloads};
use rten::{Model, ModelOptions, Value};

fn main() -> Result<()> {
    let task = Task::from_args()?;
    let case = task.case()?;
    let input = match case.values {
        Values::Float32(values) => Value::from_shape(case.shape, values)?,
        // rten narrows every i64 in a model to i32.
        Values::Int64(values) => {
            let narrow = values.into_iter().map(i32::try_from);
            Value::from_shape(case.shape, narrow.collect::<Result<Vec<_>, _>>()?)?
        }
    };

    let files = task.frozen();
    let prepack = task.convention == "prepacked";
    let load =
        |path: &Path| Ok(ModelOptions::with_all_ops().prepack_weights(prepack).load_file(path)?);
    let output = |model: Model| elements(model.run_one((&input).into(), None)?);

    // From outside the pool, each run would pay for a hand-over to one of its threads.
    rten::thread_pool().run(|| match task.job {
        Job::Run => {
            let model = load(&files[0])?;
            serve(|probe| {
                let output = model.run_one((&input).into(), None)?;
                probe.record(|| elements(output))
            })
        }
        Job::Load => serve_outputs(|| output(load(&files[0])?)),
        Job::Restore => serve_reloads(&files, load, output),
        _ => anyhow::bail!("rten only loads, runs and restores"),
    })
}

fn elements(matrix: Value) -> Result<Vec<f32>> {
    Ok(matrix.into_shape_vec::<f32, 2>()?.1)
}
