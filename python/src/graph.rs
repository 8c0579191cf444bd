//! What a model or a trainer is made from, and what it would take.

use crate::borrowed::{BorrowedTensors, Named, named};
use crate::daemon::protected;
use crate::failure::{Outcome, refusal};
use crate::fork::without_gil;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use steadygraph::{__python, Binding, Device, ErrorKind, RestorePolicy, State};

pub type Sizes = Vec<(String, usize)>;

pub fn borrowed(sizes: &Sizes) -> Vec<(&str, usize)> {
    sizes.iter().map(|(name, size)| (name.as_str(), *size)).collect()
}

/// Each is a method of [`Binding`] with its one or two names.
pub type Rules = Vec<(String, String, String)>;

pub fn binding(rules: &Rules) -> Outcome<Binding> {
    rules.iter().try_fold(Binding::new(), |binding, (rule, name, other)| match rule.as_str() {
        "select" => Ok(binding.select(name)),
        "rename" => Ok(binding.rename(name, other)),
        "tie" => Ok(binding.tie(name, other)),
        "only" => Ok(binding.only(name)),
        "ignore" => Ok(binding.ignore(name)),
        "keep" => Ok(binding.keep(name)),
        "transpose" => Ok(binding.transpose(name)),
        "allow_infinite" => Ok(binding.allow_infinite(name)),
        _ => Err(refusal(ErrorKind::InvalidArgument, format_args!("there is no rule `{rule}`"))),
    })
}

/// Infinity is for ever.
pub fn duration(name: &str, seconds: f64) -> Outcome<Duration> {
    if seconds >= 0.0 {
        return Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX));
    }
    Err(refusal(ErrorKind::InvalidArgument, format_args!("`{name}` cannot be {seconds} seconds")))
}

#[pyclass(frozen, module = "steadygraph._native")]
pub struct Options {
    pub inner: steadygraph::Options,
    pub device: Device,
    pub is_in_place: bool,
    pub is_seeded: bool,
}

/// The attributes of `_model.Settings`, which has checked the numbers.
#[derive(FromPyObject)]
struct Settings {
    device: String,
    dtype: String,
    precision: String,
    threads: Option<usize>,
    follower_threads: Option<usize>,
    in_place: bool,
    restore_timeout: f64,
    poll_interval: Option<f64>,
    seed: Option<u64>,
}

#[pymethods]
impl Options {
    #[new]
    fn new(settings: Settings, initial_weights: bool) -> Outcome<Self> {
        let Settings {
            threads,
            follower_threads,
            in_place,
            restore_timeout,
            poll_interval,
            seed,
            ..
        } = settings;
        let device = settings.device.parse()?;
        let inner = steadygraph::Options::default()
            .device(device)
            .dtype(__python::parse_dtype(&settings.dtype)?)
            .precision(settings.precision.parse()?)
            .initial_weights(initial_weights)
            .restore_policy(if in_place { RestorePolicy::InPlace } else { RestorePolicy::Swap })
            .restore_timeout(duration("restore_timeout", restore_timeout)?);
        let interval = poll_interval.map(|it| duration("poll_interval", it)).transpose()?;
        let inner = interval.into_iter().fold(inner, steadygraph::Options::poll_interval);
        let inner = threads.into_iter().fold(inner, steadygraph::Options::threads);
        let inner =
            follower_threads.into_iter().fold(inner, steadygraph::Options::follower_threads);
        let inner = seed.into_iter().fold(inner, steadygraph::Options::seed);
        Ok(Self { inner, device, is_in_place: in_place, is_seeded: seed.is_some() })
    }
}

#[pyclass(frozen, module = "steadygraph._native")]
pub struct Graph(pub steadygraph::Graph);

#[pymethods]
impl Graph {
    /// Also gives the file without its weights.
    #[staticmethod]
    fn load(
        py: Python<'_>,
        #[pyo3(from_py_with = protected)] path: PathBuf,
        sizes: Sizes,
    ) -> Outcome<(Self, Bound<'_, PyBytes>)> {
        let (graph, stripped) =
            without_gil(py, || __python::load_and_strip(&path, &borrowed(&sizes)))?;
        Ok((Self(graph), PyBytes::new(py, &stripped)))
    }

    #[staticmethod]
    fn load_bytes<'py>(
        py: Python<'py>,
        bytes: &[u8],
        sizes: Sizes,
    ) -> Outcome<(Self, Bound<'py, PyBytes>)> {
        let (graph, stripped) =
            without_gil(py, || __python::load_bytes_and_strip(bytes, &borrowed(&sizes)))?;
        Ok((Self(graph), PyBytes::new(py, &stripped)))
    }

    #[staticmethod]
    fn fill(py: Python<'_>, stripped: &[u8], weights: Named<'_>, sizes: Sizes) -> Outcome<Self> {
        let sizes = borrowed(&sizes);
        let borrowed = BorrowedTensors::of_all(&weights, Device::Cpu)?;
        let views = named(&weights, &borrowed);
        Ok(Self(without_gil(py, || {
            let copies = views.iter().map(|(name, view)| Ok(((*name).into(), view.to_tensor()?)));
            __python::load_stripped(stripped, copies.collect::<steadygraph::Result<_>>()?, &sizes)
        })?))
    }

    fn with_state(&self, carried: Vec<(String, String)>, capacities: Sizes) -> Outcome<Self> {
        let state = carried.iter().fold(State::new(), |state, pair| state.carry(&pair.0, &pair.1));
        let state = capacities.iter().fold(state, |state, pair| state.capacity(&pair.0, pair.1));
        Ok(Self(self.0.with_state(&state)?))
    }

    fn why_not_restorable(&self) -> Option<&str> {
        self.0.why_not_restorable()
    }

    fn estimate(&self, py: Python<'_>, options: &Options, sizes: Sizes) -> Outcome<Estimate> {
        let trains = self.0.entries().iter().any(steadygraph::Entry::trains);
        let estimate =
            if trains { steadygraph::Trainer::estimate } else { steadygraph::Model::estimate };
        Ok(Estimate(without_gil(py, || estimate(&self.0, &options.inner, &borrowed(&sizes)))?))
    }
}

#[pyclass(frozen, module = "steadygraph._native")]
pub struct Estimate(steadygraph::Estimate);

#[pymethods]
impl Estimate {
    fn figures(&self) -> BTreeMap<&str, usize> {
        let of = &self.0;
        BTreeMap::from([
            ("weights_bytes", of.weights_bytes),
            ("packed_bytes", of.packed_bytes),
            ("standby_bytes", of.standby_bytes),
            ("arena_bytes", of.arena_bytes),
            ("state_bytes", of.state_bytes),
            ("gradients_bytes", of.gradients_bytes),
            ("optimizer_bytes", of.optimizer_bytes),
            ("buffers_bytes", of.buffers_bytes),
            ("total_bytes", of.total_bytes),
            ("shareable_bytes", of.shareable_bytes),
            ("resume_bytes", of.resume_bytes),
            ("least_limit_bytes", of.least_limit_bytes),
        ])
    }

    fn largest(&self, size: &str, limit: usize) -> Outcome<Option<usize>> {
        Ok(self.0.largest(size, limit)?)
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
