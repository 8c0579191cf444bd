//! Which checkpoint is the newest, for one restore as for a follower.

use super::*;
use std::os::unix::fs::symlink;
use std::thread::sleep;
use steadygraph::{ErrorKind, Publisher};

/// Names in the order of their saves. A copy that has reset their times can be judged too.
const TOLD_BY_NAMES: [&str; 20] = [
    "ep0-ba900-rank0.pt ep0-ba1000-rank0.pt",
    "init.pt model_and_optimizer_100.pt",
    "epoch=1-value_loss=0.3.ckpt last.ckpt",
    "step_500k.pt step_900k.pt step_1.5M.pt",
    "model_900k_steps.zip model_1.5M_steps.zip",
    "step_900_000.pt step_1_000_000.pt",
    "step_5e+05.pt step_1e+06.pt",
    "model_12-31-2026.pt model_01-02-2027.pt",
    "reward_195_1000.pt reward_80_2000.pt reward_-20_10000.pt",
    "model_0.93_900.pt model_0.51_1000.pt",
    "sac_temp_0.2_step_90.pt sac_temp_0.2_step_200.pt",
    "epoch=2-step=300.ckpt epoch=2-step=300-v1.ckpt",
    "epoch=2-step=300.ckpt epoch=2-step=300-v1.ckpt epoch=3-step=400.ckpt",
    "last.ckpt epoch=9.ckpt last-v1.ckpt",
    "pretrained.pt best.pt step_900.pt step_1000.pt final.pt",
    "policy_900.pt policy_1000.pt policy.pt",
    "checkpoint-900/model.safetensors checkpoint-1000/model.safetensors model.safetensors",
    "checkpoint_2027-01-02_10-09-00.923456/model.pt checkpoint_2027-01-02_10-10-00.123456/model.pt",
    "005000/pretrained_model/model.safetensors 010000/pretrained_model/model.safetensors",
    "checkpoints/global_step_9/actor/huggingface/model.safetensors \
     checkpoints/global_step_10/actor/huggingface/model.safetensors",
];
/// The names say nothing, so such a copy is refused.
const TOLD_BY_TIMES: [&str; 5] = [
    "reward_-200.pt reward_-110.pt reward_-150.pt",
    "model_23-50-00.pt model_00-00-00.pt",
    "policy-9f3a.pt policy-1c7e.pt",
    "195_1000.pt 80_2000.pt",
    "walk.pt run.pt",
];
/// The names mislead.
const GONE_BACK: [&str; 6] = [
    "ckpt_0.pt ckpt_1.pt ckpt_2.pt ckpt_0.pt ckpt_1.pt",
    "step_100.pt step_200.pt step_300.pt step_150.pt step_250.pt",
    "step_100.pt step_200.pt step_300.pt step_200.pt",
    "first_step_900.pt second_step_100.pt",
    "checkpoint-1000/model.pt checkpoint-2000/model.pt checkpoint-3000/model.pt \
     checkpoint-4000/model.pt checkpoint-5000/model.pt checkpoint-500/model.pt",
    "lightning_logs/version_0/checkpoints/epoch=8.ckpt lightning_logs/version_0/checkpoints/epoch=9.ckpt \
     lightning_logs/version_1/checkpoints/epoch=0.ckpt",
];

fn saves(names: &str) -> impl DoubleEndedIterator<Item = (u32, &str)> {
    Vec::from_iter((1..).zip(names.split(' '))).into_iter()
}

#[test]
fn the_last_save_is_the_newest() {
    for_each_at_once([&TOLD_BY_NAMES[..], &TOLD_BY_TIMES, &GONE_BACK].concat(), |names| {
        let (folder, model) = (tempfile::tempdir().unwrap(), model());
        let follower = model.follow(&folder).unwrap();
        for (k, name) in saves(names) {
            put(&folder.path().join(name), &foreign(k as f32), Some(at(MINUTE * 10 * k)));
            assert_eq!(restored(folder.path()).unwrap(), k as f32, "{name}");
            eventually(|| served(&model) == k as f32 && follower.status().last_error.is_none());
        }
    });
}

