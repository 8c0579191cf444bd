//! The system calls that `std` lacks. Those that only Linux has are never reached elsewhere, since
//! there is no `/proc`.
#![expect(unsafe_code)]

use libc::c_int;
use std::ffi::CStr;
use std::io;
use std::mem::zeroed;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

#[derive(Clone, Copy)]
pub(crate) struct Signal {
    pub(crate) number: c_int,
    /// The terminal sends such a signal to the whole process group.
    pub(crate) is_from_keyboard: bool,
}

impl Signal {
    pub(crate) fn asks_to_end(self) -> bool {
        !matches!(self.number, libc::SIGUSR1 | libc::SIGUSR2)
    }
}

/// Signals that stay blocked, and are taken one at a time. Make this before any thread.
pub(crate) struct Signals {
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    blocked: libc::sigset_t,
    previous: libc::sigset_t,
}

impl Signals {
    pub(crate) fn block() -> Self {
        use libc::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};
        // SAFETY: Zeroes are valid for these C structs, and every pointer is to one of them or null.
        unsafe {
            let (mut blocked, mut previous) = (zeroed(), zeroed());
            libc::sigemptyset(&raw mut blocked);
            for number in [SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2] {
                libc::sigaddset(&raw mut blocked, number);
            }
            // Blocking it would undo `nohup`.
            let mut hangup: libc::sigaction = zeroed();
            libc::sigaction(SIGHUP, std::ptr::null(), &raw mut hangup);
            if hangup.sa_sigaction != libc::SIG_IGN {
                libc::sigaddset(&raw mut blocked, SIGHUP);
            }
            // If our parent left it ignored, exit statuses would be thrown away.
            libc::signal(SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, &raw mut previous);
            Self { blocked, previous }
        }
    }

    pub(crate) fn unblock_in(&self, command: &mut Command) {
        let previous = self.previous;
        // SAFETY: The call reads one set, and is allowed between fork and exec.
        unsafe {
            command.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &raw const previous, std::ptr::null_mut());
                Ok(())
            });
        }
    }

    /// Returns early with a signal, or with none if a child has ended.
    #[cfg(target_os = "linux")]
    pub(crate) fn wait(&self, timeout: Duration) -> Option<Signal> {
        let timeout = timeout.min(Duration::from_secs(3600));
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos().into(),
        };
        // SAFETY: Zeroes are a valid `siginfo_t`, and each pointer is to a live value of its type.
        let (number, origin) = unsafe {
            let mut info: libc::siginfo_t = zeroed();
            let number =
                libc::sigtimedwait(&raw const self.blocked, &raw mut info, &raw const timeout);
            (number, info.si_code)
        };
        let is_from_keyboard = matches!(origin, libc::SI_KERNEL | libc::SI_QUEUE)
            && matches!(number, libc::SIGINT | libc::SIGQUIT);
        (number > 0 && number != libc::SIGCHLD).then_some(Signal { number, is_from_keyboard })
    }

    #[cfg(not(target_os = "linux"))]
    pub(crate) fn wait(&self, timeout: Duration) -> Option<Signal> {
        std::thread::sleep(timeout);
        None
    }
}

/// Makes descendants whose parent has ended children of this process, and not of `init`.
pub(crate) fn adopt_orphans() {
    #[cfg(target_os = "linux")]
    // SAFETY: This option takes a number, and no pointer.
    unsafe {
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong);
    }
}

/// This process gets SIGTERM when its parent ends. It is allowed between fork and exec.
fn end_with(parent: u32) {
    // SAFETY: The calls take only numbers.
    unsafe {
        #[cfg(target_os = "linux")]
        libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGTERM as libc::c_ulong);
        if libc::getppid().cast_unsigned() != parent {
            libc::kill(libc::getpid(), libc::SIGTERM);
        }
    }
}

/// The command gets SIGTERM if this process is killed.
pub(crate) fn end_with_this_process(command: &mut Command) {
    let parent = std::process::id();
    // SAFETY: The function is allowed between fork and exec.
    unsafe {
        command.pre_exec(move || {
            end_with(parent);
            Ok(())
        });
    }
}

/// Returns the child's pid in the parent, and `None` in the child. The child gets SIGTERM when the
/// parent ends, and has this name. Call this before any thread is made.
pub(crate) fn fork(_name: &CStr) -> io::Result<Option<u32>> {
    let parent = std::process::id();
    // SAFETY: There is one thread, so the child finds no lock taken.
    match unsafe { libc::fork() } {
        ..0 => Err(io::Error::last_os_error()),
        0 => {
            end_with(parent);
            #[cfg(target_os = "linux")]
            // SAFETY: This option reads a string that ends with a zero.
            unsafe {
                libc::prctl(libc::PR_SET_NAME, _name.as_ptr());
            }
            Ok(None)
        }
        child => Ok(Some(child.cast_unsigned())),
    }
}

/// This process's group, unless its leader is outside the container, where no call can name it.
pub(crate) fn group() -> Option<i32> {
    // SAFETY: The call takes nothing.
    Some(unsafe { libc::getpgrp() }).filter(|&group| group > 0)
}

/// Moves this process to a group of its own, from which it may still write to the terminal.
pub(crate) fn leave_group() {
    // SAFETY: Zeroes are a valid set, and each pointer is to it or null.
    unsafe {
        let mut blocked = zeroed();
        libc::sigemptyset(&raw mut blocked);
        libc::sigaddset(&raw mut blocked, libc::SIGTTOU);
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const blocked, std::ptr::null_mut());
        libc::setpgid(0, 0);
    }
}

/// Forwards a signal so that the child's [`Signals::wait`] knows if it came from the keyboard.
pub(crate) fn relay(child: u32, signal: Signal) {
    #[cfg(target_os = "linux")]
    if signal.is_from_keyboard {
        let nothing = libc::sigval { sival_ptr: std::ptr::null_mut() };
        // SAFETY: The pointer is passed on as a number.
        unsafe { libc::sigqueue(child.cast_signed(), signal.number, nothing) };
        return;
    }
    send(child, signal.number);
}

/// Returns whether the signal was sent.
pub(crate) fn send(process: u32, signal: c_int) -> bool {
    // Zero and negative ids would mean whole groups.
    let Ok(process @ 1..) = libc::pid_t::try_from(process) else { return false };
    // SAFETY: The call takes only numbers.
    unsafe { libc::kill(process, signal) == 0 }
}

pub(crate) struct Reaped {
    pub(crate) process: u32,
    pub(crate) status: ExitStatus,
    /// The peak of the child, or of the largest descendant that it waited for.
    pub(crate) peak_rss_bytes: usize,
}

/// Reaps one child that has ended, if there is any.
pub(crate) fn reap() -> Option<Reaped> {
    let mut status = 0;
    // SAFETY: Zeroes are a valid `rusage`, and each pointer is to a live value of its type.
    let (process, usage) = unsafe {
        let mut usage: libc::rusage = zeroed();
        (libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut usage), usage)
    };
    (process > 0).then(|| Reaped {
        process: process.cast_unsigned(),
        status: ExitStatus::from_raw(status),
        peak_rss_bytes: (usage.ru_maxrss as usize) << 10,
    })
}

/// The processor time that this process has used.
pub(crate) fn cpu_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: The call writes one `timespec`, and is given one.
    unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &raw mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}
