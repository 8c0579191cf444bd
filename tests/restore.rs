//! A restore is right or refused, and a refused one changes nothing.

mod common;

use common::*;
use steadygraph::ErrorKind::*;
use steadygraph::{
    Binding, DType, GraphBuilder, Model, Options, Publisher, Tensor, checkpoint, shape,
};

/// A model that serves 1, with a standby bank that has held something else.
fn serving_one() -> Model {
    let model = model();
    model.assign(&weights(9.0)).unwrap();
    model.assign(&weights(1.0)).unwrap();
    model
}

#[track_caller]
fn assert_serves_on(model: &Model) {
    assert_eq!((served(model), model.version().sequence()), (1.0, 2));
    model.assign(&weights(5.0)).unwrap();
    assert_eq!(served(model), 5.0);
}

fn with(mut tensors: Tensors, name: &str, tensor: Tensor) -> Tensors {
    tensors.insert(name.into(), tensor);
    tensors
}

fn prefixed(prefix: &str, tensors: Tensors) -> Tensors {
    tensors.into_iter().map(|(name, tensor)| (format!("{prefix}{name}"), tensor)).collect()
}

fn published(k: f32) -> (tempfile::TempDir, std::path::PathBuf, Vec<u8>) {
    let folder = tempfile::tempdir().unwrap();
    let path = Publisher::new(&folder).unwrap().publish(&weights(k), 7).unwrap();
    let bytes = std::fs::read(&path).unwrap();
    (folder, path, bytes)
}

#[test]
fn a_bad_last_tensor_is_named_from_a_file_and_from_memory() {
    let last = "fc3.weight";
    let mut almost = vec![2f32; WIDTH * WIDTH];
    almost[63] = f32::NAN;
    let faults = [
        (Tensor::new(&almost, &[WIDTH, WIDTH]).unwrap(), NonFinite, "NaN as f32 at position 63"),
        (filled(f32::NEG_INFINITY, &[WIDTH, WIDTH]), NonFinite, "allow_infinite"),
        (Tensor::new(&[1e300; WIDTH * WIDTH], &[WIDTH, WIDTH]).unwrap(), NonFinite, "inf as f32"),
        (filled(2.0, &[WIDTH, WIDTH + 1]), Mismatch, "f32[8, 9] where the model needs f32[8, 8]"),
        (filled(2.0, &[WIDTH * WIDTH]), Mismatch, "f32[64]"),
        (Tensor::new(&[2i64; WIDTH * WIDTH], &[WIDTH, WIDTH]).unwrap(), Mismatch, "i64[8, 8]"),
    ];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bad.safetensors");
    for (tensor, kind, words) in faults {
        let (model, tensors) = (serving_one(), with(weights(2.0), last, tensor));
        checkpoint::write(&path, &tensors).unwrap();
        assert_refused(model.assign(&tensors), kind, &[last, words]);
        assert_refused(model.restore(&path), kind, &[last, words, "bad.safetensors"]);
        assert_serves_on(&model);
    }
}

#[test]
fn every_truncation_is_refused() {
    let (model, (_folder, path, bytes)) = (serving_one(), published(2.0));
    for length in 0..bytes.len() {
        overwrite(&path, &bytes[..length]);
        let words =
            if bytes.len() - length <= WIDTH * WIDTH * 4 { "`fc3.weight`" } else { "truncated" };
        assert_refused(model.restore(&path), Incomplete, &[words]);
    }
    assert_serves_on(&model);
}

#[test]
fn every_flipped_bit_of_our_own_file_is_refused() {
    let (model, (_folder, path, mut bytes)) = (serving_one(), published(2.0));
    for (byte, bit) in (0..bytes.len()).flat_map(|byte| (0..8).map(move |bit| (byte, 1 << bit))) {
        bytes[byte] ^= bit;
        overwrite(&path, &bytes);
        bytes[byte] ^= bit;
        let outcome = model.restore(&path);
        assert!(outcome.is_err(), "bit {bit} of byte {byte} went unnoticed");
        if bytes.len() - byte <= WIDTH * WIDTH * 4 {
            assert_refused(outcome, Corrupt, &["`fc3.weight`", "checksum"]);
        }
    }
    assert_serves_on(&model);
}

