//! Idefics 3 and SmolVLM are a Llama behind a vision tower.

use super::family::Family;
use super::{llama, towers};

const NAMES: [&str; 2] = ["idefics3", "Idefics3ForConditionalGeneration"];

pub const FAMILY: Family = Family {
    multimodal_names: Some(NAMES),
    renames: &[("model.text_model.", "model.")],
    has_processor_template: true,
    describe_vision: Some(towers::idefics3::describe),
    ..Family::new(NAMES[0], NAMES[1], |config| {
        config.require("model_type", "llama")?;
        (llama::FAMILY.describe)(config)
    })
};
