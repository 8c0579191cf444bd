//! Wrappers, branches, ties, transposes and conversions, and the report of them.

mod common;

use common::*;
use steadygraph::ErrorKind::*;
use steadygraph::{Binding, DType, Model, Options, RestorePolicy, Tensor, checkpoint};

fn renamed(tensors: Tensors, rename: impl Fn(&str) -> String) -> Tensors {
    tensors.into_iter().map(|(name, tensor)| (rename(&name), tensor)).collect()
}

fn one(name: &str, tensor: Tensor) -> Tensors {
    Tensors::from([(name.into(), tensor)])
}

/// `[…, in, out]` as `[out, in, …]`.
fn transposed(tensor: &Tensor) -> Tensor {
    let [window @ .., inputs, outputs] = tensor.shape() else { return tensor.clone() };
    let (values, places) = (tensor.as_slice::<f32>().unwrap(), window.iter().product::<usize>());
    let mut moved = Vec::new();
    for (output, input) in
        (0..*outputs).flat_map(|output| (0..*inputs).map(move |input| (output, input)))
    {
        moved.extend((0..places).map(|place| values[(place * inputs + input) * outputs + output]));
    }
    Tensor::new(&moved, &[&[*outputs, *inputs], window].concat()).unwrap()
}

#[test]
fn wrappers_are_dropped_wherever_they_stand() {
    let (model, wanted) = (model(), expected("wrapped.pt"));
    assert!(wanted.contains_key("_orig_mod.module.fc1._orig_mod.weight"));
    model.restore(format_fixture("wrapped.pt")).unwrap();
    let plain =
        renamed(wanted.clone(), |name| name.replace("_orig_mod.", "").replace("module.", ""));
    assert!(model.weights().unwrap() == plain);

    // The model may have them and the checkpoint not, and rules may name keys either way.
    holder(&wanted, Options::default()).assign(&plain).unwrap();
    let mut wrapped = renamed(weights(2.0), |name| format!("module._orig_mod.net.{name}"));
    wrapped.insert("module.critic.bias".into(), filled(0.0, &[1]));
    for (prefix, critic) in [("net.", "critic"), ("module._orig_mod.net.", "module.critic")] {
        model.assign_with(&wrapped, &Binding::new().rename(prefix, "").ignore(critic)).unwrap();
    }
    let similar = renamed(weights(3.0), |name| format!("submodule.{name}"));
    assert_refused(model.assign(&similar), Mismatch, &["--rename submodule.="]);
    let twice: Tensors =
        weights(3.0).into_iter().chain(one("module.fc0.bias", filled(4.0, &[WIDTH]))).collect();
    assert_refused(model.assign(&twice), Mismatch, &["both feed"]);
    assert_eq!(served(&model), 2.0);
}

#[test]
fn variables_that_differ_only_in_wrappers_are_never_confused() {
    let both: Tensors =
        [("w", 1.0), ("module.w", 2.0)].map(|(name, k)| (name.into(), filled(k, &[1]))).into();
    let model = holder(&both, Options::default());
    model.assign(&both).unwrap();
    assert!(model.weights().unwrap() == both);
    assert_refused(
        model.assign(&renamed(both, |name| format!("module.{name}"))),
        Mismatch,
        &["`w`"],
    );
}

#[test]
fn the_one_branch_that_fits_is_taken() {
    for (name, prefix, branch) in [
        ("nested.pt", "model.", Some("model")),
        ("nested_protocol_4.pt", "model.", Some("model")),
        ("lightning.ckpt", "", Some("state_dict")),
        ("module.pt", "", None),
    ] {
        let model = model();
        let report = model.restore(format_fixture(name)).unwrap();
        assert!(model.weights().unwrap() == under(prefix, &expected(name)), "{name}");
        assert_eq!((report.branch(), report.bound().count()), (branch, 8));
        assert_eq!(
            report.ignored().filter(|key| key.starts_with("optimizer")).count(),
            24 * branch.iter().len()
        );
    }
    let by_hand = Binding::new().rename("model.", "").ignore("optimizer");
    model().restore_with(format_fixture("nested.pt"), &by_hand).unwrap();

    let mut larger = weights(0.0);
    larger.insert("fc4.bias".into(), filled(0.0, &[1]));
    let outcome = holder(&larger, Options::default()).restore(format_fixture("nested.pt"));
    assert_refused(outcome, Mismatch, &["branch `model`", "missing keys (1): `fc4.bias`"]);
    let other = holder(&renamed(weights(0.0), |name| format!("net.{name}")), Options::default());
    assert_refused(
        other.restore(format_fixture("nested.pt")),
        Mismatch,
        &["branch `model`", "--rename =net."],
    );
}

