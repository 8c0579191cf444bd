//! The memory that a model or a trainer would take, from its compiled plan.

use super::engine::{largest_piece, restore_sizes};
use super::recompute::recompute_to_fit;
use super::sizes::NamedSizes;
use super::state::state_bytes;
use super::{Options, RestorePolicy};
use crate::backend::Sizing;
use crate::checkpoint::ReadBuffers;
use crate::compile::{Compiled, compile};
use crate::device::Device;
use crate::error::{Result, error, quoted};
use crate::graph::{Entry, Graph, Op, RESERVED, Structure, TensorInfo};
use crate::memory::{ALIGNMENT, human_bytes, page_bytes};
use crate::tensor::element_count;
use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;

/// Bytes by kind, from [`Model::estimate`](crate::Model::estimate) or
/// [`Trainer::estimate`](crate::Trainer::estimate). It prints as a table.
///
/// They are those of the ledger at its peak. The program's own code and heap come on top, and so do
/// the caller's inputs and a GPU's context.
///
/// ```
/// use steadygraph::{Model, Options};
///
/// # let mut g = steadygraph::GraphBuilder::new();
/// # let x = g.input("x", steadygraph::DType::F32, steadygraph::shape!["batch"])?;
/// # let scale = g.variable("scale", steadygraph::Tensor::new(&[1f32], &[])?)?;
/// # let y = g.mul(x, scale)?;
/// # g.entry("main", &[x], &[("y", y)])?;
/// # let graph = g.seal()?;
/// let estimate = Model::estimate(&graph, &Options::default(), &[("batch", 1 << 20)])?;
/// assert!(estimate.arena_bytes >= 4 << 20 && !estimate.fits(1 << 20));
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[derive(Clone)]
#[non_exhaustive]
pub struct Estimate {
    /// The variables, in the types that they are stored in, and the graph's constants.
    pub weights_bytes: usize,
    /// What packed and derived weights add to those.
    pub packed_bytes: usize,
    /// The bank that a model restores into.
    pub standby_bytes: usize,
    /// Activations and outputs. Each further session has its own.
    pub arena_bytes: usize,
    /// Recurrent state and caches. Each further session has its own.
    pub state_bytes: usize,
    /// The weights' gradients.
    pub gradients_bytes: usize,
    /// The optimizer's averages.
    pub optimizer_bytes: usize,
    /// The buffers for restores, and for passing data to and from a GPU.
    pub buffers_bytes: usize,
    /// The sum of the fields above.
    pub total_bytes: usize,
    /// The part of the sum that processes with [shared banks](crate::FollowOptions::shared) take once
    /// between them: the two banks, and the buffers for restores. It is 0 for a trainer.
    pub shareable_bytes: usize,
    /// The peak while a trainer resumes or restores, for which it gives its arenas up. It is no part
    /// of the sum, and is 0 for a model.
    pub resume_bytes: usize,
    /// The least limit on its device under which all of that fits.
    pub least_limit_bytes: usize,
    sizes: Vec<(String, usize)>,
    estimator: Arc<Estimator>,
}

/// The part of an estimate that does not depend on the sizes.
struct Estimator {
    graph: Arc<Structure>,
    compiled: Compiled,
    sizing: Box<dyn Sizing>,
    threads: usize,
    is_on_host: bool,
    is_in_place: bool,
    trains: bool,
}

/// The sizes of some blocks, on the host and on the device.
#[derive(Clone, Default)]
struct Blocks([Vec<usize>; 2]);

impl Blocks {
    fn new(on_host: &[usize], on_device: &[usize]) -> Self {
        let pages = |&bytes: &usize| bytes.div_ceil(page_bytes()).saturating_mul(page_bytes());
        Self([on_host, on_device].map(|blocks| blocks.iter().map(pages).collect()))
    }

    fn and(mut self, other: &Self) -> Self {
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| own.extend(other));
        self
    }

    fn bytes(&self) -> usize {
        self.0.iter().flatten().fold(0, |sum, &block| sum.saturating_add(block))
    }
}

impl Estimate {
    pub(super) fn new(
        graph: &Graph,
        options: &Options,
        trains: bool,
        sizes: &[(&str, usize)],
    ) -> Result<Self> {
        let sizing = options.sizing()?;
        let estimator = Arc::new(Estimator {
            graph: Arc::clone(&graph.structure),
            compiled: compile(&graph.structure, sizing.target(), options.weight_dtype()?)?,
            threads: options.thread_count()?,
            sizing,
            is_on_host: options.device == Device::Cpu,
            is_in_place: options.restore_policy == RestorePolicy::InPlace,
            trains,
        });
        estimator.check_names(sizes.iter().map(|size| size.0))?;
        for entry in estimator.entries() {
            named_sizes(entry, sizes)?.check(entry)?;
        }
        estimator.estimate(sizes, 0)
    }

