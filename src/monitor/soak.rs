//! Restores in turn while sessions run, and looks for growth and for mixed versions.
//!
//! Every output is compared, bit for bit, with that of a cold load of the checkpoint that its
//! version names.

use crate::checkpoint::Binding;
use crate::error::{Result, ensure, error};
use crate::graph::{Graph, GraphBuilder, live_nodes};
use crate::memory::{HeapUsage, ProcessUsage};
use crate::runtime::{Model, Outputs};
use crate::tensor::{Tensor, TensorView};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

/// The system may bring in a few pages of code or stack at any time. A leak of one byte per
/// restore shows in the heap, which gets no allowance.
const RESIDENT_ALLOWANCE: i64 = 128 << 10;

pub(crate) struct Soak<'a> {
    /// Makes a new model. No graph is kept, whose weights would count towards the peak.
    pub(crate) load: &'a dyn Fn() -> Result<Model>,
    pub(crate) inputs: &'a [TensorView<'a>],
    pub(crate) checkpoints: &'a [PathBuf],
    pub(crate) binding: &'a Binding,
    pub(crate) restores: u64,
    pub(crate) sessions: usize,
    /// Adds assign nodes at each restore, as other runtimes do, to show that the check can fail.
    pub(crate) leaky_control: bool,
}

pub(crate) struct SoakReport {
    pub(crate) runs: u64,
    pub(crate) mixed_outputs: u64,
    pub(crate) elapsed: Duration,
    pub(crate) peak_rss_bytes: usize,
    pub(crate) growth: ResourceCounts,
}

