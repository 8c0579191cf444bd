//! Streams and their events. Their methods need the context to be current.
#![allow(unsafe_code)]

use super::blas::{Blas, BlasGemm};
use super::driver::{DriverError, call, get, retry, sys};
use super::functions::Function;
use super::gpu::Gpu;
use super::library::Handle;
use super::memory::address_in;
use crate::error::{Result, ensure};
use crate::memory::Region;
use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

/// Work is only queued. Whoever queues it keeps all that it touches alive and unchanged until
/// [`finish`](Self::finish), and vouches for the addresses on the device.
pub(super) struct Stream {
    pub(super) handle: Handle<sys::CUstream>,
    pub(super) gpu: Arc<Gpu>,
}

/// The size of a launch.
#[derive(Clone, Copy)]
pub(super) struct Grid {
    pub(super) blocks: [usize; 2],
    pub(super) threads: usize,
    pub(super) shared_bytes: usize,
}

/// A copy between page-locked memory and the device.
pub(super) struct Transfer {
    pub(super) host: *mut c_void,
    pub(super) device: u64,
    pub(super) bytes: usize,
    pub(super) is_upload: bool,
}

/// Where work goes, to be done in order: a [`Stream`], or a graph.
pub(super) trait Sink {
    fn gpu(&self) -> &Gpu;

    /// # Safety
    /// `kernel` points at the argument that its function takes.
    unsafe fn kernel(&self, kernel: &sys::CUDA_KERNEL_NODE_PARAMS) -> Result<()>;

    /// # Safety
    /// The host has that many page-locked bytes there.
    unsafe fn transfer(&self, transfer: Transfer) -> Result<()>;

    /// Gives a product to cuBLAS, and says whether that took it.
    fn multiply(&self, _: &Blas, _: &BlasGemm, _workspace: u64) -> bool {
        false
    }

    fn upload(&self, page_locked: &Region, range: Range<usize>, to: u64) -> Result<()> {
        self.copy_page_locked(page_locked, range, to, true)
    }

    fn download(&self, from: u64, page_locked: &Region, range: Range<usize>) -> Result<()> {
        self.copy_page_locked(page_locked, range, from, false)
    }

    fn copy_page_locked(
        &self,
        page_locked: &Region,
        range: Range<usize>,
        device: u64,
        is_upload: bool,
    ) -> Result<()> {
        let (bytes, host) = (range.len(), address_in(page_locked, range) as *mut _);
        if bytes == 0 {
            return Ok(());
        }
        // SAFETY: the range lies in the region.
        unsafe { self.transfer(Transfer { host, device, bytes, is_upload }) }
    }
}

impl dyn Sink + '_ {
    /// An empty grid does nothing.
    pub(super) fn launch<P>(&self, function: &Function<P>, grid: Grid, params: &P) -> Result<()> {
        let Grid { blocks: [across, down], threads, shared_bytes } = grid;
        if across == 0 || down == 0 {
            return Ok(());
        }
        ensure!(across <= i32::MAX as usize, Unsupported, "{across} blocks are too many for a GPU");
        let mut arguments = [ptr::from_ref(params).cast_mut().cast()];
        let kernel = sys::CUDA_KERNEL_NODE_PARAMS {
            func: function.handle.0,
            gridDimX: across as u32,
            gridDimY: down as u32,
            gridDimZ: 1,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes as u32,
            kernelParams: arguments.as_mut_ptr(),
            extra: ptr::null_mut(),
            // These two are read only if there is no `func`.
            kern: ptr::null_mut(),
            ctx: ptr::null_mut(),
        };
        // SAFETY: `P` is the kernel's one argument.
        unsafe { self.kernel(&kernel) }
    }
}

impl Sink for Stream {
    fn gpu(&self) -> &Gpu {
        &self.gpu
    }

