//! Finds out which tasks a checkpoint serves, from its class, its modules and its tensors.

use std::sync::Arc;

use super::classes::Class;
use super::{Architecture, CONFIG_FILE};
use crate::checkpoint::{Checkpoint, LoadError, Weights};
use crate::model::config::{ConfigError, Result as ConfigResult};
use crate::model::heads::{EmbeddingSettings, Head, HeadSource, HeadSpec, Tasks, sentence_transformers};
use crate::text::Tokenizer;

impl Architecture {
    /// Reads what the class has in place of an LM head.
    pub(super) fn read_head(&mut self, checkpoint: &Checkpoint) -> Result<(), LoadError> {
        if self.class == Class::Causal {
            return Ok(());
        }
        self.spec.drop_lm_head();
        if self.class == Class::Bare {
            return Ok(());
        }
        let refusal = |cause: ConfigError| checkpoint.error(CONFIG_FILE, cause);
        self.head_config.saved_activation = sentence_transformers::read_activation(checkpoint)?;
        let head = self.head_config.own_head(self.class == Class::TokenClassifier).map_err(refusal)?;
        if !matches!(head.source, HeadSource::Score { .. }) && self.spec.logit_function.is_some() {
            let cause = "`classifier_from_token` is not supported for a model that scales or caps its logits";
            return Err(checkpoint.error(CONFIG_FILE, cause));
        }
        self.head = Some(head);
        Ok(())
    }

    /// Returns `None` unless the checkpoint is an embedding model. `modules` may have sentence-transformers' files.
    pub fn read_embedding(&self, modules: &Checkpoint) -> Result<Option<EmbeddingSettings>, LoadError> {
        let normalizes = match self.class {
            Class::Causal => sentence_transformers::read_normalization(modules)?,
            // vLLM normalizes the embeddings of a model that lists no modules.
            Class::Bare => sentence_transformers::read_normalization(modules)?.or(Some(true)),
            Class::SequenceClassifier | Class::TokenClassifier => None,
        };
        let settings = normalizes.map(|normalizes| self.head_config.embedding(normalizes));
        settings.transpose().map_err(|cause| modules.error(CONFIG_FILE, cause))
    }

    /// Decides the model's tasks. `embedding` is the result of [`Self::read_embedding`].
    ///
    /// Embedding models often name a causal class, although they were saved without its LM head. Only the weights
    /// show that.
    pub fn settle_tasks(
        &mut self,
        weights: &Weights,
        embedding: Result<Option<EmbeddingSettings>, LoadError>,
    ) -> Result<Tasks, LoadError> {
        let claims_embeddings = !matches!(embedding, Ok(None));
        let stores_lm_head = !weights.is_bare() && (self.spec.ties_head || weights.has(&self.spec.head));
        if self.spec.has_lm_head && claims_embeddings && !stores_lm_head {
            self.spec.drop_lm_head();
        }
        let generates = self.spec.has_lm_head;
        let embedding = match embedding {
            Err(error) if generates => {
                tracing::warn!("the model generates, but gives no embeddings: {error}");
                None
            }
            read => read?,
        };
        let head = self.head.as_ref().map(|head| Arc::clone(&head.settings));
        Ok(Tasks { generates, head, embedding: embedding.map(Arc::new) })
    }

    /// Loads a classifier's head. Call this before the network is loaded, which reports the tensors that nothing read.
    pub fn load_head(&self, weights: &Weights, tokenizer: &Tokenizer) -> Result<Option<Head>, LoadError> {
        self.head.as_ref().map(|head| head.load(weights, "", &self.spec, tokenizer)).transpose()
    }

    /// Returns true if weights that were saved with the config of `update` can serve this model's tasks.
    pub fn has_heads_of(&self, update: &Self) -> bool {
        self.head == update.head && (update.spec.has_lm_head || !self.spec.has_lm_head)
    }

    /// Describes the `score` of an adapter. If its task type doesn't say `is_per_token`, the model's class decides.
    pub(in crate::model) fn adapter_head(&self, labels: usize, is_per_token: Option<bool>) -> ConfigResult<HeadSpec> {
        self.head_config.adapter_head(labels, is_per_token.unwrap_or(self.class == Class::TokenClassifier))
    }
}
