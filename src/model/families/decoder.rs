//! The config keys and tensor names that most families share with Llama, and the blocks that they describe.

use serde_json::Value;

use crate::model::blocks::{
    AttentionSpec, FeedForwardSpec, GatedMlpSpec, LayerSpec, LinearSpec, MixerSpec, NormPlacement, NormSpec, QkNorms,
    SublayerSpec,
};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::rope::Rope;
use crate::model::spec::ModelSpec;
use crate::tensor::HeadShape;

const MAX_LAYERS: usize = 1024;
/// Each of these makes transformers compute something else, or read other files.
const UNSUPPORTED_KEYS: [&str; 5] = [
    "quantization_config",
    "dual_chunk_attention_config",
    "per_layer_config",
    "configuration_files",
    "transformers_weights",
];

/// These lists pair names in GGUF with those in transformers.
pub const PROJECTION_NAMES: &[(&str, &str)] = &[
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];
pub const PRE_NORM_NAMES: &[(&str, &str)] =
    &[("attn_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm")];
pub const QK_NORM_NAMES: &[(&str, &str)] = &[("attn_q_norm", "self_attn.q_norm"), ("attn_k_norm", "self_attn.k_norm")];

/// The values of keys that a config leaves out. The default is Llama's.
pub struct Defaults {
    /// Without one, the heads share the hidden size evenly.
    pub head_dim: Option<usize>,
    pub norm_epsilon: f64,
    pub rope_theta: f64,
    pub ties_head: bool,
}

impl Default for Defaults {
    fn default() -> Self {
        Self { head_dim: None, norm_epsilon: 1e-6, rope_theta: 1e4, ties_head: false }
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

/// What one layer's blocks are built from.
pub struct LayerParts {
    pub index: usize,
    hidden: usize,
    intermediate: usize,
    heads: HeadShape,
    epsilon: f32,
}

impl LayerParts {
    fn module(&self, name: &str) -> String {
        format!("model.layers.{}.{name}", self.index)
    }

    fn linear(&self, modules: &[(&str, usize)], has_bias: bool) -> LinearSpec {
        LinearSpec { modules: modules.iter().map(|&(name, outputs)| (self.module(name), outputs)).collect(), has_bias }
    }

    pub fn norm(&self, name: &str) -> NormSpec {
        NormSpec { module: self.module(name), epsilon: self.epsilon }
    }

    pub fn qk_norms(&self) -> [NormSpec; 2] {
        ["self_attn.q_norm", "self_attn.k_norm"].map(|name| self.norm(name))
    }

    pub fn attention(&self, biases: Biases, window: Option<usize>) -> AttentionSpec {
        let (heads, kv_width) = (self.heads, self.heads.kv_width());
        let qkv =
            [("self_attn.q_proj", heads.query_width()), ("self_attn.k_proj", kv_width), ("self_attn.v_proj", kv_width)];
        AttentionSpec {
            heads,
            window,
            rotates: true,
            qkv: self.linear(&qkv, biases != Biases::None),
            qk_norms: QkNorms::None,
            output: self.linear(&[("self_attn.o_proj", self.hidden)], biases == Biases::All),
        }
    }

    pub fn gated_mlp(&self) -> FeedForwardSpec {
        FeedForwardSpec::GatedMlp(GatedMlpSpec {
            intermediate: self.intermediate,
            gate: self.module("mlp.gate_proj"),
            up: self.module("mlp.up_proj"),
            down: self.linear(&[("mlp.down_proj", self.hidden)], false),
        })
    }

    /// Builds Llama's layer around `attention`: a gated MLP, and a norm before each block.
    pub fn pre_norm_layer(&self, attention: AttentionSpec) -> LayerSpec {
        let before = |name| NormPlacement::Before(self.norm(name));
        LayerSpec {
            mixer: SublayerSpec { norm: before("input_layernorm"), block: MixerSpec::Attention(attention) },
            feed_forward: SublayerSpec { norm: before("post_attention_layernorm"), block: self.gated_mlp() },
        }
    }
}

/// Describes a model that has Llama's embedding, final norm and head, around the layers that `layer` builds.
pub fn describe(
    config: Config,
    defaults: Defaults,
    layer: impl Fn(LayerParts) -> Result<LayerSpec>,
) -> Result<ModelSpec> {
    config.require("hidden_act", "silu")?;
    config.require("mlp_bias", false)?;
    config.require("rope_interleaved", false)?;
    config.require("partial_rotary_factor", 1.0)?;
    UNSUPPORTED_KEYS.into_iter().try_for_each(|key| config.require(key, Value::Null))?;
    // transformers takes null for false here.
    if let Some(value) = config.0.get("is_causal").filter(|value| **value != true) {
        return Err(ConfigError::Unsupported { key: "is_causal", value: value.clone() });
    }

    let (hidden, intermediate) = (config.size("hidden_size", None)?, config.size("intermediate_size", None)?);
    let heads = read_heads(config, hidden, defaults.head_dim)?;
    let epsilon = config.number("rms_norm_eps", defaults.norm_epsilon)? as f32;
    let layer_count = config.size("num_hidden_layers", None)?;
    if layer_count > MAX_LAYERS {
        return Err(ConfigError::invalid("num_hidden_layers", format!("at most {MAX_LAYERS}"), layer_count));
    }
    let layers = (0..layer_count).map(|index| layer(LayerParts { index, hidden, intermediate, heads, epsilon }));
    let rope = Rope::read(config, defaults.rope_theta)?;
    Ok(ModelSpec {
        hidden,
        stride: config.size("vocab_size", None)?,
        max_positions: config.size("max_position_embeddings", None)?,
        heads,
        rope,
        embedding: "model.embed_tokens.weight".to_owned(),
        head: "lm_head.weight".to_owned(),
        ties_head: config.flag("tie_word_embeddings", defaults.ties_head)?,
        layers: layers.collect::<Result<_>>()?,
        final_norm: NormSpec { module: "model.norm".to_owned(), epsilon },
    })
}

fn read_heads(config: Config, hidden: usize, default_head_dim: Option<usize>) -> Result<HeadShape> {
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
