//! The tests that are ignored need a GPU, or the stand-in driver: `scripts/test cuda`.

use super::functions::{CATALOGUE, NARROW_GEMMS};
use super::launch::TILES;
use super::params::{GemmParams, Vec4Axis};
use super::{Cuda, Gpu, blas};
use crate::backend::cases::{self, Case};
use crate::backend::cpu::Cpu;
use crate::{DType, Graph, Model, Options};
use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

/// What a thread has queued. The back end silently does without graphs and cuBLAS, so right results
/// do not show that they were used.
#[derive(Debug, Default)]
pub(super) struct QueuedWork {
    pub(super) replays: usize,
    pub(super) blas_products: usize,
    pub(super) launches: usize,
    pub(super) max_launches: usize,
    /// The index of each tile, with the type of B and the way in which it loaded A.
    pub(super) tiles: HashSet<(usize, DType, Vec4Axis)>,
}

thread_local!(static QUEUED: RefCell<QueuedWork> = RefCell::default());

pub(super) fn note(change: impl FnOnce(&mut QueuedWork)) {
    QUEUED.with_borrow_mut(change);
}

#[test]
fn every_kernel_in_the_ptx_is_known_and_takes_an_argument_of_our_size() {
    let tiles = |prefix| TILES.map(|tile| (tile.kernel_name(prefix), size_of::<GemmParams>()));
    let always = CATALOGUE.iter().enumerate().map(|(index, &(ptx, known))| {
        let known = known.iter().map(|&(name, bytes)| (name.to_owned(), bytes));
        (ptx, BTreeSet::from_iter(known.chain(tiles("gemm").into_iter().filter(|_| index == 0))))
    });
    let narrow = NARROW_GEMMS.map(|(_, ptx, prefix)| (ptx, BTreeSet::from(tiles(prefix))));
    for (ptx, known) in always.chain(narrow) {
        let found = ptx.split(".entry ").skip(1).map(|entry| {
            let bytes = entry.split(['[', ']']).nth(1).unwrap();
            (entry.split('(').next().unwrap().to_owned(), bytes.parse().unwrap())
        });
        assert_eq!(BTreeSet::from_iter(found), known);
    }
}

fn model(graph: &Graph, options: Options, gpu: &Arc<Gpu>, uses_blas: bool) -> Model {
    let backend = Cuda { gpu: Arc::clone(gpu), host: Cpu::new(None, 1).unwrap().into(), uses_blas };
    Model::on(graph, Arc::new(backend), options, Default::default()).unwrap()
}

/// Runs the case that many times. All runs but the first must be replays, unless they use cuBLAS.
fn check(case: &Case, gpu: &Arc<Gpu>, uses_blas: bool, times: usize) -> QueuedWork {
    let model = model(&case.graph, Options::default(), gpu, uses_blas);
    QUEUED.take();
    case.check(&case.run(&model, times), &format!("cuda, cuBLAS {uses_blas}"));
    let (queued, name) = (QUEUED.take(), &case.name);
    let replays = if queued.blas_products == 0 { times - 1 } else { 0 };
    assert_eq!(queued.replays, replays, "the replays of {name}");
    assert!(queued.launches + queued.blas_products <= queued.max_launches, "{name}: {queued:?}");
    case.check_weights(&model, "cuda");
    queued
}

/// cuBLAS is left out, since it takes only `f32` and sums in another order.
fn check_narrow(case: &Case, gpu: &Arc<Gpu>) -> QueuedWork {
    case.check_narrow("cuda", |graph, options| model(graph, options, gpu, false));
    QUEUED.take()
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_case_agrees_with_the_reference_when_launched_and_replayed() {
    let gpu = Gpu::open(0).unwrap();
    for case in cases::all() {
        check(&case, &gpu, true, 3);
        check_narrow(&case, &gpu);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_large_case_agrees_with_the_cpu_with_and_without_cublas() {
    /// Shapes alone decide this. Each is launched twice.
    const SUITED_PRODUCTS: usize = 6;
    let (gpu, mut products, mut tiles) = (Gpu::open(0).unwrap(), 0, HashSet::new());
    for case in cases::large() {
        let without = check(&case, &gpu, false, 1);
        assert_eq!(without.blas_products, 0);
        tiles.extend(without.tiles.into_iter().chain(check_narrow(&case, &gpu).tiles));
        products += check(&case, &gpu, true, 2).blas_products;
    }
    for (tile, dtype) in
        (0..TILES.len()).flat_map(|tile| [DType::F32, DType::BF16, DType::F16].map(|it| (tile, it)))
    {
        for vec4s in [Vec4Axis::None, Vec4Axis::AlongK, Vec4Axis::AlongM] {
            let variant = (tile, dtype, vec4s);
            assert!(tiles.contains(&variant), "no case takes {variant:?}, only {tiles:?}");
        }
    }
    assert_eq!(
        products,
        if blas::is_available(&gpu) { 2 * SUITED_PRODUCTS } else { 0 },
        "cuBLAS is installed, but is older than 12, does not start, or fails products"
    );
}
