//! Changing a region on the GPU, as a restore does, on a stream of its own while runs go on.
//!
//! Data passes through two halves of a bounded page-locked buffer: the host fills one while the GPU
//! reads the other. A weight that is to be packed lands in a buffer on the GPU first.
#![forbid(unsafe_code)]

use super::launch::{self, ArenaTail, Launcher, Status};
use super::memory::address_in;
use super::stream::{Event, Sink, Stream};
use crate::backend::cpu::Cpu;
use crate::backend::{BankAccess, Editor, Piece, PieceOptions, PieceReader, RunMemory};
use crate::compile::{Layout, Program};
use crate::error::Result;
use crate::memory::{ALIGNMENT, Region};
use crate::tensor::floats::{self, Allowed};
use crate::tensor::{DType, Elements};
use std::ops::Range;
use std::sync::Arc;

const SMALLEST_HALF: usize = 64 << 10;
const LARGEST_HALF: usize = 2 << 20;

pub(super) struct Uploads {
    host: Arc<Cpu>,
    page_locked: Region,
    /// Per half, the end of the copies that read it.
    events: Vec<Event>,
    half: usize,
    /// The bytes of that half that are taken.
    used: usize,
    unpacked: Region,
}

impl Uploads {
    pub(super) fn new(host: &Arc<Cpu>, page_locked: Region, unpacked: Region) -> Self {
        Self { host: Arc::clone(host), page_locked, events: Vec::new(), half: 0, used: 0, unpacked }
    }

    /// The page-locked buffer's, and the landing's.
    pub(super) fn bytes(piece_bytes: usize) -> [usize; 2] {
        [2 * piece_bytes.clamp(SMALLEST_HALF, LARGEST_HALF), piece_bytes.max(Status::ROOM)]
    }

    /// No work is pending.
    pub(super) fn reserve(&mut self, stream: &Stream, piece_bytes: usize) -> Result<()> {
        if piece_bytes > 0 {
            let [page_locked, unpacked] = Self::bytes(piece_bytes);
            self.page_locked.grow_to(page_locked)?;
            while self.events.len() < 2 {
                self.events.push(Event::new(&stream.gpu)?);
            }
            self.unpacked.regrow_to(unpacked)?;
        }
        self.used = 0;
        Ok(())
    }

    pub(super) fn trim(&mut self) {
        self.page_locked.trim();
        self.unpacked.trim();
    }

    fn send(&mut self, stream: &Stream, mut bytes: &[u8], mut to: u64) -> Result<()> {
        let half_bytes = self.page_locked.len() / 2;
        while !bytes.is_empty() {
            if self.used == half_bytes {
                self.events[self.half].record(stream)?;
                self.events[1 - self.half].wait()?;
                (self.half, self.used) = (1 - self.half, 0);
            }
            let (now, later) = bytes.split_at(bytes.len().min(half_bytes - self.used));
            let start = self.half * half_bytes + self.used;
            self.host.copy_on_threads(now, &mut self.page_locked.bytes_mut()[start..]);
            stream.upload(&self.page_locked, start..start + now.len(), to)?;
            self.used = (self.used + now.len()).next_multiple_of(ALIGNMENT);
            (bytes, to) = (later, to + now.len() as u64);
        }
        Ok(())
    }
}

pub(super) struct GpuEditor<'a> {
    pub(super) stream: &'a Stream,
    pub(super) uploads: &'a mut Uploads,
    pub(super) region: &'a mut Region,
    pub(super) refused: Option<usize>,
}

impl GpuEditor<'_> {
    /// Waits for the kernels that may have written it.
    fn status_at(&self, address: u64) -> Result<Status> {
        let mut bytes = [0; Status::BYTES];
        self.stream.finish()?;
        self.stream.gpu.context.download(address, &mut bytes)?;
        Ok(Status::read(&bytes))
    }
}

