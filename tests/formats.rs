//! Files that other libraries wrote are read as those libraries read them, or refused.

mod common;

use common::*;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use steadygraph::ErrorKind::*;
use steadygraph::{Binding, Options, RestorePolicy, checkpoint};

fn shipped(name: &str) -> PathBuf {
    Path::new("tests/fixtures/shipped").join(name)
}

/// Each checkpoint, with what its own library reads from it.
fn fixtures() -> Vec<(PathBuf, Tensors)> {
    let expectations = [files_in(&format_fixture("")), files_in(&shipped(""))]
        .concat()
        .into_iter()
        .filter(|path| path.extension().is_some_and(|end| end == "expected"));
    let expectations = expectations.filter(|path| !path.ends_with("rare_types.pt.expected"));
    let others = expectations.map(|path| (path.with_extension(""), read_plainly(path)));
    let folders = files_in(&tensorflow_fixture("")).into_iter().filter(|path| path.is_dir());
    others
        .chain(folders.map(|path| (path.clone(), read_plainly(path.with_extension("safetensors")))))
        .collect()
}

#[test]
fn every_fixture_reads_bit_for_bit_under_any_name() {
    let folder = tempfile::tempdir().unwrap();
    let elsewhere = folder.path().join("entraînement n° 2");
    fs::create_dir(&elsewhere).unwrap();
    assert_eq!(fixtures().len(), 41);
    for (path, wanted) in fixtures() {
        assert!(read(&path) == wanted, "{}", path.display());
        let mut copy = copy_into(&elsewhere, &path);
        if copy.is_file() {
            let misleading = elsewhere.join("modèle final.safetensors");
            fs::rename(std::mem::replace(&mut copy, misleading.clone()), misleading).unwrap();
        }
        assert!(read(&copy) == wanted, "{}", copy.display());
    }
}

#[test]
fn every_fixture_restores_as_its_tensors_would_be_assigned() {
    for (path, wanted) in fixtures() {
        let assigned = holder(&wanted, Options::default());
        assigned.assign(&wanted).unwrap();
        for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
            let restored = holder(&wanted, Options::default().restore_policy(policy));
            restored.restore(&path).unwrap();
            assert!(
                restored.weights().unwrap() == assigned.weights().unwrap(),
                "{}",
                path.display()
            );
        }
    }
}

#[test]
fn the_bytes_of_a_file_restore_as_the_file_does() {
    for (path, wanted) in fixtures().into_iter().filter(|(path, _)| path.is_file()) {
        let (from_file, bytes) = (holder(&wanted, Options::default()), fs::read(&path).unwrap());
        from_file.restore(&path).unwrap();
        for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
            let model = holder(&wanted, Options::default().restore_policy(policy));
            model.restore_bytes(&bytes, &Binding::new()).unwrap();
            assert!(model.restore_bytes(&bytes[..bytes.len() - 1], &Binding::new()).is_err());
            assert!(model.weights().unwrap() == from_file.weights().unwrap(), "{path:?}");
            assert_eq!(model.version().sequence(), 1);
        }
    }
}

#[test]
fn bytes_keep_their_step_and_checksums_and_never_lead_to_files() {
    let (folder, model, none) = (tempfile::tempdir().unwrap(), model(), Binding::new());
    let published = steadygraph::Publisher::new(&folder).unwrap().publish(&weights(3.0), 7);
    let mut bytes = fs::read(published.unwrap()).unwrap();
    assert_eq!(model.restore_bytes(&bytes, &none).unwrap().version().step(), Some(7));
    let last = bytes.len() - 4;
    bytes[last] ^= 1;
    assert_refused(model.restore_bytes(&bytes, &none), Corrupt, &["checksum"]);
    assert_refused(model.restore_bytes(&[], &none), Incomplete, &["only 0 bytes"]);
    let indexes = [
        format_fixture("sharded/model.safetensors.index.json"),
        tensorflow_fixture("v1/model.ckpt-100.index"),
    ];
    for index in indexes {
        let refusal = model.restore_bytes(&fs::read(index).unwrap(), &none);
        assert_refused(refusal, Unsupported, &["restore it from its path"]);
    }
    assert_eq!(served(&model), 3.0);
}

