//! Translates a GGUF file's metadata into the settings files that it was made from.

use serde_json::{Value, json};

use super::header::Header;
use super::tokenizer::Vocabulary;
use crate::tensor::StoredTensor;

/// The tensor that holds the divisor of each frequency in Llama 3's RoPE scaling.
pub const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// A GGUF file names only one of its model's end tokens, so these count as end tokens too if they are control tokens.
const USUAL_ENDS: [&str; 5] = ["<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>"];

/// Tells one family's GGUF files from another's. Families that differ only by a window share a name.
#[derive(Clone, Copy, PartialEq)]
pub struct GgufArchitecture<'a> {
    pub name: &'a str,
    pub has_sliding_window: bool,
}

impl Header {
    fn get(&self, key: &str) -> &Value {
        self.metadata.get(key).unwrap_or(&Value::Null)
    }

    pub fn architecture(&self) -> GgufArchitecture<'_> {
        GgufArchitecture { name: self.architecture_name(), has_sliding_window: !self.sliding_window().is_null() }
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
        Some(self.of_model("attention.sliding_window")).filter(|size| **size != 0).unwrap_or(&Value::Null)
    }

    /// Translates the keys that all architectures share. `file` is the whole GGUF file.
    pub fn model_config(&self, file: &[u8]) -> Result<Value, String> {
        if self.get("split.count").as_u64() > Some(1) {
            return Err("it is one part of a split file; merge the parts with `llama-gguf-split --merge`".to_owned());
        }
        let (head_dim, rotated) = (self.head_dim()?, self.of_model("rope.dimension_count"));
        if !rotated.is_null() && *rotated != head_dim {
            return Err(format!("rotating {rotated} of a head's {head_dim} dimensions is not supported"));
        }
        let tensor = |name: &str| self.tensors.iter().find(|tensor| tensor.name == name);
        let [factor, older] = ["rope.scaling.factor", "rope.scale_linear"].map(|key| self.of_model(key));
        let factor = if factor.is_null() { older } else { factor };
        let scaling = match (tensor(ROPE_DIVISORS), self.of_model("rope.scaling.type").as_str()) {
            (Some(divisors), _) if divisors.shape == [head_dim as usize / 2] => {
                let divisors =
                    StoredTensor::new(divisors.encoding, 1, divisors.shape[0], &file[divisors.bytes.clone()]);
                json!({"rope_type": "divisors", "divisors": divisors.values()})
            }
            (Some(_), _) => {
                return Err(format!("{ROPE_DIVISORS} must have one value for each pair of a head's dimensions"));
            }
            (None, Some("none")) => Value::Null,
            (None, None) if factor.is_null() => Value::Null,
            (None, kind) => json!({"rope_type": kind.unwrap_or("linear"), "factor": factor}),
        };
        Ok(json!({
            "hidden_size": self.size("embedding_length")?,
            "intermediate_size": self.size("feed_forward_length")?,
            "num_hidden_layers": self.size("block_count")?,
            "num_attention_heads": self.size("attention.head_count")?,
            "num_key_value_heads": self.of_model("attention.head_count_kv"),
            "head_dim": head_dim,
            "max_position_embeddings": self.size("context_length")?,
            "rms_norm_eps": self.of_model("attention.layer_norm_rms_epsilon"),
            "rope_theta": self.of_model("rope.freq_base").as_f64().unwrap_or(1e4),
            "rope_scaling": scaling,
            "sliding_window": self.sliding_window(),
            "is_causal": *self.of_model("attention.causal") != false,
            "vocab_size": tensor("token_embd.weight").ok_or("it has no tensor token_embd.weight")?.shape[0],
            "tie_word_embeddings": tensor("output.weight").is_none(),
            "attention_bias": tensor("blk.0.attn_q.bias").is_some(),
        }))
    }

    pub fn tokenizer_config(&self, vocabulary: &Vocabulary) -> Value {
        // llama.cpp puts the start token before a chat too, so some exporters take it out of the template.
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
        let sampling = |key: &str| self.get(&format!("general.sampling.{key}"));
        json!({
            "eos_token_id": named.chain(usual).collect::<std::collections::BTreeSet<_>>(),
            "temperature": sampling("temp"),
            "top_k": sampling("top_k"),
            "top_p": sampling("top_p"),
            "min_p": sampling("min_p"),
            "repetition_penalty": sampling("penalty_repeat"),
        })
    }
}
