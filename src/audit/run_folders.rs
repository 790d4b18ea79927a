//! The weights and adapters that a training run left in its folders. A fingerprint hashes the loaded tensors, so a
//! folder must be loaded to learn whether it is one that the records need.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::io;
use std::path::{Path, PathBuf};

use super::Error;
use crate::checkpoint::{ADAPTER_CONFIG_FILE, Checkpoint, UpdateRoot};
use crate::engine::{Engine, UpdateError, WeightVersion};

/// Where a set of weights is loaded from.
#[derive(Clone)]
enum Origin {
    /// The audit's `--model`, which need not be among the folders.
    Model,
    Folder(String),
}

pub struct RunFolders {
    root: UpdateRoot,
    unloaded_weights: VecDeque<String>,
    unloaded_adapters: VecDeque<String>,
    /// The origin of each fingerprint whose weights have been loaded.
    known_weights: HashMap<String, Origin>,
    /// The name and the hash of each adapter that is in the engine. Its name is its folder's path.
    held_adapters: Vec<(String, String)>,
}

fn skip(folder: &Path, cause: impl std::fmt::Display) {
    tracing::warn!("skipping {}: {cause}", folder.display());
}

/// Returns a key that puts `step_9` before `step_10`.
fn natural_order(path: &Path) -> Vec<(usize, Vec<u8>)> {
    let runs = path.as_os_str().as_encoded_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| (if run[0].is_ascii_digit() { run.len() } else { 0 }, run.to_vec())).collect()
}

impl RunFolders {
    /// Lists the checkpoints in `folder` and at any depth below it.
    pub fn find(folder: &Path) -> Result<Self, String> {
        let fail = |error: io::Error| format!("--updates-from {}: {error}", folder.display());
        // This fails for a missing folder, which `UpdateRoot` would create.
        let top = folder.canonicalize().map_err(fail)?;
        let mut folders = Self {
            root: UpdateRoot::new(&top).map_err(fail)?,
            unloaded_weights: VecDeque::new(),
            unloaded_adapters: VecDeque::new(),
            known_weights: HashMap::new(),
            held_adapters: Vec::new(),
        };
        folders.search(&top, &top).map_err(fail)?;
        Ok(folders)
    }

    fn search(&mut self, folder: &Path, top: &Path) -> io::Result<()> {
        let mut subfolders: Vec<PathBuf> = Vec::new();
        let mut has_weights = false;
        let mut has_adapter = false;
        for entry in folder.read_dir()? {
            let entry = entry?;
            let path = entry.path();
            let name = entry.file_name().to_string_lossy().into_owned();
            if entry.file_type()?.is_dir() {
                subfolders.push(path);
            } else if path.is_dir() {
                // A link that stays within the top folder leads to one that is searched anyway.
                if !path.canonicalize()?.starts_with(top) {
                    skip(&path, "it is a link that leads out of --updates-from");
                }
            } else {
                has_adapter |= name == ADAPTER_CONFIG_FILE;
                has_weights |= name.ends_with(".safetensors") && !name.starts_with("adapter_");
            }
        }
        if has_weights {
            self.unloaded_weights.push_back(folder.to_string_lossy().into_owned());
        }
        if has_adapter {
            self.unloaded_adapters.push_back(folder.to_string_lossy().into_owned());
        }
        if !has_weights && !has_adapter && subfolders.is_empty() {
            skip(folder, "it has neither safetensors weights nor an adapter");
        }
        subfolders.sort_by_cached_key(|subfolder| natural_order(subfolder));
        for subfolder in subfolders {
            if let Err(error) = self.search(&subfolder, top) {
                skip(&subfolder, error);
            }
        }
        Ok(())
    }

    /// Notes the weights that the engine started with, because a run may go back to them.
    pub fn add_first_weights(&mut self, engine: &Engine) {
        self.note_weights(&engine.info().first_version, &Origin::Model);
    }

