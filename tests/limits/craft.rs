//! Writers of each format that write whatever they are told. The fuzz targets use these too.

use std::io::Write;

/// A member of a zip archive, with what the directory says about it.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) name: String,
    pub(crate) stored: Vec<u8>,
    pub(crate) length: usize,
    pub(crate) is_deflated: bool,
    pub(crate) crc32: u32,
}

pub(crate) fn member(name: &str, bytes: &[u8], is_deflated: bool) -> Member {
    let mut stored = bytes.to_vec();
    if is_deflated {
        let mut encoder =
            flate2::write::DeflateEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        stored = encoder.finish().unwrap();
    }
    let (length, crc32) = (bytes.len(), crc32fast::hash(bytes));
    Member { name: name.into(), stored, length, is_deflated, crc32 }
}

pub(crate) fn words(numbers: &[usize]) -> Vec<u8> {
    numbers.iter().flat_map(|&number| (number as u32).to_le_bytes()).collect()
}

pub(crate) fn zip(members: &[Member]) -> Vec<u8> {
    let (mut file, mut directory) = (Vec::new(), Vec::new());
    for Member { name, stored, length, is_deflated, crc32 } in members {
        let head = [20, 0, 0, 0, 8 * u8::from(*is_deflated), 0, 0, 0, 33, 0];
        let sizes = words(&[*crc32 as usize, stored.len(), *length, name.len()]);
        let (name, start) = (name.as_bytes(), words(&[file.len()]));
        directory.extend([b"PK\x01\x02\x14\0", &head[..], &sizes, &[0; 10], &start, name].concat());
        file.extend([b"PK\x03\x04", &head[..], &sizes, name, stored].concat());
    }
    let end = words(&[0, members.len() * 0x10001, directory.len(), file.len()]);
    [&file, &directory, &b"PK\x05\x06"[..], &end, &[0; 2]].concat()
}

pub(crate) fn safetensors(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&header.len().to_le_bytes(), header, data].concat()
}

pub(crate) fn varint(number: u64) -> Vec<u8> {
    match number {
        0..0x80 => vec![number as u8],
        _ => [vec![number as u8 | 0x80], varint(number >> 7)].concat(),
    }
}

/// A protobuf field with a number.
pub(crate) fn number(tag: u64, value: i64) -> Vec<u8> {
    [varint(tag << 3), varint(value as u64)].concat()
}

/// A protobuf field with a text or a message.
pub(crate) fn field(tag: u64, content: impl AsRef<[u8]>) -> Vec<u8> {
    let content = content.as_ref();
    [&varint(tag << 3 | 2), &varint(content.len() as u64), content].concat()
}

pub(crate) mod tensorflow {
    use super::{number, varint};

    pub(crate) fn masked_sum(bytes: &[u8]) -> [u8; 4] {
        crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
    }

    /// An entry of a table, whose key is `shared` bytes of the one before and then `added`.
    pub(crate) fn entry(shared: usize, added: &[u8], value: &[u8]) -> Vec<u8> {
        let lengths = [shared, added.len(), value.len()].map(|length| varint(length as u64));
        [&lengths.concat(), added, value].concat()
    }

    /// An index with a header and then these entries.
    pub(crate) fn index(shards: i64, entries: &[u8]) -> Vec<u8> {
        let mut file = Vec::new();
        let mut append = |entries: &[u8]| {
            // No restarts, and no compression.
            let block = [entries, &[0; 5]].concat();
            let handle = [file.len(), block.len() - 1].map(|number| varint(number as u64));
            file.extend([&block[..], &masked_sum(&block)].concat());
            handle.concat()
        };
        let data = append(&[&entry(0, b"", &number(1, shards)), entries].concat());
        let mut footer = [vec![0, 0], append(&entry(0, b"", &data))].concat();
        footer.resize(40, 0);
        [file, footer, 0xdb47_7524_8b80_fb57_u64.to_le_bytes().into()].concat()
    }

    /// The entry of a graph of objects, and the shard that starts with it.
    pub(crate) fn object_graph(graph: &[u8]) -> (Vec<u8>, Vec<u8>) {
        let text = [&[0; 4], graph].concat();
        let sum = masked_sum(&[&(graph.len() as u32).to_le_bytes(), &text[..]].concat());
        let shard = [varint(graph.len() as u64), text].concat();
        let value = [number(1, 7), number(5, shard.len() as i64), vec![6 << 3 | 5], sum.into()];
        (entry(0, b"_CHECKPOINTABLE_OBJECT_GRAPH", &value.concat()), shard)
    }
}

/// But for `model`, each gives a field, and a message is its fields joined.
pub(crate) mod onnx {
    use super::{field, number};

    pub(crate) const FLOAT: i64 = 1;
    pub(crate) const INT64: i64 = 7;

    pub(crate) fn model(opset: i64, graph: &[u8]) -> Vec<u8> {
        [number(1, 10), field(7, graph), field(8, number(2, opset))].concat()
    }

    pub(crate) fn node(
        op: &str,
        inputs: &[impl AsRef<[u8]>],
        outputs: &[impl AsRef<[u8]>],
        attributes: &[u8],
    ) -> Vec<u8> {
        let inputs = inputs.iter().map(|name| field(1, name));
        let names: Vec<_> = inputs.chain(outputs.iter().map(|name| field(2, name))).collect();
        field(1, [&names.concat(), &field(4, op), attributes].concat())
    }

    pub(crate) fn attribute(name: &str, value: &[u8]) -> Vec<u8> {
        field(5, [&field(1, name), value].concat())
    }

    /// `data` is the fields that hold it or say where it is.
    pub(crate) fn initializer(name: &str, dtype: i64, dims: &[i64], data: &[u8]) -> Vec<u8> {
        field(5, [&numbers(1, dims), &number(2, dtype), &field(8, name), data].concat())
    }

    pub(crate) fn numbers(tag: u64, values: &[i64]) -> Vec<u8> {
        values.iter().flat_map(|&value| number(tag, value)).collect()
    }

    /// A length that is no number is a name.
    pub(crate) fn input(name: &str, dtype: i64, dims: &[impl AsRef<str>]) -> Vec<u8> {
        let dim =
            |dim: &str| dim.parse().map_or_else(|_| field(2, dim), |length| number(1, length));
        let shape: Vec<u8> = dims.iter().flat_map(|one| field(1, dim(one.as_ref()))).collect();
        let tensor = [number(1, dtype), field(2, shape)].concat();
        field(11, [field(1, name), field(2, field(1, tensor))].concat())
    }

    pub(crate) fn output(name: &str) -> Vec<u8> {
        field(12, field(1, name))
    }
}

/// A delta whose header has the right length and checksum.
pub(crate) fn delta(header: &[u8], data: &[u8]) -> Vec<u8> {
    let (length, sum) = (header.len() as u64, crc32fast::hash(header));
    [b"\x89SGDELTA", &length.to_le_bytes()[..], &sum.to_le_bytes(), header, data].concat()
}
