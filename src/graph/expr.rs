//! Operators and method chains on values. They only record the builder's methods to call, so
//! each op is still defined once.

use super::{GraphBuilder, Origin, Scalar, Value};
use crate::error::Result;
use crate::tensor::{DType, Dim};
use std::panic::Location;
use std::sync::Arc;
use std::{fmt, ops};

/// A formula over [`Value`]s and numbers, which [`GraphBuilder::expr`] adds to a graph.
///
/// The operators `+ - * /` and the methods of `Value` make one. Writing it needs no builder and
/// cannot fail, so a whole formula takes one `?`. PPO's clipped loss is:
///
/// ```
/// # use steadygraph::{DType, GraphBuilder, shape};
/// # let mut g = GraphBuilder::new();
/// # let mut input = |name| g.input(name, DType::F32, shape!["batch"]);
/// # let (log_prob, old_log_prob, advantage) = (input("new")?, input("old")?, input("advantage")?);
/// let ratio = g.expr((log_prob - old_log_prob).exp())?;
/// let loss = g.expr(-(ratio * advantage).minimum(ratio.clamp(0.8, 1.2) * advantage).mean_all())?;
/// # assert_eq!(g.shape(loss)?, []);
/// # Ok::<(), steadygraph::Error>(())
/// ```
///
/// An operator consumes its operands. To use a result twice, as `ratio` is here, turn it into a
/// `Value`, which is `Copy`.
///
/// A number takes the element type of the value that it meets. A float that meets integers is an
/// error, as is an integer that their type cannot hold. On the left of an operator, a number is
/// an `f32` or an `i64`.
#[derive(Clone)]
#[must_use = "a formula adds nothing to a graph until it is passed to `GraphBuilder::expr`"]
pub struct Expr {
    /// A flat list, unlike a tree, cannot overflow the stack when it is built or dropped.
    postfix: Vec<PostfixItem>,
}

#[derive(Clone)]
enum PostfixItem {
    Operand(Operand),
    Method { arity: usize, line: &'static Location<'static>, typing: Typing, call: Arc<Method> },
}

type Method = dyn Fn(&mut GraphBuilder, &[Value]) -> Result<Value> + Send + Sync;

#[derive(Clone, Copy)]
enum Operand {
    Value(Value),
    Number(Scalar),
}

/// Which of a method's operands share an element type, and so give it to the numbers among them.
#[derive(Clone, Copy)]
enum Typing {
    All,
    /// The first is a condition, or the data that the others index.
    AllButFirst,
}

impl GraphBuilder {
    /// Adds the ops of a [formula](Expr), from left to right, and gives its result. An error names
    /// the source line of the operator or method that is at fault.
    #[track_caller]
    pub fn expr(&mut self, formula: impl Into<Expr>) -> Result<Value> {
        let mut stack = Vec::new();
        for token in formula.into().postfix {
            let operand = match token {
                PostfixItem::Operand(operand) => operand,
                PostfixItem::Method { arity, line, typing, call } => {
                    let operands = stack.split_off(stack.len() - arity);
                    let origin = self.origin.clone().unwrap_or(Origin { line, label: None });
                    Operand::Value(self.with_origin(origin, |g| {
                        let values = g.operand_values(&operands, typing)?;
                        call(g, &values)
                    })?)
                }
            };
            stack.push(operand);
        }
        Ok(self.operand_values(&stack, Typing::All)?[0])
    }

    /// Checks that the values are this builder's, and makes a constant of each number.
    #[track_caller]
    fn operand_values(&mut self, operands: &[Operand], typing: Typing) -> Result<Vec<Value>> {
        let (mut of_values, mut of_numbers) = (None, DType::I64);
        for (position, operand) in operands.iter().enumerate() {
            match *operand {
                Operand::Value(value) => {
                    let origin = self.origin();
                    let dtype = self.dtype(value).map_err(|cause| cause.context(origin))?;
                    if position > 0 || matches!(typing, Typing::All) {
                        of_values.get_or_insert(dtype);
                    }
                }
                Operand::Number(Scalar::Float(_)) => of_numbers = DType::F32,
                Operand::Number(Scalar::Int(_)) => {}
            }
        }
        let (dtype, mut values) = (of_values.unwrap_or(of_numbers), Vec::new());
        for operand in operands {
            values.push(match *operand {
                Operand::Value(value) => value,
                Operand::Number(number) if dtype.is_float() || number.cast(dtype) == number => {
                    self.scalar(number, dtype)?
                }
                Operand::Number(number) => {
                    return Err(self.invalid(format_args!(
                        "the number {number} is not of the other operand's type, {dtype}; \
                         cast that operand"
                    )));
                }
            });
        }
        Ok(values)
    }
}

