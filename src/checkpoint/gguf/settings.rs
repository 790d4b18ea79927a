//! Translates a GGUF file's metadata back into the Hugging Face config files that it was converted from.

use std::ops::Deref;

use serde_json::{Value, json};

use super::header::Header;
use super::tokenizer::Vocabulary;
use crate::tensor::StoredTensor;

/// The tensors that hold a divisor for each RoPE frequency. Llama 3 and Gemma 4 use the first, and LongRoPE the other
/// two.
pub const ROPE_TENSORS: [&str; 3] = ["rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"];
/// A GGUF file names only one of its model's end tokens, so these count as end tokens too if they are control tokens.
const USUAL_ENDS: [&str; 5] = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>"];
/// These tokens end a reply only in the given architecture. For example, gpt-oss keeps generating after `<|end|>`.
const OWN_ENDS: [(&str, &[&str]); 4] = [
    ("gemma3", &["<end_of_turn>"]),
    ("gemma4", &["<turn|>", "<|tool_response>"]),
    ("gpt-oss", &["<|return|>", "<|call|>"]),
    ("phi3", &["<|end|>"]),
];

/// Identifies a GGUF file's model family. The name alone isn't enough, because families that differ only in having a
/// sliding window or experts share one.
#[derive(Clone, Copy, PartialEq)]
pub struct GgufArchitecture<'a> {
    pub name: &'a str,
    pub has_sliding_window: bool,
    pub has_experts: bool,
}

impl Header {
    fn get(&self, key: &str) -> &Value {
        self.metadata.get(key).unwrap_or(&Value::Null)
    }

