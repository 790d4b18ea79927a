//! What several towers have in common.

use serde_json::{Value, json};

use crate::model::blocks::{AttentionSpec, NormKind};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::families::decoder::{self, Biases};
use crate::model::families::layer_parts::LayerParts;
use crate::tensor::{Activation, Span};

/// The axes of a patch's coordinates.
pub const Y: usize = 1;
pub const X: usize = 2;

/// Returns `defaults` with the mean and the deviation of CLIP's training images.
pub fn with_clip_statistics(mut defaults: Value) -> Value {
    defaults["image_mean"] = json!([0.48145466, 0.4578275, 0.40821073]);
    defaults["image_std"] = json!([0.26862954, 0.26130258, 0.27577711]);
    defaults
}

/// Returns the parts of each layer of a tower whose config has Llama's keys for its sizes. There is at least one.
pub fn layers(config: Config, stack: &'static str, norm_kind: NormKind, epsilon: f64) -> Result<Vec<LayerParts>> {
    let first = LayerParts {
        stack,
        index: 0,
        hidden: config.size("hidden_size", None)?,
        intermediate: config.size("intermediate_size", None)?,
        heads: decoder::read_heads(config, None)?,
        epsilon: epsilon as f32,
        norm_kind,
        activation: Activation::default(),
        has_sliding_rope: false,
    };
    Ok((0..decoder::layer_count(config)?).map(|index| LayerParts { index, ..first }).collect())
}

/// Builds attention among all patches of a tile.
pub fn attention(layer: LayerParts, biases: Biases) -> AttentionSpec {
    AttentionSpec { span: Span::CausalExceptImages, ..layer.attention(biases, None) }
}

/// Returns the frequencies of an ordinary RoPE over `width` dimensions, with the theta of a tower's axial RoPE.
pub fn frequencies(config: Config, default_theta: f64, head_dim: usize, width: usize) -> Result<Vec<f32>> {
    let parameters = Config(&config.0["rope_parameters"]);
    if parameters.0["rope_type"] != "default" {
        parameters.require("rope_type", "axial")?;
    }
    if !head_dim.is_multiple_of(4) {
        return Err(ConfigError::invalid("head_dim", "a multiple of 4 in a vision tower", head_dim));
    }
    let theta = parameters.positive("rope_theta", config.number("rope_theta", default_theta)?)?;
    let period = |pair: usize| libm::pow(f64::from(theta), f64::from((2 * pair) as f32 / width as f32)) as f32;
    Ok((0..width / 2).map(|pair| 1.0 / period(pair)).collect())
}

/// Returns the axis of each pair of a head. The first half of the pairs turn by `first`, and the others by `second`.
pub fn axes(head_dim: usize, first: usize, second: usize) -> Vec<usize> {
    [vec![first; head_dim / 4], vec![second; head_dim / 4]].concat()
}