    /// The largest value of one named size, such as `batch`, at which the work fits a limit on its
    /// device. The other sizes stay as they were given. It is `None` if not even 1 fits.
    pub fn largest(&self, size: &str, limit_bytes: usize) -> Result<Option<usize>> {
        const MOST: usize = u32::MAX as usize;
        self.estimator.check_names([size].into_iter())?;
        let mut others = self.sizes();
        others.retain(|other| other.0 != size);
        let fits = |value| {
            let estimate = self.estimator.estimate(&[&others[..], &[(size, value)]].concat(), 0);
            estimate.is_ok_and(|estimate| estimate.least_limit_bytes <= limit_bytes)
        };
        // A smaller run never needs more.
        let (mut fitting, mut too_large) = (0, MOST + 1);
        while too_large - fitting > 1 {
            let middle = fitting.midpoint(too_large);
            *(if fits(middle) { &mut fitting } else { &mut too_large }) = middle;
        }
        Ok((fitting > 0).then_some(fitting))
    }

    /// Whether the work fits a limit on its device, if need be by a trainer's recomputing
    /// activations, which it does by itself. [`least_limit_bytes`](Self::least_limit_bytes) and
    /// [`largest`](Self::largest) are without that.
    pub fn fits(&self, limit_bytes: usize) -> bool {
        let fits = |estimate: &Self| estimate.least_limit_bytes <= limit_bytes;
        let fits_recomputing = || {
            let shortfall = self.least_limit_bytes - limit_bytes;
            self.estimator.estimate(&self.sizes(), shortfall).is_ok_and(|estimate| fits(&estimate))
        };
        fits(self) || (self.estimator.trains && fits_recomputing())
    }

    fn sizes(&self) -> Vec<(&str, usize)> {
        self.sizes.iter().map(|(name, value)| (name.as_str(), *value)).collect()
    }

    pub(crate) fn kinds(&self) -> [(&'static str, usize); 8] {
        [
            ("weights", self.weights_bytes),
            ("packed", self.packed_bytes),
            ("standby", self.standby_bytes),
            ("arena", self.arena_bytes),
            ("state", self.state_bytes),
            ("gradients", self.gradients_bytes),
            ("optimizer", self.optimizer_bytes),
            ("buffers", self.buffers_bytes),
        ]
    }
}

/// Picks the sizes that the entry has.
fn named_sizes(entry: &Entry, sizes: &[(&str, usize)]) -> Result<NamedSizes> {
    let own = sizes.iter().copied().filter(|size| entry.size_names().any(|name| name == size.0));
    let mut named = NamedSizes::new(entry);
    named.set(entry, &own.collect::<Vec<_>>()).map(|()| named)
}

fn bytes_of(variable: &TensorInfo) -> usize {
    element_count(variable.shape()).as_usize().unwrap_or(0) * variable.dtype().size()
}

impl Estimator {
    fn entries(&self) -> &[Entry] {
        if self.trains { &self.graph.entries } else { &self.graph.entries[..1] }
    }

    fn check_names<'a>(&self, mut names: impl Iterator<Item = &'a str>) -> Result<()> {
        let known: BTreeSet<&str> = self.entries().iter().flat_map(Entry::size_names).collect();
        let Some(unknown) = names.find(|name| !known.contains(name)) else { return Ok(()) };
        Err(error!(InvalidArgument, "no size is called `{unknown}`; there are {}", quoted(known)))
    }

    /// The working memory of a restore.
    fn staging(&self) -> Blocks {
        let (assign, piece) = (&self.compiled.assign, largest_piece(&self.compiled, &*self.sizing));
        let arena = if assign.kernels.is_empty() {
            0
        } else {
            self.sizing.arena_bytes(assign, &assign.layout())
        };
        let [on_host, on_device] =
            self.sizing.restore_bytes(restore_sizes(&self.compiled, piece, self.threads));
        Blocks::new(&[ReadBuffers::window_bytes(piece)], &[arena])
            .and(&Blocks::new(&on_host, &on_device))
    }

    /// Where a restore puts the new weights, if they are `f32` in the checkpoint.
    fn second_copy(&self) -> Blocks {
        if !self.is_in_place {
            return Blocks::new(&[], &[self.compiled.bank_bytes]);
        }
        let copies = self
            .graph
            .variables
            .iter()
            .map(|variable| bytes_of(variable).next_multiple_of(ALIGNMENT));
        let former = if self.compiled.assign.may_refuse() { self.compiled.bank_bytes } else { 0 };
        Blocks::new(&[copies.sum(), former], &[])
    }

