//! The command line's last resort, for memory that runs out where the budget is not asked: in a
//! small allocation, in another library, or as a thread starts.
//!
//! Rust and the C library abort then. A failed allocation cannot end the process by itself, since
//! its caller may be one that recovers. So it is the abort that is caught, and turned into a refusal.
#![allow(unsafe_code)]

use super::counting::FAILURES;
use super::{human_bytes, rlimit};
use std::hint::black_box;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

/// More than any command's calls nest.
const STACK_BYTES: usize = 1 << 20;

/// What to print on standard output and on standard error.
static MESSAGES: OnceLock<[String; 2]> = OnceLock::new();

/// The cause and the cure.
pub(crate) fn explanation() -> String {
    let limit = rlimit::tightest().map_or("the system gives no more; free some".into(), |it| {
        format!("{} allows only {}; raise it", it.source, human_bytes(it.limit_bytes))
    });
    format!("memory ran out: {limit}, or use fewer threads or a smaller batch")
}

/// From now on, an abort for lack of memory prints these words and exits with 1. Any other stays one.
pub(crate) fn exit_in_place_of_abort(messages: [String; 2]) {
    if MESSAGES.set(messages).is_err() {
        return;
    }
    let handler: extern "C" fn(libc::c_int) = on_abort;
    // SAFETY: the handler makes only system calls, and reads what no longer changes.
    unsafe { libc::signal(libc::SIGABRT, handler as libc::sighandler_t) };
    if rlimit::tightest().is_some() {
        share_one_heap();
        extend_stack();
    }
}

/// glibc would reserve 64 MiB of addresses for each thread's heap.
fn share_one_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: the call takes only numbers.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// The first thread's stack takes its addresses as it grows, and a segmentation fault is all that
/// tells of a refusal. So it takes them now.
fn extend_stack() {
    #[inline(never)]
    fn descend() {
        black_box(&mut [0u8; STACK_BYTES]);
    }
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call writes one `rlimit`, and is given one.
    unsafe { libc::getrlimit(libc::RLIMIT_STACK, &raw mut limit) };
    if is_exhausted() {
        refuse();
    } else if limit.rlim_cur >= 4 * STACK_BYTES as libc::rlim_t {
        descend();
    }
}

/// Whether even a small mapping is refused.
fn is_exhausted() -> bool {
    const BYTES: usize = 2 * STACK_BYTES;
    let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
    // SAFETY: a new mapping disturbs nothing, and nothing else knows of it.
    unsafe {
        let start = libc::mmap(ptr::null_mut(), BYTES, access, flags, -1, 0);
        start == libc::MAP_FAILED || libc::munmap(start, BYTES) != 0
    }
}

fn refuse() -> ! {
    for (stream, words) in (libc::STDOUT_FILENO..).zip(MESSAGES.get().into_iter().flatten()) {
        // SAFETY: the call reads the bytes of a string.
        unsafe { libc::write(stream, words.as_ptr().cast(), words.len()) };
    }
    // SAFETY: it runs no code of the process, whose locks may be held.
    unsafe { libc::_exit(1) }
}

extern "C" fn on_abort(signal: libc::c_int) {
    if FAILURES.load(Relaxed) > 0 || is_exhausted() {
        refuse();
    }
    // SAFETY: both calls take only numbers, and are allowed in a handler.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
    }
}
