//! What an operator sees: `/health`, `/metrics`, and the follower's news in the log.

use super::Server;
use crate::cli::generate::version_json;
use crate::cli::progress::StatusLine;
use crate::memory::ProcessUsage;
use crate::sync::lock;
use crate::{ErrorKind, FollowStatus, Follower, Version};
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::IntoResponse;
use serde_json::json;
use std::fmt::Write;
use std::sync::Arc;
use std::time::Duration;

#[derive(Default)]
pub(super) struct FollowerLog {
    version: Version,
    fault: Option<String>,
}

impl FollowerLog {
    pub(super) fn note_changes(&mut self, server: &Server, log: &StatusLine) {
        let Some(status) = server.follower.as_ref().map(Follower::status) else { return };
        let (version, fault) = (status.version, status.last_error.map(|cause| cause.to_string()));
        if version != self.version {
            log.note(&format!("now on version {version}"));
        }
        if let Some(fault) = fault.as_ref().filter(|_| fault != self.fault) {
            log.note(&format!("still on version {version}: {fault}"));
        }
        *self = Self { version, fault };
    }
}

/// A trainer may need rollouts before it first saves, and until then the model's own weights are current.
fn stale_for(status: &FollowStatus) -> Duration {
    let finds_nothing =
        status.last_error.as_ref().is_some_and(|it| it.kind() == ErrorKind::NotFound);
    match (status.restores, status.refused, finds_nothing) {
        (0, 0, true) => Duration::ZERO,
        _ => status.stale_for,
    }
}

pub(super) async fn health(
    State(server): State<Arc<Server>>,
    headers: HeaderMap,
) -> impl IntoResponse {
    let (status, activity) =
        (server.follower.as_ref().map(Follower::status), server.model.activity());
    let stale_for = status.as_ref().map(stale_for).unwrap_or_default();
    let last_error = status.as_ref().and_then(|it| it.last_error.as_ref());
    // The message names files, which are no business of a caller without the key.
    let explained = last_error.map(|cause| match server.is_authorized(&headers) {
        true => cause.to_string(),
        false => format!("{:?}", cause.kind()),
    });
    let body = json!({
        "status": if stale_for.is_zero() { "ok" } else { "stale" },
        "version": version_json(server.model.version()),
        "stale_seconds": stale_for.as_secs_f64(),
        "age_seconds": status.as_ref().and_then(|it| Some(it.age?.as_secs_f64())),
        "restores": status.as_ref().map_or(0, |it| it.restores),
        "refused": status.as_ref().map_or(0, |it| it.refused),
        "last_error": explained,
        "running": activity.running,
        "waiting": activity.waiting,
    });
    let is_healthy = server.max_stale.is_none_or(|most| stale_for <= most);
    (if is_healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(body))
}

pub(super) async fn metrics(State(server): State<Arc<Server>>) -> impl IntoResponse {
    let (status, activity) =
        (server.follower.as_ref().map(Follower::status), server.model.activity());
    let (status, version, memory) =
        (status.as_ref(), server.model.version(), server.model.memory());
    let metrics = [
        (
            "sequences_running",
            "Sequences that hold pages of the cache.",
            Some(activity.running as f64),
        ),
        (
            "sequences_waiting",
            "Sequences that wait for a place or for pages.",
            Some(activity.waiting as f64),
        ),
        ("steps_total", "Steps of the model.", Some(activity.steps as f64)),
        (
            "read_tokens_total",
            "Tokens read: of prompts, generated and recomputed.",
            Some(activity.read_tokens as f64),
        ),
        ("generated_tokens_total", "Tokens generated.", Some(activity.sampled_tokens as f64)),
        (
            "preemptions_total",
            "Sequences that lost their pages, to be recomputed.",
            Some(activity.preemptions as f64),
        ),
        (
            "cache_bytes",
            "Pages of the KV cache that are in use.",
            Some(activity.cache_bytes as f64),
        ),
        ("committed_bytes", "All of the model's memory.", Some(memory.committed_bytes as f64)),
        (
            "resident_bytes",
            "The process's resident memory.",
            ProcessUsage::now().ok().map(|it| it.rss_bytes as f64),
        ),
        (
            "weights_version",
            "0 for the model's own weights, and one more with each restore.",
            Some(version.sequence() as f64),
        ),
        (
            "weights_step",
            "The training step of the weights.",
            version.step().map(|step| step as f64),
        ),
        (
            "weights_age_seconds",
            "Time since the served checkpoint was written.",
            status.and_then(|it| Some(it.age?.as_secs_f64())),
        ),
        (
            "weights_stale_seconds",
            "Time for which a newer checkpoint has gone unserved.",
            status.map(|it| stale_for(it).as_secs_f64()),
        ),
        ("restores_total", "Checkpoints restored.", status.map(|it| it.restores as f64)),
        ("restores_refused_total", "Checkpoints refused.", status.map(|it| it.refused as f64)),
    ];
    let mut text = String::new();
    let describe = |text: &mut String, name: &str, help: &str| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        writeln!(text, "# HELP steadygraph_{name} {help}\n# TYPE steadygraph_{name} {kind}").ok();
    };
    for (name, help, value) in metrics {
        if let Some(value) = value {
            describe(&mut text, name, help);
            writeln!(text, "steadygraph_{name} {value}").ok();
        }
    }
    describe(&mut text, "requests_total", "Requests under /v1, by the status of their answer.");
    for (code, count) in &*lock(&server.answers) {
        writeln!(text, "steadygraph_requests_total{{status=\"{code}\"}} {count}").ok();
    }
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text)
}
