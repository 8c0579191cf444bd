//! The memory that reading takes, which a model keeps from one restore to the next.

use super::header_cache::HeaderCache;
use super::window::READ_AHEAD;
use crate::checkpoint::bind::cache::BindingCache;
use crate::checkpoint::{Binding, BoundTensors, Catalog, Variables};
use crate::error::Result;
use crate::memory::{Owner, Purpose, Region};

/// Of the regions, only the window is needed for dense, uncompressed tensors.
pub(crate) struct ReadBuffers {
    pub(super) window: Region,
    /// The data of one tensor that is strided, sliced or compressed.
    pub(super) unpacked: Region,
    pub(crate) transposed: Region,
    /// The data of a delta, for as long as it is laid over its base.
    pub(super) delta: Region,
    pub(crate) caches: Caches,
}

/// What the last restore worked out, for the next. They have no room until something is bound.
#[derive(Default)]
pub(crate) struct Caches {
    pub(super) header: HeaderCache,
    pub(super) binding: BindingCache,
}

impl ReadBuffers {
    pub(crate) fn new(owner: &Owner) -> Self {
        let [window, unpacked, transposed, delta] =
            [(); 4].map(|()| owner.host_region(Purpose::Staging));
        Self { window, unpacked, transposed, delta, caches: Caches::default() }
    }

    /// Buffers for reading that belongs to no model.
    #[track_caller]
    pub(crate) fn unowned() -> Result<Self> {
        let mut buffers =
            Self::new(&Owner::new("checkpoint reader", std::panic::Location::caller()));
        buffers.widen_window(8 << 10).map(|()| buffers)
    }

    /// The size of a window that holds this many elements of any type.
    pub(crate) fn window_bytes(piece: usize) -> usize {
        (piece * size_of::<f64>()).max(READ_AHEAD)
    }

    pub(crate) fn widen_window(&mut self, piece: usize) -> Result<()> {
        self.window.grow_to(Self::window_bytes(piece))
    }

    pub(crate) fn trim(&mut self) {
        [&mut self.window, &mut self.unpacked, &mut self.transposed]
            .into_iter()
            .for_each(Region::trim);
        self.caches = Caches::default();
    }
}

impl Caches {
    /// Gives what [`Binding::bind`] gives.
    pub(crate) fn bind(
        &mut self,
        binding: &Binding,
        variables: &Variables,
        catalog: Catalog,
    ) -> Result<BoundTensors> {
        if self.header.most_bytes() == 0 {
            *self = Self::with_room(variables);
        }
        self.binding.bind(binding, variables, catalog)
    }

    fn with_room(variables: &Variables) -> Self {
        /// A trainer saves each weight with up to three tensors of Adam's.
        const TENSORS_PER_VARIABLE: usize = 4;
        const SPARE_TENSORS: usize = 32;
        /// Beside a model of more, a header is too little work to matter.
        const MOST_TENSORS: usize = 8192;
        /// For what stands before a variable's name, such as `state_dict.`.
        const PREFIX_BYTES: usize = 24;
        let count = variables.list.len();
        let tensors = (count * TENSORS_PER_VARIABLE + SPARE_TENSORS).min(MOST_TENSORS);
        let names: usize = variables.list.iter().map(|variable| variable.name.len()).sum();
        let name_bytes = tensors * (names / count.max(1) + PREFIX_BYTES);
        Self {
            header: HeaderCache::with_room(tensors, name_bytes),
            binding: BindingCache::with_room(tensors, name_bytes),
        }
    }
}
