//! The runtime's errors as the package's exceptions.

use pyo3::prelude::*;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};
use steadygraph::{Error, ErrorKind};

pub type Outcome<T> = Result<T, Failure>;

pub enum Failure {
    Refusal(ErrorKind, String),
    Raised(Box<PyErr>),
}

#[cold]
pub fn refusal(kind: ErrorKind, message: impl Display) -> Failure {
    Failure::Refusal(kind, message.to_string())
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        refusal(error.kind(), error)
    }
}

impl From<PyErr> for Failure {
    fn from(error: PyErr) -> Self {
        Self::Raised(Box::new(error))
    }
}

impl From<Failure> for PyErr {
    fn from(failure: Failure) -> Self {
        crate::daemon::protect();
        match failure {
            Failure::Raised(error) => *error,
            Failure::Refusal(kind, message) => Python::attach(|py| {
                let errors = py.import("steadygraph._errors");
                let arguments = (format!("{kind:?}"), message);
                let made = errors.and_then(|errors| errors.call_method1("of_kind", arguments));
                made.map_or_else(|error| error, PyErr::from_value)
            }),
        }
    }
}

/// For a lock that is never held while the GIL is released, and so is never waited for.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For an object of one thread at a time. Waiting with the GIL would deadlock with its holder.
pub fn claim<'a, T>(mutex: &'a Mutex<T>, what: &str) -> Outcome<MutexGuard<'a, T>> {
    match mutex.try_lock() {
        Ok(guard) => Ok(guard),
        Err(TryLockError::Poisoned(guard)) => Ok(guard.into_inner()),
        Err(TryLockError::WouldBlock) => Err(refusal(
            ErrorKind::Busy,
            format_args!("another thread is using this {what}; it serves one at a time"),
        )),
    }
}
