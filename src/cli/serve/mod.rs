//! `steadygraph serve`: a language model behind OpenAI's HTTP interface.

mod connections;
mod failure;
mod monitoring;
mod request;
mod response;
mod routes;

use super::arguments::{count, seconds};
use super::generate::LanguageModelArgs;
use super::progress::StatusLine;
use super::report::Report;
use crate::error::{Result, ensure, error};
use crate::generate::{LanguageModel, LanguageOptions};
use crate::memory::parse_size;
use crate::{FollowOptions, Follower, Options};
use serde_json::json;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

const API_KEY_VARIABLE: &str = "STEADYGRAPH_API_KEY";

#[derive(clap::Args)]
pub(super) struct ServeCommand {
    #[command(flatten)]
    model: LanguageModelArgs,
    /// A folder of checkpoints or LoRA adapters, also as an s3:// URL; it need not exist yet
    #[arg(long, value_name = "LOCATION")]
    follow: Option<PathBuf>,
    /// Wait this long for the first checkpoint, and fail if none is restored
    #[arg(long, value_name = "S", value_parser = seconds, requires = "follow")]
    wait: Option<Duration>,
    /// Hold the weights once for all servers on this machine that follow the location so
    #[arg(long, requires = "follow")]
    shared: bool,
    /// Let /health fail once a newer checkpoint has gone unserved for this long
    #[arg(long, value_name = "S", value_parser = seconds, requires = "follow")]
    max_stale: Option<Duration>,
    /// The most threads that a restore uses [default: 1 on the CPU, and --threads on a GPU]
    #[arg(long, value_name = "N", value_parser = count(1024))]
    follower_threads: Option<usize>,
    /// The address to listen on
    #[arg(long, value_name = "H", default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, value_name = "N", default_value = "8000")]
    port: u16,
    /// The bearer token that /v1 requires [default: $STEADYGRAPH_API_KEY, or none]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// The most sequences that run or wait; a request beyond them gets status 429
    #[arg(long, value_name = "N", default_value = "1024", value_parser = count(1 << 20))]
    max_queue: usize,
    /// The largest body of a request
    #[arg(long, value_name = "SIZE", default_value = "4MiB", value_parser = parse_size)]
    max_body: usize,
    /// The most sequences that run at once [default: 128, and 256 on a GPU]
    #[arg(long, value_name = "N", value_parser = count(1 << 16))]
    max_sequences: Option<usize>,
    /// The most tokens in a step [default: 256, and 4096 on a GPU]
    #[arg(long, value_name = "N", value_parser = count(1 << 16))]
    max_step_tokens: Option<usize>,
    /// The most memory for keys and values [default: what the memory limit leaves]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    cache_limit: Option<usize>,
}

/// What all requests share.
struct Server {
    model: LanguageModel,
    name: String,
    follower: Option<Follower>,
    max_stale: Option<Duration>,
    api_key: Option<String>,
    max_queue: usize,
    max_body: usize,
    /// Bounds the bodies that are being read, parsed and tokenized.
    intake: Semaphore,
    /// Held from the check of the queue until the request is in it.
    admission: Mutex<()>,
    /// How many answers have had each status.
    answers: Mutex<BTreeMap<u16, u64>>,
}

impl ServeCommand {
    pub(super) fn execute(self) -> Result<Report> {
        let api_key = self.api_key.clone().or_else(|| std::env::var(API_KEY_VARIABLE).ok());
        let is_usable = api_key
            .as_ref()
            .is_none_or(|key| !key.is_empty() && key.bytes().all(|it| it.is_ascii_graphic()));
        ensure!(
            is_usable,
            InvalidArgument,
            "the API key must be ASCII with no spaces, and not empty"
        );
        let (host, port) = (self.host.trim_matches(['[', ']']), self.port);
        let failed = |cause| error!(Io, "cannot listen on {host} at port {port}: {cause}");
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime.enable_all().max_blocking_threads(2).build().map_err(failed)?;
        let server = Arc::new(self.server(api_key)?);
        let listener = runtime.block_on(TcpListener::bind((host, port))).map_err(failed)?;
        let (address, stops) =
            (listener.local_addr().map_err(failed)?, crate::rollout::stop_on_signals()?);
        let log = StatusLine::new();
        if !address.ip().is_loopback() && server.api_key.is_none() {
            log.note("warning: other machines can use this server, and it has no --api-key");
        }
        log.note(&format!("serving {} at http://{address}", server.name));
        let mut watcher = monitoring::FollowerLog::default();
        let goes_on = || {
            watcher.note_changes(&server, &log);
            !stops.load(std::sync::atomic::Ordering::Relaxed)
        };
        runtime.block_on(connections::serve(
            listener,
            routes::router(Arc::clone(&server)),
            goes_on,
        ));
        let (tokens, version) = (server.model.activity().sampled_tokens, server.model.version());
        let json = json!({"tokens": tokens, "version": version.sequence(), "step": version.step()});
        Ok(Report::new(format!("generated {tokens} tokens, and ended on version {version}"), json))
    }

    fn server(&self, api_key: Option<String>) -> Result<Server> {
        let options = self.model.options(|options| {
            self.follower_threads.into_iter().fold(options, Options::follower_threads)
        })?;
        let options = self.max_sequences.into_iter().fold(options, LanguageOptions::max_sequences);
        let options =
            self.max_step_tokens.into_iter().fold(options, LanguageOptions::max_step_tokens);
        let options = self.cache_limit.into_iter().fold(options, LanguageOptions::cache_limit);
        let model = LanguageModel::load(&self.model.source, options)?;
        let following = self
            .wait
            .into_iter()
            .fold(FollowOptions::new().shared(self.shared), FollowOptions::wait);
        let follower = self
            .follow
            .as_ref()
            .map(|location| model.model().follow_with_options(location, following));
        Ok(Server {
            follower: follower.transpose()?,
            model,
            name: self.model.source.display().to_string(),
            max_stale: self.max_stale,
            api_key,
            max_queue: self.max_queue,
            max_body: self.max_body,
            intake: Semaphore::new(routes::MAX_INTAKE),
            admission: Mutex::new(()),
            answers: Mutex::default(),
        })
    }
}
