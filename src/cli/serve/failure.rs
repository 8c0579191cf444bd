//! Errors in the form that OpenAI's clients read.

use crate::{Error, ErrorKind};
use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub(super) struct Failure {
    status: StatusCode,
    message: String,
    parameter: Option<String>,
}

impl Failure {
    pub(super) fn new(status: StatusCode, message: impl ToString) -> Self {
        /// A message may quote what was sent.
        const MAX_CHARACTERS: usize = 500;
        Self {
            status,
            message: message.to_string().chars().take(MAX_CHARACTERS).collect(),
            parameter: None,
        }
    }

    pub(super) fn bad_request(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub(super) fn of_parameter(name: &str, problem: impl std::fmt::Display) -> Self {
        let name: String = name.chars().take(100).collect();
        Self {
            parameter: Some(name.clone()),
            ..Self::bad_request(format_args!("`{name}`: {problem}"))
        }
    }

    /// A request that had begun has failed through no fault of its own.
    pub(super) fn of_generation(cause: Error) -> Self {
        match cause.kind() {
            ErrorKind::OutOfMemory => Self::new(StatusCode::SERVICE_UNAVAILABLE, cause),
            _ => Self::new(StatusCode::INTERNAL_SERVER_ERROR, cause),
        }
    }

    pub(super) fn json(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 => "authentication_error",
            429 => "rate_limit_error",
            ..500 => "invalid_request_error",
            _ => "server_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.parameter, "code": null}})
    }
}

/// The model has refused the request before it began.
impl From<Error> for Failure {
    fn from(cause: Error) -> Self {
        if cause.kind() == ErrorKind::Io {
            Self::of_generation(cause)
        } else {
            Self::bad_request(cause)
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.json())).into_response();
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    }
}
