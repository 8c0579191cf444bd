//! A graph's initial weights, which a model copies and then no longer needs.

use crate::memory::return_free_heap;
use crate::tensor::Tensor;
use std::ops::Deref;

/// One tensor for each variable, in the variables' order.
#[derive(Default)]
pub(crate) struct InitialWeights(pub(crate) Vec<Tensor>);

impl Deref for InitialWeights {
    type Target = [Tensor];

    fn deref(&self) -> &[Tensor] {
        &self.0
    }
}

impl Drop for InitialWeights {
    /// The allocator would keep the freed weights resident, as a third copy beside a model's two
    /// banks.
    fn drop(&mut self) {
        const WORTH_RETURNING: usize = 1 << 20;
        let bytes: usize = self.0.drain(..).map(|tensor| tensor.bytes().len()).sum();
        if bytes >= WORTH_RETURNING {
            return_free_heap();
        }
    }
}
