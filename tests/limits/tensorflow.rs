//! TensorFlow's indexes, and its graphs of objects.

use crate::craft::tensorflow::{entry, index, masked_sum, object_graph};
use crate::craft::{field, number};
use crate::*;
use steadygraph::ErrorKind::*;

const SHARD: &str = "ckpt.data-00000-of-00001";

#[track_caller]
fn assert_bundle_unread(entries: &[u8], shard: &[u8], refusal: Refusal) {
    let folder = Folder::new();
    folder.file(SHARD, shard);
    assert_unread_at(&folder.file("ckpt.index", index(1, entries)), refusal);
}

/// Of bytes, from the start of the shard.
fn tensor(shape: &[i64], size: i64, more: &[u8]) -> Vec<u8> {
    let axes = joined(shape.len(), |at| field(2, number(1, shape[at])));
    [&number(1, 4), &field(2, axes), &number(5, size), more].concat()
}

#[test]
fn an_entry_is_held_to_its_shard() {
    let (folder, sum) = (Folder::new(), [&[6 << 3 | 5], &masked_sum(&[7; 9])[..]].concat());
    folder.file(SHARD, [7; 9]);
    let honest = entry(0, b"w", &tensor(&[9], 9, &sum));
    assert_eq!(common::read(folder.file("ckpt.index", index(1, &honest)))["w"].shape(), [9]);
    for (value, refusal) in [
        (tensor(&[1 << 40], 1 << 40, &[]), (Incomplete, "its shard ends before it does", 1)),
        (tensor(&[1 << 40], 9, &[]), (Corrupt, "reaches beyond its data", 1)),
        (tensor(&[-1, -1], 9, &[]), (Corrupt, "reaches beyond its data", 1)),
        (tensor(&[1 << 40], 0, &field(7, field(1, []))), (Corrupt, "do not make it whole", 1)),
        (tensor(&[1; 65], 1, &[]), (Unsupported, "axes: the limit is 64", 1)),
        (tensor(&[1], 0, &field(7, []).repeat(10_001)), (Unsupported, "the limit is 10000", 1)),
        (field(7, []).repeat(MIB), (Unsupported, "one entry: the limit is 1048576", 3)),
    ] {
        assert_bundle_unread(&entry(0, b"w", &value), &[7; 9], refusal);
    }
    let twice = [honest, entry(1, b"2", &tensor(&[9], 9, &sum))].concat();
    assert_bundle_unread(&twice, &[7; 9], (Corrupt, "claim more than its shards hold", 1));
}

#[test]
fn shared_prefixes_cannot_multiply_the_keys() {
    let first = entry(0, &[b'k'; 4090], &[]);
    let others = joined(20_000, |at| entry(4090, &(at as u32).to_be_bytes(), &[]));
    let refusal = (Unsupported, "lists too many things", 32);
    assert_bundle_unread(&[&first[..], &others].concat(), &[], refusal);
    let refusal = (Unsupported, "one key: the limit is 4096", 1);
    assert_bundle_unread(&[first, entry(4090, b"and more", &[])].concat(), &[], refusal);
}

#[test]
fn an_index_has_limits_on_its_length_shards_and_entries() {
    let folder = Folder::new();
    let long = folder.long_file("ckpt.index", index(1, &[]), 100_000_001);
    assert_unread_at(&long, (Unsupported, "100000001 bytes: the limit is 100000000", 1));
    let shards = folder.file("ckpt.index", index(i32::MAX.into(), &[]));
    assert_unread_at(&shards, (Unsupported, "shards: the limit is 100000", 1));
    let entries = joined(1_000_000, |at| [0, 3, 0, (at >> 16) as u8, (at >> 8) as u8, at as u8]);
    assert_bundle_unread(&entries, &[], (Unsupported, "entries: the limit is 1000000", 100));
}

#[test]
fn a_graph_of_objects_is_counted_before_it_is_decoded() {
    let (listed, shard) = object_graph(&field(1, field(2, [])).repeat(1_000_001));
    assert_bundle_unread(&listed, &shard, (Unsupported, "objects: the limit is 1000000", 5));

    let (folder, value) = (Folder::new(), [number(1, 7), number(5, 100_000_001)].concat());
    folder.long_file(SHARD, [], 100_000_001);
    let long = index(1, &entry(0, b"_CHECKPOINTABLE_OBJECT_GRAPH", &value));
    let refusal = (Unsupported, "objects has 100000001 bytes", 1);
    assert_unread_at(&folder.file("ckpt.index", long), refusal);
}
