//! A private copy of a graph's variables, which its training entries write in place.

use super::engine::Engine;
use super::inputs::in_order;
use super::trainer_state::{RECORD_PREFIX, TrainerState};
use super::weights::{Bank, Banks, Installer};
use super::workspace::Workspace;
use super::{Estimate, Options, Outputs, RestorePolicy, RestoreReport, Version};
use crate::backend::BankAccess;
#[cfg(feature = "cuda")]
use crate::backend::cuda::ForeignStreams;
use crate::checkpoint::discover::{self, Query};
use crate::checkpoint::publish::resumable::{COUNTERS_KEY, resumable_before};
use crate::checkpoint::{
    self, Binding, InMemory, Publisher, ReadBuffers, Reader, Stamp, WeightSource,
};
use crate::device::{Precision, describe_precision};
use crate::error::{ErrorKind, Result};
use crate::graph::{Entry, Graph, InitialValue, InitialWeights, RESERVED, mix};
use crate::memory::{Owner, Usage};
use crate::seed::Seed;
use crate::tensor::{Tensor, TensorView};
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

/// Runs any entry of a graph, and is the only way to run those that write variables.
///
/// A warm step allocates nothing. One whose gradient is not finite is refused, and changes
/// nothing. A checkpoint holds the weights, the optimizer, the random state and the step, so a run
/// that resumes from one goes on bit for bit as if it had not stopped.
///
/// ```
/// use steadygraph::{DType, GraphBuilder, Options, TensorView, Trainer, nn, shape};
///
/// let mut g = GraphBuilder::new();
/// let x = g.input("x", DType::F32, shape!["batch", 1])?;
/// let y = nn::Linear::new(&mut g, "line", 1, 1)?.forward(&mut g, x)?;
/// g.entry("predict", &[x], &[("y", y)])?;
///
/// let target = g.input("target", DType::F32, shape!["batch", 1])?;
/// let rate = g.input("rate", DType::F32, shape![])?;
/// let loss = nn::mse(&mut g, y, target)?;
/// let updates = nn::Optimizer::sgd().minimize(&mut g, loss, rate)?;
/// g.training_entry("train", &[x, target, rate], &[("loss", loss)], updates)?;
///
/// let mut trainer = Trainer::new(&g.seal()?, Options::default())?;
/// let batch = [
///     TensorView::new(&[0f32, 1.0], &[2, 1])?,
///     TensorView::new(&[1f32, 3.0], &[2, 1])?,
///     TensorView::new(&[0.5f32], &[])?,
/// ];
/// for _ in 0..100 {
///     trainer.run("train", &batch)?;
/// }
/// let slope = trainer.weights()?["line.weight"].as_slice::<f32>()?[0];
/// assert!((slope - 2.0).abs() < 1e-3);
/// # Ok::<(), steadygraph::Error>(())
/// ```
pub struct Trainer {
    engine: Arc<Engine>,
    owner: Owner,
    bank: Bank,
    /// One for each entry.
    workspaces: Vec<Workspace>,
    state: TrainerState,
    restore_policy: RestorePolicy,
    wanted_precision: Precision,
}

impl Trainer {
    /// Compiles the graph, and starts from its initial weights.
    #[track_caller]
    pub fn new(graph: &Graph, options: Options) -> Result<Self> {
        let owner = Owner::new("trainer", Location::caller());
        let engine = Engine::compile(graph, options.backend()?, options.weight_dtype()?, &owner)?;
        let bank = Installer::new(&engine, &owner)?.initial_bank(graph)?;
        let workspaces =
            (0..graph.entries().len()).map(|entry| Workspace::new(&engine, entry, &owner));
        let seed = options.seed.unwrap_or(graph.entries()[0].updates.seed);
        Ok(Self {
            workspaces: workspaces.collect::<Result<_>>()?,
            engine,
            owner,
            bank,
            state: TrainerState::new(Seed::Given(seed)),
            restore_policy: options.restore_policy,
            wanted_precision: options.precision,
        })
    }

    /// The memory that a trainer of this graph would take once each entry has run at these named
    /// sizes. It takes none, and needs no GPU.
    pub fn estimate(graph: &Graph, options: &Options, sizes: &[(&str, usize)]) -> Result<Estimate> {
        Estimate::new(graph, options, true, sizes)
    }

