//! The socket between a trainer and one worker. Both are the same program, so lists travel as they
//! lie in memory, each after its length. A full socket makes the sender wait.
//! Receiving gives `None` after a [`TICK`] of silence, and the next call goes on from there.

use crate::error::{Error, ErrorKind as Kind};
use crate::rollout::{Batch, Env, Exploration};
use crate::tensor::Element;
use bytemuck::{cast_slice, cast_slice_mut};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// The longest that one read waits.
pub(super) const TICK: Duration = Duration::from_millis(100);

/// A worker's error travels with its kind's place in here. Any other arrives as the first.
const KINDS: [Kind; 14] = {
    use Kind::*;
    [
        Io,
        InvalidArgument,
        InvalidGraph,
        InvalidInput,
        Unsupported,
        Incomplete,
        Corrupt,
        Mismatch,
        NonFinite,
        NotRestorable,
        Busy,
        OutOfMemory,
        NotFound,
        Device,
    ]
};

/// What a worker says to an order.
pub(super) enum Answer {
    /// With how often it has restored since it started.
    Batch {
        restores: u64,
    },
    Failure(Error),
}

/// Asks for this many steps of each of a worker's environments.
#[derive(Clone, Copy)]
pub(super) struct Order {
    pub(super) steps: usize,
    pub(super) exploration: Exploration,
}

pub(super) struct Channel {
    socket: UnixStream,
    /// Words, so that every list in them is aligned.
    outgoing: Vec<u64>,
    message: Vec<u64>,
    /// The bytes of the message that have arrived, its length's included.
    arrived: usize,
    /// How far the message has been read.
    position: usize,
}

impl Channel {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_read_timeout(Some(TICK))?;
        Ok(Self { socket, outgoing: Vec::new(), message: Vec::new(), arrived: 0, position: 0 })
    }

    pub(super) fn send_order(&mut self, order: Order) -> io::Result<()> {
        let exploration = match order.exploration {
            Exploration::Greedy => [0.0, 0.0],
            Exploration::Epsilon(chance) => [0.0, chance],
            Exploration::Sample => [1.0, 0.0],
        };
        self.send(&[cast_slice(&[order.steps as i64]), cast_slice::<f32, u8>(&exploration)])
    }

    pub(super) fn receive_order(&mut self) -> io::Result<Option<Order>> {
        if !self.receive()? {
            return Ok(None);
        }
        let ([steps], [samples, chance]): ([i64; 1], [f32; 2]) = (self.array()?, self.array()?);
        let exploration =
            if samples > 0.0 { Exploration::Sample } else { Exploration::Epsilon(chance) };
        Ok(Some(Order { steps: steps as usize, exploration }))
    }

    /// It starts as a batch of no environments would.
    pub(super) fn send_failure(&mut self, cause: &Error) -> io::Result<()> {
        let kind = KINDS.iter().position(|&kind| kind == cause.kind()).unwrap_or(0);
        self.send(&[cast_slice(&[0, kind as i64]), cause.to_string().as_bytes()])
    }

    pub(super) fn send_batch<E: Env>(&mut self, batch: &Batch<E>, restores: u64) -> io::Result<()> {
        self.send(&[
            cast_slice(&[batch.envs as i64, restores.cast_signed()]),
            cast_slice(&batch.observations),
            cast_slice(&batch.actions),
            cast_slice(&batch.log_probs),
            cast_slice(&batch.rewards),
            cast_slice(&batch.next_observations),
            cast_slice(&batch.terminated),
            cast_slice(&batch.truncated),
            cast_slice(&batch.versions),
            cast_slice(&batch.episode_returns),
        ])
    }

    pub(super) fn receive_answer<E: Env>(
        &mut self,
        batch: &mut Batch<E>,
    ) -> io::Result<Option<Answer>> {
        if !self.receive()? {
            return Ok(None);
        }
        let [envs, number]: [i64; 2] = self.array()?;
        if envs == 0 {
            let kind = *KINDS.get(number as usize).ok_or(ErrorKind::InvalidData)?;
            let message = String::from_utf8_lossy(self.next_list()?);
            return Ok(Some(Answer::Failure(Error::new(kind, message))));
        }
        batch.envs = envs as usize;
        self.take(&mut batch.observations)?;
        self.take(&mut batch.actions)?;
        self.take(&mut batch.log_probs)?;
        self.take(&mut batch.rewards)?;
        self.take(&mut batch.next_observations)?;
        self.take(&mut batch.terminated)?;
        self.take(&mut batch.truncated)?;
        self.take(&mut batch.versions)?;
        self.take(&mut batch.episode_returns)?;
        Ok(Some(Answer::Batch { restores: number.cast_unsigned() }))
    }

    fn send(&mut self, lists: &[&[u8]]) -> io::Result<()> {
        let words = &mut self.outgoing;
        words.clear();
        words.push(0);
        for list in lists {
            words.push(list.len() as u64);
            let start = words.len();
            words.resize(start + list.len().div_ceil(8), 0);
            cast_slice_mut(&mut words[start..])[..list.len()].copy_from_slice(list);
        }
        words[0] = words.len() as u64;
        self.socket.write_all(cast_slice(words))
    }

    /// Whether a whole message has arrived. Its first word counts its words.
    fn receive(&mut self) -> io::Result<bool> {
        loop {
            let words = if self.arrived < 8 { 1 } else { (self.message[0] as usize).max(1) };
            self.message.try_reserve(words.saturating_sub(self.message.len()))?;
            self.message.resize(words, 0);
            let rest: &mut [u8] = &mut cast_slice_mut(&mut self.message)[self.arrived..];
            if rest.is_empty() {
                (self.arrived, self.position) = (0, 1);
                return Ok(true);
            }
            match self.socket.read(rest) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.arrived += count,
                Err(cause) => {
                    use ErrorKind::{Interrupted, TimedOut, WouldBlock};
                    let is_waiting = matches!(cause.kind(), WouldBlock | TimedOut | Interrupted);
                    return if is_waiting { Ok(false) } else { Err(cause) };
                }
            }
        }
    }

    fn next_list<T: Element>(&mut self) -> io::Result<&[T]> {
        let (&length, rest) =
            self.message[self.position..].split_first().ok_or(ErrorKind::InvalidData)?;
        let bytes =
            cast_slice::<_, u8>(rest).get(..length as usize).ok_or(ErrorKind::InvalidData)?;
        self.position += 1 + bytes.len().div_ceil(8);
        bytemuck::checked::try_cast_slice(bytes).map_err(|_| ErrorKind::InvalidData.into())
    }

    fn array<T: Element, const N: usize>(&mut self) -> io::Result<[T; N]> {
        self.next_list()?.try_into().map_err(|_| ErrorKind::InvalidData.into())
    }

    fn take<T: Element>(&mut self, list: &mut Vec<T>) -> io::Result<()> {
        list.clear();
        list.extend_from_slice(self.next_list()?);
        Ok(())
    }
}
