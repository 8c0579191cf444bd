//! A model's or a trainer's weights, and the one way to replace them: [`Installer::install`].
//!
//! ```text
//! WeightSource --slots--> standby bank --assign program--> swap    RestorePolicy::Swap
//! WeightSource --check--> pause the runs --slots--> live bank      RestorePolicy::InPlace
//! ```
//!
//! A delta goes the same ways. Where a bank's [`Lineage`] allows, only its changes are written.

mod bank;
mod initial;
mod install;
mod lineage;
mod slots;

pub(super) use bank::{Bank, Banks, Borrowed};
pub(super) use install::Installer;
pub(super) use lineage::Lineage;
