//! A checkpoint is one save or none, however its files were written or copied.

use super::*;
use std::io::Write;
use std::process::Command;
use std::thread::sleep;
use steadygraph::{ErrorKind, Options, Tensor, checkpoint};

const MILLISECOND: Duration = Duration::from_millis(1);

/// Writes these of a save's files, by their positions. The index is at `SHARDS`.
fn write(folder: &Path, k: f32, positions: &[usize], time: impl Fn(usize) -> Option<SystemTime>) {
    let files = sharded(k);
    positions.iter().for_each(|&at| put(&folder.join(&files[at].0), &files[at].1, time(at)));
}

fn write_whole(folder: &Path, k: f32) {
    write(folder, k, &[0, 1, 2, 3, 4], |_| None);
}

/// The times that save `k` had where it was made.
fn times_of(k: u32) -> impl Fn(usize) -> Option<SystemTime> {
    move |position| Some(at(MINUTE * k + MILLISECOND * position as u32))
}

#[test]
fn a_trainer_that_dies_in_mid_save_leaves_nothing_to_restore() {
    let cases = [&[0][..], &[0, 1], &[0, 1, 2], &[3], &[2, 0], &[4, 1]];
    for_each_at_once(cases, |written| {
        let (folder, model) = (tempfile::tempdir().unwrap(), model());
        write_whole(folder.path(), 1.0);
        let follower = model.follow(&folder).unwrap();
        // The first shards in turn are a torn save after any pause. Others need a longer one.
        sleep(MILLISECOND * if written.is_sorted() && written[0] == 0 { 60 } else { 300 });
        write(folder.path(), 2.0, written, |_| None);
        assert_refused(restored(folder.path()), ErrorKind::Incomplete, &["two saves", "`touch`"]);
        assert_complains(&follower, "two saves");
        assert_eq!(served(&model), 1.0);
        write_whole(folder.path(), 3.0);
        watch_rising(&model, |k| k == 3.0);
    });
}

#[test]
fn a_mirror_that_keeps_times_and_stops_midway_leaves_nothing_to_restore() {
    let subsets =
        (1..31usize).map(|bits| Vec::from_iter((0..=SHARDS).filter(|at| bits >> at & 1 == 1)));
    let mixed = subsets
        .filter(|subset| (1..SHARDS).contains(&subset.iter().filter(|&&at| at < SHARDS).count()));
    for subset in mixed {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), 1.0, &[0, 1, 2, 3, 4], times_of(1));
        write(folder.path(), 2.0, &subset, times_of(2));
        assert_refused(restored(folder.path()), ErrorKind::Incomplete, &["two saves"]);
    }
}

#[test]
fn a_finished_save_restores_after_a_copy_in_any_order() {
    let orders =
        [[4, 0, 1, 2, 3], [3, 2, 1, 0, 4], [2, 4, 0, 3, 1], [0, 1, 2, 3, 4], [1, 4, 3, 2, 0]];
    for_each_at_once(orders, |order| {
        let [kept, reset] = [(); 2].map(|()| tempfile::tempdir().unwrap());
        write(kept.path(), 1.0, &order, times_of(1));
        write(reset.path(), 1.0, &order, |position| {
            Some(at(MILLISECOND * order.iter().position(|&at| at == position).unwrap() as u32))
        });
        assert_eq!([restored(kept.path()).unwrap(), restored(reset.path()).unwrap()], [1.0; 2]);
    });
}

#[test]
fn a_slow_save_at_an_even_pace_restores_and_an_uneven_copy_does_after_its_cure() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path(), 1.0, &[0, 1, 2, 3, 4], |position| Some(at(MINUTE / 3 * position as u32)));
    assert_eq!(restored(folder.path()).unwrap(), 1.0);

    write(folder.path(), 2.0, &[0, 1, 2, 3, 4], |position| {
        Some(at(MINUTE * u32::from(position == 2)))
    });
    assert_refused(restored(folder.path()), ErrorKind::Incomplete, &["two saves", "`touch`"]);
    assert!(Command::new("touch").args(files_in(folder.path())).status().unwrap().success());
    assert_eq!(restored(folder.path()).unwrap(), 2.0);
}

