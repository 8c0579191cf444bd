//! Changing a region on the GPU, as a restore does, on a stream of its own while runs go on.
//!
//! Weights go in batches. The host's threads read pieces into a half of the [staging](super::staging)
//! buffer as the checkpoint has them, and a table that describes them follows. One upload and one
//! launch then check, convert and pack them all, while the threads fill the other half. A tensor that
//! is on the GPU already takes only a row of the table. A delta's changes go in batches too.
#![forbid(unsafe_code)]

use super::launch::{self, ArenaTail, Launcher, Status};
use super::memory::address_in;
use super::params::InstallTask;
use super::products::Cores;
use super::staging::Staging;
use super::stream::Stream;
use super::target::VEC4;
use crate::backend::cpu::Cpu;
use crate::backend::{BankAccess, Editor, Piece, PieceOptions, PieceReader, RunMemory};
use crate::compile::{Layout, Program, WeightLocation};
use crate::error::Result;
use crate::memory::{ALIGNMENT, Region};
use crate::tensor::Elements;
use std::ops::Range;

pub(super) struct GpuEditor<'a> {
    stream: &'a Stream,
    host: &'a Cpu,
    staging: &'a mut Staging,
    region: &'a mut Region,
    /// What the next launch will install.
    batch: Vec<launch::Install>,
    /// Where in the current half the batch's bytes start, if it has any.
    batch_start: Option<usize>,
    /// The part of the current half that holds patches still to be launched. With any, the batch is empty.
    patches: Range<usize>,
    has_verdict: bool,
    has_pending_work: bool,
}

impl<'a> GpuEditor<'a> {
    pub(super) fn new(
        stream: &'a Stream,
        host: &'a Cpu,
        staging: &'a mut Staging,
        region: &'a mut Region,
    ) -> Self {
        staging.rewind();
        Self {
            stream,
            host,
            staging,
            region,
            batch: Vec::new(),
            batch_start: None,
            patches: 0..0,
            has_verdict: false,
            has_pending_work: false,
        }
    }

    /// Ends the edit, and waits for all that it has queued, even if it has failed.
    pub(super) fn finish(mut self, outcome: Result<()>) -> Result<()> {
        let queued = outcome.and_then(|()| self.launch_batch());
        if self.has_pending_work { queued.and(self.stream.finish()) } else { queued }
    }

    /// The stream, for work that follows all changes so far.
    fn stream(&mut self) -> Result<&'a Stream> {
        self.launch_batch()?;
        self.has_pending_work = true;
        Ok(self.stream)
    }

    /// Whether the current half takes this many bytes, and then the table with one more task.
    fn fits(&self, bytes: usize) -> bool {
        let table = (self.batch.len() + 1) * size_of::<InstallTask>();
        bytes.next_multiple_of(ALIGNMENT) + table <= self.staging.room()
    }

    fn make_room(&mut self, bytes: usize) -> Result<()> {
        self.launch_patches()?;
        if !self.fits(bytes) {
            let stream = self.stream()?;
            self.staging.turn(stream)?;
        }
        Ok(())
    }

    fn add(&mut self, piece: Piece, from: u64, options: PieceOptions) {
        let to = options.writes.then(|| address_in(self.region, piece.location.range.range()));
        self.batch.push(launch::Install { piece, from, to });
    }

    /// Adds a piece from the host to the batch, and gives its place in the current half. A tensor's
    /// consecutive pieces become one task, whose tiles are then full.
    fn place(&mut self, piece: Piece, options: PieceOptions) -> Range<usize> {
        if let Some(launch::Install { piece: last, to, .. }) = self.batch.last_mut()
            && (last.id, last.first + last.count) == (piece.id, piece.first)
            && to.is_some() == options.writes
        {
            last.count += piece.count;
            return self.staging.extend(piece.bytes());
        }
        let place = self.staging.take(piece.bytes());
        self.batch_start.get_or_insert(place.start);
        self.add(piece, self.staging.landing_of(place.clone()), options);
        place
    }

    fn launch_patches(&mut self) -> Result<()> {
        let patches = std::mem::take(&mut self.patches);
        if patches.is_empty() {
            return Ok(());
        }
        self.has_pending_work = true;
        let (list, count) =
            (self.staging.landing_of(patches.clone()), patches.len() / size_of::<u64>());
        self.staging.upload(self.stream, patches, list)?;
        launch::patch(self.stream, (list, count), self.region.address())
    }

    fn launch_batch(&mut self) -> Result<()> {
        if self.batch.is_empty() {
            return self.launch_patches();
        }
        self.has_pending_work = true;
        let Self { stream, staging, batch, .. } = self;
        if !std::mem::replace(&mut self.has_verdict, true) {
            staging.clear_verdict(stream)?;
        }
        let table = staging.take(batch.len() * size_of::<InstallTask>());
        let tasks = bytemuck::cast_slice_mut(&mut staging.current_half()[table.clone()]);
        let (count, blocks) = (batch.len(), launch::plan_installs(batch.drain(..), tasks)?);
        let all = self.batch_start.take().unwrap_or(table.start)..table.end;
        staging.upload(stream, all.clone(), staging.landing_of(all))?;
        let tasks = (staging.landing_of(table), count);
        launch::install(*stream, tasks, blocks, staging.verdict_address())
    }
}

