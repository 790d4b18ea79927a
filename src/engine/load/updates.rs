//! Loads new weights and adapters for an engine that goes on running.

use std::any::Any;

use super::draft_files::{DraftFiles, DraftSource, DraftSpec};
use super::model_layout::{AdapterLimits, ModelLayout};
use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, LoadError, MODULES_FILE, UnusedWeights, UpdateChecks, Weights};
use crate::engine::adapter::Adapter;
use crate::engine::cache::{CacheStore, StoreSpec};
use crate::engine::runner::Device;
use crate::model::{Architecture, Network, Tower};
use crate::text::Tokenizer;

/// Weights that are fully loaded and ready to run.
pub struct NewWeights {
    pub fingerprint: String,
    pub image_fingerprint: Option<String>,
    /// The health probe's logits with these weights.
    pub probe: Vec<u8>,
    /// True if the update has an MTP head. The head is not in the fingerprint, since it changes no output bit.
    pub has_mtp_head: bool,
    /// The networks' types depend on the back end, which only the executor knows.
    pub(in crate::engine) target: Box<dyn Any + Send>,
    /// This is an `Option`, because an update may have no vision tower.
    pub(in crate::engine) tower: Box<dyn Any + Send>,
    pub(in crate::engine) drafter: Option<Box<dyn Any + Send>>,
}

/// Loads weights and adapters on the caller's thread. A failure leaves the engine unchanged.
pub trait WeightLoader: Send {
    fn weights(&mut self, checkpoint: &Checkpoint) -> Result<NewWeights, LoadError>;
    /// Loads an adapter. `limits.bytes` is the memory that is left for it.
    fn adapter(&mut self, name: &str, checkpoint: &Checkpoint, limits: AdapterLimits) -> Result<Adapter, LoadError>;
}

struct Networks<B: Backend> {
    target: Network<B>,
    tower: Option<Tower<B>>,
    drafter: Option<Box<dyn Any + Send>>,
    has_mtp_head: bool,
}

pub(super) struct SiblingLoader<B: Backend> {
    pub device: Device<B>,
    pub model_layout: ModelLayout,
    pub probe_store: StoreSpec,
    pub context: usize,
    pub unused_weights: UnusedWeights,
    /// The drafter to reload with each update: a quantized copy of the target, or its MTP head if the update has one.
    pub draft: Option<DraftSpec>,
    pub began_as_gguf: bool,
    pub checks: UpdateChecks,
}

impl<B: Backend> SiblingLoader<B> {
    /// Checks that the checkpoint's config and tokenizer match the served model's, since an update changes only
    /// weights.
    fn check_rest(&self, checkpoint: &Checkpoint) -> Result<(), LoadError> {
        let ModelLayout { architecture, tasks, tokenizer, .. } = &self.model_layout;
        let differs =
            |file| Err(checkpoint.error(file, "it differs from the served model's, and only weights can change"));
        if self.began_as_gguf {
            return Err(LoadError::new(
                "a GGUF file's weights can't be updated; serve safetensors with --quantization",
            ));
        }
        if checkpoint.is_adapter()? {
            return Err(LoadError::new(format!(
                "{} is an adapter; load it with /load_lora_adapter",
                checkpoint.name()
            )));
        }
        if let Some(mut update) = Architecture::read_if_present(checkpoint)? {
            update.spec.serve(self.context);
            if update.spec.identity() != architecture.spec.identity() || !architecture.has_heads_of(&update) {
                return differs("config.json");
            }
            if let Some((tower, _)) = &self.model_layout.tower
                && update.has_vision_config()
                && Architecture::has_image_processor(checkpoint)?
                && update.read_vision(checkpoint, tokenizer)?.identity != tower.settings
            {
                return differs("the vision tower's or the image processor's settings");
            }
        }
        if tasks.embedding.is_some()
            && checkpoint.has(MODULES_FILE)?
            && architecture.read_embedding(checkpoint)?.as_ref() != tasks.embedding.as_deref()
        {
            return differs(MODULES_FILE);
        }
        if let Some(file) = Tokenizer::file_in(checkpoint)?
            && !Tokenizer::load(checkpoint, architecture.spec.stride)?.bytes().agrees_with(tokenizer.bytes())
        {
            return differs(file);
        }
        Ok(())
    }

