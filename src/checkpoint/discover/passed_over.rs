//! What looks like newer weights, and is no candidate. A follower has to say so.

use super::candidate::Candidate;
use super::inventory::Inventory;
use super::location::Level;
use super::names::{self, Role};
use super::order;
use super::place::Standing;
use crate::checkpoint::store::timeline::{HICCUP, PAUSE};
use crate::error::{Error, error};
use std::cell::LazyCell;
use std::collections::HashSet;
use std::path::Path;
use std::time::{Duration, Instant};

/// Something that was passed over.
#[derive(Clone)]
pub(super) struct Note {
    pub(super) cause: Error,
    /// It is normal for a while, as a temporary file is.
    pub(super) counts_from: Instant,
    /// It is surely newer, so one restore must not take an older checkpoint in its place.
    pub(super) is_objection: bool,
}

impl Note {
    pub(super) fn now(cause: Error) -> Self {
        Self { cause, counts_from: Instant::now(), is_objection: false }
    }
}

/// Why a file of this role is not restored.
pub(super) fn reason(one: &Candidate) -> Option<Error> {
    let path = one.path.display();
    Some(match one.role {
        Role::Unreadable if one.name.ends_with(".distcp") => error!(
            Unsupported,
            "{path} is in a format that is not read; convert its folder in Python with\n  \
             torch.distributed.checkpoint.format_utils.dcp_to_torch_save(path, 'weights.pt')"
        ),
        Role::Unreadable => error!(
            Unsupported,
            "{path} is in a format that is not read; `inspect` on that file says how to convert it"
        ),
        Role::Shard => error!(Incomplete, "the shard {path} has no index yet"),
        Role::Temporary => error!(
            Incomplete,
            "{path} is passed over, since its name marks it as temporary; rename it if it is whole"
        ),
        Role::Unknown => error!(
            Unsupported,
            "{path} is passed over, since its name has no checkpoint's extension and others have; \
             choose it with a pattern"
        ),
        Role::Companion => error!(
            Unsupported,
            "{path} is passed over, since it is named as an optimizer's state or the like; choose \
             it with a pattern"
        ),
        Role::Checkpoint | Role::Other => return None,
    })
}

/// The gravest of what is newer than `newest`. `fits` says whether a file has the model's names.
pub(super) fn find(
    levels: &[Level],
    newest: Option<&Candidate>,
    fits: &dyn Fn(&Candidate) -> bool,
) -> Option<Note> {
    let found = levels.iter().enumerate().flat_map(|(depth, level)| {
        let below = levels.get(depth + 1).map(|below| &*below.inventory.folder);
        [
            outranked_publisher(&level.inventory, newest),
            in_other_folder(&level.inventory, below, newest, fits),
            stray_file(level, newest, fits),
        ]
    });
    found.flatten().max_by_key(|note| note.is_objection)
}

/// By its step if it has one, and else by more than `margin`.
fn is_later(one: &Candidate, newest: Option<&Candidate>, margin: Duration) -> bool {
    newest.is_none_or(|newest| match one.place.step.zip(newest.place.step) {
        Some((own, theirs)) if one.role == Role::Unreadable => own > theirs,
        Some((own, theirs)) if own == theirs => false,
        _ => one.span.end > newest.span.end + margin && one.seen_at >= newest.seen_at,
    })
}

