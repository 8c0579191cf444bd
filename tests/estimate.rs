//! An estimate is never under the ledger's peak, and at most 10% over it.

mod common;

use common::*;
use steadygraph::nn::{self, Optimizer};
use steadygraph::{DType, ErrorKind, Estimate, Graph, GraphBuilder, Model, Options, RestorePolicy};
use steadygraph::{Tensor, Trainer, Value, Window, checkpoint, shape};

#[track_caller]
fn assert_close(estimated: usize, peak: usize, what: &dyn std::fmt::Debug) {
    assert!((peak..=peak + peak / 10).contains(&estimated), "{what:?}: {estimated} for {peak}");
}

fn assert_adds_up(estimate: &Estimate) {
    let kinds = [
        estimate.weights_bytes,
        estimate.packed_bytes,
        estimate.standby_bytes,
        estimate.arena_bytes,
        estimate.state_bytes,
        estimate.gradients_bytes,
        estimate.optimizer_bytes,
        estimate.buffers_bytes,
    ];
    assert_eq!(kinds.iter().sum::<usize>(), estimate.total_bytes);
}

/// Restores twice, runs at the sizes, and compares.
fn assert_model_estimate(graph: &Graph, sizes: &[(&str, usize)]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
        let options = Options::default().restore_policy(policy);
        let (estimate, model) =
            (Model::estimate(graph, &options, sizes).unwrap(), Model::new(graph, options).unwrap());
        let mut session = model.session().unwrap();
        session.reserve(sizes).unwrap();
        checkpoint::write(&file, &model.weights().unwrap()).unwrap();
        let all = steadygraph::Binding::new().only("*").allow_infinite("*");
        (0..2).for_each(|_| _ = model.restore_with(&file, &all).unwrap());
        assert_close(estimate.total_bytes, model.memory().peak_bytes, &(policy, graph.entries()));
        assert_adds_up(&estimate);
    }
}

/// A network of the benchmark, with its input's shape after the batch, and its number of outputs.
fn workload(name: &str) -> (Graph, Vec<usize>, usize) {
    let (features, widths): (&[usize], &[usize]) = match name {
        "cartpole" => (&[4], &[4, 64, 64, 2]),
        "taxi" => (&[], &[10, 50, 50, 6]),
        "humanoid" => (&[376], &[376, 256, 256, 17]),
        _ => (&[4, 84, 84], &[3136, 512, 6]),
    };
    let build = || {
        let mut builder = GraphBuilder::new();
        let (g, dtype) = (&mut builder, if name == "taxi" { DType::I64 } else { DType::F32 });
        let dims: Vec<_> = shape!["batch"]
            .iter()
            .cloned()
            .chain(features.iter().map(|&length| length.into()))
            .collect();
        let x = g.input("x", dtype, &dims)?;
        let mut y: Value = if name == "taxi" {
            nn::Embedding::new(g, "table", 500, 10)?.forward(g, x)?
        } else {
            x
        };
        for (inputs, outputs, size, stride) in
            [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)].into_iter().filter(|_| name == "nature")
        {
            let window = Window::default().stride(&[stride; 2]);
            y = nn::Conv::new(g, &format!("conv{size}"), inputs, outputs, &[size; 2], window)?
                .forward(g, y)?;
            y = g.relu(y)?;
        }
        y = g.reshape(y, shape!["batch", widths[0]])?;
        for (index, pair) in widths.windows(2).enumerate() {
            y = if index > 0 { g.relu(y)? } else { y };
            y = nn::Linear::new(g, &format!("fc{index}"), pair[0], pair[1])?.forward(g, y)?;
        }
        g.entry("act", &[x], &[("y", y)])?;
        let (target, rate) =
            (g.input("target", DType::F32, &g.shape(y)?)?, g.input("rate", DType::F32, shape![])?);
        let loss = nn::mse(g, y, target)?;
        let step = Optimizer::adam().minimize(g, loss, rate)?;
        g.training_entry("train", &[x, target, rate], &[("loss", loss)], step)?;
        builder.seal()
    };
    (build().unwrap(), features.into(), widths[widths.len() - 1])
}

