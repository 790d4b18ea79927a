//! Reads the linear modules of published quantized checkpoints. The config says how their tensors are to be read, and a
//! module's own tensors show whether it is quantized at all.

mod awq;
mod compressed_tensors;
mod fp8;
mod gptq;
mod module;

use awq::Awq;
use compressed_tensors::CompressedTensors;
use fp8::Fp8;
use gptq::Gptq;
pub use module::Module;
use serde_json::{Value, json};

use super::config::{Config, ConfigError, Result};
use crate::checkpoint::LoadError;
use crate::tensor::WeightOnlyMatrix;

const KEY: &str = "quantization_config";

pub enum QuantizedFormat {
    Awq(Awq),
    Gptq(Gptq),
    CompressedTensors(CompressedTensors),
    Fp8(Fp8),
}

impl QuantizedFormat {
    /// Returns `None` for a checkpoint that isn't quantized.
    pub fn read(config: Config) -> Result<Option<Self>> {
        let settings = Config(&config.0[KEY]);
        let method = &settings.0["quant_method"];
        let format = match method.as_str().map(str::to_lowercase).as_deref() {
            _ if settings.0.is_null() => return Ok(None),
            Some("awq") => Awq::read(settings).map(Self::Awq),
            Some("gptq") => Gptq::read(settings).map(Self::Gptq),
            Some("compressed-tensors") => CompressedTensors::read(settings).map(Self::CompressedTensors),
            Some("fp8") => Fp8::read(settings).map(Self::Fp8),
            _ => Err(ConfigError::Unsupported { key: "quant_method", value: method.clone() }),
        };
        format.map(Some).map_err(|cause| ConfigError::Within(KEY, Box::new(cause)))
    }

    /// Returns a name and a value for the settings that decide what the tensors mean, for the fingerprint.
    pub fn identity(&self) -> (&'static str, Value) {
        match self {
            Self::Awq(awq) => ("awq", json!(awq.group)),
            Self::Gptq(gptq) => ("gptq", gptq.identity()),
            Self::CompressedTensors(schemes) => ("compressed_tensors", schemes.identity()),
            Self::Fp8(fp8) => ("fp8_block", json!(fp8.block)),
        }
    }

    /// Returns `None` if the module isn't quantized.
    pub fn matrix(&self, module: &mut Module) -> std::result::Result<Option<WeightOnlyMatrix>, LoadError> {
        match self {
            Self::Awq(awq) if module.has("qweight") => awq.matrix(module).map(Some),
            Self::Gptq(gptq) if module.has("qweight") => gptq.matrix(module).map(Some),
            Self::CompressedTensors(schemes) if module.has("weight_scale") => schemes.matrix(module).map(Some),
            Self::Fp8(fp8) if module.is_fp8("weight") => fp8.matrix(module).map(Some),
            _ => Ok(None),
        }
    }
}

/// Refuses any value of these keys but an empty one.
fn require_empty(config: Config, keys: &[&'static str]) -> Result<()> {
    for &key in keys {
        let value = &config.0[key];
        if ![Value::Null, json!(false), json!({}), json!([])].contains(value) {
            return Err(ConfigError::Unsupported { key, value: value.clone() });
        }
    }
    Ok(())
}

/// Reads `group_size`. `None` means that a whole row is one group.
fn group_size(config: Config, default: Option<usize>) -> Result<Option<usize>> {
    if config.0["group_size"] == -1 { Ok(None) } else { config.size("group_size", default).map(Some) }
}
