//! The files of a model, as transformers' `save_pretrained` lays them out.

use super::hub;
use crate::checkpoint::adapter::ADAPTER_CONFIG;
pub(super) use crate::checkpoint::pretrained::WEIGHTS;
use crate::checkpoint::pretrained::is_model_name;
use crate::error::{Error, Result, ensure, error, quoted};
use encoding_rs_io::DecodeReaderBytes;
use serde::de::DeserializeOwned;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

pub(super) const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(super) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(super) const CHAT_TEMPLATE: &str = "chat_template.jinja";

pub(super) struct Folder(pub(super) PathBuf);

impl Folder {
    /// A local folder, or else the cached copy of a model on the Hub.
    pub(super) fn find(source: &Path) -> Result<Self> {
        let shown = source.display();
        if !source.exists() {
            let name = source.to_str().filter(|name| is_model_name(name));
            let name = name.ok_or_else(|| {
                error!(
                    NotFound,
                    "{shown} is no folder, and no name such as `owner/model` on the Hub"
                )
            })?;
            return hub::fetch(name);
        }
        ensure!(
            source.is_dir(),
            InvalidArgument,
            "{shown} is a file; give the folder with {CONFIG}"
        );
        let folder = Self(source.into());
        ensure!(
            folder.has(CONFIG) || !folder.has(ADAPTER_CONFIG),
            InvalidArgument,
            "{shown} holds an adapter; load its base model, and then restore or follow this folder"
        );
        Ok(folder)
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    pub(super) fn weights(&self) -> Result<PathBuf> {
        let found = WEIGHTS.into_iter().find(|name| self.has(name)).map(|name| self.0.join(name));
        found
            .ok_or_else(|| error!(NotFound, "{} has none of {}", self.0.display(), quoted(WEIGHTS)))
    }

    /// Gives `None` if there is no such file.
    pub(super) fn text(&self, name: &str) -> Result<Option<String>> {
        let path = self.0.join(name);
        let read = || File::open(&path).map(DecodeReaderBytes::new).and_then(io::read_to_string);
        self.has(name).then(read).transpose().map_err(|cause| Error::io("read", &path, &cause))
    }

    pub(super) fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parsed = self.text(name)?.map(|text| serde_json::from_str(&text)).transpose();
        parsed.map_err(|cause| error!(Corrupt, "{}: {cause}", self.0.join(name).display()))
    }
}
