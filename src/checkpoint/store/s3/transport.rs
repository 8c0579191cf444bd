//! One try of an HTTP request, which ends when it stalls and not when it is merely slow.
//!
//! `object_store` signs and retries. Its own transport does not serve, because even its read
//! timeout keeps running during an upload, and because it retries neither a `DELETE` that times
//! out nor a listing whose body does.

use super::download::LARGEST_BLOCK;
use super::listing;
use crate::sync::lock;
use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use object_store::client::{
    HttpError, HttpErrorKind, HttpRequest, HttpRequestBody, HttpResponse, HttpService,
};
use reqwest::{StatusCode, header};
use std::io;
use std::pin::{Pin, pin};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};
use tokio::time::timeout;

/// An upload shows progress each time the connection takes this many bytes.
const SLICE_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Transport {
    pub(super) client: reqwest::Client,
    pub(super) stall_timeout: Duration,
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let is_listing = listing::is_listing_request(&request);
        let is_ranged = request.headers().contains_key(header::RANGE);
        let mut answer = self.send(request).await?;
        let (status, headers) = (answer.status(), std::mem::take(answer.headers_mut()));
        let body = match status {
            // The whole object follows, of any size, and `object_store` will refuse it.
            StatusCode::OK if is_ranged => Vec::new(),
            _ => self.receive(answer).await?,
        };
        // S3 reports an upload that stalled on its side with a status that is never retried.
        if status == StatusCode::BAD_REQUEST
            && String::from_utf8_lossy(&body).contains("<Code>RequestTimeout</Code>")
        {
            return Err(timed_out("the store timed out waiting for the request".into()));
        }
        let body = if is_listing { listing::repair(status, body)? } else { body };
        let mut response = HttpResponse::new(body.into());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        Ok(response)
    }
}

impl Transport {
    async fn send(&self, request: HttpRequest) -> Result<reqwest::Response, HttpError> {
        let start = Instant::now();
        let last_progress = Arc::new(Mutex::new(start));
        let request = request.map(|body| match body.as_bytes() {
            Some(small) => reqwest::Body::from(small.clone()),
            None => reqwest::Body::wrap(WatchedBody {
                rest: body,
                chunk: Bytes::new(),
                last_progress: last_progress.clone(),
            }),
        });
        let mut answer = pin!(self.client.execute(request.try_into().map_err(failed)?));
        loop {
            // Socket buffers hide the progress of what they hold, which may be megabytes. So the
            // longer an upload has taken so far, the longer it may seem to stand still.
            let sending = *lock(&last_progress) - start;
            let limit = self.stall_timeout.saturating_add(2 * sending);
            let left = limit.checked_sub(start.elapsed()).ok_or_else(|| self.stalled())?;
            if let Ok(answer) = timeout(left, &mut answer).await {
                return answer.map_err(failed);
            }
        }
    }

    /// Reads the whole body, so that a failure in it is retried like any other.
    async fn receive(&self, mut answer: reqwest::Response) -> Result<Vec<u8>, HttpError> {
        let expected = answer.content_length().unwrap_or(0).min(LARGEST_BLOCK);
        let mut body = Vec::with_capacity(expected as usize);
        loop {
            let chunk = timeout(self.stall_timeout, answer.chunk()).await;
            match chunk.map_err(|_| self.stalled())?.map_err(failed)? {
                Some(chunk) => body.extend_from_slice(&chunk),
                None => return Ok(body),
            }
        }
    }

    fn stalled(&self) -> HttpError {
        timed_out(format!("timed out with no progress for {:?}", self.stall_timeout))
    }
}

/// `object_store` retries this kind for every method, and all our requests are safe to repeat.
const RETRIED: HttpErrorKind = HttpErrorKind::Request;

fn timed_out(message: String) -> HttpError {
    HttpError::new(RETRIED, io::Error::new(io::ErrorKind::TimedOut, message))
}

fn failed(cause: reqwest::Error) -> HttpError {
    let is_final = cause.is_builder() || cause.is_redirect();
    // The URL of a request for credentials may hold a token.
    HttpError::new(if is_final { HttpErrorKind::Unknown } else { RETRIED }, cause.without_url())
}

/// A request's body, which notes when the connection last took a slice of it.
struct WatchedBody {
    chunk: Bytes,
    rest: HttpRequestBody,
    last_progress: Arc<Mutex<Instant>>,
}

impl Body for WatchedBody {
    type Data = Bytes;
    type Error = HttpError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, HttpError>>> {
        while self.chunk.is_empty() {
            match ready!(Pin::new(&mut self.rest).poll_frame(context)?) {
                Some(frame) => self.chunk = frame.into_data().unwrap_or_default(),
                None => return Poll::Ready(None),
            }
        }
        *lock(&self.last_progress) = Instant::now();
        let length = self.chunk.len().min(SLICE_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.chunk.split_to(length)))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.chunk.len() as u64 + self.rest.size_hint().lower())
    }
}
