//! What a run gives.

use super::Version;
use super::workspace::Workspace;
use crate::error::{Result, error, quoted};
use crate::graph::TensorInfo;
use crate::tensor::{Elements, TensorView};
use std::fmt;

/// The results of a run, borrowed from its session. They do not hold up restores.
#[derive(Clone, Copy)]
pub struct Outputs<'a> {
    pub(super) workspace: &'a Workspace,
    pub(super) version: Version,
    pub(super) state_version: Version,
}

impl<'a> Outputs<'a> {
    /// The one version of the weights that all outputs came from.
    pub fn version(&self) -> Version {
        self.version
    }

    /// The oldest version that the session's state rests on. State that is kept across a restore
    /// was made by older weights than [`version`](Self::version) says. With no state, it is that one.
    pub fn state_version(&self) -> Version {
        self.state_version
    }

    /// The output at this position of the entry.
    #[inline]
    pub fn get(&self, position: usize) -> Result<TensorView<'a>> {
        match self.workspace.output_shapes.len() {
            count if position < count => Ok(self.workspace.output(position)),
            count => Err(error!(InvalidArgument, "there is no output {position} among {count}")),
        }
    }

    /// The output of this name.
    pub fn named(&self, name: &str) -> Result<TensorView<'a>> {
        let names = self.workspace.entry().outputs().iter().map(TensorInfo::name);
        match names.clone().position(|other| other == name) {
            Some(position) => Ok(self.workspace.output(position)),
            None => Err(error!(InvalidArgument, "no output `{name}` among {}", quoted(names))),
        }
    }

    /// Each output with its name, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&'a str, TensorView<'a>)> + use<'a> {
        let (workspace, infos) = (self.workspace, self.workspace.entry().outputs());
        infos
            .iter()
            .enumerate()
            .map(move |(position, info)| (info.name(), workspace.output(position)))
    }

    /// An output's shape, and its bytes if they are on the host. Unlike a view, this copies nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn host_parts(&self, position: usize) -> Option<(&'a [usize], &'a [u8])> {
        let shape = self.workspace.output_shapes.get(position)?;
        match self.workspace.output_elements(position) {
            Elements::Host(bytes) => Some((shape, bytes)),
            Elements::Gpu { .. } => None,
        }
    }
}

impl fmt::Debug for Outputs<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()?;
        write!(f, " of version {}", self.version)
    }
}
