//! Shared banks: the processes that follow one location with one model form a *group*, and hold one
//! copy of the weights between them.
//!
//! ```text
//! member (each process's follower)            restorer (two more threads in one of the processes)
//!    ask ------------------------------------>  polls the location, restores into a free bank
//!    <---------- answer, lending the new bank   records the loan
//!    maps it read-only, and swaps it in
//!    give back the old one, once no run reads it -->  it is free when all have given it back
//! ```
//!
//! Only its restorer ever writes a bank, and only when it is on loan to nobody. So no process has to
//! trust that another is alive, or dead: when a restorer falls silent, a member starts a new one, with
//! new banks.
//!
//! | file | job |
//! |---|---|
//! | `name` | what the processes must have in common, as the name of their group |
//! | `socket`, `message` | how they talk |
//! | `seats` | finding the restorer, and replacing it |
//! | `member` | switching to what is offered |
//! | `restorer`, `server` | filling banks, and lending them |

mod member;
mod message;
mod name;
mod restorer;
mod seats;
mod server;
mod socket;

pub(super) use member::{check_shareable, join};

use std::time::Duration;

/// A restorer answers each member at least this often.
const HEARTBEAT: Duration = Duration::from_millis(150);
/// A restorer that owes an answer for this long counts as stopped.
const LONGEST_SILENCE: Duration = Duration::from_millis(750);