    /// The arenas, the states, and the buffers for transfers. Training steps try to do with
    /// `shortfall` fewer bytes.
    fn workspaces(&self, sizes: &[(&str, usize)], shortfall: usize) -> Result<[Blocks; 3]> {
        let mut all: [Blocks; 3] = Default::default();
        for (entry, program) in self.entries().iter().zip(&self.compiled.steps) {
            let (sizes, mut layout) = (named_sizes(entry, sizes)?, program.layout());
            let bound = program.bind(&mut layout, &|name| sizes.get(name));
            bound.ok_or_else(|| {
                error!(InvalidArgument, "with {sizes} a size overflows or is undefined")
            })?;
            let state = state_bytes(entry, program, &sizes);
            let [page_locked, on_device] =
                if state > 0 { self.sizing.edit_bytes(1) } else { [0; 2] };
            let mut arena = self.sizing.arena_bytes(program, &layout);
            if entry.trains() && (1..arena).contains(&shortfall) {
                let smaller = recompute_to_fit(program, &sizes, &*self.sizing, arena - shortfall);
                arena = smaller.map_or(arena, |step| step.arena_bytes);
            }
            let own = [
                Blocks::new(&[], &[arena]),
                Blocks::new(&[], &[state]),
                Blocks::new(
                    &[self.sizing.transfer_bytes(program, &layout), page_locked],
                    &[on_device],
                ),
            ];
            all.iter_mut().zip(&own).for_each(|(all, own)| *all = std::mem::take(all).and(own));
        }
        Ok(all)
    }

    /// All gradients lie in the arena until the step has checked that they are finite.
    fn gradient_bytes(&self) -> usize {
        let nodes = &self.graph.nodes;
        let steps = self.entries().iter().filter(|entry| entry.updates.is_step);
        let updates = steps.flat_map(|entry| &entry.updates.nodes).map(|&id| &nodes[id]);
        let updates = updates.filter(|node| node.op == Op::Update);
        let targets = updates.flat_map(|node| node.operands.iter().step_by(2));
        let written = targets.filter_map(|&id| match nodes[id].op {
            Op::Variable(index) => Some(&self.graph.variables[index]),
            _ => None,
        });
        written.filter(|variable| !variable.name().starts_with(RESERVED)).map(bytes_of).sum()
    }

    fn estimate(self: &Arc<Self>, sizes: &[(&str, usize)], shortfall: usize) -> Result<Estimate> {
        let Compiled { bank_bytes, constant_bytes, .. } = self.compiled;
        let (weights, [arenas, states, transfers]) =
            (Blocks::new(&[], &[bank_bytes, constant_bytes]), self.workspaces(sizes, shortfall)?);
        let (staging, second_copy) = (self.staging(), self.second_copy());
        let running = weights.clone().and(&arenas).and(&states).and(&transfers);
        let restoring = if self.trains { weights.clone() } else { running.clone() }
            .and(&staging)
            .and(&second_copy);
        // A trainer has staging buffers only at its start, before it has an arena.
        let total_bytes = match self.trains {
            true => running.bytes().max(weights.bytes() + staging.bytes()),
            false => restoring.bytes(),
        };
        let counted = |blocks: &Blocks| match self.is_on_host {
            true => blocks.bytes(),
            false => self.sizing.reserved_bytes(&blocks.0[1]),
        };

        let (mut optimizer_bytes, mut given_bytes) = (0, 0);
        for (variable, location) in self.graph.variables.iter().zip(&self.compiled.weights) {
            let is_optimizers = variable.name().starts_with(RESERVED);
            let bytes = bytes_of(variable) / variable.dtype().size() * location.dtype.size();
            *(if is_optimizers { &mut optimizer_bytes } else { &mut given_bytes }) += bytes;
        }
        let packed_bytes = bank_bytes.saturating_sub(optimizer_bytes + given_bytes);
        let standby_bytes = if self.trains || self.is_in_place { 0 } else { second_copy.bytes() };
        let gradients_bytes = self.gradient_bytes().min(arenas.bytes());
        let others = [weights.bytes(), standby_bytes, arenas.bytes(), states.bytes()];
        Ok(Estimate {
            weights_bytes: weights.bytes() - packed_bytes - optimizer_bytes,
            packed_bytes,
            standby_bytes,
            arena_bytes: arenas.bytes() - gradients_bytes,
            state_bytes: states.bytes(),
            gradients_bytes,
            optimizer_bytes,
            buffers_bytes: others.into_iter().fold(total_bytes, usize::saturating_sub),
            total_bytes,
            shareable_bytes: match self.trains {
                true => 0,
                false => Blocks::new(&[], &[bank_bytes]).and(&second_copy).and(&staging).bytes(),
            },
            resume_bytes: if self.trains { restoring.bytes() } else { 0 },
            least_limit_bytes: counted(&running).max(counted(&restoring)),
            sizes: sizes.iter().map(|&(name, value)| (name.into(), value)).collect(),
            estimator: Arc::clone(self),
        })
    }
}

impl fmt::Display for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds = self.kinds().into_iter().filter(|kind| kind.1 > 0);
        kinds.try_for_each(|(kind, bytes)| writeln!(f, "{:>10}  {kind}", human_bytes(bytes)))?;
        write!(f, "{:>10}  in all", human_bytes(self.total_bytes))?;
        if self.resume_bytes > self.total_bytes {
            write!(f, ", and {} while it resumes", human_bytes(self.resume_bytes))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Estimate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.kinds()).entry(&"total", &self.total_bytes).finish()
    }
}
