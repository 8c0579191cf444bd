//! The elements of a tensor that a delta lists. Each is a record: the number of elements that lie
//! between it and the one before, as a `u16`, and then its value.

use super::checksum::{Checksum, Verifier};
use crate::checkpoint::{SharedData, StoredTensor, TensorData};
use crate::error::{Result, ensure, error};
use std::ops::Range;

pub(in crate::checkpoint) const GAP_BYTES: usize = size_of::<u16>();
/// This many records of any type fit the smallest window.
pub(crate) const CHANGES_AT_ONCE: usize = 1024;

/// How a delta gives a tensor that it does not hold whole.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ChangeList {
    pub(crate) count: usize,
    /// That of the records.
    pub(super) crc32: u32,
    pub(crate) base_step: u64,
    /// That of the tensor in the base.
    pub(crate) base_crc32: u32,
    /// A random number that all deltas of one publisher on one base have in common.
    pub(crate) series: u64,
    /// The delta's number among those of its base, from 1 on.
    pub(crate) sequence: u64,
}

/// Gives each record's position and value. `next` is the position after the record before them.
pub(super) fn decode(
    records: &[u8],
    width: usize,
    mut next: usize,
) -> impl Iterator<Item = (usize, &[u8])> {
    records.chunks_exact(GAP_BYTES + width).map(move |record| {
        next = next.saturating_add(usize::from(u16::from_le_bytes([record[0], record[1]])) + 1);
        (next - 1, &record[GAP_BYTES..])
    })
}

fn split<const WIDTH: usize>(records: &[u8], next: usize, positions: &mut [usize], to: &mut [u8]) {
    let places = positions.iter_mut().zip(to.as_chunks_mut::<WIDTH>().0);
    for ((position, value), (to_position, to_value)) in decode(records, WIDTH, next).zip(places) {
        *to_position = position;
        to_value.copy_from_slice(value);
    }
}

impl StoredTensor {
    /// The size of its records, or 0 if it has no list of changes.
    pub(crate) fn changes_bytes(&self) -> Result<usize> {
        Ok(self.changes.map_or(0, |list| list.count) * (GAP_BYTES + self.width()?))
    }

    /// Passes the changes to `take` in batches, as rising positions and their values, and verifies
    /// their checksum. A failed checksum outranks an error from `take`, since it is the cause.
    pub(crate) fn stream_changes(
        &self,
        index: usize,
        source: &mut dyn TensorData,
        mut take: impl FnMut(&mut [usize], &[u8]) -> Result<()>,
    ) -> Result<()> {
        let Some(ChangeList { count, crc32: sum, .. }) = self.changes else { return Ok(()) };
        let (width, elements) = (self.width()?, self.shape.iter().product());
        let mut verifier = Verifier::new(Some(Checksum::Crc32 { seed: 0, sum }));
        let mut positions = [0; CHANGES_AT_ONCE];
        let mut values = [0; CHANGES_AT_ONCE * size_of::<f64>()];
        let (mut next, mut outcome) = (0, Ok(()));
        for first in (0..count).step_by(CHANGES_AT_ONCE) {
            let (batch, record) = (CHANGES_AT_ONCE.min(count - first), GAP_BYTES + width);
            let records = source.read_changes(index, first * record..(first + batch) * record)?;
            verifier.update(records);
            let (positions, values) = (&mut positions[..batch], &mut values[..batch * width]);
            match width {
                1 => split::<1>(records, next, positions, values),
                2 => split::<2>(records, next, positions, values),
                4 => split::<4>(records, next, positions, values),
                _ => split::<8>(records, next, positions, values),
            }
            next = positions[batch - 1] + 1;
            outcome = outcome.and_then(|()| {
                ensure!(next <= elements, Corrupt, "`{}` has a change beyond its end", self.name);
                take(positions, values)
            });
        }
        verifier.finish(&self.name).and(outcome)
    }
}

/// One thread's reader of what [`TensorData::share_changes`] gives.
pub(crate) struct ChangesReader<'a> {
    shared: &'a dyn SharedData,
    batch: [u8; CHANGES_AT_ONCE * (GAP_BYTES + size_of::<f64>())],
}

impl<'a> ChangesReader<'a> {
    pub(crate) fn new(shared: &'a dyn SharedData) -> Self {
        Self { shared, batch: [0; _] }
    }
}

impl TensorData for ChangesReader<'_> {
    fn read(&mut self, _: usize, _: Range<usize>) -> Result<&[u8]> {
        Err(error!(InvalidArgument, "only changes can be read here"))
    }

    fn read_changes(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        self.shared.read(tensor, range, &mut self.batch)
    }
}

/// The error of a source that has been asked for changes, and holds no delta.
pub(super) fn no_changes() -> crate::error::Error {
    error!(InvalidArgument, "only a delta has changes")
}