#[test]
fn the_records_of_the_hub_and_of_git_vouch_for_one_commit() {
    const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
    let root = tempfile::tempdir().unwrap();
    let download = |name: &str| {
        let folder = root.path().join(name);
        write(&folder, 1.0, &[0, 1, 2, 3, 4], |position| {
            Some(at(MINUTE * u32::from(position == 1)))
        });
        assert_refused(restored(&folder), ErrorKind::Incomplete, &["two saves"]);
        folder
    };
    let (blobs, snapshot) = (download("blobs"), root.path().join("snapshots").join(COMMIT));
    fs::create_dir_all(&snapshot).unwrap();
    files_in(&blobs).iter().for_each(|blob| {
        std::os::unix::fs::symlink(blob, snapshot.join(blob.file_name().unwrap())).unwrap()
    });

    let local = download("local");
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    for shard in (0..SHARDS).map(shard_name) {
        put(
            &local.join(format!(".cache/huggingface/download/{shard}.metadata")),
            format!("{COMMIT}\ntag\n{now}\n").as_bytes(),
            None,
        );
    }

    let clone = download("clone");
    let git = |arguments: &str| {
        let mut git = Command::new("git");
        git.args(["-c", "user.name=test", "-c", "user.email=test@example.com"])
            .args(arguments.split(' '));
        assert!(git.current_dir(&clone).status().unwrap().success());
    };
    ["init --quiet", "add .", "commit --quiet --no-gpg-sign -m save"].into_iter().for_each(git);
    for folder in [snapshot, local, clone.clone()] {
        assert_eq!(restored(&folder).unwrap(), 1.0, "{}", folder.display());
        sleep(MILLISECOND * 50);
        write(&folder, 2.0, &[0], |_| None);
        assert_refused(restored(&folder), ErrorKind::Incomplete, &["two saves"]);
    }
    write_whole(&clone, 1.0);
    sleep(MILLISECOND * 60);
    write(&clone, 2.0, &[0], |_| None);
    git("add .");
    assert_refused(restored(&clone), ErrorKind::Incomplete, &["two saves"]);
}

#[test]
fn neither_large_shards_nor_a_steps_folder_hide_a_partial_save() {
    let root = tempfile::tempdir().unwrap();
    let (large, own) = (root.path().join("large"), root.path().join("global_step_20"));
    let names = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
    let shard = |at: usize, k| serialized(&[(format!("w{at}"), filled(k, &[2_000_000]))].into());
    let index = serde_json::json!({"weight_map": {"w0": names[0], "w1": names[1]}}).to_string();
    let [first, second, again] = [shard(0, 1.0), shard(1, 1.0), shard(1, 2.0)];
    for (name, bytes) in [(names[0], &first[..]), (names[1], &second), (INDEX, index.as_bytes())] {
        put(&large.join(name), bytes, None);
    }
    write_whole(&own, 1.0);
    sleep(MILLISECOND * 1000);
    overwrite(large.join(names[1]), again);
    overwrite(large.join(INDEX), index);
    write(&own, 2.0, &[0, 1, 4], |_| None);
    for folder in [large, own] {
        assert_refused(checkpoint::read(folder).map(drop), ErrorKind::Incomplete, &["two saves"]);
    }
}

#[test]
fn a_follower_that_has_watched_a_slow_save_takes_it() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let _follower = model.follow(&folder).unwrap();
    sleep(MILLISECOND * 20);
    for k in [1.0, 2.0] {
        write(folder.path(), k, &[0], |_| None);
        sleep(MILLISECOND * 800);
        write(folder.path(), k, &[1, 2, 3, 4], |_| None);
        watch_rising(&model, |now| now == k);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_file_is_not_read_while_it_is_being_overwritten() {
    let (folder, model) = (tempfile::tempdir().unwrap(), model());
    let (path, new) = (folder.path().join("model.safetensors"), foreign(2.0));
    put(&path, &foreign(1.0), None);
    let follower = model.follow(&folder).unwrap();
    let mut file = File::options().write(true).open(&path).unwrap();
    file.write_all(&new[..new.len() - 100]).unwrap();
    assert_refused(restored(&path), ErrorKind::Incomplete, &["open for writing"]);
    assert_complains(&follower, "open for writing");
    assert_eq!(served(&model), 1.0);
    file.write_all(&new[new.len() - 100..]).unwrap();
    drop(file);
    watch_rising(&model, |k| k == 2.0);

    // Checksums need no word from the writer.
    checkpoint::write(&path, &weights(3.0)).unwrap();
    let _open = File::options().write(true).open(&path).unwrap();
    assert_eq!(restored(&path).unwrap(), 3.0);
}

#[test]
fn more_shards_than_descriptors_are_restored() {
    const COUNT: usize = 1100;
    if !has_its_own_process() {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let tensors = Tensors::from_iter(
        (0..COUNT).map(|at| (format!("w{at:04}"), Tensor::new(&[at as f32], &[1]).unwrap())),
    );
    let mut map = serde_json::Map::new();
    for (number, (name, tensor)) in tensors.iter().enumerate() {
        let shard = format!("model-{number:05}-of-{COUNT:05}.safetensors");
        put(
            &folder.path().join(&shard),
            &serialized(&[(name.clone(), tensor.clone())].into()),
            Some(at(MINUTE)),
        );
        map.insert(name.clone(), shard.into());
    }
    put(
        &folder.path().join(INDEX),
        serde_json::json!({"weight_map": map}).to_string().as_bytes(),
        None,
    );
    let limit = libc::rlimit { rlim_cur: 64, rlim_max: 64 };
    #[expect(unsafe_code)]
    // SAFETY: The call reads one `rlimit`, and is given one.
    let outcome = unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit) };
    let model = holder(&tensors, Options::default());
    model.restore(&folder).unwrap();
    assert!(outcome == 0 && model.weights().unwrap() == tensors);
}
