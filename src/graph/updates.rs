//! Entries that write variables.

use super::{GraphBuilder, NodeId, Op, Value, reachable};
use crate::error::{Result, ensure};
use crate::tensor::{DType, Tensor};
use std::collections::HashSet;

/// Writes to variables, for a [training entry](GraphBuilder::training_entry) to make.
///
/// They are assign ops, built once. Each sees the variables as they were before the run, and they
/// take effect together or not at all.
#[derive(Clone, Debug, Default)]
#[must_use = "updates happen only in an entry that lists them"]
pub struct Updates {
    values: Vec<Value>,
    is_step: bool,
}

impl Updates {
    /// Combines two sets of updates, to be made together.
    pub fn and(mut self, other: Updates) -> Self {
        self.values.extend(other.values);
        Self { is_step: self.is_step || other.is_step, ..self }
    }

    /// Makes each run that commits these count in [`Trainer::steps`](crate::Trainer::steps), as an
    /// optimizer's do.
    pub fn counted_as_step(self) -> Self {
        Self { is_step: true, ..self }
    }

    /// For the other optimizers of an algorithm whose step runs several entries.
    pub(crate) fn uncounted(self) -> Self {
        Self { is_step: false, ..self }
    }
}

/// What a trainer needs to run an entry: its [`Updates`], and the seed of its random draws.
#[derive(Clone, Default)]
pub(crate) struct TrainingEffects {
    /// The nodes that write variables, and those that check for finite values.
    pub(crate) nodes: Vec<NodeId>,
    pub(crate) is_step: bool,
    pub(crate) seed: u64,
}

impl GraphBuilder {
    /// Makes an update that writes `value` to the variable.
    #[track_caller]
    pub fn assign(&mut self, variable: Value, value: Value) -> Result<Updates> {
        self.assign_together(&[(variable, value)])
    }

    /// Assigns to several variables of one shape, which one kernel then writes in one pass.
    #[track_caller]
    pub(crate) fn assign_together(&mut self, pairs: &[(Value, Value)]) -> Result<Updates> {
        let mut operands = Vec::new();
        for &(variable, value) in pairs {
            self.variable_name(variable)?;
            operands.extend([variable, self.broadcast(value, &self.shape(variable)?)?]);
        }
        Ok(Updates { values: vec![self.apply(Op::Update, &operands)?], is_step: false })
    }

    /// Gives the counter plus 1, and the update that stores that.
    #[track_caller]
    pub(crate) fn increment(&mut self, counter: Value) -> Result<(Value, Updates)> {
        let next = self.expr(counter + 1)?;
        Ok((next, self.assign(counter, next)?))
    }

    /// Lists the outputs of the batch norms in training mode, from node `first` on.
    pub(crate) fn norms_in_training(&self, first: NodeId) -> Vec<Value> {
        let causes = self.implied_updates.iter().map(|(cause, _)| *cause);
        let mut norms: Vec<_> = causes.filter(|&id| id >= first).map(|id| self.value(id)).collect();
        norms.dedup();
        norms
    }

    /// Refuses a run, before it writes anything, if `value` is NaN, infinite, or so large that its
    /// square is. The error calls it `subject`.
    #[track_caller]
    pub fn require_finite(&mut self, value: Value, subject: &str) -> Result<Updates> {
        let check = self.apply(Op::AssertFinite(subject.into()), &[value])?;
        Ok(Updates { values: vec![check], is_step: false })
    }

    /// Gives ones in the shape of `is_faulty`, and refuses the run with `reason` where that is true.
    /// If it depends only on variables, it is the restore that is refused.
    #[track_caller]
    pub(crate) fn refuse_where(&mut self, is_faulty: Value, reason: &str) -> Result<Value> {
        let faults = self.cast(is_faulty, DType::I64)?;
        let one = self.constant(Tensor::new(&[1f32], &[1])?)?;
        self.apply(Op::AssertZero(reason.into()), &[one, faults])
    }

    /// An [entry](Self::entry) that also writes variables, and so needs a
    /// [`Trainer`](crate::Trainer). Batch norms in training mode add their own updates.
    #[track_caller]
    pub fn training_entry(
        &mut self,
        name: &str,
        inputs: &[Value],
        outputs: &[(&str, Value)],
        updates: Updates,
    ) -> Result<()> {
        let roots = outputs.iter().map(|output| output.1).chain(updates.values.iter().copied());
        let roots =
            roots.map(|root| self.node(root).map(|_| root.node)).collect::<Result<Vec<_>>>()?;
        let is_used = reachable(self.nodes(), roots);
        let implied = self.implied_updates.iter().filter(|(cause, _)| is_used[*cause]);
        let updates = implied.fold(updates, |all, (_, more)| all.and(more.clone()));
        let mut nodes: Vec<NodeId> = updates.values.iter().map(|value| value.node).collect();
        nodes.sort_unstable();
        nodes.dedup();

        let mut written = HashSet::new();
        for update in nodes.iter().map(|&id| &self.nodes()[id]).filter(|node| node.op == Op::Update)
        {
            for &variable in update.operands.iter().step_by(2) {
                let variable = self.variable_name(self.value(variable))?;
                let is_first = written.insert(variable.clone());
                ensure!(is_first, InvalidGraph, "entry `{name}` writes `{variable}` twice");
            }
        }
        let effects = TrainingEffects { nodes, is_step: updates.is_step, seed: self.seed };
        self.add_entry(name, inputs, outputs, effects)
    }
}
