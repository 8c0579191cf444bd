//! What looks like newer weights, and is no candidate. A follower has to say so.

use super::candidate::Candidate;
use super::inventory::Inventory;
use super::names::{self, Role};
use super::place::Claim;
use crate::checkpoint::store::timeline::PAUSE;
use crate::error::{Error, error};
use std::collections::HashSet;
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
        Role::Checkpoint | Role::Companion | Role::Other => return None,
    })
}

/// The weightiest thing that is newer than `newest`. `fits` says whether a file has the model's names.
pub(super) fn find(
    inventory: &Inventory,
    newest: Option<&Candidate>,
    is_hugging_face: bool,
    fits: &dyn Fn(&Candidate) -> bool,
) -> Option<Note> {
    let is_later = |one: &Candidate, margin: Duration| {
        newest.is_none_or(|newest| match one.place.step.zip(newest.place.step) {
            Some((own, theirs)) if one.role == Role::Unreadable => own > theirs,
            Some((own, theirs)) if own == theirs => false,
            _ => one.span.end > newest.span.end + margin && one.seen_at >= newest.seen_at,
        })
    };
    let indexed: HashSet<&str> =
        inventory.files().filter_map(|one| names::stem_of_index(&one.name)).collect();
    let is_stray = |one: &&Candidate| match one.role {
        Role::Shard => {
            inventory.pattern.is_none()
                && names::stem_of_shard(&one.name).is_some_and(|stem| !indexed.contains(stem))
                && is_later(one, Duration::ZERO)
        }
        // The Hub has one model in several frameworks' formats.
        Role::Unreadable => (newest.is_none() || !is_hugging_face) && is_later(one, PAUSE),
        Role::Temporary => is_later(one, Duration::ZERO),
        _ => false,
    };
    let sniffed = inventory.sniffed().filter(|one| {
        newest.is_some_and(|newest| newest.role != Role::Unknown) && is_later(one, PAUSE)
    });
    let strays = inventory.files().filter(is_stray).chain(sniffed);
    let stray =
        strays.max_by_key(|one| (one.role == Role::Unreadable, one.time())).and_then(|one| {
            let is_normal = matches!(one.role, Role::Temporary | Role::Unknown);
            let wait = if is_normal { PAUSE.saturating_sub(one.rested()) } else { Duration::ZERO };
            let is_objection = one.role == Role::Unreadable && one.place.step.is_some();
            Some(Note { cause: reason(one)?, counts_from: Instant::now() + wait, is_objection })
        });

    let below = inventory.other_folders().filter_map(|(_, weights)| weights);
    let below = below.filter(|one| {
        newest.is_none() || (is_later(one, PAUSE) && !names::is_secondary(&one.name) && fits(one))
    });
    let below = below.max_by_key(|one| one.time()).map(|one| {
        let (path, folder) = (one.path.display(), inventory.folder.join(one.entry()));
        let cause = match newest {
            Some(newest) => error!(Mismatch, "{path} is newer than {}, and is passed over, since its folder is not named for a step; name {} or the older file", newest.path.display(), folder.display()),
            None => error!(NotFound, "{} holds no checkpoint of its own; for `{}`, name {}", inventory.folder.display(), one.name, folder.display()),
        };
        let is_objection = names::is_container(one.entry()) && newest.is_some_and(|newest| newest.place.claim != Claim::Latest);
        Note { is_objection, ..Note::now(cause) }
    });

    // On S3 nothing keeps a second publisher out, and the one that started first may be the live one.
    let is_outranked = |one: &&Candidate| {
        let generation = newest.and_then(Candidate::generation);
        one.generation().zip(generation).is_some_and(|(own, theirs)| own < theirs)
            && newest.is_some_and(|newest| one.span.idle_after(&newest.span).least > PAUSE)
    };
    let outranked = inventory.files().filter(is_outranked).max_by_key(|one| one.time()).map(|one| {
        let cause = error!(Busy, "{} is passed over, since a publisher that started later has written there too; restart its trainer", one.path.display());
        Note::now(cause)
    });
    [outranked, below, stray].into_iter().flatten().max_by_key(|note| note.is_objection)
}
