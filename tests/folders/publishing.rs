//! A publisher loses nothing that is not its own.

use super::*;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use steadygraph::{ErrorKind, Publisher, checkpoint};

/// Step `s` has the weights `s + offset`.
fn run(
    folder: &Path,
    steps: std::ops::Range<u64>,
    offset: f32,
    keep: usize,
) -> (Publisher, Vec<PathBuf>) {
    let mut publisher = Publisher::new(folder).unwrap().keep(keep);
    let paths = steps
        .map(|step| publisher.publish(&weights(step as f32 + offset), step).unwrap())
        .collect();
    (publisher, paths)
}

fn count_left(paths: &[PathBuf]) -> usize {
    paths.iter().filter(|path| path.exists()).count()
}

#[test]
fn another_models_folder_is_refused_and_left_as_it_was() {
    let folder = tempfile::tempdir().unwrap();
    let (publisher, theirs) = run(folder.path(), 0..5, 0.0, 5);
    publisher.finish().unwrap();
    fs::write(&theirs[4], "damaged").unwrap();
    let mut wide = weights(1.0);
    wide.insert("fc0.bias".into(), filled(1.0, &[WIDTH + 1]));
    let mut publisher = Publisher::new(&folder).unwrap().keep(1);
    for tensors in [under("fc0.", &weights(1.0)), wide] {
        assert_refused(
            publisher.publish(&tensors, 9),
            ErrorKind::Mismatch,
            &["another model's", "another folder"],
        );
    }
    assert!(count_left(&theirs) == 5 && folder.path().join(".finished").exists());

    // A wrapper's prefix makes no other model.
    let wrapped = weights(9.0).into_iter().map(|(name, tensor)| (format!("module.{name}"), tensor));
    publisher.publish(&Tensors::from_iter(wrapped), 9).unwrap();
    assert!(!folder.path().join(".finished").exists());
}

#[test]
fn a_finished_run_is_pruned_only_by_a_publisher_that_continues_it() {
    // The next run's first step and the offset of its weights, and whether it continues.
    for (first, offset, continues) in
        [(5, 0.0, true), (4, 0.0, true), (4, 0.5, false), (0, 0.0, false), (1000, 0.0, false)]
    {
        let folder = tempfile::tempdir().unwrap();
        let (publisher, finished) = run(folder.path(), 0..5, 0.0, 5);
        publisher.finish().unwrap();
        // One that ends before it has published decides nothing.
        drop(Publisher::new(&folder).unwrap());
        let (publisher, second) = run(folder.path(), first..first + 3, offset, 2);
        assert_eq!(
            (count_left(&finished), count_left(&second)),
            (if continues { 0 } else { 5 }, 2)
        );

        // Its restarts and its own continuation prune it, and still not the first run.
        drop(publisher);
        let (publisher, third) = run(folder.path(), 1..3, 0.0, 2);
        publisher.finish().unwrap();
        let (_publisher, fourth) = run(folder.path(), 3..5, 0.0, 2);
        assert_eq!(
            [&finished, &second, &third, &fourth].map(|paths| count_left(paths)),
            [if continues { 0 } else { 5 }, 0, 0, 2]
        );
        assert_eq!(restored(folder.path()).unwrap(), 4.0);
    }
}

#[test]
fn a_continuation_that_writes_nothing_does_not_give_a_finished_run_away() {
    let folder = tempfile::tempdir().unwrap();
    let (publisher, finished) = run(folder.path(), 0..3, 0.0, 3);
    publisher.finish().unwrap();
    let mut publisher = Publisher::new(&folder).unwrap();
    // A folder in the way of its name makes the write fail.
    let name = format!("gen{}-step000000003.safetensors", publisher.generation());
    fs::create_dir(folder.path().join(&name)).unwrap();
    assert!(publisher.publish(&weights(3.0), 3).is_err());
    fs::remove_dir(folder.path().join(name)).unwrap();
    drop(publisher);
    run(folder.path(), 0..5, 0.0, 1);
    assert_eq!(count_left(&finished), 3);
}

#[test]
fn a_copy_of_an_old_step_under_another_name_takes_no_follower_back() {
    let folder = tempfile::tempdir().unwrap();
    let (_publisher, paths) = run(folder.path(), 1..4, 0.0, 3);
    paths.iter().for_each(|path| set_time(path, at(MINUTE)));
    fs::copy(&paths[0], folder.path().join("keep.safetensors")).unwrap();
    assert_eq!(restored(folder.path()).unwrap(), 3.0);
}

#[test]
fn a_removal_that_fails_is_reported_and_stops_no_publishing() {
    let folder = tempfile::tempdir().unwrap();
    let (mut publisher, paths) = run(folder.path(), 0..1, 0.0, 1);
    fs::remove_file(&paths[0]).and_then(|()| fs::create_dir(&paths[0])).unwrap();
    publisher.publish(&weights(1.0), 1).unwrap();
    assert!(publisher.retention_error().unwrap().to_string().contains("step000000000"));
    fs::remove_dir(&paths[0]).unwrap();
    publisher.publish(&weights(2.0), 2).unwrap();
    assert!(publisher.retention_error().is_none());
}

#[test]
#[cfg(target_os = "linux")]
fn a_new_publisher_spares_the_file_that_another_program_is_writing() {
    let folder = tempfile::tempdir().unwrap();
    let draft = folder.path().join(".steadygraph-unfinished-a1b2c3");
    let _open = File::create(&draft).unwrap();
    drop(Publisher::new(&folder).unwrap());
    assert!(draft.exists());
}

#[test]
fn a_temporary_name_is_never_one_that_exists_and_its_file_has_the_usual_mode() {
    let folder = tempfile::tempdir().unwrap();
    // Another container's process has the same id.
    let theirs = Vec::from_iter((0..2000).map(|count| {
        folder.path().join(format!(".steadygraph-unfinished-{}-{count}", std::process::id()))
    }));
    theirs.iter().for_each(|path| fs::write(path, "theirs").unwrap());
    let path = folder.path().join("ours.safetensors");
    checkpoint::write(&path, &weights(1.0)).unwrap();
    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode();
    assert_eq!((count_left(&theirs), mode(&path)), (theirs.len(), mode(&theirs[0])));
}
