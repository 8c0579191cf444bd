//! A kernel's FLOP count and label at a run's sizes, for recomputation and for the profiler.

use super::kernel::{Code, Instruction, Kernel, Map, Pool, SizeId, SplitAtAxis, Unpool, Update};
use super::layout::Layout;

impl Kernel {
    /// A multiply-add counts as two.
    pub(crate) fn operations(&self, layout: &Layout) -> f64 {
        let product =
            |sizes: &[SizeId]| sizes.iter().map(|&x| layout.size(x) as f64).product::<f64>();
        let steps = |code: &Code| {
            let computes = |step: &&(Instruction, _)| step.0.operands().next().is_some();
            code.iter().filter(computes).count() as f64
        };
        match self {
            Self::Map(Map { count, code, .. }) | Self::Update(Update { count, code, .. }) => {
                product(&[*count]) * steps(code)
            }
            Self::MapSum(x) => product(&x.lengths) * (steps(&x.code) + 1.0),
            Self::MatMul(x) => 2.0 * product(&[x.batch, x.m, x.k, x.n]),
            Self::Pool(Pool { images, axes, channels, .. })
            | Self::Unpool(Unpool { images, axes, channels, .. }) => {
                let axes = axes.iter().map(|axis| product(&[axis.output, axis.kernel]));
                product(&[*images, *channels]) * axes.product::<f64>()
            }
            Self::RowWise(x) => 5.0 * product(&[x.count, x.length]),
            Self::Attention(x) => {
                let widths = product(&[x.keys.width]) + product(&[x.values.width]);
                2.0 * product(&[x.batch, x.queries.rows.length, x.keys.rows.length]) * widths
            }
            Self::Reduce(x) => {
                let SplitAtAxis { outer, length, inner, .. } = x.input;
                product(&[outer, length, inner])
            }
            Self::Loop(x) => {
                product(&[x.iterations]) * x.body.iter().map(|x| x.operations(layout)).sum::<f64>()
            }
            Self::Sample(x) => 5.0 * product(&[x.rows, x.vocabulary]),
            // The lengths of its sequences are data.
            Self::PagedAttention(_) => 0.0,
            Self::Pack(_) | Self::Gather(_) | Self::Scatter(_) | Self::Guard(_) => 0.0,
        }
    }

    /// The kernel's kind and main sizes, such as `product 64×256×17`.
    pub(crate) fn title(&self, layout: &Layout) -> String {
        let titled = |kind: &str, sizes: &[SizeId]| {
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
            Self::MapSum(x) => titled("sums", &x.lengths),
            Self::RowWise(x) => titled("lines", &[x.count, x.length]),
            Self::Attention(x) => {
                titled("attention", &[x.batch, x.queries.rows.length, x.keys.rows.length])
            }
            Self::PagedAttention(x) => titled("paged attention", &[x.span_count]),
            Self::Sample(x) => titled("sample", &[x.rows, x.vocabulary]),
            Self::Reduce(x) => titled("reduce", &[x.input.outer, x.input.length, x.input.inner]),
            Self::Gather(x) => titled("gather", &[x.indexing.count, x.indexing.data.inner]),
            Self::Scatter(x) => titled("scatter", &[x.indexing.count, x.indexing.data.inner]),
            Self::Loop(x) => titled("loop", &[x.iterations]),
        }
    }
}
