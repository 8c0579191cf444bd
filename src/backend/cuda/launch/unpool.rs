//! The gradient of a max pool.

use super::{Frame, total};
use crate::backend::cuda::params::{self, Divisor, THREADS};
use crate::compile::kernel::Unpool;
use crate::error::Result;

impl Frame<'_> {
    pub(super) fn unpool(&self, unpool: &Unpool) -> Result<()> {
        let mut axes = [params::UnpoolAxis::default(); 3];
        for (to, axis) in axes.iter_mut().zip(unpool.axes) {
            *to = params::UnpoolAxis {
                input: Divisor::new(self.count(axis.input)?),
                output: self.count(axis.output)? as u32,
                kernel: self.count(axis.kernel)? as u32,
                padding: self.count(axis.padding)? as u32,
                step: total([axis.step])? as u32,
                dilation: total([axis.dilation])? as u32,
            };
        }
        let lengths = unpool.axes.iter().map(|axis| axis.input);
        let lengths = lengths.chain([unpool.images, unpool.channels]);
        let (count, [x, y, dy]) =
            (total(lengths.map(|length| self.layout.size(length)))?, &unpool.operands);
        let params = params::Unpool {
            operands: [self.view(x)?.start, self.view(y)?.start, self.view(dy)?.start],
            output: self.buffer(unpool.output),
            axes,
            channels: Divisor::new(self.count(unpool.channels)?),
            count: count as u32,
        };
        self.launch(&self.functions().unpool, [count.div_ceil(THREADS), 1], &params)
    }
}
