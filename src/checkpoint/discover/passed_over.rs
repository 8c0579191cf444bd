//! Warns of files that look like newer weights and are not restored, so that none goes unnoticed.

use super::candidate::Candidate;
use super::fallback::MAX_OPENED;
use super::inventory::Inventory;
use super::level::FolderLevel;
use super::listing::Warning;
use super::names::{self, FileRole};
use super::order;
use super::parsed_name::Recency;
use crate::checkpoint::store::timeline::{COPY_GAP, SAVE_GAP};
use crate::error::error;
use std::cell::LazyCell;
use std::cmp::Reverse;
use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

/// The most serious warning about files newer than `newest`. `fits` tests a file against the model.
pub(super) fn find(
    levels: &[FolderLevel],
    newest: Option<&Candidate>,
    fits: &dyn Fn(&Candidate) -> bool,
) -> Option<Warning> {
    let found = levels.iter().enumerate().flat_map(|(depth, level)| {
        let below = levels.get(depth + 1).map(|below| &*below.inventory.folder);
        [
            outranked_publisher(&level.inventory, newest),
            in_other_folder(&level.inventory, below, newest, fits),
            ignored_file(level, newest, fits),
            later_export(&level.inventory, newest, fits),
        ]
    });
    found.flatten().max_by_key(|warning| warning.is_refusal)
}

/// Whether a file is later than `newest`: by its step, or else by more than `margin` in time.
fn is_later(file: &Candidate, newest: Option<&Candidate>, margin: Duration) -> bool {
    newest.is_none_or(|newest| match file.parsed.step.zip(newest.parsed.step) {
        Some((own, theirs)) if file.role.is_other_format() => own > theirs,
        Some((own, theirs)) if own == theirs => false,
        _ => file.span.end > newest.span.end + margin && file.seen_at >= newest.seen_at,
    })
}

fn ignored_file(
    level: &FolderLevel,
    newest: Option<&Candidate>,
    fits: &dyn Fn(&Candidate) -> bool,
) -> Option<Warning> {
    let (inventory, is_hugging_face) = (&level.inventory, level.markers.is_hugging_face);
    let indexed = LazyCell::new(|| {
        let all = inventory.files_of(FileRole::Checkpoint);
        HashSet::<&str>::from_iter(all.filter_map(|file| names::stem_of_index(&file.name)))
    });
    let lacks_index = |shard: &Candidate| {
        inventory.pattern.is_none()
            && names::stem_of_shard(&shard.name).is_some_and(|stem| !indexed.contains(stem))
    };
    let is_ignored = |file: &&Candidate| match file.role {
        // Such files have been judged by their contents.
        FileRole::Flax if newest.is_none_or(|newest| newest.role == FileRole::Flax) => false,
        FileRole::Shard => is_later(file, newest, Duration::ZERO) && lacks_index(file),
        FileRole::Unknown => {
            newest.is_some_and(|newest| newest.parsed.precedes(&file.parsed))
                && is_later(file, newest, Duration::ZERO)
        }
        // The Hub has one model in several frameworks' formats.
        FileRole::UnsupportedFormat | FileRole::Flax => {
            (newest.is_none() || !is_hugging_face) && is_later(file, newest, SAVE_GAP)
        }
        FileRole::Temporary => is_later(file, newest, Duration::ZERO),
        _ => false,
    };
    let has_extension = newest.is_some_and(|newest| newest.role == FileRole::Checkpoint);
    let sniffed =
        inventory.sniffed().filter(|file| has_extension && is_later(file, newest, SAVE_GAP));
    let companion = inventory.files_of(FileRole::Companion).max_by_key(|file| file.time());
    let companion = companion.filter(|file| is_later(file, newest, SAVE_GAP) && fits(file));
    let ignored = inventory.files(|role| role != FileRole::Checkpoint).filter(is_ignored);
    let ignored = ignored.chain(sniffed).chain(companion);
    let file = ignored.max_by_key(|file| (file.role.is_other_format(), file.time()))?;
    let may_be_renamed = matches!(file.role, FileRole::Temporary | FileRole::Unknown);
    let wait =
        if may_be_renamed { SAVE_GAP.saturating_sub(file.unchanged_for()) } else { Duration::ZERO };
    let is_refusal =
        file.role.is_other_format() && file.step().and(newest.and_then(Candidate::step)).is_some();
    Some(Warning { cause: file.why_passed_over()?, report_from: Instant::now() + wait, is_refusal })
}

