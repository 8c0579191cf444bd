//! Tells from its name what kind of file or folder an entry is.

use std::path::{Path, PathBuf};

const EXTENSION: &str = ".safetensors";
const READABLE: [&str; 8] =
    ["safetensors", "pt", "pth", "bin", "ckpt", "zip", "npz", "cleanrl_model"];
const UNSUPPORTED: [&str; 6] = ["h5", "hdf5", "keras", "gguf", "distcp", "ocdbt"];
const NO_WEIGHTS: [&str; 20] = [
    "json",
    "jsonl",
    "txt",
    "log",
    "csv",
    "yaml",
    "yml",
    "md",
    "py",
    "png",
    "jpg",
    "gif",
    "mp4",
    "onnx",
    "data",
    "meta",
    "pb",
    "pbtxt",
    "incomplete",
    "lock",
];

/// How a publisher has written a step. Of two files of one step, the full one counts as later.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FileKind {
    Delta,
    Full,
}

pub(crate) fn published_stem(generation: u64, step: u64) -> String {
    format!("gen{generation}-step{step:09}")
}

pub(crate) fn published_name(generation: u64, step: u64, kind: FileKind) -> String {
    published_stem(generation, step) + if kind == FileKind::Full { EXTENSION } else { ".delta" }
}

/// Gives the generation and the step.
pub(crate) fn parse_published_stem(stem: &str) -> Option<(u64, u64)> {
    let (generation, step) = stem.strip_prefix("gen")?.split_once("-step")?;
    let parsed = (generation.parse().ok()?, step.parse().ok()?);
    (published_stem(parsed.0, parsed.1) == stem).then_some(parsed)
}

pub(crate) fn parse_published(name: &str) -> Option<(u64, u64, FileKind)> {
    let (generation, step) = parse_published_stem(name.split_once('.')?.0)?;
    let is_its_kind = |&kind: &FileKind| published_name(generation, step, kind) == name;
    Some((generation, step, [FileKind::Full, FileKind::Delta].into_iter().find(is_its_kind)?))
}

/// What a file in a trainer's folder is, by its name. The role decides only whether the file is
/// opened: how it is read depends on its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum FileRole {
    Checkpoint,
    Shard,
    /// Weights in a format that this crate cannot read.
    UnsupportedFormat,
    /// Flax's weights, which a folder from the Hub has beside those of other frameworks.
    Flax,
    /// A model, which may be one version of the weights or the run's own graph.
    Onnx,
    /// A trainer writes under such a name, and then renames.
    Temporary,
    /// State that a trainer saves beside the weights in the same formats, such as an optimizer's.
    Companion,
    /// The name has no known extension, so only the file's first bytes can tell.
    Unknown,
    Other,
}

impl FileRole {
    /// Whether the file certainly holds weights, and yet does not count beside a `Checkpoint`.
    pub(super) fn is_other_format(self) -> bool {
        matches!(self, Self::UnsupportedFormat | Self::Flax)
    }
}

pub(super) fn role(name: &str) -> FileRole {
    let name = name.to_ascii_lowercase();
    let extension = name.rsplit_once('.').map_or("", |(_, extension)| extension);
    let is_index = stem_of_index(&name).is_some();
    match () {
        _ if name.starts_with('.') || name.contains("tfevents") => FileRole::Other,
        _ if parse_published(&name).is_some() => FileRole::Checkpoint,
        _ if extension == "onnx" && !is_temporary(&name) => FileRole::Onnx,
        _ if NO_WEIGHTS.contains(&extension) && !is_index => FileRole::Other,
        _ if is_temporary(&name) => FileRole::Temporary,
        _ if is_companion(&name) => FileRole::Companion,
        _ if stem_of_shard(&name).is_some() => FileRole::Shard,
        _ if is_index || READABLE.contains(&extension) => FileRole::Checkpoint,
        _ if name.contains(".pth.tar") || name.contains(".pt.tar") => FileRole::Checkpoint,
        _ if extension == "msgpack" => FileRole::Flax,
        _ if UNSUPPORTED.contains(&extension) => FileRole::UnsupportedFormat,
        _ => FileRole::Unknown,
    }
}

/// `temp` may also be a temperature and `partial` a kind of observation, so their position counts.
fn is_temporary(name: &str) -> bool {
    let is_mark = |word: &str| matches!(word, "temp" | "partial" | "part");
    let is_extension =
        name.split('.').skip(1).any(|part| is_mark(part.trim_end_matches(char::is_numeric)));
    let is_last = stem(name).rsplit(['_', '-']).next().is_some_and(is_mark);
    let is_first = name.strip_prefix("temp_").or(name.strip_prefix("temp-")).is_some_and(|rest| {
        let after_digits = stem(rest).trim_start_matches(char::is_numeric);
        !after_digits.starts_with('.')
    });
    is_extension
        || is_last
        || is_first
        || words(name).any(|word| matches!(word, "tmp" | "tempstate"))
}

fn is_companion(name: &str) -> bool {
    const COMPANIONS: [&str; 16] = [
        "optim",
        "optimizer",
        "optim_states",
        "scheduler",
        "scaler",
        "rng_state",
        "random_states",
        "training_args",
        "replay_buffer",
        "evaluations",
        "extra_state",
        "dataloader",
        "processor",
        "normalizer",
        "vecnormalize",
        "obs_rms",
    ];
    let unnumbered = stem(name).trim_end_matches(|c: char| !c.is_alphabetic());
    // `model_and_optimizer` has the weights too.
    let is_apart = |front: &str| {
        !front.ends_with(char::is_alphabetic)
            && !matches!(words(front).next_back(), Some("with" | "and"))
    };
    let is_at_an_end = |word: &&str| {
        name.strip_prefix(word).is_some_and(|rest| !rest.starts_with(char::is_alphabetic))
            || unnumbered.strip_suffix(word).is_some_and(is_apart)
    };
    // verl keeps its data loader's position in `data.pt`.
    name == "data.pt" || COMPANIONS.iter().any(is_at_an_end)
}

