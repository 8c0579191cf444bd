//! The `steadygraph` command.

use steadygraph::memory::CountingAllocator;

/// `soak` reads the heap's size from it.
#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator::SYSTEM;

fn main() -> std::process::ExitCode {
    steadygraph::cli::main()
}