/// What must not grow, each with its key in the report.
pub(crate) type ResourceCounts = [(&'static str, i64); 8];

impl SoakReport {
    pub(crate) fn failures(&self) -> Vec<String> {
        let allowed = |name| if name == "rss_growth_bytes" { RESIDENT_ALLOWANCE } else { 0 };
        let counts = self.growth.into_iter().chain([("mixed_outputs", self.mixed_outputs as i64)]);
        counts
            .filter(|&(name, count)| count > allowed(name))
            .map(|(name, count)| format!("{name} is {count}"))
            .collect()
    }
}

fn count_resources(model: &Model) -> Result<ResourceCounts> {
    let (process, ledger) = (ProcessUsage::now()?, model.memory());
    let counts = [
        ("nodes_added", live_nodes()),
        ("heap_growth_bytes", HeapUsage::now().live_bytes),
        ("rss_growth_bytes", process.rss_bytes),
        ("ledger_growth_bytes", ledger.committed_bytes),
        ("gpu_growth_bytes", ledger.gpu.map_or(0, |gpu| gpu.reserved_bytes)),
        ("threads_added", process.threads),
        ("descriptors_added", process.descriptors),
        ("mappings_added", process.mappings),
    ];
    Ok(counts.map(|(name, count)| (name, count as i64)))
}

#[derive(Default)]
struct SoakCounters {
    runs: AtomicU64,
    mixed_outputs: AtomicU64,
    warm_sessions: AtomicU64,
    stop: AtomicBool,
}

impl Soak<'_> {
    /// `progress` is called with the number of restores so far, and must keep no memory.
    pub(crate) fn run(self, progress: impl FnMut(u64)) -> Result<SoakReport> {
        let counts = HeapUsage::now().allocations > 0;
        ensure!(counts, Unsupported, "the heap cannot be judged without the counting allocator");
        let cold = self.checkpoints.iter().map(|checkpoint| self.cold_outputs(checkpoint));
        let expected = cold.collect::<Result<Vec<_>>>()?;
        let model = (self.load)()?;
        self.restore_next(&model)?;
        let (counters, inputs) = (SoakCounters::default(), self.inputs);
        thread::scope(|scope| {
            let read = || {
                let outcome = keep_running(&model, inputs, &expected, &counters);
                counters.stop.store(true, Relaxed);
                outcome
            };
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, read);
            let readers: std::io::Result<Vec<_>> = (0..self.sessions).map(spawn).collect();
            let readers = readers.map_err(|cause| error!(Io, "cannot start a session: {cause}"));
            let readers = readers.inspect_err(|_| counters.stop.store(true, Relaxed))?;
            while counters.warm_sessions.load(Relaxed) < self.sessions as u64
                && !counters.stop.load(Relaxed)
            {
                thread::sleep(Duration::from_millis(1));
            }
            let report = self.measure(&model, &counters, progress);
            counters.stop.store(true, Relaxed);
            for reader in readers {
                reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
            }
            report
        })
    }

    fn cold_outputs(&self, checkpoint: &PathBuf) -> Result<Vec<Tensor>> {
        let model = (self.load)()?;
        model.restore_with(checkpoint, self.binding)?;
        let mut session = model.session()?;
        session.seed(0);
        session.run(self.inputs)?.iter().map(|(_, output)| output.to_tensor()).collect()
    }

    /// Version `n` is checkpoint `n - 1`, going round.
    fn restore_next(&self, model: &Model) -> Result<()> {
        let turn = model.version().sequence() as usize % self.checkpoints.len();
        model.restore_with(&self.checkpoints[turn], self.binding).map(drop)
    }

    fn measure(
        &self,
        model: &Model,
        counters: &SoakCounters,
        mut progress: impl FnMut(u64),
    ) -> Result<SoakReport> {
        const WARM_UP_ROUNDS: usize = 8;
        for _ in 0..WARM_UP_ROUNDS {
            self.checkpoints.iter().try_for_each(|_| self.restore_next(model))?;
            progress(0);
            count_resources(model)?;
        }
        let (before, started, mut leaked) = (count_resources(model)?, Instant::now(), Vec::new());
        for done in (1..=self.restores).take_while(|_| !counters.stop.load(Relaxed)) {
            self.restore_next(model)?;
            if self.leaky_control {
                leaked.push(assigns_of_new_constants(model)?);
            }
            progress(done);
        }
        let mut growth = count_resources(model)?;
        growth.iter_mut().zip(before).for_each(|(after, before)| after.1 -= before.1);
        Ok(SoakReport {
            runs: counters.runs.load(Relaxed),
            mixed_outputs: counters.mixed_outputs.load(Relaxed),
            elapsed: started.elapsed(),
            peak_rss_bytes: ProcessUsage::now()?.peak_rss_bytes,
            growth,
        })
    }
}

fn keep_running(
    model: &Model,
    inputs: &[TensorView<'_>],
    expected: &[Vec<Tensor>],
    counters: &SoakCounters,
) -> Result<()> {
    let mut session = model.session()?;
    session.run(inputs)?;
    counters.warm_sessions.fetch_add(1, Relaxed);
    while !counters.stop.load(Relaxed) {
        session.seed(0);
        let outputs = session.run(inputs)?;
        let turn = (outputs.version().sequence() - 1) as usize % expected.len();
        counters.mixed_outputs.fetch_add(u64::from(!are_equal(&outputs, &expected[turn])), Relaxed);
        counters.runs.fetch_add(1, Relaxed);
    }
    Ok(())
}

fn are_equal(outputs: &Outputs<'_>, expected: &[Tensor]) -> bool {
    let mut pairs = outputs.iter().zip(expected);
    pairs.all(|((_, output), expected)| {
        output.as_bytes().is_ok_and(|bytes| bytes == expected.bytes())
    })
}

/// What `variable.assign(value)` leaves behind in a graph that is never sealed.
fn assigns_of_new_constants(model: &Model) -> Result<Graph> {
    let mut builder = GraphBuilder::new();
    for (name, weight) in model.weights()? {
        let variable = builder.variable(&name, weight)?;
        builder.entry(&name, &[], &[(&name, variable)])?;
    }
    builder.seal()
}
