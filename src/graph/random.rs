//! Sampling. A draw is a pure function of the run's key, its op and its position, so it does not
//! depend on the threads or on what else is drawn.

use super::{GraphBuilder, Op, Value};
use crate::error::Result;
use crate::tensor::Dim;
use std::f64::consts::TAU;

/// Element `position` of the SplitMix64 sequence that starts at `key`.
#[inline(always)]
pub(crate) fn mix(key: u64, position: u64) -> u64 {
    let bits = key.wrapping_add(position.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Draws the midpoint of one of 2²³ equal parts of `(0, 1)`, so that its logarithm is finite and
/// not 0.
#[inline(always)]
pub(crate) fn uniform(key: u64, position: u64) -> f32 {
    ((mix(key, position) >> 41) as i32 as f32 + 0.5) / (1 << 23) as f32
}

impl GraphBuilder {
    /// Draws from `(0, 1)`, anew in each run. See [`Session::seed`](crate::Session::seed).
    #[track_caller]
    pub fn uniform(&mut self, shape: &[Dim]) -> Result<Value> {
        let is_outside = self.open_scan.is_none();
        self.require(is_outside, "a scan cannot draw; draw a sequence before it instead")?;
        self.random_streams += 1;
        self.apply(Op::Random { shape: shape.into(), stream: self.random_streams }, &[])
    }

    /// Draws from the standard normal distribution.
    #[track_caller]
    pub fn normal(&mut self, shape: &[Dim]) -> Result<Value> {
        // This is the Box-Muller transform.
        let (u, v) = (self.uniform(shape)?, self.uniform(shape)?);
        self.expr((u.log() * -2.0).sqrt() * (v * TAU).cos())
    }

    /// Zeroes each element with this probability, and scales the rest up to keep the mean.
    #[track_caller]
    pub(crate) fn apply_dropout(&mut self, x: Value, probability: f32) -> Result<Value> {
        if probability >= 1.0 {
            return self.expr(x * 0.0);
        }
        let draws = self.uniform(&self.shape(x)?)?;
        self.expr(draws.less(probability).select(0.0, x / (1.0 - f64::from(probability))))
    }

    /// Draws a position along the last axis, which is dropped, with the probabilities
    /// `softmax(logits)`. A logit of minus infinity is never drawn.
    #[track_caller]
    pub fn categorical(&mut self, logits: Value) -> Result<Value> {
        // This is the Gumbel-max trick.
        let draws = self.uniform(&self.shape(logits)?)?;
        self.expr((logits - (-draws.log()).log()).argmax(-1))
    }
}
