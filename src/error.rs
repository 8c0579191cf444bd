//! The one error type of the crate.

use std::fmt;
use std::io;
use std::path::Path;

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a form that programs can match on. Messages may change; kinds do not.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or option makes no sense.
    InvalidArgument,
    /// A graph or a model file breaks a rule of shapes, types or names.
    InvalidGraph,
    /// A run's inputs have the wrong count, type or shape, or hold an index that is out of range.
    InvalidInput,
    /// Something valid that this release does not do.
    Unsupported,
    /// A checkpoint ends early or changed while it was read. Its writer may still be at work.
    Incomplete,
    /// A checkpoint is malformed or fails its checksums.
    Corrupt,
    /// A checkpoint's names, shapes or types are not the model's.
    Mismatch,
    /// A weight is NaN or infinite.
    NonFinite,
    /// The model was exported in a way that would leave weights stale after a restore.
    NotRestorable,
    /// Someone else holds what is needed: a pinned weight version, or a publisher's folder.
    Busy,
    /// The memory cannot be had.
    OutOfMemory,
    /// A GPU or its driver is missing, or has failed.
    Device,
    /// A file or folder does not exist.
    NotFound,
    /// Any other failure of the operating system.
    Io,
}

/// A refusal or failure. The message names what is at fault and, where there is one, the cure.
#[derive(Clone)]
pub struct Error(Box<(ErrorKind, String)>);

impl Error {
    /// Makes an error in code that steadygraph calls, such as an environment or a source of samples.
    ///
    /// ```
    /// use steadygraph::{Error, ErrorKind};
    ///
    /// let error = Error::new(ErrorKind::Io, "the simulator has gone");
    /// assert_eq!((error.kind(), error.to_string()), (ErrorKind::Io, "the simulator has gone".into()));
    /// ```
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new((kind, message.into())))
    }

    #[cold]
    pub(crate) fn io(action: &str, path: &Path, error: &io::Error) -> Self {
        // An error of ours may have had to pass through `Read` or `Write`.
        if let Some(ours) = error.get_ref().and_then(|inner| inner.downcast_ref::<Self>()) {
            return ours.clone();
        }
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            _ => ErrorKind::Io,
        };
        Self::new(kind, format!("cannot {action} {}: {error}", path.display()))
    }

    /// Puts `subject` in front of the message.
    #[cold]
    pub(crate) fn context(self, subject: impl fmt::Display) -> Self {
        Self::new(self.kind(), format!("{subject}: {self}"))
    }

    /// Whether a local file's permissions were the cause.
    pub(crate) fn is_denied(&self) -> bool {
        self.0.1.ends_with(&io::Error::from_raw_os_error(libc::EACCES).to_string())
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] from a kind and a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`Error`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $kind:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($kind, $($message)+));
        }
    };
}

pub(crate) use {ensure, error};

/// Quotes names for a message, cutting a long list short.
pub(crate) fn quoted<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    const SHOWN: usize = 12;
    let mut names = names.into_iter();
    let shown = names.by_ref().take(SHOWN);
    let shown: Vec<String> = shown.map(|name| format!("`{}`", name.as_ref())).collect();
    match names.count() {
        0 if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
