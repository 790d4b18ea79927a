//! Idefics 3 and SmolVLM cut an image into square tiles, and add one tile that shows all of it.

use serde_json::json;

use super::siglip;
use crate::images::{ImagePlan, PlannedSpan, Size};
use crate::model::blocks::LinearSpec;
use crate::model::config::{Config, ConfigError, Result};
use crate::model::families::vision_settings::{Layout, VisionSettings};
use crate::model::vision::{StepSpec, VisionSpec};

const BOUNDARY: &str = "<fake_token_around_image>";
/// transformers never resizes to a longer side than this.
const MAX_SIDE: usize = 4096;

pub fn describe(settings: &VisionSettings) -> Result<VisionSpec> {
    let json = settings.tower_config(json!({
        "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16,
        "image_size": 224, "patch_size": 32,
    }))?;
    let config = Config(&json);
    let processor = settings.processor_config(
        "Idefics3ImageProcessor",
        json!({
            "resample": 1, "image_mean": 0.5, "image_std": 0.5, "size": {"longest_edge": 1456},
            "max_image_size": {"longest_edge": 364},
        }),
    )?;
    let merge = settings.config.size("scale_factor", Some(2))?;
    let projection = LinearSpec::new("connector.modality_projection.proj".to_owned(), settings.text.hidden);
    let tower = siglip::tower(config, &processor, merge, vec![StepSpec::Concatenate, StepSpec::Linear(projection)])?;
    let tile = config.size("image_size", None)?;
    let rows = (siglip::patches_per_side(config)? / merge).pow(2);
    Config(&processor.json["max_image_size"]).require("longest_edge", tile)?;
    Config(&settings.files.processor).require("image_seq_len", rows)?;
    let longest = Config(&processor.json["size"]).size("longest_edge", None)?;
    if longest > MAX_SIDE {
        return Err(ConfigError::invalid("longest_edge", format!("at most {MAX_SIDE}"), longest));
    }
    let splits = Config(&processor.json).flag("do_image_splitting", true)?;
    let placeholder = settings.token("image_token_id", 128_257)?;
    let token = placeholder.text.clone();
    let plan = move |size: Size| {
        let stretched = with_longer_side(size, longest, 2);
        let whole_tiles = with_longer_side(stretched, stretched.longer_side().next_multiple_of(tile), tile);
        // A side that was truncated to nothing still gets one tile.
        let whole_tiles = whole_tiles.map(|side| side.max(tile));
        let last = if splits { whole_tiles } else { Size::square(tile) };
        let is_cut = last.longer_side() > tile;
        let grid = last.map(|side| if is_cut { side / tile } else { 0 });
        let mut text = String::new();
        for row in 1..=grid.height {
            text.extend((1..=grid.width).map(|column| format!("{BOUNDARY}<row_{row}_col_{column}>{token}")));
            text += if row < grid.height { "\n" } else { "\n\n" };
        }
        Ok(ImagePlan {
            sizes: vec![stretched, last],
            tile_size: is_cut.then_some(Size::square(tile)),
            text: format!("{text}{BOUNDARY}<global-img>{token}{BOUNDARY}"),
            spans: (0..=grid.area()).map(|tile| PlannedSpan { tile, rows: 0..rows }).collect(),
        })
    };
    let identity = json!(["idefics3", longest, tile, splits, siglip::epsilon(config)?]);
    let layout = Layout { template_placeholder: None, placeholder, bidirectional_rows: 0, identity, plan };
    Ok(settings.finish(tower, &processor, layout))
}

/// Scales the longer side to `longer`. The other is truncated, and then rounded up to a multiple of `step`.
fn with_longer_side(size: Size, longer: usize, step: usize) -> Size {
    let aspect_ratio = size.width as f64 / size.height as f64;
    let rounded = |side: f64| (side as usize).next_multiple_of(step).max(1);
    if size.width >= size.height {
        Size { width: longer, height: rounded(longer as f64 / aspect_ratio) }
    } else {
        Size { height: longer, width: rounded(longer as f64 * aspect_ratio) }
    }
}
