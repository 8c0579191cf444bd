//! The initial values of layers' variables.

use crate::error::Result;
use crate::graph::{GraphBuilder, Value, mix, uniform};
use crate::tensor::{DType, Tensor};
use std::f32::consts::TAU;

#[derive(Clone, Copy)]
pub(crate) enum Init {
    Constant(f32),
    /// Uniform between minus and plus this bound.
    Uniform(f32),
    /// Normal around 0, with this standard deviation.
    Normal(f32),
    /// A random orthogonal matrix times this gain, with the first axis as its rows.
    Orthogonal(f32),
}

impl Init {
    /// PyTorch's default for weights and biases alike.
    pub(super) fn for_fan_in(inputs: usize) -> Self {
        Self::Uniform((inputs.max(1) as f32).sqrt().recip())
    }
}

pub(super) fn qualified_name(layer: &str, part: &str) -> String {
    if layer.is_empty() { part.into() } else { format!("{layer}.{part}") }
}

/// Makes the variable `layer.part`. Its values depend on the seed and that name, and not on the
/// layers made before.
#[track_caller]
pub(crate) fn parameter(
    g: &mut GraphBuilder,
    layer: &str,
    part: &str,
    shape: &[usize],
    init: Init,
) -> Result<Value> {
    let name = qualified_name(layer, part);
    let key = name.bytes().fold(mix(2, g.seed), |key, byte| mix(key, byte.into()));
    let initial = Tensor::filled(DType::F32, shape, |bytes| {
        let values = bytemuck::cast_slice_mut::<_, f32>(bytes);
        for (value, at) in values.iter_mut().zip(0..) {
            *value = match init {
                Init::Constant(value) => value,
                Init::Uniform(bound) => (2.0 * uniform(key, 2 * at) - 1.0) * bound,
                Init::Normal(std_dev) => standard_normal(key, at) * std_dev,
                Init::Orthogonal(_) => standard_normal(key, at),
            };
        }
        if let (Init::Orthogonal(gain), Some(&rows), false) =
            (init, shape.first(), values.is_empty())
        {
            orthogonalize(values, rows, gain);
        }
        Ok(())
    })?;
    g.variable(&name, initial)
}

/// Draw number `position` of the sequence that `key` stands for, by the Box-Muller transform.
pub(crate) fn standard_normal(key: u64, position: u64) -> f32 {
    let (u, v) = (uniform(key, 2 * position), uniform(key, 2 * position + 1));
    (-2.0 * libm::logf(u)).sqrt() * libm::cosf(TAU * v)
}

/// Makes the rows or the columns of a random matrix, whichever are fewer, orthogonal and as long as
/// `gain`, by Gram-Schmidt.
fn orthogonalize(matrix: &mut [f32], rows: usize, gain: f32) {
    let columns = matrix.len() / rows;
    let (length, mut vectors) = (rows.max(columns), matrix.to_vec());
    for start in (0..vectors.len()).step_by(length) {
        let (earlier, rest) = vectors.split_at_mut(start);
        let vector = &mut rest[..length];
        for unit in earlier.chunks_exact(length) {
            let overlap = dot(unit, vector);
            vector.iter_mut().zip(unit).for_each(|(x, along)| *x -= overlap * along);
        }
        let norm = dot(vector, vector).sqrt().max(f32::MIN_POSITIVE);
        vector.iter_mut().for_each(|x| *x /= norm);
    }
    for (at, value) in matrix.iter_mut().enumerate() {
        let source = if rows <= columns { at } else { at % columns * rows + at / columns };
        *value = gain * vectors[source];
    }
}

/// Separate sums let the compiler use vector instructions.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let add = |sums: [f32; 16], (a, b): (&[f32; 16], &[f32; 16])| {
        std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane])
    };
    let sums = a.iter().zip(b).fold([0.0; 16], add);
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
