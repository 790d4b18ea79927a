//! Files from the Hugging Face Hub, through the cache that Python's client uses too.

use std::cell::RefCell;
use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::LoadError;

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
    offline: bool,
    /// The commit of the first file, so that all the others match it.
    commit: RefCell<Option<String>>,
}

impl Repository {
    pub fn open(id: &str) -> Result<Self, LoadError> {
        let client = HFClientSync::new().map_err(|error| LoadError::new(format!("{id}: {error}")))?;
        let (owner, name) = hf_hub::split_id(id);
        let offline = std::env::var("HF_HUB_OFFLINE")
            .is_ok_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()));
        Ok(Self { client: client.model(owner, name), offline, commit: RefCell::default() })
    }

    pub fn why_missing(&self) -> &'static str {
        if self.offline {
            "not in the Hugging Face cache, and HF_HUB_OFFLINE is set"
        } else {
            "not found on the Hub (and no folder has this name)"
        }
    }

    pub fn fetch(&self, file: &str) -> Result<Option<PathBuf>, String> {
        let commit = self.commit.borrow().clone();
        let fetch = |from_cache: bool| {
            let download = self.client.download_file().filename(file).maybe_revision(commit.clone());
            download.local_files_only(from_cache).progress(Progress::new(file)).send()
        };
        // The cache remembers which files a commit lacks, so a model that was fetched once needs no network.
        let fetched = match (self.offline || commit.is_some()).then(|| fetch(true)) {
            Some(Err(HFError::LocalEntryNotFound { .. })) | None if !self.offline => fetch(false),
            Some(cached) => cached,
            None => unreachable!("offline, the cache is always asked"),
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
            Err(error) => Err(format!("download failed: {error}")),
        }
    }
}

/// The cache keeps a file at `snapshots/<commit>/<file>`.
fn commit_of(path: &Path) -> Option<String> {
    Some(path.parent()?.file_name()?.to_str()?.to_owned())
}

/// A bar on a terminal, and a line for each tenth in a log.
struct Progress {
    bar: ProgressBar,
    tenths_logged: AtomicU64,
}

impl Progress {
    fn new(file: &str) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = ProgressBar::hidden().with_style(style.expect("a valid template")).with_message(file.to_owned());
        Self { bar, tenths_logged: AtomicU64::new(0) }
    }

    fn advance(&self, bytes: u64) {
        let Some(total) = self.bar.length() else { return };
        self.bar.set_position(bytes);
        let tenths = bytes * 10 / total;
        if !std::io::stderr().is_terminal() && self.tenths_logged.fetch_max(tenths, Ordering::Relaxed) < tenths {
            tracing::info!("downloading {}: {}% of {} MB", self.bar.message(), tenths * 10, total / 1_000_000);
        }
    }
}

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        match event {
            DownloadEvent::Start { total_bytes, .. } if *total_bytes >= PROGRESS_FROM_BYTES => {
                self.bar.set_length(*total_bytes);
                self.bar.set_draw_target(ProgressDrawTarget::stderr());
            }
            DownloadEvent::Start { .. } => {}
            DownloadEvent::Progress { files } => files.iter().for_each(|file| self.advance(file.bytes_completed)),
            DownloadEvent::AggregateProgress { bytes_completed, .. } => self.advance(*bytes_completed),
            DownloadEvent::Complete => self.bar.finish_and_clear(),
        }
    }
}
