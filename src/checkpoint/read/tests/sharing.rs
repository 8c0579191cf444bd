//! Reading from many threads gives what reading in order gives.

use crate::checkpoint::discover::{self, Query};
use crate::checkpoint::read::checksum::Checksum;
use crate::checkpoint::read::rearrange::Transposing;
use crate::checkpoint::{
    self, Catalog, HostCopies, InMemory, ReadBuffers, Reader, SharedData, StoredTensor, StoredType,
    TensorData,
};
use crate::error::{ErrorKind, Result};
use crate::memory::{Owner, Purpose};
use crate::tensor::{DType, Tensor};
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

fn open<'a>(path: &Path, buffers: &'a mut ReadBuffers) -> (Reader<'a>, Catalog) {
    Reader::open(discover::find(path, &Query::default()).unwrap(), buffers).unwrap()
}

fn counting(shape: &[usize]) -> Tensor {
    Tensor::new(&Vec::from_iter((0..shape.iter().product()).map(|at: usize| at as f32)), shape)
        .unwrap()
}

/// Reads a tensor as three pieces, each in a thread of its own, and verifies them.
fn in_threads(stored: &StoredTensor, index: usize, shared: &dyn SharedData) -> Result<Vec<u8>> {
    let length = stored.byte_length()?;
    let read = |third: usize| {
        let range = length * third / 3..length * (third + 1) / 3;
        Ok(shared.read(index, range, &mut vec![0; length])?.to_vec())
    };
    let pieces = std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|third| scope.spawn(move || read(third)));
        threads.map(|thread| thread.join().unwrap()).into_iter().collect::<Result<Vec<_>>>()
    })?;
    stored.verify_pieces(pieces.iter().map(|bytes| (stored.piece_checksum(bytes), bytes.len())))?;
    Ok(pieces.concat())
}

/// Compares the two ways of reading, and gives how many tensors are shared and how many are not.
fn compare(tensors: &[StoredTensor], data: &mut dyn TensorData) -> (usize, usize) {
    let all = Vec::from_iter((0..tensors.len()).filter(|&at| tensors[at].width().is_ok()));
    let shared = data.share(&all).unwrap().unwrap();
    let had = all.iter().filter(|&&index| shared.has(index));
    let read = Vec::from_iter(had.map(|&at| (at, in_threads(&tensors[at], at, &*shared).unwrap())));
    drop(shared);
    for (index, bytes) in &read {
        let mut streamed = vec![0; tensors[*index].byte_length().unwrap()];
        tensors[*index].read_into(*index, data, &mut streamed).unwrap();
        assert_eq!(*bytes, streamed, "{}", tensors[*index].name);
    }
    (read.len(), all.len() - read.len())
}

fn compare_file(path: &Path) -> (usize, usize) {
    let mut buffers = ReadBuffers::unowned().unwrap();
    let (mut reader, catalog) = open(path, &mut buffers);
    compare(&catalog.tensors, &mut reader)
}

#[test]
#[cfg(feature = "formats")]
fn tensors_that_lie_plain_are_shared_and_no_others() {
    let count = |name: &str| compare_file(&Path::new("tests/fixtures").join(name));
    let plain = ["tied.safetensors", "plain.pt", "no_checksums.pt", "plain.npz", "sb3.zip"];
    let plain = plain.iter().chain(&["sharded", "sharded_bin"]).map(|n| format!("formats/{n}"));
    for name in plain.chain(["tensorflow/v1".into(), "tensorflow/v2".into()]) {
        assert!(matches!(count(&name), (1.., 0)), "{name}: {:?}", count(&name));
    }
    assert!(matches!(count("formats/plain_z.npz"), (0, 1..)));
    // Its `policy.pth` is decompressed into memory as a whole.
    assert!(matches!(count("formats/sb3_deflated.zip"), (1.., 0)));
    for name in ["formats/layouts.pth", "formats/layouts.npz"] {
        assert!(matches!(count(name), (1.., 1..)), "{name}: {:?}", count(name));
    }
    assert!(count("tensorflow/v1_sliced").1 > 0);
}

