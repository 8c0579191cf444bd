//! Reads from a checkpoint's name where it belongs in a run: its series, its order and its step.

use super::names;
use super::numbers::NumberRole::{self, Counter, Date, Identifier, Unlabelled};
use super::numbers::{self, COUNTERS, STEP, read_alone, read_grouped, unambiguous_integer};
use super::tokens::{Token, tokenize};
use smallvec::SmallVec;
use std::path::Path;

/// The numbers that order a series, most significant first.
pub(super) type SortKey = SmallVec<[u64; 2]>;

/// The series of a publisher's files. No other series has a slash in it.
const PUBLISHED: &str = "/";
const LATEST: [&str; 5] = ["last", "latest", "final", "current", "newest"];
const OLDER: [&str; 8] =
    ["init", "initial", "pretrained", "untrained", "old", "prev", "previous", "backup"];

/// What a word such as `old`, `best` or `last` claims, from the weakest claim to be the newest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Recency {
    Older,
    Best,
    #[default]
    Unmarked,
    Latest,
}

#[derive(Clone, Debug, Default)]
pub(super) struct ParsedName {
    /// The name with `#` for its numbers. The checkpoints that share it form a series.
    pub(super) series: Box<str>,
    /// A key for each possible reading of two: `1_500` as one number or two, `01-02-2027` with the
    /// month or the day first, and unlabelled numbers from the left or the right.
    pub(super) sort_keys: [Option<SortKey>; 2],
    /// Orders names of one step: the `-v1` that Lightning adds, or the kind of a publisher's file.
    pub(super) version_suffix: u64,
    /// The training step, if the name gives it unambiguously.
    pub(super) step: Option<u64>,
    /// The number that a hold refers to: the step, or else the only number in the sort key.
    pub(super) hold_step: Option<u64>,
    /// The finest of `COUNTERS` that the name has a label for.
    pub(super) finest_counter: Option<usize>,
    /// The name's only number, if that has no label and so may be a slot in a ring of names.
    pub(super) slot: Option<u64>,
    pub(super) recency: Recency,
    /// A word such as `epoch` or `checkpoint` shows that the name's numbers count something.
    pub(super) has_counter_word: bool,
}

impl ParsedName {
    pub(super) fn new(name: &str) -> Self {
        if let Some((generation, step, kind)) = names::parse_published(name) {
            let sort_keys = [Some([generation, step].into()), None];
            return Self {
                sort_keys,
                version_suffix: kind as u64,
                step: Some(step),
                hold_step: Some(step),
                series: PUBLISHED.into(),
                ..Self::default()
            };
        }
        if names::is_standard_name(name) {
            return Self {
                series: "model".into(),
                recency: Recency::Latest,
                sort_keys: [Some(SortKey::new()), None],
                ..Self::default()
            };
        }
        let lower = names::stem(name).to_lowercase();
        let (stem, version_suffix) = split_lightning_version(&lower, name.ends_with(".ckpt"));
        let tokens = tokenize(stem);
        let roles = numbers::roles(&tokens);
        let sort_keys = [true, false].map(|is_first| sort_key(&tokens, &roles, is_first));

        let unlabelled = Vec::from_iter((0..tokens.len()).filter(|&at| roles[at] == Unlabelled));
        let finest_counter =
            (0..COUNTERS.len()).rfind(|&counter| roles.contains(&Counter(counter)));
        let lone = (unlabelled.len() == 1 && finest_counter.is_none()).then(|| unlabelled[0]);
        // TensorFlow 1.x and Hugging Face's trainer add the step with no word for it.
        let is_implied_step = |&at: &usize| {
            let label = at.checked_sub(1).map(|at| (tokens[at].separator, tokens[at].text));
            tokens[at].separator == "-" && matches!(label, Some((".", "ckpt") | (_, "checkpoint")))
        };
        let labelled = roles.iter().position(|role| *role == Counter(STEP));
        let step = labelled.or(lone.filter(is_implied_step));
        let step = step.and_then(|at| unambiguous_integer(&tokens, at));
        let has_word = |words: &[&str]| tokens.iter().any(|token| words.contains(&token.text));
        let recency = match () {
            _ if has_word(&["best"]) => Recency::Best,
            _ if has_word(&LATEST) => Recency::Latest,
            _ if has_word(&OLDER) => Recency::Older,
            _ => Recency::Unmarked,
        };
        Self {
            series: series(&tokens, &roles).into(),
            hold_step: step.or(match sort_keys[0].as_deref() {
                Some(&[only]) => Some(f64::from_bits(only) as u64),
                _ => None,
            }),
            finest_counter,
            sort_keys,
            version_suffix,
            step,
            slot: lone.and_then(|at| unambiguous_integer(&tokens, at)),
            recency,
            has_counter_word: finest_counter.is_some()
                || has_word(&["checkpoint", "ckpt", "version", "snapshot"]),
        }
    }

