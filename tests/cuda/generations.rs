//! Which kernels each generation of GPU and of driver gets, and that no others are loaded.

use crate::controls::{self, count, rise};
use crate::{harness::*, networks::*};
use steadygraph::{Model, Precision};

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn each_gpu_and_driver_gets_what_it_has_and_the_same_results() {
    if !is_alone() {
        return;
    }
    let (graph, x) = (mlp(&[40, 70, 5]), random(0, &[33, 40]));
    let run = |precision| {
        let model = Model::new(&graph, on_gpu().precision(precision)).unwrap();
        let mut session = model.session().unwrap();
        let outputs = [(); 3].map(|()| step(&mut session, &[x.view()]).unwrap());
        assert!(outputs.iter().all(|output| *output == outputs[0]));
        (model.precision(), format!("{model:?}"), outputs)
    };
    for wanted in [Precision::F32, Precision::TF32, Precision::BF16] {
        controls::set(c"compute_capability", 90);
        let [full, rounded] = [Precision::F32, wanted].map(|precision| run(precision).2);
        assert_eq!(full == rounded, wanted == Precision::F32);
        for capability in [61, 75, 80, 89, 90, 100, 120] {
            for driver in [12_020, 12_030] {
                controls::set(c"compute_capability", capability);
                controls::set(c"driver_version", driver);
                let before = count("cuGraphAddDependencies_v2");
                let (used, description, outputs) = run(wanted);
                let starts_early = capability >= 90 && driver >= 12_030;
                // Of the upload, the two layers and the download, all but the first start early.
                assert_eq!(
                    count("cuGraphAddDependencies_v2") - before,
                    3 * usize::from(starts_early)
                );
                assert_eq!(used, if capability >= 80 { wanted } else { Precision::F32 });
                assert_eq!(
                    steadygraph::cuda::devices().unwrap()[0].supports(wanted),
                    used == wanted
                );
                assert_eq!(description.contains("cuda:0 has no tensor cores for"), used != wanted);
                assert!(
                    outputs == *if capability >= 80 { &rounded } else { &full },
                    "{description}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn only_the_kernels_that_a_model_needs_are_loaded_and_none_in_a_run() {
    if !is_alone() {
        return;
    }
    let (graph, mut models) = (mlp(&[300, 8, 2]), Vec::new());
    // The first needs the kernels for new weights, for copies and for the end of a product too.
    for (precision, files) in [(Precision::BF16, 4), (Precision::BF16, 0), (Precision::F32, 1)] {
        let load = || models.push(Model::new(&graph, on_gpu().precision(precision)).unwrap());
        assert_eq!(rise(["cuModuleLoadData"], load), [files], "{precision}");
        let mut session = models.last().unwrap().session().unwrap();
        let run = || {
            [1, 40, 300]
                .into_iter()
                .for_each(|n| _ = session.run(&[random(0, &[n, 300]).view()]).unwrap())
        };
        assert_eq!(rise(["cuModuleLoadData", "cuModuleGetFunction"], run), [0, 0]);
    }
}
