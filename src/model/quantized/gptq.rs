//! GPTQ, as GPTQModel and AutoGPTQ write it. Codes are packed along the inputs, and zero points along the outputs.

use serde_json::{Value, json};

use super::module::{Module, Words, field, pack};
use super::{group_size, require_empty};
use crate::checkpoint::LoadError;
use crate::model::config::{self, Config, ConfigError};
use crate::tensor::{Code, WeightOnly, WeightOnlyMatrix};

#[derive(Clone, Copy, PartialEq)]
enum ZeroPoints {
    /// Version 2 stores them as they are.
    Plain,
    /// GPTQModel's version 1 subtracts one from each field of a whole word, so a zero borrows from its neighbour.
    LoweredInWords,
    /// Other writers of version 1 subtract one too, but readers disagree about what they make of a zero.
    Lowered,
}

pub struct Gptq {
    code: Code,
    group: Option<usize>,
    zero_points: ZeroPoints,
    /// With `desc_act`, a group's inputs aren't consecutive.
    has_act_order: bool,
}

impl Gptq {
    pub fn read(config: Config) -> config::Result<Self> {
        let unsupported = |key: &'static str| ConfigError::Unsupported { key, value: config.0[key].clone() };
        let code = match config.size("bits", None)? {
            4 => Code::Uint4,
            8 => Code::Uint8,
            _ => return Err(unsupported("bits")),
        };
        config.require("pack_dtype", "int32")?;
        require_empty(config, &["dynamic", "rotation", "adapter", "activation", "is_marlin_format"])?;
        let format_key = if config.0["format"].is_null() { "checkpoint_format" } else { "format" };
        if !config.0["format"].is_null() {
            config.require("checkpoint_format", config.0["format"].clone())?;
        }
        let is_by_gptqmodel = config.0["meta"]["quantizer"].to_string().contains("gptqmodel");
        let zero_points = match config.0[format_key].as_str().unwrap_or("gptq") {
            "gptq_v2" => ZeroPoints::Plain,
            "gptq" if is_by_gptqmodel => ZeroPoints::LoweredInWords,
            "gptq" => ZeroPoints::Lowered,
            _ => return Err(unsupported(format_key)),
        };
        Ok(Self {
            code,
            group: group_size(config, Some(128))?,
            zero_points,
            has_act_order: config.flag("desc_act", false)?,
        })
    }

    pub fn identity(&self) -> Value {
        json!([self.code.bits(), self.group, self.zero_points == ZeroPoints::Plain])
    }

    pub fn matrix(&self, module: &mut Module) -> Result<WeightOnlyMatrix, LoadError> {
        let Module { outputs, inputs, .. } = *module;
        let bits = self.code.bits();
        let per_word = 32 / bits;
        let group = self.group.unwrap_or(inputs);
        let groups = inputs.div_ceil(group);
        let codes = module.words("qweight", &[inputs.div_ceil(per_word), outputs])?;
        let stored = module.words("qzeros", &[groups, outputs.div_ceil(per_word)])?;
        let zero_points = self.zero_points(module, stored, groups)?;
        let scales = module.scales("scales", &[groups, outputs])?;
        let input_order = self.input_order(module, group)?;
        let matrix = module.build(WeightOnly { code: self.code, scale: scales.kind, group }, |output, row| {
            let words = Vec::from_iter((0..inputs.div_ceil(per_word)).map(|word| codes.at(word, output)));
            let code = |&input: &u32| field(words[input as usize / per_word], input as usize % per_word, bits);
            match &input_order {
                Some(order) => pack(order.iter().map(code), bits, row.codes),
                None => pack(words.iter().flat_map(|word| word.to_le_bytes()).take(row.codes.len()), 8, row.codes),
            }
            pack(zero_points[output..].iter().step_by(outputs).copied(), 8, row.zero_points);
            scales.copy(|group| group * outputs + output, row.scales);
        });
        Ok(WeightOnlyMatrix { input_order, ..matrix })
    }

    /// Returns the zero points as `[group][output]`.
    fn zero_points(&self, module: &Module, stored: Words, groups: usize) -> Result<Vec<u8>, LoadError> {
        let bits = self.code.bits();
        let per_word = 32 / bits;
        let highest = u32::MAX >> (32 - bits);
        let ones = if self.zero_points == ZeroPoints::Plain { 0 } else { u32::MAX / highest };
        let mut zero_points = Vec::new();
        for group in 0..groups {
            for output in 0..module.outputs {
                let word = stored.at(group, output / per_word);
                if self.zero_points == ZeroPoints::Lowered && u32::from(field(word, output % per_word, bits)) == highest
                {
                    let cause = format!("it has a stored {highest}, which AutoGPTQ and GPTQModel read differently");
                    return Err(module.error("qzeros", &format!("{cause}; convert the checkpoint to gptq_v2")));
                }
                zero_points.push(field(word.wrapping_add(ones), output % per_word, bits));
            }
        }
        Ok(zero_points)
    }

    /// Returns the inputs in the order of their groups, unless they are stored in that order.
    fn input_order(&self, module: &mut Module, group: usize) -> Result<Option<Vec<u32>>, LoadError> {
        if !self.has_act_order && !module.has("g_idx") {
            return Ok(None);
        }
        let groups = module.words("g_idx", &[module.inputs])?;
        let group_of = |input: &u32| groups.at(0, *input as usize) as usize;
        let mut order = Vec::from_iter(0..module.inputs as u32);
        order.sort_by_key(group_of);
        if !order.iter().map(group_of).eq((0..module.inputs).map(|column| column / group)) {
            return Err(module.error("g_idx", &format!("its groups don't have {group} inputs each")));
        }
        Ok(Some(order).filter(|order| !order.is_sorted()))
    }
}
