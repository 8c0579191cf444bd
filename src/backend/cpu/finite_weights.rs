//! Which buffers of weights are finite, since only those give nothing when multiplied by zero.
//!
//! A buffer is checked when a kernel first asks, and again for each new version. So a restore does no
//! more work, and weights that are initial, derived or shared need no other treatment.

use crate::compile::kernel::BufferId;
use std::sync::OnceLock;

#[derive(Default)]
pub(super) struct FiniteWeights {
    version: u64,
    verdicts: Vec<OnceLock<bool>>,
}

impl FiniteWeights {
    pub(super) fn make_room(&mut self, buffers: usize) {
        self.verdicts.resize_with(buffers, OnceLock::new);
    }

    /// Forgets what was found for any other version.
    #[inline]
    pub(super) fn turn_to(&mut self, version: u64) -> &Self {
        if self.version != version {
            self.forget(version);
        }
        self
    }

    #[cold]
    fn forget(&mut self, version: u64) {
        self.verdicts.fill_with(OnceLock::new);
        self.version = version;
    }

    #[inline]
    pub(super) fn ask(&self, buffer: BufferId, check: impl FnOnce() -> bool) -> bool {
        *self.verdicts[buffer].get_or_init(check)
    }
}

#[cfg(test)]
mod tests {
    use crate::{Binding, DType, GraphBuilder, InstructionSet, Model, Options, Tensor, shape};

    /// Its row has zeros at every other place. `spoilt` is a weight that one of them multiplies.
    fn operands([k, n]: [usize; 2], spoilt: f32) -> [Tensor; 2] {
        let mut rng = fastrand::Rng::with_seed(0);
        let row = Vec::from_iter((0..k).map(|at| (at % 2) as f32 * rng.f32()));
        let mut weights = Vec::from_iter((0..k * n).map(|_| rng.f32() - 0.5));
        weights[2 * n + 5] = spoilt;
        [Tensor::new(&row, &[1, k]).unwrap(), Tensor::new(&weights, &[k, n]).unwrap()]
    }

    #[test]
    fn skipping_zeros_changes_no_bit_and_hides_no_infinity_in_any_version() {
        let sizes = [[64, 128], [200, 300], [1000, 1100]];
        for (set, size) in
            InstructionSet::available().iter().flat_map(|&set| sizes.map(|it| (set, it)))
        {
            let ([row, finite], [_, infinite]) =
                (operands(size, 1.0), operands(size, f32::INFINITY));
            let mut g = GraphBuilder::new();
            let x = g.input("x", DType::F32, shape![1, size[0]]).unwrap();
            let weight = g.variable("weight", infinite.clone()).unwrap();
            let y = g.matmul(x, weight).unwrap();
            g.entry("main", &[x], &[("y", y)]).unwrap();
            let (graph, options) = (g.seal().unwrap(), Options::default().instruction_set(set));
            let model = Model::new(&graph, options).unwrap();
            let mut session = model.session().unwrap();
            let mut run = |row: &Tensor| {
                session
                    .run(&[row.view()])
                    .unwrap()
                    .get(0)
                    .unwrap()
                    .as_slice::<f32>()
                    .unwrap()
                    .to_vec()
            };
            let with_infinity = run(&row);
            for _ in 0..2 {
                assert!(run(&row)[5].is_nan(), "{set} {size:?}");
                model.assign([("weight", &finite)]).unwrap();
                let mut skipped = run(&row);
                assert!(skipped.remove(5).is_finite());
                assert_eq!(skipped, [&with_infinity[..5], &with_infinity[6..]].concat());
                let binding = Binding::new().allow_infinite("weight");
                model.assign_with([("weight", &infinite)], &binding).unwrap();
            }
        }
    }
}
