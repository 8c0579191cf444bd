use super::*;
use crate::error::ensure;
use crate::memory::host::HEADROOM;
use crate::memory::{HostPages, Owner, Purpose};
use crate::tests::seeded;
use proptest::prelude::*;
use std::panic::Location;
use std::sync::atomic::AtomicUsize;

/// The host's pages under a limit.
struct Limited {
    free: AtomicUsize,
}

impl Limited {
    fn take(&self, bytes: usize) -> Result<()> {
        let bytes = bytes.checked_next_multiple_of(page_bytes()).unwrap_or(usize::MAX);
        ensure!(bytes <= self.free.load(Relaxed), OutOfMemory, "over the limit");
        self.free.fetch_sub(bytes, Relaxed);
        Ok(())
    }
}

impl PageSource for Limited {
    fn device(&self) -> Device {
        Device::Cpu
    }
    fn allocate(&self, bytes: usize) -> Result<Span> {
        self.take(bytes).and_then(|()| HostPages.allocate(bytes))
    }
    unsafe fn extend(&self, span: &mut Span, bytes: usize) -> Result<()> {
        self.take(bytes - span.committed)?;
        // SAFETY: passed on from the caller.
        unsafe { HostPages.extend(span, bytes) }
    }
    unsafe fn release(&self, span: Span) {
        self.free.fetch_add(span.committed, Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { HostPages.release(span) }
    }
}

#[test]
fn grows_by_the_shortfall_rolls_back_and_gives_back() {
    const UNIT: usize = 1 << 16;
    let (source, owner) =
        (Arc::new(Limited { free: (10 * UNIT).into() }), Owner::new("test", Location::caller()));
    let mut region = owner.region(Purpose::Arena, source.clone());
    region.grow_to(2 * UNIT).unwrap();
    region.bytes_mut()[0] = 7;
    region.grow_to(UNIT).unwrap();
    region.grow_to(3 * UNIT).unwrap();
    assert_eq!((region.bytes()[0], owner.usage().growths), (7, 2));

    for bytes in [9 * UNIT, usize::MAX] {
        assert_eq!(region.grow_to(bytes).unwrap_err().kind(), ErrorKind::OutOfMemory);
        assert_eq!((region.bytes()[0], owner.usage().committed_bytes), (7, 3 * UNIT));
    }
    region.regrow_to(9 * UNIT).unwrap();

    drop(region);
    let usage = owner.usage();
    assert_eq!((usage.committed_bytes, usage.peak_bytes), (0, 9 * UNIT));
    assert_eq!((usage.blocks.len(), source.free.load(Relaxed)), (0, 10 * UNIT));
}

/// What a region should be, with all that it holds.
#[derive(Clone, Default)]
struct Simple {
    bytes: Vec<u8>,
    reserved: usize,
}

impl Simple {
    /// Says whether it now has so many bytes.
    fn grow(&mut self, bytes: usize, free: usize) -> bool {
        let (held, wanted) = (self.bytes.len(), bytes.next_multiple_of(page_bytes()));
        match wanted <= self.reserved {
            true if wanted <= held + free => self.bytes.resize(wanted.max(held), 0),
            // The old block is still there while the new one is taken.
            false if wanted <= free => {
                *self = Self { bytes: vec![0; wanted], reserved: wanted * HEADROOM }
            }
            _ => return false,
        }
        true
    }
}

#[derive(Clone, Copy, Debug)]
enum Call {
    Grow(usize),
    Regrow(usize),
    Trim,
    Replace,
}

fn calls() -> impl Strategy<Value = Call> {
    let bytes = || {
        (0..30usize, 0..3usize)
            .prop_map(|(pages, odd)| (pages * page_bytes() + odd).saturating_sub(1))
    };
    prop_oneof![
        4 => bytes().prop_map(Call::Grow),
        2 => bytes().prop_map(Call::Regrow),
        1 => Just(Call::Trim),
        1 => Just(Call::Replace),
    ]
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn regions_under_one_limit_agree_with_a_simple_model(
        pages in 0..70usize,
        calls in prop::collection::vec((0..3usize, calls()), 1..40),
    ) {
        let (limit, owner) = (pages * page_bytes(), Owner::new("test", Location::caller()));
        let source = Arc::new(Limited { free: limit.into() });
        let new = || owner.region(Purpose::Arena, source.clone());
        let (mut regions, mut models, mut peak) = ([new(), new(), new()], vec![Simple::default(); 3], 0);
        let held = |models: &[Simple]| models.iter().map(|model| model.bytes.len()).sum::<usize>();
        for (mark, (index, call)) in (1..).zip(calls) {
            let free = limit - held(&models);
            let (region, model) = (&mut regions[index], &mut models[index]);
            match call {
                Call::Grow(bytes) => assert_eq!(region.grow_to(bytes).is_ok(), model.grow(bytes, free)),
                Call::Regrow(bytes) => {
                    let mut fits = model.grow(bytes, free);
                    if !fits && bytes > model.reserved {
                        let freed = std::mem::take(model).bytes.len();
                        fits = model.grow(bytes, free + freed);
                    }
                    assert_eq!(region.regrow_to(bytes).is_ok(), fits);
                }
                Call::Trim => (_, *model) = (region.trim(), Simple::default()),
                Call::Replace => (*region, *model) = (new(), Simple::default()),
            }
            assert!(region.bytes() == model.bytes, "after {call:?}");
            region.bytes_mut().fill(mark);
            model.bytes.fill(mark);
            assert!(regions.iter().zip(&models).all(|(region, model)| region.bytes() == model.bytes));

            let (usage, held) = (owner.usage(), held(&models));
            peak = held.max(peak);
            assert_eq!((usage.committed_bytes, usage.peak_bytes), (held, peak));
            assert_eq!(source.free.load(Relaxed), limit - held);
        }
        drop(regions);
        assert_eq!((owner.usage().blocks.len(), source.free.load(Relaxed)), (0, limit));
    }
}
