//! Publishing, restoring and following on the S3 server that `scripts/with-s3` starts.
//! The tests in `faults` need no such server.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/deltas.rs"]
mod deltas;
mod environment;
mod faults;
mod mock;
mod relay;

use common::*;
use environment::Environment;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStore, ObjectStoreExt};
use std::net::SocketAddr;
use std::path::Path;
use std::sync::OnceLock;
use std::time::Duration;
use steadygraph::memory::{CountingAllocator, HeapUsage};
use steadygraph::{DType, ErrorKind, FollowUpdate, Model, Options, Publisher, checkpoint};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

const BUCKET: &str = "steadygraph-test";

/// A foreign trainer's way to the server, which does not lead through the relay.
struct Server {
    bucket: AmazonS3,
    runtime: tokio::runtime::Runtime,
    _environment: Environment,
}

fn server() -> Server {
    static RELAY: OnceLock<SocketAddr> = OnceLock::new();
    let environment = Environment::lock();
    // With these set, the client never looks for credentials on the network.
    let [endpoint, ..] = ["STEADYGRAPH_TEST_S3", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]
        .map(|name| std::env::var(name).expect("run this through scripts/with-s3"));
    let relay = RELAY.get_or_init(|| relay::start(endpoint.parse().unwrap()));
    relay::mend();
    environment.set("AWS_ENDPOINT_URL", format!("http://{relay}"));
    let bucket = AmazonS3Builder::from_env().with_endpoint(format!("http://{endpoint}"));
    Server {
        bucket: bucket.with_allow_http(true).with_bucket_name(BUCKET).build().unwrap(),
        runtime: tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap(),
        _environment: environment,
    }
}

impl Server {
    fn put_all(&self, objects: impl IntoIterator<Item = (String, Vec<u8>)>) {
        for batch in Vec::from_iter(objects).chunks(16) {
            let put = |(key, bytes): &(String, Vec<u8>)| {
                let (bucket, key, bytes) = (
                    self.bucket.clone(),
                    object_store::path::Path::parse(key).unwrap(),
                    bytes.clone(),
                );
                self.runtime.spawn(async move { bucket.put(&key, bytes.into()).await.unwrap() })
            };
            Vec::from_iter(batch.iter().map(put))
                .into_iter()
                .for_each(|put| _ = self.runtime.block_on(put).unwrap());
        }
    }

    fn put(&self, key: &str, bytes: Vec<u8>) {
        self.put_all([(key.into(), bytes)]);
    }

    fn names(&self, prefix: &str) -> Vec<String> {
        let listing =
            self.runtime.block_on(self.bucket.list_with_delimiter(Some(&prefix.into()))).unwrap();
        listing.objects.iter().map(|object| object.location.filename().unwrap().into()).collect()
    }
}

fn url(key: &str) -> String {
    format!("s3://{BUCKET}/{key}")
}

#[test]
#[ignore = "needs the server of scripts/with-s3"]
fn deltas_are_followed_and_their_base_is_kept() {
    let (server, location, graph) = (server(), url("deltas"), deltas::every_kind_of_weight());
    let [warm, late, cold] = [(); 3].map(|()| Model::new(&graph, Options::default()).unwrap());
    let mut trainer = deltas::SlowTrainer::new(&graph, DType::BF16, 0);
    let mut publisher = Publisher::new(&location).unwrap().keep(1).deltas(true);
    let follower = warm.follow(&location).unwrap();
    for step in 0..4 {
        let tensors = trainer.step(0.002);
        assert_eq!(deltas::is_delta(&publisher.publish(&tensors, step).unwrap()), step > 0);
        follower.wait_for(step, PATIENCE);
        deltas::assert_holds(&warm, &cold, &tensors);
        late.assign(&deltas::SlowTrainer::new(&graph, DType::F32, 1).step(0.0)).unwrap();
        late.restore(&location).unwrap();
        deltas::assert_holds(&late, &cold, &tensors);
    }
    assert_eq!(server.names("deltas").len(), 2);
}

#[test]
#[ignore = "needs the server of scripts/with-s3"]
fn publishing_retention_and_following_work_as_in_a_folder() {
    let (server, model, location) = (server(), model(), url("run"));
    let follower = model.follow(&location).unwrap();
    assert_eq!(follower.status().last_error.unwrap().kind(), ErrorKind::NotFound);
    server.put("run/notes.txt", "not ours".into());
    // The second run does not continue the first, which stays with the record of that.
    for (first, keep, others) in [(10, 2, 2), (5, 1, 5)] {
        let mut publisher = Publisher::new(&location).unwrap().keep(keep);
        for step in first..first + 3 {
            let path = publisher.publish(&weights(step as f32), step).unwrap();
            assert!(read(path) == weights(step as f32));
            eventually(|| served(&model) == step as f32 && !follower.status().finished);
        }
        publisher.finish().unwrap();
        eventually(|| follower.status().finished);
        assert_eq!(server.names("run").len(), keep + others);
    }
    assert_eq!((follower.status().restores, follower.status().refused), (6, 0));
    assert_refused(model.restore(url("run/missing.pt")), ErrorKind::NotFound, &["run/missing.pt"]);
    assert_refused(model.restore("s3://"), ErrorKind::InvalidArgument, &["BUCKET"]);
    // Callers may be inside a runtime of their own.
    server.runtime.block_on(async { model.restore(format!("{location}/")).unwrap() });
}

