use super::*;
use crate::tests::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

fn placed(plan: &Plan, sizes: &[usize]) -> (Vec<Extent>, usize) {
    let mut extents = vec![Extent::default(); sizes.len()];
    let total = plan.place(|buffer| sizes[buffer], &mut extents);
    (extents, total)
}

/// Many of them have the same size, as in a real graph.
fn requests() -> impl Strategy<Value = Vec<Request>> {
    let bytes = prop_oneof![0..5000usize, (0..4usize).prop_map(|lines| lines * ALIGNMENT)];
    let request = |(buffer, (nominal_bytes, waits)): (usize, (usize, Vec<(usize, usize)>))| {
        let lives = waits.into_iter().scan(0, |now, (wait, length)| {
            let life = [*now + wait, *now + wait + length];
            *now = life[1] + 1;
            Some(life)
        });
        Request { buffer, nominal_bytes, lives: lives.collect() }
    };
    vec((bytes, vec((0..25usize, 0..12usize), 1..3)), 0..60)
        .prop_map(move |all| all.into_iter().enumerate().map(request).collect())
}

fn meet(a: &Request, b: &Request) -> bool {
    a.lives.iter().any(|x| b.lives.iter().any(|y| x[1] >= y[0] && y[1] >= x[0]))
}

fn assert_apart(requests: &[Request], range: impl Fn(usize) -> Range<usize>) {
    for (a, b) in requests.iter().flat_map(|a| requests[..a.buffer].iter().map(move |b| (a, b))) {
        let (x, y) = (range(a.buffer), range(b.buffer));
        assert!(x.end <= y.start || y.end <= x.start || !meet(a, b), "{a:?} meets {b:?}");
    }
}

proptest! {
    #![proptest_config(seeded(300))]

    #[test]
    fn live_buffers_never_overlap_at_any_sizes_and_smaller_sizes_need_no_more_room(
        requests in requests(),
        sizes in vec((0..5000usize, 0..5000usize), 60),
    ) {
        let plan = Plan::new(&requests);
        let (sizes, smaller): (Vec<_>, Vec<_>) = sizes.iter().map(|&(a, b)| (a, a.min(b))).unzip();
        let (extents, total) = placed(&plan, &sizes);
        assert_apart(&requests, |buffer| extents[buffer].start..extents[buffer].start + sizes[buffer]);
        assert!(extents.iter().all(|e| e.start % ALIGNMENT == 0 && e.start + e.bytes <= total));
        assert!(placed(&plan, &smaller).1 <= total);
    }

    #[test]
    fn packing_finds_the_lowest_gap_or_without_patience_some_gap(requests in requests()) {
        let room = |buffer: usize| requests[buffer].nominal_bytes.max(1).next_multiple_of(ALIGNMENT);
        let hasty = pack(&requests, 0);
        assert_apart(&requests, |buffer| hasty[buffer]..hasty[buffer] + room(buffer));

        let starts = pack(&requests, requests.len());
        let rank = |request: &Request| (Reverse(request.nominal_bytes), request.buffer);
        for own in &requests {
            let earlier = requests.iter().filter(|other| rank(other) < rank(own) && meet(own, other));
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
    let link =
        |buffer| Request { buffer, nominal_bytes: 640, lives: [[buffer, buffer + 1]].into() };
    let plan = Plan::new(&(0..100).map(link).collect::<Vec<_>>());
    assert_eq!(placed(&plan, &[6400; 100]).1, 2 * 6400);
}

/// Activations of all sizes wait for the backward pass, and its gradients for the end.
#[test]
fn a_training_step_that_is_packed_in_haste_wastes_little() {
    const LAYERS: usize = 1000;
    let mut rng = fastrand::Rng::with_seed(3);
    let lives = (0..LAYERS).flat_map(|layer| {
        let back = 2 * LAYERS - layer;
        [[layer, back], [layer, layer + 1], [back, back + 1], [back, 2 * LAYERS + 1]]
    });
    let request = |(buffer, life): (_, [usize; 2])| Request {
        buffer,
        nominal_bytes: rng.usize(1..1000) * ALIGNMENT,
        lives: [life].into(),
    };
    let requests: Vec<Request> = lives.enumerate().map(request).collect();
    let [hasty, patient] = [LEAST_PATIENCE, requests.len()].map(|patience| {
        let starts = pack(&requests, patience);
        requests.iter().map(|one| starts[one.buffer] + one.nominal_bytes).max().unwrap()
    });
    assert!(hasty != patient && hasty < patient + patient / 10, "{hasty} against {patient}");
}
