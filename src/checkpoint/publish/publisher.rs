//! Publishing checkpoints to a folder that workers follow.

use super::background::BackgroundWriter;
use super::check::check_and_sum;
use super::delta_writer::DeltaWriter;
use super::folder_writer::FolderWriter;
use super::previous_run::{self, PreviousRun};
use super::resumable::is_resumable;
use super::retention::{CheckpointId, PublishedFile, PublishedFiles, mark_finished};
use super::write::check_names;
use crate::checkpoint::InMemory;
use crate::checkpoint::discover::names::FileKind;
use crate::checkpoint::store::{self, FolderLock};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::memory::Owner;
use crate::sync::lock;
use crate::tensor::TensorView;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

/// Writes checkpoints into a folder, or under an `s3://` prefix: atomically, with checksums, keeping
/// the last few. They are plain safetensors files, unless it writes [deltas](Self::deltas).
///
/// Each new publisher takes a higher *generation*, and followers order checkpoints by generation
/// and then step. So a trainer that resumes from an earlier step strands no worker.
///
/// ```
/// # use steadygraph::{Publisher, Tensor};
/// # let folder = tempfile::tempdir().unwrap();
/// let mut publisher = Publisher::new(&folder)?.keep(2);
/// for step in [100, 200, 300] {
///     let weight = Tensor::new(&[step as f32], &[1])?;
///     publisher.publish([("weight", &weight)], step)?;
/// }
/// publisher.finish()?;
/// let newest = steadygraph::checkpoint::read(&folder)?;
/// assert_eq!(newest["weight"].as_slice::<f32>()?, [300.0]);
/// # Ok::<(), steadygraph::Error>(())
/// ```
pub struct Publisher {
    writer: FolderWriter,
    /// The run that the folder already had, until this publisher's first step is accepted.
    previous: Option<PreviousRun>,
    last_step: Option<u64>,
    is_last_resumable: bool,
    may_be_infinite: Vec<String>,
    writes_in_background: bool,
    /// Declared before the lock, so that its last write ends while the folder is still locked.
    background: Option<BackgroundWriter>,
    _folder_lock: FolderLock,
}