/// Damages each of the files of some checkpoints in turn. What is read must be right or refused.
fn assert_right_or_refused(
    variants: impl Fn(&[u8]) -> Vec<Vec<u8>>,
    kinds: &[steadygraph::ErrorKind],
) {
    let folder = tempfile::tempdir().unwrap();
    let singles = ["layouts.pth", "tied.pt", "sb3_deflated.zip", "layouts.npz", "layouts_z.npz"]
        .map(format_fixture);
    for source in singles.into_iter().chain(["v1_sliced", "v2"].map(tensorflow_fixture)) {
        let (path, wanted) = (copy_into(folder.path(), &source), read(&source));
        let files = if path.is_dir() { files_in(&path) } else { vec![path.clone()] };
        let mut refused = 0;
        for file in files.iter().filter(|file| !file.ends_with("checkpoint")) {
            let intact = fs::read(file).unwrap();
            for (number, variant) in variants(&intact).into_iter().enumerate() {
                overwrite(file, variant);
                match checkpoint::read(&path) {
                    // The names in a zip archive have no checksum, and a model refuses wrong ones.
                    Ok(got) => assert!(
                        got.iter().all(|(name, tensor)| wanted
                            .get(name)
                            .is_none_or(|wanted| wanted == tensor)),
                        "{} {number}",
                        file.display()
                    ),
                    Err(cause) => {
                        assert!(
                            kinds.contains(&cause.kind()),
                            "{} {number}: {cause:?}",
                            file.display()
                        );
                        refused += 1;
                    }
                }
            }
            fs::write(file, intact).unwrap();
        }
        assert!(refused > 50, "{}", source.display());
    }
}

#[test]
fn a_file_that_ends_early_is_incomplete() {
    let cuts =
        |bytes: &[u8]| (0..bytes.len()).rev().step_by(7).map(|end| bytes[..end].to_vec()).collect();
    assert_right_or_refused(cuts, &[Incomplete]);
}

#[test]
fn a_flipped_bit_never_gives_a_wrong_value() {
    let flips = |bytes: &[u8]| {
        let flip =
            |at: usize| [&bytes[..at], &[bytes[at] ^ 1 << (at % 8)], &bytes[at + 1..]].concat();
        (0..bytes.len()).step_by(5).map(flip).collect()
    };
    assert_right_or_refused(flips, &[Corrupt, Incomplete, Unsupported]);
}

#[test]
fn a_file_with_no_checksums_is_incomplete_wherever_it_ends_and_no_damage_panics() {
    let names =
        ["old.pth", "protocol_2.pkl", "protocol_5.pkl", "values.msgpack", "chunked.msgpack"];
    let files = names.map(|name| (shipped(name), holder(&read(shipped(name)), Options::default())));
    for (path, model) in files.into_iter().chain([(POLICY.into(), load(POLICY))]) {
        let (mut bytes, none) = (fs::read(&path).unwrap(), Binding::new());
        for at in (0..bytes.len()).rev().step_by(bytes.len() / 150) {
            let cause = model.restore_bytes(&bytes[..at], &none).unwrap_err();
            assert_eq!(cause.kind(), Incomplete, "{path:?} {at}: {cause}");
            bytes[at] ^= 1 << (at % 8);
            _ = model.restore_bytes(&bytes, &none);
            bytes[at] ^= 1 << (at % 8);
        }
    }
}

#[test]
fn arrays_beside_tensors_need_not_be_used_and_alone_they_must() {
    let only = |name: &str, key: &str| {
        let wanted = Tensors::from([(key.into(), read(shipped(name))[key].clone())]);
        let model = holder(&wanted, Options::default());
        // The second restore takes the header from the cache.
        model.restore(shipped(name))?;
        model.restore(shipped(name)).map(|_| assert!(model.weights().unwrap() == wanted))
    };
    only("arrays.pt", "tensor").unwrap();
    assert_refused(only("protocol_4.pkl", "scalar"), Mismatch, &["unexpected keys"]);
}

#[test]
fn python_2_wrote_pairs_for_ordered_dicts_and_strings_for_data() {
    let folder = tempfile::tempdir().unwrap();
    let array =
        b"cnumpy.core.multiarray\n_reconstruct\n)R(K\x01K\x01\x85cnumpy\ndtype\nU\x02f4\x85R\
                  (K\x03U\x01<tb\x89U\x04\0\0\xc0\x3ftb";
    let pairs = [b"](](U\x01a", &array[..], b"e](U\x01w", &tensor(1, 3, 1), b"ee\x85R."].concat();
    let pickle = [&b"\x80\x02ccollections\nOrderedDict\n"[..], &pairs].concat();
    let wanted = [("a".into(), filled(1.5, &[1])), ("w".into(), filled(0.0, &[3]))];
    assert!(read(with_pickle(folder.path(), &pickle)) == Tensors::from(wanted));
}

