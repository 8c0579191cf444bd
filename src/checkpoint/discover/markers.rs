//! The small files that say which checkpoint of a folder to serve, and that no more will come.

use crate::checkpoint::read::formats::text;
use crate::checkpoint::store;
use crate::error::Result;
use crate::stored;
use serde::{Deserialize, Deserializer, Serialize};
use std::path::{Path, PathBuf};

/// Says that no further checkpoint will come. A publisher writes the last one's name in it.
pub(crate) const FINISHED: &str = ".finished";
/// RL Coach's state file, which holds the prefix of a TensorFlow checkpoint and nothing else.
pub(super) const COACH_STATE: &str = ".coach_checkpoint";
pub(super) const TENSORFLOW_STATE: &str = "checkpoint";
pub(crate) const HOLD: &str = ".hold";
/// Hugging Face's libraries put it beside a model. Only its presence counts.
const CONFIGURATION: &str = "config.json";

/// All markers, in order of precedence. The first [`WITH_TEXT`] of them have contents to read.
pub(super) const ALL: [&str; 5] = [FINISHED, HOLD, COACH_STATE, TENSORFLOW_STATE, CONFIGURATION];
const WITH_TEXT: usize = 4;

#[derive(Clone, Default, PartialEq)]
pub(super) struct Markers {
    pub(super) finished: Option<String>,
    pub(super) hold: Option<String>,
    /// TensorFlow's or Coach's state file: its name and its text.
    pub(super) state: Option<(&'static str, String)>,
    pub(super) is_hugging_face: bool,
}

impl Markers {
    /// Reads those of [`ALL`] that the folder was seen to have.
    pub(super) fn read(folder: &Path, has: [bool; ALL.len()]) -> Result<Self> {
        let text =
            |marker: usize| if has[marker] { read(&folder.join(ALL[marker])) } else { Ok(None) };
        let (finished, hold) = (text(0)?, text(1)?);
        let state = text(2)?
            .map(|text| (COACH_STATE, text))
            .or(text(3)?.map(|text| (TENSORFLOW_STATE, text)));
        Ok(Self { finished, hold, state, is_hugging_face: has[WITH_TEXT] })
    }

    /// Says whether the markers that were read are still the ones that the folder has.
    pub(super) fn update_presence(
        &mut self,
        had: [bool; ALL.len()],
        has: [bool; ALL.len()],
    ) -> bool {
        self.is_hugging_face = has[WITH_TEXT];
        had[..WITH_TEXT] == has[..WITH_TEXT]
    }
}

/// The checkpoint that an operator has told all followers to serve.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Hold {
    pub(crate) step: u64,
    /// Tells apart two runs that reach the same step, as when a trainer has gone back.
    #[serde(default, deserialize_with = "number_or_none")]
    pub(crate) generation: Option<u64>,
}

fn number_or_none<'de, D: Deserializer<'de>>(field: D) -> Result<Option<u64>, D::Error> {
    serde_json::Value::deserialize(field).map(|value| value.as_u64())
}

impl Hold {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        stored::HOLD.parse_json(text.as_bytes())
    }

    pub(crate) fn covers(self, generation: Option<u64>, step: Option<u64>) -> bool {
        step == Some(self.step) && self.generation.is_none_or(|own| generation == Some(own))
    }
}

pub(crate) fn read(path: &Path) -> Result<Option<String>> {
    Ok(store::read_start(path, 64 << 10)?.map(|bytes| text(&bytes)))
}

/// The index file that a state file names as newest, less its folder, which may be another host's.
pub(super) fn newest_index(state_file: &str, text: &str) -> Option<String> {
    let prefix = match state_file {
        COACH_STATE => text.trim().lines().next()?.trim().into(),
        _ => text.lines().find_map(|line| {
            let value = line
                .trim()
                .strip_prefix("model_checkpoint_path")?
                .trim_start()
                .strip_prefix(':')?;
            parse_quoted(value.trim_start())
        })?,
    };
    prefix.rsplit(['/', '\\']).next().map(|name| format!("{name}.index"))
}

/// Parses a string in protobuf's text format, which may give any byte in octal or hexadecimal.
fn parse_quoted(literal: &str) -> Option<String> {
    let (&quote, mut rest) =
        literal.as_bytes().split_first().filter(|(quote, _)| b"\"'".contains(quote))?;
    let mut bytes = Vec::new();
    let number = |rest: &mut &[u8], radix: u32, max_digits: usize| {
        let count = rest
            .iter()
            .take(max_digits)
            .take_while(|&&digit| char::from(digit).is_digit(radix))
            .count();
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

/// A state file means its folder. Its text is checked, since a checkpoint may have the same name.
pub(super) fn folder_of_state_file(path: &Path) -> Option<PathBuf> {
    let name =
        path.file_name()?.to_str().filter(|name| [COACH_STATE, TENSORFLOW_STATE].contains(name))?;
    newest_index(name, &read(path).ok()??).map(|_| store::folder_of(path).into())
}
