//! cuBLAS, for large products, if the machine has it. It computes in full `f32`.
#![allow(unsafe_code)]

use super::driver;
use super::gpu::Gpu;
use super::library::Handle;
use super::library::{Library, invoke};
use super::stream::Stream;
use cudarc::cublas::sys::{self, cublasOperation_t as Operation, cublasStatus_t as Status};
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

/// The least that cuBLAS recommends.
pub(super) const WORKSPACE_BYTES: usize = 4 << 20;

/// cuBLAS 13 loads on older GPUs too, and then has no kernels for them.
const OLDEST_CAPABILITY: (u32, u32) = (7, 5);

/// A symbolic link may give an older cuBLAS one of the names below.
const OLDEST_VERSION: i32 = 120_000;

/// Each name comes with the oldest driver that its library starts on.
const NAMES: [(&CStr, i32); 2] = [(c"libcublas.so.13", 13_000), (c"libcublas.so.12", 12_000)];

const FUNCTIONS: &str = "\
    cublasCreate_v2 cublasDestroy_v2 cublasGetVersion_v2 cublasSetStream_v2 cublasSetWorkspace_v2 \
    cublasSgemmStridedBatched";

/// Calls cuBLAS, which is there, and says whether that succeeded.
macro_rules! succeeds {
    ($($call:tt)+) => {
        invoke!(library(), sys, $($call)+) == Status::CUBLAS_STATUS_SUCCESS
    };
}

pub(super) struct Blas {
    handle: Handle<sys::cublasHandle_t>,
    has_failed: AtomicBool,
    gpu: Arc<Gpu>,
}

/// A strided batch of row-major matrices. The pitch and the stride count floats.
#[derive(Clone, Copy)]
pub(super) struct StridedBatch {
    pub(super) start: u64,
    pub(super) pitch: i32,
    pub(super) stride: i64,
}

/// `output = a b`, with sizes `[batch, m, k, n]`.
pub(super) struct BlasGemm {
    pub(super) a: StridedBatch,
    /// `a` is stored as `[k, m]`.
    pub(super) a_is_transposed: bool,
    pub(super) b: StridedBatch,
    pub(super) output: StridedBatch,
    pub(super) sizes: [i32; 4],
}

/// Whether cuBLAS is worth trying on this GPU.
pub(super) fn is_available(gpu: &Gpu) -> bool {
    gpu.capability >= OLDEST_CAPABILITY && library().is_some()
}

fn library() -> Option<&'static Library> {
    static LIBRARY: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: this loads the system's cuBLAS, and calls nothing.
    let load = |name| unsafe { Library::open(name) }.ok();
    let is_whole = |library: &Library| library.first_missing(FUNCTIONS).is_none();
    let find = || {
        let driver = driver::version().ok()?;
        let names = NAMES.into_iter().filter(|name| name.1 <= driver);
        names.filter_map(|name| load(name.0)).find(is_whole)
    };
    LIBRARY.get_or_init(find).as_ref()
}

impl Blas {
    /// `None` if cuBLAS is absent, too old, or does not start. The context must be current.
    pub(super) fn on(stream: &Stream) -> Option<Self> {
        if !is_available(&stream.gpu) {
            return None;
        }
        let (mut handle, mut version) = (std::ptr::null_mut(), 0);
        // SAFETY: the functions are there, and the stream outlives this.
        unsafe {
            if !succeeds!(cublasCreate_v2(&raw mut handle)) {
                return None;
            }
            let blas = Self {
                handle: Handle(handle),
                has_failed: false.into(),
                gpu: Arc::clone(&stream.gpu),
            };
            let is_ready = succeeds!(cublasGetVersion_v2(handle, &raw mut version))
                && version >= OLDEST_VERSION
                && succeeds!(cublasSetStream_v2(handle, stream.handle.0.cast()));
            is_ready.then_some(blas)
        }
    }

    /// Whether a product has failed since this was last asked.
    pub(super) fn take_failure(&self) -> bool {
        self.has_failed.swap(false, Relaxed)
    }

    /// Queues the product, as the methods of [`Stream`] do, and says whether it did. After a
    /// failure it declines all products, until [`take_failure`](Self::take_failure).
    pub(super) fn multiply(&self, gemm: &BlasGemm, workspace: u64) -> bool {
        if self.has_failed.load(Relaxed) {
            return false;
        }
        let BlasGemm { a, a_is_transposed, b, output, sizes: [batch, m, k, n] } = *gemm;
        let of_a = if a_is_transposed { Operation::CUBLAS_OP_T } else { Operation::CUBLAS_OP_N };
        // SAFETY: the caller vouches for the addresses. cuBLAS is column-major, so it is asked for
        // the transposed product.
        let is_queued = unsafe {
            succeeds!(cublasSetWorkspace_v2(self.handle.0, workspace as *mut _, WORKSPACE_BYTES,))
                && succeeds!(cublasSgemmStridedBatched(
                    self.handle.0,
                    Operation::CUBLAS_OP_N,
                    of_a,
                    n,
                    m,
                    k,
                    &1.0,
                    b.start as *const f32,
                    b.pitch,
                    b.stride,
                    a.start as *const f32,
                    a.pitch,
                    a.stride,
                    &0.0,
                    output.start as *mut f32,
                    output.pitch,
                    output.stride,
                    batch,
                ))
        };
        self.has_failed.store(!is_queued, Relaxed);
        #[cfg(test)]
        super::tests::note(|queued| queued.blas_products += usize::from(is_queued));
        is_queued
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        self.gpu.context.clean_up(|_| _ = unsafe { succeeds!(cublasDestroy_v2(self.handle.0)) });
    }
}