impl Expr {
    #[track_caller]
    fn method<const N: usize>(
        operands: [Expr; N],
        typing: Typing,
        call: impl Fn(&mut GraphBuilder, [Value; N]) -> Result<Value> + Send + Sync + 'static,
    ) -> Self {
        // The first list is reused, so that a long sum is not copied for each term.
        let mut lists = operands.into_iter().map(|operand| operand.postfix);
        let mut postfix = lists.next().unwrap_or_default();
        postfix.extend(lists.flatten());
        let call = Arc::new(move |g: &mut GraphBuilder, values: &[Value]| {
            call(g, std::array::from_fn(|position| values[position]))
        });
        postfix.push(PostfixItem::Method { arity: N, line: Location::caller(), typing, call });
        Self { postfix }
    }
}

impl fmt::Debug for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Expr").finish_non_exhaustive()
    }
}

macro_rules! operands {
    ($($name:ident: $source:ty => $operand:expr,)*) => {$(
        impl From<$source> for Expr {
            fn from($name: $source) -> Self {
                Self { postfix: vec![PostfixItem::Operand($operand)] }
            }
        }
    )*};
}

operands! {
    value: Value => Operand::Value(value),
    number: f32 => Operand::Number(Scalar::Float(number)),
    number: f64 => Operand::Number(Scalar::Float(number as f32)),
    number: i32 => Operand::Number(Scalar::Int(number.into())),
    number: i64 => Operand::Number(Scalar::Int(number)),
}

/// An operator calls the builder's method of its name.
macro_rules! operator {
    (impl$(<$any:ident>)? $operator:ident::$name:ident($left:ty, $right:ty)) => {
        impl$(<$any: Into<Expr>>)? ops::$operator<$right> for $left {
            type Output = Expr;
            #[track_caller]
            fn $name(self, other: $right) -> Expr {
                Expr::method([self.into(), other.into()], Typing::All, |g, [a, b]| g.$name(a, b))
            }
        }
    };
}

/// The left side takes only one float type and one integer type. With two of either, the compiler
/// could not infer the type of `1.0 - x` in `(1.0 - x).exp()`.
macro_rules! operators {
    ($tensor:ty: $($operator:ident::$name:ident),*) => {
        $(
            operator!(impl<T> $operator::$name($tensor, T));
            operator!(impl $operator::$name(f32, $tensor));
            operator!(impl $operator::$name(i64, $tensor));
        )*

        impl ops::Neg for $tensor {
            type Output = Expr;
            #[track_caller]
            fn neg(self) -> Expr {
                Expr::method([self.into()], Typing::All, |g, [x]| g.neg(x))
            }
        }
    };
}

operators!(Value: Add::add, Sub::sub, Mul::mul, Div::div);
operators!(Expr: Add::add, Sub::sub, Mul::mul, Div::div);

/// Gives a type the builder's methods of these names, with `self` as their first operand. In the
/// parentheses are the further operands, and after a `;` the plain arguments. A slice is in brackets.
macro_rules! methods {
    ($tensor:ty, $typing:ident: $(
        $name:ident($($operand:ident),* $(; $($argument:ident: $type:ty),*)?)
        $([$slice:ident: $item:ty])?
    ),*) => {
        impl $tensor {$(
            #[doc = concat!("[`GraphBuilder::", stringify!($name), "`], in a [formula](Expr).")]
            #[track_caller]
            pub fn $name(
                self,
                $($operand: impl Into<Expr>,)* $($($argument: $type,)*)? $($slice: &[$item])?
            ) -> Expr {
                $(let $slice = $slice.to_vec();)?
                let operands = [self.into(), $($operand.into()),*];
                Expr::method(operands, Typing::$typing, move |g, [x, $($operand),*]| {
                    g.$name(x, $($operand,)* $($($argument,)*)? $(&$slice)?)
                })
            }
        )*}
    };
    ($tensor:ty) => {
        methods! { $tensor, All:
            abs(), floor(), round(), square(), sqrt(), exp(), log(), log1p(), erf(), sin(), cos(),
            pow(exponent), maximum(other), minimum(other), clamp(low, high),
            equal(other), less(other), less_equal(other), greater(other), greater_equal(other),
            cast(; dtype: DType), stop_gradient(),
            relu(), leaky_relu(; slope: f32), elu(; alpha: f32), gelu(), gelu_tanh(), silu(),
            softplus(), sigmoid(), tanh(), softmax(; axis: isize), log_softmax(; axis: isize),
            standardize(; axis: isize, epsilon: f32), matmul(other),
            sum()[axes: isize], mean()[axes: isize], max()[axes: isize], min()[axes: isize],
            sum_all(), mean_all(), argmax(; axis: isize),
            reshape()[shape: Dim], broadcast()[shape: Dim], transpose()[order: usize],
            unsqueeze(; axis: isize), squeeze(; axis: isize)
        }
        methods! { $tensor, AllButFirst:
            select(if_true, if_false),
            gather(indices; axis: isize), gather_elements(indices; axis: isize)
        }
    };
}

methods!(Value);
methods!(Expr);
