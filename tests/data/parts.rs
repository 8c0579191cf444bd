//! The parts of a data set are never its classes, and never mixed.

use super::common::assert_refused;
use super::*;
use steadygraph::ErrorKind;

/// A picture in each of these folders. `a+b` stands for one in `a` and one in `b`, at any level.
fn tree(folders: &str) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for folder in folders.split(' ') {
        let paths = folder.split('/').fold(vec![root.path().to_owned()], |paths, level| {
            paths.iter().flat_map(|path| level.split('+').map(|name| path.join(name))).collect()
        });
        paths.iter().for_each(|path| put(path.join("a.png"), form("rgb.png")));
    }
    root
}

/// The folder of each sample.
fn folders(root: &Path, reading: &Reading) -> Vec<String> {
    let source = data::open(root, reading).unwrap();
    let folder = |index| {
        let name = source.name(index).replace(&format!("{}/", root.display()), "");
        name.split("/a.png").next().unwrap().to_owned()
    };
    (0..source.samples()).map(folder).collect()
}

#[test]
fn training_and_evaluation_each_take_their_part() {
    let cases = [
        ("train+dev+test/cat+dog", "train/#", "dev/#"),
        ("Training+Testing/cat+dog", "Training/#", "Testing/#"),
        ("training_set+test_set/cat+dog", "training_set/#", "test_set/#"),
        ("train2017+val2017/cat+dog", "train2017/#", "val2017/#"),
        ("trainset+testdata/cat+dog", "trainset/#", "testdata/#"),
        ("pets_train+pets_holdout/cat+dog", "pets_train/#", "pets_holdout/#"),
        ("train+train_blurred+val+misc/cat+dog", "train/#", "val/#"),
        ("train+val/cat+dog unlabeled", "train/#", "val/#"),
        ("train/cat+dog predict", "train/#", "train/#"),
        (
            "seg_train/seg_train/cat+dog seg_test/seg_test/cat+dog",
            "seg_train/seg_train/#",
            "seg_test/seg_test/#",
        ),
        ("archive/pets/train+test/cat+dog", "archive/pets/train/#", "archive/pets/test/#"),
        ("PetImages/cat+dog", "PetImages/#", "PetImages/#"),
        ("cat+dog/train+val+test", "#/train", "#/val"),
    ];
    for (layout, training, evaluation) in cases {
        let (root, names) = (tree(layout), ["cat", "dog"].map(String::from));
        assert_eq!(data::open(&root, &small()).unwrap().class_names(), names, "{layout}");
        let wanted = |part: &str| names.clone().map(|name| part.replace('#', &name));
        assert_eq!(folders(root.path(), &small()), wanted(training));
        let reading = small().class_names(&names).for_evaluation();
        assert_eq!(folders(root.path(), &reading), wanted(evaluation));
    }
}

#[test]
fn classes_that_only_sound_like_parts_stay_classes() {
    for layout in [
        "bus+car+train",
        "invalid+valid",
        "bullet_train+test_tube+tiger",
        "bullet_train+freight_train",
        "car/coupe+van train/diesel+steam",
        "cat+dog/day+night",
    ] {
        let root = tree(layout);
        let source = data::open(&root, &small()).unwrap();
        let names = common::files_in(root.path());
        let names = names.iter().map(|path| path.file_name().unwrap().to_str().unwrap());
        assert!(names.eq(source.class_names()), "{layout}: {:?}", source.class_names());
    }
}

#[test]
fn what_could_be_a_part_or_a_class_is_refused_unless_it_is_a_known_class() {
    for (layout, words) in [
        ("cat+dog+test", "test is named like a part"),
        ("cat+dog+unlabelled", "unlabelled is named like a part"),
        ("train+Prüfung/cat+dog", "train is named like a part"),
        ("train/cat+dog examples", "train is named like a part"),
        ("fold1+fold2/cat+dog", "fold1 is named like a part"),
        ("val+test/cat+dog", "has the parts `test`, `val`"),
        ("train1+train2+val/cat+dog", "name the one to use"),
        ("cat/train+test dog", "in neither"),
    ] {
        assert_refused(data::open(tree(layout), &small()), ErrorKind::InvalidInput, &[words]);
    }
    let known = small().class_names(&["test", "dog", "cat"].map(String::from));
    assert_eq!(labels(&read(tree("cat+dog+test"), &known).unwrap()), [2, 1, 0]);
}

#[test]
fn a_small_table_for_validation_is_no_stray_one() {
    let root = tree("p+q+r");
    put(root.path().join("train.csv"), "p/a.png,cat\nq/a.png,dog\n");
    put(root.path().join("val.csv"), "r/a.png,dog\n");
    assert_eq!(folders(root.path(), &small().for_evaluation()), ["r"]);
}

#[test]
fn a_table_s_column_of_parts_is_obeyed_and_is_no_label() {
    let root = tree("p+q+r+s");
    let table = root.path().join("labels.csv");
    let rows = "file,Split,kind\np/a.png,train,cat\nq/a.png,test,cat\nr/a.png,train,dog\ns/a.png,val,dog\n";
    put(&table, rows);
    assert_eq!(folders(root.path(), &small()), ["p", "r"]);
    assert_eq!(folders(root.path(), &small().for_evaluation()), ["s"]);
    for slip in ["", "tset"] {
        put(&table, rows.replace("test", slip));
        assert_refused(read(&table, &small()), ErrorKind::InvalidInput, &["line 3", "which part"]);
    }
    put(&table, "p/a.png,train\nq/a.png,test\n");
    assert_refused(read(&table, &small()), ErrorKind::InvalidInput, &["parts of a data set"]);
}
