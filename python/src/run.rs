//! The way of a run: from a mapping to views, and from the outputs to a mapping.

use crate::arrays::{self, Array};
use crate::borrowed::BorrowedTensors;
use crate::failure::{Failure, Outcome, refusal};
use crate::gpu_array::GpuArray;
use crate::{fork, records};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping, PyString};
use smallvec::SmallVec;
use std::time::{Duration, Instant};
use steadygraph::{DType, Device, ErrorKind, Outputs, TensorInfo, TensorView, Version};

/// Getting the GIL back from a busy thread takes 5 ms, so a run that is shorter than this keeps it.
const QUICK: Duration = Duration::from_micros(200);
/// Reading the clock costs a twentieth of a small run, so only one quick run in this many is timed.
const SAMPLE: u8 = 16;

struct Parameter {
    name: String,
    key: Py<PyString>,
    dtype: DType,
}

/// The tensors that a mapping holds, in the runtime's order.
pub struct Signature(Vec<Parameter>);

/// The arrays that the caller gave for outputs, with their positions.
pub type Targets<'py> = SmallVec<[(usize, Array<'py>); 4]>;

/// Their shapes, in a form that can pass between threads.
pub type Shapes = SmallVec<[(usize, steadygraph::__python::Extents); 4]>;

/// What a run gave, in a form that can pass between threads. It is too large to move about.
pub type Results<'a> = SmallVec<[TensorView<'a>; 4]>;

/// Gives their version, and that of the state.
#[inline]
pub fn gather<'a>(outputs: Outputs<'a>, results: &mut Results<'a>) -> [Version; 2] {
    outputs.iter().for_each(|output| results.push(output.1));
    [outputs.version(), outputs.state_version()]
}

impl Signature {
    pub fn new(py: Python<'_>, tensors: &[TensorInfo]) -> Self {
        let parameter = |info: &TensorInfo| Parameter {
            name: info.name().into(),
            key: PyString::intern(py, info.name()).unbind(),
            dtype: info.dtype(),
        };
        Self(tensors.iter().map(parameter).collect())
    }

