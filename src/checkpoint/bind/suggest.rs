//! The error for names that do not match, with the rule that would make them.

use super::binding::unwrapped;
use crate::error::{Error, ErrorKind, quoted};
use std::cmp::Reverse;
use std::collections::{BTreeSet, HashSet};

/// If the unused keys `may_be_lost` from the model's file, no rule would make the restore right.
pub(super) fn mismatch(missing: &[&str], unused: &[&str], may_be_lost: bool) -> Error {
    let mut message = String::from("the names are not the model's");
    if !missing.is_empty() {
        message += &format!("\n  missing keys ({}): {}", missing.len(), quoted(missing));
    }
    if !unused.is_empty() {
        message += &format!("\n  unexpected keys ({}): {}", unused.len(), quoted(unused));
    }
    message += &match best_rename(missing, unused) {
        Some((from, to, count)) => {
            let rule = format!("`rename` from {from:?} to {to:?} (--rename {from}={to})");
            let rest = if count < unused.len() { ", and `ignore` can skip the others" } else { "" };
            format!("\n  {rule} would match {count} of them{rest}")
        }
        None if missing.is_empty() && may_be_lost => {
            "\n  the model's file has probably lost these weights, or is of another model; without \
             them it would give other results than the checkpoint's, so export it again"
                .into()
        }
        None if missing.is_empty() => {
            "\n  if the model does not need these keys, declare them with `ignore` (--ignore)"
                .into()
        }
        None => {
            "\n  to restore a part, name it with `only` (--only), or the rest with `keep` (--keep)"
                .into()
        }
    };
    Error::new(ErrorKind::Mismatch, message)
}

/// Whether an unused key is the bias, or another usual weight, of a layer that has a key which is fed.
pub(super) fn share_a_layer<'a>(unused: &[&str], mut fed: impl Iterator<Item = &'a str>) -> bool {
    const PARTS: [&str; 7] = ["bias", "biases", "weight", "kernel", "gamma", "beta", "scale"];
    let split = |key: &str| {
        let plain = unwrapped(key);
        let (layer, part) = plain.rsplit_once(['.', '/']).unwrap_or(("", &plain));
        (layer.to_string(), PARTS.contains(&part.trim_end_matches(":0")))
    };
    let layers: HashSet<String> =
        unused.iter().map(|key| split(key)).filter(|key| key.1).map(|key| key.0).collect();
    // A fed key still has the name of its branch before it.
    fed.any(|key| {
        let layer = split(key).0;
        let starts = layer.match_indices(['.', '/']).map(|(at, _)| at + 1);
        starts.chain([0]).any(|start| layers.contains(&layer[start..]))
    })
}

/// The change of prefix that feeds the most missing variables, and how many.
fn best_rename<'a>(missing: &[&'a str], unused: &[&'a str]) -> Option<(&'a str, &'a str, usize)> {
    const MOST_TRIED: usize = 256;
    let first = missing.first()?;
    let candidates: BTreeSet<_> =
        unused.iter().filter_map(|key| differing_prefixes(key, first)).collect();
    let wanted: HashSet<&str> = missing.iter().copied().collect();
    let scored = candidates.into_iter().take(MOST_TRIED).map(|(from, to)| {
        let renamed = unused.iter().filter_map(|key| Some([to, key.strip_prefix(from)?].concat()));
        (from, to, renamed.filter(|name| wanted.contains(name.as_str())).count())
    });
    let best = scored.max_by_key(|&(from, to, count)| (count, Reverse(from.len() + to.len())));
    best.filter(|&(_, _, count)| 2 * count > missing.len())
}

/// What is left of two names without the parts that they end in alike, if there are any.
fn differing_prefixes<'a>(key: &'a str, variable: &'a str) -> Option<(&'a str, &'a str)> {
    let parts = |name: &'a str| name.split_inclusive(['.', '/']).rev();
    let common = parts(key).zip(parts(variable)).take_while(|(a, b)| a == b);
    let length: usize = common.map(|(part, _)| part.len()).sum();
    (length > 0).then(|| (&key[..key.len() - length], &variable[..variable.len() - length]))
}
