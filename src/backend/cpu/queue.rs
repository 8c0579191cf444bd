//! The CPU as a [`Backend`]. Its work is done on the spot, in memory that the caller can read.

use super::{Cpu, scratch_bytes, target, unpack};
use crate::backend::{Backend, BankAccess, Editor, Queue, RunMemory, Sizing, Transfers};
use crate::compile::{ByteRange, Layout, Packing, Program, Target, WeightLocation};
use crate::device::Device;
use crate::error::{Result, error};
use crate::memory::{HostPages, Owner, PageSource, Region};
use crate::tensor::Elements;
use bytemuck::{cast_slice, cast_slice_mut};
use std::ops::Range;
use std::sync::Arc;

impl Sizing for Cpu {
    fn target(&self) -> Target {
        target::of(self.isa)
    }

    /// It stays in the second-level cache.
    fn piece_length(&self) -> usize {
        32 << 10
    }

    fn arena_bytes(&self, program: &Program, layout: &Layout) -> usize {
        layout.arena_bytes().saturating_add(scratch_bytes(program))
    }
}

impl Backend for Cpu {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn host(&self) -> &Cpu {
        self
    }

    fn sizing(&self) -> &dyn Sizing {
        self
    }

    fn pages(&self) -> Arc<dyn PageSource> {
        Arc::new(HostPages)
    }

    fn queue(self: Arc<Self>, _: &Owner) -> Result<Box<dyn Queue>> {
        Ok(Box::new(self))
    }

    fn read(&self, from: &Region, start: usize, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(&from.bytes()[start..][..to.len()]);
        Ok(())
    }

    fn unpack(
        &self,
        bank: &Region,
        extent: ByteRange,
        packing: Packing,
        to: &mut [f32],
    ) -> Result<()> {
        unpack(self.target().panel_width, packing, cast_slice(&bank.bytes()[extent.range()]), to);
        Ok(())
    }
}

impl Queue for Arc<Cpu> {
    fn prepare(&mut self, program: &Program, layout: &Layout, _: Transfers) -> Result<()> {
        self.start_threads_for(program, layout);
        Ok(())
    }

    fn run(&mut self, program: &Program, layout: &Layout, memory: RunMemory<'_>) -> Result<()> {
        Cpu::run(self, program, layout, memory)
    }

    fn run_one_by_one(
        &mut self,
        program: &Program,
        layout: &Layout,
        memory: RunMemory<'_>,
        lap: &mut dyn FnMut(),
    ) -> Result<()> {
        Cpu::run_one_by_one(self, program, layout, memory, lap)
    }

    fn output<'a>(&'a self, _: usize, arena: &'a Region, extent: ByteRange) -> Elements<'a> {
        Elements::Host(&arena.bytes()[extent.range()])
    }

    fn edit(
        &mut self,
        region: &mut Region,
        _: usize,
        work: &mut dyn FnMut(&mut dyn Editor) -> Result<()>,
    ) -> Result<()> {
        work(&mut HostEditor { cpu: self, region })
    }
}

struct HostEditor<'a> {
    cpu: &'a Cpu,
    region: &'a mut Region,
}

impl Editor for HostEditor<'_> {
    fn write(&mut self, start: usize, from: Elements<'_>) -> Result<()> {
        let Elements::Host(bytes) = from else {
            return Err(error!(Unsupported, "the CPU cannot read a GPU's memory"));
        };
        self.region.bytes_mut()[start..][..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn zero(&mut self, range: Range<usize>) -> Result<()> {
        self.region.bytes_mut()[range].fill(0);
        Ok(())
    }

    fn copy_from(&mut self, from: &Region, range: Range<usize>) -> Result<()> {
        self.write(range.start, Elements::Host(&from.bytes()[range]))
    }

    fn write_weight(
        &mut self,
        location: &WeightLocation,
        first: usize,
        values: &[f32],
    ) -> Result<()> {
        let to = cast_slice_mut(&mut self.region.bytes_mut()[location.range.range()]);
        match location.packing {
            Some(packing) => self.cpu.pack_rows(packing, first, values, to),
            None => to[first..][..values.len()].copy_from_slice(values),
        }
        Ok(())
    }

    fn run_assign(
        &mut self,
        program: &Program,
        layout: &Layout,
        arena: &mut Region,
        constants: &Region,
    ) -> Result<()> {
        let bank = BankAccess::Writable(self.region);
        self.cpu.run(
            program,
            layout,
            RunMemory { arena, bank, constants, inputs: &[], state: None, key: 0 },
        )
    }
}
