//! Loads a checkpoint onto a back end, with its cache and everything else that serving it takes.

mod draft_files;
mod model_layout;
mod sources;
mod updates;
mod vision;

use std::sync::Arc;

use draft_files::{DraftFiles, DraftWeights};
pub use draft_files::{DraftSource, DraftSpec};
pub use model_layout::AdapterLimits;
use model_layout::ModelLayout;
use sources::Sources;
use updates::SiblingLoader;
pub use updates::{NewWeights, WeightLoader};

use super::adapter_registry::Adapters;
use super::cache::{CacheStore, CapacityRequest, StoreSpec};
use super::draft::Drafter;
use super::info::ModelInfo;
use super::runner::{Device, ModelRunner};
use super::version::WeightVersion;
use crate::backend::{Backend, OptionalOp};
use crate::chat::{ChatModel, ChatTemplate, TemplateOptions};
use crate::checkpoint::{Checkpoint, LoadError, UnusedWeights, UpdateChecks};
use crate::grammar::Grammars;
use crate::model::{AdapterConfig, Architecture, GenerationDefaults, Network, Precision};
use crate::sampling::RowLayout;
use crate::tensor::{PAGE_TOKENS, PageFormat};
use crate::text::Tokenizer;

/// The features of about a hundred images fit in this, for a model of a few billion weights.
const ENCODER_CACHE_BYTES: usize = 512 << 20;

#[derive(Clone, Default)]
pub struct LoadOptions {
    pub capacity: CapacityRequest,
    pub precision: Precision,
    pub template: TemplateOptions,
    pub unused_weights: UnusedWeights,
    pub language_model_only: bool,
    pub draft: Option<DraftSpec>,
    /// Each adapter's name, and its Hub id or path.
    pub adapters: Vec<(String, String)>,
    pub adapter_limits: AdapterLimits,
    /// Weights and adapters will be loaded while the model is served.
    pub takes_updates: bool,
    pub caches_routed_experts: bool,
}

pub struct Loaded<B: Backend> {
    pub info: ModelInfo,
    pub model: LoadedModel<B>,
    /// It is `None` unless the options ask for updates.
    pub loader: Option<Box<dyn WeightLoader>>,
}

/// All that the executor holds on the back end.
pub struct LoadedModel<B: Backend> {
    pub runner: ModelRunner<B>,
    pub drafter: Option<Box<dyn Drafter<ModelRunner<B>>>>,
    pub has_experts: bool,
}