#[test]
fn a_copy_with_one_time_for_all_is_judged_by_its_names_or_refused() {
    for names in TOLD_BY_NAMES.iter().chain(&TOLD_BY_TIMES) {
        for is_reversed in [false, true] {
            let (folder, mut all) = (tempfile::tempdir().unwrap(), Vec::from_iter(saves(names)));
            let last = all.len() as f32;
            all.sort_by_key(|(k, _)| if is_reversed { u32::MAX - k } else { *k });
            for (position, (k, name)) in (0..).zip(&all) {
                put(
                    &folder.path().join(name),
                    &foreign(*k as f32),
                    Some(at(Duration::from_millis(position))),
                );
            }
            match TOLD_BY_NAMES.contains(names) {
                true => assert_eq!(restored(folder.path()).unwrap(), last, "{names}"),
                false => assert_refused(
                    restored(folder.path()),
                    ErrorKind::Mismatch,
                    &[all[all.len() - 1].1, all[all.len() - 2].1],
                ),
            }
        }
    }
}

#[test]
fn a_copy_that_is_slow_and_in_the_order_of_text_is_not_taken_for_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    for (position, step) in (0..).zip([1000, 1100, 800, 900]) {
        let time = at(Duration::from_secs(3 * position));
        put(&folder.path().join(format!("step_{step}.pt")), &foreign(step as f32), Some(time));
    }
    assert_refused(
        restored(folder.path()),
        ErrorKind::Mismatch,
        &["`step_1100.pt`", "`step_900.pt`"],
    );
}

#[test]
fn what_is_known_to_be_older_does_not_win_by_being_written_last() {
    let late = ["init.pt", "policy_old.pt", "best_epoch_1.pt", "checkpoint-1/model.safetensors"];
    let runs = ["epoch_3.pt", "policy.pt", "epoch_3.pt", "checkpoint-3/pytorch_model.bin"];
    for (late, newest) in late.into_iter().zip(runs) {
        let folder = tempfile::tempdir().unwrap();
        if late.contains('/') {
            put(
                &folder.path().join("checkpoint-1/pytorch_model.bin"),
                &foreign(1.0),
                Some(at(MINUTE)),
            );
        }
        put(&folder.path().join(newest), &foreign(3.0), Some(at(MINUTE * 3)));
        put(&folder.path().join(late), &foreign(1.0), Some(at(MINUTE * 4)));
        assert_eq!(restored(folder.path()).unwrap(), 3.0, "{late}");
    }
}

#[test]
fn the_time_that_a_copier_spends_on_other_files_is_no_pause() {
    let folder = tempfile::tempdir().unwrap();
    let names =
        ["model_1000.pt".into()].into_iter().chain((0..30).map(|part| format!("logs/{part}.txt")));
    for (position, name) in (0..).zip(names.chain(["model_900.pt".into()])) {
        put(
            &folder.path().join(name),
            &foreign(position as f32),
            Some(at(Duration::from_millis(101 * position))),
        );
    }
    assert_eq!(restored(folder.path()).unwrap(), 0.0);
}

#[test]
fn an_abandoned_checkpoint_that_is_copied_back_is_not_taken_for_a_slow_clock() {
    let folder = tempfile::tempdir().unwrap();
    for (step, time) in [(200, None), (300, None), (900, Some(at(MINUTE)))] {
        sleep(Duration::from_millis(20));
        put(&folder.path().join(format!("step_{step}.pt")), &foreign(step as f32), time);
    }
    assert_refused(
        restored(folder.path()),
        ErrorKind::Mismatch,
        &["`step_300.pt`", "`step_900.pt`"],
    );
}