    /// Parses the name of a folder that holds one save, such as `checkpoint-500`, `005000` or
    /// `last`. Any other folder, such as `seed_1`, gives `None`.
    pub(super) fn of_step_folder(name: &str) -> Option<Self> {
        let parsed = Self::new(name);
        match &*parsed.series {
            // LeRobot and Orbax name a folder by its step alone.
            "#" if parsed.slot.is_some() => Some(Self { step: parsed.slot, ..parsed }),
            _ if names::is_container(name) => None,
            "#" | "model_#" => Some(parsed),
            _ if matches!(parsed.recency, Recency::Best | Recency::Latest) => Some(parsed),
            _ => (parsed.has_counter_word && parsed.series.contains('#')).then_some(parsed),
        }
    }

    pub(super) fn is_published(&self) -> bool {
        *self.series == *PUBLISHED
    }

    /// The sort key of the first reading that is possible.
    pub(super) fn sort_key(&self) -> &[u64] {
        self.sort_keys.iter().flatten().next().map_or(&[], |key| key)
    }

    /// Whether this name comes before the other in one series.
    pub(super) fn precedes(&self, other: &Self) -> bool {
        self.series == other.series && self.sort_key() < other.sort_key()
    }

    /// Whether the names count the same thing, and this one has the lower number.
    pub(super) fn is_behind(&self, other: &Self) -> bool {
        let count_alike =
            self.finest_counter.is_some() && self.finest_counter == other.finest_counter;
        match self.step.zip(other.step) {
            Some((own, theirs)) => own < theirs,
            None => count_alike && self.sort_key() < other.sort_key(),
        }
    }

    /// The words that say which network this is, without generic ones such as `latest` or `model`.
    pub(super) fn network_words(&self) -> Vec<&str> {
        let is_generic = |word: &&str| {
            LATEST.contains(word) || ["model", "checkpoint", "ckpt", "weights"].contains(word)
        };
        self.series.split('_').filter(|word| !is_generic(word)).collect()
    }

    pub(super) fn is_numbered(&self) -> bool {
        self.is_published() || self.series.contains('#')
    }
}

/// The step in a file's name, or else in its folder's.
pub(super) fn step_in_path(path: &Path) -> Option<u64> {
    let step = |path: &Path| {
        let name = path.file_name()?.to_str()?;
        // Parsing a name would be a good part of the time of a small restore.
        let has = |word: &str| {
            name.as_bytes()
                .windows(word.len())
                .any(|part| part.eq_ignore_ascii_case(word.as_bytes()))
        };
        let may_have_step = has("step") || has("ckpt-") || has("checkpoint-");
        may_have_step.then(|| ParsedName::new(&name.to_ascii_lowercase()).step)?
    };
    step(path).or_else(|| step(path.parent()?))
}

fn split_lightning_version(stem: &str, is_lightnings: bool) -> (&str, u64) {
    let split =
        stem.rsplit_once("-v").and_then(|(front, number)| Some((front, number.parse().ok()?)));
    split
        .filter(|(front, _)| is_lightnings || front.contains('=') || *front == "last")
        .unwrap_or((stem, 0))
}

