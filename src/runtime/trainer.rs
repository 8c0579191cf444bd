//! A private copy of a graph's variables, which its training entries write in place.

use super::bank::Bank;
use super::engine::Engine;
use super::loader::{Loader, Supply};
use super::workspace::Workspace;
use super::{Estimate, Options, Outputs, RestorePolicy, RestoreReport, Version};
use crate::backend;
use crate::checkpoint::discover::{self, Query};
use crate::checkpoint::{self, Binding, Publisher, ReadBytes, Reader, Stamp, Stored};
use crate::error::{ErrorKind, Result, error};
use crate::graph::{Entry, Graph, RESERVED, Weights, mix};
use crate::memory::{Owner, Usage};
use crate::seed::Seed;
use crate::stored;
use crate::tensor::{Tensor, TensorView};
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The key of four `i64`s: the format's version, the step, the seed, and the runs since the seed.
const PROGRESS: &str = "steadygraph.trainer";
/// What the keys of records start with.
const RECORD: &str = "steadygraph.record.";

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
    /// Per entry.
    workspaces: Vec<Workspace>,
    progress: Progress,
    /// By key.
    records: BTreeMap<String, Tensor>,
    restore_policy: RestorePolicy,
}

#[derive(Clone, Copy)]
struct Progress {
    step: u64,
    seed: Seed,
    /// Of training entries.
    runs_since_seed: u64,
    /// Of other entries, since the last of those. It is not saved.
    plain_runs: u64,
}

impl Progress {
    fn seeded(step: u64, seed: Seed) -> Self {
        Self { step, seed, runs_since_seed: 0, plain_runs: 0 }
    }
}

impl Trainer {
    /// Compiles the graph, and starts from its initial weights.
    #[track_caller]
    pub fn new(graph: &Graph, options: Options) -> Result<Self> {
        let owner = Owner::new("trainer", Location::caller());
        let (engine, bank) = Engine::start(graph, options.backend()?, &owner)?;
        let engine = Arc::new(engine);
        let workspaces =
            (0..graph.entries().len()).map(|entry| Workspace::new(&engine, entry, &owner));
        let seed = options.seed.unwrap_or(graph.entries()[0].updates.seed);
        Ok(Self {
            workspaces: workspaces.collect::<Result<_>>()?,
            engine,
            owner,
            bank,
            progress: Progress::seeded(0, Seed::Given(seed)),
            records: BTreeMap::new(),
            restore_policy: options.restore_policy,
        })
    }

    /// The memory that a trainer of this graph would take once each entry has run at these named
    /// sizes. It takes none, and needs no GPU.
    pub fn estimate(graph: &Graph, options: &Options, sizes: &[(&str, usize)]) -> Result<Estimate> {
        Estimate::new(graph, options, true, sizes)
    }

