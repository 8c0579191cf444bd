//! Shards of arrays.

use super::common::{assert_refused, has_its_own_process};
use super::*;
use steadygraph::{DType, ErrorKind, TensorView, checkpoint};

const ARRAYS: &str = "tests/fixtures/arrays";

fn npy(descr: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}\n");
    [b"\x93NUMPY\x01\0", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

/// Each sample is one byte, which is also its label.
fn pair(folder: &Path, [x, y]: [&str; 2], values: &[u8]) {
    put(folder.join(x), npy("|u1", &format!("{}, 1", values.len()), values));
    put(folder.join(y), npy("|u1", &format!("{},", values.len()), values));
}

fn read_labels(path: &Path, reading: &Reading) -> Vec<i64> {
    let samples = read(path, reading).unwrap();
    assert!(samples.iter().all(|(x, label)| x[..] == [*label as u8]));
    labels(&samples)
}

#[test]
fn numpy_s_own_files_keep_their_type_and_shape() {
    for path in [ARRAYS.into(), format!("{ARRAYS}/x.npy"), format!("{ARRAYS}/y.npy")] {
        let source = data::open(path, &Reading::default()).unwrap();
        assert_eq!((source.dtype(), source.shape()), (DType::F64, &[2, 2][..]));
        assert_eq!(source.classes().unwrap(), 3);
        let samples = pass(source).unwrap();
        assert_eq!(labels(&samples), [2, 0, 1]);
        assert_eq!(samples[1].0, [4f64, 5.0, 6.0, 7.0].map(f64::to_le_bytes).as_flattened());
    }
}

#[test]
fn files_are_paired_by_the_names_that_people_give_them() {
    let patterns = [
        ["shard-#.x.npy", "shard-#.y.npy"],
        ["x_#.npy", "y_#.npy"],
        ["x#.npy", "y#.npy"],
        ["X_train#.NPY", "y_train#.npy"],
        ["trainX#.npy", "trainY#.npy"],
        ["data_#_images.npy", "data_#_labels.npy"],
    ];
    for pattern in patterns {
        let folder = tempfile::tempdir().unwrap();
        for (number, values) in [("0", &[1, 2][..]), ("1", &[]), ("2", &[3])] {
            let [x, y] = pattern.map(|name| name.replace('#', number));
            pair(folder.path(), [&x, &y], values);
            put(folder.path().join(format!("._{x}")), "a resource fork");
        }
        put(folder.path().join("mean.npy"), npy("|u1", "1,", &[0]));
        assert_eq!(read_labels(folder.path(), &Reading::default()), [1, 2, 3]);

        std::fs::remove_file(folder.path().join(pattern[1].replace('#', "2"))).unwrap();
        let lone = pattern[0].replace('#', "2");
        assert_refused(read(&folder, &Reading::default()), ErrorKind::NotFound, &[&lone]);
    }
}

#[test]
fn splits_for_training_and_for_testing_are_never_mixed() {
    for names in [
        "train_x.npy train_y.npy test_x.npy test_y.npy",
        "train/x.npy train/y.npy val/x.npy val/y.npy",
        "train_x.npy train_y.npy dev_x.npy dev_y.npy",
        "x.npy y.npy x_test.npy y_test.npy",
        "training_set/x.npy training_set/y.npy test_set/x.npy test_set/y.npy",
    ] {
        let (folder, names) = (tempfile::tempdir().unwrap(), Vec::from_iter(names.split(' ')));
        pair(folder.path(), [names[0], names[1]], &[1, 2]);
        pair(folder.path(), [names[2], names[3]], &[3]);
        assert_eq!(read_labels(folder.path(), &Reading::default()), [1, 2]);
        assert_eq!(read_labels(folder.path(), &Reading::default().for_evaluation()), [3]);
    }
}

#[test]
fn labels_of_any_type_are_read_and_those_out_of_range_are_named() {
    let folder = tempfile::tempdir().unwrap();
    put(folder.path().join("x.npy"), npy("|u1", "3, 1", &[0; 3]));
    let cases = [
        ("|i1", vec![7, 255, 1], "label -1"),
        ("<u2", [7u16, 65535, 1].map(u16::to_le_bytes).concat(), "label 65535"),
        ("<i4", [7i32, -100, 1].map(i32::to_le_bytes).concat(), "label -100"),
        ("<u8", [7u64, 10, 1].map(u64::to_le_bytes).concat(), "label 10"),
        ("<f4", [7f32, 0.5, 1.0].map(f32::to_le_bytes).concat(), "label 0.5"),
        ("<f8", [7f64, f64::NAN, 1.0].map(f64::to_le_bytes).concat(), "label NaN"),
    ];
    for (descr, data, words) in cases {
        put(folder.path().join("y.npy"), npy(descr, "3,", &data));
        let source = data::open(&folder, &Reading::default()).unwrap();
        let (samples, said) = read_skipping(source, Loading::batches_of(2).classes(10));
        assert_eq!(labels(&samples), [7, 1]);
        assert!(said[0].contains("row 1 of") && said[0].contains(words), "{said:?}");
    }
}

#[test]
fn shards_that_do_not_fit_are_refused_by_name() {
    let fortran = std::fs::read(format!("{ARRAYS}/fortran.npy")).unwrap();
    let cases = [
        ("x1.npy", fortran, ErrorKind::Unsupported, "ascontiguousarray"),
        ("x1.npy", npy(">f4", "3, 1", &[0; 12]), ErrorKind::Unsupported, "little-endian"),
        ("x1.npy", npy("<u2", "3, 1", &[0; 6]), ErrorKind::Unsupported, "u16"),
        ("x1.npy", npy("|O", "3,", &[0; 6]), ErrorKind::Unsupported, "objects"),
        ("x1.npy", npy("|u1", "3, 1", &[0; 2]), ErrorKind::Incomplete, "truncated"),
        ("x1.npy", npy("|u1", "3, 2", &[0; 6]), ErrorKind::Mismatch, "u8[2]"),
        ("y1.npy", npy("|u1", "2,", &[0; 2]), ErrorKind::Mismatch, "2 labels"),
        ("y1.npy", npy("|u1", "3, 2", &[0; 6]), ErrorKind::Mismatch, "one-hot"),
        ("y1.npy", npy("|u1", "", &[0]), ErrorKind::Mismatch, "one number"),
    ];
    for (name, bytes, kind, words) in cases {
        let folder = tempfile::tempdir().unwrap();
        pair(folder.path(), ["x0.npy", "y0.npy"], &[0]);
        pair(folder.path(), ["x1.npy", "y1.npy"], &[1, 2, 3]);
        put(folder.path().join(name), bytes);
        assert_refused(read(&folder, &Reading::default()), kind, &[name, words]);
    }
    let weights = "examples/cartpole/checkpoints";
    assert_refused(read(weights, &Reading::default()), ErrorKind::Mismatch, &["`x` and `y`"]);
    assert_refused(read(ARRAYS, &small()), ErrorKind::InvalidArgument, &["f64[2, 2]", "cropped"]);
}

#[test]
fn the_checksums_of_large_shards_cover_every_stretch_of_them() {
    use std::os::unix::fs::FileExt;
    const ROW: u64 = 1 << 20;
    let folder = tempfile::tempdir().unwrap();
    // The files have holes, so they take no room.
    let shards = [(0, 300), (1, 1), (2, 699)].map(|(number, rows)| {
        let (path, header) = (
            folder.path().join(format!("x{number}.npy")),
            npy("|u1", &format!("{rows}, {ROW}"), &[]),
        );
        put(&path, &header);
        put(
            folder.path().join(format!("y{number}.npy")),
            npy("|u1", &format!("{rows},"), &vec![0; rows as usize]),
        );
        let (file, length) = (
            std::fs::File::options().write(true).open(path).unwrap(),
            header.len() as u64 + rows * ROW,
        );
        file.set_len(length).unwrap();
        (file, length)
    });
    let sums = || data::open(&folder, &Reading::default()).unwrap().checksums().unwrap();
    let before = sums();
    for (file, length) in &shards {
        file.write_all_at(&vec![1; ROW as usize], length - ROW).unwrap();
    }
    let changed = before.iter().zip(sums()).map(|(before, now)| *before != now);
    assert!(changed.eq([true, false, true, false, true, false]));
}

#[test]
fn a_shard_that_shrinks_stops_even_a_run_that_skips() {
    let folder = tempfile::tempdir().unwrap();
    pair(folder.path(), ["x.npy", "y.npy"], &[1, 2, 3]);
    let source = data::open(&folder, &Reading::default()).unwrap();
    put(folder.path().join("x.npy"), "");
    let mut loader = Loader::training(source, Loading::batches_of(1).skip_bad(|_| ())).unwrap();
    assert_refused(loader.next_batch(), ErrorKind::Incomplete, &["x.npy has shrunk"]);
}

#[test]
fn many_shards_take_few_descriptors_and_a_warm_loader_allocates_nothing() {
    if !has_its_own_process() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    for shard in 0..600 {
        pair(folder.path(), [&format!("x{shard}.npy"), &format!("y{shard}.npy")], &[9; 20]);
    }
    let (x, y) = (TensorView::new(&[1u8], &[1, 1]), TensorView::new(&[1i32], &[1]));
    let last = folder.path().join("last.safetensors");
    checkpoint::write(last, [("x", x.unwrap()), ("y", y.unwrap())]).unwrap();
    let source = data::open(&folder, &Reading::default()).unwrap();
    assert_eq!(source.samples(), 12_001);
    assert!(std::fs::read_dir("/dev/fd").unwrap().count() < 100);

    let loading = Loading::batches_of(100).shuffle_memory(40_000).threads(1);
    let mut loader = Loader::training(source, loading).unwrap();
    loader.next_batch().unwrap();
    let before = (HeapUsage::now(), loader.epoch());
    (0..400).for_each(|_| drop(loader.next_batch().unwrap()));
    assert_eq!(before, (HeapUsage::now(), loader.epoch() - 3));
}
