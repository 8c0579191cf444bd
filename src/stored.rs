//! The formats that we store, and their versions. docs/compatibility.md describes them, and
//! tests/golden has a file of each version.

use crate::error::{Result, ensure, error};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

pub(crate) struct Format {
    name: &'static str,
    /// The version that is written. All earlier ones stay readable.
    pub(crate) version: u64,
}

pub(crate) const CHECKPOINT: Format = Format { name: "checkpoint", version: 1 };
pub(crate) const DELTA: Format = Format { name: "delta", version: 1 };
pub(crate) const HOLD: Format = Format { name: "hold", version: 1 };
pub(crate) const TRAINER: Format = Format { name: "trainer state", version: 1 };
pub(crate) const MANIFEST: Format = Format { name: "model manifest", version: 1 };
/// Its version must also rise if a seed comes to give another order.
pub(crate) const POSITION: Format = Format { name: "data position", version: 1 };
pub(crate) const PACK: Format = Format { name: "pack", version: 1 };
pub(crate) const FIT: Format = Format { name: "fit folder", version: 1 };
pub(crate) const AGENT: Format = Format { name: "agent folder", version: 1 };
pub(crate) const METRICS: Format = Format { name: "metrics", version: 1 };

impl Format {
    /// Call this before reading anything else, since a later version may differ in all the rest.
    pub(crate) fn check(&self, found: Option<u64>) -> Result<()> {
        let (name, version, found) = (self.name, self.version, found.unwrap_or(0));
        ensure!(found > 0, Corrupt, "it has no version of the {name} format, so it is damaged");
        ensure!(
            found <= version,
            Unsupported,
            "it has version {found} of the {name} format, and steadygraph {} reads up to version \
             {version}; upgrade steadygraph",
            env!("CARGO_PKG_VERSION")
        );
        Ok(())
    }

    /// `value` as a JSON object with this format's `version` in it.
    pub(crate) fn to_json(&self, value: &impl Serialize) -> Value {
        let mut json = to_json(value);
        json["version"] = self.version.into();
        json
    }

    /// Reads what [`to_json`](Self::to_json) made, once its version has passed the check.
    pub(crate) fn parse_json<T: DeserializeOwned>(&self, text: &[u8]) -> Result<T> {
        let damaged = |cause| error!(Corrupt, "it is damaged: {cause}");
        let json: Value = serde_json::from_slice(text).map_err(damaged)?;
        self.check(json["version"].as_u64())?;
        serde_json::from_value(json).map_err(damaged)
    }
}

/// Stored JSON has its keys sorted and its floats at the precision of `f64`. Going through a [`Value`]
/// keeps it so, whatever the order and the types of a struct's fields.
pub(crate) fn to_json(value: &impl Serialize) -> Value {
    serde_json::to_value(value).expect("what we store has only strings as keys")
}
