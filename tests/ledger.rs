//! Limits, snapshots and alarms. They are the whole process's, so most tests run in one of their own.

mod common;

use common::*;
use std::sync::{Arc, Mutex};
use steadygraph::ErrorKind::OutOfMemory;
use steadygraph::memory::{self, CountingAllocator, Purpose, Snapshot, assert_no_growth};
use steadygraph::{Model, Options};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

const MIB: usize = 1 << 20;

#[test]
fn the_largest_batch_of_the_estimate_is_the_last_that_the_limit_allows() {
    if !has_its_own_process() {
        return;
    }
    let estimate = Model::estimate(&graph(), &Options::default(), &[("batch", 1)]).unwrap();
    let largest = estimate.largest("batch", 8 * MIB).unwrap().unwrap();
    memory::set_limit(Some(8 * MIB));
    assert_eq!((memory::available(), Snapshot::take().committed_bytes()), (8 * MIB, 0));

    let (model, line) = (model(), line!() + 2);
    model.assign(&weights(1.0)).unwrap();
    let mut session = model.session().unwrap();
    session.reserve(&[("batch", largest / 2)]).unwrap();
    let before = model.memory();
    let words = [
        "does not fit",
        "the limit is 8.0 MiB",
        &format!("the session made at {}:{line}:", file!()),
    ];
    assert_refused(model.session().unwrap().reserve(&[("batch", largest)]), OutOfMemory, &words);
    assert_refused(session.reserve(&[("batch", largest + 1)]), OutOfMemory, &["arena"]);
    assert_eq!(model.memory(), before);

    session.reserve(&[("batch", largest)]).unwrap();
    model.assign(&weights(2.0)).unwrap();
    assert_eq!(served_by(&mut session).0, 2.0);
    drop((session, model));
    assert_eq!(memory::available(), 8 * MIB);
}

#[test]
fn threads_that_grow_at_once_stay_under_the_limit() {
    if !has_its_own_process() {
        return;
    }
    let model = model();
    memory::set_limit(Some(4 * MIB));
    let grow = || {
        let mut session = model.session().unwrap();
        let mut attempt = |round: usize| {
            let outcome = session.reserve(&[("batch", 3000 * (1 + round % 5))]);
            std::thread::yield_now();
            session.trim();
            outcome.is_ok()
        };
        (0..300).filter(|&round| attempt(round)).count()
    };
    let granted: usize = std::thread::scope(|scope| {
        [(); 4].map(|()| scope.spawn(grow)).map(|thread| thread.join().unwrap())
    })
    .iter()
    .sum();
    assert!((1..1200).contains(&granted) && model.memory().peak_bytes <= 4 * MIB, "{granted}");
}

#[test]
#[cfg(target_os = "linux")]
fn with_no_limit_what_the_system_has_left_is_the_limit() {
    let (mut session, bytes) = (model().session().unwrap(), memory::available());
    let estimate = Model::estimate(&graph(), &Options::default(), &[("batch", 1)]).unwrap();
    let batch = estimate.largest("batch", bytes * 2).unwrap().unwrap();
    assert_refused(session.reserve(&[("batch", batch)]), OutOfMemory, &["allows", "is in use"]);
    assert_eq!(served_by(&mut session).0, 0.0);
}

#[test]
fn a_difference_shows_what_one_call_added_and_who_holds_it() {
    if !has_its_own_process() {
        return;
    }
    let (model, tensors) = (model(), weights(1.0));
    let added_by = |work: &mut dyn FnMut()| {
        let before = Snapshot::take();
        work();
        Snapshot::take().since(&before)
    };
    let first = added_by(&mut || _ = model.assign(&tensors).unwrap());
    assert_eq!(
        first.blocks.iter().filter(|change| change.block.purpose == Purpose::Weights).count(),
        1
    );
    let second = added_by(&mut || _ = model.assign(&tensors).unwrap());
    assert_eq!((second.blocks.len(), second.committed_bytes, second.heap_bytes), (0, 0, Some(0)));
    assert_eq!(added_by(&mut || model.trim()).committed_bytes, -first.committed_bytes);

    let mut kept = Vec::new();
    let leak = added_by(&mut || {
        kept.extend((0..30).map(|_| model.session().unwrap()));
        kept.iter_mut().for_each(|session| _ = served_by(session));
    });
    assert!(leak.blocks.len() == 30 && leak.heap_bytes > Some(0));
    assert!(
        leak.blocks
            .iter()
            .all(|change| (change.block.owner.kind, change.block.owner.made_at.file())
                == ("session", file!()))
    );
    let text = Snapshot::take().to_string();
    assert!(
        text.lines().next().unwrap().contains("30 sessions made at tests/ledger.rs:"),
        "{text}"
    );
    drop((kept, model));
    assert!(Snapshot::take().blocks.is_empty());
}

