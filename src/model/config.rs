//! Reads the keys of a `config.json`. An unsupported setting that would change the model's output is refused, with an
//! error that names the key.

use serde_json::Value;

/// This is far above any real model, and low enough that products of sizes can't overflow.
const MAX_SIZE: u64 = 1 << 24;

#[derive(Debug, thiserror::Error)]
pub enum ConfigError {
    #[error("the architecture {name} is not supported (only {})", supported.join(", "))]
    UnknownArchitecture { name: Value, supported: Vec<&'static str> },
    #[error("a sliding window or experts are not supported for this architecture")]
    UnexpectedWindow,
    #[error("in `{0}`, {1}")]
    Within(&'static str, Box<ConfigError>),
    #[error(
        "`{0}` quantizes more than the weights, which is not supported; a weight-only checkpoint, such as W4A16 or W8A16, is"
    )]
    QuantizedActivations(&'static str),
    #[error("`{0}` is missing")]
    Missing(&'static str),
    #[error("`{key}` must be {wanted}; got {value}")]
    Invalid { key: &'static str, wanted: String, value: Value },
    #[error("`{key}` {value} is not supported")]
    Unsupported { key: &'static str, value: Value },
    #[error("`{key}` has no entry for layer {layer}")]
    ShortList { key: &'static str, layer: usize },
    #[error("{0} in `layer_types` is not supported with these settings")]
    LayerType(Value),
    #[error("{query_heads} attention heads don't divide among {kv_heads} key-value heads")]
    UnevenHeads { query_heads: usize, kv_heads: usize },
    #[error("this drafter was made for another model: {0}")]
    OtherTarget(String),
    #[error("rope scaling needs a positive `{0}`")]
    RopeParameter(&'static str),
    #[error("rope scaling {0} is not supported (only default, linear, llama3, yarn and longrope)")]
    RopeType(Value),
}

impl ConfigError {
    pub fn invalid(key: &'static str, wanted: impl Into<String>, value: impl Into<Value>) -> Self {
        Self::Invalid { key, wanted: wanted.into(), value: value.into() }
    }
}

pub type Result<T> = std::result::Result<T, ConfigError>;

/// A model's config. A key that is null counts as missing, and gets its `default`.
#[derive(Clone, Copy)]
pub struct Config<'a>(pub &'a Value);

impl<'a> Config<'a> {
    pub fn flag(self, key: &'static str, default: bool) -> Result<bool> {
        self.read(key, "true or false", Some(default), Value::as_bool)
    }

    pub fn number(self, key: &'static str, default: f64) -> Result<f64> {
        self.read(key, "a number", Some(default), Value::as_f64)
    }

    /// Reads a factor or a limit, which must be above zero.
    pub fn positive(self, key: &'static str, default: f64) -> Result<f32> {
        let positive = |value: &Value| value.as_f64().filter(|&number| number as f32 > 0.0);
        self.read(key, "a positive number", Some(default), positive).map(|number| number as f32)
    }

    /// Returns a copy of the config in which missing keys are filled in from `defaults`.
    pub fn with_defaults(self, mut defaults: Value) -> Value {
        if let Some(members) = self.0.as_object() {
            for (key, value) in members {
                defaults[key] = value.clone();
            }
        }
        defaults
    }

    /// Reads an integer that may be zero.
    pub fn count(self, key: &'static str, default: u64) -> Result<u64> {
        self.read(key, "a count", Some(default), Value::as_u64)
    }

    /// Reads a positive integer. Without a default, the key is required.
    pub fn size(self, key: &'static str, default: Option<usize>) -> Result<usize> {
        let size =
            |value: &Value| value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size)).map(|size| size as usize);
        self.read(key, &format!("an integer from 1 to {MAX_SIZE}"), default, size)
    }

    /// Returns a layer's entry in the list `key`, if there is such a list.
    pub fn layer_entry(self, key: &'static str, layer: usize) -> Result<Option<&'a Value>> {
        let list = &self.0[key];
        if list.is_null() {
            return Ok(None);
        }
        list.get(layer).map(Some).ok_or(ConfigError::ShortList { key, layer })
    }

    /// Refuses any value of `key` but `supported`.
    pub fn require(self, key: &'static str, supported: impl Into<Value>) -> Result<()> {
        let value = &self.0[key];
        let supported = supported.into();
        let is_same_number = value.as_f64().is_some_and(|number| supported.as_f64() == Some(number));
        if value.is_null() || *value == supported || is_same_number {
            Ok(())
        } else {
            Err(ConfigError::Unsupported { key, value: value.clone() })
        }
    }

    /// Reads `sliding_window`. Only a missing key gets the default: null means that there is no window.
    pub fn sliding_window(self, default: Option<usize>) -> Result<Option<usize>> {
        match self.0.get("sliding_window") {
            None => Ok(default),
            Some(Value::Null) => Ok(None),
            Some(_) => self.size("sliding_window", None).map(Some),
        }
    }

    /// Returns `window` if the layer uses sliding attention. `layer_types` decides that, or `slides_by_default` if the
    /// config has no such list.
    pub fn layer_window(self, layer: usize, window: Option<usize>, slides_by_default: bool) -> Result<Option<usize>> {
        match self.layer_entry("layer_types", layer)? {
            None => Ok(window.filter(|_| slides_by_default)),
            Some(kind) if kind == "full_attention" => Ok(None),
            Some(kind) if kind == "sliding_attention" && window.is_some() => Ok(window),
            Some(kind) => Err(ConfigError::LayerType(kind.clone())),
        }
    }

    fn read<T>(
        self,
        key: &'static str,
        wanted: &str,
        default: Option<T>,
        read: impl Fn(&Value) -> Option<T>,
    ) -> Result<T> {
        match &self.0[key] {
            Value::Null => default.ok_or(ConfigError::Missing(key)),
            value => read(value).ok_or_else(|| ConfigError::invalid(key, wanted, value.clone())),
        }
    }
}
