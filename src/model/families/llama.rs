//! Llama, and the many models that take its architecture as it is.

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::gguf_form::{GgufForm, PRE_NORM_NAMES, PROJECTION_NAMES, is_plain};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family::new("llama", "LlamaForCausalLM", describe)
    .with_gguf(GgufForm::new("llama", &[PROJECTION_NAMES, PRE_NORM_NAMES]).with_interleaved_heads().only_for(is_plain));

fn describe(config: Config) -> Result<ModelSpec> {
    let biases = Biases::from_attention_bias(config)?;
    decoder::describe(config, ConfigDefaults::default(), |layer| {
        // Llama has no window, so this refuses `layer_types` that name one.
        let window = config.layer_window(layer.index, None, false)?;
        Ok(layer.pre_norm_layer(layer.attention(biases, window)))
    })
}
