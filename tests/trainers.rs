//! Following the folders and files of trainers that are not ours.

mod common;

use common::*;
use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};
use steadygraph::{ErrorKind, FollowUpdate, Follower, Options, Publisher};

#[track_caller]
fn assert_complains(follower: &Follower, words: &str) {
    eventually(|| {
        follower.status().last_error.is_some_and(|cause| cause.to_string().contains(words))
    });
}

fn set_age(path: &Path, seconds: u64) {
    let file = fs::File::options().write(true).open(path).unwrap();
    file.set_modified(SystemTime::now() - Duration::from_secs(seconds)).unwrap();
}

#[test]
#[ignore = "needs PyTorch, which scripts/test installs"]
fn pytorch_that_overwrites_one_file_or_keeps_one_is_followed_to_its_end() {
    const STEPS: usize = 300;
    let mut trainer = Command::new("python");
    trainer.arg("scripts/fixtures/counting_trainer.py").arg(STEPS.to_string());
    let mut trainer = trainer.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    // Importing PyTorch may take longer than any wait below.
    trainer.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    for (pattern, location) in [("latest.pt", "latest.pt"), ("latest.pt", ""), ("step_{}.pt", "")] {
        let (folder, model) = (tempfile::tempdir().unwrap(), model());
        let follower = model.follow(folder.path().join(location)).unwrap();
        writeln!(trainer.stdin.as_ref().unwrap(), "{}", folder.path().join(pattern).display())
            .unwrap();
        let seen = watch_rising(&model, |k| k == STEPS as f32);
        assert!(seen >= 3, "{pattern}: {seen} versions");
        eventually(|| follower.status().finished && follower.status().last_error.is_none());
    }
    assert!(trainer.wait().unwrap().success());
}

#[test]
fn a_writer_that_keeps_one_checkpoint_at_100_hz_is_followed_to_its_end() {
    const STEPS: u64 = 150;
    let ours = |folder: &Path| {
        let mut publisher = Publisher::new(folder).unwrap().keep(1);
        Box::new(move |step| _ = publisher.publish(&weights(step as f32), step).unwrap())
            as Box<dyn FnMut(u64) + Send>
    };
    let foreign = |folder: &Path| {
        let folder = folder.to_owned();
        let path = move |step: u64| folder.join(format!("step-{step}.safetensors"));
        // The old one goes first, so there are moments with none.
        Box::new(move |step: u64| {
            fs::remove_file(path(step - 1)).ok();
            fs::write(path(step), serialized(&weights(step as f32))).unwrap();
        }) as Box<dyn FnMut(u64) + Send>
    };
    let in_place = |folder: &Path| {
        let path = folder.join("latest.safetensors");
        Box::new(move |step: u64| fs::write(&path, serialized(&weights(step as f32))).unwrap())
            as Box<dyn FnMut(u64) + Send>
    };
    for start in [ours, foreign, in_place] {
        let (folder, model) = (tempfile::tempdir().unwrap(), model());
        let (follower, mut write) = (model.follow(&folder).unwrap(), start(folder.path()));
        let writer = std::thread::spawn(move || {
            for step in 1..=STEPS {
                write(step);
                std::thread::sleep(Duration::from_millis(10));
            }
        });
        let seen = watch_rising(&model, |k| k == STEPS as f32);
        writer.join().unwrap();
        assert!(seen >= 3 && follower.status().refused == 0, "{seen} {:?}", follower.status());
    }
}

