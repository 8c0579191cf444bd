//! Has the disk work while a large file is still being written, so that its sync finds little to do.

use std::fs::File;
use std::io::{self, Write};
use std::ops::RangeInclusive;

/// Write-back starts each time that the file has grown by an eighth, within these bounds. The disk
/// should start soon on a small file, and is faster with long requests on a large one.
const STRIDES: RangeInclusive<u64> = 512 << 10..=8 << 20;

pub(super) struct EarlyWriteBack {
    file: File,
    length: u64,
    /// Where the bytes begin whose write-back has not been started.
    started: u64,
    /// Where the blocks end that were allocated ahead of their bytes.
    allocated: u64,
}

impl EarlyWriteBack {
    /// The file is empty.
    pub(super) fn new(file: File) -> Self {
        Self { file, length: 0, started: 0, allocated: 0 }
    }

    pub(super) fn sync(self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// Allocates the blocks for a long write at once, which is quicker than one by one. It is only a
    /// hint, so a full disk is left for the write to report.
    fn allocate(&mut self, bytes: u64) {
        if bytes < *STRIDES.start() || self.length < self.allocated {
            return;
        }
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::{FallocateFlags, fallocate};
            fallocate(&self.file, FallocateFlags::KEEP_SIZE, self.length, bytes).ok();
        }
        self.allocated = self.length + bytes;
    }

    /// It is only a hint, and does not wait, so any failure of the disk is left for the sync to report.
    fn start_last_stride(&mut self) {
        #[cfg(target_os = "linux")]
        {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&self.file);
            let (start, length) = (self.started as _, (self.length - self.started) as _);
            #[expect(unsafe_code)]
            // SAFETY: The call takes an open descriptor and no address.
            unsafe {
                libc::sync_file_range(descriptor, start, length, libc::SYNC_FILE_RANGE_WRITE)
            };
        }
        self.started = self.length;
    }
}

impl Write for EarlyWriteBack {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.allocate(bytes.len() as u64);
        let stride = (self.started / 8).next_power_of_two().clamp(*STRIDES.start(), *STRIDES.end());
        let room = (self.started + stride - self.length) as usize;
        let written = self.file.write(&bytes[..bytes.len().min(room)])?;
        self.length += written as u64;
        if written == room {
            self.start_last_stride();
        }
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
