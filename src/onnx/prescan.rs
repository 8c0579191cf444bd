//! A scan of a file's protobuf that allocates nothing, and checks that decoding it is safe. Two
//! bytes can stand for a message that takes hundreds in memory.

use super::proto;
use crate::error::{Error, Result, ensure, error};
use crate::memory::check_room;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

const MAX_NODES: usize = 1_000_000;
/// A subgraph takes three of the hundred levels that the decoder allows.
const MAX_DEPTH: usize = 30;
const MAX_NAME_BYTES: usize = 1 << 16;
/// The messages of any file may take this much once decoded, their texts and weights aside.
const BASE_BYTES: usize = 16 << 20;
const BYTES_PER_FILE_BYTE: usize = 64;
const MAX_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Graph,
    Node,
    Attribute,
    Tensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// Any message that contains no list and no other message.
    Flat,
}

enum Field {
    /// A nested message, with the bytes that it adds to a repeated field.
    Message(Message, usize),
    Name,
    Text,
    /// Dimensions, axes and the like.
    Integers,
    /// Varints of this width.
    Weights(usize),
    Other,
}

/// Classifies the names, and the fields of [`proto`] that take more memory than their encoded
/// bytes.
fn field(message: Message, tag: u32) -> Field {
    use Message::*;
    match (message, tag) {
        (Model, 7) | (Attribute, 6) => Field::Message(Graph, 0),
        (Model, 8) => Field::Message(Flat, size_of::<proto::OperatorSet>()),
        (Model, 14) | (Graph, 16) | (Node, 9) | (Tensor, 13) | (ValueInfo, 4) => {
            Field::Message(Flat, size_of::<proto::Property>())
        }
        (Graph, 1) => Field::Message(Node, size_of::<proto::Node>()),
        (Graph, 5) => Field::Message(Tensor, size_of::<proto::Tensor>()),
        (Graph, 11..=13) => Field::Message(ValueInfo, size_of::<proto::ValueInfo>()),
        (Node, 5) => Field::Message(Attribute, size_of::<proto::Attribute>()),
        (Attribute, 5) => Field::Message(Tensor, 0),
        (ValueInfo, 2) => Field::Message(Type, 0),
        (Type, 1) => Field::Message(TensorType, 0),
        (TensorType, 2) => Field::Message(Shape, 0),
        (Shape, 1) => Field::Message(Flat, size_of::<proto::Dimension>()),
        (Node, 1..=4 | 7) | (Attribute | ValueInfo, 1) | (Tensor, 8) => Field::Name,
        (Attribute, 9) => Field::Text,
        (Attribute, 8) | (Tensor, 1) => Field::Integers,
        (Tensor, 5) => Field::Weights(size_of::<i32>()),
        (Tensor, 7) => Field::Weights(size_of::<i64>()),
        _ => Field::Other,
    }
}

#[derive(Default)]
struct DecodedSize {
    nodes: usize,
    depth: usize,
    listed_bytes: usize,
    weight_bytes: usize,
}

/// `absent_bytes` have been left out of the file.
pub(super) fn check(file: &[u8], absent_bytes: usize) -> Result<()> {
    let mut size = DecodedSize::default();
    size.add(Message::Model, file)?;
    super::budget::check_count(size.nodes, MAX_NODES, "nodes")?;
    let limit = (BASE_BYTES + BYTES_PER_FILE_BYTE * (file.len() + absent_bytes)).min(MAX_BYTES);
    ensure!(
        size.listed_bytes <= limit,
        Unsupported,
        "it lists too many things: the limit for a file of its size is {} MiB of them",
        limit >> 20
    );
    check_room(size.listed_bytes + size.weight_bytes)
}

impl DecodedSize {
    fn add(&mut self, message: Message, mut bytes: &[u8]) -> Result<()> {
        let level = usize::from(message == Message::Graph);
        ensure!(
            self.depth + level <= 1 + MAX_DEPTH,
            Unsupported,
            "its subgraphs are too deep: the limit is {MAX_DEPTH} levels"
        );
        self.depth += level;
        self.nodes += usize::from(message == Message::Node);
        while !bytes.is_empty() {
            let (tag, wire_type) = decode_key(&mut bytes).map_err(malformed)?;
            let content = content(tag, wire_type, &mut bytes)?;
            let varints = || content.iter().filter(|&&byte| byte < 0x80).count();
            match field(message, tag) {
                Field::Message(inner, size) if wire_type == WireType::LengthDelimited => {
                    self.listed_bytes += size;
                    self.add(inner, content)?;
                }
                Field::Name => {
                    ensure!(
                        content.len() <= MAX_NAME_BYTES,
                        Unsupported,
                        "a name in it is too long: the limit is {MAX_NAME_BYTES} bytes"
                    );
                    self.listed_bytes += size_of::<String>();
                }
                Field::Text => self.listed_bytes += size_of::<String>(),
                Field::Integers => self.listed_bytes += varints() * size_of::<i64>(),
                Field::Weights(width) => self.weight_bytes += varints() * width,
                Field::Message(..) | Field::Other => {}
            }
        }
        self.depth -= level;
        Ok(())
    }
}

/// Takes a field's bytes, without any length, off the front of the rest.
fn content<'a>(tag: u32, wire_type: WireType, rest: &mut &'a [u8]) -> Result<&'a [u8]> {
    if wire_type == WireType::LengthDelimited {
        let length = decode_varint(rest).map_err(malformed)?;
        return rest.split_off(..length as usize).ok_or_else(|| malformed("a field ends early"));
    }
    let before = *rest;
    skip_field(wire_type, tag, rest, DecodeContext::default()).map_err(malformed)?;
    Ok(&before[..before.len() - rest.len()])
}

pub(super) fn malformed(cause: impl std::fmt::Display) -> Error {
    error!(InvalidGraph, "it is not an ONNX model, or is truncated ({cause})")
}
