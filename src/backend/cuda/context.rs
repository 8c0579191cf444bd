//! A GPU, and its primary context, which other libraries in the process share.
#![allow(unsafe_code)]

use super::driver::{self, call, get, retry, sys};
use super::library::Handle;
use crate::error::{Result, ensure};
use std::ffi::CStr;
use std::marker::PhantomData;
use sys::{CUdevice_attribute as Attribute, CUstreamCaptureMode as CaptureMode};

/// What can be learned without a context.
#[derive(Clone, Copy)]
pub(super) struct Card {
    pub(super) index: u32,
    pub(super) handle: sys::CUdevice,
}

impl Card {
    pub(super) fn numbered(index: u32) -> Result<Self> {
        let count = driver::start()?;
        ensure!(
            index < count,
            Device,
            "there is no cuda:{index}: the driver sees {count} GPU(s), and CUDA_VISIBLE_DEVICES is {}",
            std::env::var("CUDA_VISIBLE_DEVICES")
                .map_or("not set".into(), |list| format!("`{list}`"))
        );
        // SAFETY: the driver is started.
        Ok(Self { index, handle: unsafe { get!(cuDeviceGet(index as i32)) }? })
    }

    pub(super) fn name(self) -> Result<String> {
        let mut name = [0u8; 256];
        // SAFETY: the buffer is longer than the driver is told.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, self.handle)) }?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into())
    }

    pub(super) fn total_bytes(self) -> Result<usize> {
        // SAFETY: the handle is the driver's.
        Ok(unsafe { get!(cuDeviceTotalMem_v2(self.handle)) }?)
    }

    pub(super) fn compute_capability(self) -> Result<(u32, u32)> {
        let major = self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        Ok((major, self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?))
    }

    pub(super) fn has_virtual_memory(self) -> Result<bool> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED)? != 0)
    }

    pub(super) fn exports_descriptors(self) -> Result<bool> {
        let attribute = Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED;
        Ok(self.has_virtual_memory()? && self.attribute(attribute)? != 0)
    }

    /// Unlike the index, it is the same in every process, and differs between the parts of a split GPU.
    pub(super) fn uuid(self) -> Result<[std::ffi::c_char; 16]> {
        // SAFETY: the handle is the driver's.
        let uuid: sys::CUuuid = unsafe { get!(cuDeviceGetUuid_v2(self.handle)) }?;
        Ok(uuid.bytes)
    }

    fn attribute(self, attribute: Attribute) -> Result<u32> {
        // SAFETY: the handle is the driver's.
        Ok(unsafe { get!(cuDeviceGetAttribute(attribute, self.handle)) }? as u32)
    }
}

pub(super) struct Context {
    pub(super) card: Card,
    pub(super) handle: Handle<sys::CUcontext>,
    /// For [`download`](Self::download). On the default stream it would wait for an embedder's work.
    downloads: Handle<sys::CUstream>,
}

/// Proof that a context is current on this thread. The context and the capture mode from before come
/// back on drop, so an embedder's own CUDA code keeps them.
pub(super) struct Current {
    mode: Option<LocalCaptureMode>,
    _thread: PhantomData<*const ()>,
}

/// While it lives, this thread's calls leave other threads' captures alone. In the default mode, a
/// wait or an allocation would fail, and spoil them. It is to be dropped on the same thread.
pub struct LocalCaptureMode {
    former: CaptureMode,
}

impl LocalCaptureMode {
    /// For calls that another library makes on our behalf. It opens no context.
    pub fn enter() -> Result<Self> {
        driver::start()?;
        Self::exchange()
    }

    fn exchange() -> Result<Self> {
        let mut mode = CaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        // SAFETY: the driver is started, and takes only a place for the mode.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&raw mut mode)) }?;
        Ok(Self { former: mode })
    }
}

impl Drop for LocalCaptureMode {
    fn drop(&mut self) {
        // SAFETY: it takes only a place for the mode.
        unsafe { retry!(cuThreadExchangeStreamCaptureMode(&mut { self.former })) }.ok();
    }
}

impl Context {
    pub(super) fn open(index: u32) -> Result<Self> {
        let card = Card::numbered(index)?;
        // SAFETY: the handle is the driver's.
        let handle = unsafe { get!(cuDevicePrimaryCtxRetain(card.handle)) }?;
        let mut context =
            Self { card, handle: Handle(handle), downloads: Handle(std::ptr::null_mut()) };
        context.downloads = context.new_stream()?;
        Ok(context)
    }

    /// It does not wait for the default stream, so an embedder's work and ours overlap.
    pub(super) fn new_stream(&self) -> Result<Handle<sys::CUstream>> {
        let (_current, flags) = (self.enter()?, sys::CUstream_flags::CU_STREAM_NON_BLOCKING);
        // SAFETY: the context is current.
        Ok(Handle(unsafe { get!(cuStreamCreate(flags as u32)) }?))
    }

    pub(super) fn enter(&self) -> Result<Current> {
        driver::check_not_forked()?;
        // SAFETY: the context is retained.
        unsafe { call!(cuCtxPushCurrent_v2(self.handle.0)) }?;
        let mut current = Current { mode: None, _thread: PhantomData };
        current.mode = Some(LocalCaptureMode::exchange()?);
        Ok(current)
    }

    /// For drops, which cannot fail. In a forked child there is nothing to give back.
    pub(super) fn clean_up(&self, work: impl FnOnce(&Current)) {
        if let Ok(current) = self.enter().or_else(|_| self.enter()) {
            work(&current);
        }
    }

    /// # Safety
    /// The stream is one of this context's, or names a default stream.
    pub(super) unsafe fn wait_for(&self, stream: sys::CUstream) -> Result<()> {
        let _current = self.enter()?;
        // SAFETY: passed on from the caller.
        Ok(unsafe { call!(cuStreamSynchronize(stream)) }?)
    }

    /// The source is on this GPU, and no work on it is pending.
    pub(super) fn download(&self, from: u64, to: &mut [u8]) -> Result<()> {
        if !to.is_empty() {
            let (_current, stream) = (self.enter()?, self.downloads.0);
            // SAFETY: the copy is waited for, and the driver checks its source.
            unsafe {
                call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), stream))?;
                retry!(cuStreamSynchronize(stream))?;
            }
        }
        Ok(())
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if !self.downloads.0.is_null() {
            // SAFETY: no copy is pending, and nothing else has the handle.
            self.clean_up(|_| _ = unsafe { retry!(cuStreamDestroy_v2(self.downloads.0)) });
        }
        if !driver::is_forked() {
            // SAFETY: this ends our one hold on it.
            unsafe { retry!(cuDevicePrimaryCtxRelease_v2(self.card.handle)) }.ok();
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        self.mode = None;
        // SAFETY: the context on top of this thread's stack is ours.
        unsafe { retry!(cuCtxPopCurrent_v2(&mut std::ptr::null_mut())) }.ok();
    }
}
