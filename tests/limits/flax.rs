//! Flax's MessagePack.

use crate::*;
use steadygraph::ErrorKind::*;

fn text(text: &str) -> Vec<u8> {
    [&b"\xda"[..], &(text.len() as u16).to_be_bytes(), text.as_bytes()].concat()
}

fn array(shape: &[u32], data: &[u8]) -> Vec<u8> {
    let axes = joined(shape.len(), |at| [&[0xce][..], &shape[at].to_be_bytes()].concat());
    let (rank, length) = (shape.len() as u8, data.len() as u8);
    let body = [&[0x93, 0xdc, 0, rank][..], &axes, &text("uint8"), &[0xc4, length], data].concat();
    [&[0xc8][..], &(body.len() as u16).to_be_bytes(), &[1], &body].concat()
}

/// A map with one key.
fn file(value: &[&[u8]]) -> Vec<u8> {
    [&b"\x81\xa6params"[..], &value.concat()].concat()
}

#[test]
fn a_length_in_messagepack_reserves_nothing() {
    for marker in [0xc6, 0xc9, 0xdb, 0xdd, 0xdf] {
        assert_unread(file(&[&[marker], &[0xff; 4], &[2]]), (Incomplete, "ends early", 1));
    }
    for shape in [&[u32::MAX; 3][..], &[1 << 30], &[1]] {
        assert_unread(file(&[&array(shape, &[1, 2])]), (Corrupt, "malformed at `params`", 1));
    }
    assert_unread(file(&[&array(&[1], &[1]), &[0]]), (Corrupt, "1 stray bytes", 1));
    assert_unread(file(&[&text("no array")]), (Unsupported, "no arrays", 1));
}

#[test]
fn messagepack_has_limits_on_depth_names_and_axes() {
    let one = array(&[1; 64], &[7]);
    assert_eq!(read(file(&[&[0x91; 63], &one])).len(), 1);
    assert_unread(file(&[&[0x91; 100_000], &one]), (Unsupported, "the limit is 64 levels", 1));
    assert_unread(
        file(&[&array(&[1; 65], &[7])]),
        (Unsupported, "axes in an array: the limit is 64", 1),
    );
    for length in [4096, 4097] {
        let named = file(&[&[0x81], &text(&"k".repeat(length)), &one]);
        assert_unread(named, (Unsupported, "the limit is 4096", 1));
    }
}

#[test]
fn one_long_key_cannot_multiply_into_many_names() {
    let many = [&b"\xdc\xff\xff"[..], &array(&[], &[7]).repeat(0xffff)].concat();
    let named = file(&[&[0x81], &text(&"k".repeat(4000)), &many]);
    assert_unread(named, (Unsupported, "lists too many things", 128));
}

#[test]
fn messagepack_has_at_most_twenty_million_values() {
    let path = Folder::new();
    let path = path.long_file("weights", file(&[b"\xdd\xff\xff\xff\xff"]), 21_000_000);
    assert_unread_at(&path, (Unsupported, "values: the limit is 20000000", 1));
}

#[test]
fn chunks_must_fill_their_array_in_order() {
    let chunked = |length: u8, keys: [&str; 2]| {
        let head = [&[0x83][..], &text("__msgpack_chunked_array__"), &[0xc3]].concat();
        let shape = [&text("shape")[..], &[0x81], &text("0"), &[length]].concat();
        let chunks = joined(2, |at| [text(keys[at]), array(&[2], &[at as u8; 2])].concat());
        file(&[&head, &shape, &text("chunks"), &[0x82], &chunks])
    };
    assert_eq!(read(chunked(4, ["0", "1"]))["params"].as_slice::<u8>().unwrap(), [0, 0, 1, 1]);
    for wrong in [chunked(3, ["0", "1"]), chunked(5, ["0", "1"]), chunked(4, ["1", "0"])] {
        assert_unread(wrong, (Corrupt, "malformed at `params`", 1));
    }
}