#[test]
fn between_two_branches_that_fit_it_does_not_guess() {
    let (model, path) = (model(), format_fixture("ema.pt"));
    assert_refused(model.restore(&path), Mismatch, &["`model`, `ema`", "--select"]);
    assert_refused(model.restore_with(&path, &Binding::new().only("fc0")), Mismatch, &["--select"]);
    assert_refused(
        model.restore_with(&path, &Binding::new().select("em")),
        Mismatch,
        &["`em`", "`ema`, `model`"],
    );
    assert_eq!(model.version().sequence(), 0);
    for branch in ["ema", "model"] {
        model.restore_with(&path, &Binding::new().select(branch)).unwrap();
        assert!(model.weights().unwrap() == under(&format!("{branch}."), &expected("ema.pt")));
    }
}

#[test]
fn a_target_network_is_never_taken_for_the_online_one() {
    let (path, wanted) = (format_fixture("sb3.zip"), expected("sb3.zip"));
    let online = renamed(under("q_net.", &wanted), |name| format!("q_net.{name}"));
    let model = holder(&online, Options::default());
    assert_refused(model.restore(&path), Mismatch, &["`q_net_target.q_net.0.weight`", "--ignore"]);
    model.restore_with(&path, &Binding::new().ignore("q_net_target")).unwrap();
    assert!(model.weights().unwrap() == online);
    let inner = holder(&under("q_net.", &wanted), Options::default());
    assert_refused(inner.restore(&path), Mismatch, &["missing keys (4)"]);
    inner.restore_with(&path, &Binding::new().select("policy.q_net")).unwrap();
    assert!(inner.weights().unwrap() == under("q_net.", &wanted));
}

#[test]
fn ties_that_the_file_records_are_honoured() {
    let all = expected("tied.pt");
    for name in ["tied.pt", "tied.safetensors"] {
        // The file has one name too many, or one too few.
        let model = model();
        model.restore(format_fixture(name)).unwrap();
        let got = model.weights().unwrap();
        assert!(
            got.iter().all(|(name, tensor)| *tensor == all[name])
                && got["fc3.weight"] == got["fc0.weight"]
        );

        let mut last_name = all.clone();
        last_name.retain(|name, _| !["fc0.weight", "fc3.weight"].contains(&name.as_str()));
        let model = holder(&last_name, Options::default().restore_policy(RestorePolicy::InPlace));
        let report = model.restore(format_fixture(name)).unwrap();
        assert!(model.weights().unwrap() == last_name);
        assert!(
            report.tied().any(|tie| tie == ("fc0.weight", "head.weight"))
                && report.ignored().count() == 0
        );
    }
    // Equal values are no tie.
    assert_refused(model().assign(&all), Mismatch, &["`head.weight`"]);
}

#[test]
fn tensorflow_names_and_kernels_take_three_rules() {
    let rules = |scope: &str| {
        let binding = Binding::new().rename(&format!("{scope}*/kernel"), "*.weight");
        binding.rename(&format!("{scope}*/bias"), "*.bias").transpose("*.weight")
    };
    let coach = rules("main_level/agent/main/global/").ignore("*/online").ignore("*/target");
    for (name, source, scope, binding, step) in [
        ("v1", "v1", "", rules(""), Some(100)),
        ("v2", "v2", "model/", rules(""), None),
        ("keras", "keras.weights", "net/", rules(""), None),
        ("coach", "coach", "main_level/agent/main/global/", coach, Some(1000)),
    ] {
        let (model, theirs) =
            (model(), read_plainly(tensorflow_fixture(&format!("{source}.safetensors"))));
        let report = model.restore_with(tensorflow_fixture(name), &binding).unwrap();
        let theirs = renamed(under(scope, &theirs), |key| {
            key.trim_end_matches("/.ATTRIBUTES/VARIABLE_VALUE")
                .replace("/kernel", ".weight")
                .replace('/', ".")
        });
        assert!(
            model.weights().unwrap().iter().all(|(name, got)| *got == transposed(&theirs[name])),
            "{name}"
        );
        assert_eq!((report.transposed().count(), report.version().step()), (4, step));
    }
}

