//! Pools, depthwise convolutions, and the gradient of a max pool.

use super::{Launcher, checked_size};
use crate::backend::cuda::params::{Divisor, PoolParams, THREADS, UnpoolParams, WindowParams};
use crate::compile::kernel::{Pool, PoolOp, PoolWindow, SizeId, Unpool};
use crate::error::Result;

/// Gives an axis's length in the tensor that a kernel writes, and in the one that it reads.
type Lengths = fn(PoolWindow) -> [SizeId; 2];

impl Launcher<'_> {
    fn windows(&self, axes: [PoolWindow; 3], lengths: Lengths) -> Result<[WindowParams; 3]> {
        let mut all = [WindowParams::default(); 3];
        for (to, axis) in all.iter_mut().zip(axes) {
            let [written, read] = lengths(axis);
            *to = WindowParams {
                written: Divisor::new(self.count(written)?),
                read: self.count(read)? as u32,
                kernel: self.count(axis.kernel)? as u32,
                padding: self.count(axis.padding)? as u32,
                step: checked_size([axis.step])? as u32,
                dilation: checked_size([axis.dilation])? as u32,
            };
        }
        Ok(all)
    }

    pub(super) fn pool(&self, pool: &Pool) -> Result<()> {
        let axes = self.windows(pool.axes, |axis| [axis.output, axis.input])?;
        let lengths = pool.axes.iter().map(|axis| axis.output).chain([pool.images, pool.channels]);
        let count = checked_size(lengths.map(|length| self.layout.size(length)))?;
        let params = PoolParams {
            input: self.view(&pool.input)?.start,
            weights: match pool.op {
                PoolOp::Depthwise(weights) => self.buffer(weights),
                PoolOp::Max | PoolOp::Sum => 0,
            },
            output: self.buffer(pool.output),
            epilogue: self.epilogue(&pool.epilogue)?,
            axes,
            channels: Divisor::new(self.count(pool.channels)?),
            count: count as u32,
            takes_maximum: matches!(pool.op, PoolOp::Max).into(),
        };
        self.launch(&self.functions().pool()?.pool, [count.div_ceil(THREADS), 1], &params)
    }

    pub(super) fn unpool(&self, unpool: &Unpool) -> Result<()> {
        let axes = self.windows(unpool.axes, |axis| [axis.input, axis.output])?;
        let lengths = unpool.axes.iter().map(|axis| axis.input);
        let lengths = lengths.chain([unpool.images, unpool.channels]);
        let (count, [x, y, dy]) =
            (checked_size(lengths.map(|length| self.layout.size(length)))?, &unpool.operands);
        let params = UnpoolParams {
            operands: [self.view(x)?.start, self.view(y)?.start, self.view(dy)?.start],
            output: self.buffer(unpool.output),
            axes,
            channels: Divisor::new(self.count(unpool.channels)?),
            count: count as u32,
        };
        self.launch(&self.functions().unpool()?.unpool, [count.div_ceil(THREADS), 1], &params)
    }
}
