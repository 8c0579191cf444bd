//! Which buffers of weights are finite, since only those give nothing when multiplied by zero.
//!
//! A buffer is checked when a kernel first asks, and again for each new version. So a restore does no
//! more work, and weights that are initial, derived or shared need no other treatment.

use crate::compile::kernel::BufferId;
use std::sync::OnceLock;

#[derive(Default)]
pub(super) struct FiniteWeights {
    version: u64,
    /// For each buffer that has been checked in that version.
    is_finite: Vec<OnceLock<bool>>,
}

impl FiniteWeights {
    pub(super) fn make_room(&mut self, buffers: usize) {
        self.is_finite.resize_with(buffers, OnceLock::new);
    }

    /// Forgets what was found for any other version.
    #[inline]
    pub(super) fn of_version(&mut self, version: u64) -> &Self {
        if self.version != version {
            self.forget(version);
        }
        self
    }

    #[cold]
    fn forget(&mut self, version: u64) {
        self.is_finite.fill_with(OnceLock::new);
        self.version = version;
    }

    #[inline]
    pub(super) fn get_or_check(&self, buffer: BufferId, check: impl FnOnce() -> bool) -> bool {
        *self.is_finite[buffer].get_or_init(check)
    }
}

#[cfg(test)]
mod tests {
    use crate::{Binding, DType, Graph, GraphBuilder, InstructionSet, Model, Options, Result};
    use crate::{Tensor, shape};
    use std::cell::Cell;

    /// The column in which a weight is infinite.
    const SPOILT: usize = 5;

    /// A layer whose bias is minus zero. The infinite weight is one that a zero multiplies.
    fn layer([k, n]: [usize; 2]) -> Result<(Graph, [Tensor; 2])> {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut weights = Vec::from_iter((0..k * n).map(|_| rng.f32() - 0.5));
        let finite = Tensor::new(&weights, &[k, n])?;
        weights[2 * n + SPOILT] = f32::INFINITY;
        let (mut g, infinite) = (GraphBuilder::new(), Tensor::new(&weights, &[k, n])?);
        let x = g.input("x", DType::F32, shape![1, k])?;
        let weight = g.variable("weight", infinite.clone())?;
        let bias = g.variable("bias", Tensor::new(&vec![-0f32; n], &[n])?)?;
        let product = g.matmul(x, weight)?;
        let y = g.add(product, bias)?;
        g.entry("main", &[x], &[("y", y)])?;
        Ok((g.seal()?, [finite, infinite]))
    }

    fn check(size @ [k, _]: [usize; 2], options: Options) -> Result<()> {
        let (graph, [finite, infinite]) = layer(size)?;
        let (model, binding) = (Model::new(&graph, options)?, Binding::new().only("weight"));
        let mut session = model.session()?;
        let mut rng = fastrand::Rng::with_seed(1);
        for row in [Vec::from_iter((0..k).map(|at| (at % 2) as f32 * rng.f32())), vec![0.0; k]] {
            let row = Tensor::new(&row, &[1, k])?;
            let mut run = || -> Result<(f32, Vec<u32>)> {
                let mut y = session.run(&[row.view()])?.get(0)?.as_slice::<f32>()?.to_vec();
                Ok((y.remove(SPOILT), y.into_iter().map(f32::to_bits).collect()))
            };
            let dense = run()?;
            model.assign_with([("weight", &finite)], &binding)?;
            let skipping = run()?;
            assert!(dense.0.is_nan() && skipping.0.is_finite() && skipping.1 == dense.1);
            model
                .assign_with([("weight", &infinite)], &binding.clone().allow_infinite("weight"))?;
            assert!(run()?.0.is_nan());
        }
        Ok(())
    }

    #[test]
    fn skipping_zeros_changes_no_bit_and_hides_no_infinity_in_any_version() {
        for set in InstructionSet::available() {
            for dtype in [DType::F32, DType::BF16] {
                for size in [[64, 128], [200, 300], [1000, 1100]] {
                    println!("{set}, {dtype}, {size:?}");
                    check(size, Options::default().instruction_set(set).dtype(dtype)).unwrap();
                }
            }
        }
    }

    #[test]
    fn a_buffer_is_checked_once_in_each_version() {
        let (mut known, checks) = (super::FiniteWeights::default(), Cell::new(0));
        known.make_room(2);
        for (version, buffer) in [(0, 0), (0, 0), (0, 1), (1, 1), (1, 1), (0, 1)] {
            known.of_version(version).get_or_check(buffer, || checks.replace(checks.get() + 1) > 0);
        }
        assert_eq!(checks.get(), 4);
    }
}
