//! Checks and copies weights on their way to a GPU, in parallel: one core cannot saturate the bus,
//! and the pool is idle. With a model on the CPU the pool is the runs', so restores leave it alone.

use super::Cpu;
use super::threads::Team;

const COST_OF_A_BYTE: usize = 4;
/// Both passes split alike, so that a thread mostly copies what it has just checked.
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
