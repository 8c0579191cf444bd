//! Shared banks. Two models of one process form a group just as two processes do; `scripts/check-fleet`
//! kills and stops real ones.
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod common;
#[path = "common/deltas.rs"]
mod deltas;

use common::*;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc;
use std::time::Duration;
use steadygraph::memory::{CountingAllocator, HeapUsage, ProcessUsage, Purpose};
use steadygraph::{Binding, DType, ErrorKind, FollowOptions, Follower, Model, Options, Publisher};
use steadygraph::{RestorePolicy, TensorView};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

type Member = (Model, Follower);

fn shared() -> FollowOptions {
    FollowOptions::new().shared(true)
}

fn join(model: Model, folder: impl AsRef<Path>) -> Member {
    let follower = model.follow_with_options(folder, shared()).unwrap();
    (model, follower)
}

struct Run {
    folder: tempfile::TempDir,
    publisher: Publisher,
}

impl Run {
    /// Step 1 is there already.
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut run = Self { publisher: Publisher::new(&folder).unwrap().keep(10), folder };
        run.publish(1, &[]);
        run
    }

    fn join(&self) -> Member {
        join(model(), &self.folder)
    }

    /// All of the step's weights are its number. Waits until these members serve it.
    #[track_caller]
    fn publish(&mut self, step: u64, members: &[&Member]) -> std::path::PathBuf {
        let path = self.publisher.publish(&weights(step as f32), step).unwrap();
        for (model, follower) in members {
            follower.wait_for(step, PATIENCE);
            assert_eq!(served(model), step as f32, "{:?}", follower.status());
        }
        path
    }
}

fn own_banks(model: &Model) -> usize {
    model.memory().blocks.iter().filter(|block| block.purpose == Purpose::Weights).count()
}

/// The lines of `/proc/self/maps` for shared banks, and the names of this process's listening sockets.
fn traces() -> (Vec<String>, Vec<String>) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let own =
        files_in("/proc/self/fd".as_ref()).into_iter().filter_map(|path| path.read_link().ok());
    let own = Vec::from_iter(own.map(|target| target.display().to_string()));
    let sockets = std::fs::read_to_string("/proc/net/unix").unwrap();
    let sockets = sockets.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let listening = sockets.filter(|it| {
        it.len() == 8 && it[3] == "00010000" && own.contains(&format!("socket:[{}]", it[6]))
    });
    let banks = maps.lines().filter(|line| line.contains("steadygraph-bank")).map(String::from);
    (banks.collect(), listening.map(|fields| fields[7][1..].into()).collect())
}

fn fork(work: impl FnOnce()) -> libc::pid_t {
    // SAFETY: the test is alone in its process. The child leaves through `_exit`.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(PATIENCE.as_secs() as u32);
            libc::_exit(
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).is_err().into(),
            );
        }
        child
    }
}

#[track_caller]
fn assert_passes(child: libc::pid_t) {
    let mut status = -1;
    // SAFETY: it is our child.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    assert_eq!(status, 0);
}

#[test]
fn one_restores_all_switch_and_nothing_grows_or_is_left() {
    if !has_its_own_process() {
        return;
    }
    let (mut run, counts) =
        (Run::new(), || ProcessUsage::now().map(|it| (it.threads, it.descriptors)).unwrap());
    let (at_start, members) = (counts(), [(); 3].map(|()| run.join()));
    assert!(members.iter().all(|(model, _)| served(model) == 1.0));
    let mut steps = |steps: std::ops::Range<u64>| {
        steps.for_each(|step| _ = run.publish(step, &members.each_ref()));
        eventually(|| {
            members.each_ref().map(|(model, _)| own_banks(model)) == [2, 0, 0]
                && traces().0.len() == 8
        });
    };
    steps(2..30);
    let (before, heap) = (counts(), HeapUsage::now().live_bytes);
    steps(30..330);
    eventually(|| counts() == before && HeapUsage::now().live_bytes <= heap + 4096);

    let (usage, status) = (members[1].0.memory(), members[1].1.status());
    let bank =
        Model::estimate(&graph(), &Options::default(), &[("batch", 1)]).unwrap().standby_bytes;
    assert_eq!((usage.committed_bytes, usage.shared_bytes), (0, 2 * bank));
    assert_eq!((status.restores, status.restorer), (329, Some(std::process::id())));
    assert_eq!(traces().0.iter().filter(|line| line.contains(" rw-s ")).count(), 2);
    drop(members);
    assert_eq!((counts(), traces()), (at_start, Default::default()));
}

