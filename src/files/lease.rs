//! Asking Linux whether anyone has a file open for writing.

use std::fs::File;

/// Whether any program has a file open for writing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Writers {
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Open,
    Closed,
    /// There is no way to ask: the file is another user's or on a network, or there are no leases.
    Unknown,
}

/// The kernel grants a read lease only while the file has no writer. `file` is open for reading.
#[cfg(target_os = "linux")]
#[expect(unsafe_code)]
pub(crate) fn writers(file: &File) -> Writers {
    use std::os::fd::AsRawFd;
    /// The `libc` crate lacks this constant.
    const F_SETSIG: libc::c_int = 10;
    /// ext4, XFS, Btrfs, tmpfs, overlayfs, ZFS, F2FS and bcachefs. On others, such as NFS and
    /// FUSE, a lease says nothing about other machines.
    const LOCAL: [u32; 8] = [
        0xef53, 0x58465342, 0x9123683e, 0x01021994, 0x794c7630, 0x2fc12fc1, 0xf2f52010, 0xca451a4e,
    ];
    let descriptor = file.as_raw_fd();
    // SAFETY: These commands take an open descriptor and a number.
    let control =
        |command, number: libc::c_int| unsafe { libc::fcntl(descriptor, command, number) };
    let mut system = std::mem::MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: The call fills the `statfs`, which is read only if it succeeds.
    let is_local = unsafe {
        libc::fstatfs(descriptor, system.as_mut_ptr()) == 0
            && LOCAL.contains(&(system.assume_init().f_type as u32))
    };
    // A writer that comes during the lease raises a signal. SIGIO kills, and SIGURG is ignored.
    if !is_local || control(F_SETSIG, libc::SIGURG) != 0 {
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

#[cfg(not(target_os = "linux"))]
pub(crate) fn writers(_file: &File) -> Writers {
    Writers::Unknown
}
