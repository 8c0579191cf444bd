//! Scaling, cropping and flipping a picture into a sample, with torchvision's geometry.

use super::sampler::random_below;
use super::source::{PixelBuffers, Samples, digest};
use super::{Crop, Reading};
use crate::error::{Result, ensure, error};
use crate::graph::{mix, uniform};
use fast_image_resize::images::{TypedImage, TypedImageRef};
use fast_image_resize::pixels::U8x3;
use fast_image_resize::{FilterType, ResizeAlg, ResizeOptions};

const MAX_SIDE: usize = 1 << 14;

/// Height and width.
pub(super) type PictureSize = [usize; 2];

pub(super) struct Transform {
    /// Channels, height and width.
    pub(super) shape: [usize; 3],
    shorter_side: Option<usize>,
    /// Without a shorter side, a picture that is large enough is cropped as it is.
    keeps_scale: bool,
    crop: Crop,
    flip: bool,
}

impl Transform {
    pub(super) fn new(reading: &Reading, shape: [usize; 3], keeps_scale: bool) -> Result<Self> {
        let ([_, height, width], shorter_side) = (shape, reading.resize);
        let sides = [height, width, shorter_side.unwrap_or(1)];
        ensure!(
            sides.iter().all(|side| (1..=MAX_SIDE).contains(side)),
            InvalidArgument,
            "a picture's sides must be from 1 to {MAX_SIDE} pixels"
        );
        if let Some(side) = shorter_side.filter(|&side| side < height.min(width)) {
            return Err(error!(
                InvalidArgument,
                "a picture resized to {side} is too small to crop {height}x{width} from; give a smaller size (--size)"
            ));
        }
        Ok(Self { shape, shorter_side, keeps_scale, crop: reading.crop, flip: reading.flip })
    }

    pub(super) fn digest(&self, so_far: u64) -> u64 {
        let choices = [self.shorter_side.unwrap_or(0) as u64, self.crop as u64, self.flip.into()];
        digest(so_far, bytemuck::bytes_of(&choices))
    }

    /// Writes sample `index`, channels first, from the RGB picture in the scratch's `pixels`.
    pub(super) fn apply(&self, sides: PictureSize, index: u64, to: &mut Samples<'_>) -> Result<()> {
        let ([channels, height, width], draw) = (self.shape, to.draw(index));
        let [[top, crop_h], [left, crop_w]] = self.crop_box(sides, draw);
        let PixelBuffers { pixels, spare, resizer } = to.scratch;
        spare.regrow_to(3 * height * width)?;
        let resized = &mut spare.bytes_mut()[..3 * height * width];
        let failed =
            |cause: &dyn std::fmt::Display| error!(Unsupported, "it cannot be resized: {cause}");
        let picture = &pixels.bytes()[..3 * sides[0] * sides[1]];
        let picture = TypedImageRef::<U8x3>::from_buffer(sides[1] as u32, sides[0] as u32, picture);
        let mut target = TypedImage::from_buffer(width as u32, height as u32, resized)
            .map_err(|cause| failed(&cause))?;
        let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(FilterType::Bilinear));
        let options = options.crop(left, top, crop_w, crop_h);
        resizer
            .resize_typed(&picture.map_err(|cause| failed(&cause))?, &mut target, &options)
            .map_err(|cause| failed(&cause))?;

        let resized = resized.as_chunks::<3>().0;
        for (channel, plane) in to.x.chunks_exact_mut(height * width).enumerate() {
            let pairs = plane.iter_mut().zip(resized);
            match channels {
                1 => pairs.for_each(|(to, &pixel)| *to = luma(pixel)),
                _ => pairs.for_each(|(to, pixel)| *to = pixel[channel]),
            }
        }
        if self.flip && draw.is_some_and(|draw| draw & 1 == 1) {
            to.x.chunks_exact_mut(width).for_each(<[u8]>::reverse);
        }
        Ok(())
    }

    /// The crop's start and length along each axis, in the picture's own pixels.
    fn crop_box(&self, sides: PictureSize, draw: Option<u64>) -> [[f64; 2]; 2] {
        let (scaled, size) = match (self.crop, draw) {
            (Crop::Resized, Some(draw)) => (sides, random_area(sides, mix(draw, 2))),
            _ => (self.scaled_size(sides), [self.shape[1], self.shape[2]]),
        };
        [0, 1].map(|axis| {
            let slack = scaled[axis] - size[axis];
            let start = match draw.filter(|_| self.crop != Crop::Center) {
                Some(draw) => random_below(mix(draw, axis as u64), slack as u64 + 1) as f64,
                None => (slack as f64 / 2.0).round_ties_even(),
            };
            let side = sides[axis] as f64;
            let [start, length] =
                [start, size[axis] as f64].map(|n| n * side / scaled[axis] as f64);
            [start, length.min(side - start)]
        })
    }

    /// The size of the whole picture once it is resized, which is at least that of the crop.
    fn scaled_size(&self, [height, width]: PictureSize) -> PictureSize {
        let [_, crop_h, crop_w] = self.shape;
        let by = |new: usize, old: usize| [height * new / old, width * new / old];
        let asked = self.shorter_side.map(|side| by(side, height.min(width)));
        let asked = asked.or(self.keeps_scale.then_some([height, width]));
        asked.filter(|sides| sides[0] >= crop_h && sides[1] >= crop_w).unwrap_or_else(|| {
            if crop_h * width >= crop_w * height { by(crop_h, height) } else { by(crop_w, width) }
        })
    }
}

/// The crop's size, as torchvision's `RandomResizedCrop` draws it.
fn random_area([height, width]: PictureSize, key: u64) -> PictureSize {
    const MAX_ASPECT_RATIO: f64 = 4.0 / 3.0;
    let attempt = |attempt: u64| {
        let [share, shape] = [0, 1].map(|draw| f64::from(uniform(key, 2 * attempt + draw)));
        let area = (height * width) as f64 * (0.08 + 0.92 * share);
        let ratio = libm::pow(MAX_ASPECT_RATIO, 2.0 * shape - 1.0);
        let sides = [area / ratio, area * ratio].map(|square| square.sqrt().round() as usize);
        ((1..=height).contains(&sides[0]) && (1..=width).contains(&sides[1])).then_some(sides)
    };
    let most = |other: usize| (other as f64 * MAX_ASPECT_RATIO).round() as usize;
    (0..10).find_map(attempt).unwrap_or([height.min(most(width)), width.min(most(height))])
}

/// Converts to grey by ITU-R 601, rounded as Pillow does.
fn luma(pixel: [u8; 3]) -> u8 {
    let [red, green, blue] = pixel.map(u32::from);
    ((19595 * red + 38470 * green + 7471 * blue + 0x8000) >> 16) as u8
}
