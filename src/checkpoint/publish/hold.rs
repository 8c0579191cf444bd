//! Rolling all of a location's followers back to one step.

use crate::checkpoint::discover::markers::{self, HOLD, Hold};
use crate::checkpoint::discover::{Location, Query};
use crate::checkpoint::store;
use crate::error::{ErrorKind, Result, error, quoted};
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
    let location = list(location.as_ref())?;
    let (listing, folder) = (location.at_step(step), location.folder());
    let Some(held) = listing.newer.first() else {
        let mut steps = location.steps();
        steps.sort_unstable_by(|a, b| b.cmp(a));
        steps.dedup();
        let steps = quoted(steps.iter().map(u64::to_string));
        let missing = || {
            error!(
                NotFound,
                "{} has no checkpoint of step {step}; its steps are {steps}",
                folder.display()
            )
        };
        return Err(listing
            .objection
            .filter(|cause| cause.kind() != ErrorKind::NotFound)
            .unwrap_or_else(missing));
    };
    let (marker, store) = (folder.join(HOLD), store::of(folder)?);
    let (earlier, json) =
        (markers::read(&marker)?, Hold { step, generation: held.generation() }.to_json());
    store.replace(&marker, &mut |file| writeln!(file, "{json}"))?;
    // Retention may have looked for the marker just before, and be about to remove the checkpoint.
    std::thread::sleep(Duration::from_millis(if store::is_remote(folder) { 1000 } else { 100 }));
    if let Err(cause) = store.open(&held.path) {
        match earlier {
            Some(text) => store.replace(&marker, &mut |file| file.write_all(text.as_bytes()))?,
            None => store.remove(&marker)?,
        }
        return Err(cause.context(format_args!("step {step} was not held")));
    }
    Ok(held.path.clone())
}

/// Ends a [`hold`], so that followers take the newest checkpoint again. Gives the step that was held.
pub fn release(location: impl AsRef<Path>) -> Result<Option<u64>> {
    let marker = list(location.as_ref())?.folder().join(HOLD);
    let Some(text) = markers::read(&marker)? else { return Ok(None) };
    store::of(&marker)?.remove(&marker)?;
    Ok(Hold::parse(&text).ok().map(|hold| hold.step))
}

fn list(path: &Path) -> Result<Location> {
    let mut location = Location::new(&store::absolute(path)?);
    let listing = location.list(&Query { obeys_hold: false, ..Query::default() })?;
    match listing.newer.first() {
        Some(only) if only.path == location.folder() => Err(error!(
            InvalidArgument,
            "{} is one file; a hold is for a folder of checkpoints",
            path.display()
        )),
        _ => Ok(location),
    }
}
