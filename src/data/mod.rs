//! Labelled data sets of any size, streamed in memory that does not depend on it.
//!
//! A [`Source`] reads samples by number. [`open`] makes one of pictures or of shards of arrays, and
//! a [`Loader`] turns any into batches, on threads of its own. The order and the augmentation follow
//! from the seed alone, so a position is a few numbers in a trainer's checkpoint.
//!
//! ```
//! use steadygraph::data::{self, Loader, Loading, Reading};
//! use steadygraph::{TensorView, checkpoint};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("shard.safetensors");
//! let (x, y) = ([0f32; 40], [0i64, 0, 0, 0, 0, 1, 1, 1, 1, 1]);
//! let arrays = [("x", TensorView::new(&x, &[10, 4])?), ("y", TensorView::new(&y, &[10])?)];
//! checkpoint::write(&path, arrays)?;
//!
//! let source = data::open(&path, &Reading::default())?;
//! let mut loader = Loader::training(source, Loading::batches_of(4).seed(7))?;
//! while loader.epoch() < 2 {
//!     let batch = loader.next_batch()?.expect("training has no end");
//!     assert_eq!((batch.x().shape(), batch.labels().shape()), (&[4, 4][..], &[4][..]));
//! }
//! # Ok::<(), steadygraph::Error>(())
//! ```
#![forbid(unsafe_code)]

mod chunk;
mod holdout;
mod layout;
mod loader;
mod loader_options;
mod manifest;
mod naming;
mod open;
mod open_options;
mod pack;
mod pictures;
mod position;
mod prefetch;
mod sampler;
mod shards;
mod source;
mod splits;
mod transform;

pub use holdout::hold_out;
pub use loader::{Batch, Loader};
pub use loader_options::Loading;
pub(crate) use naming::are_same_classes;
pub use open::open;
pub(crate) use open::open_with_splits;
pub use open_options::{Crop, Reading};
pub use pack::{Packed, pack};
pub use source::{Samples, Source};
