//! Where the time of a run goes, kernel by kernel.

use super::workspace::Workspace;
use crate::backend::{BankAccess, RunMemory};
use crate::error::Result;
use crate::tensor::TensorView;
use std::time::{Duration, Instant};

pub(crate) struct TimedKernel {
    pub(crate) title: String,
    /// The node's name in its file, or the source line that made it.
    pub(crate) origin: String,
    pub(crate) operations: f64,
    /// The size of the buffers that the kernel reads or writes.
    pub(crate) bytes: usize,
    /// The median over the runs.
    pub(crate) time: Duration,
}

impl Workspace {
    /// Repeats the last run, which had these inputs, for about `budget`.
    pub(super) fn profile(
        &mut self,
        mut bank: BankAccess<'_>,
        inputs: &[TensorView<'_>],
        budget: Duration,
    ) -> Result<Vec<TimedKernel>> {
        const RUNS: std::ops::Range<usize> = 3..1000;
        let program =
            self.recomputing.as_deref().unwrap_or(&self.engine.compiled.steps[self.entry]);
        let layout = &self.layout;
        let (mut runs, started) = (Vec::new(), Instant::now());
        while runs.len() < RUNS.start || (runs.len() < RUNS.end && started.elapsed() < budget) {
            let bank = match &mut bank {
                &mut BankAccess::ReadOnly { bank, version } => {
                    BankAccess::ReadOnly { bank, version }
                }
                BankAccess::Writable(bank) => BankAccess::Writable(bank),
            };
            let (arena, constants) = (&mut self.arena, &self.engine.constants);
            let state = Some(&mut self.state.memory);
            let memory = RunMemory { arena, bank, constants, inputs, state, cache: None, key: 0 };
            let mut laps = Vec::with_capacity(program.kernels.len() + 1);
            self.queue
                .run_one_by_one(program, layout, memory, &mut || laps.push(Instant::now()))?;
            runs.push(laps);
        }
        let timed = program.kernels.iter().enumerate().map(|(index, kernel)| {
            let mut times: Vec<_> = runs.iter().map(|laps| laps[index + 1] - laps[index]).collect();
            times.sort_unstable();
            let origin = program.origins[kernel.output()].as_ref();
            TimedKernel {
                title: kernel.title(layout),
                origin: origin.map(ToString::to_string).unwrap_or_default(),
                operations: kernel.operations(layout),
                bytes: program.bytes_touched(kernel, layout),
                time: times[times.len() / 2],
            }
        });
        Ok(timed.collect())
    }
}
