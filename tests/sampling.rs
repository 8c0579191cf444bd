//! Random draws: their distributions, and that they repeat.

use steadygraph::{DType, Graph, GraphBuilder, Model, Options, Session, Tensor, shape};

const COUNT: usize = 200_000;
const CHANCES: [f32; 4] = [0.1, 0.0, 0.6, 0.3];

fn graph() -> Graph {
    let mut g = GraphBuilder::new();
    let logits = g.constant(Tensor::new(&CHANCES.map(f32::ln), &[4]).unwrap()).unwrap();
    let logits = g.broadcast(logits, shape![COUNT, 4]).unwrap();
    let classes = g.categorical(logits).unwrap();
    let draws = [
        g.uniform(shape![COUNT]),
        g.uniform(shape![COUNT]),
        g.normal(shape![COUNT]),
        g.cast(classes, DType::F32),
    ];
    let outputs: Vec<_> =
        ["u", "v", "normal", "class"].into_iter().zip(draws.map(Result::unwrap)).collect();
    g.entry("main", &[], &outputs).unwrap();
    g.seal().unwrap()
}

fn model(threads: usize) -> Model {
    Model::new(&graph(), Options::default().threads(threads)).unwrap()
}

fn draw(session: &mut Session) -> Vec<Vec<f32>> {
    session.run(&[]).unwrap().iter().map(|(_, draws)| draws.as_slice().unwrap().to_vec()).collect()
}

/// Within five standard errors.
#[track_caller]
fn assert_share(events: impl Iterator<Item = bool>, chance: f32) {
    let share = events.filter(|&event| event).count() as f32 / COUNT as f32;
    assert!(
        (share - chance).abs() <= 5.0 * (chance * (1.0 - chance) / COUNT as f32).sqrt(),
        "{share} for {chance}"
    );
}

#[test]
fn draws_have_their_distributions_and_are_independent() {
    let mut session = model(1).session().unwrap();
    let (first, second) = (draw(&mut session), draw(&mut session));
    assert!(first[0].iter().all(|&u| u > 0.0 && u < 1.0));
    for bound in [0.01, 0.3, 0.5, 0.9] {
        assert_share(first[0].iter().map(|&u| u < bound), bound);
    }
    for other in [&first[1][..], &second[0], &first[0][1..]] {
        assert_share(first[0].iter().zip(other).map(|(&u, &v)| u < 0.5 && v < 0.5), 0.25);
    }
    for (bound, chance) in [(-3.0, 0.00135), (-1.0, 0.15866), (0.0, 0.5), (2.0, 0.97725)] {
        assert_share(first[2].iter().map(|&x| x < bound), chance);
    }
    for (class, chance) in CHANCES.into_iter().enumerate() {
        assert_share(first[3].iter().map(|&drawn| drawn == class as f32), chance);
    }
}

#[test]
fn a_seed_repeats_the_draws_on_any_threads_and_sessions_differ_without_one() {
    let seeded = |threads, seed| {
        let mut session = model(threads).session().unwrap();
        session.seed(seed);
        [draw(&mut session), draw(&mut session)]
    };
    let reference = seeded(1, 7);
    assert!(reference == seeded(3, 7));
    assert!(!seeded(1, 8).iter().any(|draws| reference.contains(draws)));
    let shared = model(1);
    assert!(
        draw(&mut shared.snapshot().unwrap().session().unwrap())
            != draw(&mut shared.session().unwrap())
    );
    assert!(draw(&mut shared.session().unwrap()) != draw(&mut shared.session().unwrap()));
}

#[test]
fn a_models_seed_repeats_each_of_its_sessions_and_unseeded_models_differ() {
    let two_sessions = |options: Options| {
        let model = Model::new(&graph(), options.threads(1)).unwrap();
        [(); 2].map(|()| draw(&mut model.session().unwrap()))
    };
    let seeded = |seed| two_sessions(Options::default().seed(seed));
    let (reference, mut by_hand) = (seeded(7), model(1).session().unwrap());
    by_hand.seed(7);
    assert!(reference == seeded(7) && reference[0] == draw(&mut by_hand));
    let unseeded = || two_sessions(Options::default());
    let all = [reference, seeded(8), unseeded(), unseeded()].concat();
    assert!((1..all.len()).all(|index| !all[..index].contains(&all[index])));
}

/// The first two numbers that the session would draw next, in a forked child.
#[expect(unsafe_code)]
fn drawn_in_a_fork(session: &mut Session) -> [u8; 8] {
    use std::io::{Read, Write};
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    let mut drawn = [0; 8];
    // SAFETY: the child makes a warm run, which takes no lock, and leaves through `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            let outputs = session.run(&[]).unwrap();
            writer.write_all(&outputs.get(0).unwrap().as_bytes().unwrap()[..8]).unwrap();
            libc::_exit(0);
        }
        libc::waitpid(child, std::ptr::null_mut(), 0);
    }
    drop(writer);
    reader.read_exact(&mut drawn).unwrap();
    drawn
}

#[test]
fn a_fork_seeds_an_inherited_session_anew_unless_its_seed_was_given() {
    for (seed, distinct) in [(None, 3), (Some(7), 1)] {
        let mut session = model(1).session().unwrap();
        seed.into_iter().for_each(|seed| session.seed(seed));
        draw(&mut session);
        let children = [(); 2].map(|()| drawn_in_a_fork(&mut session));
        let parent = bytemuck::cast_slice(&draw(&mut session)[0][..2]).try_into().unwrap();
        let all: std::collections::BTreeSet<_> = children.into_iter().chain([parent]).collect();
        assert_eq!(all.len(), distinct);
    }
}