    /// Runs an entry, with the inputs in its order. The outputs are from before its updates.
    pub fn run(&mut self, entry: &str, inputs: &[TensorView<'_>]) -> Result<Outputs<'_>> {
        let (workspace, progress) =
            (&mut self.workspaces[self.engine.entry_named(entry)?], &mut self.progress);
        let key = mix(mix(1, progress.seed.get()), progress.runs_since_seed);
        let trains = workspace.entry().trains();
        let key = if trains { key } else { mix(key, progress.plain_runs) };
        self.bank.whole()?;
        let outcome = workspace.run(backend::Bank::Writable(&mut self.bank.memory), inputs, key);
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
        let version = Version::of_step(progress.step);
        // Counted apart, so that evaluating now and then does not change what training draws.
        progress.runs_since_seed += u64::from(trains);
        progress.plain_runs = if trains { 0 } else { progress.plain_runs + 1 };
        progress.step += u64::from(workspace.entry().updates.is_step);
        Ok(Outputs { workspace, version, state_version: version })
    }

    /// It takes steps that it does not count.
    #[cfg(feature = "cli")]
    pub(crate) fn profile(
        &mut self,
        entry: &str,
        inputs: &[TensorView<'_>],
        budget: std::time::Duration,
    ) -> Result<Vec<super::TimedKernel>> {
        self.run(entry, inputs)?;
        let workspace = &mut self.workspaces[self.engine.entry_named(entry)?];
        workspace.profile(backend::Bank::Writable(&mut self.bank.memory), inputs, budget)
    }

    /// As [`Session::keep_outputs_on_device`](crate::Session::keep_outputs_on_device).
    pub fn keep_outputs_on_device(&mut self, keep: bool) {
        self.workspaces.iter_mut().for_each(|workspace| workspace.keep_outputs_on_device(keep));
    }

    /// The number of optimizer steps so far, those before a resume included.
    pub fn steps(&self) -> u64 {
        self.progress.step
    }

    /// Restarts the random draws, such as dropout's. They change with each run, and at first
    /// follow from [`Options::seed`] or else the [builder's seed](crate::GraphBuilder::with_seed).
    pub fn seed(&mut self, seed: u64) {
        self.progress = Progress::seeded(self.progress.step, Seed::Given(seed));
    }

    #[cfg(feature = "cli")]
    pub(crate) fn seed_from_system(&mut self) {
        self.progress = Progress::seeded(self.progress.step, Seed::from_system());
    }

    /// Keeps a value, such as a position in the data, in each checkpoint from now on. The name
    /// `loader` is that of a data loader's.
    pub fn set_record(&mut self, name: &str, value: Tensor) {
        self.records.insert(format!("{RECORD}{name}"), value);
    }

    /// What [`set_record`](Self::set_record) was given. A resume replaces all records with the
    /// checkpoint's.
    pub fn record(&self, name: &str) -> Option<&Tensor> {
        self.records.get(&format!("{RECORD}{name}"))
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

    /// Goes on from a trainer's checkpoint, or from a folder's newest. A refusal changes nothing.
    pub fn resume(&mut self, checkpoint: impl AsRef<Path>) -> Result<()> {
        self.load(checkpoint.as_ref(), &Binding::new(), true).map(drop)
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
        self.engine.check_restorable()?;
        let has_own = self
            .engine
            .graph
            .variables
            .iter()
            .any(|variable| variable.name().starts_with(RESERVED));
        let binding = has_own.then_some(RESERVED).into_iter().fold(binding.clone(), Binding::keep);
        self.load(checkpoint.as_ref(), &binding, false)
    }

    /// A copy of the weights by name, without the optimizer's state.
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        let variables = self.engine.graph.variables.iter().enumerate();
        let weights = variables.filter(|(_, variable)| !variable.name().starts_with(RESERVED));
        weights
            .map(|(index, variable)| {
                Ok((variable.name().into(), self.engine.read_back(self.bank.whole()?, index)?))
            })
            .collect()
    }

    /// The graph with the current weights as its initial ones, to make a [`Model`](crate::Model) of
    /// or to export.
    pub fn graph(&self) -> Result<Graph> {
        let variables = 0..self.engine.graph.variables.len();
        let initial = variables
            .map(|index| self.engine.read_back(self.bank.whole()?, index))
            .collect::<Result<_>>()?;
        Ok(Graph { structure: Arc::clone(&self.engine.graph), initial: Arc::new(Weights(initial)) })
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
        let (variables, bank) = (&self.engine.graph.variables, self.bank.whole()?);
        let in_place = |index| self.engine.view(bank, index);
        let copy = |index| {
            in_place(index).is_none().then(|| self.engine.read_back(bank, index)).transpose()
        };
        let copies = (0..variables.len()).map(copy).collect::<Result<Vec<_>>>()?;
        let views = copies
            .iter()
            .enumerate()
            .filter_map(|(index, copy)| copy.as_ref().map(Tensor::view).or(in_place(index)));
        let Progress { step, seed, runs_since_seed, .. } = self.progress;
        let progress =
            [stored::TRAINER.version, step, seed.get(), runs_since_seed].map(u64::cast_signed);
        let named = variables.iter().map(|variable| variable.name()).zip(views);
        let named = named.chain(self.records.iter().map(|(key, value)| (&key[..], value.view())));
        work(named.chain([(PROGRESS, TensorView::new(&progress, &[4])?)]).collect())
    }

    fn load(&mut self, path: &Path, binding: &Binding, resumes: bool) -> Result<RestoreReport> {
        // The arenas make room for the second copy of the weights.
        self.trim();
        let (mut loader, variables) =
            (Loader::new(&self.engine, &self.owner)?, &self.engine.variables);
        let (buffers, mut loading) = loader.open(&self.engine)?;
        // A hold is for those who serve. A trainer goes on from where it was.
        let query =
            Query { obeys_hold: !resumes, wanted: Some((variables, binding)), ..Query::default() };
        let (mut reader, catalog) = Reader::open(discover::find(path, &query)?, buffers)?;
        let progress =
            if resumes { read_progress(&mut reader, &catalog.tensors) } else { Ok(self.progress) };
        let progress = progress.or_else(|cause| reader.conclude(Err(cause)))?;
        let records = resumes.then(|| read_records(&mut reader, &catalog.tensors)).transpose();
        let records = records.or_else(|cause| reader.conclude(Err(cause)))?;
        let bound = if self.restore_policy == RestorePolicy::InPlace {
            let (bound, mut copies) =
                reader.feed(catalog, (variables, binding), |bound, file| {
                    loading.stage(bound, file)
                })?;
            loading.overwrite(&mut self.bank, Supply { bound: &bound, bytes: &mut copies })?;
            bound
        } else {
            let mut filled = Bank::new(&self.engine, &self.owner);
            let (bound, ()) = reader.feed(catalog, (variables, binding), |bound, bytes| {
                loading.fill(&mut filled, &self.bank, Supply { bound, bytes })
            })?;
            self.bank = filled;
            bound
        };
        self.progress = progress;
        if let Some(records) = records {
            self.records = records;
        }
        Ok(RestoreReport::new(Version::of_step(progress.step), variables, bound))
    }
}

fn read_progress(file: &mut dyn ReadBytes, tensors: &[Stored]) -> Result<Progress> {
    let missing = || {
        error!(
            Mismatch,
            "it is not a trainer's checkpoint; to take just its weights, use `restore`"
        )
    };
    let index = tensors.iter().position(|tensor| tensor.name == PROGRESS).ok_or_else(missing)?;
    let numbers = tensors[index].read_whole(index, file)?;
    let numbers: &[u64] = bytemuck::cast_slice(numbers.as_slice::<i64>().unwrap_or_default());
    stored::TRAINER.check(numbers.first().copied())?;
    let &[_, step, seed, runs_since_seed] = numbers else { return Err(missing()) };
    Ok(Progress { step, seed: Seed::Given(seed), runs_since_seed, plain_runs: 0 })
}

fn read_records(file: &mut dyn ReadBytes, tensors: &[Stored]) -> Result<BTreeMap<String, Tensor>> {
    let records = tensors.iter().enumerate().filter(|(_, stored)| stored.name.starts_with(RECORD));
    records
        .map(|(index, stored)| Ok((stored.name.clone(), stored.read_whole(index, file)?)))
        .collect()
}

impl fmt::Debug for Trainer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Trainer");
        fields.field("entries", &self.entries()).field("steps", &self.steps());
        fields.finish_non_exhaustive()
    }
}
