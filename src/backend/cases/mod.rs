//! One table of small graphs that every back end must compute as the reference evaluator does.

mod batches;
mod fast_paths;
mod generated;
mod gradients;
#[cfg(feature = "cuda")]
mod large;
mod layers;
mod random;
mod reference;
#[cfg(feature = "cuda")]
mod rounded;
mod table;

pub(super) use fast_paths::THREE_BY_THREE;
pub(super) use generated::recipes;

use crate::graph::{NodeId, Scalar};
use crate::{Binding, DType, Dim, Graph, GraphBuilder, Model, Options, Result, Tensor, Value};
use std::collections::HashMap;
use std::ops::{Deref, DerefMut};

pub(super) struct Case {
    pub(super) name: String,
    pub(super) graph: Graph,
    pub(super) inputs: Vec<Tensor>,
    input_nodes: Vec<NodeId>,
    output_nodes: Vec<NodeId>,
    sizes: HashMap<String, i64>,
    /// These come from the graph as it was built, before any pass.
    pub(super) expected: Vec<Tensor>,
    /// The largest finite magnitude among the intermediate values.
    largest_value: f32,
    /// Errors are judged on the scale of the output, or on this if it is larger.
    min_scale: f32,
}

/// What computes the expected results.
#[derive(Clone, Copy, PartialEq)]
enum Oracle {
    Reference,
    /// The CPU back end stands in where the reference evaluator would take too long.
    Cpu,
    /// The same, on multiples of 1/8, which no precision rounds.
    #[cfg(feature = "cuda")]
    CpuOnCoarseData,
}

pub(super) fn all() -> Vec<Case> {
    table(Oracle::Reference)
}

/// [`all`], with the CPU's results.
pub(super) fn all_with_cpu_oracle() -> Vec<Case> {
    table(Oracle::Cpu)
}

fn table(oracle: Oracle) -> Vec<Case> {
    let mut cases = Cases { all: Vec::new(), oracle };
    table::add_all(&mut cases);
    layers::add_all(&mut cases);
    for seed in 0..400 {
        cases.add(format!("random graph {seed}"), |sketch| random::graph(sketch, seed));
    }
    gradients::add_all(&mut cases);
    fast_paths::add_all(&mut cases);
    batches::add_all(&mut cases);
    cases.all
}

/// The cases that are too large for the reference evaluator, with the CPU's results.
#[cfg(feature = "cuda")]
pub(super) fn large() -> Vec<Case> {
    let mut cases = Cases { all: Vec::new(), oracle: Oracle::Cpu };
    large::add_all(&mut cases);
    cases.all
}

/// The products among [`large`], whose results are the same at any precision.
#[cfg(feature = "cuda")]
pub(super) fn large_products() -> Vec<Case> {
    let mut cases = Cases { all: Vec::new(), oracle: Oracle::CpuOnCoarseData };
    large::add_products(&mut cases);
    cases.all
}

struct Cases {
    all: Vec<Case>,
    oracle: Oracle,
}

impl Cases {
    fn add(
        &mut self,
        name: impl Into<String>,
        build: impl FnOnce(&mut CaseBuilder) -> Result<Vec<Value>>,
    ) {
        let name = name.into();
        let (builder, rng) = (GraphBuilder::new(), fastrand::Rng::with_seed(self.all.len() as u64));
        let is_coarse = !matches!(self.oracle, Oracle::Reference | Oracle::Cpu);
        let mut sketch =
            CaseBuilder { builder, rng, is_coarse, inputs: Vec::new(), sizes: HashMap::new() };
        let outputs = build(&mut sketch).unwrap_or_else(|cause| panic!("{name}: {cause}"));
        let CaseBuilder { mut builder, inputs, sizes, .. } = sketch;
        let names: Vec<String> = (0..outputs.len()).map(|index| format!("y{index}")).collect();
        let named: Vec<_> = names.iter().map(String::as_str).zip(outputs.iter().copied()).collect();
        let (values, inputs): (Vec<Value>, Vec<Tensor>) = inputs.into_iter().unzip();
        builder.entry("main", &values, &named).unwrap();
        let graph = builder.seal().unwrap();

        let mut case = Case {
            name,
            graph,
            inputs,
            input_nodes: values.iter().map(|value| value.node).collect(),
            output_nodes: outputs.iter().map(|value| value.node).collect(),
            sizes,
            expected: Vec::new(),
            largest_value: 1.0,
            min_scale: 1.0,
        };
        case.expected = if self.oracle != Oracle::Reference {
            case.run(&Model::new(&case.graph, Options::default()).unwrap(), 1)
        } else {
            let given = case.input_nodes.iter().copied().zip(case.inputs.iter().cloned());
            let mut reference = reference::Reference {
                graph: &case.graph,
                sizes: &case.sizes,
                values: given.collect(),
                operand_of: &|_, operand| operand,
            };
            let expected = case.output_nodes.iter().map(|&node| reference.value(node)).collect();
            case.largest_value = reference.values.values().map(magnitude).fold(1.0, f32::max);
            expected
        };
        self.all.push(case);
    }
}

/// The magnitude of a tensor's largest finite element.
fn magnitude(tensor: &Tensor) -> f32 {
    let each = (0..tensor.len()).map(|at| Scalar::read(tensor.dtype(), tensor.bytes(), at));
    each.map(|x| x.float().abs()).filter(|x| x.is_finite()).fold(0.0, f32::max)
}

/// A builder that makes up the data of its inputs and variables.
struct CaseBuilder {
    builder: GraphBuilder,
    rng: fastrand::Rng,
    is_coarse: bool,
    inputs: Vec<(Value, Tensor)>,
    sizes: HashMap<String, i64>,
}

