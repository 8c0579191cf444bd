//! Publishing to a folder, and following a folder or a file.

mod common;

use common::*;
use std::fs;
use std::path::Path;
use std::time::Duration;
use steadygraph::{ErrorKind, FollowUpdate, Model, Options, Publisher, TensorView, checkpoint};

fn checkpoints_in(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<String> = names.filter(|name| name.ends_with(".safetensors")).collect();
    names.sort();
    names
}

fn foreign(k: f32) -> Vec<u8> {
    serialized(&weights(k))
}

#[test]
fn a_publisher_keeps_the_last_few_and_touches_no_foreign_file() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("best.safetensors"), foreign(1.0)).unwrap();
    let leftover = folder.path().join(".steadygraph-unfinished-1-0");
    fs::write(&leftover, "half").unwrap();
    let mut publisher = Publisher::new(&folder).unwrap().keep(2);
    assert!(!leftover.exists());
    assert_refused(Publisher::new(&folder), ErrorKind::Busy, &["another publisher"]);
    let paths = [9, 10, 100].map(|step| publisher.publish(&weights(step as f32), step).unwrap());
    assert_eq!(paths.clone().map(|path| path.exists()), [false, true, true]);

    let before = checkpoints_in(folder.path());
    assert_eq!(before.len(), 3);
    assert_refused(
        publisher.publish(&weights(1.0), 100),
        ErrorKind::InvalidArgument,
        &["step 100"],
    );
    for step in 101..105 {
        assert_refused(
            publisher.publish(&weights(f32::NAN), step),
            ErrorKind::NonFinite,
            &["`fc0.bias`"],
        );
    }
    assert_eq!(checkpoints_in(folder.path()), before);

    let bytes = fs::read(&paths[2]).unwrap();
    assert_eq!(safetensors::SafeTensors::deserialize(&bytes).unwrap().len(), 8);
    let version = model().restore(&folder).unwrap().version();
    assert_eq!((version.generation(), version.step()), (Some(publisher.generation()), Some(100)));
}

#[test]
fn strays_that_are_named_ahead_push_no_checkpoint_out() {
    let folder = tempfile::tempdir().unwrap();
    let mut publisher = Publisher::new(&folder).unwrap().keep(2);
    for (generation, step) in [(publisher.generation(), 99), (publisher.generation() + 1, 0)] {
        fs::write(folder.path().join(format!("gen{generation}-step{step}.safetensors")), "")
            .unwrap();
    }
    let paths = [1, 2, 3].map(|step| publisher.publish(&weights(1.0), step).unwrap());
    assert_eq!(paths.map(|path| path.exists()), [false, true, true]);
}

#[test]
fn a_follower_may_start_first_waits_and_hears_the_end() {
    let root = tempfile::tempdir().unwrap();
    let (folder, model) = (root.path().join("not yet"), model());
    let (follower, mut seen) = (model.follow(&folder).unwrap(), model.version());
    assert_eq!(follower.status().last_error.unwrap().kind(), ErrorKind::NotFound);
    assert_eq!(follower.try_newer(seen), FollowUpdate::Pending);
    assert_eq!(follower.wait_newer(seen, Duration::from_millis(5)), FollowUpdate::Pending);

    let mut publisher = Publisher::new(&folder).unwrap();
    for step in 1..4 {
        publisher.publish(&weights(step as f32), step).unwrap();
        let FollowUpdate::Newer(version) = follower.wait_newer(seen, PATIENCE) else { panic!() };
        assert_eq!(follower.try_newer(seen), FollowUpdate::Newer(version));
        assert_eq!((served(&model), version.step()), (step as f32, Some(step)));
        seen = version;
    }
    publisher.finish().unwrap();
    assert_eq!(follower.wait_newer(seen, Duration::MAX), FollowUpdate::Finished);
    let status = follower.status();
    assert_eq!((status.restores, status.refused, status.stale_for), (3, 0, Duration::ZERO));
    assert!(status.last_error.is_none());
}

