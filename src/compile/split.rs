//! The assign/step split: which program runs each kernel, and where each buffer lives.
//!
//! A bank holds every variable once, raw or packed, and each derived value that a step reads. What
//! the assign program computes only on the way stays in its own arena.

use super::fusion::Stage;
use super::grouping::find_groups;
use super::kernel::{BufferId, Kernel, SizeId};
use super::layout::Layout;
use super::lowered::{BufferKind, EntryIo, Lowered};
use super::microbatch::{KernelGroup, MicrobatchPolicy};
use super::planner::{ArenaPlan, ByteRange, LiveBuffer};
use super::program::{Compiled, OutputBuffer, Program, Space, WeightLocation, nominal};
use super::tables::Tables;
use super::target::Target;
use crate::graph::Entry;
use crate::tensor::{DType, Dim};
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

pub(super) fn split(
    mut lowered: Lowered,
    entries: &[Entry],
    dtypes: &[DType],
    target: Target,
) -> Compiled {
    let io = std::mem::take(&mut lowered.io);
    let mut shared = SharedSpaces::new(&lowered);

    let mut weights = Vec::new();
    for (&buffer, &dtype) in lowered.variables.iter().zip(dtypes) {
        let packing = lowered.packings.get(&buffer).copied();
        weights.push(WeightLocation { range: shared.put(buffer, Space::Bank), dtype, packing });
    }
    let at_stage = |stage| {
        let buffers = &lowered.buffers;
        lowered.kernels.iter().filter(move |kernel| buffers[kernel.output()].stage == stage)
    };
    let mut derived = Vec::new();
    let commits = io.iter().flat_map(|io| &io.commit).flat_map(Kernel::reads);
    for buffer in at_stage(Stage::Step).flat_map(Kernel::reads).chain(commits) {
        let info = &lowered.buffers[buffer];
        let hoisted = info.stage == Stage::Assign && matches!(info.kind, BufferKind::Computed);
        if hoisted && shared.spaces[buffer] != Space::Bank {
            shared.put(buffer, Space::Bank);
            derived.push(buffer);
        }
    }
    let mut constants = Vec::new();
    for (buffer, info) in lowered.buffers.iter().enumerate() {
        if let BufferKind::Constant(tensor) = &info.kind {
            constants.push((Arc::clone(tensor), shared.put(buffer, Space::Constants)));
        }
    }

    let hoisted = needed(at_stage(Stage::Assign), derived);
    let assign = shared.program(hoisted, &HashSet::new(), EntryIo::default(), None);
    let steps = entries.iter().zip(io).map(|(entry, io)| {
        let outputs = io.outputs.iter().map(|output| output.buffer);
        let wanted = outputs.chain(io.state.iter().map(|state| state.next));
        let wanted = wanted.chain(io.commit.iter().flat_map(Kernel::reads));
        let kernels = needed(at_stage(Stage::Step), wanted);
        shared.program(kernels, &entry.size_names().collect(), io, target.microbatches)
    });
    let steps = steps.collect();
    let SharedSpaces { bank_bytes, constant_bytes, .. } = shared;
    Compiled { weights, assign, steps, bank_bytes, constants, constant_bytes }
}

/// The kernels that the `wanted` buffers depend on, in their order.
fn needed<'a>(
    kernels: impl DoubleEndedIterator<Item = &'a Kernel>,
    wanted: impl IntoIterator<Item = BufferId>,
) -> Vec<Kernel> {
    let mut wanted: HashSet<BufferId> = wanted.into_iter().collect();
    let mut kept = Vec::new();
    for kernel in kernels.rev() {
        if kernel.writes().iter().any(|buffer| wanted.contains(buffer)) {
            wanted.extend(kernel.reads());
            kept.push(kernel.clone());
        }
    }
    kept.reverse();
    kept
}

/// The locations that all programs share: the bank and the constants.
struct SharedSpaces<'a> {
    lowered: &'a Lowered,
    spaces: Vec<Space>,
    ranges: Vec<ByteRange>,
    bank_bytes: usize,
    constant_bytes: usize,
}

impl<'a> SharedSpaces<'a> {
    fn new(lowered: &'a Lowered) -> Self {
        let count = lowered.buffers.len();
        let (spaces, ranges) = (vec![Space::Arena; count], vec![ByteRange::default(); count]);
        Self { lowered, spaces, ranges, bank_bytes: 0, constant_bytes: 0 }
    }

