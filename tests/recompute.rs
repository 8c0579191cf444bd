//! A trainer whose activations exceed the budget computes some of them twice.

mod common;

use common::{assert_refused, deep_trainable, filled, has_its_own_process, two_steps};
use steadygraph::memory::{self, CountingAllocator};
use steadygraph::{ErrorKind, Options, Trainer};

#[global_allocator]
static HEAP: CountingAllocator = CountingAllocator::SYSTEM;

const SHAPE: [usize; 4] = [12, 3, 20, 20];

#[test]
fn every_limit_gives_the_same_bits_or_a_refusal_as_the_estimate_says() {
    if !has_its_own_process() {
        return;
    }
    let graph = deep_trainable(10, SHAPE[2]);
    let (wanted, peak) = two_steps(&graph, Options::default(), &SHAPE).unwrap();
    let estimate = Trainer::estimate(&graph, &Options::default(), &[("batch", SHAPE[0])]).unwrap();
    for percent in [98, 80, 60, 45, 10] {
        let limit = peak * percent / 100;
        memory::set_limit(Some(limit));
        let outcome = two_steps(&graph, Options::default(), &SHAPE);
        assert_eq!(estimate.fits(limit), percent > 10, "{percent}%");
        if percent > 10 {
            let (got, peak) = outcome.unwrap();
            assert!(got == wanted && peak <= limit, "{percent}%");
        } else {
            assert_refused(outcome, ErrorKind::OutOfMemory, &["even recomputing", "batch = 12"]);
        }
    }
}

#[test]
fn it_stays_warm_at_smaller_batches_and_outlasts_a_refusal() {
    if !has_its_own_process() {
        return;
    }
    let graph = deep_trainable(6, SHAPE[2]);
    let estimate = Trainer::estimate(&graph, &Options::default(), &[("batch", 8)]).unwrap();
    let batches = [8, 200, 3, 9].map(|batch| filled(0.5, &[batch, 3, SHAPE[2], SHAPE[3]]));
    let mut trainer = Trainer::new(&graph, Options::default()).unwrap();
    memory::set_limit(Some(estimate.total_bytes * 3 / 4));
    let mut step = |index: usize| trainer.run("train", &[batches[index].view()]).map(drop);
    step(0).unwrap();
    assert_refused(step(1), ErrorKind::OutOfMemory, &["limit"]);
    memory::assert_no_growth(|| step(2).and(step(0)).unwrap());
    step(3).unwrap();
}
