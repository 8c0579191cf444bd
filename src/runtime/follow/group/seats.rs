//! Finding a group's restorer, and replacing it.
//!
//! A restorer listens at one of a few numbered names, its *seat*. Each member follows the lowest seat
//! that answers. If none does, it takes the lowest that is free, which the kernel grants to only one.
//! A stopped restorer keeps its seat, and gets its members back when it is continued.

use super::message::{Answer, Request, Wishes};
use super::socket::{Connection, Listener, Waker};
use super::{HEARTBEAT, LONGEST_SILENCE};
use crate::fork::descriptor;
use crate::memory::BankId;
use rustix::io::Errno;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

/// Nobody else knows the last seat's name, so a process is served even if strangers take all others.
const SEATS: usize = 9;

pub(super) struct Seats {
    names: [String; SEATS],
    links: [Option<Link>; SEATS],
    followed: Option<usize>,
    last_scan: Option<Instant>,
}

/// A member's connection to one restorer.
pub(super) struct Link {
    connection: Connection,
    pub(super) wishes: Wishes,
    /// What it has asked, if it is owed an answer.
    asked: Option<Wishes>,
    /// It adds up only while this process waits, so being stopped itself makes no restorer seem silent.
    silence: Duration,
    pub(super) answer: Option<Answer>,
    /// The latest offer, until the member takes it: the bank, and the descriptors that came with it.
    pub(super) offer: Option<(BankId, Vec<OwnedFd>)>,
    /// Each bank on loan, with the number of forks before that.
    loans: Vec<(BankId, u64)>,
    /// Until it has met this wish for a poll, it knows only what was there before it was stopped.
    first_fresh_poll: u64,
}

impl Link {
    fn new(connection: Connection, polls: u64) -> Self {
        let (asked, silence, answer, offer, loans, first_fresh_poll) = Default::default();
        let wishes = Wishes { polls, offers: 0 };
        Self { connection, wishes, asked, silence, answer, offer, loans, first_fresh_poll }
    }

    pub(super) fn process(&self) -> u32 {
        self.connection.process
    }

    /// Whether the last answer meets all wishes.
    pub(super) fn is_current(&self) -> bool {
        self.answer.as_ref().is_some_and(|answer| answer.met == Some(self.wishes))
    }

    fn is_silent(&self) -> bool {
        self.silence >= LONGEST_SILENCE
    }

    fn add_silence(&mut self, time: Duration) {
        let was_silent = self.is_silent();
        self.silence += time;
        if self.is_silent() && !was_silent {
            self.wishes = Wishes { polls: self.wishes.polls + 1, offers: self.wishes.offers + 1 };
            self.first_fresh_poll = self.wishes.polls;
        }
    }

    /// Says whether the restorer is still there.
    fn listen(&mut self) -> bool {
        loop {
            match self.connection.receive::<Answer>() {
                Ok(Some((mut answer, files))) => {
                    answer.met.take_if(|met| met.polls < self.first_fresh_poll);
                    if let Some(bank) = answer.offer {
                        self.loans.push((bank, descriptor::forks()));
                        self.offer = answer.met.map(|_| (bank, files));
                    }
                    (self.answer, self.asked, self.silence) = (Some(answer), None, Duration::ZERO);
                }
                Ok(None) => return true,
                Err(_) => return false,
            }
        }
    }
}

impl Seats {
    pub(super) fn new(group: &str) -> Self {
        let mut names = std::array::from_fn(|seat| format!("{group}-{seat}"));
        names[SEATS - 1] = format!("{group}-{:x}", crate::seed::entropy());
        Self { names, links: Default::default(), followed: None, last_scan: None }
    }

    pub(super) fn followed(&mut self) -> Option<(usize, &mut Link)> {
        self.followed.and_then(|seat| Some((seat, self.links[seat].as_mut()?)))
    }

    pub(super) fn links(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.iter_mut().flatten()
    }

    /// Takes the answers that have come, and decides whom to follow.
    pub(super) fn listen(&mut self) {
        self.links.iter_mut().for_each(|link| drop(link.take_if(|link| !link.listen())));
        let answers = |link: &Link| link.answer.is_some() && !link.is_silent();
        let lowest = self.links.iter().position(|link| link.as_ref().is_some_and(answers));
        self.followed = lowest;
        if let Some(seat) = lowest {
            self.links[seat + 1..].fill_with(|| None);
        }
    }

    /// Connects to the restorers that might be followed. Says whether there is none, nor hope of one.
    pub(super) fn scan(&mut self) -> bool {
        let is_vacant = |seats: &mut Self| seats.links().all(|link| link.is_silent());
        let is_due = self.last_scan.is_none_or(|at| at.elapsed() >= LONGEST_SILENCE);
        if is_vacant(self) || is_due {
            self.last_scan = Some(Instant::now());
            (0..self.followed.unwrap_or(SEATS)).for_each(|seat| self.connect(seat, 1));
        }
        is_vacant(self)
    }

    fn connect(&mut self, seat: usize, polls: u64) {
        if self.links[seat].is_none() {
            self.links[seat] =
                Connection::to(&self.names[seat]).ok().map(|it| Link::new(it, polls));
        }
    }

    /// Takes the lowest free seat, unless another process has just done so.
    pub(super) fn take(&mut self) -> Result<Option<(usize, Listener)>, Errno> {
        for seat in 0..SEATS {
            match Listener::bind(&self.names[seat]) {
                Ok(listener) => {
                    // The restorer's first poll is still to come, so there is no need to wish for one.
                    self.links[seat] = Some(Link::new(Connection::to(&self.names[seat])?, 0));
                    return Ok(Some((seat, listener)));
                }
                Err(Errno::ADDRINUSE) => self.connect(seat, 1),
                Err(cause) => return Err(cause),
            }
            if self.links[seat].as_ref().is_some_and(|link| !link.is_silent()) {
                return Ok(None);
            }
        }
        Err(Errno::ADDRINUSE)
    }

    /// Ends the loans of the banks that are `unread`, and says whether any but `live` remain.
    pub(super) fn give_back(
        &mut self,
        live: Option<BankId>,
        is_unread: impl Fn(BankId) -> bool,
    ) -> bool {
        let mut remain = false;
        for link in self.links() {
            link.offer = None;
            for (bank, forks) in
                link.loans.extract_if(.., |loan| Some(loan.0) != live && is_unread(loan.0))
            {
                // A child that was forked during the loan reads the bank for as long as it likes.
                let may_be_read = forks != descriptor::forks();
                link.connection.send(&Request::GiveBack { bank, may_be_read }, &[]).ok();
            }
            remain |= link.loans.iter().any(|loan| Some(loan.0) != live);
        }
        remain
    }

    /// Asks each restorer for news, and waits for that or for the waker.
    pub(super) fn ask_and_wait(&mut self, waker: &Waker, timeout: Duration) {
        for link in self.links().filter(|link| link.asked != Some(link.wishes) && !link.is_silent())
        {
            link.asked =
                link.connection.send(&Request::Ask(link.wishes), &[]).ok().map(|()| link.wishes);
        }
        let started = Instant::now();
        waker.wait(self.links.iter().flatten().map(|link| &link.connection.socket), timeout);
        let waited = started.elapsed().min(2 * HEARTBEAT);
        self.links().for_each(|link| link.add_silence(waited));
    }
}
