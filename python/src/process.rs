//! What belongs to the whole process: its devices, its memory and the command line.

use crate::failure::{Outcome, refusal};
use crate::fork::without_gil;
use crate::records;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use steadygraph::cuda::{self, GpuInfo, MemoryPolicy};
use steadygraph::{__python, Device, ErrorKind, InstructionSet, memory};

/// The fastest instruction set, and the machine's memory.
#[pyfunction]
pub fn cpu() -> (String, usize) {
    (
        InstructionSet::available().first().map(ToString::to_string).unwrap_or_default(),
        __python::host_bytes(),
    )
}

/// A machine without a driver has none.
#[pyfunction]
pub fn gpus(py: Python<'_>) -> Vec<(String, String, usize, (u32, u32))> {
    let fields =
        |gpu: GpuInfo| (gpu.device.to_string(), gpu.name, gpu.total_bytes, gpu.compute_capability);
    without_gil(py, cuda::devices).into_iter().flatten().map(fields).collect()
}

#[pyfunction]
pub fn set_limit(device: &str, bytes: Option<usize>) -> Outcome<()> {
    match device.parse()? {
        Device::Cuda(index) => {
            cuda::set_memory_policy(
                index,
                bytes.map_or(MemoryPolicy::OnDemand, MemoryPolicy::Limit),
            )?;
        }
        _ => memory::set_limit(bytes),
    }
    Ok(())
}

#[pyfunction]
pub fn available() -> usize {
    memory::available()
}

#[pyfunction]
pub fn parse_size(text: &str) -> Outcome<usize> {
    let parsed = memory::parse_size(text);
    parsed.map_err(|why| refusal(ErrorKind::InvalidArgument, format_args!("`{text}`: {why}")))
}

#[cfg(feature = "command")]
#[pyfunction]
pub fn command(
    py: Python<'_>,
    arguments: Vec<std::ffi::OsString>,
    restart: Vec<std::ffi::OsString>,
) -> u8 {
    py.detach(|| __python::command(arguments, restart, train_in_gymnasium))
}

/// `_train_command.run` gives a failure's kind and message, or no kind and its report.
#[cfg(feature = "command")]
fn train_in_gymnasium(arguments: &str) -> steadygraph::Result<String> {
    use steadygraph::{Error, ErrorKind};
    let outcome: PyResult<(Option<String>, String)> = Python::attach(|py| {
        py.import("steadygraph._train_command")?.call_method1("run", (arguments,))?.extract()
    });
    match outcome {
        Ok((None, report)) => Ok(report),
        Ok((Some(kind), message)) => Err(__python::error_of_kind(&kind, message)),
        Err(cause) => Err(Error::new(ErrorKind::Io, cause.to_string())),
    }
}

#[pyclass(frozen, module = "steadygraph._native")]
pub struct Snapshot(memory::Snapshot);

#[pymethods]
impl Snapshot {
    #[new]
    fn new() -> Self {
        Self(memory::Snapshot::take())
    }

    /// Those of the blocks, of the heap, and of the whole process.
    fn bytes(&self) -> (usize, Option<usize>, Option<usize>) {
        (self.0.committed_bytes(), self.0.heap_bytes, self.0.rss_bytes)
    }

    fn blocks<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        records::blocks(py, &self.0.blocks)
    }

    fn since<'py>(&self, py: Python<'py>, earlier: &Self) -> PyResult<Bound<'py, PyAny>> {
        let added = self.0.since(&earlier.0);
        let blocks =
            added.blocks.iter().map(|it| Ok((records::block(py, &it.block)?, it.added_bytes)));
        let blocks = PyTuple::new(py, blocks.collect::<PyResult<Vec<_>>>()?)?;
        let (heap, resident) = (added.heap_bytes, added.rss_bytes);
        records::make(
            py,
            "Difference",
            (added.committed_bytes, heap, resident, blocks, added.to_string()),
        )
    }

    fn to_dot(&self) -> String {
        self.0.to_dot()
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
