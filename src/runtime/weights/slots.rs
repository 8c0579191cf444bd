//! Feeding each variable's slot: its tensor is read, converted, checked and packed a piece at a time.

use crate::backend::Editor;
use crate::checkpoint::{
    Feed, StoredTensor, TensorData, WeightSource, check_finite, convert_integers, widen,
};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::memory::Region;
use crate::runtime::engine::{Engine, piece_length};
use crate::tensor::{Elements, TensorView};
use bytemuck::cast_slice_mut;

/// What one pass over a source does with its values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Check,
    Write,
    CheckAndWrite,
}

pub(super) struct Slots<'a> {
    engine: &'a Engine,
    converted: &'a mut [f32],
    checks: bool,
    writes: bool,
}

impl<'a> Slots<'a> {
    pub(super) fn new(engine: &'a Engine, converted: &'a mut Region, pass: Pass) -> Self {
        let converted = cast_slice_mut(&mut converted.bytes_mut()[..engine.piece_bytes()]);
        Self { engine, converted, checks: pass != Pass::Write, writes: pass != Pass::Check }
    }

    pub(super) fn feed_all(
        &mut self,
        editor: &mut dyn Editor,
        source: &mut WeightSource,
    ) -> Result<()> {
        let (bound, data) = (&source.bound, &mut *source.data);
        for feed in &bound.feeds {
            let stored = &bound.tensors[feed.tensor];
            match data.view(feed.tensor).filter(|view| view.device() != Device::Cpu) {
                Some(view) => self.feed_from_gpu(editor, feed, &stored.name, &view)?,
                None => self.feed_from_host(editor, feed, stored, data)?,
            }
            if self.checks {
                bound.check_ties(feed, data)?;
            }
        }
        Ok(())
    }

    fn feed_from_host(
        &mut self,
        editor: &mut dyn Editor,
        feed: &Feed,
        stored: &StoredTensor,
        data: &mut dyn TensorData,
    ) -> Result<()> {
        let Self { engine, converted, checks, writes } = self;
        let location = &engine.compiled.weights[feed.variable];
        let (wanted, float) = (engine.variables.list[feed.variable].dtype, stored.dtype.as_float());
        let most = size_of_val(*converted) / wanted.size();
        let piece = piece_length(location, engine.backend.sizing()).min(most).max(1);
        stored.stream(feed.tensor, data, piece, |first, bytes| {
            if let Some(dtype) = float {
                let values = widen(dtype, bytes, converted);
                if *checks && !engine.backend.all_finite(values) {
                    stored.check_floats(first, bytes, values, feed.allow_infinite)?;
                }
                return if *writes { editor.write_weight(location, first, values) } else { Ok(()) };
            }
            let bytes = convert_integers(stored, first, bytes, wanted, cast_slice_mut(converted))?;
            let start = location.range.start + first * wanted.size();
            if *writes { editor.write(start, Elements::Host(bytes)) } else { Ok(()) }
        })
    }

    /// A tensor that is on the GPU already never passes through the host.
    fn feed_from_gpu(
        &self,
        editor: &mut dyn Editor,
        feed: &Feed,
        name: &str,
        view: &TensorView<'_>,
    ) -> Result<()> {
        view.check_reachable(self.engine.backend.device(), format_args!("`{name}`"))?;
        let location = &self.engine.compiled.weights[feed.variable];
        let wanted = self.engine.variables.list[feed.variable].dtype;
        let is_float = view.dtype().is_float();
        ensure!(
            is_float || view.dtype() == wanted,
            Mismatch,
            "`{name}` is {view:?} where the model needs {wanted}; only integers on the host are converted"
        );
        if self.checks
            && is_float
            && let Some((position, value)) = editor.find_not_finite(view, feed.allow_infinite)?
        {
            check_finite(name, position, &[value], feed.allow_infinite)?;
        }
        match (self.writes, is_float) {
            (false, _) => Ok(()),
            (true, true) => editor.write_weight_from_gpu(location, view),
            (true, false) => editor.write(location.range.start, view.elements()),
        }
    }
}