    /// Borrows each from a mapping that has no other keys. If there is only one, it may come bare.
    #[inline]
    pub fn borrow<'py>(
        &self,
        given: &Bound<'py, PyAny>,
        borrowed: &mut BorrowedTensors<'py>,
    ) -> Outcome<()> {
        // The exact type is the one that can be told without a call.
        let is_mapping = given.is_exact_instance_of::<PyDict>()
            || (!given.is_instance_of::<PyUntypedArray>() && given.is_instance_of::<PyMapping>());
        match &self.0[..] {
            [only] if !is_mapping => borrowed.add(&only.name, given, Some(only.dtype)),
            parameters if is_mapping && given.len()? == parameters.len() => {
                parameters.iter().try_for_each(|parameter| {
                    let value = given
                        .get_item(&parameter.key)
                        .map_err(|cause| self.mismatch(given, Some(cause)))?;
                    borrowed.add(&parameter.name, &value, Some(parameter.dtype))
                })
            }
            _ => Err(self.mismatch(given, None)),
        }
    }

    #[cold]
    fn mismatch(&self, given: &Bound<'_, PyAny>, cause: Option<PyErr>) -> Failure {
        let py = given.py();
        match cause.filter(|cause| !cause.is_instance_of::<pyo3::exceptions::PyKeyError>(py)) {
            Some(other) => other.into(),
            None => {
                let arrays = py.import("steadygraph._arrays");
                let made =
                    arrays.and_then(|it| it.call_method1("wrong_keys", (given, self.names())));
                made.map_or_else(|error| error, PyErr::from_value).into()
            }
        }
    }

    fn names(&self) -> Vec<&str> {
        self.0.iter().map(|parameter| parameter.name.as_str()).collect()
    }

    /// Checks all of `out` but its shapes, which depend on the inputs.
    #[inline]
    pub fn targets<'py>(&self, out: Option<&Bound<'py, PyMapping>>) -> Outcome<Targets<'py>> {
        let mut targets = Targets::new();
        let Some(out) = out else { return Ok(targets) };
        for (position, parameter) in self.0.iter().enumerate() {
            if !out.contains(&parameter.key)? {
                continue;
            }
            let dtype = arrays::shown_as(parameter.dtype);
            let array = out.get_item(&parameter.key)?.cast_into::<PyUntypedArray>().ok();
            match array.filter(|it| arrays::type_of(it) == Some(dtype) && arrays::is_writable(it)) {
                Some(array) if targets.iter().any(|other| arrays::is_same(&other.1, &array)) => {
                    return Err(unfit(format!("`{}` has another output's array", parameter.name)));
                }
                Some(array) => targets.push((position, array)),
                None => {
                    let (name, dtype) = (&parameter.name, arrays::type_name(dtype));
                    return Err(unfit(format!(
                        "`{name}` must be a writable NumPy array of {dtype}"
                    )));
                }
            }
        }
        if targets.len() < out.len()? {
            return Err(unfit(format!("a key is not among the outputs, {:?}", self.names())));
        }
        Ok(targets)
    }

    /// Gives outputs that stay on the GPU.
    pub fn deliver_on_gpu<'py>(
        &self,
        arrays: impl Iterator<Item = GpuArray>,
        version: &Bound<'py, PyAny>,
    ) -> Outcome<Bound<'py, PyAny>> {
        let outputs = records::outputs(version)?;
        self.0
            .iter()
            .zip(arrays)
            .try_for_each(|(parameter, array)| outputs.set_item(&parameter.key, array))?;
        Ok(outputs)
    }

    /// Copies the outputs out of the arena, which the next run overwrites.
    #[inline]
    pub fn deliver<'py>(
        &self,
        views: &[TensorView<'_>],
        targets: &[(usize, Array<'py>)],
        version: &Bound<'py, PyAny>,
    ) -> Outcome<Bound<'py, PyAny>> {
        let py = version.py();
        let outputs = records::outputs(version)?;
        for (position, (parameter, view)) in self.0.iter().zip(views).enumerate() {
            let array = match targets.iter().find(|target| target.0 == position) {
                Some((_, array)) if array.shape() != view.shape() => {
                    return Err(unfit(format!("`{}` was reshaped during the run", parameter.name)));
                }
                Some((_, array)) => arrays::fill(array, view).map(|()| array.clone())?,
                None => arrays::copy_of(py, view)?,
            };
            outputs.set_item(&parameter.key, array)?;
        }
        Ok(outputs)
    }
}

#[cold]
fn unfit(why: String) -> Failure {
    refusal(ErrorKind::InvalidInput, format_args!("in `out`, {why}"))
}

/// Learns from the time that runs take which of them should release the GIL.
pub struct GilPolicy {
    may_wait: bool,
    /// Runs with fewer input elements than this have been quick.
    quick_below: usize,
    /// The quick runs that are left until one is timed.
    untimed: u8,
}

impl GilPolicy {
    /// A run may wait for a GPU, or for a restore that is in place.
    pub fn new(device: Device, is_in_place: bool) -> Self {
        Self { may_wait: device != Device::Cpu || is_in_place, quick_below: 0, untimed: 0 }
    }

    #[inline]
    pub fn run<T: Send>(
        &mut self,
        py: Python<'_>,
        inputs: &[TensorView<'_>],
        work: impl FnOnce() -> steadygraph::Result<T> + Send,
    ) -> Outcome<T> {
        let size: usize = inputs.iter().map(|input| input.shape().iter().product::<usize>()).sum();
        if size < self.quick_below && self.untimed > 0 {
            self.untimed -= 1;
            return Ok(work()?);
        }
        self.untimed = SAMPLE - 1;
        let timed = || {
            let start = Instant::now();
            work().map(|done| (done, start.elapsed()))
        };
        let (done, time) =
            if size < self.quick_below { timed() } else { fork::without_gil(py, timed) }?;
        self.quick_below = match time < QUICK && !self.may_wait {
            true => self.quick_below.max(size + 1),
            false => self.quick_below.min(size),
        };
        Ok(done)
    }
}
