//! TensorFlow's checkpoints, of 1.x and 2.x: `PREFIX.index` says where in
//! `PREFIX.data-0000N-of-0000M` each tensor lies.

mod proto;
mod slices;
mod table;

use super::limits::{CatalogBudget, MOST_SHARDS, MOST_TENSORS, check_count, check_index_length};
use crate::checkpoint::read::checksum::Checksum;
use crate::checkpoint::read::contents::{Contents, FileRange, Placement, Slice};
use crate::checkpoint::read::window::Files;
use crate::checkpoint::{StoredTensor, StoredType};
use crate::error::{Result, ensure, error};
use crate::tensor::Extents;
use prost::Message;
use proto::{Entry, Header, ObjectGraph, SavedTensor};
use safetensors::Dtype;
use std::collections::{BTreeMap, BTreeSet};
use table::{Table, unmasked, varint};

const OBJECT_GRAPH: &[u8] = b"_CHECKPOINTABLE_OBJECT_GRAPH";
/// Strings, and handles such as that of a data set's iterator, are no weights.
const PASSED_OVER: [i32; 3] = [7, 20, 21];

const TYPES: [(i32, Dtype); 16] = [
    (1, Dtype::F32),
    (2, Dtype::F64),
    (3, Dtype::I32),
    (4, Dtype::U8),
    (5, Dtype::I16),
    (6, Dtype::I8),
    (8, Dtype::C64),
    (9, Dtype::I64),
    (10, Dtype::BOOL),
    (14, Dtype::BF16),
    (17, Dtype::U16),
    (19, Dtype::F16),
    (22, Dtype::U32),
    (23, Dtype::U64),
    (24, Dtype::F8_E5M2),
    (25, Dtype::F8_E4M3),
];

struct Bundle<'a> {
    table: Table<'a>,
    /// Each data shard's number among the files, and its length.
    shards: Vec<(usize, u64)>,
}

pub(super) fn parse(files: &mut Files<'_>) -> Result<Contents> {
    let path = &files.path(0).to_owned();
    check_index_length(files.length(0), "its index")?;
    let index = files.read_vec(0, 0, files.length(0) as usize)?;
    let mut allowance = CatalogBudget::for_file(files.length(0));
    let table = table::parse(&index, &mut allowance)?;
    let Header { shards: count, is_big_endian } =
        decode(table.get(&[][..]).copied().unwrap_or_default())?;
    ensure!(!is_big_endian, Unsupported, "it was written on a big-endian machine");
    check_count(count.max(0) as usize, MOST_SHARDS, "shards")?;
    let mut shards = Vec::new();
    for shard in 0..count {
        let file = files
            .add_part(&path.with_extension(format!("data-{shard:05}-of-{count:05}")), "shard")?;
        shards.push((file, files.length(file)));
    }
    let mut unclaimed = shards.iter().fold(0u64, |sum, shard| sum.saturating_add(shard.1));
    let bundle = Bundle { table, shards };

    let mut contents = Contents::new("TensorFlow");
    for (key, value) in bundle.table.iter().filter(|(key, _)| !key.is_empty()) {
        let (name, entry) = (String::from_utf8_lossy(key), decode::<Entry>(value)?);
        let extent = bundle
            .extent(&entry)
            .map_err(|cause| cause.context(format_args!("`{}`", name.escape_debug())))?;
        // Entries that shared their data would make any amount of it from a small file.
        ensure!(extent.length <= unclaimed, Corrupt, "its entries claim more than its shards hold");
        unclaimed -= extent.length;
        match key[0] {
            // A slice, which is found from its tensor.
            0 => {}
            _ if key == OBJECT_GRAPH => contents.ties = variable_names(files, extent)?,
            _ if PASSED_OVER.contains(&entry.dtype) => {}
            _ => {
                let axes = entry.shape.as_ref().map_or(0, |shape| shape.axes.len());
                allowance.spend_on_tensor(&name, axes)?;
                check_count(entry.slices.len(), slices::MOST_SLICES, "slices of one variable")?;
                allowance.spend(entry.slices.len() * size_of::<Slice>())?;
                contents.tensors.push(bundle.tensor(&name, &entry, extent)?);
            }
        }
    }
    if bundle.table.contains_key(OBJECT_GRAPH) {
        let names = contents
            .tensors
            .iter()
            .map(|tensor| &tensor.0.name)
            .chain(contents.ties.iter().map(|tie| &tie.0));
        let heads: BTreeSet<_> = names.filter_map(|name| Some(&name[..=name.find('/')?])).collect();
        contents.branches = heads.into_iter().map(String::from).collect();
    }
    Ok(contents)
}