    unsafe fn kernel(&self, kernel: &sys::CUDA_KERNEL_NODE_PARAMS) -> Result<()> {
        // SAFETY: the driver copies the kernel's argument at once.
        Ok(unsafe {
            call!(cuLaunchKernel(
                kernel.func,
                kernel.gridDimX,
                kernel.gridDimY,
                kernel.gridDimZ,
                kernel.blockDimX,
                kernel.blockDimY,
                kernel.blockDimZ,
                kernel.sharedMemBytes,
                self.handle.0,
                kernel.kernelParams,
                kernel.extra
            ))
        }?)
    }

    unsafe fn transfer(&self, Transfer { host, device, bytes, is_upload }: Transfer) -> Result<()> {
        // SAFETY: see the type.
        Ok(unsafe {
            match is_upload {
                true => call!(cuMemcpyHtoDAsync_v2(device, host, bytes, self.handle.0)),
                false => call!(cuMemcpyDtoHAsync_v2(host, device, bytes, self.handle.0)),
            }
        }?)
    }

    fn multiply(&self, blas: &Blas, gemm: &BlasGemm, workspace: u64) -> bool {
        blas.multiply(gemm, workspace)
    }
}

impl Stream {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        Ok(Self { handle: gpu.context.new_stream()?, gpu: Arc::clone(gpu) })
    }

    pub(super) fn finish(&self) -> Result<()> {
        // SAFETY: the stream is alive.
        Ok(unsafe { retry!(cuStreamSynchronize(self.handle.0)) }?)
    }

    /// Makes later work wait for the event, which the host does not.
    pub(super) fn follow(&self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        Ok(unsafe { call!(cuStreamWaitEvent(self.handle.0, event.handle.0, 0)) }?)
    }

    pub(super) fn copy(&self, from: u64, to: u64, bytes: usize) -> Result<()> {
        // SAFETY: see the type.
        unless_empty(bytes, || unsafe {
            call!(cuMemcpyDtoDAsync_v2(to, from, bytes, self.handle.0))
        })
    }

    pub(super) fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: see the type.
        unless_empty(bytes, || unsafe { call!(cuMemsetD8Async(address, 0, bytes, self.handle.0)) })
    }
}

fn unless_empty(bytes: usize, call: impl FnOnce() -> Result<(), DriverError>) -> Result<()> {
    Ok(if bytes == 0 { Ok(()) } else { call() }?)
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: no work is pending, and nothing else has the handle.
        self.gpu.context.clean_up(|_| _ = unsafe { retry!(cuStreamDestroy_v2(self.handle.0)) });
    }
}

/// A point in a stream to wait for.
pub(super) struct Event {
    handle: Handle<sys::CUevent>,
    pub(super) gpu: Arc<Gpu>,
}

impl Event {
    pub(super) fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        // SAFETY: the context is current.
        let handle =
            unsafe { get!(cuEventCreate(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32)) }?;
        Ok(Self { handle: Handle(handle), gpu: Arc::clone(gpu) })
    }

    pub(super) fn record(&self, stream: &Stream) -> Result<()> {
        // SAFETY: both are alive.
        Ok(unsafe { call!(cuEventRecord(self.handle.0, stream.handle.0)) }?)
    }

    /// Records the event in another library's stream if that has work pending, and says whether it did.
    ///
    /// # Safety
    /// The stream is one of this context's, or names a default stream.
    pub(super) unsafe fn record_if_busy(&self, stream: sys::CUstream) -> Result<bool> {
        // SAFETY: passed on from the caller. Asking fails while the stream is being captured, where an
        // event would draw our own stream into the capture.
        match unsafe { call!(cuStreamQuery(stream)) } {
            Err(DriverError { code: sys::CUresult::CUDA_ERROR_NOT_READY, .. }) => {
                // SAFETY: as above.
                Ok(unsafe { call!(cuEventRecord(self.handle.0, stream)) }.map(|()| true)?)
            }
            outcome => Ok(outcome.map(|()| false)?),
        }
    }

    /// Returns at once if the event was never recorded.
    pub(super) fn wait(&self) -> Result<()> {
        // SAFETY: the event is alive.
        Ok(unsafe { call!(cuEventSynchronize(self.handle.0)) }?)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        self.gpu.context.clean_up(|_| _ = unsafe { retry!(cuEventDestroy_v2(self.handle.0)) });
    }
}