#[test]
fn a_state_file_decides_whichever_files_come_first() {
    let tensorflow = ("v1", "checkpoint", ["model.ckpt-9", "model.ckpt-100"]);
    for (source, state, [early, late]) in
        [tensorflow, ("coach", ".coach_checkpoint", ["0_Step-90.ckpt", "1_Step-1000.ckpt"])]
    {
        let (folder, source) = (tempfile::tempdir().unwrap(), tensorflow_fixture(source));
        let model =
            holder(&read(&source), Options::default().poll_interval(Duration::from_millis(1)));
        let copy = |prefix: &str, end: &str| {
            _ = copy_into(folder.path(), &source.join(format!("{prefix}.{end}")))
        };
        let announce = |prefix: &str| {
            let text = if state == "checkpoint" {
                format!("model_checkpoint_path: \"/far/{prefix}\"")
            } else {
                prefix.into()
            };
            fs::write(folder.path().join(state), text).unwrap();
        };
        let serves =
            |prefix: &str| eventually(|| model.weights().unwrap() == read(source.join(prefix)));
        let follower = model.follow(&folder).unwrap();
        let stays = || {
            assert_eq!(
                follower.wait_newer(model.version(), Duration::from_millis(60)),
                FollowUpdate::Pending
            )
        };

        announce(early);
        copy(early, "index");
        assert_complains(&follower, "is missing");
        copy(early, "data-00000-of-00001");
        serves(early);

        // It is not announced yet, and then its announcement is half written.
        ["data-00000-of-00001", "index"].into_iter().for_each(|end| copy(late, end));
        stays();
        fs::write(folder.path().join(state), "").unwrap();
        assert_complains(&follower, "names no checkpoint");
        stays();
        announce(late);
        serves(late);

        // A stale view of the state file takes it nowhere, and a trainer that went back does.
        set_age(&folder.path().join(format!("{early}.index")), 100);
        announce(early);
        stays();
        copy(early, "index");
        serves(early);

        announce("missing");
        fs::write(folder.path().join(".finished"), "").unwrap();
        assert_complains(&follower, "missing.index");
        stays();
        announce(early);
        eventually(|| follower.status().finished);
    }
}

fn write_shard(folder: &Path, shard: usize, k: f32) {
    let half: Tensors = weights(k).into_iter().skip(4 * shard).take(4).collect();
    fs::write(folder.join(format!("model-0000{shard}-of-00002.safetensors")), serialized(&half))
        .unwrap();
}

fn write_index(folder: &Path) {
    let shard = |(position, name)| {
        (name, format!("model-0000{}-of-00002.safetensors", position / 4).into())
    };
    let map: serde_json::Map<_, _> = weights(0.0).into_keys().enumerate().map(shard).collect();
    fs::write(
        folder.join("model.safetensors.index.json"),
        serde_json::json!({"weight_map": map}).to_string(),
    )
    .unwrap();
}

#[test]
fn shards_that_are_rewritten_one_by_one_are_never_mixed() {
    for location in ["", "model.safetensors.index.json"] {
        let (folder, model) = (tempfile::tempdir().unwrap(), model());
        let (folder, follower) =
            (folder.path(), model.follow(folder.path().join(location)).unwrap());
        for k in [1.0, 2.0] {
            write_shard(folder, 0, k);
            assert_complains(&follower, if k == 1.0 { "index" } else { "two saves" });
            assert_eq!(served(&model), k - 1.0);
            write_shard(folder, 1, k);
            write_index(folder);
            watch_rising(&model, |now| now == k);
            eventually(|| follower.status().last_error.is_none());
            std::thread::sleep(Duration::from_millis(20));
        }
        // A writer that leaves the index as it is, is followed once its shards have rested.
        (0..2).for_each(|shard| write_shard(folder, shard, 3.0));
        files_in(folder).iter().zip([30, 30, 60]).for_each(|(file, age)| set_age(file, age));
        watch_rising(&model, |k| k == 3.0);
    }
}

#[test]
fn folders_of_checkpoints_and_names_with_no_extension_are_followed() {
    let (root, model) = (tempfile::tempdir().unwrap(), model());
    let follower = model.follow(&root).unwrap();
    for step in [9, 10, 100] {
        let folder = root.path().join(format!("checkpoint-{step}"));
        fs::create_dir(&folder).unwrap();
        (0..2).for_each(|shard| write_shard(&folder, shard, step as f32));
        write_index(&folder);
        for companion in ["optimizer.pt", "training_args.bin", "rng_state.pth"] {
            fs::copy(format_fixture("plain.pt"), folder.join(companion)).unwrap();
        }
        eventually(|| model.version().step() == Some(step));
        assert_eq!(served(&model), step as f32);
    }
    assert_eq!((follower.status().refused, read(&root)), (0, weights(100.0)));

    let (root, model) = (tempfile::tempdir().unwrap(), common::model());
    let follower = model.follow(&root).unwrap();
    for step in [9, 10] {
        fs::write(root.path().join(format!("agent.{step}")), serialized(&weights(step as f32)))
            .unwrap();
        fs::write(root.path().join("progress"), "no checkpoint, and newer").unwrap();
        watch_rising(&model, |k| k == step as f32);
    }
    assert_eq!(follower.status().refused, 0);
}

