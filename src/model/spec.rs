//! A whole model as plain data: what a family makes of a config, before any weight is read.

use serde_json::json;

use super::blocks::{KvGroups, LayerSpec, NormSpec};
use super::rope::Rope;
use crate::tensor::HeadShape;

pub struct ModelSpec {
    pub hidden: usize,
    /// Counts the rows of the head, which may be more than the tokenizer's ids.
    pub stride: usize,
    pub max_positions: usize,
    pub(super) heads: HeadShape,
    pub(super) rope: Rope,
    /// The names of the embedding's and the head's tensors.
    pub(super) embedding: String,
    pub(super) head: String,
    /// The config says that the head is the embedding, which may be stored under either name.
    pub(super) ties_head: bool,
    pub(super) layers: Vec<LayerSpec>,
    pub(super) final_norm: NormSpec,
}

impl ModelSpec {
    /// States the settings that change the output without changing the weights, for the fingerprint.
    ///
    /// Users store fingerprints, so a new setting may show here only for models that use it.
    pub fn identity(&self) -> String {
        let (HeadShape { query_heads, kv_heads, .. }, epsilon) = (self.heads, self.final_norm.epsilon);
        let layers: Vec<_> = self.layers.iter().map(LayerSpec::identity).collect();
        json!([query_heads, kv_heads, epsilon, self.rope_frequencies(), layers]).to_string()
    }

    /// Returns the position at which a row's attention costs as much as its weights.
    pub fn doubling_position(&self) -> usize {
        let costs = || self.layers.iter().map(|layer| layer.cost(self.hidden));
        let weights = costs().map(|cost| cost.weights).fold(0, usize::saturating_add);
        // Attention's products run at about half the speed of the weights'.
        weights.div_ceil(2 * costs().map(|cost| cost.per_position).sum::<usize>())
    }

    pub(super) fn rope_frequencies(&self) -> Vec<f32> {
        self.rope.frequencies(self.heads.head_dim)
    }

    pub(super) fn kv_groups(&self) -> KvGroups {
        let mut groups = KvGroups::default();
        self.layers
            .iter()
            .filter_map(|layer| layer.mixer.block.kv_heads())
            .for_each(|heads| _ = groups.add_layer(heads));
        groups
    }
}
