//! Every case of the table against finite differences and against candle.

mod table;

use crate::error::{ErrorKind, Result};
use crate::graph::{BinaryOp, GraphBuilder, Value, Window};
use crate::tensor::{DType, Dim, Tensor, element_count, shape_of};
use crate::{Model, Options, Session};
use candle_core::{Device, Tensor as Candle, Var};

/// Under half the distance between two drawn values, and from any of them to a multiple of 0.5, so
/// no difference crosses a kink.
const STEP: f32 = 1.0 / 512.0;
/// The tolerances are fractions of a gradient's largest element. Differences of `f32` results are
/// that noisy.
const DIFFERENCES_TOLERANCE: f64 = 1e-3;
const CANDLE_TOLERANCE: f64 = 1e-5;

type Ours = dyn Fn(&mut GraphBuilder, &[Value]) -> Result<Value>;
type Theirs = dyn Fn(&[Candle]) -> candle_core::Result<Candle>;

struct GradientCase {
    name: String,
    operands: Vec<OperandSpec>,
    ours: Box<Ours>,
    candle: Option<Box<Theirs>>,
    /// False where the gradient is by design not the slope.
    has_differences: bool,
    device: crate::Device,
}

/// The operands' shapes are separated by commas. A length with a letter, like `n2`, is a size that
/// may be symbolic. Before a shape, `+:` asks for positive floats and `4:` for indices below 4.
fn case(
    name: &str,
    operands: &'static str,
    ours: impl Fn(&mut GraphBuilder, &[Value]) -> Result<Value> + 'static,
) -> GradientCase {
    let operand = |text: &'static str| {
        let (range, shape) = text.trim().split_once(':').unwrap_or(("", text));
        OperandSpec { range, lengths: shape.split_whitespace().collect() }
    };
    GradientCase {
        name: format!("{name} of {operands}"),
        operands: operands.split(',').map(operand).collect(),
        ours: Box::new(ours),
        candle: None,
        has_differences: true,
        device: crate::Device::Cpu,
    }
}

struct OperandSpec {
    range: &'static str,
    lengths: Vec<&'static str>,
}

/// Which values the lettered sizes get.
#[derive(Clone, Copy, Debug)]
enum Sizes {
    AsWritten,
    Larger,
    /// A symbolic length of 1 must not be taken for a broadcast one.
    BatchOfOne,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Fixed,
    Symbolic,
    /// Operands with no lettered size are variables, which the compiler packs and folds.
    Weights,
}

impl OperandSpec {
    fn draw(&self, sizes: Sizes, seed: usize) -> Tensor {
        let extent = |text: &&str| {
            text.parse().unwrap_or_else(|_| match (sizes, text[1..].parse::<usize>().unwrap()) {
                (Sizes::AsWritten, written) => written,
                (Sizes::Larger, written) => written + 1,
                (Sizes::BatchOfOne, _) if text.starts_with('n') => 1,
                (Sizes::BatchOfOne, written) => written + 2,
            })
        };
        let shape: Vec<usize> = self.lengths.iter().map(extent).collect();
        let mut lattice: Vec<i64> = (0..512).collect();
        fastrand::Rng::with_seed(seed as u64).shuffle(&mut lattice);
        let points = lattice.into_iter().cycle().take(shape.iter().product());
        if let Ok(bound) = self.range.parse::<i64>() {
            return Tensor::new(&points.map(|at| at % bound).collect::<Vec<_>>(), &shape).unwrap();
        }
        let lowest = if self.range == "+" { 0.5 } else { -2.0 };
        let floats: Vec<f32> = points.map(|at| lowest + (at as f32 + 0.5) / 128.0).collect();
        Tensor::new(&floats, &shape).unwrap()
    }

    fn dims(&self) -> Vec<Dim> {
        let dim = |text: &&str| text.parse::<usize>().map_or(Dim::named(text), Dim::from);
        self.lengths.iter().map(dim).collect()
    }
}

/// What the loss multiplies a result's elements by, so that no two have the same gradient.
fn weights(count: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(99);
    (0..count).map(|_| random.f32() * 2.0 - 1.0).collect()
}

fn joined(g: &mut GraphBuilder, parts: &[Value]) -> Result<Value> {
    let flat = parts.iter().map(|&part| g.reshape(part, &[element_count(&g.shape(part)?)]));
    let flat = flat.collect::<Result<Vec<_>>>()?;
    g.concat(&flat, 0)
}