#[test]
fn between_two_networks_of_one_step_it_does_not_guess() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let write =
        |name: &str, k: f32| fs::write(folder.path().join(name), serialized(&weights(k))).unwrap();
    for step in [1.0, 2.0] {
        write(&format!("q_net_step{step}.pt"), step);
        write(&format!("target_net_step{step}.pt"), -step);
    }
    assert_refused(model.restore(&folder), ErrorKind::Mismatch, &["same step", "net_step*'"]);
    let follower = model.follow(folder.path().join("q_net_*")).unwrap();
    write("q_net_step3.pt", 3.0);
    write("target_net_step3.pt", -3.0);
    watch_rising(&model, |k| k == 3.0);
    drop(follower);

    let inner = folder.path().join("run/checkpoint-5");
    fs::create_dir_all(&inner).unwrap();
    write("run/checkpoint-5/ema_model.safetensors", 4.0);
    write("run/checkpoint-5/online.safetensors", 5.0);
    assert_refused(
        model.restore(folder.path().join("run")),
        ErrorKind::Mismatch,
        &["`online.safetensors`"],
    );
    fs::rename(inner.join("online.safetensors"), inner.join("model.safetensors")).unwrap();
    assert!(read(folder.path().join("run")) == weights(5.0));
}

#[test]
fn neither_a_copy_of_an_old_step_nor_a_coarse_clock_misleads_a_follower() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let moment = SystemTime::now() - Duration::from_secs(60);
    let write = |name: &str, k: f32, later: u64| {
        let draft = folder.path().join(".draft");
        fs::write(&draft, serialized(&weights(k))).unwrap();
        fs::File::options()
            .write(true)
            .open(&draft)
            .unwrap()
            .set_modified(moment + Duration::from_secs(later))
            .unwrap();
        fs::rename(draft, folder.path().join(name)).unwrap();
    };
    write("step_900.pt", 2.0, 0);
    let follower = model.follow(&folder).unwrap();
    write("best_step_100.pt", 1.0, 9);
    assert_eq!(
        follower.wait_newer(model.version(), Duration::from_millis(100)),
        FollowUpdate::Pending
    );
    assert!(follower.status().last_error.is_none() && read(&folder) == weights(2.0));
    fs::remove_file(folder.path().join("best_step_100.pt")).unwrap();
    write("final.pt", 3.0, 0);
    watch_rising(&model, |k| k == 3.0);
    assert!(read(&folder) == weights(3.0));
    fs::rename(folder.path().join("final.pt"), folder.path().join("other.pt")).unwrap();
    assert_refused(model.restore(&folder), ErrorKind::Mismatch, &["`other.pt`", "`step_900.pt`"]);
}

#[test]
fn a_save_that_has_not_ended_is_neither_restored_nor_given_up() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let folder = folder.path();
    (0..2).for_each(|shard| write_shard(folder, shard, 1.0));
    write_index(folder);
    files_in(folder).iter().for_each(|file| set_age(file, 100));
    write_shard(folder, 0, 2.0);
    assert_refused(model.restore(folder), ErrorKind::Incomplete, &["newer than the index"]);

    fs::write(folder.join(".finished"), "").unwrap();
    let follower = model.follow(folder).unwrap();
    eventually(|| follower.status().refused == 1);
    assert!(!follower.status().finished);
    assert_eq!(follower.status().restores, 0);
    // The trainer saves anew. After so long a pause, the second shard alone would prove nothing.
    (0..2).for_each(|shard| write_shard(folder, shard, 3.0));
    write_index(folder);
    eventually(|| follower.status().finished);
    assert_eq!(served(&model), 3.0);
}
