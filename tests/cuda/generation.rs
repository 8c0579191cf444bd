//! Language models on a GPU.

use crate::harness::on_gpu;
use crate::language::{Decoder, Trial, assert_batch_invariant};
use steadygraph::generate::{LanguageModel, LanguageOptions, Sampling};
use steadygraph::{DType, Options, Precision};

const TRIAL: Trial = Trial { schedules: 2, calls: 3, longest_prompt: 45, most_tokens: 6 };
/// Its heads have a size for which attention runs on tensor cores.
const TENSOR: Decoder = Decoder {
    heads: 3,
    kv_heads: 1,
    head_dim: 64,
    intermediate: 260,
    cached_bytes: 2,
    ..Decoder::ODD
};

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_completion_has_the_same_bits_in_any_batch_in_f32() {
    assert_batch_invariant(Decoder::ODD, (on_gpu(), DType::BF16), TRIAL);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn a_completion_has_the_same_bits_in_any_batch_on_tensor_cores() {
    assert_batch_invariant(TENSOR, (on_gpu().precision(Precision::BF16), DType::BF16), TRIAL);
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn scores_are_the_cpus_whole_or_in_chunks() {
    let cases = [
        (Decoder { window: 270, ..Decoder::ODD }, Precision::F32, 300, 1e-4),
        (Decoder { heads: 1, head_dim: 200, ..TENSOR }, Precision::TF32, 30, 0.03),
        (Decoder { window: 20, ..TENSOR }, Precision::BF16, 170, 0.15),
        (Decoder { heads: 2, kv_heads: 2, head_dim: 128, ..TENSOR }, Precision::BF16, 50, 0.15),
    ];
    for (decoder, precision, length, tolerance) in cases {
        let (folder, ids) = (decoder.save(), Vec::from_iter((0..length).map(|it| it * it % 301)));
        let score = |runtime: Options, chunk| {
            let options = LanguageOptions::new().runtime(runtime).max_step_tokens(chunk);
            LanguageModel::load(&folder, options).unwrap().score(&[&ids], 0.8).unwrap().concat()
        };
        let (wanted, found) =
            (score(Options::default(), 64), score(on_gpu().precision(precision), 64));
        let worst = wanted.iter().zip(&found).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        println!("measured: {precision} log-probabilities differ from the CPU's by {worst}");
        assert!(worst < tolerance, "{decoder:?}: {worst}");
        assert_eq!(score(on_gpu().precision(precision), 27), found, "{decoder:?}");
    }
}

#[test]
#[ignore = "needs a GPU or the stand-in driver"]
fn draws_follow_the_cpus_distribution() {
    const DRAWS: usize = 400;
    let folder = Decoder {
        hidden: 8,
        intermediate: 8,
        heads: 1,
        kv_heads: 1,
        vocabulary: 700,
        ..Decoder::ODD
    }
    .save();
    let [cpu, gpu] = [Options::default(), on_gpu()]
        .map(|it| LanguageModel::load(&folder, LanguageOptions::new().runtime(it)).unwrap());
    let one = Sampling::new().max_tokens(1).temperature(0.5).seed(0);
    let [wanted, found] = [&cpu, &gpu].map(|it| {
        it.generate([vec![3]], &one.clone().top_logprobs(20))
            .unwrap()
            .remove(0)
            .top_logprobs
            .concat()
    });
    assert!(wanted.iter().zip(&found).all(|(a, b)| a.0 == b.0 && (a.1 - b.1).abs() < 1e-4));
    let greedy = gpu.generate([vec![3]], &one.clone().temperature(0.0)).unwrap();
    assert_eq!(greedy[0].token_ids, [wanted[0].0]);

    let chances = Vec::from_iter(wanted.iter().map(|pair| f64::from(pair.1).exp()));
    let mass = |count: usize| chances[..count].iter().sum::<f64>();
    // Top-k leaves 12 tokens, of which top-p leaves 5.
    let cut = one.clone().top_k(12).top_p(((mass(4) + mass(5)) / 2.0 / mass(12)) as f32);
    for (sampling, total) in [(one, 1.0), (cut, mass(5))] {
        let drawn = gpu.generate([vec![3]], &sampling.n(DRAWS)).unwrap();
        let mut counts = [0.0; 6];
        for completion in &drawn {
            counts
                [wanted[..5].iter().position(|it| it.0 == completion.token_ids[0]).unwrap_or(5)] +=
                1.0;
        }
        let expected = chances[..5]
            .iter()
            .copied()
            .chain([total - mass(5)])
            .map(|it| it / total * DRAWS as f64);
        let chi_square: f64 = counts
            .iter()
            .zip(expected)
            .map(|(found, wanted)| (found - wanted).powi(2) / wanted.max(1e-9))
            .sum();
        // One fair trial in a thousand exceeds this.
        assert!(chi_square < 20.5, "{counts:?} for {chances:?}");
    }
}
