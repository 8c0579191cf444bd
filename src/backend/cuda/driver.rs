//! Finding the driver, calling it, and what its errors mean.
//!
//! Every function is looked for first, once, so that an old driver is refused by name.
#![allow(unsafe_code)]

use super::library::{Library, invoke};
use crate::error::{Error, ErrorKind, Result, ensure, error};
pub(super) use cudarc::driver::sys;
use std::ffi::CStr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use sys::CUresult;

/// The CUDA version that the PTX needs.
const OLDEST_VERSION: i32 = 12_000;

const FUNCTIONS: &str = "\
    cuInit cuDriverGetVersion cuGetErrorName cuDeviceGetCount cuDeviceGet cuDeviceGetName \
    cuDeviceTotalMem_v2 cuDeviceGetAttribute cuDevicePrimaryCtxRetain cuDevicePrimaryCtxRelease_v2 \
    cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuModuleLoadData cuModuleGetFunction cuModuleUnload \
    cuLaunchKernel cuStreamCreate cuStreamDestroy_v2 cuStreamSynchronize cuGraphCreate \
    cuGraphAddKernelNode_v2 cuGraphAddMemcpyNode cuGraphInstantiateWithFlags cuGraphLaunch \
    cuGraphDestroy cuGraphExecDestroy \
    cuEventCreate cuEventRecord cuEventSynchronize cuEventDestroy_v2 cuMemGetAllocationGranularity \
    cuMemAddressReserve cuMemAddressFree cuMemCreate cuMemRelease cuMemMap cuMemUnmap \
    cuMemSetAccess cuMemAlloc_v2 cuMemFree_v2 cuMemHostAlloc cuMemFreeHost cuMemcpyHtoDAsync_v2 \
    cuMemcpyDtoHAsync_v2 cuMemcpyDtoDAsync_v2 cuMemsetD8Async cuThreadExchangeStreamCaptureMode \
    cuDeviceGetUuid_v2 cuMemExportToShareableHandle cuMemImportFromShareableHandle \
    cuFuncSetAttribute cuStreamQuery cuStreamWaitEvent cuGraphExecKernelNodeSetParams_v2 \
    cuGraphExecMemcpyNodeSetParams";

/// The function for programmatic edges in a graph, and the CUDA version that brought it.
const EDGES: (&str, i32) = ("cuGraphAddDependencies_v2", 12_030);

static LIBRARY: OnceLock<Result<Library>> = OnceLock::new();

/// The driver's state does not survive a fork, and using it there can hang.
static IS_FORKED: AtomicBool = AtomicBool::new(false);

#[derive(Clone, Copy)]
pub(super) struct DriverError {
    pub(super) function: &'static str,
    pub(super) code: CUresult,
}

impl DriverError {
    /// Whether the error is sticky: the context is lost for good, with its work and its memory.
    fn is_fatal(self) -> bool {
        matches!(self.code as u32, 4 | 214 | 700 | 702 | 709 | 710 | 714..=719 | 999)
    }
}

impl From<DriverError> for Error {
    #[cold]
    fn from(failure: DriverError) -> Self {
        let (DriverError { function, code }, mut name) = (failure, std::ptr::null());
        // SAFETY: there is a driver, since it has failed. It gives a static string, or leaves null.
        let name = unsafe {
            invoke!(library(), sys, cuGetErrorName(code, &raw mut name));
            if name.is_null() { c"an unknown error" } else { CStr::from_ptr(name) }
        };
        let kind = match code as u32 {
            2 => ErrorKind::OutOfMemory,
            // The caller is capturing a stream of its own, during which nothing can be waited for.
            900..=908 => ErrorKind::Busy,
            _ => ErrorKind::Device,
        };
        let cure = match code {
            CUresult::CUDA_ERROR_STUB_LIBRARY => {
                "; libcuda.so.1 is the toolkit's stub, so take its folder out of LD_LIBRARY_PATH"
            }
            _ if failure.is_fatal() => "; only a new process can use this GPU again",
            _ => "",
        };
        Self::new(
            kind,
            format!("{function} gave {} ({}){cure}", name.to_string_lossy(), code as u32),
        )
    }
}

/// Calls the driver, which must have been [started](start), and gives `Result<(), DriverError>`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        match $crate::backend::cuda::library::invoke!(
            $crate::backend::cuda::driver::library(),
            cudarc::driver::sys,
            $function($($argument),*)
        ) {
            $crate::backend::cuda::driver::sys::CUresult::CUDA_SUCCESS => Ok(()),
            code => Err($crate::backend::cuda::driver::DriverError { function: stringify!($function), code }),
        }
    };
}

