//! Pickles, Flax's files and ONNX files count as checkpoints, but never in the place of better ones.

use super::*;
use steadygraph::{ErrorKind, Model, Tensor, onnx};

fn floats(tensor: &Tensor) -> Vec<u8> {
    tensor.view().as_bytes().unwrap().into()
}

fn pickled(tensors: &Tensors) -> Vec<u8> {
    let item = |(name, tensor): (&String, &Tensor)| {
        let axes = Vec::from_iter(tensor.shape().iter().flat_map(|&axis| [b'K', axis as u8]));
        let (data, call) = (floats(tensor), b"cnumpy.core.multiarray\n_reconstruct\n)R(K\x01(");
        let dtype = b"tcnumpy\ndtype\nU\x02f4\x85R(K\x03U\x01<tb\x89B";
        let (key, length) = ([b'U', name.len() as u8], (data.len() as u32).to_le_bytes());
        [&key[..], name.as_bytes(), call, &axes, dtype, &length, &data, b"tb"].concat()
    };
    [b"\x80\x03}(".to_vec(), tensors.iter().flat_map(item).collect(), b"u.".to_vec()].concat()
}

fn packed(tensors: &Tensors) -> Vec<u8> {
    let item = |(name, tensor): (&String, &Tensor)| {
        let (data, axes) =
            (floats(tensor), Vec::from_iter(tensor.shape().iter().map(|&it| it as u8)));
        let (head, length) = ([0x93, 0x90 + axes.len() as u8], (data.len() as u32).to_be_bytes());
        let body = [&head[..], &axes, b"\xa7float32\xc6", &length, &data].concat();
        let (key, length) = ([0xa0 + name.len() as u8], (body.len() as u32).to_be_bytes());
        [&key[..], name.as_bytes(), &[0xc9], &length, &[1], &body].concat()
    };
    [0x80 + tensors.len() as u8].into_iter().chain(tensors.iter().flat_map(item)).collect()
}

/// The model's file with these weights.
fn exported(k: f32) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    onnx::save(&graph_with(weights(k)), "act", file.path()).unwrap();
    fs::read(file.path()).unwrap()
}

fn loaded() -> Model {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, exported(0.0)).unwrap();
    load(file.path())
}

/// A name that starts with `?` gets arrays that are no weights, and file number `k` the weights `k`.
fn save(folder: &Path, k: u32, name: &str) {
    let other = Tensors::from([("returns".into(), filled(9.0, &[3]))]);
    // One that starts with `+` gets those arrays too, so it binds only with a rule.
    let both = weights(k as f32).into_iter().chain(other.clone()).collect();
    let (name, tensors) = name.strip_prefix('+').map(|it| (it, both)).unwrap_or_else(|| {
        name.strip_prefix('?').map_or((name, weights(k as f32)), |it| (it, other))
    });
    let bytes = match name.rsplit('.').next().unwrap() {
        "pt" | "zip" | "safetensors" => serialized(&tensors),
        "pkl" => pickled(&tensors),
        "onnx" => exported(k as f32),
        _ => packed(&tensors),
    };
    put(&folder.join(name), &bytes, Some(at(MINUTE * k)));
}

fn folder_of(names: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    (1..).zip(names.split(' ')).for_each(|(k, name)| save(folder.path(), k, name));
    folder
}

#[test]
fn the_newest_that_fits_is_taken_and_usual_checkpoints_come_first() {
    let cases = [
        ("step_900.pkl step_1000.pkl ?rl_replay_buffer_1000_steps.pkl ?stats.pkl", 2),
        ("params_1.msgpack params_2.msgpack optimizer.msgpack policy.onnx", 2),
        ("checkpoint_900 checkpoint_1000 ?config.pkl", 2),
        ("Walker-999.onnx Walker-1999.onnx Walker.onnx", 2),
        ("?Walker-999.pt Walker-999.onnx ?Walker-1999.pt Walker-1999.onnx", 4),
        ("step_1/params.pkl step_2/params.pkl ?step_2/buffer.pkl step_2/target.pkl", 2),
        ("checkpoint-1/flax_model.msgpack checkpoint-2/flax_model.msgpack", 2),
        ("checkpoint-1/policy.onnx checkpoint-2/policy.onnx", 2),
        // These gave the same before any of the other formats was read.
        ("step_1.pt policy.onnx policy_2.onnx weights.pkl vecnormalize.pkl", 1),
        ("model.safetensors flax_model.msgpack model.onnx", 1),
        ("checkpoint-1/model.pt checkpoint-1/model.onnx checkpoint-2/params.pkl", 1),
    ];
    for_each_at_once(cases, |(names, wanted)| {
        let (folder, model, follower) = (folder_of(names), loaded(), loaded());
        model.restore(&folder).unwrap_or_else(|cause| panic!("{names}: {cause}"));
        let _follower = follower.follow(&folder).unwrap();
        assert_eq!(served(&model), wanted as f32, "{names}");
        eventually(|| served(&follower) == wanted as f32);
    });
}

