//! SigLIP's encoder, which Gemma 3 and Idefics 3 share. It takes a square of one size, and has learned positions.

use super::parts;
use crate::model::blocks::{AttentionSpec, LayerSpec, NormKind, NormPlacement, SublayerSpec, UngatedMlpSpec};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::families::decoder::{self, Biases};
use crate::model::families::layer_parts::LayerParts;
use crate::model::families::vision_settings::ProcessorConfig;
use crate::model::vision::{PatchEmbeddingSpec, PatchOrder, PositionSpec, StepSpec, TowerSpec};

pub fn epsilon(config: Config) -> Result<f64> {
    config.number("layer_norm_eps", 1e-6)
}

pub fn patches_per_side(config: Config) -> Result<usize> {
    Ok(config.size("image_size", None)? / config.size("patch_size", None)?)
}

/// Describes the tower, whose own final norm comes before `connector`.
pub fn tower(config: Config, processor: &ProcessorConfig, merge: usize, connector: Vec<StepSpec>) -> Result<TowerSpec> {
    decoder::require_plain_heads(config)?;
    let activation = decoder::read_activation(config, "hidden_act", "gelu_pytorch_tanh")?;
    let side = patches_per_side(config)?;
    if merge == 0 || side == 0 || !side.is_multiple_of(merge) {
        let wanted = "a whole number of the squares of patches that are merged";
        return Err(ConfigError::invalid("image_size", wanted, config.0["image_size"].clone()));
    }
    let layers = parts::layers(config, "vision_model.encoder.layers", NormKind::Layer, epsilon(config)?)?;
    let layer = |&layer: &LayerParts| {
        let output = layer.linear(&[("self_attn.out_proj", layer.hidden)], true);
        let attention = AttentionSpec { rope: None, output, ..parts::attention(layer, Biases::All) };
        let up = layer.linear(&[("mlp.fc1", layer.intermediate)], true);
        let mlp = UngatedMlpSpec { up, activation, down: layer.linear(&[("mlp.fc2", layer.hidden)], true) };
        LayerSpec::new(
            SublayerSpec { norm: NormPlacement::Before(layer.norm("layer_norm1")), block: attention.into() },
            SublayerSpec { norm: NormPlacement::Before(layer.norm("layer_norm2")), block: mlp.into() },
        )
    };
    let final_norm = StepSpec::Norm(layers[0].norm("").named("vision_model.post_layernorm"));
    Ok(TowerSpec {
        width: layers[0].hidden,
        heads: layers[0].heads,
        merge,
        patches: PatchEmbeddingSpec {
            module: "vision_model.embeddings.patch_embedding",
            has_bias: true,
            side: config.size("patch_size", None)?,
            order: PatchOrder::ChannelsFirst,
            values: processor.values.clone(),
            positions: Some(PositionSpec::Square { table: "vision_model.embeddings.position_embedding.weight", side }),
        },
        rope: None,
        before_layers: Vec::new(),
        layers: layers.iter().map(layer).collect(),
        connector: [final_norm].into_iter().chain(connector).collect(),
        renames: &[
            ("vision_tower.vision_model.", "vision_model."),
            ("vision_tower.", "vision_model."),
            ("mm_input_projection_weight", "mm_input_projection.weight"),
        ],
        unread_prefixes: &["vision_model.head."],
    })
}
