//! Downloading a model from the Hugging Face Hub, into the cache that transformers uses too.

use super::folder::{self, Folder};
use super::progress::ProgressLine;
use crate::checkpoint::pretrained::hub_cache;
use crate::error::{Error, Result, ensure, error, quoted};
use hf_hub::api::RepoInfo;
use hf_hub::api::tokio::{Api, ApiBuilder};
use hf_hub::{Cache, Repo, RepoType};
use hf_hub_client::RequestBuilder;
use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A download that receives nothing for so long fails.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

/// A model may go without each of these, so a copy that lacks one would load, and differ silently.
const OPTIONAL: [&str; 5] = [
    folder::GENERATION_CONFIG,
    folder::TOKENIZER_CONFIG,
    folder::SPECIAL_TOKENS,
    folder::CHAT_TEMPLATE,
    folder::TOKENIZER,
];

/// What `hf download` records of the files that a commit has.
#[derive(serde::Deserialize)]
struct Listing {
    files: BTreeMap<String, serde::de::IgnoredAny>,
}

#[derive(serde::Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

/// A complete copy in the cache is used without asking the Hub, so that a worker starts at once.
pub(super) fn fetch(name: &str) -> Result<Folder> {
    ensure!(
        env::var_os("HF_HOME").is_some() || env::home_dir().is_some(),
        NotFound,
        "{name} is no folder, and the Hub's cache needs a home directory or HF_HOME"
    );
    let cache = Cache::new(hub_cache().unwrap_or_default());
    let cached = cache.model(name.into()).get(folder::CONFIG);
    let cached = cached.and_then(|config| Some(Folder(config.parent()?.into())));
    let Some(cached) = cached.filter(has_weights) else { return ask_hub(&cache, name, "main") };
    let lacking = Vec::from_iter(
        OPTIONAL.into_iter().filter(|file| !cached.has(file) && !is_known_absent(&cached, file)),
    );
    if lacking.is_empty() {
        return Ok(cached);
    }
    // The copy is completed at its own commit, since a later one may have other weights.
    let commit = cached.0.file_name().unwrap_or_default().to_string_lossy();
    ask_hub(&cache, name, &commit).map_err(|cause| {
        let (kind, lacking, path) = (cause.kind(), quoted(lacking), cached.0.display());
        let message = format!(
            "{cause}. Its cached copy lacks {lacking}; if the model has none of them, load {path}"
        );
        Error::new(kind, message)
    })
}

fn ask_hub(cache: &Cache, name: &str, revision: &str) -> Result<Folder> {
    let is_offline = env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()));
    ensure!(
        !is_offline,
        NotFound,
        "{name} is no folder and is not cached in full, and HF_HUB_OFFLINE is set"
    );
    let token = env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
    let api = ApiBuilder::from_env().with_token(token).build().map_err(failure)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| error!(Io, "cannot start a download: {cause}"))?;
    // A thread of its own lets a caller that is async itself wait for this runtime.
    let downloaded = std::thread::scope(|scope| {
        scope.spawn(move || runtime.block_on(download(&api, cache, name, revision))).join()
    });
    let downloaded = downloaded.unwrap_or_else(|_| Err(error!(Io, "the download broke off")));
    downloaded.map_err(|cause| cause.context(format_args!("{name} is no folder, and on the Hub")))
}

fn has_weights(folder: &Folder) -> bool {
    let has_shards =
        |name| shards(folder, name).is_ok_and(|all| all.iter().all(|it| folder.has(it)));
    folder::WEIGHTS.into_iter().find(|name| folder.has(name)).is_some_and(has_shards)
}

/// Where huggingface_hub keeps records of one kind about a snapshot's commit.
fn records(snapshot: &Folder, kind: &str) -> Option<PathBuf> {
    Some(snapshot.0.parent()?.with_file_name(kind).join(snapshot.0.file_name()?))
}

fn absence_marker(snapshot: &Folder, file: &str) -> Option<PathBuf> {
    Some(records(snapshot, ".no_exist")?.join(file))
}

fn is_known_absent(snapshot: &Folder, file: &str) -> bool {
    let listing = || -> Option<Listing> {
        let json = fs::read(records(snapshot, "trees")?.with_extension("json")).ok()?;
        serde_json::from_slice(&json).ok()
    };
    absence_marker(snapshot, file).is_some_and(|marker| marker.exists())
        || listing().is_some_and(|listing| !listing.files.contains_key(file))
}

/// The files that an index names. Any other file of weights has none.
fn shards(folder: &Folder, weights: &str) -> Result<BTreeSet<String>> {
    let index: Option<ShardIndex> =
        if weights.ends_with(".json") { folder.json(weights)? } else { None };
    Ok(index.into_iter().flat_map(|index| index.weight_map.into_values()).collect())
}

