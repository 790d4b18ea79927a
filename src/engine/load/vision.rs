//! Loads a multimodal model's vision tower. A model whose tower can't be served still serves text.

use xxhash_rust::xxh3::xxh3_64;

use super::LoadOptions;
use super::sources::Sources;
use crate::backend::{Backend, OptionalOp};
use crate::chat::{ChatModel, ChatTemplate};
use crate::checkpoint::{LoadError, Weights};
use crate::engine::info::ImageInput;
use crate::model::{Architecture, ModelSpec, Tower, TowerSpec, VisionSpec};
use crate::tensor::KvDtype;
use crate::text::Tokenizer;

/// What loading a tower's weights takes, whether at start-up or in an update.
pub(super) struct TowerLayout {
    pub spec: TowerSpec,
    /// The identity of the tower's and the processor's settings.
    pub settings: String,
    /// The identity of the processor's own chat template.
    template: String,
    pub bidirectional_rows: usize,
}

/// Reads everything but the weights, or says why the model takes no images.
pub(super) fn read(
    sources: &Sources,
    architecture: &Architecture,
    (tokenizer, text_template): (&Tokenizer, Option<&ChatTemplate>),
    backend: &impl Backend,
    options: &LoadOptions,
) -> Result<(TowerLayout, ImageInput), LoadError> {
    if !architecture.has_vision_config() {
        return Err(LoadError::new("it has no vision tower"));
    }
    if options.language_model_only {
        return Err(LoadError::new("it was loaded with --language-model-only"));
    }
    backend.check_op(OptionalOp::Images)?;
    let VisionSpec { tower, processor, bidirectional_rows, identity } =
        architecture.read_vision(sources.of_image_processor()?, tokenizer)?;
    let template = ChatTemplate::of_processor(sources.of_template()?, tokenizer, &options.template)?;
    let template = template.filter(|own| text_template.is_none_or(|other| own.source() != other.source()));
    let layout = TowerLayout {
        spec: tower,
        settings: identity,
        template: template.as_ref().map_or("", ChatTemplate::identity).to_owned(),
        bidirectional_rows,
    };
    let chat = template.map(|template| ChatModel::new(Some(template), tokenizer));
    Ok((layout, ImageInput { processor, chat }))
}

impl TowerLayout {
    pub fn weight_bytes(&self, weights: &Weights) -> usize {
        weights.of_vision_tower(&[]).map_or(0, |tower| tower.loaded_bytes(|_| None, Default::default(), None))
    }

    /// Returns `None` if `weights` have no tensor of a tower.
    pub fn load<B: Backend>(
        &self,
        backend: &mut B,
        weights: &Weights,
        text: &ModelSpec,
        kv_dtype: KvDtype,
    ) -> Result<Option<Tower<B>>, LoadError> {
        let weights = weights.of_vision_tower(self.spec.renames);
        weights.map(|weights| Tower::load(backend, &weights, &self.spec, text, kv_dtype)).transpose()
    }

    /// Extends the language model's `fingerprint` for a reply that used the tower whose weights have `digest`.
    pub fn fingerprint(&self, fingerprint: &str, digest: u128) -> String {
        let text = format!("{digest:x}\n{}\n{}", self.settings, self.template);
        format!("{fingerprint}-vision-{:016x}", xxh3_64(text.as_bytes()))
    }
}
