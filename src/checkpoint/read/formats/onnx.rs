//! An ONNX file as a checkpoint. Its tensors are its variables, and binding compares its graph.

use super::limits::{CatalogBudget, MOST_SHARDS, MOST_TENSORS, check_count};
use super::section::{Section, read_failure};
use super::sharded::inside_folder;
use crate::checkpoint::read::catalog::FileGraph;
use crate::checkpoint::read::contents::{Contents, FileRange, Placement};
use crate::checkpoint::read::window::Files;
use crate::checkpoint::store::timeline::SAVE_GAP;
use crate::checkpoint::{StoredTensor, StoredType};
use crate::error::{Result, ensure};
use crate::onnx::revision::{Outline, Place, Revision, Storage};
use std::collections::HashMap;
use std::path::PathBuf;

/// Tied weights may share their external data, so a file may be read this many times over.
const MOST_READS: u64 = 16;
const FOR_ANY_FILE: u64 = 16 << 20;
/// Stands for the file of the decoded tensors, until that is complete.
const DECODED: usize = usize::MAX;

struct Data<'a, 'b> {
    files: &'a mut Files<'b>,
    external: HashMap<PathBuf, usize>,
    /// The small variables, and those that are stored as lists of numbers.
    decoded: Vec<u8>,
    /// The bytes that further tensors may have.
    room: u64,
}

pub(super) fn parse(files: &mut Files<'_>) -> Result<Contents> {
    let length = files.length(0);
    ensure!(
        length <= i32::MAX as u64,
        Unsupported,
        "it has {length} bytes: the limit of an ONNX file is 2 GiB"
    );
    let outline = Outline::read(Section::whole(files, 0), length).map_err(read_failure)?;
    let room = FOR_ANY_FILE + length;
    let mut data = Data { files, external: HashMap::new(), decoded: Vec::new(), room };
    let Revision { identity, labels, variables } = outline.into_revision(&mut data)?;
    check_count(variables.len(), MOST_TENSORS, "tensors")?;
    let decoded = data.files.add_decoded(0, data.decoded);
    let (mut contents, mut allowance) = (Contents::new("ONNX"), CatalogBudget::for_file(length));
    for (name, dtype, shape, extent) in variables {
        allowance.spend_on_tensor(&name, shape.len())?;
        let file = if extent.file == DECODED { decoded } else { extent.file };
        let placement = Placement::of(FileRange { file, ..extent });
        contents.tensors.push((StoredTensor::new(name, StoredType::Ours(dtype), shape), placement));
    }
    Ok(Contents { graph: Some(FileGraph { identity, labels }), ..contents })
}

impl Data<'_, '_> {
    fn external_file(&mut self, location: &str) -> Result<usize> {
        self.files.check_has_folder("an ONNX model with external data")?;
        let path = self.files.path(0).with_file_name(inside_folder(location, "external data")?);
        if let Some(&file) = self.external.get(&path) {
            return Ok(file);
        }
        check_count(self.external.len() + 1, MOST_SHARDS, "files of external data")?;
        let file = self.files.add_part(&path, "external data")?;
        // Only their times tie the two to one save, and each holds some of the weights.
        let written = |file| self.files.fingerprints().nth(file).map(|it| it.written());
        let [model, data] = [0, file].map(written);
        ensure!(
            model.min(data).map(|first| first + SAVE_GAP) >= model.max(data),
            Incomplete,
            "it and its external data `{location}` may be of two saves, as they were written over \
             {SAVE_GAP:?} apart; if you know that they are of one save, `touch` both"
        );
        self.room = self.room.saturating_add(self.files.length(file).saturating_mul(MOST_READS));
        self.external.insert(path, file);
        Ok(file)
    }
}

impl Storage<FileRange> for Data<'_, '_> {
    fn locate(&mut self, Place { location, range }: Place<'_>) -> Result<FileRange> {
        let file = location.map_or(Ok(0), |location| self.external_file(location))?;
        ensure!(
            range.end <= self.files.length(file),
            Incomplete,
            "its external data `{}` ends early: truncated, or being written",
            location.unwrap_or_default()
        );
        let length = range.end - range.start;
        ensure!(
            length <= self.room,
            Unsupported,
            "its tensors take too much external data: the limit is {} MiB plus {MOST_READS} times \
             its size",
            FOR_ANY_FILE >> 20
        );
        self.room -= length;
        Ok(FileRange { file, start: range.start, length, ..FileRange::default() })
    }

    fn read(&mut self, extent: FileRange, to: &mut [u8]) -> Result<()> {
        self.files.read_into(extent.file, extent.start, to)
    }

    fn keep(&mut self, bytes: &[u8]) -> FileRange {
        let (start, length) = (self.decoded.len() as u64, bytes.len() as u64);
        self.decoded.extend_from_slice(bytes);
        FileRange { file: DECODED, start, length, ..FileRange::default() }
    }
}