impl Publisher {
    /// Makes the folder if need be, and clears its finished marker and whatever a killed publisher
    /// left half-written. Fails if another publisher has the folder, which S3 cannot tell, or if
    /// its newest checkpoint has a later format.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self> {
        // Absolute, so that a later change of directory does not move it.
        let folder = store::absolute(folder.as_ref())?;
        let store = store::of(&folder)?;
        let folder_lock = store.lock_folder(&folder)?;
        let previous = previous_run::take_over(&folder)?;
        // Taking the generation from the clock keeps it rising even if the folder was emptied.
        let now = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_millis() as u64);
        let generation = previous
            .as_ref()
            .map_or(now, |earlier| now.max(earlier.newest.generation.saturating_add(1)));
        Ok(Self {
            writer: FolderWriter::new(folder, generation),
            previous,
            last_step: None,
            is_last_resumable: false,
            may_be_infinite: Vec::new(),
            writes_in_background: false,
            background: None,
            _folder_lock: folder_lock,
        })
    }

    /// Keeps the newest `count` published checkpoints: 3 by default, and at least 1. It never
    /// removes a file that no publisher wrote, a step that is [held](crate::hold), or a finished run
    /// that it does not continue. Where a trainer also [publishes its weights
    /// alone](crate::Trainer::publish_weights), the newest `count` that it can resume from stay too.
    #[must_use]
    pub fn keep(mut self, count: usize) -> Self {
        self.writer.keep = count.max(1);
        self
    }

    /// Lets a tensor, or all under a prefix, hold infinities, as masks do. NaN is always refused.
    #[must_use]
    pub fn allow_infinite(mut self, name: &str) -> Self {
        self.may_be_infinite.push(name.into());
        self
    }

    /// Makes [`publish`](Self::publish) return once it has checked and copied the tensors, while a
    /// thread writes the copy. That takes memory for at most two copies.
    ///
    /// Training never waits for the store: a step whose writing has not begun when the next one
    /// comes is skipped, and its path never exists. The last is always written. If a write fails, the next call of `publish`
    /// or [`flush`](Self::flush) returns that error and does nothing else.
    ///
    /// The thread also makes any [delta](Self::deltas). `publish` gives the path of a full checkpoint,
    /// and if the step becomes a delta, that has the extension `.delta`.
    #[must_use]
    pub fn in_background(mut self) -> Self {
        self.writes_in_background = true;
        self
    }

    /// Writes a step as a *delta*, which holds only the elements that have changed since the last full
    /// checkpoint, its *base*. Whatever restores checkpoints reads deltas too. It pays where few
    /// elements change, as when a fine-tuned model is published in bf16.
    ///
    /// The first step is written in full, and so is any for which a delta would not pay. The base of
    /// each delta that is kept stays too. The publisher holds one copy of the tensors to compare with,
    /// and one bit for each element.
    ///
    /// ```
    /// # use steadygraph::{Publisher, Tensor, checkpoint};
    /// # let folder = tempfile::tempdir().unwrap();
    /// let (mut publisher, mut values) = (Publisher::new(&folder)?.deltas(true), [0f32; 10_000]);
    /// publisher.publish([("weight", &Tensor::new(&values, &[10_000])?)], 1)?;
    /// values[7] = 1.0;
    /// let delta = publisher.publish([("weight", &Tensor::new(&values, &[10_000])?)], 2)?;
    /// assert!(delta.metadata().unwrap().len() < 400);
    /// assert_eq!(checkpoint::read(delta)?["weight"].as_slice::<f32>()?, values);
    /// # Ok::<(), steadygraph::Error>(())
    /// ```
    #[must_use]
    #[track_caller]
    pub fn deltas(mut self, writes_deltas: bool) -> Self {
        let owner = Owner::new("publisher", std::panic::Location::caller());
        self.writer.deltas = writes_deltas.then(|| Arc::new(Mutex::new(DeltaWriter::new(&owner))));
        self
    }

    /// Says that the trainer has resumed from this folder, and so continues its run at any step.
    pub(crate) fn resuming(mut self, has_resumed: bool) -> Self {
        self.writer.continued =
            self.previous.as_ref().filter(|_| has_resumed).map(|run| run.newest);
        self
    }

    /// Says that a trainer's weights come alone, and must not push its whole checkpoints out.
    pub(crate) fn keep_resumable(&mut self) {
        self.writer.resumable.get_or_insert_default();
    }

    /// The generation of this publisher's checkpoints.
    pub fn generation(&self) -> u64 {
        self.writer.generation
    }

    /// Publishes the tensors as `step`, which must rise from call to call, and gives the file's
    /// path. Weights that are not finite are refused, so they never push out healthy checkpoints.
    /// So is a first step whose names or shapes are not those of the checkpoints in the folder.
    #[track_caller]
    pub fn publish<'a, N: AsRef<str>, T: Into<TensorView<'a>>>(
        &mut self,
        tensors: impl IntoIterator<Item = (N, T)>,
        step: u64,
    ) -> Result<PathBuf> {
        self.background.as_ref().map_or(Ok(()), BackgroundWriter::check)?;
        let (mut data, catalog) = InMemory::new(tensors);
        let (is_resumable, stored) = (is_resumable(&catalog.tensors), catalog.tensors);
        // A trainer's whole checkpoint may take the place of the same step's weights.
        let completes = self.writer.resumable.is_some() && is_resumable && !self.is_last_resumable;
        if let Some(last) =
            self.last_step.filter(|&last| last > step || (last == step && !completes))
        {
            return Err(error!(
                InvalidArgument,
                "step {step} does not follow step {last}; to go back, start a new publisher"
            ));
        }
        ensure!(!stored.is_empty(), InvalidArgument, "step {step} has no tensors");
        check_names(stored.iter())?;
        let sums = check_and_sum(&stored, &data, &self.may_be_infinite)
            .map_err(|cause| cause.context(format_args!("step {step} was not published")))?;
        if let Some(previous) = &self.previous {
            let folder = &self.writer.folder;
            previous
                .check_same_model(&stored)
                .or_else(|cause| previous.restore_finished_marker(folder).and(Err(cause)))?;
            previous.clear_finished_marker(folder)?;
            if previous.is_continued_by(step, &stored, &sums) {
                self.writer.continued = Some(previous.newest);
            }
            self.previous = None;
        }
        if self.writes_in_background && self.background.is_none() {
            self.background = Some(BackgroundWriter::start()?);
        }
        let file = match &self.background {
            // The thread sums its own copy, which is right even if the caller's tensors have changed.
            Some(background) => {
                background.submit(self.writer.clone(), step, stored, &mut data)?;
                PublishedFile { id: self.writer.id(step), kind: FileKind::Full }
            }
            None => self.writer.write_and_prune(step, &stored, Some(&sums), &mut data)?,
        };
        (self.last_step, self.is_last_resumable) = (Some(step), is_resumable);
        Ok(file.path(&self.writer.folder))
    }

    /// Waits until the last step that was given to `publish` is in the store.
    pub fn flush(&mut self) -> Result<()> {
        self.background.as_ref().map_or(Ok(()), BackgroundWriter::flush)
    }

    /// Why old checkpoints could not be removed, if they could not after the last write. Publishing
    /// goes on regardless, and warns through the `log` crate.
    pub fn retention_error(&self) -> Option<Error> {
        lock(&self.writer.prune_failures).last.clone()
    }

    /// Tells followers that no further checkpoint will come. If the last one could not be written,
    /// it fails instead: [`flush`](Self::flush) first to be able to publish again.
    pub fn finish(mut self) -> Result<()> {
        let flushed = self.flush();
        let written =
            self.background.as_ref().map_or(self.last_step, BackgroundWriter::last_written);
        // A step that failed before the last one is no worse than one that was skipped, unless a
        // resume needs it.
        let is_harmless = written == self.last_step
            && !self.background.as_ref().is_some_and(BackgroundWriter::has_lost_resumable);
        flushed.or_else(|cause| if is_harmless { Ok(()) } else { Err(cause) })?;
        mark_finished(&self.writer.folder, written.map(|step| self.writer.id(step)))
    }

    /// Does what `finish` does for a publisher that has been dropped, unless another has come since.
    #[doc(hidden)]
    pub fn finish_closed(folder: &Path, generation: u64) -> Result<()> {
        let newest = || -> Result<Option<CheckpointId>> {
            let last = PublishedFiles::list(folder)?.published.pop();
            Ok(last.map(|file| file.id).filter(|id| id.generation == generation))
        };
        // Locking a folder that has been removed would create it again.
        if newest()?.is_none() {
            return Ok(());
        }
        match store::of(folder)?.lock_folder(folder) {
            Ok(_folder_lock) => newest()?.map_or(Ok(()), |last| mark_finished(folder, Some(last))),
            Err(cause) if cause.kind() == ErrorKind::Busy => Ok(()),
            Err(cause) => Err(cause),
        }
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Publisher");
        fields.field("folder", &self.writer.folder).field("generation", &self.generation());
        fields.field("last_step", &self.last_step).finish_non_exhaustive()
    }
}
