//! steadygraph, through its public API, with weights that came from a restore.

use anyhow::Result;
use peers::{Job, Task, Training, Values, serve};
use steadygraph::nn::{self, Mode, Network, Optimizer};
use steadygraph::rollout::{Batch, CartPole, Exploration, Worker};
use steadygraph::{
    DType, Graph, GraphBuilder, InstructionSet, Model, Options, TensorView, Trainer, shape,
};

fn main() -> Result<()> {
    let task = Task::from_args()?;
    let case = task.case()?;
    let input = match &case.values {
        Values::Float32(values) => TensorView::new(values.as_slice(), &case.shape)?,
        Values::Int64(values) => TensorView::new(values.as_slice(), &case.shape)?,
    };
    let graph = steadygraph::onnx::load(task.reloadable())?;
    let more = case.more.iter().map(|(values, shape)| TensorView::new(values.as_slice(), shape));
    let more = more.collect::<steadygraph::Result<Vec<_>>>()?;
    match task.job {
        Job::Run => run(&task, &graph, &[vec![input], more].concat()),
        Job::Restore => restore(&task, &graph, input),
        Job::Train => train(&task, &graph, input),
        Job::Rollout => rollout(&task, &graph, input),
    }
}

fn options(task: &Task) -> Options {
    let options = Options::default().threads(task.threads);
    if task.avx2 { options.instruction_set(InstructionSet::Avx2) } else { options }
}

fn run(task: &Task, graph: &Graph, inputs: &[TensorView<'_>]) -> Result<()> {
    let model = Model::new(graph, options(task))?;
    let mut session = model.session()?;
    model.restore(&task.weights()[0])?;
    serve(|probe| {
        let outputs = session.run(inputs)?;
        probe.record(|| Ok(outputs.get(0)?.as_slice::<f32>()?.to_vec()))
    })
}

fn rollout(task: &Task, graph: &Graph, input: TensorView<'_>) -> Result<()> {
    const STEPS: usize = 64;
    let model = Model::new(graph, options(task))?;
    model.restore(&task.weights()[0])?;
    let mut worker = Worker::new(&model, vec![CartPole::default(); input.shape()[0]], 0)?;
    let (mut session, mut batch) = (model.session()?, Batch::new(&CartPole::default()));
    let inputs = [input];
    serve(|probe| {
        worker.collect(STEPS, Exploration::Greedy, &mut batch)?;
        probe.record(|| Ok(session.run(&inputs)?.get(0)?.as_slice::<f32>()?.to_vec()))
    })
}

fn restore(task: &Task, graph: &Graph, input: TensorView<'_>) -> Result<()> {
    let model = Model::new(graph, options(task))?;
    let (mut session, inputs) = (model.session()?, [input]);
    let (weights, mut next) = (task.weights(), 0);
    serve(|probe| {
        model.restore(&weights[next])?;
        next = 1 - next;
        probe.record(|| {
            let outputs = session.run(&inputs)?;
            Ok(outputs.get(0)?.as_slice::<f32>()?.to_vec())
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
