//! A compiled graph with its weights.

use super::bank::Bank;
use super::engine::Engine;
use super::follow::{Followers, Served, Start, Starting, Target};
use super::loader::{Loader, Loading, Supply};
use super::{
    Estimate, FollowOptions, Follower, Options, RestorePolicy, RestoreReport, Session, Version,
};
use crate::backend::Backend;
use crate::backend::cpu::InstructionSet;
use crate::checkpoint::discover::{self, Query};
use crate::checkpoint::{self, Binding, Found, InMemory, Provenance, Stamp, Variables};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};
use crate::graph::{Entry, Graph, TensorInfo};
use crate::interrupt::{gives_up_on_pin, pin_patience};
use crate::memory::beacon::Beacon;
use crate::memory::{Owner, Reader, SwapCell, Usage};
use crate::sync::lock;
use crate::tensor::{Tensor, TensorView};
use std::collections::BTreeMap;
use std::fmt;
use std::panic::Location;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};
use std::time::{Duration, Instant, SystemTime};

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
pub struct Model(pub(super) Arc<Shared>);

pub(super) struct Shared {
    pub(super) engine: Arc<Engine>,
    pub(super) options: Options,
    pub(super) owner: Owner,
    banks: Arc<SwapCell<Bank>>,
    loader: Mutex<Loader>,
    /// The live bank's, readable without a pin.
    served: Mutex<Served>,
    followers: Followers,
}

/// What a restore knows of its weights, beyond their values.
#[derive(Clone, Copy)]
struct Origin {
    stamp: Stamp,
    written: Option<SystemTime>,
    /// When the restore began.
    started: Instant,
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

    /// The initial weights count as `version`.
    #[track_caller]
    pub(crate) fn on(
        graph: &Graph,
        backend: Arc<dyn Backend>,
        options: Options,
        version: Version,
    ) -> Result<Self> {
        let (served, owner) = (without_training(graph)?, Owner::new("model", Location::caller()));
        let (engine, live) = Engine::start(served.as_ref().unwrap_or(graph), backend, &owner)?;
        Self::assemble(Arc::new(engine), options, owner, Bank { version, ..live })
    }

    fn assemble(engine: Arc<Engine>, options: Options, owner: Owner, live: Bank) -> Result<Self> {
        let served = Mutex::new(Served { version: live.version, ..Served::default() });
        let (loader, followers) = (Mutex::new(Loader::new(&engine, &owner)?), Followers::default());
        let standby = Bank::new(&engine, &owner);
        let blocks = [live.memory.id(), standby.memory.id()];
        let banks = Arc::new(SwapCell::new(live, standby));
        let cell = Arc::downgrade(&banks);
        owner.show_pins(move || {
            let pins = cell.upgrade().map_or_else(Vec::new, |cell| cell.pins());
            pins.into_iter().map(|(side, holder)| (blocks[side], holder)).collect()
        });
        Ok(Self(Arc::new(Shared { engine, options, owner, banks, loader, served, followers })))
    }

