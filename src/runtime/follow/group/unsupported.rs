//! Shared banks rest on Linux's abstract sockets and sealed memory files.

use super::Polling;
use super::poller::PollSettings;
use super::status::StatusBoard;
use crate::error::{Error, Result, error};
use crate::runtime::Model;

fn refusal() -> Error {
    error!(Unsupported, "weights can be shared only on Linux; follow without `shared`")
}

pub(super) fn check_shareable(_: &Model) -> Result<()> {
    Err(refusal())
}

pub(super) fn join(_: &Model, _: &StatusBoard, _: PollSettings) -> Result<Box<dyn Polling>> {
    Err(refusal())
}
