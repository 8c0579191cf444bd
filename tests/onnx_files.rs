//! Model files that are damaged, unsupported or nosy.

mod common;

use common::*;
use std::fs;
use std::path::PathBuf;
use steadygraph::ErrorKind::*;
use steadygraph::{Model, Options, Tensor, onnx};

/// A copy of the policy with some bytes replaced by as many others.
fn edited(replacements: &[(&str, &str)]) -> (tempfile::TempDir, PathBuf) {
    let (root, mut bytes) = (tempfile::tempdir().unwrap(), fs::read(POLICY).unwrap());
    for (old, new) in replacements {
        let places = (0..bytes.len())
            .filter(|&at| bytes[at..].starts_with(old.as_bytes()))
            .collect::<Vec<_>>();
        assert!(!places.is_empty(), "{old}");
        places.into_iter().for_each(|at| bytes[at..at + old.len()].copy_from_slice(new.as_bytes()));
    }
    let path = root.path().join("model/policy.onnx");
    fs::create_dir(path.parent().unwrap()).unwrap();
    fs::write(&path, bytes).unwrap();
    fs::copy(format!("{POLICY}.data"), path.with_extension("onnx.data")).unwrap();
    (root, path)
}

#[test]
fn unsupported_ops_are_all_listed_with_their_nodes() {
    let (_root, path) = edited(&[("Tanh", "Wave"), ("Gemm", "Mesh")]);
    assert_refused(onnx::load(path), Unsupported, &["Wave: `", "Mesh: `"]);
}

#[test]
fn an_unknown_attribute_is_refused_and_not_ignored() {
    let (_root, path) = edited(&[("alpha", "gamma")]);
    assert_refused(onnx::load(path), Unsupported, &["Gemm `", "`gamma`"]);
}

#[test]
fn a_name_that_is_defined_twice_is_refused() {
    let (_root, path) = edited(&[("linear_1", "0.weight")]);
    assert_refused(onnx::load(path), InvalidGraph, &["`0.weight` twice"]);
}

#[test]
fn external_data_may_not_leave_the_folder_and_must_be_whole() {
    let (root, path) = edited(&[("policy.onnx.data", "../outside1.data")]);
    let outside = root.path().join("outside1.data");
    fs::copy(format!("{POLICY}.data"), &outside).unwrap();
    assert_refused(onnx::load(path), InvalidGraph, &["../outside1.data", "model's folder"]);
    let (_root, path) = edited(&[("policy.onnx.data", "/policy.onnx.dat")]);
    assert_refused(onnx::load(path), InvalidGraph, &["model's folder"]);

    let (_root, path) = edited(&[]);
    let data = path.with_extension("onnx.data");
    fs::write(&data, [0; 100]).unwrap();
    assert_refused(onnx::load(&path), InvalidGraph, &["initializer `", "past the end"]);
    fs::remove_file(&data).unwrap();
    assert_refused(onnx::load(&path), NotFound, &["policy.onnx.data"]);
    std::os::unix::fs::symlink(outside, &data).unwrap();
    assert_refused(onnx::load(&path), InvalidGraph, &["model's folder"]);
}

#[test]
fn damaged_models_load_and_run_or_are_refused_and_never_panic() {
    let (folder, mut rng, mut loaded) =
        (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(3), 0);
    let path = folder.path().join("damaged.onnx");
    for name in ["dueling", "sb3_ppo_onehot", "activations"] {
        let source = PathBuf::from("tests/fixtures/policies").join(name);
        let (original, inputs) =
            (fs::read(source.join("legacy.onnx")).unwrap(), read(source.join("input.safetensors")));
        for _ in 0..1500 {
            let mut bytes = original.clone();
            // Small numbers are mostly attributes, axes and lengths.
            let numbers: Vec<usize> = (0..bytes.len()).filter(|&at| bytes[at] < 4).collect();
            for _ in 0..2 {
                bytes[numbers[rng.usize(..numbers.len())]] =
                    [0, 1, 2, 3, 7, 127, 255][rng.usize(..7)];
            }
            overwrite(&path, bytes);
            let Ok(model) =
                onnx::load(&path).and_then(|graph| Model::new(&graph, Options::default()))
            else {
                continue;
            };
            let names = model.entries()[0].inputs().iter().map(|input| input.name());
            let views: Vec<_> =
                names.filter_map(|name| inputs.get(name)).map(Tensor::view).collect();
            loaded += usize::from(model.session().unwrap().run(&views).is_ok());
        }
    }
    assert!(loaded > 100, "the damage never got past the parser");
}
