//! A checkpoint's generation config: its sampling defaults, its EOS tokens and stop strings, and its suppressed tokens.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::checkpoint::{Checkpoint, LoadError};
use crate::sampling::SamplingParams;

const FILE: &str = "generation_config.json";
const MODEL_FILE: &str = "config.json";

#[derive(Deserialize)]
#[serde(untagged, expecting = "`eos_token_id` must be a token id or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`stop_strings` must be a string or a list of them")]
enum Texts {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct File {
    stop_strings: Option<Texts>,
    suppress_tokens: Option<Vec<u32>>,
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
    text_config: Option<Box<ModelFile>>,
}

pub struct GenerationDefaults {
    pub sampling: SamplingParams,
    pub end_ids: Vec<u32>,
    /// These apply to a request that has no `stop`.
    pub stop_strings: Vec<String>,
    /// These tokens are never sampled. Like any logits processor, suppressing them changes no raw logprob.
    pub suppressed_ids: Vec<u32>,
}

impl GenerationDefaults {
    pub fn identity(&self) -> String {
        let SamplingParams { temperature, top_k, top_p, min_p, repetition_penalty, .. } = self.sampling;
        let shared = json!([self.end_ids, temperature, top_k, top_p, min_p, repetition_penalty]);
        // Users store fingerprints, so these two settings are hashed only for a model that has them.
        if self.stop_strings.is_empty() && self.suppressed_ids.is_empty() {
            return shared.to_string();
        }
        json!([shared, self.stop_strings, self.suppressed_ids]).to_string()
    }

    /// Loads the defaults. The end ids come from `generation_config.json`, or else from `config.json`, and include the
    /// tokenizer's own. Ids outside the vocabulary are dropped.
    pub fn load(checkpoint: &Checkpoint, tokenizer_end: Option<u32>, vocabulary: usize) -> Result<Self, LoadError> {
        // Older checkpoints keep these settings in the model's config.
        let (name, json) = match checkpoint.json::<Value>(FILE)? {
            Some(json) => (FILE, json),
            None => (MODEL_FILE, checkpoint.json(MODEL_FILE)?.unwrap_or_default()),
        };
        if let Some(key) = unsupported_rule(&json) {
            return Err(
                checkpoint.error(name, format!("`{key}` would change which tokens are chosen, and is not supported"))
            );
        }
        let file = File::deserialize(&json).map_err(|error| checkpoint.error(name, error))?;
        let model_ends = checkpoint
            .json::<ModelFile>(MODEL_FILE)?
            .and_then(|model| model.eos_token_id.or_else(|| model.text_config?.eos_token_id));
        let mut end_ids = match file.eos_token_id.or(model_ends) {
            Some(Ids::One(id)) => vec![id],
            Some(Ids::Many(ids)) => ids,
            None => Vec::new(),
        };
        if let Some(id) = tokenizer_end
            && !end_ids.contains(&id)
        {
            end_ids.push(id);
        }
        end_ids.retain(|&id| (id as usize) < vocabulary);
        let mut suppressed_ids = file.suppress_tokens.unwrap_or_default();
        suppressed_ids.retain(|&id| (id as usize) < vocabulary);
        let stop_strings = match file.stop_strings {
            Some(Texts::One(text)) => vec![text],
            Some(Texts::Many(texts)) => texts,
            None => Vec::new(),
        };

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
            Some((key, wanted)) => Err(checkpoint.error(name, format!("`{key}` must be {wanted}"))),
            None => Ok(Self { sampling, end_ids, stop_strings, suppressed_ids }),
        }
    }
}

/// Returns the first setting that would change the output of transformers' `generate` and that our sampler doesn't
/// implement.
fn unsupported_rule(json: &Value) -> Option<&'static str> {
    let lists =
        ["begin_suppress_tokens", "bad_words_ids", "force_words_ids", "sequence_bias"].map(|key| (key, json!([])));
    let zeros =
        ["no_repeat_ngram_size", "min_new_tokens", "min_length", "epsilon_cutoff", "eta_cutoff", "penalty_alpha"]
            .map(|key| (key, json!(0)));
    let ones = ["typical_p", "guidance_scale", "num_beams", "encoder_repetition_penalty"].map(|key| (key, json!(1)));
    let unset = [
        "forced_bos_token_id",
        "forced_eos_token_id",
        "watermarking_config",
        "top_h",
        "dola_layers",
        "exponential_decay_length_penalty",
    ]
    .map(|key| (key, Value::Null));
    let is_neutral = |value: &Value, neutral: &Value| {
        value.is_null() || value == neutral || (value.is_number() && value.as_f64() == neutral.as_f64())
    };
    let mut rules = lists.into_iter().chain(zeros).chain(ones).chain(unset);
    rules.find(|(key, neutral)| !is_neutral(&json[key], neutral)).map(|(key, _)| key)
}
