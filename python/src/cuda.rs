//! Taking tensors from other users of a GPU, one of whose threads may be capturing a CUDA graph.

use crate::failure::Outcome;
use crate::fork::without_gil;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use steadygraph::__python;

/// `stream` is a handle that PyTorch or DLPack has given for this GPU.
#[pyfunction]
#[expect(unsafe_code)]
pub fn wait_for_stream(py: Python<'_>, index: u32, stream: usize) -> Outcome<()> {
    // SAFETY: only `_arrays` supplies the handles, and they are such.
    Ok(without_gil(py, || unsafe { __python::wait_for_stream(index, stream) })?)
}

/// Within its `with` block, this thread's CUDA calls leave other threads' captures alone.
#[pyclass(module = "steadygraph._native")]
pub struct LocalCaptureMode(Option<__python::LocalCaptureMode>);

#[pymethods]
impl LocalCaptureMode {
    #[new]
    fn new() -> Self {
        Self(None)
    }

    fn __enter__(&mut self) {
        // PyTorch also calls AMD's GPUs "cuda", and for them there is no driver of NVIDIA's.
        self.0 = __python::LocalCaptureMode::enter().ok();
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&mut self, _exception: &Bound<'_, PyTuple>) {
        self.0 = None;
    }
}
