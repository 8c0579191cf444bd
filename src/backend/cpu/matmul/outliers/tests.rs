//! Convolutions and their gradients on uneven data, against sums in `f64`.

use crate::backend::cpu::guard_pages::Fence;
use crate::backend::cpu::isa::AnyIsa;
use crate::backend::cpu::{Cpu, ThreadPool};
use crate::{DType, Graph, GraphBuilder, Model, Options, Result, Tensor, Window, shape};
use std::cell::Cell;
use std::sync::Arc;

thread_local! {
    /// How many outputs this thread has been sent to compute directly.
    pub(crate) static DIRECT: Cell<usize> = const { Cell::new(0) };
}

/// Patches overhang by one and by three, and the channels are more than one task's columns.
const SHAPE: [usize; 4] = [2, 11, 13, 80];
const CHANNELS: usize = SHAPE[3];
const PIXELS: usize = SHAPE[0] * SHAPE[1] * SHAPE[2];

struct Layer {
    weights: Vec<f32>,
    residual: Vec<f32>,
    is_backward: bool,
}

fn noise(rng: &mut fastrand::Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.f32() + rng.f32() + rng.f32() - 1.5).collect()
}

impl Layer {
    fn both() -> [Self; 2] {
        let rng = &mut fastrand::Rng::with_seed(1);
        [false, true].map(|is_backward| Self {
            weights: noise(rng, 9 * CHANNELS * CHANNELS),
            residual: noise(rng, PIXELS * CHANNELS),
            is_backward,
        })
    }

    /// The residual, plus the convolution of `x` or the gradient that `x` gives its input.
    fn graph(&self) -> Result<Graph> {
        let mut g = GraphBuilder::new();
        let shape = shape![SHAPE[0], SHAPE[1], SHAPE[2], CHANNELS];
        let inputs = [g.input("x", DType::F32, shape)?, g.input("addend", DType::F32, shape)?];
        let [x, residual] = inputs.map(|input| g.transpose(input, &[0, 3, 1, 2]).unwrap());
        let weights = g.variable("w", Tensor::new(&self.weights, &[CHANNELS, CHANNELS, 3, 3])?)?;
        let convolved = if self.is_backward { residual } else { x };
        let mut sums = g.conv(convolved, weights, None, &Window::new().padding(&[1]))?;
        if self.is_backward {
            let terms = g.mul(sums, x)?;
            let loss = g.sum(terms, &[0, 1, 2, 3])?;
            sums = g.gradients(loss, &[residual])?[0].unwrap();
        }
        let y = g.add(sums, residual)?;
        let y = g.transpose(y, &[0, 2, 3, 1])?;
        g.entry("main", &inputs, &[("y", y)])?;
        g.seal()
    }

    /// Also returns the number of outputs that the calling thread computed directly.
    fn run(&self, x: &[f32], isa: AnyIsa, threads: usize) -> (Vec<f32>, usize) {
        let cpu = Arc::new(Cpu { isa, pool: ThreadPool::new(threads) });
        let model = Model::on(&self.graph().unwrap(), cpu, Options::default(), Default::default());
        let mut session = model.unwrap().session().unwrap();
        let inputs = [x, &self.residual].map(|values| Tensor::new(values, &SHAPE).unwrap());
        DIRECT.set(0);
        let outputs = session.run(&inputs.each_ref().map(Tensor::view)).unwrap();
        (outputs.named("y").unwrap().as_slice().unwrap().to_vec(), DIRECT.get())
    }

    /// Each output, and the Euclidean norm of its window.
    fn exactly(&self, x: &[f32]) -> Vec<[f64; 2]> {
        let [_, height, width, _] = SHAPE;
        let output = |at: usize| {
            let (pixel, own) = (at / CHANNELS, at % CHANNELS);
            let (line, column) = (pixel / width % height, pixel % width);
            let (mut sum, mut scale) = (f64::from(self.residual[at]), 0.0);
            for tap in 0..9 {
                let (down, right) = (tap / 3, tap % 3);
                if !(1..=height).contains(&(line + down))
                    || !(1..=width).contains(&(column + right))
                {
                    continue;
                }
                let from = (pixel + down * width + right - width - 1) * CHANNELS;
                for other in 0..CHANNELS {
                    let weight = match self.is_backward {
                        true => (other * CHANNELS + own) * 9 + 8 - tap,
                        false => (own * CHANNELS + other) * 9 + tap,
                    };
                    let value = f64::from(x[from + other]);
                    sum += value * f64::from(self.weights[weight]);
                    scale += value * value;
                }
            }
            [sum, scale.sqrt()]
        };
        (0..x.len()).map(output).collect()
    }

