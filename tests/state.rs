//! State that stays in a session: recurrent state and caches of keys and values.

mod common;

use common::*;
use std::time::Duration;
use steadygraph::{DType, ErrorKind, Graph, GraphBuilder, Model, OnSwap, Options, Session, State};
use steadygraph::{Tensor, TensorView, onnx, shape};

/// The first output of a run.
fn step(session: &mut Session, inputs: &[&Tensor]) -> Tensor {
    let inputs: Vec<_> = inputs.iter().map(|input| input.view()).collect();
    session.run(&inputs).unwrap().get(0).unwrap().to_tensor().unwrap()
}

fn close(a: &Tensor, b: &Tensor) -> bool {
    distance(&[(String::new(), a.clone())].into(), &[(String::new(), b.clone())].into()) < 2e-5
}

/// Position `at` of axis 1.
fn column(tensor: &Tensor, at: usize) -> Tensor {
    let (bytes, mut shape) = (tensor.view().as_bytes().unwrap(), tensor.shape().to_vec());
    let parts = bytes.chunks(bytes.len() / shape[0] / shape[1]).skip(at).step_by(shape[1]);
    shape[1] = 1;
    Tensor::from_bytes(tensor.dtype(), &parts.collect::<Vec<_>>().concat(), &shape).unwrap()
}

#[test]
fn decoding_token_by_token_from_a_cache_matches_pytorch_on_the_whole_sequence() {
    for name in ["gpt2", "llama"] {
        let file = |file: &str| format!("tests/fixtures/models/{name}/{file}");
        let model = cached_language_model(name, 13);
        model.restore(file("a.safetensors")).unwrap();
        let (inputs, wanted) = (read(file("input.safetensors")), read(file("a.out.safetensors")));
        let mut session = model.session().unwrap();
        let names: Vec<String> =
            session.entry().state().iter().map(|state| state.name().into()).collect();
        session
            .set_state(&names.iter().map(|name| inputs[name].view()).collect::<Vec<_>>())
            .unwrap();
        for at in 0..6 {
            let logits = step(&mut session, &[&column(&inputs["input_ids"], at)]);
            assert!(close(&logits, &column(&wanted["logits"], at)), "{name}, token {at}");
            // The same weights, in the other bank.
            model.restore(file("a.safetensors")).unwrap();
        }
        let full = session.state().unwrap().unwrap();
        for (name, state) in names.iter().zip(&full) {
            assert!(close(state, &wanted[&name.replace("past", "present")]));
        }
        let token = column(&inputs["input_ids"], 0);
        assert_refused(
            session.run(&[token.view()]),
            ErrorKind::InvalidInput,
            &["past = 14", "capacity is 13"],
        );
        assert_refused(session.reset_state_of(0), ErrorKind::Unsupported, &["session of its own"]);
        assert_eq!(session.state().unwrap().unwrap(), full);

        session.reset_state();
        let again = step(&mut session, &[&inputs["input_ids"]]);
        assert_eq!(again, step(&mut model.session().unwrap(), &[&inputs["input_ids"]]));
    }
}

#[test]
fn a_recurrent_policy_steps_as_pytorch_runs_the_sequence_and_resets_one_environment() {
    let file = |file: &str| format!("tests/fixtures/models/gru/{file}");
    let graph = onnx::load(file("sg.onnx")).unwrap().with_state(&State::new().carry("h", "next_h"));
    let model = Model::new(&graph.unwrap(), Options::default()).unwrap();
    let (inputs, wanted) = (read(file("input.safetensors")), read(file("initial.out.safetensors")));
    let mut session = model.session().unwrap();
    session.set_state(&[inputs["h"].view()]).unwrap();
    for at in 0..7 {
        assert!(close(
            &step(&mut session, &[&column(&inputs["x"], at)]),
            &column(&wanted["y"], at)
        ));
    }
    let before = session.state().unwrap().unwrap().remove(0);
    assert!(close(&before, &wanted["next_h"]));

    session.reset_state_of(3).unwrap();
    assert_refused(session.reset_state_of(5), ErrorKind::InvalidArgument, &["5 among 5"]);
    let after = session.state().unwrap().unwrap().remove(0);
    for env in 0..5 {
        let wanted = if env == 3 { filled(0.0, &[1, 1, 19]) } else { column(&before, env) };
        assert_eq!(column(&after, env), wanted);
    }

    assert_refused(session.reset_state_where(&[true; 4]), ErrorKind::InvalidArgument, &["4 flag"]);
    session.reset_state_where(&[true, false, false, false, true]).unwrap();
    let after = session.state().unwrap().unwrap().remove(0);
    for env in 0..5 {
        let is_kept = [1, 2].contains(&env);
        let wanted = if is_kept { column(&before, env) } else { filled(0.0, &[1, 1, 19]) };
        assert_eq!(column(&after, env), wanted);
    }

    let fewer = filled(0.5, &[2, 1, 5]);
    assert_refused(
        session.run(&[fewer.view()]),
        ErrorKind::InvalidInput,
        &["batch = 5", "reset_state"],
    );
    session.reset_state();
    assert_eq!(step(&mut session, &[&fewer]), step(&mut model.session().unwrap(), &[&fewer]));
}

