//! PEFT's LoRA adapters. One restores as its base checkpoint, read again with the adapter merged in on
//! the way. So a step has no further kernels, no copy of the base is kept, and a later adapter replaces it.

mod config;
mod merging;
mod origin;

pub(crate) use config::ADAPTER_CONFIG;

use super::discover::{self, Query};
use super::{Binding, FilesRead, FoundFile, ReadBuffers, Reader, Stamp, StoredType, TensorData};
use super::{Fingerprint, Variables, WeightSource};
use crate::error::{Result, ensure, error};
use crate::tensor::{DType, Tensor, bracketed};
use config::AdapterConfig;
use merging::{LowRank, Merging};
use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// The checkpoint that last fed all of a model's variables.
#[derive(Clone)]
pub(crate) struct Base {
    path: PathBuf,
    binding: Binding,
    /// A digest of the state of its files.
    pub(crate) identity: u64,
    /// The identity of other files that have proved to hold the same weights, so that they are read once.
    equal_copy: Arc<Mutex<Option<u64>>>,
}

impl Base {
    /// Gives `None` unless the source is a whole checkpoint of a model that takes adapters.
    pub(crate) fn of(
        source: &WeightSource<'_>,
        variables: &Variables,
        binding: &Binding,
    ) -> Option<Self> {
        let is_whole =
            variables.takes_adapters() && source.bound.feeds.len() == variables.list.len();
        let path = source.bound.path.as_deref().filter(|_| is_whole)?;
        // The working directory may change before an adapter comes.
        let path = std::path::absolute(path).ok().filter(|it| it.exists()).unwrap_or(path.into());
        let identity = identity(&source.files_read);
        Some(Self { path, binding: binding.clone(), identity, equal_copy: Arc::default() })
    }

    fn open<'a>(
        &self,
        variables: &Variables,
        buffers: &'a mut ReadBuffers,
    ) -> Result<WeightSource<'a>> {
        let source = open(&self.path, &self.binding, variables, buffers)?;
        let (path, is_same) = (self.path.display(), identity(&source.files_read) == self.identity);
        ensure!(
            is_same,
            Mismatch,
            "{path} has changed since it was restored; restore it again first"
        );
        Ok(source)
    }
}

fn open<'a>(
    path: &Path,
    binding: &Binding,
    variables: &Variables,
    buffers: &'a mut ReadBuffers,
) -> Result<WeightSource<'a>> {
    let file = Reader::open(discover::find(path, &Query::default())?, buffers)?;
    WeightSource::file(file, variables, binding)
}

fn identity(files: &FilesRead) -> u64 {
    Fingerprint::digest(files.files.iter().copied())
}

pub(crate) fn is_adapter(path: &Path, variables: &Variables) -> bool {
    variables.takes_adapters() && path.file_stem().is_some_and(|stem| stem == "adapter_model")
}

/// The base's weights with the adapter merged in, under the adapter's path and step.
pub(crate) fn source<'a>(
    found: FoundFile<'_>,
    (variables, binding): (&Variables, &Binding),
    base: Option<&Base>,
    buffers: &'a mut ReadBuffers,
) -> Result<WeightSource<'a>> {
    let path = found.path.clone();
    let in_adapter = |cause: crate::error::Error| cause.context(path.display());
    if *binding != Binding::new() {
        return Err(in_adapter(error!(InvalidArgument, "an adapter takes no rules for names")));
    }
    let base = base.ok_or_else(|| {
        in_adapter(error!(
            Mismatch,
            "an adapter needs its base as a file; restore a whole checkpoint first"
        ))
    })?;
    let (mut reader, catalog) = Reader::open(found, buffers)?;
    let (step, files_read, opened) = (reader.stamp.step, reader.files_read(), reader.started);
    let tensors = catalog.tensors.iter().enumerate().map(|(index, stored)| {
        Ok((stored.name.as_str(), stored.read_whole(index, &mut reader)?.widened()?))
    });
    let tensors = tensors.collect::<Result<BTreeMap<_, _>>>();
    let config = AdapterConfig::beside(&path, &files_read.files[0]);
    let (tensors, config) = reader.conclude(config.and_then(|config| Ok((tensors?, config))))?;
    drop(reader);

    let mut source =
        base.open(variables, buffers).map_err(|cause| in_adapter(cause.context("its base")))?;
    let named = config.base_model_name_or_path.as_deref().unwrap_or_default();
    origin::check(named, base, variables).map_err(in_adapter)?;
    let mut updates = HashMap::new();
    for (variable, update) in low_rank_updates(tensors, &config, variables).map_err(in_adapter)? {
        let feed = source.bound.feeds.iter().find(|feed| feed.variable == variable);
        let index = feed.ok_or_else(|| error!(Mismatch, "the base lacks a weight"))?.tensor;
        let stored = &mut source.bound.tensors[index];
        updates.insert(index, (stored.usable_dtype()?, update));
        (stored.dtype, stored.checksum, stored.changes) =
            (StoredType::Ours(DType::F32), None, None);
    }
    source.bound.path = Some(path);
    let data: Box<dyn TensorData> = Box::new(Merging::new(source.data, updates));
    // With no generation, no delta is ever laid over the merged weights.
    Ok(WeightSource {
        bound: source.bound,
        data,
        stamp: Stamp { generation: None, step },
        files_read,
        opened,
        has_adapter: true,
    })
}

/// Pairs the adapter's tensors, and gives each pair with the index of the variable that it changes.
fn low_rank_updates(
    mut tensors: BTreeMap<&str, Tensor>,
    config: &AdapterConfig,
    variables: &Variables,
) -> Result<Vec<(usize, LowRank)>> {
    let mut updates = Vec::new();
    let modules =
        Vec::from_iter(tensors.keys().filter_map(|key| key.strip_suffix(".lora_A.weight")));
    for wrapped in modules {
        let module = wrapped.strip_prefix("base_model.model.").unwrap_or(wrapped);
        let [a, b] =
            ["A", "B"].map(|part| tensors.remove(&*format!("{wrapped}.lora_{part}.weight")));
        let (a, b) = a.zip(b).ok_or_else(|| error!(Mismatch, "`{module}` has no `lora_B`"))?;
        // An alias is not looked up, since merging into a tied output layer would change the embedding too.
        let name = format!("{module}.weight");
        let variable = variables.list.iter().position(|variable| variable.name == name);
        let variable = variable
            .ok_or_else(|| error!(Mismatch, "the model has no weight of its own for `{module}`"))?;
        let shape = &variables.list[variable].shape;
        let rank = match (a.shape(), b.shape(), &shape[..]) {
            (&[rank @ (1..), a_columns], &[b_rows, b_rank], &[rows, columns])
                if (a_columns, b_rows, b_rank) == (columns, rows, rank) =>
            {
                rank
            }
            _ => {
                let [a, b, shape] = [a.shape(), b.shape(), shape].map(bracketed);
                return Err(error!(
                    Mismatch,
                    "`{module}` has factors {b} and {a} for a weight {shape}"
                ));
            }
        };
        updates.push((variable, LowRank::new(a, b, config.scale(module, rank)?)?));
    }
    if let Some(key) = tensors.keys().next() {
        return Err(error!(
            Unsupported,
            "`{key}` is no factor of LoRA on a linear layer; merge the adapter, or if that weight \
             was not trained, save with `save_embedding_layers=False`"
        ));
    }
    ensure!(!updates.is_empty(), Mismatch, "it has no tensors");
    Ok(updates)
}