#[test]
fn a_follower_takes_the_newest_first_and_follows_a_trainer_that_starts_over() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let mut publisher = Publisher::new(&folder).unwrap();
    for step in [9, 10, 100] {
        publisher.publish(&weights(step as f32), step).unwrap();
    }
    publisher.finish().unwrap();
    let follower = model.follow(&folder).unwrap();
    assert_eq!(
        (served(&model), follower.status().restores, follower.status().finished),
        (100.0, 1, true)
    );

    Publisher::new(&folder).unwrap().publish(&weights(50.0), 50).unwrap();
    eventually(|| served(&model) == 50.0 && !follower.status().finished);
    fs::remove_dir_all(&folder).unwrap();
    std::thread::sleep(Duration::from_millis(5));
    Publisher::new(&folder).unwrap().publish(&weights(1.0), 1).unwrap();
    eventually(|| served(&model) == 1.0);
}

#[test]
fn retention_that_races_the_follower_never_makes_it_fail_or_go_back() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let (follower, mut session) = (model.follow(&folder).unwrap(), model.session().unwrap());
    let (mut publisher, mut last) = (Publisher::new(&folder).unwrap().keep(1), 0.0);
    for step in 1..=300 {
        publisher.publish(&weights(step as f32), step).unwrap();
        let (k, version) = served_by(&mut session);
        assert!(k >= last && version.step().unwrap_or(0) == k as u64);
        last = k;
    }
    publisher.finish().unwrap();
    eventually(|| follower.status().finished);
    assert_eq!((served(&model), follower.status().refused), (300.0, 0));
}

#[test]
fn a_marker_that_shows_before_its_data_does_not_end_the_following() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let mut publisher = Publisher::new(&folder).unwrap();
    publisher.publish(&weights(1.0), 1).unwrap();
    let last = publisher.publish(&weights(2.0), 2).unwrap();
    publisher.finish().unwrap();
    let bytes = fs::read(&last).unwrap();
    fs::remove_file(&last).unwrap();
    let follower = model.follow(&folder).unwrap();
    assert_eq!((served(&model), follower.status().finished), (1.0, false));
    fs::write(&last, bytes).unwrap();
    eventually(|| follower.status().finished);
    assert_eq!(served(&model), 2.0);
}

#[test]
fn a_bad_newest_is_reported_once_while_the_best_good_one_serves() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let path = |step: u32| folder.path().join(format!("model_{step}_steps.safetensors"));
    fs::write(path(9), foreign(9.0)).unwrap();
    fs::write(path(10), foreign(10.0)).unwrap();
    fs::write(path(100), foreign(f32::NAN)).unwrap();
    fs::write(path(200), &foreign(200.0)[..900]).unwrap();
    fs::write(folder.path().join("notes.txt"), "not a checkpoint").unwrap();
    let follower = model.follow(&folder).unwrap();
    assert_eq!((served(&model), model.version().step()), (10.0, Some(10)));
    assert_eq!(follower.status().refused, 1, "a half-written file is not yet a refusal");
    eventually(|| follower.status().refused == 2);
    let status = follower.status();
    assert!(
        status.stale_for > Duration::ZERO
            && status.last_error.unwrap().to_string().contains("model_200")
    );

    fs::write(path(200), foreign(200.0)).unwrap();
    eventually(|| follower.status().restores == 2);
    assert_eq!((served(&model), follower.status().refused), (200.0, 2));
    assert!(follower.status().last_error.is_none());

    fs::remove_file(path(200)).unwrap();
    fs::write(path(10), foreign(11.0)).unwrap();
    assert_eq!(
        follower.wait_newer(model.version(), Duration::from_millis(100)),
        FollowUpdate::Pending
    );
}

#[test]
fn a_file_that_is_rewritten_in_place_is_followed_without_mixing() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let path = folder.path().join("latest.safetensors");
    let (follower, mut session, mut last) =
        (model.follow(&path).unwrap(), model.session().unwrap(), 0.0);
    for k in 1..=40 {
        let mut file = fs::File::create(&path).unwrap();
        for piece in foreign(k as f32).chunks(300) {
            std::io::Write::write_all(&mut file, piece).unwrap();
            std::thread::sleep(Duration::from_micros(500));
            let now = served_by(&mut session).0;
            assert!(now >= last);
            last = now;
        }
        drop(file);
        if k % 10 == 0 {
            eventually(|| served(&model) == k as f32);
        }
    }
    checkpoint::write(&path, &weights(41.0)).unwrap();
    fs::write(folder.path().join(".finished"), "").unwrap();
    eventually(|| follower.status().finished);
    assert_eq!(served(&model), 41.0);
}

