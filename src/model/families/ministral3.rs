//! Ministral 3 is Mistral with YaRN, and with queries that grow past the original context length.

use serde_json::{Value, json};

use super::decoder::{self, Biases, ConfigDefaults};
use super::family::Family;
use super::mistral::MULTIMODAL_NAMES;
use super::towers;
use crate::model::blocks::{AttentionSpec, QueryScaling};
use crate::model::config::{Config, Result};
use crate::model::spec::ModelSpec;

pub const FAMILY: Family = Family {
    multimodal_names: Some(MULTIMODAL_NAMES),
    multimodal_ties_head: true,
    has_processor_template: true,
    describe_vision: Some(towers::mistral3::describe),
    default_pad_id: Some(11),
    ..Family::new("ministral3", "Ministral3ForCausalLM", describe)
};

fn describe(config: Config) -> Result<ModelSpec> {
    let mut json = config.with_defaults(json!({"num_key_value_heads": 8, "head_dim": 128}));
    if json["rope_parameters"].is_null() {
        json["rope_parameters"] = json!({
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16_384,
            "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
        });
    }
    let config = Config(&json);
    // transformers would read neither of these as other families do.
    config.require("rope_scaling", Value::Null)?;
    config.require("layer_types", Value::Null)?;
    let rope = Config(&json["rope_parameters"]);
    let query_scaling = Some(QueryScaling {
        beta: rope.number("llama_4_scaling_beta", 0.0)? as f32,
        period: rope.size("original_max_position_embeddings", None)?,
    });
    let window = config.sliding_window(None)?;
    decoder::describe(config, ConfigDefaults { norm_epsilon: 1e-5, ..ConfigDefaults::default() }, |layer| {
        Ok(layer.pre_norm_layer(AttentionSpec { query_scaling, ..layer.attention(Biases::None, window) }))
    })
}
