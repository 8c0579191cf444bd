//! Language models on the CPU. Their agreement with transformers is tested in `python/tests/language`.
#![cfg(feature = "generate")]

#[path = "common/language.rs"]
mod language;

use language::{Decoder, Trial, assert_batch_invariant};
use std::time::{Duration, Instant};
use steadygraph::generate::{LanguageModel, LanguageOptions, Sampling};
use steadygraph::memory::Purpose;
use steadygraph::{DType, ErrorKind, InstructionSet, Options, TensorView};

const TRIAL: Trial = Trial { schedules: 9, calls: 7, longest_prompt: 150, most_tokens: 40 };

fn load(options: LanguageOptions) -> LanguageModel {
    LanguageModel::load(Decoder::ODD.save(), options).unwrap()
}

#[test]
fn a_completion_has_the_same_bits_in_any_batch() {
    for set in InstructionSet::available() {
        for dtype in [DType::F32, DType::BF16, DType::F16] {
            assert_batch_invariant(
                Decoder::ODD,
                (Options::default().instruction_set(set), dtype),
                TRIAL,
            );
        }
    }
}

#[test]
fn it_has_them_too_where_threads_share_every_kernel() {
    let wide = Decoder {
        vocabulary: 5000,
        hidden: 328,
        intermediate: 1100,
        heads: 7,
        kv_heads: 1,
        head_dim: 64,
        window: 100,
        cached_bytes: 4,
    };
    assert_batch_invariant(
        wide,
        (Options::default(), DType::BF16),
        Trial { schedules: 3, ..TRIAL },
    );
}

#[test]
fn every_instruction_set_gives_the_same_but_for_rounding() {
    let ids = Vec::from_iter((0..200).map(|position| position * 7 % 301));
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let scores = Vec::from_iter(InstructionSet::available().into_iter().map(|set| {
            let options = LanguageOptions::new()
                .dtype(dtype)
                .runtime(Options::default().instruction_set(set));
            load(options).score(&[&ids], 1.0).unwrap().concat()
        }));
        for other in &scores {
            assert!(other.iter().zip(&scores[0]).all(|(a, b)| (a - b).abs() < 1e-4), "{dtype}");
        }
    }
}

#[test]
fn the_completions_of_a_prompt_read_and_hold_its_pages_once() {
    let pages = 10 + 8;
    let model = load(LanguageOptions::new().cache_limit(pages * Decoder::ODD.page_bytes()));
    model.generate([vec![5; 163]], &Sampling::new().n(8).max_tokens(10)).unwrap();
    let activity = model.activity();
    assert_eq!(
        (activity.read_tokens, activity.steps, activity.preemptions),
        (160 + 8 * (3 + 9), 10, 0)
    );
}

#[test]
fn what_can_never_fit_is_refused_at_once() {
    let model = load(LanguageOptions::new().cache_limit(2 * Decoder::ODD.page_bytes()));
    let refusal = model.start([vec![5; 30]], &Sampling::new().max_tokens(4)).unwrap_err();
    assert_eq!((refusal.kind(), model.activity().steps), (ErrorKind::OutOfMemory, 0));
    let completions = model.generate([vec![5; 30]], &Sampling::new().max_tokens(3).n(5)).unwrap();
    assert!(completions.iter().all(|completion| completion.token_ids.len() == 3));
}

#[test]
fn a_dropped_call_gives_its_pages_back_while_another_goes_on() {
    let model = load(LanguageOptions::new().max_sequences(500));
    let cache_bytes = || {
        let blocks =
            model.memory().blocks.into_iter().filter(|block| block.purpose == Purpose::State);
        blocks.map(|block| block.committed_bytes).sum::<usize>()
    };
    let until = |is_met: &dyn Fn(usize) -> bool| {
        let started = Instant::now();
        while !is_met(cache_bytes() / Decoder::ODD.page_bytes()) {
            assert!(started.elapsed() < Duration::from_secs(120));
            std::thread::sleep(Duration::from_millis(1));
        }
    };
    let endless = Sampling::new().max_tokens(30_000);
    let mut lasting = model.start([vec![1]], &endless).unwrap();
    let large = model.start([vec![2]], &endless.n(499)).unwrap();
    until(&|pages| pages > 1000);
    drop(large);
    until(&|pages| pages < 500);
    assert!(!lasting.wait(Duration::ZERO).unwrap());
    lasting.cancel();
    assert!(lasting.wait(Duration::MAX).unwrap());
    assert_eq!(cache_bytes(), 0);
}

#[test]
fn its_graph_does_not_run_without_the_scheduler() {
    let mut session = load(LanguageOptions::new()).model().session().unwrap();
    let inputs = [
        TensorView::new(&[0i32], &[1]),
        TensorView::new(&[0f32], &[1, 1]),
        TensorView::new(&[0i32, 1, 0, 0], &[1, 4]),
        TensorView::new(&[1i64 << 40], &[1]),
        TensorView::new(&[0i32], &[1]),
        TensorView::new(&[0i32; 7], &[1, 7]),
    ];
    assert_eq!(
        session.run(&inputs.map(Result::unwrap)).unwrap_err().kind(),
        ErrorKind::Unsupported
    );
}
