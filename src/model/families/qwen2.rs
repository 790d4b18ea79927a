//! Qwen2 is Llama with biases on its queries, keys and values. Its later layers may slide.

use super::decoder::{self, Biases, PRE_NORM_NAMES, PROJECTION_NAMES, Traits};
use super::family::Family;
use crate::checkpoint::{GgufArchitecture, GgufTensors};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family {
    gguf: Some((
        GgufArchitecture { name: "qwen2", has_sliding_window: false },
        GgufTensors { layer_names: &[PROJECTION_NAMES, PRE_NORM_NAMES], interleaves_heads: false },
    )),
    ..Family::new("qwen2", "Qwen2ForCausalLM", describe)
};

fn describe(config: Config) -> Result<ModelSpec> {
    decoder::describe(config, Traits::default(), |layer| {
        Ok(layer.pre_norm_layer(layer.attention(Biases::Qkv, window(config, layer.index)?)))
    })
}

pub fn window(config: Config, layer: usize) -> Result<Option<usize>> {
    let window = if config.flag("use_sliding_window", false)? { config.sliding_window(Some(4096))? } else { None };
    config.layer_window(layer, window, layer as u64 >= config.count("max_window_layers", 28)?)
}
