//! Keeping a candle model on the newest checkpoint.

use super::variables::{Checked, VarLoader};
use crate::checkpoint::{Binding, FilesRead, FoundFile, Variables};
use crate::error::Result;
use crate::runtime::{FollowOptions, FollowStatus, FollowUpdate, Follower, RestoreReport, Version};
use crate::runtime::{FollowTarget, Followers, RestoreTarget, ServedWeights};
use crate::runtime::{StartReason, StartingFollower};
use crate::sync::lock;
use candle_nn::VarMap;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// Reads and checks a location's newest checkpoint in the background, for the variables of a
/// `VarMap`.
///
/// candle's variables are set one by one, so a forward pass that ran meanwhile would mix two
/// versions. They therefore change only in [`update`](Self::update), which belongs between passes.
#[must_use = "following stops when the follower is dropped"]
pub struct VarFollower {
    follower: Follower,
    /// The newest checkpoint that has been read and not yet set.
    waiting: Arc<Mutex<Option<Checked>>>,
    version: Version,
}

struct BackgroundLoader {
    loader: Mutex<VarLoader>,
    variables: Arc<Variables>,
    served: Mutex<ServedWeights>,
    followers: Followers,
    waiting: Arc<Mutex<Option<Checked>>>,
}

/// Follows a location as [`Model::follow_with`](crate::Model::follow_with) does, for the variables
/// that the map has now. If there is a checkpoint already, they are set from it at once.
pub fn follow(vars: &VarMap, location: impl AsRef<Path>, binding: &Binding) -> Result<VarFollower> {
    let (loader, (waiting, served, followers)) = (VarLoader::new(vars)?, Default::default());
    let variables = Arc::clone(&loader.variables);
    let target = BackgroundLoader {
        loader: Mutex::new(loader),
        variables,
        served,
        followers,
        waiting: Arc::clone(&waiting),
    };
    let options = FollowOptions::new().binding(binding);
    let follower = StartingFollower::new(
        Arc::new(target),
        location.as_ref(),
        options,
        None,
        StartReason::New,
    )?
    .spawn_and_wait()?;
    let mut follower = VarFollower { follower, waiting, version: Version::default() };
    follower.update().map(|_| follower)
}

impl VarFollower {
    /// Sets the variables if a newer checkpoint has been read. It does not wait for the store.
    pub fn update(&mut self) -> Result<Option<RestoreReport>> {
        let checked = lock(&self.waiting).take();
        let report = checked.map(Checked::set).transpose()?;
        self.version = report.as_ref().map_or(self.version, RestoreReport::version);
        Ok(report)
    }

    /// Waits until there is a newer checkpoint and sets the variables from it, or until the
    /// publisher has finished, or the time is up.
    pub fn wait_update(&mut self, timeout: Duration) -> Result<FollowUpdate> {
        let answer = self.follower.wait_newer(self.version, timeout);
        Ok(self.update()?.map_or(answer, |report| FollowUpdate::Newer(report.version())))
    }

    /// The version that the variables have.
    pub fn version(&self) -> Version {
        self.version
    }

    /// How the reading is doing. Its version is the one that [`update`](Self::update) would set.
    pub fn status(&self) -> FollowStatus {
        self.follower.status()
    }
}

impl FollowTarget for BackgroundLoader {
    fn followers(&self) -> &Followers {
        &self.followers
    }
}

impl RestoreTarget for BackgroundLoader {
    fn variables(&self) -> &Variables {
        &self.variables
    }

    fn served(&self) -> ServedWeights {
        *lock(&self.served)
    }

    fn restore(
        &self,
        found: FoundFile<'_>,
        binding: &Binding,
    ) -> Result<(RestoreReport, FilesRead)> {
        let started = Instant::now();
        let (checked, files_read) = lock(&self.loader).read(found, binding)?;
        let (report, restore_time) = (checked.report.clone(), Some(started.elapsed()));
        *lock(&self.waiting) = Some(checked);
        *lock(&self.served) = ServedWeights {
            version: report.version(),
            written: files_read.written(),
            restore_time,
        };
        Ok((report, files_read))
    }
}

impl fmt::Debug for VarFollower {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("VarFollower").field(&self.version).field(&self.status()).finish()
    }
}
