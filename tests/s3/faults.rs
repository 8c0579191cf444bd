//! Stalls, slow links, narrow policies and stray keys, on the mock.

use crate::common::*;
use crate::mock::{Call, Fault, Mock, Policy};
use std::time::Duration;
use steadygraph::{ErrorKind, Publisher, Tensor, checkpoint};

const MIB: usize = 1 << 20;

fn tensors_of(bytes: usize) -> Tensors {
    let values = vec![1.0f32; bytes / 4];
    Tensors::from([("w".into(), Tensor::new(&values, &[values.len()]).unwrap())])
}

#[test]
fn every_request_that_stalls_is_retried() {
    let mock = Mock::start();
    mock.environment.set("AWS_READ_TIMEOUT", "150ms");
    mock.put("run/.finished", Vec::new());
    mock.state().faults = vec![
        (Call::List, Fault::StallAnswer),
        (Call::List, Fault::StallBody),
        (Call::Delete, Fault::StallAnswer),
        (Call::Put, Fault::StallAnswer),
        (Call::Put, Fault::Refuse(400, "RequestTimeout")),
        (Call::CreateUpload, Fault::StallBody),
        (Call::PutPart, Fault::StallRequest),
        (Call::CompleteUpload, Fault::StallBody),
        (Call::Head, Fault::StallAnswer),
        (Call::Get, Fault::StallAnswer),
        (Call::Get, Fault::StallBody),
    ];
    let mut publisher = Publisher::new("s3://b/run").unwrap();
    for (step, tensors) in [(1, weights(1.0)), (2, tensors_of(17 * MIB))] {
        assert!(read(publisher.publish(&tensors, step).unwrap()) == tensors);
    }
    assert_eq!(mock.state().faults, []);
}

#[test]
fn a_lost_upload_is_not_mistaken_for_the_object_that_it_was_to_replace() {
    let (mock, tensors) = (Mock::start(), tensors_of(17 * MIB));
    checkpoint::write("s3://b/latest.safetensors", &tensors).unwrap();
    mock.state().faults = vec![(Call::CompleteUpload, Fault::Refuse(404, "NoSuchUpload"))];
    let written = checkpoint::write("s3://b/latest.safetensors", &tensors);
    assert_refused(written, ErrorKind::Io, &["cannot write", "NoSuchUpload"]);
}

#[test]
fn a_dead_store_fails_after_five_tries() {
    let mock = Mock::start();
    mock.environment.set("AWS_READ_TIMEOUT", "50ms");
    mock.state().faults = vec![(Call::Head, Fault::StallAnswer); 10];
    let outcome = checkpoint::read("s3://b/run");
    assert_refused(outcome, ErrorKind::Io, &["after 4 retries", "no progress for 50ms"]);
}

#[test]
fn a_slow_transfer_outlasts_the_stall_timeout_but_not_the_users_total() {
    let mock = Mock::start();
    mock.environment.set("AWS_READ_TIMEOUT", "400ms");
    mock.put("small.safetensors", serialized(&tensors_of(MIB / 8)));
    mock.state().pause = Duration::from_millis(8);
    checkpoint::write("s3://b/large.safetensors", &tensors_of(15 * MIB)).unwrap();
    assert!(read("s3://b/small.safetensors") == tensors_of(MIB / 8));

    mock.environment.set("AWS_TIMEOUT", "50ms");
    assert_refused(checkpoint::read("s3://b/small.safetensors"), ErrorKind::Io, &["timed out"]);
}

#[test]
fn settings_are_obeyed_and_bad_ones_are_named() {
    let mock = Mock::start();
    let missing = || checkpoint::read("s3://b/run");
    mock.environment.set("AWS_READ_TIMEOUT", "soon");
    assert_refused(missing(), ErrorKind::InvalidArgument, &["AWS_READ_TIMEOUT", "soon"]);
    mock.environment.set("AWS_READ_TIMEOUT", format!("{}s", u64::MAX));
    mock.environment.set("AWS_ALLOW_HTTP", "false");
    assert_refused(missing(), ErrorKind::Io, &["scheme"]);
    assert_eq!(mock.state().calls, []);
    mock.environment.set("AWS_ALLOW_HTTP", "true");
    assert_refused(missing(), ErrorKind::NotFound, &["s3://b/run"]);
}

