//! CUDA graphs, built node by node and updated in place. Their methods need the context to be current.
//!
//! No stream is ever captured: while one is, a wait for the whole device in any other thread, such
//! as `torch.cuda.synchronize()`, fails or crashes.
#![allow(unsafe_code)]

use super::blas::{Blas, BlasGemm};
use super::driver::{call, get, retry, sys};
use super::gpu::Gpu;
use super::library::Handle;
use super::stream::{Sink, Stream, Transfer};
use crate::error::Result;
use crate::graph::mix;
use std::cell::{Cell, RefCell};
use std::ptr::{self, null_mut};
use std::sync::Arc;
use sys::CUmemorytype::{CU_MEMORYTYPE_DEVICE, CU_MEMORYTYPE_HOST};

/// A graph takes the driver's memory for each launch, so a long loop gets none.
pub(super) const MOST_NODES: usize = 8192;

/// Gives a sink the launches and copies of one run, the same ones each time.
pub(super) type Work<'a> = &'a dyn Fn(&dyn Sink) -> Result<()>;

/// A graph's nodes, in order. They lie apart from it, so that building one takes nothing from the heap.
pub(super) type Nodes = Vec<Handle<sys::CUgraphNode>>;

/// Which kernels and copies a run has, in order. Runs that agree in it can share a graph.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Outline {
    nodes: usize,
    pub(super) hash: u64,
}

impl Outline {
    /// `None` if no graph can hold the work. Only a capture could put cuBLAS's kernels in one.
    pub(super) fn of(gpu: &Gpu, work: Work<'_>) -> Result<Option<Self>> {
        let sink = Outliner { outline: Cell::default(), uses_blas: false.into(), gpu };
        work(&sink)?;
        Ok(Some(sink.outline.get()).filter(|it| it.nodes <= MOST_NODES && !sink.uses_blas.get()))
    }
}

struct Outliner<'a> {
    outline: Cell<Outline>,
    uses_blas: Cell<bool>,
    gpu: &'a Gpu,
}

impl Outliner<'_> {
    fn add(&self, node: u64) {
        self.outline.update(|it| Outline { nodes: it.nodes + 1, hash: mix(it.hash, node) });
    }
}

impl Sink for Outliner<'_> {
    fn gpu(&self) -> &Gpu {
        self.gpu
    }

    unsafe fn kernel(&self, kernel: &sys::CUDA_KERNEL_NODE_PARAMS) -> Result<()> {
        self.add(kernel.func.addr() as u64);
        Ok(())
    }

    unsafe fn transfer(&self, transfer: Transfer) -> Result<()> {
        self.add(transfer.is_upload.into());
        Ok(())
    }

    fn multiply(&self, _: &Blas, _: &BlasGemm, _: u64) -> bool {
        self.uses_blas.set(true);
        true
    }
}

/// An instantiated CUDA graph, which holds the addresses and sizes of one kind of run.
pub(super) struct GraphExec {
    handle: Handle<sys::CUgraphExec>,
    /// An update names the nodes of the graph that was instantiated, so that has to stay.
    graph: Graph,
}

struct Graph {
    handle: Handle<sys::CUgraph>,
    gpu: Arc<Gpu>,
}

impl GraphExec {
    /// Records the work, and runs none of it.
    pub(super) fn build(gpu: &Arc<Gpu>, work: Work<'_>, nodes: &mut Nodes) -> Result<Self> {
        // SAFETY: the context is current.
        let handle = Handle(unsafe { get!(cuGraphCreate(0)) }?);
        let graph = Graph { handle, gpu: Arc::clone(gpu) };
        #[cfg(test)]
        let room = nodes.capacity();
        nodes.clear();
        work(&Recorder {
            graph: &graph,
            nodes: RefCell::new(nodes),
            last_is_kernel: false.into(),
        })?;
        #[cfg(test)]
        assert!(nodes.len() <= room, "a run has more launches than its bound");
        // SAFETY: the graph is alive.
        let handle = Handle(unsafe { get!(cuGraphInstantiateWithFlags(graph.handle.0, 0)) }?);
        Ok(Self { handle, graph })
    }

    /// Gives each node the arguments of other work with the same outline. After a failure the graph
    /// must not be replayed.
    pub(super) fn update(&mut self, work: Work<'_>, nodes: &Nodes) -> Result<()> {
        work(&Updater { exec: self, nodes, done: 0.into() })
    }

