//! cuBLAS takes large products if it can, and is not missed if it cannot.

use crate::controls::{self, count, rise};
use crate::{common::*, harness::*, networks::*};
use steadygraph::Session;

const GEMM: &str = "cublasSgemmStridedBatched";
/// The fewest rows that are worth cuBLAS.
const LARGE: usize = 256;
const EXECUTION_FAILED: i32 = 13;

fn session() -> Session {
    gpu_model(&mlp(&[512, 512])).session().unwrap()
}

/// Checks a run against the CPU's, and counts its calls for a product.
fn products(session: &mut Session, rows: usize) -> usize {
    let inputs = [("x".into(), random(0, &[rows, 512]))].into();
    let wanted = run(&cpu_model(&mlp(&[512, 512])), &inputs);
    rise([GEMM], || assert_all_close(&run_in(session, &inputs), &wanted, 2e-5, "the product"))[0]
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn only_a_large_product_starts_and_calls_it() {
    if !is_alone() {
        return;
    }
    let (nothing, mut session) = (controls::levels(), session());
    assert_eq!((products(&mut session, 8), count("cublasCreate_v2")), (0, 0));
    assert_eq!([LARGE, 8, LARGE, LARGE].map(|rows| products(&mut session, rows)), [1, 0, 1, 1]);
    session.trim();
    assert_eq!((count("cublasDestroy_v2"), products(&mut session, LARGE)), (1, 1));
    drop(session);
    assert_eq!(controls::levels(), nothing);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn our_kernels_step_in_when_it_does_not_start() {
    if !is_alone() {
        return;
    }
    let nothing = controls::levels();
    for function in [c"cublasCreate_v2", c"cublasGetVersion_v2", c"cublasSetStream_v2"] {
        controls::fail(Some(function), 0, 1, 1);
        assert_eq!(products(&mut session(), LARGE), 0);
        assert_eq!(controls::last_failed(), function.to_str().unwrap());
    }
    for (version, calls) in [(111_103, 0), (120_000, 1)] {
        controls::set(c"cublas_version", version);
        assert_eq!(products(&mut session(), LARGE), calls);
    }
    // The newest cuBLAS has no kernels for a GTX 1080.
    controls::set(c"compute_capability", 61);
    assert_eq!(products(&mut session(), LARGE), 0);
    assert_eq!(controls::levels(), nothing);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn our_kernels_step_in_when_it_is_absent() {
    let (folder, paths) = (tempfile::tempdir().unwrap(), std::env::var_os("LD_LIBRARY_PATH"));
    let mut drivers =
        std::env::split_paths(paths.as_ref().unwrap()).map(|p| p.join("libcuda.so.1"));
    let driver = drivers.find(|path| path.exists()).expect("this test needs the stand-in driver");
    for name in ["libcuda.so", "libcuda.so.1"] {
        std::os::unix::fs::symlink(driver.canonicalize().unwrap(), folder.path().join(name))
            .unwrap();
    }
    if is_alone_with(&[("LD_LIBRARY_PATH", folder.path().as_ref())]) {
        assert_eq!((products(&mut session(), LARGE), count("cublasCreate_v2")), (0, 0));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn our_kernels_step_in_for_good_when_it_cannot_multiply() {
    if !is_alone() {
        return;
    }
    let nothing = controls::levels();
    for (function, calls) in [(c"cublasSetWorkspace_v2", 0), (c"cublasSgemmStridedBatched", 1)] {
        let mut session = session();
        controls::fail(Some(function), 0, i64::MAX, EXECUTION_FAILED);
        let [dropped, replays] = rise(["cublasDestroy_v2", "cuGraphLaunch"], || {
            assert_eq!([(); 3].map(|()| products(&mut session, LARGE)), [calls, 0, 0]);
        });
        assert_eq!((dropped, replays), (1, 1));
        session.trim();
        assert_eq!(products(&mut session, LARGE), 0);
    }
    assert_eq!(controls::levels(), nothing);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_run_that_uses_it_is_launched_and_the_sessions_others_are_replayed() {
    if !is_alone() {
        return;
    }
    let mut session = session();
    for (rows, graphs) in [(LARGE, [0, 0]), (8, [1, 2]), (LARGE, [0, 0]), (8, [0, 3])] {
        let thrice = || (0..3).for_each(|_| _ = products(&mut session, rows));
        assert_eq!(rise(["cuGraphCreate", "cuGraphLaunch"], thrice), graphs, "{rows} rows");
    }
}
