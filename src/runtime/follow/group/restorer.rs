//! The part of a group that polls the location and restores into shared banks.

use super::message::{Description, Status};
use super::server::{Desk, DeskState, serve};
use super::socket::{Listener, Waker};
use crate::checkpoint::adapter::is_adapter;
use crate::checkpoint::{Binding, FilesRead, FoundFile, Variables};
use crate::error::{Error, ErrorKind, Result, error};
use crate::fork::ForkGuard;
use crate::fork::descriptor::Descriptor;
use crate::interrupt::{Interrupt, gives_up_on_pin};
use crate::memory::{BankId, Standby};
use crate::runtime::engine::Engine;
use crate::runtime::follow::poller::{PollSettings, Poller};
use crate::runtime::follow::{Polling, RestoreTarget, ServedWeights, poll_without_panic};
use crate::runtime::weights::Bank;
use crate::runtime::{Model, RestoreReport};
use crate::sync::lock;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// Members get this long to finish their runs on a replaced bank, before memory is spent on another.
const GRACE: Duration = Duration::from_millis(250);
/// A restore that is blocked gives up after this long, so that the status can say why.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// An extra bank stays for this long after it was last needed.
const KEEP_EXTRA: Duration = Duration::from_secs(1);

/// Only the restoring thread locks it, and no fork comes while it does.
pub(super) type OwnBanks = Arc<Mutex<Vec<OwnBank>>>;

pub(super) struct OwnBank {
    id: BankId,
    bank: Bank,
    memory: Arc<Descriptor>,
}

/// Dropping it ends its threads. Its banks are then never written again.
pub(super) struct Restorer {
    banks: Arc<SharedBanks>,
    is_cancelled: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

struct SharedBanks {
    id: u64,
    model: Model,
    desk: Desk,
    own: OwnBanks,
    /// When a restore last found the bank before the current one still on loan.
    extra_needed_at: Mutex<Instant>,
}

impl Restorer {
    /// With `polls_here`, the first poll is made on this thread, which may be holding up forks.
    pub(super) fn start(
        listener: Listener,
        (model, own): (&Model, &OwnBanks),
        settings: &PollSettings,
        polls_here: bool,
    ) -> io::Result<Self> {
        let desk =
            Desk { state: Mutex::default(), changed: Default::default(), waker: Waker::new()? };
        let (model, own, extra_needed_at) =
            (model.clone(), Arc::clone(own), Mutex::new(Instant::now()));
        let banks =
            Arc::new(SharedBanks { id: crate::seed::entropy(), model, desk, own, extra_needed_at });
        let mut poller = Poller::new(banks.clone(), settings.clone());
        let mut restorer = Self { banks, is_cancelled: Arc::default(), threads: Vec::new() };
        restorer.spawn("steadygraph-lend", move |banks| serve(&listener, &banks.desk))?;
        match polls_here {
            true => restorer.banks.poll(&mut poller),
            false => lock(&restorer.banks.desk.state).is_poll_wanted = true,
        }
        let cancelled = Some(Arc::clone(&restorer.is_cancelled));
        let interrupt = Interrupt { cancelled, is_repeated: true, ..Interrupt::default() };
        restorer.spawn("steadygraph-fill", move |banks| {
            while banks.wait_for_next_poll(poller.next_delay()) {
                match ForkGuard::try_take() {
                    Some(_guard) => interrupt.clone().during(|| banks.poll(&mut poller)).0,
                    None => thread::sleep(Duration::from_millis(1)),
                }
            }
        })?;
        Ok(restorer)
    }

    /// Whether it lacks the memory for a restore, which another process may have.
    pub(super) fn should_step_down(&self) -> bool {
        let state = lock(&self.banks.desk.state);
        let is_short = |cause: Error| cause.kind() == ErrorKind::OutOfMemory;
        state.has_successor && state.status.last_error().is_some_and(is_short)
    }

    fn spawn(
        &mut self,
        name: &str,
        work: impl FnOnce(&SharedBanks) + Send + 'static,
    ) -> io::Result<()> {
        let banks = Arc::clone(&self.banks);
        self.threads.push(thread::Builder::new().name(name.into()).spawn(move || work(&banks))?);
        Ok(())
    }
}

impl Drop for Restorer {
    fn drop(&mut self) {
        let desk = &self.banks.desk;
        self.is_cancelled.store(true, Relaxed);
        lock(&desk.state).is_closed = true;
        desk.changed.notify_all();
        desk.waker.wake();
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        lock(&self.banks.own).clear();
    }
}

impl SharedBanks {
    fn wait(
        &self,
        timeout: Duration,
        until: impl Fn(&mut DeskState) -> bool,
    ) -> MutexGuard<'_, DeskState> {
        let is_waiting = |state: &mut DeskState| !state.is_closed && !until(state);
        let waited =
            self.desk.changed.wait_timeout_while(lock(&self.desk.state), timeout, is_waiting);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Says whether there is to be one.
    fn wait_for_next_poll(&self, delay: Duration) -> bool {
        !self.wait(delay, |state| state.is_poll_wanted).is_closed
    }

