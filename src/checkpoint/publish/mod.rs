//! Writing checkpoints, and keeping the last few of them in a folder.

mod background;
mod check;
mod delta_writer;
mod diff;
mod folder_writer;
pub(crate) mod hold;
mod previous_run;
pub(crate) mod publisher;
pub(crate) mod resumable;
mod retention;
pub(super) mod write;
