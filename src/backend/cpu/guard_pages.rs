//! For tests: runs a program with each buffer in an allocation of its own. In an arena, an overrun
//! lands in the next buffer and no tool sees it.
//!
//! A guard page works with every instruction set, but protects one end at a time. valgrind watches
//! both ends of a heap block, but lacks AVX-512.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::with_isa;
use super::threads::Team;
use super::{Cpu, run_kernels, scratch_bytes};
use crate::compile::{Program, Space};
use crate::error::Result;
use crate::memory::page_bytes;
use std::cell::Cell;
use std::ptr::{self, NonNull};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fence {
    PageAfter,
    PageBefore,
    Heap,
}

thread_local! {
    pub(super) static FENCE: Cell<Option<Fence>> = const { Cell::new(None) };
}

impl Fence {
    /// `scripts/memcheck` sets the variable.
    pub(super) fn all() -> &'static [Self] {
        match std::env::var_os("STEADYGRAPH_MEMCHECK") {
            Some(_) => &[Self::Heap],
            None => &[Self::PageAfter, Self::PageBefore],
        }
    }

    /// Guards the runs that `work` makes on this thread.
    pub(super) fn during<T>(self, work: impl FnOnce() -> T) -> T {
        FENCE.set(Some(self));
        let outcome = work();
        FENCE.set(None);
        outcome
    }
}

/// A new buffer is full of NaN.
pub(super) struct FencedBuffer {
    bytes: NonNull<[u8]>,
    fence: Fence,
    /// The mapping includes the guard pages. An empty buffer and one from the heap have none.
    mapping: Option<(*mut libc::c_void, usize)>,
}

impl FencedBuffer {
    pub(super) fn new(fence: Fence, length: usize) -> Self {
        let (page, mut start, mut mapping) = (page_bytes(), ptr::null_mut(), None);
        // SAFETY: the memory is new, and only the part that has been made writable is written.
        unsafe {
            if fence == Fence::Heap {
                assert_eq!(libc::posix_memalign(&mut start, crate::memory::ALIGNMENT, length), 0);
            } else if length == 0 {
                start = ptr::without_provenance_mut(page);
            } else {
                // A stray row may lie far from its matrix.
                let (usable, margin) = (length.next_multiple_of(page), 16 * page);
                let (total, flags) = (usable + 2 * margin, libc::MAP_PRIVATE | libc::MAP_ANON);
                let whole = libc::mmap(start, total, libc::PROT_NONE, flags, -1, 0);
                assert_ne!(whole, libc::MAP_FAILED);
                (start, mapping) = (whole.add(margin), Some((whole, total)));
                assert_eq!(libc::mprotect(start, usable, libc::PROT_READ | libc::PROT_WRITE), 0);
                start = start.add(if fence == Fence::PageAfter { usable - length } else { 0 });
            }
            start.cast::<u8>().write_bytes(0xff, length);
        }
        let bytes = NonNull::slice_from_raw_parts(NonNull::new(start.cast()).unwrap(), length);
        Self { bytes, fence, mapping }
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and this buffer owns them.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for FencedBuffer {
    fn drop(&mut self) {
        // SAFETY: the memory is freed by the counterpart of the call that allocated it.
        unsafe {
            match self.mapping {
                Some((start, length)) => _ = libc::munmap(start, length),
                None if self.fence == Fence::Heap => libc::free(self.bytes.as_ptr().cast()),
                None => {}
            }
        }
    }
}

/// No two buffers share memory, so the results are also those of a plan that cannot be wrong.
pub(super) fn run(cpu: &Cpu, fence: Fence, program: &Program, mut frame: Frame) -> Result<()> {
    // The buffers of microbatches come after those that the kernels name, and are not needed here.
    let buffers = 0..program.origins.len();
    let fenced = |buffer| {
        let bytes: &[u8] = frame.buffer(buffer);
        let mut fenced = FencedBuffer::new(fence, bytes.len());
        if program.spaces[buffer] != Space::Arena {
            fenced.bytes().copy_from_slice(bytes);
        }
        fenced
    };
    let mut copies: Vec<FencedBuffer> = buffers.clone().map(fenced).collect();
    let mut scratch = FencedBuffer::new(fence, scratch_bytes(program));
    let mut team = Team::new(&cpu.pool, bytemuck::cast_slice_mut(scratch.bytes()));

    // SAFETY: the blocks are left alone until the frame has forgotten them.
    unsafe { frame.relocate(copies.iter().map(|fenced| fenced.bytes).collect()) };
    let outcome =
        with_isa!(cpu.isa, isa => run_kernels(isa, &program.kernels, &mut frame, &mut team));
    // SAFETY: an empty list names no memory.
    unsafe { frame.relocate(Vec::new()) };

    let lasting = Vec::from_iter(buffers.filter(|&buffer| match program.spaces[buffer] {
        Space::Arena => program.outputs.iter().any(|output| output.buffer == buffer),
        _ => frame.may_write(buffer),
    }));
    for buffer in lasting {
        frame.open(buffer).1.copy_from_slice(copies[buffer].bytes());
    }
    outcome
}
