//! The tests that are ignored need a GPU, or the stand-in driver: `scripts/test cuda`.

use super::functions::CATALOGUE;
use super::params::Vec4Axis;
use super::{Cuda, Gpu, blas};
use crate::backend::cases::{self, Case};
use crate::backend::cpu::Cpu;
use crate::{Model, Options};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::sync::Arc;

/// What a thread has queued. The back end silently does without graphs and cuBLAS, so right results
/// do not show that they were used.
#[derive(Debug, Default)]
pub(super) struct QueuedWork {
    pub(super) replays: usize,
    pub(super) blas_products: usize,
    pub(super) launches: usize,
    pub(super) max_launches: usize,
    /// The rows and columns of each tile, with each way in which it loaded A.
    pub(super) tiles: BTreeSet<(usize, usize, Vec4Axis)>,
}

thread_local!(static QUEUED: RefCell<QueuedWork> = RefCell::default());

pub(super) fn note(change: impl FnOnce(&mut QueuedWork)) {
    QUEUED.with_borrow_mut(change);
}

#[test]
fn every_kernel_in_the_ptx_is_known_and_takes_an_argument_of_our_size() {
    for (ptx, known) in CATALOGUE {
        let mut found: Vec<(&str, usize)> = (ptx.split(".entry ").skip(1))
            .map(|entry| {
                let bytes = entry.split(['[', ']']).nth(1).unwrap();
                (entry.split('(').next().unwrap(), bytes.parse().unwrap())
            })
            .collect();
        let mut known = known.to_vec();
        found.sort_unstable();
        known.sort_unstable();
        assert_eq!(found, known);
    }
}

/// Runs the case that many times. All runs but the first must be replays, unless they use cuBLAS.
fn check(case: &Case, gpu: &Arc<Gpu>, uses_blas: bool, times: usize) -> QueuedWork {
    let backend = Cuda { gpu: Arc::clone(gpu), host: Cpu::new(None, 1).unwrap().into(), uses_blas };
    let model =
        Model::on(&case.graph, Arc::new(backend), Options::default(), Default::default()).unwrap();
    QUEUED.take();
    case.check(&case.run(&model, times), &format!("cuda, cuBLAS {uses_blas}"));
    let (queued, name) = (QUEUED.take(), &case.name);
    let replays = if queued.blas_products == 0 { times - 1 } else { 0 };
    assert_eq!(queued.replays, replays, "the replays of {name}");
    assert!(queued.launches + queued.blas_products <= queued.max_launches, "{name}: {queued:?}");
    case.check_weights(&model, "cuda");
    queued
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_case_agrees_with_the_reference_when_launched_and_replayed() {
    let gpu = Gpu::open(0).unwrap();
    for case in cases::all() {
        check(&case, &gpu, true, 3);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn every_large_case_agrees_with_the_cpu_with_and_without_cublas() {
    /// Shapes alone decide this. Each is launched twice.
    const SUITED_PRODUCTS: usize = 6;
    let (gpu, mut products, mut tiles) = (Gpu::open(0).unwrap(), 0, BTreeSet::new());
    for case in cases::large() {
        let without = check(&case, &gpu, false, 1);
        assert_eq!(without.blas_products, 0);
        tiles.extend(without.tiles);
        products += check(&case, &gpu, true, 2).blas_products;
    }
    let kernels = CATALOGUE.iter().flat_map(|(_, kernels)| *kernels);
    for (rows, columns) in
        kernels.filter_map(|(name, _)| name.strip_prefix("gemm_")?.split_once('x'))
    {
        for vec4s in [Vec4Axis::None, Vec4Axis::AlongK, Vec4Axis::AlongM] {
            let variant = (rows.parse().unwrap(), columns.parse().unwrap(), vec4s);
            assert!(tiles.contains(&variant), "no case takes {variant:?}, only {tiles:?}");
        }
    }
    assert_eq!(
        products,
        if blas::is_available(&gpu) { 2 * SUITED_PRODUCTS } else { 0 },
        "cuBLAS is installed, but is older than 12, does not start, or fails products"
    );
}