/// Adds `table[index]` to a total, and also keeps every total in a log that grows at its start.
fn counter() -> Graph {
    let mut g = GraphBuilder::new();
    let index = g.input("index", DType::I64, shape!["batch"]).unwrap();
    let total = g.input("total", DType::F32, shape!["batch"]).unwrap();
    let log = g.input("log", DType::F32, shape!["batch", "length"]).unwrap();
    let table = g.variable("table", filled(1.0, &[1])).unwrap();
    let amount = g.gather(table, index, 0).unwrap();
    let next = g.add(total, amount).unwrap();
    let newest = g.unsqueeze(next, 1).unwrap();
    let longer = g.concat(&[newest, log], 1).unwrap();
    let outputs = [("shown", next), ("next", next), ("longer", longer)];
    g.entry("main", &[index, total, log], &outputs).unwrap();
    g.seal().unwrap()
}

fn counting() -> (Model, Session) {
    let state = State::new().carry("total", "next").carry("log", "longer").capacity("length", 9);
    let options = Options::default().restore_timeout(Duration::from_millis(20));
    let model = Model::new(&counter().with_state(&state).unwrap(), options).unwrap();
    let session = model.session().unwrap();
    (model, session)
}

fn count(session: &mut Session) -> f32 {
    step(session, &[&Tensor::new(&[0i64, 0], &[2]).unwrap()]).as_slice::<f32>().unwrap()[1]
}

fn count_by(model: &Model, amount: f32) -> steadygraph::Result<steadygraph::RestoreReport> {
    model.assign([("table", &filled(amount, &[1]))])
}

#[test]
fn a_refused_run_leaves_the_state_as_it_was() {
    let (model, mut session) = counting();
    assert_eq!(session.state().unwrap(), None);
    assert_eq!([(); 2].map(|()| count(&mut session)), [1.0, 2.0]);
    let bad = TensorView::new(&[0i64, 7], &[2]).unwrap();
    assert_refused(session.run(&[bad]), ErrorKind::InvalidInput, &["index 7"]);
    let (total, long) = (filled(0.0, &[2]), filled(0.0, &[2, 10]));
    assert_refused(
        session.set_state(&[total.view(), long.view()]),
        ErrorKind::InvalidInput,
        &["capacity of 9"],
    );
    session.trim();
    session.reserve(&[("batch", 100_000)]).unwrap();
    assert_eq!(count(&mut session), 3.0);
    let log = session.state().unwrap().unwrap().remove(1);
    assert_eq!(log, Tensor::new(&[3f32, 2.0, 1.0, 3.0, 2.0, 1.0], &[2, 3]).unwrap());

    let reserved = model.memory();
    session.reset_state();
    step(&mut session, &[&Tensor::new(&vec![0i64; 100_000], &[100_000]).unwrap()]);
    assert_eq!(model.memory(), reserved);
}

#[test]
fn on_a_swap_the_state_is_kept_or_reset_or_the_weights_are_pinned() {
    let policies = [
        (OnSwap::Keep, [11.0, 21.0, 31.0]),
        (OnSwap::Reset, [10.0, 20.0, 30.0]),
        (OnSwap::Pin(3), [2.0, 3.0, 13.0]),
    ];
    for (policy, wanted) in policies {
        let (model, mut session) = counting();
        session.on_swap(policy);
        assert_eq!(count(&mut session), 1.0);
        count_by(&model, 10.0).unwrap();
        assert_eq!([(); 3].map(|()| count(&mut session)), wanted, "{policy:?}");
    }
}

#[test]
fn a_pin_on_a_swap_ends_with_the_episode() {
    let (model, mut session) = counting();
    session.on_swap(OnSwap::Pin(u64::MAX));
    session.run(&[]).unwrap_err();
    (0..2).for_each(|_| _ = count_by(&model, 1.0).unwrap());
    count(&mut session);
    count_by(&model, 10.0).unwrap();
    assert_refused(count_by(&model, 100.0), ErrorKind::Busy, &["state.rs"]);
    assert_eq!(count(&mut session), 2.0);
    session.reset_state();
    count_by(&model, 100.0).unwrap();
    assert_eq!(count(&mut session), 100.0);
}

#[test]
fn a_state_that_cannot_work_is_refused_when_it_is_declared() {
    let declarations = [
        (State::new().carry("totl", "next"), "`total`"),
        (State::new().carry("total", "nxt"), "`next`"),
        (State::new().carry("total", "next").carry("total", "shown"), "no input `total`"),
        (State::new().carry("total", "longer"), "cannot be the next value"),
        (State::new().carry("index", "next"), "cannot be the next value"),
        (State::new().carry("log", "longer"), "give it a `capacity`"),
        (State::new().carry("total", "next").capacity("length", 4), "no axis of the state"),
    ];
    for (state, words) in declarations {
        assert_refused(counter().with_state(&state), ErrorKind::InvalidArgument, &[words]);
    }
}
