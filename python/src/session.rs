//! The two classes whose `run` Python calls directly.

use crate::borrowed::BorrowedTensors;
use crate::daemon::protected;
use crate::failure::{Outcome, claim, lock, refusal};
use crate::gpu_array::GpuArray;
use crate::model::Core;
use crate::run::{GilPolicy, Results, Shapes, Signature, gather};
use crate::{arrays, caller, fork, graph, records};
use numpy::PyUntypedArrayMethods;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyInt, PyMapping};
use smallvec::SmallVec;
use std::sync::Mutex;
use steadygraph::{DType, Device, ErrorKind, OnSwap, Version};

/// A session with what its last runs have taught.
struct SessionSlot {
    session: steadygraph::Session,
    gil: GilPolicy,
    /// The GPU that the outputs stay on, if they do.
    output_gpu: Option<u32>,
    /// Versions change seldom, so one record serves many runs.
    version: VersionRecord,
    state_version: VersionRecord,
}

#[derive(Default)]
struct VersionRecord(Option<(Version, Py<PyAny>)>);

impl VersionRecord {
    #[inline]
    fn of<'py>(&mut self, py: Python<'py>, version: Version) -> PyResult<&Bound<'py, PyAny>> {
        self.0.take_if(|(known, _)| *known != version);
        let known = match &mut self.0 {
            Some(known) => known,
            none => none.insert((version, records::version(py, version)?.unbind())),
        };
        Ok(known.1.bind(py))
    }
}

/// The part of `Model` that runs.
#[pyclass(frozen, subclass, module = "steadygraph._native")]
pub struct Runner {
    core: Core,
    inputs: Signature,
    outputs: Signature,
    /// The sessions that no thread is using. There are as many as have been at work at once.
    #[expect(clippy::vec_box, reason = "each run moves one out and back, and they are large")]
    idle: Mutex<Vec<Box<SessionSlot>>>,
}

impl Runner {
    fn slot(&self, py: Python<'_>) -> Outcome<Box<SessionSlot>> {
        let Core { model, is_in_place } = &self.core;
        let session = caller::make(py, || model.session())?;
        let (gil, (version, state_version)) =
            (GilPolicy::new(model.device(), *is_in_place), Default::default());
        Ok(Box::new(SessionSlot { session, gil, output_gpu: None, version, state_version }))
    }

    #[inline]
    fn run_on<'py>(
        &self,
        slot: &mut SessionSlot,
        inputs: &Bound<'py, PyAny>,
        out: Option<&Bound<'py, PyMapping>>,
    ) -> Outcome<Bound<'py, PyAny>> {
        let (py, SessionSlot { session, gil, output_gpu, version, state_version }) =
            (inputs.py(), slot);
        fork::resume_following(py)?;
        let targets = self.outputs.targets(out)?;
        let mut borrowed = BorrowedTensors::for_run(self.core.model.device());
        self.inputs.borrow(inputs, &mut borrowed)?;
        borrowed.with_streams(|streams| session.run_after(streams))?;
        let views = borrowed.views();
        let (delivered, [used, oldest]) = if let Some(gpu) = *output_gpu {
            if !targets.is_empty() {
                let cause =
                    "`out` takes arrays on the host, and this session keeps its outputs on the GPU";
                return Err(refusal(ErrorKind::InvalidArgument, cause));
            }
            let (copies, versions) =
                fork::without_gil(py, || session.run_to_device_outputs(views))?;
            let arrays = copies.into_iter().map(|copy| GpuArray::new(copy, gpu));
            (self.outputs.deliver_on_gpu(arrays, version.of(py, versions[0])?)?, versions)
        } else {
            let (mut outputs, mut shapes) = (Results::new(), Shapes::new());
            shapes
                .extend(targets.iter().map(|(position, array)| (*position, array.shape().into())));
            let versions =
                gil.run(py, views, || Ok(gather(session.run_into(views, &shapes)?, &mut outputs)))?;
            (self.outputs.deliver(&outputs, &targets, version.of(py, versions[0])?)?, versions)
        };
        if oldest != used {
            delivered.setattr(intern!(py, "_state_version"), state_version.of(py, oldest)?)?;
        }
        Ok(delivered)
    }
}

