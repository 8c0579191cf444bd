//! A session: what one thread needs to run a model.

#[cfg(feature = "cuda")]
use super::device_output::DeviceOutput;
use super::inputs::in_order;
use super::weights::Bank;
use super::workspace::Workspace;
use super::{Model, Outputs, Version};
use crate::backend::BankAccess;
#[cfg(feature = "cuda")]
use crate::backend::cuda::ForeignStreams;
use crate::error::{Result, ensure};
use crate::graph::{Entry, mix};
use crate::memory::{PagedCache, SwapReader};
use crate::seed::Seed;
use crate::tensor::{Extents, Tensor, TensorView};
use std::fmt;
use std::panic::Location;
use std::sync::atomic::Ordering::Relaxed;

/// Runs one entry of a model, in an arena of its own.
///
/// The arena grows to the largest run so far. A *warm* run, one that needs no more than that or
/// than was [reserved](Self::reserve), allocates nothing, even at a shape that is new.
///
/// If the graph has [state](crate::Graph::with_state), the session keeps it. A refused run leaves
/// it as it was.
///
/// ```
/// use steadygraph::{Model, Options, TensorView};
///
/// # let mut g = steadygraph::GraphBuilder::new();
/// # let x = g.input("x", steadygraph::DType::F32, steadygraph::shape!["batch"])?;
/// # let scale = g.variable("scale", steadygraph::Tensor::new(&[1f32], &[])?)?;
/// # let y = g.mul(x, scale)?;
/// # g.entry("main", &[x], &[("y", y)])?;
/// # let graph = g.seal()?;
/// let mut session = Model::new(&graph, Options::default())?.session()?;
/// session.reserve(&[("batch", 256)])?;
/// let outputs = session.run(&[TensorView::new(&[1f32, 2.0], &[2])?])?;
/// assert_eq!(outputs.named("y")?.as_slice::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), steadygraph::Error>(())
/// ```
pub struct Session {
    weights: SwapReader<Bank>,
    workspace: Workspace,
    on_swap: OnSwap,
    /// The version of the last run.
    version: Version,
    /// For how many more runs a pin lasts that [`OnSwap::Pin`] has made.
    pinned_for: u64,
    seed: Seed,
    runs_since_seed: u64,
}

/// What becomes of a session's state when the weights are replaced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnSwap {
    /// The new weights go on from the state that the old ones made.
    #[default]
    Keep,
    /// The first run that finds new weights resets the state, even if it is then refused.
    Reset,
    /// The session stays on the weights that it began with, as [`Session::pin`] does, until its
    /// state is reset, it is unpinned, or it has made this many runs. Then it takes the newest,
    /// and stays on those.
    Pin(u64),
}

impl Session {
    pub(super) fn new(
        model: &Model,
        entry: usize,
        line: &'static Location<'static>,
    ) -> Result<Self> {
        let owner = model.0.owner.part("session", line);
        let seed = model.0.options.seed.map_or_else(Seed::from_system, |seed| {
            // Not `seed + earlier`, since workers are often given consecutive seeds.
            let earlier = model.0.engine.sessions_made.fetch_add(1, Relaxed);
            Seed::Given(if earlier == 0 { mix(1, seed) } else { mix(mix(0, seed), earlier) })
        });
        Ok(Self {
            weights: model.reader(&owner),
            workspace: Workspace::new(&model.0.engine, entry, &owner)?,
            on_swap: OnSwap::default(),
            version: Version::default(),
            pinned_for: 0,
            seed,
            runs_since_seed: 0,
        })
    }

