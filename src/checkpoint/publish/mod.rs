//! Writing checkpoints, and keeping the last few of them in a folder.

mod background;
pub(crate) mod hold;
pub(crate) mod publisher;
mod retention;
mod shelf;
mod succession;
pub(super) mod write;
