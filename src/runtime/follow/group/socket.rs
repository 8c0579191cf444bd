//! Sockets between the processes of one user, which carry JSON and descriptors, and never block.
//!
//! Their names are abstract, so a name is free again as soon as its process has gone.

use crate::fork::descriptor::Descriptor;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd};
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use serde::{Serialize, de::DeserializeOwned};
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

pub(super) const MOST_MESSAGE_BYTES: usize = 32 << 10;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn open(name: &str) -> Result<(Descriptor, SocketAddrUnix)> {
    let open = || net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None);
    Ok((Descriptor::open(open)?, SocketAddrUnix::new_abstract_name(name.as_bytes())?))
}

pub(super) struct Listener(pub(super) Descriptor);

impl Listener {
    /// Of all who try for a name, one gets it.
    pub(super) fn bind(name: &str) -> Result<Self> {
        let (socket, address) = open(name)?;
        net::bind(&socket, &address)?;
        net::listen(&socket, libc::SOMAXCONN).map(|()| Self(socket))
    }

    pub(super) fn accept(&self) -> Result<Connection> {
        Connection::new(Descriptor::open(|| net::accept_with(&self.0, FLAGS))?)
    }
}

pub(super) struct Connection {
    pub(super) socket: Descriptor,
    /// The id of the process at the other end. It is 0 for one in another PID namespace.
    pub(super) process: u32,
}

impl Connection {
    pub(super) fn to(name: &str) -> Result<Self> {
        let (socket, address) = open(name)?;
        net::connect(&socket, &address).and_then(|()| Self::new(socket))
    }

    /// Any user may use an abstract name, so both ends check the other before a byte passes.
    fn new(socket: Descriptor) -> Result<Self> {
        let peer = socket.peer().filter(|peer| peer.uid == rustix::process::geteuid().as_raw());
        peer.map(|peer| Self { socket, process: peer.pid as u32 }).ok_or(Errno::ACCESS)
    }

    /// Takes up to two descriptors.
    pub(super) fn send(
        &self,
        message: &impl Serialize,
        descriptors: &[BorrowedFd<'_>],
    ) -> Result<()> {
        let json = serde_json::to_vec(message).map_err(|_| Errno::INVAL)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(descriptors));
        }
        net::sendmsg(&self.socket, &[IoSlice::new(&json)], &mut control, SendFlags::NOSIGNAL)
            .map(drop)
    }

    /// Gives the next message, if one has come. After an error the connection is of no more use.
    pub(super) fn receive<T: DeserializeOwned>(&self) -> Result<Option<(T, Vec<OwnedFd>)>> {
        let mut bytes = [0; MOST_MESSAGE_BYTES];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let buffers = &mut [IoSliceMut::new(&mut bytes)];
        let length =
            match net::recvmsg(&self.socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
                Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
                received => received?.bytes,
            };
        let mut descriptors = Vec::new();
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = part {
                descriptors.extend(rights);
            }
        }
        // The end of the connection is an empty message, which is no JSON either.
        let message = serde_json::from_slice(&bytes[..length]).map_err(|_| Errno::PIPE)?;
        Ok(Some((message, descriptors)))
    }
}

/// Lets another thread end a [`wait`](Self::wait).
pub(super) struct Waker(Descriptor);

impl Waker {
    pub(super) fn new() -> Result<Self> {
        Descriptor::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)).map(Self)
    }

    pub(super) fn wake(&self) {
        rustix::io::write(&self.0, &1u64.to_ne_bytes()).ok();
    }

    /// Waits until it is woken, a socket has something to read, or the time is up. Says which have.
    pub(super) fn wait<'a>(
        &'a self,
        sockets: impl Iterator<Item = &'a Descriptor>,
        timeout: Duration,
    ) -> Vec<bool> {
        let all = sockets.chain([&self.0]);
        let mut all =
            Vec::from_iter(all.map(|it| PollFd::from_borrowed_fd(it.as_fd(), PollFlags::IN)));
        rustix::event::poll(&mut all, timeout.try_into().ok().as_ref()).ok();
        let mut is_ready = Vec::from_iter(all.iter().map(|one| !one.revents().is_empty()));
        if is_ready.pop() == Some(true) {
            rustix::io::read(&self.0, &mut [0; size_of::<u64>()]).ok();
        }
        is_ready
    }
}
