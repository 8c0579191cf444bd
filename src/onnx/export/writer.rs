//! Writing ONNX nodes, and the ones that compute symbolic dimensions from the inputs' shapes.

use crate::error::Result;
use crate::graph::{Entry, TensorInfo};
use crate::onnx::{proto, tensors};
use crate::tensor::{DType, Dim, DimNode, Element, Tensor};
use std::collections::HashMap;

pub(super) mod attribute {
    use crate::onnx::proto::{self, Attribute, kind};

    fn of_kind(name: &str, kind: i32) -> Attribute {
        Attribute { name: name.into(), kind, ..Attribute::default() }
    }

    pub(in crate::onnx) fn float(name: &str, value: f32) -> Attribute {
        Attribute { float: Some(value), ..of_kind(name, kind::FLOAT) }
    }

    pub(in crate::onnx) fn int(name: &str, value: i64) -> Attribute {
        Attribute { int: Some(value), ..of_kind(name, kind::INT) }
    }

    pub(in crate::onnx) fn text(name: &str, value: &str) -> Attribute {
        Attribute { text: value.into(), ..of_kind(name, kind::TEXT) }
    }

    pub(super) fn tensor(name: &str, value: proto::Tensor) -> Attribute {
        Attribute { tensor: Some(value), ..of_kind(name, kind::TENSOR) }
    }

    pub(in crate::onnx) fn graph(name: &str, value: proto::Graph) -> Attribute {
        Attribute { graph: Some(value), ..of_kind(name, kind::GRAPH) }
    }

    pub(in crate::onnx) fn ints(name: &str, ints: Vec<i64>) -> Attribute {
        Attribute { ints, ..of_kind(name, kind::INTS) }
    }
}

pub(super) struct NodeWriter<'a> {
    entry: &'a Entry,
    pub(super) main: Vec<proto::Node>,
    /// The body of the scan that is being written.
    body: Vec<proto::Node>,
    pub(super) is_in_body: bool,
    names: usize,
    shapes: HashMap<Vec<Dim>, String>,
}

impl<'a> NodeWriter<'a> {
    pub(super) fn new(entry: &'a Entry) -> Self {
        Self {
            entry,
            main: Vec::new(),
            body: Vec::new(),
            is_in_body: false,
            names: 0,
            shapes: HashMap::new(),
        }
    }

    pub(super) fn end_body(&mut self) -> Vec<proto::Node> {
        self.is_in_body = false;
        std::mem::take(&mut self.body)
    }

    pub(super) fn fresh_name(&mut self) -> String {
        self.names += 1;
        format!("steadygraph/{}", self.names)
    }

    /// Adds a node with one output, and gives the name of that.
    pub(super) fn emit(
        &mut self,
        op: &str,
        inputs: &[&str],
        attributes: Vec<proto::Attribute>,
    ) -> String {
        let output = self.fresh_name();
        self.emit_as(op, inputs, vec![output.clone()], attributes);
        output
    }

    /// As [`emit`](Self::emit), with one of the [marks](proto::mark) for training.
    pub(super) fn emit_marked(&mut self, op: &str, inputs: &[&str], mark: &str) -> String {
        let output = self.emit(op, inputs, Vec::new());
        let property = proto::Property { key: proto::mark::KEY.into(), value: mark.into() };
        let nodes = if self.is_in_body { &mut self.body } else { &mut self.main };
        nodes.last_mut().into_iter().for_each(|node| node.metadata.push(property.clone()));
        output
    }

    pub(super) fn emit_as(
        &mut self,
        op: &str,
        inputs: &[&str],
        outputs: Vec<String>,
        attributes: Vec<proto::Attribute>,
    ) {
        let inputs = inputs.iter().map(|&input| input.into()).collect();
        let node = proto::Node {
            op_type: op.into(),
            inputs,
            outputs,
            attributes,
            ..proto::Node::default()
        };
        if self.is_in_body { &mut self.body } else { &mut self.main }.push(node);
    }

    pub(super) fn constant(&mut self, tensor: &Tensor) -> String {
        self.emit("Constant", &[], vec![attribute::tensor("value", tensors::encode("", tensor))])
    }

    pub(super) fn scalar<T: Element>(&mut self, value: T) -> Result<String> {
        Ok(self.constant(&Tensor::new(&[value], &[])?))
    }

    /// Emits a vector of the values that these dimensions have in a run.
    pub(super) fn dims(&mut self, dims: &[Dim]) -> String {
        if let Some(known) = self.shapes.get(dims) {
            return known.clone();
        }
        // The vector is emitted outside any scan, so that all later nodes can use it.
        let was_in_body = std::mem::take(&mut self.is_in_body);
        let name = match (dims.iter().map(Dim::fixed).collect(), dims) {
            (Some::<Vec<i64>>(numbers), _) => {
                let (dims, data_type) = (vec![numbers.len() as i64], tensors::code(DType::I64));
                let vector = proto::Tensor {
                    dims,
                    data_type,
                    int64_data: numbers,
                    ..proto::Tensor::default()
                };
                self.emit("Constant", &[], vec![attribute::tensor("value", vector)])
            }
            (None, [dim]) => dim.rebuild(&mut |part| self.part(part)),
            (None, _) => {
                let parts: Vec<String> = dims.chunks(1).map(|dim| self.dims(dim)).collect();
                let parts: Vec<&str> = parts.iter().map(String::as_str).collect();
                self.emit("Concat", &parts, vec![attribute::int("axis", 0)])
            }
        };
        self.is_in_body = was_in_body;
        self.shapes.insert(dims.into(), name.clone());
        name
    }

    pub(super) fn dim(&mut self, dim: impl Into<Dim>) -> String {
        self.dims(&[dim.into()])
    }

    fn part(&mut self, part: DimNode<String>) -> String {
        let (op, a, b) = match part {
            DimNode::Fixed(number) => return self.dim(Dim::int(number)),
            DimNode::Named(name) => return self.named_size(name),
            DimNode::Sum(a, b) => ("Add", a, b),
            DimNode::Product(a, b) => ("Mul", a, b),
            DimNode::Min(a, b) => ("Min", a, b),
            DimNode::Max(a, b) => ("Max", a, b),
            // `Div` rounds towards 0, so it is given a multiple.
            DimNode::FloorDiv(a, b) => {
                let rest = self.emit("Mod", &[&a, &b], Vec::new());
                ("Div", self.emit("Sub", &[&a, &rest], Vec::new()), b)
            }
        };
        self.emit(op, &[&a, &b], Vec::new())
    }

    fn named_size(&mut self, name: &str) -> String {
        let axis_in = |input: &'a TensorInfo| {
            let axis = input.shape().iter().position(|dim| dim.name() == Some(name))?;
            Some((input.name(), axis as i64))
        };
        // Sealing has checked that an input has it.
        let (input, axis) = self.entry.inputs().iter().find_map(axis_in).unwrap_or_default();
        let range = vec![attribute::int("start", axis), attribute::int("end", axis + 1)];
        self.emit("Shape", &[input], range)
    }
}
