//! The pickles of PyTorch's files.

use crate::archives::bomb;
use crate::craft::{member, words, zip};
use crate::*;
use steadygraph::ErrorKind::*;

const LISTS_TOO_MUCH: &str = "lists too many things: the limit for a file of its size is";
const VISITS_TOO_MUCH: &str = "the limit is 8 items for each opcode";

/// With one storage of a MiB.
fn torch(parts: &[&[u8]]) -> Vec<u8> {
    zip(&[member("a/data.pkl", &parts.concat(), false), bomb("a/data/0", &[], &[1; 1 << 16], 16)])
}

fn tensor(offset: usize, shape: &[usize], strides: &[usize]) -> Vec<u8> {
    let number = |number| [&b"J"[..], &words(&[number])].concat();
    let tuple =
        |all: &[usize]| [&b"("[..], &joined(all.len(), |at| number(all[at])), b"t"].concat();
    let head = b"ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nByteStorage\nU\x010tQ";
    [&head[..], &number(offset), &tuple(shape), &tuple(strides), b"\x89}tR"].concat()
}

fn text(length: usize) -> Vec<u8> {
    [&b"X"[..], &words(&[length]), &vec![b'k'; length]].concat()
}

#[test]
fn a_length_in_a_pickle_reserves_nothing() {
    for opcode in [&b"X"[..], b"T", b"B", b"\x8b", b"\x8d\xff\xff\xff\xff", b"\x8e\0\0\0\0"] {
        assert_unread(torch(&[opcode, b"\xff\xff\xff\x7f."]), (Corrupt, "pickle is malformed", 1));
    }
    assert_unread(torch(&[b"}r\xff\xff\xff\xff."]), (Unsupported, "no tensors", 1));
}

#[test]
fn a_compressed_pickle_cannot_fill_the_memory() {
    let repeating = |part: &[u8], count| {
        zip(&[bomb("a/data.pkl", b"]", &part.repeat((1 << 16) / part.len()), count)])
    };
    for part in [&b"]"[..], b"2", b"(", b"\x94", b"\x85", b"22R"] {
        assert_unread(repeating(part, 16), (Unsupported, LISTS_TOO_MUCH, 32));
    }
    assert_unread(repeating(&text(4096), 400), (Unsupported, LISTS_TOO_MUCH, 32));
}

#[test]
fn a_pickle_has_at_most_twenty_million_opcodes() {
    let pickle = member("a/data.pkl", &b"N0".repeat(10_000_001), false);
    assert_unread(zip(&[pickle]), (Unsupported, "opcodes: the limit is 20000000", 1));
}

#[test]
fn references_cannot_multiply_tensors_or_their_names() {
    let one = tensor(0, &[1], &[1]);
    let many = torch(&[b"(", &one, &b"2".repeat(100_000), b"l."]);
    assert_unread(many, (Unsupported, LISTS_TOO_MUCH, 48));
    let long_names = torch(&[b"}", &text(4000), b"(", &one, &b"2".repeat(50_000), b"ls."]);
    assert_unread(long_names, (Unsupported, LISTS_TOO_MUCH, 32));
    let branches = [&one[..], &b"\x85".repeat(40), &b"2".repeat(200)].concat();
    let padding = b"N0".repeat(1000);
    let branches = torch(&[&padding, b"}", &text(4000), b"(", &branches, b"ls."]);
    assert_unread(branches, (Unsupported, LISTS_TOO_MUCH, 40));
}

#[test]
fn references_cannot_multiply_the_walk() {
    let doubled = [&b"]"[..], &b"2\x86".repeat(60)].concat();
    let items = [&b"}("[..], &b"N".repeat(20_000), b"u"].concat();
    let object = [&b"NNR"[..], &items, b"b"].concat();
    let long_key = [&b"}"[..], &text(4096), b"]s"].concat();
    for repeated in [doubled, items, object, long_key] {
        let pickle = torch(&[b"(", &repeated, &b"2".repeat(10_000), b"l."]);
        assert_unread(pickle, (Unsupported, VISITS_TOO_MUCH, 2));
    }
}

#[test]
fn depth_names_and_axes_have_limits() {
    let one = tensor(0, &[1; 64], &[1; 64]);
    assert_eq!(read(torch(&[&one, &[0x85; 64], b"."])).len(), 1);
    assert_unread(torch(&[&one, &[0x85; 65], b"."]), (Unsupported, "the limit is 64 levels", 1));
    let named = torch(&[b"}", &text(4096), &one, b"\x85s."]);
    assert_unread(named, (Unsupported, "the limit is 4096 bytes", 1));
    let wide = torch(&[&tensor(0, &[1; 65], &[1; 65]), b"."]);
    assert_unread(wide, (Unsupported, "axes: the limit is 64", 1));
}

