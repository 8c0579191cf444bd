//! Batches, gathered from what the ring's threads have read.

use super::chunk::Work;
use super::order::Order;
use super::position::{Position, Terms};
use super::ring::Ring;
use super::source::{digest, is_bad_sample};
use super::{Loading, Source};
use crate::error::{Error, Result, ensure, error};
use crate::memory::{Owner, Purpose, Region, Usage};
use crate::runtime::Trainer;
use crate::tensor::{Extents, Tensor, TensorView, byte_length, describe};
use std::fmt;
use std::ops::Range;
use std::panic::Location;
use std::sync::{Arc, OnceLock};

/// The names of the trainer's records: the position, and the source's checksums.
const RECORD: &str = "loader";
const CHECKSUMS: &str = "loader_checksums";
/// It stands for the checksum of what is damaged.
const UNKNOWN: i64 = -1;

/// Streams a [`Source`] in batches.
///
/// What it gives does not depend on the number of threads, nor the order on the size of a batch.
/// Its memory and threads are taken at the first batch. After that, a loader of shards allocates
/// nothing.
///
/// ```
/// use steadygraph::data::{self, Loader, Loading, Reading};
/// # use steadygraph::Tensor;
/// # let folder = tempfile::tempdir().unwrap();
/// # let shard = folder.path().join("shard.safetensors");
/// # let (x, y) = (Tensor::new(&[0f32; 20], &[5, 4])?, Tensor::new(&[0i64; 5], &[5])?);
/// # steadygraph::checkpoint::write(&shard, [("x", &x), ("y", &y)])?;
///
/// let five_samples = data::open(&shard, &Reading::default())?;
/// let mut loader = Loader::evaluation(five_samples, Loading::batches_of(2))?;
/// let mut sizes = Vec::new();
/// while let Some(batch) = loader.next_batch()? {
///     sizes.push(batch.size());
/// }
/// assert_eq!(sizes, [2, 2, 1]);
/// # Ok::<(), steadygraph::Error>(())
/// ```
pub struct Loader {
    work: Work,
    loading: Loading,
    trains: bool,
    position: Position,
    /// The end of a pass has been told, so the next batch starts another.
    has_ended: bool,
    owner: Owner,
    /// It is dropped whenever the position jumps.
    ring: Option<Ring>,
    /// The places of the batch in the ring's held chunk, if all of it lies there. If not, it is in `x`.
    lent: Option<Range<usize>>,
    x: Region,
    labels: Vec<i64>,
    /// The source's, once they have been asked for.
    checksums: OnceLock<Vec<i64>>,
}

/// Samples and their labels, borrowed from a [`Loader`].
#[derive(Clone, Debug)]
pub struct Batch<'a> {
    x: TensorView<'a>,
    labels: TensorView<'a>,
}

impl<'a> Batch<'a> {
    /// The samples, along a new first axis.
    pub fn x(&self) -> TensorView<'a> {
        self.x.clone()
    }

    /// An `i64` for each.
    pub fn labels(&self) -> TensorView<'a> {
        self.labels.clone()
    }

    /// The number of samples, which is never 0.
    pub fn size(&self) -> usize {
        self.labels.shape()[0]
    }
}

impl Loader {
    /// Shuffles and augments, epoch after epoch. Every batch is full: the samples that are left at
    /// the end of an epoch go with the first of the next.
    #[track_caller]
    pub fn training(source: Arc<dyn Source>, loading: Loading) -> Result<Self> {
        Self::new(source, loading, true)
    }

    /// Keeps the source's order, and does not augment. The last batch of a pass may be short.
    #[track_caller]
    pub fn evaluation(source: Arc<dyn Source>, loading: Loading) -> Result<Self> {
        Self::new(source, loading, false)
    }

