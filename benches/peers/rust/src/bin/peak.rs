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
        if std::env::args().len() == 1 && is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has the instructions.
            return unsafe { rate_of_avx512() };
        } else if let Some(avx2) = Level::new().as_avx2() {
            return avx2.vectorize(
                #[inline(always)]
                || rate_of(avx2),
            );
        }
        dispatch!(Level::new(), simd => rate_of(simd))
    };
    println!("{}", (0..50).map(|_| once()).fold(0.0, f64::max));
}

/// `fearless_simd` leaves AVX-512 unused before Ice Lake.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn rate_of_avx512() -> f64 {
    use std::arch::x86_64::{_mm512_fmadd_ps, _mm512_set1_ps};
    rate(_mm512_set1_ps(0.5), |a, b, c| _mm512_fmadd_ps(a, b, c))
}

#[inline(always)]
fn rate_of<S: Simd>(simd: S) -> f64 {
    rate(
        S::f32s::splat(simd, 0.5),
        #[inline(always)]
        |a, b, c| a.mul_add(b, c),
    )
}

#[inline(always)]
fn rate<V: Copy>(half: V, mul_add: impl Fn(V, V, V) -> V) -> f64 {
    let [factor, term] = black_box([half; 2]);
    let (mut sums, start) = ([factor; SUMS], Instant::now());
    for sum in &mut sums {
        *sum = black_box(term);
    }
    for _ in 0..TURNS {
        for sum in &mut sums {
            *sum = mul_add(*sum, factor, term);
        }
    }
    for sum in sums {
        black_box(sum);
    }
    (2 * SUMS * TURNS * size_of::<V>() / size_of::<f32>()) as f64 / start.elapsed().as_secs_f64()
}
