//! PEFT's `adapter_config.json`, for LoRA.

use fancy_regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::checkpoint::{ADAPTER_CONFIG_FILE, Checkpoint, LoadError};

/// These settings don't affect inference. They only describe an adapter or its base model, or control its training.
const WITHOUT_EFFECT: [&str; 12] = [
    "auto_mapping",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "task_type",
];
/// These values of `init_lora_weights` leave the base model's weights unchanged.
const PLAIN_STARTS: [&str; 5] = ["gaussian", "eva", "orthogonal", "mica", "nora"];
/// PEFT lists all of these in `modules_to_save` for a classifier. Our families have only `score`.
const CLASSIFIER_MODULES: [&str; 3] = ["classifier", "pre_classifier", "score"];
const PEFT_DEFAULT: f64 = 8.0;

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany<T> {
    One(T),
    Many(Vec<T>),
}

#[derive(Deserialize)]
struct Stored {
    peft_type: Value,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    r: Option<usize>,
    lora_alpha: Option<f64>,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    target_modules: Option<OneOrMany<String>>,
    exclude_modules: Option<OneOrMany<String>>,
    layers_to_transform: Option<OneOrMany<usize>>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// Selects modules either by a regex for the whole name, or by a list of name suffixes.
enum Modules {
    Matching(Regex),
    EndingIn(Vec<String>),
}

impl Modules {
    fn new(field: &str, stored: Option<OneOrMany<String>>) -> Result<Option<Self>, String> {
        Ok(match stored {
            None => None,
            Some(OneOrMany::One(all)) if all.eq_ignore_ascii_case("all-linear") => None,
            Some(OneOrMany::One(pattern)) => Some(Self::Matching(regex(field, &format!("^(?:{pattern})$"))?)),
            Some(OneOrMany::Many(endings)) => Some(Self::EndingIn(endings)),
        })
    }

    fn has(&self, module: &str) -> bool {
        match self {
            Self::Matching(pattern) => pattern.is_match(module).unwrap_or(false),
            Self::EndingIn(endings) => {
                endings.iter().any(|ending| format!(".{module}").ends_with(&format!(".{ending}")))
            }
        }
    }
}

fn regex(field: &str, pattern: &str) -> Result<Regex, String> {
    Regex::new(pattern).map_err(|error| format!("`{field}` has a pattern that can't be read: {error}"))
}

/// A number that may differ from module to module.
struct PerModule {
    /// The first pattern that matches the end of a module's name gives its number.
    patterns: Vec<(Regex, f64)>,
    otherwise: f64,
}

impl PerModule {
    fn new(field: &str, patterns: Option<Map<String, Value>>, otherwise: Option<f64>) -> Result<Self, String> {
        let read = |(pattern, value): (String, Value)| {
            let number = value.as_f64().ok_or_else(|| format!("`{field}` must have numbers; got {value}"))?;
            Ok((regex(field, &format!(r"^(?:.*\.)?(?:{pattern})$"))?, number))
        };
        let patterns = patterns.into_iter().flatten().map(read).collect::<Result<_, String>>()?;
        Ok(Self { patterns, otherwise: otherwise.unwrap_or(PEFT_DEFAULT) })
    }

    fn of(&self, module: &str) -> f64 {
        let fitting = self.patterns.iter().find(|(pattern, _)| pattern.is_match(module).unwrap_or(false));
        fitting.map_or(self.otherwise, |&(_, number)| number)
    }
}

pub struct AdapterConfig {
    /// The Hub id or path of the model that the adapter was trained on. `revision` is that model's revision.
    pub base: Option<String>,
    pub revision: Option<String>,
    /// If true, the adapter has a classifier's whole head.
    pub saves_score: bool,
    /// Whether the adapter classifies each token or the whole prompt, if its task type says that.
    pub(super) is_per_token: Option<bool>,
    ranks: PerModule,
    alphas: PerModule,
    divides_by_root: bool,
    targets: Option<Modules>,
    excluded: Option<Modules>,
    layers: Vec<usize>,
}

impl AdapterConfig {
    pub fn read(checkpoint: &Checkpoint) -> Result<Self, LoadError> {
        let stored = checkpoint.json(ADAPTER_CONFIG_FILE)?.ok_or_else(|| checkpoint.missing(ADAPTER_CONFIG_FILE))?;
        Self::new(stored).map_err(|cause| checkpoint.error(ADAPTER_CONFIG_FILE, cause))
    }

