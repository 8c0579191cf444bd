//! CUDA graphs, built node by node. Their methods need the context to be current.
//!
//! No stream is ever captured: while one is, a wait for the whole device in any other thread, such
//! as `torch.cuda.synchronize()`, fails or crashes.
#![allow(unsafe_code)]

use super::driver::{call, get, retry, sys};
use super::gpu::Gpu;
use super::library::Handle;
use super::stream::{Sink, Stream, Transfer};
use crate::error::Result;
use std::cell::Cell;
use std::ptr::{null, null_mut};
use std::sync::Arc;
use sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST};

/// An instantiated CUDA graph, with its addresses and sizes fixed.
pub(super) struct GraphExec {
    handle: Handle<sys::CUgraphExec>,
    gpu: Arc<Gpu>,
}

impl GraphExec {
    /// Records what `work` gives the sink, and runs none of it.
    pub(super) fn build(
        gpu: &Arc<Gpu>,
        work: impl FnOnce(&dyn Sink) -> Result<()>,
    ) -> Result<Self> {
        // SAFETY: the context is current.
        let handle = unsafe { get!(cuGraphCreate(0)) }?;
        let recorder = GraphRecorder { handle, last: None.into(), gpu };
        work(&recorder)?;
        // SAFETY: the graph is alive, and its instance does not depend on it afterwards.
        let handle = unsafe { get!(cuGraphInstantiateWithFlags(recorder.handle, 0)) }?;
        Ok(Self { handle: Handle(handle), gpu: Arc::clone(gpu) })
    }

    /// The memory that the graph was built with must still be there.
    pub(super) fn replay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: see `Stream`.
        unsafe { call!(cuGraphLaunch(self.handle.0, stream.handle.0)) }?;
        #[cfg(test)]
        super::tests::note(|queued| queued.replays += 1);
        Ok(())
    }
}

impl Drop for GraphExec {
    fn drop(&mut self) {
        // SAFETY: the graph is not running, and nothing else has the handle.
        self.gpu.context.clean_up(|_| _ = unsafe { retry!(cuGraphExecDestroy(self.handle.0)) });
    }
}

/// A graph that is being built. Each node waits for the one before, as on a stream.
struct GraphRecorder<'a> {
    handle: sys::CUgraph,
    last: Cell<Option<sys::CUgraphNode>>,
    gpu: &'a Gpu,
}

impl GraphRecorder<'_> {
    /// `add` is given the node's dependencies, and their number.
    fn append(
        &self,
        add: impl FnOnce(*const sys::CUgraphNode, usize) -> Result<sys::CUgraphNode>,
    ) -> Result<()> {
        let node = match self.last.get() {
            Some(last) => add(&raw const last, 1),
            None => add(null(), 0),
        }?;
        self.last.set(Some(node));
        Ok(())
    }
}

impl Sink for GraphRecorder<'_> {
    fn gpu(&self) -> &Gpu {
        self.gpu
    }

    unsafe fn kernel(&self, kernel: &sys::CUDA_KERNEL_NODE_PARAMS) -> Result<()> {
        self.append(|after, count| {
            // SAFETY: the driver copies the kernel's argument at once, as it does for a launch.
            Ok(unsafe { get!(cuGraphAddKernelNode_v2(self.handle, after, count, kernel)) }?)
        })
    }

    unsafe fn transfer(&self, Transfer { host, device, bytes, is_upload }: Transfer) -> Result<()> {
        let (on_host, on_device) =
            ((CU_MEMORYTYPE_HOST, host, 0), (CU_MEMORYTYPE_DEVICE, null_mut(), device));
        let (from, to) = if is_upload { (on_host, on_device) } else { (on_device, on_host) };
        // The copy is a single row, which needs no pitch.
        let copy = sys::CUDA_MEMCPY3D {
            srcMemoryType: from.0,
            srcHost: from.1,
            srcDevice: from.2,
            dstMemoryType: to.0,
            dstHost: to.1,
            dstDevice: to.2,
            WidthInBytes: bytes,
            Height: 1,
            Depth: 1,
            srcXInBytes: 0,
            srcY: 0,
            srcZ: 0,
            srcLOD: 0,
            srcArray: null_mut(),
            reserved0: null_mut(),
            srcPitch: 0,
            srcHeight: 0,
            dstXInBytes: 0,
            dstY: 0,
            dstZ: 0,
            dstLOD: 0,
            dstArray: null_mut(),
            reserved1: null_mut(),
            dstPitch: 0,
            dstHeight: 0,
        };
        let context = self.gpu.context.handle.0;
        self.append(|after, count| {
            // SAFETY: the driver copies the description at once.
            Ok(unsafe { get!(cuGraphAddMemcpyNode(self.handle, after, count, &copy, context)) }?)
        })
    }
}

impl Drop for GraphRecorder<'_> {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        unsafe { retry!(cuGraphDestroy(self.handle)) }.ok();
    }
}