#[pymethods]
impl Runner {
    #[new]
    fn new(py: Python<'_>, core: &Core) -> Self {
        let entry = &core.model.entries()[0];
        let (inputs, outputs) =
            (Signature::new(py, entry.inputs()), Signature::new(py, entry.outputs()));
        Self { core: core.clone(), inputs, outputs, idle: Mutex::default() }
    }

    /// Runs the model on its live weights. Any number of threads may call it at once.
    ///
    /// `inputs` maps names to arrays or tensors; a model's only input may also come bare. The
    /// outputs are new NumPy arrays, except those for which `out` has an array to fill.
    #[pyo3(signature = (inputs, *, out=None))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = protected)] out: Option<Bound<'py, PyMapping>>,
    ) -> Outcome<Bound<'py, PyAny>> {
        if !self.core.model.entries()[0].state().is_empty() {
            let cure = "this model has state, which a session keeps: use `model.session().run`";
            return Err(refusal(ErrorKind::InvalidArgument, cure));
        }
        let idle = lock(&self.idle).pop();
        let mut slot = idle.map_or_else(|| self.slot(inputs.py()), Ok)?;
        let outcome = self.run_on(&mut slot, inputs, out.as_ref());
        lock(&self.idle).push(slot);
        outcome
    }

    /// A session, which keeps state, a seed and a pin. It is for one thread at a time.
    ///
    /// With `keep_outputs_on_device`, a model on a GPU gives `GpuArray`s in place of NumPy arrays.
    #[pyo3(signature = (*, keep_outputs_on_device=false))]
    fn session(this: Bound<'_, Self>, keep_outputs_on_device: bool) -> Outcome<Session> {
        let mut slot = this.get().slot(this.py())?;
        if let (true, Device::Cuda(gpu)) = (keep_outputs_on_device, this.get().core.model.device())
        {
            slot.session.keep_outputs_on_device(true);
            slot.output_gpu = Some(gpu);
        }
        Ok(Session { slot: Mutex::new(slot), model: this.unbind() })
    }

    fn _trim_sessions(&self) {
        lock(&self.idle).iter_mut().for_each(|slot| slot.session.trim());
    }
}

/// One thread's means of running a model, with its own arena, state and random draws.
#[pyclass(frozen, weakref, module = "steadygraph")]
pub struct Session {
    slot: Mutex<Box<SessionSlot>>,
    /// It keeps the model's followers going.
    model: Py<Runner>,
}

impl Drop for Session {
    fn drop(&mut self) {
        // Freeing the model may run Python.
        crate::daemon::protect();
    }
}

impl Session {
    fn with<T>(&self, work: impl FnOnce(&mut steadygraph::Session) -> T) -> Outcome<T> {
        Ok(work(&mut claim(&self.slot, "session")?.session))
    }

    /// For what may take long, or wait.
    fn without_gil<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut steadygraph::Session) -> steadygraph::Result<T> + Send,
    ) -> Outcome<T> {
        Ok(self.with(|session| fork::without_gil(py, || work(session)))??)
    }

    fn state_infos(&self) -> &[steadygraph::TensorInfo] {
        self.model.get().core.model.entries()[0].state()
    }
}

