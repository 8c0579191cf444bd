//! Reading a checkpoint where there is no model to match it to.

use super::rearrange::Transposing;
use crate::checkpoint::discover::{self, Query};
use crate::checkpoint::{Binding, ReadBuffers, Reader, Stamp, StoredTensor, TensorData};
use crate::error::{Result, ensure};
use crate::tensor::Tensor;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;

/// The tensors that the rules leave, under the names that they give them.
pub(crate) struct Selection<'a> {
    pub(crate) tensors: &'a [StoredTensor],
    pub(crate) chosen: &'a [usize],
    pub(crate) source: &'a mut dyn TensorData,
    stamp: Stamp,
}

/// Reads every tensor of a checkpoint, or of a folder's newest, verifying the checksums if it has
/// them.
///
/// The keys of nested containers are joined with dots. Of a Lightning or Stable-Baselines3 file,
/// just the model's weights are read.
pub fn read(path: impl AsRef<Path>) -> Result<BTreeMap<String, Tensor>> {
    read_with(path, &Binding::new())
}

/// [`read`] with the rules that need no model: `select`, `rename`, `ignore` and `transpose`.
pub fn read_with(path: impl AsRef<Path>, binding: &Binding) -> Result<BTreeMap<String, Tensor>> {
    with_selection(path.as_ref(), binding, |Selection { tensors, chosen, source, .. }| {
        let keys = chosen.iter().filter(|&&index| !tensors[index].is_alias);
        keys.map(|&index| {
            Ok((tensors[index].name.clone(), tensors[index].read_whole(index, source)?))
        })
        .collect()
    })
}

/// Writes a checkpoint as a safetensors file with the same types, and gives its number of tensors.
pub(crate) fn convert(from: &Path, to: &Path, binding: &Binding) -> Result<usize> {
    with_selection(from, binding, |Selection { tensors, chosen, source, stamp }| {
        ensure!(!chosen.is_empty(), InvalidArgument, "it has no tensors, or the rules leave none");
        crate::checkpoint::publish::write::write_chosen(to, stamp, tensors, chosen, source)?;
        Ok(chosen.iter().filter(|&&index| !tensors[index].is_alias).count())
    })
}

pub(crate) fn with_selection<T>(
    path: &Path,
    binding: &Binding,
    work: impl FnOnce(Selection<'_>) -> Result<T>,
) -> Result<T> {
    ensure!(
        !binding.needs_variables(),
        InvalidArgument,
        "`tie`, `only` and `keep` need a model to restore into"
    );
    let mut buffers = ReadBuffers::unowned()?;
    let (mut reader, mut catalog) =
        Reader::open(discover::find(path, &Query::default())?, &mut buffers)?;
    let branch = match &binding.selected {
        Some(name) => catalog.branch_named(name).or_else(|cause| reader.conclude(Err(cause)))?,
        None => catalog.main_branch.into(),
    };
    let mut chosen: Vec<usize> = catalog.members(&branch).collect();
    chosen.retain(|&index| !binding.ignores(&catalog.tensors[index].name[branch.len()..]));
    // A random generator's state, for one, must not keep the weights from being read.
    chosen.retain(|&index| {
        !catalog.tensors[index].is_extra || catalog.tensors[index].usable_dtype().is_ok()
    });
    let keys = || chosen.iter().map(|&index| &catalog.tensors[index].name[branch.len()..]);
    let renamed: Vec<String> = keys().map(|key| binding.renamed(key).into()).collect();
    binding.check_transposes(keys().chain(renamed.iter().map(String::as_str)))?;
    let (mut transposed, mut written) = (Vec::new(), HashSet::new());
    for &index in &chosen {
        let stored = &mut catalog.tensors[index];
        // The keys come first, and an alias takes the place of one that is left out.
        stored.is_alias &= !written.insert(stored.same_data_as.unwrap_or(index));
        let key = &stored.name[branch.len()..];
        let name = binding.renamed(key).into_owned();
        transposed.extend(binding.transposes(key, &name).then_some(index));
        stored.name = name;
    }
    let (scratch, stamp, path) = (reader.take_scratch()?, reader.stamp, reader.path().to_owned());
    let mut data = Transposing::wrap(reader, &mut catalog.tensors, &transposed, scratch);
    let selection =
        Selection { tensors: &catalog.tensors, chosen: &chosen, source: &mut *data, stamp };
    let outcome = work(selection);
    data.conclude(&path, outcome)
}
