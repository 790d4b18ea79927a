//! Loads a second network beside the served one, to draft for it.

use std::ops::Range;

use super::config::ModelConfig;
use super::network::Network;
use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, LoadError, Weights};
use crate::sampling::RowLayout;
use crate::tensor::{KvDtype, PageId, Quantization};
use crate::text::Tokenizer;

/// A copy of the target writes a step's drafts here: enough for more sequences than it pays to draft for.
const SPARE_PAGES: usize = 48;
/// Rounding halves the cache, and can cost a drafter only guesses.
const OWN_CACHE_DTYPE: KvDtype = KvDtype::F16;

#[derive(Clone)]
pub struct DraftSpec {
    /// A Hub id or a path; none for a copy of the target.
    pub source: Option<String>,
    /// A file that is quantized already stays as it is, unless it is the target's.
    pub quantization: Option<Quantization>,
}

pub enum DraftCache<Cache> {
    /// With as many pages as the target's.
    Own(Cache),
    /// It reads the target's pages, and writes only these further pages of the target's cache.
    Spare(Range<PageId>),
}

pub struct DraftModel<B: Backend> {
    pub(super) network: Network<B>,
    pub(super) cache: DraftCache<B::Cache>,
    pub max_positions: usize,
}

impl<B: Backend> DraftModel<B> {
    /// None if it has a cache of its own.
    pub fn spare_pages(&self) -> Option<Range<PageId>> {
        match &self.cache {
            DraftCache::Own(_) => None,
            DraftCache::Spare(pages) => Some(pages.clone()),
        }
    }
}

/// A draft model that has been checked against the target, but takes no memory yet.
pub(super) struct DraftFiles<'a> {
    weights: Weights<'a>,
    config: ModelConfig,
    layout: RowLayout,
    is_copy: bool,
    quantization: Option<Quantization>,
}

impl<'a> DraftFiles<'a> {
    pub fn open(spec: &DraftSpec, checkpoint: &'a Checkpoint, target: &Tokenizer) -> Result<Self, LoadError> {
        let (config, vocabulary) = (ModelConfig::load(checkpoint)?, target.bytes().vocabulary());
        if let Some(name) = &spec.source {
            let tokenizer = Tokenizer::load(checkpoint)?;
            if !tokenizer.bytes().agrees_with(target.bytes()) {
                return Err(LoadError::new(format!(
                    "--draft-model {name} has another tokenizer than the model ({} ids against {vocabulary}, which \
                     must all stand for the same bytes); use a model of the same family, or `self`",
                    tokenizer.bytes().vocabulary()
                )));
            }
        }
        let name = spec.source.as_deref().unwrap_or("the model");
        let layout = RowLayout::new(name, vocabulary, config.stride).map_err(LoadError::new)?;
        let (weights, is_copy) = (Weights::open(checkpoint)?, spec.source.is_none());
        let quantization = spec.quantization.filter(|_| is_copy || !weights.is_quantized());
        Ok(Self { weights, config, layout, is_copy, quantization })
    }

    pub fn weight_bytes(&self) -> usize {
        self.weights.loaded_bytes(self.quantization)
    }

    /// For each token of the target's cache.
    pub fn cache_bytes_per_token<B: Backend>(&self) -> usize {
        if self.is_copy { 0 } else { B::cache_bytes_per_token(self.config.cache_shape(OWN_CACHE_DTYPE, 1)) }
    }

    /// That it needs in the target's cache.
    pub fn spare_pages(&self) -> usize {
        if self.is_copy { SPARE_PAGES } else { 0 }
    }

    /// The target's cache has `used_pages` before the spare ones.
    pub fn load<B: Backend>(self, backend: &mut B, used_pages: usize) -> Result<DraftModel<B>, LoadError> {
        Ok(DraftModel {
            network: Network::load(backend, &self.weights, &self.config, self.layout, self.quantization)?,
            cache: if self.is_copy {
                DraftCache::Spare(used_pages as PageId..(used_pages + SPARE_PAGES) as PageId)
            } else {
                DraftCache::Own(backend.new_cache(self.config.cache_shape(OWN_CACHE_DTYPE, used_pages))?)
            },
            max_positions: self.config.max_positions,
        })
    }
}
