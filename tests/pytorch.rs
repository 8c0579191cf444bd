//! Exports and checkpoints made by PyTorch, against PyTorch's own outputs.

mod common;

use common::*;
use std::path::{Path, PathBuf};
use steadygraph::{Binding, DType, ErrorKind, InstructionSet, Model, Options, onnx};

const TOLERANCE: f32 = 1e-5;
/// `sg` is `steadygraph.export`.
const SAFE_MODES: [&str; 3] = ["dynamo", "legacy", "sg"];
const OTHER_MODES: [&str; 3] = ["dynamo_optimized", "legacy_folded", "legacy_unfolded"];

/// Each fixture's folder with each of the modes in which it was exported.
fn exports(modes: [&'static str; 3], count: usize) -> Vec<(PathBuf, &'static str)> {
    let groups = ["policies", "models"].map(|group| Path::new("tests/fixtures").join(group));
    let folders = groups.iter().flat_map(|group| group.read_dir().unwrap());
    let all = folders.flat_map(|entry| modes.map(|mode| (entry.as_ref().unwrap().path(), mode)));
    let found: Vec<_> =
        all.filter(|(folder, mode)| folder.join(format!("{mode}.onnx")).exists()).collect();
    assert_eq!(found.len(), count);
    found
}

/// A file with a manifest needs no rules.
fn binding(folder: &Path, mode: &str) -> Binding {
    if mode == "sg" {
        return Binding::new();
    }
    let rules: serde_json::Value =
        serde_json::from_slice(&std::fs::read(folder.join("binding.json")).unwrap()).unwrap();
    let list = |value: &serde_json::Value| value.as_array().cloned().unwrap_or_default();
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_string();
    let rules = [&rules["rename"], &rules["tie"][mode], &rules["ignore"][mode]].map(list);
    let binding =
        rules[0].iter().fold(Binding::new(), |b, pair| b.rename(&text(&pair[0]), &text(&pair[1])));
    let binding = rules[1].iter().fold(binding, |b, pair| b.tie(&text(&pair[0]), &text(&pair[1])));
    rules[2].iter().fold(binding, |b, key| b.ignore(&text(key)))
}

/// Policies must match outright, and deeper models on the scale of each output.
#[track_caller]
fn assert_matches(model: &Model, folder: &Path, weights: &str, context: &str) -> Tensors {
    let outputs = run(model, &read(folder.join("input.safetensors")));
    for (name, wanted) in read(folder.join(format!("{weights}.out.safetensors"))) {
        let scale = match wanted.as_slice::<f32>() {
            Ok(values) if folder.starts_with("tests/fixtures/models") => {
                values.iter().fold(0.0, |most, x| x.abs().max(most))
            }
            _ => 1.0,
        };
        let gap = distance(&outputs, &[(name, wanted)].into());
        assert!(
            gap <= TOLERANCE * scale,
            "{} {context} with {weights}: off by {gap}",
            folder.display()
        );
    }
    outputs
}

#[test]
fn narrow_weights_give_the_bits_of_f32_with_those_weights_and_warm_equals_cold() {
    for (folder, mode) in &exports(SAFE_MODES, 2 * 9 + 3 * 6 + 2) {
        let (graph, binding) =
            (onnx::load(folder.join(format!("{mode}.onnx"))).unwrap(), binding(folder, mode));
        let inputs = read(folder.join("input.safetensors"));
        for (set, dtype) in InstructionSet::available()
            .into_iter()
            .flat_map(|set| [DType::BF16, DType::F16].map(|dtype| (set, dtype)))
        {
            let options = Options::default().instruction_set(set);
            let [warm, cold, wide] = [dtype, dtype, DType::F32]
                .map(|dtype| Model::new(&graph, options.clone().dtype(dtype)).unwrap());
            for (model, weights) in
                [(&warm, "a"), (&warm, "b"), (&warm, "a"), (&cold, "a"), (&wide, "a")]
            {
                model
                    .restore_with(folder.join(format!("{weights}.safetensors")), &binding)
                    .unwrap();
            }
            let mut narrow = warm.snapshot().unwrap().weights().unwrap();
            let count = |weights: &Tensors| {
                weights.values().map(|it| it.shape().iter().product::<usize>()).sum::<usize>()
            };
            let all = count(&narrow);
            narrow.retain(|_, weight| weight.dtype() == dtype);
            let context = format!("{} {mode} in {dtype} on {set}", folder.display());
            assert!(2 * count(&narrow) > all, "{context}: {} of {all} are narrow", count(&narrow));
            wide.assign_with(&narrow, &narrow.keys().fold(Binding::new(), |b, key| b.only(key)))
                .unwrap();
            let wanted = run(&wide, &inputs);
            assert!(run(&warm, &inputs) == wanted && run(&cold, &inputs) == wanted, "{context}");
        }
    }
}

#[test]
fn safe_exports_match_after_every_restore_and_warm_equals_cold() {
    for (folder, mode) in &exports(SAFE_MODES, 2 * 9 + 3 * 6 + 2) {
        let (graph, binding) =
            (onnx::load(folder.join(format!("{mode}.onnx"))).unwrap(), binding(folder, mode));
        for set in InstructionSet::available() {
            let fresh = || Model::new(&graph, Options::default().instruction_set(set)).unwrap();
            let (warm, context) = (fresh(), format!("{mode} on {set}"));
            assert_eq!(warm.instruction_set(), set);
            assert_matches(&warm, folder, "initial", &context);
            for weights in ["a", "b", "a"] {
                let [warm, cold] = [&warm, &fresh()].map(|model| {
                    model
                        .restore_with(folder.join(format!("{weights}.safetensors")), &binding)
                        .unwrap();
                    assert_matches(model, folder, weights, &context)
                });
                assert_eq!(warm, cold);
            }
        }
    }
}

#[test]
fn other_exports_run_and_their_restores_are_right_or_refused() {
    let mut refused = 0;
    for (folder, mode) in exports(OTHER_MODES, 3 * (3 + 6)) {
        let model = load(folder.join(format!("{mode}.onnx")));
        assert_matches(&model, &folder, "initial", mode);
        match model.restore_with(
            folder.join("a.safetensors"),
            &binding(&folder, mode.split('_').next().unwrap()),
        ) {
            Ok(_) => drop(assert_matches(&model, &folder, "a", mode)),
            // Folding may also leave keys without a variable.
            Err(cause) if cause.kind() == ErrorKind::Mismatch => {
                drop(assert_matches(&model, &folder, "initial", mode))
            }
            refusal => {
                assert_refused(refusal, ErrorKind::NotRestorable, &["export it again with"]);
                assert_refused(model.follow(&folder), ErrorKind::NotRestorable, &[]);
                assert_refused(
                    model.assign(&model.weights().unwrap()),
                    ErrorKind::NotRestorable,
                    &[],
                );
                assert_matches(&model, &folder, "initial", mode);
                refused += 1;
            }
        }
    }
    assert!(refused >= 18);
}

#[test]
fn half_precision_checkpoints_widen() {
    let folder = Path::new("tests/fixtures/policies/mlp");
    let model = load(folder.join("dynamo.onnx"));
    for weights in ["a.f16", "a.bf16"] {
        model.restore(folder.join(format!("{weights}.safetensors"))).unwrap();
        assert_matches(&model, folder, weights, "dynamo");
    }
}

#[test]
fn the_cartpole_policy_matches_at_every_checkpoint_of_its_training() {
    let (model, input) = (load(POLICY), read(POLICY_INPUT));
    let expected = read("tests/fixtures/cartpole/expected.safetensors");
    let check = |key: &str| {
        let wanted = Tensors::from([("logits".into(), expected[key].clone())]);
        assert!(distance(&run(&model, &input), &wanted) <= TOLERANCE, "{key}");
    };
    check("initial");
    for path in policy_checkpoints() {
        model.restore(&path).unwrap();
        check(path.file_stem().unwrap().to_str().unwrap());
        assert_eq!(model.weights().unwrap(), read(path));
    }
    assert_eq!(model.version().sequence() as usize, expected.len() - 1);
}

#[test]
fn the_error_for_a_wrapped_policy_gives_the_rename_and_not_the_target_network() {
    let folder = Path::new("tests/fixtures/policies/sb3_dqn");
    let outcome = load(folder.join("dynamo.onnx")).restore(folder.join("a.safetensors"));
    assert_refused(outcome, ErrorKind::Mismatch, &["--rename =policy.)"]);
}
