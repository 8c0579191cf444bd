//! S3 and the stores that speak its protocol, through `object_store`.

mod client;
mod download;
mod listing;
mod lookup;
mod settings;
mod transport;
mod upload;

use super::{Blob, Fingerprint, FolderEntry, FolderLock, PathContents, Store, WriteContents};
use crate::error::{Error, ErrorKind, Result, error};
use client::ObjectAddress;
use download::Download;
use lookup::KeyKind;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt};
use std::path::Path;
use upload::Upload;

pub(super) struct S3;

impl Store for S3 {
    fn open(&self, url: &Path) -> Result<Option<Box<dyn Blob>>> {
        let address = ObjectAddress::of(url)?;
        if is_surely_folder(url, &address) {
            return Ok(None);
        }
        match address.call(lookup::kind_of).map_err(failed("open", url))? {
            KeyKind::Object(meta) => Ok(Some(Box::new(Download::new(address, meta)))),
            KeyKind::Folder => Ok(None),
            KeyKind::Nothing | KeyKind::EmptyFolder => Err(failed("open", url)(no_such_object())),
        }
    }

    fn list(&self, url: &Path, wanted: &dyn Fn(&str) -> bool) -> Result<PathContents> {
        let address = ObjectAddress::of(url)?;
        let listing =
            address.call(|at| async move { at.bucket.list_with_delimiter(Some(&at.key)).await });
        // A missing bucket is a mistake in the settings, and not a folder that is still to come.
        let listing = listing.map_err(|cause| Error::new(ErrorKind::Io, cause.to_string()));
        let listing = listing.map_err(failed("list", url))?;
        let files = listing.objects.iter().map(|meta| (&meta.location, Some(fingerprint(meta))));
        let all = files.chain(listing.common_prefixes.iter().map(|prefix| (prefix, None)));
        // Some tools make an empty object for the folder itself.
        let mut all = all.filter(|(key, _)| **key != address.key).peekable();
        if all.peek().is_none() && !is_surely_folder(url, &address) {
            return match address.call(lookup::kind_of).map_err(failed("find", url))? {
                KeyKind::Object(meta) => Ok(PathContents::File(fingerprint(&meta))),
                KeyKind::Folder | KeyKind::EmptyFolder => Ok(PathContents::Folder(Vec::new())),
                KeyKind::Nothing => Err(failed("find", url)(no_such_object())),
            };
        }
        let entries = all.filter_map(|(key, fingerprint)| {
            Some(FolderEntry {
                name: key.filename().filter(|name| wanted(name))?.into(),
                fingerprint,
            })
        });
        Ok(PathContents::Folder(entries.collect()))
    }

    fn replace(&self, url: &Path, fill: WriteContents<'_>) -> Result<()> {
        let mut upload = Upload::new(ObjectAddress::of(url)?);
        fill(&mut upload).map_err(|cause| Error::io("write", url, &cause))?;
        upload.finish().map_err(failed("write", url))
    }

    fn remove(&self, url: &Path) -> Result<()> {
        let removed =
            ObjectAddress::of(url)?.call(|at| async move { at.bucket.delete(&at.key).await });
        match removed {
            // Some stores answer so when an earlier try, whose answer was lost, removed the object.
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(()),
            other => other.map_err(failed("remove", url)),
        }
    }

    /// S3 has no lock that would be released when its publisher is killed, so none is taken.
    fn lock_folder(&self, _folder: &Path) -> Result<FolderLock> {
        Ok(FolderLock::default())
    }
}

fn is_surely_folder(url: &Path, address: &ObjectAddress) -> bool {
    address.key.is_root() || url.as_os_str().as_encoded_bytes().ends_with(b"/")
}

fn no_such_object() -> Error {
    error!(NotFound, "there is no such object")
}

fn fingerprint(meta: &ObjectMeta) -> Fingerprint {
    let tag = meta.e_tag.as_deref().map(|tag| tag.trim_matches('"'));
    let identity = tag.ok_or(meta.last_modified.timestamp());
    Fingerprint::new(identity, meta.size, meta.last_modified.into())
}

fn failed(action: &str, url: &Path) -> impl Fn(Error) -> Error {
    move |cause| cause.context(format_args!("cannot {action} {}", url.display()))
}
