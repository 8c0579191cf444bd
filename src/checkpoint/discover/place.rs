//! What a checkpoint's name says about its place in a run.

use super::meaning::{COUNTERS, Meaning, STEP, apart, certain_value, date, joined, meanings};
use super::names;
use super::tokens::{Token, tokens};
use smallvec::SmallVec;
use std::path::Path;

/// The numbers that order a series, from the weightiest.
pub(super) type Rank = SmallVec<[u64; 2]>;

/// The series of a publisher's files. No other has a slash.
const PUBLISHED: &str = "/";
const LATEST: [&str; 5] = ["last", "latest", "final", "current", "newest"];
const OLDER: [&str; 8] =
    ["init", "initial", "pretrained", "untrained", "old", "prev", "previous", "backup"];

/// What a word such as `last` says, from the weakest claim to be the newest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    Older,
    Best,
    #[default]
    None,
    Latest,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Place {
    /// Names of one series differ only in their numbers.
    pub(super) series: Box<str>,
    /// A name may be read in two ways: `1_500` as one number or two, `01-02-2027` with the month or
    /// the day first, and bare numbers from the left or the right. A way that cannot be gives `None`.
    pub(super) ranks: [Option<Rank>; 2],
    /// Lightning adds `-v1` where a name is taken.
    pub(super) rerun: u64,
    /// If the name says for certain.
    pub(super) step: Option<u64>,
    /// Its step, or else its only number that counts: what a hold goes by.
    pub(super) count: Option<u64>,
    /// The finest counter that its name has a label for.
    pub(super) counter: Option<usize>,
    /// Its only number, if that has no label, and so may be a slot in a ring of names.
    pub(super) slot: Option<u64>,
    pub(super) standing: Standing,
    /// A word such as "epoch" or "checkpoint" says that its numbers count something.
    pub(super) is_labelled: bool,
}

impl Place {
    pub(super) fn of(name: &str) -> Self {
        if let Some((generation, step)) = names::parse_published(name) {
            let ranks = [Some([generation, step].into()), None];
            return Self {
                ranks,
                step: Some(step),
                count: Some(step),
                series: PUBLISHED.into(),
                ..Self::default()
            };
        }
        if names::is_usual_model(name) {
            return Self {
                series: "model".into(),
                standing: Standing::Latest,
                ranks: [Some(Rank::new()), None],
                ..Self::default()
            };
        }
        let lower = names::stem(name).to_lowercase();
        let (stem, rerun) = without_rerun(&lower, name.ends_with(".ckpt"));
        let tokens = tokens(stem);
        let meanings = meanings(&tokens);
        let ranks = [true, false].map(|is_first_way| rank(&tokens, &meanings, is_first_way));

        let bare = Vec::from_iter((0..tokens.len()).filter(|&at| meanings[at] == Meaning::Bare));
        let counter =
            (0..COUNTERS.len()).rfind(|&counter| meanings.contains(&Meaning::Counter(counter)));
        let is_labelled = counter.is_some();
        let lone = Some(&bare).filter(|bare| bare.len() == 1 && !is_labelled).map(|bare| bare[0]);
        let step = match meanings.iter().position(|meaning| *meaning == Meaning::Counter(STEP)) {
            Some(at) => certain_value(&tokens, at),
            // TensorFlow 1.x and Hugging Face's trainer add the step with no word for it.
            None => lone
                .filter(|&at| {
                    let label = at.checked_sub(1).map(|at| (tokens[at].before, tokens[at].text));
                    tokens[at].before == "-"
                        && matches!(label, Some((".", "ckpt") | (_, "checkpoint")))
                })
                .and_then(|at| certain_value(&tokens, at)),
        };
        let says = |words: &[&str]| tokens.iter().any(|token| words.contains(&token.text));
        let standing = match () {
            _ if says(&["best"]) => Standing::Best,
            _ if says(&LATEST) => Standing::Latest,
            _ if says(&OLDER) => Standing::Older,
            _ => Standing::None,
        };
        Self {
            series: series(&tokens, &meanings).into(),
            count: step.or(match ranks[0].as_deref() {
                Some(&[only]) => Some(f64::from_bits(only) as u64),
                _ => None,
            }),
            counter,
            ranks,
            rerun,
            step,
            slot: lone.and_then(|at| certain_value(&tokens, at)),
            standing,
            is_labelled: is_labelled || says(&["checkpoint", "ckpt", "version", "snapshot"]),
        }
    }

    /// That of a folder which holds one save, such as `checkpoint-500`, `005000` or `last`, and not
    /// `seed_1`.
    pub(super) fn of_step_folder(name: &str) -> Option<Self> {
        let place = Self::of(name);
        match &*place.series {
            // LeRobot and Orbax name a folder by its step alone.
            "#" if place.slot.is_some() => Some(Self { step: place.slot, ..place }),
            _ if names::is_container(name) => None,
            "#" | "model_#" => Some(place),
            _ if matches!(place.standing, Standing::Best | Standing::Latest) => Some(place),
            _ => (place.is_labelled && place.series.contains('#')).then_some(place),
        }
    }

