//! Loads a checkpoint onto a back end, with its cache and everything else that serving it takes.

mod blueprint;
mod draft_files;
mod sources;
mod updates;

use std::sync::Arc;

pub use blueprint::AdapterLimits;
use blueprint::Blueprint;
use draft_files::DraftFiles;
pub use draft_files::{DraftSource, DraftSpec};
use sources::Sources;
use updates::SiblingLoader;
pub use updates::{NewWeights, WeightLoader};

use super::adapter::Adapter;
use super::cache::{CacheStore, CapacityRequest, StoreSpec};
use super::draft::DraftModel;
use super::info::ModelInfo;
use super::runner::{Device, ModelRunner, Networks};
use super::version::WeightVersion;
use crate::backend::Backend;
use crate::checkpoint::{Checkpoint, LoadError, UnusedWeights, UpdateChecks};
use crate::model::{AdapterConfig, Architecture, GenerationDefaults, Network, Precision};
use crate::sampling::RowLayout;
use crate::tensor::{PageFormat, PageGroups};
use crate::text::{ChatTemplate, TemplateOptions, Tokenizer};

#[derive(Clone, Default)]
pub struct LoadOptions {
    pub capacity: CapacityRequest,
    pub precision: Precision,
    pub template: TemplateOptions,
    pub unused_weights: UnusedWeights,
    pub draft: Option<DraftSpec>,
    /// Each adapter's name, and its Hub id or path.
    pub adapters: Vec<(String, String)>,
    pub adapter_limits: AdapterLimits,
    /// Weights and adapters will be loaded while the model is served.
    pub takes_updates: bool,
    pub keeps_routes: bool,
}

pub struct Loaded<B: Backend> {
    pub info: ModelInfo,
    pub runner: ModelRunner<B>,
    pub adapters: Vec<Adapter>,
    /// It is `None` unless the options ask for updates.
    pub loader: Option<Box<dyn WeightLoader>>,
    pub(super) draft_model: Option<DraftModel>,
    pub(super) groups: PageGroups,
    pub(super) has_experts: bool,
}

