//! Mistral 3 has Pixtral's tower. It only shrinks an image, and ends each row of its features with a token.

use serde_json::json;

use super::parts::{self, X, Y};
use crate::images::{ImagePlan, PlannedSpan, Size};
use crate::model::blocks::{FeedForwardSpec, LayerSpec, LinearSpec, NormKind, NormPlacement, NormSpec, SublayerSpec};
use crate::model::config::{Config, Result};
use crate::model::families::decoder::{self, Biases};
use crate::model::families::layer_parts::LayerParts;
use crate::model::families::vision_settings::{Layout, ProcessorConfig, VisionSettings};
use crate::model::vision::{PatchEmbeddingSpec, PatchOrder, StepSpec, TowerSpec, VisionSpec};
use crate::tensor::RopeLayout;

pub fn describe(settings: &VisionSettings) -> Result<VisionSpec> {
    let json = settings.tower_config(json!({
        "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16,
        "patch_size": 16,
    }))?;
    let defaults = parts::with_clip_statistics(json!({"resample": 3, "size": {"longest_edge": 1024}}));
    let processor = settings.processor_config("PixtralImageProcessor", defaults)?;
    let tower = tower(settings, Config(&json), &processor)?;
    let of_processor = &settings.files.processor;
    Config(of_processor).require("patch_size", tower.patches.side)?;
    Config(of_processor).require("spatial_merge_size", tower.merge)?;
    let longest = Config(&processor.json["size"]).size("longest_edge", None)?;
    let cell = tower.patches.side * tower.merge;

    let placeholder = settings.token("image_token_index", 10)?;
    let ending = |key: &str, default| format!("{}{}", placeholder.text, of_processor[key].as_str().unwrap_or(default));
    let line = ending("image_break_token", "[IMG_BREAK]");
    let last_line = ending("image_end_token", "[IMG_END]");
    let identity = json!(["mistral3", longest, line, last_line, settings.config.0["projector_hidden_act"]]);
    let plan = move |size: Size| {
        let shrinking = (size.longer_side() as f64 / longest as f64).max(1.0);
        let grid = size.map(|side| ((side as f64 / shrinking) as usize).div_ceil(cell).max(1));
        let span = |row: usize| PlannedSpan { tile: 0, rows: row * grid.width..(row + 1) * grid.width };
        Ok(ImagePlan {
            sizes: vec![grid.map(|cells| cells * cell)],
            tile_size: None,
            text: line.repeat(grid.height - 1) + &last_line,
            spans: (0..grid.height).map(span).collect(),
        })
    };
    let layout = Layout { template_placeholder: None, placeholder, bidirectional_rows: 0, identity, plan };
    Ok(settings.finish(tower, &processor, layout))
}

fn tower(settings: &VisionSettings, config: Config, processor: &ProcessorConfig) -> Result<TowerSpec> {
    config.require("model_type", "pixtral")?;
    decoder::require_plain_heads(config)?;
    settings.config.require("vision_feature_layer", -1)?;
    let activation = decoder::read_activation(config, "hidden_act", "gelu")?;
    let layers = parts::layers(config, "vision_tower.transformer.layers", NormKind::Rms, 1e-5)?;
    let layer = |&layer: &LayerParts| {
        let attention = parts::attention(layer, Biases::None);
        let mlp = FeedForwardSpec::UnfusedMlp(layer.unfused_mlp("feed_forward", activation));
        LayerSpec::new(
            SublayerSpec { norm: NormPlacement::Before(layer.norm("attention_norm")), block: attention.into() },
            SublayerSpec { norm: NormPlacement::Before(layer.norm("ffn_norm")), block: mlp },
        )
    };
    let LayerParts { hidden: width, heads, .. } = layers[0];
    let has_bias = settings.config.flag("multimodal_projector_bias", false)?;
    let linear = |name: &str, outputs, has_bias| {
        StepSpec::Linear(LinearSpec { has_bias, ..LinearSpec::new(format!("multi_modal_projector.{name}"), outputs) })
    };
    let norm = NormSpec { module: "multi_modal_projector.norm".to_owned(), ..settings.text.final_norm };
    // The two axes take every other frequency.
    let all = parts::frequencies(config, 1e4, heads.head_dim, heads.head_dim)?;
    let frequencies = all.iter().step_by(2).chain(all[1..].iter().step_by(2)).copied().collect();
    Ok(TowerSpec {
        width,
        heads,
        merge: settings.config.size("spatial_merge_size", Some(2))?,
        patches: PatchEmbeddingSpec {
            module: "vision_tower.patch_conv",
            has_bias: false,
            side: config.size("patch_size", None)?,
            order: PatchOrder::ChannelsFirst,
            values: processor.values.clone(),
            positions: None,
        },
        rope: Some((frequencies, RopeLayout { axes: parts::axes(heads.head_dim, Y, X), pairs_within_halves: false })),
        before_layers: vec![StepSpec::Norm(layers[0].norm("").named("vision_tower.ln_pre"))],
        layers: layers.iter().map(layer).collect(),
        connector: vec![
            StepSpec::Norm(norm),
            StepSpec::Interleave,
            linear("patch_merger.merging_layer", width, false),
            linear("linear_1", settings.text.hidden, has_bias),
            StepSpec::Map(decoder::read_activation(settings.config, "projector_hidden_act", "gelu")?),
            linear("linear_2", settings.text.hidden, has_bias),
        ],
        renames: &[(".attention.", ".self_attn.")],
        unread_prefixes: &[],
    })
}