#[test]
fn the_workloads_of_the_benchmark_running_and_training() {
    for (name, batches) in
        [("cartpole", [1, 64]), ("taxi", [1, 64]), ("humanoid", [1, 256]), ("nature", [1, 8])]
    {
        let (graph, features, outputs) = workload(name);
        for batch in batches {
            let sizes = [("batch", batch)];
            assert_model_estimate(&graph, &sizes);

            let estimate = Trainer::estimate(&graph, &Options::default(), &sizes).unwrap();
            let mut trainer = Trainer::new(&graph, Options::default()).unwrap();
            let x = match name {
                "taxi" => Tensor::new(&vec![0i64; batch], &[batch]).unwrap(),
                _ => filled(0.1, &[&[batch], &features[..]].concat()),
            };
            let (target, rate) = (filled(0.0, &[batch, outputs]), filled(0.1, &[]));
            trainer.run("act", &[x.view()]).unwrap();
            trainer.run("train", &[x.view(), target.view(), rate.view()]).unwrap();
            assert_close(estimate.total_bytes, trainer.memory().peak_bytes, &(name, batch));
            assert_adds_up(&estimate);
            let weights: usize = trainer
                .weights()
                .unwrap()
                .values()
                .map(|tensor| tensor.view().as_bytes().unwrap().len())
                .sum();
            assert!(estimate.gradients_bytes == weights && estimate.optimizer_bytes / weights == 2);

            let file = tempfile::NamedTempFile::new().unwrap();
            trainer.save(&file).and_then(|()| trainer.resume(&file)).unwrap();
            assert_close(
                estimate.least_limit_bytes,
                trainer.memory().peak_bytes,
                &(name, "resumed"),
            );
        }
    }
}

#[test]
fn small_images_take_no_gradient_of_the_weights_each_whether_their_sides_are_named_or_fixed() {
    const CHANNELS: usize = 256;
    const BATCH: usize = 512;
    let named = shape!["batch", CHANNELS, "height", "width"].to_vec();
    let sizes = [("batch", BATCH), ("height", 2), ("width", 2)];
    for (dims, sizes) in
        [(named, &sizes[..]), (shape!["batch", CHANNELS, 2, 2].to_vec(), &sizes[..1])]
    {
        let build = || {
            let mut builder = GraphBuilder::new();
            let g = &mut builder;
            let (x, rate) =
                (g.input("x", DType::F32, &dims)?, g.input("rate", DType::F32, shape![])?);
            let mut y = x;
            for name in ["first", "second"] {
                y = nn::Conv::new(g, name, CHANNELS, CHANNELS, &[1, 1], Window::default())?
                    .forward(g, y)?;
            }
            let loss = nn::mse(g, y, x)?;
            let step = Optimizer::sgd().minimize(g, loss, rate)?;
            g.training_entry("train", &[x, rate], &[("loss", loss)], step)?;
            builder.seal()
        };
        let estimate = Trainer::estimate(&build().unwrap(), &Options::default(), sizes).unwrap();
        assert!(estimate.total_bytes < BATCH * CHANNELS * CHANNELS, "{estimate:?}");
    }
}

#[test]
fn imported_models_with_derived_weights_and_with_caches() {
    for name in ["resnet", "lstm", "transformer_encoder", "sb3_cnn"] {
        let graph =
            steadygraph::onnx::load(format!("tests/fixtures/models/{name}/sg.onnx")).unwrap();
        let dims = graph.entries()[0].inputs().iter().flat_map(|input| input.shape());
        let names: Vec<String> =
            dims.filter(|dim| dim.fixed().is_none()).map(ToString::to_string).collect();
        assert_model_estimate(
            &graph,
            &Vec::from_iter(names.iter().map(|name| (name.as_str(), 37))),
        );
    }
    let (graph, sizes) = (cached_language_graph("gpt2", 500), [("batch", 3), ("seq", 7)]);
    assert_model_estimate(&graph, &sizes);
    assert!(Model::estimate(&graph, &Options::default(), &sizes).unwrap().state_bytes > 0);
}

#[test]
fn sizes_are_named_in_errors_and_may_be_vast() {
    let estimate = |sizes: &[(&str, usize)]| Model::estimate(&graph(), &Options::default(), sizes);
    assert_refused(estimate(&[]), ErrorKind::InvalidArgument, &["`batch` is not given"]);
    assert_refused(
        estimate(&[("batch", 1), ("bach", 1)]),
        ErrorKind::InvalidArgument,
        &["`bach`", "`batch`"],
    );
    assert_refused(estimate(&[("batch", usize::MAX)]), ErrorKind::InvalidArgument, &["overflows"]);
    assert!(estimate(&[("batch", 1 << 40)]).unwrap().total_bytes > 1 << 46);
    assert_eq!(estimate(&[("batch", 1)]).unwrap().largest("batch", 100).unwrap(), None);
}
