//! The splits of a data set are never its classes, and never mixed.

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
fn training_and_evaluation_each_take_their_split() {
    let cases = [
        ("train+dev+test/cat+dog", "train/#", "dev/#"),
        ("Training+Testing/cat+dog", "Training/#", "Testing/#"),
        ("training_set+test_set/cat+dog", "training_set/#", "test_set/#"),
        ("train2017+val2017/cat+dog", "train2017/#", "val2017/#"),
        ("trainset+testdata/cat+dog", "trainset/#", "testdata/#"),
        ("pets_train+pets_holdout/cat+dog", "pets_train/#", "pets_holdout/#"),
        ("train+train_blurred+val+misc/cat+dog", "train/#", "val/#"),
        ("train+val/cat+dog unlabeled", "train/#", "val/#"),
        ("pets_train/cat+dog final_test/cat+dog", "pets_train/#", "final_test/#"),
        ("train_cat+train_dog+test_cat+test_dog", "train_#", "test_#"),
        ("cat-train+dog-train+cat-val+dog-val", "#-train", "#-val"),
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
        let wanted = |split: &str| names.clone().map(|name| split.replace('#', &name));
        assert_eq!(folders(root.path(), &small()), wanted(training));
        let reading = small().class_names(&names).for_evaluation();
        assert_eq!(folders(root.path(), &reading), wanted(evaluation));
    }
}

#[test]
fn classes_that_only_sound_like_splits_stay_classes() {
    for layout in [
        "bus+car+train",
        "invalid+valid",
        "bullet_train+test_tube+tiger",
        "bullet_train+freight_train",
        "car/coupe+van train/diesel+steam",
        "cat+dog/day+night",
        "stress_test+weight_training",
        "stress_test/heat+load weight_training/bench+squat",
        "test_tube+train",
        "control+test",
        "pred+prey",
        "dev+ops+qa",
        "Dev+Tom+Val",
    ] {
        let root = tree(layout);
        let source = data::open(&root, &small()).unwrap();
        let names = common::files_in(root.path());
        let names = names.iter().map(|path| path.file_name().unwrap().to_str().unwrap());
        assert!(names.eq(source.class_names()), "{layout}: {:?}", source.class_names());
    }
}

#[test]
fn what_could_be_a_split_or_a_class_is_refused_until_the_user_says() {
    for (layout, words) in [
        ("cat+dog+test", "test is named like a split"),
        ("cat+dog+val", "val is named like a split"),
        ("freight_train+passenger_train+test_train", "test_train is named like a split"),
        ("images+test", "test is named like a split"),
        ("cat+dog dev/cat+dog", "dev is named like a split"),
        ("cat+dog+unlabelled", "unlabelled is named like a split"),
        ("train+Prüfung/cat+dog", "train is named like a split"),
        ("train/cat+dog examples", "train is named like a split"),
        ("fold1+fold2/cat+dog", "fold1 is named like a split"),
        ("val+test/cat+dog", "`test`, `val`, is for training"),
        ("cat+dog/val+test", "`test`, `val`, is for training"),
        ("train1+train2+val/cat+dog", "name the one to use"),
        ("train+test", "pictures with no labels"),
        ("cat/train+test dog", "in neither"),
    ] {
        let root = tree(layout);
        let refusal = data::open(&root, &small());
        assert_refused(refusal, ErrorKind::InvalidInput, &[words, "--splits none"]);
        let classes = data::open(&root, &small().no_splits()).unwrap().class_names().len();
        assert_eq!(classes, common::files_in(root.path()).len(), "{layout}");
    }
    let known = small().class_names(&["test", "dog", "cat"].map(String::from));
    assert_eq!(labels(&read(tree("cat+dog+test"), &known).unwrap()), [2, 1, 0]);

    let root = tree("cat+dog+dev");
    put(root.path().join("dev/cat.1.png"), form("rgb.png"));
    assert_refused(data::open(&root, &small()), ErrorKind::InvalidInput, &["dev is named like"]);
}

fn named(splits: &str) -> Reading {
    small().splits(&Vec::from_iter(splits.split(',').map(String::from)))
}

