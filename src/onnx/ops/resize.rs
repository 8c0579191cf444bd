//! Resizing. Along each axis in turn, an element is a weighted sum of a few others, whose indices
//! and weights are computed at import.
//!
//! Lengths and nearest indices are rounded as `f32` arithmetic rounds them, as in PyTorch and ONNX
//! Runtime: a scale of 0.8 is stored a little too large, and in `f64` 4 / 0.8 would fall short of
//! 5.

use super::Handler::One;
use super::shapes::resolve_axes;
use super::{NodeContext, OpTable};
use crate::error::{Result, ensure, error};
use crate::graph::Value;
use crate::onnx::sizes::fixing_cure;
use crate::tensor::Dim;

pub(super) const OPS: OpTable = &[("Resize", One(resize)), ("Upsample", One(resize))];

/// The longest resized axis, which bounds the tables of indices and weights.
const MAX_LENGTH: f64 = (1 << 16) as f64;
/// How many times an axis may shrink with `antialias`. The filter widens as much, and each of its
/// taps takes nodes of its own.
const MAX_STRETCH: f64 = 1024.0;

struct ResizedAxis {
    index: usize,
    from: f64,
    to: usize,
    scale: f64,
    /// The part that `tf_crop_and_resize` takes, as fractions.
    region: [f64; 2],
}

type Rounding = fn(f64) -> f64;
type Pick = fn(f64, f64) -> f64;
/// Maps a coordinate in the result to one in the operand.
type Mapping = fn(&ResizedAxis, f64) -> f64;

const MAPPINGS: [(&str, Mapping); 6] = [
    ("half_pixel", half_pixel),
    ("half_pixel_symmetric", |axis, at| {
        half_pixel(axis, at) + (axis.from - axis.to as f64 / axis.scale) / 2.0
    }),
    ("pytorch_half_pixel", |axis, at| if axis.to > 1 { half_pixel(axis, at) } else { 0.0 }),
    (
        "align_corners",
        |axis, at| if axis.to > 1 { round_to_f32(at * axis.corner_step()) } else { 0.0 },
    ),
    ("asymmetric", asymmetric),
    ("tf_crop_and_resize", |axis, at| match axis.region {
        [start, end] if axis.to > 1 => {
            start * (axis.from - 1.0) + at * (end - start) * axis.corner_step()
        }
        [start, end] => (start + end) / 2.0 * (axis.from - 1.0),
    }),
];

fn half_pixel(axis: &ResizedAxis, at: f64) -> f64 {
    round_to_f32((at + 0.5) / axis.scale) - 0.5
}

fn asymmetric(axis: &ResizedAxis, at: f64) -> f64 {
    round_to_f32(at / axis.scale)
}

fn round_to_f32(x: f64) -> f64 {
    f64::from(x as f32)
}

impl ResizedAxis {
    fn corner_step(&self) -> f64 {
        (self.from - 1.0) / (self.to as f64 - 1.0)
    }
}

#[derive(Clone, Copy)]
enum Filter {
    Nearest(Rounding),
    Linear,
    Cubic(f64),
}

impl Filter {
    /// Gives the positions around `centre` with their weights, for a filter that is `stretch` times
    /// as wide.
    fn taps(self, centre: f64, stretch: f64) -> Vec<(f64, f64)> {
        let radius = match self {
            Self::Nearest(round) => return vec![(round(centre), 1.0)],
            Self::Linear => stretch.ceil() as i64,
            Self::Cubic(_) => (2.0 * stretch).ceil() as i64,
        };
        let weight = |x: f64| match self {
            Self::Cubic(a) if x <= 1.0 => ((a + 2.0) * x - (a + 3.0)) * x * x + 1.0,
            Self::Cubic(a) if x < 2.0 => a * (((x - 5.0) * x + 8.0) * x - 4.0),
            _ => (1.0 - x).max(0.0),
        };
        let positions = (1 - radius..=radius).map(|step| centre.floor() + step as f64);
        positions.map(|position| (position, weight((position - centre).abs() / stretch))).collect()
    }
}

/// `Upsample`, and `Resize` at opset 10, take only scales, and have one way to map coordinates.
fn has_early_form(c: &NodeContext) -> bool {
    c.opset() < 11 || c.node.op_type == "Upsample"
}