/// The gradient of the weighted sum of `y` for each float among `x`.
fn gradients(g: &mut GraphBuilder, y: Value, x: &[Value]) -> Result<Vec<Value>> {
    const MOST: usize = 4096;
    let (y, all) = (joined(g, &[y])?, g.constant(Tensor::new(&weights(MOST), &[MOST])?)?);
    let factors = g.slice(all, 0, 0, &g.shape(y)?[0])?;
    let loss = g.matmul(y, factors)?;
    let x: Vec<Value> = x.iter().copied().filter(|&x| g.dtype(x).unwrap().is_float()).collect();
    let found = g.gradients(loss, &x)?;
    found
        .into_iter()
        .zip(x)
        .map(|(found, x)| found.map_or_else(|| super::zeros(g, x), Ok))
        .collect()
}

struct CompiledCase {
    session: Session,
    /// The operands that are inputs.
    fed: Vec<usize>,
}

impl CompiledCase {
    fn run(&mut self, data: &[Tensor]) -> Result<Vec<Vec<f64>>> {
        let inputs: Vec<_> = self.fed.iter().map(|&index| data[index].view()).collect();
        let outputs = self.session.run(&inputs)?;
        let widened = |floats: &[f32]| floats.iter().copied().map(f64::from).collect();
        outputs.iter().map(|(_, output)| output.as_slice().map(widened)).collect()
    }
}

impl GradientCase {
    fn candle(self, theirs: impl Fn(&[Candle]) -> candle_core::Result<Candle> + 'static) -> Self {
        Self { candle: Some(Box::new(theirs)), ..self }
    }

    fn without_differences(self) -> Self {
        Self { has_differences: false, ..self }
    }

    /// The case whose function is this one's gradient. The square makes even a linear op's vary.
    fn differentiated(self) -> Self {
        let ours = move |g: &mut GraphBuilder, x: &[Value]| {
            let y = (self.ours)(g, x)?;
            let square = g.mul(y, y)?;
            let first = gradients(g, square, x)?;
            joined(g, &first)
        };
        Self { ours: Box::new(ours), candle: None, ..self }
    }

    fn draw(&self, sizes: Sizes) -> Vec<Tensor> {
        self.operands.iter().zip(0..).map(|(operand, seed)| operand.draw(sizes, seed)).collect()
    }

    /// The compiled graph's outputs are the gradients if `backward`, and else the result.
    fn compile(&self, form: Form, data: &[Tensor], backward: bool) -> Result<CompiledCase> {
        self.compile_for(self.device, form, data, backward)
    }

    fn compile_for(
        &self,
        device: crate::Device,
        form: Form,
        data: &[Tensor],
        backward: bool,
    ) -> Result<CompiledCase> {
        let (mut g, mut x, mut fed) = (GraphBuilder::new(), Vec::new(), Vec::new());
        for (index, (operand, tensor)) in self.operands.iter().zip(data).enumerate() {
            let (name, fixed) = (format!("x{index}"), shape_of(tensor.shape()).to_vec());
            let shape = if form == Form::Fixed { fixed.clone() } else { operand.dims() };
            if form == Form::Weights && shape == fixed && tensor.dtype().is_float() {
                x.push(g.variable(&name, tensor.clone())?);
            } else {
                x.push(g.input(&name, tensor.dtype(), &shape)?);
                fed.push(index);
            }
        }
        let y = (self.ours)(&mut g, &x)?;
        let outputs = if backward { gradients(&mut g, y, &x)? } else { vec![y] };
        let names: Vec<String> = (0..outputs.len()).map(|index| format!("y{index}")).collect();
        let outputs: Vec<_> = names.iter().map(String::as_str).zip(outputs).collect();
        g.entry("main", &fed.iter().map(|&index| x[index]).collect::<Vec<_>>(), &outputs)?;
        let session =
            Model::new(&g.seal()?, Options::default().threads(1).device(device))?.session()?;
        Ok(CompiledCase { session, fed })
    }

    /// Central differences. The loss is summed in `f64`, so results that do not move add no noise.
    fn differences(&self, data: &[Tensor]) -> Result<Vec<Vec<f64>>> {
        let mut forward = self.compile(Form::Fixed, data, false)?;
        let (factors, span) = (weights(forward.run(data)?[0].len()), f64::from(2.0 * STEP));
        let mut loss = |index: usize, at: usize, step: f32| -> Result<f64> {
            let (mut moved, mut floats) = (data.to_vec(), data[index].as_slice::<f32>()?.to_vec());
            floats[at] += step;
            moved[index] = Tensor::new(&floats, data[index].shape())?;
            Ok(forward.run(&moved)?[0].iter().zip(&factors).map(|(y, &w)| y * f64::from(w)).sum())
        };
        let mut slopes = |index: usize| {
            let slope = |at| Ok((loss(index, at, STEP)? - loss(index, at, -STEP)?) / span);
            (0..data[index].len()).map(slope).collect()
        };
        (0..data.len()).filter(|&index| data[index].dtype().is_float()).map(&mut slopes).collect()
    }

