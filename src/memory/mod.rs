//! Where the memory is, and how much there may be.
//!
//! Weights, arenas and staging buffers do not come from the heap. Each is a range of reserved
//! addresses whose pages are committed on demand and given back on trim, and each is a [`Block`] in
//! a ledger, with its owner's source line.
//!
//! | to | use |
//! |---|---|
//! | know beforehand | [`Estimate`](crate::Estimate) |
//! | set a limit | [`set_limit`] |
//! | see who holds what, or what one step added | [`Snapshot`], [`Model::memory`](crate::Model::memory) |
//! | be told of growth | [`on_threshold`] |
//! | test for a leak | [`assert_no_growth`] |

mod alarm;
pub(crate) mod allowance;
mod budget;
mod counting;
pub(crate) mod exhaustion;
mod growth;
pub(crate) mod host;
mod ledger;
mod loans;
mod mapped_sides;
mod paged_cache;
mod process;
mod region;
mod rlimit;
#[cfg(target_os = "linux")]
mod shared_pages;
mod snapshot;
mod swap;
mod units;
pub(crate) mod watch_counters;

pub use alarm::{Alarm, on_threshold};
pub use budget::{available, set_limit};
pub use counting::{CountingAllocator, HeapUsage};
pub use growth::assert_no_growth;
pub use ledger::{Block, GpuUsage, Holder, Purpose, Usage};
pub use process::ProcessUsage;
pub use snapshot::{Change, Difference, Snapshot};

pub(crate) use budget::check_room;
pub(crate) use host::{HostPages, host_bytes, page_bytes, return_free_heap};
pub(crate) use ledger::Owner;
pub(crate) use ledger::SCRIPT_LINE;
pub(crate) use loans::{BankId, Borrower, Loans, Standby};
pub(crate) use mapped_sides::MappedSides;
pub(crate) use paged_cache::{Page, PagedCache};
pub(crate) use process::rss_bytes_of;
pub(crate) use region::Span;
pub(crate) use region::{PageSource, Region};
pub(crate) use rlimit::has_room_for_stack;
pub(crate) use swap::{OWN_SIDES, SIDES, SwapCell, SwapReader};
pub(crate) use units::human_bytes;
#[doc(hidden)]
pub use units::parse_size;

/// Every buffer starts at a multiple of this and is padded to one: a cache line, and the widest
/// vector.
pub(crate) const ALIGNMENT: usize = 64;
