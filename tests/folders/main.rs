//! In the folders that real trainers and copiers leave, the right checkpoint arrives, or the
//! worker says why.

#[path = "../common/mod.rs"]
mod common;
mod fallbacks;
mod generated;
mod newest;
mod operating;
mod publishing;
mod shards;

use common::*;
use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, SystemTime};
use steadygraph::Follower;

const MINUTE: Duration = Duration::from_secs(60);
const SHARDS: usize = 4;
const INDEX: &str = "model.safetensors.index.json";

/// A moment of yesterday, this long after a fixed one.
fn at(offset: Duration) -> SystemTime {
    static START: std::sync::LazyLock<SystemTime> =
        std::sync::LazyLock::new(|| SystemTime::now() - MINUTE * 60 * 24);
    *START + offset
}

fn set_time(path: &Path, time: SystemTime) {
    File::open(path).unwrap().set_modified(time).unwrap();
}

/// Writes and renames, as rsync does. With no time the file has the present one.
fn put(path: &Path, bytes: &[u8], time: Option<SystemTime>) {
    let draft = path.with_file_name(".draft");
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&draft, bytes).unwrap();
    time.into_iter().for_each(|time| set_time(&draft, time));
    fs::rename(draft, path).unwrap();
}

/// A foreign file with no checksums.
fn foreign(k: f32) -> Vec<u8> {
    serialized(&weights(k))
}

fn shard_name(shard: usize) -> String {
    format!("model-{:05}-of-{SHARDS:05}.safetensors", shard + 1)
}

/// The files of a sharded save, in the order in which trainers write them.
fn sharded(k: f32) -> Vec<(String, Vec<u8>)> {
    let tensors = Vec::from_iter(weights(k));
    let parts = || tensors.chunks(tensors.len() / SHARDS).enumerate();
    let names = parts().flat_map(|(shard, part)| {
        part.iter().map(move |(name, _)| (name.clone(), shard_name(shard).into()))
    });
    let index = serde_json::json!({"weight_map": serde_json::Map::from_iter(names)});
    let shards = parts()
        .map(|(shard, part)| (shard_name(shard), serialized(&part.iter().cloned().collect())));
    shards.chain([(INDEX.into(), index.to_string().into())]).collect()
}

/// What one restore serves. It fails the test if that is a mixture.
fn restored(location: &Path) -> steadygraph::Result<f32> {
    let model = model();
    model.restore(location).map(|_| served(&model))
}

#[track_caller]
fn assert_complains(follower: &Follower, words: &str) {
    eventually(|| {
        follower.status().last_error.is_some_and(|cause| cause.to_string().contains(words))
    });
}

/// Most of these cases wait for files to rest, so they run side by side.
fn for_each_at_once<T: Send>(cases: impl IntoIterator<Item = T>, check: impl Fn(T) + Sync) {
    std::thread::scope(|scope| cases.into_iter().for_each(|case| _ = scope.spawn(|| check(case))));
}
