//! A model's files: finding or downloading them, and reading them.

mod hub;
mod weights;

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
pub use weights::Weights;

/// Why a model can't be served, in one line.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(String);

impl LoadError {
    pub fn new(message: impl Display) -> Self {
        Self(message.to_string().split_whitespace().collect::<Vec<_>>().join(" "))
    }
}

enum Source {
    Folder(PathBuf),
    Hub(hub::Repository),
}

pub struct Checkpoint {
    name: String,
    source: Source,
}

impl Checkpoint {
    /// `name` is a folder, or else a Hub id.
    pub fn open(name: &str) -> Result<Self, LoadError> {
        let path = Path::new(name);
        let source = if path.is_dir() {
            Source::Folder(path.to_owned())
        } else if path.exists() {
            return Err(LoadError::new(format!("{name} is a file; give the folder that holds config.json")));
        } else if hub::is_id(name) {
            Source::Hub(hub::Repository::open(name)?)
        } else {
            return Err(LoadError::new(format!("{name} is neither a folder nor a Hub id of the form owner/name")));
        };
        Ok(Self { name: name.to_owned(), source })
    }

    pub fn error(&self, file: &str, cause: impl Display) -> LoadError {
        LoadError::new(format!("{}: {file}: {cause}", self.name))
    }

    fn find(&self, file: &str) -> Result<Option<PathBuf>, LoadError> {
        match &self.source {
            Source::Folder(folder) => match folder.join(file).metadata() {
                Ok(_) => Ok(Some(folder.join(file))),
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                Err(error) => Err(self.error(file, error)),
            },
            Source::Hub(repository) => repository.fetch(file).map_err(|cause| self.error(file, cause)),
        }
    }

    pub fn missing(&self, file: &str) -> LoadError {
        match &self.source {
            Source::Folder(_) => self.error(file, "no such file in the folder"),
            Source::Hub(repository) => self.error(file, repository.why_missing()),
        }
    }

    /// A file's text, without a byte-order mark and with Unix line ends.
    pub fn text(&self, file: &str) -> Result<Option<String>, LoadError> {
        let Some(path) = self.find(file)? else { return Ok(None) };
        let text = std::fs::read_to_string(path).map_err(|error| self.error(file, error))?;
        Ok(Some(text.trim_start_matches('\u{feff}').replace("\r\n", "\n")))
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>, LoadError> {
        let parse = |text: String| serde_json::from_str(&text).map_err(|error| self.error(file, error));
        self.text(file)?.map(parse).transpose()
    }
}
