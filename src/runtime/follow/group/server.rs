//! The restorer's thread that answers members. It never waits for anything but them, so its silence
//! means that the process is stopped, and not that a restore is slow.

use super::HEARTBEAT;
use super::message::{Answer, Request, Status, Wishes};
use super::socket::{Connection, Listener, Waker};
use crate::fork::descriptor::Descriptor;
use crate::memory::{Borrower, Loans};
use crate::sync::lock;
use rustix::io::Errno;
use std::os::fd::AsFd;
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

/// A process is named in the status once it has kept a replaced bank for this long.
const STRAGGLING: Duration = Duration::from_secs(1);
const MOST_NAMED: usize = 256;

/// What the restorer's two threads have in common.
pub(super) struct Desk {
    pub(super) state: Mutex<DeskState>,
    /// Tells the restoring thread of a bank that is back, of a wish for a poll, and of the end.
    pub(super) changed: Condvar,
    /// Tells the server of news.
    pub(super) waker: Waker,
}

#[derive(Default)]
pub(super) struct DeskState {
    pub(super) loans: Loans,
    /// The current bank's memory and description.
    pub(super) offer: Option<(Arc<Descriptor>, Descriptor)>,
    pub(super) restores: u64,
    pub(super) status: Status,
    /// The number of restores that `status` accounts for. A member needs the two to agree.
    pub(super) reported_restores: u64,
    pub(super) polls_started: u64,
    pub(super) polls_finished: u64,
    pub(super) polling_since: Option<Instant>,
    /// A member of another process could take over.
    pub(super) has_successor: bool,
    pub(super) is_poll_wanted: bool,
    pub(super) is_closed: bool,
}

/// One member, as the server sees it.
struct Client {
    connection: Connection,
    borrower: Borrower,
    wishes: Wishes,
    /// Its wish for a poll is met once this many have finished.
    awaited_poll: u64,
    /// The number of the restore that it was last offered.
    offered: u64,
    /// When it asked, if it is owed an answer.
    asked_at: Option<Instant>,
    last_answer: Option<Answer>,
}

pub(super) fn serve(listener: &Listener, desk: &Desk) {
    let (mut clients, mut connections) = (Vec::<Client>::new(), 0..);
    let own_process = std::process::id();
    loop {
        let waits = clients.iter().filter_map(|client| client.asked_at);
        let timeout =
            waits.min().map_or(Duration::MAX, |at| HEARTBEAT.saturating_sub(at.elapsed()));
        let sockets = clients.iter().map(|client| &client.connection.socket).chain([&listener.0]);
        let mut is_ready = desk.waker.wait(sockets, timeout).into_iter();
        let mut state = lock(&desk.state);
        if state.is_closed {
            return;
        }
        clients.retain_mut(|client| {
            let stays = (is_ready.next() == Some(false)
                || client.listen(&mut state, &desk.changed))
                && client.answer(&mut state);
            if !stays {
                state.loans.leave(client.borrower);
                desk.changed.notify_all();
            }
            stays
        });
        state.has_successor = clients.iter().any(|it| it.borrower.process != own_process);
        drop(state);
        match (is_ready.next() == Some(true)).then(|| listener.accept()) {
            Some(Ok(connection)) => {
                clients.extend(connections.next().map(|id| Client::new(connection, id)))
            }
            // The connection stays in the queue until a descriptor is free.
            Some(Err(Errno::MFILE | Errno::NFILE)) => std::thread::sleep(HEARTBEAT / 10),
            _ => {}
        }
    }
}

impl Client {
    fn new(connection: Connection, id: u64) -> Self {
        let borrower = Borrower { connection: id, process: connection.process };
        let (wishes, offered, asked_at, last_answer) = Default::default();
        Self { connection, borrower, wishes, awaited_poll: 1, offered, asked_at, last_answer }
    }

    /// Handles the requests that have come, and says whether the member is still there.
    fn listen(&mut self, state: &mut DeskState, changed: &Condvar) -> bool {
        loop {
            match self.connection.receive() {
                Ok(Some((Request::Ask(wishes), _))) => {
                    if wishes.polls > self.wishes.polls {
                        (self.awaited_poll, state.is_poll_wanted) = (state.polls_started + 1, true);
                        changed.notify_all();
                    }
                    if wishes.offers > self.wishes.offers {
                        self.offered = 0;
                    }
                    self.wishes = wishes;
                    self.asked_at.get_or_insert_with(Instant::now);
                }
                Ok(Some((Request::GiveBack { bank, may_be_read }, _))) => {
                    state.loans.give_back(self.borrower, bank, may_be_read);
                    changed.notify_all();
                }
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }

    /// Answers if that is due, and says whether the member is still there.
    fn answer(&mut self, state: &mut DeskState) -> bool {
        let Some(asked_at) = self.asked_at else { return true };
        let is_met =
            state.polls_finished >= self.awaited_poll && state.reported_restores == state.restores;
        let (met, has_offer) =
            (is_met.then_some(self.wishes), is_met && self.offered < state.restores);
        let is_old = |last: &Answer| {
            (last.met, &last.status) == (met, &state.status)
                && state.loans.ids().eq(last.banks.iter().copied())
        };
        if !has_offer
            && asked_at.elapsed() < HEARTBEAT
            && self.last_answer.as_ref().is_some_and(is_old)
        {
            return true;
        }
        let mut stragglers = state.loans.stragglers(STRAGGLING);
        stragglers.truncate(MOST_NAMED);
        let offer = has_offer.then(|| state.loans.lend(self.borrower)).flatten();
        let (status, banks) = (state.status.clone(), state.loans.ids().collect());
        let polling_for = state.polling_since.map(|since| since.elapsed());
        let answer =
            self.last_answer.insert(Answer { met, status, stragglers, polling_for, banks, offer });
        let files = state.offer.iter().filter(|_| has_offer);
        let files =
            Vec::from_iter(files.flat_map(|(memory, about)| [memory.as_fd(), about.as_fd()]));
        (self.asked_at, self.offered) =
            (None, if has_offer { state.restores } else { self.offered });
        self.connection.send(answer, &files).is_ok()
    }
}
