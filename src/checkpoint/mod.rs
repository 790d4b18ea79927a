//! Finds or downloads a model's files, and reads them.

mod entry;
mod gguf;
mod hub;
mod memory;
mod read_files;
mod torch;
mod unused;
mod update_checks;
mod update_root;
mod weights;

use std::fmt::Display;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use gguf::Gguf;
pub use gguf::{GgufArchitecture, GgufTensors, byte_level, split_by_pattern};
use hub::{HubName, Repository};
use memmap2::Mmap;
pub use memory::MemoryTensor;
use read_files::ReadFiles;
use serde::de::DeserializeOwned;
pub use unused::UnusedWeights;
pub use update_checks::UpdateChecks;
pub use update_root::{PathError, UpdateRoot};
pub use weights::{FP8, Weights};

pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
/// sentence-transformers lists the steps from a text to its embedding in this file.
pub const MODULES_FILE: &str = "modules.json";
const MAX_MESSAGE_CHARACTERS: usize = 1000;

/// Says in one line why a model can't be served.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct LoadError(String);

impl LoadError {
    pub fn new(message: impl Display) -> Self {
        let words = message.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        // The message may quote a damaged file, so we remove control characters and truncate it.
        Self(words.chars().filter(|letter| !letter.is_control()).take(MAX_MESSAGE_CHARACTERS).collect())
    }
}

enum Source {
    Folder(PathBuf),
    /// A weight update that a trainer wrote. All of its files must be inside the update root.
    Update(PathBuf, UpdateRoot, ReadFiles),
    Hub(Repository),
    Gguf(Gguf<Mmap>),
    /// A weight update that has only tensors, and no files.
    Memory(Vec<MemoryTensor>),
}

pub struct Checkpoint {
    name: String,
    source: Source,
}

impl Checkpoint {
    /// Opens `name` as a local folder or GGUF file if that exists, and otherwise as a model on the Hub.
    pub fn open(name: &str) -> Result<Self, LoadError> {
        let path = Path::new(name);
        let fail = |cause: String| LoadError::new(format!("{name}: {cause}"));
        let map = |path: &Path| entry::map_file(path).map_err(|error| error.to_string());
        let source = if path.is_dir() {
            Source::Folder(path.to_owned())
        } else if path.exists() {
            Source::Gguf(Gguf::open(name, |part| map(Path::new(part))).map_err(fail)?)
        } else if let Some(on_hub) = HubName::parse(name) {
            let repository = Repository::open(&on_hub).map_err(fail)?;
            match on_hub.gguf_file {
                None => Source::Hub(repository),
                Some(file) => {
                    let fetch = |part: &str| map(&repository.fetch(part)?.ok_or_else(|| repository.why_missing())?);
                    let gguf = Gguf::open(file, fetch).map_err(fail)?;
                    repository.remember_commit();
                    Source::Gguf(gguf)
                }
            }
        } else if name.ends_with(".gguf") {
            return Err(fail("no such file; one on the Hub is given as owner/name/file.gguf".to_owned()));
        } else {
            return Err(LoadError::new(format!("{name} is neither a folder nor a Hub id of the form owner/name")));
        };
        Ok(Self { name: name.to_owned(), source })
    }

    pub fn open_within(root: &UpdateRoot, name: &str) -> Result<Self, PathError> {
        let folder = root.resolve(Path::new(name))?;
        if !folder.is_dir() {
            return Err(PathError::NoFolder);
        }
        Ok(Self { name: name.to_owned(), source: Source::Update(folder, root.clone(), ReadFiles::default()) })
    }

    /// Sets the name that errors and labels give the checkpoint.
    pub fn named(self, name: &str) -> Self {
        Self { name: name.to_owned(), ..self }
    }

    /// Copies the files of an update that loading it has read.
    pub fn copy_read_files(&self, to: &Path) -> Result<(), LoadError> {
        let Source::Update(_, _, read_files) = &self.source else { unreachable!("only an update is copied") };
        read_files.copy(to).map_err(|(file, cause)| self.error(&file, format!("it can't be copied: {cause}")))
    }

