//! CartPole-v1, with the dynamics of Barto, Sutton and Anderson (1983) as Gymnasium has them.

use super::{Env, Step};
use crate::error::{Result, error};

const GRAVITY: f64 = 9.8;
const POLE_MASS: f64 = 0.1;
const TOTAL_MASS: f64 = 1.1;
const HALF_POLE_LENGTH: f64 = 0.5;
const FORCE: f64 = 10.0;
const SECONDS_PER_STEP: f64 = 0.02;
const POSITION_LIMIT: f64 = 2.4;
const ANGLE_LIMIT: f64 = 12f64.to_radians();

/// Position, velocity, the pole's angle, and its angular velocity.
type CartPoleState = [f64; 4];

/// CartPole-v1. Action 0 pushes the cart left and 1 right. Every step earns 1, so a return is an
/// episode's length.
#[derive(Clone, Debug, Default)]
pub struct CartPole {
    state: CartPoleState,
    steps: u32,
}

impl CartPole {
    /// The step at which an episode is cut off, and so the highest return.
    pub const MAX_STEPS: u32 = 500;
}

impl Env for CartPole {
    type Observation = f32;
    type Action = i64;

    fn observation_shape(&self) -> &[usize] {
        &[4]
    }

    fn reset(&mut self, seed: u64, observation: &mut [f32]) -> Result<()> {
        let mut rng = fastrand::Rng::with_seed(seed);
        *self = Self { state: std::array::from_fn(|_| rng.f64() * 0.1 - 0.05), steps: 0 };
        observe(&self.state, observation);
        Ok(())
    }

    #[inline]
    fn step(&mut self, action: &[i64], observation: &mut [f32]) -> Result<Step> {
        let &[action @ (0 | 1)] = action else {
            return Err(error!(InvalidInput, "CartPole's actions are 0 and 1, not {action:?}"));
        };
        (self.state, self.steps) = (advance(self.state, action), self.steps.saturating_add(1));
        observe(&self.state, observation);
        Ok(Step {
            reward: 1.0,
            terminated: has_failed(&self.state),
            truncated: self.steps >= Self::MAX_STEPS,
        })
    }
}

#[inline]
fn observe(state: &CartPoleState, observation: &mut [f32]) {
    observation.iter_mut().zip(state).for_each(|(seen, &exact)| *seen = exact as f32);
}

#[inline]
fn has_failed(&[position, _, angle, _]: &CartPoleState) -> bool {
    position.abs() > POSITION_LIMIT || angle.abs() > ANGLE_LIMIT
}

/// One step of Euler's method.
#[inline]
fn advance(state: CartPoleState, action: i64) -> CartPoleState {
    const POLE_MOMENT: f64 = POLE_MASS * HALF_POLE_LENGTH;
    let [position, velocity, angle, angular_velocity] = state;
    let (sin, cos) = angle.sin_cos();
    let force = FORCE * (2 * action - 1) as f64;
    let push = (force + POLE_MOMENT * (angular_velocity * angular_velocity) * sin) / TOTAL_MASS;
    let inertia = HALF_POLE_LENGTH * (4.0 / 3.0 - POLE_MASS * (cos * cos) / TOTAL_MASS);
    let angular_acceleration = (GRAVITY * sin - cos * push) / inertia;
    let acceleration = push - POLE_MOMENT * angular_acceleration * cos / TOTAL_MASS;
    [
        position + SECONDS_PER_STEP * velocity,
        velocity + SECONDS_PER_STEP * acceleration,
        angle + SECONDS_PER_STEP * angular_velocity,
        angular_velocity + SECONDS_PER_STEP * angular_acceleration,
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn episodes_are_those_recorded_from_gymnasium() {
        let recorded =
            crate::checkpoint::read("tests/fixtures/gymnasium/cartpole.safetensors").unwrap();
        let episodes = recorded.keys().filter_map(|key| key.strip_suffix(".start"));
        assert_eq!(episodes.clone().count(), 8);
        for episode in episodes {
            let part = |name: &str| &recorded[&format!("{episode}.{name}")];
            let actions: &[i64] = part("actions").as_slice().unwrap();
            let observations = part("observations").as_slice::<f32>().unwrap().as_chunks::<4>().0;
            let mut env =
                CartPole { state: part("start").as_slice().unwrap().try_into().unwrap(), steps: 0 };
            let rewards: &[f32] = part("rewards").as_slice().unwrap();
            for (index, (&action, wanted)) in actions.iter().zip(observations).enumerate() {
                let mut observation = [0.0; 4];
                let step = env.step(&[action], &mut observation).unwrap();
                assert_eq!((&observation, step.reward), (wanted, rewards[index]));
                let (ends, is_long) = (index + 1 == actions.len(), actions.len() == 500);
                assert_eq!((step.terminated, step.truncated), (ends && !is_long, ends && is_long));
            }
        }
    }
}
