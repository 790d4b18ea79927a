//! transformers' own FP8, with a scale for each block of rows and columns, or for the whole matrix. On a CPU,
//! transformers runs it on the weights alone, whatever its `activation_scheme`.

use serde::Deserialize;
use serde_json::json;

use super::module::Module;
use crate::checkpoint::{FP8, LoadError};
use crate::model::config::{self, Config, ConfigError};
use crate::tensor::{Code, WeightOnly, WeightOnlyMatrix};

pub struct Fp8 {
    pub block: Option<[usize; 2]>,
}

impl Fp8 {
    pub fn read(config: Config) -> config::Result<Self> {
        const BLOCK: &str = "weight_block_size";
        let json = config.with_defaults(json!({BLOCK: [128, 128]}));
        config.require("fmt", "e4m3")?;
        if json["activation_scheme"] != "static" {
            config.require("activation_scheme", "dynamic")?;
        }
        let block = Option::<[usize; 2]>::deserialize(&json[BLOCK]).ok();
        let block = block.filter(|block| block.is_none_or(|sides| !sides.contains(&0)));
        block
            .map(|block| Self { block })
            .ok_or_else(|| ConfigError::Unsupported { key: BLOCK, value: json[BLOCK].clone() })
    }

    pub fn matrix(&self, module: &mut Module) -> Result<WeightOnlyMatrix, LoadError> {
        let Module { outputs, inputs, .. } = *module;
        let [rows, group] = self.block.unwrap_or([outputs, inputs]);
        let groups = inputs.div_ceil(group);
        let scales = module.scales("weight_scale_inv", &[outputs.div_ceil(rows), groups])?;
        let codes = module.codes("weight", FP8, &[outputs, inputs])?;
        module.skip("activation_scale");
        let matrix = module.build(WeightOnly { code: Code::Fp8, scale: scales.kind, group }, |output, row| {
            row.codes.copy_from_slice(&codes[output * inputs..][..inputs]);
            scales.copy(|group| output / rows * groups + group, row.scales);
        });
        // Users have stored fingerprints for the bits that rounding gives.
        Ok(WeightOnlyMatrix { is_rounded_when_fast: self.block.is_some(), ..matrix })
    }
}
