//! The runtime's descriptions as the dataclasses of `_records`, whose fields are in this order.

use crate::arrays::type_name;
use pyo3::IntoPyObjectExt;
use pyo3::call::PyCallArgs;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyString, PyTuple};
use steadygraph::memory::{Block, Usage};
use steadygraph::{Dim, RestoreReport, TensorInfo, Version};

const MODULE: &str = "steadygraph._records";

type Record<'py> = PyResult<Bound<'py, PyAny>>;

pub fn make<'py>(py: Python<'py>, class: &str, fields: impl PyCallArgs<'py>) -> Record<'py> {
    static RECORDS: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    crate::daemon::protect();
    let module = RECORDS.get_or_try_init(py, || py.import(MODULE).map(Bound::unbind))?;
    // Interned, since Python's cache of attributes would keep thousands of copies of the name.
    module.bind(py).getattr(PyString::intern(py, class))?.call1(fields)
}

/// With no array yet.
#[inline]
pub fn outputs<'py>(version: &Bound<'py, PyAny>) -> Record<'py> {
    static OUTPUTS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let outputs = OUTPUTS.import(version.py(), MODULE, "Outputs")?.call0()?;
    outputs.setattr(intern!(version.py(), "version"), version)?;
    Ok(outputs)
}

pub fn version(py: Python<'_>, version: Version) -> Record<'_> {
    make(py, "Version", (version.sequence(), version.step(), version.generation()))
}

pub fn tensor<'py>(py: Python<'py>, info: &TensorInfo) -> Record<'py> {
    let length = |dim: &Dim| match dim.fixed() {
        Some(length) => length.into_py_any(py),
        None => dim.to_string().into_py_any(py),
    };
    let shape = PyTuple::new(py, info.shape().iter().map(length).collect::<PyResult<Vec<_>>>()?)?;
    make(py, "tensor_info", (info.name(), type_name(info.dtype()), shape))
}

pub fn report<'py>(py: Python<'py>, report: &RestoreReport) -> Record<'py> {
    let keys = |keys: Vec<&str>| PyTuple::new(py, keys);
    let fields = (
        version(py, report.version())?,
        report.path().map(std::path::Path::as_os_str),
        report.branch(),
        report.bound().into_py_dict(py)?,
        report.tied().into_py_dict(py)?,
        report.converted().into_py_dict(py)?,
        keys(report.transposed().collect())?,
        keys(report.ignored().collect())?,
        keys(report.kept().collect())?,
        report.to_string(),
    );
    make(py, "RestoreReport", fields)
}

pub fn block<'py>(py: Python<'py>, block: &Block) -> Record<'py> {
    let Block { purpose, device, committed_bytes, owner, pinned_by, .. } = block;
    let pins = PyTuple::new(py, pinned_by.iter().map(ToString::to_string))?;
    let fields =
        (purpose.to_string(), device.to_string(), committed_bytes, owner.to_string(), pins);
    make(py, "Block", fields)
}

pub fn blocks<'py>(py: Python<'py>, blocks: &[Block]) -> PyResult<Bound<'py, PyTuple>> {
    PyTuple::new(py, blocks.iter().map(|one| block(py, one)).collect::<PyResult<Vec<_>>>()?)
}

pub fn usage<'py>(py: Python<'py>, usage: &Usage) -> Record<'py> {
    let gpu = usage.gpu.map(|gpu| {
        make(py, "GpuUsage", (gpu.live_bytes, gpu.reserved_bytes, gpu.peak_bytes, gpu.limit_bytes))
    });
    let (blocks, gpu) = (blocks(py, &usage.blocks)?, gpu.transpose()?);
    make(
        py,
        "Usage",
        (
            usage.committed_bytes,
            usage.peak_bytes,
            usage.growths,
            blocks,
            gpu,
            usage.shared_bytes,
            usage.to_string(),
        ),
    )
}