    /// Runs the entry on the live weights, with the inputs in the entry's order. They may be on the
    /// host or on the model's GPU. The outputs are complete, and last until the next call.
    ///
    /// It waits for no restore but one that is [in place](crate::RestorePolicy::InPlace).
    pub fn run(&mut self, inputs: &[TensorView<'_>]) -> Result<Outputs<'_>> {
        self.run_into(inputs, &[])
    }

    /// [`run`](Self::run) with the inputs by name, in any order. Each must be given exactly once.
    /// For up to 16 inputs, ordering them allocates nothing.
    pub fn run_named(&mut self, inputs: &[(&str, TensorView<'_>)]) -> Result<Outputs<'_>> {
        let ordered = in_order(self.entry(), inputs)?;
        self.run(&ordered)
    }

    /// Makes the next run wait, on the GPU, for the work that writes its inputs.
    #[doc(hidden)]
    #[cfg(feature = "cuda")]
    pub fn run_after(&mut self, streams: &ForeignStreams<'_>) -> Result<()> {
        self.workspace.queue.run_after(streams)
    }

    /// A run on a GPU, whose outputs stay there and outlast the next run. It also gives their version
    /// and that of the state.
    #[doc(hidden)]
    #[cfg(feature = "cuda")]
    pub fn run_to_device_outputs(
        &mut self,
        inputs: &[TensorView<'_>],
    ) -> Result<(Vec<DeviceOutput>, [Version; 2])> {
        let mut copies = Vec::new();
        let outputs = self.run_with(inputs, None, |workspace| {
            workspace.ask_for_copies(inputs).map(|made| copies = made)
        })?;
        Ok((copies, [outputs.version, outputs.state_version]))
    }

    /// Refuses the run, before it changes anything, unless the outputs at these positions will have
    /// these shapes.
    #[doc(hidden)]
    #[inline(always)]
    pub fn run_into(
        &mut self,
        inputs: &[TensorView<'_>],
        shapes: &[(usize, Extents)],
    ) -> Result<Outputs<'_>> {
        self.run_with(inputs, None, |workspace| {
            let mut shapes = shapes.iter();
            shapes
                .try_for_each(|(position, shape)| workspace.check_output(inputs, *position, shape))
        })
    }

    /// Runs a decoding step, whose keys and values go to the cache.
    pub(crate) fn run_with_cache(
        &mut self,
        inputs: &[TensorView<'_>],
        cache: &mut PagedCache,
    ) -> Result<Outputs<'_>> {
        self.run_with(inputs, Some(cache), |_| Ok(()))
    }

    /// `before` sees the state that the run will start from, and may refuse it.
    #[inline(always)]
    fn run_with(
        &mut self,
        inputs: &[TensorView<'_>],
        cache: Option<&mut PagedCache>,
        before: impl FnOnce(&mut Workspace) -> Result<()>,
    ) -> Result<Outputs<'_>> {
        let pin = match self.on_swap {
            OnSwap::Pin(runs @ 1..) if !self.weights.is_pinned() => Some(runs),
            _ => None,
        };
        if let Some(runs) = pin {
            self.weights.pin();
            self.pinned_for = runs;
        }
        let bank = self.weights.read();
        if !bank.has_layout_of(&self.workspace.engine) {
            self.workspace.switch_to(&bank.engine);
        }
        if self.on_swap == OnSwap::Reset
            && bank.version != self.version
            && self.workspace.state.has_run()
        {
            self.workspace.reset_state();
        }
        let (key, version) = (mix(self.seed.get(), self.runs_since_seed), bank.version);
        let outcome = bank.intact().and_then(|weights| {
            before(&mut self.workspace)?;
            let bank = BankAccess::ReadOnly { bank: weights, version: version.sequence() };
            self.workspace.run(bank, inputs, (cache, key))
        });
        drop(bank);
        outcome.inspect_err(|_| pin.into_iter().for_each(|_| self.unpin()))?;
        (self.version, self.runs_since_seed) = (version, self.runs_since_seed + 1);
        match self.pinned_for {
            0 => {}
            1 => self.unpin(),
            _ => self.pinned_for -= 1,
        }
        let state_version = self.workspace.state.oldest_version(version);
        Ok(Outputs { workspace: &self.workspace, version, state_version })
    }

    pub(crate) fn profile(
        &mut self,
        inputs: &[TensorView<'_>],
        budget: std::time::Duration,
    ) -> Result<Vec<super::TimedKernel>> {
        self.run(inputs)?;
        let live = self.weights.read();
        let bank = BankAccess::ReadOnly { bank: live.intact()?, version: live.version.sequence() };
        self.workspace.profile(bank, inputs, budget)
    }

    /// Leaves the outputs of later runs on the model's GPU, where by default they are copied to the
    /// host. On the CPU it changes nothing.
    pub fn keep_outputs_on_device(&mut self, keep: bool) {
        self.workspace.keep_outputs_on_device(keep);
    }

    /// Takes the memory for runs up to these named sizes now, so that all of them are warm. Sizes
    /// that the state sets are taken at their capacity.
    pub fn reserve(&mut self, sizes: &[(&str, usize)]) -> Result<()> {
        self.workspace.reserve(sizes)
    }

    /// Gives the arena back, and the memory of a state that has been reset. The next run takes what
    /// it needs.
    pub fn trim(&mut self) {
        self.workspace.trim();
    }

    /// Restarts the random draws: they depend on the seed and on the runs since.
    ///
    /// Without it or [`Options::seed`](crate::Options::seed), the seed comes from the system, and
    /// anew in a forked child.
    pub fn seed(&mut self, seed: u64) {
        (self.seed, self.runs_since_seed) = (Seed::Given(mix(1, seed)), 0);
    }

    /// Keeps this session on the live version until [`unpin`](Self::unpin), for example through an
    /// episode. One restore can go ahead meanwhile. The one after it needs the pinned bank, and
    /// times out. In a forked child, a pin ends if a restore needs its bank before the session has run.
    pub fn pin(&mut self) -> Version {
        self.weights.pin();
        self.pinned_for = 0;
        self.weights.read().version
    }

    /// Lets runs use the live version again.
    pub fn unpin(&mut self) {
        self.weights.unpin();
        self.pinned_for = 0;
    }

    /// Chooses what becomes of the state when the weights are replaced.
    pub fn on_swap(&mut self, policy: OnSwap) {
        self.end_own_pin();
        self.on_swap = policy;
    }

    /// Starts the state again: zeros, with each growing size at 0. The next run may have another
    /// batch size.
    pub fn reset_state(&mut self) {
        self.end_own_pin();
        self.workspace.reset_state();
    }

    /// Zeroes one environment's part of the state, as when its episode ends. The environments lie
    /// along the axis whose length comes from the inputs.
    pub fn reset_state_of(&mut self, environment: usize) -> Result<()> {
        let Workspace { state, queue, .. } = &mut self.workspace;
        state.reset_environments(&mut **queue, [environment].into_iter(), |count| {
            let exists = environment < count;
            ensure!(exists, InvalidArgument, "there is no environment {environment} among {count}");
            Ok(())
        })
    }

    /// [`reset_state_of`](Self::reset_state_of) for each environment whose flag is set, such as
    /// the `done` flags of a vectorised environment. There must be one flag for each.
    pub fn reset_state_where(&mut self, done: &[bool]) -> Result<()> {
        let (Workspace { state, queue, .. }, flags) = (&mut self.workspace, done.len());
        state.reset_environments(&mut **queue, (0..flags).filter(|&index| done[index]), |count| {
            ensure!(
                flags == count,
                InvalidArgument,
                "the mask has {flags} flag(s), and the state has {count} environment(s)"
            );
            Ok(())
        })
    }

    /// A copy of the state, in the order of [`Entry::state`]. There is none before the first run
    /// after a reset, since its shape is not known yet.
    pub fn state(&self) -> Result<Option<Vec<Tensor>>> {
        self.workspace.state.read()
    }

    /// Replaces the state, in the order of [`Entry::state`]. If a GPU fails meanwhile, it is reset.
    pub fn set_state(&mut self, state: &[TensorView<'_>]) -> Result<()> {
        self.workspace.set_state(state)
    }

    /// The entry that this session runs.
    pub fn entry(&self) -> &Entry {
        self.workspace.entry()
    }

    fn end_own_pin(&mut self) {
        if self.pinned_for > 0 {
            self.unpin();
        }
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Session").field("entry", self.entry()).finish_non_exhaustive()
    }
}
