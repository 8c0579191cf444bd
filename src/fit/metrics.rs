//! A file with one line for each step, however often the run is killed.
//!
//! Lines reach the disk before the checkpoint that they lead up to, and a run that resumes cuts off
//! those that came after its checkpoint.

use crate::error::{Error, Result};
use serde_json::Value;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

/// Ours are far shorter. It bounds what a damaged file can make us hold. A longer line is cut off as
/// damage, so one would take a new version of the folder's format.
const LONGEST_LINE: u64 = 1 << 12;
const END: &[u8] = b"}\n";

pub(super) struct Metrics {
    path: PathBuf,
    file: BufWriter<File>,
    /// Whether the file ends with the line of the step that the trainer is at.
    is_at_step: bool,
}

impl Metrics {
    /// Keeps the lines up to `step`. Also gives that step's line, or null.
    pub(super) fn open(path: &Path, step: u64) -> Result<(Self, Value)> {
        let open = || {
            let mut options = File::options();
            let mut file =
                options.read(true).write(true).create(true).truncate(false).open(path)?;
            let (length, last) = lines_up_to(&file, step)?;
            file.set_len(length)?;
            file.seek(SeekFrom::End(0))?;
            Ok((BufWriter::new(file), last))
        };
        let (file, last) = open().map_err(|cause| Error::io("open", path, &cause))?;
        let is_at_step = last["step"] == step;
        let last = if is_at_step { last } else { Value::Null };
        Ok((Self { path: path.into(), file, is_at_step }, last))
    }

    pub(super) fn add(&mut self, line: &Value) -> Result<()> {
        self.is_at_step = true;
        self.write(|file| writeln!(file, "{line}"))
    }

    /// Puts more keys into the last line, with a single write.
    pub(super) fn amend(&mut self, more: &Value) -> Result<()> {
        if !self.is_at_step {
            return Ok(());
        }
        let rest = format!("{more}\n").replacen('{', ",", 1);
        self.write(|file| {
            file.seek(SeekFrom::End(-(END.len() as i64)))?;
            file.write_all(rest.as_bytes())?;
            file.flush()
        })
    }

    /// For whoever follows the file.
    pub(super) fn flush(&mut self) -> Result<()> {
        self.write(BufWriter::flush)
    }

    pub(super) fn sync(&mut self) -> Result<()> {
        self.write(|file| file.flush().and_then(|()| file.get_ref().sync_data()))
    }

    fn write(&mut self, work: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
        work(&mut self.file).map_err(|cause| Error::io("write", &self.path, &cause))
    }
}

/// The length of the whole lines up to a step, and the last of them.
fn lines_up_to(file: &File, step: u64) -> io::Result<(u64, Value)> {
    let (mut reader, mut bytes) = (BufReader::new(file), Vec::new());
    let (mut length, mut last) = (0, Value::Null);
    loop {
        bytes.clear();
        reader.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut bytes)?;
        let line: Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if !bytes.ends_with(END) || line["step"].as_u64().is_none_or(|own| own > step) {
            return Ok((length, last));
        }
        (length, last) = (length + bytes.len() as u64, line);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn what_came_after_the_checkpoint_is_cut_off_even_if_it_is_half_a_line() -> Result<()> {
        let folder = tempfile::tempdir().unwrap();
        let (path, kept) = (folder.path().join("metrics"), "{\"step\":1}\n{\"step\":2}\n");
        for lost in ["", "{\"step\":3}\n{\"step\":4}\n", "{\"step\":3}", "{\"st", "\0\0\0"] {
            std::fs::write(&path, [kept, lost].concat()).unwrap();
            let (mut metrics, last) = Metrics::open(&path, 2)?;
            metrics.amend(&json!({"more": true}))?;
            metrics.add(&json!({"step": 3}))?;
            metrics.sync()?;
            assert_eq!(last, json!({"step": 2}));
            let text = std::fs::read_to_string(&path).unwrap();
            assert_eq!(text, "{\"step\":1}\n{\"step\":2,\"more\":true}\n{\"step\":3}\n");
        }
        Ok(())
    }
}
