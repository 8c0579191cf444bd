//! Declaring state by a pattern, such as `past.*`.

use steadygraph::{
    DType, ErrorKind, Graph, GraphBuilder, Model, Options, State, TensorView, shape,
};

/// For each pair, the output is the input plus `x` times the pair's position, counted from 1.
fn adders(pairs: &[(&str, &str)]) -> Graph {
    let mut builder = GraphBuilder::new();
    let x = builder.input("x", DType::F32, shape![1]).unwrap();
    let (mut inputs, mut outputs, mut addend) = (vec![x], Vec::new(), x);
    for &(input, output) in pairs {
        let before = builder.input(input, DType::F32, shape![1]).unwrap();
        inputs.push(before);
        outputs.push((output, builder.add(before, addend).unwrap()));
        addend = builder.add(addend, x).unwrap();
    }
    outputs.push(("y", addend));
    outputs.reverse();
    builder.entry("main", &inputs, &outputs).unwrap();
    builder.seal().unwrap()
}

fn state_names(graph: &Graph, state: State) -> Vec<String> {
    let graph = graph.with_state(&state).unwrap();
    graph.entries()[0].state().iter().map(|info| info.name().into()).collect()
}

const CACHE: [(&str, &str); 3] = [
    ("past.2.value", "present.2.value"),
    ("past.10.key", "present.10.key"),
    ("past.2.key", "present.2.key"),
];

#[test]
fn a_pattern_pairs_by_the_matched_text_in_the_order_of_the_inputs() {
    let state = State::new().carry("past.*", "present.*");
    let model = Model::new(&adders(&CACHE).with_state(&state).unwrap(), Options::default());
    let mut session = model.unwrap().session().unwrap();
    for _ in 0..2 {
        session.run(&[TensorView::new(&[1f32], &[1]).unwrap()]).unwrap();
    }
    let sums = session.state().unwrap().unwrap();
    let sums = Vec::from_iter(sums.iter().map(|sum| sum.as_slice::<f32>().unwrap()[0]));
    assert_eq!(sums, [2.0, 4.0, 6.0]);
    assert_eq!(state_names(&adders(&CACHE), state), CACHE.map(|pair| pair.0));
}

#[test]
fn a_pattern_takes_what_matches_and_is_not_yet_state() {
    let (graph, keys) = (adders(&CACHE), State::new().carry("past.*.key", "present.*.key"));
    assert_eq!(state_names(&graph, keys.clone()), ["past.10.key", "past.2.key"]);
    let all = keys.carry("past.*", "present.*");
    assert_eq!(state_names(&graph, all), ["past.10.key", "past.2.key", "past.2.value"]);
}

#[test]
fn a_name_with_a_star_in_it_matches_only_itself() {
    let graph = adders(&[("h0", "next0"), ("h*", "other")]);
    assert_eq!(state_names(&graph, State::new().carry("h*", "other")), ["h*"]);
}

#[test]
fn a_pattern_that_does_not_fit_is_refused_with_the_names_that_exist() {
    for (input, output, message) in [
        ("cache.*", "present.*", "no input `cache.*` is left among `x`, `past.2.value`, `past.10"),
        ("past.*", "next.*", "no output `next.2.value` is left among `y`, `present.2.key`, `pre"),
        ("past.*", "present.2.key", "need one `*` each"),
        ("past.*.*", "present.*.*", "need one `*` each"),
    ] {
        let refusal = adders(&CACHE).with_state(&State::new().carry(input, output)).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::InvalidArgument);
        assert!(refusal.to_string().contains(message), "{refusal}");
    }
}
