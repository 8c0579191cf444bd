//! Plain allocations, for GPUs without virtual memory. Small blocks share a segment, and a block
//! grows by moving.

use super::free_list::FreeList;
use super::{Backing, check_granules};
use crate::backend::cuda::context::Current;
use crate::backend::cuda::driver::{get, retry};
use crate::error::Result;
use crate::memory::{GpuUsage, Span};

/// The driver takes memory in multiples of this anyway.
const GRANULE: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Segments {
    segments: Vec<FreeList>,
    /// Under a fixed policy there is one segment, which is never freed.
    is_fixed: bool,
}

impl Segments {
    fn add(&mut self, usage: &mut GpuUsage, bytes: usize) -> Result<()> {
        check_granules(usage, bytes / GRANULE, GRANULE)?;
        // SAFETY: the call only allocates.
        let start = unsafe { get!(cuMemAlloc_v2(bytes)) }? as usize;
        usage.reserved_bytes += bytes;
        self.segments.push(FreeList::new(start..start + bytes));
        Ok(())
    }
}

fn free(segment: &FreeList) {
    // SAFETY: no block is left in it.
    unsafe { retry!(cuMemFree_v2(segment.whole.start as u64)) }.ok();
}

impl Backing for Segments {
    fn take_all(&mut self, _: &Current, usage: &mut GpuUsage) -> Result<()> {
        self.is_fixed = true;
        match usage.limit_bytes / GRANULE {
            0 => Ok(()),
            granules => self.add(usage, granules * GRANULE),
        }
    }

    fn allocate(&mut self, _: &Current, usage: &mut GpuUsage, bytes: usize) -> Result<Span> {
        loop {
            // A small block at the end of a large segment would keep all of it from going back.
            let mut shared = self.segments.iter_mut().filter(|segment| {
                self.is_fixed || segment.whole.len() == bytes.next_multiple_of(GRANULE)
            });
            if let Some(start) = shared.find_map(|segment| segment.take(bytes)) {
                return Ok(Span { start, committed: bytes, reserved: bytes });
            }
            self.add(usage, bytes.next_multiple_of(GRANULE))?;
        }
    }

    fn extend(&mut self, _: &Current, _: &mut GpuUsage, _: &Span, _: usize) -> Result<()> {
        unreachable!("its spans have no room to grow")
    }

    fn release(&mut self, _: &Current, usage: &mut GpuUsage, span: Span) {
        self.segments.retain_mut(|segment| {
            if segment.whole.contains(&span.start) {
                segment.give_back(span.start..span.start + span.reserved);
            }
            let stays = self.is_fixed || !segment.is_unused();
            if !stays {
                free(segment);
                usage.reserved_bytes -= segment.whole.len();
            }
            stays
        });
    }

    fn close(&mut self, _: &Current) {
        self.segments.drain(..).for_each(|segment| free(&segment));
    }
}