/// Warns of an ONNX file that fits the model, and is later than the checkpoints beside it by both its
/// number and its time.
fn later_export(
    inventory: &Inventory,
    newest: Option<&Candidate>,
    fits: &dyn Fn(&Candidate) -> bool,
) -> Option<Warning> {
    let newest = newest.filter(|newest| newest.role != FileRole::Onnx)?;
    let is_later = |file: &&Candidate| {
        let by_step = file.step().zip(newest.step()).map(|(own, theirs)| own > theirs);
        let has_higher_number = || file.sort_key() > newest.sort_key();
        file.role == FileRole::Onnx
            && by_step.unwrap_or_else(|| !newest.sort_key().is_empty() && has_higher_number())
            && file.span.end > newest.span.end
    };
    let mut later = Vec::from_iter(inventory.fallbacks().filter(is_later));
    later.sort_by_key(|file| Reverse(file.time()));
    let file = later.into_iter().take(MAX_OPENED).find(|file| fits(file))?;
    // The checkpoint of the same step may be the next file that the trainer writes.
    let wait = SAVE_GAP.saturating_sub(file.unchanged_for());
    Some(Warning {
        cause: file.beside_other_format(),
        report_from: Instant::now() + wait,
        is_refusal: wait.is_zero() && newest.parsed.precedes(&file.parsed),
    })
}

/// Warns of weights in a subfolder. `below` is the one subfolder whose checkpoints do count.
fn in_other_folder(
    inventory: &Inventory,
    below: Option<&Path>,
    newest: Option<&Candidate>,
    fits: &dyn Fn(&Candidate) -> bool,
) -> Option<Warning> {
    // A folder that is only called `critic` or `ema` belongs to this run.
    let is_for_secondary = |file: &Candidate| {
        names::words(file.entry()).all(names::is_secondary) && names::is_secondary(file.entry())
    };
    let is_rival = |file: &Candidate| {
        is_later(file, newest, COPY_GAP) && !is_for_secondary(file) && fits(file)
    };
    let others = inventory
        .other_folders()
        .filter(|(name, _)| below.is_none_or(|below| !below.ends_with(name)));
    let found = others.filter_map(|(_, weights)| weights);
    let file =
        found.filter(|file| newest.is_none() || is_rival(file)).max_by_key(|file| file.time())?;
    let (own, name, other) =
        (inventory.folder.display(), &file.name, inventory.folder.join(file.entry()));
    let other = match order::pattern_of(file.entry()) {
        pattern if pattern == file.entry() => other.display().to_string(),
        pattern => format!(
            "{}, or all like it as '{}'",
            other.display(),
            other.with_file_name(pattern).display()
        ),
    };
    let Some(newest) = newest else {
        let cause =
            error!(NotFound, "{own} holds no checkpoint of its own; for `{name}`, name {other}");
        return Some(Warning::now(cause));
    };
    let cause = error!(
        Mismatch,
        "{own}: `{name}` is newer than `{}`, and is passed over, since its folder is not named \
         for a step; to serve it, name {other}",
        newest.name
    );
    let is_refusal = names::is_container(file.entry()) && newest.parsed.recency != Recency::Latest;
    Some(Warning { is_refusal, ..Warning::now(cause) })
}

/// On S3 nothing keeps a second publisher out, and the one that started first may be the live one.
fn outranked_publisher(inventory: &Inventory, newest: Option<&Candidate>) -> Option<Warning> {
    let (newest, generation) = (newest?, newest?.generation()?);
    let is_outranked = |file: &&Candidate| {
        file.span.end > newest.span.end
            && file.generation().is_some_and(|own| own < generation)
            && file.span.idle_after(&newest.span).least > SAVE_GAP
    };
    let outranked = inventory.files_of(FileRole::Checkpoint).filter(is_outranked);
    let path = outranked.max_by_key(|file| file.time())?.path.display();
    Some(Warning::now(error!(
        Busy,
        "{path} is passed over, since a publisher that started later has written there too; \
         restart its trainer"
    )))
}