#[test]
fn a_split_is_taken_by_its_name_whatever_it_is_for() {
    for (layout, split, wanted) in [
        ("val+test/cat+dog", "test", ["test/cat", "test/dog"]),
        ("train+train_blurred+val/cat+dog", "train", ["train/cat", "train/dog"]),
        ("archive/fold1+fold2/cat+dog", "fold2", ["archive/fold2/cat", "archive/fold2/dog"]),
        ("train_val/train+val/cat+dog", "val", ["train_val/val/cat", "train_val/val/dog"]),
        ("cat+dog/train+val+test", "test", ["cat/test", "dog/test"]),
        ("train_cat+train_dog+test_cat+test_dog", "test", ["test_cat", "test_dog"]),
    ] {
        let root = tree(layout);
        assert_eq!(folders(root.path(), &named(split)), wanted);
        assert!(data::open(&root, &named("tset")).is_err(), "{layout}");
    }
    let refusal = data::open(tree("cat+dog"), &named("cat"));
    assert_refused(refusal, ErrorKind::InvalidArgument, &["no split `cat`"]);
}

#[test]
fn evaluation_does_not_fall_back_on_the_split_for_training() {
    let (by_folders, by_rows) = (tree("train/cat+dog predict"), tree("p+q+r"));
    let rows = "file,label,split\np/a.png,cat,train\nq/a.png,dog,train\nr/a.png,dog,unlabeled\n";
    put(by_rows.path().join("labels.csv"), rows);
    for root in [by_folders, by_rows] {
        assert_eq!(folders(root.path(), &small()).len(), 2);
        let refusal = data::open(&root, &small().for_evaluation());
        assert_refused(refusal, ErrorKind::InvalidInput, &["is for evaluation", "--splits NAME"]);
        assert_eq!(folders(root.path(), &named("train").for_evaluation()).len(), 2);
    }
}

#[test]
fn a_column_of_splits_leaks_no_row() {
    // Each value has as many rows as its place among them, after 70 rows of the first.
    let rows = |heading: &str, values: &str, reading: &Reading| {
        let (root, values) = (tree("p"), Vec::from_iter(values.split(',')));
        let places = (1..values.len()).flat_map(|place| vec![place; place]);
        let row = |place: usize| format!("p/a.png,class{place},{}\n", values[place]);
        let rows: String = [0; 70].into_iter().chain(places).map(row).collect();
        put(root.path().join("labels.csv"), format!("file,label,{heading}\n{rows}"));
        data::open(&root, reading).map(|source| source.samples())
    };
    for (heading, values, training, evaluation) in [
        ("split", "train,test,val,unlabeled", 70, 2),
        ("split", ",test", 70, 1),
        ("set", ",test", 70, 1),
        ("Usage", "Training,PublicTest", 70, 1),
        ("group", "test,train", 1, 70),
        ("stage", "dev,prod", 71, 71),
        ("split", "test", 70, 70),
    ] {
        assert_eq!(rows(heading, values, &small()).unwrap(), training, "{values}");
        assert_eq!(rows(heading, values, &small().for_evaluation()).unwrap(), evaluation);
    }
    for (values, words, all) in
        [("val,test", "is for training", 71), ("extra,train,test", "line 2 of", 73)]
    {
        assert_refused(
            rows("split", values, &small()),
            ErrorKind::InvalidInput,
            &[words, "--splits"],
        );
        assert_eq!(rows("split", values, &small().no_splits()).unwrap(), all);
    }
    assert_eq!(rows("split", "extra,train,test", &named("train,extra")).unwrap(), 71);
    assert_eq!(rows("partition", "0,1,2", &named("2")).unwrap(), 2);
    let refusal = rows("split", "extra,train,test", &named("train,exrta"));
    assert_refused(refusal, ErrorKind::InvalidArgument, &["no split `exrta`"]);
}

#[test]
fn a_small_table_for_validation_is_no_stray_one() {
    let root = tree("p+q+r");
    put(root.path().join("train.csv"), "p/a.png,cat\nq/a.png,dog\n");
    put(root.path().join("val.csv"), "r/a.png,dog\n");
    assert_eq!(folders(root.path(), &small().for_evaluation()), ["r"]);
}

#[test]
fn a_table_s_column_of_splits_is_obeyed_and_is_no_label() {
    let root = tree("p+q+r+s");
    let table = root.path().join("labels.csv");
    let rows = "file,Split,kind\np/a.png,train,cat\nq/a.png,test,cat\nr/a.png,train,dog\ns/a.png,val,dog\n";
    put(&table, rows);
    assert_eq!(folders(root.path(), &small()), ["p", "r"]);
    assert_eq!(folders(root.path(), &small().for_evaluation()), ["s"]);
    for slip in ["", "tset"] {
        put(&table, rows.replace("test", slip));
        assert_refused(read(&table, &small()), ErrorKind::InvalidInput, &["line 3", "which split"]);
    }
    put(&table, "p/a.png,train\nq/a.png,test\n");
    assert_refused(read(&table, &small()), ErrorKind::InvalidInput, &["which name splits"]);
    assert_eq!(labels(&read(&table, &small().no_splits()).unwrap()), [0, 1]);
}
