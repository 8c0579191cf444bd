//! What deltas and shared banks ask of the driver.

use crate::controls::{self, INVALID_VALUE, count, levels, rise};
use crate::deltas::{SlowTrainer, every_kind_of_weight};
use crate::{common::*, harness::*};
use std::time::Duration;
use steadygraph::{DType, Device, FollowOptions, Model, Publisher};

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_delta_uploads_only_its_changes() {
    if !is_alone() {
        return;
    }
    let (folder, graph) = (tempfile::tempdir().unwrap(), every_kind_of_weight());
    let model = Model::new(&graph, on_gpu().dtype(DType::BF16)).unwrap();
    let mut publisher = Publisher::new(&folder).unwrap().deltas(true);
    let mut trainer = SlowTrainer::new(&graph, DType::BF16, 0);
    let uploaded = [0, 1, 2].map(|step| {
        publisher.publish(&trainer.step(0.005), step).unwrap();
        rise(["host_to_device_bytes"], || _ = model.restore(&folder).unwrap())[0]
    });
    assert!(uploaded[1..].iter().all(|&bytes| bytes * 16 < uploaded[0]), "{uploaded:?}");
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn members_take_no_memory_replay_their_graphs_and_outlast_failures() {
    if !is_alone() {
        return;
    }
    let (folder, nothing) = (tempfile::tempdir().unwrap(), levels());
    let mut publisher = Publisher::new(&folder).unwrap();
    let join = |gpu| {
        let options = on_gpu().device(Device::Cuda(gpu)).initial_weights(false);
        let model = Model::new(&graph(), options.poll_interval(Duration::from_millis(1))).unwrap();
        (
            model.follow_with_options(&folder, FollowOptions::new().shared(true)).unwrap(),
            model.session().unwrap(),
            model,
        )
    };
    let mut members = vec![join(0)];
    let mut steps = |members: &mut [(steadygraph::Follower, _, _)], steps: std::ops::Range<u64>| {
        for step in steps {
            publisher.publish(&weights(step as f32), step).unwrap();
            for (follower, session, _) in &mut *members {
                follower.wait_for(step, PATIENCE);
                (0..2).for_each(|_| assert_eq!(served_by(session).0, step as f32));
            }
        }
    };
    steps(&mut members, 1..3);
    let alone = count("device_bytes");
    members.extend([join(0), join(0)]);
    steps(&mut members, 3..7);
    let calls = ["cuGraphCreate", "cuMemImportFromShareableHandle", "cuMemCreate"];
    assert_eq!(rise(calls, || steps(&mut members, 7..20)), [0; 3]);
    assert_eq!(count("device_bytes"), alone);

    let functions =
        [c"cuMemImportFromShareableHandle", c"cuMemExportToShareableHandle", c"cuMemSetAccess"];
    for (function, step) in functions.into_iter().zip(20..) {
        controls::fail(Some(function), 0, 1, INVALID_VALUE);
        drop(members.remove(0));
        members.push(join(0));
        steps(&mut members, step..step + 1);
    }
    members.push(join(1));
    assert!(!members[3].2.memory().blocks.is_empty(), "another GPU has banks of its own");
    drop(members);
    assert_eq!(levels(), nothing);
}
