//! Gemma 4 resizes an image to a fixed area, whatever its shape. Its tower has Gemma's layers with a RoPE over x and y.

use serde_json::json;

use super::parts::{self, X, Y};
use crate::images::{ImagePlan, Size};
use crate::model::blocks::{AttentionSpec, FeedForwardSpec, LinearSpec, NormKind, QkNorms};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::families::decoder::{self, Biases};
use crate::model::families::gemma3::sandwich_layer;
use crate::model::families::layer_parts::LayerParts;
use crate::model::families::vision_settings::{Layout, ProcessorConfig, VisionSettings};
use crate::model::vision::{PatchEmbeddingSpec, PatchOrder, PositionSpec, StepSpec, TowerSpec, VisionSpec};
use crate::tensor::{Pointwise, RopeLayout};

const POSITIONS: &str = "position_embedding_size";

pub fn describe(settings: &VisionSettings) -> Result<VisionSpec> {
    let json = settings.tower_config(json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "num_attention_heads": 12,
        "num_key_value_heads": 12, "head_dim": 64, "patch_size": 16, "pooling_kernel_size": 3, POSITIONS: 10_240,
        "rms_norm_eps": 1e-6, "use_clipped_linears": false, "standardize": false,
    }))?;
    let config = Config(&json);
    let processor = settings.processor_config("Gemma4ImageProcessor", json!({
        "resample": 3, "do_normalize": false, "image_mean": 0, "image_std": 1, "patch_size": 16, "pooling_kernel_size": 3,
    }))?;
    let tower = tower(config, &processor, settings.text.hidden)?;
    Config(&processor.json).require("patch_size", tower.patches.side)?;
    Config(&processor.json).require("pooling_kernel_size", tower.merge)?;
    let most_rows = Config(&processor.json).size("max_soft_tokens", Some(280))?;
    let cell = tower.patches.side * tower.merge;
    let most_cells_along_side = config.size(POSITIONS, None)? / tower.merge;

    let placeholder = settings.token("image_token_id", 258_880)?;
    let begin = settings.token("boi_token_id", 255_999)?;
    let text = format!("{}{}{}", begin.text, placeholder.text, settings.token("eoi_token_id", 258_882)?.text);
    let is_bidirectional = settings.config.0["text_config"]["use_bidirectional_attention"] == "vision";
    let pad_id = settings.config.0["text_config"]["pad_token_id"].as_u64().unwrap_or(0);
    if pad_id >= settings.text.stride as u64 {
        return Err(ConfigError::invalid("pad_token_id", "within the vocabulary", pad_id));
    }
    let flags = [&json["rms_norm_eps"], &json["use_clipped_linears"], &json["standardize"]];
    let identity = json!(["gemma4", most_rows, text, pad_id, flags]);
    let plan = move |size| match grid(size, cell, most_rows) {
        grid if grid.longer_side() > most_cells_along_side => Err("is too narrow for this model".to_owned()),
        grid => Ok(ImagePlan::of_one_span(grid.map(|cells| cells * cell), grid.area(), text.clone())),
    };
    let bidirectional_rows = if is_bidirectional { most_rows } else { 0 };
    let layout = Layout { template_placeholder: None, placeholder, bidirectional_rows, identity, plan };
    Ok(settings.finish(tower, &processor, layout))
}

/// Returns the largest grid of at most `most_rows` cells that has about the image's shape.
fn grid(size: Size, cell: usize, most_rows: usize) -> Size {
    let factor = ((most_rows * cell * cell) as f64 / size.area() as f64).sqrt();
    match size.map(|side| (factor * side as f64 / cell as f64) as usize) {
        Size { height: 0, .. } => Size { height: 1, width: (size.width / size.height).clamp(1, most_rows) },
        Size { width: 0, .. } => Size { width: 1, height: (size.height / size.width).clamp(1, most_rows) },
        grid => grid,
    }
}

fn tower(config: Config, processor: &ProcessorConfig, hidden: usize) -> Result<TowerSpec> {
    let activation = decoder::read_activation(config, "hidden_activation", "gelu_pytorch_tanh")?;
    let is_clipped = config.flag("use_clipped_linears", false)?;
    let layers =
        parts::layers(config, "vision_tower.encoder.layers", NormKind::Rms, config.number("rms_norm_eps", 0.0)?)?;
    let layer = |&layer: &LayerParts| {
        let mut attention = AttentionSpec {
            qk_norms: QkNorms::EachHead(layer.qk_norms()),
            norms_values: true,
            score_divisor: Some(1.0),
            ..parts::attention(layer, Biases::None)
        };
        let mut mlp = layer.unfused_mlp("mlp", activation);
        for linear in [&mut attention.qkv, &mut attention.output, &mut mlp.gate, &mut mlp.up, &mut mlp.down] {
            linear.is_clipped = is_clipped;
        }
        let mut spec = sandwich_layer(layer, attention);
        spec.feed_forward.block = FeedForwardSpec::UnfusedMlp(mlp);
        spec
    };
    let LayerParts { hidden: width, heads, epsilon, .. } = layers[0];
    let mut values = processor.values.clone();
    values.as_flattened_mut().iter_mut().for_each(|value| *value = 2.0 * (*value - 0.5));
    let mut connector = vec![StepSpec::Average, StepSpec::Map(Pointwise::Scale((width as f32).sqrt()))];
    if config.flag("standardize", false)? {
        connector.push(StepSpec::Standardize { bias: "vision_tower.std_bias", scale: "vision_tower.std_scale" });
    }
    connector.push(StepSpec::PlainNorm { epsilon });
    connector.push(StepSpec::Linear(LinearSpec::new("embed_vision.embedding_projection".to_owned(), hidden)));
    let frequencies = parts::frequencies(config, 100.0, heads.head_dim, heads.head_dim / 2)?.repeat(2);
    let table = "vision_tower.patch_embedder.position_embedding_table";
    Ok(TowerSpec {
        width,
        heads,
        merge: config.size("pooling_kernel_size", None)?,
        patches: PatchEmbeddingSpec {
            module: "vision_tower.patch_embedder.input_proj",
            has_bias: false,
            side: config.size("patch_size", None)?,
            order: PatchOrder::ChannelsLast,
            values,
            positions: Some(PositionSpec::ByAxis { table, count: config.size(POSITIONS, None)? }),
        },
        rope: Some((frequencies, RopeLayout { axes: parts::axes(heads.head_dim, X, Y), pairs_within_halves: true })),
        before_layers: Vec::new(),
        layers: layers.iter().map(layer).collect(),
        connector,
        renames: &[("_proj.linear.", "_proj.")],
        unread_prefixes: &[],
    })
}
