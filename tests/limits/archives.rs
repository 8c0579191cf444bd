//! Zip archives, and NumPy's arrays in them.

use crate::craft::{Member, member, words, zip};
use crate::*;
use steadygraph::ErrorKind::*;

fn npy(descr: &str, shape: &str) -> Vec<u8> {
    let text = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': ({shape}), }}");
    [&b"\x93NUMPY\x02\0"[..], &words(&[text.len()]), text.as_bytes()].concat()
}

/// A compressed member with no checksum: `start`, and then `count` times `part`.
pub(crate) fn bomb(name: &str, start: &[u8], part: &[u8], count: usize) -> Member {
    let blocks = |bytes: &[u8]| {
        use std::io::Write;
        let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), Default::default());
        encoder.write_all(bytes).and_then(|()| encoder.flush()).unwrap();
        encoder.get_ref().clone()
    };
    let stored = [blocks(start), blocks(part).repeat(count), vec![3, 0]].concat();
    let length = start.len() + part.len() * count;
    Member { name: name.into(), stored, length, is_deflated: true, crc32: 0 }
}

#[test]
fn a_member_cannot_claim_more_than_it_inflates_to() {
    let header = npy("|u1", "1000000000,");
    let claiming = |stored| {
        let mut lying = member("x.npy", &header, true);
        lying.stored.resize(stored, 0);
        zip(&[Member { length: header.len() + 1_000_000_000, ..lying }])
    };
    assert_unread(claiming(1000), (Corrupt, "the size of `x.npy` is impossible", 1));
    assert_unread(claiming(MIB), (Corrupt, "`x.npy` claims 10000000", 1));

    let zeros = bomb("x.npy", &npy("|u1", &format!("{},", 20 * MIB)), &[0; 1 << 16], 320);
    assert_eq!(read(zip(&[zeros]))["x"].shape(), [20 * MIB]);
}

#[test]
fn members_may_not_share_their_data() {
    let array = [npy("|u1", "1,"), vec![7]].concat();
    let mut archive = zip(&[member("a.npy", &array, false), member("b.npy", &array, false)]);
    assert_eq!(read(&archive).len(), 2);
    let last_start = archive.len() - 22 - "b.npy".len() - 4;
    archive[last_start..][..4].fill(0);
    assert_unread(archive, (Corrupt, "`a.npy` and `b.npy` overlap", 1));
}

#[test]
fn a_directory_cannot_claim_more_members_than_there_is_room_for() {
    use std::io::Write;
    let folder = Folder::new();
    for (start, count, refusal) in [
        (50_000_000u64, 40_000_000, (Corrupt, "cannot hold its 40000000 members", 1)),
        (200_000_000, 2_000_001, (Unsupported, "members: the limit is 2000000", 1)),
    ] {
        let longs = |numbers: &[u64]| joined(numbers.len(), |at| numbers[at].to_le_bytes());
        let (marks, directory) = (words(&[0x2d_002d, 0, 0]), 46 * count);
        let record =
            [b"PK\x06\x06".into(), longs(&[44]), marks, longs(&[count, count, directory, start])];
        let locator = [b"PK\x06\x07\0\0\0\0".into(), longs(&[start]), words(&[1])];
        let end = [&b"PK\x05\x06\0\0\0\0"[..], &[0xff; 12], &[0; 2]].concat();
        let path = folder.long_file("weights", b"PK\x03\x04 and so on", start);
        let mut file = std::fs::File::options().append(true).open(&path).unwrap();
        file.write_all(&[record.concat(), locator.concat(), end].concat()).unwrap();
        assert_unread_at(&path, refusal);
    }
}

#[test]
fn an_archive_in_an_archive_is_no_way_to_inflate_further() {
    let vast = bomb("policy.pth", b"PK", &[0; 1 << 16], 16_000);
    assert_unread(zip(&[vast]), (Unsupported, "the limit is 16 MiB plus 16 times", 1));
    let inner = zip(&[member("a/data.pkl", b"}.", true)]);
    let twice = zip(&[member("policy.pth", &inner, true)]);
    assert_unread(twice, (Unsupported, "its own members are compressed", 1));
}

#[test]
fn an_array_is_held_to_its_header() {
    for is_deflated in [false, true] {
        let with = |header: &[u8]| zip(&[member("x.npy", &[header, &[7]].concat(), is_deflated)]);
        assert_eq!(read(with(&npy("|u1", &"1,".repeat(64))))["x"].shape(), [1; 64]);
        for (header, refusal) in [
            (npy("|u1", &"1,".repeat(100_000)), (Unsupported, "axes: the limit is 64", 2)),
            (npy("|u1", "1000000000000,"), (Corrupt, "reaches beyond its data", 1)),
            (npy("<f8", "4294967296,4294967296,0"), (Corrupt, "reaches beyond its data", 1)),
            (npy("|u1", "-1,"), (Corrupt, "header is malformed", 1)),
            (npy(&"|V".repeat(1000), "1,"), (Corrupt, "header is malformed", 1)),
            (b"\x93NUMPY\x02\0\xff\xff\xff\xff".into(), (Unsupported, "the limit is 1048576", 1)),
            (b"\x93NUMPY\x02\0\xff\xff\x0f\0".into(), (Corrupt, "damaged", 2)),
        ] {
            assert_unread(with(&header), refusal);
        }
    }
    let padded = bomb("x.npy", &npy("|u1", "1,"), &[0; 1 << 16], 16);
    assert_unread(zip(&[padded]), (Corrupt, "1048575 stray bytes", 1));
}

#[test]
fn many_long_headers_cannot_hide_in_a_small_archive() {
    let start = [&b"\x93NUMPY\x02\0"[..], &words(&[MIB]), b"'descr': ["].concat();
    let one = bomb("", &start, &[b' '; 1 << 16], 16);
    let all: Vec<_> =
        (0..30).map(|at| Member { name: format!("{at}.npy"), ..one.clone() }).collect();
    assert_unread(zip(&all), (Unsupported, "lists too many things", 4));
}
