//! Declaring that an output is the next value of an input.

use super::{Condition, Entry, Graph, Structure, TensorInfo};
use crate::error::{Result, ensure, error, quoted};
use crate::tensor::Dim;
use std::sync::Arc;

/// What sessions keep from one run to the next, such as a recurrent state or a cache of keys and
/// values. See [`Graph::with_state`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct State {
    pairs: Vec<(String, String)>,
    capacities: Vec<(String, usize)>,
}

impl State {
    /// Starts a declaration with no state in it.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes `output` the value that `input` has in the next run. It starts as zeros.
    ///
    /// The names may be patterns, as in `carry("past.*", "present.*")`, where one `*` stands for the
    /// same text on both sides. The inputs that match become state in the graph's order. If an
    /// input really has the `*` in its name, only that input is meant.
    pub fn carry(mut self, input: &str, output: &str) -> Self {
        self.pairs.push((input.into(), output.into()));
        self
    }

    /// Lets a named size of the state start at 0 and grow to `most`. A run that would pass that is
    /// refused.
    pub fn capacity(mut self, size: &str, most: usize) -> Self {
        self.capacities.push((size.into(), most.min(i64::MAX as usize)));
        self
    }
}

/// A named size that the state sets, and not the inputs.
#[derive(Clone)]
pub(crate) struct Growth {
    pub(crate) name: String,
    pub(crate) capacity: usize,
    /// The size's value in the next run.
    pub(crate) next: Dim,
}

impl Graph {
    /// The same graph with some inputs and outputs turned into state, which stays in the session:
    /// runs neither take nor give them. An output that appends to its input does so in place.
    /// Training entries are left out, since only a [`Model`](crate::Model) keeps state.
    ///
    /// ```
    /// # use steadygraph::{DType, GraphBuilder, Model, Options, State, TensorView, shape};
    /// let mut builder = GraphBuilder::new();
    /// let new = builder.input("new", DType::F32, shape![1])?;
    /// let past = builder.input("past", DType::F32, shape!["length"])?;
    /// let all = builder.concat(&[past, new], 0)?;
    /// let mean = builder.mean(all, &[0])?;
    /// builder.entry("main", &[new, past], &[("mean", mean), ("all", all)])?;
    /// let state = State::new().carry("past", "all").capacity("length", 100);
    /// let graph = builder.seal()?.with_state(&state)?;
    ///
    /// let mut session = Model::new(&graph, Options::default())?.session()?;
    /// session.run(&[TensorView::new(&[1f32], &[1])?])?;
    /// let outputs = session.run(&[TensorView::new(&[2f32], &[1])?])?;
    /// assert_eq!(outputs.named("mean")?.as_slice::<f32>()?, [1.5]);
    /// # Ok::<(), steadygraph::Error>(())
    /// ```
    pub fn with_state(&self, state: &State) -> Result<Graph> {
        if self.entries().iter().any(Entry::trains) {
            return self.without_training()?.with_state(state);
        }
        let mut entries = self.entries().to_vec();
        for (input, output) in &state.pairs {
            let inputs = self.entries().iter().flat_map(Entry::inputs).map(TensorInfo::name);
            let is_pattern = input.contains('*') && !inputs.clone().any(|name| name == input);
            let mut found = false;
            for entry in &mut entries {
                found |= match is_pattern {
                    true => entry.carry_matching(input, output)?,
                    false => entry.carry(input, output)?,
                };
            }
            ensure!(found, InvalidArgument, "no input `{input}` is left among {}", quoted(inputs));
        }
        for (size, capacity) in &state.capacities {
            let mut found = false;
            for entry in &mut entries {
                found |= entry.let_grow(size, *capacity);
            }
            ensure!(found, InvalidArgument, "no axis of the state has the length `{size}`");
        }
        for entry in &mut entries {
            entry.leave_dummies_empty();
            entry.check_next_state(&self.structure)?;
        }
        let Structure { nodes, variables, naming, .. } = &*self.structure;
        let structure = Structure::new(nodes.clone(), variables.clone(), entries, naming.clone())?;
        Ok(Graph { structure: Arc::new(structure), initial: Arc::clone(&self.initial) })
    }
}

impl Entry {
    /// Carries each input that matches a pattern, and says whether any did.
    fn carry_matching(&mut self, input: &str, output: &str) -> Result<bool> {
        let has_one_star = |pattern: &str| pattern.matches('*').count() == 1;
        ensure!(
            has_one_star(input) && has_one_star(output),
            InvalidArgument,
            "the patterns `{input}` and `{output}` need one `*` each, as in `past.*` and `present.*`"
        );
        let (prefix, suffix) = input.split_once('*').unwrap_or_default();
        let pairs = Vec::from_iter(self.inputs.iter().filter_map(|info| {
            let matched = info.name().strip_prefix(prefix)?.strip_suffix(suffix)?;
            Some((info.name().to_owned(), output.replace('*', matched)))
        }));
        for (input, output) in &pairs {
            self.carry(input, output)?;
        }
        Ok(!pairs.is_empty())
    }

