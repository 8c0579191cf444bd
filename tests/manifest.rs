//! The rules that a file from `steadygraph.export` brings along.

mod common;

use common::*;
use steadygraph::{Binding, ErrorKind, onnx};

const GPT2: &str = "tests/fixtures/models/gpt2";
const EMBEDDING: &str = "transformer.wte.weight";

fn weights() -> Tensors {
    read(format!("{GPT2}/a.safetensors"))
}

#[test]
fn a_checkpoint_may_have_the_wrappers_prefix_or_not_and_either_name_of_a_tie() {
    let served = |weights: &Tensors| {
        let model = load(format!("{GPT2}/sg.onnx"));
        model.assign(weights).unwrap();
        model.weights().unwrap()
    };
    let wanted = served(&weights());
    assert_eq!(
        served(&weights().into_iter().map(|(key, x)| (format!("model.{key}"), x)).collect()),
        wanted
    );
    for dropped in [EMBEDDING, "lm_head.weight"] {
        let mut weights = weights();
        weights.remove(dropped).unwrap();
        assert_eq!(served(&weights), wanted);
    }
}

#[test]
fn it_excuses_nothing_else() {
    let model = load(format!("{GPT2}/sg.onnx"));
    let changed = |key: &str, shape: Option<&[usize]>| {
        let mut weights = weights();
        weights.remove(key);
        weights.extend(shape.map(|shape| (key.into(), filled(0.5, shape))));
        weights
    };
    let untied = changed(EMBEDDING, Some(weights()[EMBEDDING].shape()));
    assert_refused(model.assign(&untied), ErrorKind::Mismatch, &["tied, but they differ"]);
    let lacking = changed("transformer.h.1.attn.c_attn.bias", None);
    assert_refused(
        model.assign(&lacking),
        ErrorKind::Mismatch,
        &["missing keys (1)", "h.1.attn.c_attn.bias"],
    );
    let deeper = changed("transformer.h.2.ln_1.weight", Some(&[24]));
    assert_refused(
        model.assign(&deeper),
        ErrorKind::Mismatch,
        &["unexpected keys (1)", "h.2.ln_1.weight"],
    );
    assert_eq!(model.version().sequence(), 0);
    assert_refused(
        model.assign_with(&deeper, &Binding::new().ignore("*.2.ln")),
        ErrorKind::Mismatch,
        &[],
    );
    model.assign_with(&deeper, &Binding::new().ignore("*.2.ln_*")).unwrap();
}

#[test]
fn an_edited_file_is_not_restorable_and_a_later_manifest_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let edited = |after: &str, digit: u8| {
        let mut bytes = std::fs::read(format!("{GPT2}/sg.onnx")).unwrap();
        let key = bytes.windows(after.len()).position(|window| window == after.as_bytes()).unwrap();
        *bytes[key..].iter_mut().find(|byte| byte.is_ascii_digit()).unwrap() = digit;
        std::fs::write(folder.path().join("edited.onnx"), bytes).unwrap();
        onnx::load(folder.path().join("edited.onnx"))
    };
    assert!(edited("\"nodes\":", b'9').unwrap().why_not_restorable().unwrap().contains("edited"));
    assert_refused(edited("\"version\":", b'2'), ErrorKind::Unsupported, &["version 2", "upgrade"]);
    assert_refused(edited("\"version\":", b'x'), ErrorKind::InvalidGraph, &["manifest"]);
    assert_refused(edited("\"nodes\":", b'-'), ErrorKind::InvalidGraph, &["manifest", "malformed"]);
}

#[test]
fn a_batch_norms_counter_needs_no_rule() {
    let model = load("tests/fixtures/models/resnet/dynamo.onnx");
    let mut weights = read("tests/fixtures/models/resnet/a.safetensors");
    assert!(weights.contains_key("bn1.num_batches_tracked"));
    model.assign(&weights).unwrap();
    weights.insert("bn9.num_batches_tracked".into(), filled(1.0, &[]));
    assert_refused(model.assign(&weights), ErrorKind::Mismatch, &["bn9"]);
}
