//! Graphs of any size, in shapes that strain different parts of the compiler.

use steadygraph::nn::{BatchNorm, Linear, Mode, Optimizer};
use steadygraph::{DType, Graph, GraphBuilder, Model, Options, Result, Tensor, Trainer, Value};
use steadygraph::{TensorView, shape};

const WIDTH: usize = 4;

/// It repeats something this many times, from `[batch, WIDTH]` on.
type Build = fn(&mut GraphBuilder, Value, usize) -> Result<Value>;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) name: &'static str,
    build: Build,
    trains: bool,
}

pub(crate) const SHAPES: [Shape; 8] = [
    Shape { name: "elementwise chain", build: chain, trains: false },
    Shape { name: "chain of layers", build: layers, trains: false },
    Shape { name: "fan-in, all live", build: fan, trains: false },
    Shape { name: "fan-in, mixed sizes", build: ragged_fan, trains: false },
    Shape { name: "chain and gradient", build: |g, x, n| gradient(g, x, n, chain), trains: false },
    Shape { name: "fan-in and gradient", build: |g, x, n| gradient(g, x, n, fan), trains: false },
    Shape { name: "scans and gradient", build: |g, x, n| gradient(g, x, n, scans), trains: false },
    Shape { name: "norms, layers, Adam", build: normed_layers, trains: true },
];

fn chain(g: &mut GraphBuilder, x: Value, count: usize) -> Result<Value> {
    (0..count).try_fold(x, |x, _| g.tanh(x))
}

fn layers(g: &mut GraphBuilder, x: Value, count: usize) -> Result<Value> {
    (0..count).try_fold(x, |x, index| {
        let affine = Linear::new(g, &format!("fc{index}"), WIDTH, WIDTH)?.forward(g, x)?;
        g.tanh(affine)
    })
}

fn normed_layers(g: &mut GraphBuilder, mut x: Value, count: usize) -> Result<Value> {
    let mut inputs = WIDTH;
    for index in 0..count {
        let outputs = 2 + index * index % 23;
        let affine = Linear::new(g, &format!("fc{index}"), inputs, outputs)?.forward(g, x)?;
        let norm = BatchNorm::new(g, &format!("norm{index}"), outputs)?.epsilon(1.0);
        let normed = norm.forward(g, affine, Mode::Train)?;
        (x, inputs) = (g.tanh(normed)?, outputs);
    }
    Ok(x)
}

fn fan(g: &mut GraphBuilder, mut x: Value, count: usize) -> Result<Value> {
    let links = (0..count).map(|_| g.tanh(x).inspect(|&link| x = link));
    let links = links.collect::<Result<Vec<_>>>()?;
    g.concat(&links, 1)
}

fn ragged_fan(g: &mut GraphBuilder, x: Value, count: usize) -> Result<Value> {
    let (mut rng, mut parts) = (fastrand::Rng::with_seed(1), vec![x]);
    for index in 0..count {
        let column = g.slice(parts[index], 1, 0, 1)?;
        let wide = g.broadcast(column, shape!["batch", rng.usize(2..200)])?;
        parts.push(g.tanh(wide)?);
    }
    g.concat(&parts, 1)
}

fn scans(g: &mut GraphBuilder, x: Value, count: usize) -> Result<Value> {
    let start = g.constant(Tensor::new(&[0f32; WIDTH], &[WIDTH])?)?;
    (0..count).try_fold(x, |x, _| {
        let (_, stacked) = g.scan(&[x], &[start], false, |g, items, carries| {
            let next = g.maximum(items[0], carries[0])?;
            Ok((vec![next], vec![next]))
        })?;
        Ok(stacked[0])
    })
}

fn gradient(g: &mut GraphBuilder, x: Value, count: usize, build: Build) -> Result<Value> {
    let y = build(g, x, count)?;
    let loss = g.sum(y, &[0, 1])?;
    Ok(g.gradients(loss, &[x])?[0].unwrap())
}

impl Shape {
    /// The repeats that give about so many nodes.
    pub(crate) fn repeats_for(self, nodes: usize) -> usize {
        let [few, more] = [10, 20].map(|count| self.graph(count).unwrap().node_count());
        nodes * 10 / (more - few)
    }

    pub(crate) fn graph(self, repeats: usize) -> Result<Graph> {
        let mut g = GraphBuilder::new();
        let x = g.input("x", DType::F32, shape!["batch", WIDTH])?;
        let y = (self.build)(&mut g, x, repeats)?;
        if self.trains {
            let (loss, rate) = (g.mean(y, &[0, 1])?, g.scalar_like(y, 0.01)?);
            let step = Optimizer::adam().clip_norm(1.0).minimize(&mut g, loss, rate)?;
            g.training_entry("main", &[x], &[("y", loss)], step)?;
        } else {
            g.entry("main", &[x], &[("y", y)])?;
        }
        g.seal()
    }

    /// Builds, compiles, runs and drops it. Gives its nodes, and the first element of its output.
    pub(crate) fn live_once(self, repeats: usize) -> Result<(usize, f32)> {
        let (graph, options) = (self.graph(repeats)?, Options::default().threads(1));
        let inputs =
            [TensorView::new(&[0.5f32, 1.0, -1.0, 0.1, 0.2, 0.3, 0.4, -2.0], &[2, WIDTH])?];
        let first = match self.trains {
            true => Trainer::new(&graph, options)?.run("main", &inputs)?.named("y")?.to_tensor(),
            false => Model::new(&graph, options)?.session()?.run(&inputs)?.named("y")?.to_tensor(),
        };
        Ok((graph.node_count(), first?.as_slice()?[0]))
    }
}
