//! A state keeps its place between runs, so its size must not change unnoticed.

use steadygraph::{
    DType, Dim, ErrorKind, Graph, GraphBuilder, Model, Options, State, TensorView, shape,
};

/// `sum` becomes `sum + x`, both of this length, and `seen` gains `n`'s elements.
fn accumulator(length: Dim) -> Graph {
    let mut g = GraphBuilder::new();
    let n = g.input("n", DType::F32, shape!["n"]).unwrap();
    let seen = g.input("seen", DType::F32, shape!["seen"]).unwrap();
    let [x, sum] = ["x", "sum"].map(|name| g.input(name, DType::F32, shape![&length]).unwrap());
    let (all, next) = (g.concat(&[seen, n], 0).unwrap(), g.add(sum, x).unwrap());
    g.entry("main", &[n, seen, x, sum], &[("y", next), ("all", all), ("next", next)]).unwrap();
    g.seal().unwrap()
}

fn state() -> State {
    State::new().carry("sum", "next").carry("seen", "all").capacity("seen", 1000)
}

#[test]
fn a_run_that_changes_a_computed_length_of_the_state_is_refused() {
    let graph = accumulator(Dim::named("n") * 2).with_state(&state()).unwrap();
    let mut session = Model::new(&graph, Options::default()).unwrap().session().unwrap();
    let ones = [1f32; 200];
    let inputs = |n: usize| [n, 2 * n].map(|n| TensorView::new(&ones[..n], &[n]).unwrap());
    session.run(&inputs(1)).unwrap();
    let refusal = session.run(&inputs(100)).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidInput);
    assert!(refusal.to_string().contains("2*n = 2 and the inputs have 200"), "{refusal}");
    assert_eq!(
        session.run(&inputs(1)).unwrap().get(0).unwrap().as_slice::<f32>().unwrap(),
        [2.0; 2]
    );
    session.reset_state();
    assert_eq!(session.run(&inputs(100)).unwrap().get(0).unwrap().as_slice::<f32>().unwrap(), ones);
}

#[test]
fn a_length_that_follows_a_growing_one_is_refused() {
    let refusal = accumulator(Dim::named("seen") + 1).with_state(&state()).unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
    assert!(refusal.to_string().contains("`seen + 1`"), "{refusal}");
}
