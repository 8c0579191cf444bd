//! Rolling all of a location's followers back to one step.

use crate::checkpoint::discover::markers::{self, HOLD, Hold};
use crate::checkpoint::discover::names::{FileKind, published_name};
use crate::checkpoint::discover::{Location, Query};
use crate::checkpoint::{Reader, store};
use crate::error::{ErrorKind, Result, error, quoted};
use crate::stored;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// Makes all followers of a location serve one step, until it is [released](release), and gives that
/// checkpoint's path. The trainer may go on: a [`Publisher`](crate::Publisher) does not remove it.
///
/// ```
/// # use steadygraph::{Publisher, Tensor, checkpoint};
/// # let folder = tempfile::tempdir().unwrap();
/// let mut publisher = Publisher::new(&folder)?.keep(1);
/// publisher.publish([("weight", &Tensor::new(&[1f32], &[1])?)], 100)?;
/// steadygraph::hold(&folder, 100)?;
/// publisher.publish([("weight", &Tensor::new(&[2f32], &[1])?)], 200)?;
/// assert_eq!(checkpoint::read(&folder)?["weight"].as_slice::<f32>()?, [1.0]);
/// assert_eq!(steadygraph::release(&folder)?, Some(100));
/// assert_eq!(checkpoint::read(&folder)?["weight"].as_slice::<f32>()?, [2.0]);
/// # Ok::<(), steadygraph::Error>(())
/// ```
pub fn hold(location: impl AsRef<Path>, step: u64) -> Result<PathBuf> {
    let (path, location) = (location.as_ref(), list(location.as_ref())?);
    let (listing, shown) = (location.at_step(step), path.display());
    let Some(held) = listing.newer.first() else {
        let mut steps = location.steps();
        steps.sort_unstable_by(|a, b| b.cmp(a));
        steps.dedup();
        let steps = quoted(steps.iter().map(u64::to_string));
        let missing = || {
            error!(
                NotFound,
                "{shown} has no checkpoint of step {step}; its names have the steps {steps}"
            )
        };
        return Err(listing
            .refusal
            .filter(|cause| cause.kind() != ErrorKind::NotFound)
            .unwrap_or_else(missing));
    };
    // The marker goes beside the checkpoint, where its publisher's retention looks for it.
    let folder = held.folder();
    let (marker, store) = (folder.join(HOLD), store::of(folder)?);
    let earlier = markers::read(&marker)?;
    let json = stored::HOLD.to_json(&Hold { step, generation: held.generation() });
    store.replace(&marker, &mut |file| writeln!(file, "{json}"))?;
    // Retention may have looked for the marker just before, and be about to remove the checkpoint.
    std::thread::sleep(Duration::from_millis(if store::is_remote(folder) { 1000 } else { 100 }));
    if let Err(cause) = store.open(&held.path).and_then(|_| check_base(&held.path)) {
        match earlier {
            Some(text) => store.replace(&marker, &mut |file| file.write_all(text.as_bytes()))?,
            None => store.remove(&marker)?,
        }
        return Err(cause.context(format_args!("step {step} was not held")));
    }
    location
        .folders()
        .filter(|other| *other != folder)
        .try_for_each(|other| release_in(other).map(drop))?;
    Ok(held.path.clone())
}

/// Going back to a delta needs its base.
fn check_base(path: &Path) -> Result<()> {
    if path.extension().is_none_or(|extension| extension != "delta") {
        return Ok(());
    }
    let (catalog, stamp) = Reader::peek(path)?;
    let changes = catalog.tensors.iter().find_map(|stored| stored.changes);
    let Some((generation, changes)) = stamp.generation.zip(changes) else { return Ok(()) };
    let base = path.with_file_name(published_name(generation, changes.base_step, FileKind::Full));
    store::of(&base)?.open(&base).map(drop).map_err(|cause| cause.context("its base"))
}

/// Ends a [`hold`], so that followers take the newest checkpoint again. Gives the step that was held.
pub fn release(location: impl AsRef<Path>) -> Result<Option<u64>> {
    list(location.as_ref())?
        .folders()
        .try_fold(None, |step, folder| Ok(step.or(release_in(folder)?)))
}

fn release_in(folder: &Path) -> Result<Option<u64>> {
    let marker = folder.join(HOLD);
    let Some(text) = markers::read(&marker)? else { return Ok(None) };
    store::of(&marker)?.remove(&marker)?;
    Ok(Hold::parse(&text).ok().map(|hold| hold.step))
}

fn list(path: &Path) -> Result<Location> {
    let mut location = Location::new(&store::absolute(path)?);
    let listing = location.list(&Query { obeys_hold: false, ..Query::default() })?;
    match listing.newer.first() {
        Some(only) if location.folders().next() == Some(&only.path) => Err(error!(
            InvalidArgument,
            "{} is one file; a hold is for a folder of checkpoints",
            path.display()
        )),
        _ => Ok(location),
    }
}
