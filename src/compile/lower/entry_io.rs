//! Where an entry's inputs, outputs and state lie.

use super::{BufferKind, Lowering};
use crate::compile::fusion::Stage;
use crate::compile::kernel::BufferId;
use crate::compile::lowered::EntryIo;
use crate::compile::program::{OutputBuffer, StateBuffers};
use crate::compile::strided::Strided;
use crate::compile::working_graph::WorkingGraph;
use crate::graph::{Entry, NodeId, Op};
use crate::tensor::Dim;

impl Lowering<'_> {
    /// Gives each state a buffer for its full capacity. A state that is only appended to also has
    /// the strides of that capacity, so that its contents never move.
    pub(super) fn place_state(&mut self, graph: &WorkingGraph, entries: &[Entry]) {
        for ((entry, inputs), outputs) in entries.iter().zip(&graph.inputs).zip(&graph.outputs) {
            let io = inputs[entry.inputs().len()..].iter().zip(&outputs[entry.outputs().len()..]);
            for (state, (&input, &output)) in entry.state().iter().zip(io) {
                let (full, next) = (entry.full_shape(state), &self.nodes[output]);
                let mut value = self.buffer(BufferKind::State, Stage::Step, state.dtype(), &full);
                let grows = |axis: usize| entry.growth_of(&state.shape()[axis]).is_some();
                let appends = matches!(next.op, Op::Concat { axis } if (0..full.len()).all(|other| grows(other) == (other == axis)))
                    && next.operands[0] == input
                    && graph.inputs.iter().flatten().filter(|&&other| other == input).count() == 1;
                if appends {
                    self.appends.insert(output);
                    value.shape = state.shape().into();
                } else {
                    value = Strided::dense(value.buffer, value.dtype, state.shape());
                }
                self.values.insert(input, value);
            }
        }
    }

    pub(super) fn io(&mut self, entry: &Entry, inputs: &[NodeId], outputs: &[NodeId]) -> EntryIo {
        let (inputs, state) = inputs.split_at(entry.inputs().len());
        let (outputs, next_state) = outputs.split_at(entry.outputs().len());
        let mut io = EntryIo {
            inputs: inputs.iter().map(|id| self.values[id].buffer).collect(),
            outputs: outputs.iter().map(|&id| self.output(id)).collect(),
            ..EntryIo::default()
        };
        for (id, &next) in state.iter().zip(next_state) {
            let current = self.values[id].buffer;
            let appends = self.appends.contains(&next) && self.values[&next].buffer == current;
            let next = if appends { current } else { self.next_state(next, &io) };
            io.state.push(StateBuffers { current, next });
        }
        io
    }

    /// An output must lie in the arena, since it outlives the run's use of its inputs and bank.
    fn output(&mut self, id: NodeId) -> OutputBuffer {
        let value = self.values[&id].clone();
        let shape = value.shape.iter().map(|dim: &Dim| self.size(dim)).collect();
        let buffer = match self.is_result(&value) {
            true => value.buffer,
            false => self.dense_copy(&value, Stage::Step).buffer,
        };
        OutputBuffer { buffer, dtype: value.dtype, shape }
    }

    /// The kernel that computes the next state writes it in place, unless its buffer is taken.
    fn next_state(&mut self, id: NodeId, io: &EntryIo) -> BufferId {
        let value = self.values[&id].clone();
        let is_taken = io.outputs.iter().any(|output| output.buffer == value.buffer)
            || io.state.iter().any(|state| state.next == value.buffer);
        if self.is_result(&value) && !is_taken {
            return value.buffer;
        }
        let copy = self.buffer(BufferKind::Computed, Stage::Step, value.dtype, &value.shape);
        self.copy(&value, &copy);
        copy.buffer
    }

    fn is_result(&self, value: &Strided) -> bool {
        let buffer = &self.out.buffers[value.buffer];
        matches!(buffer.kind, BufferKind::Computed)
            && buffer.stage == Stage::Step
            && self.fills_buffer(value)
    }
}
