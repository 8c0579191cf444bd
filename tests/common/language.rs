//! Small random language models, and the check that batching changes no bit of their results.

use serde_json::json;
use std::collections::BTreeMap;
use std::time::Duration;
use steadygraph::generate::{Completion, LanguageModel, LanguageOptions, Sampling};
use steadygraph::{DType, Options, Tensor};
use tempfile::TempDir;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Decoder {
    pub(crate) vocabulary: usize,
    pub(crate) hidden: usize,
    pub(crate) intermediate: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    /// It applies to the second of the two layers.
    pub(crate) window: usize,
    /// The size of a number in the cache.
    pub(crate) cached_bytes: usize,
}

impl Decoder {
    /// No size is a multiple of a vector, and the longest sum is one that a GPU splits.
    pub(crate) const ODD: Self = Self {
        vocabulary: 301,
        hidden: 44,
        intermediate: 333,
        heads: 6,
        kv_heads: 2,
        head_dim: 10,
        window: 40,
        cached_bytes: 4,
    };

    /// The bytes of a page of 16 tokens.
    pub(crate) fn page_bytes(self) -> usize {
        2 * self.kv_heads * 2 * 16 * self.head_dim.next_multiple_of(16) * self.cached_bytes
    }

    /// Writes a Qwen3, the family with the most parts.
    pub(crate) fn save(self) -> TempDir {
        let Self { vocabulary, hidden, intermediate, heads, kv_heads, head_dim, window, .. } = self;
        let config = json!({
            "model_type": "qwen3", "vocab_size": vocabulary, "hidden_size": hidden,
            "intermediate_size": intermediate, "num_hidden_layers": 2, "num_attention_heads": heads,
            "num_key_value_heads": kv_heads, "head_dim": head_dim, "tie_word_embeddings": true,
            "use_sliding_window": true, "sliding_window": window, "max_window_layers": 1,
        });
        let mut shapes = vec![
            ("model.embed_tokens".into(), vec![vocabulary, hidden]),
            ("model.norm".into(), vec![hidden]),
        ];
        for layer in 0..2 {
            let parts = [
                ("input_layernorm", vec![hidden]),
                ("post_attention_layernorm", vec![hidden]),
                ("self_attn.q_norm", vec![head_dim]),
                ("self_attn.k_norm", vec![head_dim]),
                ("self_attn.q_proj", vec![heads * head_dim, hidden]),
                ("self_attn.k_proj", vec![kv_heads * head_dim, hidden]),
                ("self_attn.v_proj", vec![kv_heads * head_dim, hidden]),
                ("self_attn.o_proj", vec![hidden, heads * head_dim]),
                ("mlp.gate_proj", vec![intermediate, hidden]),
                ("mlp.up_proj", vec![intermediate, hidden]),
                ("mlp.down_proj", vec![hidden, intermediate]),
            ];
            shapes
                .extend(parts.map(|(name, shape)| (format!("model.layers.{layer}.{name}"), shape)));
        }
        let mut random = fastrand::Rng::with_seed(0);
        let weights =
            BTreeMap::from_iter(shapes.into_iter().map(|(name, shape): (String, Vec<usize>)| {
                let (mean, spread) =
                    shape.get(1).map_or((1.0, 0.5), |&inputs| (0.0, 5.0 / (inputs as f32).sqrt()));
                let values = Vec::from_iter(
                    (0..shape.iter().product()).map(|_| mean + spread * (random.f32() - 0.5)),
                );
                (format!("{name}.weight"), Tensor::new(&values, &shape).unwrap())
            }));
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        steadygraph::checkpoint::write(folder.path().join("model.safetensors"), &weights).unwrap();
        folder
    }
}

/// How much a trial does.
#[derive(Clone, Copy)]
pub(crate) struct Trial {
    pub(crate) schedules: u64,
    pub(crate) calls: usize,
    pub(crate) longest_prompt: usize,
    pub(crate) most_tokens: usize,
}

