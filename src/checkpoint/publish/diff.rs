//! Finds the elements of a tensor that have changed since the base, and encodes them as a delta's
//! [records](crate::checkpoint::read::changes).

/// A word of flags has a bit for each of this many elements.
pub(super) const GROUP: usize = u64::BITS as usize;

/// Brings `previous` up to `now`, and flags the elements whose bits differed.
pub(super) fn compare(width: usize, now: &[u8], previous: &mut [u8], flags: &mut [u64]) {
    match width {
        1 => compare_as::<1>(now.as_chunks().0, previous.as_chunks_mut().0, flags),
        2 => compare_as::<2>(now.as_chunks().0, previous.as_chunks_mut().0, flags),
        4 => compare_as::<4>(now.as_chunks().0, previous.as_chunks_mut().0, flags),
        _ => compare_as::<8>(now.as_chunks().0, previous.as_chunks_mut().0, flags),
    }
}

fn compare_as<const WIDTH: usize>(
    now: &[[u8; WIDTH]],
    previous: &mut [[u8; WIDTH]],
    flags: &mut [u64],
) {
    let ((groups, rest), (old_groups, old_rest)) =
        (now.as_chunks::<GROUP>(), previous.as_chunks_mut::<GROUP>());
    for ((now, previous), flags) in groups.iter().zip(old_groups).zip(&mut *flags) {
        let changed = differences(now, previous);
        // Most groups stay the same, and their cache lines then stay clean.
        if changed != 0 {
            (*flags, *previous) = (*flags | changed, *now);
        }
    }
    if !rest.is_empty() {
        flags[groups.len()] |= differences(rest, old_rest);
        old_rest.copy_from_slice(rest);
    }
}

/// Comparing into bytes vectorises, and a multiplication then gathers eight of them as bits.
#[inline(always)]
fn differences<const WIDTH: usize>(now: &[[u8; WIDTH]], previous: &[[u8; WIDTH]]) -> u64 {
    const GATHER: u64 = 0x0102_0408_1020_4080;
    let mut differs = [0; GROUP];
    for ((differs, now), previous) in differs.iter_mut().zip(now).zip(previous) {
        *differs = u8::from(now != previous);
    }
    let eights = differs.as_chunks().0.iter();
    eights.rfold(0, |bits, &eight| bits << 8 | u64::from_le_bytes(eight).wrapping_mul(GATHER) >> 56)
}

/// Appends one tensor's records.
pub(super) struct Encoder<'a> {
    pub(super) records: &'a mut Vec<u8>,
    /// The position after the last record.
    pub(super) next: usize,
}

impl Encoder<'_> {
    /// Lists the flagged elements of `values`, which is the whole tensor. The flags start at `first`.
    pub(super) fn encode(&mut self, width: usize, values: &[u8], first: usize, flags: &[u64]) {
        match width {
            1 => self.encode_as::<1>(values.as_chunks().0, first, flags),
            2 => self.encode_as::<2>(values.as_chunks().0, first, flags),
            4 => self.encode_as::<4>(values.as_chunks().0, first, flags),
            _ => self.encode_as::<8>(values.as_chunks().0, first, flags),
        }
    }

    fn encode_as<const WIDTH: usize>(
        &mut self,
        values: &[[u8; WIDTH]],
        first: usize,
        flags: &[u64],
    ) {
        for (&(mut flags), start) in flags.iter().zip((first..).step_by(GROUP)) {
            while flags != 0 {
                let position = start + flags.trailing_zeros() as usize;
                // A gap that is too long is bridged by listing elements that have not changed.
                while self.next <= position {
                    let gap = u16::try_from(position - self.next).unwrap_or(u16::MAX);
                    self.next += usize::from(gap) + 1;
                    self.records.extend(gap.to_le_bytes());
                    self.records.extend(values[self.next - 1]);
                }
                flags &= flags - 1;
            }
        }
    }
}
