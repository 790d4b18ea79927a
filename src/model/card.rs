//! Loads a checkpoint into a decoder, and everything else that serving it takes.

use std::sync::Arc;

use chrono::NaiveDate;
use xxhash_rust::xxh3::xxh3_64;

use super::capacity::{Capacity, CapacityRequest};
use super::config::ModelConfig;
use super::decoder::Decoder;
use super::draft_model::{DraftFiles, DraftModel, DraftSpec};
use super::generation::GenerationDefaults;
use super::network::Network;
use super::precision::Precision;
use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, LoadError, Weights};
use crate::sampling::RowLayout;
use crate::tensor::{PAGE_TOKENS, PageId};
use crate::text::{ChatTemplate, Tokenizer};

/// Raised by any change that alters a token or a bit of a logprob.
const NUMERICS_VERSION: u32 = 1;

#[derive(Clone, Default)]
pub struct LoadOptions {
    pub capacity: CapacityRequest,
    pub precision: Precision,
    pub template_date: Option<NaiveDate>,
    pub draft: Option<DraftSpec>,
}

/// What is known of a loaded model outside the thread that runs it.
pub struct ModelCard {
    /// The Hub id or path.
    pub source: String,
    pub tokenizer: Arc<Tokenizer>,
    pub template: Option<ChatTemplate>,
    pub defaults: GenerationDefaults,
    pub capacity: Capacity,
    pub precision: Precision,
    /// The position at which a row costs twice as much as the first.
    pub doubling_position: usize,
    /// Names everything that the bits of a reply depend on.
    pub fingerprint: String,
}

pub struct Loaded<B: Backend> {
    pub card: ModelCard,
    pub decoder: Decoder<B>,
    pub draft: Option<DraftModel<B>>,
}

pub fn load<B: Backend>(name: &str, mut backend: B, options: LoadOptions) -> Result<Loaded<B>, LoadError> {
    let checkpoint = Checkpoint::open(name)?;
    let config = ModelConfig::load(&checkpoint)?;
    let tokenizer = Arc::new(Tokenizer::load(&checkpoint)?);
    let layout = RowLayout::new(name, tokenizer.bytes().vocabulary(), config.stride).map_err(LoadError::new)?;
    let template = ChatTemplate::load(&checkpoint, &tokenizer, options.template_date)?;
    let defaults = GenerationDefaults::load(&checkpoint, tokenizer.end_id(), layout.vocabulary())?;

    let other = options.draft.as_ref().and_then(|spec| spec.source.as_deref()).map(Checkpoint::open).transpose();
    let other = other.map_err(|error| LoadError::new(format!("--draft-model takes a model or `self`: {error}")))?;
    let open_draft = |spec| DraftFiles::open(spec, other.as_ref().unwrap_or(&checkpoint), &tokenizer);
    let draft = options.draft.as_ref().map(open_draft).transpose()?;

    let weights = Weights::open(&checkpoint)?;
    let precision = options.precision;
    if precision.quantization.is_some() && weights.is_quantized() {
        return Err(LoadError::new(format!("{name} is already quantized; leave out --quantization")));
    }
    let of_draft = |size: fn(&DraftFiles) -> usize| draft.as_ref().map_or(0, size);
    let (own_bytes, draft_bytes) =
        (weights.loaded_bytes(precision.quantization), of_draft(|draft| draft.weight_bytes()));
    if draft_bytes > own_bytes / 2 {
        tracing::warn!("the draft model is over half the model's size, and is unlikely to pay for its memory");
    }
    let token_bytes = B::cache_bytes_per_token(config.cache_shape(precision.kv_dtype, 1))
        + of_draft(|draft| draft.cache_bytes_per_token::<B>());
    let spare_pages = of_draft(|draft| draft.spare_pages());
    let affordable_tokens = (backend.memory_limit().saturating_sub(own_bytes + draft_bytes) / token_bytes)
        .saturating_sub(spare_pages * PAGE_TOKENS);
    let capacity = options.capacity.resolve(config.max_positions, affordable_tokens).map_err(LoadError::new)?;

    let network = Network::load(&mut backend, &weights, &config, layout, precision.quantization)?;
    let (probe_page, used_pages) = (capacity.pages as PageId, capacity.pages + 1);
    let draft = draft.map(|draft| draft.load(&mut backend, used_pages)).transpose()?;
    let cache = backend.new_cache(config.cache_shape(precision.kv_dtype, used_pages + spare_pages))?;

    let parts = [
        format!("{:x} {:x}", weights.digest(), tokenizer.digest()),
        config.identity(),
        defaults.identity(),
        template.as_ref().map_or("", ChatTemplate::identity).to_owned(),
    ];
    let digest = xxh3_64(parts.join("\n").as_bytes());
    let fingerprint = format!("verirow-n{NUMERICS_VERSION}-{}-{}-{digest:016x}", backend.kind(), precision.label());
    let (source, doubling_position) = (name.to_owned(), config.doubling_position());
    let card = ModelCard { source, tokenizer, template, defaults, capacity, precision, doubling_position, fingerprint };
    Ok(Loaded { card, decoder: Decoder::new(backend, network, cache, probe_page), draft })
}
