//! One ONNX node with its inputs and attributes, as the function that imports its op sees it.

use super::budget::{check_list_length, dim_bytes};
use super::import::{Importer, OnnxValue};
use super::partial_eval::{fixed_count, scalars};
use super::proto::kind;
use super::sizes::fixing_cure;
use super::{ops, proto, tensors};
use crate::error::{Error, Result, ensure, error, quoted};
use crate::graph::{GraphBuilder, Op, Scalar, Value, reachable};
use crate::tensor::{DType, Dim, Element, Tensor, check_terms};
use std::cell::Cell;
use std::ops::{Deref, DerefMut};

/// It dereferences to the graph builder, so that an op's function can add nodes through it.
pub(super) struct NodeContext<'i, 'a> {
    pub(super) importer: &'i mut Importer<'a>,
    pub(super) node: &'a proto::Node,
    inputs: Vec<Option<OnnxValue>>,
    /// The type that the file gives the float outputs, if that is not the first float input's.
    pub(super) float_type: Option<DType>,
    /// An attribute that no code looked at could change the result, so it is an error.
    attribute_was_read: Vec<Cell<bool>>,
}

impl<'i, 'a> NodeContext<'i, 'a> {
    pub(super) fn new(
        importer: &'i mut Importer<'a>,
        node: &'a proto::Node,
        inputs: Vec<Option<OnnxValue>>,
    ) -> Self {
        let attribute_was_read = vec![Cell::new(false); node.attributes.len()];
        Self { importer, node, inputs, float_type: None, attribute_was_read }
    }

    pub(super) fn run(mut self) -> Result<Vec<OnnxValue>> {
        let outputs = match ops::find(&self.node.op_type) {
            Some(ops::Handler::One(import)) => vec![OnnxValue::Tensor(import(&mut self)?)],
            Some(ops::Handler::Many(import)) => import(&mut self)?,
            None => return Err(error!(Unsupported, "the op is not supported")),
        };
        let attributes = self.node.attributes.iter().zip(&self.attribute_was_read);
        let unread: Vec<_> =
            attributes.filter(|(_, read)| !read.get()).map(|(a, _)| &a.name).collect();
        ensure!(
            unread.is_empty(),
            Unsupported,
            "the attribute {} is not supported, or has the wrong type",
            quoted(unread)
        );
        let types = &mut self.importer.float_types;
        let inherited = self.node.inputs.iter().find_map(|name| types.get(name.as_str()).copied());
        for (name, output) in self.node.outputs.iter().zip(&outputs) {
            let computed = output.tensor().and_then(|x| self.importer.builder.dtype(x));
            if let Some(dtype) = self.float_type.or(inherited)
                && computed.is_ok_and(DType::is_float)
            {
                types.insert(name.as_str(), dtype);
            }
        }
        Ok(outputs)
    }

    /// Gives an input's type in the file, where a float may be other than the `f32` that it is
    /// computed as.
    pub(super) fn type_in_file(&self, position: usize) -> Result<DType> {
        let computed = self.dtype(self.arg(position)?)?;
        let name = self.node.inputs[position].as_str();
        Ok(self.importer.float_types.get(name).copied().unwrap_or(computed))
    }

    pub(super) fn opset(&self) -> i64 {
        self.importer.opset
    }

    pub(super) fn item(&self, position: usize) -> Result<&OnnxValue> {
        let item = self.inputs.get(position).and_then(Option::as_ref);
        item.ok_or_else(|| error!(InvalidGraph, "its input {position} is missing"))
    }

    pub(super) fn arg(&self, position: usize) -> Result<Value> {
        self.item(position)?.tensor()
    }

    pub(super) fn optional(&self, position: usize) -> Result<Option<Value>> {
        self.item(position).is_ok().then(|| self.arg(position)).transpose()
    }

    pub(super) fn args(&self) -> Result<Vec<Value>> {
        (0..self.inputs.len().max(1)).map(|position| self.arg(position)).collect()
    }

    /// Reads an integer input that must be known before a run, as expressions over the named sizes.
    pub(super) fn dims(&mut self, position: usize) -> Result<Vec<Dim>> {
        let value = self.arg(position)?;
        self.evaluate_statically(value)?;
        let dims = self.importer.evaluator.dims(value.node);
        let dims = dims.ok_or_else(|| self.not_known(position, value))?;
        self.importer.budget.charge(dim_bytes(&dims)).map(|()| dims)
    }

    /// Reads an input that gives a length for each axis.
    pub(super) fn lengths(&mut self, position: usize) -> Result<Vec<Dim>> {
        let lengths = self.dims(position)?;
        tensors::check_rank(lengths.len())?;
        check_terms(&lengths).map(|()| lengths)
    }

