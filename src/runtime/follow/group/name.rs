//! The name of a group: a digest of all that decides which bytes a restore puts in a bank.
//!
//! Processes that differ in any of it never find each other, and each form a group of their own.

use crate::checkpoint::store;
use crate::compile::Compiled;
use crate::error::Result;
use crate::runtime::Model;
use crate::runtime::engine::Engine;
use crate::runtime::follow::poller::PollSettings;
use crate::tensor::{DType, Tensor};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// It must rise with any change to the messages or to a bank's layout that comes between releases.
const PROTOCOL: u32 = 3;

pub(super) fn of_group(model: &Model, settings: &PollSettings, feeds: &[bool]) -> Result<String> {
    let PollSettings { location, binding, obeys_hold, .. } = settings;
    let (mut digest, engine) = (DefaultHasher::new(), &model.0.engine);
    (env!("CARGO_PKG_VERSION"), PROTOCOL, engine.backend.sharing_identity()?).hash(&mut digest);
    (format!("{binding:?}"), obeys_hold).hash(&mut digest);
    hash_location(location, &mut digest);
    hash_layout(engine, &mut digest)?;
    model.each_kept_value(feeds, |value| value.bytes().hash(&mut digest))?;
    Ok(format!("steadygraph-{}-{:016x}", rustix::process::geteuid().as_raw(), digest.finish()))
}

/// Containers may have their sockets in common, and yet see different files under one path.
fn hash_location(location: &Path, digest: &mut DefaultHasher) {
    location.hash(digest);
    if store::is_remote(location) {
        let is_store = |name: &str| {
            name.starts_with("AWS_") && !name.contains("SECRET") && !name.contains("TOKEN")
        };
        let settings = std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_store));
        BTreeMap::from_iter(settings).hash(digest);
    } else {
        let identity = |path: &str| std::fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
        ["/proc/self/ns/mnt", "/"].map(identity).hash(digest);
    }
}

fn hash_layout(engine: &Engine, digest: &mut DefaultHasher) -> Result<()> {
    let Compiled { weights, assign, bank_bytes, constant_bytes, .. } = &engine.compiled;
    (bank_bytes, format!("{weights:?} {:?}", engine.graph.variables)).hash(digest);
    let naming = &engine.graph.naming;
    let sets =
        [&naming.frozen, &naming.may_be_infinite, &naming.constants].map(BTreeSet::from_iter);
    (BTreeMap::from_iter(&naming.ties), &naming.unused, &naming.prefixes, sets).hash(digest);
    // The restorer proves an ONNX file against its own graph, for all members.
    naming.onnx_identity.hash(digest);
    if assign.kernels.is_empty() {
        return Ok(());
    }
    format!("{:?} {:?} {:?}", assign.kernels, assign.spaces, engine.assign_layout).hash(digest);
    let read = |to: &mut [u8]| engine.backend.read(&engine.constants, 0, to);
    Tensor::filled(DType::U8, &[*constant_bytes], read)?.bytes().hash(digest);
    Ok(())
}
