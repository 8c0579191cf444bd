//! Graphs: how they are built, what their ops mean, and how they are sealed and checked.
#![forbid(unsafe_code)]

mod builder;
mod composites;
mod condition;
mod conv_transpose;
mod copy;
pub(crate) mod decoding;
mod elementwise;
pub(crate) mod evaluate;
mod expr;
mod graphviz;
mod infer;
mod layout;
mod naming;
mod op;
mod print;
mod random;
pub(crate) mod recurrent;
mod scalar;
mod scan;
mod sealed;
mod state;
mod updates;
mod verify;
mod weights;
mod window;

pub use builder::{GraphBuilder, Value};
pub use expr::Expr;
pub use sealed::{Entry, Graph, TensorInfo};
pub use state::State;
pub use updates::Updates;
pub use window::Window;

pub(crate) use condition::Condition;
#[cfg(feature = "onnx")]
pub(crate) use naming::InitializerIdentity;
pub(crate) use naming::{Naming, OnnxIdentity, RESERVED, is_under, matches};
pub(crate) use op::{BinaryOp, Composite, FloatBits, Fused, Op, ReduceOp, ScanOp, UnaryOp};
pub(crate) use op::{Node, NodeId, Origin, Type, reachable};
pub(crate) use random::{mix, uniform};
pub(crate) use scalar::{Scalar, round_to, wrap_to};
pub(crate) use sealed::{Structure, live_nodes};
pub(crate) use state::Growth;
pub(crate) use verify::{scans_of, verify_nodes};
#[cfg(feature = "onnx")]
pub(crate) use weights::WeightsFile;
pub(crate) use weights::{InitialValue, InitialWeights};
pub(crate) use window::WindowAxis;