    fn new(stored: Stored) -> Result<Self, String> {
        if stored.peft_type != "LORA" {
            return Err(format!("`peft_type` is {}, and only \"LORA\" is supported", stored.peft_type));
        }
        if let Some((name, value)) = stored.others.iter().find(|(name, value)| !is_harmless(name, value)) {
            return Err(format!(
                "`{name}` is {value}, which is not supported; merge the adapter into its model instead"
            ));
        }
        let is_per_token = match stored.others.get("task_type").and_then(Value::as_str) {
            Some("SEQ_CLS") => Some(false),
            Some("TOKEN_CLS") => Some(true),
            _ => None,
        };
        let saved_modules = stored.others.get("modules_to_save").and_then(Value::as_array);
        let lists_score = saved_modules.is_some_and(|modules| modules.iter().any(|module| module == "score"));
        Ok(Self {
            saves_score: is_per_token.is_some() || lists_score,
            is_per_token,
            base: stored.base_model_name_or_path.filter(|name| !name.is_empty()),
            revision: stored.revision,
            ranks: PerModule::new("rank_pattern", stored.rank_pattern, stored.r.map(|rank| rank as f64))?,
            alphas: PerModule::new("alpha_pattern", stored.alpha_pattern, stored.lora_alpha)?,
            divides_by_root: stored.use_rslora == Some(true),
            layers: match stored.layers_to_transform {
                None => Vec::new(),
                Some(OneOrMany::One(layer)) => vec![layer],
                Some(OneOrMany::Many(layers)) => layers,
            },
            targets: Modules::new("target_modules", stored.target_modules)?,
            excluded: Modules::new("exclude_modules", stored.exclude_modules)?,
        })
    }

    /// Returns true if PEFT would apply the adapter's tensors for this module.
    pub(super) fn targets(&self, module: &str) -> bool {
        let layer = module.split('.').find_map(|part| part.parse().ok());
        let is_targeted = self.targets.as_ref().is_none_or(|targets| targets.has(module));
        let is_excluded = self.excluded.as_ref().is_some_and(|excluded| excluded.has(module));
        let is_in_layers = self.layers.is_empty() || layer.is_some_and(|layer| self.layers.contains(&layer));
        is_targeted && !is_excluded && is_in_layers
    }

    pub(super) fn rank_of(&self, module: &str) -> usize {
        self.ranks.of(module) as usize
    }

    pub(super) fn scale_of(&self, module: &str) -> f32 {
        let rank = self.ranks.of(module);
        let divisor = if self.divides_by_root { rank.sqrt() } else { rank };
        (self.alphas.of(module) / divisor) as f32
    }
}

/// Returns whether a setting can be ignored. PEFT often gains new variants, so an unknown setting must be null, false
/// or empty.
fn is_harmless(name: &str, value: &Value) -> bool {
    match (name, value) {
        (_, Value::Null | Value::Bool(false)) | ("init_lora_weights", Value::Bool(true)) => true,
        ("init_lora_weights", Value::String(start)) => PLAIN_STARTS.contains(&start.to_lowercase().as_str()),
        ("modules_to_save", Value::Array(modules)) => {
            modules.iter().all(|module| module.as_str().is_some_and(|module| CLASSIFIER_MODULES.contains(&module)))
        }
        ("bias", _) => value == "none",
        _ if WITHOUT_EFFECT.contains(&name) => true,
        _ => value.as_array().is_some_and(Vec::is_empty) || value.as_object().is_some_and(Map::is_empty),
    }
}