#[test]
fn runs_read_one_version_through_fast_switches_and_changes_of_restorer() {
    let mut run = Run::new();
    let (restorer, member) = (run.join(), run.join());
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| watch_rising(&member.0, |k| k == 300.0));
        let mut others = std::collections::VecDeque::from([restorer]);
        for step in 2..=300 {
            run.publish(step, &[]);
            if step % 30 == 0 {
                others.push_back(run.join());
                others.pop_front();
            }
        }
        assert!(reader.join().unwrap() > 3);
    });
}

#[test]
fn a_warm_run_on_shared_banks_allocates_nothing() {
    let (mut run, input) = (Run::new(), [1f32; WIDTH]);
    let members = [run.join(), run.join()];
    run.publish(2, &members.each_ref());
    let (mut session, input) =
        (members[1].0.session().unwrap(), TensorView::new(&input, &[1, WIDTH]).unwrap());
    steadygraph::memory::assert_no_growth(|| {
        _ = session.run(std::slice::from_ref(&input)).unwrap()
    });
}

#[test]
fn a_member_gets_the_report_the_status_and_the_hold() {
    let (mut run, (sender, reports)) = (Run::new(), mpsc::channel());
    let (restorer, model) = (run.join(), model());
    let options =
        shared().wait(PATIENCE).on_restore(move |report| sender.send(report.clone()).unwrap());
    let member = (model.clone(), model.follow_with_options(&run.folder, options).unwrap());
    let (report, own) = (reports.recv().unwrap(), common::model().restore(&run.folder).unwrap());
    assert_eq!(
        (report.to_string(), Vec::from_iter(report.bound())),
        (own.to_string(), own.bound().collect())
    );

    let good = run.publish(2, &[&member]);
    let bad =
        good.with_file_name(good.file_name().unwrap().to_str().unwrap().replace("2.s", "3.s"));
    std::fs::write(&bad, serialized(&weights(f32::NAN))).unwrap();
    eventually(|| member.1.status().refused == 1);
    assert_refused(
        member.1.status().last_error.map_or(Ok(()), Err),
        ErrorKind::NonFinite,
        &["NaN"],
    );
    std::fs::remove_file(bad).unwrap();

    steadygraph::hold(&run.folder, 1).unwrap();
    eventually(|| served(&member.0) == 1.0 && member.1.status().held_step == Some(1));
    steadygraph::release(&run.folder).unwrap();
    run.publish(4, &[&restorer, &member]);
    run.publisher.finish().unwrap();
    eventually(|| member.1.status().finished);
    assert!(member.1.status().age.is_some() && member.1.status().last_error.is_none());
}

#[test]
fn a_late_member_gets_the_newest_at_once_however_seldom_the_restorer_polls() {
    let (mut run, options) =
        (Run::new(), Options::default().poll_interval(Duration::from_secs(3600)));
    let _restorer = join(Model::new(&graph(), options).unwrap(), &run.folder);
    run.publish(2, &[]);
    let unfilled = Model::new(&graph(), Options::default().initial_weights(false)).unwrap();
    assert_eq!(served(&join(unfilled, &run.folder).0), 2.0);
}

#[test]
fn a_new_restorer_makes_no_new_version_and_never_goes_back() {
    let mut run = Run::new();
    let [first, second, third] = [(); 3].map(|()| run.join());
    let newest = run.publish(2, &[&first, &second, &third]);
    drop(first);
    eventually(|| own_banks(&second.0) + own_banks(&third.0) == 1);
    std::fs::remove_file(newest).unwrap();
    let (restorer, last) =
        if own_banks(&second.0) == 1 { (second, third) } else { (third, second) };
    drop(restorer);
    // It restores step 1, which is the newest that is left, and does not take it itself.
    eventually(|| own_banks(&last.0) == 1);
    assert_eq!(served(&run.join().0), 1.0);
    assert_eq!((served(&last.0), last.0.version().sequence()), (2.0, 2));
    run.publish(3, &[&last]);
}

#[test]
fn a_restorer_that_is_held_up_shows_in_every_status() {
    let mut run = Run::new();
    let (restorer, member) = (run.join(), run.join());
    restorer.0.assign(&weights(7.0)).unwrap();
    let mut pinned = restorer.0.session().unwrap();
    pinned.pin();
    restorer.0.assign(&weights(8.0)).unwrap();
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        // One of these waits for the pin, and keeps the restorer from its turn. One that comes just after
        // a switch to a shared bank finds a bank free.
        scope.spawn(|| {
            while !is_done.load(SeqCst) && restorer.0.assign(&weights(9.0)).is_ok() {
                std::thread::yield_now();
            }
        });
        let mut step = 1;
        eventually(|| {
            step += 1;
            run.publish(step, &[]);
            member.1.status().stale_for > Duration::from_secs(1)
        });
        is_done.store(true, SeqCst);
        drop(pinned);
    });
    run.publish(1 << 30, &[&member]);
    eventually(|| member.1.status().stale_for.is_zero());
}

