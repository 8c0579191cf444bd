//! Prints the floating-point operations that one core does in a second with nothing but
//! multiply-adds in registers. With the argument `avx2`, it does without wider vectors.

use fearless_simd::{Level, Simd, SimdBase, SimdFloat, dispatch};
use std::hint::black_box;
use std::time::Instant;

/// Enough independent sums to hide the latency, and few enough for 16 registers.
const SUMS: usize = 12;
const TURNS: usize = 2_000_000;

fn main() {
    let once = || {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = Level::new().as_avx2().filter(|_| std::env::args().len() > 1) {
            return avx2.vectorize(
                #[inline(always)]
                || rate(avx2),
            );
        }
        dispatch!(Level::new(), simd => rate(simd))
    };
    println!("{}", (0..50).map(|_| once()).fold(0.0, f64::max));
}

#[inline(always)]
fn rate<S: Simd>(simd: S) -> f64 {
    let [factor, term] = black_box([S::f32s::splat(simd, 0.5), S::f32s::splat(simd, 1.0)]);
    let (mut sums, start) = ([factor; SUMS], Instant::now());
    for sum in &mut sums {
        *sum = black_box(term);
    }
    for _ in 0..TURNS {
        for sum in &mut sums {
            *sum = sum.mul_add(factor, term);
        }
    }
    for sum in sums {
        black_box(sum);
    }
    (2 * SUMS * TURNS * <S::f32s as SimdBase<S>>::LEN) as f64 / start.elapsed().as_secs_f64()
}