impl Editor for GpuEditor<'_> {
    fn write(&mut self, mut start: usize, from: Elements<'_>) -> Result<()> {
        let stream = self.stream()?;
        let mut bytes = match from {
            Elements::Host(bytes) => bytes,
            Elements::Gpu { address, length, .. } => {
                let to = address_in(self.region, start..start + length);
                return stream.copy(address, to, length);
            }
        };
        while !bytes.is_empty() {
            if self.staging.room() == 0 {
                self.staging.turn(stream)?;
            }
            let (now, later) = bytes.split_at(bytes.len().min(self.staging.room()));
            let (place, end) = (self.staging.take(now.len()), start + now.len());
            self.host.copy_on_threads(now, &mut self.staging.current_half()[place.clone()]);
            self.staging.upload(stream, place, address_in(self.region, start..end))?;
            (bytes, start) = (later, end);
        }
        Ok(())
    }

    fn zero(&mut self, range: Range<usize>) -> Result<()> {
        self.stream()?.zero(address_in(self.region, range.clone()), range.len())
    }

    fn copy_from(&mut self, from: &Region, range: Range<usize>) -> Result<()> {
        let [from, to] = [from, self.region].map(|region| address_in(region, range.clone()));
        self.stream()?.copy(from, to, range.len())
    }

    fn write_pieces(
        &mut self,
        pieces: &[Piece],
        reader: &dyn PieceReader,
        options: PieceOptions,
    ) -> Result<()> {
        let (mut first, mut places) = (0, Vec::new());
        while let Some(&next) = pieces.get(first) {
            self.make_room(next.bytes())?;
            places.push(self.place(next, options));
            while let Some(&piece) = pieces.get(first + places.len())
                && self.fits(piece.bytes())
            {
                places.push(self.place(piece, options));
            }
            let half = self.staging.current_half();
            self.host.read_on_threads((reader, first), half, &places, options.threads)?;
            first += places.len();
            places.clear();
        }
        // A tensor that streams comes a piece at a time, and those wait to share a launch. Otherwise
        // the GPU gets on with the last batch while the caller verifies the checksums.
        if pieces.len() > 1 { self.launch_batch() } else { Ok(()) }
    }

    fn write_from_gpu(&mut self, tensors: &[(Piece, u64)], options: PieceOptions) -> Result<()> {
        tensors.iter().try_for_each(|&(piece, address)| {
            self.make_room(0).map(|()| self.add(piece, address, options))
        })
    }

    fn scatter(
        &mut self,
        location: &WeightLocation,
        positions: &mut [usize],
        values: &[u8],
    ) -> Result<()> {
        if let Some(packing) = location.packing {
            packing.place(packing.n.next_multiple_of(VEC4), positions);
        }
        let (words, words_each) = (values.as_chunks::<2>().0, location.dtype.size() / 2);
        let bytes = words.len() * size_of::<u64>();
        if !self.batch.is_empty() || !self.fits(bytes) {
            self.launch_batch()?;
            self.make_room(bytes)?;
        }
        if self.patches.is_empty() {
            self.patches = self.staging.take(0);
        }
        let place = self.staging.extend(bytes);
        self.patches.end = place.end;
        let patches: &mut [u64] = bytemuck::cast_slice_mut(&mut self.staging.current_half()[place]);
        let places = positions.iter().flat_map(|position| {
            (location.range.start / 2 + position * words_each..).take(words_each)
        });
        for ((patch, place), &word) in patches.iter_mut().zip(places).zip(words) {
            *patch = (place as u64) << 16 | u64::from(u16::from_le_bytes(word));
        }
        Ok(())
    }

    fn first_refused(&mut self) -> Result<Option<usize>> {
        self.launch_batch()?;
        if !self.has_verdict {
            return Ok(None);
        }
        self.has_pending_work = true;
        self.staging.read_verdict(self.stream).inspect(|_| self.has_pending_work = false)
    }

    fn run_assign(
        &mut self,
        program: &Program,
        layout: &Layout,
        arena: &mut Region,
        constants: &Region,
    ) -> Result<()> {
        let stream = self.stream()?;
        let bank = BankAccess::Writable(self.region);
        let memory =
            RunMemory { arena, bank, constants, inputs: &[], state: None, cache: None, key: 0 };
        let tail = ArenaTail::new(program, layout);
        // What a bank holds must not depend on the precision, since processes may share it.
        let launcher =
            Launcher::new((stream, Cores::Plain, None), (program, layout, tail), &memory);
        stream.zero(launcher.status, Status::BYTES)?;
        launcher.launch_all()?;
        if !program.may_refuse() {
            return Ok(());
        }
        let mut status = [0; Status::BYTES];
        stream.finish()?;
        stream.gpu.context.download(launcher.status, &mut status)?;
        Status::read(&status).verdict(program, layout)
    }
}