#[test]
fn half_of_an_archive_is_not_taken_for_the_archive_inside_it() {
    let (folder, bytes) =
        (tempfile::tempdir().unwrap(), fs::read(format_fixture("sb3.zip")).unwrap());
    let path = folder.path().join("half.zip");
    let ends: Vec<_> =
        (0..bytes.len() - 22).filter(|&at| bytes[at..].starts_with(b"PK\x05\x06")).collect();
    assert_eq!(ends.len(), 3);
    for end in ends {
        fs::write(&path, &bytes[..end + 22]).unwrap();
        assert_refused(checkpoint::read(&path), Incomplete, &["being written"]);
    }
}

#[test]
fn other_formats_are_named_with_the_line_that_converts_them() {
    for (name, words) in [
        ("model.weights.h5", "h5py.File("),
        ("model.keras", "keras.saving.load_model("),
        ("array.npy", "numpy.savez("),
        ("sparse.pt", "`weight` has the type sparse_tensor"),
    ] {
        assert_refused(
            checkpoint::read(format_fixture("refused").join(name)),
            Unsupported,
            &[name, words],
        );
    }
    assert_refused(checkpoint::read(shipped("frozen.pt")), Unsupported, &["torch.jit.freeze"]);
    assert_refused(checkpoint::read(shipped("tensors.pkl")), Unsupported, &["`torch.save`"]);
    assert_refused(model().restore(POLICY), Unsupported, &["an ONNX model", "same graph"]);
    assert_refused(checkpoint::read("gs://bucket/key"), Unsupported, &["s3://"]);
}

/// A `.pt` with this pickle, and one storage of four floats.
fn with_pickle(folder: &Path, pickle: &[u8]) -> PathBuf {
    let path = folder.join("made.pt");
    let mut archive = zip::ZipWriter::new(fs::File::create(&path).unwrap());
    for (name, bytes) in [("a/data.pkl", pickle), ("a/data/0", &[0; 16])] {
        let options = zip::write::SimpleFileOptions::default()
            .compression_method(zip::CompressionMethod::Stored);
        archive.start_file(name, options).unwrap();
        archive.write_all(bytes).unwrap();
    }
    archive.finish().unwrap();
    path
}

/// The opcodes of a tensor with one axis.
fn tensor(offset: i32, length: i32, stride: i32) -> Vec<u8> {
    let number = |number: i32| [&b"J"[..], &number.to_le_bytes()].concat();
    let head = b"ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x04tQ";
    [&head[..], &number(offset), &number(length), b"\x85", &number(stride), b"\x85\x89}tR"].concat()
}

#[test]
fn a_pickle_is_never_executed_and_cannot_reach_beyond_its_data() {
    let folder = tempfile::tempdir().unwrap();
    let read = |parts: &[&[u8]]| checkpoint::read(with_pickle(folder.path(), &parts.concat()));
    let witness = folder.path().join("executed");
    let call =
        format!("cos\nmkdir\nU{}{}", witness.as_os_str().len() as u8 as char, witness.display());
    let call = [call.as_bytes(), b"\x85R"].concat();
    let got = read(&[b"\x80\x02}(U\x01x", &call, b"U\x01w", &tensor(1, 3, 1), b"u."]).unwrap();
    assert!(got == Tensors::from([("w".into(), filled(0.0, &[3]))]) && !witness.exists());

    for (offset, length, stride) in
        [(2, 3, 1), (0, 3, 2), (0, 1000, i32::MAX), (-1, 1, 1), (3, 2, -1)]
    {
        assert_refused(read(&[&tensor(offset, length, stride), b"."]), Corrupt, &["`tensor`"]);
    }
    assert_refused(read(&[&tensor(0, i32::MAX, 0), b"."]), Unsupported, &["expands"]);
    assert_refused(read(&[b"}."]), Unsupported, &["no tensors"]);
    // A list that holds itself, lists in lists, and lists that each hold the one before twice.
    assert_eq!(read(&[b"]q\x00(h\x00", &tensor(0, 4, 1), b"e."]).unwrap().len(), 1);
    assert_refused(read(&[b"]", &[0x85; 100_000], b"."]), Unsupported, &["too deep"]);
    assert_refused(
        read(&[&tensor(0, 1, 1), &b"2\x86".repeat(60), b"."]),
        Unsupported,
        &["too many"],
    );
    for malformed in
        [&b"."[..], b"h\x05.", b"t.", b"}K\x01", b"X\xff\xff\xff\xff", b"}(K\x01u.", b"\xfe"]
    {
        assert_refused(read(&[malformed]), Corrupt, &[]);
    }
}

