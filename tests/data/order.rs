//! What a loader gives, and in which order, for a source of the test's own.

use super::common::{assert_refused, trainable};
use super::*;
use std::collections::HashSet;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use steadygraph::data::Samples;
use steadygraph::{DType, ErrorKind, Options, Result, Trainer};

/// A sample is its number and its draw. It is stored in class order.
#[derive(Default)]
struct Numbers {
    samples: u64,
    per_class: u64,
    prefers_runs: bool,
    bad: Vec<u64>,
    reads: AtomicU64,
}

fn numbers(samples: u64, prefers_runs: bool) -> Numbers {
    Numbers { samples, per_class: samples.div_ceil(100), prefers_runs, ..Numbers::default() }
}

impl Source for Numbers {
    fn samples(&self) -> u64 {
        self.samples
    }

    fn dtype(&self) -> DType {
        DType::I64
    }

    fn shape(&self) -> &[usize] {
        &[2]
    }

    fn classes(&self) -> Result<usize> {
        Ok(100)
    }

    fn prefers_runs(&self) -> bool {
        self.prefers_runs
    }

    fn read(&self, first: u64, to: &mut Samples<'_>) -> Result<()> {
        self.reads.fetch_add(1, Relaxed);
        for (place, index) in (first..).take(to.labels.len()).enumerate() {
            assert!(index < self.samples && self.per_class > 0);
            if self.bad.contains(&index) {
                return Err(steadygraph::Error::new(
                    steadygraph::ErrorKind::Corrupt,
                    "it is spoilt",
                ));
            }
            let sample = [index, to.draw(index).unwrap_or(0)].map(u64::to_le_bytes);
            to.x[16 * place..][..16].copy_from_slice(sample.as_flattened());
            to.labels[place] = (index / self.per_class) as i64;
        }
        Ok(())
    }
}

fn indices(samples: &[Sample]) -> Vec<u64> {
    samples.iter().map(|(x, _)| u64::from_le_bytes(*x.first_chunk().unwrap())).collect()
}

/// Its windows hold about 2,000 samples, in runs of 4.
fn tight(batch: usize) -> Loading {
    Loading::batches_of(batch).shuffle_memory(150_000).skip_bad(|_| ())
}

#[test]
fn each_epoch_gives_each_sample_once_over_all_ranks() {
    for (samples, ranks) in [(1, 1), (7, 3), (64, 1), (2083, 1), (2084, 1), (9001, 1), (9001, 4)] {
        for prefers_runs in [false, true] {
            let source = Arc::new(numbers(samples, prefers_runs));
            let mut epochs = [const { Vec::<u64>::new() }; 3];
            for rank in 0..ranks {
                let loading = tight(13).rank(rank, ranks).seed(samples);
                let mut loader = Loader::training(source.clone(), loading).unwrap();
                let length = loader.samples_per_epoch() as usize;
                let given = indices(&take(&mut loader, (3 * length).div_ceil(13)).unwrap());
                assert_eq!(loader.epoch() as usize, given.len() / length);
                epochs.iter_mut().zip(given.chunks(length)).for_each(|(all, own)| all.extend(own));
            }
            assert!(samples < 10 || epochs[0] != epochs[1]);
            for mut epoch in epochs {
                epoch.sort_unstable();
                assert!(Vec::<u64>::from_iter(0..samples) == epoch, "{samples} in {ranks} ranks");
            }
        }
    }
}

#[test]
fn bad_samples_are_named_or_else_skipped_and_counted_once() {
    let source = Arc::new(Numbers { bad: vec![0, 77, 78, 4999], ..numbers(5000, true) });
    let mut loader = Loader::training(source.clone(), tight(7).classes(99)).unwrap();
    let good = Vec::from_iter((0..4950).filter(|index| !source.bad.contains(index)));
    for epoch in indices(&take(&mut loader, 1500).unwrap()).chunks_exact_mut(good.len()) {
        epoch.sort_unstable();
        assert!(epoch == good);
    }
    assert_eq!(loader.skipped(), 53);

    let mut strict = Loader::evaluation(source, Loading::batches_of(7)).unwrap();
    for _ in 0..2 {
        assert_refused(strict.next_batch(), ErrorKind::Corrupt, &["sample 0: it is spoilt"]);
    }
    let mut bounded =
        Loader::evaluation(Arc::new(numbers(100, true)), Loading::batches_of(9).classes(5))
            .unwrap();
    assert_refused(bounded.next_batch(), ErrorKind::InvalidInput, &["sample 5", "label 5"]);
    let mut hopeless = Loader::training(Arc::new(numbers(9, true)), tight(4).classes(0)).unwrap();
    assert_refused(hopeless.next_batch(), ErrorKind::InvalidInput, &["all 9 samples are bad"]);
    let panicking = Arc::new(Numbers { per_class: 0, ..numbers(1, false) });
    let mut loader = Loader::training(panicking, tight(1).threads(1)).unwrap();
    assert_refused(loader.next_batch(), ErrorKind::Io, &["panicked"]);
}