#[test]
fn kernels_of_any_rank_and_size_are_transposed_from_files_and_memory() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("kernel");
    for shape in [&[3, 5][..], &[700, 301], &[4, 2, 3], &[3, 2, 4, 5]] {
        let values: Vec<f32> =
            (0..shape.iter().product::<usize>()).map(|value| value as f32).collect();
        let theirs = one("w", Tensor::new(&values, shape).unwrap());
        let wanted = one("w", transposed(&theirs["w"]));
        checkpoint::write(&path, &theirs).unwrap();
        for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
            let [a, b] =
                [(); 2].map(|()| holder(&wanted, Options::default().restore_policy(policy)));
            assert_refused(a.restore(&path), Mismatch, &["its transpose (--transpose)"]);
            a.restore_with(&path, &Binding::new().transpose("w")).unwrap();
            b.assign_with(&theirs, &Binding::new().transpose("w")).unwrap();
            assert!(a.weights().unwrap() == wanted && b.weights().unwrap() == wanted);
        }
    }
}

#[test]
fn widening_is_exact_and_what_overflows_is_refused() {
    let assign = |model: &Model, tensor: Tensor| {
        model.assign_with(&one("w", tensor), &Binding::new().allow_infinite("w"))
    };
    let is_not_nan = |bits: &u16| {
        !half::f16::from_bits(*bits).is_nan() && !half::bf16::from_bits(*bits).is_nan()
    };
    let patterns: Vec<u16> = (0..=u16::MAX).filter(is_not_nan).collect();
    let model = holder(&one("w", filled(0.0, &[patterns.len()])), Options::default());
    for (dtype, theirs) in
        [(DType::F16, candle_core::DType::F16), (DType::BF16, candle_core::DType::BF16)]
    {
        let (bytes, shape) = (bytemuck::cast_slice(&patterns), [patterns.len()]);
        let report = assign(&model, Tensor::from_bytes(dtype, bytes, &shape).unwrap()).unwrap();
        assert_eq!(Vec::from_iter(report.converted()), [("w", dtype.to_string())]);
        let wide =
            candle_core::Tensor::from_raw_buffer(bytes, theirs, &shape, &candle_core::Device::Cpu)
                .unwrap();
        let wide: Vec<f32> = wide.to_dtype(candle_core::DType::F32).unwrap().to_vec1().unwrap();
        assert!(model.weights().unwrap()["w"] == Tensor::new(&wide, &shape).unwrap());
    }

    let pair = |tensor| holder(&one("w", tensor), Options::default());
    let floats = pair(filled(0.0, &[2]));
    assign(&floats, Tensor::new(&[f64::NEG_INFINITY, 0.1], &[2]).unwrap()).unwrap();
    assert_refused(
        assign(&floats, Tensor::new(&[0.0, 1e39], &[2]).unwrap()),
        NonFinite,
        &["1e39 at position 1", "overflows"],
    );

    let (narrow, wide) = (
        Tensor::new(&[i32::MIN, i32::MAX], &[2]).unwrap(),
        Tensor::new(&[-1i64 << 31, (1 << 31) - 1], &[2]).unwrap(),
    );
    for (from, to) in [(&narrow, &wide), (&wide, &narrow)] {
        let model = pair(to.clone());
        assign(&model, from.clone()).unwrap();
        assert!(model.weights().unwrap()["w"] == *to);
    }
    let too_large = Tensor::new(&[0i64, 1 << 31], &[2]).unwrap();
    assert_refused(
        assign(&pair(narrow), too_large),
        Mismatch,
        &["2147483648 at position 1", "i32"],
    );
    let flags = pair(Tensor::new(&[false; 2], &[2]).unwrap());
    assert_refused(
        assign(&flags, Tensor::new(&[1u8, 2], &[2]).unwrap()),
        Mismatch,
        &["2 at position 1"],
    );

    let counts = Tensor::new(&[0i64, 1, 2, 3, 4, 5], &[6]).unwrap();
    let counts: Tensors =
        ["int8", "int16", "uint16", "uint32"].map(|name| (name.into(), counts.clone())).into();
    let model = holder(&counts, Options::default());
    model
        .restore_with(
            format_fixture("rare_types.pt"),
            &Binding::new().ignore("float8*").ignore("complex64"),
        )
        .unwrap();
    assert!(model.weights().unwrap() == counts);
}

