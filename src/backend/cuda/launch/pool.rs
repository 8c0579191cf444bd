//! Pools, depthwise convolutions, and the gradient of a max pool.

use super::{Launcher, checked_size};
use crate::backend::cuda::params::{
    Divisor, PoolAxisParams, PoolParams, THREADS, UnpoolAxisParams, UnpoolParams,
};
use crate::compile::kernel::{Pool, PoolOp, Unpool};
use crate::error::Result;

impl Launcher<'_> {
    pub(super) fn pool(&self, pool: &Pool) -> Result<()> {
        let mut axes = [PoolAxisParams::default(); 3];
        for (to, axis) in axes.iter_mut().zip(pool.axes) {
            *to = PoolAxisParams {
                output: Divisor::new(self.count(axis.output)?),
                input: self.count(axis.input)? as u32,
                kernel: self.count(axis.kernel)? as u32,
                padding: self.count(axis.padding)? as u32,
                step: checked_size([axis.step])? as u32,
                dilation: checked_size([axis.dilation])? as u32,
            };
        }
        let lengths = pool.axes.iter().map(|axis| axis.output).chain([pool.images, pool.channels]);
        let count = checked_size(lengths.map(|length| self.layout.size(length)))?;
        let params = PoolParams {
            input: self.view(&pool.input)?.start,
            weights: if let PoolOp::Depthwise(weights) = pool.op {
                self.buffer(weights)
            } else {
                0
            },
            output: self.buffer(pool.output),
            epilogue: self.epilogue(&pool.epilogue)?,
            axes,
            channels: Divisor::new(self.count(pool.channels)?),
            count: count as u32,
            takes_maximum: matches!(pool.op, PoolOp::Max).into(),
        };
        self.launch(&self.functions().pool, [count.div_ceil(THREADS), 1], &params)
    }

    pub(super) fn unpool(&self, unpool: &Unpool) -> Result<()> {
        let mut axes = [UnpoolAxisParams::default(); 3];
        for (to, axis) in axes.iter_mut().zip(unpool.axes) {
            *to = UnpoolAxisParams {
                input: Divisor::new(self.count(axis.input)?),
                output: self.count(axis.output)? as u32,
                kernel: self.count(axis.kernel)? as u32,
                padding: self.count(axis.padding)? as u32,
                step: checked_size([axis.step])? as u32,
                dilation: checked_size([axis.dilation])? as u32,
            };
        }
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
        self.launch(&self.functions().unpool, [count.div_ceil(THREADS), 1], &params)
    }
}
