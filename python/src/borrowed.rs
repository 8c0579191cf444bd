//! Views of the caller's arrays, with the objects that keep them alive.
#![allow(unsafe_code)]

use crate::arrays::{self, Array};
use crate::cuda::wait_for_stream;
use crate::dlpack;
use crate::failure::Outcome;
use numpy::{PyUntypedArray, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyDict};
use smallvec::SmallVec;
use steadygraph::__python::ForeignStreams;
use steadygraph::{DType, Device, TensorView};

/// Tensors with their names, as `_arrays.flatten` lists them.
pub type Named<'py> = Vec<(String, Bound<'py, PyAny>)>;

pub fn adapter(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static ADAPT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    ADAPT.import(py, "steadygraph._arrays", "adapt")
}

pub struct BorrowedTensors<'py> {
    /// Where they may lie besides the host.
    device: Device,
    /// They live as long as the owners, whatever their type says.
    views: SmallVec<[TensorView<'py>; 4]>,
    owners: SmallVec<[Bound<'py, PyAny>; 4]>,
    /// Whether the streams that write tensors on the GPU are noted, and not waited for one by one.
    notes_streams: bool,
    /// As `_arrays.Streams`, from the first tensor that needs Python.
    streams: Option<Bound<'py, PyDict>>,
}

impl<'py> BorrowedTensors<'py> {
    #[inline]
    pub fn new(device: Device) -> Self {
        Self::empty(device, false)
    }

    /// The views may be used only by a run that comes after [their streams](Self::with_streams).
    #[inline]
    pub fn for_run(device: Device) -> Self {
        Self::empty(device, device != Device::Cpu)
    }

    /// It is built in place, since moving it takes a twentieth of a small run.
    #[inline(always)]
    fn empty(device: Device, notes_streams: bool) -> Self {
        crate::daemon::protect();
        Self {
            device,
            views: SmallVec::new(),
            owners: SmallVec::new(),
            notes_streams,
            streams: None,
        }
    }

    /// Gives `work` the streams that have been noted, if any.
    #[inline(always)]
    pub fn with_streams(
        &self,
        work: impl FnOnce(&ForeignStreams<'_>) -> steadygraph::Result<()>,
    ) -> Outcome<()> {
        self.streams.as_ref().map_or(Ok(()), |streams| Self::lend(streams, work))
    }

    #[cold]
    fn lend(
        streams: &Bound<'py, PyDict>,
        work: impl FnOnce(&ForeignStreams<'_>) -> steadygraph::Result<()>,
    ) -> Outcome<()> {
        let handles = streams.iter().map(|(_, stream)| Ok(stream.extract::<(u32, usize)>()?.1));
        let handles: SmallVec<[usize; 2]> = handles.collect::<PyResult<_>>()?;
        // SAFETY: only `_arrays` notes streams, and only those of the model's GPU.
        Ok(work(&unsafe { ForeignStreams::new(&handles) })?)
    }

    /// Borrows each in its own type.
    pub fn of_all(tensors: &Named<'py>, device: Device) -> Outcome<Self> {
        let mut borrowed = Self::new(device);
        borrowed.notes_streams = true;
        tensors.iter().try_for_each(|(name, value)| borrowed.add(name, value, None))?;
        for stream in borrowed.streams.take().iter().flat_map(PyDictMethods::values) {
            let (gpu, handle) = stream.extract()?;
            wait_for_stream(stream.py(), gpu, handle)?;
        }
        Ok(borrowed)
    }

    #[inline]
    pub fn views(&self) -> &[TensorView<'_>] {
        &self.views
    }

    /// Borrows a value, or a copy of it if its type or layout does not fit.
    #[inline]
    pub fn add(
        &mut self,
        name: &str,
        value: &Bound<'py, PyAny>,
        wanted: Option<DType>,
    ) -> Outcome<()> {
        if let Ok(array) = value.cast::<PyUntypedArray>()
            && let Some(own) = arrays::type_of(array)
        {
            let wanted = wanted.unwrap_or(own);
            if own == wanted && arrays::is_dense(array) {
                return self.add_dense(array.clone(), own);
            }
            // Integers may not fit, so they are narrowed in Python, with a check.
            if own == wanted || wanted == DType::F32 {
                return self.add_dense(arrays::converted(array, wanted)?, wanted);
            }
        }
        self.add_adapted(name, value, wanted)
    }

    #[cold]
    fn add_adapted(
        &mut self,
        name: &str,
        value: &Bound<'py, PyAny>,
        wanted: Option<DType>,
    ) -> Outcome<()> {
        let adapt = adapter(value.py())?;
        let (wanted, device) = (wanted.map(arrays::type_name), self.device.to_string());
        if self.notes_streams {
            self.streams.get_or_insert_with(|| PyDict::new(value.py()));
        }
        let adapted = adapt.call1((name, value, wanted, device, &self.streams))?;
        if let Ok(capsule) = adapted.cast::<PyCapsule>() {
            // SAFETY: the capsule is kept beside its view.
            self.views.push(unsafe { dlpack::view(capsule, name) }?);
            self.owners.push(adapted);
            return Ok(());
        }
        let array = adapted.cast_into::<PyUntypedArray>().map_err(PyErr::from)?;
        assert!(arrays::is_dense(&array));
        // The one other type that `adapt` gives holds the bits of bfloat16.
        let dtype = arrays::type_of(&array).unwrap_or(DType::BF16);
        self.add_dense(array, dtype)
    }

    #[inline]
    fn add_dense(&mut self, array: Array<'py>, dtype: DType) -> Outcome<()> {
        // SAFETY: the array is dense, and is kept beside its view. As with any function of NumPy,
        // it is for the caller not to write it from another thread meanwhile.
        let bytes = unsafe { &*arrays::memory(&array) };
        self.views.push(TensorView::from_bytes(dtype, bytes, array.shape())?);
        self.owners.push(array.into_any());
        Ok(())
    }
}

/// Pairs the names of a loan's tensors with its views.
pub fn named<'a>(
    tensors: &'a Named<'_>,
    borrowed: &'a BorrowedTensors<'_>,
) -> Vec<(&'a str, TensorView<'a>)> {
    tensors.iter().map(|pair| pair.0.as_str()).zip(borrowed.views().iter().cloned()).collect()
}
