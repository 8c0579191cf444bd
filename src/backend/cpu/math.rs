//! Vector versions of the unary functions.
//!
//! | function | largest error against the exact result |
//! |---|---|
//! | `exp` | 2 ULP |
//! | `sigmoid` | 4 ULP; results below the smallest normal float may be 0 |
//! | `tanh` | 7 ULP |
//! | `erf` | 7 ULP |
//! | `gelu` | 8 + x² ULP; results below 1e-36 may be 0 |
//!
//! The coefficients are minimax fits of the relative error. All pass NaN on, and the first four
//! reach their limits exactly. The functions that are not listed round correctly or come from `libm`.

use super::isa::Isa;
use super::simd::{load_padded, store_first};
use super::vector::{Mask, Vector};
use crate::graph::UnaryOp;
use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E};

/// Horner's rule. The coefficients go from the constant term up.
#[inline(always)]
fn polynomial<I: Isa, const N: usize>(isa: I, x: I::Vector, coefficients: [f32; N]) -> I::Vector {
    let mut sum = isa.splat(coefficients[N - 1]);
    for index in (0..N - 1).rev() {
        sum = sum.mul_add(x, isa.splat(coefficients[index]));
    }
    sum
}

#[inline(always)]
pub(super) fn relu<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    at_least(isa, 0.0, x)
}

/// On these architectures the min and max instructions propagate a NaN in their second operand.
const HAS_NAN_SAFE_MIN_MAX: bool = cfg!(any(target_arch = "x86_64", target_arch = "aarch64"));

/// The gradient of the input of ReLU, tanh or ELU, from their result `y` and its gradient.
#[inline(always)]
pub(super) fn gated<I: Isa>(isa: I, op: UnaryOp, dy: I::Vector, y: I::Vector) -> I::Vector {
    let (zero, one) = (isa.splat(0.0), isa.splat(1.0));
    match op {
        UnaryOp::Tanh => dy * (one - y * y),
        UnaryOp::Elu => dy * y.simd_le(zero).select(y + one, one),
        _ => y.simd_le(zero).select(zero, dy),
    }
}

/// Propagates a NaN in `x`. The bound must not be NaN.
#[inline(always)]
pub(super) fn at_least<I: Isa>(isa: I, bound: f32, x: I::Vector) -> I::Vector {
    let bound = isa.splat(bound);
    if HAS_NAN_SAFE_MIN_MAX { bound.max(x) } else { x.simd_lt(bound).select(bound, x) }
}

#[inline(always)]
pub(super) fn at_most<I: Isa>(isa: I, bound: f32, x: I::Vector) -> I::Vector {
    let bound = isa.splat(bound);
    if HAS_NAN_SAFE_MIN_MAX { bound.min(x) } else { x.simd_gt(bound).select(bound, x) }
}

/// Propagates NaN, as [`BinaryOp::Max`](crate::graph::BinaryOp::Max) does.
#[inline(always)]
pub(super) fn max<I: Isa>(a: I::Vector, b: I::Vector) -> I::Vector {
    (a.simd_gt(b) | a.simd_ne(a)).select(a, b)
}

/// Passes over a NaN in `x`. `max` must not be NaN.
#[inline(always)]
pub(super) fn max_of_numbers<I: Isa>(max: I::Vector, x: I::Vector) -> I::Vector {
    if cfg!(target_arch = "x86_64") { x.max(max) } else { x.simd_gt(max).select(x, max) }
}

#[inline(always)]
pub(super) fn min<I: Isa>(a: I::Vector, b: I::Vector) -> I::Vector {
    (a.simd_lt(b) | a.simd_ne(a)).select(a, b)
}

/// With `x = n ln 2 + r`, this is `2^n` times a polynomial in `r`.
#[inline(always)]
pub(super) fn exp<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    /// Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    /// `ln 2` in two parts, the first so short that its multiples are exact.
    const LN_2: [f32; 2] = [45_426.0 / 65_536.0, 1.428_606_8e-6];
    const TAYLOR_LIKE: [f32; 7] =
        [1.0, 1.0, 0.499_999_94, 0.166_665_21, 0.041_668_39, 0.008_368_735, 0.001_381_456];
    // Below the lower bound the result is 0. Computing it as such would be a slow underflow.
    let vanishes = x.simd_lt(isa.splat(-104.0));
    let x = vanishes.select(isa.splat(0.0), at_most(isa, 89.0, x));
    let shifted = x.mul_add(isa.splat(LOG2_E), isa.splat(ROUNDER));
    let n = shifted - isa.splat(ROUNDER);
    let r = n.mul_add(isa.splat(-LN_2[1]), n.mul_add(isa.splat(-LN_2[0]), x));
    let power = polynomial(isa, r, TAYLOR_LIKE);
    if let Some(scaled) = power.times_power_of_two(n) {
        return vanishes.select(isa.splat(0.0), scaled);
    }
    // `2^n` as two factors, so that neither leaves the range of normal floats.
    let exponents = shifted.bits_sub(isa.splat(f32::from_bits(ROUNDER.to_bits() - 2 * 127)));
    let half = exponents.bits_shr(1);
    let scaled = power * half.bits_shl(23);
    vanishes.select(isa.splat(0.0), scaled * exponents.bits_sub(half).bits_shl(23))
}

