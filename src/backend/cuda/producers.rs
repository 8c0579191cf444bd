//! Other libraries' streams, whose work writes a run's inputs. The GPU waits for them, not the host.
#![allow(unsafe_code)]

use super::stream::{Event, Stream};
use crate::error::Result;

/// Streams in a GPU's primary context.
pub struct ProducerStreams<'a>(&'a [usize]);

impl<'a> ProducerStreams<'a> {
    /// # Safety
    /// Each is the handle of a live stream on the GPU that will wait for it, or of a default stream.
    pub unsafe fn new(handles: &'a [usize]) -> Self {
        Self(handles)
    }
}

/// The points in such streams that a queue's next run comes after.
#[derive(Default)]
pub(super) struct Producers {
    events: Vec<Event>,
    recorded: usize,
}

impl Producers {
    /// The context must be current.
    pub(super) fn record(&mut self, streams: &ProducerStreams<'_>, own: &Stream) -> Result<()> {
        self.recorded = 0;
        for &stream in streams.0 {
            if self.recorded == self.events.len() {
                self.events.push(Event::new(&own.gpu)?);
            }
            // SAFETY: whoever made `streams` vouches for the handle.
            let is_busy = unsafe { self.events[self.recorded].record_if_busy(stream as _) }?;
            self.recorded += usize::from(is_busy);
        }
        Ok(())
    }

    pub(super) fn put_before(&mut self, stream: &Stream) -> Result<()> {
        let recorded = std::mem::take(&mut self.recorded);
        self.events[..recorded].iter().try_for_each(|event| stream.follow(event))
    }
}