/// A date comes first in the key, since it may be that of the run's start. Where there is no step,
/// unlabelled numbers after the last labelled one count too, as in `epoch_1_batch_500`.
fn sort_key(tokens: &[Token<'_>], roles: &[NumberRole], is_first: bool) -> Option<SortKey> {
    let read = |at| if is_first { read_grouped(tokens, at) } else { read_alone(tokens, at) };
    let mut values = Vec::new();
    let mut dated = (0..tokens.len()).filter(|&at| roles[at] == Date);
    if let Some(start) = dated.next() {
        values.push(numbers::date(&tokens[start..])?[usize::from(!is_first)]?);
        let times = dated.skip(if tokens[start].text.len() == 8 { 0 } else { 2 });
        values.extend(times.filter_map(|at| tokens[at].value()));
    }
    let mut at = 0;
    for counter in 0..COUNTERS.len() {
        if let Some(found) = roles.iter().position(|role| *role == Counter(counter)) {
            let (value, length) = read(found)?;
            values.push(value);
            at = at.max(found + length);
        }
    }
    if !roles.contains(&Counter(STEP)) {
        let labelled = values.len();
        while let Some(skipped) = roles[at..].iter().position(|role| *role == Unlabelled) {
            let (value, length) = read(at + skipped)?;
            values.push(value);
            at += skipped + length;
        }
        if !is_first {
            values[labelled..].reverse();
        }
    }
    // Floats that are not negative order as their bits do.
    Some(values.into_iter().map(f64::to_bits).collect())
}

/// The name with `#` for each run of numbers.
fn series(tokens: &[Token<'_>], roles: &[NumberRole]) -> String {
    let mut parts: Vec<&str> = tokens
        .iter()
        .zip(roles)
        .map(|(token, role)| if *role == Identifier { token.text } else { "#" })
        .collect();
    parts.dedup_by(|a, b| *a == "#" && *b == "#");
    if parts.is_empty() { "_".into() } else { parts.join("_") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(name: &str) -> ParsedName {
        ParsedName::new(&format!("{name}.safetensors"))
    }

    #[test]
    fn names_of_a_series_rise_by_every_way_of_reading_them() {
        let rising = [
            "step-9 step-10 step-100",
            "model_9_steps model_10_steps model_100_steps",
            "9_Step-5 1_Step-20 0_Step-300",
            "loss=0.9-epoch=1 loss=0.5-epoch=2 loss=0.1-epoch=10",
            "epoch=0-step=900 epoch=1-step=100 epoch=1-step=200",
            "a_1000_steps_450 a_2000_steps_300 a_10000_steps_5",
            "epoch_1_steps_9 epoch_1_steps_10 epoch_2_steps_3",
            "step_500 step_900k step_1M step_1.5M step_2e+06 step_1B",
            "model_900k_steps model_1.5M_steps",
            "step_900 step_900_000 step_900_500 step_1_000_000",
            "model_900_000_steps model_1_000_000_steps",
            "policy-900,000 policy-1,000,000",
            "step_999_250 step_1000_120",
            "ppo2_v1_900 ppo2_v1_1000 ppo2_v1_20000",
            "reward_195_1000 reward_-20_2000 reward_30_3000",
            "model_0.93_1000 model_0.5_2000",
            "acc_93_iter_9 acc_80_iter_10",
            "model_12-31-2026 model_01-02-2027",
            "model_31.12.2026 model_02.01.2027",
            "model_20261231_235000 model_20270101_000000",
            "ckpt_2026-12-31T23:50:00 ckpt_2027-01-01T00:00:00",
            "checkpoint_2027-01-02_10-09-59.900000 checkpoint_2027-01-02_10-10-00.100000 checkpoint_2027-01-02_10-10-00.300000",
            "2027-01-01_step_900 2027-01-02_step_100",
            "ep0-ba200-rank0 ep0-ba300-rank0 ep1-ba5-rank0",
            "epoch_1_batch_90 epoch_1_batch_100",
            "rl_model_19999999_steps rl_model_20001024_steps",
            "model_1798546412.9 model_1798546413.1",
            "gen1-step000000500 gen2-step000000100 gen10-step000000001",
        ];
        for names in rising {
            let places = Vec::from_iter(names.split(' ').map(parsed));
            assert!(places.iter().all(|one| one.series == places[0].series), "{places:?}");
            let readings = [0, 1].map(|way| {
                Option::<Vec<_>>::from_iter(places.iter().map(|one| one.sort_keys[way].as_ref()))
            });
            assert!(readings.iter().any(Option::is_some), "{names}");
            assert!(
                readings.iter().flatten().all(|sort_keys| sort_keys.is_sorted_by(|a, b| a < b)),
                "{names}"
            );
        }
    }

    #[test]
    fn scores_hashes_and_times_of_day_are_left_to_the_files_times() {
        for names in [
            "loss_0.9 loss_0.5",
            "reward_-200 reward_-110",
            "model_23-50-00 model_00-00-00",
            "policy-9f3a policy-1c7e",
        ] {
            let places = Vec::from_iter(names.split(' ').map(parsed));
            assert!(
                places
                    .iter()
                    .all(|one| one.series == places[0].series && one.sort_key().is_empty()),
                "{places:?}"
            );
        }
        for [a, b] in [
            ["step_200", "final"],
            ["q1_step_5", "q2_step_5"],
            ["seed_1_900", "seed_2_900"],
            ["é-1", "gen1-step000000000"],
        ] {
            assert_ne!(parsed(a).series, parsed(b).series);
        }
    }

    #[test]
    fn a_step_is_given_only_where_it_is_certain() {
        let steps = [
            ("run/step_1.5M.pt", Some(1_500_000)),
            ("run/step_900_000.pt", Some(900_000)),
            ("run/rl_model_20001024_steps.zip", Some(20_001_024)),
            ("run/step_100_250.pt", None),
            ("run/epoch=2-step=300-v1.ckpt", Some(300)),
            ("run/model.ckpt-100.index", Some(100)),
            ("checkpoint-500/model.safetensors", Some(500)),
            ("global_step_20/model.pt", Some(20)),
            ("2027/epoch_3.pt", None),
        ];
        for (path, step) in steps {
            assert_eq!(step_in_path(path.as_ref()), step, "{path}");
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::tests::seeded(2000))]

        #[test]
        fn no_name_causes_a_panic(name in "(step|epoch|2027|01|12|000|1e|[-_.,=tkvé٣İ0-9]){0,12}") {
            proptest::prop_assert!(!ParsedName::new(&name).is_published());
        }
    }
}