    pub fn architecture(&self) -> GgufArchitecture<'_> {
        GgufArchitecture {
            name: self.architecture_name(),
            has_sliding_window: !self.sliding_window().is_null(),
            has_experts: self.of_model("expert_count").as_u64() > Some(0),
        }
    }

    fn architecture_name(&self) -> &str {
        self.get("general.architecture").as_str().unwrap_or_default()
    }

    fn of_model(&self, key: &str) -> &Value {
        self.get(&format!("{}.{key}", self.architecture_name()))
    }

    fn size(&self, key: &str) -> Result<u64, String> {
        let size = self.of_model(key).as_u64().filter(|&size| size > 0);
        size.ok_or_else(|| {
            format!("`{}.{key}` must be a positive integer; got {}", self.architecture_name(), self.of_model(key))
        })
    }

    pub fn head_dim(&self) -> Result<u64, String> {
        let even_share = self.size("embedding_length")? / self.size("attention.head_count")?;
        Ok(self.of_model("attention.key_length").as_u64().unwrap_or(even_share))
    }

    fn sliding_window(&self) -> &Value {
        let size = self.of_model("attention.sliding_window");
        if *size == 0 { &Value::Null } else { size }
    }

    /// Returns the number of decoder layers, not counting multi-token prediction (MTP) layers.
    fn layers(&self) -> Result<u64, String> {
        Ok(self.size("block_count")?.saturating_sub(self.of_model("nextn_predict_layers").as_u64().unwrap_or(0)))
    }

    pub fn only_drafts(&self, tensor: &str) -> bool {
        let layer = tensor.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
        matches!((layer, self.layers(), self.size("block_count")), (Some(layer), Ok(own), Ok(all)) if (own..all).contains(&layer))
    }

    fn rope_scaling(&self, parts: &[impl Deref<Target = [u8]>], pairs: u64) -> Result<Value, String> {
        let divisors = |name: &str| match self.tensors.iter().find(|tensor| tensor.name == name) {
            None => Ok(None),
            Some(tensor) if tensor.shape == [pairs as usize] => Ok(Some(
                StoredTensor::new(tensor.encoding, 1, tensor.shape[0], &parts[tensor.part][tensor.bytes.clone()])
                    .values(),
            )),
            Some(_) => Err(format!("{name} must have one value for each pair of a head's dimensions")),
        };
        let [all, short, long] = ROPE_TENSORS.map(divisors);
        let setting = |key: &str| self.of_model(&format!("rope.scaling.{key}"));
        let factor = if setting("factor").is_null() { self.of_model("rope.scale_linear") } else { setting("factor") };
        Ok(match (all?, long?, setting("type").as_str()) {
            (Some(divisors), ..) => json!({"rope_type": "divisors", "divisors": divisors}),
            (_, Some(long), _) => {
                json!({"rope_type": "longrope", "short_factor": short?, "long_factor": long, "attention_factor": setting("attn_factor")})
            }
            (.., Some("none")) => Value::Null,
            (.., None) if factor.is_null() => Value::Null,
            (.., Some("yarn")) => json!({
                "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": setting("original_context_length"),
                "beta_fast": setting("yarn_beta_fast"), "beta_slow": setting("yarn_beta_slow"),
                "attention_factor": setting("yarn_attn_factor"), "truncate": setting("yarn_truncate"),
            }),
            (.., kind) => json!({"rope_type": kind.unwrap_or("linear"), "factor": factor}),
        })
    }

    /// Builds `config.json` from the keys that all architectures share. Its `gguf` field holds all of this
    /// architecture's keys, so that a family can read the ones specific to it.
    pub fn model_config(&self, parts: &[impl Deref<Target = [u8]>]) -> Result<Value, String> {
        let head_dim = self.head_dim()?;
        let prefix = format!("{}.", self.architecture_name());
        let rotated = self.of_model("rope.dimension_count").as_u64().unwrap_or(head_dim);
        let tensor = |name: &str| self.tensors.iter().find(|tensor| tensor.name == name);
        let own = self
            .metadata
            .iter()
            .filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?.to_owned(), value.clone())));
        let layer_type = |slides: &Value| if *slides == true { "sliding_attention" } else { "full_attention" };
        Ok(json!({
            "gguf": Value::Object(own.collect()),
            "hidden_size": self.size("embedding_length")?,
            "intermediate_size": self.of_model("feed_forward_length"),
            "num_hidden_layers": self.layers()?,
            "layer_types": self.of_model("attention.sliding_window_pattern").as_array().map(|all| Vec::from_iter(all.iter().map(layer_type))),
            "num_experts": self.of_model("expert_count"),
            "num_experts_per_tok": self.of_model("expert_used_count"),
            "moe_intermediate_size": self.of_model("expert_feed_forward_length"),
            "final_logit_softcapping": self.of_model("final_logit_softcapping"),
            // Adding 0.5 ensures that `factor * head_dim` truncates to `rotated` despite rounding errors.
            "partial_rotary_factor": (rotated != head_dim).then(|| (rotated as f64 + 0.5) / head_dim as f64),
            "original_max_position_embeddings": self.of_model("rope.scaling.original_context_length"),
            "num_attention_heads": self.size("attention.head_count")?,
            "num_key_value_heads": self.of_model("attention.head_count_kv"),
            "head_dim": head_dim,
            "max_position_embeddings": self.size("context_length")?,
            "rms_norm_eps": self.of_model("attention.layer_norm_rms_epsilon"),
            "rope_theta": self.of_model("rope.freq_base").as_f64().unwrap_or(1e4),
            "rope_scaling": self.rope_scaling(parts, rotated / 2)?,
            "sliding_window": self.sliding_window(),
            "is_causal": *self.of_model("attention.causal") != false,
            "vocab_size": tensor("token_embd.weight").ok_or("it has no tensor token_embd.weight")?.shape[0],
            "tie_word_embeddings": tensor("output.weight").is_none(),
            "attention_bias": tensor("blk.0.attn_q.bias").is_some(),
            "attention_k_eq_v": (0..self.layers()?.min(self.tensors.len() as u64)).any(|layer| {
                tensor(&format!("blk.{layer}.attn_k.weight")).is_some() && tensor(&format!("blk.{layer}.attn_v.weight")).is_none()
            }),
        }))
    }

    pub fn tokenizer_config(&self, vocabulary: &Vocabulary) -> Value {
        // llama.cpp adds the BOS token to chats itself, so some exporters remove it from the template. We put it back.
        let with_start = |template: &str| match vocabulary.added("bos") {
            Some((_, text)) if !template.contains("bos_token") && !template.contains(text) => {
                ["{{ bos_token }}", template].concat()
            }
            _ => template.to_owned(),
        };
        let mut config = json!({"chat_template": self.get("tokenizer.chat_template").as_str().map(with_start)});
        for (name, role) in
            [("bos_token", "bos"), ("eos_token", "eos"), ("unk_token", "unknown"), ("pad_token", "padding")]
        {
            if let Some((_, text)) = vocabulary.named(role) {
                config[name] = text.into();
            }
        }
        config
    }

    pub fn generation_config(&self, vocabulary: &Vocabulary) -> Value {
        let named = ["eos", "eot", "eom"].into_iter().filter_map(|role| Some(vocabulary.named(role)?.0));
        let usual = USUAL_ENDS.into_iter().filter_map(|end| vocabulary.control_id(end));
        let own = OWN_ENDS.iter().filter(|(name, _)| *name == self.architecture_name()).flat_map(|(_, ends)| *ends);
        let usual = usual.chain(own.filter_map(|end| vocabulary.id(end)));
        let sampling = |key: &str| self.get(&format!("general.sampling.{key}"));
        json!({
            "eos_token_id": named.chain(usual).collect::<std::collections::BTreeSet<_>>(),
            "suppress_tokens": self.get("tokenizer.ggml.suppress_tokens"),
            "temperature": sampling("temp"),
            "top_k": sampling("top_k"),
            "top_p": sampling("top_p"),
            "min_p": sampling("min_p"),
            "repetition_penalty": sampling("penalty_repeat"),
        })
    }
}
