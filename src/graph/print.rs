//! The readable form of a graph: one line per node, with its type and where it was made.

use super::{Graph, Op, Scalar, ScanOp, WindowAxis};
use crate::tensor::{Dim, bracketed};
use std::fmt;

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lower = |op: &dyn fmt::Debug| format!("{op:?}").to_lowercase();
        match self {
            Self::Input(name) => write!(f, "input {name:?}"),
            Self::Constant(tensor) if tensor.len() == 1 => {
                write!(f, "constant {}", Scalar::read(tensor.dtype(), tensor.bytes(), 0))
            }
            Self::Constant(_) => f.write_str("constant"),
            Self::Size(dim) => write!(f, "size {dim}"),
            Self::Iota(_) => f.write_str("iota"),
            Self::Random { stream, .. } => write!(f, "random stream {stream}"),
            Self::Variable(_) => f.write_str("variable"),
            Self::Slot(_) => f.write_str("slot"),
            Self::Assign => f.write_str("assign"),
            Self::Update => f.write_str("assign in place"),
            Self::AssertFinite(subject) => write!(f, "guard {subject}"),
            Self::Assume(condition) => write!(f, "assume {condition}"),
            Self::AssertZero(_) => f.write_str("require"),
            Self::Dropout(probability) => write!(f, "dropout of {probability:?} in training"),
            Self::SelectByMode => f.write_str("by mode"),
            Self::StopGradient => f.write_str("stop gradient"),
            Self::BatchNorm { .. } => f.write_str("is batch norm"),
            Self::Unary(op) => f.write_str(&lower(op)),
            Self::Binary(op) => f.write_str(&lower(op)),
            Self::Select => f.write_str("select"),
            Self::Cast(dtype) => write!(f, "cast to {dtype}"),
            Self::Reduce { op, axis } => write!(f, "{} over axis {axis}", lower(op)),
            Self::MatMul => f.write_str("matmul"),
            Self::Conv { strides, groups } => {
                write!(f, "conv {}, {groups} group(s)", describe_window(strides))
            }
            Self::Pool { op, kernel, strides } => {
                write!(f, "{} pool of {}", lower(op), describe_pool(kernel, strides))
            }
            Self::Reshape(shape) => write!(f, "reshape to {}", bracketed(shape)),
            Self::Transpose(order) => write!(f, "transpose {}", bracketed(order)),
            Self::Broadcast(shape) => write!(f, "broadcast to {}", bracketed(shape)),
            Self::Slice { axis, start, length, step } => {
                write!(f, "slice axis {axis} from {start}, {length} long, step {step}")
            }
            Self::Concat { axis } => write!(f, "concat on axis {axis}"),
            Self::Gather { axis } => write!(f, "gather on axis {axis}"),
            Self::GatherElements { axis } => write!(f, "gather elements on axis {axis}"),
            Self::Scatter { axis, per_element, combine } => {
                write!(f, "scatter{} on axis {axis}", if *per_element { " elements" } else { "" })?;
                combine.iter().try_for_each(|op| write!(f, " with {}", lower(op)))
            }
            Self::Scan(ScanOp::Item { scan }) => write!(f, "item of scan {scan}"),
            Self::Scan(ScanOp::Carry { scan, index }) => write!(f, "carry {index} of scan {scan}"),
            Self::Scan(ScanOp::Loop { scan, length, reverse, .. }) => {
                let direction = if *reverse { " in reverse" } else { "" };
                write!(f, "scan {scan}, {length} iterations{direction}")
            }
            Self::Scan(ScanOp::Last) => f.write_str("last"),
            Self::Scan(ScanOp::Stacked { .. }) => f.write_str("stacked"),
            Self::BatchNormInTraining => f.write_str("is batch norm in training"),
            Self::MaxPoolGradient { kernel, strides } => {
                write!(f, "is the gradient of max pool {}", describe_pool(kernel, strides))
            }
            Self::Composite(kind) => write!(f, "is {}", lower(kind)),
            Self::Decoding(op) => f.write_str(&lower(op)),
            Self::Fused(kind) => write!(f, "fused {}", lower(kind)),
        }
    }
}

fn describe_pool(kernel: &[Dim], strides: &[WindowAxis]) -> String {
    format!("{} {}", bracketed(kernel), describe_window(strides))
}

fn describe_window(strides: &[WindowAxis]) -> String {
    let list =
        |part: fn(&WindowAxis) -> String| bracketed(&strides.iter().map(part).collect::<Vec<_>>());
    format!(
        "stride {} padding {} dilation {}",
        list(|axis| axis.step.to_string()),
        list(|axis| format!("{}+{}", axis.padding[0], axis.padding[1])),
        list(|axis| axis.dilation.to_string())
    )
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let numbered = |ids: &mut dyn Iterator<Item = usize>| {
            ids.map(|id| format!("%{id}")).collect::<Vec<_>>().join(", ")
        };
        for (id, node) in self.structure.nodes.iter().enumerate() {
            let mut line = format!("%{id} = {}", node.op);
            if let Op::Variable(index) | Op::Slot(index) = node.op {
                line += &format!(" {:?}", self.variables()[index].name());
            }
            if !node.operands.is_empty() {
                line += &format!(" ({})", numbered(&mut node.operands.iter().copied()));
            }
            writeln!(f, "{line:<48} {:<20} # {}", node.ty.to_string(), node.origin)?;
        }
        for entry in self.entries() {
            let outputs = entry.outputs().iter().map(|output| output.node);
            let outputs = numbered(&mut outputs.chain(entry.updates.nodes.iter().copied()));
            writeln!(f, "entry {entry} = {outputs}")?;
            for (state, next) in entry.state().iter().zip(&entry.next_state) {
                writeln!(f, "  state {state} becomes %{}", next.node)?;
            }
        }
        Ok(())
    }
}
