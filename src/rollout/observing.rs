//! How an agent's graph takes observations, and hands them to a network.

use super::Spaces;
use super::normalization::{Normalization, Statistics};
use crate::error::{Result, ensure, error, quoted};
use crate::graph::{Graph, GraphBuilder, RESERVED, Value};
use crate::tensor::{DType, Dim, fixed_extents};

/// Adds an input for a batch of rows of this type and shape.
pub(super) fn batch_input(
    g: &mut GraphBuilder,
    name: &str,
    (dtype, row_shape): (DType, Vec<usize>),
) -> Result<Value> {
    let lengths = row_shape.into_iter().map(Dim::from);
    g.input(name, dtype, &Vec::from_iter([Dim::from("batch")].into_iter().chain(lengths)))
}

/// Adds an input with one float for each row. Its name cannot be that of an observation's part.
pub(super) fn floats_input(g: &mut GraphBuilder, name: &str) -> Result<Value> {
    batch_input(g, &format!("{RESERVED}{name}"), (DType::F32, Vec::new()))
}

/// Adds an input for a setting that may change with each step.
pub(super) fn setting_input(g: &mut GraphBuilder, name: &str) -> Result<Value> {
    g.input(&format!("{RESERVED}{name}"), DType::F32, &[])
}

/// The inputs for a batch of observations, and what networks see of them.
pub(super) struct Observed {
    pub(super) inputs: Vec<Value>,
    /// Each part by name, normalised if the agent does that.
    parts: Vec<(String, Value)>,
}

/// Makes the inputs for observations, all with the same running statistics.
pub(super) struct Observer<'a> {
    spaces: &'a Spaces,
    pub(super) statistics: Statistics,
}

impl<'a> Observer<'a> {
    pub(super) fn new(
        g: &mut GraphBuilder,
        spaces: &'a Spaces,
        normalization: Normalization,
    ) -> Result<Self> {
        spaces.action.check()?;
        ensure!(!spaces.observations.is_empty(), InvalidArgument, "an observation needs a part");
        Ok(Self { spaces, statistics: Statistics::new(g, spaces, normalization)? })
    }

    pub(super) fn current(&self, g: &mut GraphBuilder) -> Result<Observed> {
        self.observe(g, "")
    }

    pub(super) fn next(&self, g: &mut GraphBuilder) -> Result<Observed> {
        self.observe(g, &format!("{RESERVED}next."))
    }

    fn observe(&self, g: &mut GraphBuilder, prefix: &str) -> Result<Observed> {
        let (mut inputs, mut parts) = (Vec::new(), Vec::new());
        for (index, (name, space)) in self.spaces.observations.iter().enumerate() {
            let input = batch_input(g, &format!("{prefix}{name}"), space.layout())?;
            inputs.push(input);
            parts.push((name.clone(), self.statistics.normalize(g, index, input)?));
        }
        Ok(Observed { inputs, parts })
    }
}

impl Observed {
    /// The network's inputs: parts of the observation, by name if there are several, and then
    /// `action` if it is given.
    pub(super) fn inputs_of(
        &self,
        g: &mut GraphBuilder,
        network: &Graph,
        action: Option<Value>,
    ) -> Result<Vec<Value>> {
        let inputs = network.entries()[0].inputs();
        let count = inputs.len().saturating_sub(action.is_some().into());
        ensure!(
            count == 1 || (count > 1 && self.parts.len() > 1),
            InvalidArgument,
            "the network must take one batch of observations{}, not {inputs:?}",
            if action.is_some() { " and then the actions" } else { "" }
        );
        let mut values = Vec::new();
        for input in &inputs[..count] {
            // The exporter puts the argument's name before the keys of a dict.
            let names = [input.name(), input.name().split_once('.').map_or("", |it| it.1)];
            let named = names.iter().find_map(|name| self.parts.iter().find(|it| it.0 == *name));
            let only = self.parts.first().filter(|_| self.parts.len() == 1);
            let &(_, mut value) = named.or(only).ok_or_else(|| {
                let (name, known) = (input.name(), quoted(self.parts.iter().map(|it| &it.0)));
                error!(InvalidArgument, "the network takes `{name}`, and observations have {known}")
            })?;
            if !g.dtype(value)?.is_float() || input.dtype().is_float() {
                value = g.cast(value, input.dtype())?;
            }
            // A network may take a single number with an axis for it or without.
            let (own, wanted) = (g.shape(value)?, input.shape().get(1..).and_then(fixed_extents));
            let is_single = |shape: &[usize]| shape.iter().all(|&length| length == 1);
            if let Some(wanted) = wanted.filter(|wanted| is_single(wanted))
                && own[1..].iter().all(|length| length.is(1))
            {
                let shape = own[..1].iter().cloned().chain(wanted.into_iter().map(Dim::from));
                value = g.reshape(value, &Vec::from_iter(shape))?;
            }
            values.push(value);
        }
        values.extend(action);
        Ok(values)
    }
}
