//! A graph's initial weights, which a model copies and then no longer needs.

use crate::memory::return_free_heap;
use crate::tensor::Tensor;

/// One tensor for each variable, in the variables' order.
#[derive(Default)]
pub(crate) struct InitialWeights(pub(crate) Vec<Tensor>);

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
