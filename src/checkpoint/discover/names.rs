//! What a checkpoint's file name says about its place in a run.

use crate::checkpoint::Stamp;
use std::path::{Path, PathBuf};

const EXTENSION: &str = ".safetensors";

pub(crate) fn published_name(generation: u64, step: u64) -> String {
    format!("gen{generation}-step{step:09}{EXTENSION}")
}

/// The generation and step of a name that a publisher gave.
pub(crate) fn parse_published(name: &str) -> Option<(u64, u64)> {
    let (generation, step) =
        name.strip_prefix("gen")?.strip_suffix(EXTENSION)?.split_once("-step")?;
    let parsed = (generation.parse().ok()?, step.parse().ok()?);
    (published_name(parsed.0, parsed.1) == name).then_some(parsed)
}

/// What a foreign file's name says for certain.
pub(crate) fn stamp_in_name(path: &Path) -> Stamp {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let (file, folder) = (name(path), path.parent().map(name).unwrap_or_default());
    // TensorFlow 1.x and Hugging Face's trainer add the step with no word for it.
    let bare =
        |name: &str, before, after| name.strip_suffix(after)?.rsplit_once(before)?.1.parse().ok();
    let step = Reading::of(&file).labelled("step").or_else(|| bare(&file, ".ckpt-", ".index"));
    Stamp { generation: None, step: step.or_else(|| bare(&folder, "checkpoint-", "")) }
}

/// What a name says about a file in a trainer's folder. It decides only whether the file is
/// opened: how it is read depends on its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Checkpoint,
    Shard,
    /// Weights in a format that is not read.
    Unreadable,
    Unknown,
    Other,
}

pub(super) fn role(name: &str) -> Role {
    /// What trainers save beside the weights, in the same formats.
    const COMPANIONS: [&str; 9] = [
        "optim",
        "optimizer",
        "scheduler",
        "scaler",
        "rng_state",
        "random_states",
        "training_args",
        "replay_buffer",
        "evaluations",
    ];
    let name = name.to_ascii_lowercase();
    let is_companion = |word: &&str| {
        name.strip_prefix(word).is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
    };
    match name.rsplit_once('.').map_or("", |(_, extension)| extension) {
        _ if is_temporary(&name) || COMPANIONS.iter().any(is_companion) => Role::Other,
        _ if stem_of_shard(&name).is_some() => Role::Shard,
        _ if stem_of_index(&name).is_some()
            || name.contains(".pth.tar")
            || name.contains(".pt.tar") =>
        {
            Role::Checkpoint
        }
        "safetensors" | "pt" | "pth" | "bin" | "ckpt" | "zip" | "npz" => Role::Checkpoint,
        "h5" | "hdf5" | "keras" | "gguf" | "msgpack" | "distcp" => Role::Unreadable,
        "json" | "jsonl" | "txt" | "log" | "csv" | "yaml" | "yml" | "md" | "py" | "png" | "mp4"
        | "onnx" | "data" | "meta" | "pb" | "pbtxt" | "part" | "incomplete" | "lock" => Role::Other,
        _ if name.contains("tfevents") => Role::Other,
        _ => Role::Unknown,
    }
}

/// Trainers write under such names, and then rename.
pub(super) fn is_temporary(name: &str) -> bool {
    let is_mark =
        |word: &str| matches!(word, "tmp" | "temp" | "partial") || word.starts_with("tempstate");
    name.starts_with('.') || name.split(['.', '_', '-']).any(is_mark)
}

/// A SavedModel's `variables`, or one such as `checkpoint-500`, `checkpoint_000003` or `global_step_20`, and not `seed_1`.
pub(super) fn is_checkpoint_folder(name: &str) -> bool {
    let reading = Reading::of(name);
    name == "variables"
        || ["checkpoint", "ckpt", "step", "epoch", "iter"]
            .iter()
            .any(|label| reading.labelled(label).is_some())
}

/// `model` of `model-00001-of-00002.safetensors`, and of `model.data-00000-of-00001`.
pub(super) fn stem_of_shard(name: &str) -> Option<&str> {
    let (front, count) = name.rsplit_once("-of-")?;
    let (stem, number) = front.rsplit_once('-')?;
    let is_shard = number.parse::<u32>().is_ok() && count.split('.').next()?.parse::<u32>().is_ok();
    is_shard.then(|| stem.strip_suffix(".data").unwrap_or(stem))
}

/// `model` of `model.safetensors.index.json`, and of `model.index`.
pub(super) fn stem_of_index(name: &str) -> Option<&str> {
    name.strip_suffix(".index")
        .or_else(|| Some(name.strip_suffix(".index.json")?.rsplit_once('.')?.0))
}

/// The index of one of TensorFlow's data files.
pub(crate) fn index_of_data(path: &Path) -> Option<PathBuf> {
    let extension = path.extension()?.to_str()?;
    (extension.starts_with("data-") && extension.contains("-of-"))
        .then(|| path.with_extension("index"))
}

/// Names of one series differ only in their numbers, and only those can be compared by name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Place {
    /// `None` for a publisher's files.
    pub(super) series: Option<String>,
    pub(super) rank: Vec<u64>,
    /// If a foreign name says for certain.
    pub(super) step: Option<u64>,
}

