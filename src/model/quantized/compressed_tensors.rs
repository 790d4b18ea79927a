//! The compressed-tensors library's weight-only formats: integers of 4 and 8 bits, FP8 and NVFP4.
//!
//! A config has a scheme for each group of modules. A module's scheme is the one that its tensors' shapes fit, so the
//! groups' patterns needn't be matched against names that we may have changed.

use serde::Deserialize;
use serde_json::{Value, json};

use super::module::{Module, field, pack};
use super::{group_size, require_empty};
use crate::checkpoint::{FP8, LoadError};
use crate::model::config::{Config, ConfigError, Result};
use crate::tensor::{Code, WeightOnly, WeightOnlyMatrix};

/// A scale covers all rows or all columns.
const ALL: usize = usize::MAX;

#[derive(Clone, Copy, PartialEq)]
struct Scheme {
    code: Code,
    /// Packed integers are offset to be unsigned. Unpacked ones are signed bytes.
    is_packed: bool,
    is_symmetric: bool,
    /// The rows and the columns that share a scale.
    block: [usize; 2],
}

pub struct CompressedTensors(Vec<Scheme>);

impl CompressedTensors {
    pub fn read(config: Config) -> Result<Self> {
        require_empty(config, &["transform_config", "moe_sparsity_config"])?;
        if config.0["sparsity_config"]["format"] != "dense" {
            require_empty(config, &["sparsity_config"])?;
        }
        refuse_activations(config, "kv_cache_scheme")?;
        let groups = config.0["config_groups"].as_object().ok_or(ConfigError::Missing("config_groups"))?;
        let schemes = groups.values().map(|group| Scheme::read(Config(group), &config.0["format"]));
        schemes.collect::<Result<_>>().map(Self)
    }

    pub fn identity(&self) -> Value {
        self.0.iter().map(|scheme| json!(scheme.block.map(|side| (side != ALL).then_some(side)))).collect()
    }

    pub fn matrix(&self, module: &mut Module) -> std::result::Result<WeightOnlyMatrix, LoadError> {
        let within_module = |scheme: &Scheme| Scheme {
            block: [scheme.block[0].min(module.outputs), scheme.block[1].min(module.inputs)],
            ..*scheme
        };
        let mut fitting = Vec::from_iter(self.0.iter().map(within_module).filter(|scheme| scheme.fits(module)));
        fitting.dedup();
        match fitting[..] {
            [scheme] => scheme.matrix(module),
            [] => Err(module.error("weight_scale", "the module's tensors fit none of the `config_groups`")),
            _ => Err(module.error("weight_scale", "the module's tensors fit several of the `config_groups`")),
        }
    }
}

/// transformers rounds whatever these settings name, so its logprobs are not those of the weights alone.
fn refuse_activations(config: Config, key: &'static str) -> Result<()> {
    if config.0[key].is_null() { Ok(()) } else { Err(ConfigError::QuantizedActivations(key)) }
}

impl Scheme {
    fn read(group: Config, outer_format: &Value) -> Result<Self> {
        ["input_activations", "output_activations"].into_iter().try_for_each(|key| refuse_activations(group, key))?;
        let weights = Config(&group.0["weights"]);
        let unsupported = |key: &'static str| ConfigError::Unsupported { key, value: weights.0[key].clone() };
        require_empty(weights, &["dynamic", "sub_block_structure"])?;
        if weights.0["actorder"] != "weight" && weights.0["actorder"] != "static" {
            require_empty(weights, &["actorder"])?;
        }
        let format = if group.0["format"].is_null() { outer_format } else { &group.0["format"] };
        let kind = weights.0["type"].as_str().unwrap_or("int");
        let (code, is_packed) = match (format.as_str().unwrap_or_default(), kind, weights.size("num_bits", Some(8))?) {
            ("pack-quantized", "int", 4) => (Code::Uint4, true),
            ("pack-quantized", "int", 8) => (Code::Uint8, true),
            ("int-quantized" | "naive-quantized", "int", 8) => (Code::Uint8, false),
            ("float-quantized" | "naive-quantized", "float", 8) => (Code::Fp8, false),
            ("nvfp4-pack-quantized", "float", 4) => (Code::Fp4, true),
            (format, kind, bits) => {
                return Err(ConfigError::Unsupported {
                    key: "format",
                    value: format!("{format} of {kind}{bits}").into(),
                });
            }
        };
        let is_symmetric = weights.flag("symmetric", true)?;
        if !is_symmetric && !code.has_zero_point() {
            return Err(unsupported("symmetric"));
        }
        let block = match weights.0["strategy"].as_str() {
            Some("tensor") => [ALL, ALL],
            Some("channel") => [1, ALL],
            Some("group" | "tensor_group") => [1, group_size(weights, None)?.unwrap_or(ALL)],
            Some("block") => {
                let block = <[usize; 2]>::deserialize(&weights.0["block_structure"]).ok();
                block.filter(|sides| !sides.contains(&0)).ok_or_else(|| unsupported("block_structure"))?
            }
            _ => return Err(unsupported("strategy")),
        };
        if (weights.0["strategy"] == "tensor_group") != (code == Code::Fp4) {
            return Err(unsupported("strategy"));
        }
        Ok(Self { code, is_packed, is_symmetric, block })
    }

