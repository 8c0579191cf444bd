//! How work would be shared on 16 cores, which holds whatever this machine has.

use super::partition::*;
use super::{Team, ThreadPool};
use crate::backend::cpu::Cpu;
use crate::nn::Linear;
use crate::{DType, GraphBuilder, Model, Options, Tensor, shape};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

const CORES: usize = 16;

#[test]
fn threads_grow_with_the_work_and_each_has_plenty() {
    let counts = Vec::from_iter((10..40).map(|bits| threads_for(1 << bits, 1, CORES)));
    assert!(counts.is_sorted() && counts[0] == 1 && counts[29] == CORES);
    for (bits, threads) in (10..).zip(counts).filter(|&(_, threads)| threads > 1) {
        assert!((1usize << bits) / threads >= 1 << 18, "2^{bits} on {threads}");
    }
    // The Atari network's largest convolution at batch 1, and the smallest of ResNet-50.
    assert_eq!([400 * 256 * 32, 3136 * 64 * 64].map(|cost| threads_for(cost, 1, CORES)), [5, 9]);
    assert_eq!(threads_for(3136 * 64 * 64, CORES, CORES), CORES);
}

#[test]
fn the_busiest_thread_of_a_product_has_little_more_than_its_share() {
    let shapes = [
        [1, 12544, 64],
        [1, 784, 512],
        [1, 196, 1024],
        [1, 49, 2048],
        [1, 49, 512],
        [1, 2, 4096],
        [1, 4096, 17],
        [3, 200, 96],
        [32, 144, 16],
    ];
    for (sizes @ [batch, m, n], threads) in shapes.into_iter().flat_map(|it| [(it, 2), (it, CORES)])
    {
        let [row_parts, column_parts] = product_grid(sizes, 32, threads);
        let rows = (0..row_parts).map(|part| share(m, row_parts, part).len());
        let columns = (0..column_parts).map(|part| share_of(&(0..n), 32, column_parts, part).len());
        assert_eq!([rows.clone().sum::<usize>(), columns.clone().sum()], [m, n]);
        let block = rows.max().unwrap() * columns.max().unwrap();
        let busiest = (batch * row_parts * column_parts).div_ceil(threads) * block;
        assert!(busiest * threads * 100 <= batch * m * n * 115, "{sizes:?} on {threads}");
    }
    assert_eq!(product_grid([1, 2, 4096], 32, CORES), [1, CORES]);
    assert_eq!(product_grid([1, 12544, 64], 32, CORES), [CORES, 1]);
}

#[test]
fn a_batch_is_cut_only_if_it_goes_round() {
    let cut = |items, efficient_items| {
        let batch = Batch { items, cost: 1 << 30, local_bytes: items << 10, efficient_items };
        items_per_microbatch(batch, CORES)
    };
    assert_eq!([cut(4096, 96), cut(32, 1), cut(1 << 16, 96)], [Some(256), Some(2), Some(256)]);
    assert_eq!([cut(17, 1), cut(3, 1), cut(256, 96)], [None; 3]);
}

#[test]
fn every_task_runs_once_whether_or_not_the_workers_are_there_in_time() {
    let pool = ThreadPool::new(CORES);
    pool.start_if_worthwhile(|| usize::MAX);
    let caller = || {
        for round in 0..2000 {
            let (threads, count) = (1 + round % CORES, round % 67);
            let calls = Vec::from_iter((0..count).map(|_| AtomicUsize::new(0)));
            Team::new(&pool, &mut []).spread(threads, count, |index, thread, _| {
                assert!(thread < threads);
                calls[index].fetch_add(1, Relaxed);
            });
            assert!(calls.into_iter().all(|calls| calls.into_inner() == 1));
        }
    };
    std::thread::scope(|scope| [scope.spawn(caller), scope.spawn(caller)].map(drop));
    assert!(pool.loops() > 0);
}

#[test]
fn a_policy_on_a_large_batch_has_one_barrier_and_on_a_small_one_none() -> crate::Result<()> {
    let mut builder = GraphBuilder::new();
    let g = &mut builder;
    let x = g.input("x", DType::F32, shape!["batch", 48])?;
    let mut y = x;
    for (layer, pair) in [48, 256, 128, 128, 12].windows(2).enumerate() {
        y = Linear::new(g, &layer.to_string(), pair[0], pair[1])?.forward(g, y)?;
        y = g.standardize(y, 1, 1e-5)?;
    }
    g.entry("main", &[x], &[("y", y)])?;
    let cpu = Arc::new(Cpu::new(None, CORES)?);
    let model = Model::on(&builder.seal()?, cpu.clone(), Options::default(), Default::default())?;
    let mut session = model.session()?;
    for (batch, barriers) in [(1, 0), (2048, 1), (5000, 1)] {
        let (input, before) =
            (Tensor::new(&vec![0.5f32; batch * 48], &[batch, 48])?, cpu.pool.loops());
        session.run(&[input.view()])?;
        assert_eq!(cpu.pool.loops() - before, barriers, "{batch}");
    }
    Ok(())
}