#[test]
fn a_folder_of_checkpoints_counts_beside_the_runs_own_files() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    (0..40).for_each(|other| fs::create_dir(folder.path().join(format!("logs{other}"))).unwrap());
    let follower = model.follow(&folder).unwrap();
    for (k, name) in saves("init.pt checkpoints/step_1.pt checkpoints/step_2.pt final.pt") {
        put(&folder.path().join(name), &foreign(k as f32), Some(at(MINUTE * k)));
        fs::copy(format_fixture("layouts.npz"), folder.path().join("statistics.npz")).unwrap();
        assert_eq!(restored(folder.path()).unwrap(), k as f32, "{name}");
        eventually(|| served(&model) == k as f32 && follower.status().last_error.is_none());
    }
}

#[test]
fn a_folder_that_is_swapped_for_another_is_followed_afresh() {
    let (root, model) = (tempfile::tempdir().unwrap(), model());
    let [run, good, bad] = ["run", "good", "bad"].map(|name| root.path().join(name));
    put(&good.join("step_5.pt"), &foreign(5.0), Some(at(MINUTE)));
    put(&run.join("step_9.pt"), &foreign(9.0), None);
    let _follower = model.follow(&run).unwrap();
    fs::rename(&run, bad).and_then(|()| fs::rename(good, &run)).unwrap();
    eventually(|| served(&model) == 5.0);
}

#[test]
fn of_many_files_with_no_extension_the_highest_is_found() {
    let folder = tempfile::tempdir().unwrap();
    for step in (1..=200).map(|position| position * 77 % 201) {
        let time = at(Duration::from_micros(if step == 200 { 0 } else { 1000 + step % 7 }));
        put(&folder.path().join(format!("checkpoint_{step}")), &foreign(step as f32), Some(time));
    }
    assert_eq!(restored(folder.path()).unwrap(), 200.0);
}

#[test]
fn a_quick_ring_of_names_is_followed_round_and_round() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let _follower = model.follow(&folder).unwrap();
    for k in 1..12 {
        sleep(Duration::from_millis(50));
        fs::write(folder.path().join(format!("ckpt_{}.pt", k % 3)), foreign(k as f32)).unwrap();
        watch_rising(&model, |now| now == k as f32);
    }
}

#[test]
fn clocks_that_disagree_strand_no_follower() {
    let (ahead, behind) = (SystemTime::now() + MINUTE * 60, SystemTime::now() - MINUTE * 60);
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let (folder, follower) = (folder.path(), model.follow(folder.path()).unwrap());
    for (k, time) in [(1, Some(ahead)), (2, None), (3, Some(behind)), (4, Some(behind + MINUTE))] {
        sleep(Duration::from_millis(20));
        put(&folder.join(format!("step_{k}00.pt")), &foreign(k as f32), time);
        watch_rising(&model, |now| now == k as f32);
        assert_eq!(restored(folder).unwrap(), k as f32);
    }
    assert!(follower.status().last_error.is_none());

    put(&folder.join("pretrained.pt"), &foreign(5.0), Some(ahead));
    sleep(Duration::from_millis(20));
    Publisher::new(folder).unwrap().publish(&weights(6.0), 1).unwrap();
    watch_rising(&model, |k| k == 6.0);

    // Where the names say nothing, the file may also be an old one that has been copied back.
    let scores = tempfile::tempdir().unwrap();
    put(&scores.path().join("reward_5.pt"), &foreign(1.0), None);
    sleep(Duration::from_millis(20));
    put(&scores.path().join("reward_7.pt"), &foreign(2.0), Some(behind));
    assert_refused(
        restored(scores.path()),
        ErrorKind::Mismatch,
        &["`reward_5.pt`", "`reward_7.pt`"],
    );
}

