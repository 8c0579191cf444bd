//! How much a kernel has to do at a run's sizes.

use super::kernel::{AroundAxis, Code, Instruction, Kernel, Map, Pool, Size, Unpool, Update};
use super::program::Layout;

impl Kernel {
    /// Floating-point operations, of which a multiply-add is two.
    pub(crate) fn operations(&self, layout: &Layout) -> f64 {
        let product =
            |sizes: &[Size]| sizes.iter().map(|&x| layout.size(x) as f64).product::<f64>();
        let steps = |code: &Code| {
            let computes = |step: &&(Instruction, _)| step.0.operands().next().is_some();
            code.iter().filter(computes).count() as f64
        };
        match self {
            Self::Map(Map { count, code, .. }) | Self::Update(Update { count, code, .. }) => {
                product(&[*count]) * steps(code)
            }
            Self::Sums(x) => product(&x.lengths) * (steps(&x.code) + 1.0),
            Self::MatMul(x) => 2.0 * product(&[x.batch, x.m, x.k, x.n]),
            Self::Pool(Pool { images, axes, channels, .. })
            | Self::Unpool(Unpool { images, axes, channels, .. }) => {
                let axes = axes.iter().map(|axis| product(&[axis.output, axis.kernel]));
                product(&[*images, *channels]) * axes.product::<f64>()
            }
            Self::Lines(x) => 5.0 * product(&[x.count, x.length]),
            Self::Attention(x) => {
                let widths = product(&[x.keys.width]) + product(&[x.values.width]);
                2.0 * product(&[x.batch, x.queries.rows.length, x.keys.rows.length]) * widths
            }
            Self::Reduce(x) => {
                let AroundAxis { outer, length, inner, .. } = x.input;
                product(&[outer, length, inner])
            }
            Self::Loop(x) => {
                product(&[x.turns]) * x.body.iter().map(|x| x.operations(layout)).sum::<f64>()
            }
            Self::Pack(_) | Self::Gather(_) | Self::Scatter(_) | Self::Guard(_) => 0.0,
        }
    }

    /// Its kind and its main sizes, such as `product 64×256×17`.
    pub(crate) fn title(&self, layout: &Layout) -> String {
        let titled = |kind: &str, sizes: &[Size]| {
            let sizes: Vec<_> = sizes.iter().map(|&size| layout.size(size).to_string()).collect();
            format!("{kind} {}", sizes.join("×"))
        };
        match self {
            Self::Map(x) if x.code.len() == 1 => titled("copy", &[x.count]),
            Self::Map(x) => titled("map", &[x.count]),
            Self::Update(x) => titled("update", &[x.count]),
            Self::Guard(x) => titled("guard", &[x.count]),
            Self::Pack(x) => titled("pack", &[x.k.length, x.n.length]),
            Self::MatMul(x) if layout.size(x.batch) == 1 => titled("product", &[x.m, x.k, x.n]),
            Self::MatMul(x) => titled("product", &[x.batch, x.m, x.k, x.n]),
            Self::Pool(x) => {
                titled("pool", &[x.images, x.axes[1].output, x.axes[2].output, x.channels])
            }
            Self::Unpool(x) => {
                titled("unpool", &[x.images, x.axes[1].output, x.axes[2].output, x.channels])
            }
            Self::Sums(x) => titled("sums", &x.lengths),
            Self::Lines(x) => titled("lines", &[x.count, x.length]),
            Self::Attention(x) => {
                titled("attention", &[x.batch, x.queries.rows.length, x.keys.rows.length])
            }
            Self::Reduce(x) => titled("reduce", &[x.input.outer, x.input.length, x.input.inner]),
            Self::Gather(x) => titled("gather", &[x.picks.count, x.picks.from.inner]),
            Self::Scatter(x) => titled("scatter", &[x.picks.count, x.picks.from.inner]),
            Self::Loop(x) => titled("loop", &[x.turns]),
        }
    }
}
