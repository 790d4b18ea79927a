//! What is known of a loaded model outside the thread that runs it.

use std::sync::Arc;

use super::adapter::Adapter;
use super::adapter_registry::Adapters;
use super::cache::Capacity;
use super::ids::TenantId;
use super::version::WeightVersion;
use crate::chat::ChatModel;
use crate::grammar::Grammars;
use crate::images::ImageProcessor;
use crate::model::{GenerationDefaults, Precision, Routing, Tasks};
use crate::tensor::PageGroups;
use crate::text::Tokenizer;

/// What turns a request's images into a prompt.
pub struct ImageInput {
    pub processor: ImageProcessor,
    /// A chat with images is rendered with this, if the processor has another template than the tokenizer.
    pub chat: Option<ChatModel>,
}

pub struct ModelInfo {
    /// The Hub id or path that the model was loaded from.
    pub source: String,
    pub tokenizer: Arc<Tokenizer>,
    pub chat: ChatModel,
    /// The error says why the model takes no images.
    pub images: Result<ImageInput, String>,
    pub(super) has_multimodal_rope: bool,
    /// The memory for the features of images that no request holds.
    pub(super) encoder_cache_bytes: usize,
    /// True if the operator gave a chat template in place of the checkpoint's.
    pub has_given_template: bool,
    /// The tasks of the model without any adapter.
    pub(super) tasks: Tasks,
    /// Compiles grammars for this tokenizer, and caches them for each tenant.
    pub grammars: Grammars<TenantId>,
    /// The adapters that requests can name.
    pub adapters: Adapters,
    pub defaults: GenerationDefaults,
    pub capacity: Capacity,
    /// The width of a final hidden state.
    pub hidden_size: usize,
    pub(super) page_groups: PageGroups,
    /// The most prompt positions that should have logits at once.
    pub prompt_tile_rows: usize,
    /// The back end's memory that the cache takes when it is full.
    pub cache_bytes: usize,
    /// The host memory of the prompt logprobs, routed experts and images' features in full caches.
    pub remembered_bytes: usize,
    /// The back end's memory that is kept free for new weights and adapters.
    pub reserved_bytes: usize,
    pub precision: Precision,
    /// The type that the config states for the weights, such as `bfloat16`.
    pub stated_dtype: Option<String>,
    /// At this position a row costs twice as much as the first.
    pub doubling_position: usize,
    /// With LongRoPE, a sequence that is longer than this is computed anew with the long factors.
    pub short_rope_tokens: Option<usize>,
    /// The version of the weights that the model was loaded with.
    pub first_version: Arc<WeightVersion>,
    /// If an adapter was given as the model, this applies to every request that names no other.
    pub own_adapter: Option<Arc<Adapter>>,
    /// If this is set, the cache keeps each position's routed experts, and requests may ask for them.
    pub routing: Option<Routing>,
}

impl ModelInfo {
    /// Returns what a request that chose this adapter, or none, can ask for.
    pub fn tasks_with(&self, chosen: Option<&Arc<Adapter>>) -> Tasks {
        match chosen.or(self.own_adapter.as_ref()).and_then(|adapter| adapter.head.as_ref()) {
            Some(head) => Tasks { generates: false, head: Some(Arc::clone(&head.settings)), embedding: None },
            None => self.tasks.clone(),
        }
    }

    /// Identifies everything that the bits of a reply depend on, for the model as it was loaded.
    pub fn fingerprint(&self) -> String {
        self.first_version.fingerprint_with(self.own_adapter.as_ref())
    }
}
