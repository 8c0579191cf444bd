//! Picture files, against Pillow and torchvision.

use super::common::{assert_refused, has_its_own_process, read_plainly};
use super::*;
use std::collections::HashSet;
use steadygraph::ErrorKind;
use steadygraph::data::Crop;

const EXPECTED: &str = "tests/fixtures/pictures/expected.safetensors";

fn alone(name: &str, bytes: &[u8]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    put(folder.path().join("class").join(name), bytes);
    folder
}

#[track_caller]
fn assert_near(name: &str, reading: &Reading, key: &str, most: u8) {
    let got = read(alone(name, &form(name)), reading).unwrap().remove(0).0;
    let wanted = &read_plainly(EXPECTED)[key];
    let wanted = wanted.as_slice::<u8>().unwrap();
    let worst = got.iter().zip(wanted).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
    assert!(got.len() == wanted.len() && worst <= most, "{key} is off by {worst}");
}

#[test]
fn every_form_decodes_as_in_pillow() {
    for entry in std::fs::read_dir(FORMS).unwrap() {
        let name = entry.unwrap().file_name().into_string().unwrap();
        // The standard leaves a JPEG decoder some freedom.
        let most = if form(&name).starts_with(b"\x89PNG") { 0 } else { 4 };
        assert_near(&name, &Reading::default().size(24, 33), &name, most);
    }
    assert_near("rgb.png", &Reading::default().for_input(&[1, 24, 33]), "luma", 0);
}

#[test]
fn resizing_and_cropping_are_torchvision_s() {
    assert_near("rgb.png", &Reading::default().size(10, 10), "resize 10 crop 10", 1);
    for (side, size) in [(16, 13), (40, 32)] {
        let reading =
            Reading::default().resize(side).size(size, size).crop(Crop::Random).flip(true);
        assert_near("turned-7.png", &reading, &format!("resize {side} crop {size}"), 1);
    }
    let reading = small().resize(7);
    assert_refused(read(pets(), &reading), ErrorKind::InvalidArgument, &["too small"]);
}

#[test]
fn training_sees_every_crop_and_flip_whatever_the_threads() {
    let folder = alone("a.png", &form("rgb.png"));
    let seen = |reading: Reading, threads| {
        let loading = Loading::batches_of(300).threads(threads);
        let loader = Loader::training(data::open(&folder, &reading).unwrap(), loading);
        take(&mut loader.unwrap(), 1).unwrap()
    };
    let whole = &read(&folder, &Reading::default().size(24, 33)).unwrap()[0].0;
    let part = |choice: usize| {
        let (top, left, flips) = (choice % 3, choice / 3 % 4, choice >= 12);
        let rows = whole.chunks(24 * 33).flat_map(|plane| plane.chunks(33).skip(top).take(22));
        let row = |row: &[u8]| {
            Vec::from_iter((0..30).map(|x| row[left + if flips { 29 - x } else { x }]))
        };
        (rows.flat_map(row).collect(), 0)
    };
    let random = Reading::default().resize(24).size(22, 30).crop(Crop::Random).flip(true);
    assert!(HashSet::<Sample>::from_iter(seen(random, 2)) == (0..24).map(part).collect());

    let resized = seen(small().crop(Crop::Resized), 1);
    assert!(resized == seen(small().crop(Crop::Resized), 5));
    assert!(HashSet::<_>::from_iter(&resized).len() > 250);
}

