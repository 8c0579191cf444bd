//! Changing a region on the GPU, as a restore does, on a stream of its own while runs go on.
//!
//! Data passes through two halves of a bounded pinned buffer: the host fills one while the GPU
//! reads the other. A weight that is to be packed lands in a buffer on the GPU first.
#![forbid(unsafe_code)]

use super::launch::{self, Frame, Status, Tail};
use super::memory::address_in;
use super::stream::{Event, Sink, Stream};
use crate::backend::cpu::Cpu;
use crate::backend::{Bank, Editor, Memory};
use crate::compile::{Home, Layout, Program};
use crate::error::{Result, error};
use crate::memory::{ALIGNMENT, Region};
use crate::tensor::{DType, Elements, TensorView};
use std::ops::Range;
use std::sync::Arc;

const SMALLEST_HALF: usize = 64 << 10;
const LARGEST_HALF: usize = 2 << 20;

pub(super) struct Uploads {
    host: Arc<Cpu>,
    pinned: Region,
    /// Per half, the end of the copies that read it.
    events: Vec<Event>,
    half: usize,
    /// Of that half.
    used: usize,
    landing: Region,
}

impl Uploads {
    pub(super) fn new(host: &Arc<Cpu>, pinned: Region, landing: Region) -> Self {
        Self { host: Arc::clone(host), pinned, events: Vec::new(), half: 0, used: 0, landing }
    }

    /// The pinned buffer's, and the landing's.
    pub(super) fn bytes(piece_bytes: usize) -> [usize; 2] {
        [2 * piece_bytes.clamp(SMALLEST_HALF, LARGEST_HALF), piece_bytes.max(Status::ROOM)]
    }

    /// No work is pending.
    pub(super) fn reserve(&mut self, stream: &Stream, piece_bytes: usize) -> Result<()> {
        if piece_bytes > 0 {
            let [pinned, landing] = Self::bytes(piece_bytes);
            self.pinned.grow_to(pinned)?;
            while self.events.len() < 2 {
                self.events.push(Event::new(&stream.gpu)?);
            }
            self.landing.regrow_to(landing)?;
        }
        self.used = 0;
        Ok(())
    }

    pub(super) fn trim(&mut self) {
        self.pinned.trim();
        self.landing.trim();
    }

    fn send(&mut self, stream: &Stream, mut bytes: &[u8], mut to: u64) -> Result<()> {
        let half_bytes = self.pinned.len() / 2;
        while !bytes.is_empty() {
            if self.used == half_bytes {
                self.events[self.half].record(stream)?;
                self.events[1 - self.half].wait()?;
                (self.half, self.used) = (1 - self.half, 0);
            }
            let (now, later) = bytes.split_at(bytes.len().min(half_bytes - self.used));
            let start = self.half * half_bytes + self.used;
            self.host.copy_on_threads(now, &mut self.pinned.bytes_mut()[start..]);
            stream.upload(&self.pinned, start..start + now.len(), to)?;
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
}

/// The address, the type and the number of the elements.
fn resident(values: &TensorView<'_>) -> Result<(u64, DType, usize)> {
    let address =
        values.cuda_address().ok_or_else(|| error!(InvalidArgument, "{values:?} is on no GPU"))?;
    Ok((address, values.dtype(), values.shape().iter().product()))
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

    fn carry(&mut self, from: &Region, range: Range<usize>) -> Result<()> {
        let [from, to] = [from, self.region].map(|region| address_in(region, range.clone()));
        self.stream.copy(from, to, range.len())
    }

    fn feed(&mut self, home: &Home, first: usize, values: &[f32]) -> Result<()> {
        let bytes = bytemuck::cast_slice(values);
        let Some(packing) = home.packing else {
            return self.write(home.extent.start + first * size_of::<f32>(), Elements::Host(bytes));
        };
        let landing = address_in(&self.uploads.landing, 0..bytes.len());
        self.uploads.send(self.stream, bytes, landing)?;
        let to = address_in(self.region, home.extent.range());
        launch::pack_piece(self.stream, (landing, DType::F32, values.len()), first, packing, to)
    }

    fn feed_resident(&mut self, home: &Home, values: &TensorView<'_>) -> Result<()> {
        let (values, to) = (resident(values)?, address_in(self.region, home.extent.range()));
        match home.packing {
            Some(packing) => launch::pack_piece(self.stream, values, 0, packing, to),
            None => launch::convert(self.stream, values, to),
        }
    }

    fn find_not_finite(
        &mut self,
        values: &TensorView<'_>,
        allow_infinite: bool,
    ) -> Result<Option<(usize, f32)>> {
        let status = address_in(&self.uploads.landing, 0..Status::BYTES);
        self.stream.zero(status, Status::BYTES)?;
        launch::check(self.stream, resident(values)?, allow_infinite, status)?;
        Ok(self.status_at(status)?.refused_float())
    }

    fn derive(
        &mut self,
        program: &Program,
        layout: &Layout,
        arena: &mut Region,
        constants: &Region,
    ) -> Result<()> {
        let bank = Bank::Writable(self.region);
        let memory = Memory { arena, bank, constants, inputs: &[], state: None, key: 0 };
        let frame =
            Frame::new((self.stream, None), (program, layout, Tail::new(program, layout)), &memory);
        self.stream.zero(frame.status, Status::BYTES)?;
        frame.launch_all()?;
        if program.may_refuse() {
            self.status_at(frame.status)?.verdict(program, layout)
        } else {
            Ok(())
        }
    }
}
