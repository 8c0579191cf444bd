//! Reductions and functions of lines, which give each result a team of threads.

use super::{Frame, MANY_BLOCKS, total};
use crate::backend::cuda::functions::Function;
use crate::backend::cuda::params::{self, Divisor, THREADS, Team};
use crate::compile::Layout;
use crate::compile::kernel::{AroundAxis, Lines, Reduce};
use crate::error::Result;
use crate::graph::{BinaryOp, Composite, ReduceOp, Scalar};

const THREAD_BITS: u32 = THREADS.ilog2();
const WARP_BITS: u32 = 5;
/// A team is only as large as leaves each member about this many elements.
const ELEMENTS_PER_MEMBER: usize = 8;
/// A shorter axis is not worth a second launch.
const SHORTEST_CUT_LENGTH: usize = 512;
const MOST_PARTIAL_RESULTS: usize = 16 << 10;

fn bits_for(count: usize) -> u32 {
    count.next_power_of_two().ilog2()
}

/// Neighbouring threads always read neighbouring elements: along the axis, or else across it.
pub(super) fn team_for(length: usize, inner: usize) -> Team {
    let bits =
        bits_for(length / ELEMENTS_PER_MEMBER).min(THREAD_BITS - bits_for(inner).min(WARP_BITS));
    match inner {
        1 => Team { low: 0, high: bits },
        _ => Team { low: THREAD_BITS - bits, high: THREAD_BITS },
    }
}

fn size_of_team(team: Team) -> usize {
    1 << (team.high - team.low)
}

pub(super) fn blocks_for(results: usize, team: Team) -> usize {
    results.div_ceil(THREADS / size_of_team(team))
}

pub(super) fn scratch_bytes(reduce: &Reduce, layout: &Layout) -> usize {
    let may_be_cut = layout.size(reduce.input.length) >= SHORTEST_CUT_LENGTH;
    usize::from(may_be_cut) * MOST_PARTIAL_RESULTS * size_of::<i64>()
}

impl Frame<'_> {
    /// `[outer, length, inner]`, whose product fits the kernels' integers.
    pub(super) fn lengths(&self, around: &AroundAxis) -> Result<[usize; 3]> {
        let lengths =
            [self.count(around.outer)?, self.count(around.length)?, self.count(around.inner)?];
        total(lengths.map(|length| length.max(1))).map(|_| lengths)
    }

    pub(super) fn reduce(&self, reduce: &Reduce) -> Result<()> {
        let ([outer, length, inner], all) = (self.lengths(&reduce.input)?, self.functions());
        let (dtype, output) = (reduce.input.data.dtype, self.buffer(reduce.output));
        let fold = reduce.op.as_fold(dtype);
        let (function, op, start): (&Function<_>, _, _) = match fold {
            Some((op, Scalar::Float(start))) => (&all.reduce_floats, op, start.to_bits().into()),
            Some((op, Scalar::Int(start))) => (&all.reduce_ints, op, start),
            None if reduce.op == ReduceOp::ArgMax => (&all.find_position, BinaryOp::Max, 0),
            None => (&all.find_position, BinaryOp::Min, 0),
        };
        let launch = |input, length: usize, parts: usize, output| {
            let team = team_for(length, inner);
            let params = params::Reduce {
                input,
                output,
                start,
                inner: Divisor::new(inner),
                team,
                dtype: dtype as u32,
                op: op as u32,
                outer: outer as u32,
                length: length as u32,
                length_per_part: length.div_ceil(parts) as u32,
            };
            self.launch(function, [blocks_for(outer * inner, team), parts], &params)
        };
        let (input, team, results) =
            (self.view(&reduce.input.data)?.start, team_for(length, inner), (outer * inner).max(1));
        let parts = (2 * MANY_BLOCKS / blocks_for(results, team))
            .min(length / (size_of_team(team) * 4 * ELEMENTS_PER_MEMBER))
            .min(MOST_PARTIAL_RESULTS / results);
        if fold.is_none() || length < SHORTEST_CUT_LENGTH || parts < 2 {
            return launch(input, length, 1, output);
        }
        launch(input, length, parts, self.scratch)?;
        launch(self.scratch, parts, 1, output)
    }

    pub(super) fn lines(&self, lines: &Lines) -> Result<()> {
        let (count, length) = (self.count(lines.count)?, self.count(lines.length)?);
        let (function, epsilon) = match lines.function {
            Composite::Softmax => (0, 0.0),
            Composite::LogSoftmax => (1, 0.0),
            Composite::Normalize { epsilon } => (2, epsilon.get()),
        };
        let params = params::Lines {
            input: self.view(&lines.input)?.start,
            output: self.buffer(lines.output),
            epilogue: self.epilogue(&lines.epilogue)?,
            team: team_for(length, 1),
            function,
            count: count as u32,
            length: length as u32,
            epsilon,
        };
        self.launch(&self.functions().lines, [blocks_for(count, params.team), 1], &params)
    }
}
