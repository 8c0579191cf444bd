//! The limits that the formats share. docs/checkpoints.md lists them with each format's own.

use crate::error::{Result, ensure};

pub(super) const MOST_TENSORS: usize = 1_000_000;
pub(super) const MOST_NAME_BYTES: usize = 4096;
pub(super) const MOST_AXES: usize = 64;
pub(super) const MOST_SHARDS: usize = 100_000;
/// A header or an index is read whole. This is the safetensors library's own limit for one.
pub(super) const MOST_INDEX_BYTES: u64 = 100_000_000;

pub(super) fn check_count(count: usize, most: usize, things: &str) -> Result<()> {
    ensure!(count <= most, Unsupported, "it has too many {things}: the limit is {most}");
    Ok(())
}

#[cfg(feature = "formats")]
pub(super) fn check_depth(depth: usize) -> Result<()> {
    const MOST_DEPTH: usize = 64;
    ensure!(
        depth <= MOST_DEPTH,
        Unsupported,
        "its containers are too deep: the limit is {MOST_DEPTH} levels; save the weights apart"
    );
    Ok(())
}

pub(super) fn check_index_length(length: u64, what: &str) -> Result<()> {
    let most = MOST_INDEX_BYTES;
    ensure!(length <= most, Unsupported, "{what} has {length} bytes: the limit is {most}");
    Ok(())
}

/// Checks a tensor's name and rank, before any message shows them.
pub(super) fn check_tensor(name: &str, axes: usize) -> Result<()> {
    ensure!(
        name.len() <= MOST_NAME_BYTES,
        Unsupported,
        "the name `{name:.40}...` is too long: the limit is {MOST_NAME_BYTES} bytes"
    );
    ensure!(axes <= MOST_AXES, Unsupported, "`{name}` has too many axes: the limit is {MOST_AXES}");
    Ok(())
}

/// The memory that the list of a file's contents may take. Compression, references and shared
/// prefixes all let a small file spell a vast one.
pub(super) struct CatalogBudget {
    most: usize,
    spent: usize,
}

impl CatalogBudget {
    const FOR_ANY_FILE: u64 = 16 << 20;
    const PER_BYTE: u64 = 64;
    const MOST: u64 = 1 << 30;

    pub(super) fn for_file(length: u64) -> Self {
        let most = length.saturating_mul(Self::PER_BYTE).saturating_add(Self::FOR_ANY_FILE);
        Self { most: most.min(Self::MOST) as usize, spent: 0 }
    }

    pub(super) fn spent(&self) -> usize {
        self.spent
    }

    pub(super) fn spend(&mut self, bytes: usize) -> Result<()> {
        self.spent += bytes;
        ensure!(
            self.spent <= self.most,
            Unsupported,
            "it lists too many things: the limit for a file of its size is {} MiB of them; save \
             the weights apart",
            self.most >> 20
        );
        Ok(())
    }

    pub(super) fn spend_on_tensor(&mut self, name: &str, axes: usize) -> Result<()> {
        use crate::checkpoint::{StoredTensor, read::contents::Placement};
        check_tensor(name, axes)?;
        self.spend(
            size_of::<(StoredTensor, Placement)>() + name.len() + 2 * axes * size_of::<usize>(),
        )
    }
}