impl Place {
    pub(super) fn of(name: &str) -> Self {
        if let Some((generation, step)) = parse_published(name) {
            return Self { series: None, rank: vec![generation, step], step: None };
        }
        let reading = Reading::of(name);
        let mut rank: Vec<u64> =
            ["epoch", "step"].iter().filter_map(|label| reading.labelled(label)).collect();
        let step = reading.labelled("step");
        // A fraction is a loss or a score, which need not rise.
        if rank.is_empty() && !reading.words[1..].iter().any(|word| word == ".") {
            rank = reading.numbers;
        }
        Self { series: Some(reading.words.join("#")), rank, step }
    }

    /// The series without its extension, unless it is a publisher's or is made of copies.
    pub(super) fn network(&self) -> Option<&str> {
        let is_copy = |series: &&str| {
            ["best", "last", "latest", "final"].iter().any(|word| series.contains(word))
        };
        let series = self.series.as_deref().filter(|series| !is_copy(series))?;
        Some(series.rsplit_once('.').map_or(series, |(stem, _)| stem))
    }
}

/// A name's numbers, with the text before, between and after them.
struct Reading {
    words: Vec<String>,
    numbers: Vec<u64>,
}

impl Reading {
    fn of(name: &str) -> Self {
        let (lower, mut words, mut numbers) = (name.to_ascii_lowercase(), Vec::new(), Vec::new());
        let mut rest = &lower[..];
        while let Some(start) = rest.find(|c: char| c.is_ascii_digit()) {
            words.push(rest[..start].into());
            let after = rest[start..].trim_start_matches(|c: char| c.is_ascii_digit());
            let number: u64 = rest[start..rest.len() - after.len()].parse().unwrap_or(u64::MAX);
            let scaled = [('k', 1000), ('m', 1_000_000)].into_iter().find_map(|(unit, factor)| {
                let after =
                    after.strip_prefix(unit).filter(|after| after.starts_with(['.', '_', '-']))?;
                Some((number.saturating_mul(factor), after))
            });
            let number_and_rest = scaled.unwrap_or((number, after));
            numbers.push(number_and_rest.0);
            rest = number_and_rest.1;
        }
        words.push(rest.into());
        Self { words, numbers }
    }

    /// The number right after the label or, failing that, right before it. Before a plural comes first.
    fn labelled(&self, label: &str) -> Option<u64> {
        let word = |index: usize| self.words[index].trim_matches(['_', '-', '=', ' ']);
        let follows = |index: &usize| word(*index).trim_end_matches('s').ends_with(label);
        let precedes = |index: &usize| word(index + 1).starts_with(label);
        let count = self.numbers.len();
        let counts = |index: &usize| {
            word(index + 1).strip_prefix(label) == Some("s")
                && !self.words[index + 1].ends_with('=')
                && !word(*index).ends_with("epoch")
        };
        (0..count)
            .find(counts)
            .or((0..count).find(follows))
            .or((0..count).find(precedes))
            .map(|index| self.numbers[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(name: &str) -> Place {
        Place::of(&format!("{name}{EXTENSION}"))
    }

    #[test]
    fn names_of_a_series_order_by_their_steps_and_not_as_text() {
        let rising = [
            ["step-9", "step-10", "step-100"],
            ["model_9_steps", "model_10_steps", "model_100_steps"],
            ["9_Step-5", "1_Step-20", "0_Step-300"],
            ["loss=0.9-epoch=1", "loss=0.5-epoch=2", "loss=0.1-epoch=10"],
            ["epoch=0-step=900", "epoch=1-step=100", "epoch=1-step=200"],
            ["a_1000_steps_450", "a_2000_steps_300", "a_10000_steps_5"],
            ["epoch_1_steps_9", "epoch_1_steps_10", "epoch_2_steps_3"],
            ["step_500", "step_900k", "step_1M"],
            ["ppo2_v1_900", "ppo2_v1_1000", "ppo2_v1_20000"],
            ["gen1-step000000500", "gen2-step000000100", "gen10-step000000001"],
        ];
        for names in rising {
            let [a, b, c] = names.map(place);
            assert!(a.series == b.series && b.series == c.series, "{names:?}");
            assert!(a.rank < b.rank && b.rank < c.rank, "{names:?}");
        }
    }

    #[test]
    fn only_weights_are_taken_for_checkpoints() {
        use Role::*;
        let names = [
            (
                Checkpoint,
                "optimal_policy.pt last.ckpt model.pth.tar rl_model_5_steps.zip 3_Step-9.ckpt.index model.safetensors.index.json",
            ),
            (Shard, "model-00001-of-00002.safetensors model.ckpt-5.data-00000-of-00001"),
            (
                Other,
                "optimizer.pt rng_state_0.pth training_args.bin config.json .hidden.pt model.tmp.pt",
            ),
            (
                Other,
                "ckpt-1.index.tempstate123 model.ckpt-5.meta events.out.tfevents.17.host evaluations.npz",
            ),
            (Unknown, "weights checkpoint_100 agent.12000 best-of-five"),
        ];
        for (wanted, names) in names {
            names.split(' ').for_each(|name| assert_eq!(role(name), wanted, "{name}"));
        }
    }

    #[test]
    fn other_names_are_left_to_their_times() {
        for [a, b] in [
            ["step_200", "final"],
            ["best_reward_195", "epoch_2"],
            ["policy-9f3a", "policy-1c7e"],
            ["é-1", "gen1-step000000000"],
        ] {
            assert_ne!(place(a).series, place(b).series);
        }
        assert_eq!(place("loss_0.9"), place("loss_0.5"));
    }
}
