//! Asking Linux whether anyone has a file open for writing.

use std::fs::File;
#[cfg(target_os = "linux")]
use std::os::fd::AsRawFd;

/// Whether any program has a file open for writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writers {
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Open,
    Closed,
    /// There is no way to ask: the file is another user's or on a network, or there are no leases.
    Unknown,
}

/// `file` is open for reading.
pub(crate) fn writers(file: &File) -> Writers {
    if is_on_local_disk(file) { writers_on_this_machine(file) } else { Writers::Unknown }
}

/// Whether [`writers`] gives `Open`. Where it does not, this takes one system call less.
pub(crate) fn has_writer(file: &File) -> bool {
    writers_on_this_machine(file) == Writers::Open && is_on_local_disk(file)
}

/// The kernel grants a read lease only while the file has no writer.
#[cfg(target_os = "linux")]
#[expect(unsafe_code)]
fn writers_on_this_machine(file: &File) -> Writers {
    /// The `libc` crate lacks this constant.
    const F_SETSIG: libc::c_int = 10;
    // SAFETY: These commands take an open descriptor and a number.
    let control =
        |command, number: libc::c_int| unsafe { libc::fcntl(file.as_raw_fd(), command, number) };
    // A writer that comes during the lease raises a signal. SIGIO kills, and SIGURG is ignored.
    if control(F_SETSIG, libc::SIGURG) != 0 {
        return Writers::Unknown;
    }
    if control(libc::F_SETLEASE, libc::F_RDLCK) == 0 {
        control(libc::F_SETLEASE, libc::F_UNLCK);
        return Writers::Closed;
    }
    match std::io::Error::last_os_error().raw_os_error() {
        Some(libc::EAGAIN) => Writers::Open,
        _ => Writers::Unknown,
    }
}

#[cfg(target_os = "linux")]
#[expect(unsafe_code)]
fn is_on_local_disk(file: &File) -> bool {
    /// ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs. On others, such as NFS and
    /// FUSE, a lease says nothing about other machines.
    const LOCAL: [u32; 8] = [
        0xef53, 0x58465342, 0x9123683e, 0x01021994, 0x794c7630, 0x2fc12fc1, 0xf2f52010, 0xca451a4e,
    ];
    let mut system = std::mem::MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: The call fills the `statfs`, which is read only if it succeeds.
    unsafe {
        libc::fstatfs(file.as_raw_fd(), system.as_mut_ptr()) == 0
            && LOCAL.contains(&(system.assume_init().f_type as u32))
    }
}

#[cfg(not(target_os = "linux"))]
fn writers_on_this_machine(_file: &File) -> Writers {
    Writers::Unknown
}

#[cfg(not(target_os = "linux"))]
fn is_on_local_disk(_file: &File) -> bool {
    false
}
