//! Reads and copies weights on their way to a GPU, in parallel, since one core cannot saturate the bus.
#![allow(unsafe_code)]

use super::Cpu;
use super::threads::{SharedOutput, Team};
use crate::backend::PieceReader;
use crate::error::Result;
use std::ops::Range;

const COST_OF_A_BYTE: usize = 4;
const PART_BYTES: usize = 16 << 10;

impl Cpu {
    pub(in crate::backend) fn copy_on_threads(&self, from: &[u8], to: &mut [u8]) {
        let cost = from.len() * COST_OF_A_BYTE;
        self.pool.start_if_worthwhile(|| cost);
        let mut team = Team::new(&self.pool, &mut []);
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
        let cost = places.iter().map(Range::len).sum::<usize>() * COST_OF_A_BYTE;
        let buffer = SharedOutput::new(buffer);
        self.try_on_threads((threads.min(places.len()), cost), places.len(), |_, index| {
            // SAFETY: the places are apart, and each is claimed once. A second borrow of one is made
            // only when the reader has not used the first.
            let place = || unsafe { buffer.part(places[index].start, places[index].len()) };
            let start = place().as_ptr();
            let read = reader.read(first + index, place())?;
            if read.as_ptr() != start {
                place().copy_from_slice(read);
            }
            Ok(())
        })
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
