//! The CPU as a [`Backend`]. Its work is done on the spot, in memory that the caller can read.

use super::{Cpu, FiniteWeights, RowLayers, restore, scratch_bytes, target, unpack};
use crate::backend::{Backend, BankAccess, Editor, Queue, RunMemory, Sizing, Transfers};
use crate::backend::{Patch, PatchReader, Piece, PieceOptions, PieceReader, RestoreSizes};
use crate::compile::{ByteRange, Layout, Packing, Program, Target, WeightLocation};
use crate::device::Device;
use crate::error::{Result, error};
use crate::memory::{HostPages, Owner, PageSource, Purpose, Region};
use crate::tensor::{DType, Elements};
use std::ops::Range;
use std::sync::Arc;

impl Sizing for Cpu {
    fn target(&self) -> Target {
        target::of(self.isa, self.threads())
    }

    /// It stays in the second-level cache.
    fn piece_length(&self, dtype: DType) -> usize {
        (128 << 10) / dtype.size()
    }

    fn arena_bytes(&self, program: &Program, layout: &Layout) -> usize {
        layout.arena_bytes().saturating_add(scratch_bytes(program))
    }

    fn restore_bytes(&self, sizes: RestoreSizes) -> [Vec<usize>; 2] {
        [vec![restore::scratch_bytes(sizes)], Vec::new()]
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

    fn sharing_identity(&self) -> Result<String> {
        Ok(self.instruction_set().to_string())
    }

    fn queue(self: Arc<Self>, owner: &Owner) -> Result<Box<dyn Queue>> {
        let scratch = owner.host_region(Purpose::Staging);
        let (row_layers, finite_weights) = Default::default();
        Ok(Box::new(HostQueue { cpu: self, scratch, row_layers, finite_weights }))
    }

    fn read(&self, from: &Region, start: usize, to: &mut [u8]) -> Result<()> {
        to.copy_from_slice(&from.bytes()[start..][..to.len()]);
        Ok(())
    }

    fn unpack(
        &self,
        bank: &Region,
        location: &WeightLocation,
        packing: Packing,
        to: &mut [u8],
    ) -> Result<()> {
        let panels = &bank.bytes()[location.range.range()];
        unpack(self.target().panel_width, packing, (panels, location.dtype.size()), to);
        Ok(())
    }
}

struct HostQueue {
    cpu: Arc<Cpu>,
    /// The threads of a restore each have a part of this.
    scratch: Region,
    /// They are those of the layout that was last prepared.
    row_layers: RowLayers,
    finite_weights: FiniteWeights,
}

impl Queue for HostQueue {
    fn prepare(&mut self, program: &Program, layout: &Layout, _: Transfers) -> Result<()> {
        self.cpu.start_threads_for(program, layout);
        self.row_layers = RowLayers::find(program, layout, self.cpu.target().panel_width / 2);
        self.finite_weights.make_room(program.spaces.len());
        Ok(())
    }

    fn run(&mut self, program: &Program, layout: &Layout, memory: RunMemory<'_>) -> Result<()> {
        self.cpu.run(program, layout, &self.row_layers, &mut self.finite_weights, memory)
    }

    fn run_one_by_one(
        &mut self,
        program: &Program,
        layout: &Layout,
        memory: RunMemory<'_>,
        lap: &mut dyn FnMut(),
    ) -> Result<()> {
        self.cpu.run_one_by_one(program, layout, &mut self.finite_weights, memory, lap)
    }

    fn output<'a>(&'a self, _: usize, arena: &'a Region, extent: ByteRange) -> Elements<'a> {
        Elements::Host(&arena.bytes()[extent.range()])
    }

    fn reserve_for_restores(&mut self, sizes: RestoreSizes) -> Result<()> {
        self.scratch.grow_to(restore::scratch_bytes(sizes))
    }

    fn edit(
        &mut self,
        region: &mut Region,
        _: usize,
        work: &mut dyn FnMut(&mut dyn Editor) -> Result<()>,
    ) -> Result<()> {
        work(&mut HostEditor { queue: self, region, refused: None })
    }

    fn trim(&mut self) {
        self.scratch.trim();
    }
}

struct HostEditor<'a> {
    queue: &'a mut HostQueue,
    region: &'a mut Region,
    refused: Option<usize>,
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

    fn write_pieces(
        &mut self,
        pieces: &[Piece],
        reader: &dyn PieceReader,
        options: PieceOptions,
    ) -> Result<()> {
        let HostQueue { cpu, scratch, .. } = self.queue;
        let (scratch, bank) = (scratch.bytes_mut(), self.region.bytes_mut());
        let refused = cpu.write_pieces(pieces, reader, options, scratch, bank)?;
        self.refused = self.refused.into_iter().chain(refused).min();
        Ok(())
    }

    fn scatter(
        &mut self,
        location: &WeightLocation,
        positions: &mut [usize],
        values: &[u8],
    ) -> Result<()> {
        let variable = &mut self.region.bytes_mut()[location.range.range()];
        self.queue.cpu.scatter(location, positions, values, variable);
        Ok(())
    }

    fn patch(&mut self, patches: &[Patch], reader: PatchReader<'_>, threads: usize) -> Result<()> {
        self.queue.cpu.patch(patches, reader, threads, self.region.bytes_mut())
    }

    fn first_refused(&mut self) -> Result<Option<usize>> {
        Ok(self.refused)
    }

    fn run_assign(
        &mut self,
        program: &Program,
        layout: &Layout,
        arena: &mut Region,
        constants: &Region,
    ) -> Result<()> {
        let bank = BankAccess::Writable(self.region);
        self.queue.cpu.run(
            program,
            layout,
            &RowLayers::default(),
            &mut FiniteWeights::default(),
            RunMemory { arena, bank, constants, inputs: &[], state: None, cache: None, key: 0 },
        )
    }
}
