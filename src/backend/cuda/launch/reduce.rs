//! Reductions and row-wise kernels, which give each result a group of threads.

use super::{Launcher, MANY_BLOCKS, checked_size};
use crate::backend::cuda::functions::Function;
use crate::backend::cuda::params::{
    Divisor, ReduceParams, RowWiseParams, THREADS, ThreadGroup, dtype_code,
};
use crate::compile::Layout;
use crate::compile::kernel::{Reduce, RowWise, SplitAtAxis};
use crate::error::Result;
use crate::graph::{BinaryOp, Composite, ReduceOp, Scalar};

const THREAD_BITS: u32 = THREADS.ilog2();
const WARP_BITS: u32 = 5;
/// A group is only so large that each thread gets about this many elements.
const ELEMENTS_PER_THREAD: usize = 8;
/// A shorter axis is not worth a second launch.
const MIN_SPLIT_LENGTH: usize = 512;
const MAX_PARTIAL_RESULTS: usize = 16 << 10;

fn bits_for(count: usize) -> u32 {
    count.next_power_of_two().ilog2()
}

/// Neighbouring threads always read neighbouring elements: along the axis, or else across it.
pub(super) fn group_for(length: usize, inner: usize) -> ThreadGroup {
    let bits =
        bits_for(length / ELEMENTS_PER_THREAD).min(THREAD_BITS - bits_for(inner).min(WARP_BITS));
    match inner {
        1 => ThreadGroup { low: 0, high: bits },
        _ => ThreadGroup { low: THREAD_BITS - bits, high: THREAD_BITS },
    }
}

fn group_size(group: ThreadGroup) -> usize {
    1 << (group.high - group.low)
}

pub(super) fn blocks_for(results: usize, group: ThreadGroup) -> usize {
    results.div_ceil(THREADS / group_size(group))
}

pub(super) fn scratch_bytes(reduce: &Reduce, layout: &Layout) -> usize {
    let may_be_split = layout.size(reduce.input.length) >= MIN_SPLIT_LENGTH;
    usize::from(may_be_split) * MAX_PARTIAL_RESULTS * size_of::<i64>()
}

impl Launcher<'_> {
    /// `[outer, length, inner]`, whose product fits the kernels' integers.
    pub(super) fn lengths(&self, around: &SplitAtAxis) -> Result<[usize; 3]> {
        let lengths =
            [self.count(around.outer)?, self.count(around.length)?, self.count(around.inner)?];
        checked_size(lengths.map(|length| length.max(1))).map(|_| lengths)
    }

    pub(super) fn reduce(&self, reduce: &Reduce) -> Result<()> {
        let ([outer, length, inner], all) =
            (self.lengths(&reduce.input)?, self.functions().reduce()?);
        let (dtype, output) = (reduce.input.view.dtype, self.buffer(reduce.output));
        let fold = reduce.op.as_fold(dtype);
        let (function, op, start): (&Function<_>, _, _) = match fold {
            Some((op, Scalar::Float(start))) => (&all.reduce_floats, op, start.to_bits().into()),
            Some((op, Scalar::Int(start))) => (&all.reduce_ints, op, start),
            None if reduce.op == ReduceOp::ArgMax => (&all.arg_reduce, BinaryOp::Max, 0),
            None => (&all.arg_reduce, BinaryOp::Min, 0),
        };
        let launch = |input, length: usize, splits: usize, output| {
            let group = group_for(length, inner);
            let params = ReduceParams {
                input,
                output,
                start,
                inner: Divisor::new(inner),
                group,
                dtype: dtype_code(dtype).into(),
                op: op as u32,
                outer: outer as u32,
                length: length as u32,
                length_per_split: length.div_ceil(splits) as u32,
            };
            self.launch(function, [blocks_for(outer * inner, group), splits], &params)
        };
        let (input, group, results) = (
            self.view(&reduce.input.view)?.start,
            group_for(length, inner),
            (outer * inner).max(1),
        );
        let splits = (2 * MANY_BLOCKS / blocks_for(results, group))
            .min(length / (group_size(group) * 4 * ELEMENTS_PER_THREAD))
            .min(MAX_PARTIAL_RESULTS / results);
        if fold.is_none() || length < MIN_SPLIT_LENGTH || splits < 2 {
            return launch(input, length, 1, output);
        }
        launch(input, length, splits, self.scratch)?;
        launch(self.scratch, splits, 1, output)
    }

    pub(super) fn rowwise(&self, rowwise: &RowWise) -> Result<()> {
        let (count, length) = (self.count(rowwise.count)?, self.count(rowwise.length)?);
        let (function, epsilon) = match rowwise.function {
            Composite::Softmax => (0, 0.0),
            Composite::LogSoftmax => (1, 0.0),
            Composite::Normalize { epsilon } => (2, epsilon.get()),
            Composite::RmsNormalize { epsilon } => (3, epsilon.get()),
        };
        let params = RowWiseParams {
            input: self.view(&rowwise.input)?.start,
            output: self.buffer(rowwise.output),
            epilogue: self.epilogue(&rowwise.epilogue)?,
            group: group_for(length, 1),
            function,
            count: count as u32,
            length: length as u32,
            epsilon,
        };
        self.launch(
            &self.functions().rowwise()?.rowwise,
            [blocks_for(count, params.group), 1],
            &params,
        )
    }
}
