//! The lengths of the inputs' axes: fixed by the file, fixed by the caller, or named.

use super::proto;
use crate::error::{Result, ensure, quoted};
use crate::tensor::Dim;
use std::collections::{BTreeSet, HashMap, HashSet};

/// The value that the caller gives to each of some named sizes.
pub(super) type FixedSizes<'a> = &'a [(&'a str, usize)];

pub(super) struct InputSizes<'a> {
    /// The names from which other axes' names may be expressions.
    variables: HashSet<&'a str>,
    /// The inputs whose lengths need not agree with those of the others.
    independent: HashSet<&'a str>,
    /// The names of the other inputs' axes.
    shared: HashSet<&'a str>,
    fixed: HashMap<&'a str, usize>,
}

impl<'a> InputSizes<'a> {
    /// `is_passed_through` says whether an input only goes on to an output, as RLlib's `state_ins`
    /// does. Exporters give it the batch's name, and callers feed it at any length.
    pub(super) fn new(
        inputs: &[&'a proto::ValueInfo],
        has_manifest: bool,
        is_passed_through: impl Fn(&str) -> bool,
        fixed: FixedSizes<'a>,
    ) -> Self {
        let names = |inputs: &[&'a proto::ValueInfo]| {
            let shapes = inputs.iter().filter_map(|input| input.tensor_type()?.shape.as_ref());
            shapes.flat_map(|shape| &shape.dims).map(|dim| dim.name.as_str()).collect()
        };
        let (independent, others): (Vec<_>, Vec<_>) = inputs
            .iter()
            .copied()
            .partition(|input| !has_manifest && is_passed_through(&input.name));
        Self {
            // Other exporters' names only look like expressions: their `past + 1` may be any length.
            variables: if has_manifest { names(inputs) } else { HashSet::new() },
            independent: independent.iter().map(|input| input.name.as_str()).collect(),
            shared: names(&others),
            fixed: fixed.iter().copied().collect(),
        }
    }

    pub(super) fn is_variable(&self, name: &str) -> bool {
        self.variables.contains(name)
    }

    /// Gives an axis's length as the file states it, before the caller's sizes are put in.
    pub(super) fn stated(&self, input: &str, axis: usize, dim: &proto::Dimension) -> Dim {
        let name = dim.name.as_str();
        let is_own = self.independent.contains(input) && self.shared.contains(name);
        match dim.value {
            Some(length) if length >= 0 => Dim::int(length),
            _ if is_own || name.is_empty() || name == "?" => {
                Dim::named(&format!("{input}_axis{axis}"))
            }
            _ => {
                Dim::parse(name, &|name| self.is_variable(name)).unwrap_or_else(|| Dim::named(name))
            }
        }
    }

    pub(super) fn fix(&self, dim: &Dim) -> Dim {
        dim.substitute(&|name| self.fixed.get(name).map(|&length| length.into()))
    }
}

/// Checks that each size that the caller fixes is one of the `stated` lengths, and has one value.
pub(super) fn check_fixed(fixed: FixedSizes, stated: &[Dim]) -> Result<()> {
    let (names, mut seen) = (names_in(stated), HashSet::new());
    for (name, _) in fixed {
        ensure!(
            names.contains(*name),
            InvalidArgument,
            "there is no size `{name}` to fix: the inputs' named sizes are {}",
            quoted(&names)
        );
        ensure!(seen.insert(name), InvalidArgument, "the size `{name}` is fixed twice");
    }
    Ok(())
}

fn names_in<'d>(dims: impl IntoIterator<Item = &'d Dim>) -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    for dim in dims {
        dim.for_each_name(&mut |name| {
            names.insert(name.to_owned());
        });
    }
    names
}

/// Gives the end of a refusal that would not arise if these lengths were fixed, or nothing if they
/// are.
pub(super) fn fixing_cure<'d>(dims: impl IntoIterator<Item = &'d Dim>) -> String {
    let names = names_in(dims);
    names.first().map_or(String::new(), |name| {
        format!(
            "; fix {} when you load the model, with `sizes={{\"{name}\": N}}` in Python, \
             `onnx::load_with_sizes` in Rust, `sg_options_size` in C or `--size {name}=N`",
            quoted(&names)
        )
    })
}