#[test]
fn stray_files_change_nothing() {
    let folder = pets();
    let clean = read(&folder, &small()).unwrap();
    assert_eq!(labels(&clean), [0, 0, 1, 1]);
    let strays = ".DS_Store cat/.DS_Store cat/._a.png dog/Thumbs.db dog/notes.txt README.md mean.npy \
        results.csv cover.png __MACOSX/cat/a.png .ipynb_checkpoints/a.png logs/run.txt";
    strays.split_whitespace().for_each(|stray| put(folder.path().join(stray), "a,b\n1,2\n"));
    std::fs::rename(folder.path().join("cat/b.png"), folder.path().join("cat/B.PNG")).unwrap();
    std::fs::remove_file(folder.path().join("cat/a.png")).unwrap();
    put(folder.path().join("mistakes.csv"), "file,predicted\ndog/c.jpg,cat\n");
    put(folder.path().join("cat/A/a.Jpeg"), form("rgb16.png"));
    let source = data::open(&folder, &small()).unwrap();
    assert_eq!(source.class_names(), ["cat", "dog"]);
    assert!(pass(source).unwrap() == clean);
}

#[test]
fn classes_are_numbered_by_name_or_as_in_training() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["train/10/a.png", "train/2/a.png", "train/1/a.png", "val/10/a.png", "val/7/a.png"]
    {
        put(folder.path().join(name), form("rgb.png"));
    }
    let training = data::open(&folder, &small()).unwrap();
    assert_eq!(training.class_names(), ["1", "2", "10"]);
    let reading = small().class_names(training.class_names()).for_evaluation();
    let (samples, said) =
        read_skipping(data::open(&folder, &reading).unwrap(), Loading::batches_of(1));
    assert!(labels(&samples) == [2] && said[0].contains("class `7`"), "{said:?}");
}

#[test]
fn a_damaged_picture_is_named_wherever_it_is_cut() {
    for name in ["rgb.png", "UPPER.JPG", "progressive.jpg"] {
        let (folder, whole) = (pets(), form(name));
        let cuts = Vec::from_iter((0..whole.len() - 30).step_by(23));
        for cut in &cuts {
            put(folder.path().join(format!("dog/cut-{cut}.jpg")), &whole[..*cut]);
        }
        assert_refused(
            read(&folder, &small()),
            ErrorKind::Corrupt,
            &["dog/cut-0.jpg", "--skip-bad"],
        );
        let source = data::open(&folder, &small()).unwrap();
        let (samples, said) = read_skipping(source, Loading::batches_of(3));
        assert!(samples == read(pets(), &small()).unwrap() && said.len() == cuts.len(), "{name}");
    }
    let page = alone("a.jpg", b"<html>404</html>");
    assert_refused(read(page, &small()), ErrorKind::Corrupt, &["a.jpg", "neither"]);
}

#[test]
fn a_picture_above_the_limit_is_refused_before_it_is_decoded() {
    for name in ["rgb.png", "UPPER.JPG"] {
        let folder = alone(name, &form(name));
        read(&folder, &small().max_pixels(24 * 33)).unwrap();
        let outcome = read(&folder, &small().max_pixels(24 * 33 - 1));
        assert_refused(outcome, ErrorKind::InvalidInput, &[name, "33x24", "--max-pixels"]);
    }
    let mut huge = form("UPPER.JPG");
    let frame = huge.windows(2).position(|marker| marker == b"\xff\xc0").unwrap();
    huge[frame + 5..][..4].fill(0xff);
    let folder = alone("huge.jpg", &huge);
    let source = data::open(&folder, &small()).unwrap();
    let mut loader = Loader::evaluation(source, Loading::batches_of(1)).unwrap();
    assert_refused(loader.next_batch(), ErrorKind::InvalidInput, &["65535x65535"]);
    assert!(loader.memory().peak_bytes < 4 << 20);
}

#[test]
fn the_list_of_pictures_is_not_kept_in_memory() {
    if !has_its_own_process() {
        return;
    }
    let folder = pets();
    let table = folder.path().join("labels.csv");
    put(&table, "cat/a.png,0\ndog/c.jpg,1\n".repeat(15_000));
    let before = HeapUsage::now().live_bytes;
    let source = data::open(table, &small()).unwrap();
    assert!(source.samples() == 30_000 && HeapUsage::now().live_bytes < before + 4096);
}