#[test]
fn a_follower_that_a_pin_held_up_takes_the_newest() {
    let folder = tempfile::tempdir().unwrap();
    let model =
        Model::new(&graph(), Options::default().restore_timeout(Duration::from_millis(1))).unwrap();
    let (mut publisher, mut session) = (Publisher::new(&folder).unwrap(), model.session().unwrap());
    session.pin();
    publisher.publish(&weights(1.0), 1).unwrap();
    let follower = model.follow(&folder).unwrap();
    for step in [2, 3] {
        publisher.publish(&weights(step as f32), step).unwrap();
    }
    eventually(|| {
        follower.status().last_error.is_some_and(|error| error.kind() == ErrorKind::Busy)
    });
    session.unpin();
    eventually(|| served(&model) == 3.0);
    assert_eq!(follower.status().refused, 0);
}

/// Writes a foreign checkpoint that was last changed this many seconds after a fixed moment.
fn write_at(folder: &Path, name: &str, k: f32, second: u64) {
    let (draft, time) =
        (folder.join(".draft"), std::time::UNIX_EPOCH + Duration::from_secs(1 << 30 | second));
    fs::write(&draft, foreign(k)).unwrap();
    fs::File::options().write(true).open(&draft).unwrap().set_modified(time).unwrap();
    fs::rename(draft, folder.join(name)).unwrap();
}

#[test]
fn a_follower_of_a_foreign_trainer_is_never_stale_in_silence() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let (folder, follower) = (folder.path(), model.follow(folder.path()).unwrap());
    let complains = |words: &str| {
        eventually(|| {
            follower.status().last_error.is_some_and(|cause| cause.to_string().contains(words))
        });
    };
    let serves =
        |k: f32| eventually(|| served(&model) == k && follower.status().last_error.is_none());
    fs::write(folder.join("step_1.h5"), "").unwrap();
    complains("step_1.h5");
    write_at(folder, "step_5000.safetensors", 1.0, 10);
    write_at(folder, "step_6000.tmp.safetensors", 9.0, 15);
    serves(1.0);

    write_at(folder, "step_3.safetensors", 2.0, 20);
    serves(2.0);
    write_at(folder, "latest.safetensors", 3.0, 30);
    serves(3.0);

    let file = fs::File::options().write(true).open(folder.join("latest.safetensors")).unwrap();
    let time = file.metadata().unwrap().modified().unwrap();
    std::os::unix::fs::FileExt::write_all_at(&file, &foreign(4.0), 0).unwrap();
    file.set_modified(time).unwrap();
    drop(file);
    serves(4.0);
    assert_eq!(read(folder), weights(4.0));
}

#[test]
fn a_background_publisher_writes_snapshots_and_always_the_last() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let (follower, mut session) = (model.follow(&folder).unwrap(), model.session().unwrap());
    let mut publisher = Publisher::new(&folder).unwrap().in_background().keep(1);
    let mut values = [0f32; WIDTH * WIDTH];
    for step in 1..=500 {
        // The caller's memory changes as soon as `publish` returns.
        values.fill(step as f32);
        let shapes = weights(0.0);
        let view =
            |shape: &[usize]| TensorView::new(&values[..shape.iter().product()], shape).unwrap();
        publisher
            .publish(shapes.iter().map(|(name, like)| (name, view(like.shape()))), step)
            .unwrap();
        values.fill(f32::NAN);
        let (k, version) = served_by(&mut session);
        assert_eq!(version.step().unwrap_or(0), k as u64);
    }
    assert_refused(publisher.publish(&weights(f32::NAN), 501), ErrorKind::NonFinite, &["step 501"]);
    publisher.flush().unwrap();
    assert_eq!((read(&folder), checkpoints_in(folder.path()).len()), (weights(500.0), 1));
    publisher.publish(&weights(501.0), 501).unwrap();
    drop(publisher);
    eventually(|| served(&model) == 501.0);
    assert_eq!(follower.status().refused, 0);
}

#[test]
fn a_failed_background_write_is_reported_once() {
    let root = tempfile::tempdir().unwrap();
    let folder = root.path().join("run");
    let mut publisher = Publisher::new(&folder).unwrap().in_background();
    fs::remove_dir_all(&folder).unwrap();
    publisher.publish(&weights(1.0), 1).unwrap();
    assert_refused(publisher.flush(), ErrorKind::NotFound, &["step 1 was not published"]);
    fs::create_dir(&folder).unwrap();
    publisher.publish(&weights(2.0), 2).unwrap();
    publisher.finish().unwrap();
    assert_eq!(read(&folder), weights(2.0));
}