    /// `name` stands for the tensors in errors, and in the label of their version.
    pub fn of_tensors(name: &str, tensors: Vec<MemoryTensor>) -> Self {
        Self { name: name.to_owned(), source: Source::Memory(tensors) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Returns true if the checkpoint holds only an adapter, without a base model.
    pub fn is_adapter(&self) -> Result<bool, LoadError> {
        Ok(self.gguf_architecture().is_none() && !self.has("config.json")? && self.has(ADAPTER_CONFIG_FILE)?)
    }

    pub fn has(&self, file: &str) -> Result<bool, LoadError> {
        Ok(self.find(file)?.is_some())
    }

    /// Returns `name@revision`, or `name` unchanged if `revision` is `None`.
    pub fn name_at_revision(name: &str, revision: Option<&str>) -> Result<String, LoadError> {
        let Some(revision) = revision else { return Ok(name.to_owned()) };
        let refusal =
            |cause: &str| LoadError::new(format!("--revision {revision} can't apply to {name}, which {cause}"));
        match HubName::parse(name).filter(|_| !Path::new(name).exists()).map(|name| name.revision) {
            None => Err(refusal("is not a Hub id")),
            Some(None) => Ok(format!("{name}@{revision}")),
            Some(Some(own)) if own == revision => Ok(name.to_owned()),
            Some(Some(_)) => Err(refusal("names another")),
        }
    }

    /// Returns `None` unless the checkpoint is a GGUF file.
    pub fn gguf_architecture(&self) -> Option<GgufArchitecture<'_>> {
        if let Source::Gguf(gguf) = &self.source { Some(gguf.architecture()) } else { None }
    }

    pub fn error(&self, file: &str, cause: impl Display) -> LoadError {
        let place = if matches!(self.source, Source::Gguf(..)) && file.ends_with(".json") { "metadata" } else { file };
        LoadError::new(format!("{}: {place}: {cause}", self.name))
    }

    fn find(&self, file: &str) -> Result<Option<PathBuf>, LoadError> {
        match &self.source {
            Source::Folder(folder) => match folder.join(file).metadata() {
                Ok(_) => Ok(Some(folder.join(file))),
                Err(error) if [ErrorKind::NotFound, ErrorKind::NotADirectory].contains(&error.kind()) => Ok(None),
                Err(error) => Err(self.error(file, error)),
            },
            Source::Update(folder, root, read_files) => match root.resolve(&folder.join(file)) {
                Ok(path) if path.is_file() => {
                    read_files.note(file, &path).map_err(|error| self.error(file, error))?;
                    Ok(Some(path))
                }
                Ok(_) => Err(self.error(file, "it is not a plain file")),
                Err(PathError::Missing) => Ok(None),
                Err(error) => Err(self.error(file, error)),
            },
            Source::Hub(repository) => repository.fetch(file).map_err(|cause| self.error(file, cause)),
            Source::Gguf(..) | Source::Memory(_) => Ok(None),
        }
    }

    /// Lists the files at the top of the folder or repository.
    fn files(&self) -> Result<Vec<String>, LoadError> {
        let folder = match &self.source {
            Source::Gguf(..) | Source::Memory(_) => return Ok(Vec::new()),
            Source::Folder(folder) | Source::Update(folder, ..) => folder.clone(),
            Source::Hub(repository) => match repository.listed_files() {
                Some(files) => return Ok(files.iter().filter(|file| !file.contains('/')).cloned().collect()),
                None => repository.folder(),
            },
        };
        let entries = folder.read_dir().map_err(|error| self.error("its list of files", error))?;
        Ok(entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect())
    }

    pub fn is_update(&self) -> bool {
        matches!(self.source, Source::Update(..))
    }

    pub fn missing(&self, file: &str) -> LoadError {
        match &self.source {
            Source::Folder(_) | Source::Update(..) | Source::Gguf(..) => self.error(file, "no such file in the folder"),
            Source::Hub(repository) => self.error(file, repository.why_missing()),
            Source::Memory(_) => self.error(file, "tensors in memory come without files"),
        }
    }

    /// Returns a file's text as [`read_text`] does, or `None` if there is no such file.
    pub fn text(&self, file: &str) -> Result<Option<String>, LoadError> {
        if let Source::Gguf(gguf) = &self.source {
            return gguf.text(file).map_err(|cause| self.error(file, cause));
        }
        let Some(path) = self.find(file)? else { return Ok(None) };
        read_text(&path).map(Some).map_err(|error| self.error(file, error))
    }

    pub fn json<T: DeserializeOwned>(&self, file: &str) -> Result<Option<T>, LoadError> {
        let parse = |text: String| serde_json::from_str(&text).map_err(|error| self.error(file, error));
        self.text(file)?.map(parse).transpose()
    }
}

/// Returns a file's text without a byte-order mark and with Unix line ends.
pub fn read_text(path: &Path) -> std::io::Result<String> {
    Ok(std::fs::read_to_string(path)?.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

/// Parses `bytes` as a GGUF file, without reading the tensors' values.
#[cfg(fuzzing)]
pub fn read_gguf_header(bytes: &[u8], family: &GgufTensors) {
    let Ok(gguf) = Gguf::parse(bytes) else { return };
    for name in ["config.json", "tokenizer.json", "tokenizer_config.json", "generation_config.json"] {
        gguf.text(name).ok();
    }
    gguf.entries(family).ok();
}
