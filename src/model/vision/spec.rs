//! A model's vision tower and image processor as plain data. A family builds them from the checkpoint's settings.

use super::patches::PatchEmbeddingSpec;
use super::steps::StepSpec;
use crate::images::{ImageProcessor, TileCost};
use crate::model::blocks::LayerSpec;
use crate::tensor::{HeadShape, PageFormat, RopeLayout};

/// A tile goes through each layer in chunks of about this many patches. That is enough for efficient matmuls.
const CHUNK_PATCHES: usize = 256;
/// The buffers of one chunk take at most this many values for each patch and each column of the tower's widest rows.
const CHUNK_BUFFERS: usize = 12;

pub struct VisionSpec {
    pub tower: TowerSpec,
    pub processor: ImageProcessor,
    /// The most rows of one tile that attend to each other in the language model.
    pub bidirectional_rows: usize,
    /// The settings that affect the output but aren't in the weights, as text for the fingerprint.
    pub identity: String,
}

pub struct TowerSpec {
    pub width: usize,
    pub heads: HeadShape,
    /// A square of this many patches on each side gives one row of features.
    pub merge: usize,
    pub patches: PatchEmbeddingSpec,
    /// The frequency of each pair of a head's dimensions, for a tower that has RoPE.
    pub rope: Option<(Vec<f32>, RopeLayout)>,
    pub before_layers: Vec<StepSpec>,
    pub layers: Vec<LayerSpec>,
    /// These steps make the language model's rows of the last layer's.
    pub connector: Vec<StepSpec>,
    /// Replacements for stored tensor names, as `(stored, ours)` pairs of substrings.
    pub renames: &'static [(&'static str, &'static str)],
    /// Tensors with these prefixes may be stored, but don't affect the features.
    pub unread_prefixes: &'static [&'static str],
}

impl TowerSpec {
    /// A chunk has whole squares of patches, so that the connector can take it alone.
    pub(super) fn chunk_patches(&self) -> usize {
        CHUNK_PATCHES.next_multiple_of(self.merge * self.merge)
    }

    /// Returns a function from a tile's rows of features to its cost. `text_row` counts the multiply-adds of a row of
    /// the language model, whose width is `hidden`.
    pub fn cost(&self, text_row: usize, hidden: usize) -> impl Fn(usize) -> TileCost + use<> {
        let costs = || self.layers.iter().map(|layer| layer.cost(self.width));
        let per_patch: usize = costs().map(|cost| cost.weights).sum();
        let per_pair: usize = costs().map(|cost| cost.per_position).sum();
        let square = self.merge * self.merge;
        let heads = self.heads;
        let cached_values = heads.kv_heads * (heads.head_dim + PageFormat::value_width(heads));
        // Each thread also has a few rows of attention scores, which the last term covers.
        let values_per_patch = 2 * self.width + heads.qkv_width() + cached_values + 512;
        let widest = (per_patch / self.layers.len() / self.width).max(self.patches.inputs()).max(hidden);
        let chunk_values = CHUNK_BUFFERS * self.chunk_patches() * widest;
        move |rows| {
            let patches = rows * square;
            let multiply_adds = patches.saturating_mul(per_patch + patches * per_pair);
            TileCost {
                rows: multiply_adds.div_ceil(text_row),
                working_bytes: (patches * values_per_patch + chunk_values) * size_of::<f32>(),
                feature_bytes: rows * hidden * size_of::<f32>(),
            }
        }
    }
}