    /// The memory that its arguments name must still be there.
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
        let context = &self.graph.gpu.context;
        // SAFETY: the graph is not running, and nothing else has the handle.
        context.clean_up(|_| _ = unsafe { retry!(cuGraphExecDestroy(self.handle.0)) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else has the handle.
        self.gpu.context.clean_up(|_| _ = unsafe { retry!(cuGraphDestroy(self.handle.0)) });
    }
}

/// Builds a chain, in which each node waits for the one before, as on a stream.
struct Recorder<'a> {
    graph: &'a Graph,
    nodes: RefCell<&'a mut Nodes>,
    last_is_kernel: Cell<bool>,
}

/// With this edge a kernel starts once all blocks of the one before have, and does its own waiting.
const EARLY_START: sys::CUgraphEdgeData = sys::CUgraphEdgeData {
    from_port: sys::CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC as u8,
    to_port: 0,
    type_: sys::CUgraphDependencyType::CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC as u8,
    reserved: [0; 5],
};

impl Recorder<'_> {
    fn last(&self) -> Option<sys::CUgraphNode> {
        self.nodes.borrow().last().map(|node| node.0)
    }
}

/// A node's dependencies as the driver takes them: an address and a count.
fn dependencies(node: Option<&sys::CUgraphNode>) -> (*const sys::CUgraphNode, usize) {
    node.map_or((ptr::null(), 0), |node| (node, 1))
}

impl Sink for Recorder<'_> {
    fn gpu(&self) -> &Gpu {
        &self.graph.gpu
    }

    unsafe fn kernel(&self, kernel: &sys::CUDA_KERNEL_NODE_PARAMS) -> Result<()> {
        let starts_early = self.last_is_kernel.replace(true) && self.gpu().functions.starts_early;
        let (graph, last) = (self.graph.handle.0, self.last());
        let (after, count) = dependencies(last.as_ref().filter(|_| !starts_early));
        // SAFETY: the driver copies the kernel's argument at once, as it does for a launch.
        let node = unsafe { get!(cuGraphAddKernelNode_v2(graph, after, count, kernel)) }?;
        if let Some(last) = last.filter(|_| starts_early) {
            // SAFETY: the driver has the function, and every kernel of a run waits for its inputs.
            unsafe { call!(cuGraphAddDependencies_v2(graph, &last, &node, &EARLY_START, 1)) }?;
        }
        self.nodes.borrow_mut().push(Handle(node));
        Ok(())
    }

    unsafe fn transfer(&self, transfer: Transfer) -> Result<()> {
        let (graph, context, last) =
            (self.graph.handle.0, self.gpu().context.handle.0, self.last());
        let ((after, count), copy) = (dependencies(last.as_ref()), described(transfer));
        // SAFETY: the driver copies the description at once.
        let node = unsafe { get!(cuGraphAddMemcpyNode(graph, after, count, &copy, context)) }?;
        self.nodes.borrow_mut().push(Handle(node));
        self.last_is_kernel.set(false);
        Ok(())
    }
}

struct Updater<'a> {
    exec: &'a GraphExec,
    nodes: &'a Nodes,
    done: Cell<usize>,
}

impl Updater<'_> {
    fn next_node(&self) -> sys::CUgraphNode {
        self.nodes[self.done.replace(self.done.get() + 1)].0
    }
}

impl Sink for Updater<'_> {
    fn gpu(&self) -> &Gpu {
        &self.exec.graph.gpu
    }

    unsafe fn kernel(&self, kernel: &sys::CUDA_KERNEL_NODE_PARAMS) -> Result<()> {
        let (exec, node) = (self.exec.handle.0, self.next_node());
        // SAFETY: the node has this function, and the driver copies its argument at once.
        Ok(unsafe { call!(cuGraphExecKernelNodeSetParams_v2(exec, node, kernel)) }?)
    }

    unsafe fn transfer(&self, transfer: Transfer) -> Result<()> {
        let (exec, node, copy) = (self.exec.handle.0, self.next_node(), described(transfer));
        let context = self.gpu().context.handle.0;
        // SAFETY: the node is a copy in this direction, and the driver copies the description at once.
        Ok(unsafe { call!(cuGraphExecMemcpyNodeSetParams(exec, node, &copy, context)) }?)
    }
}

fn described(Transfer { host, device, bytes, is_upload }: Transfer) -> sys::CUDA_MEMCPY3D {
    let (on_host, on_device) =
        ((CU_MEMORYTYPE_HOST, host, 0), (CU_MEMORYTYPE_DEVICE, null_mut(), device));
    let (from, to) = if is_upload { (on_host, on_device) } else { (on_device, on_host) };
    // The copy is a single row, which needs no pitch.
    sys::CUDA_MEMCPY3D {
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
    }
}
