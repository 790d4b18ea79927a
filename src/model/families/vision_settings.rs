//! The settings that all families' image processors share, and the files that hold them.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, LoadError};
use crate::images::{CHANNELS, Filter, ImagePlan, ImageProcessor, Placeholder, Size};
use crate::model::config::{Config, ConfigError, Result};
use crate::model::spec::ModelSpec;
use crate::model::vision::{PixelValues, TowerSpec, VisionSpec};
use crate::text::Tokenizer;

const PROCESSOR_FILE: &str = "processor_config.json";
const IMAGE_PROCESSOR_FILE: &str = "preprocessor_config.json";
/// Any change that alters a pixel or a feature must increment this version.
const VISION_VERSION: u32 = 1;

/// What a family reads to describe its tower.
pub struct VisionSettings<'a> {
    /// The whole `config.json`.
    pub config: Config<'a>,
    pub files: &'a ProcessorFiles,
    pub text: &'a ModelSpec,
    pub tokenizer: &'a Tokenizer,
}

pub struct ProcessorFiles {
    pub processor: Value,
    image_processor: Value,
}

impl ProcessorFiles {
    /// Returns `None` if the checkpoint has no image processor.
    pub fn read(checkpoint: &Checkpoint) -> std::result::Result<Option<Self>, LoadError> {
        let processor: Value = checkpoint.json(PROCESSOR_FILE)?.unwrap_or_default();
        let image_processor = match &processor["image_processor"] {
            Value::Null => checkpoint.json(IMAGE_PROCESSOR_FILE)?,
            nested => Some(nested.clone()),
        };
        Ok(image_processor.map(|image_processor| Self { processor, image_processor }))
    }

    pub fn missing(checkpoint: &Checkpoint) -> LoadError {
        checkpoint.missing(IMAGE_PROCESSOR_FILE)
    }
}

/// An image processor's settings, with its family's defaults.
pub struct ProcessorConfig {
    pub json: Value,
    pub filter: Filter,
    pub values: Box<PixelValues>,
}

/// What a family's processor makes of an image.
pub struct Layout<Plan> {
    /// The token that the chat template writes for an image, if it isn't `placeholder`.
    pub template_placeholder: Option<Placeholder>,
    pub placeholder: Placeholder,
    /// The most rows of one tile that attend to each other in the language model, or 0 if none do.
    pub bidirectional_rows: usize,
    /// Every setting that `plan` depends on, or that affects the features and isn't in the tower's spec.
    pub identity: Value,
    pub plan: Plan,
}

impl VisionSettings<'_> {
    pub fn tower_config(&self, defaults: Value) -> Result<Value> {
        let json = Config(&self.config.0["vision_config"]).with_defaults(defaults);
        ["num_channels", "in_channels"].into_iter().try_for_each(|key| Config(&json).require(key, CHANNELS))?;
        Ok(json)
    }

    /// Reads the image processor, which must be of the class `class` in transformers, or of a variant of it.
    pub fn processor_config(&self, class: &str, mut defaults: Value) -> Result<ProcessorConfig> {
        let stored = self.files.image_processor.as_object().into_iter().flatten();
        for (key, value) in stored.filter(|(_, value)| !value.is_null()) {
            defaults[key] = value.clone();
        }
        let config = Config(&defaults);
        let unsupported = |key: &'static str| ConfigError::Unsupported { key, value: defaults[key].clone() };
        if defaults["image_processor_type"].as_str().is_some_and(|name| !name.starts_with(class)) {
            return Err(unsupported("image_processor_type"));
        }
        config.require("do_resize", true)?;
        config.require("do_center_crop", false)?;
        let filter =
            defaults["resample"].as_u64().and_then(Filter::of_number).ok_or_else(|| unsupported("resample"))?;
        let values = pixel_values(config)?;
        Ok(ProcessorConfig { json: defaults, filter, values })
    }

    /// Returns the added token whose id the config has under `key`. transformers also takes `…_id` for `…_index`.
    pub fn token(&self, key: &'static str, default: u64) -> Result<Placeholder> {
        let alias = self.config.0[key.replace("_index", "_id")].as_u64();
        let id = self.config.count(key, alias.unwrap_or(default))?;
        let text = u32::try_from(id).ok().and_then(|id| self.tokenizer.decode(&[id]).ok()).unwrap_or_default();
        match self.tokenizer.marker_id(&text) {
            Some(own) if u64::from(own) == id => Ok(Placeholder { id: own, text }),
            _ => Err(ConfigError::invalid(key, "the id of one of the tokenizer's added tokens", id)),
        }
    }

    pub fn finish<Plan>(&self, tower: TowerSpec, config: &ProcessorConfig, layout: Layout<Plan>) -> VisionSpec
    where
        Plan: Fn(Size) -> std::result::Result<ImagePlan, String> + Send + Sync + 'static,
    {
        let Layout { template_placeholder, placeholder, bidirectional_rows, identity, plan } = layout;
        let template_placeholder = template_placeholder.unwrap_or_else(|| placeholder.clone());
        let layers = Vec::from_iter(tower.layers.iter().map(|layer| layer.identity()));
        let identity = json!([
            VISION_VERSION,
            identity,
            [template_placeholder.id, placeholder.id],
            [bidirectional_rows, tower.heads.query_heads, tower.merge],
            config.json["resample"],
            tower.patches.values.as_flattened(),
            tower.rope.as_ref().map(|(frequencies, _)| frequencies),
            self.text.ropes.first().map(|rope| &rope.layout.axes),
            layers,
        ]);
        let processor = ImageProcessor {
            plan: Box::new(plan),
            filter: config.filter,
            template_placeholder,
            placeholder,
            cell: tower.patches.side * tower.merge,
            is_bidirectional: bidirectional_rows > 0,
            cost: Box::new(tower.cost(self.text.row_multiply_adds(), self.text.hidden)),
        };
        VisionSpec { tower, processor, bidirectional_rows, identity: identity.to_string() }
    }
}

/// Rescales and normalizes each byte, rounding to f32 where transformers does.
fn pixel_values(config: Config) -> Result<Box<PixelValues>> {
    let factor = if config.flag("do_rescale", true)? { config.number("rescale_factor", 1.0 / 255.0)? } else { 1.0 };
    let per_channel = |key: &'static str, neutral: f32| {
        let value = &config.0[key];
        match value.as_f64() {
            _ if !config.flag("do_normalize", true)? => Ok([neutral; CHANNELS]),
            Some(number) => Ok([number as f32; CHANNELS]),
            None => Deserialize::deserialize(value).map_err(|_| ConfigError::invalid(key, "3 numbers", value.clone())),
        }
    };
    let means = per_channel("image_mean", 0.0)?;
    let deviations = per_channel("image_std", 1.0)?;
    if deviations.contains(&0.0) {
        return Err(ConfigError::invalid("image_std", "other than zero", config.0["image_std"].clone()));
    }
    let value = |channel: usize, byte: usize| ((byte as f64 * factor) as f32 - means[channel]) / deviations[channel];
    Ok(Box::new(std::array::from_fn(|channel| std::array::from_fn(|byte| value(channel, byte)))))
}
