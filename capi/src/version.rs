//! The versions of weights and of the library.

use std::ffi::c_char;
use steadygraph::Version;

/// One set of a model's weights.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct sg_version {
    /// 0 for the file's own weights, and one more with each restore.
    pub sequence: u64,
    /// The training step if `has_step`, and otherwise 0.
    pub step: u64,
    /// The generation of the publisher that wrote the weights if `has_generation`, and otherwise 0.
    pub generation: u64,
    pub has_step: bool,
    pub has_generation: bool,
}

impl From<Version> for sg_version {
    #[inline]
    fn from(version: Version) -> Self {
        let (step, generation) = (version.step(), version.generation());
        Self {
            sequence: version.sequence(),
            step: step.unwrap_or(0),
            generation: generation.unwrap_or(0),
            has_step: step.is_some(),
            has_generation: generation.is_some(),
        }
    }
}

/// The release of the library, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn sg_library_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
