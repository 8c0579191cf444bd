//! A run does not resume on data that has changed, wherever the change lies.

use super::*;

const FIT: &str = "fit model.onnx --data set --dir run --batch 2 --steps";

fn put(bench: &Bench, name: &str, bytes: &[u8]) {
    std::fs::create_dir_all(bench.path(name).parent().unwrap()).unwrap();
    std::fs::write(bench.path(name), bytes).unwrap();
}

fn form(name: &str) -> Vec<u8> {
    std::fs::read(PathBuf::from("tests/fixtures/pictures/forms").join(name)).unwrap()
}

fn npy(shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '|u1', 'fortran_order': False, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

#[test]
fn one_byte_of_an_array_is_noticed_and_a_fresh_copy_is_not() {
    const ROWS: usize = 3000;
    let bench = Bench::new();
    let x = npy(&format!("{ROWS}, 3, {SIDE}, {SIDE}"), pictures(ROWS).0.as_slice().unwrap());
    let y = npy(&format!("{ROWS},"), &[0; ROWS]);
    let files = [("set/x0.npy", &x), ("set/y0.npy", &y), ("set/x1.npy", &x), ("set/y1.npy", &y)];
    files.iter().for_each(|(name, bytes)| put(&bench, name, bytes));
    let fit = |steps| format!("{FIT} {steps} --flip --holdout 0.01");
    bench.report(&fit(2));
    let before = bench.contents("run");
    for (name, bytes) in files {
        for at in [bytes.len() * 3 / 4, bytes.len() - 1] {
            let mut edited = bytes.clone();
            edited[at] ^= 1;
            put(&bench, name, &edited);
            bench.assert_refuses(&fit(3), &format!("{name} has changed"));
        }
        put(&bench, name, bytes);
    }
    assert!(bench.contents("run") == before);
    assert_eq!(bench.report(&fit(3))["resumed_from"], 2);
}

#[test]
fn a_shard_that_was_written_again_is_noticed_by_its_checksums() {
    let (bench, (x, mut labels)) = (Bench::new(), pictures(400));
    let fit = FIT.replace("set", "data.safetensors");
    bench.save_data("data.safetensors", &x, &labels);
    bench.report(&format!("{fit} 1"));
    labels[399] = 0;
    bench.save_data("data.safetensors", &x, &labels);
    bench.assert_refuses(&format!("{fit} 2"), "data.safetensors has changed");
}

#[test]
fn a_picture_may_be_replaced_only_if_it_was_damaged() {
    let (bench, picture) = (Bench::new(), form("rgb.png"));
    for number in 0..9 {
        put(&bench, &format!("set/{}/{number}.png", number % 3), &picture);
    }
    put(&bench, "set/0/0.png", &picture[..picture.len() / 2]);
    bench.report(&format!("{FIT} 1 --skip-bad"));
    put(&bench, "set/0/0.png", &picture);
    assert_eq!(bench.report(&format!("{FIT} 2"))["resumed_from"], 1);
    for name in ["set/0/0.png", "set/2/8.png"] {
        put(&bench, name, &form("grey.png"));
        bench.assert_refuses(&format!("{FIT} 3"), &format!("{name} has changed"));
        put(&bench, name, &picture);
    }
}

#[test]
fn a_run_goes_on_with_the_classes_that_it_has_stored() {
    let bench = Bench::new();
    for class in ["e\u{301}lan", "fox", "test"] {
        put(&bench, &format!("set/{class}/a.png"), &form("rgb.png"));
    }
    bench.assert_refuses(&format!("{FIT} 1"), "named like a split");
    let rows = ["e\u{301}lan", "fox", "test"].map(|class| format!("{class}/a.png,{class}\n"));
    put(&bench, "labels.csv", rows.concat().as_bytes());
    bench.report(&format!("{FIT} 1 --labels labels.csv"));
    // A stored run may have a name as its folder spells it.
    let card = std::fs::read_to_string(bench.path("run/fit.json")).unwrap();
    assert!(card.contains('\u{e9}'));
    put(&bench, "run/fit.json", card.replace('\u{e9}', "e\u{301}").as_bytes());
    assert_eq!(bench.report(&format!("{FIT} 2"))["resumed_from"], 1);
    assert_eq!(bench.report("eval run --data set")["samples"], 3);
}

fn put_pictures(bench: &Bench, folders: &str) {
    folders
        .split(' ')
        .for_each(|folder| put(bench, &format!("set/{folder}/a.png"), &form("rgb.png")));
}

#[test]
fn a_run_goes_on_with_the_rows_that_it_has_stored() {
    let rows = |values: [&str; 4]| {
        let rows = values
            .iter()
            .zip(["p", "q", "r", "s"])
            .map(|(rest, name)| format!("{name}/a.png,{rest}\n"));
        format!("file,label,split\n{}", String::from_iter(rows))
    };
    for (folders, table, flags) in [
        ("train_cat train_dog test_cat", None, "--splits none"),
        ("cat/train cat/test dog/train dog/test", None, "--splits none"),
        ("p q r s", Some(rows(["a,train", "b,train", "a,test", "b,test"])), "--splits none"),
        ("p q r s", Some(rows(["a,val", "b,val", "a,test", "b,extra"])), "--splits none"),
        ("p q r s", Some(rows(["null,", "null,", "signal,", "signal,"])), "--keep-label null"),
    ] {
        let bench = Bench::new();
        put_pictures(&bench, folders);
        table.iter().for_each(|table| put(&bench, "set/labels.csv", table.as_bytes()));
        bench.report(&format!("{FIT} 1 --holdout 0.25 {flags}"));
        assert_eq!(bench.report(&format!("{FIT} 2 --holdout 0.25"))["resumed_from"], 1);
        assert_eq!(bench.report("eval run --data set --holdout 0.25")["samples"], 1);
    }
}

#[test]
fn a_run_on_a_stored_shard_goes_on_without_the_names_of_its_pack() {
    let bench = Bench::new();
    put_pictures(&bench, "cat dog");
    bench.report("pack --data set --out pack --size 6");
    let (shard, manifest) =
        ("pack/shard-000000.safetensors", bench.path("pack/steadygraph-pack.json"));
    let mut arrays = read(bench.path(shard));
    arrays.retain(|name, _| name.len() == 1);
    checkpoint::write(bench.path(shard), &arrays).unwrap();
    let fit = FIT.replace("set", shard);
    std::fs::rename(&manifest, bench.path("aside")).unwrap();
    bench.report(&format!("{fit} 1"));
    std::fs::rename(bench.path("aside"), &manifest).unwrap();
    assert_eq!(bench.report(&format!("{fit} 2"))["resumed_from"], 1);
}

#[test]
fn the_splits_are_told_and_validation_is_never_on_the_training_samples() {
    let bench = Bench::new();
    put_pictures(&bench, "train/cat train/dog predict");
    bench.assert_refuses(&format!("{FIT} 1 --validation set"), "is for evaluation");
    bench.assert_refuses(&format!("{FIT} 1 --validation ./set/train"), "the very samples");
    let fit = FIT.replace("set", "data.safetensors");
    bench.assert_refuses(&format!("{fit} 1 --validation ./data.safetensors"), "the very samples");

    put_pictures(&bench, "val/cat val/dog");
    let said = |command: &str| {
        let output = bench.start(command).wait_with_output().unwrap();
        assert!(output.status.success());
        String::from_utf8(output.stderr).unwrap()
    };
    let fitting = said(&format!("{FIT} 1 --validation set"));
    assert!(fitting.contains("--data takes the split `train`, and leaves out `predict`, `val`"));
    assert!(fitting.contains("--validation takes the split `val`"));
    assert!(said("eval run --data set").contains("takes the split `val`"));
    assert!(said("eval run --data set --splits train").contains("takes the split `train`"));
}
