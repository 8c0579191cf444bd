//! The one pass over a step's values that comes before its write. The checksums stand in the header,
//! whose length depends on their digits, so no data can be written until all are known.

use crate::checkpoint::bind::binding::covers;
use crate::checkpoint::{InMemory, SharedData, StoredTensor, TensorData};
use crate::error::Result;
use crc32fast::Hasher;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

/// Less than this does not pay for starting a thread.
const BYTES_PER_THREAD: usize = 16 << 20;
/// The memory's bandwidth bounds the pass, and this many threads use most of it.
const MAX_THREADS: usize = 8;

/// Sums each piece as it is read, so that the check then finds it in the cache.
struct Summing<'a> {
    data: &'a InMemory<'a>,
    sum: Hasher,
}

impl TensorData for Summing<'_> {
    fn read(&mut self, tensor: usize, range: Range<usize>) -> Result<&[u8]> {
        let bytes = SharedData::read(self.data, tensor, range, &mut [])?;
        self.sum.update(bytes);
        Ok(bytes)
    }
}

/// Gives each tensor's CRC-32, or the error of the first that is not finite.
pub(super) fn check_and_sum(
    tensors: &[StoredTensor],
    data: &InMemory<'_>,
    may_be_infinite: &[String],
) -> Result<Vec<u32>> {
    let (next, sums) = (AtomicUsize::new(0), vec![OnceLock::new(); tensors.len()]);
    let work = || {
        for index in std::iter::repeat_with(|| next.fetch_add(1, Relaxed)) {
            let Some(tensor) = tensors.get(index) else { return };
            let mut source = Summing { data, sum: Hasher::new() };
            let checked =
                tensor.check_values(index, &mut source, covers(may_be_infinite, &tensor.name));
            sums[index].get_or_init(|| checked.map(|()| source.sum.finalize()));
        }
    };
    let bytes = tensors.iter().map(StoredTensor::byte_length).sum::<Result<usize>>()?;
    let threads = match (bytes / BYTES_PER_THREAD).min(tensors.len()).min(MAX_THREADS) {
        0 | 1 => 1,
        wanted => thread::available_parallelism().map_or(1, |cores| wanted.min(cores.get())),
    };
    thread::scope(|scope| {
        // The caller does the share of a thread that cannot be started.
        let helpers = (1..threads).map(|_| thread::Builder::new().spawn_scoped(scope, work));
        let helpers = Vec::from_iter(helpers.flatten());
        work();
        // The scope would wait only for the closures, and a thread could outlast the call.
        helpers.into_iter().for_each(|helper| drop(helper.join()));
    });
    sums.into_iter().map(|sum| sum.into_inner().expect("each tensor has had its turn")).collect()
}
