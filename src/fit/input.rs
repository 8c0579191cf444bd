//! From samples as a data set gives them to what a network takes, inside the graph.

use super::Normalization;
use crate::error::{Result, error};
use crate::graph::{GraphBuilder, Value};
use crate::tensor::{DType, Dim, Tensor, describe, fixed_extents, shape_of};

/// The weights of red, green and blue in grey, as in Pillow and torchvision.
const LUMA: [f32; 3] = [0.299, 0.587, 0.114];

#[derive(Clone, Debug)]
pub(crate) struct SampleType {
    pub(crate) dtype: DType,
    pub(crate) shape: Vec<usize>,
}

/// The input that a network takes.
pub(super) struct ModelInput {
    pub(super) name: String,
    pub(super) dtype: DType,
    pub(super) batch: Dim,
    /// The shape of one sample. A dimension that is not fixed accepts any length.
    pub(super) shape: Vec<Dim>,
}

impl ModelInput {
    /// Whether the normalization applies. Any other numbers go in as they are.
    pub(super) fn normalizes(&self, sample: &SampleType) -> bool {
        sample.dtype == DType::U8 && self.dtype.is_float()
    }

    /// Casts, reshapes and normalizes `x`, which is a batch of the samples.
    pub(super) fn prepare(
        &self,
        g: &mut GraphBuilder,
        x: Value,
        sample: &SampleType,
        normalization: &Normalization,
    ) -> Result<Value> {
        let mismatch = || {
            let (given, wanted) = (&sample.shape, describe(self.dtype, &self.shape));
            let given = describe(sample.dtype, given);
            let is_picture = sample.dtype == DType::U8 && matches!(sample.shape[..], [1 | 3, _, _]);
            let cure = if is_picture { "; --size crops pictures" } else { "" };
            error!(InvalidInput, "each sample is {given}, and the model takes {wanted}{cure}")
        };
        // Rounding floats, or wrapping integers into bytes, would hide a wrong data set.
        let is_safe = self.dtype.is_float()
            || self.dtype == sample.dtype
            || (!sample.dtype.is_float() && self.dtype.size() > 1);
        if !is_safe {
            return Err(mismatch());
        }
        let mut x = g.cast(x, self.dtype.computed_as())?;
        x = self.fit_layout(g, x, &sample.shape)?.ok_or_else(mismatch)?;
        if self.normalizes(sample) {
            x = normalization.apply(g, x)?;
        }
        g.cast(x, self.dtype)
    }

    pub(super) fn batched(&self, sample: &[usize]) -> Vec<Dim> {
        [self.batch.clone()].into_iter().chain(shape_of(sample)).collect()
    }

    fn fit_layout(&self, g: &mut GraphBuilder, x: Value, given: &[usize]) -> Result<Option<Value>> {
        if self.accepts(given) {
            return Ok(Some(x));
        }
        if let Some(wanted) = fixed_extents(&self.shape).filter(|own| is_reshaping(given, own)) {
            return g.reshape(x, &self.batched(&wanted)).map(Some);
        }
        let Some((mut x, [mut channels, height, width])) = channels_first(g, x, given)? else {
            return Ok(None);
        };
        let accepts = |channels| {
            self.accepts(&[channels, height, width]) || self.accepts(&[height, width, channels])
        };
        if channels == 1 && !accepts(1) {
            channels = 3;
            x = g.broadcast(x, &self.batched(&[channels, height, width]))?;
        } else if channels == 3 && !accepts(3) && self.dtype.is_float() {
            channels = 1;
            let weights = g.constant(Tensor::new(&LUMA, &[3, 1, 1])?)?;
            x = g.expr((x * weights).sum(&[1]).unsqueeze(1))?;
        }
        if self.accepts(&[channels, height, width]) {
            return Ok(Some(x));
        }
        let is_last = self.accepts(&[height, width, channels]);
        is_last.then(|| g.transpose(x, &[0, 2, 3, 1])).transpose()
    }

    fn accepts(&self, shape: &[usize]) -> bool {
        let fits = |(dim, &length): (&Dim, &usize)| dim.as_usize().is_none_or(|own| own == length);
        self.shape.len() == shape.len() && self.shape.iter().zip(shape).all(fits)
    }
}

/// Whether a reshape is all it takes: flattening, the reverse, or a change in the axes of length 1.
fn is_reshaping(from: &[usize], to: &[usize]) -> bool {
    let long = |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&axis| axis != 1));
    let count = |shape: &[usize]| shape.iter().product::<usize>();
    count(from) == count(to) && (from.len() == 1 || to.len() == 1 || long(from) == long(to))
}

/// If the samples look like pictures, returns them channels-first, with their new shape.
fn channels_first(
    g: &mut GraphBuilder,
    x: Value,
    shape: &[usize],
) -> Result<Option<(Value, [usize; 3])>> {
    Ok(match *shape {
        [height, width] => Some((g.unsqueeze(x, 1)?, [1, height, width])),
        [channels, height, width] if channels <= width => Some((x, [channels, height, width])),
        [height, width, channels] => {
            Some((g.transpose(x, &[0, 3, 1, 2])?, [channels, height, width]))
        }
        _ => None,
    })
}