fn scales(c: &mut NodeContext) -> Result<Vec<f64>> {
    match (c.opset() < 9).then(|| c.attribute("scales")).flatten() {
        Some(stated) => Ok(stated.floats.iter().map(|&scale| scale.into()).collect()),
        None => floats(c, if has_early_form(c) { 1 } else { 2 }),
    }
}

fn resize(c: &mut NodeContext) -> Result<Value> {
    let is_early = has_early_form(c);
    let roundings: [(&str, Rounding); 4] = [
        ("round_prefer_floor", |x| (x - 0.5).ceil()),
        ("round_prefer_ceil", |x| (x + 0.5).floor()),
        ("floor", f64::floor),
        ("ceil", f64::ceil),
    ];
    let nearest = Filter::Nearest(c.choice("nearest_mode", &roundings)?);
    let cubic = Filter::Cubic(c.float("cubic_coeff_a", -0.75).into());
    let filter =
        c.choice("mode", &[("nearest", nearest), ("linear", Filter::Linear), ("cubic", cubic)])?;
    const MAPPING: &str = "coordinate_transformation_mode";
    let (mapping, mapping_name): (Mapping, _) = match is_early {
        true => (asymmetric, "asymmetric"),
        false => (c.choice(MAPPING, &MAPPINGS)?, c.text(MAPPING, "half_pixel")),
    };
    let crops = mapping_name == "tf_crop_and_resize";
    let (antialias, excludes) = (c.flag("antialias", false), c.flag("exclude_outside", false));
    let (mut x, extrapolation) = (c.arg(0)?, c.float("extrapolation_value", 0.0));

    let repeats = match (mapping_name, c.text("nearest_mode", "round")) {
        ("asymmetric", "floor") => true,
        (mapping, rounding) => mapping.contains("half_pixel") && rounding.starts_with("round"),
    };
    if (repeats || is_early)
        && matches!(filter, Filter::Nearest(_))
        && let Some(repeated) = repeat(c)?
    {
        return Ok(repeated);
    }
    for axis in changed_axes(c, crops)? {
        let filter = match filter {
            Filter::Nearest(_) if is_early && axis.scale < 1.0 => Filter::Nearest(f64::ceil),
            Filter::Nearest(_) if is_early => Filter::Nearest(f64::floor),
            stated => stated,
        };
        let centres: Vec<f64> = (0..axis.to).map(|at| mapping(&axis, at as f64)).collect();
        let stretch = if antialias { axis.scale.recip().clamp(1.0, axis.from) } else { 1.0 };
        ensure!(
            stretch <= MAX_STRETCH || matches!(filter, Filter::Nearest(_)),
            Unsupported,
            "it shrinks an axis too far for `antialias`: the limit is {MAX_STRETCH} times"
        );
        c.importer.budget.charge(axis.to * size_of_val(&filter.taps(0.0, stretch)[..]))?;
        let is_inside = |position: f64| (0.0..=axis.from - 1.0).contains(&position);
        let mut taps: Vec<_> = centres.iter().map(|&centre| filter.taps(centre, stretch)).collect();
        for taps in taps.iter_mut().filter(|taps| taps.len() > 1) {
            taps.iter_mut().filter(|tap| excludes && !is_inside(tap.0)).for_each(|tap| tap.1 = 0.0);
            let total: f64 = taps.iter().map(|tap| tap.1).sum();
            taps.iter_mut().for_each(|tap| tap.1 /= total);
        }
        x = interpolate(c, x, &axis, &taps)?;
        if crops {
            let inside: Vec<bool> = centres.into_iter().map(is_inside).collect();
            let inside = c.constant_along(&inside, axis.index, c.rank(x)?)?;
            let extrapolation = c.scalar_like(x, extrapolation.into())?;
            x = c.select(inside, x, extrapolation)?;
        }
    }
    Ok(x)
}

/// Whole scales only repeat each element, which needs no table and so no fixed length.
fn repeat(c: &mut NodeContext) -> Result<Option<Value>> {
    let (mut x, scales) = (c.arg(0)?, scales(c)?);
    let are_whole =
        scales.iter().all(|&scale| (1.0..=MAX_LENGTH).contains(&scale) && scale.fract() == 0.0);
    if !are_whole || scales.len() != c.rank(x)? || c.ints("axes").is_some() {
        return Ok(None);
    }
    c.ignore_attributes(&["keep_aspect_ratio_policy"]);
    for (axis, count) in scales.into_iter().map(|scale| scale as usize).enumerate() {
        let mut shape = c.shape(x)?;
        let repeated = [&shape[..=axis], &[count.into()], &shape[axis + 1..]].concat();
        shape[axis] = &shape[axis] * count;
        x = c.expr(x.unsqueeze(axis as isize + 1).broadcast(&repeated).reshape(&shape))?;
    }
    Ok(Some(x))
}

