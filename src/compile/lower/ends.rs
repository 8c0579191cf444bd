//! Where an entry's inputs, outputs and state lie.

use super::{Contents, Lowering};
use crate::compile::draft::Draft;
use crate::compile::fusion::Stage;
use crate::compile::kernel::BufferId;
use crate::compile::lowered::Ends;
use crate::compile::program::{Output, StateBuffers};
use crate::compile::strided::Strided;
use crate::graph::{Entry, NodeId, Op};
use crate::tensor::Dim;

impl Lowering<'_> {
    /// Gives each state a buffer for its capacity. One that only grows at its end has the strides
    /// of that capacity too, so that what it holds never has to move.
    pub(super) fn place_state(&mut self, draft: &Draft, entries: &[Entry]) {
        for ((entry, inputs), outputs) in entries.iter().zip(&draft.inputs).zip(&draft.outputs) {
            let ends = inputs[entry.inputs().len()..].iter().zip(&outputs[entry.outputs().len()..]);
            for (state, (&input, &output)) in entry.state().iter().zip(ends) {
                let (full, next) = (entry.full_shape(state), &self.nodes[output]);
                let mut value = self.buffer(Contents::State, Stage::Step, state.dtype(), &full);
                let grows = |axis: usize| entry.growth_of(&state.shape()[axis]).is_some();
                let appends = matches!(next.op, Op::Concat { axis } if (0..full.len()).all(|other| grows(other) == (other == axis)))
                    && next.operands[0] == input
                    && draft.inputs.iter().flatten().filter(|&&other| other == input).count() == 1;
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

    pub(super) fn ends(&mut self, entry: &Entry, inputs: &[NodeId], outputs: &[NodeId]) -> Ends {
        let (inputs, state) = inputs.split_at(entry.inputs().len());
        let (outputs, next_state) = outputs.split_at(entry.outputs().len());
        let mut ends = Ends {
            inputs: inputs.iter().map(|id| self.values[id].buffer).collect(),
            outputs: outputs.iter().map(|&id| self.output(id)).collect(),
            ..Ends::default()
        };
        for (id, &next) in state.iter().zip(next_state) {
            let current = self.values[id].buffer;
            let appends = self.appends.contains(&next) && self.values[&next].buffer == current;
            let next = if appends { current } else { self.next_state(next, &ends) };
            ends.state.push(StateBuffers { current, next, bytes: self.out.buffers[current].bytes });
        }
        ends
    }

    /// An output must lie in the arena: it outlives the run's inputs and its pin.
    fn output(&mut self, id: NodeId) -> Output {
        let value = self.values[&id].clone();
        let shape = value.shape.iter().map(|dim: &Dim| self.size(dim)).collect();
        let buffer = match self.is_result(&value) {
            true => value.buffer,
            false => self.dense_copy(&value, Stage::Step).buffer,
        };
        Output { buffer, dtype: value.dtype, shape }
    }

    /// The kernel that makes a next value writes it where it stays, unless that buffer is taken.
    fn next_state(&mut self, id: NodeId, ends: &Ends) -> BufferId {
        let value = self.values[&id].clone();
        let is_taken = ends.outputs.iter().any(|output| output.buffer == value.buffer)
            || ends.state.iter().any(|state| state.next == value.buffer);
        if self.is_result(&value) && !is_taken {
            return value.buffer;
        }
        let copy = self.buffer(Contents::Computed, Stage::Step, value.dtype, &value.shape);
        self.copy(&value, &copy);
        copy.buffer
    }

    fn is_result(&self, value: &Strided) -> bool {
        let buffer = &self.out.buffers[value.buffer];
        matches!(buffer.contents, Contents::Computed)
            && buffer.stage == Stage::Step
            && self.is_own(value)
    }
}
