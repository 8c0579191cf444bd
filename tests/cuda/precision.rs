//! Products on tensor cores, as a user sees them. The table of cases is in the library's own tests.

use crate::{common::*, harness::*, networks::*};
use steadygraph::{DType, Model, Options, Precision, Tensor, Trainer, shape};

const ROUNDING: [Precision; 2] = [Precision::TF32, Precision::BF16];

/// GPUs before Ampere compute in `f32`.
fn has_tensor_cores() -> bool {
    steadygraph::cuda::devices().unwrap()[0].supports(Precision::TF32)
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn both_operands_are_rounded_as_documented_and_the_weights_stay_whole() {
    if !is_alone() || !has_tensor_cores() {
        return;
    }
    // 1 + 2⁻¹¹ is a tie in TF32, and 1 + 2⁻⁸ and 1 + 3 · 2⁻⁸ are ties in bf16.
    let [tiny, small] = [2f32.powi(-11), 2f32.powi(-8)];
    let given = [1.0 + tiny, -1.0 - tiny, 1.0 + 0.75 * tiny, 1.0 + small, 1.0 + 3.0 * small];
    let tf32 = [1.0 + 2.0 * tiny, -1.0 - 2.0 * tiny, 1.0, given[3], given[4]];
    let bf16 = [1.0, -1.0, 1.0, 1.0, 1.0 + 4.0 * small];
    let weight = Tensor::new(&given, &[1, 5]).unwrap();
    let graph = sealed(|g| {
        let (x, weight) =
            (g.input("x", DType::F32, shape!["batch", 1])?, g.variable("w", weight.clone())?);
        let y = g.matmul(x, weight)?;
        g.entry("main", &[x], &[("y", y)])
    });
    for (precision, rounded) in ROUNDING.into_iter().zip([tf32, bf16]) {
        let model = Model::new(&graph, on_gpu().precision(precision)).unwrap();
        assert_eq!(model.precision(), precision);
        assert!(model.weights().unwrap()["w"] == weight);
        let mut session = model.session().unwrap();
        let mut products = |x: &[f32]| {
            let x = Tensor::new(x, &[x.len(), 1]).unwrap();
            step(&mut session, &[x.view()]).unwrap().as_slice::<f32>().unwrap().to_vec()
        };
        assert_eq!(products(&given), rounded.map(|x| rounded.map(|w| x * w)).as_flattened());
        let nans = [0x7f80_0001, 0x7fff_ffff, 0xffff_ffff].map(f32::from_bits);
        assert!(products(&nans).iter().all(|y| y.is_nan()), "{precision}");
        assert_eq!(products(&[f32::INFINITY, 2.0]).iter().filter(|y| y.is_infinite()).count(), 5);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_warm_restore_equals_a_cold_load_and_the_precision_costs_no_memory() {
    if !is_alone() {
        return;
    }
    let (graph, x) = (mlp(&[35, 300, 70, 3]), random(0, &[50, 35]));
    for dtype in [DType::F32, DType::BF16] {
        let mut sizes = Vec::new();
        for precision in [Precision::F32, Precision::TF32, Precision::BF16] {
            let options = on_gpu().precision(precision).dtype(dtype);
            let warm = Model::new(&graph, options.clone()).unwrap();
            let mut session = warm.session().unwrap();
            for seed in 1..6 {
                let (weights, cold) =
                    (random_weights(seed, &graph), Model::new(&graph, options.clone()).unwrap());
                [&warm, &cold].into_iter().for_each(|it| _ = it.assign(&weights).unwrap());
                let wanted = step(&mut cold.session().unwrap(), &[x.view()]).unwrap();
                assert!(step(&mut session, &[x.view()]).unwrap() == wanted, "{precision}");
            }
            sizes.push(warm.memory().committed_bytes);
        }
        assert_eq!(sizes, [sizes[0]; 3]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn training_follows_full_precision_and_keeps_steps_that_rounding_would_lose() {
    if !is_alone() || !has_tensor_cores() {
        return;
    }
    let train = |options: Options| {
        let mut trainer = Trainer::new(&autoencoder(&[40, 72, 40]), options).unwrap();
        (0..10).for_each(|at| _ = trainer.run("train", &[random(at, &[300, 40]).view()]).unwrap());
        trainer.weights().unwrap()
    };
    let full = train(on_gpu());
    // bf16 has steps of 5e-4 between 1/16 and 1/8, where most of these weights lie.
    for (precision, tolerance) in ROUNDING.into_iter().zip([2e-4, 4e-4]) {
        let weights = train(on_gpu().precision(precision));
        assert_all_close(&weights, &full, tolerance, &precision.to_string());
        assert!(weights != full && weights == train(on_gpu().precision(precision)));
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn cartpole_trains_to_its_goal_at_each_precision() {
    for precision in ["f32", "tf32", "bf16"] {
        let folder = tempfile::tempdir().unwrap();
        let line =
            format!("train cartpole --device cuda --precision {precision} --workers 0 --dir");
        let report = json(command(&line).arg(folder.path()));
        println!("measured: cartpole in {precision}: {report}");
        assert_eq!(report["solved"], true, "{precision}: {report}");
    }
}

#[test]
fn a_command_warns_if_its_device_lacks_the_precision() {
    let line = format!(
        "worker {POLICY} --env cartpole --follow examples/cartpole/checkpoints --seconds 0.01"
    );
    for (precision, warns) in [("f32", false), ("bf16", true)] {
        let output = command(&line).args(["--precision", precision]).output().unwrap();
        let errors = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{errors}");
        assert_eq!(errors.contains("cpu has no tensor cores for bf16"), warns, "{errors}");
    }
}

#[test]
fn the_cpu_computes_in_f32_and_says_so() {
    let (graph, x) = (mlp(&[4, 9, 2]), random(0, &[3, 4]));
    let full = step(&mut cpu_model(&graph).session().unwrap(), &[x.view()]).unwrap();
    for precision in ROUNDING {
        let options = Options::default().precision(precision);
        let model = Model::new(&graph, options.clone()).unwrap();
        let trainer = Trainer::new(&autoencoder(&[2, 2]), options).unwrap();
        assert_eq!([model.precision(), trainer.precision()], [Precision::F32; 2]);
        let words = format!("precision: f32 (cpu has no tensor cores for {precision})");
        assert!(format!("{model:?}").contains(&words) && format!("{trainer:?}").contains(&words));
        assert!(step(&mut model.session().unwrap(), &[x.view()]).unwrap() == full);
    }
    let outcome = "fp16".parse::<Precision>();
    assert_refused(outcome, steadygraph::ErrorKind::InvalidArgument, &["tf32 or bf16", "`fp16`"]);
}
