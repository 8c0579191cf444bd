//! The `steadygraph` command.

use steadygraph::memory::CountingAllocator;

/// `soak` reads it.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

fn main() -> std::process::ExitCode {
    steadygraph::cli::main()
}