    pub(super) fn is_published(&self) -> bool {
        *self.series == *PUBLISHED
    }

    /// By the first way of reading the name that can be.
    pub(super) fn rank(&self) -> &[u64] {
        self.ranks.iter().flatten().next().map_or(&[], |rank| rank)
    }

    /// Whether the names count the same thing, and this one has the lower number.
    pub(super) fn is_behind(&self, other: &Self) -> bool {
        match self.step.zip(other.step) {
            Some((own, theirs)) => own < theirs,
            None => {
                self.counter.is_some()
                    && self.counter == other.counter
                    && self.rank() < other.rank()
            }
        }
    }

    /// The words that say what it is of, beyond being a latest model.
    pub(super) fn subject(&self) -> Vec<&str> {
        let is_generic = |word: &&str| {
            LATEST.contains(word) || ["model", "checkpoint", "ckpt", "weights"].contains(word)
        };
        self.series.split('_').filter(|word| !is_generic(word)).collect()
    }

    pub(super) fn is_numbered(&self) -> bool {
        self.is_published() || self.series.contains('#')
    }
}

/// The step that a file's name has, or its folder's.
pub(super) fn step_in_path(path: &Path) -> Option<u64> {
    let step = |path: &Path| {
        let name = path.file_name()?.to_str()?.to_ascii_lowercase();
        // Reading a name is a good part of a small restore's time.
        let may_have_step = ["step", "ckpt-", "checkpoint-"].iter().any(|word| name.contains(word));
        may_have_step.then(|| Place::of(&name).step)?
    };
    step(path).or_else(|| step(path.parent()?))
}

fn without_rerun(stem: &str, is_lightnings: bool) -> (&str, u64) {
    let split =
        stem.rsplit_once("-v").and_then(|(front, number)| Some((front, number.parse().ok()?)));
    split
        .filter(|(front, _)| is_lightnings || front.contains('=') || *front == "last")
        .unwrap_or((stem, 0))
}

/// A date comes first, since it may be that of a run's start. Bare numbers count where there is no
/// step, from the last labelled one on, as in `epoch_1_batch_500`.
fn rank(tokens: &[Token<'_>], meanings: &[Meaning], is_first_way: bool) -> Option<Rank> {
    let read = |at| if is_first_way { joined(tokens, at) } else { apart(tokens, at) };
    let mut values = Vec::new();
    let mut dated = (0..tokens.len()).filter(|&at| meanings[at] == Meaning::Date);
    if let Some(start) = dated.next() {
        values.push(date(&tokens[start..])?[usize::from(!is_first_way)]?);
        let times = dated.skip(if tokens[start].text.len() == 8 { 0 } else { 2 });
        values.extend(times.filter_map(|at| tokens[at].value()));
    }
    let mut at = 0;
    for counter in 0..COUNTERS.len() {
        if let Some(found) =
            meanings.iter().position(|meaning| *meaning == Meaning::Counter(counter))
        {
            let (value, length) = read(found)?;
            values.push(value);
            at = at.max(found + length);
        }
    }
    if !meanings.contains(&Meaning::Counter(STEP)) {
        let labelled = values.len();
        while let Some(skipped) =
            meanings[at..].iter().position(|meaning| *meaning == Meaning::Bare)
        {
            let (value, length) = read(at + skipped)?;
            values.push(value);
            at += skipped + length;
        }
        if !is_first_way {
            values[labelled..].reverse();
        }
    }
    // Floats that are not negative order as their bits do.
    Some(values.into_iter().map(f64::to_bits).collect())
}

/// The name with `#` for each run of numbers.
fn series(tokens: &[Token<'_>], meanings: &[Meaning]) -> String {
    let mut parts: Vec<&str> = tokens
        .iter()
        .zip(meanings)
        .map(|(token, meaning)| if *meaning == Meaning::Identifier { token.text } else { "#" })
        .collect();
    parts.dedup_by(|a, b| *a == "#" && *b == "#");
    if parts.is_empty() { "_".into() } else { parts.join("_") }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(name: &str) -> Place {
        Place::of(&format!("{name}.safetensors"))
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
            let places = Vec::from_iter(names.split(' ').map(place));
            assert!(places.iter().all(|one| one.series == places[0].series), "{places:?}");
            let ways = [0, 1].map(|way| {
                Option::<Vec<_>>::from_iter(places.iter().map(|one| one.ranks[way].as_ref()))
            });
            assert!(ways.iter().any(Option::is_some), "{names}");
            assert!(ways.iter().flatten().all(|ranks| ranks.is_sorted_by(|a, b| a < b)), "{names}");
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
            let places = Vec::from_iter(names.split(' ').map(place));
            assert!(
                places.iter().all(|one| one.series == places[0].series && one.rank().is_empty()),
                "{places:?}"
            );
        }
        for [a, b] in [
            ["step_200", "final"],
            ["q1_step_5", "q2_step_5"],
            ["seed_1_900", "seed_2_900"],
            ["é-1", "gen1-step000000000"],
        ] {
            assert_ne!(place(a).series, place(b).series);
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
            proptest::prop_assert!(!Place::of(&name).is_published());
        }
    }
}
