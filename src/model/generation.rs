//! The sampling defaults and end-of-sequence ids that a checkpoint recommends.

use serde::Deserialize;

use crate::checkpoint::{Checkpoint, LoadError};
use crate::sampling::SamplingParams;

const FILE: &str = "generation_config.json";

#[derive(Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be a token id or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Default, Deserialize)]
struct File {
    eos_token_id: Option<Ids>,
    temperature: Option<f32>,
    top_k: Option<i64>,
    top_p: Option<f64>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

#[derive(Deserialize)]
struct ModelFile {
    eos_token_id: Option<Ids>,
}

pub struct GenerationDefaults {
    pub sampling: SamplingParams,
    pub end_ids: Vec<u32>,
}

impl GenerationDefaults {
    pub fn identity(&self) -> String {
        let SamplingParams { temperature, top_k, top_p, min_p, repetition_penalty, .. } = self.sampling;
        serde_json::json!([self.end_ids, temperature, top_k, top_p, min_p, repetition_penalty]).to_string()
    }

    /// Loads the defaults. The end ids come from `generation_config.json`, or else from `config.json`, and include the
    /// tokenizer's own. Ids outside the vocabulary are dropped.
    pub fn load(checkpoint: &Checkpoint, tokenizer_end: Option<u32>, vocabulary: usize) -> Result<Self, LoadError> {
        let file: File = checkpoint.json(FILE)?.unwrap_or_default();
        let model_ends = checkpoint.json::<ModelFile>("config.json")?.and_then(|model| model.eos_token_id);
        let mut end_ids = match file.eos_token_id.or(model_ends) {
            Some(Ids::One(id)) => vec![id],
            Some(Ids::Many(ids)) => ids,
            None => Vec::new(),
        };
        end_ids.extend(tokenizer_end.filter(|id| !end_ids.contains(id)));
        end_ids.retain(|&id| (id as usize) < vocabulary);

        let neutral = SamplingParams::default();
        let sampling = SamplingParams {
            temperature: file.temperature.unwrap_or(neutral.temperature),
            top_k: file.top_k.and_then(|k| usize::try_from(k).ok()).filter(|&k| k > 0),
            top_p: file.top_p.unwrap_or(neutral.top_p),
            min_p: file.min_p.unwrap_or(neutral.min_p),
            repetition_penalty: file.repetition_penalty.unwrap_or(neutral.repetition_penalty),
            ..neutral
        };
        match sampling.broken_rule() {
            Some((name, wanted)) => Err(checkpoint.error(FILE, format!("`{name}` must be {wanted}"))),
            None => Ok(Self { sampling, end_ids }),
        }
    }
}