#[test]
fn a_resumed_stream_is_the_unbroken_one_for_any_threads_and_batch() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint.safetensors");
    let graph = trainable();
    let trainer = || Trainer::new(&graph, Options::default()).unwrap();
    for prefers_runs in [false, true] {
        let source = Arc::new(Numbers { bad: vec![5, 6, 4000], ..numbers(5003, prefers_runs) });
        let start = |batch, threads| {
            Loader::training(source.clone(), tight(batch).seed(9).threads(threads)).unwrap()
        };
        let (mut resumed, mut skipped) = (Vec::new(), 0);
        // The first two end with the first epoch.
        let legs = [(1, 1), (4999, 1), (50, 33), (7, 0), (64, 100), (3, 1), (1000, 3)];
        for (leg, (batch, batches)) in legs.into_iter().enumerate() {
            let (mut loader, mut trainer) = (start(batch, 1 + leg), trainer());
            if leg > 0 {
                trainer.resume(&path).unwrap();
                loader.resume(&trainer).unwrap();
            }
            resumed.extend(take(&mut loader, batches).unwrap());
            loader.trim();
            assert_eq!(loader.memory().committed_bytes, 0);
            loader.record(&mut trainer).unwrap();
            trainer.save(&path).unwrap();
            skipped = loader.skipped();
        }
        assert!(resumed == take(&mut start(resumed.len(), 2), 1).unwrap() && skipped == 3);
    }

    let mut saved = trainer();
    let refused = |trainer: &Trainer, samples, loading, words| {
        let mut loader = Loader::training(Arc::new(numbers(samples, true)), loading).unwrap();
        assert_refused(loader.resume(trainer), ErrorKind::Mismatch, &[words]);
    };
    refused(&saved, 5003, tight(1), "no position");
    saved.resume(&path).unwrap();
    refused(&saved, 5004, tight(1).seed(9), "5003 samples");
    refused(&saved, 5003, tight(1), "seed 9");
    refused(&saved, 5003, tight(1).seed(9).rank(1, 2), "rank 0 of 1");
    refused(&saved, 5003, Loading::batches_of(1).seed(9), "shuffle bound");
}

#[test]
fn a_set_in_class_order_is_mixed_and_still_read_in_runs() {
    // The first is 160,000 times the shuffle's bound.
    for samples in [1_000_000_000, 20_000, 2_100] {
        let source = Arc::new(numbers(samples, true));
        let mut loader = Loader::training(source.clone(), tight(256)).unwrap();
        let given = labels(&take(&mut loader, 100).unwrap());
        let classes = given.chunks(256).map(|batch| HashSet::<_>::from_iter(batch).len());
        // A full shuffle gives 92 on average.
        assert!(classes.clone().min() >= Some(75) && classes.sum::<usize>() >= 8700);
        assert!(source.reads.load(Relaxed) < given.len() as u64 / 3);
        assert!(loader.memory().committed_bytes < 1 << 20);
    }
}

#[test]
fn evaluation_keeps_the_order_draws_nothing_and_starts_again() {
    let mut loader = Loader::evaluation(Arc::new(numbers(10, true)), tight(4)).unwrap();
    for _ in 0..2 {
        let given = take(&mut loader, usize::MAX).unwrap();
        assert_eq!(indices(&given), Vec::from_iter(0..10));
        assert!(given.iter().all(|(x, _)| x[8..] == [0; 8]));
    }
}

#[test]
fn a_held_out_part_is_apart_and_has_every_class() {
    for (samples, share, held) in
        [(2, 0.5, 1), (1797, 0.2, 359), (1000, 0.9, 900), (90_001, 0.1, 9000)]
    {
        let (training, validation) =
            data::hold_out(Arc::new(numbers(samples, true)), share).unwrap();
        let (training, validation) = (pass(training).unwrap(), pass(validation).unwrap());
        let mut all = [indices(&training), indices(&validation)].concat();
        all.sort_unstable();
        assert!(validation.len() == held && all == Vec::from_iter(0..samples));
        assert_eq!(HashSet::<_>::from_iter(labels(&validation)).len(), held.min(100));
        let in_turns = HashSet::<_>::from_iter(indices(&validation).iter().map(|index| index % 10));
        assert_eq!(in_turns.len(), held.min(10));
    }
    let outcome = data::hold_out(Arc::new(numbers(4, true)), 0.1);
    assert_refused(outcome, ErrorKind::InvalidArgument, &["empty"]);
}

/// Stored positions rely on it. The sums are those of the format's first version.
#[test]
fn the_order_and_the_draws_of_a_seed_stay_as_they_are() {
    let sums = [(false, 1), (true, 1), (true, 3)].map(|(prefers_runs, ranks)| {
        let (source, _) =
            steadygraph::data::hold_out(Arc::new(numbers(9001, prefers_runs)), 0.1).unwrap();
        let mut loader =
            Loader::training(source, tight(100).rank(ranks - 1, ranks).seed(7)).unwrap();
        let samples = take(&mut loader, 200).unwrap();
        crc32fast::hash(&Vec::from_iter(samples.into_iter().flat_map(|(x, _)| x)))
    });
    assert_eq!(sums, [528369299, 907988140, 1623758323]);
}
