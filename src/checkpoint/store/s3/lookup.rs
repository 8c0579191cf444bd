//! Finding out what a key stands for, also under a policy that covers only `prefix/*`.
//!
//! Such a policy makes S3 answer 403 for the key `prefix`, and it may for a missing key under it.
//! Listings tell those from an object that is there and may not be read.

use super::client::{ObjectAddress, is_denial};
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::{Error, ListResult, ObjectMeta, ObjectStoreExt, Result};

pub(super) enum KeyKind {
    Object(ObjectMeta),
    Folder,
    /// A prefix that may be listed. The keys beside it may be off limits, so a caller should not
    /// go on to try them, as it does after `Nothing`.
    EmptyFolder,
    Nothing,
}

pub(super) async fn kind_of(address: ObjectAddress) -> Result<KeyKind> {
    let denial = match address.bucket.head(&address.key).await {
        Ok(meta) => return Ok(KeyKind::Object(meta)),
        Err(Error::NotFound { .. }) => return Ok(KeyKind::Nothing),
        Err(cause) if is_denial(&cause) => cause,
        Err(cause) => return Err(cause),
    };
    let key = address.key.as_ref();
    // If this is denied too, its error is the better one: the answer to a HEAD gives no reason.
    let inside = first_page(&address, &format!("{key}/")).await?;
    if !inside.objects.is_empty() || !inside.common_prefixes.is_empty() {
        return Ok(KeyKind::Folder);
    }
    let beside = match first_page(&address, key).await {
        Ok(listing) => listing.objects,
        Err(cause) if is_denial(&cause) => Vec::new(),
        Err(cause) => return Err(cause),
    };
    let mut endings = beside.iter().filter_map(|meta| meta.location.as_ref().strip_prefix(key));
    if endings.clone().any(str::is_empty) {
        return Err(denial);
    }
    // The key may be the stem of files, as the name of a TensorFlow checkpoint is.
    let is_stem = endings.any(|ending| ending.starts_with('.'));
    Ok(if is_stem { KeyKind::Nothing } else { KeyKind::EmptyFolder })
}

/// A key sorts before all that start with it, so it is on the first page if it exists.
async fn first_page(address: &ObjectAddress, prefix: &str) -> Result<ListResult> {
    let options = PaginatedListOptions { delimiter: Some("/".into()), ..Default::default() };
    Ok(address.bucket.list_paginated(Some(prefix), options).await?.result)
}