pub(super) fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The runs of letters in a name.
pub(super) fn words(name: &str) -> impl DoubleEndedIterator<Item = &str> {
    name.split(|c: char| !c.is_alphabetic()).filter(|word| !word.is_empty())
}

/// A name without the extensions that tell its format.
pub(super) fn stem(mut name: &str) -> &str {
    let is_format = |end: &str| {
        let all = READABLE
            .iter()
            .chain(&UNSUPPORTED)
            .chain(&["index", "json", "tar", "pkl", "pickle", "gz", "msgpack", "onnx"]);
        all.into_iter().any(|known| end.eq_ignore_ascii_case(known))
    };
    while let Some((front, _)) = name.rsplit_once('.').filter(|(_, end)| is_format(end)) {
        name = front;
    }
    name
}

/// The names under which Hugging Face's libraries save a model.
pub(super) fn is_standard_name(name: &str) -> bool {
    matches!(stem(name), "model" | "pytorch_model" | "diffusion_pytorch_model")
}

pub(super) fn is_archive(name: &str) -> bool {
    name.ends_with(".npz") || name.ends_with(".zip")
}

/// Whether a path names a copy of the policy, such as a target network, or a network beside it.
pub(super) fn is_secondary(path: &str) -> bool {
    const COPIES: [&str; 9] =
        ["target", "targ", "ema", "swa", "ref", "reference", "teacher", "opponent", "adversary"];
    has_network(path, &COPIES) || is_non_policy(path)
}

/// Whether a path names a network that never chooses actions, such as a critic.
pub(super) fn is_non_policy(path: &str) -> bool {
    has_network(path, &["critic", "value", "discriminator"])
}

/// Whether a path has one of these words, other than as a metric's name as in `value_loss=0.3`.
fn has_network(path: &str, networks: &[&str]) -> bool {
    let path = path.to_ascii_lowercase();
    let mut parts = path.split_inclusive(|c: char| !c.is_alphabetic()).peekable();
    std::iter::from_fn(|| Some((parts.next()?, parts.peek().copied().unwrap_or_default()))).any(
        |(part, next)| {
            let is_score = part.ends_with('=')
                || ["loss", "error", "acc", "reward"].iter().any(|word| next.starts_with(word));
            networks.contains(&part.trim_end_matches(|c: char| !c.is_alphabetic())) && !is_score
        },
    )
}

/// Whether trainers put a folder of this name between a run's folder and its checkpoints.
pub(super) fn is_container(name: &str) -> bool {
    const CONTAINERS: [&str; 14] = [
        "checkpoints",
        "checkpoint",
        "ckpts",
        "ckpt",
        "models",
        "model",
        "weights",
        "policy",
        "actor",
        "huggingface",
        "pretrained_model",
        "variables",
        "lightning_logs",
        "nn",
    ];
    CONTAINERS.contains(&name)
}

/// `model` of `model-00001-of-00002.safetensors`, and of `model.data-00000-of-00001`.
pub(super) fn stem_of_shard(name: &str) -> Option<&str> {
    let (front, count) = name.rsplit_once("-of-")?;
    let (stem, number) = front.rsplit_once('-')?;
    let is_shard = number.parse::<u32>().is_ok() && count.split('.').next()?.parse::<u32>().is_ok();
    is_shard
        .then(|| [".data", EXTENSION].iter().find_map(|end| stem.strip_suffix(end)).unwrap_or(stem))
}

/// `model` of `model.safetensors.index.json`, and of `model.index`.
pub(super) fn stem_of_index(name: &str) -> Option<&str> {
    name.strip_suffix(".index")
        .or_else(|| Some(name.strip_suffix(".index.json")?.rsplit_once('.')?.0))
}

/// The index of one of TensorFlow's data files.
pub(super) fn index_of_data(path: &Path) -> Option<PathBuf> {
    let extension = path.extension()?.to_str()?;
    (extension.starts_with("data-") && extension.contains("-of-"))
        .then(|| path.with_extension("index"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_weights_are_taken_for_checkpoints() {
        use FileRole::*;
        let names = [
            (Checkpoint, "optimal_policy.pt last.ckpt model.pth.tar rl_model_5_steps.zip"),
            (Checkpoint, "3_Step-9.ckpt.index model.safetensors.index.json"),
            (Checkpoint, "sac_temp_0.2_step_100.pt temp=1-step=5.ckpt temp_0.7.pt sac_temp_2.pt"),
            (Checkpoint, "partial_obs_100.pt template.pt ppo_optimizer_adam_100.pt"),
            (Checkpoint, "model_and_optimizer_100.pt step_200_with_optimizer.pt"),
            (Shard, "model-00001-of-00002.safetensors model.ckpt-5.data-00000-of-00001"),
            (Companion, "optimizer.pt rng_state_0.pth training_args.bin evaluations.npz"),
            (Companion, "step_100_optimizer.pt dqn_replay_buffer_500.npz data.pt"),
            (Temporary, "model.tmp.pt model.pt.tmp123 temp_100.pt model_temp.pt tmp-checkpoint-5"),
            (Temporary, "ckpt-1.index.tempstate123 model.pt.a1b2c3d4.partial model.pt.temp.77"),
            (Other, "config.json .hidden.pt model.ckpt-5.meta events.out.tfevents.17.host"),
            (Unknown, "weights checkpoint_100 agent.12000 best-of-five"),
        ];
        for (wanted, names) in names {
            names.split(' ').for_each(|name| assert_eq!(role(name), wanted, "{name}"));
        }
    }
}
