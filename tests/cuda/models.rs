//! Running and restoring, against PyTorch's recorded outputs and the CPU's.

use crate::{common::*, harness::*, networks::*};
use steadygraph::{Binding, ErrorKind, Model, Session, onnx, shape};

const TOLERANCE: f32 = 2e-5;

/// Launched, built as a graph and then replayed, which must give the same bits.
fn run_thrice(session: &mut Session, inputs: &Tensors) -> Tensors {
    let [first, later @ ..] = [(); 3].map(|()| run_in(session, inputs));
    assert!(later.iter().all(|outputs| *outputs == first), "a replay differs from its launch");
    first
}

fn check_fixtures(exports: &[&str]) {
    for export in exports {
        let path = std::path::Path::new("tests/fixtures").join(export);
        let file = |name: &str| path.with_file_name(format!("{name}.safetensors"));
        let (graph, inputs) = (onnx::load(&path).unwrap(), read(file("input")));
        let [warm, cpu] = [gpu_model(&graph), cpu_model(&graph)];
        let mut session = warm.session().unwrap();
        // The third A is in the bank of the first, and the fourth in that of B.
        let [_, a, b, again, other_bank] = ["initial", "a", "b", "a", "a"].map(|weights| {
            for model in [&warm, &cpu].into_iter().filter(|_| weights != "initial") {
                model.restore(file(weights)).unwrap();
            }
            let outputs = run_thrice(&mut session, &inputs);
            let subject = format!("{export} with {weights}");
            assert_all_close(&outputs, &read(file(&format!("{weights}.out"))), TOLERANCE, &subject);
            assert_all_close(&outputs, &run(&cpu, &inputs), TOLERANCE, &subject);
            assert!(warm.weights().unwrap() == cpu.weights().unwrap(), "{subject}");
            outputs
        });
        assert!(a == again && a == other_bank && a != b, "{export}");
        let cold = Model::new(&graph, on_gpu().restore_policy(POLICIES[1])).unwrap();
        cold.restore(file("b")).unwrap();
        assert!(run(&cold, &inputs) == b, "{export}: a warm restore differs from a cold load");
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn mlps_and_a_cnn_match_pytorch_after_every_restore() {
    if is_alone() {
        check_fixtures(&[
            "policies/mlp/dynamo.onnx",
            "policies/taxi/dynamo.onnx",
            "models/resnet/sg.onnx",
        ]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn an_lstm_and_transformers_match_pytorch_after_every_restore() {
    if is_alone() {
        check_fixtures(&[
            "models/lstm/sg.onnx",
            "models/transformer_encoder/sg.onnx",
            "models/gpt2/sg.onnx",
        ]);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn assigning_one_variable_leaves_nothing_stale_under_replay() {
    if !is_alone() {
        return;
    }
    let (graph, inputs) = (trainable(), [("x".into(), random(0, &[3, 2, 5, 5]))].into());
    let served = cpu_model(&graph).weights().unwrap();
    let [a, b] = [1, 2].map(|seed| {
        let mut weights = random_weights(seed, &graph);
        weights.retain(|name, _| served.contains_key(name));
        weights
    });
    for policy in POLICIES {
        let warm = Model::new(&graph, on_gpu().restore_policy(policy)).unwrap();
        let mut session = warm.session().unwrap();
        warm.assign(&a).unwrap();
        let from_a = run_thrice(&mut session, &inputs);
        for name in a.keys() {
            let (only, cold, mut merged) =
                (Binding::new().only(name), gpu_model(&graph), a.clone());
            merged.insert(name.clone(), b[name].clone());
            cold.assign(&merged).unwrap();
            warm.assign_with(&b, &only).unwrap();
            let outputs = run_thrice(&mut session, &inputs);
            assert!(outputs == run(&cold, &inputs) && outputs != from_a, "`{name}` stayed stale");
            warm.assign_with(&a, &only).unwrap();
            assert!(run_in(&mut session, &inputs) == from_a, "`{name}` under {policy:?}");
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_snapshot_never_aliases_and_a_refused_restore_changes_nothing() {
    if !is_alone() {
        return;
    }
    for policy in POLICIES {
        let model = Model::new(&graph(), on_gpu().restore_policy(policy)).unwrap();
        model.assign(&weights(1.0)).unwrap();
        let opponent = model.snapshot().unwrap();
        let [mut own, mut theirs] = [&model, &opponent].map(|model| model.session().unwrap());
        for k in [2.0, 3.0, 4.0] {
            model.assign(&weights(k)).unwrap();
            assert_eq!((served_by(&mut own).0, served_by(&mut theirs).0), (k, 1.0));
        }
        opponent.assign(&weights(7.0)).unwrap();
        let mut bad = weights(5.0);
        bad.insert("fc3.weight".into(), filled(f32::NAN, &[WIDTH, WIDTH]));
        assert_refused(model.assign(&bad), ErrorKind::NonFinite, &["`fc3.weight`"]);
        assert_eq!(served_by(&mut own).0, 4.0);
        drop((model, own));
        assert_eq!(served_by(&mut theirs).0, 7.0);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn an_index_among_the_weights_is_refused_and_rolled_back() {
    if is_alone() {
        for policy in POLICIES {
            assert_a_refused_index_changes_nothing(on_gpu().restore_policy(policy));
        }
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn seeded_draws_are_the_cpus_and_change_from_run_to_run_under_replay() {
    if !is_alone() {
        return;
    }
    let graph = sealed(|g| {
        let draws = g.uniform(shape![300])?;
        g.entry("main", &[], &[("draws", draws)])
    });
    let [mut gpu, mut cpu] = [gpu_model(&graph), cpu_model(&graph)].map(|m| m.session().unwrap());
    let draw = |session: &mut Session| {
        session.seed(7);
        [(); 5].map(|()| step(session, &[]).unwrap())
    };
    let draws = draw(&mut gpu);
    assert_eq!(std::collections::HashSet::<_>::from_iter(&draws).len(), 5);
    assert!(draws == draw(&mut gpu) && draws == draw(&mut cpu));
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_large_product_matches_the_cpu_and_repeats_after_a_trim() {
    if !is_alone() {
        return;
    }
    let (graph, inputs) = (mlp(&[512, 512, 3]), [("x".into(), random(0, &[256, 512]))].into());
    let mut session = gpu_model(&graph).session().unwrap();
    let outputs = run_thrice(&mut session, &inputs);
    assert_all_close(&outputs, &run(&cpu_model(&graph), &inputs), TOLERANCE, "the product");
    session.trim();
    assert!(run_in(&mut session, &inputs) == outputs);
}
