//! Writing a safetensors file.

use crate::checkpoint::bind::matching::data_owner;
use crate::checkpoint::read::checksum::Checksum;
use crate::checkpoint::read::formats::integrity;
use crate::checkpoint::{InMemory, Stamp, StoredTensor, TensorData, store};
use crate::error::{Result, ensure, error};
use crate::tensor::TensorView;
use safetensors::tensor::{Metadata, TensorInfo};
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::io;
use std::path::Path;

/// Writes named tensors as a safetensors file with checksums. It appears whole or not at all.
///
/// ```
/// use steadygraph::{Tensor, checkpoint};
///
/// # let folder = tempfile::tempdir().unwrap();
/// let (path, bias) = (folder.path().join("a.safetensors"), Tensor::new(&[0.5f32], &[1])?);
/// checkpoint::write(&path, [("bias", &bias)])?;
/// assert_eq!(checkpoint::read(&path)?["bias"], bias);
/// # Ok::<(), steadygraph::Error>(())
/// ```
pub fn write<'a, N: AsRef<str>, T: Into<TensorView<'a>>>(
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item = (N, T)>,
) -> Result<()> {
    write_stamped(path.as_ref(), tensors, Stamp::default())
}

pub(crate) fn write_stamped<'a, N: AsRef<str>, T: Into<TensorView<'a>>>(
    path: &Path,
    tensors: impl IntoIterator<Item = (N, T)>,
    stamp: Stamp,
) -> Result<()> {
    let (mut source, catalog) = InMemory::new(tensors);
    write_tensors(path, stamp, &catalog.tensors, None, &mut source)
}

/// `sums` are the CRC-32s of the tensors, if the caller has taken them already.
pub(super) fn write_tensors(
    path: &Path,
    stamp: Stamp,
    tensors: &[StoredTensor],
    sums: Option<&[u32]>,
    source: &mut dyn TensorData,
) -> Result<()> {
    write_summed(path, stamp, tensors, &Vec::from_iter(0..tensors.len()), sums, source)
}

/// Writes the `chosen` tensors. The source is read twice, since the checksums precede the data.
pub(crate) fn write_chosen(
    path: &Path,
    stamp: Stamp,
    tensors: &[StoredTensor],
    chosen: &[usize],
    source: &mut dyn TensorData,
) -> Result<()> {
    write_summed(path, stamp, tensors, chosen, None, source)
}

fn write_summed(
    path: &Path,
    stamp: Stamp,
    tensors: &[StoredTensor],
    chosen: &[usize],
    known_sums: Option<&[u32]>,
    source: &mut dyn TensorData,
) -> Result<()> {
    let mut order: Vec<usize> =
        chosen.iter().copied().filter(|&index| !tensors[index].is_alias).collect();
    check_names(order.iter().map(|&index| &tensors[index]))?;
    let mut sums = HashMap::new();
    for &index in &order {
        let sum = match known_sums {
            Some(known) => known[index],
            None => tensors[index].crc32(index, source)?,
        };
        sums.insert(index, sum);
    }
    // Writing the widest types first keeps every tensor aligned.
    order.sort_by_key(|&index| Reverse(tensors[index].dtype.width()));
    let with_checksum = |&index: &usize| StoredTensor {
        checksum: Some(Checksum::Crc32 { seed: 0, sum: sums[&index] }),
        ..tensors[index].clone()
    };
    let written: Vec<StoredTensor> = order.iter().map(with_checksum).collect();
    let header = header(stamp, &written, ties(tensors, chosen, &sums))?;
    store::of(path)?.replace(path, &mut |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        for &index in &order {
            let mut outcome = Ok(());
            let read = tensors[index].stream(index, source, usize::MAX, |_, bytes| {
                outcome =
                    std::mem::replace(&mut outcome, Ok(())).and_then(|()| file.write_all(bytes));
                Ok(())
            });
            outcome.and(read.map_err(io::Error::other))?;
        }
        source.check_unchanged().map_err(io::Error::other)
    })
}

pub(super) fn check_names<'a>(tensors: impl Iterator<Item = &'a StoredTensor>) -> Result<()> {
    let mut names = HashSet::from(["__metadata__"]);
    for StoredTensor { name, .. } in tensors {
        ensure!(
            names.insert(name),
            InvalidArgument,
            "the name `{name}` is given twice or reserved"
        );
    }
    Ok(())
}

/// Pairs each further name of a tied weight with the first key that the weight is written under.
fn ties(
    tensors: &[StoredTensor],
    chosen: &[usize],
    sums: &HashMap<usize, u32>,
) -> Vec<(String, String)> {
    let (mut keys, mut ties) = (HashMap::<usize, usize>::new(), Vec::new());
    for &index in chosen {
        let (stored, twin) = (&tensors[index], data_owner(tensors, index));
        match keys.get(&twin) {
            // A binding rule may have transposed just one of the two.
            Some(&key)
                if tensors[key].shape == stored.shape
                    && sums.get(&index).is_none_or(|sum| *sum == sums[&key]) =>
            {
                ties.push((stored.name.clone(), tensors[key].name.clone()));
            }
            None if !stored.is_alias => drop(keys.insert(twin, index)),
            _ => {}
        }
    }
    ties
}

fn header(stamp: Stamp, tensors: &[StoredTensor], ties: Vec<(String, String)>) -> Result<Vec<u8>> {
    let unwritable = |cause: &dyn std::fmt::Display| error!(InvalidArgument, "no header: {cause}");
    let (mut infos, mut end) = (Vec::new(), 0);
    for stored in tensors {
        let dtype = stored.dtype.in_safetensors().ok_or_else(|| stored.unusable())?;
        let data_offsets = (end, end + stored.byte_length()?);
        end = data_offsets.1;
        infos.push((
            stored.name.clone(),
            TensorInfo { dtype, shape: stored.shape.to_vec(), data_offsets },
        ));
    }
    let metadata = Metadata::new(Some(integrity::encode(stamp, tensors, ties)), infos);
    let metadata = metadata.map_err(|cause| unwritable(&cause))?;
    let mut header = serde_json::to_value(&metadata).map_err(|cause| unwritable(&cause))?;
    // The metadata comes in a hash map's order, and the same tensors should give the same file.
    header.sort_all_objects();
    let mut header = header.to_string().into_bytes();
    header.resize(header.len().next_multiple_of(8), b' ');
    Ok(header)
}