    /// The largest error of the gradients over the forms and these sizes.
    fn error(&self, sizes: &[Sizes], reference: &ExpectedGradients) -> Result<(f64, String)> {
        let (written, mut worst) = (self.draw(Sizes::AsWritten), (0.0, String::new()));
        for &sizes in sizes {
            let data = self.draw(sizes);
            let wanted = reference(self, &data)?;
            for (form, like) in
                [(Form::Fixed, &data), (Form::Symbolic, &written), (Form::Weights, &written)]
            {
                let got = self.compile(form, like, true)?.run(&data)?;
                assert_eq!(got.len(), wanted.len());
                for (index, (got, wanted)) in got.iter().zip(&wanted).enumerate() {
                    let error = relative_error(got, wanted);
                    if error > worst.0 {
                        worst = (error, format!("operand {index}, {form:?}, {sizes:?}"));
                    }
                }
            }
        }
        Ok(worst)
    }
}

/// Candle's gradients, computed in `f64`.
fn by_candle(theirs: &Theirs, data: &[Tensor]) -> candle_core::Result<Vec<Vec<f64>>> {
    let (wide, mut x) = (candle_core::DType::F64, Vec::new());
    for tensor in data {
        x.push(match tensor.as_slice::<f32>() {
            Ok(floats) => {
                let narrow = Candle::from_slice(floats, tensor.shape(), &Device::Cpu)?;
                Var::from_tensor(&narrow.to_dtype(wide)?)?.into_inner()
            }
            _ => {
                Candle::from_slice(tensor.as_slice::<i64>().unwrap(), tensor.shape(), &Device::Cpu)?
            }
        });
    }
    let y = theirs(&x)?.flatten_all()?;
    let factors = Candle::new(weights(y.elem_count()), &Device::Cpu)?.to_dtype(wide)?;
    let found = (y * factors)?.sum_all()?.backward()?;
    let listed = |x: &Candle| match found.get(x) {
        Some(gradient) => gradient.flatten_all()?.to_vec1(),
        None => Ok(vec![0.0; x.elem_count()]),
    };
    x.iter().filter(|x| x.is_variable()).map(listed).collect()
}

/// Measures the error against the largest element, or against 1 if all are smaller. NaN is
/// infinitely wrong.
fn relative_error(got: &[f64], wanted: &[f64]) -> f64 {
    assert_eq!(got.len(), wanted.len());
    let scale = wanted.iter().fold(1.0, |most: f64, value| most.max(value.abs()));
    let gaps = got.iter().zip(wanted).map(|(got, wanted)| (got - wanted).abs() / scale);
    gaps.map(|gap| if gap.is_nan() { f64::INFINITY } else { gap }).fold(0.0, f64::max)
}

type ExpectedGradients = dyn Fn(&GradientCase, &[Tensor]) -> Result<Vec<Vec<f64>>>;
const ALL_SIZES: [Sizes; 3] = [Sizes::AsWritten, Sizes::Larger, Sizes::BatchOfOne];