    /// Runs an entry, with the inputs in its order. The outputs are from before its updates.
    pub fn run(&mut self, entry: &str, inputs: &[TensorView<'_>]) -> Result<Outputs<'_>> {
        self.run_entry(self.engine.entry_named(entry)?, inputs)
    }

    /// [`run`](Self::run) with the entry's position.
    pub(crate) fn run_entry(
        &mut self,
        entry: usize,
        inputs: &[TensorView<'_>],
    ) -> Result<Outputs<'_>> {
        let (workspace, state) = (&mut self.workspaces[entry], &mut self.state);
        let key = mix(mix(1, state.seed.get()), state.training_runs);
        let trains = workspace.entry().trains();
        let key = if trains { key } else { mix(key, state.other_runs) };
        self.bank.intact()?;
        let outcome =
            workspace.run(BankAccess::Writable(&mut self.bank.memory), inputs, (None, key));
        outcome.inspect_err(|cause| {
            // Only a run that got as far as its kernels can have written anything.
            let has_failed = matches!(
                cause.kind(),
                ErrorKind::Device | ErrorKind::OutOfMemory | ErrorKind::Busy
            );
            if has_failed && trains && workspace.is_bound {
                // No checkpoint could mend a variable that its file freezes.
                let graph = &self.engine.graph;
                let is_restored =
                    |&index: &usize| !graph.naming.frozen.contains(graph.variables[index].name());
                self.bank.damaged.extend((0..graph.variables.len()).filter(is_restored));
            }
        })?;
        let version = Version::of_step(state.step);
        // The two are counted apart, so that evaluating does not change what training draws.
        state.training_runs += u64::from(trains);
        state.other_runs = if trains { 0 } else { state.other_runs + 1 };
        state.step += u64::from(workspace.entry().updates.is_step);
        Ok(Outputs { workspace, version, state_version: version })
    }

    /// [`run`](Self::run) with the inputs by name, as for [`Session::run_named`](crate::Session::run_named).
    pub fn run_named(
        &mut self,
        entry: &str,
        inputs: &[(&str, TensorView<'_>)],
    ) -> Result<Outputs<'_>> {
        let ordered = in_order(&self.entries()[self.engine.entry_named(entry)?], inputs)?;
        self.run(entry, &ordered)
    }

    /// Times each kernel of an entry. The repeats update the weights, and are not counted as steps.
    pub(crate) fn profile(
        &mut self,
        entry: &str,
        inputs: &[TensorView<'_>],
        budget: Duration,
    ) -> Result<Vec<super::TimedKernel>> {
        self.run(entry, inputs)?;
        let workspace = &mut self.workspaces[self.engine.entry_named(entry)?];
        workspace.profile(BankAccess::Writable(&mut self.bank.memory), inputs, budget)
    }

    /// As [`Session::keep_outputs_on_device`](crate::Session::keep_outputs_on_device).
    pub fn keep_outputs_on_device(&mut self, keep: bool) {
        self.workspaces.iter_mut().for_each(|workspace| workspace.keep_outputs_on_device(keep));
    }

    /// Makes the next run of an entry wait, on the GPU, for the work that writes its inputs.
    #[doc(hidden)]
    #[cfg(feature = "cuda")]
    pub fn run_after(&mut self, entry: &str, streams: &ForeignStreams<'_>) -> Result<()> {
        self.workspaces[self.engine.entry_named(entry)?].queue.run_after(streams)
    }

    /// The precision of its products, which is `F32` on a device that lacks the one asked for.
    pub fn precision(&self) -> Precision {
        self.engine.backend.precision()
    }

    /// The precision, and why it is not the one asked for, if it is not.
    #[doc(hidden)]
    pub fn describe_precision(&self) -> String {
        describe_precision(self.engine.backend.device(), self.precision(), self.wanted_precision)
    }

    /// The number of optimizer steps so far, those before a resume included.
    pub fn steps(&self) -> u64 {
        self.state.step
    }

    /// Restarts the random draws, such as dropout's. They change with each run, and at first
    /// follow from [`Options::seed`] or else the [builder's seed](crate::GraphBuilder::with_seed).
    pub fn seed(&mut self, seed: u64) {
        self.state.reseed(Seed::Given(seed));
    }

    #[doc(hidden)]
    pub fn seed_from_system(&mut self) {
        self.state.reseed(Seed::from_system());
    }

    /// Keeps a value, such as a position in the data, in each checkpoint from now on. The name
    /// `loader` is that of a data loader's.
    pub fn set_record(&mut self, name: &str, value: Tensor) {
        self.state.records.insert(format!("{RECORD_PREFIX}{name}"), value);
    }

    /// What [`set_record`](Self::set_record) was given. A resume replaces all records with the
    /// checkpoint's.
    pub fn record(&self, name: &str) -> Option<&Tensor> {
        self.state.records.get(&format!("{RECORD_PREFIX}{name}"))
    }

    /// Writes a checkpoint atomically. A [`Model`](crate::Model) of the same graph restores from it
    /// just what it needs.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let stamp = Stamp { generation: None, step: Some(self.steps()) };
        self.with_tensors(|tensors| checkpoint::write_stamped(path.as_ref(), tensors, stamp))
    }

    /// Publishes a checkpoint under the current step, for workers to follow and to resume from. With
    /// [`Publisher::in_background`], training goes on while it is written.
    pub fn publish(&self, publisher: &mut Publisher) -> Result<PathBuf> {
        self.with_tensors(|tensors| publisher.publish(tensors, self.steps()))
    }

    /// Publishes the weights alone, for workers: with Adam, a third of the bytes. Nothing can resume
    /// from them, so call [`publish`](Self::publish) now and then, in its place or after it at the
    /// same step. Weights alone never push those checkpoints out of the folder.
    pub fn publish_weights(&self, publisher: &mut Publisher) -> Result<PathBuf> {
        publisher.keep_resumable();
        self.with_weights(|tensors| publisher.publish(tensors, self.steps()))
    }

    /// Goes on from a trainer's checkpoint, or from a folder's newest, passing over later files of
    /// [weights alone](Self::publish_weights). A refusal changes nothing.
    pub fn resume(&mut self, checkpoint: impl AsRef<Path>) -> Result<()> {
        self.load(checkpoint.as_ref(), &Binding::new(), Parts::Everything).map(drop)
    }

    /// Takes just the weights from a checkpoint, such as a pretrained model's. The optimizer and
    /// the step stay as they are.
    pub fn restore(&mut self, checkpoint: impl AsRef<Path>) -> Result<RestoreReport> {
        self.restore_with(checkpoint, &Binding::new())
    }

    /// [`restore`](Self::restore) with rules for the names, or of a part of the weights.
    pub fn restore_with(
        &mut self,
        checkpoint: impl AsRef<Path>,
        binding: &Binding,
    ) -> Result<RestoreReport> {
        self.load(checkpoint.as_ref(), &self.for_weights(binding)?, Parts::Weights)
    }

    /// [`restore_with`](Self::restore_with) from the bytes of a checkpoint's file.
    pub fn restore_bytes(&mut self, bytes: &[u8], binding: &Binding) -> Result<RestoreReport> {
        let (binding, mut buffers) = (self.for_weights(binding)?, self.buffers_for_file()?);
        let file = Reader::of_bytes(bytes, &mut buffers)?;
        self.install(WeightSource::file(file, &self.engine.variables, &binding)?)
    }

    /// [`restore_with`](Self::restore_with) from tensors in memory, such as another trainer's
    /// [`weights`](Self::weights).
    pub fn assign_with<'a, N: AsRef<str>, T: Into<TensorView<'a>>>(
        &mut self,
        tensors: impl IntoIterator<Item = (N, T)>,
        binding: &Binding,
    ) -> Result<RestoreReport> {
        let (binding, mut buffers) = (self.for_weights(binding)?, ReadBuffers::new(&self.owner));
        let (tensors, variables) = (InMemory::new(tensors), &self.engine.variables);
        self.install(WeightSource::memory(tensors, variables, &binding, &mut buffers)?)
    }

    /// The binding, with the rule that keeps the optimizer's state.
    fn for_weights(&self, binding: &Binding) -> Result<Binding> {
        self.engine.check_restorable()?;
        let has_optimizer =
            self.engine.graph.variables.iter().any(|it| it.name().starts_with(RESERVED));
        Ok(has_optimizer.then_some(RESERVED).into_iter().fold(binding.clone(), Binding::keep))
    }

    /// A copy of the weights by name, without the optimizer's state.
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        let variables = self.engine.graph.variables.iter().enumerate();
        let weights = variables.filter(|(_, variable)| !variable.name().starts_with(RESERVED));
        weights
            .map(|(index, variable)| {
                Ok((variable.name().into(), self.engine.read_back(self.bank.intact()?, index)?))
            })
            .collect()
    }

    /// The graph with the current weights as its initial ones, to make a [`Model`](crate::Model) of
    /// or to export.
    pub fn graph(&self) -> Result<Graph> {
        let variables = 0..self.engine.graph.variables.len();
        let initial = variables
            .map(|index| {
                self.engine.read_back(self.bank.intact()?, index).map(InitialValue::InMemory)
            })
            .collect::<Result<_>>()?;
        Ok(Graph {
            structure: Arc::clone(&self.engine.graph),
            initial: Arc::new(InitialWeights(initial)),
        })
    }

    /// The graph's entries.
    pub fn entries(&self) -> &[Entry] {
        &self.engine.graph.entries
    }

    /// Every block of memory that the trainer holds.
    pub fn memory(&self) -> Usage {
        self.engine.usage(&self.owner)
    }

    /// Gives the arenas back. The next runs take what they need.
    pub fn trim(&mut self) {
        self.workspaces.iter_mut().for_each(Workspace::trim);
    }

    /// Lends all of a checkpoint. On the CPU, only weights that are frozen and packed have to be copied.
    pub(crate) fn with_tensors<T>(
        &self,
        work: impl FnOnce(Vec<(&str, TensorView<'_>)>) -> Result<T>,
    ) -> Result<T> {
        let counters = self.state.counters();
        self.with_variables(Parts::Everything, |variables| {
            let records = self.state.records.iter().map(|(key, value)| (&key[..], value.view()));
            let counters = (COUNTERS_KEY, TensorView::new(&counters, &[4])?);
            work(variables.into_iter().chain(records).chain([counters]).collect())
        })
    }

    /// As [`with_tensors`](Self::with_tensors), with the weights alone.
    pub(crate) fn with_weights<T>(
        &self,
        work: impl FnOnce(Vec<(&str, TensorView<'_>)>) -> Result<T>,
    ) -> Result<T> {
        self.with_variables(Parts::Weights, work)
    }

    fn with_variables<T>(
        &self,
        parts: Parts,
        work: impl FnOnce(Vec<(&str, TensorView<'_>)>) -> Result<T>,
    ) -> Result<T> {
        let (names, bank) =
            (self.engine.graph.variables.iter().map(|it| it.name()), self.bank.intact()?);
        let is_wanted = |name: &str| parts == Parts::Everything || !name.starts_with(RESERVED);
        let wanted = names.enumerate().filter(|(_, name)| is_wanted(name));
        let in_place = |index| self.engine.view(bank, index);
        let copy = |index| {
            in_place(index).is_none().then(|| self.engine.read_back(bank, index)).transpose()
        };
        let copies = wanted.clone().map(|(index, _)| copy(index)).collect::<Result<Vec<_>>>()?;
        let named = wanted.zip(&copies).filter_map(|((index, name), copy)| {
            Some((name, copy.as_ref().map(Tensor::view).or(in_place(index))?))
        });
        work(named.collect())
    }

    fn buffers_for_file(&mut self) -> Result<ReadBuffers> {
        // The arenas make room for the second copy of the weights.
        self.trim();
        let mut buffers = ReadBuffers::new(&self.owner);
        buffers.widen_window(self.engine.largest_piece).map(|()| buffers)
    }

    fn load(&mut self, path: &Path, binding: &Binding, what: Parts) -> Result<RestoreReport> {
        let (mut buffers, engine) = (self.buffers_for_file()?, &self.engine);
        // A hold is meant for workers. A trainer resumes from where it was.
        let (obeys_hold, wanted) = (what == Parts::Weights, Some((&*engine.variables, binding)));
        let query = Query {
            obeys_hold,
            wanted,
            takes_fallbacks: what == Parts::Weights,
            ..Query::default()
        };
        let mut found = discover::find(path, &query)?;
        if what == Parts::Everything
            && found.path != path
            && let Some(earlier) = resumable_before(&found.path)?
        {
            let (shown, newest) = (earlier.display(), found.path.display());
            log::info!(target: "steadygraph", "resuming from {shown}, as {newest} has weights alone");
            found = discover::find(&earlier, &query)?;
        }
        let (mut reader, catalog) = Reader::open(found, &mut buffers)?;
        let state =
            (what == Parts::Everything).then(|| TrainerState::read(&mut reader, &catalog.tensors));
        let state = state.transpose().or_else(|cause| reader.conclude(Err(cause)))?;
        let mut report =
            self.install(WeightSource::file((reader, catalog), &engine.variables, binding)?)?;
        if let Some(state) = state {
            self.state = state;
            report.version = Version::of_step(self.state.step);
        }
        Ok(report)
    }

    fn install(&mut self, source: WeightSource<'_>) -> Result<RestoreReport> {
        // Training has changed what the last checkpoint gave, so no delta applies to it.
        self.bank.lineages.fill(None);
        let Self { engine, owner, .. } = self;
        let mut installer = Installer::new(engine, owner)?;
        // A trainer has a standby bank only for the length of a restore.
        let live = std::mem::replace(&mut self.bank, Bank::empty(engine, owner));
        let banks = Banks::new(engine, owner, live, Duration::ZERO);
        let installed = installer.install(&banks, source, self.restore_policy);
        self.bank = banks.into_live().expect("no session reads a trainer's banks");
        let mut report = installed?;
        report.version = Version::of_step(self.state.step);
        Ok(report)
    }
}

/// What a trainer takes from a checkpoint, or puts in one.
#[derive(Clone, Copy, PartialEq)]
enum Parts {
    Weights,
    Everything,
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Trainer");
        fields.field("entries", &self.entries()).field("steps", &self.steps());
        let precision = self.describe_precision();
        fields.field("precision", &format_args!("{precision}")).finish_non_exhaustive()
    }
}
