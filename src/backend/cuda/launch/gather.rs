//! Gathers and scatters.

use super::status::kernel_id;
use super::{Launcher, MANY_BLOCKS, checked_size};
use crate::backend::cuda::params::{Divisor, IndexParams, NO_OP, THREADS, dtype_code};
use crate::backend::cuda::target::VEC4;
use crate::compile::Packing;
use crate::compile::kernel::{Gather, Indexing, Scatter};
use crate::error::Result;
use crate::tensor::DType;

impl Launcher<'_> {
    /// Also returns the number of selected elements.
    fn indexing(&self, indexing: &Indexing, selected: u64) -> Result<(IndexParams, usize)> {
        let ([outer, length, inner], count) =
            (self.lengths(&indexing.data)?, self.count(indexing.count)?);
        let params = IndexParams {
            status: self.status,
            indices: self.view(&indexing.indices)?.start,
            data: self.view(&indexing.data.view)?.start,
            selected,
            inner: Divisor::new(inner),
            index_count: Divisor::new(count),
            outer: outer as u32,
            length: length as u32,
            per_element: indexing.per_element.into(),
            index_dtype: dtype_code(indexing.indices.dtype).into(),
            kernel: 0,
            unit_bytes: indexing.data.view.dtype.size() as u32,
            index_stride: inner as u32,
            column_stride: 1,
            dtype: dtype_code(indexing.data.view.dtype).into(),
            widens: 0,
            combine: NO_OP,
        };
        Ok((params, checked_size([outer, count, inner])?))
    }

    pub(super) fn gather(&self, Gather { indexing, packing, output }: &Gather) -> Result<()> {
        const VECTOR_BYTES: u32 = 16;
        let (mut params, mut units) = self.indexing(indexing, self.buffer(*output))?;
        let widens = matches!(indexing.data.view.dtype, DType::BF16 | DType::F16);
        (params.kernel, params.widens) = (kernel_id(*output), widens.into());
        let per_vector = VECTOR_BYTES / params.unit_bytes;
        if let Some(Packing { k, n, .. }) = *packing {
            let pitch = n.next_multiple_of(VEC4);
            checked_size([k, pitch])?;
            (params.index_stride, params.column_stride) = (1, pitch as u32);
        } else if !indexing.per_element
            && !widens
            && params.inner.value.is_multiple_of(per_vector)
            && params.data.is_multiple_of(VECTOR_BYTES.into())
        {
            params.index_stride /= per_vector;
            params.inner = Divisor::new(params.index_stride as usize);
            (params.unit_bytes, units) = (VECTOR_BYTES, units / per_vector as usize);
        }
        self.launch(&self.functions().gather()?.gather, [units.div_ceil(THREADS), 1], &params)
    }

    pub(super) fn scatter(&self, Scatter { indexing, updates, combine }: &Scatter) -> Result<()> {
        /// Every split reads all the indices, so fewer updates than this are not worth one.
        const UPDATES_PER_SPLIT: usize = 8;
        let (mut params, _) = self.indexing(indexing, self.view(updates)?.start)?;
        params.kernel = kernel_id(indexing.data.view.buffer);
        params.combine = combine.map_or(NO_OP, |op| op as u32);
        let blocks = (params.outer as usize * params.inner.value as usize).div_ceil(THREADS);
        let splits = (4 * MANY_BLOCKS / blocks.max(1))
            .min(params.index_count.value as usize / UPDATES_PER_SPLIT)
            .min(params.length as usize);
        self.launch(
            &self.functions().gather()?.scatter,
            [blocks, 1 << splits.max(1).ilog2()],
            &params,
        )
    }
}
