//! Qwen3.5 keeps an image near its own size. Its tower has both learned positions and a RoPE over y and x.

use serde_json::json;

use super::parts::{self, X, Y};
use crate::images::{ImagePlan, Size};
use crate::model::blocks::{
    AttentionSpec, LayerSpec, LinearSpec, NormKind, NormPlacement, SublayerSpec, UngatedMlpSpec,
};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::families::decoder::{self, Biases};
use crate::model::families::layer_parts::LayerParts;
use crate::model::families::vision_settings::{Layout, ProcessorConfig, VisionSettings};
use crate::model::vision::{PatchEmbeddingSpec, PatchOrder, PositionSpec, StepSpec, TowerSpec, VisionSpec};
use crate::tensor::{Pointwise, RopeLayout};

const MAX_ASPECT_RATIO: usize = 200;

pub fn describe(settings: &VisionSettings) -> Result<VisionSpec> {
    let mut json = settings.tower_config(json!({
        "hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16, "patch_size": 16,
        "spatial_merge_size": 2, "temporal_patch_size": 2, "num_position_embeddings": 2304,
    }))?;
    json["num_hidden_layers"] = json["depth"].clone();
    json["num_attention_heads"] = json["num_heads"].clone();
    let config = Config(&json);
    let processor = settings.processor_config("Qwen2VLImageProcessor", parts::with_clip_statistics(json!({
        "resample": 3, "patch_size": 14, "merge_size": 2, "size": {"shortest_edge": 3136, "longest_edge": 1_003_520},
    })))?;
    let tower = tower(config, &processor, settings.text.hidden)?;
    let of_processor = Config(&processor.json);
    of_processor.require("patch_size", tower.patches.side)?;
    of_processor.require("merge_size", tower.merge)?;
    // Despite their names, the two sizes are areas.
    let area = |key, in_size: &str| of_processor.count(key, processor.json["size"][in_size].as_u64().unwrap_or(0));
    let least = area("min_pixels", "shortest_edge")? as usize;
    let most = area("max_pixels", "longest_edge")? as usize;
    if most == 0 || least > most {
        return Err(ConfigError::invalid("size", "a least and a greatest area", processor.json["size"].clone()));
    }
    let cell = tower.patches.side * tower.merge;

    let placeholder = settings.token("image_token_id", 248_056)?;
    let text = placeholder.text.clone();
    let plan = move |size: Size| {
        if size.longer_side() > MAX_ASPECT_RATIO * size.height.min(size.width) {
            return Err(format!("has one side over {MAX_ASPECT_RATIO} times the other, which this model doesn't take"));
        }
        let grid = grid(size, cell, least, most);
        Ok(ImagePlan::of_one_span(grid.map(|cells| cells * cell), grid.area(), text.clone()))
    };
    let identity = json!(["qwen3_5", least, most]);
    let layout = Layout { template_placeholder: None, placeholder, bidirectional_rows: 0, identity, plan };
    Ok(settings.finish(tower, &processor, layout))
}

/// Rounds each side to whole cells. If the area is then out of bounds, the image is scaled and rounded inward.
fn grid(size: Size, cell: usize, least: usize, most: usize) -> Size {
    let nearest = size.map(|side| (side as f64 / cell as f64).round_ties_even() as usize);
    let area = nearest.area() * cell * cell;
    let grid = if area > most {
        let shrinking = (size.area() as f64 / most as f64).sqrt();
        size.map(|side| (side as f64 / shrinking / cell as f64) as usize)
    } else if area < least {
        let growth = (least as f64 / size.area() as f64).sqrt();
        size.map(|side| (side as f64 * growth / cell as f64).ceil() as usize)
    } else {
        nearest
    };
    grid.map(|cells| cells.max(1))
}

fn tower(config: Config, processor: &ProcessorConfig, hidden: usize) -> Result<TowerSpec> {
    decoder::require_plain_heads(config)?;
    let activation = decoder::read_activation(config, "hidden_act", "gelu_pytorch_tanh")?;
    let layers = parts::layers(config, "visual.blocks", NormKind::Layer, 1e-6)?;
    let layer = |&layer: &LayerParts| {
        let attention = AttentionSpec {
            qkv: layer.linear(&[("attn.qkv", layer.heads.qkv_width())], true),
            output: layer.linear(&[("attn.proj", layer.hidden)], true),
            ..parts::attention(layer, Biases::All)
        };
        let up = layer.linear(&[("mlp.linear_fc1", layer.intermediate)], true);
        let mlp = UngatedMlpSpec { up, activation, down: layer.linear(&[("mlp.linear_fc2", layer.hidden)], true) };
        LayerSpec::new(
            SublayerSpec { norm: NormPlacement::Before(layer.norm("norm1")), block: attention.into() },
            SublayerSpec { norm: NormPlacement::Before(layer.norm("norm2")), block: mlp.into() },
        )
    };
    let LayerParts { hidden: width, heads, .. } = layers[0];
    let merge = config.size("spatial_merge_size", None)?;
    let linear = |name: &str, outputs| {
        StepSpec::Linear(LinearSpec { has_bias: true, ..LinearSpec::new(format!("visual.merger.{name}"), outputs) })
    };
    let side = config.size("num_position_embeddings", None)?.isqrt();
    let frequencies = parts::frequencies(config, 1e4, heads.head_dim, heads.head_dim / 2)?.repeat(2);
    Ok(TowerSpec {
        width,
        heads,
        merge,
        patches: PatchEmbeddingSpec {
            module: "visual.patch_embed.proj",
            has_bias: true,
            side: config.size("patch_size", None)?,
            order: PatchOrder::Frames(config.size("temporal_patch_size", None)?),
            values: processor.values.clone(),
            positions: Some(PositionSpec::Square { table: "visual.pos_embed.weight", side }),
        },
        rope: Some((frequencies, RopeLayout { axes: parts::axes(heads.head_dim, Y, X), pairs_within_halves: false })),
        before_layers: Vec::new(),
        layers: layers.iter().map(layer).collect(),
        connector: vec![
            StepSpec::Norm(layers[0].norm("").named("visual.merger.norm")),
            StepSpec::Concatenate,
            linear("linear_fc1", width * merge * merge),
            StepSpec::Map(Pointwise::ErfGelu),
            linear("linear_fc2", hidden),
        ],
        renames: &[],
        unread_prefixes: &[],
    })
}
