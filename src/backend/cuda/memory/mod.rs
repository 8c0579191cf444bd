//! The page sources of a GPU: its own memory, and the host's page-locked memory.
#![allow(unsafe_code)]

mod free_list;
mod mapped;
mod segments;
mod shared;

use super::context::{Context, Current};
use super::driver::{get, retry};
use super::gpu::Gpu;
use crate::device::Device;
use crate::error::{ErrorKind, Result, ensure};
use crate::memory::{GpuUsage, PageSource, Region, Span, human_bytes};
use crate::sync::lock;
use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

/// How all the models of this process take one GPU's memory. The driver's context and cuBLAS's own
/// memory are not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryPolicy {
    /// Take what is needed when it is needed, and give back what is not.
    #[default]
    OnDemand,
    /// The same, and refuse work that would take more than this many bytes.
    Limit(usize),
    /// Take this many bytes when the GPU is opened, keep them until it is closed, and take no more.
    Fixed(usize),
}

/// Blocks are multiples of this, so that a slowly growing one is not moved at every step.
const PAGE: usize = 4 << 10;

pub(super) fn address_in(region: &Region, range: Range<usize>) -> u64 {
    assert!(range.end <= region.len());
    region.address() + range.start as u64
}

/// One way of getting memory from the driver. It accounts for what it holds in the usage.
trait Backing: Send {
    /// Takes all that the limit allows, for good.
    fn take_all(&mut self, current: &Current, usage: &mut GpuUsage) -> Result<()>;
    fn allocate(&mut self, current: &Current, usage: &mut GpuUsage, bytes: usize) -> Result<Span>;
    fn extend(
        &mut self,
        current: &Current,
        usage: &mut GpuUsage,
        span: &Span,
        bytes: usize,
    ) -> Result<()>;
    fn release(&mut self, current: &Current, usage: &mut GpuUsage, span: Span);
    /// Gives back what [`take_all`](Self::take_all) took.
    fn close(&mut self, current: &Current);
}

fn check_room(usage: &GpuUsage, more: usize) -> Result<()> {
    ensure!(
        more <= usage.limit_bytes - usage.reserved_bytes,
        OutOfMemory,
        "that would pass the limit"
    );
    Ok(())
}

/// As [`check_room`], where it may be the rounding up that does not fit.
fn check_granules(usage: &GpuUsage, count: usize, granule: usize) -> Result<()> {
    check_room(usage, count * granule).map_err(|cause| {
        cause.context(format_args!("memory is taken in granules of {}", human_bytes(granule)))
    })
}

/// All that this process holds on one GPU.
pub(super) struct MemoryPool {
    state: Mutex<(Box<dyn Backing>, GpuUsage)>,
    /// The shared blocks by their addresses, each with whether it was made here and counts in the usage.
    shared: Mutex<BTreeMap<usize, bool>>,
    is_fixed: bool,
    context: Arc<Context>,
}

impl MemoryPool {
    pub(super) fn new(context: &Arc<Context>, policy: MemoryPolicy) -> Result<Self> {
        let (card, _current) = (context.card, context.enter()?);
        let limit_bytes = match (policy, card.total_bytes()?) {
            (MemoryPolicy::OnDemand, total) => total,
            (MemoryPolicy::Limit(bytes), total) => bytes.min(total),
            (MemoryPolicy::Fixed(bytes), total) => {
                let (wanted, has) = (human_bytes(bytes), human_bytes(total));
                ensure!(
                    bytes <= total,
                    OutOfMemory,
                    "cuda:{} has {has}, and cannot give {wanted}",
                    card.index
                );
                bytes
            }
        };
        let backing: Box<dyn Backing> = match card.has_virtual_memory()? {
            true => Box::new(mapped::Mapped::new(card)?),
            false => Box::new(segments::Segments::default()),
        };
        let usage = GpuUsage { limit_bytes, ..GpuUsage::default() };
        let (state, is_fixed) =
            (Mutex::new((backing, usage)), matches!(policy, MemoryPolicy::Fixed(_)));
        let pool = Self { state, shared: Mutex::default(), is_fixed, context: Arc::clone(context) };
        if is_fixed {
            pool.take(limit_bytes, |backing, current, usage| backing.take_all(current, usage))?;
        }
        Ok(pool)
    }

    pub(super) fn usage(&self) -> GpuUsage {
        lock(&self.state).1
    }

    pub(super) fn check_shareable(&self) -> Result<()> {
        let (card, index) = (self.context.card, self.context.card.index);
        ensure!(
            !self.is_fixed,
            Unsupported,
            "cuda:{index} has a fixed pool, which cannot be shared; use a limit, or follow without `shared`"
        );
        ensure!(
            card.exports_descriptors()?,
            Unsupported,
            "the driver cannot share the memory of cuda:{index}; follow without `shared`"
        );
        Ok(())
    }

