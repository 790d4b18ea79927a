//! Mistral is Llama with a sliding window, and never a bias.

use super::decoder::{self, Biases, PRE_NORM_NAMES, PROJECTION_NAMES, Traits};
use super::family::Family;
use crate::checkpoint::{GgufArchitecture, GgufTensors};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family {
    gguf: Some((
        GgufArchitecture { name: "llama", has_sliding_window: true },
        GgufTensors { layer_names: &[PROJECTION_NAMES, PRE_NORM_NAMES], interleaves_heads: true },
    )),
    ..Family::new("mistral", "MistralForCausalLM", describe)
};

fn describe(config: Config) -> Result<ModelSpec> {
    let window = config.sliding_window(Some(4096))?;
    decoder::describe(config, Traits::default(), |layer| {
        let window = config.layer_window(layer.index, window, true)?;
        Ok(layer.pre_norm_layer(layer.attention(Biases::None, window)))
    })
}
