//! What the names of files say: which are stray, which belong together, and which are one label.

use crate::error::{Error, Result};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::DirEntry;
use std::ops::Range;
use std::path::Path;
use unicode_normalization::UnicodeNormalization;

pub(super) const SAMPLES: [&str; 9] =
    ["x", "xs", "images", "image", "imgs", "inputs", "features", "samples", "data"];
pub(super) const LABELS: [&str; 6] = ["y", "ys", "labels", "label", "targets", "target"];

/// A folder's entries in no order, without what systems and editors leave there.
pub(super) fn entries(folder: &Path) -> Result<impl Iterator<Item = Result<DirEntry>>> {
    let failed = |cause| Error::io("list", folder, &cause);
    let is_stray = |entry: &DirEntry| {
        let name = entry.file_name();
        name.as_encoded_bytes().starts_with(b".")
            || ["__MACOSX", "__pycache__", "@eaDir", "lost+found"]
                .iter()
                .any(|&stray| name == stray)
    };
    let entries = std::fs::read_dir(folder).map_err(failed)?;
    Ok(entries
        .filter(move |entry| !entry.as_ref().is_ok_and(is_stray))
        .map(move |entry| entry.map_err(failed)))
}

pub(super) fn has_extension(path: impl AsRef<Path>, extensions: &[&str]) -> bool {
    let is_known = |found: &OsStr| extensions.iter().any(|known| found.eq_ignore_ascii_case(known));
    path.as_ref().extension().is_some_and(is_known)
}

pub(super) fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

/// The byte range of each word in a name. A capital after a small letter starts a word, as in
/// `trainX`.
pub(super) fn words(name: &str) -> impl Iterator<Item = Range<usize>> {
    let bytes = name.as_bytes();
    let joins = move |at: usize| {
        at > 0
            && bytes[at - 1].is_ascii_alphabetic()
            && bytes.get(at).is_some_and(u8::is_ascii_alphabetic)
            && !(bytes[at - 1].is_ascii_lowercase() && bytes[at].is_ascii_uppercase())
    };
    let starts = (0..bytes.len()).filter(move |&at| bytes[at].is_ascii_alphabetic() && !joins(at));
    starts.map(move |start| start..(start + 1..).find(|&at| !joins(at)).unwrap_or(bytes.len()))
}

/// A file name with one of the `known` words taken out, for each that it has. Files of samples and
/// of labels are a pair if they have such a key in common.
pub(super) fn pairing_keys(name: &str, known: &[&str]) -> impl Iterator<Item = String> {
    let found = known.iter().flat_map(move |known| {
        words(name).filter(move |word| name[word.clone()].eq_ignore_ascii_case(known))
    });
    found.map(|word| format!("{}*{}", &name[..word.start], &name[word.end..]).to_lowercase())
}

/// Spreadsheets, pandas and NumPy write 3 as `3.0`, `3,00` or `3.000e+00`.
pub(super) fn number(label: &str) -> Option<i64> {
    if label.contains("e+") || label.contains("E+") {
        return label.parse().ok().filter(|float: &f64| float.fract() == 0.0).map(|f| f as i64);
    }
    let (whole, decimals) = label.split_once(['.', ',']).unwrap_or((label, ""));
    // Three zeros could be a thousand.
    whole
        .parse()
        .ok()
        .filter(|_| decimals.len() != 3 && decimals.bytes().all(|digit| digit == b'0'))
}

/// The one spelling of all that look like this label: composed, as Windows types it and macOS may not
/// store it, with single plain spaces, and without marks that cannot be seen.
pub(super) fn canonical(label: &str) -> String {
    // The joiners are not among them, since they change how letters and emoji look.
    let is_invisible = |c: &char| {
        matches!(c, '\u{ad}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{202a}'..='\u{202e}')
            || matches!(c, '\u{2060}' | '\u{2066}'..='\u{2069}' | '\u{feff}')
    };
    let visible: String = label.chars().filter(|c| !is_invisible(c)).nfc().collect();
    visible.split_whitespace().collect::<Vec<_>>().join(" ")
}

/// Compares the [`canonical`] spellings, since stored names may have any.
pub(crate) fn are_same_classes(a: &[String], b: &[String]) -> bool {
    a.iter().map(|name| canonical(name)).eq(b.iter().map(|name| canonical(name)))
}

/// Finds a label among the names of classes.
pub(super) struct ClassIndex {
    by_name: HashMap<String, usize>,
    /// If all names are numbers, `01` and `1.0` are the class `1`.
    by_value: HashMap<i64, usize>,
}

impl ClassIndex {
    pub(super) fn new(names: &[String]) -> Self {
        let numbered = || names.iter().enumerate().rev();
        let spellings = numbered().map(|(at, name)| (canonical(name), at));
        let exact = numbered().map(|(at, name)| (name.clone(), at));
        let values = numbered().map(|(at, name)| Some((number(&canonical(name))?, at)));
        let by_value = values.collect::<Option<_>>().unwrap_or_default();
        Self { by_name: spellings.chain(exact).collect(), by_value }
    }

    pub(super) fn has_only_numbers(&self) -> bool {
        !self.by_value.is_empty()
    }

    pub(super) fn find(&self, label: &str) -> Option<usize> {
        let plain = canonical(label);
        let named = self.by_name.get(label).or_else(|| self.by_name.get(&plain));
        named.or_else(|| self.by_value.get(&number(&plain)?)).copied()
    }
}
