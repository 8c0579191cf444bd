//! The model, data and flags that a run was started with. They are stored as `fit.json`, and the
//! model's file and each checkpoint have a copy.

use super::Normalization;
use crate::error::{Error, Result, ensure};
use crate::stored;
use crate::tensor::bracketed;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::Path;

pub(super) const CONFIG_FILE: &str = "fit.json";
const FIRST_START_FLAGS: [&str; 2] = ["--weights", "--new-head"];

/// Keeps a run from resuming with other settings, and tells `eval` how to read its data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct FitConfig {
    pub(crate) model: String,
    /// The size of the data set. The loader's position identifies it more exactly.
    pub(crate) samples: u64,
    pub(crate) dtype: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) classes: usize,
    /// The names in the order of the labels, or empty if the classes are just numbers.
    pub(crate) class_names: Vec<String>,
    // These may be null. Left to itself, serde would also accept a file that has lost them.
    #[serde(deserialize_with = "Option::deserialize")]
    pub(crate) size: Option<[usize; 2]>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub(crate) resize: Option<usize>,
    #[serde(deserialize_with = "Option::deserialize")]
    pub(crate) normalization: Option<Normalization>,
    /// The value of each flag that decides the weights, if it has one. Stored runs lack the flags
    /// that came after them, so a new one belongs here only where it is not at its default.
    pub(crate) settings: BTreeMap<String, String>,
}

impl FitConfig {
    /// Reads a folder's `fit.json`, if it has one.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(CONFIG_FILE);
        let bytes = match std::fs::read(&path) {
            Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => return Ok(None),
            other => other.map_err(|cause| Error::io("read", &path, &cause))?,
        };
        stored::FIT.parse_json(&bytes).map(Some).map_err(|cause| cause.context(path.display()))
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let json = stored::FIT.to_json(self);
        crate::files::replace(&folder.join(CONFIG_FILE), |file| writeln!(file, "{json:#}"))
    }

    /// The copy for files that travel. It has no path, and is the same in every start of a run.
    pub(super) fn portable(&self) -> Self {
        let mut copy = self.clone();
        copy.settings.retain(|flag, _| !FIRST_START_FLAGS.contains(&&flag[..]));
        copy
    }

    /// Refuses to resume the run that began with `first`, if it differs from this one.
    pub(super) fn check_same_run(&self, first: &Self) -> Result<()> {
        for (kind, then, now) in [
            ("model", &first.model, &self.model),
            ("data set", &first.describe_data(), &self.describe_data()),
        ] {
            ensure!(then == now, Mismatch, "it is of another {kind}: {then}, not {now}");
        }
        ensure!(
            crate::data::are_same_classes(&first.class_names, &self.class_names),
            Mismatch,
            "it is of another data set, whose classes are {}",
            crate::error::quoted(&first.class_names)
        );
        let (then, now) = (first.flags(), self.flags());
        let mut differing: Vec<&String> = then.keys().chain(now.keys()).collect();
        differing.retain(|&flag| then.get(flag) != now.get(flag));
        // A run that resumes does not read these again.
        differing.retain(|&flag| now.contains_key(flag) || !FIRST_START_FLAGS.contains(&&flag[..]));
        differing.sort();
        differing.dedup();
        let shown = |flags: &BTreeMap<String, String>| {
            let one =
                |flag| flags.get(flag).map_or(format!("no {flag}"), |v| format!("{flag} {v}"));
            differing.iter().copied().map(one).collect::<Vec<_>>().join(" ")
        };
        ensure!(
            differing.is_empty(),
            Mismatch,
            "it was started with {}, and this command has {}",
            shown(&then),
            shown(&now)
        );
        Ok(())
    }

    pub(crate) fn describe_data(&self) -> String {
        format!("{} samples of {}{}", self.samples, self.dtype, bracketed(&self.shape))
    }

    fn flags(&self) -> BTreeMap<String, String> {
        let mut flags = self.settings.clone();
        flags.insert("--classes".into(), self.classes.to_string());
        flags.extend(self.normalization.iter().map(|how| ("--normalize".into(), how.to_string())));
        flags
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_file_is_written_again_as_it_was_and_needs_every_key() -> Result<()> {
        for golden in ["tests/golden/1/fit", "tests/golden/1/crops"].map(Path::new) {
            let copy = tempfile::tempdir().unwrap();
            FitConfig::read(golden)?.unwrap().write(copy.path())?;
            let text = |folder: &Path| std::fs::read_to_string(folder.join(CONFIG_FILE)).unwrap();
            assert_eq!(text(copy.path()), text(golden));

            let whole: serde_json::Map<_, _> = text(golden).parse().unwrap();
            for key in whole.keys() {
                let damaged = text(golden).replace(&format!("\"{key}\""), "\"lost\"");
                let refusal = stored::FIT.parse_json::<FitConfig>(damaged.as_bytes()).unwrap_err();
                assert_eq!(refusal.kind(), crate::error::ErrorKind::Corrupt, "{key}");
            }
        }
        Ok(())
    }
}
