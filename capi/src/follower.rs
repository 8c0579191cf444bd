//! Keeping a model on a location's newest checkpoint.

use crate::arguments::{array, duration, path, place};
use crate::binding::sg_binding;
use crate::handle::{Handle, cloned_or_default, create, free, shared};
use crate::model::sg_model;
use crate::status::{guard, lend_text, sg_status};
use crate::version::sg_version;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::time::Duration;
use steadygraph::{FollowOptions, FollowStatus, FollowUpdate, Follower, Result};

/// A background thread that restores each new checkpoint. Any threads may use it at once.
pub struct sg_follower(Follower);

impl Handle for sg_follower {
    const NAME: &str = "follower";
    const TAG: [u8; 8] = *b"sg:follo";
}

/// Settings for `sg_model_follow`. Zeros are the defaults.
#[repr(C)]
pub struct sg_follow_options {
    /// The rules for the checkpoints' names, or null.
    pub binding: *const sg_binding,
    /// If it is not 0, following fails unless a first checkpoint is restored within this time.
    pub wait_seconds: f64,
    /// Holds the weights once for all of this user's processes that follow the location so.
    pub shared: bool,
}

impl sg_follow_options {
    unsafe fn checked(&self) -> Result<FollowOptions> {
        // SAFETY: the crate's contract.
        let binding = unsafe { cloned_or_default(self.binding) }?;
        let options = FollowOptions::new().binding(&binding.0).shared(self.shared);
        let wait = duration(self.wait_seconds, "wait_seconds")?;
        Ok(if self.wait_seconds == 0.0 { options } else { options.wait(wait) })
    }
}

/// How a follower is doing.
#[repr(C)]
pub struct sg_follow_status {
    /// The version that is being served, whoever restored it.
    pub version: sg_version,
    /// Checkpoints restored.
    pub restores: u64,
    /// Checkpoints refused. A half-written one counts only if it stays that way.
    pub refused: u64,
    /// For how long it has been unable to serve the newest checkpoint, or to look for it.
    pub stale_seconds: f64,
    /// Why it is stale, or `SG_OK`.
    pub last_error: sg_status,
    /// That error's message, or "". It lasts until this thread's next `sg_follower_status`.
    pub last_error_message: *const c_char,
    /// How long ago the served checkpoint was written. It is NaN for the file's own weights.
    pub age_seconds: f64,
    /// How long the last restore took. It is NaN before the first.
    pub restore_seconds: f64,
    /// The step at which the location is held if `has_held_step`, and otherwise 0.
    pub held_step: u64,
    pub has_held_step: bool,
    /// The publisher has finished, and nothing is left to restore.
    pub finished: bool,
    /// With `shared`, the id of the process that restores for all, and otherwise 0.
    pub restorer: u32,
    /// With `shared`, how many processes have kept replaced weights for over a second.
    pub straggler_count: usize,
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

impl From<FollowStatus> for sg_follow_status {
    fn from(status: FollowStatus) -> Self {
        let seconds = |time: Option<Duration>| time.map_or(f64::NAN, |time| time.as_secs_f64());
        let error = status.last_error.as_ref();
        Self {
            version: status.version.into(),
            restores: status.restores,
            refused: status.refused,
            stale_seconds: status.stale_for.as_secs_f64(),
            last_error: error.map_or(sg_status::SG_OK, |error| error.kind().into()),
            last_error_message: lend_text(
                &MESSAGE,
                &error.map(ToString::to_string).unwrap_or_default(),
            ),
            age_seconds: seconds(status.age),
            restore_seconds: seconds(status.restore_time),
            held_step: status.held_step.unwrap_or(0),
            has_held_step: status.held_step.is_some(),
            finished: status.finished,
            restorer: status.restorer.unwrap_or(0),
            straggler_count: status.stragglers.len(),
        }
    }
}

/// The answer to a wait for newer weights.
#[repr(u32)]
pub enum sg_follow_update {
    /// There are none yet.
    SG_FOLLOW_PENDING = 0,
    /// They are being served.
    SG_FOLLOW_NEWER = 1,
    /// None will come: the publisher has said so, or a later follower has replaced this one.
    SG_FOLLOW_FINISHED = 2,
}

unsafe fn waiting(
    follower: *const sg_follower,
    timeout_seconds: f64,
    update: *mut sg_follow_update,
    wait: impl FnOnce(&Follower, Duration) -> FollowUpdate,
) -> sg_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let (follower, update) = unsafe { (shared(follower)?, place(update, "update")?) };
        update.write(match wait(&follower.0, duration(timeout_seconds, "timeout_seconds")?) {
            FollowUpdate::Newer(_) => sg_follow_update::SG_FOLLOW_NEWER,
            FollowUpdate::Finished => sg_follow_update::SG_FOLLOW_FINISHED,
            _ => sg_follow_update::SG_FOLLOW_PENDING,
        });
        Ok(())
    })
}

/// Restores the newest checkpoint of a folder, or a file that is rewritten, and keeps doing so until
/// the follower is freed. The location need not exist yet, and `options` may be null.
///
/// It fails if the checkpoint that is there does not fit the model. Later errors go to the status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_model_follow(
    model: *const sg_model,
    location: *const c_char,
    options: *const sg_follow_options,
    follower: *mut *mut sg_follower,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create(follower, || {
            let (model, location) = (&shared(model)?.inner, path(location, "location")?);
            let options = match options.is_null() {
                true => FollowOptions::new(),
                false => array(options, 1, "options")?[0].checked()?,
            };
            model.follow_with_options(location, options).map(sg_follower)
        })
    })
}

/// Stops the following, and frees the follower. Nothing is restored once this has returned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_follower_free(follower: *mut sg_follower) {
    // SAFETY: the crate's contract.
    unsafe { free(follower) }
}

/// Says what the follower serves, and why it is behind if it is. It takes a lock, and may allocate.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_follower_status(
    follower: *const sg_follower,
    status: *mut sg_follow_status,
) -> sg_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        place(status, "status")?.write(shared(follower)?.0.status().into());
        Ok(())
    })
}

/// Waits until a version with a higher `sequence` is being served, the publisher has finished, or the
/// time is up. The timeout may be 0 or `INFINITY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_follower_wait_newer(
    follower: *const sg_follower,
    sequence: u64,
    timeout_seconds: f64,
    update: *mut sg_follow_update,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe {
        waiting(follower, timeout_seconds, update, |follower, timeout| {
            follower.wait_until(timeout, |version| version.sequence() > sequence)
        })
    }
}

/// As `sg_follower_wait_newer`, until this training step or a higher one is being served.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn sg_follower_wait_for(
    follower: *const sg_follower,
    step: u64,
    timeout_seconds: f64,
    update: *mut sg_follow_update,
) -> sg_status {
    // SAFETY: the crate's contract.
    unsafe {
        waiting(follower, timeout_seconds, update, |follower, timeout| {
            follower.wait_for(step, timeout)
        })
    }
}
