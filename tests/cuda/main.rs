//! The CUDA back end, as its users see it. `scripts/test cuda` runs this on the stand-in driver.
//!
//! On a real GPU, run the binary from the repository's root with `--include-ignored any_driver::`,
//! and with the path of the command line in `STEADYGRAPH_BINARY`.
#![cfg(all(target_os = "linux", feature = "cli"))]

#[path = "../common/mod.rs"]
mod common;
mod controls;
#[path = "../common/deltas.rs"]
mod deltas;
mod embedder;
#[path = "../common/failing_reads.rs"]
mod failing_reads;
mod harness;
#[path = "../common/language.rs"]
mod language;
mod networks;

#[global_allocator]
static ALLOCATOR: steadygraph::memory::CountingAllocator =
    steadygraph::memory::CountingAllocator::SYSTEM;

/// These need one GPU, real or not.
#[path = "."]
mod any_driver {
    mod commands;
    mod fleet;
    mod generation;
    mod limits;
    mod memory;
    mod models;
    mod narrow;
    mod precision;
    mod processes;
    mod resident;
    mod state;
    mod training;
}

/// These need the stand-in's counters, failures or four devices.
#[path = "."]
mod standin {
    mod blas;
    mod counters;
    mod devices;
    mod failures;
    mod fleet_counters;
    mod generations;
    mod graphs;
    mod lifetime;
    mod restores;
    mod settings;
}