#[inline(always)]
pub(super) fn sigmoid<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    isa.splat(1.0) / (isa.splat(1.0) + exp(isa, -x))
}

#[inline(always)]
pub(super) fn elu<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    x.simd_le(isa.splat(0.0)).select(exp(isa, x) - isa.splat(1.0), x)
}

/// An odd function that tends to ±1, as `x P(x²) / Q(x²)`. At `limit` that is well above 1.
#[inline(always)]
fn saturating_ratio<I: Isa, const N: usize>(
    isa: I,
    x: I::Vector,
    limit: f32,
    [p, q]: [[f32; N]; 2],
) -> I::Vector {
    let x = at_most(isa, limit, at_least(isa, -limit, x));
    let ratio = x * polynomial(isa, x * x, p) / polynomial(isa, x * x, q);
    at_most(isa, 1.0, at_least(isa, -1.0, ratio))
}

#[inline(always)]
pub(super) fn tanh<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    let p = [1.0, 0.133_826_87, 0.003_497_457_8, 2.063_582_4e-5, 1.338_429_3e-8];
    let q = [1.0, 0.467_160_08, 0.025_884_362, 0.000_328_851_75, 7.790_25e-7];
    saturating_ratio(isa, x, 10.0, [p, q])
}

#[inline(always)]
fn erf<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    let p = [
        FRAC_2_SQRT_PI,
        0.190_246_13,
        0.052_719_224,
        0.003_756_301,
        2.842_409_3e-4,
        2.045_693_5e-6,
    ];
    let q = [1.0, 0.501_934_2, 0.114_035_14, 0.014_951_186, 0.001_159_457, 3.801_260_4e-5];
    saturating_ratio(isa, x, 4.5, [p, q])
}

/// The normal distribution's tail beyond `|x|` is `exp(-x² / 2)` times a polynomial in `t`. Taking
/// that and not `erf` keeps small results accurate.
#[inline(always)]
fn gelu<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    let p = [
        0.124_662_37,
        0.124_903,
        0.109_674_424,
        0.105_395_734,
        -0.004_511_713_5,
        0.140_345_57,
        -0.135_795_76,
        0.035_326_466,
    ];
    let one = isa.splat(1.0);
    let t = one / x.abs().mul_add(isa.splat(0.3125), one);
    let tail = exp(isa, x * x * isa.splat(-0.5)) * (t * polynomial(isa, t, p));
    x * x.simd_lt(isa.splat(0.0)).select(tail, one - tail)
}

#[inline(never)]
pub(super) fn apply_in_place<I: Isa>(isa: I, op: UnaryOp, values: &mut [f32]) {
    macro_rules! by_vector {
        ($x:ident => $result:expr) => {
            map_vectors(
                isa,
                values,
                #[inline(always)]
                |$x| $result,
            )
        };
    }
    isa.vectorize(
        #[inline(always)]
        || match op {
            UnaryOp::Neg => by_vector!(x => -x),
            UnaryOp::Abs => by_vector!(x => x.abs()),
            UnaryOp::Relu => by_vector!(x => relu(isa, x)),
            UnaryOp::Floor => by_vector!(x => x.floor()),
            UnaryOp::Round => by_vector!(x => x.round_ties_even()),
            UnaryOp::Sqrt => by_vector!(x => x.sqrt()),
            UnaryOp::Exp => by_vector!(x => exp(isa, x)),
            UnaryOp::Tanh => by_vector!(x => tanh(isa, x)),
            UnaryOp::Sigmoid => by_vector!(x => sigmoid(isa, x)),
            UnaryOp::Erf => by_vector!(x => erf(isa, x)),
            UnaryOp::Gelu => by_vector!(x => gelu(isa, x)),
            UnaryOp::Elu => by_vector!(x => elu(isa, x)),
            UnaryOp::Log | UnaryOp::Log1p | UnaryOp::Sin | UnaryOp::Cos => {
                values.iter_mut().for_each(|value| *value = op.on_float(*value));
            }
        },
    );
}

