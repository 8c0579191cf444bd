//! The last binding that succeeded, so that the same names under the same rules are matched once.
//!
//! Its room is taken once, and a binding that does not fit is left out, so the heap stays as it is.

use crate::checkpoint::{
    Binding, BoundTensors, Catalog, Feed, StoredTensor, StoredType, Variables,
};
use crate::error::Result;
use std::hash::{Hash, Hasher};
use std::mem::discriminant;

#[derive(Default)]
pub(crate) struct BindingCache {
    /// All that the binding depended on. It is empty if there is none.
    inputs: Vec<u8>,
    /// These have no `tied` tensors, since those would be on the heap.
    feeds: Vec<Feed>,
    /// Each tied tensor, after the number of its feed.
    tied: Vec<(usize, usize)>,
    transposed: Vec<usize>,
    branch: String,
}

impl BindingCache {
    /// Has room for about this many tensors, whose names have this many bytes in all.
    pub(crate) fn with_room(tensors: usize, name_bytes: usize) -> Self {
        /// Enough for a type, a shape, and a share of the branches and the rules.
        const BYTES_PER_TENSOR: usize = 96;
        Self {
            inputs: Vec::with_capacity(name_bytes + tensors * BYTES_PER_TENSOR),
            feeds: Vec::with_capacity(tensors),
            tied: Vec::with_capacity(tensors),
            transposed: Vec::with_capacity(tensors),
            branch: String::with_capacity(256),
        }
    }

    /// Gives what [`Binding::bind`] gives.
    pub(crate) fn bind(
        &mut self,
        binding: &Binding,
        variables: &Variables,
        catalog: Catalog,
    ) -> Result<BoundTensors> {
        if let Some(bound) = self.recall(binding, variables, &catalog) {
            return Ok(BoundTensors { tensors: catalog.tensors, ..bound });
        }
        let (mut fits, inputs) = (true, &mut self.inputs);
        inputs.clear();
        spell(binding, variables, &catalog, |bytes| {
            fits &= inputs.len() + bytes.len() <= inputs.capacity();
            inputs.extend_from_slice(if fits { bytes } else { &[] });
        });
        let bound = binding.bind(variables, catalog);
        if !bound.as_ref().is_ok_and(|bound| fits && self.store(bound)) {
            self.inputs.clear();
        }
        bound
    }

    /// The last binding without its tensors, if these are its inputs.
    pub(in crate::checkpoint) fn recall(
        &self,
        binding: &Binding,
        variables: &Variables,
        catalog: &Catalog,
    ) -> Option<BoundTensors> {
        let mut rest = Some(&self.inputs[..]);
        spell(binding, variables, catalog, |bytes| {
            rest = rest.and_then(|rest| rest.strip_prefix(bytes));
        });
        rest.filter(|rest| rest.is_empty())?;
        let mut feeds = Vec::from_iter(self.feeds.iter().map(untied));
        self.tied.iter().for_each(|&(feed, tensor)| feeds[feed].tied.push(tensor));
        let (transposed, branch) = (self.transposed.clone(), self.branch.clone());
        Some(BoundTensors { tensors: Vec::new(), feeds, transposed, branch, path: None })
    }

    /// Says whether there was room.
    fn store(&mut self, bound: &BoundTensors) -> bool {
        let BoundTensors { tensors, feeds, transposed, branch, path: _ } = bound;
        // No list names a tensor twice.
        if tensors.len() > self.feeds.capacity() || branch.len() > self.branch.capacity() {
            return false;
        }
        self.feeds.clear();
        self.tied.clear();
        for (index, feed) in feeds.iter().enumerate() {
            self.feeds.push(untied(feed));
            self.tied.extend(feed.tied.iter().map(|&tensor| (index, tensor)));
        }
        self.transposed.clone_from(transposed);
        self.branch.clone_from(branch);
        true
    }
}

fn untied(feed: &Feed) -> Feed {
    Feed { tied: Vec::new(), ..*feed }
}

/// Passes on all that a binding depends on, as bytes that no other inputs give.
fn spell(binding: &Binding, variables: &Variables, catalog: &Catalog, take: impl FnMut(&[u8])) {
    /// `Hash` writes out whole values, none of them the start of another. Nothing is digested here.
    struct Speller<F>(F);

    impl<F: FnMut(&[u8])> Hasher for Speller<F> {
        fn write(&mut self, bytes: &[u8]) {
            self.0(bytes);
        }

        fn finish(&self) -> u64 {
            unreachable!("only the bytes are used")
        }
    }

    let (to, Catalog { tensors, branches, main_branch, graph }) = (&mut Speller(take), catalog);
    (variables.id, binding.rules(), branches, main_branch, tensors.len()).hash(to);
    graph.as_ref().map(|graph| &graph.identity).hash(to);
    for StoredTensor {
        name,
        dtype,
        shape,
        checksum: _,
        changes: _,
        same_data_as,
        is_alias,
        is_extra,
    } in tensors
    {
        (name, shape, same_data_as, is_alias, is_extra, discriminant(dtype)).hash(to);
        match dtype {
            StoredType::Ours(dtype) => discriminant(dtype).hash(to),
            StoredType::Other(dtype) => discriminant(dtype).hash(to),
            StoredType::Opaque(word) => word.hash(to),
        }
    }
}
