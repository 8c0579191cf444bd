//! Other processes: starting, measuring and stopping them, and learning why they died.

pub(crate) mod children;
pub(super) mod nvml;
pub(super) mod oom;
pub(super) mod procfs;
pub(super) mod system;
pub(super) mod tree;
