//! Loads a checkpoint onto a back end, with its cache and everything else that serving it takes.

mod draft_files;

use std::sync::Arc;

use draft_files::DraftFiles;
pub use draft_files::DraftSpec;
use xxhash_rust::xxh3::xxh3_64;

use super::cache::{CacheStore, CapacityRequest, REMEMBERED_BYTES, StoreSpec};
use super::draft::DraftModel;
use super::info::ModelInfo;
use super::runner::ModelRunner;
use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, LoadError, UnusedWeights};
use crate::model::{Architecture, GenerationDefaults, Network, Precision};
use crate::sampling::RowLayout;
use crate::tensor::{PAGE_TOKENS, PageFormat, PageGroups};
use crate::text::{ChatTemplate, TemplateOptions, Tokenizer};

#[derive(Clone, Default)]
pub struct LoadOptions {
    pub capacity: CapacityRequest,
    pub precision: Precision,
    pub template: TemplateOptions,
    pub unused_weights: UnusedWeights,
    pub draft: Option<DraftSpec>,
}

pub struct Loaded<B: Backend> {
    pub info: ModelInfo,
    pub runner: ModelRunner<B>,
    pub(super) draft_model: Option<DraftModel<B>>,
    pub(super) groups: PageGroups,
    pub(super) has_experts: bool,
}

pub fn load<B: Backend>(name: &str, mut backend: B, options: LoadOptions) -> Result<Loaded<B>, LoadError> {
    let checkpoint = Checkpoint::open(name)?;
    let mut architecture = Architecture::read(&checkpoint)?;
    let (spec, precision) = (&architecture.spec, options.precision);
    // Only a window that is shorter than the context can give up pages.
    let context = options.capacity.max_model_len.unwrap_or(spec.max_positions);
    let target = PageFormat::new(&spec.cache_needs(), precision.kv_dtype, context);
    backend.check_format(&target)?;
    let tokenizer = Arc::new(Tokenizer::load(&checkpoint, spec.stride)?);
    let layout = RowLayout::new(name, tokenizer.bytes().vocabulary(), spec.stride).map_err(LoadError::new)?;
    let template = ChatTemplate::load(&checkpoint, &tokenizer, &options.template)?;
    let defaults = GenerationDefaults::load(&checkpoint, tokenizer.end_id(), layout.vocabulary())?;

    let other = options.draft.as_ref().and_then(|draft| draft.source.as_deref()).map(Checkpoint::open).transpose();
    let other = other.map_err(|error| LoadError::new(format!("--draft-model takes a model or `self`: {error}")))?;
    let open_draft =
        |draft| DraftFiles::open(draft, other.as_ref().unwrap_or(&checkpoint), &tokenizer, options.unused_weights);
    let draft = options.draft.as_ref().map(open_draft).transpose()?;

    let weights = architecture.open_weights(&checkpoint, options.unused_weights)?;
    if precision.quantization.is_some() && weights.is_quantized() {
        return Err(LoadError::new(format!("{name} is already quantized; leave out --quantization")));
    }
    let own_bytes = spec.loaded_bytes(&weights, precision.quantization)?;
    let draft_bytes = draft.as_ref().map_or(Ok(0), DraftFiles::weight_bytes)?;
    if draft_bytes > own_bytes / 2 {
        tracing::warn!("the draft model is over half the model's size, and is unlikely to pay for its memory");
    }
    let store = StoreSpec { target, draft: draft.as_ref().map(DraftFiles::context) };
    let affordable_tokens = store.tokens_within(backend.memory_limit().saturating_sub(own_bytes + draft_bytes));
    let capacity = options
        .capacity
        .resolve(spec.max_positions, &store.target.groups, affordable_tokens, B::SIZING.cache_share)
        .map_err(LoadError::new)?;
    architecture.spec.serve(capacity.max_model_len);
    let spec = &architecture.spec;

    let network = Network::load(&mut backend, &weights, spec, layout, precision.quantization)?;
    let draft_model = draft.map(|draft| draft.load(&mut backend, capacity.max_model_len)).transpose()?;
    let cache = CacheStore::new(&mut backend, &store, capacity.pages)?;

    let parts = [
        format!("{:x} {:x}", network.digest, tokenizer.digest()),
        spec.identity(),
        defaults.identity(),
        template.as_ref().map_or("", ChatTemplate::identity).to_owned(),
    ];
    let digest = xxh3_64(parts.join("\n").as_bytes());
    let fingerprint =
        format!("verirow-n{}-{}-{}-{digest:016x}", B::NUMERICS_VERSION, backend.kind(), precision.label());
    let (source, doubling_position) = (name.to_owned(), spec.doubling_position());
    let cache_bytes = store.bytes_for(capacity.pages);
    let info = ModelInfo {
        source,
        tokenizer,
        template,
        defaults,
        capacity,
        cache_bytes,
        score_bytes: capacity.pages * PAGE_TOKENS * REMEMBERED_BYTES,
        precision,
        doubling_position,
        fingerprint,
    };
    Ok(Loaded {
        info,
        runner: ModelRunner::new(backend, network, cache),
        draft_model,
        groups: store.target.groups,
        has_experts: spec.has_experts(),
    })
}
