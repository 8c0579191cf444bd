//! Calling the asynchronous S3 client from any thread.

use super::listing::ListingDenied;
use super::settings::connect;
use crate::error::{Error, ErrorKind, Result, error};
use crate::interrupt::check_wait;
use crate::sync::lock;
use object_store::aws::AmazonS3;
use std::collections::HashMap;
use std::error::Error as StdError;
use std::ffi::OsString;
use std::path::Path;
use std::sync::{Mutex, mpsc};
use std::time::Duration;
use tokio::runtime::{Builder, Handle, Runtime};

/// One object or prefix, and the means to reach it.
#[derive(Clone)]
pub(super) struct ObjectAddress {
    pub(super) bucket: AmazonS3,
    pub(super) key: object_store::path::Path,
    runtime: Handle,
}

/// Requests run on a thread of ours, since a caller's may belong to another runtime.
struct Clients {
    process: u32,
    runtime: Runtime,
    /// The `AWS_` variables that the buckets' clients were made from.
    settings: Vec<(OsString, OsString)>,
    buckets: HashMap<String, AmazonS3>,
}

/// Created at the first use of S3 and kept, so that connections and credentials are reused.
static CLIENTS: Mutex<Option<Clients>> = Mutex::new(None);

impl ObjectAddress {
    pub(super) fn of(url: &Path) -> Result<Self> {
        let invalid =
            |why: &dyn std::fmt::Display| error!(InvalidArgument, "{}: {why}", url.display());
        let text = url.to_str().and_then(|url| url.strip_prefix("s3://")).unwrap_or_default();
        let (bucket, key) = text.split_once('/').unwrap_or((text, ""));
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || ".-_".contains(c);
        if bucket.is_empty() || !bucket.chars().all(is_allowed) {
            return Err(invalid(&"expected s3://BUCKET/KEY"));
        }
        let key = object_store::path::Path::parse(key).map_err(|cause| invalid(&cause))?;

        let mut guard = lock(&CLIENTS);
        // A forked child has its parent's sockets and not its thread, and must not touch either.
        std::mem::forget(guard.take_if(|clients| clients.process != std::process::id()));
        let clients = match &mut *guard {
            Some(clients) => clients,
            empty => empty.insert(Clients::new()?),
        };
        let is_setting = |(name, _): &(OsString, _)| name.as_encoded_bytes().starts_with(b"AWS_");
        let settings: Vec<_> = std::env::vars_os().filter(is_setting).collect();
        if settings != clients.settings {
            (clients.settings, clients.buckets) = (settings, HashMap::new());
        }
        if !clients.buckets.contains_key(bucket) {
            let client = connect(bucket, &clients.settings);
            let client = client.map_err(|cause| invalid(&with_root_cause(&cause)))?;
            clients.buckets.insert(bucket.into(), client);
        }
        let bucket = clients.buckets[bucket].clone();
        Ok(Self { bucket, key, runtime: clients.runtime.handle().clone() })
    }

    /// Starts a request without waiting for its answer.
    pub(super) fn start<T: Send + 'static>(
        &self,
        request: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> PendingRequest<T> {
        let (sender, receiver) = mpsc::sync_channel(1);
        self.runtime.spawn(async move { sender.send(request.await).ok() });
        PendingRequest(receiver)
    }

    pub(super) fn call<T, F>(&self, request: impl FnOnce(Self) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        self.start(request(self.clone())).wait()
    }
}

pub(super) struct PendingRequest<T>(mpsc::Receiver<object_store::Result<T>>);

impl<T> PendingRequest<T> {
    pub(super) fn wait(self) -> Result<T> {
        let started = std::time::Instant::now();
        loop {
            match self.0.recv_timeout(Duration::from_millis(50)) {
                Ok(answer) => return answer.map_err(to_error),
                Err(mpsc::RecvTimeoutError::Timeout) => check_wait(started.elapsed())?,
                Err(_) => {
                    return Err(error!(Io, "the S3 client gave up; check the `AWS_` variables"));
                }
            }
        }
    }
}

fn to_error(cause: object_store::Error) -> Error {
    match cause {
        object_store::Error::NotFound { .. } => super::no_such_object(),
        object_store::Error::Precondition { .. } => {
            error!(Incomplete, "it changed while it was read; try again")
        }
        other if is_denial(&other) => error!(
            Io,
            "access is denied; check the credentials and the policy: {}",
            with_root_cause(&other)
        ),
        other => Error::new(ErrorKind::Io, with_root_cause(&other)),
    }
}

pub(super) fn is_denial(error: &object_store::Error) -> bool {
    causes(error).any(|cause| {
        matches!(cause.downcast_ref(), Some(object_store::Error::PermissionDenied { .. }))
            || cause.is::<ListingDenied>()
    })
}

fn causes<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The client's own message leaves out such things as a refused connection.
fn with_root_cause(error: &object_store::Error) -> String {
    let root = causes(error).last().map(ToString::to_string).unwrap_or_default();
    let message = error.to_string();
    if message.contains(&root) { message } else { format!("{message}: {root}") }
}

impl Clients {
    fn new() -> Result<Self> {
        let mut runtime = Builder::new_multi_thread();
        let runtime = runtime.worker_threads(1).thread_name("steadygraph-s3").enable_all().build();
        let runtime = runtime.map_err(|cause| error!(Io, "cannot start the S3 client: {cause}"))?;
        let (settings, buckets) = Default::default();
        Ok(Self { process: std::process::id(), runtime, settings, buckets })
    }
}
