//! Reads a model's file without the data of its large initializers, and says where that lies.

use super::proto::{GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD};
use crate::graph::WeightsFile;
use crate::memory::check_room;
use prost::encoding::{WireType, decode_key, decode_varint};
use std::collections::BTreeMap;
use std::io::{self, BufReader, ErrorKind::InvalidData, Read, Seek};
use std::ops::Range;

/// Smaller data is read along with what surrounds it.
const MIN_SKIPPED_BYTES: u64 = 4096;
/// The field that leads on towards a weight's bytes, at each depth.
const PATH: [u8; 3] = [GRAPH_FIELD, INITIALIZER_FIELD, RAW_DATA_FIELD];
const MAX_VARINT_BYTES: usize = 10;

#[derive(Default)]
pub(super) struct Skimmed {
    /// The encoded model, in which some initializers have no data.
    pub(super) bytes: Vec<u8>,
    /// Where in the file their data lies, by their positions among the initializers.
    pub(super) skipped: BTreeMap<usize, Range<u64>>,
}

/// A file that is malformed or unusual is read whole, for the decoder to judge.
pub(super) fn skim(file: &WeightsFile) -> io::Result<Skimmed> {
    skim_stream(&file.file, file.length())
}

pub(super) fn skim_stream(stream: impl Read + Seek, length: u64) -> io::Result<Skimmed> {
    let reader = BufReader::new(stream);
    let mut skimmer =
        Skimmer { reader, length, position: 0, initializers: 0, out: Skimmed::default() };
    match skimmer.message(0, length) {
        Err(cause) if cause.kind() == InvalidData => {
            (skimmer.out, skimmer.position) = (Skimmed::default(), 0);
            skimmer.reader.rewind()?;
            skimmer.copy(length, length)?;
        }
        outcome => outcome?,
    }
    Ok(skimmer.out)
}

struct Skimmer<R> {
    reader: BufReader<R>,
    length: u64,
    position: u64,
    /// How many have ended so far.
    initializers: usize,
    out: Skimmed,
}

impl<R: Read + Seek> Skimmer<R> {
    fn message(&mut self, depth: usize, end: u64) -> io::Result<()> {
        while self.position < end {
            let field_start = self.out.bytes.len();
            let (tag, wire_type) = decode_key(&mut self.varint(end)?).map_err(|_| InvalidData)?;
            let length_start = self.out.bytes.len();
            let length = match wire_type {
                WireType::Varint => self.varint(end).map(|_| 0)?,
                WireType::SixtyFourBit => 8,
                WireType::ThirtyTwoBit => 4,
                WireType::LengthDelimited => {
                    decode_varint(&mut self.varint(end)?).map_err(|_| InvalidData)?
                }
                WireType::StartGroup | WireType::EndGroup => return Err(InvalidData.into()),
            };
            let field_end = self.end_of(length, end)?;
            if wire_type != WireType::LengthDelimited || tag != u32::from(PATH[depth]) {
                self.copy(length, end)?;
            } else if PATH[depth] != RAW_DATA_FIELD {
                let content_start = self.out.bytes.len();
                self.message(depth + 1, field_end)?;
                let (before, content) = self.out.bytes.split_at_mut(content_start);
                overwrite_varint(&mut before[length_start..], content.len());
                self.initializers += usize::from(PATH[depth] == INITIALIZER_FIELD);
            } else if length < MIN_SKIPPED_BYTES {
                // If a field is repeated, the last one counts.
                self.out.skipped.remove(&self.initializers);
                self.copy(length, end)?;
            } else {
                self.out.bytes.truncate(field_start);
                self.out.skipped.insert(self.initializers, self.position..field_end);
                self.reader.seek_relative(length as i64)?;
                self.position = field_end;
            }
        }
        Ok(())
    }

    /// Copies a varint, and gives its bytes.
    fn varint(&mut self, end: u64) -> io::Result<&[u8]> {
        let start = self.out.bytes.len();
        for at in start..start + MAX_VARINT_BYTES {
            self.copy(1, end)?;
            if self.out.bytes[at] < 0x80 {
                break;
            }
        }
        Ok(&self.out.bytes[start..])
    }

    fn end_of(&self, count: u64, end: u64) -> io::Result<u64> {
        self.position.checked_add(count).filter(|&next| next <= end).ok_or(InvalidData.into())
    }

    fn copy(&mut self, count: u64, end: u64) -> io::Result<()> {
        self.position = self.end_of(count, end)?;
        let bytes = &mut self.out.bytes;
        let (start, needed) = (bytes.len(), bytes.len() + count as usize);
        if needed > bytes.capacity() {
            let more = needed.max(2 * start).min(self.length as usize) - start;
            check_room(more).map_err(io::Error::other)?;
            bytes.try_reserve_exact(more)?;
        }
        bytes.resize(needed, 0);
        self.reader.read_exact(&mut bytes[start..])
    }
}

/// Writes a number that is no larger than the old one in as many bytes, which protobuf allows.
fn overwrite_varint(bytes: &mut [u8], mut value: usize) {
    for byte in bytes {
        *byte = (*byte & 0x80) | (value & 0x7f) as u8;
        value >>= 7;
    }
}