    fn load_networks(&mut self, checkpoint: &Checkpoint, weights: &Weights) -> Result<Networks<B>, LoadError> {
        let ModelLayout { architecture, tower, layout, precision, tokenizer, .. } = &self.model_layout;
        let backend = &mut self.device.backend;
        let spec = &architecture.spec;
        if precision.quantization.is_some() && spec.is_quantized(weights) {
            return Err(checkpoint.error("tensors", "they are already quantized, and the server has --quantization"));
        }
        let from = |source| self.draft.as_ref().filter(|draft| draft.source == source);
        let copy = from(DraftSource::Copy);
        let head = from(DraftSource::OwnHead).and_then(|draft| DraftFiles::of_own_head(draft, architecture, weights));
        let needed = spec.loaded_bytes(weights, precision.quantization, precision.arithmetic)?
            + tower.as_ref().map_or(0, |(tower, _)| tower.weight_bytes(weights))
            + copy.map_or(Ok(0), |copy| spec.loaded_bytes(weights, copy.quantization, precision.arithmetic))?
            + head.as_ref().map_or(Ok(0), |draft| draft.weight_bytes(precision.arithmetic))?;
        let free = backend.free_memory();
        if needed > free {
            let cause = format!(
                "the new weights take {} MiB beside the old, and {} are free; lower --kv-cache-tokens",
                needed >> 20,
                free >> 20
            );
            return Err(checkpoint.error("too little memory", cause));
        }
        let score_head = architecture.load_head(weights, tokenizer)?;
        let mut load = |quantization| Network::load(backend, weights, spec, *layout, quantization);
        let target = load(precision.quantization)?.with_score_head(score_head);
        let has_mtp_head = head.is_some();
        let drafter: Option<Box<dyn Any + Send>> = match (copy, head) {
            (Some(copy), _) => Some(Box::new(load(copy.quantization)?)),
            (None, Some(head)) => Some(head.load(backend, self.context)?.into_update()),
            (None, None) => None,
        };
        let tower = match tower {
            // A tower that training left frozen needs no second copy.
            Some((tower, first)) => {
                tower.load(backend, weights, spec, precision.kv_dtype)?.filter(|loaded| loaded.digest != *first)
            }
            None => None,
        };
        Ok(Networks { target, tower, drafter, has_mtp_head })
    }
}

impl<B: Backend> WeightLoader for SiblingLoader<B> {
    fn weights(&mut self, checkpoint: &Checkpoint) -> Result<NewWeights, LoadError> {
        self.check_rest(checkpoint)?;
        let weights = self.model_layout.architecture.open_weights(checkpoint, self.unused_weights)?;
        let networks = self.load_networks(checkpoint, &weights);
        self.device.backend.finish_loading()?;
        let networks = networks?;
        let mut store = CacheStore::new(&mut self.device.backend, &self.probe_store, 0)?;
        self.checks.check(&weights)?;
        let probe = self.device.probe(&networks.target, &mut store)?;
        let logits = probe.as_chunks().0.iter().take(self.model_layout.layout.vocabulary());
        if !logits.copied().map(f32::from_le_bytes).all(f32::is_finite) {
            return Err(checkpoint.error("tensors", "they give logits that are not finite"));
        }
        let fingerprint = self.model_layout.fingerprint(&self.device.backend, &networks.target);
        self.checks.remember(&weights);
        let Networks { target, tower, drafter, has_mtp_head } = networks;
        let image_fingerprint =
            self.model_layout.image_fingerprint(&fingerprint, tower.as_ref().map(|tower| tower.digest));
        let target = Box::new(target);
        Ok(NewWeights { fingerprint, image_fingerprint, probe, has_mtp_head, target, tower: Box::new(tower), drafter })
    }

    fn adapter(&mut self, name: &str, checkpoint: &Checkpoint, limits: AdapterLimits) -> Result<Adapter, LoadError> {
        self.model_layout.load_adapter(&mut self.device.backend, name, checkpoint, limits)
    }
}