    /// Gives a value's integer, if it has just one and that is known before a run.
    pub(super) fn static_integer(&mut self, value: Value) -> Result<Option<Dim>> {
        if self.dtype(value)?.is_float() { Ok(None) } else { self.comparand(value) }
    }

    /// As [`static_integer`](Self::static_integer), and also for a float that is a whole number.
    pub(super) fn comparand(&mut self, value: Value) -> Result<Option<Dim>> {
        if fixed_count(self.importer.builder.node(value)?) != Some(1) {
            return Ok(None);
        }
        self.evaluate_statically(value)?;
        Ok(self.importer.evaluator.comparands(value.node).and_then(|mut dims| dims.pop()))
    }

    /// Evaluates a value as far as that is possible before a run, and checks that it is short.
    fn evaluate_statically(&mut self, value: Value) -> Result<()> {
        let Importer { builder, evaluator, budget, .. } = &mut *self.importer;
        evaluator.evaluate_statically(value.node, builder.nodes(), budget)?;
        let count = evaluator.tensor(value.node).map_or(0, Tensor::len);
        check_list_length(count, "numbers in a list")?;
        budget.charge(count * size_of::<Scalar>())
    }

    pub(super) fn optional_dims(&mut self, position: usize) -> Result<Option<Vec<Dim>>> {
        self.optional(position)?.map(|_| self.dims(position)).transpose()
    }

    /// Reads an optional input that must be constant.
    pub(super) fn constants(&mut self, position: usize) -> Result<Option<Vec<Scalar>>> {
        let Some(value) = self.optional(position)? else { return Ok(None) };
        self.evaluate_statically(value)?;
        let tensor = self.importer.evaluator.tensor(value.node);
        Ok(Some(scalars(tensor.ok_or_else(|| self.not_known(position, value))?).collect()))
    }

    /// Reads an optional input that must be one constant number.
    pub(super) fn number(&mut self, position: usize) -> Result<Option<Scalar>> {
        self.constants(position)?.map(|numbers| self.single(numbers, position)).transpose()
    }

    pub(super) fn single<T>(&self, list: Vec<T>, position: usize) -> Result<T> {
        let single = <[T; 1]>::try_from(list).map(|[only]| only);
        single.map_err(|_| {
            error!(InvalidGraph, "`{}` must be one number", self.node.inputs[position])
        })
    }

    /// Reads integers that older opsets give as an attribute, and newer ones as an input.
    pub(super) fn ints_or_input(
        &mut self,
        name: &str,
        position: usize,
    ) -> Result<Option<Vec<i64>>> {
        match self.ints(name) {
            Some(ints) => check_list_length(ints.len(), name).map(|()| Some(ints.to_vec())),
            None => Ok(self
                .constants(position)?
                .map(|list| list.into_iter().map(Scalar::int).collect())),
        }
    }

    /// Explains why an input is not known before a run, by what it is computed from.
    pub(super) fn not_known(&self, position: usize, value: Value) -> Error {
        let (nodes, mut inputs, mut weights, mut dims) = (self.nodes(), vec![], vec![], vec![]);
        let mut varies = false;
        let is_source = reachable(nodes, [value.node]);
        for (id, node) in nodes.iter().enumerate().filter(|&(id, _)| is_source[id]) {
            match &node.op {
                Op::Input(name) => inputs.push(name),
                Op::Variable(_) => weights.extend(self.variable_name(self.value(id))),
                Op::Random { .. } | Op::Scan(_) => varies = true,
                op => dims.extend(op.hidden_dims().into_iter().chain(&node.ty.shape)),
            }
        }
        let cure = fixing_cure(dims);
        let (source, cure) = match () {
            () if !inputs.is_empty() => (format!("the values of the input {}", quoted(inputs)), ""),
            () if varies => ("a loop's iteration or a random draw".into(), ""),
            () if !weights.is_empty() => (format!("the weight {}", quoted(weights)), ""),
            () if !cure.is_empty() => ("a named size".into(), cure.as_str()),
            () => ("constants that are not evaluated while loading".into(), ""),
        };
        let name = &self.node.inputs[position];
        error!(Unsupported, "`{name}` depends on {source}, and must be known before a run{cure}")
    }

    /// Whether anything reads the node's output at this position.
    pub(super) fn is_output_needed(&self, position: usize) -> bool {
        let Importer { used, returned, .. } = &*self.importer;
        let name = self.node.outputs.get(position).filter(|name| !name.is_empty());
        name.is_some_and(|name| used.contains(name.as_str()) || returned.contains(name.as_str()))
    }

    /// Reads lengths or positions that opsets before `since` give as an attribute.
    pub(super) fn dims_or_attribute(
        &mut self,
        position: usize,
        name: &str,
        since: i64,
    ) -> Result<Vec<Dim>> {
        if self.opset() >= since {
            return self.dims(position);
        }
        let ints = self.ints(name).ok_or_else(|| error!(InvalidGraph, "`{name}` is missing"))?;
        check_list_length(ints.len(), name)?;
        Ok(ints.iter().map(|&int| Dim::int(int)).collect())
    }

