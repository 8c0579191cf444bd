//! Feeding each variable's slot. Floats are cut into pieces, which the back end reads, converts, checks
//! and packs on several threads.

use crate::backend::{Editor, Patch, Piece, PieceOptions, PieceReader, Scatter};
use crate::checkpoint::{
    BoundTensors, CHANGES_AT_ONCE, ChangesReader, Feed, InMemory, SharedData, StoredTensor,
    TensorData, WeightSource, convert_integers,
};
use crate::device::Device;
use crate::error::{Error, Result, ensure, error};
use crate::runtime::engine::{Engine, piece_length};
use crate::tensor::floats::{self, Allowed};
use crate::tensor::{Elements, TensorView};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// What one pass over a source does with its values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Check,
    /// Only a value that overflows its variable's type is refused.
    Write,
    CheckAndWrite,
}

pub(super) struct Slots<'a> {
    pub(super) engine: &'a Engine,
    pub(super) pass: Pass,
    pub(super) threads: usize,
    /// The feeds of which only the changes are written. Those beyond its end are written whole.
    pub(super) is_patched: &'a [bool],
}

/// Reads pieces of tensors that any thread can reach, and keeps the checksum of each piece.
struct SharedPieces<'a> {
    data: &'a dyn SharedData,
    bound: &'a BoundTensors,
    pieces: &'a [Piece],
    checksums: Vec<AtomicU32>,
}

impl PieceReader for SharedPieces<'_> {
    fn read<'a>(&'a self, index: usize, scratch: &'a mut [u8]) -> Result<&'a [u8]> {
        let piece = &self.pieces[index];
        let (tensor, start) = (self.bound.feeds[piece.id].tensor, piece.first * piece.dtype.size());
        let bytes = self.data.read(tensor, start..start + piece.bytes(), scratch)?;
        self.checksums[index].store(self.bound.tensors[tensor].piece_checksum(bytes), Relaxed);
        Ok(bytes)
    }
}

impl SharedPieces<'_> {
    fn verify(&self) -> Result<()> {
        let mut checksums = self.checksums.iter().map(|sum| sum.load(Relaxed));
        self.pieces.chunk_by(|piece, next| piece.id == next.id).try_for_each(|pieces| {
            let stored = &self.bound.tensors[self.bound.feeds[pieces[0].id].tensor];
            stored.verify_pieces(pieces.iter().zip(&mut checksums).map(|it| (it.1, it.0.bytes())))
        })
    }
}

