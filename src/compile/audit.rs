//! For tests: checks that no kernel of a program reads a buffer that another has overwritten.
//!
//! The check is independent of the planner's live ranges. It simulates the program, and tracks
//! which buffers still hold what was written to them.

use super::kernel::{BufferId, Kernel};
use super::layout::Layout;
use super::program::{Program, Space};
use crate::memory::ALIGNMENT;
use std::collections::HashSet;
use std::ops::Range;

struct SimulatedArena<'a> {
    program: &'a Program,
    layout: &'a Layout,
    intact: HashSet<BufferId>,
}

impl Program {
    /// Checks the program at these sizes, and a training step also with the most recomputation.
    pub(crate) fn audit(&self, size: &impl Fn(&str) -> Option<i64>) {
        let mut layout = self.layout();
        self.bind(&mut layout, size).unwrap();
        self.audit_at(&layout);
        if self.kernels.iter().any(|kernel| matches!(kernel, Kernel::Update(_))) {
            let recomputing = self.recomputing(&layout, 0);
            recomputing.bind(&mut layout, size).unwrap();
            recomputing.audit_at(&layout);
        }
    }

    fn audit_at(&self, layout: &Layout) {
        let mut arena = SimulatedArena { program: self, layout, intact: HashSet::new() };
        self.kernels.iter().for_each(|kernel| arena.run(kernel));
        self.outputs.iter().for_each(|output| arena.read(output.buffer));
    }
}

impl SimulatedArena<'_> {
    /// A buffer's range with its padding, which kernels may write. It is empty outside the arena.
    fn bytes(&self, buffer: BufferId) -> Range<usize> {
        if self.program.spaces[buffer] != Space::Arena {
            return 0..0;
        }
        let length = self.layout.signed(self.program.buffer_bytes[buffer]).max(0) as usize;
        let start = self.layout.byte_range(buffer).start;
        start..start + length.next_multiple_of(ALIGNMENT)
    }

    fn read(&self, buffer: BufferId) {
        let is_sound = self.bytes(buffer).is_empty() || self.intact.contains(&buffer);
        assert!(is_sound, "buffer {buffer} is read after it was overwritten, or never written");
    }

    fn write(&mut self, buffer: BufferId) {
        let (own, mut intact) = (self.bytes(buffer), std::mem::take(&mut self.intact));
        assert!(own.start.is_multiple_of(ALIGNMENT) && own.end <= self.layout.arena_bytes());
        intact.retain(|&other| {
            let other = self.bytes(other);
            own.start.max(other.start) >= own.end.min(other.end)
        });
        intact.insert(buffer);
        self.intact = intact;
    }

    /// A kernel reads while it writes, so its output may overlap none of its inputs.
    fn step(&mut self, reads: &[BufferId], output: BufferId) {
        self.write(output);
        reads.iter().for_each(|&buffer| self.read(buffer));
    }

    fn run(&mut self, kernel: &Kernel) {
        let Kernel::Loop(repeated) = kernel else {
            if matches!(kernel, Kernel::Scatter(_)) {
                self.read(kernel.output());
            }
            return self.step(&kernel.reads(), kernel.output());
        };
        let carries = || repeated.carries.iter();
        carries().for_each(|carry| self.step(&[carry.initial], carry.current));
        for iteration in 0..2 {
            repeated.items.iter().for_each(|item| self.step(&[item.whole], item.slice));
            repeated.body.iter().for_each(|kernel| self.run(kernel));
            for stack in &repeated.stacks {
                // Each iteration adds to what the earlier ones have stacked.
                (0..iteration).for_each(|_| self.read(stack.whole));
                self.step(&[stack.slice], stack.whole);
            }
            carries().for_each(|carry| self.step(&[carry.next], carry.current));
        }
        carries().for_each(|carry| self.step(&[carry.current], carry.last));
    }
}
