//! Downloading a model from the Hugging Face Hub, into the cache that transformers uses too.

use super::folder::{self, Folder};
use super::progress::ProgressLine;
use crate::error::{Error, Result, ensure, error};
use hf_hub::api::RepoInfo;
use hf_hub::api::tokio::{Api, ApiBuilder};
use hf_hub::{Cache, Repo, RepoType};
use hf_hub_client::RequestBuilder;
use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::Duration;

/// A download that receives nothing for so long fails.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

#[derive(serde::Deserialize)]
struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

pub(super) fn is_model_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

/// A complete copy in the cache is used without asking the Hub, so that a worker starts at once.
pub(super) fn fetch(name: &str) -> Result<Folder> {
    ensure!(
        env::var_os("HF_HOME").is_some() || env::home_dir().is_some(),
        NotFound,
        "{name} is no folder, and the Hub's cache needs a home directory or HF_HOME"
    );
    let cache =
        env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
    let cached = cache.model(name.into()).get(folder::CONFIG);
    let cached = cached.and_then(|config| Some(Folder(config.parent()?.into())));
    let is_offline = env::var("HF_HUB_OFFLINE")
        .is_ok_and(|value| ["1", "ON", "YES", "TRUE"].contains(&&*value.to_uppercase()));
    if let Some(folder) = cached.filter(|folder| is_offline || is_complete(folder)) {
        return Ok(folder);
    }
    ensure!(
        !is_offline,
        NotFound,
        "{name} is no folder and is not cached, and HF_HUB_OFFLINE is set"
    );
    let token = env::var("HF_TOKEN").ok().or_else(|| Cache::from_env().token());
    let api = ApiBuilder::from_env().with_token(token).build().map_err(failure)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime = runtime.map_err(|cause| error!(Io, "cannot start a download: {cause}"))?;
    // A thread of its own lets a caller that is async itself wait for this runtime.
    let downloaded = std::thread::scope(|scope| {
        scope.spawn(move || runtime.block_on(download(&api, &cache, name))).join()
    });
    let downloaded = downloaded.unwrap_or_else(|_| Err(error!(Io, "the download broke off")));
    downloaded.map_err(|cause| cause.context(format_args!("{name} is no folder, and on the Hub")))
}

fn is_complete(folder: &Folder) -> bool {
    let has_shards =
        |name| shards(folder, name).is_ok_and(|all| all.iter().all(|it| folder.has(it)));
    folder.has(folder::TOKENIZER)
        && folder::WEIGHTS.into_iter().find(|name| folder.has(name)).is_some_and(has_shards)
}

/// The files that an index names. Any other file of weights has none.
fn shards(folder: &Folder, weights: &str) -> Result<BTreeSet<String>> {
    let index: Option<ShardIndex> =
        if weights.ends_with(".json") { folder.json(weights)? } else { None };
    Ok(index.into_iter().flat_map(|index| index.weight_map.into_values()).collect())
}

async fn download(api: &Api, cache: &Cache, name: &str) -> Result<Folder> {
    use folder::{
        CHAT_TEMPLATE, CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG,
    };
    let answer = send(api.model(name.into()).info_request()).await?;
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
    let repository = api.repo(Repo::with_revision(name.into(), RepoType::Model, commit.clone()));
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
    let small = [GENERATION_CONFIG, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE, TOKENIZER];
    let weights = folder::WEIGHTS.into_iter().find(exists);
    // The weights come last, so that a download that broke off does not look complete.
    for file in small.into_iter().filter(exists).chain(weights) {
        get(file).await?;
    }
    for shard in weights.map(|name| shards(&folder, name)).transpose()?.unwrap_or_default() {
        ensure!(!shard.contains('/') && exists(&&*shard), NotFound, "it lacks the shard `{shard}`");
        get(&shard).await?;
    }
    cached.create_ref(&commit).map_err(|cause| Error::io("write into", cache.path(), &cause))?;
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