    #[track_caller]
    fn new(source: Arc<dyn Source>, loading: Loading, trains: bool) -> Result<Self> {
        let (samples, Loading { batch, threads, rank, ranks, .. }) = (source.samples(), &loading);
        ensure!(*batch > 0, InvalidArgument, "a batch needs at least one sample");
        ensure!((1..=1024).contains(threads), InvalidArgument, "a loader has 1 to 1024 threads");
        ensure!(
            rank < ranks,
            InvalidArgument,
            "there is no rank {rank} of {ranks}: they start at 0"
        );
        ensure!(samples > 0, InvalidArgument, "the data set has no samples");
        ensure!(samples < 1 << 48, InvalidArgument, "{samples} samples are too many");
        ensure!(
            samples >= *ranks as u64,
            InvalidArgument,
            "{source:?} are too few for {ranks} ranks"
        );
        let fits = |bytes: &usize| *bytes > 0 && bytes.saturating_mul(*batch) < 1 << 48;
        let sample_bytes = byte_length(source.dtype(), source.shape()).filter(fits);
        let sample_bytes = sample_bytes
            .ok_or_else(|| error!(InvalidArgument, "{source:?} make no batches of {batch}"))?;
        let sizes = (samples, sample_bytes + size_of::<i64>(), source.prefers_runs());
        let owner = Owner::new("loader", Location::caller());
        let order = Order::new(sizes, &loading, trains);
        Ok(Self {
            work: Work { order, source, sample_bytes, classes: loading.classes },
            loading,
            trains,
            position: Position::default(),
            has_ended: false,
            ring: None,
            lent: None,
            x: owner.host_region(Purpose::Samples),
            labels: Vec::new(),
            checksums: OnceLock::new(),
            owner,
        })
    }