#[test]
#[ignore = "needs the server of scripts/with-s3"]
fn every_format_is_read_from_keys_with_spaces_and_accents() {
    let server = server();
    let others =
        ["layouts.pth", "sb3.zip", "layouts_z.npz", "sharded", "sharded_bin"].map(format_fixture);
    for source in
        others.into_iter().chain(["v1", "v1_sliced", "coach", "keras"].map(tensorflow_fixture))
    {
        let key = |path: &Path| format!("essai n° 1+1/{}", path.display());
        let files = if source.is_dir() { files_in(&source) } else { vec![source.clone()] };
        server.put_all(files.iter().map(|file| (key(file), std::fs::read(file).unwrap())));
        assert!(read(url(&key(&source))) == read(&source), "{}", source.display());
    }
}

#[test]
#[ignore = "needs the server of scripts/with-s3"]
fn a_foreign_trainer_is_followed_among_more_keys_than_one_listing_gives() {
    let (server, model) = (server(), model());
    // As text, the newest sorts after the first thousand.
    let checkpoint =
        |step: u32| (format!("many/step_{step}.safetensors"), serialized(&weights(step as f32)));
    server.put_all((1000..2100).map(checkpoint));
    let follower = model.follow(url("many")).unwrap();
    assert_eq!(served(&model), 2099.0);
    server.put_all([checkpoint(10_000)]);
    watch_rising(&model, |k| k == 10_000.0);
    drop(follower);

    let follower = model.follow(url("one/latest")).unwrap();
    for k in [1.0, 2.0, 3.0] {
        server.put("one/latest", serialized(&weights(k)));
        eventually(|| served(&model) == k);
    }
    server.put("one/.finished", Vec::new());
    eventually(|| follower.status().finished);
    assert_eq!(follower.status().restores, 3);
}

#[test]
#[ignore = "needs the server of scripts/with-s3"]
fn an_outage_in_mid_run_is_reported_backed_off_from_and_survived() {
    let (server, model, location) = (server(), model(), url("outage"));
    let mut publisher = Publisher::new(&location).unwrap().keep(1);
    publisher.publish(&weights(1.0), 1).unwrap();
    let (follower, version) = (model.follow(&location).unwrap(), model.version());

    relay::fail_after(0);
    let (connections, before) = (relay::connections(), server.names("outage"));
    assert_refused(
        publisher.publish(&weights(2.0), 2),
        ErrorKind::Io,
        &["cannot write", &location],
    );
    eventually(|| follower.status().stale_for > Duration::from_secs(3));
    let status = follower.status();
    assert_eq!(
        (status.version, status.last_error.unwrap().kind(), served(&model)),
        (version, ErrorKind::Io, 1.0)
    );
    assert!(server.names("outage") == before && relay::connections() - connections < 100);

    relay::mend();
    publisher.publish(&weights(2.0), 2).unwrap();
    assert!(matches!(follower.wait_newer(version, PATIENCE), FollowUpdate::Newer(_)));
    let status = follower.status();
    assert_eq!((served(&model), status.refused, status.last_error.is_none()), (2.0, 0, true));

    // A store that hangs shows before any request has timed out, and holds up no drop.
    relay::hang();
    eventually(|| follower.status().stale_for > Duration::ZERO);
    assert!(follower.status().last_error.is_none());
    drop(follower);
}

#[test]
#[ignore = "needs the server of scripts/with-s3"]
fn a_large_checkpoint_streams_through_bounded_buffers_and_is_whole_or_absent() {
    const MIB: usize = 1 << 20;
    let (server, location) = (server(), url("large"));
    let tensors = |first: u32| {
        let values: Vec<f32> =
            (first..first + 30 * MIB as u32).map(|value| (value % 9973) as f32).collect();
        Tensors::from([("w".into(), steadygraph::Tensor::new(&values, &[values.len()]).unwrap())])
    };
    let (old, new) = (tensors(0), tensors(1));
    let (model, mut publisher) =
        (holder(&old, Options::default()), Publisher::new(&location).unwrap().keep(1));
    let most_heap = |work: &mut (dyn FnMut() + Send)| {
        let (base, mut most) = (HeapUsage::now().live_bytes, 0);
        std::thread::scope(|scope| {
            let worker = scope.spawn(work);
            while !worker.is_finished() {
                most = most.max(HeapUsage::now().live_bytes.saturating_sub(base));
                std::thread::sleep(Duration::from_micros(200));
            }
        });
        most
    };
    assert!((MIB..60 * MIB).contains(&most_heap(&mut || _ = publisher.publish(&old, 1).unwrap())));
    assert!((MIB..32 * MIB).contains(&most_heap(&mut || _ = model.restore(&location).unwrap())));

    relay::fail_after(40 << 20);
    assert_refused(publisher.publish(&new, 2), ErrorKind::Io, &["cannot write"]);
    relay::fail_after(20 << 20);
    assert_refused(model.restore(&location), ErrorKind::Io, &[&location]);
    relay::mend();
    assert!(server.names("large").len() == 1 && model.weights().unwrap() == old);
    assert!(checkpoint::read(&location).unwrap() == old);
}
