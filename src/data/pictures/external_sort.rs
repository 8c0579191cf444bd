//! A sorted list of byte strings that lives in temporary files, since it is as long as the data set.
//!
//! The files have no names, so they vanish with the process however it ends.

use crate::error::{Error, Result};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

/// The number of records that are sorted in memory at a time.
const RUN_LENGTH: usize = if cfg!(test) { 3 } else { 8192 };
/// The number of sorted files of one size that are merged into one.
const FAN_IN: usize = 16;

fn failed(cause: io::Error) -> Error {
    Error::io("keep the list of pictures in", &std::env::temp_dir(), &cause)
}

#[derive(Default)]
pub(super) struct ExternalSorter {
    pending: Vec<Vec<u8>>,
    /// The sorted files, each with its count of merges, which never rises along the list.
    runs: Vec<(u32, File)>,
}

impl ExternalSorter {
    pub(super) fn push(&mut self, record: Vec<u8>) -> Result<()> {
        self.pending.push(record);
        if self.pending.len() < RUN_LENGTH { Ok(()) } else { self.spill().map_err(failed) }
    }

    fn spill(&mut self) -> io::Result<()> {
        self.pending.sort_unstable();
        let run = temp_file(|file| {
            self.pending.drain(..).try_for_each(|record| write_record(file, &record))
        })?;
        self.runs.push((0, run));
        while let Some(first) = self.runs.len().checked_sub(FAN_IN)
            && let level = self.runs[first].0
            && level == self.runs[first + FAN_IN - 1].0
        {
            let runs = self.runs.split_off(first);
            let merged = temp_file(|file| merge(runs, |record| write_record(file, record)))?;
            self.runs.push((level + 1, merged));
        }
        Ok(())
    }

    /// Merges all runs into one file, and calls `visit` for each record in order.
    pub(super) fn finish(mut self, mut visit: impl FnMut(&[u8])) -> Result<SortedFile> {
        let finish = || {
            self.spill()?;
            let mut offsets = BufWriter::new(tempfile::tempfile()?);
            let (mut length, mut end) = (0, 0u64);
            offsets.write_all(&end.to_le_bytes())?;
            let records = temp_file(|records| {
                merge(self.runs, |record| {
                    visit(record);
                    (length, end) = (length + 1, end + record.len() as u64);
                    offsets.write_all(&end.to_le_bytes())?;
                    records.write_all(record)
                })
            })?;
            Ok(SortedFile { records, offsets: offsets.into_inner()?, length })
        };
        finish().map_err(failed)
    }
}

fn temp_file(fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> io::Result<File> {
    let mut file = BufWriter::new(tempfile::tempfile()?);
    fill(&mut file)?;
    file.rewind()?;
    Ok(file.into_inner()?)
}

fn write_record(run: &mut BufWriter<File>, record: &[u8]) -> io::Result<()> {
    run.write_all(&record.len().to_le_bytes())?;
    run.write_all(record)
}

fn read_record(run: &mut BufReader<File>) -> io::Result<Option<Vec<u8>>> {
    if run.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut length = [0; size_of::<usize>()];
    run.read_exact(&mut length)?;
    let mut record = vec![0; usize::from_le_bytes(length)];
    run.read_exact(&mut record).map(|()| Some(record))
}

fn merge(runs: Vec<(u32, File)>, mut emit: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut runs: Vec<_> = runs.into_iter().map(|(_, run)| BufReader::new(run)).collect();
    let mut heads = BinaryHeap::new();
    for (index, run) in runs.iter_mut().enumerate() {
        heads.extend(read_record(run)?.map(|record| Reverse((record, index))));
    }
    while let Some(Reverse((record, index))) = heads.pop() {
        emit(&record)?;
        heads.extend(read_record(&mut runs[index])?.map(|record| Reverse((record, index))));
    }
    Ok(())
}

pub(super) struct SortedFile {
    records: File,
    /// Where each record starts, and where the last one ends.
    offsets: File,
    pub(super) length: u64,
}

impl SortedFile {
    pub(super) fn get(&self, index: u64) -> Result<Vec<u8>> {
        let mut offsets = [0u64; 2];
        self.offsets
            .read_exact_at(bytemuck::bytes_of_mut(&mut offsets), 8 * index)
            .map_err(failed)?;
        let mut record = vec![0; (offsets[1] - offsets[0]) as usize];
        self.records.read_exact_at(&mut record, offsets[0]).map_err(failed)?;
        Ok(record)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::graph::mix;

    #[test]
    fn sorts_through_several_levels_of_merges_with_few_files() {
        let record = |index| (mix(0, index) % 500).to_string().into_bytes();
        let (mut records, mut sorter) =
            (Vec::from_iter((0..1000).map(record)), ExternalSorter::default());
        for record in &records {
            sorter.push(record.clone()).unwrap();
            assert!(sorter.runs.len() < 2 * FAN_IN);
        }
        let list = sorter.finish(|_| ()).unwrap();
        records.sort();
        assert_eq!(records, Vec::from_iter((0..list.length).map(|at| list.get(at).unwrap())));
    }
}
