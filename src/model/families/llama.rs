//! Llama, and the many models that take its architecture as it is.

use super::decoder::{self, Biases, PRE_NORM_NAMES, PROJECTION_NAMES, Traits};
use super::family::Family;
use crate::checkpoint::{GgufArchitecture, GgufTensors};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family {
    gguf: Some((
        GgufArchitecture { name: "llama", has_sliding_window: false },
        GgufTensors { layer_names: &[PROJECTION_NAMES, PRE_NORM_NAMES], interleaves_heads: true },
    )),
    ..Family::new("llama", "LlamaForCausalLM", describe)
};

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    decoder::describe(config, Traits::default(), |layer| {
        // Llama has no window, so this refuses `layer_types` that name one.
        let window = config.layer_window(layer.index, None, false)?;
        Ok(layer.pre_norm_layer(layer.attention(biases, window)))
    })
}
