//! The tests that are ignored need a GPU, or the stand-in driver: `scripts/test cuda`.

use super::functions::CATALOGUE;
use super::params::{GemmParams, Vec4Axis};
use super::products::{Cores, FAMILIES};
use super::{Cuda, Gpu, blas};
use crate::backend::cases::{self, Case};
use crate::backend::cpu::Cpu;
use crate::{DType, Graph, Model, Options, Precision, Tensor};
use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

/// What a thread has queued. The back end silently does without graphs and cuBLAS, so right results
/// do not show that they were used.
#[derive(Debug, Default)]
pub(super) struct QueuedWork {
    pub(super) replays: usize,
    pub(super) blas_products: usize,
    /// The index of each tile, with the type of B and the way in which it loaded A.
    pub(super) tiles: HashSet<(Cores, usize, DType, Vec4Axis)>,
}

thread_local!(static QUEUED: RefCell<QueuedWork> = RefCell::default());

pub(super) fn note(change: impl FnOnce(&mut QueuedWork)) {
    QUEUED.with_borrow_mut(change);
}

#[test]
fn every_kernel_in_the_ptx_is_known_and_takes_an_argument_of_our_size() {
    let others = CATALOGUE.iter().map(|&(ptx, known)| {
        (ptx, BTreeSet::from_iter(known.iter().map(|&(name, bytes)| (name.to_owned(), bytes))))
    });
    let products = FAMILIES.iter().map(|family| {
        (family.ptx, family.kernel_names().map(|name| (name, size_of::<GemmParams>())).collect())
    });
    for (ptx, known) in others.chain(products) {
        let found = ptx.split(".entry ").skip(1).map(|entry| {
            let bytes = entry.split(['[', ']']).nth(1).unwrap();
            (entry.split('(').next().unwrap().to_owned(), bytes.parse().unwrap())
        });
        assert_eq!(BTreeSet::from_iter(found), known);
    }
}

/// How a GPU is made to multiply.
#[derive(Clone, Copy)]
struct Way<'a> {
    gpu: &'a Arc<Gpu>,
    cores: Cores,
    uses_blas: bool,
}

impl Way<'_> {
    fn model(self, graph: &Graph, options: Options) -> Model {
        let (Self { gpu, cores, uses_blas }, host) = (self, Cpu::new(None, 1).unwrap().into());
        let backend = Cuda { gpu: Arc::clone(gpu), host, cores, uses_blas };
        Model::on(graph, Arc::new(backend), options, Default::default()).unwrap()
    }

    /// Runs the case that many times. All runs but the first must be replays, unless they use cuBLAS.
    fn run(self, case: &Case, times: usize) -> (Vec<Tensor>, QueuedWork) {
        let model = self.model(&case.graph, Options::default());
        QUEUED.take();
        let (outputs, queued) = (case.run(&model, times), QUEUED.take());
        let replays = if queued.blas_products == 0 { times - 1 } else { 0 };
        assert_eq!(queued.replays, replays, "the replays of {}", case.name);
        case.check_weights(&model, "cuda");
        (outputs, queued)
    }

    fn check(self, case: &Case, times: usize) -> QueuedWork {
        let (outputs, queued) = self.run(case, times);
        case.check(&outputs, &format!("{:?}, cuBLAS {}", self.cores, self.uses_blas));
        queued
    }

    /// cuBLAS is left out, since it takes only `f32` and sums in another order.
    fn check_narrow(self, case: &Case) -> QueuedWork {
        let way = Self { uses_blas: false, ..self };
        case.check_narrow(&format!("{:?}", self.cores), |graph, options| way.model(graph, options));
        QUEUED.take()
    }

    /// Each tile must have met each type of B and each way of loading A.
    fn assert_covered(self, work: impl Iterator<Item = QueuedWork>) {
        let taken: HashSet<_> = work.flat_map(|queued| queued.tiles).collect();
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            for tile in 0..FAMILIES[self.cores.family(dtype)].tiles.len() {
                for vec4s in [Vec4Axis::None, Vec4Axis::AlongK, Vec4Axis::AlongM] {
                    let variant = (self.cores, tile, dtype, vec4s);
                    assert!(taken.contains(&variant), "no case takes {variant:?}, only {taken:?}");
                }
            }
        }
    }
}

/// Hopper has both kinds of tensor-core instructions, and a GPU before Ampere has neither.
fn ways_at(precision: Precision, gpu: &Arc<Gpu>) -> impl Iterator<Item = Way<'_>> {
    let best = Cores::best(gpu.capability, precision);
    let all = [Cores::Mma(precision), Cores::Wgmma(precision)].into_iter();
    all.filter(move |&cores| cores == best || best == Cores::Wgmma(precision))
        .map(move |cores| Way { gpu, cores, uses_blas: false })
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_case_agrees_with_the_reference_at_each_precision_when_launched_and_replayed() {
    let gpu = Gpu::open(0).unwrap();
    let plain = Way { gpu: &gpu, cores: Cores::Plain, uses_blas: true };
    for case in cases::all() {
        plain.check(&case, 3);
        plain.check_narrow(&case);
        for precision in [Precision::TF32, Precision::BF16] {
            let wanted = case.expected_at(precision);
            for way in ways_at(precision, &gpu) {
                case.check_rounded(&way.run(&case, 2).0, &wanted, &format!("{:?}", way.cores));
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_large_case_agrees_with_the_cpu_with_and_without_cublas() {
    /// Shapes alone decide this. Each is launched twice.
    const SUITED_PRODUCTS: usize = 6;
    let (gpu, cases) = (Gpu::open(0).unwrap(), cases::large());
    let without = Way { gpu: &gpu, cores: Cores::Plain, uses_blas: false };
    without.assert_covered(
        cases.iter().flat_map(|it| [without.check(it, 1), without.check_narrow(it)]),
    );
    let with = Way { uses_blas: true, ..without };
    assert_eq!(
        cases.iter().map(|case| with.check(case, 2).blas_products).sum::<usize>(),
        if blas::is_available(&gpu) { 2 * SUITED_PRODUCTS } else { 0 },
        "cuBLAS is installed, but is older than 12, does not start, or fails products"
    );
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_large_product_agrees_with_the_cpu_on_tensor_cores() {
    let (gpu, cases) = (Gpu::open(0).unwrap(), cases::large_products());
    for precision in [Precision::TF32, Precision::BF16] {
        for way in ways_at(precision, &gpu) {
            // No type rounds these weights. The cases with vectors take every tile.
            let narrow = cases.iter().filter(|case| case.name.contains("with vectors"));
            let narrow = narrow.flat_map(|case| [(case, DType::BF16), (case, DType::F16)]);
            let all = cases.iter().map(|case| (case, DType::F32)).chain(narrow);
            way.assert_covered(all.map(|(case, dtype)| {
                let model = way.model(&case.graph, Options::default().dtype(dtype));
                case.check(&case.run(&model, 1), &format!("{:?} with {dtype} weights", way.cores));
                QUEUED.take()
            }));
        }
    }
}
