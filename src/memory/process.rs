//! What the operating system says that this process holds.

use crate::error::{Error, Result, error};
use std::fs;
use std::path::Path;

/// This process's resources, as Linux counts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessUsage {
    /// Resident memory, counted page by page. It takes in mapped code, which processes share.
    pub rss_bytes: usize,
    /// The part of it that no file backs and no other process shares: blocks, heap and stacks.
    pub private_bytes: usize,
    /// The highest that resident memory has been.
    pub peak_rss_bytes: usize,
    /// Running threads.
    pub threads: usize,
    /// Open file descriptors.
    pub descriptors: usize,
    /// Memory mappings.
    pub mappings: usize,
}

impl ProcessUsage {
    /// Reads the counters. Fails on a system without `/proc`.
    pub fn now() -> Result<Self> {
        let folder = Path::new("/proc/self");
        let read = |name: &str| {
            let path = folder.join(name);
            let bytes = fs::read(&path).map_err(|cause| Error::io("read", &path, &cause))?;
            Ok::<_, Error>(String::from_utf8_lossy(&bytes).into_owned())
        };
        let descriptors = fs::read_dir(folder.join("fd"));
        let descriptors = descriptors.map_err(|cause| Error::io("list", folder, &cause))?.count();
        let status = read("status")?;
        // The figure in `status` lags by a batch of pages per core; the roll-up is exact.
        let rollup = read("smaps_rollup").unwrap_or_default();
        let rss_bytes = field(&rollup, "Rss:").or_else(|_| field(&status, "VmRSS:"))? << 10;
        let anonymous = field(&rollup, "Anonymous:").or_else(|_| field(&status, "RssAnon:"));
        // A fork shares anonymous pages, and a program that was just built has dirty ones of code.
        let bounds = anonymous.into_iter().chain(field(&rollup, "Private_Dirty:"));
        Ok(Self {
            rss_bytes,
            private_bytes: bounds.map(|kib| kib << 10).fold(rss_bytes, usize::min),
            peak_rss_bytes: rss_bytes.max(field(&status, "VmHWM:")? << 10),
            threads: field(&status, "Threads:")?,
            descriptors,
            mappings: read("maps")?.lines().count(),
        })
    }
}

/// The resident memory of any process, if the system tells it.
pub(crate) fn rss_bytes_of(process: u32) -> Option<usize> {
    Some(field(&fs::read_to_string(format!("/proc/{process}/status")).ok()?, "VmRSS:").ok()? << 10)
}

fn field(text: &str, label: &str) -> Result<usize> {
    super::allowance::value(text, label)
        .ok_or_else(|| error!(Unsupported, "this system's /proc does not report {label}"))
}