#[pymethods]
impl Session {
    /// As `Model.run`, going on from the session's state. A refused run leaves that as it was.
    #[pyo3(signature = (inputs, *, out=None))]
    fn run<'py>(
        &self,
        inputs: &Bound<'py, PyAny>,
        #[pyo3(from_py_with = protected)] out: Option<Bound<'py, PyMapping>>,
    ) -> Outcome<Bound<'py, PyAny>> {
        self.model.get().run_on(&mut **claim(&self.slot, "session")?, inputs, out.as_ref())
    }

    /// Restarts the random draws, so that they repeat.
    fn seed(&self, seed: u64) -> Outcome<()> {
        self.with(|session| session.seed(seed))
    }

    /// Starts the state again. With `env`, it zeroes just the state of that environment, or of
    /// those that a mask of bools marks, such as `terminated | truncated`.
    #[pyo3(signature = (env=None))]
    fn reset_state(&self, env: Option<&Bound<'_, PyAny>>) -> Outcome<()> {
        let Some(env) = env else { return self.with(steadygraph::Session::reset_state) };
        if env.is_instance_of::<PyInt>() && !env.is_instance_of::<PyBool>() {
            let index = env.extract()?;
            return Ok(self.with(|session| session.reset_state_of(index))??);
        }
        let mut borrowed = BorrowedTensors::new(Device::Cpu);
        borrowed.add("env", env, None)?;
        let mask = &borrowed.views()[0];
        if mask.dtype() == DType::Bool && mask.shape().len() <= 1 {
            let done: SmallVec<[bool; 256]> = mask.as_bytes()?.iter().map(|&it| it != 0).collect();
            return Ok(self.with(|session| session.reset_state_where(&done))??);
        }
        // An array of integers could hold flags or indices.
        if !mask.shape().is_empty() {
            let cure =
                format_args!("`env` is {mask:?}; give one index, or one bool for each environment");
            return Err(refusal(ErrorKind::InvalidArgument, cure));
        }
        let index = env.extract()?;
        Ok(self.with(|session| session.reset_state_of(index))??)
    }

    /// A copy of the state by its inputs' names, or None before the first run after a reset.
    fn state<'py>(&self, py: Python<'py>) -> Outcome<Option<Bound<'py, PyDict>>> {
        let names = self.state_infos().iter().map(|info| info.name().to_owned());
        let state = self.without_gil(py, |session| session.state())?;
        state.map(|tensors| arrays::dict_of(py, names.zip(tensors))).transpose()
    }

    /// Replaces the state with what `state` gave.
    fn set_state(&self, py: Python<'_>, state: Option<&Bound<'_, PyAny>>) -> Outcome<()> {
        let Some(state) = state else { return self.reset_state(None) };
        let mut borrowed = BorrowedTensors::new(self.model.get().core.model.device());
        Signature::new(py, self.state_infos()).borrow(state, &mut borrowed)?;
        let views = borrowed.views();
        self.without_gil(py, |session| session.set_state(views))
    }

    /// Chooses what a restore does to the state: "keep" it, "reset" it, or "pin" the session to its
    /// weights until the state is reset or it has made `runs` runs.
    #[pyo3(signature = (policy, *, runs=None))]
    fn on_swap(&self, policy: &str, runs: Option<u64>) -> Outcome<()> {
        let policy = match (policy, runs) {
            ("keep", None) => OnSwap::Keep,
            ("reset", None) => OnSwap::Reset,
            ("pin", None | Some(1..)) => OnSwap::Pin(runs.unwrap_or(u64::MAX)),
            _ => {
                let cure = r#"the policy is "keep", "reset" or "pin", and only "pin" takes `runs`, from 1 up"#;
                return Err(refusal(ErrorKind::InvalidArgument, cure));
            }
        };
        self.with(|session| session.on_swap(policy))
    }

    /// Stays on the live version until `unpin`, and gives it. The second restore meanwhile times out.
    fn pin<'py>(&self, py: Python<'py>) -> Outcome<Bound<'py, PyAny>> {
        fork::resume_following(py)?;
        Ok(records::version(py, self.without_gil(py, |session| Ok(session.pin()))?)?)
    }

    /// Lets runs use the live version again.
    fn unpin(&self) -> Outcome<()> {
        self.with(steadygraph::Session::unpin)
    }

    /// Takes the memory for runs up to these named sizes now, as in `reserve(batch=256)`.
    #[pyo3(signature = (sizes=None, /, **more))]
    fn reserve(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = protected)] sizes: Option<Bound<'_, PyMapping>>,
        more: Option<&Bound<'_, PyDict>>,
    ) -> Outcome<()> {
        let mut all = graph::Sizes::new();
        for mapping in sizes.iter().chain(more.map(|more| more.as_mapping())) {
            all.extend(mapping.items()?.extract::<graph::Sizes>()?);
        }
        self.without_gil(py, |session| session.reserve(&graph::borrowed(&all)))
    }

    /// Gives the arena back. The next run takes what it needs.
    fn trim(&self) -> Outcome<()> {
        self.with(steadygraph::Session::trim)
    }
}