pub fn load<B: Backend>(name: &str, mut backend: B, options: LoadOptions) -> Result<Loaded<B>, LoadError> {
    let sources = Sources::open(name)?;
    let checkpoint = &sources.model;
    let mut architecture = Architecture::read(checkpoint)?;
    // A model that may generate is served even if its embeddings can't be, so that error waits for the weights.
    let embedding = match architecture.read_embedding(sources.of_modules()?) {
        Err(error) if !architecture.spec.has_lm_head => return Err(error),
        read => read,
    };
    let spec = &architecture.spec;
    let precision = options.precision;
    // A sliding window can release pages only if it is shorter than the context.
    let context = options.capacity.max_model_len.unwrap_or(spec.max_positions);
    let mut format = PageFormat::new(&spec.cache_needs(), precision.kv_dtype, context);
    backend.check_format(&format)?;
    spec.check_ops(&backend, context)?;
    let routing = spec.routing().filter(|_| options.caches_routed_experts);
    if options.caches_routed_experts && routing.is_none() {
        return Err(LoadError::new(format!("{name} has no experts; leave out --enable-return-routed-experts")));
    }
    let tokenizer = Arc::new(Tokenizer::load(sources.of_text()?, spec.stride)?);
    let layout = RowLayout::new(name, tokenizer.bytes().vocabulary(), spec.stride).map_err(LoadError::new)?;
    let mut template = ChatTemplate::load(sources.of_template()?, &tokenizer, &options.template)?;
    if template.is_none() && architecture.has_processor_template() {
        template = ChatTemplate::of_processor(sources.of_template()?, &tokenizer, &options.template)?;
    }
    let defaults = GenerationDefaults::load(checkpoint, tokenizer.end_id(), layout.vocabulary())?;
    let vision = vision::read(&sources, &architecture, (&tokenizer, template.as_ref()), &backend, &options);
    format.groups.bidirectional_rows = vision.as_ref().map_or(0, |(tower, _)| tower.bidirectional_rows);
    let adapter_files = options.adapters.iter().map(open_adapter).collect::<Result<Vec<_>, _>>()?;

    let source = options.draft.as_ref().map(|draft| &draft.source);
    check_drafted(name, source, spec.has_lm_head && !sources.adapter_classifies)?;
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
    let tasks = architecture.settle_tasks(&weights, embedding)?;
    check_drafted(name, source, tasks.generates)?;
    let spec = &architecture.spec;
    let own_head = own_head.filter(|_| tasks.generates);
    let draft = draft.or_else(|| DraftFiles::of_own_head(own_head?, &architecture, &weights));
    if precision.quantization.is_some() && spec.is_quantized(&weights) {
        return Err(LoadError::new(format!("{name} is already quantized; leave out --quantization")));
    }
    let tower_bytes = vision.as_ref().map_or(0, |(tower, _)| tower.weight_bytes(&weights));
    let own_bytes = spec.loaded_bytes(&weights, precision.quantization, precision.arithmetic)? + tower_bytes;
    let draft_bytes = draft.as_ref().map_or(Ok(0), |draft| draft.weight_bytes(precision.arithmetic))?;
    if draft_bytes > own_bytes / 2 {
        tracing::warn!("the draft model is over half the model's size, and is unlikely to pay for its memory");
    }
    let spare_pages = draft.as_ref().map_or(0, |draft| draft.spare_pages::<B>(&format.groups));
    let store = StoreSpec { format, spare_pages, routing };
    let draft_cache_bytes = |pages| draft.as_ref().map_or(0, |draft| draft.cache_bytes::<B>(precision.kv_dtype, pages));
    let cache_bytes = |pages| store.bytes_for(pages) + draft_cache_bytes(pages);
    let spare_bytes = backend.memory_limit().saturating_sub(own_bytes + draft_bytes);
    let reserved_bytes = options.reserved_bytes(own_bytes + draft_bytes, spare_bytes);
    // A page's worth of tokens takes one page in each table.
    let bytes_per_page_of_tokens = (cache_bytes(1) - cache_bytes(0)) * store.format.groups.tables();
    let bytes_for_pages = (spare_bytes - reserved_bytes).saturating_sub(cache_bytes(0));
    let affordable_tokens = bytes_for_pages / bytes_per_page_of_tokens * PAGE_TOKENS;
    let capacity = options
        .capacity
        .resolve(spec.max_positions, &store.format.groups, affordable_tokens, B::SIZING.cache_share)
        .map_err(LoadError::new)?;
    architecture.spec.serve(capacity.max_model_len);
    let spec = &architecture.spec;

    let score_head = architecture.load_head(&weights, &tokenizer)?;
    let mut target =
        Network::load(&mut backend, &weights, spec, layout, precision.quantization)?.with_score_head(score_head);
    let mut draft_cache_bytes = draft_cache_bytes(capacity.pages);
    let draft = match draft.map(|draft| draft.load(&mut backend, capacity.max_model_len)).transpose() {
        // The MTP head is loaded by default and not on request, so a failure must not keep the model from being served.
        Err(error) if own_head.is_some() => {
            tracing::warn!("the model's MTP head stays unused: {error}");
            draft_cache_bytes = 0;
            None
        }
        loaded => loaded?,
    };
    let vision = vision.and_then(|(layout, input)| {
        let tower = layout.load(&mut backend, &weights, spec, precision.kv_dtype)?;
        Ok((tower.ok_or_else(|| checkpoint.error("tensors", "none is of the vision tower"))?, layout, input))
    });
    let (tower, tower_layout, images) = match vision {
        Ok((tower, layout, input)) => (Some(tower), Some(layout), Ok(input)),
        Err(cause) if !architecture.has_vision_config() || options.language_model_only => {
            (None, None, Err(cause.to_string()))
        }
        Err(cause) => {
            tracing::warn!("the model serves only text, and images are refused: {cause}");
            // The cause may name a folder, which is none of a client's business.
            let of_device = backend.check_op(OptionalOp::Images).err().map(|error| error.to_string());
            let unnamed = || "its vision tower is not served, for a reason that was logged at start-up".to_owned();
            (None, None, Err(of_device.unwrap_or_else(unnamed)))
        }
    };
    backend.finish_loading()?;

    let has_multimodal_rope = spec.has_multimodal_rope();
    let doubling_position = spec.doubling_position();
    let has_experts = spec.routing().is_some();
    let short_rope_tokens = spec.short_rope_tokens();
    let model_layout = ModelLayout {
        identities: [spec.identity(), defaults.identity(), template.as_ref().map_or("", ChatTemplate::identity).into()],
        architecture,
        tower: tower_layout.zip(tower.as_ref().map(|tower| tower.digest)),
        tasks: tasks.clone(),
        products: std::mem::take(&mut target.products),
        layout,
        precision,
        tokenizer: Arc::clone(&tokenizer),
    };
    let load_own = |adapter| model_layout.load_adapter(&mut backend, name, adapter, AdapterLimits::default());
    let own_adapter = sources.adapter.as_ref().map(load_own).transpose()?.map(Arc::new);
    let mut adapters = Vec::new();
    let mut limits = options.adapter_limits;
    for ((name, _), files) in options.adapters.iter().zip(&adapter_files) {
        let adapter = model_layout.load_adapter(&mut backend, name, files, limits)?;
        limits.bytes -= adapter.bytes;
        adapters.push(adapter);
    }
    let has_adapter_limits = options.takes_updates || !adapters.is_empty();
    let adapters = Adapters::new(has_adapter_limits.then_some(options.adapter_limits), adapters);
    let into_drafter =
        |draft: DraftWeights<B>| draft.into_drafter(&mut backend, &store, precision.kv_dtype, capacity.pages);
    let drafter = draft.map(into_drafter).transpose()?;
    let cache = CacheStore::new(&mut backend, &store, capacity.pages)?;

    let fingerprint = model_layout.fingerprint(&backend, &target);
    let image_fingerprint = model_layout.image_fingerprint(&fingerprint, None);
    let first_version = Arc::new(WeightVersion::first(fingerprint, image_fingerprint));
    let sibling = options.takes_updates.then(|| backend.sibling()).transpose()?;
    let runner = ModelRunner::new(backend, target, tower, cache);
    let chat = ChatModel::new(template, &tokenizer);
    let encoder_cache_bytes = if images.is_ok() { ENCODER_CACHE_BYTES.min(spare_bytes / 16) } else { 0 };
    let info = ModelInfo {
        source: name.to_owned(),
        grammars: Grammars::new(Arc::clone(&tokenizer), defaults.end_ids.clone(), chat.marker_ids()),
        tokenizer,
        chat,
        encoder_cache_bytes,
        images,
        has_multimodal_rope,
        has_given_template: options.template.file.is_some(),
        tasks,
        adapters,
        defaults,
        capacity,
        hidden_size: store.format.hidden,
        page_groups: store.format.groups.clone(),
        prompt_tile_rows: runner.prompt_tile_rows(),
        cache_bytes: store.bytes_for(capacity.pages) + draft_cache_bytes,
        remembered_bytes: store.remembered_bytes(capacity.pages) + encoder_cache_bytes,
        reserved_bytes,
        precision,
        stated_dtype: model_layout.architecture.stated_dtype(),
        doubling_position,
        short_rope_tokens,
        first_version,
        own_adapter,
        routing: store.routing,
    };
    let loader = sibling.map(|sibling| {
        Box::new(SiblingLoader {
            device: Device::new(sibling),
            model_layout,
            probe_store: StoreSpec { format: store.format, spare_pages: 0, routing: None },
            context: capacity.max_model_len,
            unused_weights: options.unused_weights,
            draft: options.draft.filter(|spec| drafter.is_some() && !matches!(spec.source, DraftSource::Named(_))),
            began_as_gguf: weights.is_gguf(),
            checks: UpdateChecks::new(&weights),
        }) as _
    });
    Ok(Loaded { info, model: LoadedModel { runner, drafter, has_experts }, loader })
}

