//! How pixel bytes become the floats that a network takes.

use crate::error::{Error, Result, ensure, error};
use crate::graph::{GraphBuilder, Value};
use crate::tensor::{Dim, Tensor, bracketed};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use std::fmt;
use std::str::FromStr;

const IMAGENET: [[f32; 3]; 2] = [[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]];

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Normalization {
    /// The values stay 0 to 255.
    None,
    /// Scales to 0 to 1, as torchvision's `ToTensor` does.
    Unit,
    /// `ToTensor` and then `Normalize`, with a number for each channel or one for all.
    Standard { means: Vec<f32>, deviations: Vec<f32> },
}

impl Normalization {
    /// What the published ResNets were trained with.
    pub(crate) fn imagenet() -> Self {
        Self::Standard { means: IMAGENET[0].into(), deviations: IMAGENET[1].into() }
    }

    /// `x` holds floats of 0 to 255, with the channels first or last in each sample.
    pub(super) fn apply(&self, g: &mut GraphBuilder, x: Value) -> Result<Value> {
        if *self == Self::None {
            return Ok(x);
        }
        let x = g.expr(x / 255.0)?;
        let Self::Standard { means, deviations } = self else { return Ok(x) };
        let (means, deviations) = (per_channel(g, means, x)?, per_channel(g, deviations, x)?);
        g.expr((x - means) / deviations)
    }
}

fn per_channel(g: &mut GraphBuilder, numbers: &[f32], x: Value) -> Result<Value> {
    if let [number] = numbers {
        return g.scalar_like(x, (*number).into());
    }
    let (shape, count) = (g.shape(x)?, numbers.len());
    let is_channels = |dim: Option<&Dim>| dim.and_then(Dim::as_usize) == Some(count);
    let numbers = g.constant(Tensor::new(numbers, &[count])?)?;
    if is_channels(shape.get(1)) {
        return g.per_channel(numbers, x);
    }
    ensure!(
        is_channels(shape.last()),
        InvalidArgument,
        "--normalize is for {count} channels, and the model takes {}",
        bracketed(&shape)
    );
    Ok(numbers)
}

impl FromStr for Normalization {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let list = |text: &str| -> Option<Vec<f32>> {
            let number = |text: &str| text.trim().parse().ok().filter(|n: &f32| n.is_finite());
            text.split(',').map(number).collect()
        };
        let standard = |(means, deviations)| {
            let deviations = list(deviations).filter(|all| all.iter().all(|&one| one > 0.0))?;
            Some(Self::Standard { means: list(means)?, deviations })
        };
        match text {
            "none" => Ok(Self::None),
            "unit" => Ok(Self::Unit),
            "imagenet" => Ok(Self::imagenet()),
            _ => text.split_once('/').and_then(standard).ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "expected imagenet, unit, none, or means and deviations as in 0.5/0.25 or \
                     0.49,0.48,0.45/0.25,0.24,0.26"
                )
            }),
        }
    }
}

impl fmt::Display for Normalization {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |numbers: &[f32]| Vec::from_iter(numbers.iter().map(f32::to_string)).join(",");
        match self {
            Self::None => f.write_str("none"),
            Self::Unit => f.write_str("unit"),
            _ if *self == Self::imagenet() => f.write_str("imagenet"),
            Self::Standard { means, deviations } => {
                write!(f, "{}/{}", list(means), list(deviations))
            }
        }
    }
}

impl Serialize for Normalization {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Normalization {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::Normalization;

    #[test]
    fn it_is_read_as_it_is_written() {
        for text in ["none", "unit", "imagenet", "0.5/0.25", "0,0.1,-1/2"] {
            assert_eq!(text.parse::<Normalization>().unwrap().to_string(), text);
        }
        for bad in ["", "0.5", "0.5/", "0.5/0", "nan/1", "1/-1", "1,/1", "1/1/1"] {
            assert!(bad.parse::<Normalization>().is_err(), "{bad}");
        }
    }
}