#[test]
fn the_report_prints_what_was_done() {
    let mut tensors = weights(1.0);
    tensors.insert("critic".into(), filled(0.0, &[1]));
    tensors.insert("head.bias".into(), filled(1.0, &[WIDTH]));
    tensors.insert("fc1.bias".into(), Tensor::new(&[1f64; WIDTH], &[WIDTH]).unwrap());
    tensors.remove("fc2.bias");
    let binding = Binding::new()
        .ignore("critic")
        .tie("head.bias", "fc0.bias")
        .keep("fc2.bias")
        .transpose("fc3");
    let lines = [
        "version 1: restored 7 of 8 variables",
        "1 tied: `head.bias`",
        "1 converted: `fc1.bias`",
        "1 transposed: `fc3.weight`",
        "1 ignored: `critic`",
        "1 kept: `fc2.bias`",
    ];
    assert_eq!(model().assign_with(&tensors, &binding).unwrap().to_string(), lines.join("\n  "));
}

#[test]
fn a_copy_that_needs_no_rule_is_not_preferred_to_the_trained_weights() {
    let model = model();
    assert_refused(
        model.restore(format_fixture("target.pt")),
        Mismatch,
        &["`target`, `model.module.net`"],
    );
    model.restore_with(format_fixture("target.pt"), &Binding::new().select("model.net")).unwrap();
    assert!(model.weights().unwrap() == under("model.module.net.", &expected("target.pt")));

    let path = format_fixture("callback.ckpt");
    assert_refused(model.restore(&path), Mismatch, &["--rename net.="]);
    let report = model.restore_with(&path, &Binding::new().rename("net.", "")).unwrap();
    assert!(
        model.weights().unwrap() == under("net.", &expected("callback.ckpt"))
            && report.path() == Some(&path)
    );
}

#[test]
fn a_layer_that_the_model_lacks_is_missed_under_any_of_its_names() {
    let all = read_plainly(tensorflow_fixture("keras.weights.safetensors"));
    let mut fewer = under("net/", &all);
    fewer.retain(|name, _| !name.starts_with("fc3"));
    let outcome = holder(&fewer, Options::default()).restore(tensorflow_fixture("keras"));
    assert_refused(outcome, Mismatch, &["unexpected keys (2)", "`fc3/kernel`"]);
    let selected =
        checkpoint::read_with(tensorflow_fixture("keras"), &Binding::new().select("net"));
    assert!(selected.unwrap() == under("net/", &all));
}

#[test]
fn a_transpose_that_covers_nothing_is_refused_although_the_weights_are_square() {
    let (model, file) = (model(), tempfile::NamedTempFile::new().unwrap());
    steadygraph::checkpoint::write(file.path(), &weights(1.0)).unwrap();
    let (misspelt, kind) =
        (Binding::new().transpose("fc0").transpose("fx1"), steadygraph::ErrorKind::InvalidArgument);
    assert_refused(model.assign_with(&weights(1.0), &misspelt), kind, &["`fx1`"]);
    assert_refused(model.restore_with(file.path(), &misspelt), kind, &["`fx1`"]);
    assert_refused(steadygraph::checkpoint::read_with(file.path(), &misspelt), kind, &["`fx1`"]);
    assert_eq!(model.version().sequence(), 0);
}
