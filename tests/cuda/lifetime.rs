//! A whole life on a GPU, lived once for each driver call in it, with that call failing.

use crate::controls::{self, ILLEGAL_ADDRESS, INVALID_VALUE, OUT_OF_MEMORY, levels, rise};
use crate::embedder::{Embedder, GLOBAL, capture_mode, current_context};
use crate::{common::*, harness::*, networks::*};
use std::path::PathBuf;
use steadygraph::RestorePolicy::{InPlace, Swap};
use steadygraph::cuda::{self, MemoryPolicy};
use steadygraph::{Error, ErrorKind, Graph, Model, RestorePolicy, Result, Session, Tensor};
use steadygraph::{TensorView, Trainer, checkpoint};

const STEPS: usize = 3;

/// What every life starts from. Making it does not touch the driver.
struct Script {
    policy: RestorePolicy,
    served: Graph,
    trained: Graph,
    folder: tempfile::TempDir,
}

#[derive(Default)]
struct Life {
    /// Every result, in order.
    seen: Vec<Tensor>,
    errors: Vec<Error>,
}

fn is_damage(cause: &Error) -> bool {
    cause.to_string().contains("written in place")
}

impl Script {
    fn new(policy: RestorePolicy) -> Self {
        let (served, trained) = (accumulator(), autoencoder(&[2, 2]));
        let script = Self { policy, served, trained, folder: tempfile::tempdir().unwrap() };
        checkpoint::write(script.file("weights"), &random_weights(1, &script.served)).unwrap();
        Trainer::new(&script.trained, Default::default())
            .unwrap()
            .save(script.file("start"))
            .unwrap();
        script
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(format!("{name}.safetensors"))
    }
}

impl Life {
    /// What fails is tried once more.
    fn attempt<T>(&mut self, mut action: impl FnMut() -> Result<T>) -> Result<T> {
        action().or_else(|cause| {
            self.errors.push(cause);
            action()
        })
    }

    fn run(&mut self, session: &mut Session) -> Result<()> {
        let output = self.attempt(|| step(session, &[indices(&[4, 1]).view()]))?;
        self.seen.push(output);
        Ok(())
    }

    /// After a failure the old version must serve on or, if it was written over, be refused.
    fn replace(
        &mut self,
        script: &Script,
        model: &Model,
        by: impl Fn() -> Result<()>,
    ) -> Result<()> {
        let (version, old) = (model.version(), self.attempt(|| model.weights())?);
        let Err(cause) = by() else { return Ok(()) };
        self.errors.push(cause);
        assert_eq!(model.version(), version);
        match model.weights() {
            Err(cause) if is_damage(&cause) => assert_eq!(script.policy, InPlace),
            weights => assert!(weights? == old),
        }
        by()
    }

