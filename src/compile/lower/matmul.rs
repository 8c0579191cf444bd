//! Matrix products: B is packed into panels, and A is read in place.

use super::{BufferKind, Lowering};
use crate::compile::fusion::{Chain, Stage};
use crate::compile::kernel::{BufferId, Kernel, MatMul, Pack, Packing, SizeId, Unpacked};
use crate::compile::program::nominal;
use crate::compile::strided::{Strided, with_last};
use crate::graph::{NodeId, Op};
use crate::tensor::{DType, Dim, element_count};

pub(super) struct Operands {
    pub(super) rows: Strided,
    pub(super) k_offsets: Strided,
    /// `[.., k, n]`, in which `k` may be several axes.
    pub(super) matrices: Strided,
    /// The number of axes before `k`.
    pub(super) batch_rank: usize,
    /// As for [`Pack`].
    pub(super) taps: Dim,
    pub(super) winograd_size: Option<[SizeId; 2]>,
}

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, last: NodeId, chain: Chain) -> Strided {
        let (a, matrices, inner) =
            (self.operand(chain.head, 0), self.operand(chain.head, 1), chain.columns);
        let (a, taps) = self.before_flattening(chain.head, &matrices).unwrap_or((a, Dim::ONE));
        // With one matrix for all rows, the result's rows lie in memory as those of A do.
        let order = a.order().filter(|order| matrices.shape.len() == 2 && order[inner] == inner);
        let order = order.unwrap_or_else(|| (0..=inner).collect());
        let row_starts = |value: &Strided| value.transposed(&order).leading(inner);
        let operands = Operands {
            rows: row_starts(&a),
            k_offsets: a.axes(inner..inner + 1),
            batch_rank: matrices.shape.len() - 2,
            matrices,
            taps,
            winograd_size: None,
        };
        let output = self.buffer_in_order(last, &order);
        self.emit_matmul(operands, chain, &output, Dim::ZERO, row_starts);
        output
    }

    /// Flattening a channels-last tensor for a linear layer would move every element in each run.
    /// The weights are packed in that order instead, with the pixels as their taps.
    fn before_flattening(&self, matmul: NodeId, weights: &Strided) -> Option<(Strided, Dim)> {
        let flat = &self.nodes[self.nodes[matmul].operands[0]];
        let (Op::Reshape(_), [rows, k], [_, _]) =
            (&flat.op, &flat.ty.shape[..], &weights.shape[..])
        else {
            return None;
        };
        let x = self.values.get(&flat.operands[0]).filter(|x| x.shape.len() > 2)?;
        let stored = x.transposed(&with_last(1, x.shape.len()));
        // The pixels' axes may be named, but packing comes before any run has given their sizes.
        let (k, channels) = (k.as_usize()?, x.shape[1].as_usize()?);
        let suits = x.shape[0] == *rows
            && (stored.is_dense() && !x.is_dense() && k > 0 && k.is_multiple_of(channels))
            && (self.stage_of(weights) == Stage::Assign && weights.is_dense_along(0));
        Some((stored.reshaped(&flat.ty.shape).filter(|_| suits)?, (k / channels).into()))
    }

    pub(super) fn emit_matmul(
        &mut self,
        Operands { rows, k_offsets, matrices, batch_rank, taps, winograd_size }: Operands,
        chain: Chain,
        output: &Strided,
        epilogue_stride: Dim,
        row_starts: impl Fn(&Strided) -> Strided,
    ) {
        let (m, last) = (element_count(&rows.shape[batch_rank..]), matrices.shape.len() - 1);
        let (k, n) =
            (element_count(&matrices.shape[batch_rank..last]), matrices.shape[last].clone());
        let (matrix_shape, batch) = ([k.clone(), n.clone()], matrices.shape[..batch_rank].to_vec());
        let mut matrices = matrices;
        if !(self.target.packs_on_the_fly && matrices.is_dense_along(last)) {
            matrices = self.reshaped(&matrices, &[&batch[..], &matrix_shape].concat());
        }
        let is_used_once = self.stage_of(&matrices) == self.out.buffers[output.buffer].stage;
        let unpacked = (is_used_once && taps.is(1) && winograd_size.is_none())
            .then(|| self.unpacked(&matrices, batch_rank, &m));
        let unpacked = unpacked.flatten();
        let b = match unpacked {
            Some(_) => matrices.buffer,
            None => {
                let matrices = self.reshaped(&matrices, &[&batch[..], &matrix_shape].concat());
                self.packed(&matrices, taps)
            }
        };
        let kernel = MatMul {
            a: self.view(&rows),
            k_offsets: self.view(&Strided { offset: Dim::ZERO, ..k_offsets.clone() }),
            b,
            b_dtype: DType::F32,
            epilogue: self.epilogue(chain, &row_starts),
            epilogue_stride: self.size(&epilogue_stride),
            batch: self.size(&element_count(&batch)),
            m: self.size(&m),
            whole_m: self.size(&m),
            k: self.size(&k),
            n: self.size(&n),
            output: self.view(&row_starts(output)),
            is_dense: k_offsets.is_dense() && self.spans_buffer(output) && unpacked.is_none(),
            is_batch_invariant: self.is_batch_invariant,
            unpacked,
            winograd_size,
        };
        self.emit(Kernel::MatMul(kernel));
    }

    /// If B is new in each run, packing it on the fly saves a pass through memory. That repeats for
    /// each block of the `m` rows, so if it takes a transpose it pays only for small `m`.
    fn unpacked(&mut self, matrices: &Strided, batch_rank: usize, m: &Dim) -> Option<Unpacked> {
        const MAX_ROWS_TO_TRANSPOSE: i64 = 512;
        let last = matrices.shape.len() - 1;
        let is_quick = matrices.is_dense_along(last) || nominal(m) <= MAX_ROWS_TO_TRANSPOSE;
        (self.target.packs_on_the_fly && is_quick).then(|| Unpacked {
            matrices: self.view(&matrices.leading(batch_rank)),
            rows: self.view(&Strided { offset: Dim::ZERO, ..matrices.axes(batch_rank..last) }),
            column_stride: self.size(&matrices.strides[last]),
        })
    }

    fn packed(&mut self, matrices: &Strided, taps: Dim) -> BufferId {
        let key = (matrices.clone(), taps.clone());
        if let Some(&packed) = self.packed_copies.get(&key) {
            return packed;
        }
        let batch_rank = matrices.shape.len() - 2;
        let (k, n) = (&matrices.shape[batch_rank], &matrices.shape[batch_rank + 1]);
        let (batch, width) =
            (element_count(&matrices.shape[..batch_rank]), self.target.panel_width);
        let has_whole_panels = n.as_usize().is_some_and(|n| n.is_multiple_of(width));
        if self.target.packs_row_major
            && has_whole_panels
            && taps.is(1)
            && self.fills_buffer(matrices)
        {
            return matrices.buffer;
        }
        let shape = [batch.clone(), (n + (width - 1)).floor_div(width), k.clone(), width.into()];
        let stage = self.stage_of(matrices);
        let output = self.buffer(BufferKind::Computed, stage, DType::F32, &shape).buffer;
        let kernel = Pack {
            matrices: self.view(&matrices.leading(batch_rank)),
            batch: self.size(&batch),
            k: self.axis(k, &matrices.strides[batch_rank]),
            n: self.axis(n, &matrices.strides[batch_rank + 1]),
            taps: self.size(&taps),
            output,
        };
        self.emit(Kernel::Pack(kernel));
        self.packed_copies.insert(key, output);
        if batch.is(1)
            && let Some(packing) =
                self.as_rearrangement(&matrices.axes(batch_rank..batch_rank + 2), &taps)
        {
            self.out.packings.insert(output, packing);
        }
        output
    }

    fn as_rearrangement(&self, matrix: &Strided, taps: &Dim) -> Option<Packing> {
        let (k, n, taps) =
            (matrix.shape[0].as_usize()?, matrix.shape[1].as_usize()?, taps.as_usize()?);
        let by_columns = taps > 1 || !matrix.is_dense();
        let dense = !by_columns || matrix.transposed(&[1, 0]).is_dense();
        (dense && k * n > 0 && self.spans_buffer(matrix)).then_some(Packing {
            k,
            n,
            by_columns,
            taps,
        })
    }
}
