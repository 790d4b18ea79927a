//! GGUF's tensor names, as transformers has them.

const WHOLE_MODEL: [(&str, &str); 3] =
    [("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

const LAYER: [(&str, &str); 11] = [
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
];

/// None for a tensor that no supported model has.
pub fn translate(name: &str) -> Option<String> {
    let find = |table: &[(&str, &'static str)], stem| Some(table.iter().find(|(known, _)| *known == stem)?.1);
    match name.split('.').collect::<Vec<_>>()[..] {
        [stem, kind] => Some(format!("{}.{kind}", find(&WHOLE_MODEL, stem)?)),
        ["blk", layer, stem, kind] => Some(format!("model.layers.{layer}.{}.{kind}", find(&LAYER, stem)?)),
        _ => None,
    }
}
