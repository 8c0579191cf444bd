//! The names of variables, and what a model file says about the checkpoints that feed them.

use std::collections::{HashMap, HashSet};

/// Starts the names of a trainer's own state, which a restore passes over unless it has a use for it.
pub(crate) const RESERVED: &str = "steadygraph.";

/// Names are whole, and as the variables have them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Naming {
    /// Why restores are refused, and the cure, if one would leave some weight stale.
    pub(crate) why_not_restorable: Option<String>,
    /// Why training it would not train the module that it came from, and the cure.
    pub(crate) why_not_trainable: Option<String>,
    /// Its exporter drops weights without a trace, so a key that is left over may be one of those.
    pub(crate) may_have_lost_weights: bool,
    /// Other names of variables.
    pub(crate) ties: HashMap<String, String>,
    /// Patterns for keys that are passed over unless they feed a variable.
    pub(crate) unused: Vec<String>,
    /// All keys of a checkpoint may lack one of these.
    pub(crate) prefixes: Vec<String>,
    pub(crate) frozen: HashSet<String>,
    pub(crate) may_be_infinite: HashSet<String>,
    /// Named tensors of the file that are no variables, so that no checkpoint can change them.
    pub(crate) constants: HashSet<String>,
    /// Variables that no optimizer changes.
    pub(crate) untrained: HashSet<String>,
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

/// Whether `name` matches `whole`, or a leading part of it that ends at a `.` or `/`.
pub(crate) fn is_under(name: &str, whole: &str) -> bool {
    let separators = whole.match_indices(['.', '/']).flat_map(|(at, _)| [at, at + 1]);
    separators.chain([whole.len()]).any(|end| matches(name, &whole[..end]))
}
