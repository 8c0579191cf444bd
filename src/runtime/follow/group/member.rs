//! A follower that switches its model to the banks that a restorer offers.

use super::message::Description;
use super::restorer::{OwnBanks, Restorer};
use super::seats::{Link, Seats};
use super::socket::Waker;
use super::{HEARTBEAT, name};
use crate::error::{Error, ErrorKind, Result, ensure, error};
use crate::interrupt::check_wait;
use crate::memory::BankId;
use crate::memory::watch_counters::WatchCounters;
use crate::runtime::follow::poller::PollSettings;
use crate::runtime::follow::status::{GroupHandle, StatusBoard};
use crate::runtime::follow::{PollResult, Polling, Progress, RestoreTarget, ServedWeights, Taken};
use crate::runtime::weights::Borrowed;
use crate::runtime::{Model, RestoreReport};
use crate::sync::lock;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

const RETRY: Duration = Duration::from_millis(500);
/// A process that has stepped down as the restorer leaves the seat to others for this long.
const ABSTENTION: Duration = Duration::from_secs(1);

struct Member {
    model: Model,
    settings: PollSettings,
    handle: Arc<Handle>,
    seats: Seats,
    /// This process's restorer, with its seat.
    restorer: Option<(usize, Restorer)>,
    stepped_down_at: Option<Instant>,
    progress: Progress,
    /// The next poll waits until a restorer has looked at the location.
    must_catch_up: bool,
    /// How many of the handle's wishes to catch up have been passed on.
    catch_ups: u64,
    /// The restorer whose refusals were last counted, and how many it had had.
    refused_by: (u32, u64),
    /// Why the last offer could not be taken, or no restorer be started, and when that was.
    failure: Option<(Error, Instant)>,
    /// Since when runs have kept a bank from being given back or unmapped.
    lingering_since: Option<Instant>,
    /// The banks that the restorer listed when the mappings were last tidied.
    kept: Vec<BankId>,
}

struct Handle {
    waker: Waker,
    catch_ups: AtomicU64,
    banks: OwnBanks,
}

impl GroupHandle for Handle {
    fn wake(&self) {
        self.waker.wake();
    }

    fn catch_up(&self) -> u64 {
        let number = self.catch_ups.fetch_add(1, SeqCst) + 1;
        self.wake();
        number
    }

    fn free_inherited(&self) {
        lock(&self.banks).clear();
    }
}

pub(in crate::runtime::follow) fn check_shareable(model: &Model) -> Result<()> {
    model.0.engine.backend.sharing_identity().map(drop)
}

pub(in crate::runtime::follow) fn join(
    model: &Model,
    board: &StatusBoard,
    settings: PollSettings,
) -> Result<Box<dyn Polling>> {
    let group = name::of_group(model, &settings, &board.feeds)?;
    let waker =
        Waker::new().map_err(|cause| Error::io("follow", &settings.location, &cause.into()))?;
    let handle =
        Arc::new(Handle { waker, catch_ups: AtomicU64::new(0), banks: OwnBanks::default() });
    board.group.get_or_init(|| handle.clone());
    Ok(Box::new(Member {
        model: model.clone(),
        settings,
        handle,
        seats: Seats::new(&group),
        restorer: None,
        stepped_down_at: None,
        progress: Progress::default(),
        must_catch_up: true,
        catch_ups: 0,
        refused_by: (0, 0),
        failure: None,
        lingering_since: None,
        kept: Vec::new(),
    }))
}

impl Polling for Member {
    fn poll(&mut self) -> PollResult {
        let started = Instant::now();
        self.handle_news();
        while self.must_catch_up && self.failure.is_none() && !self.is_current() {
            // The restorer may be a thread of this process, which does nothing until the fork is over.
            if check_wait(started.elapsed()).is_err() || crate::fork::waits_for_this_thread() {
                break;
            }
            self.wait_for_news();
            self.handle_news();
        }
        self.must_catch_up = false;
        self.update_result(started);
        self.progress.result.clone()
    }