impl Editor for GpuEditor<'_> {
    fn write(&mut self, start: usize, from: Elements<'_>) -> Result<()> {
        match from {
            Elements::Host(bytes) => self.uploads.send(
                self.stream,
                bytes,
                address_in(self.region, start..start + bytes.len()),
            ),
            Elements::Gpu { address, length, .. } => {
                self.stream.copy(address, address_in(self.region, start..start + length), length)
            }
        }
    }

    fn zero(&mut self, range: Range<usize>) -> Result<()> {
        self.stream.zero(address_in(self.region, range.clone()), range.len())
    }

    fn copy_from(&mut self, from: &Region, range: Range<usize>) -> Result<()> {
        let [from, to] = [from, self.region].map(|region| address_in(region, range.clone()));
        self.stream.copy(from, to, range.len())
    }

    fn write_pieces(
        &mut self,
        pieces: &[Piece],
        reader: &dyn PieceReader,
        options: PieceOptions,
    ) -> Result<()> {
        for (index, piece) in pieces.iter().enumerate() {
            let (mut scratch, mut values) = (vec![0; piece.bytes()], vec![0f32; piece.count]);
            let (given, location) = (reader.read(index, &mut scratch)?, piece.location);
            floats::convert(piece.dtype, given, DType::F32, bytemuck::cast_slice_mut(&mut values));
            let bytes = bytemuck::cast_slice(&values);
            if !floats::all_finite(DType::F32, bytes)
                && floats::first_refused(piece.dtype, given, DType::F32, piece.allowed).is_some()
            {
                self.refused = self.refused.into_iter().chain([piece.id]).min();
            }
            match location.packing {
                _ if !options.writes => {}
                None => {
                    self.write(location.range.start + piece.first * 4, Elements::Host(bytes))?
                }
                Some(packing) => {
                    let unpacked = address_in(&self.uploads.unpacked, 0..bytes.len());
                    self.uploads.send(self.stream, bytes, unpacked)?;
                    let (from, to) = (
                        (unpacked, DType::F32, piece.count),
                        address_in(self.region, location.range.range()),
                    );
                    launch::pack_piece(self.stream, from, piece.first, packing, to)?;
                }
            }
        }
        Ok(())
    }

    fn write_from_gpu(&mut self, tensors: &[(Piece, u64)], options: PieceOptions) -> Result<()> {
        for &(piece, address) in tensors {
            let values = (address, piece.dtype, piece.count);
            if piece.allowed != Allowed::All {
                let status = address_in(&self.uploads.unpacked, 0..Status::BYTES);
                self.stream.zero(status, Status::BYTES)?;
                launch::check(self.stream, values, piece.allowed == Allowed::AllButNan, status)?;
                let refused = self.status_at(status)?.refused_float().map(|_| piece.id);
                self.refused = self.refused.into_iter().chain(refused).min();
            }
            if options.writes {
                let to = address_in(self.region, piece.location.range.range());
                match piece.location.packing {
                    Some(packing) => launch::pack_piece(self.stream, values, 0, packing, to)?,
                    None => launch::convert(self.stream, values, to)?,
                }
            }
        }
        Ok(())
    }

    fn first_refused(&mut self) -> Result<Option<usize>> {
        Ok(self.refused)
    }

    fn run_assign(
        &mut self,
        program: &Program,
        layout: &Layout,
        arena: &mut Region,
        constants: &Region,
    ) -> Result<()> {
        let bank = BankAccess::Writable(self.region);
        let memory = RunMemory { arena, bank, constants, inputs: &[], state: None, key: 0 };
        let launcher = Launcher::new(
            (self.stream, None),
            (program, layout, ArenaTail::new(program, layout)),
            &memory,
        );
        self.stream.zero(launcher.status, Status::BYTES)?;
        launcher.launch_all()?;
        if program.may_refuse() {
            self.status_at(launcher.status)?.verdict(program, layout)
        } else {
            Ok(())
        }
    }
}
