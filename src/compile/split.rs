//! The assign/step split: which program runs each kernel, and where each buffer lives.
//!
//! A bank holds every variable once, raw or packed, and each derived value that a step reads. What
//! the assign program computes only on the way stays in its own arena.

use super::fusion::Stage;
use super::kernel::{BufferId, Kernel, Size};
use super::lowered::{Contents, Ends, Lowered};
use super::planner::{Extent, Plan, Request};
use super::program::{Compiled, Home, Layout, Output, Program, Space, nominal};
use crate::graph::Entry;
use crate::tensor::Dim;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

pub(super) fn split(mut lowered: Lowered, entries: &[Entry]) -> Compiled {
    let variables = pack_variables_in_place(&mut lowered);
    let ends = std::mem::take(&mut lowered.ends);
    let mut places = Places::new(&lowered);

    let mut homes = Vec::new();
    for buffer in variables {
        let packing = lowered.packings.get(&buffer).copied();
        homes.push(Home { extent: places.put(buffer, Space::Bank), packing });
    }
    let at_stage = |stage| {
        let buffers = &lowered.buffers;
        lowered.kernels.iter().filter(move |kernel| buffers[kernel.output()].stage == stage)
    };
    let mut derived = Vec::new();
    let commits = ends.iter().flat_map(|ends| &ends.commit).flat_map(Kernel::reads);
    for buffer in at_stage(Stage::Step).flat_map(Kernel::reads).chain(commits) {
        let info = &lowered.buffers[buffer];
        let hoisted = info.stage == Stage::Assign && matches!(info.contents, Contents::Computed);
        if hoisted && places.spaces[buffer] != Space::Bank {
            places.put(buffer, Space::Bank);
            derived.push(buffer);
        }
    }
    let mut constants = Vec::new();
    for (buffer, info) in lowered.buffers.iter().enumerate() {
        if let Contents::Constant(tensor) = &info.contents {
            constants.push((Arc::clone(tensor), places.put(buffer, Space::Constants)));
        }
    }

    let assign =
        places.program(needed(at_stage(Stage::Assign), derived), &HashSet::new(), Ends::default());
    let steps = entries.iter().zip(ends).map(|(entry, ends)| {
        let outputs = ends.outputs.iter().map(|output| output.buffer);
        let wanted = outputs.chain(ends.state.iter().map(|state| state.next));
        let wanted = wanted.chain(ends.commit.iter().flat_map(Kernel::reads));
        places.program(needed(at_stage(Stage::Step), wanted), &entry.size_names().collect(), ends)
    });
    let steps = steps.collect();
    let Places { bank_bytes, constant_bytes, .. } = places;
    Compiled { homes, assign, steps, bank_bytes, constants, constant_bytes }
}

/// A variable whose one use is to be packed needs no raw copy: its slot feeds the panels directly.
/// Gives the buffer that each variable lives in.
fn pack_variables_in_place(lowered: &mut Lowered) -> Vec<BufferId> {
    let mut readers = vec![Vec::new(); lowered.buffers.len()];
    for kernel in lowered.kernels.iter().chain(lowered.ends.iter().flat_map(|ends| &ends.commit)) {
        kernel.reads().into_iter().for_each(|buffer| readers[buffer].push(kernel.output()));
    }
    let home = |&variable: &BufferId| match readers[variable][..] {
        [packed]
            if lowered.packings.contains_key(&packed)
                && lowered.buffers[packed].stage == Stage::Assign =>
        {
            packed
        }
        _ => variable,
    };
    let homes: Vec<BufferId> = lowered.variables.iter().map(home).collect();
    homes.iter().for_each(|&home| lowered.buffers[home].contents = Contents::Variable);
    let buffers = &lowered.buffers;
    lowered
        .kernels
        .retain(|kernel| !matches!(buffers[kernel.output()].contents, Contents::Variable));
    homes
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

/// The places that are the same for every program. Any other buffer is in an arena or an input.
struct Places<'a> {
    lowered: &'a Lowered,
    spaces: Vec<Space>,
    extents: Vec<Extent>,
    bank_bytes: usize,
    constant_bytes: usize,
}

