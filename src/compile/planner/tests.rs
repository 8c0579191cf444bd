use super::*;
use crate::tests::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

fn placed(plan: &ArenaPlan, sizes: &[usize]) -> (Vec<ByteRange>, usize) {
    let mut ranges = vec![ByteRange::default(); sizes.len()];
    let total = plan.place(|buffer| sizes[buffer], &mut ranges);
    (ranges, total)
}

/// Many of the buffers have the same size, as in a real graph.
fn buffers() -> impl Strategy<Value = Vec<LiveBuffer>> {
    let bytes = prop_oneof![0..5000usize, (0..4usize).prop_map(|lines| lines * ALIGNMENT)];
    let live = |(buffer, (nominal_bytes, waits)): (usize, (usize, Vec<(usize, usize)>))| {
        let live_ranges = waits.into_iter().scan(0, |now, (wait, length)| {
            let span = [*now + wait, *now + wait + length];
            *now = span[1] + 1;
            Some(span)
        });
        LiveBuffer { buffer, nominal_bytes, live_ranges: live_ranges.collect() }
    };
    vec((bytes, vec((0..25usize, 0..12usize), 1..3)), 0..60)
        .prop_map(move |all| all.into_iter().enumerate().map(live).collect())
}

fn meet(a: &LiveBuffer, b: &LiveBuffer) -> bool {
    a.live_ranges.iter().any(|x| b.live_ranges.iter().any(|y| x[1] >= y[0] && y[1] >= x[0]))
}

fn assert_apart(buffers: &[LiveBuffer], range: impl Fn(usize) -> Range<usize>) {
    for (a, b) in buffers.iter().flat_map(|a| buffers[..a.buffer].iter().map(move |b| (a, b))) {
        let (x, y) = (range(a.buffer), range(b.buffer));
        assert!(x.end <= y.start || y.end <= x.start || !meet(a, b), "{a:?} meets {b:?}");
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn live_buffers_never_overlap_at_any_sizes_and_smaller_sizes_need_no_more_room(
        buffers in buffers(),
        sizes in vec((0..5000usize, 0..5000usize), 60),
    ) {
        let plan = ArenaPlan::new(&buffers);
        let (sizes, smaller): (Vec<_>, Vec<_>) = sizes.iter().map(|&(a, b)| (a, a.min(b))).unzip();
        let (ranges, total) = placed(&plan, &sizes);
        assert_apart(&buffers, |buffer| ranges[buffer].start..ranges[buffer].start + sizes[buffer]);
        assert!(ranges.iter().all(|e| e.start % ALIGNMENT == 0 && e.start + e.bytes <= total));
        assert!(placed(&plan, &smaller).1 <= total);
    }

    #[test]
    fn packing_finds_the_lowest_gap_or_without_a_budget_some_gap(buffers in buffers()) {
        let room = |buffer: usize| buffers[buffer].nominal_bytes.max(1).next_multiple_of(ALIGNMENT);
        let quick = pack(&buffers, 0);
        assert_apart(&buffers, |buffer| quick[buffer]..quick[buffer] + room(buffer));

        let starts = pack(&buffers, buffers.len());
        let rank = |live: &LiveBuffer| (Reverse(live.nominal_bytes), live.buffer);
        for own in &buffers {
            let earlier = buffers.iter().filter(|other| rank(other) < rank(own) && meet(own, other));
            let taken = earlier.map(|other| (starts[other.buffer], room(other.buffer)));
            let is_free = |&at: &usize| {
                taken.clone().all(|(start, bytes)| at + room(own.buffer) <= start || start + bytes <= at)
            };
            let ends = taken.clone().map(|(start, bytes)| start + bytes);
            assert_eq!(Some(starts[own.buffer]), ends.chain([0]).filter(is_free).min());
        }
    }
}

#[test]
fn a_chain_needs_room_for_two() {
    let link = |buffer| LiveBuffer {
        buffer,
        nominal_bytes: 640,
        live_ranges: [[buffer, buffer + 1]].into(),
    };
    let plan = ArenaPlan::new(&(0..100).map(link).collect::<Vec<_>>());
    assert_eq!(placed(&plan, &[6400; 100]).1, 2 * 6400);
}

/// Activations of all sizes wait for the backward pass, and its gradients for the end.
#[test]
fn a_training_step_that_is_packed_on_the_smallest_budget_wastes_little() {
    const LAYERS: usize = 1000;
    let mut rng = fastrand::Rng::with_seed(3);
    let live_ranges = (0..LAYERS).flat_map(|layer| {
        let back = 2 * LAYERS - layer;
        [[layer, back], [layer, layer + 1], [back, back + 1], [back, 2 * LAYERS + 1]]
    });
    let live = |(buffer, span): (_, [usize; 2])| LiveBuffer {
        buffer,
        nominal_bytes: rng.usize(1..1000) * ALIGNMENT,
        live_ranges: [span].into(),
    };
    let buffers: Vec<LiveBuffer> = live_ranges.enumerate().map(live).collect();
    let [quick, thorough] = [MIN_SEARCH_BUDGET, buffers.len()].map(|budget| {
        let starts = pack(&buffers, budget);
        buffers.iter().map(|one| starts[one.buffer] + one.nominal_bytes).max().unwrap()
    });
    assert!(quick != thorough && quick < thorough + thorough / 10, "{quick} against {thorough}");
}
