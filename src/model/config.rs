//! A checkpoint's `config.json`. What would change the model's output and isn't supported is refused by name.

use serde_json::Value;

use super::rope::Rope;
use crate::checkpoint::{Checkpoint, LoadError};
use crate::tensor::HeadShape;

const FILE: &str = "config.json";
/// Far above any real model, and low enough that products of sizes can't overflow.
const MAX_SIZE: u64 = 1 << 24;

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub layers: usize,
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
        Self::parse(&Keys(&json)).map_err(|cause| checkpoint.error(FILE, cause))
    }

    /// The settings that change the output without changing the weights.
    pub fn identity(&self) -> String {
        let frequencies = self.rope.frequencies(self.heads.head_dim);
        serde_json::json!([self.heads.query_heads, self.heads.kv_heads, self.norm_epsilon, frequencies]).to_string()
    }

    fn parse(keys: &Keys) -> Result<Self, String> {
        let architecture = &keys.0["architectures"][0];
        if keys.0["model_type"] != "llama" || !(architecture.is_null() || architecture == "LlamaForCausalLM") {
            let name = if architecture.is_null() { &keys.0["model_type"] } else { architecture };
            return Err(format!("the architecture {name} is not supported (only LlamaForCausalLM)"));
        }
        keys.only("hidden_act", "silu".into())?;
        keys.only("attention_bias", false.into())?;
        keys.only("mlp_bias", false.into())?;
        keys.only("rope_interleaved", false.into())?;
        keys.only("partial_rotary_factor", 1.0.into())?;
        keys.only("quantization_config", Value::Null)?;

        let (hidden, query_heads) = (keys.size("hidden_size", None)?, keys.size("num_attention_heads", None)?);
        let kv_heads = keys.size("num_key_value_heads", Some(query_heads))?;
        let head_dim = keys.size("head_dim", Some(hidden / query_heads))?;
        if query_heads % kv_heads != 0 {
            return Err(format!("{query_heads} attention heads don't divide among {kv_heads} key-value heads"));
        }
        if head_dim == 0 || head_dim % 2 != 0 {
            return Err(format!("`head_dim` must be even and positive; got {head_dim}"));
        }
        let rope_key = if keys.0["rope_parameters"].is_null() { "rope_scaling" } else { "rope_parameters" };
        Ok(Self {
            layers: keys.size("num_hidden_layers", None)?,
            hidden,
            intermediate: keys.size("intermediate_size", None)?,
            heads: HeadShape { query_heads, kv_heads, head_dim },
            stride: keys.size("vocab_size", None)?,
            norm_epsilon: keys.read("rms_norm_eps", "a number", Some(1e-6), Value::as_f64)? as f32,
            rope: Rope::parse(keys.read("rope_theta", "a number", Some(1e4), Value::as_f64)?, &keys.0[rope_key])?,
            tied_head: keys.read("tie_word_embeddings", "true or false", Some(false), Value::as_bool)?,
            max_positions: keys.size("max_position_embeddings", None)?,
        })
    }
}

struct Keys<'a>(&'a Value);

impl Keys<'_> {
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
