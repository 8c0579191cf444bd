//! Whether an adapter was trained on the base that it is to be merged with. It records only a name or a
//! path, so weights are compared if that leads to any on this machine, and names otherwise.

use super::Base;
use crate::checkpoint::pretrained::{WEIGHTS, hub_cache, is_model_name};
use crate::checkpoint::{Binding, ReadBuffers, Variables, WeightSource, store};
use crate::error::{ErrorKind, Result, ensure, error};
use crate::sync::lock;
use crate::tensor::{DType, floats};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// The elements that are compared at a time.
const CHUNK: usize = 8192;

const CURE: &str = "load that model, or correct `base_model_name_or_path` in adapter_config.json";

/// `named` is the adapter's `base_model_name_or_path`.
pub(super) fn check(named: &str, base: &Base, variables: &Variables) -> Result<()> {
    let mut differing = None;
    for weights in local_weights(named) {
        match has_weights_of(base, &weights, variables)? {
            Some(true) => return Ok(()),
            Some(false) => differing = Some(weights),
            None => {}
        }
    }
    let Some(weights) = differing else { return check_names(named, &base.path) };
    let (weights, base) = (weights.display(), base.path.display());
    Err(error!(
        Mismatch,
        "it was trained on `{named}`, and {weights} has other weights than its base here, {base}; {CURE}"
    ))
}

/// The weights in the folder of that path, or else those of each cached commit of that name.
fn local_weights(named: &str) -> Vec<PathBuf> {
    let snapshots = || {
        let cache = hub_cache().filter(|_| is_model_name(named))?;
        let model = cache.join(format!("models--{}", named.replace('/', "--")));
        let entries = model.join("snapshots").read_dir().ok()?;
        Some(entries.flatten().map(|entry| entry.path()).collect())
    };
    let folders: Vec<PathBuf> = match Path::new(named).is_dir() {
        true => vec![named.into()],
        false => snapshots().unwrap_or_default(),
    };
    let weights = |folder: &PathBuf| {
        WEIGHTS.into_iter().map(|name| folder.join(name)).find(|path| path.is_file())
    };
    folders.iter().filter_map(weights).collect()
}

/// Gives `None` for weights that cannot be read, such as another user's, since they show nothing.
fn has_weights_of(base: &Base, weights: &Path, variables: &Variables) -> Result<Option<bool>> {
    let (mut our_buffers, mut their_buffers) = (ReadBuffers::unowned()?, ReadBuffers::unowned()?);
    let mut theirs = match super::open(weights, &Binding::new(), variables, &mut their_buffers) {
        Ok(theirs) => theirs,
        Err(cause) => {
            return match cause.kind() {
                ErrorKind::Mismatch => Ok(Some(false)),
                ErrorKind::Io | ErrorKind::NotFound | ErrorKind::Incomplete => Ok(None),
                ErrorKind::Corrupt | ErrorKind::Unsupported => Ok(None),
                _ => Err(cause.context("the base that it names")),
            };
        }
    };
    let identity = super::identity(&theirs.files_read);
    if identity == base.identity || *lock(&base.equal_copy) == Some(identity) {
        return Ok(Some(true));
    }
    let is_equal = are_equal(&mut base.open(variables, &mut our_buffers)?, &mut theirs)?;
    theirs.conclude(Ok(()))?;
    if is_equal {
        *lock(&base.equal_copy) = Some(identity);
    }
    Ok(Some(is_equal))
}

/// A copy may be sharded differently, or be rounded to another type.
fn are_equal(ours: &mut WeightSource<'_>, theirs: &mut WeightSource<'_>) -> Result<bool> {
    let mut converted = [0f64; CHUNK];
    let mut rounds_to = |(from, bytes): (DType, &[u8]), (to, wanted): (DType, &[u8])| {
        let converted = &mut bytemuck::cast_slice_mut(&mut converted)[..wanted.len()];
        floats::convert(from, bytes, to, converted);
        converted == wanted
    };
    for feed in &ours.bound.feeds {
        let other = theirs.bound.feeds.iter().find(|other| other.variable == feed.variable);
        let Some(other) = other else { return Ok(false) };
        let stored = &ours.bound.tensors[feed.tensor];
        let (our_type, their_type) =
            (stored.usable_dtype()?, theirs.bound.tensors[other.tensor].usable_dtype()?);
        let count: usize = stored.shape.iter().product();
        for first in (0..count).step_by(CHUNK) {
            let bytes =
                |dtype: DType| first * dtype.size()..count.min(first + CHUNK) * dtype.size();
            let a = (our_type, ours.data.read(feed.tensor, bytes(our_type))?);
            let b = (their_type, theirs.data.read(other.tensor, bytes(their_type))?);
            let converts = |to: DType| to.size() <= size_of::<f32>();
            if !(a == b
                || converts(their_type) && rounds_to(a, b)
                || converts(our_type) && rounds_to(b, a))
            {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

/// Only names on the Hub can be compared, since a folder has another path on each machine. The owner
/// is left out, for the sake of mirrors.
fn check_names(named: &str, base: &Path) -> Result<()> {
    let Some((_, wanted)) = hub_name(named) else { return Ok(()) };
    let recorded;
    let own = match cached_name(base) {
        Some(own) => Some(own),
        // A fine-tune's config.json often has its parent's name, so the folder's own name outranks it.
        None if base.iter().any(|part| part.eq_ignore_ascii_case(wanted)) => None,
        None => {
            recorded = recorded_origin(base)?;
            recorded.as_deref().and_then(hub_name)
        }
    };
    let Some((owner, model)) = own else { return Ok(()) };
    ensure!(
        model.eq_ignore_ascii_case(wanted),
        Mismatch,
        "it was trained on `{named}`, and its base here comes from `{owner}/{model}`; {CURE}"
    );
    Ok(())
}

/// The owner and the model in a name on the Hub, or in a path into the Hub's cache.
fn hub_name(name: &str) -> Option<(&str, &str)> {
    cached_name(Path::new(name)).or(name.split_once('/').filter(|_| is_model_name(name)))
}

fn cached_name(path: &Path) -> Option<(&str, &str)> {
    let mut parts = path.iter().filter_map(OsStr::to_str);
    parts.find_map(|part| part.strip_prefix("models--")?.split_once("--"))
}

/// Before version 5, transformers wrote what a model was loaded from into its config.json.
fn recorded_origin(weights: &Path) -> Result<Option<String>> {
    let bytes = store::read_start(&weights.with_file_name("config.json"), 1 << 20)?;
    let bytes = bytes.unwrap_or_default();
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
    let settings: serde_json::Value = serde_json::from_slice(json).unwrap_or_default();
    Ok(settings["_name_or_path"].as_str().map(String::from))
}
