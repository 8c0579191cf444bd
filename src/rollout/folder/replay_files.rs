//! A replay buffer on disk. Each save adds files of the new transitions alone, named `FIRST-END` by
//! their numbers, and removes those that the buffer has outlived.

use crate::checkpoint;
use crate::error::{Error, ErrorKind, Result, error};
use crate::rollout::{Batch, Replay};
use crate::tensor::TensorView;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// They are safetensors files, and another extension keeps followers from taking them for weights.
const EXTENSION: &str = "transitions";
/// A file is read whole, so this bounds the memory that a resume takes besides the buffer's.
const MOST_FILE_BYTES: usize = 64 << 20;

/// The files in order, each with the numbers of its transitions.
fn list(folder: &Path) -> Result<Vec<(Range<usize>, PathBuf)>> {
    let entries = match fs::read_dir(folder) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.map_err(|cause| Error::io("list", folder, &cause))?,
    };
    let numbered = entries.flatten().filter_map(|entry| {
        let path =
            Some(entry.path()).filter(|it| it.extension().is_some_and(|it| it == EXTENSION))?;
        let (first, end) = path.file_stem()?.to_str()?.split_once('-')?;
        Some((first.parse().ok()?..end.parse().ok()?, path))
    });
    let mut files: Vec<(Range<usize>, _)> = numbered.collect();
    files.sort_by_key(|(numbers, _)| numbers.start);
    Ok(files)
}

pub(super) fn remove(folder: &Path, is_unwanted: impl Fn(&Range<usize>) -> bool) -> Result<()> {
    let mut unwanted = list(folder)?.into_iter().filter(|(numbers, _)| is_unwanted(numbers));
    unwanted.try_for_each(|(_, path)| {
        fs::remove_file(&path).map_err(|cause| Error::io("remove", &path, &cause))
    })
}

/// The keys of a batch's [columns](Batch::columns) in a file.
fn column_keys(batch: &Batch) -> Vec<String> {
    let parts = ["observations", "next_observations"].into_iter().flat_map(|list| {
        batch.observations.iter().map(move |column| format!("{list}.{}", column.name()))
    });
    parts.chain(["actions".into()]).collect()
}

/// Writes the transitions from number `first` on.
pub(super) fn write(folder: &Path, replay: &Replay, first: usize) -> Result<()> {
    fs::create_dir_all(folder).map_err(|cause| Error::io("create", folder, &cause))?;
    // These were written for a checkpoint that never came, or that the run has gone back from.
    remove(folder, |numbers| numbers.end > first)?;
    let (stored, held) = (replay.stored(), replay.held());
    let (keys, most) = (column_keys(stored), MOST_FILE_BYTES.div_ceil(stored.transition_bytes()));
    let mut first = first.max(held.start);
    while first < held.end {
        let rows = replay.rows_of(first..held.end.min(first + most));
        let (shape, end) = ([rows.len()], first + rows.len());
        let columns = stored.columns().map(|column| column.view_of(rows.clone()));
        let lists = [
            ("rewards", TensorView::new(&stored.rewards[rows.clone()], &shape)?),
            ("terminated", TensorView::new(&stored.terminated[rows.clone()], &shape)?),
            ("truncated", TensorView::new(&stored.truncated[rows.clone()], &shape)?),
        ];
        let tensors = keys.iter().map(String::as_str).zip(columns).chain(lists);
        checkpoint::write(folder.join(format!("{first:012}-{end:012}.{EXTENSION}")), tensors)?;
        first = end;
    }
    Ok(())
}

/// Fills an empty buffer with the transitions of these numbers. A file that is missing or
/// damaged is no reason to lose the run, so the result says what could not be read.
pub(super) fn read(
    folder: &Path,
    replay: &mut Replay,
    held: Range<usize>,
) -> Result<Option<String>> {
    let first = held.start.max(held.end.saturating_sub(replay.capacity()));
    let (mut batch, mut damage) = (replay.stored().empty_like(), String::new());
    replay.reserve(held.end.saturating_sub(first))?;
    for (numbers, path) in list(folder)? {
        if numbers.end > first && numbers.end <= held.end {
            match read_file(&path, &mut batch) {
                Ok(()) => replay.add(&batch).map_err(|cause| cause.context(path.display()))?,
                Err(cause) if [ErrorKind::OutOfMemory, ErrorKind::Io].contains(&cause.kind()) => {
                    return Err(cause);
                }
                Err(cause) => damage = format!(": {cause}"),
            }
        }
    }
    replay.continue_count_from(held.end);
    let (found, wanted) = (replay.len(), held.end.saturating_sub(first));
    Ok((found < wanted).then(|| {
        format!(
            "{} has {found} of the replay buffer's {wanted} transitions{damage}",
            folder.display()
        )
    }))
}

fn read_file(path: &Path, batch: &mut Batch) -> Result<()> {
    let (tensors, keys) = (checkpoint::read(path)?, column_keys(batch));
    let get = |key: &str| {
        tensors.get(key).ok_or_else(|| error!(Corrupt, "{} has no `{key}`", path.display()))
    };
    let rewards = get("rewards")?.as_slice()?;
    batch.resize(rewards.len())?;
    batch.valid.fill(true);
    rewards.clone_into(&mut batch.rewards);
    get("terminated")?.as_slice()?.clone_into(&mut batch.terminated);
    get("truncated")?.as_slice()?.clone_into(&mut batch.truncated);
    batch.columns_mut().zip(&keys).try_for_each(|(column, key)| column.fill(&get(key)?.view()))
}
