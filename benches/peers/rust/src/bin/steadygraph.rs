//! steadygraph, through its public API, with weights that came from a restore.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use peers::{Job, Task, Training, Values, serve, serve_outputs};
use steadygraph::nn::{self, Mode, Network, Optimizer};
use steadygraph::rollout::{Batch, CartPole, Exploration, Worker};
use steadygraph::{
    DType, Graph, GraphBuilder, InstructionSet, Model, Options, Publisher, Session, TensorView,
    Trainer, checkpoint, shape,
};

fn main() -> Result<()> {
    let task = Task::from_args()?;
    let case = task.case()?;
    let input = match &case.values {
        Values::Float32(values) => TensorView::new(values.as_slice(), &case.shape)?,
        Values::Int64(values) => TensorView::new(values.as_slice(), &case.shape)?,
    };
    let more = case.more.iter().map(|(values, shape)| TensorView::new(values.as_slice(), shape));
    let more = more.collect::<steadygraph::Result<Vec<_>>>()?;
    let inputs = [vec![input.clone()], more].concat();
    match task.job {
        Job::Load => serve_outputs(|| {
            output(&mut Model::load(&task.frozen()[0], options(&task))?.session()?, &inputs)
        }),
        Job::Run => run(&task, &inputs),
        Job::Restore => restore(&task, &inputs),
        Job::Follow => follow(&task, &inputs),
        Job::Publish => publish(&task, &inputs),
        Job::Train => train(&task, &steadygraph::onnx::load(task.reloadable())?, input),
        Job::Rollout => rollout(&task, input),
    }
}

fn options(task: &Task) -> Options {
    let dtype = if task.dtype == "bf16" { DType::BF16 } else { DType::F32 };
    let options = Options::default().threads(task.threads).dtype(dtype);
    if task.avx2 { options.instruction_set(InstructionSet::Avx2) } else { options }
}

fn load(task: &Task) -> Result<(Model, Session)> {
    let model = Model::load(task.reloadable(), options(task))?;
    let session = model.session()?;
    Ok((model, session))
}

fn output(session: &mut Session, inputs: &[TensorView<'_>]) -> Result<Vec<f32>> {
    Ok(session.run(inputs)?.get(0)?.as_slice::<f32>()?.to_vec())
}

fn run(task: &Task, inputs: &[TensorView<'_>]) -> Result<()> {
    let (model, mut session) = load(task)?;
    model.restore(&task.weights()[0])?;
    serve(|probe| {
        let outputs = session.run(inputs)?;
        probe.record(|| Ok(outputs.get(0)?.as_slice::<f32>()?.to_vec()))
    })
}

fn rollout(task: &Task, input: TensorView<'_>) -> Result<()> {
    const STEPS: usize = 64;
    let model = Model::load(task.reloadable(), options(task))?;
    model.restore(&task.weights()[0])?;
    let mut worker = Worker::new(&model, vec![CartPole::default(); input.shape()[0]], 0)?;
    let (mut session, mut batch) = (model.session()?, Batch::new(&CartPole::default()));
    let inputs = [input];
    serve(|probe| {
        worker.collect(STEPS, Exploration::Greedy, &mut batch)?;
        probe.record(|| output(&mut session, &inputs))
    })
}

fn restore(task: &Task, inputs: &[TensorView<'_>]) -> Result<()> {
    let (model, mut session) = load(task)?;
    let (weights, mut next) = (task.weights(), 0);
    serve(|probe| {
        model.restore(&weights[next])?;
        next = 1 - next;
        probe.record(|| output(&mut session, inputs))
    })
}

fn follow(task: &Task, inputs: &[TensorView<'_>]) -> Result<()> {
    let (model, mut session) = load(task)?;
    let (follower, mut step) = (model.follow(&task.scratch)?, 0);
    let link = |step: u64| task.scratch.join(format!("step_{step}.safetensors"));
    serve(|probe| {
        let file = &task.weights()[step as usize % 2];
        // A higher step with an earlier time would look like the remains of an abandoned run.
        fs::File::open(file)?.set_modified(SystemTime::now())?;
        symlink(file, link(step))?;
        follower.wait_for(step, Duration::from_secs(60));
        ensure!(model.version().step() == Some(step), "{:?}", follower.status());
        step.checked_sub(1).map_or(Ok(()), |old| fs::remove_file(link(old)))?;
        step += 1;
        let output = output(&mut session, inputs)?;
        probe.record(|| Ok(output))
    })
}

fn publish(task: &Task, inputs: &[TensorView<'_>]) -> Result<()> {
    let (model, mut session) = load(task)?;
    let [first, second] = task.weights().map(checkpoint::read);
    let (weights, mut step) = ([first?, second?], 0);
    let mut publisher = Publisher::new(&task.scratch)?;
    serve(|probe| {
        let path = publisher.publish(&weights[step as usize % 2], step)?;
        step += 1;
        probe.record(|| {
            model.restore(path)?;
            output(&mut session, inputs)
        })
    })
}

fn train(task: &Task, network: &Graph, input: TensorView<'_>) -> Result<()> {
    let Training { rate, target } = task.training()?;
    let (shape, target) = ([target.len(), target[0].len()], target.concat());
    let (graph, target) = (regression(network)?, TensorView::new(target.as_slice(), &shape)?);
    let start = |rate| -> Result<_> {
        let mut trainer = Trainer::new(&graph, options(task))?;
        trainer.restore(&task.weights()[0])?;
        Ok((trainer, [input.clone(), target.clone(), TensorView::new(rate, &[])?]))
    };
    let rates = [[rate], [0.0]];
    let (mut checked, mut timed) = (start(&rates[0])?, start(&rates[1])?);
    serve(|probe| {
        let (trainer, inputs) = if probe.is_timed() { &mut timed } else { &mut checked };
        let outputs = trainer.run("train", inputs)?;
        probe.record(|| Ok(outputs.get(0)?.as_slice::<f32>()?.to_vec()))
    })
}

/// A step of Adam that moves the network's output towards a target.
fn regression(network: &Graph) -> Result<Graph> {
    let mut builder = GraphBuilder::new();
    let (g, own) = (&mut builder, &network.entries()[0].inputs()[0]);
    let x = g.input("x", own.dtype(), own.shape())?;
    let y = Network::new(g, "", network)?.forward(g, &[x], Mode::Train)?[0];
    let target = g.input("target", DType::F32, &g.shape(y)?)?;
    let rate = g.input("rate", DType::F32, shape![])?;
    let loss = nn::mse(g, y, target)?;
    let updates = Optimizer::adam().minimize(g, loss, rate)?;
    g.training_entry("train", &[x, target, rate], &[("loss", loss)], updates)?;
    Ok(builder.seal()?)
}
