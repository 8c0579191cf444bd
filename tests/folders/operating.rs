//! What an operator does with followers: waiting, replacing, holding, and reading the log.

use super::*;
use std::sync::{Mutex, mpsc};
use steadygraph::{Binding, ErrorKind, FollowOptions, FollowUpdate, Publisher, hold, release};

#[test]
fn following_another_models_checkpoint_fails_at_once_and_changes_nothing() {
    let ([ours, theirs], model) = ([(); 2].map(|()| tempfile::tempdir().unwrap()), model());
    let (mut publisher, follower) = (Publisher::new(&ours).unwrap(), model.follow(&ours).unwrap());
    let mut wide = weights(1.0);
    wide.insert("fc0.bias".into(), filled(1.0, &[WIDTH + 1]));
    for (tensors, words) in [(under("fc0.", &weights(1.0)), "`bias`"), (wide, "`fc0.bias`")] {
        put(&theirs.path().join("model.pt"), &serialized(&tensors), None);
        assert_refused(model.follow(&theirs), ErrorKind::Mismatch, &["model.pt", words]);
    }
    assert_refused(
        model.follow_with("absent", &Binding::new().only("head")),
        ErrorKind::InvalidArgument,
        &["`head`"],
    );
    let briefly = FollowOptions::new().wait(Duration::ZERO);
    assert_refused(model.follow_with_options("absent", briefly), ErrorKind::NotFound, &["absent"]);
    publisher.publish(&weights(2.0), 2).unwrap();
    assert!(matches!(follower.wait_for(2, PATIENCE), FollowUpdate::Newer(_)));

    put(&theirs.path().join("model.pt"), &foreign(f32::NAN), None);
    assert_eq!(
        model.follow(&theirs).unwrap().status().last_error.unwrap().kind(),
        ErrorKind::NonFinite
    );
}

#[test]
fn a_follower_replaces_those_that_feed_its_variables() {
    let ([a, b, c], model) = ([(); 3].map(|()| tempfile::tempdir().unwrap()), model());
    let mut publishers = [&a, &b, &c].map(|folder| Publisher::new(folder).unwrap());
    let (head, rest) = (Binding::new().only("fc0"), Binding::new().keep("fc0"));
    let [first, second] = [(&a, &head), (&b, &rest)]
        .map(|(folder, binding)| model.follow_with(folder, binding).unwrap());
    publishers[..2]
        .iter_mut()
        .for_each(|publisher| _ = publisher.publish(&weights(1.0), 1).unwrap());
    eventually(|| model.weights().unwrap() == weights(1.0));

    publishers[2].publish(&weights(3.0), 3).unwrap();
    let third = model.follow_with_options(&c, FollowOptions::new().wait(PATIENCE)).unwrap();
    publishers[..2]
        .iter_mut()
        .for_each(|publisher| _ = publisher.publish(&weights(2.0), 2).unwrap());
    for replaced in [first, second] {
        assert_eq!(replaced.wait_newer(model.version(), PATIENCE), FollowUpdate::Finished);
        assert_complains(&replaced, "now follows");
    }
    assert_eq!(
        third.wait_newer(model.version(), Duration::from_millis(100)),
        FollowUpdate::Pending
    );
    assert_eq!(served(&model), 3.0);
}

#[test]
fn the_status_is_of_what_is_served_whoever_restored_it() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let follower = model.follow(&folder).unwrap();
    assert_eq!((follower.status().age, follower.status().restore_time), (None, None));
    put(&folder.path().join("step_7.pt"), &foreign(1.0), Some(SystemTime::now() - MINUTE * 60));
    let FollowUpdate::Newer(followed) = follower.wait_for(7, PATIENCE) else { panic!() };
    let status = follower.status();
    assert!(status.age >= Some(MINUTE * 60) && status.restore_time > Some(Duration::ZERO));
    assert_eq!(follower.wait_for(8, Duration::ZERO), FollowUpdate::Pending);

    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| follower.wait_newer(followed, PATIENCE));
        let assigned = model.assign(&weights(2.0)).unwrap().version();
        assert_eq!(
            (follower.status().version, waiter.join().unwrap()),
            (assigned, FollowUpdate::Newer(assigned))
        );
    });
    assert!(follower.status().age < Some(MINUTE * 60) && follower.status().restores == 1);
}

#[test]
fn a_follower_waits_for_its_first_checkpoint_and_calls_back_after_each() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let briefly = FollowOptions::new().wait(Duration::from_millis(10));
    assert_refused(
        model.follow_with_options(&folder, briefly),
        ErrorKind::NotFound,
        &["within 10ms", "holds no checkpoint"],
    );

    let ((sender, steps), mut publisher) = (mpsc::channel(), Publisher::new(&folder).unwrap());
    let options = FollowOptions::new().wait(PATIENCE).on_restore(move |report| {
        sender.send(report.version().step()).unwrap();
        assert!(report.version().step() < Some(3), "a callback's panic");
    });
    let follower = std::thread::scope(|scope| {
        scope.spawn(|| publisher.publish(&weights(1.0), 1).unwrap());
        model.follow_with_options(&folder, options).unwrap()
    });
    assert_eq!((served(&model), steps.recv().unwrap()), (1.0, Some(1)));
    for step in 2..5 {
        publisher.publish(&weights(step as f32), step).unwrap();
        assert!(matches!(follower.wait_for(step, PATIENCE), FollowUpdate::Newer(_)));
        assert_eq!(steps.recv().ok(), (step < 4).then_some(Some(step)));
    }
}

