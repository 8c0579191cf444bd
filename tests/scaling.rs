//! Large graphs need no deep stack, and a heap in proportion. `benches/scaling.rs` times them.

#[path = "common/large.rs"]
mod large;
#[path = "common/peak.rs"]
mod peak;

use large::{SHAPES, Shape};

/// Gives the first element of the output, and the peak of the heap for each node.
fn on_a_small_stack(shape: Shape, nodes: usize) -> (f32, usize) {
    let repeats = shape.repeats_for(nodes);
    let work = move || peak::measure(|| shape.live_once(repeats).unwrap());
    let thread = std::thread::Builder::new().stack_size(256 << 10).spawn(work);
    let ((count, first), bytes) = thread.unwrap().join().unwrap();
    assert!(count.abs_diff(nodes) < nodes / 5, "{}: {count} nodes", shape.name);
    (first, bytes / count)
}

/// One test, since the heap is the whole process's.
#[test]
fn large_graphs_compile_run_and_drop_on_a_small_stack_and_in_linear_memory() {
    for (index, shape) in SHAPES.into_iter().enumerate() {
        let nodes = if index == 0 { 100_000 } else { 20_000 };
        let [(_, small), (first, large)] = [nodes / 10, nodes].map(|n| on_a_small_stack(shape, n));
        // A vector that has just doubled takes twice what one does that is about to.
        assert!(large < 2 * small, "{}: {small} bytes a node, then {large}", shape.name);
        assert!(first.is_finite(), "{}", shape.name);
        if index == 0 {
            let wanted = (0..nodes).fold(0.5f64, |x, _| x.tanh());
            assert!((f64::from(first) / wanted - 1.0).abs() < 0.05, "{first} for {wanted}");
        }
    }
}