    fn wait(&mut self, _: &StatusBoard) {
        self.wait_for_news();
    }

    fn start_over(&mut self) {
        (self.progress.last_restored.taken, self.must_catch_up) = (None, true);
        self.seats.links().for_each(|link| link.wishes.offers += 1);
    }

    fn progress(&mut self) -> &mut Progress {
        &mut self.progress
    }
}

impl Member {
    fn is_current(&mut self) -> bool {
        self.seats.followed().is_some_and(|(_, link)| link.is_current())
    }

    fn wait_for_news(&mut self) {
        let soon =
            |since: Instant| (since.elapsed() / 4).clamp(Duration::from_micros(200), HEARTBEAT);
        self.seats.ask_and_wait(&self.handle.waker, self.lingering_since.map_or(HEARTBEAT, soon));
    }

    fn handle_news(&mut self) {
        let catch_ups = self.handle.catch_ups.load(SeqCst);
        if std::mem::replace(&mut self.catch_ups, catch_ups) != catch_ups {
            self.seats.links().for_each(|link| link.wishes.polls += 1);
        }
        self.seats.listen();
        let followed = self.seats.followed().map(|(seat, _)| seat);
        drop(self.restorer.take_if(|(own, _)| followed.is_some_and(|seat| seat < *own)));
        if self.restorer.take_if(|(_, restorer)| restorer.should_step_down()).is_some() {
            self.stepped_down_at = Some(Instant::now());
        }
        let may_restore = self.restorer.is_none()
            && self.stepped_down_at.is_none_or(|at| at.elapsed() >= ABSTENTION);
        if let Some((_, at)) = self.failure.as_mut().filter(|(_, at)| at.elapsed() >= RETRY) {
            *at = Instant::now();
            self.seats.links().for_each(|link| link.wishes.offers += 1);
        }
        let offer = self.seats.followed().and_then(|(_, link)| link.offer.take());
        let outcome = match offer {
            Some((bank, files)) => Some(self.consider(bank, files)),
            None => (self.seats.scan() && may_restore).then(|| self.become_restorer()),
        };
        if let Some(outcome) = outcome {
            self.failure = outcome.err().map(|cause| (cause, Instant::now()));
        }
        self.tidy();
    }

    fn become_restorer(&mut self) -> Result<()> {
        let failed = |cause| Error::io("share the weights of", &self.settings.location, &cause);
        let Some((seat, listener)) = self.seats.take().map_err(|cause| failed(cause.into()))?
        else {
            return Ok(());
        };
        let banks = (&self.model, &self.handle.banks);
        let restorer = Restorer::start(listener, banks, &self.settings, self.must_catch_up);
        self.restorer = Some((seat, restorer.map_err(failed)?));
        Ok(())
    }

