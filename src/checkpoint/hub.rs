//! Fetches files from the Hugging Face Hub, through the cache that Python's client uses too.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use parking_lot::Mutex;

use super::LoadError;
use crate::progress::Progress;

/// Smaller files arrive too quickly for progress to matter.
const PROGRESS_FROM_BYTES: u64 = 8 << 20;

pub fn is_id(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

pub struct Repository {
    client: HFRepositorySync<RepoTypeModel>,
    /// The reason why only the cache is used, if there is one. Weights are fetched last, so a cache that has them has
    /// the other files too.
    offline: RefCell<Option<String>>,
    /// The commit of the first file that was fetched. All other files come from the same commit.
    commit: RefCell<Option<String>>,
}

impl Repository {
    pub fn open(id: &str) -> Result<Self, LoadError> {
        let client = HFClientSync::new().map_err(|error| LoadError::new(format!("{id}: {error}")))?;
        let (owner, name) = hf_hub::split_id(id);
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()));
        let offline = RefCell::new(offline.then(|| "HF_HUB_OFFLINE is set".to_owned()));
        Ok(Self { client: client.model(owner, name), offline, commit: RefCell::default() })
    }

    pub fn why_missing(&self) -> String {
        match &*self.offline.borrow() {
            Some(cause) => format!("not in the Hugging Face cache, and {cause}"),
            None => "not found on the Hub (and no folder has this name)".to_owned(),
        }
    }

    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>, String> {
        let commit = self.commit.borrow().clone();
        let fetch = |from_cache: bool| {
            let download = self.client.download_file().filename(file).maybe_revision(commit.clone());
            let progress = DownloadProgress { task: format!("downloading {file}"), shown: Mutex::default() };
            download.local_files_only(from_cache).progress(progress).send()
        };
        let offline = self.offline.borrow().is_some();
        // Within a known commit, the cache is as good as the Hub.
        let fetched = match fetch(offline || commit.is_some()) {
            Err(HFError::LocalEntryNotFound { .. }) if !offline => fetch(false),
            fetched => fetched,
        };
        match fetched {
            Ok(path) => {
                self.commit.replace(commit.or_else(|| commit_of(&path)));
                Ok(Some(path))
            }
            Err(HFError::EntryNotFound { .. } | HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(HFError::AuthRequired { .. } | HFError::Forbidden { .. } | HFError::RepoNotFound { .. }) => {
                Err("the Hub refused it; check the name, and set HF_TOKEN if the model is private or gated".to_owned())
            }
            Err(error) if offline => Err(error.to_string()),
            Err(error) => {
                self.offline.replace(Some(format!("the download failed: {error}")));
                self.fetch(file)
            }
        }
    }
}

/// Returns the commit of a cached file, which the cache keeps at `snapshots/<commit>/<file>`.
fn commit_of(path: &Path) -> Option<String> {
    Some(path.parent()?.file_name()?.to_str()?.to_owned())
}

struct DownloadProgress {
    task: String,
    shown: Mutex<Option<Progress>>,
}

impl ProgressHandler for DownloadProgress {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let mut shown = self.shown.lock();
        let advance = |bytes: u64| shown.iter().for_each(|progress| progress.advance_to(bytes));
        match event {
            DownloadEvent::Progress { files } => files.iter().for_each(|file| advance(file.bytes_completed)),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => advance(*bytes_completed),
            DownloadEvent::Start { total_bytes, .. } if *total_bytes >= PROGRESS_FROM_BYTES => {
                *shown = Some(Progress::of_bytes(&self.task, *total_bytes));
            }
            DownloadEvent::Start { .. } | DownloadEvent::Complete => *shown = None,
        }
    }
}
