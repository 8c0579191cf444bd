//! Linear, embedding and convolution layers, and dropout.

use super::{Init, Mode, checks, parameter};
use crate::error::Result;
use crate::graph::{FloatBits, GraphBuilder, Op, Value, Window};

/// `torch.nn.Linear`
#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub(super) weight: Value,
    pub(super) bias: Option<Value>,
}

impl Linear {
    /// Makes `name.weight` and `name.bias`.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, name: &str, inputs: usize, outputs: usize) -> Result<Self> {
        let plain = Self::without_bias(g, name, inputs, outputs)?;
        let bias = parameter(g, name, "bias", &[outputs], Init::for_fan_in(inputs))?;
        Ok(Self { bias: Some(bias), ..plain })
    }

    /// Makes `name.weight`.
    #[track_caller]
    pub fn without_bias(
        g: &mut GraphBuilder,
        name: &str,
        inputs: usize,
        outputs: usize,
    ) -> Result<Self> {
        let weight = parameter(g, name, "weight", &[outputs, inputs], Init::for_fan_in(inputs))?;
        Ok(Self { weight, bias: None })
    }

    /// Makes an orthogonal `name.weight` with this gain and a `name.bias` of zeros, as is usual
    /// for a policy.
    #[track_caller]
    pub fn orthogonal(
        g: &mut GraphBuilder,
        name: &str,
        inputs: usize,
        outputs: usize,
        gain: f32,
    ) -> Result<Self> {
        let (weight, bias) = orthogonal_with_bias(g, name, &[outputs, inputs], gain)?;
        Ok(Self { weight, bias })
    }

    /// Maps `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, g: &mut GraphBuilder, x: Value) -> Result<Value> {
        g.linear(x, self.weight, self.bias)
    }
}

/// `torch.nn.Embedding`
#[derive(Clone, Copy, Debug)]
pub struct Embedding {
    weight: Value,
}

impl Embedding {
    /// Makes `name.weight`.
    #[track_caller]
    pub fn new(g: &mut GraphBuilder, name: &str, count: usize, width: usize) -> Result<Self> {
        Ok(Self { weight: parameter(g, name, "weight", &[count, width], Init::Normal(1.0))? })
    }

    /// Maps integers `[..]` to `[.., width]`. A negative one refuses the run, as in PyTorch.
    #[track_caller]
    pub fn forward(&self, g: &mut GraphBuilder, indices: Value) -> Result<Value> {
        let count = g.shape(self.weight)?.remove(0);
        let indices = checks::non_negative_indices(g, indices, count, "an embedding's indices")?;
        checks::with_note(g, checks::NEGATIVE_INDEX_NOTE, |g| g.gather(self.weight, indices, 0))
    }
}

/// `torch.nn.Conv1d`, `Conv2d` or `Conv3d`, by the length of the kernel's shape.
#[derive(Clone, Debug)]
pub struct Conv {
    weight: Value,
    bias: Option<Value>,
    window: Window,
}

impl Conv {
    /// Makes `name.weight` and `name.bias`.
    #[track_caller]
    pub fn new(
        g: &mut GraphBuilder,
        name: &str,
        inputs: usize,
        outputs: usize,
        kernel: &[usize],
        window: Window,
    ) -> Result<Self> {
        let init = conv_init(inputs / window.groups.max(1), kernel);
        let plain = Self::without_bias(g, name, inputs, outputs, kernel, window)?;
        Ok(Self { bias: Some(parameter(g, name, "bias", &[outputs], init)?), ..plain })
    }

    /// Makes `name.weight`.
    #[track_caller]
    pub fn without_bias(
        g: &mut GraphBuilder,
        name: &str,
        inputs: usize,
        outputs: usize,
        kernel: &[usize],
        window: Window,
    ) -> Result<Self> {
        let groups = window.groups;
        let divides = groups > 0 && inputs.is_multiple_of(groups);
        g.require(divides, format_args!("{groups} groups do not divide {inputs} channels"))?;
        let inputs = inputs / window.groups;
        let shape = [&[outputs, inputs], kernel].concat();
        let weight = parameter(g, name, "weight", &shape, conv_init(inputs, kernel))?;
        Ok(Self { weight, bias: None, window })
    }

    /// Makes a square convolution with no bias, initialised as torchvision does: `kaiming_normal_`
    /// with `mode="fan_out"`.
    #[track_caller]
    pub(super) fn kaiming_fan_out(
        g: &mut GraphBuilder,
        name: &str,
        inputs: usize,
        outputs: usize,
        kernel: usize,
        window: Window,
    ) -> Result<Self> {
        let init = Init::Normal((2.0 / (outputs * kernel * kernel) as f32).sqrt());
        let weight = parameter(g, name, "weight", &[outputs, inputs, kernel, kernel], init)?;
        Ok(Self { weight, bias: None, window })
    }

    /// Makes a convolution as [`Linear::orthogonal`] does, with a weight of this shape.
    #[track_caller]
    pub(crate) fn orthogonal(
        g: &mut GraphBuilder,
        name: &str,
        shape: &[usize],
        window: Window,
        gain: f32,
    ) -> Result<Self> {
        let (weight, bias) = orthogonal_with_bias(g, name, shape, gain)?;
        Ok(Self { weight, bias, window })
    }

    /// Maps `[batch, channels, ..]` to `[batch, outputs, ..]`.
    #[track_caller]
    pub fn forward(&self, g: &mut GraphBuilder, x: Value) -> Result<Value> {
        g.conv(x, self.weight, self.bias, &self.window)
    }
}

#[track_caller]
fn orthogonal_with_bias(
    g: &mut GraphBuilder,
    name: &str,
    shape: &[usize],
    gain: f32,
) -> Result<(Value, Option<Value>)> {
    let weight = parameter(g, name, "weight", shape, Init::Orthogonal(gain))?;
    Ok((weight, Some(parameter(g, name, "bias", &shape[..1], Init::Constant(0.0))?)))
}

fn conv_init(inputs: usize, kernel: &[usize]) -> Init {
    Init::for_fan_in(kernel.iter().fold(inputs, |all, &length| all.saturating_mul(length)))
}

/// In training, zeroes each element with this probability, and scales the rest up to keep the mean.
#[track_caller]
pub fn dropout(g: &mut GraphBuilder, x: Value, probability: f32, mode: Mode) -> Result<Value> {
    if !(0.0..1.0).contains(&probability) {
        return Err(g.invalid(format_args!(
            "the probability of a dropout is at least 0 and below 1, not {probability}"
        )));
    }
    match mode {
        _ if probability == 0.0 => Ok(x),
        Mode::Eval => g.apply(Op::Dropout(FloatBits::new(probability)), &[x]),
        Mode::Train => g.apply_dropout(x, probability),
    }
}
