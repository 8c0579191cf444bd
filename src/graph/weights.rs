//! A graph's initial weights, which a model copies and then no longer needs.
#![cfg_attr(not(feature = "onnx"), expect(dead_code))]

use crate::error::{Error, Result, ensure, error};
use crate::memory::return_free_heap;
use crate::tensor::{DType, Extents, Tensor, byte_length};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// One value for each variable, in the variables' order.
#[derive(Default)]
pub(crate) struct InitialWeights(pub(crate) Vec<InitialValue>);

#[derive(Clone, Debug)]
pub(crate) enum InitialValue {
    InMemory(Tensor),
    /// No graph that a user holds has these, since its file may then change.
    InFile {
        file: Arc<WeightsFile>,
        offset: u64,
        dtype: DType,
        shape: Extents,
    },
    /// Floats that only the first restore brings. No graph that a user holds has these either.
    Absent(Extents),
}

/// A model's file, or its external data. It is kept open, so it may be removed or replaced.
#[derive(Debug)]
pub(crate) struct WeightsFile {
    pub(crate) path: PathBuf,
    pub(crate) file: File,
    when_opened: Metadata,
}

impl WeightsFile {
    pub(crate) fn open(path: &Path) -> io::Result<Arc<Self>> {
        let file = File::open(path)?;
        Ok(Arc::new(Self { path: path.into(), when_opened: file.metadata()?, file }))
    }

    pub(crate) fn length(&self) -> u64 {
        self.when_opened.len()
    }

    pub(crate) fn read_at(&self, to: &mut [u8], offset: u64) -> Result<()> {
        self.file
            .read_exact_at(to, offset)
            .or_else(|cause| self.check_unchanged().and(Err(Error::io("read", &self.path, &cause))))
    }

    fn check_unchanged(&self) -> Result<()> {
        let now = self.file.metadata().map_err(|cause| Error::io("read", &self.path, &cause))?;
        let state = |found: &Metadata| (found.len(), found.modified().ok());
        ensure!(
            state(&now) == state(&self.when_opened),
            Incomplete,
            "{} changed while it was read; try again",
            self.path.display()
        );
        Ok(())
    }
}

impl InitialValue {
    pub(crate) fn dtype(&self) -> DType {
        match self {
            Self::InMemory(tensor) => tensor.dtype(),
            Self::InFile { dtype, .. } => *dtype,
            Self::Absent(_) => DType::F32,
        }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        match self {
            Self::InMemory(tensor) => tensor.shape(),
            Self::InFile { shape, .. } | Self::Absent(shape) => shape,
        }
    }

    pub(crate) fn into_tensor(self) -> Result<Tensor> {
        match self {
            Self::InMemory(tensor) => Ok(tensor),
            Self::InFile { file, offset, dtype, shape } => {
                let tensor = Tensor::filled(dtype, &shape, |bytes| file.read_at(bytes, offset))?;
                file.check_unchanged().map(|()| tensor)
            }
            Self::Absent(_) => Err(Self::absent()),
        }
    }

    pub(crate) fn absent() -> Error {
        error!(InvalidArgument, "the graph has no initial weights")
    }

    /// The value in a graph that a user holds.
    pub(crate) fn tensor(&self) -> &Tensor {
        match self {
            Self::InMemory(tensor) => tensor,
            Self::InFile { .. } | Self::Absent(_) => {
                unreachable!("weights stay in a file only on their way to a model")
            }
        }
    }

    /// Fails if what has been read of it may be parts of several states of its file.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        match self {
            Self::InMemory(_) | Self::Absent(_) => Ok(()),
            Self::InFile { file, .. } => file.check_unchanged(),
        }
    }
}

impl Drop for InitialWeights {
    /// The allocator would keep the freed weights resident, as a third copy beside a model's two
    /// banks, and likewise what importing a large model has freed.
    fn drop(&mut self) {
        const WORTH_RETURNING: usize = 1 << 20;
        let sizes = self.0.drain(..).filter_map(|value| byte_length(value.dtype(), value.shape()));
        if sizes.sum::<usize>() >= WORTH_RETURNING {
            return_free_heap();
        }
    }
}
