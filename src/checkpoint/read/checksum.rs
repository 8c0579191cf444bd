//! The checksums that formats have for a tensor's data, taken in order or a piece at a time.

use crate::error::{Result, ensure};
use crc32fast::Hasher;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Checksum {
    /// The seed is the sum of whatever the file's checksum covers before the data.
    Crc32 { seed: u32, sum: u32 },
    #[cfg(feature = "formats")]
    Crc32c(u32),
}

impl Checksum {
    /// Continues `sum`, which is zero for no bytes, by this checksum's algorithm.
    pub(super) fn append(self, sum: u32, bytes: &[u8]) -> u32 {
        match self {
            Self::Crc32 { .. } => crc32_append(sum, bytes),
            #[cfg(feature = "formats")]
            Self::Crc32c(_) => crc32c::crc32c_append(sum, bytes),
        }
    }

    /// As `append`, for bytes of which only their own sum and their length are known.
    fn combine(self, sum: u32, (next, length): (u32, usize)) -> u32 {
        match self {
            _ if sum == 0 => next,
            Self::Crc32 { .. } => {
                let mut hasher = Hasher::new_with_initial(sum);
                hasher.combine(&Hasher::new_with_initial_len(next, length as u64));
                hasher.finalize()
            }
            #[cfg(feature = "formats")]
            Self::Crc32c(_) => castagnoli::shifted(sum, length) ^ next,
        }
    }
}

/// A checksum, if there is one, beside that of the bytes so far.
pub(super) struct Verifier(Option<Checksum>, u32);

impl Verifier {
    pub(super) fn new(checksum: Option<Checksum>) -> Self {
        Self(checksum, if let Some(Checksum::Crc32 { seed, .. }) = checksum { seed } else { 0 })
    }

    pub(super) fn update(&mut self, bytes: &[u8]) {
        self.1 = self.0.map_or(0, |checksum| checksum.append(self.1, bytes));
    }

    /// As `update`, for a piece that has been summed by itself. It comes with its length in bytes.
    pub(super) fn combine(&mut self, piece: (u32, usize)) {
        self.1 = self.0.map_or(0, |checksum| checksum.combine(self.1, piece));
    }

    pub(super) fn finish(self, name: &str) -> Result<()> {
        let wanted = match self.0 {
            None => 0,
            Some(Checksum::Crc32 { sum, .. }) => sum,
            #[cfg(feature = "formats")]
            Some(Checksum::Crc32c(sum)) => sum,
        };
        ensure!(self.1 == wanted, Corrupt, "`{name}` fails its checksum: the file is damaged");
        Ok(())
    }
}

pub(super) fn crc32_append(sum: u32, bytes: &[u8]) -> u32 {
    let mut hasher = Hasher::new_with_initial(sum);
    hasher.update(bytes);
    hasher.finalize()
}

/// `crc32c_combine` squares a matrix for each bit of the length, which takes longer than summing a
/// piece. Here a sum is a polynomial over GF(2), with the constant term in its highest bit.
#[cfg(feature = "formats")]
mod castagnoli {
    const POLYNOMIAL: u32 = 0x82f6_3b78;

    /// Entry `k` is x to the number of bits in 2^k bytes.
    const SHIFTS: [u32; usize::BITS as usize] = {
        let (mut shifts, mut k) = ([1 << (31 - 8); usize::BITS as usize], 1);
        while k < shifts.len() {
            shifts[k] = product(shifts[k - 1], shifts[k - 1]);
            k += 1;
        }
        shifts
    };

    const fn product(mut a: u32, mut b: u32) -> u32 {
        let mut total = 0;
        while a != 0 {
            total ^= (a >> 31) * b;
            (a, b) = (a << 1, (b >> 1) ^ ((b & 1) * POLYNOMIAL));
        }
        total
    }

    /// What `sum` contributes once `length` more bytes have followed.
    pub(super) fn shifted(sum: u32, length: usize) -> u32 {
        let shifts = SHIFTS.iter().enumerate().filter(|(k, _)| length >> k & 1 == 1);
        shifts.fold(sum, |sum, (_, &shift)| product(sum, shift))
    }
}
