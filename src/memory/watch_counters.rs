//! What a process tells `steadygraph watch`, if it runs under it: its restores, and its ledger's sums.
//!
//! The variable names a folder, in which each process keeps a file named by its id.

use crate::sync::lock;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

pub(crate) const FOLDER_VARIABLE: &str = "STEADYGRAPH_WATCH";
/// The file is this, and then the fields, as little-endian `u64`s.
const FORMAT: u64 = 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct WatchCounters {
    pub(crate) restores: u64,
    pub(crate) host_bytes: u64,
    pub(crate) gpu_bytes: u64,
}

impl WatchCounters {
    /// What another process offers in the folder.
    pub(crate) fn read(folder: &Path, process: u32) -> Option<Self> {
        let mut words = [0; 4];
        File::open(path(folder, process))
            .ok()?
            .read_exact_at(bytemuck::cast_slice_mut(&mut words), 0)
            .ok()?;
        let [format, restores, host_bytes, gpu_bytes] = words;
        (format == FORMAT).then_some(Self { restores, host_bytes, gpu_bytes })
    }

    /// Changes this process's.
    pub(crate) fn update(change: impl FnOnce(&mut Self)) {
        static FOLDER: LazyLock<Option<PathBuf>> =
            LazyLock::new(|| std::env::var_os(FOLDER_VARIABLE).map(PathBuf::from));
        /// With the process that opened the file, since a forked child needs its own.
        static OWN: Mutex<Option<(u32, Option<File>, WatchCounters)>> = Mutex::new(None);
        let Some(folder) = &*FOLDER else { return };
        let (mut own, process) = (lock(&OWN), std::process::id());
        let inherited =
            own.take_if(|own| own.0 != process).map(|parent| parent.2).unwrap_or_default();
        let (_, file, counters) = own
            .get_or_insert_with(|| (process, File::create(path(folder, process)).ok(), inherited));
        change(counters);
        let words = [FORMAT, counters.restores, counters.host_bytes, counters.gpu_bytes];
        // Being watched is no reason to fail.
        file.as_ref().map(|file| file.write_all_at(bytemuck::cast_slice(&words), 0));
    }
}

fn path(folder: &Path, process: u32) -> PathBuf {
    folder.join(process.to_string())
}
