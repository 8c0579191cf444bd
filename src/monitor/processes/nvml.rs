//! GPU memory by process, from NVIDIA's management library where it is installed. It opens no
//! context on any GPU.
#![expect(unsafe_code)]

use libloading::Library;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_uint, c_void};

const SUCCESS: c_int = 0;
const NOT_AVAILABLE: u64 = u64::MAX;
const MAX_PROCESSES: usize = 256;

type NvmlDevice = *mut c_void;
type ListProcesses = unsafe extern "C" fn(NvmlDevice, *mut c_uint, *mut ProcessInfo) -> c_int;

/// `nvmlProcessInfo_v2_t`
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct ProcessInfo {
    process: c_uint,
    used_bytes: u64,
    instances: [c_uint; 2],
}

pub(crate) struct Nvml {
    list_processes: ListProcesses,
    devices: Vec<NvmlDevice>,
}

impl Nvml {
    pub(crate) fn load() -> Option<Self> {
        type InitFn = unsafe extern "C" fn() -> c_int;
        type CountFn = unsafe extern "C" fn(*mut c_uint) -> c_int;
        type HandleFn = unsafe extern "C" fn(c_uint, *mut NvmlDevice) -> c_int;
        // SAFETY: The signatures are those of nvml.h, each pointer is to a live value of its type,
        // and the library is never unloaded.
        unsafe {
            let library = Box::leak(Box::new(Library::new("libnvidia-ml.so.1").ok()?));
            let init = *library.get::<InitFn>("nvmlInit_v2").ok()?;
            let count = *library.get::<CountFn>("nvmlDeviceGetCount_v2").ok()?;
            let handle = *library.get::<HandleFn>("nvmlDeviceGetHandleByIndex_v2").ok()?;
            let list_processes = *library.get("nvmlDeviceGetComputeRunningProcesses_v2").ok()?;
            let mut devices = 0;
            if init() != SUCCESS || count(&raw mut devices) != SUCCESS {
                return None;
            }
            let devices = (0..devices).filter_map(|index| {
                let mut device = std::ptr::null_mut();
                (handle(index, &raw mut device) == SUCCESS).then_some(device)
            });
            Some(Self { list_processes, devices: devices.collect() })
        }
    }

    /// Each process's bytes, summed over the GPUs.
    pub(crate) fn bytes_by_process(&self) -> BTreeMap<u32, usize> {
        let mut sums = BTreeMap::new();
        // Twice the room that is declared, in case a driver's entries are longer.
        let mut entries = [ProcessInfo::default(); 2 * MAX_PROCESSES];
        for &device in &self.devices {
            let mut count = MAX_PROCESSES as c_uint;
            // SAFETY: The handle is the library's, and there is room for `count` entries.
            if unsafe { (self.list_processes)(device, &raw mut count, entries.as_mut_ptr()) }
                == SUCCESS
            {
                let known =
                    entries.iter().take(count as usize).filter(|it| it.used_bytes != NOT_AVAILABLE);
                known.for_each(|it| *sums.entry(it.process).or_default() += it.used_bytes as usize);
            }
        }
        sums
    }
}
