//! Residual networks for pictures.

use super::{BatchNorm, Conv, Linear, Mode, within};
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
    stem: Unit,
    blocks: Vec<Block>,
    head: Linear,
}

/// A convolution and its batch norm.
#[derive(Clone, Debug)]
struct Unit {
    conv: Conv,
    norm: BatchNorm,
}

#[derive(Clone, Debug)]
struct Block {
    units: Vec<Unit>,
    /// On the shortcut, where the block changes the shape.
    downsample: Option<Unit>,
}

/// One of a block's convolutions.
#[derive(Clone, Copy)]
struct Step {
    kernel: usize,
    /// Its channels, as a multiple of the stage's width.
    widening: usize,
}

const BASIC: [Step; 2] = [Step { kernel: 3, widening: 1 }; 2];
const BOTTLENECK: [Step; 3] = [
    Step { kernel: 1, widening: 1 },
    Step { kernel: 3, widening: 1 },
    Step { kernel: 1, widening: 4 },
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
        steps: &[Step],
        stages: [usize; 4],
        classes: usize,
    ) -> Result<Self> {
        let stem = Unit::new(g, name, ["conv1", "bn1"], [3, STEM_CHANNELS], 7, 2)?;
        let (mut blocks, mut channels) = (Vec::new(), STEM_CHANNELS);
        for (stage, count) in stages.into_iter().enumerate() {
            for index in 0..count {
                let name = within(name, &format!("layer{}.{index}", stage + 1));
                let stride = if stage > 0 && index == 0 { 2 } else { 1 };
                let width = STEM_CHANNELS << stage;
                blocks.push(Block::new(g, &name, steps, &mut channels, width, stride)?);
            }
        }
        Ok(Self { stem, blocks, head: Linear::new(g, &within(name, "fc"), channels, classes)? })
    }

    /// From pictures `[batch, 3, height, width]` to logits `[batch, classes]`.
    #[track_caller]
    pub fn forward(&self, g: &mut GraphBuilder, x: Value, mode: Mode) -> Result<Value> {
        let features = self.features(g, x, mode)?;
        self.head.forward(g, features)
    }

    /// What the head is given: `[batch, 512]` in ResNet-18, and `[batch, 2048]` in ResNet-50.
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

impl Block {
    /// `channels` goes from its input's to its output's.
    #[track_caller]
    fn new(
        g: &mut GraphBuilder,
        name: &str,
        steps: &[Step],
        channels: &mut usize,
        width: usize,
        stride: usize,
    ) -> Result<Self> {
        let (inputs, mut units) = (*channels, Vec::new());
        // Not the first convolution, as in the paper, but the first that sees its neighbours.
        let striding = steps.iter().position(|step| step.kernel > 1);
        for (index, step) in steps.iter().enumerate() {
            let (conv, norm) = (format!("conv{}", index + 1), format!("bn{}", index + 1));
            let sizes = [*channels, width * step.widening];
            let stride = if Some(index) == striding { stride } else { 1 };
            units.push(Unit::new(g, name, [&conv, &norm], sizes, step.kernel, stride)?);
            *channels = sizes[1];
        }
        let mut downsample = None;
        if stride > 1 || inputs != *channels {
            let parts = ["downsample.0", "downsample.1"];
            downsample = Some(Unit::new(g, name, parts, [inputs, *channels], 1, stride)?);
        }
        Ok(Self { units, downsample })
    }

    #[track_caller]
    fn forward(&self, g: &mut GraphBuilder, x: Value, mode: Mode) -> Result<Value> {
        let mut y = x;
        for (index, unit) in self.units.iter().enumerate() {
            if index > 0 {
                y = g.relu(y)?;
            }
            y = unit.forward(g, y, mode)?;
        }
        let shortcut = match &self.downsample {
            Some(unit) => unit.forward(g, x, mode)?,
            None => x,
        };
        g.expr((y + shortcut).relu())
    }
}

impl Unit {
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
        Ok(Self {
            conv: Conv::before_norm(g, &within(name, conv), inputs, outputs, kernel, window)?,
            norm: BatchNorm::new(g, &within(name, norm), outputs)?,
        })
    }

    #[track_caller]
    fn forward(&self, g: &mut GraphBuilder, x: Value, mode: Mode) -> Result<Value> {
        let y = self.conv.forward(g, x)?;
        self.norm.forward(g, y, mode)
    }
}
