//! `metrics.jsonl`: a JSON object on each line, with the `step` that it belongs to.
//!
//! Lines reach the disk before the checkpoint that they lead up to, and a run that resumes cuts off
//! those that came after its checkpoint. So no step is doubled or lost, however often it is killed.

use crate::error::{Error, Result};
use crate::stored;
use serde::{Deserialize, Serialize};
use std::fs::File;
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// The log is read in blocks of this size, which bounds the memory that a damaged one takes. A longer
/// line counts as damage, so one would need a new version of the format.
const LONGEST_LINE: u64 = if cfg!(test) { 1 << 9 } else { 1 << 20 };
const LINE_END: &[u8] = b"}\n";

pub(crate) struct MetricsLog {
    path: PathBuf,
    file: BufWriter<File>,
    /// The last line when the log was opened, if it belonged to the step that the run resumed from.
    resumed_line: Option<Vec<u8>>,
    ends_at_current_step: bool,
    is_synced: bool,
}

/// The keys that every line has.
#[derive(Deserialize)]
struct LineHeader {
    format: Option<u64>,
    step: Option<u64>,
}

struct FoundLine {
    header: LineHeader,
    bytes: Vec<u8>,
    /// The offset in the file after the line.
    end: u64,
}

/// Refuses a log that a later release has written to.
pub(super) fn check_version(path: &Path) -> Result<()> {
    if !path.is_file() {
        return Ok(());
    }
    let last = File::open(path).and_then(|file| find_last_line(&file, |it| it.format > Some(0)));
    let Some(last) = last.map_err(|cause| Error::io("read", path, &cause))? else { return Ok(()) };
    stored::METRICS.check(last.header.format).map_err(|cause| cause.context(path.display()))
}

impl MetricsLog {
    /// Opens the log to append to, and cuts off all that follows the last line up to `step`.
    pub(super) fn open(path: &Path, step: u64) -> Result<Self> {
        let open = || {
            let mut options = File::options();
            let mut file =
                options.read(true).write(true).create(true).truncate(false).open(path)?;
            let last = find_last_line(&file, |line| line.step.is_some_and(|own| own <= step))?;
            file.set_len(last.as_ref().map_or(0, |last| last.end))?;
            file.seek(SeekFrom::End(0))?;
            Ok((BufWriter::new(file), last))
        };
        let (file, last) = open().map_err(|cause| Error::io("open", path, &cause))?;
        let resumed_line = last.filter(|it| it.header.step == Some(step)).map(|it| it.bytes);
        let ends_at_current_step = resumed_line.is_some();
        Ok(Self { path: path.into(), file, resumed_line, ends_at_current_step, is_synced: true })
    }

    /// What the log says of the step that the run resumed from.
    pub(crate) fn resumed_line<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        serde_json::from_slice(self.resumed_line.as_ref()?).ok()
    }

    /// `metrics` must have a `step`. The line stays in a buffer until the next flush.
    pub(crate) fn append(&mut self, metrics: &impl Serialize) -> Result<()> {
        let mut line = stored::to_json(metrics);
        line["format"] = stored::METRICS.version.into();
        (self.ends_at_current_step, self.is_synced) = (true, false);
        self.write(|file| file.write_all(format!("{line}\n").as_bytes()))
    }

    /// Adds keys to the current step's line, with a single write.
    pub(crate) fn extend_last_line(&mut self, metrics: &impl Serialize) -> Result<()> {
        if !self.ends_at_current_step {
            return Ok(());
        }
        let keys = format!("{}\n", stored::to_json(metrics)).replacen('{', ",", 1);
        self.is_synced = false;
        self.write(|file| {
            file.seek(SeekFrom::End(-(LINE_END.len() as i64)))?;
            file.write_all(keys.as_bytes())?;
            file.flush()
        })
    }

    /// Shows the new lines to whoever follows the file.
    pub(crate) fn flush(&mut self) -> Result<()> {
        self.write(BufWriter::flush)
    }

    /// A job saves far more often than it logs, so this is free where nothing is new.
    pub(super) fn sync(&mut self) -> Result<()> {
        if !self.is_synced {
            self.write(|file| file.flush().and_then(|()| file.get_ref().sync_data()))?;
            self.is_synced = true;
        }
        Ok(())
    }

    fn write(&mut self, work: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
        work(&mut self.file).map_err(|cause| Error::io("write", &self.path, &cause))
    }
}

/// Searches from the end. So a resume takes no longer as the log grows, and a damaged line in the
/// middle does not cost the good ones after it.
fn find_last_line(
    file: &File,
    is_wanted: impl Fn(&LineHeader) -> bool,
) -> io::Result<Option<FoundLine>> {
    let (mut end, mut block) = (file.metadata()?.len(), Vec::new());
    while end > 0 {
        let (block_start, block_end) = (end.saturating_sub(LONGEST_LINE), end);
        block.resize((block_end - block_start) as usize, 0);
        file.read_exact_at(&mut block, block_start)?;
        let mut lines = block.split_inclusive(|&byte| byte == b'\n');
        if block_start > 0 {
            // This line may begin before the block, so the next block ends with it.
            lines.next();
        }
        for line in lines.rev() {
            let header = serde_json::from_slice(line).ok().filter(|_| line.ends_with(LINE_END));
            if let Some(header) = header.filter(&is_wanted) {
                return Ok(Some(FoundLine { header, bytes: line.into(), end }));
            }
            end -= line.len() as u64;
        }
        if end == block_end {
            end = block_start;
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};

    #[test]
    fn only_what_came_after_the_checkpoint_is_cut_off_even_if_it_is_half_a_line() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("metrics");
        let (many_lines, zeros) = ("{\"step\":3}\n".repeat(999), "\0".repeat(2000));
        let long_line = format!("{zeros}}}\n{many_lines}");
        // A killed job of an earlier release may have left half a line in the middle.
        for earlier in ["", "{\"step\":1}\n", "{\"st\n{\"step\":7}\n", &long_line] {
            for lost in ["", &many_lines, "{\"step\":3}", "{\"st", &zeros, &long_line] {
                std::fs::write(&path, [earlier, "{\"step\":2}\n", lost].concat()).unwrap();
                let mut log = MetricsLog::open(&path, 2)?;
                log.extend_last_line(&json!({"more": true}))?;
                log.append(&json!({"step": 3}))?;
                log.sync()?;
                assert_eq!(log.resumed_line::<Value>(), Some(json!({"step": 2})));
                let added = "{\"step\":2,\"more\":true}\n{\"format\":1,\"step\":3}\n";
                assert_eq!(std::fs::read_to_string(&path).unwrap(), [earlier, added].concat());
            }
        }
        Ok(())
    }
}
