//! An open GPU. All models on it share one, and the last of them closes it.
#![forbid(unsafe_code)]

use super::context::Context;
use super::functions::Functions;
use super::memory::{MemoryPolicy, MemoryPool};
use crate::device::Device;
use crate::error::{Result, ensure};
use crate::sync::lock;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, Weak};

/// The compute capability that the PTX needs, which is a GTX 1080's.
const OLDEST_CAPABILITY: (u32, u32) = (6, 1);

/// The open GPUs. A memory policy stays when its GPU is closed.
static REGISTRY: Mutex<BTreeMap<u32, (MemoryPolicy, Weak<Gpu>)>> = Mutex::new(BTreeMap::new());

/// The fields drop in this order, with the context last.
pub(super) struct Gpu {
    pub(super) pool: MemoryPool,
    pub(super) functions: Functions,
    pub(super) capability: (u32, u32),
    pub(super) context: Arc<Context>,
}

impl Gpu {
    pub(super) fn open(index: u32) -> Result<Arc<Self>> {
        // Another thread may have held the lock below when the process was forked.
        super::driver::check_not_forked()?;
        let mut registry = lock(&REGISTRY);
        let (policy, open) = registry.entry(index).or_default();
        if let Some(gpu) = open.upgrade() {
            return Ok(gpu);
        }
        let gpu = Arc::new(Self::new(index, *policy)?);
        *open = Arc::downgrade(&gpu);
        Ok(gpu)
    }

    fn new(index: u32, policy: MemoryPolicy) -> Result<Self> {
        let context = Arc::new(Context::open(index)?);
        let capability @ (major, minor) = context.card.compute_capability()?;
        ensure!(
            capability >= OLDEST_CAPABILITY,
            Device,
            "cuda:{index} has compute capability {major}.{minor}, and the kernels need 6.1 or more"
        );
        let starts_early = capability >= (9, 0) && super::driver::has_programmatic_edges()?;
        Ok(Self {
            functions: Functions::new(&context, starts_early),
            pool: MemoryPool::new(&context, policy)?,
            capability,
            context,
        })
    }

    pub(super) fn device(&self) -> Device {
        Device::Cuda(self.context.card.index)
    }

    pub(super) fn if_open(index: u32) -> Option<Arc<Self>> {
        lock(&REGISTRY).get(&index)?.1.upgrade()
    }

    pub(super) fn set_policy(index: u32, wanted: MemoryPolicy) -> Result<()> {
        let mut registry = lock(&REGISTRY);
        let (policy, open) = registry.entry(index).or_default();
        ensure!(
            *policy == wanted || open.strong_count() == 0,
            Busy,
            "cuda:{index} is in use; set its memory policy before its first model is made"
        );
        *policy = wanted;
        Ok(())
    }
}
