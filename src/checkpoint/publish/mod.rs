//! Writing checkpoints, and keeping the last few of them in a folder.

mod background;
mod folder_writer;
pub(crate) mod hold;
mod previous_run;
pub(crate) mod publisher;
mod retention;
pub(super) mod write;