/// As [`call`], for a function whose first argument is where it leaves its result.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = std::mem::zeroed();
        $crate::backend::cuda::driver::call!($function(&raw mut result, $($argument),*)).map(|()| result)
    }};
}

/// As [`call`], for what has to be done even after a failure: synchronising and freeing.
macro_rules! retry {
    ($($call:tt)+) => {
        $crate::backend::cuda::driver::with_one_retry(|| $crate::backend::cuda::driver::call!($($call)+))
    };
}

pub(super) use {call, get, retry};

/// Any call may report the failure of earlier work in place of doing its own, so one that matters
/// gets a second try. The outcome is the first one's.
pub(super) fn with_one_retry(
    call: impl Fn() -> Result<(), DriverError>,
) -> Result<(), DriverError> {
    call().inspect_err(|failure| {
        if !failure.is_fatal() {
            call().ok();
        }
    })
}

pub(super) fn is_forked() -> bool {
    IS_FORKED.load(Relaxed)
}

pub(super) fn check_not_forked() -> Result<()> {
    ensure!(
        !is_forked(),
        Device,
        "CUDA was started before this process was forked, and cannot be used in it; \
         start the process by spawning, or fork first"
    );
    Ok(())
}

/// Loads the driver, and gives its CUDA version, such as 12,040 for 12.4.
pub(super) fn version() -> Result<i32> {
    LIBRARY.get_or_init(load).as_ref().map_err(Error::clone)?;
    // SAFETY: the function is there, and takes only a place for its result.
    Ok(unsafe { get!(cuDriverGetVersion()) }?)
}

/// Starts the driver, and counts its GPUs. That opens no context.
pub(super) fn start() -> Result<u32> {
    check_not_forked()?;
    let version = version()?;
    // SAFETY: the functions are there, and take no more than a place for their result.
    unsafe {
        ensure!(
            version >= OLDEST_VERSION,
            Device,
            "the NVIDIA driver is for CUDA {}.{}; install one for CUDA 12 or later (525 or newer)",
            version / 1000,
            version % 1000 / 10
        );
        match call!(cuInit(0)) {
            Err(DriverError { code: CUresult::CUDA_ERROR_NO_DEVICE, .. }) => Ok(0),
            Err(failure) => Err(Error::from(failure).context("the NVIDIA driver does not start")),
            Ok(()) => Ok(get!(cuDeviceGetCount())? as u32),
        }
    }
}

/// Whether a graph can have programmatic edges. The driver must have been [started](start).
pub(super) fn has_programmatic_edges() -> Result<bool> {
    Ok(version()? >= EDGES.1 && library().is_some_and(|it| it.first_missing(EDGES.0).is_none()))
}

/// `None` until the driver has been [started](start).
pub(super) fn library() -> Option<&'static Library> {
    LIBRARY.get()?.as_ref().ok()
}

fn load() -> Result<Library> {
    extern "C" fn in_child() {
        IS_FORKED.store(true, Relaxed);
    }
    // SAFETY: this loads the system's driver, which is what was asked for.
    let library = unsafe { Library::open(c"libcuda.so.1") }.map_err(|cause| {
        error!(
            Device,
            "there is no NVIDIA driver ({cause}); install one, or pass the GPU into the container, \
             or use the CPU"
        )
    })?;
    if let Some(missing) = library.first_missing(FUNCTIONS) {
        return Err(error!(
            Device,
            "the NVIDIA driver lacks {missing}; install one for CUDA 12 or later (525 or newer)"
        ));
    }
    // SAFETY: the handler only stores.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
    Ok(library)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;
    use std::path::Path;

    fn called_in(path: &Path, called: &mut BTreeSet<String>) {
        match std::fs::read_dir(path) {
            Ok(entries) => entries.for_each(|entry| called_in(&entry.unwrap().path(), called)),
            Err(_) => {
                let text = std::fs::read_to_string(path).unwrap();
                let heads = text.split('(').filter_map(|head| head.rsplit([' ', ':']).next());
                let is_call = |name: &&str| {
                    name.starts_with("cu") && name[2..].starts_with(char::is_uppercase)
                };
                called.extend(heads.filter(is_call).map(String::from));
            }
        }
    }

    #[test]
    fn every_function_that_is_called_is_looked_for_first() {
        let mut called = BTreeSet::new();
        called_in(Path::new("src/backend/cuda"), &mut called);
        let known = super::FUNCTIONS.split(' ').chain([super::EDGES.0]);
        assert_eq!(called, known.map(String::from).collect());
    }
}
