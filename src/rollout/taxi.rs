//! Taxi-v4, Dietterich's (2000) taxi problem as Gymnasium has it by default.

use super::{Env, Step};
use crate::error::{Result, error};

const SIDE: usize = 5;
/// Row and column of the places where a passenger waits or wants to go.
const STANDS: [[usize; 2]; 4] = [[0, 0], [0, 4], [4, 0], [4, 3]];
/// The cells with a wall to their east.
const WALLS: [[usize; 2]; 6] = [[0, 1], [1, 1], [3, 0], [3, 2], [4, 0], [4, 2]];
/// The passenger's place once in the taxi.
const ABOARD: usize = STANDS.len();

/// Taxi-v4. An observation is one of 500 states, and the actions are south, north, east, west, pick
/// up and drop off. A delivery earns 20, a pointless pick-up or drop-off -10, and any other step -1.
#[derive(Clone, Debug, Default)]
pub struct Taxi {
    state: TaxiState,
    steps: u32,
    /// The state that every episode starts in, or `None` for a random one.
    start: Option<TaxiState>,
}

#[derive(Clone, Copy, Debug, Default)]
struct TaxiState {
    cell: [usize; 2],
    passenger: usize,
    destination: usize,
}

impl TaxiState {
    const COUNT: usize = SIDE * SIDE * (ABOARD + 1) * STANDS.len();

    fn encode(self) -> usize {
        let cell = self.cell[0] * SIDE + self.cell[1];
        (cell * (ABOARD + 1) + self.passenger) * STANDS.len() + self.destination
    }

    fn decode(code: usize) -> Self {
        let (rest, destination) = (code / STANDS.len(), code % STANDS.len());
        let (cell, passenger) = (rest / (ABOARD + 1), rest % (ABOARD + 1));
        Self { cell: [cell / SIDE, cell % SIDE], passenger, destination }
    }

    fn is_start(&self) -> bool {
        self.passenger != ABOARD && self.passenger != self.destination
    }
}

impl Taxi {
    /// The step at which an episode is cut off.
    pub const MAX_STEPS: u32 = 200;

    /// One environment for each of the 300 starts, to [`evaluate`](super::evaluate) a policy
    /// exactly. The best has a mean of 7.93.
    pub fn every_start() -> Vec<Self> {
        let starts = (0..TaxiState::COUNT).map(TaxiState::decode).filter(TaxiState::is_start);
        starts.map(|start| Self { start: Some(start), ..Self::default() }).collect()
    }
}

impl Env for Taxi {
    type Observation = i64;
    type Action = i64;

    fn observation_shape(&self) -> &[usize] {
        &[1]
    }

    fn reset(&mut self, seed: u64, observation: &mut [i64]) -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut drawn = std::iter::repeat_with(|| TaxiState::decode(rng.usize(..TaxiState::COUNT)));
        (self.state, self.steps) =
            (self.start.or_else(|| drawn.find(TaxiState::is_start)).unwrap_or_default(), 0);
        observation.fill(self.state.encode() as i64);
        Ok(())
    }

    fn step(&mut self, action: &[i64], observation: &mut [i64]) -> Result<Step> {
        let TaxiState { cell: [row, column], passenger, destination } = &mut self.state;
        let stand = STANDS.iter().position(|&stand| stand == [*row, *column]);
        let (mut reward, mut terminated) = (-1.0, false);
        match (action, stand) {
            ([0], _) => *row = (*row + 1).min(SIDE - 1),
            ([1], _) => *row = row.saturating_sub(1),
            ([2], _) => {
                *column += usize::from(*column < SIDE - 1 && !WALLS.contains(&[*row, *column]))
            }
            ([3], _) => {
                *column -= usize::from(*column > 0 && !WALLS.contains(&[*row, *column - 1]))
            }
            ([4], Some(stand)) if stand == *passenger => *passenger = ABOARD,
            ([5], Some(stand)) if *passenger == ABOARD => {
                (*passenger, terminated) = (stand, stand == *destination);
                reward = if terminated { 20.0 } else { reward };
            }
            ([4 | 5], _) => reward = -10.0,
            _ => return Err(error!(InvalidInput, "Taxi's actions are 0 to 5, not {action:?}")),
        }
        self.steps = self.steps.saturating_add(1);
        observation.fill(self.state.encode() as i64);
        Ok(Step { reward, terminated, truncated: self.steps >= Self::MAX_STEPS })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_transition_and_start_is_that_recorded_from_gymnasium() {
        let recorded =
            crate::checkpoint::read("tests/fixtures/gymnasium/taxi.safetensors").unwrap();
        let table = |name: &str| recorded[name].as_slice::<i32>().unwrap();
        assert_eq!(table("next").len(), 3000);
        for (index, &next) in table("next").iter().enumerate() {
            let (mut env, mut seen) =
                (Taxi { state: TaxiState::decode(index / 6), ..Taxi::default() }, [0]);
            let step = env.step(&[index as i64 % 6], &mut seen).unwrap();
            let wanted =
                (next.into(), table("reward")[index] as f32, table("terminated")[index] == 1);
            assert_eq!((seen[0], step.reward, step.terminated), wanted, "transition {index}");
        }
        let first = |env: &mut Taxi, seed| {
            let mut seen = [0];
            env.reset(seed, &mut seen).unwrap();
            seen[0] as i32
        };
        let listed: Vec<i32> = Taxi::every_start().iter_mut().map(|env| first(env, 0)).collect();
        let drawn: std::collections::BTreeSet<i32> =
            (0..9000).map(|seed| first(&mut Taxi::default(), seed)).collect();
        assert_eq!(listed, table("starts"));
        assert!(drawn.iter().eq(&listed));
        let mut env = Taxi::default();
        let length = (1..).find(|_| env.step(&[0], &mut [0]).unwrap().truncated);
        assert_eq!(length, Some(table("limit")[0]));
    }
}
