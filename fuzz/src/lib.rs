//! The fuzz targets. Each puts the fuzzer's bytes in a file, inside whatever container and checksums
//! the parser needs to be reached, and reads it through the public API. Any error is a fine outcome.
//! A panic, a slow answer and a large heap are not.

#[path = "../../tests/limits/craft.rs"]
mod craft;
#[path = "../../tests/limits/heap.rs"]
mod heap;
mod models;

use craft::{member, tensorflow as tf};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use steadygraph::{Binding, Model, Options};

/// libFuzzer's `-malloc_limit_mb` needs a sanitizer's hooks, which stable Rust lacks. This is what
/// the limits allow an input of 32 KiB, with room for vectors that double.
const MOST_HEAP_BYTES: usize = 256 << 20;
/// Between the files of one input.
const SEPARATOR: &[u8] = b"<file>";

static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = std::env::temp_dir().join(format!("steadygraph-fuzz-{}", std::process::id()));
    std::fs::create_dir_all(&folder).unwrap();
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests");
    let sources = ["fixtures/formats/sharded", "fixtures/formats/sharded_bin", "golden/1/deltas"];
    for entry in sources.iter().flat_map(|name| tests.join(name).read_dir()).flatten() {
        let entry = entry.unwrap();
        std::fs::copy(entry.path(), folder.join(entry.file_name())).unwrap();
    }
    std::fs::write(folder.join("dynamo.onnx.data"), [0; 1 << 16]).unwrap();
    folder
});

fn write(name: &str, bytes: &[u8]) -> PathBuf {
    let path = FOLDER.join(name);
    std::fs::write(&path, bytes).unwrap();
    path
}

fn check_heap<T>(work: impl FnOnce() -> T) {
    let (_, peak) = heap::with_peak(work);
    assert!(peak <= MOST_HEAP_BYTES, "the heap grew by {} MiB", peak >> 20);
}

fn read(name: &str, bytes: &[u8]) {
    let path = write(name, bytes);
    check_heap(|| steadygraph::checkpoint::read(path));
}

/// The first file of an input, and the rest.
fn split(bytes: &[u8]) -> (&[u8], &[u8]) {
    let end = bytes.windows(SEPARATOR.len()).position(|window| window == SEPARATOR);
    end.map_or((bytes, &[]), |end| (&bytes[..end], &bytes[end + SEPARATOR.len()..]))
}

/// A model file or, after a first byte that no real one has, the choices that make one.
pub fn onnx(bytes: &[u8]) {
    let path = match bytes {
        [0x80..=0xff, choices @ ..] => write("model.onnx", &models::model(choices)),
        _ => write("model.onnx", bytes),
    };
    check_heap(|| steadygraph::onnx::load(path));
}

/// The `data.pkl` of a PyTorch file. Its length chooses how the storages are kept.
pub fn pickle(bytes: &[u8]) {
    static STORAGES: LazyLock<[Vec<craft::Member>; 2]> = LazyLock::new(|| {
        let storage = |key, is_deflated| member(&format!("a/data/{key}"), &[1; 1024], is_deflated);
        [false, true].map(|is_deflated| (0..40).map(|key| storage(key, is_deflated)).collect())
    });
    let mut members = STORAGES[bytes.len() % 2].clone();
    members.push(member("a/data.pkl", bytes, false));
    members.extend((bytes.len() % 4 < 2).then(|| member("a/byteorder", b"big", false)));
    read("weights.pt", &craft::zip(&members));
}

/// Restores the bytes into the golden model. Few will fit that, so they are also read as a file.
fn restore_and_read(name: &str, bytes: &[u8]) {
    static MODEL: LazyLock<Model> = LazyLock::new(golden_model);
    let model = &*MODEL;
    check_heap(|| model.restore_bytes(bytes, &Binding::new()));
    read(name, bytes);
}

fn golden_model() -> Model {
    let golden = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/golden/1/deltas.onnx");
    Model::load(golden, Options::default().threads(1)).unwrap()
}

/// A pickle of arrays or a file of PyTorch before 1.6, after the first byte that makes it one.
pub fn bare_pickle(bytes: &[u8]) {
    restore_and_read("weights.pkl", &[&[0x80], bytes.get(1..).unwrap_or_default()].concat());
}

/// Any MessagePack, as the value of a map's only key.
pub fn flax(bytes: &[u8]) {
    restore_and_read("weights.msgpack", &[b"\x81\xa6params", bytes].concat());
}

