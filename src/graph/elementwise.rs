//! The builder's elementwise ops.

use super::{BinaryOp, Expr, GraphBuilder, Op, UnaryOp, Value};
use crate::error::Result;
use crate::tensor::DType;

macro_rules! unary_methods {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&mut self, x: Value) -> Result<Value> {
            self.unary(UnaryOp::$op, x)
        }
    )*};
}

macro_rules! binary_methods {
    ($($(#[$doc:meta])* $name:ident => $op:ident,)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&mut self, a: Value, b: Value) -> Result<Value> {
            self.binary(BinaryOp::$op, a, b)
        }
    )*};
}

impl GraphBuilder {
    unary_methods! {
        /// `-x`
        neg => Neg,
        /// `|x|`
        abs => Abs,
        /// `max(x, 0)`
        relu => Relu,
        /// Rounds down.
        floor => Floor,
        /// Rounds to the nearest integer, and halves to the even one.
        round => Round,
        /// The square root.
        sqrt => Sqrt,
        /// `e` to the power `x`, within 2 ULP.
        exp => Exp,
        /// The natural logarithm.
        log => Log,
        /// `log(1 + x)`, which stays accurate near 0.
        log1p => Log1p,
        /// The hyperbolic tangent, within 7 ULP and never outside `[-1, 1]`.
        tanh => Tanh,
        /// `1 / (1 + exp(-x))`, within 4 ULP.
        sigmoid => Sigmoid,
        /// The error function.
        erf => Erf,
        /// The Gaussian error linear unit, within `8 + x²` ULP.
        gelu => Gelu,
        /// The sine.
        sin => Sin,
        /// The cosine.
        cos => Cos,
    }

    binary_methods! {
        /// `a + b`. Integers wrap.
        add => Add,
        /// `a - b`
        sub => Sub,
        /// `a * b`
        mul => Mul,
        /// `a / b`. Integers truncate, and give 0 where `b` is 0.
        div => Div,
        /// `a` to the power `b`.
        pow => Pow,
        /// The larger of the two, or NaN if either is. On bools this is "or".
        maximum => Max,
        /// The smaller of the two, or NaN if either is. On bools this is "and".
        minimum => Min,
        /// `a == b`
        equal => Equal,
        /// `a < b`
        less => Less,
        /// `a <= b`
        less_equal => LessEqual,
    }

    /// `a > b`
    #[track_caller]
    pub fn greater(&mut self, a: Value, b: Value) -> Result<Value> {
        self.less(b, a)
    }

    /// `a >= b`
    #[track_caller]
    pub fn greater_equal(&mut self, a: Value, b: Value) -> Result<Value> {
        self.less_equal(b, a)
    }

    /// `x * x`
    #[track_caller]
    pub fn square(&mut self, x: Value) -> Result<Value> {
        self.mul(x, x)
    }

    /// `minimum(maximum(x, low), high)`, for bounds that are numbers or values. An element that
    /// equals a bound gets half of its gradient, as in candle and JAX.
    #[track_caller]
    pub fn clamp(
        &mut self,
        x: Value,
        low: impl Into<Expr>,
        high: impl Into<Expr>,
    ) -> Result<Value> {
        self.expr(x.maximum(low).minimum(high))
    }

    /// `a` where `condition` is true, and `b` elsewhere.
    #[track_caller]
    pub fn select(&mut self, condition: Value, a: Value, b: Value) -> Result<Value> {
        self.apply_broadcasting(Op::Select, &[condition, a, b])
    }

    /// `x`, as a value that gradients treat as constant.
    #[track_caller]
    pub fn stop_gradient(&mut self, x: Value) -> Result<Value> {
        self.apply(Op::StopGradient, &[x])
    }

    /// Converts the elements. Floats truncate to integers, and anything but 0 is true.
    #[track_caller]
    pub fn cast(&mut self, x: Value, dtype: DType) -> Result<Value> {
        match self.dtype(x)? == dtype {
            true => Ok(x),
            false => self.apply(Op::Cast(dtype), &[x]),
        }
    }

    /// The primitive takes only floats, so the ops that make sense for integers are written in
    /// other ops.
    #[track_caller]
    pub(crate) fn unary(&mut self, op: UnaryOp, x: Value) -> Result<Value> {
        match (op, self.dtype(x)?.is_float()) {
            (UnaryOp::Neg, false) => self.with_number(BinaryOp::Mul, x, -1.0),
            (UnaryOp::Relu, false) => self.expr(x.maximum(0)),
            (UnaryOp::Abs, false) => self.expr(x.less(0).select(-x, x)),
            _ => self.apply(Op::Unary(op), &[x]),
        }
    }

    #[track_caller]
    pub(crate) fn binary(&mut self, op: BinaryOp, a: Value, b: Value) -> Result<Value> {
        self.apply_broadcasting(Op::Binary(op), &[a, b])
    }

    /// `x op number`, for an op that is chosen at run time. Unlike in a formula, the number is
    /// truncated if `x` holds integers.
    #[track_caller]
    pub(crate) fn with_number(&mut self, op: BinaryOp, x: Value, number: f64) -> Result<Value> {
        let number = self.scalar_like(x, number)?;
        self.binary(op, x, number)
    }

    #[track_caller]
    fn apply_broadcasting(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        let mut shape = Vec::new();
        for &operand in operands {
            shape = self.common_shape(&shape, &self.shape(operand)?)?;
        }
        let mut broadcasted = Vec::new();
        for &operand in operands {
            broadcasted.push(self.broadcast(operand, &shape)?);
        }
        self.apply(op, &broadcasted)
    }
}