pub fn load<B: Backend>(name: &str, mut backend: B, options: LoadOptions) -> Result<Loaded<B>, LoadError> {
    let sources = Sources::open(name)?;
    let checkpoint = &sources.model;
    let mut architecture = Architecture::read(checkpoint)?;
    let (spec, precision) = (&architecture.spec, options.precision);
    // Only a window that is shorter than the context can give up pages.
    let context = options.capacity.max_model_len.unwrap_or(spec.max_positions);
    let target = PageFormat::new(&spec.cache_needs(), precision.kv_dtype, context);
    backend.check_format(&target)?;
    let routing = spec.routing().filter(|_| options.keeps_routes);
    if options.keeps_routes && routing.is_none() {
        return Err(LoadError::new(format!("{name} has no experts; leave out --enable-return-routed-experts")));
    }
    let tokenizer = Arc::new(Tokenizer::load(sources.of_text()?, spec.stride)?);
    let layout = RowLayout::new(name, tokenizer.bytes().vocabulary(), spec.stride).map_err(LoadError::new)?;
    let template = ChatTemplate::load(sources.of_template()?, &tokenizer, &options.template)?;
    let defaults = GenerationDefaults::load(checkpoint, tokenizer.end_id(), layout.vocabulary())?;
    let adapter_files = options.adapters.iter().map(open_adapter).collect::<Result<Vec<_>, _>>()?;

    let source = options.draft.as_ref().map(|draft| &draft.source);
    let other = if let Some(DraftSource::Named(name)) = source { Some(Checkpoint::open(name)) } else { None };
    let other =
        other.transpose().map_err(|error| LoadError::new(format!("--draft-model takes a model or `self`: {error}")))?;
    let own_head = options.draft.as_ref().filter(|draft| draft.source == DraftSource::OwnHead);
    let open_draft = |draft| {
        DraftFiles::open(
            draft,
            other.as_ref().unwrap_or(checkpoint),
            (&architecture, &tokenizer),
            options.unused_weights,
        )
    };
    let draft = options.draft.as_ref().filter(|_| own_head.is_none()).map(open_draft).transpose()?;

    let weights = architecture.open_weights(checkpoint, options.unused_weights)?;
    let draft = draft.or_else(|| DraftFiles::of_own_head(own_head?, &architecture, &weights));
    if precision.quantization.is_some() && weights.is_quantized() {
        return Err(LoadError::new(format!("{name} is already quantized; leave out --quantization")));
    }
    let own_bytes = spec.loaded_bytes(&weights, precision.quantization)?;
    let draft_bytes = draft.as_ref().map_or(Ok(0), DraftFiles::weight_bytes)?;
    if draft_bytes > own_bytes / 2 {
        tracing::warn!("the draft model is over half the model's size, and is unlikely to pay for its memory");
    }
    let mut store = StoreSpec { target, draft: draft.as_ref().map(|draft| draft.context(precision.kv_dtype)), routing };
    let spare_bytes = backend.memory_limit().saturating_sub(own_bytes + draft_bytes);
    let reserved_bytes = options.reserved_bytes(own_bytes + draft_bytes, spare_bytes);
    let affordable_tokens = store.tokens_within(spare_bytes - reserved_bytes);
    let capacity = options
        .capacity
        .resolve(spec.max_positions, &store.target.groups, affordable_tokens, B::SIZING.cache_share)
        .map_err(LoadError::new)?;
    architecture.spec.serve(capacity.max_model_len);
    let spec = &architecture.spec;

    let mut target = Network::load(&mut backend, &weights, spec, layout, precision.quantization)?;
    let mut draft_model = draft.as_ref().map(DraftFiles::model);
    let draft = match draft.map(|draft| draft.load(&mut backend, capacity.max_model_len)).transpose() {
        // Nobody asked for the head, so it mustn't keep the model from being served.
        Err(error) if own_head.is_some() => {
            tracing::warn!("the model's MTP head stays unused: {error}");
            (draft_model, store.draft) = (None, None);
            None
        }
        loaded => loaded?,
    };
    backend.finish_loading()?;

    let (doubling_position, has_experts) = (spec.doubling_position(), spec.routing().is_some());
    let short_rope_tokens = spec.short_rope_tokens();
    let blueprint = Blueprint {
        identities: [spec.identity(), defaults.identity(), template.as_ref().map_or("", ChatTemplate::identity).into()],
        architecture,
        products: std::mem::take(&mut target.products),
        layout,
        precision,
        tokenizer: Arc::clone(&tokenizer),
    };
    let load_own = |adapter| blueprint.load_adapter(&mut backend, name, adapter, AdapterLimits::default());
    let own_adapter = sources.adapter.as_ref().map(load_own).transpose()?.map(Arc::new);
    let (mut adapters, mut limits) = (Vec::new(), options.adapter_limits);
    for ((name, _), files) in options.adapters.iter().zip(&adapter_files) {
        let adapter = blueprint.load_adapter(&mut backend, name, files, limits)?;
        limits.bytes -= adapter.bytes;
        adapters.push(adapter);
    }
    let cache = CacheStore::new(&mut backend, &store, capacity.pages)?;

    let info = ModelInfo {
        source: name.to_owned(),
        tokenizer,
        template,
        defaults,
        capacity,
        cache_bytes: store.bytes_for(capacity.pages),
        remembered_bytes: store.remembered_bytes(capacity.pages),
        reserved_bytes,
        precision,
        doubling_position,
        short_rope_tokens,
        first_version: Arc::new(WeightVersion::first(blueprint.fingerprint(&backend, &target))),
        own_adapter,
        routing: store.routing,
    };
    let groups = store.target.groups.clone();
    let loader = options.takes_updates.then(|| backend.sibling()).transpose()?.map(|sibling| {
        Box::new(SiblingLoader {
            device: Device::new(sibling),
            blueprint,
            probe_store: StoreSpec { target: store.target, draft: None, routing: None },
            context: capacity.max_model_len,
            unused_weights: options.unused_weights,
            draft: options.draft.filter(|spec| draft.is_some() && !matches!(spec.source, DraftSource::Named(_))),
            began_as_gguf: weights.is_gguf(),
            checks: UpdateChecks::new(&weights),
        }) as _
    });
    let runner = ModelRunner::new(backend, Networks { target, draft }, cache);
    Ok(Loaded { info, runner, adapters, loader, draft_model, groups, has_experts })
}

/// Reads the config too, so that an adapter that can't be served is refused before the model's weights are downloaded.
fn open_adapter((name, source): &(String, String)) -> Result<Checkpoint, LoadError> {
    let opened = Checkpoint::open(source).and_then(|checkpoint| AdapterConfig::read(&checkpoint).map(|_| checkpoint));
    opened.map_err(|error| LoadError::new(format!("--lora-modules {name}: {error}")))
}

impl LoadOptions {
    /// Returns what the cache leaves of `spare_bytes` for adapters and for a second set of weights, unless its size is
    /// given. If that would leave it too little, weights can't be updated, but adapters still can.
    fn reserved_bytes(&self, weight_bytes: usize, spare_bytes: usize) -> usize {
        if self.capacity.kv_cache_tokens.is_some() || (!self.takes_updates && self.adapters.is_empty()) {
            return 0;
        }
        let for_adapters = self.adapter_limits.bytes.min(spare_bytes / 8);
        let has_room = self.takes_updates && weight_bytes < spare_bytes / 4 * 3;
        for_adapters + if has_room { weight_bytes } else { 0 }
    }
}
