//! The routes, and the way of a request from its body to its answer. None of them takes weights.

use super::failure::Failure;
use super::request::{Request, Route};
use super::response::{Answer, unix_seconds};
use super::{Server, monitoring};
use crate::generate::Generation;
use crate::sync::lock;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{self, HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{Stream, StreamExt, stream};
use serde_json::json;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use subtle::ConstantTimeEq;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

pub(super) const MAX_INTAKE: usize = 256;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);

type Shared = State<Arc<Server>>;

pub(super) fn router(server: Arc<Server>) -> Router {
    let started = unix_seconds();
    let models = async move |State(server): Shared| {
        let model = json!({
            "id": server.name, "object": "model", "created": started, "owned_by": "steadygraph",
            "max_model_len": server.model.context_length(),
        });
        Json(json!({"object": "list", "data": [model]}))
    };
    Router::new()
        .route("/v1/models", get(models))
        .route("/v1/completions", post(|server, request| complete(Route::Text, server, request)))
        .route(
            "/v1/chat/completions",
            post(|server, request| complete(Route::Chat, server, request)),
        )
        .route_layer(middleware::from_fn_with_state(Arc::clone(&server), guard))
        .route("/health", get(monitoring::health))
        .route("/metrics", get(monitoring::metrics))
        .fallback(async || Failure::new(StatusCode::NOT_FOUND, "there is no such route"))
        .with_state(server)
}

impl Server {
    pub(super) fn is_authorized(&self, headers: &HeaderMap) -> bool {
        let given = headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let token = given
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |it| it.1.trim());
        self.api_key.as_ref().is_none_or(|key| key.as_bytes().ct_eq(token.as_bytes()).into())
    }

    fn check_queue(&self, more: usize) -> Result<(), Failure> {
        let activity = self.model.activity();
        let (queued, most) = (activity.running + activity.waiting, self.max_queue);
        if queued + more > most {
            let message =
                format_args!("{queued} sequences are running or waiting, and the most is {most}");
            return Err(Failure::new(StatusCode::TOO_MANY_REQUESTS, message));
        }
        Ok(())
    }

    fn start(self: Arc<Self>, route: Route, body: &[u8]) -> Result<(Generation, Answer), Failure> {
        let Request { prompts, sampling, format } =
            Request::parse(route, body, &self.model, self.max_queue)?;
        let completions = prompts.len() * format.n;
        let generation = {
            let _turn = lock(&self.admission);
            self.check_queue(completions)?;
            self.model.start(prompts, &sampling)?
        };
        Ok((generation, Answer::new(self, format, completions)))
    }
}

/// Checks the API key, and counts the answers.
async fn guard(State(server): Shared, request: http::Request<Body>, next: Next) -> Response {
    let response = match server.is_authorized(request.headers()) {
        true => next.run(request).await,
        false => Failure::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong")
            .into_response(),
    };
    *lock(&server.answers).entry(response.status().as_u16()).or_default() += 1;
    response
}

/// A body that is too large is refused as soon as that shows.
async fn read_body(request: http::Request<Body>, most: usize) -> Result<Bytes, Failure> {
    let length =
        request.headers().get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok());
    let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
    while length.unwrap_or(0).max(body.len()) <= most {
        match chunks.next().await.transpose().map_err(Failure::bad_request)? {
            Some(chunk) => body.extend_from_slice(&chunk),
            None => return Ok(body.into()),
        }
    }
    // A client that is still sending would see a broken connection in place of the refusal.
    tokio::spawn(timeout(
        BODY_TIMEOUT,
        async move { while let Some(Ok(_)) = chunks.next().await {} },
    ));
    Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, format_args!("a body may have {most} bytes")))
}

/// If the client goes away, this future or its stream is dropped, and the generation with it.
async fn complete(
    route: Route,
    State(server): Shared,
    request: http::Request<Body>,
) -> Result<Response, Failure> {
    let broken = |cause| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, cause);
    let (mut generation, mut answer) = {
        let busy =
            |_| Failure::new(StatusCode::TOO_MANY_REQUESTS, "too many requests are being read");
        let _permit = server.intake.try_acquire().map_err(busy)?;
        let late = |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time");
        let body =
            timeout(BODY_TIMEOUT, read_body(request, server.max_body)).await.map_err(late)??;
        let server = Arc::clone(&server);
        spawn_blocking(move || server.start(route, &body)).await.map_err(broken)??
    };
    if answer.format.streams {
        return Ok(Sse::new(events(generation, answer)).into_response());
    }
    generation.wait_async().await.map_err(Failure::of_generation)?;
    // Writing a large answer must not hold up the streams.
    spawn_blocking(move || Json(answer.whole(generation.completions())).into_response())
        .await
        .map_err(broken)
}

fn events(generation: Generation, answer: Answer) -> impl Stream<Item = Result<Event, Infallible>> {
    let batches = stream::unfold(Some((generation, answer)), async |state| {
        let (mut generation, mut answer) = state?;
        let outcome = generation.advance_async().await;
        let (mut chunks, is_last) =
            (answer.chunks(generation.completions()), outcome.is_err() || generation.is_finished());
        match outcome {
            Err(cause) => chunks.push(Failure::of_generation(cause).json()),
            Ok(()) if is_last && answer.format.streams_usage => {
                chunks.push(answer.usage_chunk(generation.completions()))
            }
            Ok(()) => {}
        }
        let data = Vec::from_iter(
            chunks.iter().map(ToString::to_string).chain(is_last.then(|| "[DONE]".into())),
        );
        Some((stream::iter(data), (!is_last).then_some((generation, answer))))
    });
    batches.flatten().map(|data| Ok(Event::default().data(data)))
}
