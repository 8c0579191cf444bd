//! The block through which a run's kernels get the random key and report a refusal.

use crate::backend::cuda::params::SOME_GUARD;
use crate::backend::refusal::{not_finite, out_of_range};
use crate::compile::kernel::{BufferId, Gather, Kernel, Scatter};
use crate::compile::{Layout, Program};
use crate::error::{Result, error};
use crate::memory::ALIGNMENT;

/// `Status` of `kernels/common.cuh`, as words.
#[derive(Default)]
pub(crate) struct Status([u64; 3]);

/// The id that a kernel with this output writes to the status when it refuses a run.
pub(super) fn kernel_id(output: BufferId) -> u32 {
    output as u32 + 1
}

impl Status {
    pub(crate) const BYTES: usize = size_of::<Self>();
    pub(crate) const ROOM: usize = ALIGNMENT;

    /// Writes the status with which a run starts.
    pub(crate) fn write_fresh(key: u64, to: &mut [u8]) {
        to[..Self::BYTES].copy_from_slice(bytemuck::bytes_of(&[key, 0, 0]));
    }

    pub(crate) fn read(bytes: &[u8]) -> Self {
        Self(bytemuck::pod_read_unaligned(&bytes[..Self::BYTES]))
    }

    fn refused_float(&self) -> Option<(usize, f32)> {
        let [_, place, value] = self.0;
        (place != 0).then_some(((place >> 32) as usize, f32::from_bits(value as u32)))
    }

    /// Fails if a kernel of the program has refused the run.
    pub(crate) fn verdict(&self, program: &Program, layout: &Layout) -> Result<()> {
        let Some((position, float)) = self.refused_float() else { return Ok(()) };
        let (refused_by, index) = (self.0[1] as u32, self.0[2].cast_signed());
        let refused_by = if refused_by == SOME_GUARD { !(index >> 32) as u32 } else { refused_by };
        let mut suspects =
            program.all_kernels().filter(|kernel| kernel_id(kernel.output()) == refused_by);
        let reason = suspects.find_map(|kernel| match kernel {
            Kernel::Guard(guard) => Some(not_finite(guard, float)),
            Kernel::Gather(Gather { indexing, .. }) | Kernel::Scatter(Scatter { indexing, .. }) => {
                Some(out_of_range(indexing, index, position, layout.size(indexing.data.length)))
            }
            _ => None,
        });
        Err(reason.unwrap_or_else(|| error!(Device, "the run's status on the GPU was overwritten")))
    }
}
