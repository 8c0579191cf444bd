//! Another user of the driver in this process, as PyTorch would be.
#![allow(unsafe_code)]

use crate::common::Tensors;
use cudarc::driver::sys;
use std::ptr::null_mut;
use steadygraph::{Tensor, TensorView};

/// Every thread's at first, and that of PyTorch's captures.
pub(crate) const GLOBAL: sys::CUstreamCaptureMode =
    sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL;

/// A hold on a GPU's primary context, with the tensors that were put there.
pub(crate) struct Embedder {
    index: u32,
    device: sys::CUdevice,
    context: sys::CUcontext,
    buffers: std::cell::RefCell<Vec<u64>>,
}

#[track_caller]
fn check(code: sys::CUresult) {
    assert_eq!(code, sys::CUresult::CUDA_SUCCESS);
}

pub(crate) fn current_context() -> sys::CUcontext {
    let mut context = null_mut();
    // SAFETY: it takes only a place for its result.
    check(unsafe { sys::cuCtxGetCurrent(&raw mut context) });
    context
}

/// This thread's. It needs a context to be current.
pub(crate) fn capture_mode() -> sys::CUstreamCaptureMode {
    let mut mode = GLOBAL;
    // SAFETY: they take only a place for the mode.
    unsafe {
        check(sys::cuThreadExchangeStreamCaptureMode(&raw mut mode));
        check(sys::cuThreadExchangeStreamCaptureMode(&mut { mode }));
    }
    mode
}

impl Embedder {
    pub(crate) fn on(index: u32) -> Self {
        let (mut device, mut context) = (0, null_mut());
        // SAFETY: they take only places for their results.
        unsafe {
            check(sys::cuInit(0));
            check(sys::cuDeviceGet(&raw mut device, index as i32));
            check(sys::cuDevicePrimaryCtxRetain(&raw mut context, device));
        }
        Self { index, device, context, buffers: Default::default() }
    }

    /// Its context is current meanwhile.
    pub(crate) fn within<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: the context is retained.
        check(unsafe { sys::cuCtxPushCurrent_v2(self.context) });
        let outcome = work();
        // SAFETY: it was pushed.
        check(unsafe { sys::cuCtxPopCurrent_v2(&mut null_mut()) });
        outcome
    }

    /// Captures a stream while another thread does `work`, which must not spoil that.
    pub(crate) fn capture_beside(&self, work: impl FnOnce() + Send) {
        let (mut stream, mut graph) = (null_mut(), null_mut());
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: each handle is made before it is used, and destroyed once.
        self.within(|| unsafe {
            check(sys::cuStreamCreate(&raw mut stream, flags));
            crate::controls::allow_capture();
            check(sys::cuStreamBeginCapture_v2(stream, GLOBAL));
            std::thread::scope(|scope| _ = scope.spawn(work));
            check(sys::cuStreamEndCapture(stream, &raw mut graph));
            check(sys::cuGraphDestroy(graph));
            check(sys::cuStreamDestroy_v2(stream));
        });
    }

    /// Waits for the whole device over and over, as `torch.cuda.synchronize()` does, while another
    /// thread does `work`. No wait may fail.
    pub(crate) fn synchronize_beside(&self, work: impl FnOnce() + Send) {
        self.within(|| {
            std::thread::scope(|scope| {
                let other = scope.spawn(work);
                while !other.is_finished() {
                    // SAFETY: the context is current.
                    check(unsafe { sys::cuCtxSynchronize() });
                    std::thread::yield_now();
                }
            });
        });
    }

    /// By all processes.
    pub(crate) fn used_bytes(&self) -> usize {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it takes only places for its results.
        self.within(|| check(unsafe { sys::cuMemGetInfo_v2(&raw mut free, &raw mut total) }));
        total - free
    }

    /// The copy is aligned for its type and no more, as a slice of a larger tensor would be.
    pub(crate) fn upload(&self, tensor: &Tensor) -> TensorView<'_> {
        let bytes = tensor.view().as_bytes().unwrap();
        self.upload_at(tensor, bytes.len() / tensor.shape().iter().product::<usize>())
    }

    /// The copy starts this many bytes into an allocation, and ends where that does.
    pub(crate) fn upload_at(&self, tensor: &Tensor, offset: usize) -> TensorView<'_> {
        let bytes = tensor.view().as_bytes().unwrap();
        // SAFETY: the copy fits the buffer, is waited for, and stays until `self` is dropped.
        self.within(|| unsafe {
            let mut buffer = 0;
            check(sys::cuMemAlloc_v2(&raw mut buffer, offset + bytes.len()));
            self.buffers.borrow_mut().push(buffer);
            let address = buffer + offset as u64;
            check(sys::cuMemcpyHtoD_v2(address, bytes.as_ptr().cast(), bytes.len()));
            check(sys::cuStreamSynchronize(null_mut()));
            TensorView::on_cuda(self.index, address, tensor.dtype(), tensor.shape()).unwrap()
        })
    }

    pub(crate) fn upload_all(&self, tensors: &Tensors) -> Vec<(String, TensorView<'_>)> {
        tensors.iter().map(|(name, tensor)| (name.clone(), self.upload(tensor))).collect()
    }
}

impl Drop for Embedder {
    fn drop(&mut self) {
        // A second panic would hide the first.
        if std::thread::panicking() {
            return;
        }
        for buffer in self.buffers.take() {
            // SAFETY: no view of it is left.
            self.within(|| check(unsafe { sys::cuMemFree_v2(buffer) }));
        }
        // SAFETY: this ends our one hold on it.
        check(unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.device) });
    }
}