impl CaseBuilder {
    /// A named size that will have this value.
    fn varying(&mut self, length: usize) -> Dim {
        let name = format!("size{length}");
        self.sizes.insert(name.clone(), length as i64);
        Dim::named(&name)
    }

    fn extents(&self, shape: &[Dim]) -> Vec<usize> {
        let size = |name: &str| self.sizes.get(name).copied();
        shape.iter().map(|dim| dim.evaluate(&size).unwrap() as usize).collect()
    }

    /// Floats in `-1..1`, and integers in `-bound..bound`.
    fn data(&mut self, dtype: DType, shape: &[usize], bound: i64) -> Tensor {
        let filled = Tensor::filled(dtype, shape, |bytes| {
            for element in bytes.chunks_exact_mut(dtype.size()) {
                let scalar = match dtype {
                    DType::Bool => Scalar::Int(self.rng.i64(0..2)),
                    DType::F32 if self.is_coarse => Scalar::Float(self.rng.i32(-8..8) as f32 / 8.0),
                    _ if dtype.is_float() => Scalar::Float(self.rng.f32() * 2.0 - 1.0),
                    _ => Scalar::Int(self.rng.i64(-bound..bound)),
                };
                scalar.write(dtype, element);
            }
            Ok(())
        });
        filled.unwrap()
    }

    fn given(&mut self, data: Tensor, shape: &[Dim]) -> Value {
        let name = format!("x{}", self.inputs.len());
        let value = self.builder.input(&name, data.dtype(), shape).unwrap();
        self.inputs.push((value, data));
        value
    }

    fn typed(&mut self, dtype: DType, shape: &[Dim], bound: i64) -> Value {
        let data = self.data(dtype, &self.extents(shape), bound);
        self.given(data, shape)
    }

    fn floats(&mut self, shape: &[Dim]) -> Value {
        self.typed(DType::F32, shape, 1)
    }

    fn weight(&mut self, shape: &[usize]) -> Value {
        let name = format!("w{}.{}", self.nodes().len(), self.rng.u64(..));
        let data = self.data(DType::F32, shape, 1);
        self.builder.variable(&name, data).unwrap()
    }
}

impl Deref for CaseBuilder {
    type Target = GraphBuilder;

    fn deref(&self) -> &GraphBuilder {
        &self.builder
    }
}

impl DerefMut for CaseBuilder {
    fn deref_mut(&mut self) -> &mut GraphBuilder {
        &mut self.builder
    }
}

impl Case {
    /// The outputs of a new session, which must be the same each time.
    pub(super) fn run(&self, model: &Model, times: usize) -> Vec<Tensor> {
        let inputs: Vec<_> = self.inputs.iter().map(Tensor::view).collect();
        let mut session = model.session().unwrap();
        let mut once = || {
            session.seed(7);
            let outputs = session.run(&inputs);
            let outputs =
                outputs.unwrap_or_else(|cause| panic!("{}: {cause}\n{}", self.name, self.graph));
            outputs.iter().map(|(_, output)| output.to_tensor().unwrap()).collect::<Vec<_>>()
        };
        let first = once();
        for _ in 1..times {
            assert!(once() == first, "{}: what the arena held changed the result", self.name);
        }
        first
    }

    pub(super) fn check_weights(&self, model: &Model, context: &str) {
        let weights = model.weights().unwrap();
        for (variable, initial) in self.graph.variables().iter().zip(self.graph.initial.0.iter()) {
            assert!(
                weights[variable.name()] == *initial.tensor(),
                "{context}: {} reads back wrong",
                self.name
            );
        }
    }

    /// With narrow weights a model gives the very bits that it gives in `f32` with those weights.
    pub(super) fn check_narrow(&self, context: &str, model: impl Fn(&Graph, Options) -> Model) {
        let has_matrix = self.graph.variables().iter().any(|variable| variable.shape().len() > 1);
        for dtype in [DType::BF16, DType::F16].into_iter().filter(|_| has_matrix) {
            let narrow = model(&self.graph, Options::default().dtype(dtype));
            let weights = narrow.weights().unwrap();
            if weights.values().all(|weight| weight.dtype() != dtype) {
                return;
            }
            let wide = model(&self.graph, Options::default());
            let rules =
                weights.keys().fold(Binding::new(), |rules, name| rules.allow_infinite(name));
            wide.assign_with(&weights, &rules).unwrap();
            let name = &self.name;
            assert!(self.run(&narrow, 1) == self.run(&wide, 1), "{context}: {name} in {dtype}");
        }
    }

    /// Integers must be equal, and floats close on the scale of the output.
    pub(super) fn check(&self, outputs: &[Tensor], context: &str) {
        assert_eq!(outputs.len(), self.expected.len());
        for (index, (got, wanted)) in outputs.iter().zip(&self.expected).enumerate() {
            self.check_output(
                got,
                wanted,
                0.0,
                &format!("{context}: {}, output {index}", self.name),
            );
        }
    }

    fn check_output(&self, got: &Tensor, wanted: &Tensor, slack: f32, context: &str) {
        assert_eq!((got.dtype(), got.shape()), (wanted.dtype(), wanted.shape()), "{context}");
        let read = |tensor: &Tensor, at| Scalar::read(tensor.dtype(), tensor.bytes(), at);
        let scale = magnitude(wanted).max(self.min_scale);
        for at in 0..wanted.len() {
            let agree = match (read(got, at), read(wanted, at)) {
                (Scalar::Float(a), Scalar::Float(b)) if a != b => {
                    (a - b).abs() <= 2e-5 * scale + slack || (a.is_nan() && b.is_nan())
                }
                (a, b) => a == b,
            };
            assert!(
                agree,
                "{context}: {:?} for {:?} at {at}\n{}",
                read(got, at),
                read(wanted, at),
                self.graph
            );
        }
    }
}