#[test]
fn a_hold_rolls_all_followers_back_while_the_trainer_goes_on() {
    let (folder, models) = (tempfile::tempdir().unwrap(), [model(), model()]);
    let mut publisher = Publisher::new(&folder).unwrap().keep(2);
    let paths = [1, 2, 3].map(|step| publisher.publish(&weights(step as f32), step).unwrap());
    let early = models[0].follow(&folder).unwrap();
    assert_refused(hold(&folder, 1), ErrorKind::NotFound, &["step 1", "`3`, `2`"]);
    assert_refused(hold(&paths[1], 2), ErrorKind::InvalidArgument, &["one file"]);
    assert_eq!(hold(&folder, 2).unwrap(), paths[1]);

    // A trainer that starts again reaches the same step with other weights.
    drop(publisher);
    let mut publisher = Publisher::new(&folder).unwrap().keep(1);
    (2..9).for_each(|step| _ = publisher.publish(&weights(10.0 * step as f32), step).unwrap());
    publisher.finish().unwrap();
    let late = models[1].follow(&folder).unwrap();
    for (model, follower) in models.iter().zip([&early, &late]) {
        eventually(|| served(model) == 2.0 && follower.status().held_step == Some(2));
        assert!(follower.status().last_error.is_none() && !follower.status().finished);
    }
    assert_eq!(restored(folder.path()).unwrap(), 2.0);

    assert_eq!([release(&folder).unwrap(), release(&folder).unwrap()], [Some(2), None]);
    eventually(|| models.iter().all(|model| served(model) == 80.0) && late.status().finished);
    assert_eq!(late.status().held_step, None);
}

#[test]
fn a_foreign_trainer_is_held_too_and_a_hold_that_cannot_be_kept_is_reported() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let path = |step: u32| folder.path().join(format!("checkpoints/model_{step}.pt"));
    (1..4).for_each(|step| put(&path(step), &foreign(step as f32), Some(at(MINUTE * step))));
    let follower = model.follow(&folder).unwrap();
    assert_eq!(hold(&folder, 1).unwrap(), path(1));
    put(&folder.path().join("best_step_0.pt"), &foreign(9.0), None);
    eventually(|| served(&model) == 1.0);
    assert_eq!(restored(folder.path()).unwrap(), 1.0);
    fs::remove_file(folder.path().join("best_step_0.pt")).unwrap();
    fs::remove_file(path(1)).unwrap();
    assert_refused(restored(folder.path()), ErrorKind::NotFound, &["held at step 1"]);
    fs::write(folder.path().join("checkpoints/.hold"), "2").unwrap();
    assert_complains(&follower, "`release`");
    assert_eq!((served(&model), release(&folder).unwrap()), (1.0, None));
    eventually(|| served(&model) == 3.0);
}

#[test]
fn a_trainer_resumes_from_its_newest_whatever_is_held() {
    let folder = tempfile::tempdir().unwrap();
    let mut trainer = steadygraph::Trainer::new(&trainable(), Default::default()).unwrap();
    let mut publisher = Publisher::new(&folder).unwrap();
    let (x, rate) = (filled(0.5, &[2, 2, 5, 5]), filled(0.01, &[]));
    let labels = steadygraph::Tensor::new(&[0i64, 1], &[2]).unwrap();
    for _ in 0..2 {
        trainer.run("train", &[x.view(), labels.view(), rate.view()]).unwrap();
        trainer.publish(&mut publisher).unwrap();
    }
    hold(&folder, 1).unwrap();
    trainer.resume(&folder).unwrap();
    assert_eq!(trainer.steps(), 2);
}

#[test]
fn the_log_has_restores_and_refusals_and_is_not_flooded() {
    struct Lines(Mutex<Vec<(log::Level, String)>>);
    impl log::Log for Lines {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }
        fn log(&self, record: &log::Record) {
            self.0.lock().unwrap().push((record.level(), record.args().to_string()));
        }
        fn flush(&self) {}
    }
    static LINES: Lines = Lines(Mutex::new(Vec::new()));
    if !has_its_own_process() {
        return;
    }
    log::set_logger(&LINES).unwrap();
    log::set_max_level(log::LevelFilter::Trace);
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let follower = model.follow(&folder).unwrap();
    for step in 1..=100 {
        let k = if step > 50 { f32::NAN } else { step as f32 };
        put(&folder.path().join(format!("step_{step}.pt")), &foreign(k), None);
        eventually(|| follower.status().restores + follower.status().refused == step);
    }
    drop(follower);
    let lines = LINES.0.lock().unwrap();
    for (level, words) in [
        (log::Level::Info, "restored version 1 (step 1) from"),
        (log::Level::Warn, "still on version 50"),
    ] {
        let own = Vec::from_iter(lines.iter().filter(|line| line.0 == level));
        assert!(own[0].1.contains(words) && own.len() < 20, "{lines:?}");
    }
}
