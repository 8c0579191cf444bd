//! The socket between a trainer and one worker. Both are the same build, so lists are sent as
//! they lie in memory, each after its length. A full socket makes the sender wait. Receiving
//! returns `None` after [`READ_TIMEOUT`], and the next call goes on from there.

use crate::error::Error;
use crate::rollout::{Batch, Exploration};
use crate::tensor::Element;
use bytemuck::{cast_slice, cast_slice_mut};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

pub(super) const READ_TIMEOUT: Duration = Duration::from_millis(100);

pub(super) enum Reply {
    /// The batch has been filled. `restores` counts the worker's restores since it started.
    Batch {
        restores: u64,
    },
    Failure(Error),
}

/// Asks for this many steps of each of a worker's environments.
#[derive(Clone, Copy)]
pub(in crate::rollout) struct RolloutRequest {
    pub(super) steps: usize,
    pub(super) exploration: Exploration,
}

pub(super) struct Channel {
    socket: UnixStream,
    /// Messages are kept as `u64` words, so that every list in them is aligned.
    outgoing: Vec<u64>,
    incoming: Vec<u64>,
    /// How much of the incoming message has arrived, including its length.
    received: usize,
    /// The index of the next word to parse.
    cursor: usize,
}

impl Channel {
    pub(super) fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_read_timeout(Some(READ_TIMEOUT))?;
        Ok(Self { socket, outgoing: Vec::new(), incoming: Vec::new(), received: 0, cursor: 0 })
    }

    /// The other end then finds that no more will come.
    pub(super) fn close(&self) {
        self.socket.shutdown(std::net::Shutdown::Both).ok();
    }

    pub(super) fn send_request(&mut self, request: RolloutRequest) -> io::Result<()> {
        let exploration = match request.exploration {
            Exploration::Greedy => [0.0, 0.0],
            Exploration::Epsilon(epsilon) => [0.0, epsilon],
            Exploration::Sample => [1.0, 0.0],
            Exploration::Uniform => [2.0, 0.0],
        };
        self.send([cast_slice(&[request.steps as i64]), cast_slice::<f32, u8>(&exploration)])
    }

    pub(super) fn receive_request(&mut self) -> io::Result<Option<RolloutRequest>> {
        if !self.receive()? {
            return Ok(None);
        }
        let ([steps], [kind, epsilon]): ([i64; 1], [f32; 2]) =
            (self.read_array()?, self.read_array()?);
        let exploration = match kind {
            0.0 => Exploration::Epsilon(epsilon),
            1.0 => Exploration::Sample,
            _ => Exploration::Uniform,
        };
        Ok(Some(RolloutRequest { steps: steps as usize, exploration }))
    }

    /// A failure is marked by a count of 0 environments.
    pub(super) fn send_failure(&mut self, cause: &Error) -> io::Result<()> {
        let failure = serde_json::to_vec(&(cause.kind(), cause.to_string()))?;
        self.send([cast_slice(&[0i64; 2]), &failure[..]])
    }

    pub(super) fn send_batch(&mut self, batch: &Batch, restores: u64) -> io::Result<()> {
        let counts = [batch.envs as i64, restores.cast_signed()];
        let lists = [
            cast_slice(&counts),
            cast_slice(&batch.log_probs),
            cast_slice(&batch.rewards),
            cast_slice(&batch.terminated),
            cast_slice(&batch.truncated),
            cast_slice(&batch.valid),
            cast_slice(&batch.versions),
            cast_slice(&batch.episode_returns),
            cast_slice(&batch.episode_lengths),
        ];
        self.send(lists.into_iter().chain(batch.columns().map(|it| it.bytes(0..it.rows()))))
    }

    pub(super) fn receive_reply(&mut self, batch: &mut Batch) -> io::Result<Option<Reply>> {
        if !self.receive()? {
            return Ok(None);
        }
        let [envs, restores]: [i64; 2] = self.read_array()?;
        if envs == 0 {
            let (kind, message): (_, String) = serde_json::from_slice(self.read_list()?)?;
            return Ok(Some(Reply::Failure(Error::new(kind, message))));
        }
        batch.envs = envs as usize;
        self.read_into(&mut batch.log_probs)?;
        self.read_into(&mut batch.rewards)?;
        self.read_into(&mut batch.terminated)?;
        self.read_into(&mut batch.truncated)?;
        self.read_into(&mut batch.valid)?;
        self.read_into(&mut batch.versions)?;
        self.read_into(&mut batch.episode_returns)?;
        self.read_into(&mut batch.episode_lengths)?;
        batch
            .columns_mut()
            .try_for_each(|column| self.read_list().map(|it| column.set_bytes(it)))?;
        Ok(Some(Reply::Batch { restores: restores.cast_unsigned() }))
    }

    fn send<'a>(&mut self, lists: impl IntoIterator<Item = &'a [u8]>) -> io::Result<()> {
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

    /// Returns whether a whole message has arrived. Its first word is its length in words.
    fn receive(&mut self) -> io::Result<bool> {
        loop {
            let words = if self.received < 8 { 1 } else { (self.incoming[0] as usize).max(1) };
            self.incoming.try_reserve(words.saturating_sub(self.incoming.len()))?;
            self.incoming.resize(words, 0);
            let rest: &mut [u8] = &mut cast_slice_mut(&mut self.incoming)[self.received..];
            if rest.is_empty() {
                (self.received, self.cursor) = (0, 1);
                return Ok(true);
            }
            match self.socket.read(rest) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(count) => self.received += count,
                Err(cause) => {
                    use ErrorKind::{Interrupted, TimedOut, WouldBlock};
                    let is_waiting = matches!(cause.kind(), WouldBlock | TimedOut | Interrupted);
                    return if is_waiting { Ok(false) } else { Err(cause) };
                }
            }
        }
    }

    fn read_list<T: Element>(&mut self) -> io::Result<&[T]> {
        let (&length, rest) =
            self.incoming[self.cursor..].split_first().ok_or(ErrorKind::InvalidData)?;
        let bytes =
            cast_slice::<_, u8>(rest).get(..length as usize).ok_or(ErrorKind::InvalidData)?;
        self.cursor += 1 + bytes.len().div_ceil(8);
        bytemuck::checked::try_cast_slice(bytes).map_err(|_| ErrorKind::InvalidData.into())
    }

    fn read_array<T: Element, const N: usize>(&mut self) -> io::Result<[T; N]> {
        self.read_list()?.try_into().map_err(|_| ErrorKind::InvalidData.into())
    }

    fn read_into<T: Element>(&mut self, list: &mut Vec<T>) -> io::Result<()> {
        list.clear();
        list.extend_from_slice(self.read_list()?);
        Ok(())
    }
}
