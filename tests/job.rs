//! Jobs whose workers fail or hang, and whose evaluations never end.
#![cfg(feature = "rollout")]

mod common;

use common::*;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use steadygraph::rollout::{CartPole, Dqn, DqnSettings, Env, Goal, Job, Step};
use steadygraph::{DType, ErrorKind, GraphBuilder, Options, Result, Tensor, shape};

/// A worker is the program started again, so a test with workers needs a process to itself.
fn alone(test: impl FnOnce(&Path)) {
    const FOLDER: &str = "STEADYGRAPH_TEST_FOLDER";
    if let Some(folder) = std::env::var_os(FOLDER) {
        return test(folder.as_ref());
    }
    let (folder, thread) = (tempfile::tempdir().unwrap(), std::thread::current());
    let mut command = std::process::Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", thread.name().unwrap()]).env(FOLDER, folder.path());
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
}

/// It always takes this action, and its rounds are one step long.
fn agent<E: Env<Action = i64>>(env: &E, action: usize) -> Result<Dqn> {
    let mut g = GraphBuilder::new();
    let obs = g.input("obs", DType::F32, shape!["batch", 4])?;
    let scores = [0, 1, 2].map(|choice| f32::from(choice == action));
    let scores = g.variable("scores", Tensor::new(&scores, &[3])?)?;
    let scores = g.broadcast(scores, shape!["batch", 3])?;
    g.entry("main", &[obs], &[("scores", scores)])?;
    let mut settings = DqnSettings::default();
    (settings.warmup, settings.transitions, settings.steps) = (1, 1, 1);
    settings.epsilon = [0.0; 2];
    Dqn::new(env, &g.seal()?, settings, Options::default().threads(1))
}

/// Its episodes never end, and each step calls this.
#[derive(Clone)]
struct Endless(fn());

impl Env for Endless {
    type Observation = f32;
    type Action = i64;

    fn observation_shape(&self) -> &[usize] {
        &[4]
    }

    fn reset(&mut self, _: u64, _: &mut [f32]) -> Result<()> {
        Ok(())
    }

    fn step(&mut self, _: &[i64], _: &mut [f32]) -> Result<Step> {
        self.0();
        Ok(Step::default())
    }
}

const FINE: Endless = Endless(|| ());
const STUCK: Endless = Endless(|| std::thread::sleep(PATIENCE));

#[test]
fn workers_report_their_restores_and_only_the_first_job_may_have_any() {
    alone(|folder| {
        let run = |name, workers| {
            let job = Job::new(folder.join(name), || FINE).workers(workers).envs(3);
            job.max_steps(5).run(|| agent(&FINE, 0), |_| ())
        };
        let end = run("first", 2).unwrap();
        assert_eq!((end.restores, end.transitions), (10, 20));
        assert_refused(run("second", 1), ErrorKind::Unsupported, &["first job", "workers(0)"]);
        assert_eq!(run("second", 0).unwrap().restores, 5);
    });
}

#[test]
fn a_job_is_refused_if_another_saves_while_it_starts() {
    let folder = tempfile::tempdir().unwrap();
    let job = || Job::new(&folder, || FINE).workers(0).max_steps(2);
    let slow_agent = || job().run(|| agent(&FINE, 0), |_| ()).and_then(|_| agent(&FINE, 0));
    assert_refused(job().run(slow_agent, |_| ()), ErrorKind::Busy, &["has just saved"]);
    assert_eq!(job().run(|| agent(&FINE, 0), |_| ()).unwrap().resumed_from, Some(2));
}

#[test]
fn a_workers_error_reaches_the_caller() {
    alone(|folder| {
        let outcome =
            Job::new(folder, CartPole::default).run(|| agent(&CartPole::default(), 2), |_| ());
        let own = CartPole::default().step(&[2], &mut [0.0; 4]).unwrap_err();
        assert_refused(outcome, own.kind(), &["8 times", &own.to_string()]);
    });
}

#[test]
fn so_does_the_way_that_it_ended() {
    alone(|folder| {
        let job = Job::new(folder, || Endless(|| std::process::exit(7)));
        assert_refused(job.run(|| agent(&FINE, 0), |_| ()), ErrorKind::Io, &["status: 7"]);
    });
}

#[test]
fn a_silent_worker_is_named_and_then_replaced() {
    alone(|folder| {
        let (stop, mut named) = (Arc::new(AtomicBool::new(false)), None);
        let job = Job::new(folder, || STUCK).patience(Duration::from_secs(3));
        let watch = |progress: &steadygraph::rollout::Progress| {
            named = named.or(progress.waiting_for);
            stop.store(progress.replaced > 0, Relaxed);
        };
        let end = job.stop_on(Arc::clone(&stop)).run(|| agent(&FINE, 0), watch).unwrap();
        assert!(end.note.unwrap().contains(&format!("worker {}: it was silent", named.unwrap())));
    });
}

#[test]
fn a_silent_worker_does_not_hold_up_the_time_limit() {
    alone(|folder| {
        let job = Job::new(folder, || STUCK).max_time(Duration::from_millis(300));
        assert_eq!(job.run(|| agent(&FINE, 0), |_| ()).unwrap().transitions, 0);
    });
}

#[test]
fn an_endless_evaluation_yields_to_the_flag_and_to_the_time_limit() {
    for (stops, max_time) in [(true, Duration::MAX), (false, Duration::ZERO)] {
        let (folder, stop) = (tempfile::tempdir().unwrap(), Arc::new(AtomicBool::new(false)));
        let goal = Goal::new(vec![FINE], 0.0);
        let job = Job::new(&folder, || FINE).workers(0).goal(goal).max_time(max_time);
        let job = job.stop_on(Arc::clone(&stop));
        let end = job.run(|| agent(&FINE, 0), |_| stop.store(stops, Relaxed)).unwrap();
        assert!(end.evaluation_return.is_none() && !end.solved);
        assert_eq!(folder.path().join(".finished").exists(), !stops);
    }
}

#[test]
fn damaged_files_that_are_named_ahead_stop_no_round_and_no_evaluation() {
    let folder = tempfile::tempdir().unwrap();
    let litter = || {
        let mut published = files_in(folder.path()).into_iter().filter_map(|path| {
            Some(path.file_name()?.to_str()?.split_once("-step")?.0.to_string())
        });
        let generation = published.next_back().unwrap();
        for step in 1_000_000..1_000_004 {
            let stray = folder.path().join(format!("{generation}-step{step}.safetensors"));
            std::fs::write(stray, "damaged").unwrap();
        }
    };
    let (stop, mut littered_at) = (Arc::new(AtomicBool::new(false)), None);
    let job = Job::new(&folder, CartPole::default).workers(0).stop_on(Arc::clone(&stop));
    let watch = |progress: &steadygraph::rollout::Progress| match littered_at {
        None => {
            litter();
            littered_at = Some(progress.step);
        }
        Some(step) => stop.store(progress.step > step + 3, Relaxed),
    };
    let job = job.goal(Goal::new(vec![CartPole::default()], 1000.0));
    let end = job.run(|| agent(&CartPole::default(), 0), watch).unwrap();
    assert!(end.step > littered_at.unwrap() + 3 && end.evaluation_return.is_some());
}
