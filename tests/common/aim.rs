//! An environment with continuous actions, for the tests of agents.

use steadygraph::Result;
use steadygraph::rollout::{ActionSpace, Env, Step};

pub(crate) const BOUNDS: [f32; 2] = [1.0, 3.0];

/// Shows a target for one step. An action costs its squared distance from that.
#[derive(Clone, Default)]
pub(crate) struct Aim(f32);

impl Env for Aim {
    type Observation = f32;
    type Action = f32;

    fn observation_shape(&self) -> &[usize] {
        &[1]
    }

    fn action_space(&self) -> ActionSpace {
        ActionSpace::Box { low: vec![BOUNDS[0]], high: vec![BOUNDS[1]] }
    }

    fn reset(&mut self, seed: u64, observation: &mut [f32]) -> Result<()> {
        self.0 = BOUNDS[0] + (BOUNDS[1] - BOUNDS[0]) * fastrand::Rng::with_seed(seed).f32();
        observation[0] = self.0 - 2.0;
        Ok(())
    }

    fn step(&mut self, action: &[f32], _: &mut [f32]) -> Result<Step> {
        assert!((BOUNDS[0]..=BOUNDS[1]).contains(&action[0]));
        Ok(Step::new(-(action[0] - self.0).powi(2), true, false))
    }
}
