//! The samples of a run of any length, in bounded memory. When the rows are full, neighbours merge,
//! keeping the higher sample for the plot and the lowest size for the verdict.

use super::verdict::Point;
use std::ops::AddAssign;

const MAX_ROWS: usize = 1024;
/// This many processes get a column of their own. The rest are summed in one more.
pub(super) const MAX_NAMED: usize = 9;
const MAX_COMMAND_LINE: usize = 300;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Footprint {
    pub(crate) held_bytes: usize,
    pub(crate) file_bytes: usize,
    pub(crate) gpu_bytes: usize,
    /// What the runtime's ledger holds, on the host and on GPUs.
    pub(crate) ledger_bytes: usize,
    pub(crate) restores: usize,
}

impl AddAssign for Footprint {
    fn add_assign(&mut self, other: Self) {
        self.held_bytes += other.held_bytes;
        self.file_bytes += other.file_bytes;
        self.gpu_bytes += other.gpu_bytes;
        self.ledger_bytes += other.ledger_bytes;
        self.restores += other.restores;
    }
}

pub(super) struct ProcessSample<'a> {
    pub(super) id: u32,
    pub(super) start_tick: u64,
    pub(super) name: &'a str,
    pub(super) command_line: &'a str,
    pub(super) memory: Footprint,
}

#[derive(Default)]
pub(crate) struct Column {
    pub(crate) id: u32,
    start_tick: u64,
    pub(crate) name: String,
    pub(crate) command_line: String,
    pub(crate) peak_bytes: usize,
    peak_gpu_bytes: usize,
    pub(crate) last: Footprint,
}

impl Column {
    /// The column that sums the other processes has no pid.
    pub(crate) fn label(&self) -> String {
        if self.id == 0 { self.name.clone() } else { format!("{} ({})", self.name, self.id) }
    }
}

#[derive(Clone, Copy)]
pub(super) struct HistoryRow {
    pub(super) seconds: f64,
    pub(super) by_column: [Footprint; MAX_NAMED + 1],
    pub(super) floor: Point,
    pub(super) gpu_floor: Point,
}

impl HistoryRow {
    pub(super) fn total(&self) -> Footprint {
        let mut total = Footprint::default();
        self.by_column.iter().for_each(|&memory| total += memory);
        total
    }

    fn merge(&mut self, later: &Self) {
        let size = |row: &Self| row.total().held_bytes + row.total().gpu_bytes;
        if size(later) >= size(self) {
            (self.seconds, self.by_column) = (later.seconds, later.by_column);
        }
        let lower =
            |first: Point, second: Point| if second.bytes < first.bytes { second } else { first };
        self.floor = lower(self.floor, later.floor);
        self.gpu_floor = lower(self.gpu_floor, later.gpu_floor);
    }
}

#[derive(Default)]
pub(crate) struct MemoryHistory {
    /// The first column sums all processes that have none of their own.
    pub(crate) columns: Vec<Column>,
    pub(super) rows: Vec<HistoryRow>,
    pub(super) samples_per_row: usize,
    pub(crate) samples: usize,
    pub(crate) last: Footprint,
    /// The peak, including mapped files.
    pub(crate) peak_bytes: usize,
    pub(crate) peak_held_bytes: usize,
    pub(crate) peak_gpu_bytes: usize,
}

impl MemoryHistory {
    pub(super) fn new() -> Self {
        Self {
            columns: vec![Column { name: "other processes".into(), ..Column::default() }],
            rows: Vec::with_capacity(MAX_ROWS),
            samples_per_row: 1,
            ..Self::default()
        }
    }

