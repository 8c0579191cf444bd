//! Reads and copies weights on their way to a GPU, in parallel, since one core cannot saturate the bus.
#![allow(unsafe_code)]

use super::Cpu;
use super::threads::{SharedOutput, Team};
use crate::backend::PieceReader;
use crate::error::{Error, Result};
use crate::sync::lock;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const COST_OF_A_BYTE: usize = 4;
const PART_BYTES: usize = 16 << 10;

impl Cpu {
    fn team_for(&self, bytes: usize) -> (Team<'_>, usize) {
        let cost = bytes * COST_OF_A_BYTE;
        self.pool.start_if_worthwhile(|| cost);
        (Team::new(&self.pool, &mut []), cost)
    }

    pub(in crate::backend) fn copy_on_threads(&self, from: &[u8], to: &mut [u8]) {
        let (mut team, cost) = self.team_for(from.len());
        team.for_each_chunk(cost, &mut to[..from.len()], PART_BYTES, |start, part, _| {
            part.copy_from_slice(&from[start..][..part.len()]);
        });
    }

    /// Reads pieces, from number `first` on, into these places of a buffer, which must ascend. Of
    /// several failures it reports the earliest piece's.
    pub(in crate::backend) fn read_on_threads(
        &self,
        (reader, first): (&dyn PieceReader, usize),
        buffer: &mut [u8],
        places: &[Range<usize>],
        threads: usize,
    ) -> Result<()> {
        assert!(places.windows(2).all(|pair| pair[0].end <= pair[1].start));
        let bytes = if threads > 1 { places.iter().map(Range::len).sum() } else { 0 };
        let (mut team, cost) = self.team_for(bytes);
        let (buffer, next) = (SharedOutput::new(buffer), AtomicUsize::new(0));
        let failure: Mutex<Option<(usize, Error)>> = Mutex::new(None);
        team.for_each(cost, team.threads_for(cost).min(threads).min(places.len()), |_, _| {
            let claims = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
            for index in claims.take_while(|&index| index < places.len()) {
                // SAFETY: the places are apart, and each is claimed once. A second borrow of one is
                // made only when the reader has not used the first.
                let place = || unsafe { buffer.part(places[index].start, places[index].len()) };
                let start = place().as_ptr();
                match reader.read(first + index, place()) {
                    Ok(read) if read.as_ptr() == start => {}
                    Ok(lent) => place().copy_from_slice(lent),
                    Err(cause) => {
                        let mut failure = lock(&failure);
                        failure.take_if(|(other, _)| *other > index);
                        failure.get_or_insert((index, cause));
                        return;
                    }
                }
            }
        });
        lock(&failure).take().map_or(Ok(()), |(_, cause)| Err(cause))
    }
}

#[cfg(test)]
#[test]
fn no_part_is_left_out() {
    let cpu = Cpu::new(None, 3).unwrap();
    for length in [0, 1, 70_001, 262_144] {
        let values: Vec<f32> = (0..length).map(|index| index as f32).collect();
        let mut copy = vec![-1.0f32; length];
        cpu.copy_on_threads(bytemuck::cast_slice(&values), bytemuck::cast_slice_mut(&mut copy));
        assert!(copy == values);
    }
}
