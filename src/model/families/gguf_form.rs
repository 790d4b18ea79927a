//! How a family's GGUF files are told apart and read.

use serde_json::Value;

use crate::checkpoint::{GgufArchitecture, GgufTensors};

/// Pairs names in GGUF with those in transformers.
pub type Names = &'static [(&'static str, &'static str)];

pub const PROJECTION_NAMES: Names = &[
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];
pub const PRE_NORM_NAMES: Names = &[("attn_norm", "input_layernorm"), ("ffn_norm", "post_attention_layernorm")];
pub const POST_NORM_NAMES: Names =
    &[("post_attention_norm", "post_attention_layernorm"), ("post_ffw_norm", "post_feedforward_layernorm")];
pub const QK_NORM_NAMES: Names = &[("attn_q_norm", "self_attn.q_norm"), ("attn_k_norm", "self_attn.k_norm")];
pub const EXPERT_NAMES: Names = &[
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
];

pub struct GgufForm {
    /// The file's `general.architecture`.
    pub name: &'static str,
    /// Says whether a file of that name is of this family.
    pub is_for: fn(GgufArchitecture) -> bool,
    pub tensors: GgufTensors,
    /// Adds the family's own settings to the config. It reads the file's metadata from `config["gguf"]`.
    pub translate: fn(&mut Value),
}

impl GgufForm {
    pub const fn new(name: &'static str, layer_names: &'static [Names]) -> Self {
        Self {
            name,
            is_for: |_| true,
            tensors: GgufTensors { layer_names, interleaves_heads: false },
            translate: |_| {},
        }
    }

    pub const fn only_for(self, is_for: fn(GgufArchitecture) -> bool) -> Self {
        Self { is_for, ..self }
    }

    pub const fn with_interleaved_heads(mut self) -> Self {
        self.tensors.interleaves_heads = true;
        self
    }

    pub const fn with_settings(self, translate: fn(&mut Value)) -> Self {
        Self { translate, ..self }
    }
}

pub fn is_plain(file: GgufArchitecture) -> bool {
    !file.has_sliding_window && !file.has_experts
}

/// Copies GGUF metadata into the config. Each pair in `keys` is a GGUF key and a config key.
pub fn copy_keys(config: &mut Value, keys: Names) {
    keys.iter().for_each(|(in_file, in_config)| config[in_config] = config["gguf"][in_file].clone());
}