    fn serve(&mut self, script: &Script, resident: &[(String, TensorView<'_>)]) -> Result<()> {
        let model =
            self.attempt(|| Model::new(&script.served, on_gpu().restore_policy(script.policy)))?;
        let session = &mut self.attempt(|| model.session())?;
        // Each of the state's two places is launched, built as a graph and replayed.
        (0..6).try_for_each(|_| self.run(session))?;
        self.replace(script, &model, || model.restore(script.file("weights")).map(drop))?;
        self.run(session)?;
        self.replace(script, &model, || model.assign(resident.to_vec()).map(drop))?;
        self.attempt(|| session.reset_state_of(1))?;
        self.run(session)?;
        let state = self.attempt(|| session.state())?.unwrap().remove(0);
        self.attempt(|| session.set_state(&[state.view()]))?;
        self.attempt(|| session.reserve(&[("batch", 1000)]))?;
        self.run(session)?;
        let snapshot = self.attempt(|| model.snapshot())?;
        let weights = self.attempt(|| snapshot.weights())?;
        self.seen.extend(weights.into_values());
        session.trim();
        model.trim();
        self.run(session)?;
        self.train(script)
    }

    fn train(&mut self, script: &Script) -> Result<()> {
        let options = || on_gpu().restore_policy(script.policy);
        let mut trainer = self.attempt(|| Trainer::new(&script.trained, options()))?;
        self.attempt(|| trainer.resume(script.file("start")))?;
        while let done @ ..STEPS = trainer.steps() as usize {
            match trainer.run("train", &[random(done as u64, &[1, 2]).view()]) {
                Ok(_) => {}
                Err(cause) if is_damage(&cause) => trainer.resume(script.file("start"))?,
                Err(cause) if self.errors.is_empty() => self.errors.push(cause),
                Err(cause) => return Err(cause),
            }
        }
        let weights = self.attempt(|| trainer.weights())?;
        self.seen.extend(weights.into_values());
        Ok(())
    }
}

fn fail_each_call_in_turn(policy: RestorePolicy, code: i32, kind: ErrorKind) {
    let (script, embedder) = (Script::new(policy), Embedder::on(0));
    let resident = embedder.upload_all(&random_weights(2, &script.served));
    let live = || {
        let (mut life, mut outcome) = (Life::default(), Ok(()));
        let counts = rise(["calls", "cuGraphLaunch"], || outcome = life.serve(&script, &resident));
        (outcome.map(|()| life), counts)
    };
    let (baseline, (whole, [calls, replays])) = (levels(), live());
    let (whole, mut reported) = (whole.unwrap(), 0);
    assert!(whole.errors.is_empty() && replays > 0);
    for call in 0..calls {
        controls::fail(None, call, 1, code);
        let (life, counts) = live();
        let function = controls::last_failed();
        let subject = format!("call {call}, to {function}");
        let life = life.unwrap_or_else(|cause| panic!("{subject}: a second try gave {cause}"));
        assert!(life.seen == whole.seen, "{subject}: a wrong result after {:?}", life.errors);
        assert_eq!(levels(), baseline, "{subject}");
        assert!(current_context().is_null() && cuda::memory(0).is_none(), "{subject}");
        assert_eq!(embedder.within(capture_mode), GLOBAL, "{subject}");
        match &life.errors[..] {
            // Either the call was made again, or a run did without its graph.
            [] => assert!(counts[0] > calls || counts[1] < replays, "{subject} was ignored"),
            [cause] => assert_refused(Err::<(), _>(cause.clone()), kind, &[function]),
            errors => panic!("{subject} gave {errors:?}"),
        }
        reported += life.errors.len();
    }
    println!("measured: {policy:?}, code {code}: of {calls} calls, {reported} gave an error");
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn each_call_runs_out_of_memory_with_swaps() {
    if is_alone() {
        fail_each_call_in_turn(Swap, OUT_OF_MEMORY, ErrorKind::OutOfMemory);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn each_call_fails_with_restores_in_place() {
    if is_alone() {
        fail_each_call_in_turn(InPlace, INVALID_VALUE, ErrorKind::Device);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn each_call_runs_out_of_memory_in_place_without_virtual_memory() {
    if is_alone() {
        controls::set(c"virtual_memory", 0);
        fail_each_call_in_turn(InPlace, OUT_OF_MEMORY, ErrorKind::OutOfMemory);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn each_call_fails_with_swaps_in_a_fixed_amount() {
    if is_alone() {
        cuda::set_memory_policy(0, MemoryPolicy::Fixed(6 * MIB)).unwrap();
        fail_each_call_in_turn(Swap, INVALID_VALUE, ErrorKind::Device);
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn losing_the_context_at_any_call_gives_no_panic_hang_or_wrong_result() {
    if !is_alone() {
        return;
    }
    controls::require();
    let script = Script::new(Swap);
    let (whole, calls) = (script.file("whole"), script.file("calls"));
    // A lost context stays lost, so each life is a fork, made before the driver has started.
    let live = |lost_at: Option<usize>| {
        let embedder = std::mem::ManuallyDrop::new(Embedder::on(0));
        let resident = embedder.upload_all(&random_weights(2, &script.served));
        lost_at.inspect(|&call| controls::fail(None, call, i64::MAX, ILLEGAL_ADDRESS));
        let (mut life, mut outcome) = (Life::default(), Ok(()));
        let [made] = rise(["calls"], || outcome = life.serve(&script, &resident));
        let seen = (0..).zip(life.seen).map(|(at, tensor)| (format!("{at}"), tensor));
        (Tensors::from_iter(seen), outcome, made)
    };
    let record = |()| {
        let (seen, outcome, made) = live(None);
        outcome.and(checkpoint::write(&whole, &seen)).unwrap();
        std::fs::write(&calls, made.to_string()).unwrap();
    };
    assert!(passes_in_a_fork((), record).1);
    let (whole, calls) = (read(whole), std::fs::read_to_string(calls).unwrap());
    for call in 0..calls.parse().unwrap() {
        let check = |()| {
            let (seen, outcome, _) = live(Some(call));
            assert!(seen.iter().all(|(at, tensor)| *tensor == whole[at]));
            // Only if it was lost in the last drops is there nobody to tell.
            if seen.len() < whole.len() {
                assert_refused(outcome, ErrorKind::Device, &["only a new process"]);
            }
        };
        assert!(passes_in_a_fork((), check).1, "lost at call {call}");
    }
}