#[test]
fn a_closed_follower_leaves_its_model_on_its_version_and_holds_up_nobody() {
    let mut run = Run::new();
    let restorer = run.join();
    let mut left = Vec::new();
    for step in 2..10 {
        let member = run.join();
        run.publish(step, &[&restorer, &member]);
        left.push(member.0);
    }
    drop(restorer);
    assert!(left.iter().map(served).eq((2..10).map(|step| step as f32)));
    left[0].assign(&weights(77.0)).unwrap();
    assert_eq!((served(&left[0]), served(&left[1])), (77.0, 3.0));
    assert_eq!(left[0].memory().shared_bytes, 0);
}

#[test]
fn a_pin_takes_a_third_bank_and_two_block_restores_and_are_named() {
    let mut run = Run::new();
    let [restorer, one, other] = [(); 3].map(|()| run.join());
    let mut sessions = [&one, &other].map(|member| member.0.session().unwrap());
    sessions[0].pin();
    (2..6).for_each(|step| _ = run.publish(step, &[&restorer, &one, &other]));
    eventually(|| restorer.1.status().stragglers == [std::process::id()]);
    assert_eq!((own_banks(&restorer.0), served_by(&mut sessions[0]).0), (3, 1.0));

    sessions[1].pin();
    run.publish(6, &[&restorer]);
    run.publish(7, &[]);
    eventually(|| other.1.status().last_error.is_some());
    let (blocked, process) =
        (other.1.status().last_error.map_or(Ok(()), Err), std::process::id().to_string());
    assert_refused(blocked, ErrorKind::Busy, &[&process, "unpin"]);
    assert_eq!(sessions.each_mut().map(|session| served_by(session).0), [1.0, 5.0]);
    drop(sessions);
    run.publish(8, &[&restorer, &one, &other]);
    eventually(|| own_banks(&restorer.0) == 2 && restorer.1.status().stragglers.is_empty());
}

#[test]
fn another_layout_binding_location_or_kept_value_never_attaches() {
    let (mut run, elsewhere) = (Run::new(), Run::new());
    let (first, keeping) = (run.join(), || shared().binding(&Binding::new().keep("fc0")));
    let kept_at = |k: f32| {
        let model = model();
        model.assign(&weights(k)).unwrap();
        (model.clone(), model.follow_with_options(&run.folder, keeping()).unwrap())
    };
    let with = |options: Options| join(Model::new(&graph(), options).unwrap(), &run.folder);
    let mut apart = vec![
        with(Options::default().dtype(DType::BF16)),
        elsewhere.join(),
        kept_at(5.0),
        kept_at(6.0),
    ];
    let sets = steadygraph::InstructionSet::available();
    apart.extend(sets[1..].iter().map(|&set| with(Options::default().instruction_set(set))));
    let alike =
        [with(Options::default().threads(1).restore_policy(RestorePolicy::InPlace)), kept_at(6.0)];
    eventually(|| {
        apart.iter().all(|it| own_banks(&it.0) == 1) && alike.iter().all(|it| own_banks(&it.0) == 0)
    });

    run.publish(2, &[&first, &alike[0]]);
    for (member, k) in [(&apart[2], 5.0), (&apart[3], 6.0), (&alike[1], 6.0)] {
        member.1.wait_for(2, PATIENCE);
        let mut wanted = weights(2.0);
        wanted.extend(weights(k).into_iter().filter(|(name, _)| name.starts_with("fc0")));
        assert!(member.0.weights().unwrap() == wanted);
    }
    let (model, only) = (&alike[1].0, Binding::new().only("fc0"));
    assert_refused(
        model.assign_with(&weights(9.0), &only),
        ErrorKind::InvalidArgument,
        &["`fc0.", "close"],
    );
    let beside = model.follow_with_options(&elsewhere.folder, shared().binding(&only));
    assert_refused(beside, ErrorKind::InvalidArgument, &["close"]);
}

