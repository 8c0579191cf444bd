//! Other libraries' streams, whose work writes a run's inputs or reads its outputs. It is the GPU
//! that waits for them, and not the host.
#![allow(unsafe_code)]

use super::gpu::Gpu;
use super::stream::{Event, Stream};
use crate::error::Result;
use std::sync::Arc;

/// Streams in a GPU's primary context.
pub struct ForeignStreams<'a>(&'a [usize]);

impl<'a> ForeignStreams<'a> {
    /// # Safety
    /// Each is the handle of a live stream on the GPU that will wait for it, or of a default stream.
    pub unsafe fn new(handles: &'a [usize]) -> Self {
        Self(handles)
    }
}

/// The work that such streams had pending at some moment.
#[derive(Default)]
pub(crate) struct ForeignWork {
    /// They are kept for the next time, so only the first `recorded` count.
    events: Vec<Event>,
    recorded: usize,
}

impl ForeignWork {
    /// Replaces the work with what the streams of this open GPU have pending now.
    pub(crate) fn record(&mut self, index: u32, streams: &ForeignStreams<'_>) -> Result<()> {
        super::driver::check_not_forked()?;
        Gpu::if_open(index).map_or(Ok(()), |gpu| self.record_on(&gpu, streams))
    }

    pub(super) fn record_on(&mut self, gpu: &Arc<Gpu>, streams: &ForeignStreams<'_>) -> Result<()> {
        let _current = gpu.context.enter()?;
        self.recorded = 0;
        for &stream in streams.0 {
            if self.recorded == self.events.len() {
                self.events.push(Event::new(gpu)?);
            }
            // SAFETY: whoever made `streams` vouches for the handle.
            let is_busy = unsafe { self.events[self.recorded].record_if_busy(stream as _) }?;
            self.recorded += usize::from(is_busy);
        }
        Ok(())
    }

    /// Makes a stream's later work wait for it.
    pub(super) fn put_before(&self, stream: &Stream) -> Result<()> {
        self.events[..self.recorded].iter().try_for_each(|event| {
            let _current = stream.gpu.context.enter()?;
            stream.follow(event)
        })
    }

    /// For when no later run needs to wait for it.
    pub(super) fn forget(&mut self) {
        self.recorded = 0;
    }

    /// Waits for it on the host.
    pub(crate) fn wait(&self) -> Result<()> {
        self.events[..self.recorded].iter().try_for_each(|event| {
            let _current = event.gpu.context.enter()?;
            event.wait()
        })
    }
}
