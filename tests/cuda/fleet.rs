//! Banks that are shared on a GPU, and deltas that are patched into one.

use crate::common::*;
use crate::deltas;
use crate::harness::*;
use steadygraph::cuda::{self, MemoryPolicy};
use steadygraph::{ErrorKind, FollowOptions, Publisher};

fn shared() -> FollowOptions {
    FollowOptions::new().shared(true)
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_delta_equals_a_cold_load() {
    if is_alone() {
        let counts =
            (0..9).map(|seed| deltas::assert_deltas_restore_as_cold_loads(&on_gpu(), seed, 10)[0]);
        assert!(counts.sum::<usize>() > 25);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn processes_share_banks_and_take_over_from_each_other() {
    const FOLDER: &str = "STEADYGRAPH_TEST_FOLDER";
    if !is_alone() {
        return;
    }
    let (model, inherited) = (gpu_model(&graph()), std::env::var_os(FOLDER));
    if let Some(folder) = inherited {
        let follower = model.follow_with_options(&folder, shared()).unwrap();
        assert_ne!(follower.status().restorer, Some(std::process::id()));
        eventually(|| model.memory().blocks.is_empty());
        std::fs::write(std::path::Path::new(&folder).join(".joined"), "").unwrap();
        watch_rising(&model, |k| k == 40.0);
        return assert_eq!(follower.status().restorer, Some(std::process::id()));
    }
    let folder = tempfile::tempdir().unwrap();
    let mut publisher = Publisher::new(&folder).unwrap();
    publisher.publish(&weights(1.0), 1).unwrap();
    let mut follower = Some(model.follow_with_options(&folder, shared()).unwrap());
    let name = std::thread::current().name().unwrap().to_owned();
    std::thread::scope(|scope| {
        let other =
            scope.spawn(|| run_tests(&["--exact", &name], &[(FOLDER, folder.path().as_ref())]));
        eventually(|| folder.path().join(".joined").exists() || other.is_finished());
        for step in 2..=40 {
            publisher.publish(&weights(step as f32), step).unwrap();
            follower.iter().for_each(|follower| _ = follower.wait_for(step, PATIENCE));
            follower.take_if(|_| step == 20);
        }
    });
    assert_eq!(served(&model), 20.0);
    drop(model);
    assert_eq!(cuda::memory(0), None);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_fixed_pool_cannot_be_shared() {
    if is_alone() {
        cuda::set_memory_policy(0, MemoryPolicy::Fixed(8 * MIB)).unwrap();
        let following = gpu_model(&graph()).follow_with_options("anywhere", shared());
        assert_refused(following, ErrorKind::Unsupported, &["fixed pool", "`shared`"]);
    }
}
