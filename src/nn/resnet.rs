//! Residual networks for pictures.

use super::{BatchNorm, Conv, Linear, Mode, qualified_name};
use crate::error::Result;
use crate::graph::{GraphBuilder, Value, Window};

const STEM_CHANNELS: usize = 64;

/// `torchvision.models.resnet18` or `resnet50`, whose checkpoints are also timm's.
///
/// To fine-tune one for other classes, restore all but its head:
///
/// ```
/// let all_but_the_head = steadygraph::Binding::new().keep("fc");
/// ```
#[derive(Clone, Debug)]
pub struct ResNet {
    stem: ConvNorm,
    blocks: Vec<ResidualBlock>,
    head: Linear,
}

#[derive(Clone, Debug)]
struct ConvNorm {
    conv: Conv,
    norm: BatchNorm,
}

#[derive(Clone, Debug)]
struct ResidualBlock {
    convs: Vec<ConvNorm>,
    /// The shortcut's projection, if the block changes the shape.
    downsample: Option<ConvNorm>,
}

#[derive(Clone, Copy)]
struct ConvSpec {
    kernel: usize,
    /// The output channels, as a multiple of the stage's width.
    expansion: usize,
}

const BASIC: [ConvSpec; 2] = [ConvSpec { kernel: 3, expansion: 1 }; 2];
const BOTTLENECK: [ConvSpec; 3] = [
    ConvSpec { kernel: 1, expansion: 1 },
    ConvSpec { kernel: 3, expansion: 1 },
    ConvSpec { kernel: 1, expansion: 4 },
];

impl ResNet {
    /// Makes ResNet-18's variables under `name`, which is empty for torchvision's own names.
    #[track_caller]
    pub fn resnet18(g: &mut GraphBuilder, name: &str, classes: usize) -> Result<Self> {
        Self::new(g, name, &BASIC, [2, 2, 2, 2], classes)
    }

    /// Makes ResNet-50's variables under `name`, which is empty for torchvision's own names.
    #[track_caller]
    pub fn resnet50(g: &mut GraphBuilder, name: &str, classes: usize) -> Result<Self> {
        Self::new(g, name, &BOTTLENECK, [3, 4, 6, 3], classes)
    }

    #[track_caller]
    fn new(
        g: &mut GraphBuilder,
        name: &str,
        specs: &[ConvSpec],
        stages: [usize; 4],
        classes: usize,
    ) -> Result<Self> {
        let stem = ConvNorm::new(g, name, ["conv1", "bn1"], [3, STEM_CHANNELS], 7, 2)?;
        let (mut blocks, mut channels) = (Vec::new(), STEM_CHANNELS);
        for (stage, count) in stages.into_iter().enumerate() {
            for index in 0..count {
                let name = qualified_name(name, &format!("layer{}.{index}", stage + 1));
                let stride = if stage > 0 && index == 0 { 2 } else { 1 };
                let width = STEM_CHANNELS << stage;
                blocks.push(ResidualBlock::new(g, &name, specs, &mut channels, width, stride)?);
            }
        }
        let head = Linear::new(g, &qualified_name(name, "fc"), channels, classes)?;
        Ok(Self { stem, blocks, head })
    }

    /// Maps pictures `[batch, 3, height, width]` to logits `[batch, classes]`.
    #[track_caller]
    pub fn forward(&self, g: &mut GraphBuilder, x: Value, mode: Mode) -> Result<Value> {
        let features = self.features(g, x, mode)?;
        self.head.forward(g, features)
    }

    /// Computes what the head is given: `[batch, 512]` in ResNet-18, and `[batch, 2048]` in
    /// ResNet-50.
    #[track_caller]
    pub fn features(&self, g: &mut GraphBuilder, x: Value, mode: Mode) -> Result<Value> {
        let x = self.stem.forward(g, x, mode)?;
        let x = g.relu(x)?;
        let mut x = g.max_pool(x, &[3, 3], &Window::new().stride(&[2]).padding(&[1]))?;
        for block in &self.blocks {
            x = block.forward(g, x, mode)?;
        }
        g.mean(x, &[2, 3])
    }
}

impl ResidualBlock {
    /// `channels` holds the block's input channels, and is set to its output channels.
    #[track_caller]
    fn new(
        g: &mut GraphBuilder,
        name: &str,
        specs: &[ConvSpec],
        channels: &mut usize,
        width: usize,
        stride: usize,
    ) -> Result<Self> {
        let (inputs, mut convs) = (*channels, Vec::new());
        // As in torchvision, the stride is on the first 3×3 convolution. The paper has it on the
        // first of all.
        let strided = specs.iter().position(|spec| spec.kernel > 1);
        for (index, spec) in specs.iter().enumerate() {
            let (conv, norm) = (format!("conv{}", index + 1), format!("bn{}", index + 1));
            let sizes = [*channels, width * spec.expansion];
            let stride = if Some(index) == strided { stride } else { 1 };
            convs.push(ConvNorm::new(g, name, [&conv, &norm], sizes, spec.kernel, stride)?);
            *channels = sizes[1];
        }
        let mut downsample = None;
        if stride > 1 || inputs != *channels {
            let parts = ["downsample.0", "downsample.1"];
            downsample = Some(ConvNorm::new(g, name, parts, [inputs, *channels], 1, stride)?);
        }
        Ok(Self { convs, downsample })
    }

    #[track_caller]
    fn forward(&self, g: &mut GraphBuilder, x: Value, mode: Mode) -> Result<Value> {
        let mut y = x;
        for (index, conv) in self.convs.iter().enumerate() {
            if index > 0 {
                y = g.relu(y)?;
            }
            y = conv.forward(g, y, mode)?;
        }
        let shortcut = match &self.downsample {
            Some(conv) => conv.forward(g, x, mode)?,
            None => x,
        };
        g.expr((y + shortcut).relu())
    }
}

impl ConvNorm {
    #[track_caller]
    fn new(
        g: &mut GraphBuilder,
        name: &str,
        [conv, norm]: [&str; 2],
        [inputs, outputs]: [usize; 2],
        kernel: usize,
        stride: usize,
    ) -> Result<Self> {
        let window = Window::new().stride(&[stride]).padding(&[kernel / 2]);
        let [conv, norm] = [conv, norm].map(|part| qualified_name(name, part));
        let conv = Conv::kaiming_fan_out(g, &conv, inputs, outputs, kernel, window)?;
        Ok(Self { conv, norm: BatchNorm::new(g, &norm, outputs)? })
    }

    #[track_caller]
    fn forward(&self, g: &mut GraphBuilder, x: Value, mode: Mode) -> Result<Value> {
        let y = self.conv.forward(g, x)?;
        self.norm.forward(g, y, mode)
    }
}
