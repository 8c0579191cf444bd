//! The execution frame of one run, which hands each kernel slices that end where their buffers do.
#![allow(unsafe_code)]

use super::finite_weights::FiniteWeights;
use super::isa::Isa;
use super::threads::{Scratch, ScratchRow};
use crate::backend::{BankAccess, RunMemory};
use crate::compile::kernel::{BufferId, View};
use crate::compile::microbatch::KernelGroup;
use crate::compile::{Layout, Program, Space};
use crate::memory::{PagedCache, Region};
use crate::tensor::{DType, TensorView, floats};
use bytemuck::Pod;
use smallvec::SmallVec;
use std::ops::{Deref, Range};
use std::ptr::NonNull;

const NO_MEMORY: NonNull<[u8]> = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);

/// Some floats of a buffer, looked up ahead of the runs at one layout.
pub(super) struct Place {
    space: Space,
    floats: Range<usize>,
}

impl Place {
    /// A state has none, since it moves from run to run.
    pub(super) fn of(
        program: &Program,
        layout: &Layout,
        buffer: BufferId,
        floats: Range<usize>,
    ) -> Option<Self> {
        let start = match program.spaces[buffer] {
            Space::Input(_) => 0,
            Space::Arena | Space::Bank | Space::Constants => {
                let extent = layout.byte_range(buffer);
                assert!(floats.end <= (extent.padded_end() - extent.start) / size_of::<f32>());
                extent.start / size_of::<f32>()
            }
            _ => return None,
        };
        Some(Self {
            space: program.spaces[buffer],
            floats: start + floats.start..start + floats.end,
        })
    }

    pub(super) fn overlaps(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.floats, &other.floats);
        self.space == other.space && own.start.max(theirs.start) < own.end.min(theirs.end)
    }
}

/// Dereferences to its [`Layout`], which has the run's sizes.
pub(super) struct Frame<'a> {
    layout: &'a Layout,
    spaces: &'a [Space],
    /// The arena, the bank, the constants, the state and a microbatch's local memory. In an array,
    /// choosing one takes no jump.
    memories: [NonNull<[u8]>; 5],
    /// The items of a microbatch.
    items: Range<usize>,
    bank_is_writable: bool,
    /// A trainer has none, since its weights change in every run.
    finite_weights: Option<&'a FiniteWeights>,
    pub(super) key: u64,
    /// It is borrowed mutably for the run, so kernels may write its pages.
    pub(super) cache: Option<&'a PagedCache>,
    /// The addresses that the running kernel writes. A read of them is a bug in the compiler.
    written: Range<usize>,
    /// The variables that a running update writes.
    also_written: SmallVec<[BufferId; 4]>,
    inputs: &'a [TensorView<'a>],
    /// Where each buffer lies instead, if a test has moved it between guard pages.
    #[cfg(test)]
    relocated: Vec<NonNull<[u8]>>,
}

// SAFETY: a shared frame only gives out shared slices of memory that it has borrowed.
unsafe impl Sync for Frame<'_> {}

impl<'a> Frame<'a> {
    #[inline(always)]
    pub(super) fn new(
        program: &'a Program,
        layout: &'a Layout,
        memory: RunMemory<'a>,
        finite_weights: &'a mut FiniteWeights,
    ) -> (Self, &'a mut Scratch) {
        let (arena, rest) = memory.arena.bytes_mut().split_at_mut(layout.arena_bytes());
        let (bank, bank_is_writable, finite_weights) = match memory.bank {
            BankAccess::ReadOnly { bank, version } => {
                (bank.bytes().into(), false, Some(finite_weights.of_version(version)))
            }
            BankAccess::Writable(bank) => (bank.bytes_mut().into(), true, None),
        };
        let state = memory.state.map_or(&mut [][..], Region::bytes_mut);
        let frame = Self {
            layout,
            spaces: &program.spaces,
            memories: [
                arena.into(),
                bank,
                memory.constants.bytes().into(),
                state.into(),
                NO_MEMORY,
            ],
            items: 0..0,
            bank_is_writable,
            finite_weights,
            key: memory.key,
            cache: memory.cache.map(|cache| &*cache),
            written: 0..0,
            also_written: SmallVec::new(),
            inputs: memory.inputs,
            #[cfg(test)]
            relocated: Vec::new(),
        };
        let whole_rows = rest.len() - rest.len() % size_of::<ScratchRow>();
        (frame, bytemuck::cast_slice_mut(&mut rest[..whole_rows]))
    }

    /// The frame in which a group's body works on these items, in that slot of its workspace.
    ///
    /// # Safety
    /// Meanwhile nothing else uses the slot or the items, or writes what the body shares.
    #[inline(always)]
    pub(super) unsafe fn for_microbatch(
        &self,
        group: &KernelGroup,
        items: Range<usize>,
        slot: usize,
    ) -> Self {
        let (workspace, bytes) = (self.locate(group.workspace), self.size(group.microbatch_bytes));
        let mut memories = self.memories;
        memories[4] = part_of(workspace, slot * bytes..workspace.len().min((slot + 1) * bytes));
        Self {
            memories,
            items,
            written: 0..0,
            also_written: SmallVec::new(),
            #[cfg(test)]
            relocated: self.relocated.clone(),
            ..*self
        }
    }

    /// # Safety
    /// The places do not overlap, and nothing else uses them while the frame has them.
    #[cfg(test)]
    pub(super) unsafe fn relocate(&mut self, places: Vec<NonNull<[u8]>>) {
        self.relocated = places;
    }

