//! AWQ, in AutoAWQ's `gemm` layout. Each tensor has a row for each input or group, and packs eight outputs in a word.

use super::module::{Module, field, pack};
use super::{group_size, require_empty};
use crate::checkpoint::LoadError;
use crate::model::config::{self, Config, ConfigError};
use crate::tensor::{Code, WeightOnly, WeightOnlyMatrix};

/// The field of a word that each of its eight outputs is in.
const FIELDS: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

pub struct Awq {
    pub group: Option<usize>,
}

impl Awq {
    pub fn read(config: Config) -> config::Result<Self> {
        config.require("bits", 4)?;
        config.require("zero_point", true)?;
        require_empty(config, &["dynamic", "rotation", "adapter"])?;
        for key in ["version", "format", "checkpoint_format"] {
            let value = &config.0[key];
            if !value.is_null() && !value.as_str().is_some_and(|layout| layout.eq_ignore_ascii_case("gemm")) {
                return Err(ConfigError::Unsupported { key, value: value.clone() });
            }
        }
        if config.0["backend"] == "llm-awq" {
            return Err(ConfigError::Unsupported { key: "backend", value: config.0["backend"].clone() });
        }
        Ok(Self { group: group_size(config, Some(128))? })
    }

    pub fn matrix(&self, module: &mut Module) -> Result<WeightOnlyMatrix, LoadError> {
        let Module { outputs, inputs, .. } = *module;
        let group = self.group.unwrap_or(inputs);
        let groups = inputs.div_ceil(group);
        let codes = module.words("qweight", &[inputs, outputs.div_ceil(8)])?;
        let zero_points = module.words("qzeros", &[groups, outputs.div_ceil(8)])?;
        let scales = module.scales("scales", &[groups, outputs])?;
        Ok(module.build(WeightOnly { code: Code::Uint4, scale: scales.kind, group }, |output, row| {
            let own = |word: u32| field(word, FIELDS[output % 8], 4);
            pack((0..inputs).map(|input| own(codes.at(input, output / 8))), 4, row.codes);
            pack((0..groups).map(|group| own(zero_points.at(group, output / 8))), 8, row.zero_points);
            scales.copy(|group| group * outputs + output, row.scales);
        }))
    }
}
