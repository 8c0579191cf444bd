//! Gymnasium's environments, stepped by the runtime's own collector with no Python in between.

use crate::arrays;
use crate::failure::{Failure, Outcome, lock, refusal};
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};
use std::sync::{Arc, Mutex};
use steadygraph::rollout::parts::{ObservationRow, VectorEnv, first_unusable};
use steadygraph::rollout::{ActionSpace, ObservationSpace, Spaces, Step};
use steadygraph::{DType, Error, ErrorKind, Result, TensorView};

/// The attributes of `_spaces.Part`.
#[derive(FromPyObject)]
struct Part {
    name: String,
    path: Vec<Py<PyAny>>,
    kind: String,
    shape: Vec<usize>,
    sizes: Vec<usize>,
}

/// The attributes of `_spaces.Action`.
#[derive(FromPyObject)]
struct Action {
    kind: String,
    shape: Vec<usize>,
    sizes: Vec<usize>,
    low: Vec<f32>,
    high: Vec<f32>,
    /// NumPy's type for the environment's actions, if that is not the batch's.
    cast_to: Option<Py<PyAny>>,
    /// Indexing it gives a discrete action as NumPy's integer, which is what the space samples.
    choices: Py<PyAny>,
}

/// The attributes of `_spaces.Spaces`, which has refused what is not supported.
#[derive(FromPyObject)]
pub struct GymnasiumSpaces {
    parts: Vec<Part>,
    action: Action,
}

impl GymnasiumSpaces {
    pub fn spaces(&self) -> Spaces {
        let observation = |Part { name, kind, shape, sizes, .. }: &Part| {
            let space = match (kind.as_str(), &sizes[..]) {
                ("image", _) => ObservationSpace::Image(shape.clone()),
                ("discrete", &[size]) => ObservationSpace::Discrete(size),
                ("multi_discrete", _) => ObservationSpace::MultiDiscrete(sizes.clone()),
                _ => ObservationSpace::Array(DType::F32, shape.clone()),
            };
            (name.clone(), space)
        };
        let Action { kind, sizes, low, high, .. } = &self.action;
        let action = match kind.as_str() {
            "discrete" => ActionSpace::Discrete,
            "multi_discrete" => ActionSpace::MultiDiscrete(sizes.clone()),
            _ => ActionSpace::Box { low: low.clone(), high: high.clone() },
        };
        Spaces::new(self.parts.iter().map(observation).collect(), action)
    }

    /// The logits or means that a policy gives.
    pub fn policy_width(&self) -> usize {
        self.action.sizes.iter().sum::<usize>() + self.action.low.len()
    }

    pub fn parts(&self) -> impl Iterator<Item = (&str, DType)> {
        self.parts.iter().map(|part| match part.kind.as_str() {
            "image" => (part.name.as_str(), DType::U8),
            "floats" => (part.name.as_str(), DType::F32),
            _ => (part.name.as_str(), DType::I64),
        })
    }
}

/// Keeps an exception while the runtime, which has only errors of its own, returns.
#[derive(Clone, Default)]
pub struct Raised(Arc<Mutex<Option<PyErr>>>);

impl Raised {
    pub fn take(&self) -> Option<PyErr> {
        lock(&self.0).take()
    }

    /// The exception, if that is what the error stands for.
    pub fn instead_of(&self, cause: Error) -> Failure {
        self.take().map_or(cause.into(), Failure::from)
    }

    pub fn catch<T>(&self, work: impl FnOnce(Python<'_>) -> Outcome<T>) -> Result<T> {
        Python::attach(work).map_err(|failure| match failure {
            Failure::Refusal(kind, message) => Error::new(kind, message),
            Failure::Raised(exception) => {
                *lock(&self.0) = Some(*exception);
                Error::new(ErrorKind::InvalidInput, "an environment raised an exception")
            }
        })
    }
}

pub struct GymnasiumEnvs {
    envs: Vec<Py<PyAny>>,
    /// Gymnasium's way is to seed an environment once. It also takes longer than a step.
    is_seeded: Vec<bool>,
    spaces: GymnasiumSpaces,
    pub raised: Raised,
}

impl GymnasiumEnvs {
    pub fn new(envs: Vec<Py<PyAny>>, spaces: GymnasiumSpaces, raised: Raised) -> Self {
        Self { is_seeded: vec![false; envs.len()], envs, spaces, raised }
    }

