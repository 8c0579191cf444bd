//! What members and restorers tell each other. Both are of one release, so none of it is a format.

use super::socket::MOST_MESSAGE_BYTES;
use crate::checkpoint::{BoundTensors, Feed, Stamp, StoredTensor, StoredType};
use crate::error::{Error, ErrorKind};
use crate::memory::BankId;
use crate::runtime::follow::PollResult;
use crate::runtime::weights::Lineage;
use safetensors::Dtype;
use serde::{Deserialize, Serialize};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// It is answered once there is news, or after a heartbeat. So a stopped member gets no more loans.
    Ask(Wishes),
    GiveBack {
        bank: BankId,
        may_be_read: bool,
    },
}

/// Each number rises when the member has that wish anew.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Wishes {
    /// The restorer should look at the location now, and offer nothing until it has.
    pub(super) polls: u64,
    /// It should offer its current bank, even if it has done so before.
    pub(super) offers: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Answer {
    /// The wishes that have been met. Without any, the answer shows only that the restorer is alive.
    pub(super) met: Option<Wishes>,
    pub(super) status: Status,
    pub(super) stragglers: Vec<u32>,
    /// For how long the restorer has been in its present poll, if it is in one.
    pub(super) polling_for: Option<Duration>,
    /// A member may unmap any bank that is not among these.
    pub(super) banks: Vec<BankId>,
    /// This bank is now on loan. Two descriptors come along: its memory and its [`Description`].
    pub(super) offer: Option<BankId>,
}

/// What the restorer's last poll found.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Status {
    pub(super) refused: u64,
    last_error: Option<(ErrorKind, String)>,
    pub(super) finished: bool,
    pub(super) held_step: Option<u64>,
}

impl Status {
    pub(super) fn new(result: &PollResult) -> Self {
        // JSON may take six bytes for a character, and the rest of the answer needs room too.
        let text = |cause: &Error| cause.to_string().chars().take(MOST_MESSAGE_BYTES / 8).collect();
        let last_error = result.last_error.as_ref().map(|cause| (cause.kind(), text(cause)));
        let PollResult { refused, finished, held_step, .. } = *result;
        Self { refused, last_error, finished, held_step }
    }

    pub(super) fn last_error(&self) -> Option<Error> {
        self.last_error.as_ref().map(|(kind, text)| Error::new(*kind, text))
    }
}

/// What a bank holds. It names every tensor, so it travels as a file in memory.
#[derive(Serialize, Deserialize)]
pub(super) struct Description {
    /// A digest of the checkpoint's path and of the state of its files.
    pub(super) checkpoint: u64,
    /// A digest of its path alone.
    pub(super) path: u64,
    /// A random number that tells one restorer from another.
    pub(super) restorer: u64,
    pub(super) stamp: Stamp,
    pub(super) written: Option<SystemTime>,
    pub(super) restore_time: Duration,
    pub(super) lineages: Vec<Option<Lineage>>,
    pub(super) bound: BoundNames,
    /// If the checkpoint is an adapter, the identity of the base that it was merged with.
    pub(super) adapter_base: Option<u64>,
}

/// As much of a [`BoundTensors`] as a report shows.
#[derive(Serialize, Deserialize)]
pub(super) struct BoundNames {
    /// The name, the type, `same_data_as` and `is_alias`.
    tensors: Vec<(String, Option<Dtype>, Option<usize>, bool)>,
    feeds: Vec<Feed>,
    transposed: Vec<usize>,
    branch: String,
    path: Option<OsString>,
}

impl Description {
    pub(super) fn to_file(&self) -> io::Result<OwnedFd> {
        let file =
            rustix::fs::memfd_create("steadygraph-version", rustix::fs::MemfdFlags::CLOEXEC)?;
        let mut file = File::from(file);
        file.write_all(&serde_json::to_vec(self)?).map(|()| file.into())
    }

    pub(super) fn from_file(file: OwnedFd) -> io::Result<Self> {
        // All members have the same position in the file, so they must not use it.
        let file = File::from(file);
        let mut json = vec![0; file.metadata()?.len() as usize];
        file.read_exact_at(&mut json, 0)?;
        Ok(serde_json::from_slice(&json)?)
    }
}

impl From<&BoundTensors> for BoundNames {
    fn from(bound: &BoundTensors) -> Self {
        let tensor = |it: &StoredTensor| {
            (it.name.clone(), it.dtype.in_safetensors(), it.same_data_as, it.is_alias)
        };
        Self {
            tensors: bound.tensors.iter().map(tensor).collect(),
            feeds: bound.feeds.clone(),
            transposed: bound.transposed.clone(),
            branch: bound.branch.clone(),
            path: bound.path.clone().map(Into::into),
        }
    }
}

impl From<BoundNames> for BoundTensors {
    fn from(BoundNames { tensors, feeds, transposed, branch, path }: BoundNames) -> Self {
        let tensor = |(name, dtype, same_data_as, is_alias): (String, Option<Dtype>, _, _)| {
            let dtype = dtype.map_or(StoredType::Opaque(String::new()), StoredType::from);
            StoredTensor {
                same_data_as,
                is_alias,
                ..StoredTensor::new(name, dtype, Default::default())
            }
        };
        let tensors = tensors.into_iter().map(tensor).collect();
        Self { tensors, feeds, transposed, branch, path: path.map(Into::into) }
    }
}