/// Opens the checkpoint that has the weights of the model `name`. For an adapter, that is its base model.
pub fn open_base_model(name: &str) -> Result<Checkpoint, LoadError> {
    Ok(Sources::open(name)?.model)
}

/// Refuses a drafter that was asked for, if the model doesn't generate. An MTP head is the default, and is left out.
fn check_drafted(name: &str, drafter: Option<&DraftSource>, generates: bool) -> Result<(), LoadError> {
    if generates || matches!(drafter, None | Some(DraftSource::OwnHead)) {
        return Ok(());
    }
    Err(LoadError::new(format!(
        "{name} is a classifier or an embedding model, and can't generate; leave out --draft-model"
    )))
}

/// Reads the config too, so that an adapter that can't be served is refused before the model's weights are downloaded.
fn open_adapter((name, source): &(String, String)) -> Result<Checkpoint, LoadError> {
    let opened = Checkpoint::open(source).and_then(|checkpoint| AdapterConfig::read(&checkpoint).map(|_| checkpoint));
    opened.map_err(|error| LoadError::new(format!("--lora-modules {name}: {error}")))
}

impl LoadOptions {
    /// Returns how much of `spare_bytes` is kept out of the KV cache, for adapters and for a second set of weights.
    /// Nothing is reserved if the cache's size is given. If a second set of weights would leave too little for the
    /// cache, only room for adapters is reserved.
    fn reserved_bytes(&self, weight_bytes: usize, spare_bytes: usize) -> usize {
        if self.capacity.kv_cache_tokens.is_some() || (!self.takes_updates && self.adapters.is_empty()) {
            return 0;
        }
        let for_adapters = self.adapter_limits.bytes.min(spare_bytes / 8);
        let has_room = self.takes_updates && weight_bytes < spare_bytes / 4 * 3;
        for_adapters + if has_room { weight_bytes } else { 0 }
    }
}