    fn poll(&self, poller: &mut Poller) {
        let mut state = lock(&self.desk.state);
        (state.polls_started, state.is_poll_wanted) = (state.polls_started + 1, false);
        state.polling_since = Some(Instant::now());
        drop(state);
        let former = poller.progress.result.clone();
        let status = Status::new(&poll_without_panic(|| poller.poll(), || former));
        poller.progress.unreported = None;
        let mut state = lock(&self.desk.state);
        if lock(&self.extra_needed_at).elapsed() >= KEEP_EXTRA {
            state.loans.drop_surplus();
        }
        (state.status, state.reported_restores) = (status, state.restores);
        (state.polls_finished, state.polling_since) = (state.polls_started, None);
        self.free_forgotten(state);
    }

    /// Frees the banks that the loans no longer list, and lets the server tell of all that is new.
    fn free_forgotten(&self, state: MutexGuard<'_, DeskState>) {
        let listed = Vec::from_iter(state.loans.ids());
        drop(state);
        self.desk.waker.wake();
        lock(&self.own).retain(|own| listed.contains(&own.id));
    }

    /// Gives the bank that the next version goes into, unless that has to be a new one.
    fn wait_for_standby(&self) -> Result<Option<BankId>> {
        const NAP: Duration = Duration::from_millis(10);
        let started = Instant::now();
        loop {
            let is_ready = |state: &mut DeskState| match state.loans.standby() {
                Standby::Free(_) | Standby::Missing => true,
                Standby::Extra => state.loans.since_switch() >= GRACE,
                Standby::Blocked => false,
            };
            let mut state = self.wait(NAP, is_ready);
            let (is_ready, processes) =
                (is_ready(&mut state), state.loans.stragglers(Duration::ZERO));
            if !processes.is_empty() {
                *lock(&self.extra_needed_at) = Instant::now();
            }
            if is_ready {
                let standby = state.loans.standby();
                self.free_forgotten(state);
                return Ok(if let Standby::Free(id) = standby { Some(id) } else { None });
            }
            if state.is_closed
                || started.elapsed() >= LONGEST_WAIT
                || gives_up_on_pin(started.elapsed())
            {
                let processes = Vec::from_iter(processes.iter().map(u32::to_string)).join(" and ");
                return Err(error!(
                    Busy,
                    "all shared banks are still held, by the processes {processes}; continue those \
                     that are stopped, unpin their sessions, and let their `on_restore` return"
                ));
            }
        }
    }

    fn add_bank(&self, own: &mut Vec<OwnBank>, engine: &Arc<Engine>) -> Result<BankId> {
        let (bank, memory) = Bank::shared(engine, &self.model.0.owner)?;
        let id = crate::seed::entropy();
        own.push(OwnBank { id, bank, memory: Arc::new(Descriptor::adopt(memory)) });
        lock(&self.desk.state).loans.add(id);
        Ok(id)
    }
}

impl RestoreTarget for SharedBanks {
    fn variables(&self) -> &Variables {
        &self.model.0.engine.variables
    }

    fn served(&self) -> ServedWeights {
        self.model.served()
    }

    fn restore(
        &self,
        found: FoundFile<'_>,
        binding: &Binding,
    ) -> Result<(RestoreReport, FilesRead)> {
        let has_adapter = is_adapter(&found.path, self.variables());
        let engine = self.model.0.engine_for(has_adapter)?;
        let mut free = self.wait_for_standby()?;
        // A shared bank keeps its size, so a new one takes the place of one with another layout.
        let fits =
            |id| lock(&self.own).iter().any(|own| own.id == id && own.bank.has_layout_of(&engine));
        if let Some(id) = free.take_if(|id| !fits(*id)) {
            let mut state = lock(&self.desk.state);
            state.loans.forget(id);
            self.free_forgotten(state);
        }
        let (mut own, current) = (lock(&self.own), lock(&self.desk.state).loans.current());
        let id = free.map_or_else(|| self.add_bank(&mut own, &engine), Ok)?;
        let (standby, others): (Vec<_>, Vec<_>) = own.iter_mut().partition(|own| own.id == id);
        let standby = standby.into_iter().next().expect("the loans list only our banks");
        let current = others.iter().find(|own| Some(own.id) == current).map(|own| &own.bank);
        let (started, path) = (Instant::now(), found.path.clone());
        let (report, files_read) =
            self.model.fill_shared((&mut standby.bank, current), found, binding)?;

        let base = lock(&self.model.0.base).as_ref().map(|base| base.identity);
        let digest = BuildHasherDefault::<DefaultHasher>::default();
        let description = Description {
            checkpoint: digest.hash_one((&path, &files_read.files)),
            path: digest.hash_one(&path),
            restorer: self.id,
            stamp: report.version().stamp(),
            written: files_read.written(),
            restore_time: started.elapsed(),
            lineages: standby.bank.lineages.clone(),
            bound: report.bound_tensors().into(),
            adapter_base: base.filter(|_| has_adapter),
        };
        let description =
            description.to_file().map_err(|cause| Error::io("share", &path, &cause))?;
        let offer = (Arc::clone(&standby.memory), Descriptor::adopt(description));
        let mut state = lock(&self.desk.state);
        state.loans.make_current(id);
        (state.offer, state.restores) = (Some(offer), state.restores + 1);
        Ok((report, files_read))
    }
}
