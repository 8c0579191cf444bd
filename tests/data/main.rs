//! Data sets: their order, their files, and packing them.

#[path = "../common/mod.rs"]
mod common;
mod order;
mod pack;
mod pictures;
mod shards;
mod splits;
mod tables;

use std::path::Path;
use std::sync::{Arc, Mutex};
use steadygraph::data::{self, Loader, Loading, Reading, Source};
use steadygraph::memory::{CountingAllocator, HeapUsage};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

const FORMS: &str = "tests/fixtures/pictures/forms";

type Sample = (Vec<u8>, i64);

/// Up to so many batches, or to the end of a pass.
fn take(loader: &mut Loader, batches: usize) -> steadygraph::Result<Vec<Sample>> {
    let mut samples = Vec::new();
    for _ in 0..batches {
        let Some(batch) = loader.next_batch()? else { break };
        let (x, labels) = (batch.x().as_bytes()?, batch.labels().as_slice::<i64>()?);
        samples.extend(x.chunks(x.len() / batch.size()).map(Vec::from).zip(labels.to_vec()));
    }
    Ok(samples)
}

fn pass(source: Arc<dyn Source>) -> steadygraph::Result<Vec<Sample>> {
    take(&mut Loader::evaluation(source, Loading::batches_of(5))?, usize::MAX)
}

fn read(path: impl AsRef<Path>, reading: &Reading) -> steadygraph::Result<Vec<Sample>> {
    pass(data::open(&path, reading)?)
}

fn labels(samples: &[Sample]) -> Vec<i64> {
    samples.iter().map(|sample| sample.1).collect()
}

/// The good samples, and what was said of the others.
fn read_skipping(source: Arc<dyn Source>, loading: Loading) -> (Vec<Sample>, Vec<String>) {
    let said = Arc::new(Mutex::new(Vec::new()));
    let heard = Arc::clone(&said);
    let loading = loading.skip_bad(move |cause| said.lock().unwrap().push(cause.to_string()));
    let mut loader = Loader::evaluation(source, loading).unwrap();
    let samples = take(&mut loader, usize::MAX).unwrap();
    let heard = heard.lock().unwrap().clone();
    assert_eq!(loader.skipped(), heard.len() as u64);
    (samples, heard)
}

fn put(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    std::fs::write(path, bytes).unwrap();
}

fn form(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(FORMS).join(name)).unwrap()
}

/// Four different pictures, of cats and dogs.
fn pets() -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let names = ["cat/a.png", "cat/b.png", "dog/c.jpg", "dog/d e.png"];
    for (name, from) in names.iter().zip(["rgb.png", "grey.png", "cmyk.jpg", "one-bit.png"]) {
        put(folder.path().join(name), form(from));
    }
    folder
}

fn small() -> Reading {
    Reading::default().size(8, 8)
}