    /// Turns an input and an output into state, and says whether this entry has the input.
    fn carry(&mut self, input: &str, output: &str) -> Result<bool> {
        let Some(position) = self.inputs.iter().position(|info| info.name() == input) else {
            return Ok(false);
        };
        let names = self.outputs.iter().map(TensorInfo::name);
        let next = names.clone().position(|name| name == output).ok_or_else(|| {
            let names = quoted(names);
            error!(InvalidArgument, "no output `{output}` is left among {names}, for `{input}`")
        })?;
        self.state.push(self.inputs.remove(position));
        self.next_state.push(self.outputs.remove(next));
        Ok(true)
    }

    /// Lets a named size grow, and says whether this entry's state has that size.
    fn let_grow(&mut self, name: &str, capacity: usize) -> bool {
        let pairs = self.state.iter().zip(&self.next_state);
        let mut dims = pairs.flat_map(|(now, next)| now.shape().iter().zip(next.shape()));
        let Some((_, next)) = dims.find(|(dim, _)| dim.name() == Some(name)) else { return false };
        self.growths.retain(|growth| growth.name != name);
        self.growths.push(Growth { name: name.into(), capacity, next: next.clone() });
        true
    }

    /// A state that is its own next value stays zeros, so a length that nothing sets may be 0.
    fn leave_dummies_empty(&mut self) {
        let pairs = self.state.iter().zip(&self.next_state);
        let dims =
            pairs.filter(|(now, next)| now.node == next.node).flat_map(|(now, _)| now.shape());
        let is_given = |dim: &Dim| self.inputs.iter().any(|input| input.shape().contains(dim));
        let is_shared =
            |dim: &Dim| self.state.iter().filter(|it| it.shape().contains(dim)).count() > 1;
        let unset =
            dims.filter(|dim| !is_given(dim) && !is_shared(dim) && self.growth_of(dim).is_none());
        for name in Vec::from_iter(unset.filter_map(Dim::name).map(String::from)) {
            self.let_grow(&name, 0);
        }
    }

    /// Checks that each next value fits its input, or leaves that to the runs.
    fn check_next_state(&mut self, graph: &Structure) -> Result<()> {
        for (now, next) in self.state.iter().zip(&self.next_state) {
            let mismatch = || error!(InvalidArgument, "{next} cannot be the next value of {now}");
            if now.dtype() != next.dtype() || now.shape().len() != next.shape().len() {
                return Err(mismatch());
            }
            for (dim, given) in now.shape().iter().zip(next.shape()) {
                let growth = self.growth_of(dim);
                // A state's place is fixed, so a length such as `past + 1` must not follow a growing size.
                let steady =
                    |name: &str| self.growths.iter().all(|it| it.name != name).then_some(1);
                let is_given = self.inputs.iter().any(|input| input.shape().contains(dim));
                let is_set = growth.is_some()
                    || dim.fixed().is_some()
                    || (is_given && dim.evaluate(&steady).is_some());
                ensure!(
                    is_set,
                    InvalidArgument,
                    "no input sets the length `{dim}` of the state {now}; give it a `capacity`"
                );
                let wanted = growth.map_or(dim, |growth| &growth.next);
                match (given - wanted).fixed() {
                    Some(0) => {}
                    Some(_) => return Err(mismatch()),
                    None => self.conditions.push((
                        Condition::equal(given.clone(), wanted.clone()),
                        graph.nodes[next.node].origin.clone(),
                    )),
                }
            }
        }
        Ok(())
    }

    /// Whether every input with this named size is also an output.
    pub(crate) fn only_passes_through(&self, size: &str) -> bool {
        let has_size = |input: &&TensorInfo| input.shape().iter().any(|it| it.name() == Some(size));
        let mut inputs = self.inputs.iter().filter(has_size).peekable();
        inputs.peek().is_some()
            && inputs.all(|input| self.outputs.iter().any(|output| output.node == input.node))
    }

    /// Whether a state never has an element.
    pub(crate) fn is_always_empty(&self, state: &TensorInfo) -> bool {
        state.shape().iter().any(|dim| self.growth_of(dim).is_some_and(|it| it.capacity == 0))
    }

    pub(crate) fn growth_of(&self, dim: &Dim) -> Option<&Growth> {
        self.growths.iter().find(|growth| dim.name() == Some(&growth.name))
    }

    /// A state's shape with each growing size at its capacity.
    pub(crate) fn full_shape(&self, state: &TensorInfo) -> Vec<Dim> {
        let full = |dim: &Dim| self.growth_of(dim).map_or(dim.clone(), |g| g.capacity.into());
        state.shape().iter().map(full).collect()
    }
}
