//! The settings with which a model is loaded.

use crate::arguments::{duration, invalid, number, text};
use crate::handle::{Handle, create, exclusive, free};
use crate::status::{guard, sg_status};
use crate::tensor::{dtype_from_c, sg_dtype};
use std::collections::BTreeMap;
use std::ffi::c_char;
use std::mem::MaybeUninit;
use steadygraph::{Options, RestorePolicy, Result, State};

/// Settings for `sg_model_load`, which checks that they fit together.
#[derive(Clone, Default)]
pub struct sg_options {
    pub(crate) runtime: Options,
    pub(crate) state: Option<State>,
    sizes: BTreeMap<String, usize>,
}

impl sg_options {
    pub(crate) fn sizes(&self) -> Vec<(&str, usize)> {
        self.sizes.iter().map(|(name, &length)| (name.as_str(), length)).collect()
    }
}

impl Handle for sg_options {
    const NAME: &str = "options";
    const TAG: [u8; 8] = *b"sg:optio";
}

/// Where a restore puts the new weights.
#[repr(u32)]
pub enum sg_restore_policy {
    /// Into a second copy, which is then swapped in. Runs never wait. This is the default.
    SG_RESTORE_SWAP = 0,
    /// Over the live ones, which halves their memory. Runs wait meanwhile.
    SG_RESTORE_IN_PLACE = 1,
}

fn restore_policy(given: u32) -> Result<RestorePolicy> {
    match given {
        _ if given == sg_restore_policy::SG_RESTORE_SWAP as u32 => Ok(RestorePolicy::Swap),
        _ if given == sg_restore_policy::SG_RESTORE_IN_PLACE as u32 => Ok(RestorePolicy::InPlace),
        _ => Err(invalid("policy", format_args!("is {given}, which is no `sg_restore_policy`"))),
    }
}

unsafe fn set(
    options: *mut sg_options,
    change: impl FnOnce(Options) -> Result<Options>,
) -> sg_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let sg_options { runtime, .. } = unsafe { exclusive(options) }?;
        *runtime = change(runtime.clone())?;
        Ok(())
    })
}

unsafe fn set_state(
    options: *mut sg_options,
    change: impl FnOnce(State) -> Result<State>,
) -> sg_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let sg_options { state, .. } = unsafe { exclusive(options) }?;
        *state = Some(change(state.clone().unwrap_or_default())?);
        Ok(())
    })
}

/// Makes options with the defaults.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_new(options: *mut *mut sg_options) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { create(options, || Ok(sg_options::default())) })
}

/// Frees options. A model that was loaded with them has its own copy.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_free(options: *mut sg_options) {
    // SAFETY: the crate's contract.
    unsafe { free(options) }
}

/// The most threads that a run or a restore uses, the caller's included. The default is one per core.
/// A real-time loop wants 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_threads(options: *mut sg_options, threads: usize) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.threads(threads))) }
}

/// The most threads that a follower's restore uses. On the CPU the default is 1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_follower_threads(
    options: *mut sg_options,
    threads: usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.follower_threads(threads))) }
}

/// Where the model runs: "cpu" (the default), "cuda" or "cuda:N". Inputs and outputs stay on the host.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_device(
    options: *mut sg_options,
    device: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.device(text(device, "device")?.parse()?))) }
}

/// What a GPU rounds the operands of products to: "f32" (the default), "tf32" or "bf16".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_precision(
    options: *mut sg_options,
    precision: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.precision(text(precision, "precision")?.parse()?))) }
}

/// The type in which large weights are stored: `SG_F32` (the default), `SG_BF16` or `SG_F16`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_dtype(
    options: *mut sg_options,
    dtype: MaybeUninit<sg_dtype>,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.dtype(dtype_from_c(dtype)?))) }
}

/// Where a restore puts the new weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_restore_policy(
    options: *mut sg_options,
    policy: MaybeUninit<sg_restore_policy>,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.restore_policy(restore_policy(number(policy))?))) }
}

/// How long a restore waits for sessions that still use the previous version. The default is 10 s.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_restore_timeout(
    options: *mut sg_options,
    seconds: f64,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.restore_timeout(duration(seconds, "seconds")?))) }
}

/// How often a follower looks for a checkpoint. The default is 0.02 s, and 1 s on S3.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_poll_interval(
    options: *mut sg_options,
    seconds: f64,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.poll_interval(duration(seconds, "seconds")?))) }
}

/// Makes the random draws repeat. By default they differ in each session.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_seed(options: *mut sg_options, seed: u64) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.seed(seed))) }
}

/// With false, the file's weights are not read, and runs are refused until the first restore.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_initial_weights(
    options: *mut sg_options,
    has_them: bool,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set(options, |runtime| Ok(runtime.initial_weights(has_them))) }
}

/// Fixes one of the inputs' named sizes. A file needs this if it branches on that size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_size(
    options: *mut sg_options,
    size: *const c_char,
    length: usize,
) -> sg_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (options, size) = unsafe { (exclusive(options)?, text(size, "size")?) };
        options.sizes.insert(size.into(), length);
        Ok(())
    })
}

/// Makes an input a part of each session's state, with an output as its next value. Runs then neither
/// take nor give that pair. A `*` in both names stands for the same text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_carry(
    options: *mut sg_options,
    input: *const c_char,
    output: *const c_char,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe {
        set_state(options, |state| Ok(state.carry(text(input, "input")?, text(output, "output")?)))
    }
}

/// Sets the most that a growing size of the state may reach, such as a KV cache's length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_options_capacity(
    options: *mut sg_options,
    size: *const c_char,
    most: usize,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe { set_state(options, |state| Ok(state.capacity(text(size, "size")?, most))) }
}