    #[inline(always)]
    pub(super) fn may_write(&self, buffer: BufferId) -> bool {
        match self.spaces[buffer] {
            Space::Arena | Space::State | Space::Local => true,
            Space::Bank => self.bank_is_writable,
            Space::Slab { whole, .. } => matches!(self.spaces[whole], Space::Arena | Space::State),
            Space::Constants | Space::Input(_) => false,
        }
    }

    /// Splits the frame into what a kernel may read and the buffer that it writes.
    #[inline(always)]
    pub(super) fn open(&mut self, output: BufferId) -> (&Self, &mut [u8]) {
        assert!(self.may_write(output));
        let mut bytes = self.locate(output);
        self.written = bytes.addr().get()..bytes.addr().get() + bytes.len();
        self.also_written.clear();
        // SAFETY: the memory is borrowed mutably, and `buffer` now refuses these addresses.
        (self, unsafe { bytes.as_mut() })
    }

    /// As [`open`](Self::open), for a kernel that writes several variables.
    pub(super) fn open_all(
        &mut self,
        outputs: impl Iterator<Item = BufferId>,
    ) -> (&Self, SmallVec<[&mut [u8]; 4]>) {
        (self.written, self.also_written) = (0..0, outputs.collect());
        let open = |(index, &output): (usize, &BufferId)| {
            assert!(self.spaces[output] == Space::Bank && self.bank_is_writable);
            assert!(!self.also_written[..index].contains(&output));
            // SAFETY: the bank is borrowed mutably, no two of its buffers overlap, and `buffer` now
            // refuses this one.
            unsafe { self.locate(output).as_mut() }
        };
        (self, self.also_written.iter().enumerate().map(open).collect())
    }

    /// Copies `bytes` between two buffers, each of which is given with an offset.
    pub(super) fn copy(&mut self, from: (BufferId, usize), to: (BufferId, usize), bytes: usize) {
        let (frame, output) = self.open(to.0);
        output[to.1..][..bytes].copy_from_slice(&frame.buffer(from.0)[from.1..][..bytes]);
    }

    /// A whole buffer, with its padding.
    #[inline(always)]
    pub(super) fn buffer<T: Pod>(&self, buffer: BufferId) -> &[T] {
        let bytes = self.locate(buffer);
        let (start, end) = (bytes.addr().get(), bytes.addr().get() + bytes.len());
        assert!(start.max(self.written.start) >= end.min(self.written.end));
        assert!(self.also_written.is_empty() || !self.also_written.contains(&buffer));
        // SAFETY: the memory is borrowed, and was just seen not to be what is being written.
        bytemuck::cast_slice(unsafe { bytes.as_ref() })
    }

    /// Whether the buffer holds weights, and they are all finite.
    #[inline(never)]
    pub(super) fn has_finite_weights<I: Isa>(
        &self,
        isa: I,
        buffer: BufferId,
        dtype: DType,
    ) -> bool {
        let known = self.finite_weights.filter(|_| self.spaces[buffer] == Space::Bank);
        let check = || {
            isa.vectorize(
                #[inline(always)]
                || floats::all_finite(dtype, self.buffer(buffer)),
            )
        };
        known.is_some_and(|known| known.get_or_check(buffer, check))
    }

    /// A view's buffer from its first element on. An empty view may start anywhere.
    #[inline(always)]
    pub(super) fn elements<T: Pod>(&self, view: &View) -> &[T] {
        self.buffer(view.buffer).get(self.size(view.offset)..).unwrap_or_default()
    }

    #[inline(always)]
    fn locate(&self, buffer: BufferId) -> NonNull<[u8]> {
        #[cfg(test)]
        if let Some(&place) = self.relocated.get(buffer) {
            return place;
        }
        let space = match self.spaces[buffer] {
            Space::Slab { whole, item_bytes } => return self.slab(whole, self.size(item_bytes)),
            space => self.memory(space),
        };
        if matches!(self.spaces[buffer], Space::Input(_)) {
            return space;
        }
        let extent = self.layout.byte_range(buffer);
        part_of(space, extent.start..extent.padded_end())
    }

    #[inline(always)]
    fn memory(&self, space: Space) -> NonNull<[u8]> {
        self.memories[match space {
            Space::Arena => 0,
            Space::Bank => 1,
            Space::Constants => 2,
            Space::State => 3,
            Space::Local => 4,
            Space::Input(position) => {
                return self.inputs[position].as_bytes().unwrap_or_default().into();
            }
            Space::Slab { .. } => return NO_MEMORY,
        }]
    }

    /// The caller must keep what it writes there apart from what it reads.
    #[inline(always)]
    pub(super) fn floats_at(&self, place: &Place) -> NonNull<[f32]> {
        let (memory, Range { start, end }) = (self.memory(place.space), place.floats.clone());
        assert!(end <= memory.len() / size_of::<f32>());
        // SAFETY: the range lies in the memory, which is aligned for any buffer of floats.
        NonNull::slice_from_raw_parts(unsafe { memory.cast::<f32>().add(start) }, end - start)
    }

    #[inline(never)]
    fn slab(&self, whole: BufferId, item_bytes: usize) -> NonNull<[u8]> {
        part_of(self.locate(whole), self.items.start * item_bytes..self.items.end * item_bytes)
    }
}

#[inline(always)]
fn part_of(memory: NonNull<[u8]>, range: Range<usize>) -> NonNull<[u8]> {
    assert!(range.start <= range.end && range.end <= memory.len());
    // SAFETY: the range lies in the memory, as was just checked.
    let start = unsafe { memory.cast::<u8>().add(range.start) };
    NonNull::slice_from_raw_parts(start, range.end - range.start)
}

impl Deref for Frame<'_> {
    type Target = Layout;

    #[inline(always)]
    fn deref(&self) -> &Layout {
        self.layout
    }
}
