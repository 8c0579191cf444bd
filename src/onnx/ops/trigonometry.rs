//! The inverse trigonometric functions, and the hyperbolic ones with their inverses.
//!
//! They are composites, in forms that neither cancel near 0 or 1 nor overflow before the result
//! does. A branch that is not selected gets a harmless operand, since an infinity in it would still
//! make the gradient NaN.

use super::Handler::One;
use super::arithmetic::formula;
use super::{NodeContext, OpTable};
use crate::error::Result;
use crate::graph::{Expr, Value};
use std::f32::consts::{FRAC_PI_2, LN_2};

pub(super) const OPS: OpTable = &[
    ("Acos", One(|c| atan_of(c, |x| ((1 - x) / (1 + x)).sqrt()).and_then(|y| c.add(y, y)))),
    ("Acosh", One(acosh)),
    ("Asin", One(|c| atan_of(c, |x| x / ((1 - x) * (1 + x)).sqrt()))),
    ("Asinh", One(asinh)),
    ("Atan", One(|c| atan_of(c, Expr::from))),
    ("Atanh", One(|c| formula(c, |x| (x.log1p() - (-x).log1p()) * 0.5))),
    ("Cosh", One(|c| halved_exponentials(c).and_then(|[up, down]| c.add(up, down)))),
    ("Sinh", One(sinh)),
];

/// `atan(x) / x` in powers of `x²`, interpolated at Chebyshev's points for `|x| <= 1`. The last two
/// terms serve the gradient, which is this polynomial's.
const ATAN: [f32; 11] = [
    1.0,
    -0.333_333_34,
    0.199_999_5,
    -0.142_840_04,
    0.110_882_62,
    -0.089_318_27,
    0.070_319_14,
    -0.048_960_514,
    0.026_305_001,
    -0.009_144_629,
    0.001_488_691_9,
];
/// Taylor's series of `sinh(x) / x` in powers of `x²`, which suffices for `|x| < 1`.
const SINH: [f32; 6] =
    [1.0, 1.0 / 6.0, 1.0 / 120.0, 1.0 / 5040.0, 1.0 / 362_880.0, 1.0 / 39_916_800.0];
/// From here on, `asinh` and `acosh` round to `log(2 x)`.
const LARGE: f32 = 1e9;

/// Gives `x` times a polynomial in `x²`.
fn odd_polynomial(c: &mut NodeContext, x: Value, coefficients: &[f32]) -> Result<Value> {
    let square = c.square(x)?;
    let terms = coefficients.iter().rev().map(|&coefficient| Expr::from(coefficient));
    let sum = terms.reduce(|sum, coefficient| sum * square + coefficient);
    c.expr(sum.into_iter().fold(Expr::from(x), |x, sum| x * sum))
}

fn atan_of(c: &mut NodeContext, tangent: fn(Value) -> Expr) -> Result<Value> {
    let x = formula(c, tangent)?;
    let is_steep = c.expr(x.abs().greater(1))?;
    let reduced = c.expr(is_steep.select(-1 / is_steep.select(x, 1), x))?;
    let angle = odd_polynomial(c, reduced, &ATAN)?;
    c.expr(is_steep.select(x.less(0).select(-FRAC_PI_2, FRAC_PI_2) + angle, angle))
}

/// Gives `exp(x) / 2` and `exp(-x) / 2`, which are finite a little beyond where `exp` overflows.
fn halved_exponentials(c: &mut NodeContext) -> Result<[Value; 2]> {
    let x = c.arg(0)?;
    let (up, down) = (c.expr((x * 0.5).exp())?, c.expr((x * -0.5).exp())?);
    Ok([c.expr(up * 0.5 * up)?, c.expr(down * 0.5 * down)?])
}

fn sinh(c: &mut NodeContext) -> Result<Value> {
    let (x, [up, down]) = (c.arg(0)?, halved_exponentials(c)?);
    let is_small = c.expr(x.abs().less(1))?;
    let small = c.expr(is_small.select(x, 0))?;
    let series = odd_polynomial(c, small, &SINH)?;
    c.expr(is_small.select(series, up - down))
}

/// Gives `log(1 + excess(x))`, or `log(2 x)` where `x` is large.
fn area(c: &mut NodeContext, x: Value, excess: fn(Value) -> Expr) -> Result<Value> {
    let is_large = c.expr(x.greater(LARGE))?;
    let moderate = c.expr(is_large.select(2, x))?;
    let logarithm = c.expr(is_large.select(x, excess(moderate)).log1p())?;
    c.expr(is_large.select(logarithm + LN_2, logarithm))
}

fn asinh(c: &mut NodeContext) -> Result<Value> {
    // Unlike `abs`, a product with the sign has the right slope at 0.
    let (x, sign) = (c.arg(0)?, formula(c, |x| x.less(0).select(-1.0, 1.0))?);
    let size = c.mul(x, sign)?;
    let result = area(c, size, |x| x * (1 + x / (1 + (1 + x.square()).sqrt())))?;
    c.mul(result, sign)
}

fn acosh(c: &mut NodeContext) -> Result<Value> {
    let x = c.arg(0)?;
    area(c, x, |x| (x - 1) + (x - 1).sqrt() * (x + 1).sqrt())
}