    fn note_weights(&mut self, version: &WeightVersion, origin: &Origin) {
        self.known_weights.extend(version.fingerprints_with(None).map(|fingerprint| (fingerprint, origin.clone())));
    }

    /// Moves the folders with these names to the front. A version's label is usually its folder's name, so the other
    /// folders may then never have to be loaded.
    pub fn prefer(&mut self, labels: &HashSet<String>) {
        let is_named = |folder: &str| folder.rsplit('/').next().is_some_and(|name| labels.contains(name));
        self.unloaded_weights.make_contiguous().sort_by_key(|folder| !is_named(folder.as_str()));
    }

    /// Gives the engine the next weights that may have one of the `wanted` fingerprints. Returns false if none are
    /// left. Weights are loaded a second time only if they are still wanted once no new folder can help.
    pub fn load_next_weights(&mut self, engine: &mut Engine, wanted: &BTreeSet<&str>) -> Result<bool, Error> {
        while let Some(origin) = self.next_weights(wanted) {
            let loaded = match &origin {
                Origin::Model => engine.reload_first_weights(),
                Origin::Folder(folder) => {
                    self.open(folder).and_then(|checkpoint| engine.update_weights(&checkpoint, None))
                }
            };
            let folder = match &origin {
                Origin::Model => engine.info().source.clone(),
                Origin::Folder(folder) => folder.clone(),
            };
            if succeeded(&folder, loaded)? {
                let fingerprint = engine.version().fingerprint.clone();
                tracing::info!(folder = folder.as_str(), fingerprint = fingerprint.as_str(), "loaded weights");
                self.note_weights(engine.version(), &origin);
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn next_weights(&mut self, wanted: &BTreeSet<&str>) -> Option<Origin> {
        let wants_unknown = wanted.iter().any(|&fingerprint| !self.known_weights.contains_key(fingerprint));
        if wants_unknown && !self.unloaded_weights.is_empty() {
            return self.unloaded_weights.pop_front().map(Origin::Folder);
        }
        // The entry is removed, so that a folder which has changed or gone isn't tried forever.
        wanted.iter().find_map(|&fingerprint| self.known_weights.remove(fingerprint))
    }

    /// Adds the next adapter to those that the engine has. Returns false if none is left.
    pub fn load_next_adapter(&mut self, engine: &mut Engine) -> Result<bool, Error> {
        while let Some(folder) = self.unloaded_adapters.pop_front() {
            let loaded = self.open(&folder).and_then(|checkpoint| engine.load_adapter(&folder, &checkpoint));
            if succeeded(&folder, loaded)? {
                let listed = engine.info().adapters.get(&folder).expect("the adapter was just loaded");
                let fingerprint = engine.version().fingerprint_with(Some(&listed.adapter));
                let (_, hash) = WeightVersion::split_fingerprint(&fingerprint);
                self.held_adapters.push((folder, hash.unwrap_or_default().to_owned()));
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Frees the adapters whose hashes aren't `wanted`, since a run may have more of them than memory holds.
    pub fn keep_adapters(&mut self, engine: &Engine, wanted: &BTreeSet<&str>) {
        for (name, _) in self.held_adapters.extract_if(.., |(_, hash)| !wanted.contains(hash.as_str())) {
            engine.info().adapters.remove(&name);
        }
    }

    fn open(&self, folder: &str) -> Result<Checkpoint, UpdateError> {
        Ok(Checkpoint::open_within(&self.root, folder)?)
    }
}

/// Warns of a folder that didn't load. Only an engine that has stopped ends the audit.
fn succeeded(folder: &str, loaded: Result<(), UpdateError>) -> Result<bool, Error> {
    match loaded {
        Ok(()) => Ok(true),
        Err(error @ UpdateError::Stopped) => Err(error.into()),
        Err(error) => {
            skip(Path::new(folder), error);
            Ok(false)
        }
    }
}