#[test]
fn a_link_is_followed_wherever_it_is_pointed() {
    for (link, location) in
        [("latest", "latest"), ("latest", "latest/model.safetensors"), ("latest", "")]
    {
        let (root, model) = (tempfile::tempdir().unwrap(), model());
        let root = root.path();
        for step in [1, 2] {
            put(
                &root.join(format!("checkpoint-{step}/model.safetensors")),
                &foreign(step as f32),
                None,
            );
            sleep(Duration::from_millis(30));
        }
        let follower = model.follow(root.join(location)).unwrap();
        for step in [2, 1, 2] {
            symlink(format!("checkpoint-{step}"), root.join(".link")).unwrap();
            fs::rename(root.join(".link"), root.join(link)).unwrap();
            eventually(|| model.version().step() == Some(step) && served(&model) == step as f32);
            assert_eq!(restored(&root.join(location)).unwrap(), step as f32);
        }
        assert_eq!(follower.status().refused, 0);
    }

    let (root, model) = (tempfile::tempdir().unwrap(), model());
    let [link, old, new] = ["live", "old", "new"].map(|name| root.path().join(name));
    Publisher::new(&old).unwrap().publish(&weights(1.0), 900).unwrap();
    Publisher::new(&new).unwrap().publish(&weights(2.0), 900).unwrap();
    symlink(&new, &link).unwrap();
    let _follower = model.follow(&link).unwrap();
    fs::remove_file(&link).unwrap();
    symlink(&old, &link).unwrap();
    eventually(|| served(&model) == 1.0);
}

#[test]
fn a_copy_that_makes_a_link_before_its_target_restores() {
    let folder = tempfile::tempdir().unwrap();
    symlink("010000", folder.path().join("last")).unwrap();
    for (k, name) in [(2, "010000"), (1, "005000")] {
        sleep(Duration::from_millis(10));
        put(
            &folder.path().join(name).join("model.safetensors"),
            &foreign(k as f32),
            Some(at(MINUTE * k)),
        );
    }
    assert_eq!(restored(folder.path()).unwrap(), 2.0);
}

#[test]
fn names_that_are_rotated_as_logs_are_have_the_newest_first() {
    let folder = tempfile::tempdir().unwrap();
    let path = |slot: u32| folder.path().join(format!("ckpt_{slot}.pt"));
    (0..3).for_each(|slot| overwrite(path(slot), foreign(0.0)));
    sleep(Duration::from_millis(400));
    for slot in (0..3).rev() {
        overwrite(path(slot), foreign(3.0 - slot as f32));
        sleep(Duration::from_millis(12));
    }
    assert_eq!(restored(folder.path()).unwrap(), 3.0);
}

#[test]
fn two_networks_are_refused_unless_only_one_fits() {
    let pairs = [
        ["q_net.pt", "target_net.pt"],
        ["q1_step_5.pt", "q2_step_5.pt"],
        ["seed_1_900.pt", "seed_2_900.pt"],
        ["agent_0_step_5.pt", "agent_1_step_5.pt"],
        ["q1.pt", "q2.pt"],
        ["encoder.pt", "decoder.pt"],
    ];
    for (pair, gap) in pairs.into_iter().zip([
        MINUTE,
        Duration::ZERO,
        MINUTE,
        Duration::from_millis(50),
        Duration::ZERO,
        Duration::from_millis(400),
    ]) {
        let folder = tempfile::tempdir().unwrap();
        put(&folder.path().join(pair[0]), &foreign(1.0), Some(at(MINUTE)));
        put(&folder.path().join(pair[1]), &foreign(2.0), Some(at(MINUTE + gap)));
        assert_refused(restored(folder.path()), ErrorKind::Mismatch, &pair);
        assert_complains(&model().follow(&folder).unwrap(), pair[1]);
    }
    let folder = tempfile::tempdir().unwrap();
    put(&folder.path().join("actor.pt"), &foreign(1.0), None);
    put(&folder.path().join("critic.pt"), &serialized(&under("fc0.", &weights(2.0))), None);
    assert_eq!(restored(folder.path()).unwrap(), 1.0);
}