#[inline(always)]
pub(super) fn map_vectors<I: Isa>(
    isa: I,
    values: &mut [f32],
    function: impl Fn(I::Vector) -> I::Vector,
) {
    let mut vectors = values.chunks_exact_mut(I::LANES);
    for lanes in &mut vectors {
        function(isa.load(lanes)).store_slice(lanes);
    }
    let rest = vectors.into_remainder();
    if !rest.is_empty() {
        store_first(isa, function(load_padded(isa, rest, 0.0)), rest);
    }
}

/// Whether each magnitude is below the bound, which NaN is not.
pub(super) fn all_below<I: Isa>(isa: I, values: &[f32], bound: f32) -> bool {
    isa.vectorize(
        #[inline(always)]
        || {
            let magnitudes = values.iter().map(|value| value.abs().to_bits() as i32);
            magnitudes.fold(0, i32::max) < bound.to_bits() as i32
        },
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::cpu::isa::{AnyIsa, with_isa};

    /// Set `STEADYGRAPH_EVERY_FLOAT` to try all of them, which takes minutes.
    fn worst_error(any_isa: AnyIsa, op: UnaryOp, exact: fn(f64) -> f64) -> (f64, f32) {
        let step = if std::env::var_os("STEADYGRAPH_EVERY_FLOAT").is_some() { 1 } else { 1999 };
        let mut worst = (0.0, 0.0);
        for high in 0..1u32 << 10 {
            let bits = (0..1 << 22).step_by(step).map(|low| high << 22 | low);
            let inputs: Vec<f32> = bits.map(f32::from_bits).collect();
            let mut outputs = inputs.clone();
            with_isa!(any_isa, isa => apply_in_place(isa, op, &mut outputs));
            for (x, y) in inputs.into_iter().zip(outputs) {
                let wanted = exact(x.into());
                let nearest = (wanted as f32).abs();
                if !nearest.is_finite() {
                    assert!(y == wanted as f32 || (y.is_nan() && x.is_nan()), "{op:?}({x}) = {y}");
                } else if op != UnaryOp::Sigmoid || nearest.is_normal() || y != 0.0 {
                    let error =
                        (f64::from(y) - wanted).abs() / f64::from(nearest.next_up() - nearest);
                    assert!(
                        !error.is_nan() && (op == UnaryOp::Exp || y.abs() <= 1.0),
                        "{op:?}({x})"
                    );
                    worst = if error > worst.0 { (error, x) } else { worst };
                }
            }
        }
        worst
    }

    #[test]
    fn errors_are_within_the_stated_bounds() {
        let bounds = [
            (UnaryOp::Exp, f64::exp as fn(f64) -> f64, 2.0),
            (UnaryOp::Sigmoid, |x| 1.0 / (1.0 + (-x).exp()), 4.0),
            (UnaryOp::Tanh, f64::tanh, 7.0),
            (UnaryOp::Erf, libm::erf, 7.0),
        ];
        for (name, any_isa) in AnyIsa::all() {
            for (op, exact, bound) in bounds {
                let (error, at) = worst_error(any_isa, op, exact);
                println!("{name}: {op:?} is off by {error:.2} ULP at {at}");
                assert!(error <= bound);
            }
        }
    }

    #[test]
    fn gelu_is_within_its_stated_bound() {
        let inputs: Vec<f32> = (-130_000..130_000).map(|step| step as f32 / 10_007.0).collect();
        for (name, any_isa) in AnyIsa::all() {
            let mut outputs = inputs.clone();
            with_isa!(any_isa, isa => apply_in_place(isa, UnaryOp::Gelu, &mut outputs));
            for (&x, y) in inputs.iter().zip(outputs) {
                let wanted = UnaryOp::Gelu.on_float(x);
                let allowed = (8.0 + x * x) * (wanted.abs().next_up() - wanted.abs());
                assert!((y - wanted).abs() <= allowed.max(1e-36), "{name}: gelu({x}) = {y}");
            }
        }
    }

    #[test]
    fn limits_are_reached_exactly() {
        let infinity = f32::INFINITY;
        let limits = [
            (UnaryOp::Exp, [0.0, 1.0, infinity]),
            (UnaryOp::Sigmoid, [0.0, 0.5, 1.0]),
            (UnaryOp::Tanh, [-1.0, 0.0, 1.0]),
            (UnaryOp::Erf, [-1.0, 0.0, 1.0]),
        ];
        for (name, any_isa) in AnyIsa::all() {
            for (op, wanted) in limits {
                let mut values = [-infinity, 0.0, infinity];
                with_isa!(any_isa, isa => apply_in_place(isa, op, &mut values));
                assert_eq!(values, wanted, "{name}: {op:?}");
            }
        }
    }
}
