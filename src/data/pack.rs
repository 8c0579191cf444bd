//! Writing a source as shards once, so that later epochs skip its decoding.
//!
//! A shard is one batch of an evaluation loader. Each is renamed into place, and then the manifest
//! is, with the loader's position. So a pack that was killed goes on after its last whole shard.

use super::manifest::{self, PackManifest, shard_name};
use super::naming::{are_same_classes, entries};
use super::shards::CLASS_NAMES;
use super::{Loader, Loading, Source};
use crate::checkpoint::{self, store};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::files::TEMPORARY_PREFIX;
use crate::graph::mix;
use crate::tensor::{TensorView, describe};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

/// How far a [`pack`] has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packed {
    /// The number of samples that are in shards.
    pub samples: u64,
    /// The number of bad samples that were left out.
    pub skipped: u64,
    /// The number of samples still to be read.
    pub remaining: u64,
    /// The number of shards.
    pub shards: u64,
    /// How many of the shards an earlier call had written.
    pub resumed_shards: u64,
}

/// Writes the samples, without augmentation, into `folder`. Each batch becomes a shard, and
/// `on_shard` is called after each.
///
/// It goes on where an earlier call stopped, and ends with the same files. It is refused if the
/// source or its settings have changed since, or if the folder holds anything else.
pub fn pack(
    source: Arc<dyn Source>,
    folder: impl AsRef<Path>,
    loading: Loading,
    mut on_shard: impl FnMut(Packed),
) -> Result<Packed> {
    let (folder, samples_per_shard) = (folder.as_ref(), loading.batch as u64);
    ensure!(!store::is_remote(folder), Unsupported, "a pack is written to a folder, not to a URL");
    let mut loader = Loader::evaluation(Arc::clone(&source), loading)?;
    let fresh = PackManifest {
        class_names: source.class_names().into(),
        sample: describe(source.dtype(), source.shape()),
        samples_per_shard,
        position: loader.encoded_position().into(),
        ..PackManifest::default()
    };
    let _claim = lock_folder(folder)?;
    let revisions =
        |so_far, samples: Range<u64>| samples.map(|at| source.revision(at)).fold(so_far, mix);
    let mut manifest = match PackManifest::read(folder)? {
        Some(earlier) => {
            let found =
                check_same(&earlier, &fresh).and_then(|()| loader.seek_encoded(&earlier.position));
            let found = found.and_then(|()| {
                let is_same = revisions(0, loader.consumed_samples()) == earlier.revisions;
                ensure!(is_same, Mismatch, "some of its pictures have changed since");
                if earlier.shards > 0 {
                    earlier.written_shards(folder)?.verify()?;
                }
                Ok(())
            });
            found.map_err(|cause| {
                let message = format!("{cause}; remove the folder, or pack into another one");
                Error::new(cause.kind(), message)
                    .context(format_args!("the pack in {}", folder.display()))
            })?;
            earlier
        }
        None => fresh.write(folder).map(|()| fresh)?,
    };

    let resumed_shards = manifest.shards;
    // Each shard has the class names too, so that it stays right wherever it is copied.
    let names = crate::stored::to_json(&manifest.class_names).to_string();
    let names = TensorView::new(names.as_bytes(), &[names.len()])?;
    loop {
        let consumed = loader.consumed_samples();
        let (done, skipped) = (consumed.end - consumed.start, loader.skipped());
        let (samples, remaining) =
            (done.saturating_sub(skipped), loader.samples_per_epoch() - done);
        let packed =
            Packed { samples, skipped, remaining, shards: manifest.shards, resumed_shards };
        if manifest.shards > resumed_shards {
            on_shard(packed);
        }
        if manifest.is_finished {
            return Ok(packed);
        }
        if let Some(batch) = loader.next_batch()? {
            let path = folder.join(shard_name(manifest.shards));
            checkpoint::write(
                path,
                [("x", batch.x()), ("y", batch.labels()), (CLASS_NAMES, names.clone())],
            )?;
            manifest.shards += 1;
        }
        manifest.revisions =
            revisions(manifest.revisions, consumed.end..loader.consumed_samples().end);
        manifest.position = loader.encoded_position().into();
        manifest.is_finished = loader.epoch() > 0;
        if manifest.is_finished && manifest.shards > 0 {
            manifest.checksums = Some(manifest.written_shards(folder)?.digest_of_checksums());
        }
        manifest.write(folder)?;
    }
}

/// Keeps other packers out, and clears away what a killed one left.
fn lock_folder(folder: &Path) -> Result<store::FolderLock> {
    let is_usable = !folder.exists()
        || folder.join(manifest::NAME).exists()
        || entries(folder)?.next().is_none();
    ensure!(is_usable, InvalidArgument, "{} is neither empty nor a pack", folder.display());
    let claim = store::of(folder)?.lock_folder(folder).map_err(|cause| match cause.kind() {
        ErrorKind::Busy => error!(Busy, "another `pack` is writing to {}", folder.display()),
        _ => cause,
    })?;
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().starts_with(TEMPORARY_PREFIX) {
            std::fs::remove_file(entry.path()).ok();
        }
    }
    Ok(claim)
}

fn check_same(earlier: &PackManifest, fresh: &PackManifest) -> Result<()> {
    let PackManifest { sample, samples_per_shard, class_names, .. } = earlier;
    ensure!(*sample == fresh.sample, Mismatch, "its samples are {sample}, not {}", fresh.sample);
    ensure!(are_same_classes(class_names, &fresh.class_names), Mismatch, "it has other classes");
    ensure!(
        *samples_per_shard == fresh.samples_per_shard,
        Mismatch,
        "it has {samples_per_shard} samples to a shard, not {}",
        fresh.samples_per_shard
    );
    Ok(())
}