impl Bundle<'_> {
    fn extent(&self, entry: &Entry) -> Result<FileRange> {
        let shard = self.shards.get(entry.shard as usize);
        let &(file, length) =
            shard.ok_or_else(|| error!(Corrupt, "it is in a shard that there is none of"))?;
        let is_there = entry.offset.saturating_add(entry.size) <= length;
        ensure!(is_there, Incomplete, "its shard ends before it does: truncated, or being written");
        let checksum = Some(Checksum::Crc32c(unmasked(entry.masked_crc32c)));
        Ok(FileRange {
            file,
            start: entry.offset,
            length: entry.size,
            checksum,
            ..FileRange::default()
        })
    }

    fn tensor(
        &self,
        name: &str,
        entry: &Entry,
        extent: FileRange,
    ) -> Result<(StoredTensor, Placement)> {
        let axes = entry.shape.iter().flat_map(|shape| &shape.axes);
        let shape: Extents = axes.map(|axis| axis.size as usize).collect();
        let known = TYPES.iter().find(|pair| pair.0 == entry.dtype).map(|pair| pair.1.into());
        let dtype = known.unwrap_or_else(|| {
            StoredType::Opaque(format!("number {} of TensorFlow's", entry.dtype))
        });
        let mut placement = Placement::of(extent);
        if let Some(width) = dtype.width().filter(|_| !entry.slices.is_empty()) {
            let find = |key: &[u8]| self.extent(&decode(self.table.get(key)?).ok()?).ok();
            let slices = slices::place((name, &shape, width), &entry.slices, find);
            placement.slices = slices
                .ok_or_else(|| error!(Corrupt, "the slices of `{name}` do not make it whole"))?;
            placement.extent = placement.slices[0].extent;
        }
        Ok((StoredTensor::new(name.into(), dtype, shape), placement))
    }
}

/// The variables' own names, where they are unique, each with its key. A key is the shortest way to
/// a variable from the root, which for a compiled Keras model is through its optimizer.
fn variable_names(files: &mut Files<'_>, extent: FileRange) -> Result<Vec<(String, String)>> {
    check_index_length(extent.length, "its graph of objects")?;
    let stored = files.read_vec(extent.file, extent.start, extent.length as usize)?;
    // A string is its length, four bytes of checksum and its text. The length is summed as a `u32`.
    let mut rest = &stored[..];
    let length = varint(&mut rest)? as u32;
    let sum = crc32c::crc32c_append(crc32c::crc32c(&length.to_le_bytes()), rest);
    let is_intact = extent.checksum == Some(Checksum::Crc32c(sum));
    ensure!(is_intact, Corrupt, "its graph of objects fails its checksum: the file is damaged");
    let text = rest.get(4..).unwrap_or_default();
    let count = decode::<ObjectGraph<()>>(text)?.objects.tensors.len();
    check_count(count, MOST_TENSORS, "tensors in its graph of objects")?;

    let mut keys = BTreeMap::new();
    for tensor in decode::<ObjectGraph<SavedTensor>>(text)?.objects.tensors {
        keys.entry(tensor.variable_name).and_modify(|key| *key = None).or_insert(Some(tensor.key));
    }
    keys.remove("");
    Ok(keys.into_iter().filter_map(|(name, key)| Some((name, key?))).collect())
}

fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M> {
    M::decode(bytes).map_err(|cause| error!(Corrupt, "an entry of its index is malformed: {cause}"))
}
