//! The small files in which a trainer says which checkpoint is its newest, and that it has finished.

use crate::checkpoint::store;
use crate::error::{ErrorKind, Result};
use std::path::{Path, PathBuf};

/// Says that no further checkpoint will come. Ours holds the name of the last one.
pub(crate) const FINISHED: &str = ".finished";
/// Holds the prefix of a TensorFlow checkpoint, and nothing else.
pub(super) const COACH_STATE: &str = ".coach_checkpoint";
pub(super) const TENSORFLOW_STATE: &str = "checkpoint";

/// The start of a file, or `None` if there is no such file.
pub(super) fn read_start(path: &Path, most: usize) -> Result<Option<Vec<u8>>> {
    let read = store::of(path)?.open(path).and_then(|blob| {
        let Some(mut blob) = blob else { return Ok(None) };
        let mut bytes = vec![0; most.min(blob.fingerprint().length as usize)];
        match blob.read_at(&mut bytes, 0) {
            // It is rewritten in place, and would have been found empty a moment later.
            _ if !blob.is_unchanged() => Ok(Some(Vec::new())),
            outcome => outcome.map(|()| Some(bytes)),
        }
    });
    read.or_else(|cause| match cause.kind() {
        ErrorKind::NotFound | ErrorKind::InvalidArgument => Ok(None),
        ErrorKind::Incomplete => Ok(Some(Vec::new())),
        _ => Err(cause),
    })
}

pub(super) fn read(path: &Path) -> Result<Option<String>> {
    Ok(read_start(path, 64 << 10)?.map(|bytes| text(&bytes)))
}

/// UTF-8, or UTF-16 behind a byte order mark as PowerShell writes it.
pub(crate) fn text(bytes: &[u8]) -> String {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(
            &bytes.as_chunks().0.iter().map(|&pair| unit(pair)).collect::<Vec<_>>(),
        )
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into(),
    }
}

/// The name of the index that a state file calls newest. Any folder in it may be another machine's.
pub(super) fn newest_index(state_file: &str, text: &str) -> Option<String> {
    let prefix = match state_file {
        COACH_STATE => text.trim().lines().next()?.trim().into(),
        _ => text.lines().find_map(|line| {
            let value = line
                .trim()
                .strip_prefix("model_checkpoint_path")?
                .trim_start()
                .strip_prefix(':')?;
            unquoted(value.trim_start())
        })?,
    };
    prefix.rsplit(['/', '\\']).next().map(|name| format!("{name}.index"))
}

/// A string of protobuf's text format, which may give any byte in octal or hexadecimal.
fn unquoted(literal: &str) -> Option<String> {
    let (&quote, mut rest) =
        literal.as_bytes().split_first().filter(|(quote, _)| b"\"'".contains(quote))?;
    let mut bytes = Vec::new();
    let number = |rest: &mut &[u8], radix: u32, most: usize| {
        let count =
            rest.iter().take(most).take_while(|&&digit| char::from(digit).is_digit(radix)).count();
        u8::from_str_radix(str::from_utf8(rest.split_off(..count)?).ok()?, radix).ok()
    };
    loop {
        let byte = match (*rest.split_off_first()?, rest.first()) {
            (byte, _) if byte == quote => return Some(String::from_utf8_lossy(&bytes).into()),
            (b'\\', Some(b'0'..=b'7')) => number(&mut rest, 8, 3)?,
            (b'\\', Some(b'x')) => rest.split_off_first().and_then(|_| number(&mut rest, 16, 2))?,
            (b'\\', _) => *rest.split_off_first()?,
            (byte, _) => byte,
        };
        bytes.push(byte);
    }
}

/// A state file stands for its folder. Some trainers give a checkpoint the same name.
pub(crate) fn folder_of_state_file(path: &Path) -> Option<PathBuf> {
    let name =
        path.file_name()?.to_str().filter(|name| [COACH_STATE, TENSORFLOW_STATE].contains(name))?;
    newest_index(name, &read(path).ok()??).map(|_| store::folder_of(path).into())
}
