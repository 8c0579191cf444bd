//! A partitioned variable, whose blocks are entries under keys of a binary code.

use super::proto;
use crate::checkpoint::read::contents::{FileRange, Slice};
use crate::tensor::Extents;
use std::sync::Arc;

/// Bounds the check that no two overlap.
pub(super) const MOST_SLICES: usize = 10_000;

/// Gives `None` unless the slices are all there and tile the tensor.
pub(super) fn place(
    (name, shape, width): (&str, &[usize], usize),
    slices: &[proto::Slice],
    find: impl Fn(&[u8]) -> Option<FileRange>,
) -> Option<Arc<[Slice]>> {
    let bytes =
        |shape: &[usize]| shape.iter().try_fold(width, |bytes, &axis| bytes.checked_mul(axis));
    let place = |slice: &proto::Slice| {
        let (mut origin, mut lengths) = (Extents::new(), Extents::new());
        for (range, &whole) in slice.ranges.iter().zip(shape) {
            let start = usize::try_from(range.start).ok()?;
            let length = range.length.map_or(Some(whole), |length| length.try_into().ok())?;
            origin.push(Some(start).filter(|start| start.saturating_add(length) <= whole)?);
            lengths.push(length);
        }
        let extent = find(&key(name, slice))?;
        let fits = slice.ranges.len() == shape.len() && bytes(&lengths)? as u64 == extent.length;
        fits.then_some(Slice { origin, shape: lengths, extent })
    };
    let slices: Arc<[Slice]> = slices.iter().map(place).collect::<Option<_>>()?;
    let overlap = |a: &Slice, b: &Slice| {
        (0..shape.len()).all(|axis| {
            let end = |slice: &Slice| slice.origin[axis] + slice.shape[axis];
            a.origin[axis].max(b.origin[axis]) < end(a).min(end(b))
        })
    };
    let filled: Vec<&Slice> = slices.iter().filter(|slice| slice.extent.length > 0).collect();
    let are_apart =
        (0..filled.len()).all(|at| !filled[..at].iter().any(|other| overlap(filled[at], other)));
    let total =
        slices.iter().try_fold(0u64, |total, slice| total.checked_add(slice.extent.length))?;
    (are_apart && total == bytes(shape)? as u64).then_some(slices)
}

/// A zero, the name, the rank, and each axis's start and length, in a code that keeps their order.
fn key(name: &str, slice: &proto::Slice) -> Vec<u8> {
    let mut key = [&[0], name.as_bytes(), &[0, 1]].concat();
    let rank = slice.ranges.len().to_be_bytes();
    let digits = &rank[slice.ranges.len().leading_zeros() as usize / 8..];
    key.push(digits.len() as u8);
    key.extend(digits);
    for range in &slice.ranges {
        push_signed(&mut key, range.start);
        push_signed(&mut key, range.length.unwrap_or(-1));
    }
    key
}

/// Big-endian in as few bytes as leave room to flip one leading bit for each.
fn push_signed(key: &mut Vec<u8>, number: i64) {
    let bits = 64 - (if number < 0 { !number } else { number }).leading_zeros() as usize;
    let length = bits / 7 + 1;
    let marked = i128::from(number) ^ (((1 << length) - 1) << (7 * length));
    key.extend(&marked.to_be_bytes()[16 - length..]);
}