#[test]
fn a_file_of_full_length_that_is_half_written_is_refused() {
    let (model, (_folder, path, mut bytes)) = (serving_one(), published(2.0));
    let length = bytes.len();
    bytes[length - 100..].fill(0);
    std::fs::write(&path, &bytes).unwrap();
    assert_refused(model.restore(&path), Corrupt, &["`fc3.weight`"]);
    std::fs::write(&path, vec![0; length]).unwrap();
    assert_refused(model.restore(&path), Incomplete, &["being written"]);
    assert_serves_on(&model);
}

#[test]
fn what_is_not_a_checkpoint_is_refused() {
    let (model, (folder, path, bytes)) = (serving_one(), published(2.0));
    let later = bytes.windows(11).position(|window| window == br#"format":"1""#).unwrap();
    let from_the_future = [&bytes[..later + 9], b"2", &bytes[later + 10..]].concat();
    let files: [(&[u8], _, _); 4] = [
        (b"PK\x03\x04 and so on", Incomplete, "zip directory"),
        (b"<html>not found</html>", Corrupt, "not a safetensors file"),
        (&[&bytes[..], b"\n"].concat(), Corrupt, "stray"),
        (&from_the_future, Unsupported, "version 2 of the checkpoint format"),
    ];
    for (contents, kind, words) in files {
        std::fs::write(&path, contents).unwrap();
        assert_refused(model.restore(&path), kind, &[words]);
    }
    std::fs::remove_file(&path).unwrap();
    assert_refused(model.restore(&path), NotFound, &["cannot open"]);
    assert_refused(model.restore(&folder), NotFound, &["holds no"]);
    assert_refused(model.restore("/dev/null"), InvalidArgument, &["not a file"]);
    assert_serves_on(&model);
}

#[test]
fn names_are_strict_and_the_error_gives_the_cure() {
    let model = serving_one();
    let global = prefixed("global/", weights(2.0));
    assert_refused(
        model.assign(&global),
        Mismatch,
        &["missing keys (8)", "`fc0.bias`", "`global/fc0.bias`", "--rename global/=)"],
    );
    let extra = with(weights(2.0), "critic.weight", filled(0.0, &[1]));
    assert_refused(model.assign(&extra), Mismatch, &["`critic.weight`", "--ignore"]);
    assert_refused(
        model.assign_with(&extra, &Binding::new().ignore("crit")),
        Mismatch,
        &["`critic.weight`"],
    );
    assert_refused(model.assign(weights(2.0).iter().skip(1)), Mismatch, &["`fc0.bias`", "--keep"]);
    assert_refused(
        model.assign_with(&extra, &Binding::new().only("fc")),
        InvalidArgument,
        &["`fc`"],
    );
    assert_serves_on(&model);

    model.assign_with(&global, &Binding::new().rename("global/", "").rename("g", "x")).unwrap();
    assert_eq!(served(&model), 2.0);
    model.assign_with(&extra, &Binding::new().ignore("critic")).unwrap();
}

#[test]
fn two_names_for_a_variable_must_be_tied_and_equal() {
    let model = serving_one();
    let twice = |k| with(weights(2.0), "head.weight", filled(k, &[WIDTH, WIDTH]));
    let (renamed, tied) =
        (Binding::new().rename("head", "fc0"), Binding::new().tie("head.weight", "fc0.weight"));
    assert_refused(
        model.assign_with(&twice(2.0), &renamed),
        Mismatch,
        &["`fc0.weight`, `head.weight` both feed"],
    );
    assert_refused(model.assign_with(&twice(3.0), &tied), Mismatch, &["`head.weight`", "differ"]);
    assert_serves_on(&model);
    model.assign_with(&twice(2.0), &tied).unwrap();
    model.assign_with(twice(2.0).iter().filter(|(name, _)| *name != "fc0.weight"), &tied).unwrap();
    assert_eq!(served(&model), 2.0);
}

#[test]
fn a_partial_restore_is_one_version_and_equals_a_cold_load_of_the_merged_weights() {
    let folder = std::path::Path::new("tests/fixtures/policies/mlp");
    let [a, b, input] =
        ["a", "b", "input"].map(|name| read(folder.join(format!("{name}.safetensors"))));
    let warm = load(folder.join("dynamo.onnx"));
    warm.assign(&a).unwrap();
    let from_a = run(&warm, &input);
    for name in a.keys() {
        let before = warm.version().sequence();
        warm.restore_with(folder.join("b.safetensors"), &Binding::new().only(name)).unwrap();
        assert_eq!(warm.version().sequence(), before + 1);
        let (cold, merged) =
            (load(folder.join("dynamo.onnx")), with(a.clone(), name, b[name].clone()));
        cold.assign(&merged).unwrap();
        assert_eq!(warm.weights().unwrap(), merged);
        assert_eq!(run(&warm, &input), run(&cold, &input));
        assert_ne!(run(&warm, &input), from_a, "{name} stayed stale");
        warm.assign_with([(name, &a[name])], &Binding::new().only(name)).unwrap();
        assert_eq!(run(&warm, &input), from_a);
    }
}

#[test]
fn masks_may_opt_out_of_the_check_for_infinities_and_frozen_variables_keep_their_values() {
    let model = serving_one();
    let masked = |value| with(weights(2.0), "fc0.bias", filled(value, &[WIDTH]));
    let binding = Binding::new().allow_infinite("fc0.bias");
    assert_refused(model.assign_with(&masked(f32::NAN), &binding), NonFinite, &["`fc0.bias`"]);
    model.assign_with(&masked(f32::NEG_INFINITY), &binding).unwrap();
    model.assign_with(weights(2.0).iter().skip(1), &Binding::new().keep("fc0.bias")).unwrap();
    assert_eq!(model.weights().unwrap(), masked(f32::NEG_INFINITY));
}

#[test]
fn weights_larger_than_the_read_window_arrive_whole_from_any_alignment() {
    let ramp = |shape: &[usize], from: usize| {
        let values: Vec<f32> =
            (from..from + shape.iter().product::<usize>()).map(|x| x as f32).collect();
        Tensor::new(&values, shape).unwrap()
    };
    let tensors = |from| {
        let shapes: [(&str, &[usize]); 3] =
            [("columns", &[70, 2500]), ("rows", &[2500, 33]), ("raw", &[100_001])];
        Tensors::from(shapes.map(|(name, shape)| (name.to_string(), ramp(shape, from))))
    };
    let mut builder = GraphBuilder::new();
    let x = builder.input("x", DType::F32, shape![1, 2500]).unwrap();
    let [columns, _, rows] = ["columns", "raw", "rows"]
        .map(|name| builder.variable(name, tensors(0)[name].clone()).unwrap());
    let outputs =
        [("a", builder.linear(x, columns, None).unwrap()), ("b", builder.matmul(x, rows).unwrap())];
    builder.entry("main", &[x], &outputs).unwrap();
    let model = Model::new(&builder.seal().unwrap(), Options::default()).unwrap();

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("poids à part.safetensors");
    for padding in 0..4 {
        checkpoint::write(&path, &tensors(padding + 1)).unwrap();
        let mut bytes = std::fs::read(&path).unwrap();
        let header = u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
        bytes.splice(8 + header..8 + header, vec![b' '; padding]);
        bytes[..8].copy_from_slice(&((header + padding) as u64).to_le_bytes());
        std::fs::write(&path, bytes).unwrap();
        model.restore(&path).unwrap();
        assert!(model.weights().unwrap() == tensors(padding + 1));
    }
}

#[test]
fn a_snapshot_never_aliases_the_live_weights() {
    let model = serving_one();
    let opponent = model.snapshot().unwrap();
    for k in [2.0, 3.0, 4.0] {
        model.assign(&weights(k)).unwrap();
        assert_eq!((served(&model), served(&opponent)), (k, 1.0));
    }
    opponent.assign(&weights(7.0)).unwrap();
    assert_eq!(served(&model), 4.0);
    drop(model);
    assert_eq!(served(&opponent), 7.0);
}