    pub(super) fn attribute(&self, name: &str) -> Option<&'a proto::Attribute> {
        let position = self.node.attributes.iter().position(|attribute| attribute.name == name)?;
        self.attribute_was_read[position].set(true);
        Some(&self.node.attributes[position])
    }

    /// An attribute of another type counts as unread. Old files do not state the type.
    fn of_kind(&self, name: &str, kind: i32) -> Option<&'a proto::Attribute> {
        let mut attributes = self.node.attributes.iter();
        let fits = attributes.any(|one| one.name == name && [0, kind].contains(&one.kind));
        fits.then(|| self.attribute(name))?
    }

    /// Marks attributes as read that make no difference here.
    pub(super) fn ignore_attributes(&self, names: &[&str]) {
        for name in names {
            self.attribute(name);
        }
    }

    pub(super) fn int(&self, name: &str, default: i64) -> i64 {
        self.of_kind(name, kind::INT).map_or(default, |attribute| attribute.int())
    }

    pub(super) fn flag(&self, name: &str, default: bool) -> bool {
        self.int(name, default.into()) != 0
    }

    pub(super) fn float(&self, name: &str, default: f32) -> f32 {
        self.optional_float(name).unwrap_or(default)
    }

    pub(super) fn optional_float(&self, name: &str) -> Option<f32> {
        self.of_kind(name, kind::FLOAT).map(|attribute| attribute.float())
    }

    pub(super) fn ints(&self, name: &str) -> Option<&'a [i64]> {
        self.of_kind(name, kind::INTS).map(|attribute| &attribute.ints[..])
    }

    pub(super) fn text(&self, name: &str, default: &'a str) -> &'a str {
        self.of_kind(name, kind::TEXT)
            .map_or(default, |attribute| str::from_utf8(&attribute.text).unwrap_or("?"))
    }

    /// Reads the attribute `dtype`, and gives the type in which that is computed.
    pub(super) fn stated_dtype(&self, default: DType) -> Result<DType> {
        let stated = self.attribute("dtype").map(|attribute| tensors::dtype(attribute.int()));
        Ok(stated.transpose()?.unwrap_or(default).computed_as())
    }

    /// Reads an attribute that must be a positive integer.
    pub(super) fn count(&self, name: &str, default: i64) -> Result<usize> {
        let count = u32::try_from(self.int(name, default)).ok().filter(|&count| count > 0);
        count
            .map(|count| count as usize)
            .ok_or_else(|| error!(InvalidGraph, "`{name}` must be positive"))
    }

    /// Reads a string attribute as one of the choices, of which the first is the default.
    pub(super) fn choice<T: Copy>(&self, name: &str, choices: &[(&'a str, T)]) -> Result<T> {
        let text = self.text(name, choices[0].0);
        let found = choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1);
        found.ok_or_else(|| error!(Unsupported, "the {name} `{text}` is not supported"))
    }

    pub(super) fn shape_of<const N: usize>(&self, value: Value) -> Result<[Dim; N]> {
        self.shape(value)?
            .try_into()
            .map_err(|_| error!(InvalidGraph, "an input must have {N} axes"))
    }

    /// Adds a constant vector that broadcasts along `axis` of a value with `rank` axes.
    pub(super) fn constant_along<T: Element>(
        &mut self,
        elements: &[T],
        axis: usize,
        rank: usize,
    ) -> Result<Value> {
        self.importer.budget.charge(size_of_val(elements))?;
        let mut shape = vec![1; rank - axis];
        shape[0] = elements.len();
        self.constant(Tensor::new(elements, &shape)?)
    }

    pub(super) fn axis_of(&self, value: Value, default: i64) -> Result<usize> {
        self.axis(self.int("axis", default) as isize, self.rank(value)?)
    }

    /// Adds a vector of the values that these dimensions have in a run.
    pub(super) fn vector_of(&mut self, dims: &[Dim]) -> Result<Value> {
        if let Some(numbers) = dims.iter().map(Dim::fixed).collect::<Option<Vec<i64>>>() {
            return self.constant(Tensor::new(&numbers, &[numbers.len()])?);
        }
        let mut elements = Vec::new();
        for dim in dims {
            let size = self.size(dim)?;
            elements.push(self.unsqueeze(size, 0)?);
        }
        self.concat(&elements, 0)
    }
}

impl Deref for NodeContext<'_, '_> {
    type Target = GraphBuilder;

    fn deref(&self) -> &GraphBuilder {
        &self.importer.builder
    }
}

impl DerefMut for NodeContext<'_, '_> {
    fn deref_mut(&mut self) -> &mut GraphBuilder {
        &mut self.importer.builder
    }
}
