//! The formats that we store, and their versions. docs/compatibility.md describes them, and
//! tests/golden has a file of each version.

use crate::error::{Result, ensure};

pub(crate) struct Format {
    name: &'static str,
    /// The one that is written. All earlier ones stay readable.
    pub(crate) version: u64,
}

pub(crate) const CHECKPOINT: Format = Format { name: "checkpoint", version: 1 };
pub(crate) const HOLD: Format = Format { name: "hold", version: 1 };
pub(crate) const TRAINER: Format = Format { name: "trainer state", version: 1 };
#[cfg(feature = "onnx")]
pub(crate) const MANIFEST: Format = Format { name: "model manifest", version: 1 };
/// It also changes with the order that a seed gives.
#[cfg(feature = "data")]
pub(crate) const POSITION: Format = Format { name: "data position", version: 1 };
#[cfg(feature = "data")]
pub(crate) const PACK: Format = Format { name: "pack", version: 1 };
#[cfg(feature = "cli")]
pub(crate) const FIT: Format = Format { name: "fit folder", version: 1 };
#[cfg(feature = "rollout")]
pub(crate) const METRICS: Format = Format { name: "metrics", version: 1 };

impl Format {
    /// Ask this before anything else of a file, since a later version may differ in all the rest.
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
}
