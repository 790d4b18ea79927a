//! A checkpoint's `config.json`. What would change the model's output and isn't supported is refused by name.

use serde_json::Value;

use super::rope::Rope;
use crate::checkpoint::{Checkpoint, LoadError};
use crate::tensor::{HeadShape, KvDtype, KvShape};

const FILE: &str = "config.json";
/// Far above any real model, and low enough that products of sizes can't overflow.
const MAX_SIZE: u64 = 1 << 24;

const MAX_LAYERS: usize = 1024;

/// The families are configurations of one decoder.
#[derive(Clone, Copy, PartialEq)]
enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    SmolLm3,
}

/// With their `model_type` and their architecture.
const FAMILIES: [(Family, &str, &str); 5] = [
    (Family::Llama, "llama", "LlamaForCausalLM"),
    (Family::Mistral, "mistral", "MistralForCausalLM"),
    (Family::Qwen2, "qwen2", "Qwen2ForCausalLM"),
    (Family::Qwen3, "qwen3", "Qwen3ForCausalLM"),
    (Family::SmolLm3, "smollm3", "SmolLM3ForCausalLM"),
];

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct LayerConfig {
    /// None if it attends to the whole sequence.
    pub window: Option<usize>,
    pub rotates: bool,
}

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub layers: Vec<LayerConfig>,
    pub qkv_bias: bool,
    pub attention_out_bias: bool,
    pub head_norms: bool,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: HeadShape,
    /// The rows of the head, which may be more than the tokenizer's ids.
    pub stride: usize,
    pub norm_epsilon: f32,
    pub rope: Rope,
    pub tied_head: bool,
    pub max_positions: usize,
}

impl ModelConfig {
    pub fn load(checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        let json: Value = checkpoint.json(FILE)?.ok_or_else(|| checkpoint.missing(FILE))?;
        Self::from_json(&json).map_err(|cause| checkpoint.error(FILE, cause))
    }

    /// The settings that change the output without changing the weights.
    pub fn identity(&self) -> String {
        let frequencies = self.rope.frequencies(self.heads.head_dim);
        serde_json::json!([self.heads.query_heads, self.heads.kv_heads, self.norm_epsilon, frequencies, self.layers])
            .to_string()
    }

    /// The position at which a row's attention, whose products run at about half the speed, costs as much as its weights.
    pub fn doubling_position(&self) -> usize {
        let weights =
            self.hidden.saturating_mul(self.heads.qkv_width() + self.heads.query_width() + 3 * self.intermediate);
        weights.div_ceil(4 * self.heads.query_width())
    }

    pub fn cache_shape(&self, dtype: KvDtype, pages: usize) -> KvShape {
        KvShape { dtype, layers: self.layers.len(), heads: self.heads, hidden: self.hidden, pages }
    }

    /// What a file leaves out has the default of its family in transformers.
    pub fn from_json(json: &Value) -> Result<Self, String> {
        let keys = Keys(json);
        let family = keys.family()?;
        keys.only("hidden_act", "silu".into())?;
        keys.only("mlp_bias", false.into())?;
        keys.only("rope_interleaved", false.into())?;
        keys.only("partial_rotary_factor", 1.0.into())?;
        keys.only("quantization_config", Value::Null)?;
        keys.only("dual_chunk_attention_config", Value::Null)?;
        keys.only("is_causal", true.into())?;
        let biased = keys.flag("attention_bias", false)? && !matches!(family, Family::Mistral | Family::Qwen2);

        let (hidden, query_heads) = (keys.size("hidden_size", None)?, keys.size("num_attention_heads", None)?);
        let kv_heads = keys.size("num_key_value_heads", Some(query_heads))?;
        let head_dim = keys.size("head_dim", Some(if family == Family::Qwen3 { 128 } else { hidden / query_heads }))?;
        if query_heads % kv_heads != 0 {
            return Err(format!("{query_heads} attention heads don't divide among {kv_heads} key-value heads"));
        }
        if head_dim == 0 || head_dim % 2 != 0 {
            return Err(format!("`head_dim` must be even and positive; got {head_dim}"));
        }
        let rope_key = if keys.0["rope_parameters"].is_null() { "rope_scaling" } else { "rope_parameters" };
        let theta = if family == Family::SmolLm3 { 2e6 } else { 1e4 };
        Ok(Self {
            layers: keys.layers(family)?,
            qkv_bias: biased || family == Family::Qwen2,
            attention_out_bias: biased,
            head_norms: family == Family::Qwen3,
            hidden,
            intermediate: keys.size("intermediate_size", None)?,
            heads: HeadShape { query_heads, kv_heads, head_dim },
            stride: keys.size("vocab_size", None)?,
            norm_epsilon: keys.read("rms_norm_eps", "a number", Some(1e-6), Value::as_f64)? as f32,
            rope: Rope::parse(keys.read("rope_theta", "a number", Some(theta), Value::as_f64)?, &keys.0[rope_key])?,
            tied_head: keys.flag("tie_word_embeddings", family == Family::SmolLm3)?,
            max_positions: keys.size("max_position_embeddings", None)?,
        })
    }
}

