//! The C interface. cbindgen makes `include/steadygraph.h` from it, with the doc comments.
//!
//! All exported functions have the same contract, which is the reason for every `unsafe` block that
//! cites it: each pointer is null, or points to what the header says for as long as the call lasts.
#![allow(non_camel_case_types, clippy::missing_safety_doc)]

mod arguments;
mod binding;
mod follower;
mod handle;
mod model;
mod options;
mod restore;
mod session;
mod status;
mod tensor;
mod version;

#[cfg(panic = "abort")]
compile_error!("the C interface turns panics into errors, so it needs `panic = \"unwind\"`");
