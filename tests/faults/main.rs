//! Whatever fails, a reader gets the old version or the new one, and nothing is left behind.
#![cfg(all(target_os = "linux", target_env = "gnu"))]

mod calls;
#[path = "../common/mod.rs"]
mod common;

use calls::Fault;
use common::*;
use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;
use steadygraph::{Binding, ErrorKind, Options, Publisher, RestorePolicy};

fn leftovers(folder: &Path) -> usize {
    files_in(folder).iter().filter(|path| path.to_string_lossy().contains("unfinished")).count()
}

/// A folder whose last publisher has finished at 1, and an earlier one was killed.
fn used_folder() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let mut publisher = Publisher::new(&folder).unwrap();
    publisher.publish(&weights(1.0), 1).unwrap();
    publisher.finish().unwrap();
    std::fs::write(folder.path().join(".steadygraph-unfinished-1-0"), "half").unwrap();
    folder
}

/// Gives the call that failed.
fn publish_with(fault: Fault) -> Option<&'static str> {
    let (folder, new, mut is_published) = (used_folder(), weights(2.0), false);
    let (outcome, failed) = calls::with(fault, || {
        let mut publisher = Publisher::new(&folder)?.keep(1);
        is_published = publisher.publish(&new, 2).map(|_| true)?;
        publisher.finish()
    });
    assert!(
        outcome.as_ref().err().is_none_or(|cause| cause.kind() == ErrorKind::Io),
        "{fault:?}: {outcome:?}"
    );
    assert!(
        read(&folder) == weights(if is_published { 2.0 } else { 1.0 }),
        "{fault:?}: {failed:?}"
    );
    if let (Fault::Full(_), Err(cause)) = (fault, outcome) {
        assert!(cause.to_string().contains("No space") && leftovers(folder.path()) == 0, "{cause}");
    }
    let last = Publisher::new(&folder).unwrap().keep(1).publish(&weights(3.0), 3).unwrap();
    let mut left = files_in(folder.path());
    // If the continuation could not be recorded, the finished run and its record stay.
    if is_published && left[0].to_string_lossy().contains(".kept-") {
        left.retain(|path| !path.to_string_lossy().contains("step000000001"));
    }
    assert_eq!(left, [folder.path().join(".publisher.lock"), last]);
    failed
}

#[test]
fn each_call_of_publishing_fails_in_turn() {
    // When unlocking fails, a child that another test is starting would keep the lock for a moment.
    if !has_its_own_process() {
        return;
    }
    for fault in [Fault::Once, Fault::From] {
        let failed: BTreeSet<_> = (0..).map(fault).map_while(publish_with).collect();
        let all = [
            "flock",
            "fsync",
            "mkdir",
            "open64",
            "opendir",
            "pread64",
            "readdir64",
            "rename",
            "statx",
            "unlink",
            "write",
        ];
        assert_eq!(failed, all.into());
    }
}

#[test]
fn the_disk_fills_at_any_point() {
    assert!((0..).step_by(61).map(Fault::Full).map_while(publish_with).count() > 30);
}

#[test]
fn each_call_of_restoring_fails_in_turn() {
    let published = used_folder();
    Publisher::new(&published).unwrap().publish(&weights(2.0), 2).unwrap();
    let others =
        ["nested.pt", "sb3_deflated.zip", "layouts_z.npz", "sharded_bin"].map(format_fixture);
    let mut failed = BTreeSet::new();
    for path in others
        .into_iter()
        .chain(["v1", "v1_sliced"].map(tensorflow_fixture))
        .chain([published.path().into()])
    {
        for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
            let model = holder(&read(&path), Options::default().restore_policy(policy));
            let old = model.weights().unwrap();
            model.restore(&path).unwrap();
            let new = model.weights().unwrap();
            for fault in [Fault::Once, Fault::From] {
                failed.extend((0..).map(fault).map_while(|fault| {
                    model.assign_with(&old, &Binding::new()).unwrap();
                    let (outcome, failed) = calls::with(fault, || model.restore(&path));
                    let wanted = if outcome.is_ok() { &new } else { &old };
                    assert!(
                        model.weights().unwrap() == *wanted,
                        "{} {fault:?} {failed:?}",
                        path.display()
                    );
                    // A follower would take these for the file's fault.
                    let kind = outcome.as_ref().err().map(steadygraph::Error::kind);
                    assert!(
                        matches!(kind, None | Some(ErrorKind::Io | ErrorKind::Incomplete)),
                        "{outcome:?}"
                    );
                    failed
                }));
            }
        }
    }
    assert_eq!(failed, ["open64", "opendir", "pread64", "readdir64", "statx"].into());
}

const FOLDER_VARIABLE: &str = "STEADYGRAPH_TEST_PUBLISH_TO";

#[test]
fn a_publisher_is_killed_at_random_moments() {
    // Large enough for most kills to fall inside a write.
    let padded = |k: f32| {
        let mut tensors = weights(k);
        tensors.insert("padding".into(), filled(k, &[200_000]));
        tensors
    };
    let newest = |folder: &Path| {
        let tensors = read(folder);
        let k = tensors["padding"].as_slice::<f32>().unwrap()[0];
        assert!(tensors == padded(k));
        k
    };
    if let Some(folder) = std::env::var_os(FOLDER_VARIABLE) {
        let (first, mut publisher) =
            (newest(folder.as_ref()) as u64, Publisher::new(&folder).unwrap().keep(1));
        publisher = if first % 2 == 0 { publisher.in_background() } else { publisher };
        return (first + 1..first + 10_000)
            .for_each(|step| _ = publisher.publish(&padded(step as f32), step).unwrap());
    }
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    Publisher::new(&folder).unwrap().publish(&padded(0.0), 0).unwrap();
    let follower = model.follow_with(&folder, &Binding::new().ignore("padding")).unwrap();
    let (mut random, mut kills, mut caught_writing) = (fastrand::Rng::with_seed(0), 0, 0);
    while kills < 40 || caught_writing < 3 {
        assert!(kills < 1000, "no kill fell inside a write");
        let before = newest(folder.path());
        let mut child = Command::new(std::env::current_exe().unwrap());
        child.args(["--exact", "a_publisher_is_killed_at_random_moments"]).stdout(Stdio::null());
        let mut child = child.env(FOLDER_VARIABLE, folder.path()).spawn().unwrap();
        if random.bool() {
            watch_rising(&model, |k| k > before);
        }
        std::thread::sleep(Duration::from_micros(random.u64(..15_000)));
        child.kill().unwrap();
        child.wait().unwrap();
        let after = newest(folder.path());
        assert!(after >= before && leftovers(folder.path()) <= 1);
        watch_rising(&model, |k| k == after);
        (kills, caught_writing) = (kills + 1, caught_writing + leftovers(folder.path()));
    }
    drop(Publisher::new(&folder).unwrap());
    assert_eq!((leftovers(folder.path()), follower.status().refused), (0, 0));
}
