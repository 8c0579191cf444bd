//! Attention: tiles of queries, or a block for each when there are few.

use super::{Launcher, checked_size};
use crate::backend::cuda::params::{AttentionParams, DeviceMatrices, DeviceView, Divisor};
use crate::compile::kernel::{Attention, Matrices};
use crate::error::Result;

const MIN_TILED_QUERIES: usize = 8;

impl Launcher<'_> {
    pub(super) fn attention(&self, attention: &Attention) -> Result<()> {
        let Attention { batch, queries, keys, values, mask, scale, zeroes_nan, output } = attention;
        let (query_count, all) = (self.count(queries.rows.length)?, self.functions().attention()?);
        let (key_width, value_width) = (self.count(keys.width)?, self.count(values.width)?);
        let (function, queries_per_tile) = match key_width.max(value_width) {
            _ if query_count < MIN_TILED_QUERIES => (&all.attend_one, 1),
            ..=64 => (&all.attend_64, 64),
            65..=128 => (&all.attend_128, 32),
            _ => (&all.attend_256, 16),
        };
        let tiles = query_count.div_ceil(queries_per_tile);
        let no_mask = DeviceMatrices { starts: DeviceView::at(0), row_stride: 0 };
        let params = AttentionParams {
            queries: self.matrices(queries)?,
            keys: self.matrices(keys)?,
            values: self.matrices(values)?,
            mask: mask.as_ref().map_or(Ok(no_mask), |mask| self.matrices(mask))?,
            output: self.matrices(output)?,
            query_tiles: Divisor::new(tiles),
            query_count: query_count as u32,
            key_count: self.count(keys.rows.length)? as u32,
            key_width: key_width as u32,
            value_width: value_width as u32,
            zeroes_nan: (*zeroes_nan).into(),
            scale: *scale,
        };
        self.launch(function, [checked_size([self.layout.size(*batch), tiles])?, 1], &params)
    }

    fn matrices(&self, Matrices { starts, rows, .. }: &Matrices) -> Result<DeviceMatrices> {
        let row_stride = self.stride(rows.stride)?;
        checked_size([self.layout.size(rows.length), row_stride.unsigned_abs() as usize])?;
        Ok(DeviceMatrices { starts: self.view(starts)?, row_stride })
    }
}