    pub(super) fn add<'a>(
        &mut self,
        seconds: f64,
        processes: impl Iterator<Item = ProcessSample<'a>>,
    ) {
        let (mut by_column, mut total) =
            ([Footprint::default(); MAX_NAMED + 1], Footprint::default());
        for process in processes {
            let index = self.column_for(&process, &mut by_column);
            by_column[index] += process.memory;
            total += process.memory;
            let column = &mut self.columns[index];
            column.last = by_column[index];
            column.peak_bytes = column.peak_bytes.max(column.last.held_bytes);
            column.peak_gpu_bytes = column.peak_gpu_bytes.max(column.last.gpu_bytes);
        }
        self.last = total;
        self.peak_bytes = self.peak_bytes.max(total.held_bytes + total.file_bytes);
        self.peak_held_bytes = self.peak_held_bytes.max(total.held_bytes);
        self.peak_gpu_bytes = self.peak_gpu_bytes.max(total.gpu_bytes);
        let point = |bytes: usize| Point { seconds, bytes: bytes as f64 };
        self.push(HistoryRow {
            seconds,
            by_column,
            floor: point(total.held_bytes),
            gpu_floor: point(total.gpu_bytes),
        });
    }

    fn push(&mut self, row: HistoryRow) {
        if self.samples == MAX_ROWS * self.samples_per_row {
            for index in 0..MAX_ROWS / 2 {
                let later = self.rows[2 * index + 1];
                self.rows[index] = self.rows[2 * index];
                self.rows[index].merge(&later);
            }
            self.rows.truncate(MAX_ROWS / 2);
            self.samples_per_row *= 2;
        }
        match self.rows.get_mut(self.samples / self.samples_per_row) {
            Some(open) => open.merge(&row),
            None => self.rows.push(row),
        }
        self.samples += 1;
    }

    /// A process that is much larger than the smallest with a column takes that column.
    fn column_for(&mut self, process: &ProcessSample, current: &mut [Footprint]) -> usize {
        let is_own =
            |column: &Column| (column.id, column.start_tick) == (process.id, process.start_tick);
        let index = self.columns.iter().position(is_own).unwrap_or_else(|| {
            let fresh =
                Column { id: process.id, start_tick: process.start_tick, ..Column::default() };
            if self.columns.len() <= MAX_NAMED {
                self.columns.push(fresh);
                return self.columns.len() - 1;
            }
            let size = |&index: &usize| {
                self.columns[index].peak_bytes + self.columns[index].peak_gpu_bytes
            };
            let own_size = process.memory.held_bytes + process.memory.gpu_bytes;
            let smallest = (1..=MAX_NAMED).min_by_key(size).filter(|it| own_size > 2 * size(it));
            let Some(smallest) = smallest else { return 0 };
            for by_column in self.rows.iter_mut().map(|row| &mut row.by_column[..]).chain([current])
            {
                let evicted = std::mem::take(&mut by_column[smallest]);
                by_column[0] += evicted;
                self.columns[0].peak_bytes =
                    self.columns[0].peak_bytes.max(by_column[0].held_bytes);
            }
            self.columns[smallest] = fresh;
            smallest
        });
        let column = &mut self.columns[index];
        if index > 0 {
            process.name.clone_into(&mut column.name);
            let line = process.command_line;
            let end = line.char_indices().nth(MAX_COMMAND_LINE).map_or(line.len(), |(at, _)| at);
            line[..end].clone_into(&mut column.command_line);
        }
        index
    }

    /// What one column held, from when it was first seen until it was last.
    pub(super) fn series(&self, column: usize) -> Vec<Point> {
        let point = |row: &HistoryRow| Point {
            seconds: row.seconds,
            bytes: row.by_column[column].held_bytes as f64,
        };
        self.rows.iter().map(point).filter(|point| point.bytes > 0.0).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::verdict::judge;
    use super::*;

    fn process(id: u32, held_bytes: usize) -> ProcessSample<'static> {
        let memory = Footprint { held_bytes, ..Footprint::default() };
        ProcessSample { id, start_tick: 0, name: "name", command_line: "line", memory }
    }

    #[test]
    fn a_long_run_of_many_processes_stays_bounded_and_keeps_its_peak_and_its_leak() {
        const SAMPLES: usize = 200_000;
        let mut history = MemoryHistory::new();
        for sample in 0..SAMPLES {
            let spike = if sample == 77_777 { 1 << 40 } else { 0 };
            let leaking = process(1, (1 << 20) + 1000 * sample + ((sample % 7) << 24) + spike);
            let passing = process(2 + sample as u32, 4096);
            // It comes when every column is taken.
            let leaking = Some(leaking).filter(|_| sample > 100);
            history.add(sample as f64, [passing].into_iter().chain(leaking));
        }
        assert_eq!((history.rows.capacity(), history.columns.len()), (MAX_ROWS, MAX_NAMED + 1));
        assert!(history.rows.len() > MAX_ROWS / 2);
        let plotted = history.rows.iter().map(|row| row.total().held_bytes).max().unwrap();
        assert!(plotted > 1 << 40 && plotted == history.peak_bytes);
        assert!(history.columns.iter().any(|column| column.id == 1 && column.peak_bytes > 1 << 40));
        let floors: Vec<Point> = history.rows.iter().map(|row| row.floor).collect();
        assert!((judge(&floors).leak().unwrap().bytes_per_second() - 1000.0).abs() < 10.0);
    }

    #[test]
    fn losing_a_column_changes_no_total() {
        let mut history = MemoryHistory::new();
        for count in 1..=20 {
            history.add(count.into(), (1..=count).map(|id| process(id, 1 << id)));
        }
        let totals: Vec<usize> = history.rows.iter().map(|row| row.total().held_bytes).collect();
        assert_eq!(totals, (1..=20).map(|count| (2 << count) - 2).collect::<Vec<usize>>());
    }
}
