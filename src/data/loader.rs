//! The data loader, which assembles batches from the chunks that its threads have prefetched.

use super::chunk::ReadPlan;
use super::position::{LoaderPosition, OrderSettings};
use super::prefetch::PrefetchRing;
use super::sampler::Sampler;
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
/// Stored in place of the checksum of a damaged file.
const UNKNOWN: i64 = -1;

/// Streams a [`Source`] in batches.
///
/// The batches do not depend on the number of threads, and the order does not depend on the batch
/// size. The loader allocates its buffers and starts its threads at the first batch. After that, a
/// loader of shards allocates nothing.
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
    plan: ReadPlan,
    loading: Loading,
    is_training: bool,
    position: LoaderPosition,
    /// Whether the last call returned `None`, so that the next starts another pass.
    has_ended: bool,
    owner: Owner,
    /// The ring is dropped whenever the position jumps.
    ring: Option<PrefetchRing>,
    /// The batch's range in the ring's current chunk, or `None` if it had to be copied to `x`.
    borrowed: Option<Range<usize>>,
    x: Region,
    labels: Vec<i64>,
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

    /// The labels, as one `i64` for each sample.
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
    fn new(source: Arc<dyn Source>, loading: Loading, is_training: bool) -> Result<Self> {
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
        let owner = Owner::new("loader", Location::caller());
        let sampler = Sampler::new(&*source, sample_bytes, &loading, is_training);
        Ok(Self {
            plan: ReadPlan { sampler, source, sample_bytes, classes: loading.classes },
            loading,
            is_training,
            position: LoaderPosition::default(),
            has_ended: false,
            ring: None,
            borrowed: None,
            x: owner.host_region(Purpose::Samples),
            labels: Vec::new(),
            checksums: OnceLock::new(),
            owner,
        })
    }

    /// Returns the next batch. An evaluation loader returns `None` at the end of a pass, and then
    /// starts another; a training loader never ends. An error names the sample, and leaves the
    /// position after the last batch.
    pub fn next_batch(&mut self) -> Result<Option<Batch<'_>>> {
        let before = self.position;
        self.assemble_batch().inspect_err(|_| self.seek(before))?;
        let (size, source) = (self.labels.len(), &self.plan.source);
        self.has_ended = size == 0;
        if self.has_ended {
            return Ok(None);
        }
        let shape: Extents = [size].iter().chain(source.shape()).copied().collect();
        let chunk = self.ring.as_ref().and_then(|ring| ring.current.as_ref());
        let bytes = match self.borrowed.clone().zip(chunk) {
            Some((places, chunk)) => chunk.samples(places, self.plan.sample_bytes).0,
            None => &self.x.bytes()[..size * self.plan.sample_bytes],
        };
        let x = TensorView::from_bytes(source.dtype(), bytes, &shape)?;
        Ok(Some(Batch { x, labels: TensorView::new(&self.labels, &[size])? }))
    }

    /// The number of whole epochs so far.
    pub fn epoch(&self) -> u64 {
        self.position.epoch + self.position.offset / self.samples_per_epoch()
    }

    /// The number of samples in this rank's share of the source, bad ones included.
    pub fn samples_per_epoch(&self) -> u64 {
        self.plan.sampler.length()
    }

    /// The most samples that were skipped in one epoch, so that each bad one counts once.
    pub fn skipped(&self) -> u64 {
        self.position.max_skipped
    }

    /// Puts the position after the last batch into the trainer's checkpoints. Call it before each
    /// save.
    pub fn record(&self, trainer: &mut Trainer) -> Result<()> {
        let numbers = self.encoded_position().map(u64::cast_signed);
        trainer.set_record(RECORD, Tensor::new(&numbers, &[numbers.len()])?);
        let sums = match self.checksums.get() {
            Some(sums) => sums,
            None => self.cache_checksums(&self.plan.source.checksums()?),
        };
        if !sums.is_empty() {
            trainer.set_record(CHECKSUMS, Tensor::new(sums, &[sums.len()])?);
        }
        Ok(())
    }

    /// Continues from the position in a trainer that has resumed, replaying nothing before it. It
    /// is refused if the data, the seed, the rank or the shuffle memory has changed.
    pub fn resume(&mut self, trainer: &Trainer) -> Result<()> {
        let record = trainer.record(RECORD);
        let record = record.ok_or_else(|| error!(Mismatch, "it has no position in a data set"));
        let resumed = record.and_then(|record| {
            let numbers = bytemuck::cast_slice(record.as_slice::<i64>()?);
            // The position is checked first, since its errors say more and cost no reading.
            self.order_settings().decode(numbers, self.samples_per_epoch())?;
            trainer.record(CHECKSUMS).map_or(Ok(()), |stored| self.check_contents(stored))?;
            self.seek_encoded(numbers)
        });
        resumed.map_err(|cause| cause.context("the checkpoint cannot be resumed with this data"))
    }

    fn check_contents(&self, stored: &Tensor) -> Result<()> {
        let now = self.plan.source.checksums()?;
        for ((name, now), &stored) in now.iter().zip(stored.as_slice::<i64>()?) {
            let is_same = stored == UNKNOWN || now.is_none_or(|now| stored == i64::from(now));
            ensure!(is_same, Mismatch, "{name} has changed since");
        }
        self.cache_checksums(&now);
        Ok(())
    }

    fn cache_checksums(&self, sums: &[(String, Option<u32>)]) -> &Vec<i64> {
        self.checksums
            .get_or_init(|| sums.iter().map(|sum| sum.1.map_or(UNKNOWN, i64::from)).collect())
    }

    /// Every block of memory that the loader holds.
    pub fn memory(&self) -> Usage {
        self.owner.usage()
    }

    /// Stops the threads and frees the buffers, until the next batch needs them.
    pub fn trim(&mut self) {
        self.seek(self.position);
        self.x.trim();
    }

    /// The source's indices that an evaluation pass has returned or skipped so far.
    pub(super) fn consumed_samples(&self) -> Range<u64> {
        let first = self.plan.sampler.run_at(0, 0).start;
        first..first + self.position.offset
    }

    pub(super) fn encoded_position(&self) -> [u64; 12] {
        self.order_settings().encode(self.position)
    }

    pub(super) fn seek_encoded(&mut self, numbers: &[u64]) -> Result<()> {
        self.seek(self.order_settings().decode(numbers, self.samples_per_epoch())?);
        self.has_ended = false;
        Ok(())
    }

    fn order_settings(&self) -> OrderSettings {
        let (ReadPlan { source, sampler, .. }, loading) = (&self.plan, &self.loading);
        OrderSettings {
            samples: source.samples(),
            identity: digest(source.identity(), describe(source.dtype(), source.shape())),
            seed: loading.seed,
            rank: loading.rank as u64,
            ranks: loading.ranks as u64,
            run_len: sampler.run_len,
            windows: sampler.windows,
        }
    }

    fn seek(&mut self, position: LoaderPosition) {
        (self.position, self.ring) = (position, None);
    }

    fn assemble_batch(&mut self) -> Result<()> {
        let size = if self.is_training { usize::MAX } else { self.samples_per_epoch() as usize };
        let size = size.min(self.loading.batch);
        self.x.grow_to(size * self.plan.sample_bytes)?;
        self.labels.clear();
        self.labels.reserve_exact(size);
        let mut may_start_epoch = self.has_ended;
        while self.labels.len() < self.loading.batch {
            let LoaderPosition { epoch, offset, skipped_in_epoch, max_skipped } = self.position;
            if offset < self.samples_per_epoch() {
                self.take_from_chunk()?;
                may_start_epoch = false;
                continue;
            }
            ensure!(skipped_in_epoch < offset, InvalidInput, "all {offset} samples are bad");
            if !self.is_training && !may_start_epoch {
                break;
            }
            self.position =
                LoaderPosition { epoch: epoch + 1, max_skipped, ..LoaderPosition::default() };
        }
        Ok(())
    }

    /// Takes samples up to the end of the batch or of the chunk, or past the next bad sample.
    fn take_from_chunk(&mut self) -> Result<()> {
        let Self { plan, loading, position, labels, .. } = self;
        let ring = match &mut self.ring {
            Some(ring) => ring,
            none => {
                let first = plan.sampler.span_at(position.epoch, position.offset);
                none.insert(PrefetchRing::start(plan, first, loading.threads, &self.owner)?)
            }
        };
        let (chunk, bytes) = (ring.chunk_at(position.epoch, position.offset), plan.sample_bytes);
        let [first, end] = [position.offset, chunk.span.offsets.end]
            .map(|offset| (offset - chunk.span.offsets.start) as usize);
        let end = end.min(first.saturating_add(loading.batch - labels.len()));
        let errors = &chunk.errors[chunk.errors.partition_point(|failure| failure.0 < first)..];
        let failure = errors.first().filter(|failure| failure.0 < end);
        let places = first..failure.map_or(end, |failure| failure.0);

        let (x, own_labels) = chunk.samples(places.clone(), bytes);
        position.offset += (places.len() + usize::from(failure.is_some())) as u64;
        self.borrowed = Some(places).filter(|places| places.len() == loading.batch);
        if self.borrowed.is_none() {
            self.x.bytes_mut()[labels.len() * bytes..][..x.len()].copy_from_slice(x);
        }
        labels.extend_from_slice(own_labels);
        failure.map_or(Ok(()), |failure| skip(failure.1.clone(), loading, position))
    }
}

#[cold]
fn skip(cause: Error, loading: &Loading, position: &mut LoaderPosition) -> Result<()> {
    if !is_bad_sample(&cause) {
        return Err(cause);
    }
    let Some(on_skip) = &loading.on_skip else {
        let cure = "`skip_bad` (--skip-bad) passes over such samples";
        return Err(Error::new(cause.kind(), format!("{cause}; {cure}")));
    };
    on_skip(&cause);
    position.skipped_in_epoch += 1;
    position.max_skipped = position.max_skipped.max(position.skipped_in_epoch);
    Ok(())
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Loader");
        fields.field("source", &self.plan.source).field("epoch", &self.epoch());
        fields.finish_non_exhaustive()
    }
}
