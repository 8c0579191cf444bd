//! Safetensors headers, and indexes of shards.

use crate::craft::safetensors;
use crate::*;
use steadygraph::ErrorKind::*;

fn one_tensor(name: &str, shape: &str, end: u64) -> Vec<u8> {
    let info = format!(r#"{{"dtype":"U8","shape":[{shape}],"data_offsets":[0,{end}]}}"#);
    safetensors(format!(r#"{{"{name}":{info}}}"#).as_bytes(), &[7])
}

#[test]
fn a_header_cannot_claim_more_than_the_file_has() {
    let claiming = |length: u64| [&length.to_le_bytes()[..], br#"{"w":{}}"#].concat();
    assert_unread(claiming(100_000_000), (Incomplete, "ends in its header", 1));
    for length in [100_000_001, u64::MAX] {
        assert_unread(claiming(length), (Corrupt, "the limit of 100000000 bytes", 1));
    }
    assert_unread(one_tensor("w", "1000000000000", 1), (Corrupt, "its offsets are 0 and 1", 1));
    assert_unread(one_tensor("w", "1000000000000", 1e12 as u64), (Incomplete, "ends in `w`", 1));
    assert_unread(one_tensor("w", "4294967296,4294967296", 0), (Corrupt, "its offsets", 1));
}

#[test]
fn a_header_has_limits_on_names_axes_and_counts() {
    let axes = |count| vec!["1"; count].join(",");
    assert_eq!(read(one_tensor(&"w".repeat(4096), &axes(64), 1)).len(), 1);
    assert_unread(one_tensor(&"w".repeat(4097), "1", 1), (Unsupported, "limit is 4096 bytes", 1));
    assert_unread(one_tensor("w", &axes(65), 1), (Unsupported, "axes: the limit is 64", 1));

    let tensors = format!("{{{}", r#""":["U8",[],[0,0]],"#.repeat(1_000_001));
    let refusal = (Unsupported, "tensors: the limit is 1000000", 100);
    assert_unread(safetensors(tensors.as_bytes(), &[]), refusal);
    let notes = format!(r#"{{"__metadata__":{{{}"#, r#""":"","#.repeat(2_000_001));
    let refusal = (Unsupported, "metadata: the limit is 2000000", 16);
    assert_unread(safetensors(notes.as_bytes(), &[]), refusal);
}

#[test]
fn nesting_in_json_does_not_overflow_the_stack() {
    let nested = "[".repeat(5000) + &"]".repeat(5000);
    assert_unread(format!(r#"{{"weight_map":{nested}}}"#), (Corrupt, "recursion limit", 1));
    let header = format!(r#"{{"w":{{"other":{}}}}}"#, "[".repeat(1_000_000));
    assert_unread(safetensors(header.as_bytes(), &[]), (Corrupt, "header is malformed", 4));
}

#[test]
fn an_index_is_measured_before_it_is_parsed() {
    let folder = Folder::new();
    let long = folder.long_file("index.json", r#"{"weight_map":"#, 100_000_001);
    assert_unread_at(&long, (Unsupported, "100000001 bytes: the limit is 100000000", 1));
    let listing = |item: &str, count| format!(r#"{{"metadata":[{}0]}}"#, item.repeat(count));
    assert_unread(listing("0,", 2_000_000), (Unsupported, "JSON: the limit is 2000000", 10));
    assert_unread(listing(r#"{"":0},"#, 500_000), (Unsupported, "JSON: the limit is 10000", 10));
    assert_unread(listing(r#""\"[{","#, 20_000), (Corrupt, "no `weight_map`", 4));

    let map = |count, item: fn(usize) -> String| {
        [&br#"{"weight_map":{"#[..], &joined(count, item), br#""":"s"}}"#].concat()
    };
    let shards = map(100_000, |at| format!(r#""{at}":"{at}","#));
    assert_unread(shards, (Unsupported, "shards: the limit is 100000", 64));
    let tensors = map(1_000_000, |at| format!(r#""{at:06}":"","#));
    assert_unread(tensors, (Unsupported, "tensors: the limit is 1000000", 160));
}

#[test]
fn a_shard_is_parsed_once_however_it_is_spelled() {
    const COUNT: usize = 900;
    let (folder, tensor) = (Folder::new(), r#"{"dtype":"U8","shape":[0],"data_offsets":[0,0]}"#);
    let list = |item: &dyn Fn(usize) -> String| (0..COUNT).map(item).collect::<Vec<_>>().join(",");
    let (tensors, ties) =
        (list(&|at| format!(r#""{at}":{tensor}"#)), list(&|at| format!(r#""tie{at}":"{at}""#)));
    let header = format!(r#"{{"__metadata__":{{{ties}}},{tensors}}}"#);
    folder.file("shard", safetensors(header.as_bytes(), &[]));
    let map = list(&|at| format!(r#""{at}":"{}shard""#, "./".repeat(at)));
    let index = folder.file("index.json", format!(r#"{{"weight_map":{{{map}}}}}"#));
    let (tensors, peak) = heap::with_peak(|| common::read(index));
    assert!(tensors.len() == COUNT && peak < 8 * MIB, "{peak}");
}
