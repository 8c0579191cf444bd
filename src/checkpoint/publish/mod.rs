//! Writing checkpoints, and keeping the last few of them in a folder.

mod background;
pub(crate) mod publisher;
mod shelf;
pub(super) mod write;