#[test]
fn other_files_are_no_checkpoints_and_the_refusal_says_why() {
    for (names, kind, words) in [
        (
            "policy.onnx CartPole-v1.onnx resnet18.onnx ?vecnormalize.pkl",
            ErrorKind::NotFound,
            "no checkpoint",
        ),
        ("?step_1.msgpack", ErrorKind::NotFound, "unexpected keys (1): `returns`"),
        ("policy_0.onnx ?step_1.pt", ErrorKind::Mismatch, "step_1.pt"),
        ("policy_20270101.onnx", ErrorKind::NotFound, "no checkpoint"),
        ("+step_9.pt policy_1.onnx policy_2.onnx", ErrorKind::Mismatch, "`returns`"),
        ("pretrained.msgpack +checkpoint_9.msgpack", ErrorKind::Mismatch, "`returns`"),
        ("step_1.pt step_2.msgpack", ErrorKind::Unsupported, "another format"),
        ("step_1/a.pkl step_1/b.pkl", ErrorKind::Mismatch, "step_*/b.pkl"),
    ] {
        assert_refused(loaded().restore(folder_of(names)), kind, &[words]);
    }
    let (folder, model) = (folder_of("step_1.pt step_1.onnx"), loaded());
    for (pattern, wanted) in [("step_*", 1.0), ("*.onnx", 2.0)] {
        model.restore(folder.path().join(pattern)).unwrap();
        assert_eq!(served(&model), wanted);
    }
}

#[test]
fn later_weights_in_a_format_that_does_not_count_are_never_skipped_in_silence() {
    let cases = [
        "step_100.safetensors step_900.onnx",
        "step_100.msgpack step_900.onnx",
        "step_100.pkl step_900.onnx",
        "step_100.pt policy_900.onnx",
        "checkpoint-1/model.pt checkpoint-2/policy.onnx",
        "checkpoint-1/model.pt checkpoint-2/params.pkl",
    ];
    for_each_at_once(cases, |names| {
        let (folder, model) = (folder_of(names), loaded());
        let follower = model.follow(&folder).unwrap();
        assert_complains(&follower, names.split(' ').next_back().unwrap());
        assert_eq!(served(&model), 1.0, "{names}");
    });
    let (folder, model) = (folder_of("step_100.pt step_100.onnx policy.onnx"), loaded());
    let follower = model.follow(&folder).unwrap();
    std::thread::sleep(Duration::from_millis(2500));
    assert!(follower.status().last_error.is_none());
}

#[test]
fn a_buffer_that_is_half_written_is_no_rival_and_no_cause_for_complaint() {
    let (folder, model) = (folder_of("rl_100_steps.zip"), loaded());
    for name in ["rl_replay_buffer_100_steps.pkl", "replay_buffer.pkl"] {
        put(&folder.path().join(name), &pickled(&weights(2.0))[..200], Some(at(MINUTE * 2)));
    }
    for location in [folder.path().into(), folder.path().join("rl_*")] {
        let follower = model.follow(location).unwrap();
        assert_eq!((served(&model), follower.status().last_error.is_none()), (1.0, true));
    }
}

#[test]
fn a_follower_takes_each_new_file_and_turns_to_usual_checkpoints() {
    let series = [
        "step_1.pkl step_2.pkl step_3.pkl",
        "step_1/params.msgpack step_2/params.msgpack",
        "policy_1.onnx policy_2.onnx model_2.pt model_3.pt",
    ];
    for_each_at_once(series, |names| {
        let (folder, model) = (tempfile::tempdir().unwrap(), loaded());
        save(folder.path(), 0, "policy_0.onnx");
        let _follower = model.follow(&folder).unwrap();
        for (k, name) in (1..).zip(names.split(' ')) {
            save(folder.path(), k, name);
            eventually(|| served(&model) == k as f32);
        }
    });
}
