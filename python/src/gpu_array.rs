//! An output that stays on the GPU, for other libraries to take through DLPack.

use crate::failure::{Outcome, lock};
use crate::fork::without_gil;
use crate::{arrays, dlpack};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyTuple};
use std::sync::{Arc, Mutex};
use steadygraph::__python::{DeviceOutput, ForeignStreams};

/// The output, for as long as the array or any tensor that was made from it lives.
struct OutputOwner {
    output: DeviceOutput,
    gpu: u32,
    /// The streams on which those tensors are used.
    streams: Mutex<Vec<usize>>,
}

impl Drop for OutputOwner {
    /// A library drops a tensor while its kernels are still queued, and a run may reuse the memory.
    #[expect(unsafe_code)]
    fn drop(&mut self) {
        let streams = lock(&self.streams);
        // SAFETY: the consumers gave these handles as the streams on which they use the tensor.
        self.output.keep_for(&unsafe { ForeignStreams::new(&streams) }).ok();
    }
}

/// An output in a GPU's memory, which `torch.from_dlpack` and its like take with no copy.
///
/// It is complete, and no later run changes it. `numpy.asarray` copies it to the host.
#[pyclass(frozen, module = "steadygraph")]
pub struct GpuArray(Arc<OutputOwner>);

impl GpuArray {
    pub fn new(output: DeviceOutput, gpu: u32) -> Self {
        Self(Arc::new(OutputOwner { output, gpu, streams: Mutex::default() }))
    }
}

#[pymethods]
impl GpuArray {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.output.view().shape())
    }

    /// The name of the elements' type, such as "float32".
    #[getter]
    fn dtype(&self) -> String {
        arrays::type_name(self.0.output.view().dtype())
    }

    /// The GPU, such as "cuda:0".
    #[getter]
    fn device(&self) -> String {
        self.0.output.view().device().to_string()
    }

    fn __dlpack_device__(&self) -> (i32, u32) {
        (dlpack::CUDA, self.0.gpu)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, u32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        // The capsule of DLPack 0.x, which a consumer of any version takes.
        let _ = max_version;
        if copy == Some(true) || dl_device.is_some_and(|it| it != self.__dlpack_device__()) {
            let cure = "a GpuArray is shared and not copied; `numpy.asarray` copies it to the host";
            return Err(PyBufferError::new_err(cure));
        }
        // The handles up to 2 name default streams, and -1 names none.
        let stream = stream.filter(|&handle| handle > 2).unwrap_or(1).cast_unsigned();
        let mut streams = lock(&self.0.streams);
        if !streams.contains(&stream) {
            streams.push(stream);
        }
        drop(streams);
        dlpack::capsule(py, &self.0.output.view(), self.0.gpu, Box::new(Arc::clone(&self.0)))
    }

    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        &self,
        py: Python<'py>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> Outcome<Bound<'py, PyAny>> {
        if copy == Some(false) {
            let cause = "a GpuArray reaches the host only as a copy";
            return Err(pyo3::exceptions::PyValueError::new_err(cause).into());
        }
        let on_host = without_gil(py, || self.0.output.view().to_tensor())?;
        let array = arrays::copy_of(py, &on_host.view())?.into_any();
        Ok(dtype.map_or(Ok(array.clone()), |dtype| array.call_method1("astype", (dtype,)))?)
    }

    fn __repr__(&self) -> String {
        let shape = self.0.output.view().shape().to_vec();
        format!("<steadygraph.GpuArray {}{shape:?} on {}>", self.dtype(), self.device())
    }
}