/// An ONNX file as a checkpoint.
pub fn revision(bytes: &[u8]) {
    restore_and_read("weights.onnx", bytes);
}

/// An archive as it is, and then with its checksums zeroed, which stands for none.
pub fn zip(bytes: &[u8]) {
    read("weights.zip", bytes);
    let mut unchecked = bytes.to_vec();
    for (at, _) in bytes.windows(20).enumerate().filter(|entry| entry.1.starts_with(b"PK\x01\x02"))
    {
        unchecked[at + 16..at + 20].fill(0);
    }
    read("weights.zip", &unchecked);
}

/// One array, stored and then compressed.
pub fn npy(bytes: &[u8]) {
    for is_deflated in [false, true] {
        read("weights.npz", &craft::zip(&[member("x.npy", bytes, is_deflated)]));
    }
}

/// An index and up to three shards. The index is also read as a table's entries and as a graph of
/// objects, which get the right checksums.
pub fn tensorflow(bytes: &[u8]) {
    let (index, mut rest) = split(bytes);
    let mut shards = Vec::new();
    while shards.is_empty() || (!rest.is_empty() && shards.len() < 3) {
        let (shard, later) = split(rest);
        shards.push(shard);
        rest = later;
    }
    // A name for each count, so that no index finds the shards of an earlier input.
    let count = shards.len();
    for (number, shard) in shards.iter().enumerate() {
        write(&format!("in{count}.data-{number:05}-of-{count:05}"), shard);
    }
    let (name, mut mended) = (format!("in{count}.index"), index.to_vec());
    mend_index_block(&mut mended);
    read(&name, &mended);
    read(&name, &tf::index(count as i64, index));

    let (entry, shard) = tf::object_graph(index);
    write("objects.data-00000-of-00001", &shard);
    read("objects.index", &tf::index(1, &entry));
}

/// Gives the right checksum to the block that lists the others, and to the first of those, which
/// in a small file ends where the filters start.
fn mend_index_block(file: &mut [u8]) -> Option<()> {
    let footer = *file.last_chunk::<48>()?;
    let digits = footer.split_inclusive(|&byte| byte < 0x80);
    let mut numbers = digits.map(|digits| {
        digits.iter().rev().fold(0usize, |number, &digit| number << 7 | usize::from(digit & 0x7f))
    });
    let (filters, start, length) = (numbers.next()?, numbers.nth(1)?, numbers.next()?);
    for (start, length) in [(0, filters.checked_sub(5)?), (start, length)] {
        let (block, rest) = file.get_mut(start..)?.split_at_mut_checked(length.checked_add(1)?)?;
        *rest.first_chunk_mut()? = tf::masked_sum(block);
    }
    Some(())
}

/// An index of the fixtures' shards or a safetensors file; and then a header and its data.
pub fn indexes(bytes: &[u8]) {
    read("index.json", bytes);
    let (header, data) = split(bytes);
    read("weights.safetensors", &craft::safetensors(header, data));
}

/// A delta on the golden base; and then a header and its data, which get the right checksums. Each is
/// read whole, and patched into a model that holds the base.
pub fn delta(bytes: &[u8]) {
    static BASE: LazyLock<(PathBuf, Model)> = LazyLock::new(|| {
        let mut files = FOLDER.read_dir().unwrap().map(|entry| entry.unwrap().path());
        let is_base = |name: &str| name.starts_with("gen") && name.ends_with(".safetensors");
        let base = files.find(|path| is_base(path.file_name().unwrap().to_str().unwrap())).unwrap();
        (base, golden_model())
    });
    let ((base, model), (header, data)) = (&*BASE, split(bytes));
    for file in [bytes, &craft::delta(&with_sums_of_changes(header, data), data)] {
        read("weights.delta", file);
        model.restore(base).unwrap();
        check_heap(|| model.restore(FOLDER.join("weights.delta")));
    }
}

fn with_sums_of_changes(header: &[u8], mut data: &[u8]) -> Vec<u8> {
    let Ok(mut json) = serde_json::from_slice::<serde_json::Value>(header) else {
        return header.into();
    };
    for tensor in json.get_mut("tensors").and_then(|list| list.as_array_mut()).into_iter().flatten()
    {
        let width = if tensor["dtype"] == "F32" { 6 } else { 4 };
        let length = tensor["changes"]["count"].as_u64().map(|count| count.saturating_mul(width));
        let Some(records) = length.and_then(|length| data.split_off(..length as usize)) else {
            break;
        };
        tensor["changes"]["crc32"] = crc32fast::hash(records).into();
    }
    json.to_string().into()
}
