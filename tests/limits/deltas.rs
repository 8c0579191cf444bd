use crate::common::{assert_refused, filled, holder};
use crate::{Folder, assert_unread, assert_unread_at, craft};
use serde_json::{Value, json};
use steadygraph::ErrorKind::{Corrupt, Incomplete, Unsupported};
use steadygraph::{Options, Publisher};

fn delta(tensors: Value, data: &[u8]) -> Vec<u8> {
    let header = json!({
        "version": 1, "generation": 1, "step": 2, "base_step": 1, "series": 7, "sequence": 1,
        "tensors": tensors,
    });
    craft::delta(header.to_string().as_bytes(), data)
}

fn tensor(name: &str, shape: Value, changes: u64) -> Value {
    let changes = json!({"count": changes, "crc32": 0, "base_crc32": 0});
    json!({"name": name, "dtype": "F32", "shape": shape, "crc32": 0, "changes": changes})
}

#[test]
fn a_header_that_lies_or_passes_a_limit_is_refused_in_little_memory() {
    let (huge, plain) = (1u64 << 40, tensor("w", json!([4]), 0));
    let mut exotic = plain.clone();
    exotic["dtype"] = "F8_E4M3".into();
    let cases = [
        (json!([tensor("w", json!([huge]), 0)]), Incomplete, "its base"),
        (json!([tensor("w", json!([huge]), huge)]), Incomplete, "it ends in `w`"),
        (json!([tensor("w", json!([huge, huge]), 0)]), Corrupt, "too large"),
        (json!([tensor("w", json!([4]), u64::MAX)]), Corrupt, "more changes than elements"),
        (json!([tensor("w", json!(vec![1; 65]), 0)]), Unsupported, "too many axes"),
        (json!([tensor(&"w".repeat(5000), json!([]), 0)]), Unsupported, "too long"),
        (json!([plain, plain]), Corrupt, "go by the name `w`"),
        (json!([exotic]), Unsupported, "f8_e4m3"),
        (json!(7), Corrupt, "malformed"),
    ];
    for (tensors, kind, words) in cases {
        assert_unread(delta(tensors, &[]), (kind, words, 1));
    }
    assert_unread(delta(json!([plain]), &[0]), (Corrupt, "1 stray bytes", 1));
    let later = craft::delta(br#"{"version": 2, "tensors": "elsewhere"}"#, &[]);
    assert_unread(later, (Unsupported, "version 2 of the delta format", 1));

    let (folder, length) = (Folder::new(), 100_000_001u64);
    let start = [&b"\x89SGDELTA"[..], &length.to_le_bytes()].concat();
    assert_unread_at(
        &folder.long_file("long", start, 2 * length),
        (Unsupported, "the limit is", 1),
    );
}

#[test]
fn a_change_beyond_its_tensor_is_refused_with_right_checksums_too() {
    let (folder, weights) = (Folder::new(), [("w".into(), filled(0.0, &[4]))].into());
    let mut publisher = Publisher::new(&folder.0).unwrap();
    let (base, model) =
        (publisher.publish(&weights, 1).unwrap(), holder(&weights, Options::default()));
    model.restore(base).unwrap();
    let (record, zeros) = ([4, 0, 0, 0, 0x80, 0x3f], crc32fast::hash(&[0; 16]));
    let mut entry = tensor("w", json!([4]), 1);
    entry["changes"] = json!({"count": 1, "crc32": crc32fast::hash(&record), "base_crc32": zeros});
    let header = json!({
        "version": 1, "generation": publisher.generation(), "step": 2, "base_step": 1,
        "series": 7, "sequence": 1, "tensors": [entry],
    });
    let path = folder.file("beyond", craft::delta(header.to_string().as_bytes(), &record));
    assert_refused(model.restore(&path), Corrupt, &["`w` has a change beyond its end"]);
    assert_unread_at(&path, (Corrupt, "`w`", 1));
}
