//! A best-fit allocator over a range of addresses, which never touches the memory.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;

pub(super) struct FreeList {
    pub(super) whole: Range<usize>,
    /// Maps the start of each gap to its end. Gaps that touch are merged.
    gaps: BTreeMap<usize, usize>,
}

impl FreeList {
    pub(super) fn new(whole: Range<usize>) -> Self {
        Self { gaps: [(whole.start, whole.end)].into(), whole }
    }

    /// Takes from the smallest gap that fits, which leaves the large ones whole.
    pub(super) fn take(&mut self, bytes: usize) -> Option<usize> {
        let fitting = self.gaps.iter().filter(|&(start, end)| end - start >= bytes);
        let (&start, &end) = fitting.min_by_key(|&(start, end)| end - start)?;
        self.gaps.remove(&start);
        if start + bytes < end {
            self.gaps.insert(start + bytes, end);
        }
        Some(start)
    }

    pub(super) fn give_back(&mut self, range: Range<usize>) {
        let end = self.gaps.remove(&range.end).unwrap_or(range.end);
        let before = self.gaps.range(..range.start).next_back().filter(|gap| *gap.1 == range.start);
        self.gaps.insert(before.map_or(range.start, |gap| *gap.0), end);
    }

    pub(super) fn is_unused(&self) -> bool {
        self.gaps.get(&self.whole.start) == Some(&self.whole.end)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;
    use proptest::sample::Index;

    proptest! {
        #![proptest_config(crate::tests::seeded(200))]

        #[test]
        fn it_agrees_with_a_map_of_every_address(
            calls in prop::collection::vec((1..90usize, any::<Option<Index>>()), 1..200),
        ) {
            let (mut list, mut held) = (FreeList::new(100..400), Vec::<Range<usize>>::new());
            let mut is_taken = Vec::from_iter((0..400).map(|address| address < 100));
            for (bytes, given_back) in calls {
                if let Some(index) = given_back.filter(|_| !held.is_empty()) {
                    let range = held.swap_remove(index.index(held.len()));
                    is_taken[range.clone()].fill(false);
                    list.give_back(range);
                } else {
                    let starts = (100..400).filter(|&at| is_taken[at - 1]);
                    let gap = |at: usize| is_taken[at..].iter().take_while(|taken| !**taken).count();
                    let best = starts.filter(|&at| gap(at) >= bytes).min_by_key(|&at| gap(at));
                    assert_eq!(list.take(bytes), best);
                    if let Some(start) = best {
                        is_taken[start..start + bytes].fill(true);
                        held.push(start..start + bytes);
                    }
                }
                assert_eq!(list.is_unused(), held.is_empty());
            }
        }
    }
}
