//! The last header that was parsed, so that a series of checkpoints has it parsed once.
//!
//! Its room is taken once, and a header that does not fit is left out. So the heap stays as it is,
//! whichever files come and in whatever order.

use super::contents::{FileRange, Placement};
use crate::checkpoint::StoredTensor;
use crate::tensor::Extents;
use safetensors::Dtype;
use std::collections::HashSet;

#[derive(Default)]
pub(super) struct HeaderCache {
    kind: Option<HeaderKind>,
    /// The bytes that the tensors were parsed from.
    bytes: Vec<u8>,
    tensors: Vec<Entry>,
    /// The tensors' names and then the format's further texts, end to end.
    texts: String,
    text_ends: Vec<usize>,
}

/// A header's format, and what else its parser needs to use it again.
#[derive(Clone, Copy)]
pub(super) enum HeaderKind {
    /// The value of the metadata, if any, is cut out of the bytes at this position.
    Safetensors { metadata_at: Option<usize> },
    /// `spent` is what parsing took of the file's budget.
    #[cfg(feature = "formats")]
    Pickle { format: &'static str, main_branch: &'static str, spent: usize },
}

/// What a header says of a tensor. It owns nothing on the heap.
struct Entry {
    dtype: Dtype,
    shape: Extents,
    strides: Option<Extents>,
    offset: u64,
    text_bytes: Option<u64>,
    extent_length: u64,
}

impl HeaderCache {
    /// Has room for about this many tensors, whose names have this many bytes in all.
    pub(super) fn with_room(tensors: usize, name_bytes: usize) -> Self {
        /// Each format takes less than this for a tensor, beside its name.
        const BYTES_PER_TENSOR: usize = 128;
        Self {
            kind: None,
            bytes: Vec::with_capacity(name_bytes + tensors * BYTES_PER_TENSOR),
            tensors: Vec::with_capacity(tensors),
            texts: String::with_capacity(2 * name_bytes),
            // A pickle's tensor has a name, a storage and often a branch.
            text_ends: Vec::with_capacity(3 * tensors),
        }
    }

    pub(super) fn most_bytes(&self) -> usize {
        self.bytes.capacity()
    }

    pub(super) fn most_tensors(&self) -> usize {
        self.tensors.capacity()
    }

    pub(super) fn header(&self) -> Option<(HeaderKind, &[u8])> {
        Some((self.kind?, &self.bytes))
    }

    /// Replaces the header, which `bytes` give in two parts. Tensors that have one name or a type
    /// that cannot be read are not kept.
    pub(super) fn store<'a>(
        &mut self,
        kind: HeaderKind,
        bytes: [&[u8]; 2],
        tensors: &'a [(StoredTensor, Placement)],
        further_texts: impl Iterator<Item = &'a str>,
    ) {
        self.kind = self.fill(bytes, tensors, further_texts).map(|()| kind);
    }

    fn fill<'a>(
        &mut self,
        bytes: [&[u8]; 2],
        tensors: &'a [(StoredTensor, Placement)],
        further_texts: impl Iterator<Item = &'a str>,
    ) -> Option<()> {
        let require = |condition: bool| condition.then_some(());
        require(bytes[0].len() + bytes[1].len() <= self.most_bytes())?;
        require(tensors.len() <= self.most_tensors())?;
        let names = tensors.iter().map(|(stored, _)| stored.name.as_str());
        require(HashSet::<&str>::from_iter(names.clone()).len() == tensors.len())?;

        self.bytes.clear();
        bytes.iter().for_each(|part| self.bytes.extend_from_slice(part));
        self.tensors.clear();
        for (stored, placement) in tensors {
            let (shape, strides) = (stored.shape[..].into(), placement.strides.as_deref());
            let entry = Entry {
                dtype: stored.dtype.in_safetensors()?,
                shape,
                strides: strides.map(Extents::from),
                offset: placement.offset,
                text_bytes: placement.text_bytes,
                extent_length: placement.extent.length,
            };
            require(!entry.shape.spilled() && !placement.is_big_endian)?;
            self.tensors.push(entry);
        }
        self.texts.clear();
        self.text_ends.clear();
        for text in names.chain(further_texts) {
            require(self.texts.len() + text.len() <= self.texts.capacity())?;
            require(self.text_ends.len() < self.text_ends.capacity())?;
            self.texts.push_str(text);
            self.text_ends.push(self.texts.len());
        }
        Some(())
    }

    fn text(&self, index: usize) -> &str {
        let start = index.checked_sub(1).map_or(0, |before| self.text_ends[before]);
        &self.texts[start..self.text_ends[index]]
    }

    /// The tensors, whose names all differ. Of their extents only the lengths are filled in.
    pub(super) fn tensors(&self) -> Vec<(StoredTensor, Placement)> {
        let tensor = |(index, entry): (usize, &Entry)| {
            let extent = FileRange { length: entry.extent_length, ..FileRange::default() };
            let strides = entry.strides.as_ref().map(|strides| strides.to_vec());
            (
                StoredTensor::new(self.text(index).into(), entry.dtype.into(), entry.shape.clone()),
                Placement {
                    offset: entry.offset,
                    text_bytes: entry.text_bytes,
                    strides,
                    ..Placement::of(extent)
                },
            )
        };
        self.tensors.iter().enumerate().map(tensor).collect()
    }

    #[cfg(feature = "formats")]
    pub(super) fn further_texts(&self) -> impl Iterator<Item = &str> {
        (self.tensors.len()..self.text_ends.len()).map(|index| self.text(index))
    }
}
