//! A compiled graph with its weights.

use super::engine::Engine;
use super::follow::{FollowTarget, Followers, RestoreTarget, ServedWeights};
use super::follow::{StartReason, StartingFollower};
use super::weights::{Bank, Banks, Installer};
use super::{
    Estimate, FollowOptions, Follower, Options, RestorePolicy, RestoreReport, Session, Version,
};
use crate::backend::Backend;
use crate::backend::cpu::InstructionSet;
use crate::checkpoint::adapter::{self, Base};
use crate::checkpoint::discover::{self, Query};
use crate::checkpoint::{
    self, Binding, FilesRead, FoundFile, InMemory, ReadBuffers, Stamp, Variables, WeightSource,
};
use crate::device::{Device, Precision, describe_precision};
use crate::error::{Result, ensure};
use crate::graph::{Entry, Graph, TensorInfo};
use crate::interrupt::gives_up_on_pin;
use crate::memory::watch_counters::WatchCounters;
use crate::memory::{Owner, SwapReader, Usage};
use crate::sync::lock;
use crate::tensor::{Tensor, TensorView};
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::time::{Duration, Instant};

/// A graph, compiled once, with weights that can be replaced for ever at no cost in memory.
///
/// A restore fills and checks a standby bank and then swaps it in. Sessions never wait for it, and
/// each output comes from exactly one version. A refused restore changes nothing.
///
/// Clones are handles to the same model, for other threads. For an independent copy, see
/// [`snapshot`](Self::snapshot).
///
/// ```
/// use steadygraph::{DType, ErrorKind, GraphBuilder, Model, Options, Tensor, shape};
///
/// let mut g = GraphBuilder::new();
/// let x = g.input("x", DType::F32, shape!["batch"])?;
/// let scale = g.variable("scale", Tensor::new(&[1f32], &[])?)?;
/// let y = g.mul(x, scale)?;
/// g.entry("main", &[x], &[("y", y)])?;
/// let model = Model::new(&g.seal()?, Options::default())?;
///
/// model.assign([("scale", &Tensor::new(&[3f32], &[])?)])?;
/// let refusal = model.assign([("scale", &Tensor::new(&[f32::NAN], &[])?)]).unwrap_err();
/// assert_eq!((refusal.kind(), model.version().sequence()), (ErrorKind::NonFinite, 1));
/// # Ok::<(), steadygraph::Error>(())
/// ```
#[derive(Clone)]
pub struct Model(pub(super) Arc<ModelInner>);

pub(super) struct ModelInner {
    pub(super) engine: Arc<Engine>,
    pub(super) options: Options,
    pub(super) owner: Owner,
    pub(super) banks: Banks,
    staging: Mutex<Staging>,
    followers: Followers,
    /// What an adapter would be merged with, if the weights are a whole checkpoint or an adapter on one.
    pub(super) base: Mutex<Option<Base>>,
    pub(super) checkpoint_check: OnceLock<CheckpointCheck>,
}

impl ModelInner {
    /// The engine whose layout a shared bank has.
    #[cfg(target_os = "linux")]
    pub(super) fn engine_for(&self, has_adapter: bool) -> Result<Arc<Engine>> {
        if has_adapter {
            self.engine.for_adapter(&self.owner)
        } else {
            Ok(Arc::clone(&self.engine))
        }
    }
}

/// May refuse a checkpoint by its path, before any weight is read. It is not asked about adapters.
pub(super) type CheckpointCheck = Box<dyn Fn(&Path) -> Result<()> + Send + Sync>;

/// The working memory of restores, which take turns with it.
struct Staging {
    buffers: ReadBuffers,
    installer: Installer,
}

impl Model {
    /// Compiles the graph and loads its initial weights as version 0.
    ///
    /// Training entries are left out, with the variables that only they need. A trainer's
    /// checkpoints restore all the same.
    #[track_caller]
    pub fn new(graph: &Graph, options: Options) -> Result<Self> {
        Self::on(graph, options.backend()?, options, Version::default())
    }

