//! Reads the files that sentence-transformers saves beside a model. Whatever would make that library compute another
//! value than we do is refused.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::checkpoint::{Checkpoint, LoadError, MODULES_FILE};

const TRANSFORMER_FILE: &str = "sentence_bert_config.json";
const MODEL_FILE: &str = "config_sentence_transformers.json";
/// These settings of the transformer module change no value. The lengths only truncate, which we leave to the request.
const WITHOUT_EFFECT: [&str; 6] =
    ["document_length", "max_seq_length", "module_output_name", "query_length", "transformer_task", "unpad_inputs"];

#[derive(Deserialize)]
struct Module {
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    path: String,
}

impl Module {
    /// The classes have moved between packages, so only the last part of the name counts.
    fn is(&self, name: &str) -> bool {
        self.class.starts_with("sentence_transformers.") && self.class.rsplit('.').next() == Some(name)
    }

    fn config_file(&self) -> String {
        format!("{}/config.json", self.path)
    }
}

/// Returns whether an embedding model normalizes its embeddings, or `None` if the checkpoint lists no modules.
pub fn read_normalization(checkpoint: &Checkpoint) -> Result<Option<bool>, LoadError> {
    let Some(modules) = read_modules(checkpoint, &["Transformer", "Pooling", "Normalize"])? else { return Ok(None) };
    let pooling = modules.get(1).ok_or_else(|| checkpoint.error(MODULES_FILE, "it has no Pooling module"))?;
    check_pooling(checkpoint, &pooling.config_file())?;
    let Some(normalize) = modules.get(2) else { return Ok(Some(false)) };
    let file = normalize.config_file();
    let settings: Map<String, Value> = checkpoint.json(&file)?.unwrap_or_default();
    match settings.iter().find(|(_, value)| !value.is_null() && **value != "sentence_embedding") {
        Some((key, value)) => Err(unsupported(checkpoint, &file, key, value)),
        None => Ok(Some(true)),
    }
}

/// Checks the modules of a classifier, and returns the activation that was saved with them, or null.
pub fn read_activation(checkpoint: &Checkpoint) -> Result<Value, LoadError> {
    if read_modules(checkpoint, &["Transformer"])?.is_none() {
        return Ok(Value::Null);
    }
    let settings: Value = checkpoint.json(MODEL_FILE)?.unwrap_or_default();
    Ok(settings["activation_fn"].clone())
}

/// Reads the list of modules, which must be `supported` or a start of it.
fn read_modules(checkpoint: &Checkpoint, supported: &[&str]) -> Result<Option<Vec<Module>>, LoadError> {
    let Some(modules) = checkpoint.json::<Vec<Module>>(MODULES_FILE)? else { return Ok(None) };
    for (index, module) in modules.iter().enumerate() {
        if supported.get(index).is_none_or(|name| !module.is(name)) {
            let cause = format!("{} is not supported (only {}, in that order)", module.class, supported.join(", "));
            return Err(checkpoint.error(MODULES_FILE, cause));
        }
    }
    if let Some(transformer) = modules.first().filter(|transformer| !transformer.path.is_empty()) {
        let cause = format!("its Transformer is in {:?}, and must be at the top of the folder", transformer.path);
        return Err(checkpoint.error(MODULES_FILE, cause));
    }
    check_transformer(checkpoint)?;
    check_model(checkpoint)?;
    Ok(Some(modules))
}

fn check_transformer(checkpoint: &Checkpoint) -> Result<(), LoadError> {
    let settings: Map<String, Value> = checkpoint.json(TRANSFORMER_FILE)?.unwrap_or_default();
    for (key, value) in &settings {
        let is_harmless = match key.as_str() {
            // With this modality, the library passes every text through the chat template.
            "modality_config" => value["message"].is_null(),
            key => WITHOUT_EFFECT.contains(&key) || value.is_null() || *value == false || *value == json!({}),
        };
        if !is_harmless {
            return Err(unsupported(checkpoint, TRANSFORMER_FILE, key, value));
        }
    }
    Ok(())
}

fn check_model(checkpoint: &Checkpoint) -> Result<(), LoadError> {
    let settings: Value = checkpoint.json(MODEL_FILE)?.unwrap_or_default();
    let prompt_name = &settings["default_prompt_name"];
    if prompt_name.as_str().is_some_and(|name| settings["prompts"][name] != "") {
        return Err(unsupported(checkpoint, MODEL_FILE, "default_prompt_name", prompt_name));
    }
    if !settings["truncate_dim"].is_null() {
        return Err(unsupported(checkpoint, MODEL_FILE, "truncate_dim", &settings["truncate_dim"]));
    }
    Ok(())
}

fn check_pooling(checkpoint: &Checkpoint, file: &str) -> Result<(), LoadError> {
    let settings: Map<String, Value> = checkpoint.json(file)?.ok_or_else(|| checkpoint.missing(file))?;
    let modes: Vec<&str> = match settings.get("pooling_mode") {
        Some(Value::String(mode)) => vec![mode.as_str()],
        Some(Value::Array(modes)) => modes.iter().filter_map(Value::as_str).collect(),
        // Older files have a flag for each mode.
        _ => {
            let turned_on = settings.iter().filter(|(_, value)| **value == true);
            turned_on.filter_map(|(key, _)| key.strip_prefix("pooling_mode_")).collect()
        }
    };
    if modes == ["lasttoken"] {
        return Ok(());
    }
    let found = if modes.is_empty() { "mean".to_owned() } else { modes.join(" and ") };
    Err(checkpoint.error(file, format!("the pooling mode {found} is not supported (only lasttoken)")))
}

fn unsupported(checkpoint: &Checkpoint, file: &str, key: &str, value: &Value) -> LoadError {
    checkpoint.error(file, format!("`{key}` {value} is not supported"))
}
