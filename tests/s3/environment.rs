//! The process's variables, which the tests share and so take turns with.

use std::ffi::{OsStr, OsString};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Dropping it puts the variables back as they were.
pub(crate) struct Environment {
    before: Vec<(OsString, OsString)>,
    _turn: MutexGuard<'static, ()>,
}

#[expect(unsafe_code)]
impl Environment {
    pub(crate) fn lock() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        Self { before: std::env::vars_os().collect(), _turn }
    }

    pub(crate) fn set(&self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) {
        // SAFETY: The other tests wait for their turn, and no host name is looked up, so nothing
        // reads a variable without the standard library's lock.
        unsafe { std::env::set_var(name, value) }
    }

    pub(crate) fn remove_if(&self, is_unwanted: impl Fn(&OsStr) -> bool) {
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_unwanted(name)) {
            // SAFETY: As in `set`.
            unsafe { std::env::remove_var(name) }
        }
    }
}

impl Drop for Environment {
    fn drop(&mut self) {
        self.remove_if(|name| self.before.iter().all(|(known, _)| known != name));
        self.before.iter().for_each(|(name, value)| self.set(name, value));
    }
}