    /// Makes a model of an ONNX file. Unlike [`onnx::load`](crate::onnx::load) and then
    /// [`new`](Self::new), it streams the weights from the file, and never holds them twice.
    ///
    /// ```
    /// use steadygraph::{Model, Options};
    ///
    /// let model = Model::load("examples/cartpole/policy.onnx", Options::default())?;
    /// assert_eq!(model.entries()[0].inputs()[0].name(), "obs");
    /// # Ok::<(), steadygraph::Error>(())
    /// ```
    #[cfg(feature = "onnx")]
    #[track_caller]
    pub fn load(path: impl AsRef<Path>, options: Options) -> Result<Self> {
        Self::new(&crate::onnx::open(path.as_ref())?, options)
    }

    /// Makes a model on a given back end, whose initial weights count as `version`.
    #[track_caller]
    pub(crate) fn on(
        graph: &Graph,
        backend: Arc<dyn Backend>,
        options: Options,
        version: Version,
    ) -> Result<Self> {
        let (graph, owner) = (&graph.without_training()?, Owner::new("model", Location::caller()));
        let engine = Engine::compile(graph, backend, options.weight_dtype()?, &owner)?;
        // A graph whose variables are all frozen has no restore to wait for.
        let is_frozen = |it: &TensorInfo| graph.structure.naming.frozen.contains(it.name());
        let mut installer = Installer::new(&engine, &owner)?;
        let live = if options.has_initial_weights || graph.variables().iter().all(is_frozen) {
            // A new installer takes its place, since this one's working memory should not stay.
            let live = installer.initial_bank(graph)?;
            installer = Installer::new(&engine, &owner)?;
            live
        } else {
            installer.unfilled_bank(graph)?
        };
        Ok(Self::assemble(engine, options, owner, installer, Bank { version, ..live }))
    }

    fn assemble(
        engine: Arc<Engine>,
        options: Options,
        owner: Owner,
        installer: Installer,
        live: Bank,
    ) -> Self {
        let staging = Mutex::new(Staging { buffers: ReadBuffers::new(&owner), installer });
        let banks = Banks::new(&engine, &owner, live, options.restore_timeout);
        banks.show_pins(&owner);
        let (followers, base, checkpoint_check) = Default::default();
        Self(Arc::new(ModelInner {
            engine,
            options,
            owner,
            banks,
            staging,
            followers,
            base,
            checkpoint_check,
        }))
    }

    /// The memory that a model of this graph would take, with one session of its first entry that
    /// runs at these named sizes, and with restores. It takes none, and needs no GPU.
    pub fn estimate(graph: &Graph, options: &Options, sizes: &[(&str, usize)]) -> Result<Estimate> {
        Estimate::new(&graph.without_training()?, options, false, sizes)
    }

    /// A session for the first entry. Make one per thread, and keep it.
    #[track_caller]
    pub fn session(&self) -> Result<Session> {
        Session::new(self, 0, Location::caller())
    }

    /// A session for the entry of this name.
    #[track_caller]
    pub fn session_for(&self, entry: &str) -> Result<Session> {
        Session::new(self, self.0.engine.entry_named(entry)?, Location::caller())
    }

    /// Replaces all weights from a checkpoint, or from a folder's newest. It may be a safetensors
    /// file or an index of shards, what PyTorch, Lightning, Stable-Baselines3, NumPy, Flax or
    /// TensorFlow saved, or an ONNX file of the model's own graph, on a file system or at an `s3://`
    /// URL. Names are matched strictly, and floats may have any width.
    pub fn restore(&self, checkpoint: impl AsRef<Path>) -> Result<RestoreReport> {
        self.restore_with(checkpoint, &Binding::new())
    }

    /// [`restore`](Self::restore) with rules for the names, or of a part of the weights.
    pub fn restore_with(
        &self,
        checkpoint: impl AsRef<Path>,
        binding: &Binding,
    ) -> Result<RestoreReport> {
        self.0.engine.variables.check_takes_files()?;
        let query = Query { wanted: Some((&self.0.engine.variables, binding)), ..Query::default() };
        let found = discover::find(checkpoint.as_ref(), &query)?;
        let (report, _) = self.restore_found(found, binding, usize::MAX)?;
        self.0.followers.announce(report.version());
        Ok(report)
    }

