//! Fetches the files of one commit from the Hugging Face Hub, through the cache that Python's client uses too.

mod cache;
mod checksum;
mod client;
mod download;
mod error;
mod name;
mod settings;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use cache::RepositoryCache;
use checksum::matches_etag;
use client::{Client, Revision};
use download::Download;
use error::{HubError, retrying};
pub use name::HubName;
use name::is_inner_path;
use settings::Settings;

/// A cached file up to this size is hashed at every startup. For a larger file, only the length is checked.
const REHASHED_BYTES: u64 = 64 << 20;
/// A model loads without these files, but then gives different results. Python's client may have fetched only part of a
/// commit, so when we are offline, one of these counts as absent only if the cache has marked it absent.
const SETTINGS_FILES: [&str; 2] = ["generation_config.json", "tokenizer_config.json"];

pub struct Repository {
    cache: RepositoryCache,
    revision: String,
    commit: String,
    access: Access,
}

enum Access {
    /// `files` is the commit's listing, if the Hub gave one.
    Online { client: Box<Client>, files: Option<BTreeSet<String>> },
    /// Only the cache is used. The string says why.
    Offline(String),
}

impl Repository {
    /// Picks the commit to serve: the one that the revision points to on the Hub, or the cached one if that fails.
    pub fn open(name: &HubName) -> Result<Self, String> {
        let id = name.id;
        let revision = name.revision.unwrap_or("main");
        let settings = Settings::from_environment()?;
        if !is_inner_path(revision) {
            return Err(format!("{revision:?} is not the name of a branch, tag or commit"));
        }
        let cache = RepositoryCache::new(&settings.cache, id);
        let cached = cache.commit_of(revision);
        let (commit, access) = if settings.is_offline {
            let cause = "HF_HUB_OFFLINE is set";
            (cached.ok_or_else(|| not_cached(cause))?, Access::Offline(cause.to_owned()))
        } else {
            // If there is a cached copy, we don't delay startup by retrying on a network that is down.
            let is_worth_retrying = if cached.is_some() { HubError::is_overload } else { HubError::is_passing };
            let client = Box::new(Client::new(id, settings));
            let known_file = name.gguf_file.unwrap_or("config.json");
            match (retrying(id, is_worth_retrying, || client.resolve(revision, known_file)), cached) {
                (Ok(Revision { commit, files }), _) => (commit, Access::Online { client, files }),
                (Err(error @ HubError::NoRevision), _) => return Err(format!("{error}: {revision}")),
                (Err(error), None) => return Err(error.to_string()),
                (Err(error), Some(commit)) => {
                    tracing::warn!("{id}: {error}; using the cache, where {revision} may be out of date");
                    (commit, Access::Offline(error.to_string()))
                }
            }
        };
        tracing::info!(revision, commit, "using {id}");
        Ok(Self { cache, revision: revision.to_owned(), commit, access })
    }

    pub fn why_missing(&self) -> String {
        match &self.access {
            Access::Offline(cause) => not_cached(cause),
            Access::Online { .. } => "not found on the Hub (and no folder has this name)".to_owned(),
        }
    }

    /// Returns the commit's listing, if the Hub gave one.
    pub fn listed_files(&self) -> Option<&BTreeSet<String>> {
        if let Access::Online { files, .. } = &self.access { files.as_ref() } else { None }
    }

    /// Returns the folder that holds the files that have been fetched.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// Returns the path of a file in the cache, or `None` if there is no such file.
    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>, String> {
        if !is_inner_path(file) {
            return Err("not a file name".to_owned());
        }
        let path = self.folder().join(file);
        let exists = match &self.access {
            Access::Offline(cause) if path.exists() && hashes_right(&path) == Some(false) => {
                return Err(format!("its copy in the Hugging Face cache is damaged, and {cause}"));
            }
            Access::Offline(cause) if !path.exists() && SETTINGS_FILES.contains(&file) => {
                if !self.cache.is_marked_absent(&self.commit, file) {
                    let folder = self.folder();
                    return Err(format!(
                        "{}; if the model has no such file, give {} as the model",
                        not_cached(cause),
                        folder.display()
                    ));
                }
                false
            }
            Access::Offline(_) => path.exists(),
            Access::Online { client, .. } => self.update(client, file, &path).map_err(|error| error.to_string())?,
        };
        Ok(exists.then_some(path))
    }

    /// Makes sure that the file is at `path`, downloading it if needed. Returns false if the commit has no such file.
    fn update(&self, client: &Client, file: &str, path: &Path) -> Result<bool, HubError> {
        let cache = &self.cache;
        let commit = self.commit.as_str();
        if path.exists() && self.is_intact(client, file, path) {
            return Ok(true);
        }
        let is_absent = self.listed_files().map_or(cache.is_marked_absent(commit, file), |all| !all.contains(file));
        let described =
            if is_absent { None } else { retrying(file, HubError::is_passing, || client.describe(commit, file))? };
        let Some(remote) = described else {
            if self.listed_files().is_some() && !is_absent {
                return Err(HubError::transfer("the Hub lists the file, but doesn't have it"));
            }
            // The mark only saves a later request, so we ignore a failure, as in a read-only cache.
            cache.mark_absent(commit, file).ok();
            return Ok(false);
        };
        let _lock = cache.lock(&remote.etag, file)?;
        Download { client, commit, file, remote: &remote }.store_at(&cache.blob(&remote.etag)?)?;
        cache.link(commit, file, &remote.etag)?;
        Ok(true)
    }

    /// Verifies a cached file. Other programs share the cache, and some store an error page or a truncated body.
    fn is_intact(&self, client: &Client, file: &str, path: &Path) -> bool {
        let is_intact = hashes_right(path).unwrap_or_else(|| {
            let announced = client.describe(&self.commit, file).ok().flatten().and_then(|remote| remote.bytes);
            announced.is_none_or(|bytes| path.metadata().is_ok_and(|stored| stored.len() == bytes))
        });
        if !is_intact {
            tracing::warn!("{file} is damaged in the Hugging Face cache, and is downloaded again");
        }
        is_intact
    }

    /// Records the commit as the one to use offline. Call this only after every file is downloaded, so that an
    /// interrupted download leaves the last complete model in use.
    pub fn remember_commit(&self) {
        if let Err(error) = self.cache.set_commit(&self.revision, &self.commit) {
            tracing::warn!("the Hugging Face cache can't note the commit of {}: {error}", self.revision);
        }
    }
}

fn not_cached(cause: &str) -> String {
    format!("not in the Hugging Face cache, and {cause}")
}

/// Checks a small cached file's hash against the name of the blob that it links to. Returns `None` if it can't be
/// checked, for example because it is large or isn't a symlink.
fn hashes_right(path: &Path) -> Option<bool> {
    let blob = path.read_link().ok()?;
    if path.metadata().ok()?.len() > REHASHED_BYTES {
        return None;
    }
    matches_etag(path, blob.file_name()?.to_str()?).ok()?
}