#[test]
fn views_cannot_multiply_their_storage() {
    let views =
        |count, view: &dyn Fn(usize) -> Vec<u8>| torch(&[b"(", &joined(count, view), b"l."]);
    let refusal = (Unsupported, "the limit of 64 MiB plus 256 times", 2);
    assert_unread(views(1, &|_| tensor(0, &[1 << 29], &[0])), refusal);
    assert_unread(views(200, &|at| tensor(at, &[1 << 25], &[0])), refusal);
    assert_unread(views(200, &|at| tensor(at, &[MIB - 200], &[1])), refusal);
    assert_unread(views(200, &|at| tensor(at, &[2], &[MIB - 200])), refusal);
    assert_unread(views(1, &|_| tensor(0, &[1 << 29], &[1])), (Corrupt, "beyond its data", 1));
}

#[test]
fn many_views_of_a_compressed_storage_are_read() {
    const COUNT: usize = 20_000;
    let bytes: Vec<u8> = (0..COUNT).map(|at| at as u8).collect();
    let pickle = [&b"("[..], &joined(COUNT, |at| tensor(at, &[1], &[1])), b"l."].concat();
    let got = read(zip(&[member("a/data.pkl", &pickle, false), member("a/data/0", &bytes, true)]));
    assert!((0..COUNT).all(|at| got[&at.to_string()].as_slice::<u8>().unwrap() == [at as u8]));
}

/// An array of bytes as protocol 3 writes it, but with any recipe for its data.
fn array(length: usize, data: &[u8]) -> Vec<u8> {
    let head = b"cnumpy.core.multiarray\n_reconstruct\n)R(K\x01J";
    let dtype = b"\x85cnumpy\ndtype\nU\x02u1\x85R(K\x03U\x01|tb\x89";
    [&head[..], &words(&[length]), dtype, data, b"tb"].concat()
}

fn plain(parts: &[&[u8]]) -> Vec<u8> {
    [&b"\x80\x03"[..], &parts.concat(), b"."].concat()
}

#[test]
fn a_pickled_array_must_hold_all_that_it_claims() {
    let encoded = |text: &str| {
        let (call, length) = (b"c_codecs\nencode\nX", words(&[text.len()]));
        [&call[..], &length, text.as_bytes(), b"U\x06latin1\x86R"].concat()
    };
    let got = read(plain(&[&array(2, &encoded("aÿ"))]));
    assert_eq!(got["tensor"].as_slice::<u8>().unwrap(), [97, 255]);
    let wrong = [b"C\x01a".to_vec(), encoded("ÿ"), encoded("abc"), encoded("aĀ"), b"N".to_vec()];
    for data in wrong {
        assert_unread(plain(&[&array(2, &data)]), (Corrupt, "does not fit its shape", 1));
    }
    assert_unread(plain(&[&array(1 << 30, b"C\x01a")]), (Corrupt, "does not fit its shape", 1));
    assert_unread(
        plain(&[&array(1, b"\x8e\xff\xff\xff\xff\xff\xff\xff\xff")]),
        (Incomplete, "ends early", 1),
    );
    assert_unread(plain(&[&array(1, b"\x97")]), (Unsupported, "buffer_callback", 1));
}

#[test]
fn references_cannot_multiply_an_array() {
    let one = array(1 << 16, &[&b"B"[..], &words(&[1 << 16]), &[1; 1 << 16]].concat());
    let path = Folder::new();
    let path = path.file("weights", plain(&[b"(", &one, &b"2".repeat(2000), b"l"]));
    assert_unread_at(&path, (Unsupported, "the limit of 64 MiB plus 256 times", 2));
}

#[test]
fn the_storages_of_an_old_file_must_be_there() {
    let old = |keys: &[u8], count: u64| {
        let head = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.M\xe9\x03.}.";
        [&head[..], &tensor(0, &[2], &[1]), b".(", keys, b"l.", &count.to_le_bytes(), b"ab"]
            .concat()
    };
    assert_eq!(read(old(b"U\x010", 2))["tensor"].as_slice::<u8>().unwrap(), b"ab");
    assert_unread(old(b"U\x010", u64::MAX), (Incomplete, "ends early", 1));
    assert_unread(old(b"U\x010", 1), (Corrupt, "beyond its data", 1));
    assert_unread(old(b"", 2), (Corrupt, "its storage is missing", 1));
    for keys in [&b"U\x011"[..], b"U\x0102"] {
        assert_unread(old(keys, 2), (Corrupt, "list of storages is malformed", 1));
    }
}
