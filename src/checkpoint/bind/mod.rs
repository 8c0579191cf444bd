//! Matching a checkpoint's keys to a model's variables, before any data is read.

pub(crate) mod binding;
mod branch;
pub(super) mod cache;
pub(super) mod matching;
mod same_graph;
mod suggest;