    /// Gives `None` at the end of a pass of evaluation, and then starts another. Training has no
    /// end. An error names the sample, and leaves the position after the last batch.
    pub fn next_batch(&mut self) -> Result<Option<Batch<'_>>> {
        let before = self.position;
        self.gather().inspect_err(|_| self.seek(before))?;
        let (size, source) = (self.labels.len(), &self.work.source);
        self.has_ended = size == 0;
        if self.has_ended {
            return Ok(None);
        }
        let shape: Extents = [size].iter().chain(source.shape()).copied().collect();
        let bytes = match self.lent.clone().zip(self.ring.as_ref().and_then(Ring::held)) {
            Some((places, chunk)) => chunk.samples(places, self.work.sample_bytes).0,
            None => &self.x.bytes()[..size * self.work.sample_bytes],
        };
        let x = TensorView::from_bytes(source.dtype(), bytes, &shape)?;
        Ok(Some(Batch { x, labels: TensorView::new(&self.labels, &[size])? }))
    }

    /// The number of whole epochs so far.
    pub fn epoch(&self) -> u64 {
        self.position.epoch + self.position.offset / self.samples_per_epoch()
    }

    /// This rank's share of the source, bad samples included.
    pub fn samples_per_epoch(&self) -> u64 {
        self.work.order.length()
    }

    /// The most samples that were skipped in one epoch, so that each bad one counts once.
    pub fn skipped(&self) -> u64 {
        self.position.most_skipped
    }

    /// Puts the position after the last batch into the trainer's checkpoints. Call it before each
    /// save.
    pub fn record(&self, trainer: &mut Trainer) -> Result<()> {
        let numbers = self.numbers().map(u64::cast_signed);
        trainer.set_record(RECORD, Tensor::new(&numbers, &[numbers.len()])?);
        let sums = match self.checksums.get() {
            Some(sums) => sums,
            None => self.keep_checksums(&self.work.source.checksums()?),
        };
        if !sums.is_empty() {
            trainer.set_record(CHECKSUMS, Tensor::new(sums, &[sums.len()])?);
        }
        Ok(())
    }

    /// Goes on from the position in a trainer that has resumed, replaying nothing before it. It is
    /// refused if the data, the seed, the rank or the shuffle's bound is another.
    pub fn resume(&mut self, trainer: &Trainer) -> Result<()> {
        let record = trainer.record(RECORD);
        let record = record.ok_or_else(|| error!(Mismatch, "it has no position in a data set"));
        let resumed = record.and_then(|record| {
            let numbers = bytemuck::cast_slice(record.as_slice::<i64>()?);
            // The position's own refusals say more, and cost nothing.
            self.terms().decode(numbers, self.samples_per_epoch())?;
            trainer.record(CHECKSUMS).map_or(Ok(()), |then| self.check_contents(then))?;
            self.go_to(numbers)
        });
        resumed.map_err(|cause| cause.context("the checkpoint cannot be resumed with this data"))
    }

    fn check_contents(&self, then: &Tensor) -> Result<()> {
        let now = self.work.source.checksums()?;
        for ((name, now), &then) in now.iter().zip(then.as_slice::<i64>()?) {
            let is_same = then == UNKNOWN || now.is_none_or(|now| then == i64::from(now));
            ensure!(is_same, Mismatch, "{name} has changed since");
        }
        self.keep_checksums(&now);
        Ok(())
    }

    fn keep_checksums(&self, sums: &[(String, Option<u32>)]) -> &Vec<i64> {
        self.checksums
            .get_or_init(|| sums.iter().map(|sum| sum.1.map_or(UNKNOWN, i64::from)).collect())
    }

    /// Every block of memory that the loader holds.
    pub fn memory(&self) -> Usage {
        self.owner.usage()
    }

    /// Ends the threads and gives the buffers back. The next batch takes them again.
    pub fn trim(&mut self) {
        self.seek(self.position);
        self.x.trim();
    }

    /// The samples that a pass of evaluation is done with.
    pub(super) fn passed(&self) -> Range<u64> {
        let first = self.work.order.run_at(0, 0).start;
        first..first + self.position.offset
    }

    pub(super) fn numbers(&self) -> [u64; 12] {
        self.terms().encode(self.position)
    }

    pub(super) fn go_to(&mut self, numbers: &[u64]) -> Result<()> {
        self.seek(self.terms().decode(numbers, self.samples_per_epoch())?);
        self.has_ended = false;
        Ok(())
    }

    fn terms(&self) -> Terms {
        let (Work { source, order, .. }, loading) = (&self.work, &self.loading);
        Terms {
            samples: source.samples(),
            identity: digest(source.identity(), describe(source.dtype(), source.shape())),
            seed: loading.seed,
            rank: [loading.rank as u64, loading.ranks as u64],
            shuffle: [order.run, order.windows],
        }
    }

    fn seek(&mut self, position: Position) {
        (self.position, self.ring) = (position, None);
    }

    fn gather(&mut self) -> Result<()> {
        let most = if self.trains { usize::MAX } else { self.samples_per_epoch() as usize };
        let most = most.min(self.loading.batch);
        self.x.grow_to(most * self.work.sample_bytes)?;
        self.labels.clear();
        self.labels.reserve_exact(most);
        let mut may_turn = self.has_ended;
        while self.labels.len() < self.loading.batch {
            let Position { epoch, offset, skipped_in_epoch, most_skipped } = self.position;
            if offset < self.samples_per_epoch() {
                self.take_from_chunk()?;
                may_turn = false;
                continue;
            }
            ensure!(skipped_in_epoch < offset, InvalidInput, "all {offset} samples are bad");
            if !self.trains && !may_turn {
                break;
            }
            self.position = Position { epoch: epoch + 1, most_skipped, ..Position::default() };
        }
        Ok(())
    }

    /// Up to the end of the batch or of the chunk, or past the next bad sample.
    fn take_from_chunk(&mut self) -> Result<()> {
        let Self { work, loading, position, labels, .. } = self;
        let ring = match &mut self.ring {
            Some(ring) => ring,
            none => {
                let first = work.order.span_at(position.epoch, position.offset);
                none.insert(Ring::start(work, first, loading.threads, &self.owner)?)
            }
        };
        let (chunk, bytes) = (ring.reach(position.epoch, position.offset), work.sample_bytes);
        let [first, end] = [position.offset, chunk.span.offsets.end]
            .map(|offset| (offset - chunk.span.offsets.start) as usize);
        let end = end.min(first.saturating_add(loading.batch - labels.len()));
        let faults = &chunk.faults[chunk.faults.partition_point(|fault| fault.0 < first)..];
        let fault = faults.first().filter(|fault| fault.0 < end);
        let places = first..fault.map_or(end, |fault| fault.0);

        let (x, own_labels) = chunk.samples(places.clone(), bytes);
        position.offset += (places.len() + usize::from(fault.is_some())) as u64;
        self.lent = Some(places).filter(|places| places.len() == loading.batch);
        if self.lent.is_none() {
            self.x.bytes_mut()[labels.len() * bytes..][..x.len()].copy_from_slice(x);
        }
        labels.extend_from_slice(own_labels);
        fault.map_or(Ok(()), |fault| skip(fault.1.clone(), loading, position))
    }
}

#[cold]
fn skip(cause: Error, loading: &Loading, position: &mut Position) -> Result<()> {
    if !is_bad_sample(&cause) {
        return Err(cause);
    }
    let Some(on_skip) = &loading.on_skip else {
        let cure = "`skip_bad` (--skip-bad) passes over such samples";
        return Err(Error::new(cause.kind(), format!("{cause}; {cure}")));
    };
    on_skip(&cause);
    position.skipped_in_epoch += 1;
    position.most_skipped = position.most_skipped.max(position.skipped_in_epoch);
    Ok(())
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Loader");
        fields.field("source", &self.work.source).field("epoch", &self.epoch());
        fields.finish_non_exhaustive()
    }
}
