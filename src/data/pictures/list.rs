//! A sorted list of byte strings that lives in temporary files, since it is as long as the data set.
//!
//! The files have no names, so they vanish with the process however it ends.

use crate::error::{Error, Result};
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, Write};
use std::os::unix::fs::FileExt;

/// So many records are sorted in memory at a time.
const RUN: usize = if cfg!(test) { 3 } else { 8192 };
/// So many sorted files of one size are merged into one.
const FAN_IN: usize = 16;

fn failed(cause: io::Error) -> Error {
    Error::io("keep the list of pictures in", &std::env::temp_dir(), &cause)
}

#[derive(Default)]
pub(super) struct Sorter {
    pending: Vec<Vec<u8>>,
    /// Each with the number of merges behind it, which never rises along the list.
    runs: Vec<(u32, File)>,
}

impl Sorter {
    pub(super) fn push(&mut self, record: Vec<u8>) -> Result<()> {
        self.pending.push(record);
        if self.pending.len() < RUN { Ok(()) } else { self.spill().map_err(failed) }
    }

    fn spill(&mut self) -> io::Result<()> {
        self.pending.sort_unstable();
        let run = written(|file| self.pending.drain(..).try_for_each(|record| put(file, &record)))?;
        self.runs.push((0, run));
        while let Some(first) = self.runs.len().checked_sub(FAN_IN)
            && let level = self.runs[first].0
            && level == self.runs[first + FAN_IN - 1].0
        {
            let runs = self.runs.split_off(first);
            self.runs.push((level + 1, written(|file| merge(runs, |record| put(file, record)))?));
        }
        Ok(())
    }

    /// Shows each record to `visit`, in order.
    pub(super) fn finish(mut self, mut visit: impl FnMut(&[u8])) -> Result<List> {
        let finish = || {
            self.spill()?;
            let mut edges = BufWriter::new(tempfile::tempfile()?);
            let (mut length, mut end) = (0, 0u64);
            edges.write_all(&end.to_le_bytes())?;
            let records = written(|records| {
                merge(self.runs, |record| {
                    visit(record);
                    (length, end) = (length + 1, end + record.len() as u64);
                    edges.write_all(&end.to_le_bytes())?;
                    records.write_all(record)
                })
            })?;
            Ok(List { records, edges: edges.into_inner()?, length })
        };
        finish().map_err(failed)
    }
}

fn written(fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> io::Result<File> {
    let mut file = BufWriter::new(tempfile::tempfile()?);
    fill(&mut file)?;
    file.rewind()?;
    Ok(file.into_inner()?)
}

fn put(run: &mut BufWriter<File>, record: &[u8]) -> io::Result<()> {
    run.write_all(&record.len().to_le_bytes())?;
    run.write_all(record)
}

fn take(run: &mut BufReader<File>) -> io::Result<Option<Vec<u8>>> {
    if run.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut length = [0; size_of::<usize>()];
    run.read_exact(&mut length)?;
    let mut record = vec![0; usize::from_le_bytes(length)];
    run.read_exact(&mut record).map(|()| Some(record))
}

fn merge(runs: Vec<(u32, File)>, mut give: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let mut runs: Vec<_> = runs.into_iter().map(|(_, run)| BufReader::new(run)).collect();
    let mut heads = BinaryHeap::new();
    for (index, run) in runs.iter_mut().enumerate() {
        heads.extend(take(run)?.map(|record| Reverse((record, index))));
    }
    while let Some(Reverse((record, index))) = heads.pop() {
        give(&record)?;
        heads.extend(take(&mut runs[index])?.map(|record| Reverse((record, index))));
    }
    Ok(())
}

pub(super) struct List {
    records: File,
    /// Where each record starts, and where the last one ends.
    edges: File,
    pub(super) length: u64,
}

impl List {
    pub(super) fn get(&self, index: u64) -> Result<Vec<u8>> {
        let mut edges = [0u64; 2];
        self.edges.read_exact_at(bytemuck::bytes_of_mut(&mut edges), 8 * index).map_err(failed)?;
        let mut record = vec![0; (edges[1] - edges[0]) as usize];
        self.records.read_exact_at(&mut record, edges[0]).map_err(failed)?;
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
        let (mut records, mut sorter) = (Vec::from_iter((0..1000).map(record)), Sorter::default());
        for record in &records {
            sorter.push(record.clone()).unwrap();
            assert!(sorter.runs.len() < 2 * FAN_IN);
        }
        let list = sorter.finish(|_| ()).unwrap();
        records.sort();
        assert_eq!(records, Vec::from_iter((0..list.length).map(|at| list.get(at).unwrap())));
    }
}
