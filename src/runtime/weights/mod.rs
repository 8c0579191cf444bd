//! A model's or a trainer's weights, and the one way to replace them: [`Installer::install`].
//!
//! ```text
//! WeightSource --slots--> standby bank --assign program--> swap    RestorePolicy::Swap
//! WeightSource --check--> pause the runs --slots--> live bank      RestorePolicy::InPlace
//! ```

mod bank;
mod initial;
mod install;
mod slots;

pub(super) use bank::{Bank, Banks};
pub(super) use install::Installer;
