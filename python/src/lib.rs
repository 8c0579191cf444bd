//! `steadygraph._native`. A run stays in here from its inputs to its outputs. All that is not hot,
//! such as options, records and exceptions, is left to the Python beside it.

mod agents;
mod arrays;
mod borrowed;
mod callback;
mod caller;
mod cuda;
mod daemon;
mod dlpack;
mod exit;
mod failure;
mod follower;
mod fork;
mod gpu_array;
mod graph;
mod language_model;
mod model;
mod process;
mod publisher;
mod records;
mod run;
mod session;
mod trainer;

use steadygraph::memory::CountingAllocator;

/// `soak` and the memory snapshots read it.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use crate::{
        agents::{Agent, EventFile, serve_agent},
        callback::before_exit,
        cuda::{LocalCaptureMode, wait_for_stream},
        exit::finish_on_success,
        follower::Follower,
        fork::{after_fork_in_child, after_fork_in_parent, before_fork, prepare_for_forks},
        gpu_array::GpuArray,
        graph::{Estimate, Graph, Options},
        language_model::LanguageModel,
        model::Core,
        process::{Snapshot, available, cpu, gpus, parse_size, set_limit},
        publisher::{Publisher, finish_closed, hold, release},
        session::{Runner, Session},
        trainer::Trainer,
    };

    #[cfg(feature = "command")]
    #[pymodule_export]
    use crate::process::command;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::callback::start_logging();
        Ok(())
    }
}
