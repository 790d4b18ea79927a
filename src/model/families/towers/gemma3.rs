//! Gemma 3 squeezes an image into one square, and averages its patches. Their rows see each other in both directions.

use serde_json::json;

use super::siglip;
use crate::images::{ImagePlan, Size};
use crate::model::blocks::{LinearSpec, NormKind, NormSpec};
use crate::model::config::{Config, Result};
use crate::model::families::vision_settings::{Layout, VisionSettings};
use crate::model::vision::{StepSpec, VisionSpec};

pub fn describe(settings: &VisionSettings) -> Result<VisionSpec> {
    let json = settings.tower_config(json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12,
        "image_size": 224, "patch_size": 16,
    }))?;
    let config = Config(&json);
    config.require("model_type", "siglip_vision_model")?;
    let side = config.size("image_size", None)?;
    let defaults = json!({"resample": 2, "image_mean": 0.5, "image_std": 0.5, "size": {"height": 224, "width": 224}});
    let processor = settings.processor_config("Gemma3ImageProcessor", defaults)?;
    Config(&processor.json).require("do_pan_and_scan", false)?;
    ["height", "width"].into_iter().try_for_each(|key| Config(&processor.json["size"]).require(key, side))?;

    let epsilon = siglip::epsilon(config)?;
    let module = "multi_modal_projector.mm_soft_emb_norm".to_owned();
    let norm = NormSpec { module, epsilon: epsilon as f32, kind: NormKind::RmsPlusOne };
    let projection = LinearSpec::new("multi_modal_projector.mm_input_projection".to_owned(), settings.text.hidden);
    let connector = vec![
        StepSpec::Average,
        StepSpec::Norm(norm),
        StepSpec::Linear(LinearSpec { is_transposed: true, ..projection }),
    ];
    let patches = siglip::patches_per_side(config)?;
    let merge = patches / settings.config.size("mm_tokens_per_image", Some(256))?.isqrt();
    let tower = siglip::tower(config, &processor, merge, connector)?;
    let rows = (patches / merge).pow(2);
    Config(&settings.files.processor).require("image_seq_length", rows)?;

    let begin = settings.token("boi_token_index", 255_999)?;
    let placeholder = settings.token("image_token_index", 262_144)?;
    let text =
        format!("\n\n{}{}{}\n\n", begin.text, placeholder.text, settings.token("eoi_token_index", 256_000)?.text);
    let layout = Layout {
        template_placeholder: Some(begin),
        placeholder,
        bidirectional_rows: rows,
        identity: json!(["gemma3", side, text, epsilon]),
        plan: move |_| Ok(ImagePlan::of_one_span(Size::square(side), rows, text.clone())),
    };
    Ok(settings.finish(tower, &processor, layout))
}
