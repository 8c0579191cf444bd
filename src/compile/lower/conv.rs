//! Convolutions and pools. Their results are stored channels-last, which the ops in between keep.
//!
//! A convolution is an implicit GEMM: a matrix product whose rows are windows of the input.

use super::matmul::Operands;
use super::{BufferKind, Lowering};
use crate::compile::fusion::{Chain, Stage};
use crate::compile::kernel::{Kernel, Pool, PoolOp, PoolWindow, Reduce, Unpool};
use crate::compile::program::nominal;
use crate::compile::strided::{AxisOrder, Strided, with_last};
use crate::graph::{Node, NodeId, Op, ReduceOp, WindowAxis};
use crate::tensor::{DType, Dim, element_count};

pub(super) fn is_depthwise(conv: &Node, nodes: &[Node]) -> bool {
    let weight = &nodes[conv.operands[1]].ty.shape;
    matches!(conv.op, Op::Conv { groups, .. } if groups > 1 && weight[0] == groups.into() && weight[1].is(1))
}

impl Lowering<'_> {
    pub(super) fn conv(
        &mut self,
        last: NodeId,
        chain: Chain,
        strides: &[WindowAxis],
        groups: usize,
    ) -> Strided {
        let weight = self.operand(chain.head, 1);
        let (rank, kernel) = (weight.shape.len(), &weight.shape[2..]);
        if is_depthwise(&self.nodes[chain.head], self.nodes) {
            let weights = self.whole_buffer(&weight.transposed(&with_last(0, rank)));
            return self.emit_pool(last, chain, PoolOp::Depthwise(weights), kernel, strides);
        }
        let x = self.padded(self.nodes[chain.head].operands[0], strides);
        let output = self.result_in_order(last, &with_last(1, rank));

        let (groups, inputs) = (Dim::from(groups), &weight.shape[1]);
        let outputs = weight.shape[0].floor_div(&groups);
        // From `[batch, channels, ..]` to `[groups, batch, ..]`.
        let row_starts = |value: &Strided, channels: &Dim| {
            let mut order: AxisOrder = [1, 0].into_iter().chain(3..=rank).chain([2]).collect();
            // In the gradient of a weight, the batch is the contiguous axis.
            order[1..rank].rotate_left(x.strides[0].is(1).into());
            value.split(1, &groups, channels).transposed(&order).leading(rank)
        };
        let (mut starts, mut window) = (x.clone(), x.axes(1..rank));
        window.shape = weight.shape[1..].into();
        for (axis, stride) in (2..).zip(strides) {
            starts.shape[axis] = output.shape[axis].clone();
            starts.strides[axis] = &x.strides[axis] * stride.step;
            window.strides[axis - 1] = &x.strides[axis] * stride.dilation;
        }
        // A window is read in memory order, and the weights are packed to match.
        let (mut taps, mut order): (_, AxisOrder) = (Dim::ONE, (0..rank - 1).collect());
        if x.strides[1].is(1) && !inputs.is(1) {
            order = with_last(0, rank - 1);
            (window, taps) = (window.transposed(&order), element_count(kernel));
        }
        let flat = [groups.clone(), outputs.clone(), element_count(&weight.shape[1..])];
        let (matrices, taps) = match weight.reshaped(&flat) {
            Some(flat) => (flat.transposed(&[0, 2, 1]), taps),
            None => {
                let k_axes = order.iter().map(|axis| axis + 2);
                let order: AxisOrder = [0].into_iter().chain(k_axes).chain([1]).collect();
                (weight.split(0, &groups, &outputs).transposed(&order), Dim::ONE)
            }
        };
        let rows = row_starts(&starts, inputs);
        let is_wide = |channels: &Dim| channels.as_usize().is_some_and(|n| n >= 32 && n % 16 == 0);
        let suits_winograd = self.target.has_winograd
            && matches!(kernel, [height, width] if height.is(3) && width.is(3))
            && strides.iter().all(|stride| stride.step == 1 && stride.dilation == 1)
            && (groups.is(1) && x.strides[1].is(1) && !x.strides[0].is(1))
            && (is_wide(inputs) && is_wide(&outputs));
        let winograd_size =
            suits_winograd.then(|| [2, 3].map(|axis| self.size(&output.shape[axis])));
        let operands =
            Operands { rows, k_offsets: window, matrices, batch_rank: 1, taps, winograd_size };
        let row_starts = |value: &Strided| row_starts(value, &outputs);
        match x.strides[0].is(1) && self.suits_split_k(&operands, chain, &output) {
            true => self.emit_split_k(operands, chain, &output, row_starts),
            false => self.emit_matmul(operands, chain, &output, outputs.clone(), row_starts),
        }
        output
    }

    /// Whether the gradient of a weight is small beside what each image adds to it.
    fn suits_split_k(&self, operands: &Operands, chain: Chain, output: &Strided) -> bool {
        const MIN_PIXELS: i64 = 256;
        let Operands { rows, k_offsets, matrices, taps, .. } = operands;
        // With named sizes, the products could turn out far larger than the images.
        let pixels = element_count(&k_offsets.shape[1..]).fixed().unwrap_or(0);
        self.target.packs_on_the_fly
            && (rows.shape[0].is(1) && taps.is(1) && !k_offsets.shape[0].is(1))
            && pixels >= MIN_PIXELS.max(nominal(&element_count(&rows.shape)) / 2)
            && matrices.is_dense_along(matrices.shape.len() - 1)
            && self.out.buffers[output.buffer].stage == Stage::Step
            && (self.spans_buffer(output) && !chain.has_epilogue())
    }

    /// Multiplies image by image, and adds the products. So threads share the images and not the few
    /// rows, and each reads only the images that it has computed itself.
    fn emit_split_k(
        &mut self,
        mut operands: Operands,
        chain: Chain,
        output: &Strided,
        row_starts: impl Fn(&Strided) -> Strided,
    ) {
        let Operands { rows, k_offsets, matrices, .. } = &mut operands;
        let (images, each) = (k_offsets.shape[0].clone(), element_count(&output.shape));
        (rows.shape[0], rows.strides[0]) = (images.clone(), k_offsets.strides[0].clone());
        *k_offsets = k_offsets.axes(1..k_offsets.shape.len());
        if matrices.shape.len() == 3 {
            *matrices = matrices.split(1, &images, &element_count(&k_offsets.shape));
        }
        *matrices = matrices.axes(1..matrices.shape.len());
        let shape = [images.clone(), each.clone()];
        let products = self.buffer(BufferKind::Computed, Stage::Step, DType::F32, &shape);
        self.emit_matmul(
            operands,
            chain,
            &Strided { buffer: products.buffer, ..output.clone() },
            Dim::ZERO,
            |value| {
                let mut starts = row_starts(value);
                (starts.shape[0], starts.strides[0]) = (images.clone(), each.clone());
                starts
            },
        );
        let input = self.split_at_axis(products, 0);
        self.emit(Kernel::Reduce(Reduce { op: ReduceOp::Sum, input, output: output.buffer }));
    }

    pub(super) fn pool(
        &mut self,
        last: NodeId,
        chain: Chain,
        op: ReduceOp,
        kernel: &[Dim],
        strides: &[WindowAxis],
    ) -> Strided {
        let op = if op == ReduceOp::Max { PoolOp::Max } else { PoolOp::Sum };
        self.emit_pool(last, chain, op, kernel, strides)
    }

    fn emit_pool(
        &mut self,
        last: NodeId,
        chain: Chain,
        op: PoolOp,
        kernel: &[Dim],
        strides: &[WindowAxis],
    ) -> Strided {
        let (x, rank) = (self.operand(chain.head, 0), kernel.len() + 2);
        let order = with_last(1, rank);
        let (input, output) =
            (self.dense(x.transposed(&order)), self.buffer_in_order(last, &order));
        let kernel = Pool {
            op,
            input: self.view(&input),
            images: self.size(&x.shape[0]),
            axes: self.window_axes([&x, &output], kernel, strides),
            channels: self.size(&x.shape[1]),
            epilogue: self.epilogue(chain, |value| value.transposed(&order).leading(rank - 1)),
            output: output.buffer,
        };
        self.emit(Kernel::Pool(kernel));
        output
    }

    pub(super) fn unpool(&mut self, id: NodeId, kernel: &[Dim], strides: &[WindowAxis]) -> Strided {
        let (order, [x, y]) =
            (with_last(1, kernel.len() + 2), [0, 1].map(|at| self.operand(id, at)));
        let operands = [0, 1, 2].map(|position| {
            let dense = self.dense(self.operand(id, position).transposed(&order));
            self.view(&dense)
        });
        let output = self.buffer_in_order(id, &order);
        let kernel = Unpool {
            operands,
            images: self.size(&x.shape[0]),
            axes: self.window_axes([&x, &y], kernel, strides),
            channels: self.size(&x.shape[1]),
            output: output.buffer,
        };
        self.emit(Kernel::Unpool(kernel));
        output
    }

    /// Missing axes come first, with length 1.
    fn window_axes(
        &mut self,
        [x, y]: [&Strided; 2],
        kernel: &[Dim],
        strides: &[WindowAxis],
    ) -> [PoolWindow; 3] {
        let (zero, one) = (self.size(&Dim::ZERO), self.size(&Dim::ONE));
        let unit = PoolWindow {
            input: one,
            output: one,
            kernel: one,
            padding: zero,
            step: 1,
            dilation: 1,
        };
        let mut axes = [unit; 3];
        for (index, (axis, stride)) in axes[3 - kernel.len()..].iter_mut().zip(strides).enumerate()
        {
            *axis = PoolWindow {
                input: self.size(&x.shape[index + 2]),
                output: self.size(&y.shape[index + 2]),
                kernel: self.size(&kernel[index]),
                padding: self.size(&stride.padding[0]),
                step: stride.step,
                dilation: stride.dilation,
            };
        }
        axes
    }
}