#[test]
fn a_store_with_no_bulk_delete_is_pruned() {
    let mock = Mock::start();
    for steps in [1..5, 5..9] {
        let mut publisher = Publisher::new("s3://b/run").unwrap().keep(2);
        steps.for_each(|step| _ = publisher.publish(&weights(1.0), step).unwrap());
        publisher.finish().unwrap();
        assert_eq!(mock.checkpoint_count(), 2);
    }
}

#[test]
fn a_policy_for_one_prefix_is_enough() {
    let listable: [&[&str]; 4] = [&["run/*"], &["", "run", "run/*"], &["run*"], &["*"]];
    for listed_prefixes in listable {
        for location in ["s3://b/run", "s3://b/run/"] {
            let (mock, model) = (Mock::start(), model());
            mock.state().policy = Some(Policy { keys: &["run/*"], listed_prefixes });
            assert_refused(model.restore(location), ErrorKind::NotFound, &[location]);
            let error = model.follow(location).unwrap().status().last_error;
            assert!(
                error.as_ref().is_none_or(|why| why.kind() == ErrorKind::NotFound),
                "{error:?}"
            );

            let mut publisher = Publisher::new(location).unwrap();
            publisher.publish(&weights(1.0), 1).unwrap();
            model.restore(location).unwrap();
            assert_eq!(served(&model), 1.0);
            publisher.publish(&weights(2.0), 2).unwrap();
            let _follower = model.follow(location).unwrap();
            assert_eq!(served(&model), 2.0);
        }
    }
}

#[test]
fn files_are_found_under_a_policy_that_hides_missing_keys() {
    let (mock, model) = (Mock::start(), model());
    mock.state().policy = Some(Policy { keys: &["run/*"], listed_prefixes: &["run/*"] });
    assert_refused(model.restore("s3://b/run/latest"), ErrorKind::NotFound, &["run/latest"]);
    mock.put("run/latest", serialized(&weights(3.0)));
    let _follower = model.follow("s3://b/run/latest").unwrap();
    assert_eq!(served(&model), 3.0);

    let (source, mut stem) = (tensorflow_fixture("v1"), None);
    for file in files_in(&source) {
        let name = file.file_name().unwrap().to_str().unwrap();
        mock.put(&format!("run/{name}"), std::fs::read(&file).unwrap());
        stem = stem.or(name.strip_suffix(".index").map(String::from));
    }
    let stem = stem.unwrap();
    assert!(read(format!("s3://b/run/{stem}")) == read(source.join(stem)));
}

#[test]
fn a_denial_is_never_taken_for_a_checkpoint_that_is_still_to_come() {
    let (mock, model) = (Mock::start(), model());
    mock.put("run/step_1.safetensors", serialized(&weights(1.0)));
    let listable: [&[&str]; 3] = [&[], &["run/*"], &["*"]];
    for listed_prefixes in listable {
        mock.state().policy = Some(Policy { keys: &[], listed_prefixes });
        for location in ["s3://b/run", "s3://b/run/", "s3://b/run/step_1.safetensors"] {
            assert_refused(model.restore(location), ErrorKind::Io, &["access is denied"]);
            let error = model.follow(location).map(|follower| follower.status().last_error);
            let error = error.unwrap_or_else(Some).unwrap();
            assert!(
                error.kind() == ErrorKind::Io && error.to_string().contains("denied"),
                "{error}"
            );
        }
    }
    mock.state().policy = Some(Policy { keys: &["run/*"], listed_prefixes: &["run/*"] });
    assert_refused(Publisher::new("s3://b/other"), ErrorKind::Io, &["denied", "AccessDenied"]);
}

#[test]
fn stray_keys_do_not_stop_a_listing() {
    let (mock, model) = (Mock::start(), model());
    let strays =
        ["/log", "./log", "../log", ".", "..", ".. ", "\0", "a\u{1}", "a\n", "a\r/b", "\u{7f}"];
    for name in strays.into_iter().chain(["", " ", "a&b", "</Contents>", "z\t"]) {
        mock.put(&format!("run/{name}"), Vec::new());
        mock.put(name, Vec::new());
    }
    for location in ["s3://b/run", "s3://b"] {
        let mut publisher = Publisher::new(location).unwrap().keep(1);
        (1..3).for_each(|step| _ = publisher.publish(&weights(step as f32), step).unwrap());
        model.restore(location).unwrap();
        assert_eq!(served(&model), 2.0);
    }
    assert_eq!(mock.checkpoint_count(), 2);
}