impl Slots<'_> {
    /// Queues all of the source's values. [`check_refusals`](Self::check_refusals) has to follow.
    pub(super) fn feed_all(
        &self,
        editor: &mut dyn Editor,
        source: &mut WeightSource,
    ) -> Result<()> {
        let (bound, data) = (&source.bound, &mut *source.data);
        let is_fed = self.feed_shared(editor, bound, data)?;
        self.patch_all(editor, bound, data)?;
        let mut on_gpu = Vec::new();
        for (id, feed) in bound.feeds.iter().enumerate() {
            let stored = &bound.tensors[feed.tensor];
            if !self.is_patched(id) && !is_fed.get(id).is_some_and(|&is_fed| is_fed) {
                match data.view(feed.tensor).filter(|view| view.device() != Device::Cpu) {
                    Some(view) => on_gpu.extend(self.plan_on_gpu(editor, id, feed, stored, &view)?),
                    None => self.feed_in_order(editor, id, feed, stored, data)?,
                }
            }
            if self.pass != Pass::Write {
                bound.check_ties(feed, data)?;
            }
        }
        if on_gpu.is_empty() { Ok(()) } else { editor.write_from_gpu(&on_gpu, self.options()) }
    }

    /// Waits for the checks. The back end only says which tensor it refused, so that one is read again
    /// to name the value.
    pub(super) fn check_refusals(
        &self,
        editor: &mut dyn Editor,
        source: &mut WeightSource,
    ) -> Result<()> {
        let Some(id) = editor.first_refused()? else { return Ok(()) };
        let feed = &source.bound.feeds[id];
        let stored = &source.bound.tensors[feed.tensor];
        let (dtype, allowed) =
            (self.engine.compiled.weights[feed.variable].dtype, self.allowed(feed));
        match source.data.view(feed.tensor).filter(|view| view.device() != Device::Cpu) {
            Some(view) => {
                let on_host = view.to_tensor()?;
                stored.check_values_as(0, &mut InMemory::new([("", &on_host)]).0, dtype, allowed)?
            }
            None => stored.check_values_as(feed.tensor, &mut *source.data, dtype, allowed)?,
        }
        Err(changed(stored))
    }

    /// Feeds the floats that any thread can read, and says for each feed whether it was among them.
    fn feed_shared(
        &self,
        editor: &mut dyn Editor,
        bound: &BoundTensors,
        data: &mut dyn TensorData,
    ) -> Result<Vec<bool>> {
        let feeds = || bound.feeds.iter().enumerate().filter(|&(id, _)| !self.is_patched(id));
        let mut tensors = Vec::with_capacity(bound.feeds.len());
        tensors.extend(feeds().map(|(_, feed)| feed.tensor));
        let Some(data) = data.share(&tensors)? else { return Ok(Vec::new()) };
        let (mut pieces, mut is_fed) =
            (Vec::with_capacity(tensors.len()), vec![false; bound.feeds.len()]);
        for (id, feed) in feeds() {
            let whole = self.whole(id, feed, &bound.tensors[feed.tensor]);
            let Some(whole) = whole.filter(|it| it.count > 0 && data.has(feed.tensor)) else {
                continue;
            };
            let length = piece_length(&whole.location, self.engine.backend.sizing());
            let piece = |first| Piece { first, count: length.min(whole.count - first), ..whole };
            pieces.extend((0..whole.count).step_by(length).map(piece));
            is_fed[id] = true;
        }
        let checksums = pieces.iter().map(|_| AtomicU32::new(0)).collect();
        let reader = SharedPieces { data: &*data, bound, pieces: &pieces, checksums };
        editor.write_pieces(&pieces, &reader, self.options())?;
        reader.verify().map(|()| is_fed)
    }

    /// Feeds integers, and floats that are remote, compressed or strided.
    fn feed_in_order(
        &self,
        editor: &mut dyn Editor,
        id: usize,
        feed: &Feed,
        stored: &StoredTensor,
        data: &mut dyn TensorData,
    ) -> Result<()> {
        const INTEGERS_AT_ONCE: usize = 1024;
        let location = &self.engine.compiled.weights[feed.variable];
        if let Some(whole) = self.whole(id, feed, stored) {
            let length = piece_length(location, self.engine.backend.sizing());
            return stored.stream(feed.tensor, data, length, |first, bytes| {
                let piece = Piece { first, count: bytes.len() / whole.dtype.size(), ..whole };
                editor.write_pieces(&[piece], &bytes, self.options())
            });
        }
        let mut converted = [0; INTEGERS_AT_ONCE * size_of::<i64>()];
        stored.stream(feed.tensor, data, INTEGERS_AT_ONCE, |first, bytes| {
            let bytes = convert_integers(stored, first, bytes, location.dtype, &mut converted)?;
            let start = location.range.start + first * location.dtype.size();
            if self.options().writes { editor.write(start, Elements::Host(bytes)) } else { Ok(()) }
        })
    }

    /// Writes the elements that a delta lists, on several threads if they can all read it.
    fn patch_all(
        &self,
        editor: &mut dyn Editor,
        bound: &BoundTensors,
        data: &mut dyn TensorData,
    ) -> Result<()> {
        let feeds = bound.feeds.iter().enumerate().filter(|&(id, _)| self.is_patched(id));
        let patches = Vec::from_iter(feeds.map(|(id, feed)| {
            let count = bound.tensors[feed.tensor].changes.map_or(0, |list| list.count);
            Patch { id, location: self.engine.compiled.weights[feed.variable], count }
        }));
        if let Some(shared) = data.share_changes().filter(|_| self.options().writes) {
            let read = |patch: &Patch, scatter: Scatter<'_>| {
                self.patch(patch, bound, &mut ChangesReader::new(&*shared), scatter)
            };
            return editor.patch(&patches, &read, self.threads);
        }
        patches.iter().try_for_each(|patch| {
            self.patch(patch, bound, data, &mut |positions, values| match self.options().writes {
                true => editor.scatter(&patch.location, positions, values),
                false => Ok(()),
            })
        })
    }

    /// Checks and converts one variable's changes.
    fn patch(
        &self,
        patch: &Patch,
        bound: &BoundTensors,
        data: &mut dyn TensorData,
        scatter: Scatter<'_>,
    ) -> Result<()> {
        let feed = &bound.feeds[patch.id];
        let stored = &bound.tensors[feed.tensor];
        let (from, to) = (stored.usable_dtype()?, patch.location.dtype);
        let mut converted = [0f32; CHANGES_AT_ONCE];
        stored.stream_changes(feed.tensor, data, |positions, values| {
            let converted =
                &mut bytemuck::cast_slice_mut(&mut converted)[..positions.len() * to.size()];
            floats::convert(from, values, to, converted);
            if !floats::all_finite(to, converted)
                && let Some(refused) = floats::first_refused(from, values, to, self.allowed(feed))
            {
                return Err(stored.refusal(positions[refused.position], &refused, to));
            }
            scatter(positions, converted)
        })
    }

    fn is_patched(&self, id: usize) -> bool {
        self.is_patched.get(id).is_some_and(|&is_patched| is_patched)
    }

    /// A tensor that is on the GPU already never passes through the host. Integers are copied at once,
    /// and floats are returned with their address, to be handled together.
    fn plan_on_gpu(
        &self,
        editor: &mut dyn Editor,
        id: usize,
        feed: &Feed,
        stored: &StoredTensor,
        view: &TensorView<'_>,
    ) -> Result<Option<(Piece, u64)>> {
        let (name, location) = (&stored.name, &self.engine.compiled.weights[feed.variable]);
        view.check_reachable(self.engine.backend.device(), format_args!("`{name}`"))?;
        if let (Some(whole), Elements::Gpu { address, .. }) =
            (self.whole(id, feed, stored), view.elements())
        {
            return Ok(Some((whole, address)).filter(|_| whole.count > 0));
        }
        ensure!(
            view.dtype() == location.dtype,
            Mismatch,
            "`{name}` is {view:?} where the model needs {}; only integers on the host are converted",
            location.dtype
        );
        if self.options().writes {
            editor.write(location.range.start, view.elements())?;
        }
        Ok(None)
    }

    /// All of a tensor as one piece, if it holds floats.
    fn whole(&self, id: usize, feed: &Feed, stored: &StoredTensor) -> Option<Piece> {
        let (dtype, count) = (stored.dtype.as_float()?, stored.shape.iter().product());
        let location = self.engine.compiled.weights[feed.variable];
        Some(Piece { id, location, first: 0, count, dtype, allowed: self.allowed(feed) })
    }

    fn allowed(&self, feed: &Feed) -> Allowed {
        match (self.pass, feed.allow_infinite) {
            (Pass::Write, _) => Allowed::All,
            (_, true) => Allowed::AllButNan,
            (_, false) => Allowed::Finite,
        }
    }

    fn options(&self) -> PieceOptions {
        PieceOptions { writes: self.pass != Pass::Check, threads: self.threads }
    }
}

fn changed(stored: &StoredTensor) -> Error {
    error!(Incomplete, "`{}` changed while it was read; try again", stored.name)
}
