//! The worker's end of a pool: it restores the newest checkpoint for each request, and collects.

use super::channel::{Channel, RolloutRequest};
use crate::checkpoint::discover::recovery;
use crate::error::{Error, ErrorKind, Result, error};
use crate::rollout::collector::Collector;
use crate::rollout::worker::seeded_session;
use crate::rollout::{Batch, VectorEnv};
use crate::runtime::{FollowOptions, Follower, Model, Options, Session};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

pub(in crate::rollout) const POLICY_FILE: &str = "policy.onnx";
/// The environment variable that makes a process a worker: `index,seed,environments,folder`.
pub(super) const WORKER_VARIABLE: &str = "STEADYGRAPH_WORKER";

/// What a pool tells a worker that it starts.
#[derive(Debug)]
pub struct Assignment {
    pub index: usize,
    pub seed: u64,
    pub envs: usize,
    /// It has the policy's file and the checkpoints.
    pub folder: PathBuf,
}

impl Assignment {
    /// Gives `None` unless a pool has started this process.
    pub fn of_this_process() -> Option<Result<Self>> {
        let text = std::env::var_os(WORKER_VARIABLE)?;
        let mut parts = text.as_bytes().splitn(4, |&byte| byte == b',');
        let mut number = || str::from_utf8(parts.next()?).ok()?.parse::<u64>().ok();
        Some(match ([number(), number(), number()], parts.next()) {
            ([Some(index), Some(seed), Some(envs)], Some(folder)) => Ok(Self {
                index: index as usize,
                seed,
                envs: envs as usize,
                folder: OsStr::from_bytes(folder).into(),
            }),
            _ => Err(error!(InvalidArgument, "{WORKER_VARIABLE} is for a job to set")),
        })
    }

    pub(super) fn encode(&self) -> OsString {
        let mut text = OsString::from(format!("{},{},{},", self.index, self.seed, self.envs));
        text.push(&self.folder);
        text
    }
}

/// Environments, with the policy that they restore.
pub struct RestoringWorker<V> {
    folder: PathBuf,
    model: Model,
    /// A worker that has nobody to share with, or no way to, restores for itself.
    follower: Option<Follower>,
    session: Session,
    collector: Collector<V>,
}

impl<V: VectorEnv> RestoringWorker<V> {
    /// With `has_peers`, it shares its weights with the pool's other workers where it can.
    pub fn new(
        assignment: &Assignment,
        envs: V,
        options: Options,
        has_peers: bool,
    ) -> Result<Self> {
        let Assignment { folder, seed, .. } = assignment;
        let model = load_policy(folder, options)?;
        let mut following = FollowOptions::new().shared(true);
        following.ignores_hold = true;
        let shares = has_peers && model.can_share();
        let follower = shares.then(|| model.follow_with_options(folder, following)).transpose()?;
        let session = seeded_session(&model, *seed)?;
        let mut collector = Collector::new(envs, session.entry(), *seed)?;
        collector.restart()?;
        Ok(Self { folder: folder.clone(), model, follower, session, collector })
    }

    /// Takes the newest checkpoint and collects a batch. Returns the model's count of restores.
    pub(in crate::rollout) fn fill(
        &mut self,
        request: RolloutRequest,
        batch: &mut Batch,
    ) -> Result<u64> {
        // If the group cannot give the newest, a restore of its own gets that or says why not.
        let status = self.follower.as_ref().map(Follower::catch_up);
        if status.is_none_or(|status| status.last_error.is_some()) {
            self.restore_newest()?;
        }
        let RolloutRequest { steps, exploration } = request;
        let version = self.collector.collect(&mut self.session, steps, exploration, batch)?;
        Ok(version.unwrap_or_else(|| self.model.version()).sequence())
    }

    fn restore_newest(&self) -> Result<()> {
        const TRIES: usize = 100;
        let restore = || {
            recovery::resume_newest(&self.folder, |path| {
                Ok(self.model.restore(path)?.version().sequence())
            })?
            .ok_or_else(|| error!(NotFound, "{} has no checkpoint", self.folder.display()))
        };
        // The trainer may delete every listed checkpoint before one is opened.
        let is_final = |outcome: &Result<_>| {
            !outcome.as_ref().is_err_and(|cause| cause.kind() == ErrorKind::NotFound)
        };
        (1..TRIES).map(|_| restore()).find(is_final).unwrap_or_else(restore).map(drop)
    }

    fn serve_requests(mut self, channel: &mut Channel, stop: &AtomicBool) -> Result<()> {
        let mut batch = Batch::new(self.collector.envs.spaces()?);
        while let Ok(request) = channel.receive_request()
            && !stop.load(Relaxed)
        {
            let Some(request) = request else { continue };
            let restores = self.fill(request, &mut batch)?;
            if channel.send_batch(&batch, restores).is_err() {
                break;
            }
        }
        Ok(())
    }
}

/// Serves requests until the trainer has gone. A failure goes to the trainer, as `describe` words it,
/// and is returned only if it cannot be sent.
pub fn serve<V: VectorEnv>(
    make_worker: impl FnOnce() -> Result<RestoringWorker<V>>,
    stop: &AtomicBool,
    describe: impl FnOnce(Error) -> Error,
) -> Result<()> {
    let socket = io::stdin().as_fd().try_clone_to_owned().map(UnixStream::from);
    let channel = socket.and_then(Channel::new);
    let mut channel =
        channel.map_err(|cause| Error::io("listen on", Path::new("standard input"), &cause))?;
    make_worker()
        .and_then(|worker| worker.serve_requests(&mut channel, stop))
        .map_err(describe)
        .or_else(|cause| channel.send_failure(&cause).map_err(|_| cause))
}

/// The model gets one thread, which leaves the cores to the trainer and the other workers.
pub(in crate::rollout) fn load_policy(folder: &Path, options: Options) -> Result<Model> {
    // Workers ask for each poll that matters.
    let options = options.threads(1).poll_interval(Duration::from_secs(1));
    Model::load(folder.join(POLICY_FILE), options)
}