fn stray_file(
    level: &Level,
    newest: Option<&Candidate>,
    fits: &dyn Fn(&Candidate) -> bool,
) -> Option<Note> {
    let (inventory, is_hugging_face) = (&level.inventory, level.markers.is_hugging_face);
    let indexed = LazyCell::new(|| {
        let all = inventory.files(|role| role == Role::Checkpoint);
        HashSet::<&str>::from_iter(all.filter_map(|one| names::stem_of_index(&one.name)))
    });
    let lacks_index = |shard: &Candidate| {
        inventory.pattern.is_none()
            && names::stem_of_shard(&shard.name).is_some_and(|stem| !indexed.contains(stem))
    };
    let is_next_of = |one: &Candidate, newest: &Candidate| {
        one.place.series == newest.place.series && one.place.rank() > newest.place.rank()
    };
    let is_stray = |one: &&Candidate| match one.role {
        Role::Shard => is_later(one, newest, Duration::ZERO) && lacks_index(one),
        Role::Unknown => {
            newest.is_some_and(|newest| is_next_of(one, newest))
                && is_later(one, newest, Duration::ZERO)
        }
        // The Hub has one model in several frameworks' formats.
        Role::Unreadable => (newest.is_none() || !is_hugging_face) && is_later(one, newest, PAUSE),
        Role::Temporary => is_later(one, newest, Duration::ZERO),
        _ => false,
    };
    let has_extension = newest.is_some_and(|newest| newest.role != Role::Unknown);
    let sniffed = inventory.sniffed().filter(|one| has_extension && is_later(one, newest, PAUSE));
    let companion = inventory.files(|role| role == Role::Companion).max_by_key(|one| one.time());
    let companion = companion.filter(|one| is_later(one, newest, PAUSE) && fits(one));
    let strays = inventory
        .files(|role| role != Role::Checkpoint)
        .filter(is_stray)
        .chain(sniffed)
        .chain(companion);
    let one = strays.max_by_key(|one| (one.role == Role::Unreadable, one.time()))?;
    let may_be_renamed = matches!(one.role, Role::Temporary | Role::Unknown);
    let wait = if may_be_renamed { PAUSE.saturating_sub(one.rested()) } else { Duration::ZERO };
    let is_objection =
        one.role == Role::Unreadable && one.step().and(newest.and_then(Candidate::step)).is_some();
    Some(Note { cause: reason(one)?, counts_from: Instant::now() + wait, is_objection })
}

/// `below` is the one other folder whose checkpoints count.
fn in_other_folder(
    inventory: &Inventory,
    below: Option<&Path>,
    newest: Option<&Candidate>,
    fits: &dyn Fn(&Candidate) -> bool,
) -> Option<Note> {
    // A folder that is only called `critic` or `ema` is no other run.
    let is_for_secondary = |one: &Candidate| {
        names::words(one.entry()).all(names::is_secondary) && names::is_secondary(one.entry())
    };
    let is_rival =
        |one: &Candidate| is_later(one, newest, HICCUP) && !is_for_secondary(one) && fits(one);
    let others = inventory
        .other_folders()
        .filter(|(name, _)| below.is_none_or(|below| !below.ends_with(name)));
    let found = others.filter_map(|(_, weights)| weights);
    let one = found.filter(|one| newest.is_none() || is_rival(one)).max_by_key(|one| one.time())?;
    let (own, name, other) =
        (inventory.folder.display(), &one.name, inventory.folder.join(one.entry()));
    let other = match order::pattern_of(one.entry()) {
        pattern if pattern == one.entry() => other.display().to_string(),
        pattern => format!(
            "{}, or all like it as '{}'",
            other.display(),
            other.with_file_name(pattern).display()
        ),
    };
    let Some(newest) = newest else {
        let cause =
            error!(NotFound, "{own} holds no checkpoint of its own; for `{name}`, name {other}");
        return Some(Note::now(cause));
    };
    let cause = error!(
        Mismatch,
        "{own}: `{name}` is newer than `{}`, and is passed over, since its folder is not named \
         for a step; to serve it, name {other}",
        newest.name
    );
    let is_objection =
        names::is_container(one.entry()) && newest.place.standing != Standing::Latest;
    Some(Note { is_objection, ..Note::now(cause) })
}

/// On S3 nothing keeps a second publisher out, and the one that started first may be the live one.
fn outranked_publisher(inventory: &Inventory, newest: Option<&Candidate>) -> Option<Note> {
    let (newest, generation) = (newest?, newest?.generation()?);
    let is_outranked = |one: &&Candidate| {
        one.span.end > newest.span.end
            && one.generation().is_some_and(|own| own < generation)
            && one.span.idle_after(&newest.span).least > PAUSE
    };
    let path = inventory
        .files(|role| role == Role::Checkpoint)
        .filter(is_outranked)
        .max_by_key(|one| one.time())?
        .path
        .display();
    Some(Note::now(error!(
        Busy,
        "{path} is passed over, since a publisher that started later has written there too; \
         restart its trainer"
    )))
}