struct Call {
    prompts: Vec<Vec<u32>>,
    sampling: Sampling,
    temperature: f32,
    /// What each prompt gets alone, in a step of its own.
    wanted: Vec<Completion>,
}

/// Generates the same calls under random arrivals, chunk sizes, limits, thread counts and cancellations.
/// Each must give the bits that its prompts give alone, and scoring must give them too.
pub(crate) fn assert_batch_invariant(
    decoder: Decoder,
    (runtime, dtype): (Options, DType),
    trial: Trial,
) {
    let (folder, mut random) = (decoder.save(), fastrand::Rng::with_seed(7));
    let options =
        |threads| LanguageOptions::new().dtype(dtype).runtime(runtime.clone().threads(threads));
    let alone = LanguageModel::load(&folder, options(1)).unwrap();
    let calls = Vec::from_iter((0..trial.calls).map(|index| {
        let mut prompt =
            |length| Vec::from_iter((0..length).map(|_| random.u32(..decoder.vocabulary as u32)));
        // The lengths next to a page's end are the ones at which sharing changes.
        let first = prompt([trial.longest_prompt, 33, 16, 1, 17][index % 5]);
        let prompts = vec![first.clone(), first[..random.usize(1..=first.len())].to_vec()];
        let temperature = [1.0, 0.7, 0.0][index % 3];
        let sampling =
            Sampling::new().n([3, 1, 2][index % 3]).temperature(temperature).seed(random.u64(..));
        let sampling = sampling.max_tokens(random.usize(trial.most_tokens / 2..=trial.most_tokens));
        let sampling = match index % 4 {
            1 => sampling.top_k(40).top_p(0.9),
            2 => sampling.top_logprobs(2).stop_token_ids(0..20),
            _ => sampling,
        };
        let wanted = prompts
            .iter()
            .flat_map(|prompt| alone.generate([&prompt[..]], &sampling).unwrap())
            .collect();
        Call { prompts, sampling, temperature, wanted }
    }));

    let (needed_pages, mut preemptions) =
        ((trial.longest_prompt + trial.most_tokens).div_ceil(16), 0);
    for schedule in 0..trial.schedules {
        let options = options(random.usize(1..=4));
        let options = match schedule % 3 {
            0 => options
                .max_step_tokens(random.usize(20..200))
                .cache_limit((needed_pages + random.usize(..3)) * decoder.page_bytes()),
            1 => options.max_step_tokens(random.usize(1..40)).max_sequences(random.usize(1..12)),
            _ => options,
        };
        let context = format!("schedule {schedule} of {decoder:?}, {options:?}");
        let model = LanguageModel::load(&folder, options).unwrap();
        let (idle, mut started, mut scorings) =
            (model.memory().committed_bytes, Vec::new(), Vec::new());
        let mut order = Vec::from_iter(&calls);
        random.shuffle(&mut order);
        for call in order {
            let start = || model.start(call.prompts.clone(), &call.sampling).unwrap();
            let (mut generation, mut cancelled) = (start(), random.bool().then(start));
            if random.bool() {
                cancelled.as_mut().unwrap_or(&mut generation).advance(Duration::MAX).unwrap();
            }
            started.push((call, generation));
            let one = random.choice(&call.wanted).unwrap();
            let ids = [&one.prompt_ids[..], &one.token_ids].concat();
            scorings.push((one, model.start_scoring(&[ids], call.temperature).unwrap()));
        }
        for (call, generation) in started {
            assert_eq!(generation.finish().unwrap(), call.wanted, "{context}");
        }
        for (one, scoring) in scorings {
            let scores = &scoring.finish().unwrap()[0].logprobs;
            assert_eq!(scores[one.prompt_ids.len() - 1..], one.logprobs, "{context}");
        }
        // This call ends after every cancelled one has gone.
        model.score(&[[1, 2]], 1.0).unwrap();
        assert_eq!(model.memory().committed_bytes, idle, "{context}");
        preemptions += model.activity().preemptions;
    }
    assert!(preemptions > 0, "no sequence was ever recomputed");
}