#[test]
fn in_a_saves_folder_the_model_is_told_from_all_else() {
    let layouts = [
        "global_step_7/actor/huggingface/model.safetensors global_step_7/critic/huggingface/model.safetensors \
         global_step_7/data.pt global_step_7/actor/model_world_size_2_rank_0.pt global_step_7/actor/optim_world_size_2_rank_0.pt",
        "000007/pretrained_model/model.safetensors 000007/training_state/optimizer_state.safetensors \
         000007/pretrained_model/policy_preprocessor_step_3_normalizer_processor.safetensors",
        "checkpoint-7/policy.pt checkpoint-7/critic.pt checkpoint-7/opponent/model.safetensors checkpoint-7/optimizer.pt",
        "checkpoint-7/model.safetensors checkpoint-7/config.json checkpoint-7/consolidated.safetensors checkpoint-7/tf_model.h5",
    ];
    for layout in layouts {
        let (root, model) = (tempfile::tempdir().unwrap(), model());
        saves(layout).for_each(|(k, name)| {
            put(
                &root.path().join(name),
                &foreign(k as f32),
                Some(at(Duration::from_secs(3 * u64::from(k)))),
            )
        });
        assert_eq!(
            (model.restore(&root).unwrap().version().step(), served(&model)),
            (Some(7), 1.0),
            "{layout}"
        );
    }
    let root = tempfile::tempdir().unwrap();
    saves(layouts[0]).for_each(|(k, name)| put(&root.path().join(name), &foreign(k as f32), None));
    assert_eq!(restored(&root.path().join("global_step_*/critic")).unwrap(), 2.0);
    assert_eq!(restored(&root.path().join("global_step_7/actor/huggingface")).unwrap(), 1.0);
    saves(layouts[3]).for_each(|(k, name)| {
        put(&root.path().join(name), &foreign(k as f32), Some(at(MINUTE * k)))
    });
    assert_eq!(restored(&root.path().join("checkpoint-7")).unwrap(), 1.0);
}

#[test]
fn whatever_looks_like_newer_weights_and_is_passed_over_is_reported() {
    // Beside each: whether it is so surely newer that one restore refuses too.
    let strays = [
        ("step_200.h5", true),
        ("step-200/__0_0.distcp", true),
        ("step_200.pt.gz", false),
        ("reach_target/step_200.pt", false),
        ("optimizer_and_all.pt", false),
        ("step_200.pt.tmp", false),
        ("step_200.weights", false),
        ("another_run/step_200.pt", false),
        ("step_200-00001-of-00002.safetensors", false),
        ("checkpoint-200/model-00001-of-00002.safetensors", false),
    ];
    for_each_at_once(strays, |(stray, is_refused)| {
        let (folder, model) = (tempfile::tempdir().unwrap(), model());
        put(&folder.path().join("step_100.pt"), &foreign(1.0), Some(at(MINUTE)));
        let follower = model.follow(&folder).unwrap();
        put(&folder.path().join(stray), &foreign(2.0), Some(at(MINUTE * 2)));
        assert_complains(&follower, stray);
        assert_eq!(
            (served(&model), restored(folder.path()).is_err()),
            (1.0, is_refused),
            "{stray}"
        );
        put(&folder.path().join("step_300.pt"), &foreign(3.0), Some(at(MINUTE * 3)));
        eventually(|| served(&model) == 3.0 && follower.status().last_error.is_none());
    });
}

#[test]
fn a_folder_with_nothing_to_serve_is_not_healthy() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let follower = model.follow(&folder).unwrap();
    assert_refused(
        Err::<(), _>(follower.status().last_error.unwrap()),
        ErrorKind::NotFound,
        &["holds no checkpoint"],
    );
    put(&folder.path().join("seed_1/model.pt"), &foreign(1.0), None);
    assert_complains(&follower, "seed_1/model.pt");
    assert_eq!(served(&model), 0.0);
}

#[test]
fn a_url_that_has_lost_a_slash_is_no_local_folder() {
    assert_refused(Publisher::new("s3:/bucket/run"), ErrorKind::InvalidArgument, &["pathlib"]);
    assert_refused(model().follow("s3:/bucket/run"), ErrorKind::InvalidArgument, &["pathlib"]);
    assert_refused(model().restore("s3:/bucket/run"), ErrorKind::InvalidArgument, &["pathlib"]);
    assert!(!Path::new("s3:").exists());
}
