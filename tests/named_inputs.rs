//! Inputs that are given by name.

mod common;

use common::*;
use steadygraph::{DType, ErrorKind, GraphBuilder, Model, Options, Trainer, shape};

#[test]
fn each_input_is_given_once_in_any_order() {
    let mut g = GraphBuilder::new();
    let [a, b] = ["a", "b"].map(|name| g.input(name, DType::F32, shape!["n"]).unwrap());
    let difference = g.sub(a, b).unwrap();
    g.entry("main", &[a, b], &[("difference", difference)]).unwrap();
    let graph = g.seal().unwrap();
    let mut session = Model::new(&graph, Options::default()).unwrap().session().unwrap();
    let mut trainer = Trainer::new(&graph, Options::default()).unwrap();

    let (five, two) = (filled(5.0, &[1]), filled(2.0, &[1]));
    let (a, b, c) = (("a", five.view()), ("b", two.view()), ("c", two.view()));
    for inputs in [[a.clone(), b.clone()], [b.clone(), a.clone()]] {
        for outputs in [session.run_named(&inputs), trainer.run_named("main", &inputs)] {
            assert_eq!(outputs.unwrap().get(0).unwrap().as_slice::<f32>().unwrap(), [3.0]);
        }
    }
    for wrong in [vec![&a], vec![&a, &a], vec![&a, &c], vec![&a, &b, &c], vec![&a, &b, &b]] {
        let wrong: Vec<_> = wrong.into_iter().cloned().collect();
        assert_refused(session.run_named(&wrong), ErrorKind::InvalidInput, &["`a`", "`b`", "got"]);
    }
}
