//! NVIDIA GPUs: listing them, bounding their memory, and tensors that are on them already.
//!
//! To run on one, give [`Options::device`](crate::Options::device) a [`Device::Cuda`]. Only the
//! driver is needed, and only the GPU that is chosen is opened.
//!
//! ```no_run
//! # #[cfg(feature = "onnx")] {
//! use steadygraph::cuda::{self, MemoryPolicy};
//! use steadygraph::{Device, Model, Options};
//!
//! cuda::set_memory_policy(0, MemoryPolicy::Limit(256 << 20))?;
//! let graph = steadygraph::onnx::load("policy.onnx")?;
//! let model = Model::new(&graph, Options::default().device(Device::Cuda(0)))?;
//! println!("{}", model.memory());
//! # }
//! # Ok::<(), steadygraph::Error>(())
//! ```
#![allow(unsafe_code)]

use super::context::Card;
use super::driver;
use super::gpu::Gpu;
pub use super::memory::MemoryPolicy;
use super::products::Cores;
use crate::device::{Device, Precision};
use crate::error::{Result, ensure, error};
use crate::memory::GpuUsage;
use crate::tensor::{DType, Elements, TensorView, byte_length, describe};

/// A GPU that the driver sees.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GpuInfo {
    /// What to give to [`Options::device`](crate::Options::device).
    pub device: Device,
    /// Its model.
    pub name: String,
    /// All its memory, in use or not.
    pub total_bytes: usize,
    /// Major and minor. The kernels need 6.1 or more.
    pub compute_capability: (u32, u32),
    /// Without it, memory is taken in segments that cannot grow in place.
    pub has_virtual_memory: bool,
}

impl GpuInfo {
    /// Whether it computes in this precision when asked to. If not, it computes in `f32`.
    pub fn supports(&self, precision: Precision) -> bool {
        Cores::best(self.compute_capability, precision).precision() == precision
    }
}

/// Lists the GPUs, and opens none. It fails if there is no driver.
///
/// Like any use of CUDA, it leaves processes that are forked from this one unable to use a GPU.
pub fn devices() -> Result<Vec<GpuInfo>> {
    let describe = |index| {
        let card = Card::numbered(index)?;
        Ok(GpuInfo {
            device: Device::Cuda(index),
            name: card.name()?,
            total_bytes: card.total_bytes()?,
            compute_capability: card.compute_capability()?,
            has_virtual_memory: card.has_virtual_memory()?,
        })
    };
    (0..driver::start()?).map(describe).collect()
}

/// Sets how the GPU with this number will take memory. It cannot change while a model is on it.
pub fn set_memory_policy(index: u32, policy: MemoryPolicy) -> Result<()> {
    Gpu::set_policy(index, policy)
}

/// What this process holds on the GPU with this number, if any model is on it.
pub fn memory(index: u32) -> Option<GpuUsage> {
    Gpu::if_open(index).map(|gpu| gpu.pool.usage())
}

impl TensorView<'_> {
    /// Views a dense, row-major tensor in the memory of the GPU with this number, such as one of
    /// PyTorch's or candle's. As an input or an assigned value it stays on the GPU, except that
    /// tied tensors at different addresses are compared on the host.
    ///
    /// # Safety
    /// The elements lie at `address`, in that GPU's primary context. All work that writes them has
    /// completed, and they stay as they are while the view lives. Each bool is 0 or 1.
    pub unsafe fn on_cuda(index: u32, address: u64, dtype: DType, shape: &[usize]) -> Result<Self> {
        let length = byte_length(dtype, shape)
            .ok_or_else(|| error!(InvalidArgument, "{} is too large", describe(dtype, shape)))?;
        ensure!(
            length == 0 || (address != 0 && address.is_multiple_of(dtype.size() as u64)),
            InvalidArgument,
            "no {dtype} can lie at the address {address:#x}"
        );
        Ok(Self::of(dtype, shape, Elements::Gpu { index, address, length }))
    }

    /// Where the elements lie, if they are on a GPU. It holds for as long as the view lives.
    pub fn cuda_address(&self) -> Option<u64> {
        match self.elements() {
            Elements::Host(_) => None,
            Elements::Gpu { address, .. } => Some(address),
        }
    }
}
