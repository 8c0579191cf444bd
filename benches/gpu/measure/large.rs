//! A model that is large enough for its granules and its copies to show, with two checkpoints.

use crate::Result;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use steadygraph::{
    DType, Graph, GraphBuilder, Model, Options, Session, Tensor, checkpoint, nn, shape,
};

const LAYERS: usize = 7;
/// Of the largest output. The two checkpoints differ by about as much as that output.
const TOLERANCE: f32 = 1e-4;

pub(crate) struct Large {
    /// Its own weights are those of neither checkpoint.
    pub(crate) graph: Graph,
    /// The type that its matrices are stored in.
    pub(crate) dtype: DType,
    pub(crate) checkpoints: [Checkpoint; 2],
    input: Tensor,
}

pub(crate) struct Checkpoint {
    /// With checksums, as a publisher writes it.
    pub(crate) file: PathBuf,
    pub(crate) tensors: BTreeMap<String, Tensor>,
    on_the_cpu: Vec<f32>,
}

impl Large {
    pub(crate) fn write(folder: &Path, width: usize) -> Result<Self> {
        let input: Vec<f32> = (0..width).map(|index| (index as f32).sin()).collect();
        let input = Tensor::new(&input, &[1, width])?;
        let weights =
            |seed| Ok(Model::new(&perceptron(width, seed)?, Options::default())?.weights()?);
        Self::new(folder, (perceptron(width, 0)?, DType::F32), input, weights)
    }

    /// `weights` makes a checkpoint's tensors from a seed.
    pub(crate) fn new(
        folder: &Path,
        (graph, dtype): (Graph, DType),
        input: Tensor,
        weights: impl Fn(u64) -> Result<BTreeMap<String, Tensor>>,
    ) -> Result<Self> {
        let model = Model::new(&graph, Options::default().dtype(dtype))?;
        let checkpoint = |seed| -> Result<_> {
            let (file, tensors) =
                (folder.join(format!("large-{seed}.safetensors")), weights(seed)?);
            checkpoint::write(&file, &tensors)?;
            model.assign(&tensors)?;
            let on_the_cpu = model.session()?.run(&[input.view()])?.get(0)?.as_slice()?.to_vec();
            Ok(Checkpoint { file, tensors, on_the_cpu })
        };
        let checkpoints = [checkpoint(1)?, checkpoint(2)?];
        Ok(Self { graph, dtype, checkpoints, input })
    }

    pub(crate) fn weight_bytes(&self) -> usize {
        let tensors = self.checkpoints[0].tensors.values();
        tensors.filter_map(|tensor| tensor.view().as_bytes().ok()).map(<[u8]>::len).sum()
    }

    /// Runs the session, which must give what the CPU gives with this checkpoint.
    pub(crate) fn check(&self, session: &mut Session, checkpoint: &Checkpoint) -> Result {
        let got: &[f32] = session.run(&[self.input.view()])?.get(0)?.as_slice()?;
        let wanted = &checkpoint.on_the_cpu;
        let limit = TOLERANCE * wanted.iter().fold(0.0, |most, x| x.abs().max(most));
        match got.iter().zip(wanted).all(|(a, b)| (a - b).abs() <= limit) {
            true => Ok(()),
            false => Err("after a restore, the output is not the CPU's".into()),
        }
    }
}

fn perceptron(width: usize, seed: u64) -> Result<Graph> {
    let mut g = GraphBuilder::with_seed(seed);
    let x = g.input("x", DType::F32, shape!["batch", width])?;
    let mut y = x;
    for layer in 0..LAYERS {
        y = nn::Linear::new(&mut g, &format!("layer{layer}"), width, width)?.forward(&mut g, y)?;
        y = g.tanh(y)?;
    }
    g.entry("main", &[x], &[("y", y)])?;
    Ok(g.seal()?)
}