    /// [`restore_with`](Self::restore_with) from the bytes of a checkpoint's file, such as a message
    /// from a trainer. They are read where they lie. A checkpoint of several files needs its path.
    pub fn restore_bytes(&self, bytes: &[u8], binding: &Binding) -> Result<RestoreReport> {
        self.0.engine.variables.check_takes_files()?;
        let report = {
            let Staging { buffers, installer } = &mut *self.staging()?;
            let file = checkpoint::Reader::of_bytes(bytes, buffers)?;
            let source = WeightSource::file(file, &self.0.engine.variables, binding)?;
            installer.threads = usize::MAX;
            self.install(installer, source, None)?
        };
        self.0.followers.announce(report.version());
        Ok(report)
    }

    fn restore_found(
        &self,
        found: FoundFile<'_>,
        binding: &Binding,
        threads: usize,
    ) -> Result<(RestoreReport, FilesRead)> {
        let Staging { buffers, installer } = &mut *self.staging()?;
        installer.threads = threads;
        let (source, base) = self.open(found, binding, buffers)?;
        let files_read = source.files_read.clone();
        Ok((self.install(installer, source, base)?, files_read))
    }

    /// Also gives the base that the model has once it has taken these weights.
    fn open<'a>(
        &self,
        found: FoundFile<'_>,
        binding: &Binding,
        buffers: &'a mut ReadBuffers,
    ) -> Result<(WeightSource<'a>, Option<Base>)> {
        let variables = &*self.0.engine.variables;
        if adapter::is_adapter(&found.path, variables) {
            let base = lock(&self.0.base).clone();
            return Ok((
                adapter::source(found, (variables, binding), base.as_ref(), buffers)?,
                base,
            ));
        }
        let source =
            WeightSource::file(checkpoint::Reader::open(found, buffers)?, variables, binding)?;
        if let (Some(check), Some(path)) = (self.0.checkpoint_check.get(), &source.bound.path) {
            check(path)?;
        }
        let base = Base::of(&source, variables, binding);
        Ok((source, base))
    }

    /// Restores into a shared bank, and leaves the model as it is. What the checkpoint does not give
    /// comes from the shared bank before, or else from the model.
    pub(super) fn fill_shared(
        &self,
        (standby, before): (&mut Bank, Option<&Bank>),
        found: FoundFile<'_>,
        binding: &Binding,
    ) -> Result<(RestoreReport, FilesRead)> {
        let Staging { buffers, installer } = &mut *self.staging()?;
        installer.threads = self.0.options.threads_of_follower();
        let (mut source, _) = self.open(found, binding, buffers)?;
        match before {
            Some(before) => installer.fill((standby, before), &mut source)?,
            None => installer.fill((standby, &self.reader(&self.0.owner).read()), &mut source)?,
        }
        Ok((
            RestoreReport::of_model(&standby.engine, standby.version, source.bound),
            source.files_read,
        ))
    }

    /// Passes the value of each variable that is not among the `feeds` to `take`, between restores.
    pub(super) fn each_kept_value(
        &self,
        feeds: &[bool],
        mut take: impl FnMut(Tensor),
    ) -> Result<()> {
        let (staging, mut reader) = (self.turn_to_restore()?, self.reader(&self.0.owner));
        let (live, mut kept) =
            (reader.read(), (0..feeds.len()).filter(|&variable| !feeds[variable]));
        kept.try_for_each(|variable| staging.installer.kept_value(&live, variable).map(&mut take))
    }

    /// Replaces all weights from named tensors in memory, with the checks of a restore. They may be
    /// on the host or on the model's GPU.
    pub fn assign<'a, N: AsRef<str>, T: Into<TensorView<'a>>>(
        &self,
        tensors: impl IntoIterator<Item = (N, T)>,
    ) -> Result<RestoreReport> {
        self.assign_with(tensors, &Binding::new())
    }

    /// [`assign`](Self::assign) with renames, or of a part of the weights.
    pub fn assign_with<'a, N: AsRef<str>, T: Into<TensorView<'a>>>(
        &self,
        tensors: impl IntoIterator<Item = (N, T)>,
        binding: &Binding,
    ) -> Result<RestoreReport> {
        self.assign_stamped(tensors, binding, Stamp::default())
    }

    /// [`assign_with`](Self::assign_with), whose version also tells the training step.
    pub fn assign_at<'a, N: AsRef<str>, T: Into<TensorView<'a>>>(
        &self,
        tensors: impl IntoIterator<Item = (N, T)>,
        binding: &Binding,
        step: u64,
    ) -> Result<RestoreReport> {
        self.assign_stamped(tensors, binding, Stamp { generation: None, step: Some(step) })
    }

    fn assign_stamped<'a, N: AsRef<str>, T: Into<TensorView<'a>>>(
        &self,
        tensors: impl IntoIterator<Item = (N, T)>,
        binding: &Binding,
        stamp: Stamp,
    ) -> Result<RestoreReport> {
        self.0.engine.check_restorable()?;
        let (tensors, variables) = (InMemory::new(tensors), &self.0.engine.variables);
        let report = {
            let Staging { buffers, installer } = &mut *self.staging()?;
            let source = WeightSource::memory(tensors, variables, binding, buffers)?;
            installer.threads = usize::MAX;
            self.install(installer, WeightSource { stamp, ..source }, None)?
        };
        self.0.followers.announce(report.version());
        Ok(report)
    }

    /// Restores the newest checkpoint of a folder, or a single file that is rewritten, and keeps
    /// doing so from a background thread until the follower is dropped. The location need not
    /// exist yet. An earlier follower that feeds any of the same variables is stopped.
    ///
    /// It fails if the checkpoint that is there has other names or shapes than the model. All else
    /// is reported in the follower's [status](Follower::status), and tried again.
    pub fn follow(&self, location: impl AsRef<Path>) -> Result<Follower> {
        self.follow_with(location, &Binding::new())
    }

    /// [`follow`](Self::follow) with renames, or for a part of the weights.
    pub fn follow_with(&self, location: impl AsRef<Path>, binding: &Binding) -> Result<Follower> {
        self.follow_with_options(location, FollowOptions::new().binding(binding))
    }

    /// [`follow`](Self::follow) that may also wait for the first checkpoint, and call back after each.
    pub fn follow_with_options(
        &self,
        location: impl AsRef<Path>,
        options: FollowOptions,
    ) -> Result<Follower> {
        self.start_following(location.as_ref(), options, StartReason::New)?.spawn_and_wait()
    }

    #[doc(hidden)]
    pub fn start_following(
        &self,
        location: &Path,
        options: FollowOptions,
        start: StartReason<'_>,
    ) -> Result<StartingFollower> {
        self.0.engine.variables.check_takes_files()?;
        let interval = self.0.options.poll_interval;
        StartingFollower::new(Arc::new(self.clone()), location, options, interval, start)
    }

    /// An independent model with a copy of the live weights, such as an opponent for self-play.
    /// It shares the compiled programs and the threads, and has a ledger of its own.
    #[track_caller]
    pub fn snapshot(&self) -> Result<Self> {
        let (engine, owner) = (&self.0.engine, Owner::new("snapshot", Location::caller()));
        let (mut queue, mut reader) = (engine.queue(&owner)?, self.reader(&owner));
        let live = reader.read();
        let (mut bank, length) =
            (Bank::empty(&live.engine, &owner), live.engine.compiled.bank_bytes);
        bank.memory.grow_to(length)?;
        queue
            .edit(&mut bank.memory, 0, &mut |editor| editor.copy_from(live.intact()?, 0..length))?;
        bank.version = live.version;
        let installer = Installer::new(engine, &owner)?;
        Ok(Self::assemble(Arc::clone(engine), self.0.options.clone(), owner, installer, bank))
    }

    /// A copy of the live weights by name, all of one version. Floats are `f32`, except that those
    /// which are stored in a narrow [`dtype`](Options::dtype) have that.
    #[track_caller]
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        Ok(self.versioned_weights()?.0)
    }

    #[track_caller]
    pub(crate) fn versioned_weights(&self) -> Result<(BTreeMap<String, Tensor>, Version)> {
        let mut reader = self.reader(&self.0.owner.part("copy of the weights", Location::caller()));
        let live = reader.read();
        let read = |(index, variable): (usize, &TensorInfo)| {
            Ok((variable.name().into(), live.engine.read_stored(live.intact()?, index)?))
        };
        Ok((self.variables().iter().enumerate().map(read).collect::<Result<_>>()?, live.version))
    }

    /// Gives back the staging buffers and, unless a session still uses it, the standby bank. The
    /// next restore takes them again. Arenas belong to their sessions: see [`Session::trim`].
    pub fn trim(&self) {
        // A restore that is under way needs both.
        let Ok(mut staging) = self.0.staging.try_lock() else { return };
        staging.buffers.trim();
        staging.installer.trim();
        self.0.banks.trim();
    }

    /// The version that a run which starts now will use.
    pub fn version(&self) -> Version {
        self.0.banks.served().version
    }

    /// Every block of memory that the model and its sessions hold.
    pub fn memory(&self) -> Usage {
        self.0.engine.usage(&self.0.owner)
    }

    /// The number of nodes in the graph. No restore changes it.
    pub fn node_count(&self) -> usize {
        self.0.engine.graph.nodes.len()
    }

    /// The graph's entries.
    pub fn entries(&self) -> &[Entry] {
        &self.0.engine.graph.entries
    }

    /// The graph's variables.
    pub fn variables(&self) -> &[TensorInfo] {
        &self.0.engine.graph.variables
    }

    /// Where the weights live and the graph runs.
    pub fn device(&self) -> Device {
        self.0.engine.backend.device()
    }

    /// The precision of its products, which is `F32` on a device that lacks the one asked for.
    pub fn precision(&self) -> Precision {
        self.0.engine.backend.precision()
    }

    /// The precision, and why it is not the one asked for, if it is not.
    #[doc(hidden)]
    pub fn describe_precision(&self) -> String {
        describe_precision(self.device(), self.precision(), self.0.options.precision)
    }

    /// The kernels in use on the CPU.
    pub fn instruction_set(&self) -> InstructionSet {
        self.0.engine.backend.host().instruction_set()
    }

    pub(super) fn reader(&self, owner: &Owner) -> SwapReader<Bank> {
        self.0.banks.reader(owner.holder)
    }

    fn staging(&self) -> Result<MutexGuard<'_, Staging>> {
        let mut staging = self.turn_to_restore()?;
        // An `assign` takes the window too, so that a later restore from a file needs no more.
        staging.buffers.widen_window(self.0.engine.largest_piece).map(|()| staging)
    }

    /// Waits for any other restore. That one may be waiting for a pin, so whatever ends a wait for
    /// a pin ends this wait too.
    fn turn_to_restore(&self) -> Result<MutexGuard<'_, Staging>> {
        let mut since = None;
        loop {
            let waited = match self.0.staging.try_lock() {
                Ok(staging) => return Ok(staging),
                Err(TryLockError::Poisoned(staging)) => return Ok(staging.into_inner()),
                Err(TryLockError::WouldBlock) => since.get_or_insert_with(Instant::now).elapsed(),
            };
            ensure!(!gives_up_on_pin(waited), Busy, "another restore is under way");
            std::thread::sleep(
                (waited / 8).clamp(Duration::from_micros(10), Duration::from_millis(1)),
            );
        }
    }

    fn install(
        &self,
        installer: &mut Installer,
        source: WeightSource<'_>,
        base: Option<Base>,
    ) -> Result<RestoreReport> {
        let fed = source.bound.feeds.iter().map(|feed| feed.variable);
        let is_sharing = self.0.followers.check_sharing_allows(fed)?;
        let policy = if is_sharing { RestorePolicy::Swap } else { self.0.options.restore_policy };
        let report = installer.install(&self.0.banks, source, policy)?;
        if self.0.engine.variables.takes_adapters() {
            *lock(&self.0.base) = base;
        }
        if !is_sharing {
            // A follower that has been closed leaves its last shared bank mapped.
            self.0.banks.keep_only(&[]);
        }
        WatchCounters::update(|counters| counters.restores += 1);
        Ok(report)
    }
}

impl FollowTarget for Model {
    fn followers(&self) -> &Followers {
        &self.0.followers
    }

    fn as_model(&self) -> Option<&Model> {
        Some(self)
    }
}

impl RestoreTarget for Model {
    fn variables(&self) -> &Variables {
        &self.0.engine.variables
    }

    fn served(&self) -> ServedWeights {
        self.0.banks.served()
    }

    fn restore(
        &self,
        found: FoundFile<'_>,
        binding: &Binding,
    ) -> Result<(RestoreReport, FilesRead)> {
        self.restore_found(found, binding, self.0.options.threads_of_follower())
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Model");
        fields.field("entries", &self.entries()).field("version", &self.version());
        fields.field("precision", &format_args!("{}", self.describe_precision()));
        fields.finish_non_exhaustive()
    }
}