    /// Gives the most outputs that any instruction set computed directly.
    fn check(&self, x: &[f32], context: &str) -> usize {
        let (wanted, mut most_direct) = (self.exactly(x), 0);
        for (name, isa) in AnyIsa::all() {
            let context = format!("{context}, backward: {}, {name}", self.is_backward);
            let (got, direct) = self.run(x, isa, 1);
            for (at, (&got, &[sum, scale])) in got.iter().zip(&wanted).enumerate() {
                // An empty window has no scale, so its output must be exact.
                let is_right = match sum.is_finite() {
                    true => (got - sum as f32).abs() <= (1e-4 * scale + 2e-7 * sum.abs()) as f32,
                    false => f64::from(got) == sum || (got.is_nan() && sum.is_nan()),
                };
                assert!(is_right, "{context}: {got} for {sum} at {at}");
            }
            let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|value| value.to_bits()));
            for (fence, threads) in Fence::all().iter().zip([3, 8]) {
                let (shared, _) = fence.during(|| self.run(x, isa, threads));
                assert!(bits(&shared) == bits(&got), "{context}: with {threads} threads");
            }
            most_direct = most_direct.max(direct);
        }
        most_direct
    }
}

#[test]
fn a_marker_for_missing_data_reaches_only_the_windows_that_hold_it() {
    let rng = &mut fastrand::Rng::with_seed(2);
    let markers = [-9999.0, 65535.0, 1e9, 1e20, 1e35, f32::INFINITY, -f32::INFINITY, f32::NAN];
    for (layer, marker) in Layer::both().iter().flat_map(|it| markers.map(|marker| (it, marker))) {
        let mut x = noise(rng, PIXELS * CHANNELS);
        // The second image is mostly zeros, which give a marker no scale to be measured on.
        let pixels = x.chunks_mut(CHANNELS).skip(PIXELS / 2);
        pixels.filter(|_| rng.u8(..8) > 0).for_each(|pixel| pixel.fill(0.0));
        for count in [1, CHANNELS].repeat(6) {
            let start = rng.usize(..PIXELS) * CHANNELS + rng.usize(..=CHANNELS - count);
            x[start..][..count].fill(marker);
        }
        assert!(layer.check(&x, &marker.to_string()) > 0);
    }
}

#[test]
fn every_output_is_as_exact_as_its_own_window_allows() {
    let rng = &mut fastrand::Rng::with_seed(3);
    for (layer, widest) in Layer::both().iter().flat_map(|it| [6, 8, 30].map(|bits| (it, bits))) {
        let mut x = noise(rng, PIXELS * CHANNELS);
        for pixel in x.chunks_mut(CHANNELS) {
            let scale =
                if rng.u8(..12) == 0 { 2f32.powi(rng.i32(widest / 2..=widest)) } else { 1.0 };
            pixel.iter_mut().for_each(|value| *value *= scale);
        }
        layer.check(&x, &format!("scales of up to 2^{widest}"));
    }
}

#[test]
fn ordinary_data_stays_on_the_fast_path() {
    let rng = &mut fastrand::Rng::with_seed(4);
    // What a ReLU cuts off, the share of pixels that are all zeros, and the scale.
    let kinds =
        [(f32::MIN, 0, 1.0), (0.0, 0, 1e-12), (0.0, 0, 1e12), (0.9, 0, 1.0), (0.0, 90, 1.0)];
    for layer in Layer::both() {
        for kind @ (cut, percent_empty, scale) in kinds.into_iter().chain([(0.0, 100, 1.0)]) {
            let mut x = noise(rng, PIXELS * CHANNELS);
            for pixel in x.chunks_mut(CHANNELS) {
                let scale = if rng.u8(..100) < percent_empty { 0.0 } else { scale };
                for value in pixel {
                    *value = (value.max(cut) - cut.max(0.0)) * scale;
                }
            }
            assert_eq!(layer.check(&x, &format!("{kind:?}")), 0, "{kind:?}");
        }
    }
}
