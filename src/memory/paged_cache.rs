//! A language model's KV cache: pages of one size, in slabs that are taken and given back on demand.
//!
//! A slab never moves, so growing copies nothing, and a CUDA graph stays valid.

use super::{Owner, PageSource, Purpose, Region};
use crate::device::Device;
use crate::error::Result;
use std::sync::Arc;

/// A slab is large enough for huge pages, and small enough to waste little.
const SLAB_BYTES: usize = 16 << 20;

/// A page that is in use, until it is [freed](PagedCache::free).
#[derive(Debug)]
pub(crate) struct Page(usize);

pub(crate) struct PagedCache {
    owner: Owner,
    source: Arc<dyn PageSource>,
    page_bytes: usize,
    pages_per_slab: usize,
    slabs: Vec<Slab>,
    /// Every slab before this one is full.
    first_open: usize,
    pages_in_use: usize,
}

struct Slab {
    /// It is empty once the slab has been given back.
    memory: Region,
    /// One bit for each page that is in use.
    used: u64,
}

impl PagedCache {
    /// `room` is the memory that it may expect, of which a slab takes a small part.
    pub(crate) fn new(
        owner: Owner,
        source: Arc<dyn PageSource>,
        page_bytes: usize,
        room: usize,
    ) -> Self {
        let pages_per_slab = (SLAB_BYTES.min(room / 32) / page_bytes).clamp(1, u64::BITS as usize);
        let (slabs, first_open, pages_in_use) = Default::default();
        Self { owner, source, page_bytes, pages_per_slab, slabs, first_open, pages_in_use }
    }

    /// Takes the lowest free page, so that the last slabs empty when demand falls.
    pub(crate) fn allocate(&mut self) -> Result<Page> {
        let is_full = |slab: &&Slab| slab.used.count_ones() as usize == self.pages_per_slab;
        self.first_open += self.slabs[self.first_open..].iter().take_while(is_full).count();
        if self.first_open == self.slabs.len() {
            let memory = self.owner.region(Purpose::State, Arc::clone(&self.source));
            self.slabs.push(Slab { memory, used: 0 });
        }
        let slab = &mut self.slabs[self.first_open];
        slab.memory.grow_to(self.pages_per_slab * self.page_bytes)?;
        let index = slab.used.trailing_ones() as usize;
        slab.used |= 1 << index;
        self.pages_in_use += 1;
        Ok(Page(self.first_open * self.pages_per_slab + index))
    }

    pub(crate) fn free(&mut self, Page(page): Page) {
        let slab = page / self.pages_per_slab;
        self.slabs[slab].used &= !(1 << (page % self.pages_per_slab));
        self.first_open = self.first_open.min(slab);
        self.pages_in_use -= 1;
    }

    /// Gives back the slabs with no page in use, but for the first `spare` of them.
    pub(crate) fn shrink(&mut self, spare: usize) {
        let unused = self.slabs[self.first_open..].iter_mut().filter(|slab| slab.used == 0);
        unused.skip(spare).for_each(|slab| slab.memory.trim());
    }

    pub(crate) fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    pub(crate) fn pages_in_use(&self) -> usize {
        self.pages_in_use
    }

    /// What a kernel finds a page by. A GPU gets its address, and the CPU a number that it can check.
    pub(crate) fn handle(&self, &Page(page): &Page) -> i64 {
        match self.source.device() {
            Device::Cpu => page as i64,
            _ => self.address(page).cast_signed(),
        }
    }

    /// The address of the page with this number, whose slab must have memory.
    #[inline]
    pub(crate) fn address(&self, page: usize) -> u64 {
        let memory = &self.slabs[page / self.pages_per_slab].memory;
        assert!(memory.len() > 0);
        memory.address() + (page % self.pages_per_slab * self.page_bytes) as u64
    }
}