fn interpolate(
    c: &mut NodeContext,
    x: Value,
    axis: &ResizedAxis,
    taps: &[Vec<(f64, f64)>],
) -> Result<Value> {
    let (mut sum, count) = (None, taps[0].len());
    for tap in 0..count {
        let positions: Vec<i64> =
            taps.iter().map(|taps| taps[tap].0.clamp(0.0, axis.from - 1.0) as i64).collect();
        let positions = c.constant_along(&positions, 0, 1)?;
        let mut term = c.gather(x, positions, axis.index as isize)?;
        if count > 1 {
            let weights: Vec<f32> = taps.iter().map(|taps| taps[tap].1 as f32).collect();
            let weights = c.constant_along(&weights, axis.index, c.rank(x)?)?;
            term = c.mul(term, weights)?;
        }
        sum = Some(sum.map_or(Ok(term), |sum| c.add(sum, term))?);
    }
    Ok(sum.unwrap_or(x))
}

fn floats(c: &mut NodeContext, position: usize) -> Result<Vec<f64>> {
    Ok(c.constants(position)?.unwrap_or_default().into_iter().map(|x| x.float().into()).collect())
}

fn changed_axes(c: &mut NodeContext, crops: bool) -> Result<Vec<ResizedAxis>> {
    let shape = c.shape(c.arg(0)?)?;
    let all: Vec<i64> = (0..shape.len() as i64).collect();
    let axes = resolve_axes(c, c.ints("axes").unwrap_or(&all), shape.len())?;
    let regions =
        if crops { floats(c, 1)? } else { [vec![0.0; axes.len()], vec![1.0; axes.len()]].concat() };
    let (scales, sizes) = (scales(c)?, c.optional_dims(3)?.unwrap_or_default());
    let agree = scales.len() + sizes.len() == axes.len()
        && scales.len() * sizes.len() == 0
        && regions.len() == 2 * axes.len();
    ensure!(agree, InvalidGraph, "it needs either a scale or a size for each axis");
    let policies: [(&str, Option<Pick>); 3] =
        [("stretch", None), ("not_larger", Some(f64::min)), ("not_smaller", Some(f64::max))];
    let policy = c.choice("keep_aspect_ratio_policy", &policies)?;

    let fixed = |dim: &Dim| {
        let length = dim
            .fixed()
            .map(|length| length as f64)
            .filter(|length| (1.0..=MAX_LENGTH).contains(length));
        length.ok_or_else(|| {
            error!(
                Unsupported,
                "a resized axis must have a fixed length of 1 to {MAX_LENGTH}, not {dim}{}",
                fixing_cure([dim])
            )
        })
    };
    let ratios =
        || axes.iter().zip(&sizes).map(|(&axis, size)| Ok(fixed(size)? / fixed(&shape[axis])?));
    let common = policy
        .map(|pick| ratios().collect::<Result<Vec<f64>>>().map(|all| all.into_iter().reduce(pick)));
    let common = common.unwrap_or(Ok(None))?;
    let mut changed = Vec::new();
    for (position, &index) in axes.iter().enumerate() {
        let region = [regions[position], regions[axes.len() + position]];
        let stays = scales.get(position) == Some(&1.0)
            || (sizes.get(position) == Some(&shape[index]) && common.is_none());
        if stays && region == [0.0, 1.0] {
            continue;
        }
        let from = fixed(&shape[index])?;
        let (scale, to) = match (scales.get(position), common) {
            (Some(&scale), _) => {
                (scale, round_to_f32(from * (region[1] - region[0]) * scale).floor())
            }
            (None, Some(scale)) => (scale, (from * scale + 0.5).floor()),
            (None, None) => {
                (round_to_f32(fixed(&sizes[position])? / from), fixed(&sizes[position])?)
            }
        };
        let to = fixed(&Dim::int(to as i64))? as usize;
        changed.push(ResizedAxis { index, from, to, scale, region });
    }
    // PyTorch and ONNX Runtime copy where a scale is too near 1 to change any length.
    if !crops && changed.iter().all(|axis| axis.to as f64 == axis.from) {
        changed.clear();
    }
    Ok(changed)
}
