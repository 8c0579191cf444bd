//! The settings of a follower.

use crate::checkpoint::Binding;
use crate::runtime::RestoreReport;
use std::fmt;
use std::time::Duration;

pub(super) type OnRestore = Box<dyn FnMut(&RestoreReport) + Send>;

/// Settings for [`Model::follow_with_options`](crate::Model::follow_with_options).
///
/// ```
/// use std::time::Duration;
/// use steadygraph::FollowOptions;
///
/// let options = FollowOptions::new()
///     .wait(Duration::from_secs(30))
///     .on_restore(|report| println!("now on version {}", report.version()));
/// ```
#[derive(Default)]
#[must_use]
pub struct FollowOptions {
    pub(super) binding: Binding,
    pub(super) wait: Option<Duration>,
    pub(super) on_restore: Option<OnRestore>,
    pub(super) is_shared: bool,
    /// A job's workers go on with its training, which no hold affects.
    pub(crate) ignores_hold: bool,
}

impl FollowOptions {
    /// The defaults: names must match exactly, nothing is waited for, and there is no callback.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets rules that rename the checkpoint's tensors, or that restore only a part of the weights.
    pub fn binding(self, binding: &Binding) -> Self {
        Self { binding: binding.clone(), ..self }
    }

    /// Waits this long for the first checkpoint. If none has been restored by then, following fails
    /// with the reason, so a worker never acts on untrained weights. An earlier follower is then left
    /// as it is.
    pub fn wait(self, timeout: Duration) -> Self {
        Self { wait: Some(timeout), ..self }
    }

    /// Holds the weights once for all of this user's processes that follow the location so, with the
    /// same model and binding. One of them restores, and the others map its banks and only switch.
    /// They find each other by themselves, and any of them may be killed or stopped at any time.
    ///
    /// It needs Linux. While the follower is open, the variables that it does not feed cannot be
    /// restored in any other way, since the other processes have them too.
    pub fn shared(self, is_shared: bool) -> Self {
        Self { is_shared, ..self }
    }

    /// Calls this after each restore, on the follower's thread, and looks for no further checkpoint
    /// until it returns. For one that is there at the start, it is called on the caller's thread.
    pub fn on_restore(self, callback: impl FnMut(&RestoreReport) + Send + 'static) -> Self {
        Self { on_restore: Some(Box::new(callback)), ..self }
    }
}

impl fmt::Debug for FollowOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("FollowOptions");
        fields.field("binding", &self.binding).field("wait", &self.wait);
        fields.field("shared", &self.is_shared).finish_non_exhaustive()
    }
}