    /// The memory that a model of this graph would take, with one session of its first entry that
    /// runs at these named sizes, and with restores. It takes none, and needs no GPU.
    pub fn estimate(graph: &Graph, options: &Options, sizes: &[(&str, usize)]) -> Result<Estimate> {
        Estimate::new(without_training(graph)?.as_ref().unwrap_or(graph), options, false, sizes)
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
    /// file or an index of shards, or what PyTorch, Lightning, Stable-Baselines3, NumPy or TensorFlow
    /// saved, on a file system or at an `s3://` URL. Names are matched strictly, and floats may have
    /// any width.
    pub fn restore(&self, checkpoint: impl AsRef<Path>) -> Result<RestoreReport> {
        self.restore_with(checkpoint, &Binding::new())
    }

    /// [`restore`](Self::restore) with rules for the names, or of a part of the weights.
    pub fn restore_with(
        &self,
        checkpoint: impl AsRef<Path>,
        binding: &Binding,
    ) -> Result<RestoreReport> {
        self.0.engine.check_restorable()?;
        let query = Query { wanted: Some((&self.0.engine.variables, binding)), ..Query::default() };
        let (report, _) =
            self.restore_found(discover::find(checkpoint.as_ref(), &query)?, binding)?;
        self.0.followers.announce(report.version());
        Ok(report)
    }

    fn restore_found(
        &self,
        found: Found<'_>,
        binding: &Binding,
    ) -> Result<(RestoreReport, Provenance)> {
        let (variables, mut loader) = (&self.0.engine.variables, self.loader()?);
        let (buffers, mut loading) = loader.open(&self.0.engine)?;
        let open = || {
            let (reader, catalog) = checkpoint::Reader::open(found, buffers)?;
            let provenance = reader.provenance();
            let origin = Origin {
                stamp: reader.stamp,
                written: provenance.written(),
                started: reader.started,
            };
            Ok::<_, Error>((reader, catalog, origin, provenance))
        };
        let (version, (bound, provenance)) = if self.0.options.restore_policy
            == RestorePolicy::InPlace
        {
            let (reader, catalog, origin, provenance) = open()?;
            let (bound, mut copies) =
                reader.feed(catalog, (variables, binding), |bound, file| {
                    loading.stage(bound, file)
                })?;
            let supply = Supply { bound: &bound, bytes: &mut copies };
            (self.overwrite(loading, supply, origin)?, (bound, provenance))
        } else {
            self.swap_in(|standby, live| {
                let (reader, catalog, origin, provenance) = open()?;
                let (bound, ()) = reader.feed(catalog, (variables, binding), |bound, bytes| {
                    loading.fill(standby, live, Supply { bound, bytes })
                })?;
                Ok((origin, (bound, provenance)))
            })?
        };
        Ok((RestoreReport::new(version, variables, bound), provenance))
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
        let ((mut source, catalog), variables) = (InMemory::new(tensors), &self.0.engine.variables);
        let (mut bound, mut loader) = (binding.bind(variables, catalog)?, self.loader()?);
        let origin = Origin { stamp, written: Some(SystemTime::now()), started: Instant::now() };
        let (buffers, mut loading) = loader.open(&self.0.engine)?;
        let version = bound.read(&mut source, &mut buffers.transposed, |bound, bytes| {
            let mut supply = Supply { bound, bytes };
            if self.0.options.restore_policy == RestorePolicy::InPlace {
                loading.check(&mut supply)?;
                return self.overwrite(loading, supply, origin);
            }
            let fill = |standby: &mut _, live: &_| {
                loading.fill(standby, live, supply).map(|()| (origin, ()))
            };
            Ok(self.swap_in(fill)?.0)
        })?;
        self.0.followers.announce(version);
        Ok(RestoreReport::new(version, variables, bound))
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
        self.start_following(location.as_ref(), options, Start::New)?.finish()
    }

    pub(crate) fn start_following(
        &self,
        location: &Path,
        options: FollowOptions,
        start: Start<'_>,
    ) -> Result<Starting> {
        self.0.engine.check_restorable()?;
        let interval = self.0.options.poll_interval;
        Starting::new(Arc::new(self.clone()), location, options, interval, start)
    }

    /// An independent model with a copy of the live weights, such as an opponent for self-play.
    /// It shares the compiled programs and the threads, and has a ledger of its own.
    #[track_caller]
    pub fn snapshot(&self) -> Result<Self> {
        let (engine, owner) = (&self.0.engine, Owner::new("snapshot", Location::caller()));
        let (mut bank, length) = (Bank::new(engine, &owner), engine.compiled.bank_bytes);
        bank.memory.grow_to(length)?;
        let (mut queue, mut reader) = (engine.queue(&owner)?, self.reader(&owner));
        let live = reader.read();
        queue.edit(&mut bank.memory, 0, &mut |editor| editor.carry(live.whole()?, 0..length))?;
        bank.version = live.version;
        Self::assemble(Arc::clone(engine), self.0.options.clone(), owner, bank)
    }

    /// A copy of the live weights by name, all of one version. Floats are `f32`.
    #[track_caller]
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        Ok(self.versioned_weights()?.0)
    }

    #[track_caller]
    pub(crate) fn versioned_weights(&self) -> Result<(BTreeMap<String, Tensor>, Version)> {
        let mut reader = self.reader(&self.0.owner.part("copy of the weights", Location::caller()));
        let live = reader.read();
        let read = |(index, variable): (usize, &TensorInfo)| {
            Ok((variable.name().into(), self.0.engine.read_back(live.whole()?, index)?))
        };
        Ok((self.variables().iter().enumerate().map(read).collect::<Result<_>>()?, live.version))
    }

