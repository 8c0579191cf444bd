//! Loading holds no needless copy of a file's weights, and a model may start with none.

mod common;
#[path = "common/peak.rs"]
mod peak;

use common::*;
use std::path::Path;
use steadygraph::nn::Linear;
use steadygraph::{Binding, DType, ErrorKind, Graph, GraphBuilder, Model, Options, RestorePolicy};
use steadygraph::{FollowOptions, Publisher, Tensor, onnx, shape};

const WIDTH: usize = 1024;
const LAYERS: usize = 4;
const WEIGHT_BYTES: usize = LAYERS * WIDTH * WIDTH * size_of::<f32>();

fn saved(path: &Path) -> Graph {
    let mut g = GraphBuilder::new();
    let x = g.input("x", DType::F32, shape!["batch", WIDTH]).unwrap();
    let y = (0..LAYERS).fold(x, |x, layer| {
        Linear::new(&mut g, &layer.to_string(), WIDTH, WIDTH).unwrap().forward(&mut g, x).unwrap()
    });
    g.entry("main", &[x], &[("y", y)]).unwrap();
    let graph = g.seal().unwrap();
    onnx::save(&graph, "main", path).map(|()| graph).unwrap()
}

#[test]
fn a_model_streams_its_weights_and_a_graph_holds_them_once() {
    if !has_its_own_process() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let wanted = Model::new(&saved(&path), Options::default()).unwrap().weights().unwrap();

    let (model, peak) = peak::measure(|| Model::load(&path, Options::default()).unwrap());
    assert!(peak < WEIGHT_BYTES / 16, "{peak}");
    let (graph, peak) = peak::measure(|| onnx::load(&path).unwrap());
    assert!(peak < WEIGHT_BYTES * 17 / 16, "{peak}");

    // Neither needs the file any longer.
    overwrite(&path, "something else");
    for model in [model, Model::new(&graph, Options::default()).unwrap()] {
        assert!(model.weights().unwrap() == wanted);
    }
}

#[test]
fn a_file_that_ends_within_a_weight_or_belies_its_shape_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.onnx");
    let mut g = GraphBuilder::new();
    let x = g.input("x", DType::F32, shape![2000]).unwrap();
    let scale = g.variable("scale", filled(1.0, &[2000])).unwrap();
    let y = g.mul(x, scale).unwrap();
    g.entry("main", &[x], &[("y", y)]).unwrap();
    onnx::save(&g.seal().unwrap(), "main", &path).unwrap();
    let (mut bytes, load) =
        (std::fs::read(&path).unwrap(), || Model::load(&path, Options::default()));

    overwrite(&path, &bytes[..bytes.len() - 1]);
    assert_refused(load(), ErrorKind::InvalidGraph, &["truncated"]);
    // The last 2000 in the file is the weight's length.
    let length = bytes.windows(2).rposition(|pair| pair == [0xd0, 0x0f]).unwrap();
    bytes[length] += 1;
    overwrite(&path, &bytes);
    assert_refused(load(), ErrorKind::InvalidGraph, &["`scale`", "[2001]"]);
}

#[test]
fn a_model_without_initial_weights_is_refused_until_a_whole_restore() {
    for (policy, banks) in [(RestorePolicy::Swap, 2), (RestorePolicy::InPlace, 1)] {
        let options = Options::default().restore_policy(policy).initial_weights(false);
        let model = Model::new(&graph(), options).unwrap();
        let bank_count = || {
            let blocks = model.memory().blocks.into_iter();
            blocks
                .filter(|it| {
                    it.purpose == steadygraph::memory::Purpose::Weights && it.committed_bytes > 0
                })
                .count()
        };
        assert_eq!(bank_count(), 0);
        let (mut session, mut bad) = (model.session().unwrap(), weights(1.0));
        let (name, last) = bad.pop_last().unwrap();
        let partial = Binding::new().keep(&name);
        assert_refused(
            model.assign_with(&bad, &partial),
            ErrorKind::Mismatch,
            &["first restore", &name],
        );
        bad.insert(name.clone(), filled(f32::NAN, last.shape()));
        assert_refused(model.assign(&bad), ErrorKind::NonFinite, &[&name]);

        let input = Tensor::new(&[0f32], &[1]).unwrap();
        let refusals = [
            session.run(&[input.view()]).map(drop),
            model.weights().map(drop),
            model.snapshot().map(drop),
        ];
        for refusal in refusals {
            assert_refused(refusal, ErrorKind::InvalidArgument, &["without initial weights"]);
        }

        for k in [1.0, 2.0, 3.0] {
            assert_eq!(model.assign(&weights(k)).unwrap().version().sequence(), k as u64);
            assert_eq!(served_by(&mut session).0, k);
            assert_eq!(bank_count(), banks.min(k as usize));
        }
        bad.remove(&name);
        model.assign_with(&bad, &partial).unwrap();
        assert!(model.snapshot().unwrap().weights().unwrap()[&name] == weights(3.0)[&name]);
    }
}

#[test]
fn a_follower_gives_a_model_its_first_weights() {
    let folder = tempfile::tempdir().unwrap();
    let model = Model::new(&graph(), Options::default().initial_weights(false)).unwrap();
    Publisher::new(&folder).unwrap().publish(&weights(4.0), 1).unwrap();
    let _follower =
        model.follow_with_options(&folder, FollowOptions::new().wait(PATIENCE)).unwrap();
    assert_eq!(served(&model), 4.0);
}