    /// Returns the name, the type and the number of columns of the tensor of codes.
    fn codes(self, inputs: usize) -> (&'static str, &'static str, usize) {
        match self.code {
            Code::Fp4 => ("weight_packed", "U8", inputs.div_ceil(2)),
            Code::Fp8 => ("weight", FP8, inputs),
            _ if self.is_packed => ("weight_packed", "I32", (inputs * self.code.bits()).div_ceil(32)),
            _ => ("weight", "I8", inputs),
        }
    }

    fn scale_shape(self, module: &Module) -> [usize; 2] {
        [module.outputs.div_ceil(self.block[0]), module.inputs.div_ceil(self.block[1])]
    }

    fn fits(self, module: &Module) -> bool {
        let (name, kind, columns) = self.codes(module.inputs);
        let scales = module.shape("weight_scale").unwrap_or_default();
        let scale_shape = self.scale_shape(module);
        module.shape(name) == Some(&[module.outputs, columns])
            && module.is_fp8(name) == (kind == FP8)
            && (scales == scale_shape || (scale_shape == [1, 1] && scales.iter().all(|&size| size == 1)))
            && module.has("weight_zero_point") != self.is_symmetric
    }

    fn matrix(self, module: &mut Module) -> std::result::Result<WeightOnlyMatrix, LoadError> {
        let (name, kind, columns) = self.codes(module.inputs);
        let codes = module.codes(name, kind, &[module.outputs, columns])?;
        let row_bytes = codes.len() / module.outputs;
        let shape @ [_, groups] = self.scale_shape(module);
        let scales = module.scales("weight_scale", &shape)?;
        let zero_points = self.zero_points(module, shape)?;
        let divisor = (self.code == Code::Fp4).then(|| module.scales("weight_global_scale", &[1])).transpose()?;
        module.skip("weight_shape");
        let offset = if kind == "I8" { 0x80 } else { 0 };
        Ok(module.build(WeightOnly { code: self.code, scale: scales.kind, group: self.block[1] }, |output, row| {
            let first_scale = output / self.block[0] * groups;
            row.codes.iter_mut().zip(&codes[output * row_bytes..]).for_each(|(code, stored)| *code = stored ^ offset);
            scales.copy(|group| first_scale + group, row.scales);
            pack(zero_points.iter().skip(first_scale).take(groups).copied(), 8, row.zero_points);
            if let Some(divisor) = divisor {
                row.divisor.copy_from_slice(&divisor.first().to_le_bytes());
            }
        }))
    }

    /// Returns an unsigned zero point for each scale, if the codes are integers.
    fn zero_points(self, module: &mut Module, [rows, groups]: [usize; 2]) -> std::result::Result<Vec<u8>, LoadError> {
        const NAME: &str = "weight_zero_point";
        let bits = self.code.bits();
        if self.is_symmetric {
            return Ok(if self.code.has_zero_point() { vec![1 << (bits - 1); rows * groups] } else { Vec::new() });
        }
        // The library packs only zero points that each belong to one row.
        if !self.is_packed || self.block[0] > 1 {
            let shape = module.shape("weight_scale").unwrap_or_default();
            return Ok(module
                .codes(NAME, "I8", shape)?
                .iter()
                .map(|signed| signed.wrapping_add(1 << (bits - 1)))
                .collect());
        }
        let per_word = 32 / bits;
        let words = module.words(NAME, &[rows.div_ceil(per_word), groups])?;
        let of_row =
            |row: usize| (0..groups).map(move |group| field(words.at(row / per_word, group), row % per_word, bits));
        Ok((0..rows).flat_map(of_row).collect())
    }
}