#[test]
fn a_forgotten_pin_shows_on_the_bank_that_it_holds() {
    let model = model();
    let (mut session, line) = (model.session().unwrap(), line!());
    let holder = format!("the session made at {}:{line}:", file!());
    let pinned = || {
        let banks =
            model.memory().blocks.into_iter().filter(|block| block.purpose == Purpose::Weights);
        Vec::from_iter(
            banks.map(|bank| bank.pinned_by.iter().any(|pin| pin.made_at.line() == line)),
        )
    };
    served_by(&mut session);
    model.assign(&weights(1.0)).unwrap();
    session.pin();
    model.assign(&weights(2.0)).unwrap();
    assert_eq!(pinned(), [false, true]);
    let snapshot = Snapshot::take();
    assert!(snapshot.to_string().contains(&format!("weights on cpu, pinned by {holder}")));
    let dot = snapshot.to_dot();
    let node =
        dot.lines().find(|text| text.contains(&format!("session\\n{}:{line}:", file!()))).unwrap();
    let edge = format!("  {} -> ", node.split_whitespace().next().unwrap());
    assert!(dot.lines().any(|text| text.starts_with(&edge) && text.contains("pins")), "{dot}");
    session.unpin();
    assert_eq!(pinned(), [false, false]);
}

#[test]
fn an_alarm_rings_once_for_each_crossing() {
    if !has_its_own_process() {
        return;
    }
    let (mut session, rings) = (model().session().unwrap(), Arc::new(Mutex::new(Vec::new())));
    let alarm = |rings: Arc<Mutex<Vec<usize>>>| {
        memory::on_threshold(MIB, move |snapshot| {
            rings.lock().unwrap().push(snapshot.committed_bytes())
        })
    };
    let (first, count) = (alarm(Arc::clone(&rings)), || rings.lock().unwrap().len());
    for (batch, wanted) in [(1, 0), (20_000, 1), (30_000, 1), (200_000, 1), (0, 1), (20_000, 2)] {
        if batch == 0 {
            session.trim();
        }
        session.reserve(&[("batch", batch)]).unwrap();
        assert_eq!(count(), wanted, "{batch}");
    }
    drop((first, alarm(Arc::clone(&rings))));
    session.trim();
    session.reserve(&[("batch", 20_000)]).unwrap();
    assert!(count() == 3 && rings.lock().unwrap().iter().all(|&bytes| bytes >= MIB));
}

#[test]
fn the_assertion_passes_restores_and_runs_while_another_thread_leaks() {
    let model = model();
    let mut session = model.session().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| Vec::from_iter((0..300).map(|_| common::model())).len());
        assert_no_growth(|| {
            model.assign(&weights(1.0)).unwrap();
            served_by(&mut session);
        });
    });
}

#[test]
#[should_panic(expected = "bytes to the heap and 0 to blocks")]
fn the_assertion_fails_for_a_list_that_grows() {
    let mut losses = Vec::new();
    assert_no_growth(|| losses.push(0f32));
}

#[test]
#[should_panic(expected = "added 0 bytes to the heap and")]
fn the_assertion_fails_for_an_arena_that_grows() {
    let model = Model::new(&graph(), Options::default().threads(1)).unwrap();
    let (mut session, mut batch) = (model.session().unwrap(), 0);
    assert_no_growth(|| {
        batch += 100;
        session.reserve(&[("batch", batch)]).unwrap();
    });
}