impl<'a> Places<'a> {
    fn new(lowered: &'a Lowered) -> Self {
        let count = lowered.buffers.len();
        let (spaces, extents) = (vec![Space::Arena; count], vec![Extent::default(); count]);
        Self { lowered, spaces, extents, bank_bytes: 0, constant_bytes: 0 }
    }

    fn put(&mut self, buffer: BufferId, space: Space) -> Extent {
        let bytes = self.nominal_bytes(buffer);
        let top =
            if space == Space::Bank { &mut self.bank_bytes } else { &mut self.constant_bytes };
        let extent = Extent { start: *top, bytes };
        *top = extent.padded_end();
        (self.spaces[buffer], self.extents[buffer]) = (space, extent);
        extent
    }

    fn nominal_bytes(&self, buffer: BufferId) -> usize {
        nominal(&self.lowered.sizes[self.lowered.buffers[buffer].bytes.0]).max(0) as usize
    }

    fn program(&self, mut kernels: Vec<Kernel>, size_names: &HashSet<&str>, ends: Ends) -> Program {
        let (Ends { inputs, outputs, state, commit }, mut spaces) = (ends, self.spaces.clone());
        kernels.extend(commit);
        for (position, &buffer) in inputs.iter().enumerate() {
            spaces[buffer] = Space::Input(position);
        }
        for buffer in state.iter().flat_map(|state| [state.current, state.next]) {
            spaces[buffer] = Space::State;
        }
        let sizes = &self.lowered.sizes;
        let mut template = Layout {
            sizes: sizes.iter().map(|dim| dim.fixed().unwrap_or(0)).collect(),
            extents: self.extents.clone(),
            arena_bytes: 0,
        };
        let mut program = Program {
            plan: Plan::new(&self.lifetimes(&kernels, &outputs, &spaces)),
            buffer_bytes: self.lowered.buffers.iter().map(|buffer| buffer.bytes).collect(),
            origins: self.lowered.buffers.iter().map(|buffer| buffer.origin.clone()).collect(),
            varying_sizes: sizes_set_by(size_names, sizes),
            template: template.clone(),
            inputs: inputs.iter().map(|&input| self.lowered.buffers[input].bytes).collect(),
            kernels,
            outputs,
            state,
            spaces,
        };
        program.place(&mut template);
        program.template = template;
        program
    }

    fn lifetimes(&self, kernels: &[Kernel], outputs: &[Output], spaces: &[Space]) -> Vec<Request> {
        let by_kernels = kernels.iter().enumerate().flat_map(|(time, kernel)| {
            kernel.reads().into_iter().chain(kernel.writes()).map(move |buffer| (time, buffer))
        });
        let by_caller = outputs.iter().map(|output| (kernels.len(), output.buffer));
        let mut requests = BTreeMap::new();
        for (time, buffer) in by_kernels.chain(by_caller) {
            if spaces[buffer] == Space::Arena {
                let nominal_bytes = self.nominal_bytes(buffer);
                let request = Request { buffer, nominal_bytes, lives: [[time; 2]].into() };
                requests.entry(buffer).or_insert(request).lives[0][1] = time;
            }
        }
        requests.into_values().collect()
    }
}

/// The symbolic sizes that these names determine. The others belong to other entries.
fn sizes_set_by(names: &HashSet<&str>, sizes: &[Dim]) -> Vec<(Size, Dim)> {
    let varying = sizes.iter().enumerate().filter(|(_, dim)| {
        let mut known = dim.fixed().is_none();
        dim.for_each_name(&mut |name| known &= names.contains(&**name));
        known
    });
    varying.map(|(index, dim)| (Size(index), dim.clone())).collect()
}
