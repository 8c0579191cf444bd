//! Repairs the answer to a listing before `object_store` reads it.

use object_store::client::{HttpError, HttpErrorKind, HttpRequest};
use object_store::path::Path;
use reqwest::StatusCode;
use std::fmt;

/// `object_store` tells a denial from other failures for every request but a listing.
#[derive(Debug)]
pub(super) struct ListingDenied(String);

impl fmt::Display for ListingDenied {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", StatusCode::FORBIDDEN, self.0)
    }
}

impl std::error::Error for ListingDenied {}

pub(super) fn is_listing_request(request: &HttpRequest) -> bool {
    request.uri().query().is_some_and(|query| query.split('&').any(|pair| pair == "list-type=2"))
}

/// Leaves out the keys that are no valid [`Path`], since one of them would fail the whole listing.
pub(super) fn repair(status: StatusCode, body: Vec<u8>) -> Result<Vec<u8>, HttpError> {
    let xml = String::from_utf8_lossy(&body);
    if status == StatusCode::FORBIDDEN {
        return Err(HttpError::new(HttpErrorKind::Unknown, ListingDenied(xml.into())));
    }
    let xml = without_invalid_keys(&xml, "Contents", "Key");
    Ok(without_invalid_keys(&xml, "CommonPrefixes", "Prefix").into())
}

/// A `<` in a key is escaped, so whatever looks like a tag is one.
fn without_invalid_keys(xml: &str, entry: &str, field: &str) -> String {
    let [entry_start, field_start] = [entry, field].map(|name| format!("<{name}>"));
    let [entry_end, field_end] = [entry, field].map(|name| format!("</{name}>"));
    let mut kept = String::with_capacity(xml.len());
    for piece in xml.split_inclusive(&entry_end) {
        let (before, entry) = piece.split_at(piece.find(&entry_start).unwrap_or(piece.len()));
        let key = entry.split_once(&field_start).and_then(|(_, rest)| rest.split_once(&field_end));
        kept += before;
        if key.is_none_or(|(key, _)| is_valid(key)) {
            kept += entry;
        }
    }
    kept
}

fn is_valid(escaped_key: &str) -> bool {
    quick_xml::escape::unescape(escaped_key).is_ok_and(|key| Path::parse(key).is_ok())
}
