//! Has the disk work while a large file is still being written, so that its sync finds little to do.

use std::fs::File;
use std::io::{self, Write};

/// Write-back starts each time that the file has grown by this much.
const STRIDE: u64 = 2 << 20;

pub(super) struct EarlyWriteBack {
    file: File,
    length: u64,
}

impl EarlyWriteBack {
    /// The file is empty.
    pub(super) fn new(file: File) -> Self {
        Self { file, length: 0 }
    }

    pub(super) fn sync(self) -> io::Result<()> {
        self.file.sync_all()
    }

    /// It is only a hint, and does not wait, so any failure of the disk is left for the sync to report.
    fn start_last_stride(&self) {
        #[cfg(target_os = "linux")]
        {
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&self.file);
            let start = (self.length - STRIDE) as _;
            #[expect(unsafe_code)]
            // SAFETY: The call takes an open descriptor and no address.
            unsafe {
                libc::sync_file_range(descriptor, start, STRIDE as _, libc::SYNC_FILE_RANGE_WRITE)
            };
        }
    }
}

impl Write for EarlyWriteBack {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let room = (STRIDE - self.length % STRIDE) as usize;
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
