//! The bounds that `ulimit -v` and `ulimit -d` put on this process's mappings.
//!
//! They count addresses whether or not memory backs them, and reaching one makes `malloc` fail, on
//! which Rust aborts. So blocks and threads stop well short of them.
#![allow(unsafe_code)]

use super::allowance::{Allowance, read};
use super::page_bytes;
use std::path::Path;

/// What is kept for the heap and the stacks, which grow without asking.
const MARGIN: usize = 8 << 20;

/// The limit with the least room, if either is set.
pub(super) fn tightest() -> Option<Allowance> {
    // Each limit comes with the field of `statm` that counts against it.
    let kinds = [(libc::RLIMIT_AS, 0, "`ulimit -v`"), (libc::RLIMIT_DATA, 5, "`ulimit -d`")];
    let allowances = kinds.into_iter().filter_map(|(resource, field, source)| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: the call writes one `rlimit`, and is given one.
        unsafe { libc::getrlimit(resource, &raw mut limit) };
        if limit.rlim_cur == libc::RLIM_INFINITY {
            return None;
        }
        let mut buffer = [0; 256];
        let sizes = read(Path::new("/proc/self/statm"), &mut buffer).unwrap_or_default();
        let pages = sizes.split(' ').nth(field).and_then(|pages| pages.parse().ok()).unwrap_or(0);
        let limit_bytes = usize::try_from(limit.rlim_cur).ok()?;
        Some(Allowance { limit_bytes, used_bytes: pages * page_bytes(), source })
    });
    allowances.min_by_key(Allowance::free_bytes)
}

pub(super) fn room(allowance: &Allowance) -> usize {
    allowance.free_bytes().saturating_sub(MARGIN)
}

/// Whether so many addresses may be reserved without being needed. Under a limit only its first
/// eighth is spent that way, so that what fits is not refused later.
pub(super) fn can_spare(bytes: usize) -> bool {
    tightest().is_none_or(|it| it.used_bytes.saturating_add(bytes) <= it.limit_bytes / 8)
}

/// Whether to start a thread that the work can do without. It gets no more than a quarter of the
/// room, since the work cannot do without its blocks.
pub(crate) fn has_room_for_stack(bytes: usize) -> bool {
    tightest().is_none_or(|allowance| bytes <= room(&allowance) / 4)
}