    fn put(&mut self, buffer: BufferId, space: Space) -> ByteRange {
        let bytes = self.nominal_bytes(buffer);
        let top =
            if space == Space::Bank { &mut self.bank_bytes } else { &mut self.constant_bytes };
        let range = ByteRange { start: *top, bytes };
        *top = range.padded_end();
        (self.spaces[buffer], self.ranges[buffer]) = (space, range);
        range
    }

    fn nominal_bytes(&self, buffer: BufferId) -> usize {
        nominal(&self.lowered.sizes[self.lowered.buffers[buffer].bytes.0]).max(0) as usize
    }

    fn program(
        &self,
        mut kernels: Vec<Kernel>,
        size_names: &HashSet<&str>,
        io: EntryIo,
        microbatches: Option<MicrobatchPolicy>,
    ) -> Program {
        let (EntryIo { inputs, outputs, state, commit }, mut spaces) = (io, self.spaces.clone());
        kernels.extend(commit);
        for (position, &buffer) in inputs.iter().enumerate() {
            spaces[buffer] = Space::Input(position);
        }
        for buffer in state.iter().flat_map(|state| [state.current, state.next]) {
            spaces[buffer] = Space::State;
        }
        let buffer_bytes = self.lowered.buffers.iter().map(|buffer| buffer.bytes).collect();
        let mut tables = Tables { sizes: self.lowered.sizes.clone(), spaces, buffer_bytes };
        let groups = microbatches.map_or(Vec::new(), |policy| {
            find_groups(&mut kernels, outputs.iter().map(|it| it.buffer), &mut tables, policy)
        });
        let plan = ArenaPlan::new(&live_buffers(&kernels, &groups, &outputs, &tables));
        let Tables { sizes, spaces, buffer_bytes } = tables;
        let mut template = Layout {
            sizes: sizes.iter().map(|dim| dim.fixed().unwrap_or(0)).collect(),
            ranges: self.ranges.clone(),
            arena_bytes: 0,
            has_microbatches: false,
        };
        template.ranges.resize(spaces.len(), ByteRange::default());
        let mut program = Program {
            origins: self.lowered.buffers.iter().map(|buffer| buffer.origin.clone()).collect(),
            varying_sizes: sizes_set_by(size_names, &sizes),
            inputs: inputs.iter().map(|&input| self.lowered.buffers[input].bytes).collect(),
            plan,
            buffer_bytes,
            template,
            kernels,
            groups,
            outputs,
            state,
            spaces,
        };
        program.template = program.placed(&program.template);
        program
    }
}

/// A group counts as one kernel, since its microbatches are at different kernels at the same time.
fn live_buffers(
    kernels: &[Kernel],
    groups: &[KernelGroup],
    outputs: &[OutputBuffer],
    tables: &Tables,
) -> Vec<LiveBuffer> {
    let (mut times, mut holders) = (Vec::from_iter(0..kernels.len()), HashMap::new());
    for group in groups {
        times[group.kernels.clone()].fill(group.kernels.start);
        holders.extend(group.locals().map(|local| (local, group.workspace)));
    }
    let by_kernels = times.into_iter().zip(kernels).flat_map(|(time, kernel)| {
        kernel.reads().into_iter().chain(kernel.writes()).map(move |buffer| (time, buffer))
    });
    let by_caller = outputs.iter().map(|output| (kernels.len(), output.buffer));
    let mut live = BTreeMap::new();
    for (time, buffer) in by_kernels.chain(by_caller) {
        let buffer = holders.get(&buffer).copied().unwrap_or(buffer);
        if tables.spaces[buffer] == Space::Arena {
            let nominal_bytes = tables.nominal_bytes(buffer);
            let first_use = LiveBuffer { buffer, nominal_bytes, live_ranges: [[time; 2]].into() };
            live.entry(buffer).or_insert(first_use).live_ranges[0][1] = time;
        }
    }
    live.into_values().collect()
}

/// The symbolic sizes that these names determine. The others belong to other entries.
fn sizes_set_by(names: &HashSet<&str>, sizes: &[Dim]) -> Vec<(SizeId, Dim)> {
    let varying = sizes.iter().enumerate().filter(|(_, dim)| {
        let mut known = dim.fixed().is_none();
        dim.for_each_name(&mut |name| known &= names.contains(name));
        known
    });
    varying.map(|(index, dim)| (SizeId(index), dim.clone())).collect()
}