    /// Runs an allocation, tracks the peak, and adds the usage to an out-of-memory error.
    fn take<T>(
        &self,
        requested: usize,
        work: impl FnOnce(&mut dyn Backing, &Current, &mut GpuUsage) -> Result<T>,
    ) -> Result<T> {
        let current = self.context.enter()?;
        let (backing, usage) = &mut *lock(&self.state);
        let outcome =
            check_room(&GpuUsage { reserved_bytes: usage.live_bytes, ..*usage }, requested);
        let outcome = outcome.and_then(|()| work(&mut **backing, &current, usage));
        usage.peak_bytes = usage.peak_bytes.max(usage.reserved_bytes);
        outcome.map_err(|cause| match cause.kind() {
            ErrorKind::OutOfMemory => cause.context(format_args!(
                "{} more requested of cuda:{}, with {usage}",
                human_bytes(requested),
                self.context.card.index
            )),
            _ => cause,
        })
    }
}

impl Drop for MemoryPool {
    fn drop(&mut self) {
        self.context.clean_up(|current| lock(&self.state).0.close(current));
    }
}

fn whole_pages(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(PAGE).unwrap_or(usize::MAX)
}

impl PageSource for Gpu {
    fn device(&self) -> Device {
        Gpu::device(self)
    }

    fn allocate(&self, bytes: usize) -> Result<Span> {
        let bytes = whole_pages(bytes);
        self.pool.take(bytes, |backing, current, usage| {
            backing.allocate(current, usage, bytes).inspect(|_| usage.live_bytes += bytes)
        })
    }

    unsafe fn extend(&self, span: &mut Span, bytes: usize) -> Result<()> {
        let bytes = whole_pages(bytes);
        self.pool.take(bytes - span.committed, |backing, current, usage| {
            backing.extend(current, usage, span, bytes)?;
            usage.live_bytes += bytes - std::mem::replace(&mut span.committed, bytes);
            Ok(())
        })
    }

    fn allocate_shared(&self, bytes: usize) -> Result<(Span, OwnedFd)> {
        let (card, committed) = (self.context.card, whole_pages(bytes));
        let reserved = shared::whole_granules(card, committed)?;
        self.pool.take(committed, |_, current, usage| {
            check_room(usage, reserved)?;
            let (addresses, descriptor) = shared::create(current, card, reserved)?;
            usage.live_bytes += committed;
            usage.reserved_bytes += reserved;
            lock(&self.pool.shared).insert(addresses.start, true);
            Ok((Span { start: addresses.start, committed, reserved }, descriptor))
        })
    }

    fn map_shared(&self, memory: BorrowedFd<'_>, bytes: usize) -> Result<Span> {
        let (card, committed) = (self.context.card, whole_pages(bytes));
        let reserved = shared::whole_granules(card, committed)?;
        let addresses = shared::map_for_reading(&self.context.enter()?, card, memory, reserved)?;
        lock(&self.pool.shared).insert(addresses.start, false);
        Ok(Span { start: addresses.start, committed, reserved })
    }

    unsafe fn release(&self, span: Span) {
        self.context.clean_up(|current| {
            let (backing, usage) = &mut *lock(&self.pool.state);
            match lock(&self.pool.shared).remove(&span.start) {
                None => backing.release(current, usage, span),
                Some(is_own) => {
                    shared::unmap(span.start..span.start + span.reserved);
                    if !is_own {
                        return;
                    }
                    usage.reserved_bytes -= span.reserved;
                }
            }
            usage.live_bytes -= span.committed;
        });
    }
}

/// Memory of the host that a GPU copies from and to while the host does other work.
pub(super) struct PageLockedPages(pub(super) Arc<Gpu>);

impl PageSource for PageLockedPages {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn allocate(&self, bytes: usize) -> Result<Span> {
        let (bytes, _current) = (whole_pages(bytes), self.0.context.enter()?);
        // SAFETY: the driver gives that many writable bytes.
        let start =
            unsafe { get!(cuMemHostAlloc(bytes, 0)).inspect(|start| start.write_bytes(0, bytes)) }?;
        Ok(Span { start: start.expose_provenance(), committed: bytes, reserved: bytes })
    }

    unsafe fn extend(&self, _: &mut Span, _: usize) -> Result<()> {
        unreachable!("its spans have no room to grow")
    }

    unsafe fn release(&self, span: Span) {
        self.0.context.clean_up(|_| {
            let start = std::ptr::with_exposed_provenance_mut(span.start);
            // SAFETY: the caller gives it up.
            unsafe { retry!(cuMemFreeHost(start)) }.ok();
        });
    }
}