    /// Gives back the staging buffers and, unless a session still uses it, the standby bank. The
    /// next restore takes them again. Arenas belong to their sessions: see [`Session::trim`].
    pub fn trim(&self) {
        // A restore that is under way needs both.
        let Ok(mut loader) = self.0.loader.try_lock() else { return };
        loader.trim();
        if let Ok(mut writer) = self.0.banks.writer(Duration::from_millis(10)) {
            writer.sides().1.memory.trim();
        }
    }

    /// The version that a run which starts now will use.
    pub fn version(&self) -> Version {
        lock(&self.0.served).version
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

    /// The kernels in use on the CPU.
    pub fn instruction_set(&self) -> InstructionSet {
        self.0.engine.backend.host().instruction_set()
    }

    pub(super) fn reader(&self, owner: &Owner) -> Reader<Bank> {
        self.0.banks.reader(owner.holder)
    }

    /// The restore that has it may be waiting for a pin, so this wait can be ended as that one can.
    fn loader(&self) -> Result<MutexGuard<'_, Loader>> {
        let mut since = None;
        loop {
            let waited = match self.0.loader.try_lock() {
                Ok(loader) => return Ok(loader),
                Err(TryLockError::Poisoned(loader)) => return Ok(loader.into_inner()),
                Err(TryLockError::WouldBlock) => since.get_or_insert_with(Instant::now).elapsed(),
            };
            ensure!(!gives_up_on_pin(waited), Busy, "another restore is under way");
            std::thread::sleep(
                (waited / 8).clamp(Duration::from_micros(10), Duration::from_millis(1)),
            );
        }
    }

    /// Lets `fill` write the standby bank, and makes that the live one if it succeeds.
    fn swap_in<T>(
        &self,
        fill: impl FnOnce(&mut Bank, &Bank) -> Result<(Origin, T)>,
    ) -> Result<(Version, T)> {
        let writer = self.0.banks.writer(pin_patience(self.0.options.restore_timeout));
        let mut writer =
            writer.map_err(|holders| self.busy("the version before the live one", &holders))?;
        let (live, standby) = writer.sides();
        let (origin, also) = fill(standby, live)?;
        standby.version = live.version.next(origin.stamp);
        let mut served = lock(&self.0.served);
        *served = origin.served(standby.version);
        writer.swap();
        Beacon::update(|beacon| beacon.restores += 1);
        Ok((served.version, also))
    }

    /// Pauses the runs while a supply that has been checked is written over the live bank.
    fn overwrite(
        &self,
        mut loading: Loading<'_>,
        supply: Supply<'_>,
        origin: Origin,
    ) -> Result<Version> {
        let paused = self.0.banks.pause(pin_patience(self.0.options.restore_timeout));
        let mut paused = paused.map_err(|holders| self.busy("the live version", &holders))?;
        let live = paused.live();
        loading.overwrite(live, supply)?;
        live.version = live.version.next(origin.stamp);
        *lock(&self.0.served) = origin.served(live.version);
        Beacon::update(|beacon| beacon.restores += 1);
        Ok(live.version)
    }

    fn busy(&self, what: &str, holders: &[String]) -> Error {
        let (timeout, holders) = (self.0.options.restore_timeout, holders.join(" and "));
        error!(
            Busy,
            "{what} is still held by {holders}, and a restore waits up to {timeout:?}; unpin it"
        )
    }
}

impl Origin {
    fn served(self, version: Version) -> Served {
        Served { version, written: self.written, restore_time: Some(self.started.elapsed()) }
    }
}

/// The graph without its training entries, if it has any.
fn without_training(graph: &Graph) -> Result<Option<Graph>> {
    graph.entries().iter().any(Entry::trains).then(|| graph.without_training()).transpose()
}

impl Target for Model {
    fn variables(&self) -> &Variables {
        &self.0.engine.variables
    }

    fn served(&self) -> Served {
        *lock(&self.0.served)
    }

    fn followers(&self) -> &Followers {
        &self.0.followers
    }

    fn restore(&self, found: Found<'_>, binding: &Binding) -> Result<(RestoreReport, Provenance)> {
        self.restore_found(found, binding)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Model");
        fields.field("entries", &self.entries()).field("version", &self.version());
        fields.finish_non_exhaustive()
    }
}
