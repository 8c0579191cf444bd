//! What a run's weights were made from. It is `fit.json`, and the model's file and each checkpoint
//! have a copy.

use super::Normalization;
use crate::error::{Error, Result, ensure, error};
use crate::stored;
use crate::tensor::bracketed;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::io::ErrorKind::{NotADirectory, NotFound};
use std::path::Path;

pub(super) const CARD_FILE: &str = "fit.json";
const ONLY_FOR_THE_START: [&str; 2] = ["--weights", "--new-head"];

/// It keeps a run from resuming as another, and tells an evaluation how to read its data.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Card {
    pub(crate) model: String,
    /// The loader's position tells the rest of the data.
    pub(crate) samples: u64,
    pub(crate) dtype: String,
    pub(crate) shape: Vec<usize>,
    pub(crate) classes: usize,
    /// By label, or none.
    pub(crate) class_names: Vec<String>,
    pub(crate) size: Option<[usize; 2]>,
    pub(crate) resize: Option<usize>,
    pub(crate) normalization: Option<Normalization>,
    /// The value of each flag that decides the weights, if it has one. Stored runs lack the flags
    /// that came after them, so a new one belongs here only where it is not at its default.
    pub(crate) settings: BTreeMap<String, String>,
}

impl Card {
    /// That of a folder, if it has one.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(CARD_FILE);
        let bytes = match std::fs::read(&path) {
            Err(cause) if matches!(cause.kind(), NotFound | NotADirectory) => return Ok(None),
            other => other.map_err(|cause| Error::io("read", &path, &cause))?,
        };
        let json = serde_json::from_slice(&bytes).unwrap_or_default();
        Self::from_json(&json).map(Some).map_err(|cause| cause.context(path.display()))
    }

    pub(super) fn from_json(json: &Value) -> Result<Self> {
        stored::FIT.check(json["version"].as_u64())?;
        Self::parse(json).ok_or_else(|| error!(Corrupt, "it is damaged"))
    }

    fn parse(json: &Value) -> Option<Self> {
        macro_rules! field {
            ($key:literal) => {
                serde_json::from_value(json.get($key)?.clone()).ok()?
            };
        }
        let normalization: Option<String> = field!("normalization");
        Some(Self {
            model: field!("model"),
            samples: field!("samples"),
            dtype: field!("dtype"),
            shape: field!("shape"),
            classes: field!("classes"),
            class_names: field!("class_names"),
            size: field!("size"),
            resize: field!("resize"),
            normalization: normalization.map(|text| text.parse()).transpose().ok()?,
            settings: field!("settings"),
        })
    }

    pub(super) fn to_json(&self) -> Value {
        json!({
            "version": stored::FIT.version,
            "model": self.model, "samples": self.samples, "dtype": self.dtype, "shape": self.shape,
            "classes": self.classes, "class_names": self.class_names,
            "size": self.size, "resize": self.resize,
            "normalization": self.normalization.as_ref().map(Normalization::to_string),
            "settings": self.settings,
        })
    }

    pub(super) fn write(&self, folder: &Path) -> Result<()> {
        let json = self.to_json();
        crate::files::replace(&folder.join(CARD_FILE), |file| writeln!(file, "{json:#}"))
    }

    /// The copy for files that travel. It has no path, and is the same in every start of a run.
    pub(super) fn portable(&self) -> Self {
        let mut copy = self.clone();
        copy.settings.retain(|flag, _| !ONLY_FOR_THE_START.contains(&&flag[..]));
        copy
    }

    /// Says how the run that began with `first` differs from this one.
    pub(super) fn check_follows(&self, first: &Self) -> Result<()> {
        for (kind, then, now) in
            [("model", &first.model, &self.model), ("data set", &first.data(), &self.data())]
        {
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
        differing
            .retain(|&flag| now.contains_key(flag) || !ONLY_FOR_THE_START.contains(&&flag[..]));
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

    pub(crate) fn data(&self) -> String {
        format!("{} samples of {}{}", self.samples, self.dtype, bracketed(&self.shape))
    }

    fn flags(&self) -> BTreeMap<String, String> {
        let mut flags = self.settings.clone();
        flags.insert("--classes".into(), self.classes.to_string());
        flags.extend(self.normalization.iter().map(|how| ("--normalize".into(), how.to_string())));
        flags
    }
}
