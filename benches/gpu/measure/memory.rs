//! Memory figures, from the driver beside the ledger. The runner judges them.

use crate::driver::Context;
use crate::large::Large;
use crate::{Result, on_gpu};
use serde_json::{Value, json};
use std::path::Path;
use steadygraph::cuda::{self, MemoryPolicy};
use steadygraph::memory::Purpose;
use steadygraph::{ErrorKind, Model, RestorePolicy, Session, Tensor, checkpoint, onnx};

/// Both banks have then been launched, built as graphs and replayed.
const WARM_UP: usize = 8;

fn reading(context: &Context) -> Result<Value> {
    let ledger = cuda::memory(0).unwrap_or_default();
    Ok(json!({"driver": context.taken_bytes()?, "ledger": ledger.reserved_bytes}))
}

/// A policy of `tests/fixtures/policies` at work.
struct Worker<'a> {
    folder: &'a Path,
    model: Model,
    session: Session,
    input: Tensor,
}

impl<'a> Worker<'a> {
    fn start(folder: &'a Path) -> Result<Self> {
        let model = Model::new(&onnx::load(folder.join("dynamo.onnx"))?, on_gpu())?;
        let inputs = checkpoint::read(folder.join("input.safetensors"))?;
        let input = inputs.into_values().next().ok_or("the fixture has no input")?;
        Ok(Self { folder, session: model.session()?, model, input })
    }

    fn restore_and_run(&mut self, times: usize) -> Result {
        for file in ["a.safetensors", "b.safetensors"].iter().cycle().take(times) {
            self.model.restore(self.folder.join(file))?;
            self.session.run(&[self.input.view()])?;
        }
        Ok(())
    }
}

pub(crate) fn taxi(folder: &Path) -> Result<Value> {
    let context = Context::open()?;
    let mut worker = Worker::start(folder)?;
    let loaded = reading(&context)?;
    worker.restore_and_run(WARM_UP)?;
    Ok(json!({"loaded": loaded, "warm": reading(&context)?}))
}

pub(crate) fn growth(folder: &Path, restores: usize) -> Result<Value> {
    let context = Context::open()?;
    let mut worker = Worker::start(folder)?;
    worker.restore_and_run(WARM_UP)?;
    let (before, growths) = (reading(&context)?, worker.model.memory().growths);
    worker.restore_and_run(restores)?;
    Ok(json!({
        "restores": restores,
        "before": before,
        "after": reading(&context)?,
        "growths": worker.model.memory().growths - growths,
    }))
}

/// Two lives of a model. What the driver keeps for itself at first use shows in the first alone.
pub(crate) fn release(large: &Large) -> Result<Value> {
    let context = Context::open()?;
    let life = || -> Result<Value> {
        let model = Model::new(&large.graph, on_gpu())?;
        let mut session = model.session()?;
        model.trim();
        let loaded = reading(&context)?;
        for checkpoint in large.checkpoints.iter().cycle().take(WARM_UP / 2) {
            model.restore(&checkpoint.file)?;
            large.check(&mut session, checkpoint)?;
        }
        let warm = reading(&context)?;
        session.trim();
        model.trim();
        let trimmed = reading(&context)?;
        drop((session, model));
        let dropped = reading(&context)?;
        Ok(json!({"loaded": loaded, "warm": warm, "trimmed": trimmed, "dropped": dropped}))
    };
    Ok(json!({"weights": large.weight_bytes(), "first": life()?, "second": life()?}))
}

pub(crate) fn in_place(large: &Large) -> Result<Value> {
    let context = Context::open()?;
    let limit = large.weight_bytes() * 6 / 5 + arena_bytes(large)?;
    cuda::set_memory_policy(0, MemoryPolicy::Limit(limit))?;

    // Unless the limit stops a swap, success under it proves nothing.
    let swap = Model::new(&large.graph, on_gpu())?.restore(&large.checkpoints[0].file);
    let swap_refused = swap.is_err_and(|cause| cause.kind() == ErrorKind::OutOfMemory);

    let model = Model::new(&large.graph, on_gpu().restore_policy(RestorePolicy::InPlace))?;
    let mut session = model.session()?;
    for checkpoint in &large.checkpoints {
        model.restore(&checkpoint.file)?;
        large.check(&mut session, checkpoint)?;
    }
    Ok(json!({
        "weights": large.weight_bytes(),
        "limit": limit,
        "swap_refused": swap_refused,
        "restored": reading(&context)?,
        "ledger_peak": cuda::memory(0).unwrap_or_default().peak_bytes,
    }))
}

fn arena_bytes(large: &Large) -> Result<usize> {
    let model = Model::new(&large.graph, on_gpu())?;
    let mut session = model.session()?;
    session.reserve(&[("batch", 1)])?;
    let arenas = model.memory().blocks.into_iter().filter(|block| block.purpose == Purpose::Arena);
    Ok(arenas.map(|block| block.committed_bytes).sum())
}