#[test]
fn shards_beyond_those_that_stay_open_are_streamed() {
    let folder = tempfile::tempdir().unwrap();
    let mut map = serde_json::Map::new();
    for shard in 0..40 {
        let (key, name) = (format!("w{shard}"), format!("{shard:02}.safetensors"));
        checkpoint::write(folder.path().join(&name), [(&key, &counting(&[shard + 1]))]).unwrap();
        map.insert(key, name.into());
    }
    let index = folder.path().join("model.safetensors.index.json");
    fs::write(&index, serde_json::json!({ "weight_map": map }).to_string()).unwrap();
    assert_eq!(compare_file(&index), (31, 9));
}

#[test]
fn a_small_file_is_lent_from_the_window() {
    let folder = tempfile::tempdir().unwrap();
    let (path, tensor) = (folder.path().join("small.safetensors"), counting(&[100]));
    checkpoint::write(&path, [("w", &tensor)]).unwrap();
    let mut buffers = ReadBuffers::unowned().unwrap();
    let (mut reader, _) = open(&path, &mut buffers);
    let (shared, mut scratch) = (reader.share(&[0]).unwrap().unwrap(), [0; 400]);
    assert_eq!(shared.read(0, 0..400, &mut scratch).unwrap(), tensor.bytes());
    assert_eq!(scratch, [0; 400]);
}

#[test]
fn a_file_that_is_damaged_or_cut_while_it_is_shared_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("large.safetensors");
    checkpoint::write(&path, [("w", &counting(&[50_000]))]).unwrap();
    assert_eq!(compare_file(&path), (1, 0));

    let mut buffers = ReadBuffers::unowned().unwrap();
    let (mut reader, Catalog { tensors, .. }) = open(&path, &mut buffers);
    let file = fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"damage", 100_000).unwrap();
    let streamed = tensors[0].read_whole(0, &mut reader).unwrap_err();
    let shared = reader.share(&[0]).unwrap().unwrap();
    assert_eq!(in_threads(&tensors[0], 0, &*shared).unwrap_err().to_string(), streamed.to_string());

    file.set_len(100_000).unwrap();
    let outcome = in_threads(&tensors[0], 0, &*shared);
    drop(shared);
    assert_eq!(reader.conclude(outcome).unwrap_err().kind(), ErrorKind::Incomplete);
}

#[test]
fn memory_is_shared_except_where_it_is_transposed() {
    let (a, b) = (counting(&[3, 5]), counting(&[7, 2]));
    let (mut memory, Catalog { mut tensors, .. }) = InMemory::new([("a", &a), ("b", &b)]);
    assert_eq!(compare(&tensors, &mut memory), (2, 0));

    let owner = Owner::new("test", std::panic::Location::caller());
    let mut scratch = owner.host_region(Purpose::Staging);
    let mut transposing = Transposing::wrap(memory, &mut tensors, &[1], &mut scratch);
    assert_eq!(compare(&tensors, &mut *transposing), (1, 1));

    let mut copies = HostCopies::new(owner.host_region(Purpose::Staging));
    copies.fill(&tensors, (0..2).map(|index| (index, false)), &mut *transposing).unwrap();
    assert_eq!(compare(&tensors, &mut copies), (2, 0));
}

#[test]
fn sums_of_pieces_combine_to_the_sum_of_the_whole() {
    let mut random = fastrand::Rng::with_seed(1);
    let bytes = Vec::from_iter((0..300_000).map(|_| random.u8(..)));
    let (before, data) = bytes.split_at(128);
    let checksums = [
        Checksum::Crc32 { seed: 0, sum: crc32fast::hash(data) },
        Checksum::Crc32 { seed: crc32fast::hash(before), sum: crc32fast::hash(&bytes) },
        #[cfg(feature = "formats")]
        Checksum::Crc32c(crc32c::crc32c(data)),
    ];
    for checksum in checksums.map(Some) {
        let plain = StoredTensor::new("w".into(), StoredType::Ours(DType::U8), Default::default());
        let stored = StoredTensor { checksum, ..plain };
        for length in [255, 4096, 100_003, 128 << 10] {
            let sums =
                || data.chunks(length).map(|bytes| (stored.piece_checksum(bytes), bytes.len()));
            stored.verify_pieces(sums().chain([(0, 0)])).unwrap();
            assert_eq!(stored.verify_pieces(sums().rev()).unwrap_err().kind(), ErrorKind::Corrupt);
        }
    }
}
