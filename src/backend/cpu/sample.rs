//! Chooses the token after each row of logits. Top-k and top-p are thresholds on the weights, found by
//! bisection, so nothing is sorted.

use super::frame::Frame;
use super::isa::Isa;
use super::reduce::fold_slice;
use super::rowwise::{exponentiate, max_of};
use super::threads::Team;
use crate::compile::kernel::Sample;
use crate::graph::decoding::{SampleSettings, Sampled, ScoredToken, words_of};

/// A row is handled in pieces that stay in the first-level cache.
const PIECE: usize = 1024;

#[inline(never)]
pub(super) fn run<I: Isa>(isa: I, op: &Sample, frame: &Frame, output: &mut [u8], team: &mut Team) {
    let (rows, length) = (frame.size(op.rows), frame.size(op.vocabulary));
    let (logits, pitch): (&[f32], _) = (frame.elements(&op.logits), words_of::<Sampled>() + length);
    let settings: &[SampleSettings] = bytemuck::cast_slice(frame.elements::<u32>(&op.settings));
    let output: &mut [f32] = &mut bytemuck::cast_slice_mut(output)[..rows * pitch];
    team.for_each_chunk(32 * rows * length, output, pitch, |first, part, _| {
        for (output, row) in part.chunks_exact_mut(pitch).zip(first / pitch..) {
            let (result, weights) = output.split_at_mut(words_of::<Sampled>());
            let result = &mut bytemuck::cast_slice_mut(result)[0];
            isa.vectorize(
                #[inline(always)]
                || sample(isa, &logits[row * length..][..length], &settings[row], weights, result),
            );
        }
    });
}

#[inline(always)]
fn sample<I: Isa>(
    isa: I,
    logits: &[f32],
    settings: &SampleSettings,
    weights: &mut [f32],
    result: &mut Sampled,
) {
    let max = max_of(isa, logits);
    let scaled = |logit: f32| (logit - max) * settings.inverse_temperature;
    let mut total = 0.0;
    for (weights, logits) in weights.chunks_mut(PIECE).zip(logits.chunks(PIECE)) {
        weights.iter_mut().zip(logits).for_each(|(weight, &logit)| *weight = scaled(logit));
        total += f64::from(exponentiate(isa, weights));
    }
    let log_total = libm::log(total) as f32;
    let scored = |id: usize| ScoredToken { id: id as f32, logprob: scaled(logits[id]) - log_total };
    result.token = scored(match settings.token {
        _ if total.is_nan() => 0,
        SampleSettings::GREEDY => first_of(isa, logits, max),
        SampleSettings::DRAW => draw(weights, threshold(weights, settings), settings.random),
        given => given as usize,
    });
    let count = (settings.alternatives as usize).min(logits.len());
    if count > 0 {
        weights.copy_from_slice(logits);
    }
    for alternative in &mut result.alternatives[..count] {
        let id = first_of(isa, weights, max_of(isa, weights));
        (*alternative, weights[id]) = (scored(id), f32::NEG_INFINITY);
    }
}

#[inline(always)]
fn first_of<I: Isa>(isa: I, values: &[f32], wanted: f32) -> usize {
    let mut piece = 0;
    while values.len() > piece + PIECE && max_of(isa, &values[piece..][..PIECE]) != wanted {
        piece += PIECE;
    }
    values[piece..].iter().position(|&value| value == wanted).map_or(0, |index| piece + index)
}

/// The least weight that top-k and then top-p leave in. Equal weights stay or go together.
#[inline(always)]
fn threshold(weights: &[f32], settings: &SampleSettings) -> f32 {
    let mut least = 0.0;
    if (1..weights.len()).contains(&(settings.top_k as usize)) {
        least = bisect(weights, least, settings.top_k.into(), |_| 1.0);
    }
    if settings.top_p < 1.0 {
        let mass = sum_from(weights, least, |weight| weight) * f64::from(settings.top_p);
        least = bisect(weights, least, mass, |weight| weight);
    }
    least
}

/// The highest threshold from `least` to 1 at which the terms of the weights left in reach `wanted`.
/// Floats that are not negative order as their bits do.
#[inline(always)]
fn bisect(weights: &[f32], least: f32, wanted: f64, term: impl Fn(f32) -> f32 + Copy) -> f32 {
    let (mut low, mut high) = (least.to_bits(), 1f32.to_bits() + 1);
    while high - low > 1 {
        let middle = low.midpoint(high);
        match sum_from(weights, f32::from_bits(middle), term) >= wanted {
            true => low = middle,
            false => high = middle,
        }
    }
    f32::from_bits(low)
}

/// The sum of the terms of those weights that are at least `least`.
#[inline(always)]
fn sum_from(weights: &[f32], least: f32, term: impl Fn(f32) -> f32) -> f64 {
    const TOTALS: usize = 32;
    let (term, mut sum) = (|weight| if weight >= least { term(weight) } else { 0.0 }, 0.0);
    for piece in weights.chunks(PIECE) {
        let ((rows, rest), mut totals) = (piece.as_chunks::<TOTALS>(), [0.0; TOTALS]);
        for row in rows {
            (0..TOTALS).for_each(|lane| totals[lane] += term(row[lane]));
        }
        totals.iter_mut().zip(rest).for_each(|(total, &weight)| *total += term(weight));
        sum += f64::from(fold_slice(&totals, 0.0, &|a, b| a + b));
    }
    sum
}

/// Inverts the cumulative distribution: first among the pieces, and then within one.
#[inline(always)]
fn draw(weights: &[f32], least: f32, [low, high]: [u32; 2]) -> usize {
    let uniform = ((u64::from(high) << 32 | u64::from(low)) >> 11) as f64 / (1u64 << 53) as f64;
    let mut left = uniform * sum_from(weights, least, |weight| weight);
    let mut pieces = Landing::new(&mut left);
    for piece in weights.chunks(PIECE) {
        if pieces.offer(sum_from(piece, least, |weight| weight)) {
            break;
        }
    }
    let (first, mut tokens) = (pieces.chosen * PIECE, Landing::new(&mut left));
    let mut candidates = weights[first..].iter().take(PIECE);
    candidates.any(|&weight| tokens.offer(if weight >= least { weight.into() } else { 0.0 }));
    first + tokens.chosen
}

/// Finds the item in which a running sum passes a point. If rounding leaves the point beyond them
/// all, it is the last item with any mass.
struct Landing<'a> {
    left: &'a mut f64,
    offered: usize,
    chosen: usize,
}

impl<'a> Landing<'a> {
    #[inline(always)]
    fn new(left: &'a mut f64) -> Self {
        Self { left, offered: 0, chosen: 0 }
    }

    /// Says whether the point lies in this item.
    #[inline(always)]
    fn offer(&mut self, mass: f64) -> bool {
        if mass > 0.0 {
            self.chosen = self.offered;
        }
        self.offered += 1;
        let is_hit = *self.left < mass;
        *self.left -= if is_hit { 0.0 } else { mass };
        is_hit
    }
}