/// A text as editors and other systems save it.
fn retyped(text: &str) -> [Vec<u8>; 5] {
    let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let (marked, crlf) = (format!("\u{feff}{text}"), format!("{text}\n").replace('\n', "\r\n"));
    let (blanks, all) =
        (format!("{text}\n\n").replace('\n', " \t\n"), format!("\u{feff}\r\n{crlf}  "));
    [marked.into(), crlf.into(), blanks.into(), all.into(), utf16]
}

#[test]
fn state_files_and_indexes_may_have_a_bom_crlf_and_blanks() {
    let folder = tempfile::tempdir().unwrap();
    let older =
        |text: String| text.replacen("ckpt-100", "ckpt-9", 1).replace("1_Step-1000", "0_Step-90");
    for (source, file, named) in [
        (format_fixture("sharded"), "model.safetensors.index.json", ""),
        (tensorflow_fixture("v1"), "checkpoint", "model.ckpt-9"),
        (tensorflow_fixture("coach"), ".coach_checkpoint", "0_Step-90.ckpt"),
    ] {
        let copy = copy_into(folder.path(), &source);
        for variant in retyped(&older(fs::read_to_string(source.join(file)).unwrap())) {
            overwrite(copy.join(file), variant);
            assert!(
                read(&copy) == read(source.join(named)) && read(copy.join(file)) == read(&copy),
                "{file}"
            );
        }
    }
}

#[test]
fn a_tensorflow_checkpoint_goes_by_any_of_its_names() {
    let folder = tempfile::tempdir().unwrap();
    let (copy, newest) =
        (copy_into(folder.path(), &tensorflow_fixture("v1")), read(tensorflow_fixture("v1")));
    for name in ["model.ckpt-100", "model.ckpt-100.index", "model.ckpt-100.data-00000-of-00001"] {
        assert!(read(copy.join(name)) == newest);
    }
    for end in ["index", "data-00000-of-00001"] {
        fs::rename(copy.join(format!("model.ckpt-10.{end}")), copy.join(format!("é \"x\".{end}")))
            .unwrap();
    }
    let tenth = read(tensorflow_fixture("v1/model.ckpt-10"));
    for path in [r#"/home/other/run/\303\251 \"x\""#, r#"C:\\runs\\é \"x\""#] {
        fs::write(copy.join("checkpoint"), format!("model_checkpoint_path: \"{path}\"\n")).unwrap();
        assert!(read(&copy) == tenth && tenth != newest);
    }
    fs::write(copy.join("checkpoint"), "model_checkpoint_path: \"model.ckpt-200\"\n").unwrap();
    assert_refused(checkpoint::read(&copy), Incomplete, &["model.ckpt-200"]);
    fs::remove_file(copy.join("model.ckpt-100.data-00000-of-00001")).unwrap();
    assert_refused(
        checkpoint::read(copy.join("model.ckpt-100")),
        Incomplete,
        &["data-00000-of-00001", "missing"],
    );
}

#[test]
fn the_index_is_the_authority_and_its_shards_stay_in_its_folder() {
    let folder = tempfile::tempdir().unwrap();
    let copy = copy_into(folder.path(), &format_fixture("sharded"));
    let (index, first) =
        (copy.join("model.safetensors.index.json"), "model-00001-of-00002.safetensors");
    let (text, outside) =
        (fs::read_to_string(&index).unwrap(), copy_into(folder.path(), &copy.join(first)));
    for path in [
        format!("../{first}"),
        format!("a/../../{first}"),
        outside.display().to_string(),
        String::new(),
    ] {
        fs::write(&index, text.replace(first, &path)).unwrap();
        assert_refused(checkpoint::read(&copy), Corrupt, &["not inside its folder"]);
    }
    fs::write(&index, text.replacen(first, "model-00002-of-00002.safetensors", 1)).unwrap();
    assert_refused(checkpoint::read(&copy), Corrupt, &["lacks `fc0."]);

    // A stale copy of a tensor in another shard is not read.
    fs::write(copy.join("partie à part"), serialized(&weights(7.0))).unwrap();
    fs::write(&index, text.replacen(first, "partie à part", 1)).unwrap();
    let (model, wanted) = (model(), expected("sharded"));
    model.restore_with(&index, &Binding::new()).unwrap();
    let got = model.weights().unwrap();
    let changed: Vec<_> = got.keys().filter(|name| got[*name] != wanted[*name]).collect();
    assert!(changed.len() == 1 && got[changed[0]] == weights(7.0)[changed[0]]);
}