#[test]
fn a_restore_by_hand_is_the_models_own_until_the_next_checkpoint() {
    for policy in [RestorePolicy::Swap, RestorePolicy::InPlace] {
        let mut run = Run::new();
        let (restorer, other) = (run.join(), run.join());
        let member = join(
            Model::new(&graph(), Options::default().restore_policy(policy)).unwrap(),
            &run.folder,
        );
        for k in [7.0, 8.0] {
            member.0.assign(&weights(k)).unwrap();
            member.0.trim();
            assert_eq!((served(&member.0), served(&restorer.0)), (k, 1.0));
        }
        drop(restorer);
        assert_eq!((served(&run.join().0), served(&member.0)), (1.0, 8.0));
        run.publish(2, &[&member, &other]);
        assert_eq!(
            (served(&member.0.snapshot().unwrap()), member.0.version().sequence()),
            (2.0, 4)
        );

        let again = member.0.follow_with_options(&run.folder, shared().wait(PATIENCE)).unwrap();
        run.publish(3, &[&(member.0, again), &other]);
    }
}

#[test]
fn a_group_takes_deltas_and_a_new_restorer_needs_no_base() {
    let (folder, graph) = (tempfile::tempdir().unwrap(), deltas::every_kind_of_weight());
    let new_model = || Model::new(&graph, Options::default().dtype(DType::BF16)).unwrap();
    let mut trainer = deltas::SlowTrainer::new(&graph, DType::BF16, 3);
    let mut publisher = Publisher::new(&folder).unwrap().deltas(true);
    let base = publisher.publish(&trainer.step(0.0), 0).unwrap();
    let [first, second] = [(); 2].map(|()| join(new_model(), &folder));
    for step in 1..4 {
        let tensors = trainer.step(0.002);
        assert!(deltas::is_delta(&publisher.publish(&tensors, step).unwrap()));
        second.1.wait_for(step, PATIENCE);
        deltas::assert_holds(&second.0, &new_model(), &tensors);
    }
    std::fs::remove_file(base).unwrap();
    drop(first);
    eventually(|| own_banks(&second.0) == 1);
    deltas::assert_holds(&join(new_model(), &folder).0, &new_model(), &trainer.step(0.0));
}

#[test]
fn a_forked_child_keeps_its_version_and_none_of_the_sockets() {
    if !has_its_own_process() {
        return;
    }
    let mut run = Run::new();
    let [restorer, member] = [(); 2].map(|()| run.join());
    let (mut session, done) = (member.0.session().unwrap(), run.folder.path().join("done"));
    served_by(&mut session);
    let child = fork(|| {
        assert!(traces().1.is_empty());
        eventually(|| done.exists());
        assert_eq!(served_by(&mut session).0, 1.0);
    });
    (2..8).for_each(|step| _ = run.publish(step, &[&restorer, &member]));
    std::fs::write(done, "").unwrap();
    assert_passes(child);
}

#[test]
fn another_user_is_told_nothing_and_is_not_listened_to() {
    use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
    const NOBODY: u32 = 65534;
    // Only root can be another user.
    if !rustix::process::geteuid().is_root() || !has_its_own_process() {
        return;
    }
    let (mut run, open) =
        (Run::new(), || net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap());
    let member = run.join();
    let (seat, request) = (traces().1.remove(0), br#"{"Ask":{"polls":1,"offers":0}}"#);
    let address = SocketAddrUnix::new_abstract_name(seat.as_bytes()).unwrap();
    let is_answered = || {
        let socket = open();
        net::connect(&socket, &address).unwrap();
        net::send(&socket, request, net::SendFlags::NOSIGNAL).ok();
        rustix::io::read(&socket, &mut [0; 4096]).is_ok_and(|length| length > 0)
    };
    // SAFETY: it only changes who the child is.
    let become_nobody = || assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
    assert!(is_answered());
    assert_passes(fork(|| {
        become_nobody();
        assert!(!is_answered());
    }));

    drop(member);
    let (ready, says_ready) = std::io::pipe().unwrap();
    let stranger = fork(|| {
        become_nobody();
        let listener = open();
        net::bind(&listener, &address).and_then(|()| net::listen(&listener, 8)).unwrap();
        rustix::io::write(&says_ready, b"!").unwrap();
        let (visitor, mut heard) = (net::accept(&listener).unwrap(), [0; 4096]);
        assert_eq!(rustix::io::read(&visitor, &mut heard), Ok(0));
    });
    rustix::io::read(&ready, &mut [0]).unwrap();
    let member = run.join();
    run.publish(2, &[&member]);
    assert_passes(stranger);
}
