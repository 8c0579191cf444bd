//! The `pack` command.

use super::common::{assert_refused, eventually, files_in};
use super::*;
use serde_json::Value;
use std::process::{Command, Stdio};
use steadygraph::ErrorKind;
use steadygraph::data::Crop;

fn command(from: &Path, to: &Path, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_steadygraph"));
    command.args(["pack", "--json", "--data"]).arg(from).arg("--out").arg(to);
    command.args(flags.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The report, or what it said as it failed.
fn pack(from: &Path, to: &Path, flags: &str) -> Result<Value, String> {
    let output = command(from, to, flags).output().unwrap();
    match output.status.success() {
        true => Ok(serde_json::from_slice(&output.stdout).unwrap()),
        false => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[test]
fn a_pack_gives_what_its_pictures_give_and_can_still_be_cropped() {
    let (pictures, packed) = (pets(), tempfile::tempdir().unwrap());
    let report = pack(pictures.path(), packed.path(), "--size 24x33 --shard-size 8k").unwrap();
    assert!(report["samples"] == 4 && report["shards"] == 2 && report["classes"] == 2);
    let whole = Reading::default().size(24, 33);
    assert!(read(&packed, &Reading::default()).unwrap() == read(&pictures, &whole).unwrap());

    for crop in [Crop::Center, Crop::Random, Crop::Resized] {
        let epochs = |path, reading: Reading| {
            let source = data::open(path, &reading.crop(crop).flip(true)).unwrap();
            take(&mut Loader::training(source, Loading::batches_of(4)).unwrap(), 5).unwrap()
        };
        assert!(epochs(&packed, small()) == epochs(&pictures, small().resize(24)));
    }
    let renumbered = Reading::default().class_names(&["dog".into(), "cat".into()]);
    assert_eq!(labels(&read(&packed, &renumbered).unwrap()), [1, 1, 0, 0]);
}

#[test]
fn a_pack_that_is_killed_ends_with_the_same_shards() {
    let (pictures, scratch) = (pets(), tempfile::tempdir().unwrap());
    for index in 0..60 {
        let bytes = form(["rgb.png", "cmyk.jpg", "grey.jpg"][index % 3]);
        let length = if index % 20 == 19 { 100 } else { bytes.len() };
        put(pictures.path().join(format!("eel/{index:02}.jpg")), &bytes[..length]);
    }
    let (unbroken, killed) = (scratch.path().join("unbroken"), scratch.path().join("killed"));
    let flags = "--size 8 --shard-size 192 --skip-bad";
    let report = pack(pictures.path(), &unbroken, flags).unwrap();
    assert!(report["samples"] == 61 && report["skipped"] == 3);

    for (threads, shard) in [(1, 3), (4, 20), (2, 45)] {
        let flags = format!("{flags} --loader-threads {threads}");
        let mut child = command(pictures.path(), &killed, &flags).spawn().unwrap();
        eventually(|| killed.join(format!("shard-{shard:06}.safetensors")).exists());
        child.kill().and_then(|()| child.wait()).unwrap();
    }
    let resumed = pack(pictures.path(), &killed, flags).unwrap();
    assert!(resumed["skipped"] == 3 && resumed["resumed_shards"].as_u64() >= Some(45));
    assert_eq!(files_in(&killed).len(), files_in(&unbroken).len());
    assert!(read(&killed, &small()).unwrap() == read(&unbroken, &small()).unwrap());
}

#[test]
fn a_pack_goes_on_after_a_repair_and_refuses_any_other_change() {
    let (pictures, packed) = (pets(), tempfile::tempdir().unwrap());
    let (from, to, flags) = (pictures.path(), packed.path(), "--size 8 --shard-size 400");
    let refused = |to, flags, words| {
        let message = pack(from, to, flags).unwrap_err();
        assert!(message.contains(words), "{message}");
    };
    put(from.join("dog/z.png"), "damaged");
    refused(to, flags, "dog/z.png");
    assert_refused(read(to, &small()), ErrorKind::Incomplete, &["not finished"]);
    put(from.join("dog/z.png"), form("rgb.png"));
    assert_eq!(pack(from, to, flags).unwrap()["resumed_shards"], 2);
    assert_eq!(pack(from, to, flags).unwrap()["resumed_shards"], 3);

    refused(to, "--size 9", "u8[3, 8, 8]");
    refused(to, "--size 8", "2 samples to a shard");
    refused(to, "--size 8 --shard-size 400 --resize 9", "another size");
    refused(from, flags, "neither empty nor a pack");
    put(from.join("cat/a.png"), form("alpha.png"));
    refused(to, flags, "have changed");
    put(from.join("cat/new.png"), form("alpha.png"));
    refused(to, flags, "this one has 6");
    std::fs::remove_file(to.join("shard-000001.safetensors")).unwrap();
    assert_refused(read(to, &small()), ErrorKind::NotFound, &["lost shard-000001"]);
}

#[test]
fn no_sample_of_a_damaged_shard_is_given_out() {
    let (pictures, packed) = (pets(), tempfile::tempdir().unwrap());
    let (from, to, flags) = (pictures.path(), packed.path(), "--size 8 --shard-size 400");
    pack(from, to, flags).unwrap();
    let (shard, good) = (to.join("shard-000001.safetensors"), read(to, &small()).unwrap());
    let whole = std::fs::read(&shard).unwrap();
    // The names of the classes come after the labels and the pixels.
    let names = whole.len() - r#"["cat","dog"]"#.len();
    for at in (names - 2 * (192 + 8)..names).step_by(7) {
        let mut bytes = whole.clone();
        bytes[at] ^= 1;
        put(&shard, bytes);
        for reading in [small(), small().size(4, 4)] {
            assert_refused(read(to, &reading), ErrorKind::Corrupt, &["shard-000001", "checksum"]);
        }
        let (samples, said) =
            read_skipping(data::open(to, &small()).unwrap(), Loading::batches_of(3));
        assert!(samples == good[..2] && said.len() == 2);
    }
    assert_refused(read(&shard, &small()), ErrorKind::Corrupt, &["checksum"]);
    let refusal = pack(from, to, flags).unwrap_err();
    assert!(refusal.contains("checksum, so it is damaged; remove the folder"), "{refusal}");
    put(&shard, [&whole[..whole.len() - 3], b"t\"]"].concat());
    assert_refused(read(&shard, &small()), ErrorKind::Corrupt, &["checksum"]);

    std::fs::copy(to.join("shard-000000.safetensors"), &shard).unwrap();
    assert_refused(read(to, &small()), ErrorKind::Corrupt, &["not the ones that `pack` wrote"]);
}

#[test]
fn a_shard_knows_its_classes_wherever_it_lies_or_is_refused() {
    let (pictures, scratch) = (pets(), tempfile::tempdir().unwrap());
    let [packed, other, away] = ["packed", "other", "away"].map(|name| scratch.path().join(name));
    pack(pictures.path(), &packed, "--size 8").unwrap();
    let trained = small().class_names(&["ant", "cat", "dog"].map(String::from));
    let shard = packed.join("shard-000000.safetensors");
    put(away.join("pets.safetensors"), std::fs::read(&shard).unwrap());
    for path in [&shard, &away, &away.join("pets.safetensors")] {
        assert_eq!(labels(&read(path, &trained).unwrap()), [1, 1, 2, 2]);
    }
    std::fs::rename(pictures.path().join("cat"), pictures.path().join("eel")).unwrap();
    pack(pictures.path(), &other, "--size 8").unwrap();
    std::fs::copy(other.join("shard-000000.safetensors"), away.join("more.safetensors")).unwrap();
    assert_refused(read(&away, &small()), ErrorKind::Mismatch, &["other classes"]);

    // A stored shard may have only its manifest to say so.
    let mut arrays = steadygraph::checkpoint::read(&shard).unwrap();
    arrays.retain(|name, _| name.len() == 1);
    steadygraph::checkpoint::write(&shard, &arrays).unwrap();
    assert_eq!(labels(&read(&shard, &trained).unwrap()), [1, 1, 2, 2]);
    std::fs::remove_file(packed.join("steadygraph-pack.json")).unwrap();
    for path in [&shard, &packed] {
        assert_refused(read(path, &trained), ErrorKind::InvalidInput, &["steadygraph-pack.json"]);
    }
}

#[test]
fn a_split_that_is_left_out_is_mentioned() {
    let (set, packs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    for name in ["train/cat/a.png", "train/dog/b.png", "val/cat/c.png", "val/dog/d.png"] {
        put(set.path().join(name), form("rgb.png"));
    }
    for (split, is_mentioned) in [("", true), ("val", false)] {
        let to = packs.path().join(format!("pack{split}"));
        let output = command(&set.path().join(split), &to, "--size 8").output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{said}");
        assert_eq!(said.contains("takes the split `train`, and leaves out `val`"), is_mentioned);
    }
}