    /// Switches to an offered bank, unless that would be a step back.
    fn consider(&mut self, bank: BankId, files: Vec<OwnedFd>) -> Result<()> {
        let unreadable = |cause| Error::io("share the weights of", &self.settings.location, &cause);
        let [memory, description] = <[OwnedFd; 2]>::try_from(files).map_err(|_| {
            error!(Io, "cannot take a shared bank: the process has too many open files")
        })?;
        let Description {
            checkpoint,
            path,
            restorer,
            stamp,
            written,
            restore_time,
            lineages,
            bound,
            adapter_base,
        } = Description::from_file(description).map_err(unreadable)?;
        let Some((_, link)) = self.seats.followed() else { return Ok(()) };
        let taken = self.progress.last_restored.taken;
        let is_new = taken.is_none_or(|taken| taken.checkpoint != checkpoint);
        // A new restorer does not know what was served before, and the newest checkpoint may have gone.
        let is_behind = |taken: Taken| {
            let served = taken.version.stamp();
            let is_older = match stamp.generation.and(served.generation) {
                Some(_) => stamp < served,
                None => written < taken.written && stamp <= served,
            };
            is_older && restorer != taken.restorer && path != taken.path
        };
        let is_held = link.answer.as_ref().is_some_and(|answer| answer.status.held_step.is_some());
        if is_new && !is_held && taken.is_some_and(is_behind) {
            return Ok(());
        }

        let own_base = lock(&self.model.0.base).as_ref().map(|base| base.identity);
        ensure!(
            adapter_base.is_none_or(|base| own_base == Some(base)),
            Mismatch,
            "the workers that share this adapter have different bases; load them all from one folder"
        );

        let engine = self.model.0.engine_for(adapter_base.is_some())?;
        let served =
            ServedWeights { written, restore_time: Some(restore_time), ..ServedWeights::default() };
        let same_as = taken.filter(|_| !is_new).map(|taken| taken.version);
        let borrowed =
            Borrowed { id: bank, memory: memory.as_fd(), lineages, stamp, served, same_as };
        let version = self.model.0.banks.switch(&engine, borrowed)?;
        lock(&self.model.0.base).take_if(|_| adapter_base.is_none());
        let version = same_as.unwrap_or(version);
        self.progress.last_restored.taken =
            Some(Taken { checkpoint, path, restorer, written, version });
        self.lingering_since = Some(Instant::now());
        if is_new {
            WatchCounters::update(|counters| counters.restores += 1);
            let report = RestoreReport::of_model(&engine, version, bound.into());
            self.progress.unreported = Some((report, self.model.served()));
            self.progress.result.restores += 1;
        }
        Ok(())
    }

    /// Gives back and unmaps what the model no longer needs.
    fn tidy(&mut self) {
        let banks = &self.model.0.banks;
        let mut lingers = self.seats.give_back(banks.live_shared(), |bank| banks.is_unread(bank));
        let listed = self.seats.followed().and_then(|(_, link)| link.answer.as_ref());
        let listed = listed.map_or(&self.kept, |answer| &answer.banks);
        if self.lingering_since.is_some() || *listed != self.kept {
            self.kept = listed.clone();
            lingers |= !banks.keep_only(&self.kept);
        }
        self.lingering_since = lingers.then(|| self.lingering_since.unwrap_or_else(Instant::now));
    }

    fn update_result(&mut self, started: Instant) {
        let (result, failure) = (&mut self.progress.result, self.failure.as_ref());
        let link = self.seats.followed().map(|(_, link)| &*link);
        result.restorer = link.map(Link::process);
        let polling_for = link.and_then(|link| link.answer.as_ref()?.polling_for);
        result.restorer_polls_since = polling_for.and_then(|time| started.checked_sub(time));
        if let Some((link, answer)) = link.and_then(|link| Some((link, link.answer.as_ref()?))) {
            result.stragglers.clone_from(&answer.stragglers);
            if answer.met.is_some() {
                let (status, (process, counted)) = (&answer.status, self.refused_by);
                let counted = if process == link.process() { counted } else { 0 };
                result.refused += status.refused.saturating_sub(counted);
                self.refused_by = (link.process(), status.refused);
                result.last_error = status.last_error().map(|cause| relayed(cause, link.process()));
                result.held_step = status.held_step;
                result.finished = status.finished && failure.is_none();
            }
            if link.is_current() {
                result.catch_ups = self.catch_ups;
            }
        }
        if let Some((cause, _)) = failure {
            (result.last_error, result.catch_ups) = (Some(cause.clone()), self.catch_ups);
        }
        result.note_staleness(started);
    }
}

/// Names the restorer in an error that may be its own, such as a lack of memory or descriptors.
fn relayed(cause: Error, restorer: u32) -> Error {
    let may_be_own =
        matches!(cause.kind(), ErrorKind::OutOfMemory | ErrorKind::Io | ErrorKind::Device);
    match may_be_own && restorer != std::process::id() {
        true => cause.context(format_args!("in the restorer, process {restorer}")),
        false => cause,
    }
}

impl Drop for Member {
    /// The model keeps its live bank, which the restorer retires as the connection closes.
    fn drop(&mut self) {
        self.model.0.banks.keep_only(&[]);
    }
}
