//! Patterns for the names of variables, and what is known about variables beyond their types.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

/// The prefix of a trainer's own state, such as Adam's averages. A restore skips such keys unless
/// they name a variable.
pub(crate) const RESERVED: &str = "steadygraph.";

/// How checkpoints bind to a graph's variables, and how those are trained. All names are in full,
/// with any prefix.
#[derive(Clone, Debug, Default)]
pub(crate) struct Naming {
    /// Why restores are refused, and the cure, if one would leave some weight stale.
    pub(crate) why_not_restorable: Option<String>,
    /// Why training the graph would differ from training the module that it came from, and the
    /// cure.
    pub(crate) why_not_trainable: Option<String>,
    /// The graph's exporter drops weights without a trace, so an unused key may be one of those.
    pub(crate) may_have_lost_weights: bool,
    /// Maps each alias of a tied weight to its variable.
    pub(crate) ties: HashMap<String, String>,
    /// Patterns for keys that are skipped unless they feed a variable.
    pub(crate) unused: Vec<String>,
    /// Prefixes that wrappers add. A checkpoint's keys may all lack one of these.
    pub(crate) prefixes: Vec<String>,
    /// Variables that keep their exported value, so that a key for one is skipped.
    pub(crate) frozen: HashSet<String>,
    pub(crate) may_be_infinite: HashSet<String>,
    /// Named tensors of the file that are no variables, so that no checkpoint can change them.
    pub(crate) constants: HashSet<String>,
    /// Variables that no optimizer changes.
    pub(crate) untrained: HashSet<String>,
    /// Whether a LoRA adapter restores onto the last whole checkpoint, as for a language model.
    pub(crate) takes_adapters: bool,
    /// The ONNX file that the variables come from. Any file of this identity can feed them.
    pub(crate) onnx_identity: Option<Arc<OnnxIdentity>>,
}

/// Digests of all that an ONNX file computes with, but for the values of its variables. They are
/// kept apart so that a refusal can say what differs.
#[derive(Debug, Hash)]
pub(crate) struct OnnxIdentity {
    /// It covers the opsets, the inputs, the outputs and the conditions on sizes.
    pub(crate) interface: u64,
    pub(crate) nodes: Vec<u64>,
    pub(crate) initializers: BTreeMap<String, InitializerIdentity>,
}

#[derive(Debug, Hash, PartialEq)]
pub(crate) struct InitializerIdentity {
    pub(crate) type_and_shape: u64,
    /// One that checkpoints feed has none.
    pub(crate) value: Option<u64>,
}

/// Whether the pattern is the text, with `*` for any parts of it.
pub(crate) fn matches(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inside = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
    let find_all =
        |text| middle.split('*').try_fold(text, |text: &str, part| Some(text.split_once(part)?.1));
    inside.and_then(find_all).is_some()
}

/// Whether `name` matches `full_name`, or a leading part of it that ends at a `.` or `/`.
pub(crate) fn is_under(name: &str, full_name: &str) -> bool {
    let separators = full_name.match_indices(['.', '/']).flat_map(|(at, _)| [at, at + 1]);
    separators.chain([full_name.len()]).any(|end| matches(name, &full_name[..end]))
}
