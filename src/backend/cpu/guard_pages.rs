//! For tests: runs in which each buffer has bounds of its own. In an arena, an overrun lands in
//! the next buffer and no tool sees it.
//!
//! A page that may not be touched stops every instruction set, but guards one end at a time.
//! valgrind watches both ends of a block of the heap, and lacks AVX-512.
#![allow(unsafe_code)]

use super::frame::Frame;
use super::isa::with_isa;
use super::threads::Crew;
use super::{Cpu, run_kernels, scratch_bytes};
use crate::compile::{Program, Space};
use crate::error::Result;
use crate::memory::page_bytes;
use std::cell::Cell;
use std::ptr::{self, NonNull};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Guard {
    PageAfter,
    PageBefore,
    Heap,
}

thread_local! {
    pub(super) static GUARD: Cell<Option<Guard>> = const { Cell::new(None) };
}

impl Guard {
    /// `scripts/memcheck` sets the variable.
    pub(super) fn all() -> &'static [Self] {
        match std::env::var_os("STEADYGRAPH_MEMCHECK") {
            Some(_) => &[Self::Heap],
            None => &[Self::PageAfter, Self::PageBefore],
        }
    }

    /// Guards the runs that `work` makes on this thread.
    pub(super) fn during<T>(self, work: impl FnOnce() -> T) -> T {
        GUARD.set(Some(self));
        let outcome = work();
        GUARD.set(None);
        outcome
    }
}

/// It starts full of NaN.
pub(super) struct Block {
    bytes: NonNull<[u8]>,
    guard: Guard,
    /// With its guards, unless it is empty or from the heap.
    mapping: Option<(*mut libc::c_void, usize)>,
}

impl Block {
    pub(super) fn new(guard: Guard, length: usize) -> Self {
        let (page, mut start, mut mapping) = (page_bytes(), ptr::null_mut(), None);
        // SAFETY: the memory is new, and only the part that has been made writable is written.
        unsafe {
            if guard == Guard::Heap {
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
                start = start.add(if guard == Guard::PageAfter { usable - length } else { 0 });
            }
            start.cast::<u8>().write_bytes(0xff, length);
        }
        let bytes = NonNull::slice_from_raw_parts(NonNull::new(start.cast()).unwrap(), length);
        Self { bytes, guard, mapping }
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: they are initialised, and its own.
        unsafe { self.bytes.as_mut() }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: it is given back the way it was taken.
        unsafe {
            match self.mapping {
                Some((start, length)) => _ = libc::munmap(start, length),
                None if self.guard == Guard::Heap => libc::free(self.bytes.as_ptr().cast()),
                None => {}
            }
        }
    }
}

/// No two buffers share memory, so the results are also those of a plan that cannot be wrong.
pub(super) fn run(cpu: &Cpu, guard: Guard, program: &Program, mut frame: Frame) -> Result<()> {
    let buffers = 0..program.spaces.len();
    let block = |buffer| {
        let bytes: &[u8] = frame.buffer(buffer);
        let mut block = Block::new(guard, bytes.len());
        if program.spaces[buffer] != Space::Arena {
            block.bytes().copy_from_slice(bytes);
        }
        block
    };
    let mut blocks: Vec<Block> = buffers.clone().map(block).collect();
    let mut scratch = Block::new(guard, scratch_bytes(program));
    let mut crew = Crew::new(&cpu.pool, bytemuck::cast_slice_mut(scratch.bytes()));

    // SAFETY: the blocks are left alone until the frame has forgotten them.
    unsafe { frame.relocate(blocks.iter().map(|block| block.bytes).collect()) };
    let outcome =
        with_isa!(cpu.isa, isa => run_kernels(isa, &program.kernels, &mut frame, &mut crew));
    // SAFETY: it gives no memory.
    unsafe { frame.relocate(Vec::new()) };

    let lasting = Vec::from_iter(buffers.filter(|&buffer| match program.spaces[buffer] {
        Space::Arena => program.outputs.iter().any(|output| output.buffer == buffer),
        _ => frame.may_write(buffer),
    }));
    for buffer in lasting {
        frame.open(buffer).1.copy_from_slice(blocks[buffer].bytes());
    }
    outcome
}