async fn download(api: &Api, cache: &Cache, name: &str, revision: &str) -> Result<Folder> {
    use folder::CONFIG;
    let at = |revision: &str| {
        api.repo(Repo::with_revision(name.into(), RepoType::Model, revision.into()))
    };
    let answer = send(at(revision).info_request()).await?;
    let RepoInfo { siblings, sha: commit } = in_time(answer.json()).await?;
    let is_commit = !commit.is_empty() && commit.chars().all(|c| c.is_ascii_hexdigit());
    ensure!(is_commit, Io, "`{commit}` is no commit");
    let exists = |name: &&str| siblings.iter().any(|file| file.rfilename == *name);
    ensure!(exists(&CONFIG), NotFound, "it has no {CONFIG}");

    let cached = cache.model(name.into());
    let folder = Folder(cached.pointer_path(&commit));
    // The lock lets the workers of one machine share a download.
    let lock = [&folder.0, &cached.blob_path("")].into_iter().try_for_each(fs::create_dir_all);
    let lock = lock.and_then(|()| File::open(&folder.0));
    let lock = lock.map_err(|cause| Error::io("create", &folder.0, &cause))?;
    lock.lock().ok();
    let repository = at(&commit);
    let get = async |file: &str| {
        if folder.has(file) {
            return Ok(());
        }
        let (blob, link) = (format!("{commit}-{file}"), folder.0.join(file));
        save(api.client().get(repository.url(file)), &cached.blob_path(&blob), file).await?;
        // A link may be left whose blob has gone.
        fs::remove_file(&link).ok();
        symlink(Path::new("../../blobs").join(blob), &link)
            .map_err(|cause| Error::io("create", &link, &cause))
    };

    get(CONFIG).await?;
    super::config::Config::read(&folder)?;
    let absent = OPTIONAL.into_iter().filter(|file| !exists(file));
    for marker in absent.filter_map(|file| absence_marker(&folder, file)) {
        // In a cache that is read-only, the next start only has to ask again.
        fs::create_dir_all(marker.with_file_name("")).and_then(|()| File::create(marker)).ok();
    }
    let weights = folder::WEIGHTS.into_iter().find(exists);
    for file in OPTIONAL.into_iter().filter(exists).chain(weights) {
        get(file).await?;
    }
    for shard in weights.map(|name| shards(&folder, name)).transpose()?.unwrap_or_default() {
        ensure!(!shard.contains('/') && exists(&&*shard), NotFound, "it lacks the shard `{shard}`");
        get(&shard).await?;
    }
    if revision != commit {
        let written = cached.create_ref(&commit);
        written.map_err(|cause| Error::io("write into", cache.path(), &cause))?;
    }
    Ok(folder)
}

/// hf-hub's own download needs headers that caching proxies drop, and does not keep to one commit.
async fn save(request: RequestBuilder, blob: &Path, name: &str) -> Result<()> {
    let (mut answer, partial) = (send(request).await?, blob.with_extension("incomplete"));
    let unwritten = |cause| Error::io("write", &partial, &cause);
    let mut file = File::create(&partial).map_err(unwritten)?;
    let (mut progress, mut bytes) = (ProgressLine::new(), 0);
    let copied = async {
        while let Some(chunk) = in_time(answer.chunk()).await? {
            file.write_all(&chunk).map_err(unwritten)?;
            bytes += chunk.len();
            progress.update(format_args!("downloading {name}"), bytes >> 20, "MiB");
        }
        file.sync_all().and_then(|()| fs::rename(&partial, blob)).map_err(unwritten)
    };
    let copied = copied.await;
    progress.clear();
    copied.inspect_err(|_| drop(fs::remove_file(&partial)))
}

async fn send(request: RequestBuilder) -> Result<hf_hub_client::Response> {
    let answer = in_time(request.send()).await?;
    match answer.status().as_u16() {
        200 => Ok(answer),
        status @ (401 | 403 | 404) => Err(error!(
            NotFound,
            "it does not exist, or needs access and HF_TOKEN (HTTP status {status})"
        )),
        status => Err(error!(Io, "it cannot be downloaded (HTTP status {status})")),
    }
}

async fn in_time<T>(step: impl Future<Output = hf_hub_client::Result<T>>) -> Result<T> {
    tokio::time::timeout(LONGEST_SILENCE, step).await.map_err(failure)?.map_err(failure)
}

/// The innermost cause is the one that tells what to mend, such as a name that does not resolve.
fn failure(outer: impl std::error::Error) -> Error {
    let causes = std::iter::successors(Some(&outer as &dyn std::error::Error), |it| it.source());
    error!(Io, "it cannot be downloaded: {}", causes.last().unwrap_or(&outer))
}