    fn action<'py>(&self, py: Python<'py>, bytes: &[u8]) -> Outcome<Bound<'py, PyAny>> {
        let Action { kind, shape, cast_to, choices, .. } = &self.spaces.action;
        if let ("discrete", Ok(index)) = (kind.as_str(), bytes.try_into()) {
            return Ok(choices.bind(py).get_item(i64::from_le_bytes(index))?);
        }
        let dtype = if kind == "floats" { DType::F32 } else { DType::I64 };
        let array = arrays::copy_of(py, &TensorView::from_bytes(dtype, bytes, shape)?)?.into_any();
        Ok(match cast_to {
            Some(dtype) => array.call_method1(intern!(py, "astype"), (dtype,))?,
            None => array,
        })
    }

    /// `call` names the method that gave the observation.
    fn write(
        &self,
        call: &str,
        whole: &Bound<'_, PyAny>,
        (columns, row): ObservationRow<'_>,
    ) -> Outcome<()> {
        for (part, column) in self.spaces.parts.iter().zip(columns) {
            let refuse = |kind, fault: String| {
                let name = &part.name;
                refusal(
                    kind,
                    format_args!(
                        "in the observation from the environment's `{call}`, `{name}` {fault}"
                    ),
                )
            };
            let value = part.path.iter().try_fold(whole.clone(), |outer, key| outer.get_item(key));
            let value = value
                .map_err(|cause| refuse(ErrorKind::InvalidInput, format!("is missing: {cause}")))?;
            let (dtype, to) = column.row_bytes_mut(row);
            if part.kind == "discrete"
                && let Ok(index) = value.extract::<i64>()
            {
                to.copy_from_slice(&index.to_le_bytes());
            } else {
                copy_array(&value, (dtype, &part.shape), to)
                    .map_err(|fault| refuse(ErrorKind::InvalidInput, fault))?;
            }
            if dtype == DType::F32
                && let Some(bad) = first_unusable(bytemuck::cast_slice(to))
            {
                return Err(refuse(ErrorKind::NonFinite, format!("holds {bad:e}")));
            }
            let indices = to.as_chunks().0.iter().map(|bytes| i64::from_le_bytes(*bytes));
            if let Some((index, size)) =
                indices.zip(&part.sizes).find(|&(index, &size)| index as usize >= size)
            {
                return Err(refuse(
                    ErrorKind::InvalidInput,
                    format!("holds {index}, and its space has 0 to {}", size - 1),
                ));
            }
        }
        Ok(())
    }
}

/// The error says what is wrong with the value.
fn copy_array(
    value: &Bound<'_, PyAny>,
    (dtype, shape): (DType, &[usize]),
    to: &mut [u8],
) -> Result<(), String> {
    let converted;
    let array = match value.cast::<PyUntypedArray>() {
        Ok(array) if arrays::is_dense(array) && arrays::type_of(array) == Some(dtype) => array,
        Ok(array) if dtype == DType::F32 && arrays::type_of(array).is_some() => {
            converted =
                arrays::converted(array, dtype).map_err(|it| PyErr::from(it).to_string())?;
            &converted
        }
        _ => {
            let spaces = value.py().import("steadygraph.agents._spaces");
            let array = spaces
                .and_then(|it| it.call_method1("as_array", (value, arrays::type_name(dtype))));
            let array = array.and_then(|array| Ok(array.cast_into()?));
            converted = array.map_err(|cause| format!("does not fit its space: {cause}"))?;
            &converted
        }
    };
    if array.shape() != shape && array.shape().iter().chain(shape).any(|&length| length != 1) {
        return Err(format!("has the shape {:?}, and its space has {shape:?}", array.shape()));
    }
    arrays::copy_out(array, to);
    Ok(())
}

/// The items of what `reset` or `step` returned.
fn items<'py, const N: usize>(
    given: Bound<'py, PyAny>,
    contract: &str,
) -> Outcome<Bound<'py, PyTuple>> {
    let tuple = given.cast_into::<PyTuple>().ok().filter(|tuple| tuple.len() == N);
    tuple.ok_or_else(|| {
        refusal(
            ErrorKind::InvalidInput,
            format_args!("an environment's {contract}, as Gymnasium's do"),
        )
    })
}

impl VectorEnv for GymnasiumEnvs {
    fn spaces(&self) -> Result<Spaces> {
        Ok(self.spaces.spaces())
    }

    fn count(&self) -> usize {
        self.envs.len()
    }

    fn reset(&mut self, env: usize, seed: u64, observation: ObservationRow<'_>) -> Result<()> {
        // Many simulators take only a seed that fits a C `int`.
        let seed = (!std::mem::replace(&mut self.is_seeded[env], true)).then_some(seed >> 33);
        self.raised.catch(|py| {
            let arguments = seed.map(|seed| [("seed", seed)].into_py_dict(py)).transpose()?;
            let given = self.envs[env].bind(py).call_method(
                intern!(py, "reset"),
                (),
                arguments.as_ref(),
            )?;
            let given = items::<2>(given, "`reset` must return (observation, info)")?;
            self.write("reset", &*given.get_borrowed_item(0)?, observation)
        })
    }

    fn step(&mut self, env: usize, action: &[u8], observation: ObservationRow<'_>) -> Result<Step> {
        self.raised.catch(|py| {
            let given = self.envs[env]
                .bind(py)
                .call_method1(intern!(py, "step"), (self.action(py, action)?,))?;
            let given = items::<5>(
                given,
                "`step` must return (observation, reward, terminated, truncated, info)",
            )?;
            let item = |position| given.get_borrowed_item(position);
            let reward = item(1)?;
            let mut number = [reward.extract::<f64>().unwrap_or(f64::NAN) as f32];
            if number[0].is_nan() {
                copy_array(&reward, (DType::F32, &[]), bytemuck::cast_slice_mut(&mut number))
                    .map_err(|fault| {
                        refusal(
                            ErrorKind::InvalidInput,
                            format_args!("the environment's reward {fault}"),
                        )
                    })?;
            }
            if let Some(bad) = first_unusable(&number) {
                return Err(refusal(
                    ErrorKind::NonFinite,
                    format_args!("the environment's `step` gave the reward {bad:e}"),
                ));
            }
            self.write("step", &*item(0)?, observation)?;
            Ok(Step::new(number[0], item(2)?.is_truthy()?, item(3)?.is_truthy()?))
        })
    }
}
