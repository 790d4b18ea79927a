//! The config keys and tensor names that most families share with Llama, and the blocks that they describe.

use serde_json::Value;

use super::layer_parts::LayerParts;
use crate::model::blocks::{LayerSpec, NormKind, NormSpec};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::quantized::QuantizedFormat;
use crate::model::rope::{PartialRotary, Rope};
use crate::model::spec::ModelSpec;
use crate::tensor::{Activation, HeadShape, Pointwise};

const MAX_LAYERS: usize = 1024;
/// Each of these makes transformers compute something else, or read other files.
const UNSUPPORTED_KEYS: [&str; 4] =
    ["dual_chunk_attention_config", "per_layer_config", "configuration_files", "transformers_weights"];

/// A family's defaults for missing config keys, and its properties that no key states. [`Default`] gives Llama's.
pub struct ConfigDefaults {
    /// If this is `None`, the default is the hidden size divided by the number of attention heads.
    pub head_dim: Option<usize>,
    pub norm_epsilon: f64,
    pub rope_theta: f64,
    pub ties_head: bool,
    pub partial_rotary: PartialRotary,
    /// The RoPE of full layers and that of sliding layers, for a family in which they differ.
    pub ropes: Option<Vec<Rope>>,
    pub activation: Activation,
    pub norm_kind: NormKind,
}

impl Default for ConfigDefaults {
    fn default() -> Self {
        Self {
            head_dim: None,
            norm_epsilon: 1e-6,
            rope_theta: 1e4,
            ties_head: false,
            partial_rotary: PartialRotary::default(),
            ropes: None,
            activation: Activation::default(),
            norm_kind: NormKind::default(),
        }
    }
}

/// Says which of attention's projections have a bias.
#[derive(Clone, Copy, PartialEq)]
pub enum Biases {
    None,
    Qkv,
    All,
}

impl Biases {
    pub fn from_attention_bias(config: Config) -> Result<Self> {
        Ok(if config.flag("attention_bias", false)? { Self::All } else { Self::None })
    }
}

/// Describes a model that has Llama's embedding, final norm and head, around the layers that `layer` builds.
pub fn describe(
    config: Config,
    config_defaults: ConfigDefaults,
    layer: impl FnMut(LayerParts) -> Result<LayerSpec>,
) -> Result<ModelSpec> {
    match config_defaults.activation {
        Activation::Gelu => config.require("hidden_activation", "gelu_pytorch_tanh")?,
        _ => config.require("hidden_act", "silu")?,
    }
    config.require("mlp_bias", false)?;
    config.require("rope_interleaved", false)?;
    if config_defaults.partial_rotary == PartialRotary::Whole {
        config.require("partial_rotary_factor", 1.0)?;
    }
    UNSUPPORTED_KEYS.into_iter().try_for_each(|key| config.require(key, Value::Null))?;
    // transformers treats a null `is_causal` as false, so null is refused too.
    if let Some(value) = config.0.get("is_causal").filter(|value| **value != true) {
        return Err(ConfigError::Unsupported { key: "is_causal", value: value.clone() });
    }

    let hidden = config.size("hidden_size", None)?;
    let intermediate = config.size("intermediate_size", None)?;
    let heads = read_heads(config, config_defaults.head_dim)?;
    let epsilon = config.number("rms_norm_eps", config_defaults.norm_epsilon)? as f32;
    let activation = config_defaults.activation;
    let norm_kind = config_defaults.norm_kind;
    let has_sliding_rope = config_defaults.ropes.is_some();
    let parts = |index| LayerParts {
        stack: "model.layers",
        index,
        hidden,
        intermediate,
        heads,
        epsilon,
        norm_kind,
        activation,
        has_sliding_rope,
    };
    let layers = (0..layer_count(config)?).map(parts).map(layer);
    let shared_rope =
        || Ok(vec![Rope::read(config, config_defaults.rope_theta, heads.head_dim, config_defaults.partial_rotary)?]);
    Ok(ModelSpec {
        ropes: config_defaults.ropes.map_or_else(shared_rope, Ok)?,
        hidden,
        stride: config.size("vocab_size", None)?,
        max_positions: config.size("max_position_embeddings", None)?,
        heads,
        embedding: "model.embed_tokens.weight".to_owned(),
        head: "lm_head.weight".to_owned(),
        ties_head: config.flag("tie_word_embeddings", config_defaults.ties_head)?,
        has_lm_head: true,
        embedding_scale: None,
        position_table: None,
        layer_inputs: None,
        layers: layers.collect::<Result<_>>()?,
        final_norm: NormSpec { module: "model.norm".to_owned(), epsilon, kind: norm_kind },
        logit_function: None,
        quantized: QuantizedFormat::read(config)?,
        unread_tensors: Vec::new(),
    })
}

pub fn layer_count(config: Config) -> Result<usize> {
    match config.size("num_hidden_layers", None)? {
        count @ ..=MAX_LAYERS => Ok(count),
        count => Err(ConfigError::invalid("num_hidden_layers", format!("at most {MAX_LAYERS}"), count)),
    }
}

pub fn read_heads(config: Config, default_head_dim: Option<usize>) -> Result<HeadShape> {
    let hidden = config.size("hidden_size", None)?;
    let query_heads = config.size("num_attention_heads", None)?;
    let kv_heads = config.size("num_key_value_heads", Some(query_heads))?;
    let head_dim = config.size("head_dim", default_head_dim.or(Some(hidden / query_heads)))?;
    if query_heads % kv_heads != 0 {
        return Err(ConfigError::UnevenHeads { query_heads, kv_heads });
    }
    if head_dim == 0 || head_dim % 2 != 0 {
        return Err(ConfigError::invalid("head_dim", "even and positive", head_dim));
    }
    Ok(HeadShape { query_heads, kv_heads, head_dim })
}

/// For a family whose heads always have their own keys and split the hidden size evenly, refuses any other shape.
pub fn require_plain_heads(config: Config) -> Result<()> {
    let hidden = config.size("hidden_size", None)?;
    let heads = config.size("num_attention_heads", None)?;
    if !hidden.is_multiple_of(heads) {
        return Err(ConfigError::invalid(
            "num_attention_heads",
            format!("a divisor of the hidden size {hidden}"),
            heads,
        ));
    }
    config.require("num_key_value_heads", heads)?;
    config.require("head_dim", hidden / heads)
}

/// Reads the activation of an ungated MLP, by its name in transformers.
pub fn read_activation(config: Config, key: &'static str, default: &str) -> Result<Pointwise> {
    let value = &config.0[key];
    match if value.is_null() { Some(default) } else { value.as_str() } {
        Some("gelu" | "gelu_python") => Ok(Pointwise::ErfGelu),
        Some("gelu_new" | "gelu_fast" | "gelu_pytorch_tanh") => Ok(Pointwise::Gelu),
        Some("silu" | "swish") => Ok(Pointwise::Silu),
        _ => Err(ConfigError::Unsupported { key, value: value.clone() }),
    }
}