struct Keys<'a>(&'a Value);

impl Keys<'_> {
    fn family(&self) -> Result<Family, String> {
        let (kind, architecture) = (&self.0["model_type"], &self.0["architectures"][0]);
        let known =
            FAMILIES.iter().find(|(_, known, name)| kind == known && (architecture.is_null() || architecture == name));
        known.map(|(family, ..)| *family).ok_or_else(|| {
            let name = if architecture.is_null() { kind } else { architecture };
            format!("the architecture {name} is not supported (only {})", FAMILIES.map(|(.., name)| name).join(", "))
        })
    }

    fn layers(&self, family: Family) -> Result<Vec<LayerConfig>, String> {
        let count = self.size("num_hidden_layers", None)?;
        if count > MAX_LAYERS {
            return Err(format!("`num_hidden_layers` must be at most {MAX_LAYERS}; got {count}"));
        }
        let windowed =
            family == Family::Mistral || (family != Family::Llama && self.flag("use_sliding_window", false)?);
        let window = match self.0.get("sliding_window").filter(|_| windowed) {
            None => (windowed && family != Family::SmolLm3).then_some(4096),
            Some(Value::Null) => None,
            Some(_) => Some(self.size("sliding_window", None)?),
        };
        let first_windowed = self.read("max_window_layers", "a count", Some(28), Value::as_u64)?;
        let unrotated_interval = self.size("no_rope_layer_interval", Some(4))?;
        let layer = |index: usize| {
            let rotates = match self.of_layer("no_rope_layers", index)? {
                _ if family != Family::SmolLm3 => true,
                Some(flag) => *flag != 0 && *flag != false,
                None => !(index + 1).is_multiple_of(unrotated_interval),
            };
            let slides = match (self.of_layer("layer_types", index)?, family) {
                (Some(kind), _) if kind == "full_attention" => false,
                (Some(kind), _) if kind == "sliding_attention" && window.is_some() => true,
                (Some(kind), _) => return Err(format!("{kind} in `layer_types` is not supported with these settings")),
                (None, Family::Qwen2 | Family::Qwen3) => index as u64 >= first_windowed,
                (None, Family::SmolLm3) => !rotates,
                (None, Family::Llama | Family::Mistral) => true,
            };
            Ok(LayerConfig { window: window.filter(|_| slides), rotates })
        };
        (0..count).map(layer).collect()
    }

    /// A layer's entry in the list `key`, if there is such a list.
    fn of_layer(&self, key: &str, index: usize) -> Result<Option<&Value>, String> {
        let list = Some(&self.0[key]).filter(|list| !list.is_null());
        list.map(|list| list.get(index).ok_or_else(|| format!("`{key}` has no entry for layer {index}"))).transpose()
    }

    fn flag(&self, key: &str, default: bool) -> Result<bool, String> {
        self.read(key, "true or false", Some(default), Value::as_bool)
    }

    fn read<T>(
        &self,
        key: &str,
        wanted: &str,
        default: Option<T>,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<T, String> {
        match &self.0[key] {
            Value::Null => default.ok_or_else(|| format!("`{key}` is missing")),
            value => read(value).ok_or_else(|| format!("`{key}` must be {wanted}; got {value}")),
        }
    }

    fn size(&self, key: &str, default: Option<usize>) -> Result<usize, String> {
        let size =
            |value: &Value| value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size)).map(|size| size as usize);
        self.read(key, &format!("an integer from 1 to {MAX_SIZE}"), default, size)
    }

    /// Refuses any value of `key` but `supported`.
    fn only(&self, key: &str, supported: Value) -> Result<(), String> {
        let value = &self.0[key];
        let same_number = value.as_f64().is_some_and(|number| supported.as_f64() == Some(number));
        if value.is_null() || *value == supported || same_number {
            Ok(())
        } else {
            Err(format!("`{key}` {value} is not supported"))
        }
    }
}