fn check(
    cases: impl Iterator<Item = GradientCase>,
    sizes: &[Sizes],
    reference: &ExpectedGradients,
    limit: f64,
) {
    let (mut failures, mut count, mut largest) = (Vec::new(), 0, 0f64);
    for case in cases {
        match case.error(sizes, reference) {
            Ok((error, _)) if error <= limit => (count, largest) = (count + 1, largest.max(error)),
            Ok((error, place)) => failures.push(format!("{}: {error:.1e} in {place}", case.name)),
            Err(cause) => failures.push(format!("{}: {cause}", case.name)),
        }
    }
    println!("{count} cases are within {largest:.1e}");
    assert!(count > 0 && failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn gradients_match_finite_differences() {
    let cases = table::all().filter(|case| case.has_differences);
    check(cases, &ALL_SIZES, &GradientCase::differences, DIFFERENCES_TOLERANCE);
}

#[test]
fn gradients_of_gradients_match_finite_differences() {
    let cases = table::all().filter(|case| case.has_differences).map(GradientCase::differentiated);
    check(cases, &[Sizes::AsWritten], &GradientCase::differences, DIFFERENCES_TOLERANCE);
}

#[test]
fn gradients_match_candle() {
    let reference = |case: &GradientCase, data: &[Tensor]| {
        let outcome = by_candle(case.candle.as_ref().unwrap(), data);
        outcome.map_err(|cause| crate::error::error!(Unsupported, "in candle, {cause}"))
    };
    let cases = table::all().filter(|case| case.candle.is_some());
    check(cases, &ALL_SIZES, &reference, CANDLE_TOLERANCE);
}

#[cfg(feature = "cuda")]
#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn gradients_on_cuda_match_those_on_the_cpu() -> Result<()> {
    let device = crate::Device::Cuda(0);
    let on_the_cpu = |case: &GradientCase, data: &[Tensor]| {
        case.compile_for(crate::Device::Cpu, Form::Fixed, data, true)?.run(data)
    };
    // This session keeps the GPU open from one case to the next.
    let first = table::all().next().unwrap();
    let _open = first.compile_for(device, Form::Fixed, &first.draw(Sizes::AsWritten), false)?;
    let cases = table::all().map(|case| GradientCase { device, ..case });
    check(cases, &ALL_SIZES, &on_the_cpu, CANDLE_TOLERANCE);
    Ok(())
}

/// The gradient of the sum of a function of a vector.
fn slopes(x: &[f32], function: fn(&mut GraphBuilder, Value) -> Result<Value>) -> Vec<f64> {
    let case = case("", "n1", move |g, x| {
        let y = function(g, x[0])?;
        let y = joined(g, &[y])?;
        let total = g.sum(y, &[0])?;
        Ok(g.gradients(total, x)?[0].unwrap())
    });
    let data = [Tensor::new(x, &[x.len()]).unwrap()];
    case.compile(Form::Fixed, &data, false).unwrap().run(&data).unwrap().remove(0)
}

#[test]
fn at_kinks_and_ties_the_gradient_is_pytorchs() {
    let x = [-1.0, 0.0, 2.0, 2.0];
    assert_eq!(slopes(&x, GraphBuilder::relu), [0.0, 0.0, 1.0, 1.0]);
    assert_eq!(slopes(&x, GraphBuilder::abs), [-1.0, 0.0, 1.0, 1.0]);
    assert_eq!(slopes(&x, |g, x| g.leaky_relu(x, 0.25)), [0.25, 0.25, 1.0, 1.0]);
    assert_eq!(slopes(&x, |g, x| g.with_number(BinaryOp::Max, x, 0.0)), [0.0, 0.5, 1.0, 1.0]);
    assert_eq!(slopes(&x, |g, x| g.with_number(BinaryOp::Min, x, 0.0)), [1.0, 0.5, 0.0, 0.0]);
    assert_eq!(slopes(&x, |g, x| g.with_number(BinaryOp::Pow, x, 0.0)), [0.0; 4]);
    assert_eq!(slopes(&x, |g, x| g.with_number(BinaryOp::Pow, x, 2.0)), [-2.0, 0.0, 4.0, 4.0]);
    assert_eq!(slopes(&x, |g, x| g.max(x, &[0])), [0.0, 0.0, 0.5, 0.5]);
    assert_eq!(slopes(&[-200.0, 0.0, 200.0], GraphBuilder::softplus), [0.0, 0.5, 1.0]);
    assert_eq!(slopes(&[-200.0, 0.0, 200.0], |g, x| g.elu(x, 2.0)), [0.0, 2.0, 1.0]);
    let product = |g: &mut GraphBuilder, x: Value| {
        let (data, updates) = (g.slice(x, 0, 0, 1)?, g.slice(x, 0, 1, 3)?);
        let indices = g.constant(Tensor::new(&[0i64; 3], &[3])?)?;
        g.scatter([data, indices, updates], 0, true, Some(BinaryOp::Mul))
    };
    assert_eq!(slopes(&x, product), [0.0, -4.0, 0.0, 0.0]);
    let pooled = slopes(&x, |g, x| {
        let planes = g.reshape(x, crate::shape![1, 1, 4])?;
        g.max_pool(planes, &[2], &Window::new().stride(&[1]))
    });
    assert_eq!(pooled, [0.0, 1.0, 2.0, 0.0]);
}

#[test]
fn what_has_no_gradient_is_none_or_refused() -> Result<()> {
    let mut g = GraphBuilder::new();
    let x = g.input("x", DType::F32, crate::shape![3])?;
    let (stopped, indices) = (g.stop_gradient(x)?, g.iota(3)?);
    let constant = g.sum(stopped, &[0])?;
    assert_eq!(g.gradients(constant, &[x, indices])?, [None, None]);
    assert_eq!(g.gradients(x, &[x]).unwrap_err().kind(), ErrorKind::InvalidGraph);
    Ok(())
}
