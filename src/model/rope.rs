//! Rotary position frequencies.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{Config, ConfigError, Result};
use crate::tensor::RopeLayout;

const CONTEXT: &str = "original_max_position_embeddings";
const SHARE: &str = "partial_rotary_factor";

/// How a family interprets `partial_rotary_factor`.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum PartialRotary {
    /// RoPE applies to every dimension of a head.
    #[default]
    Whole,
    /// RoPE applies to that fraction of a head's leading dimensions, with the frequencies of a head of that size.
    Leading,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    theta: f64,
    /// The rotary dimension: the number of a head's dimensions that are paired for rotation.
    pub width: usize,
    scaling: Scaling,
    /// Cosines and sines are multiplied by this.
    pub magnitude: f32,
    pub layout: RopeLayout,
}

#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    None,
    Linear {
        factor: f32,
    },
    /// Divides the low frequencies by `factor`, keeps the high ones, and interpolates between them.
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        original_context: f32,
    },
    /// Keeps the frequencies of the pairs up to `low`, divides those from `high` on by `factor`, and interpolates
    /// between them.
    Yarn {
        factor: f32,
        low: f32,
        high: f32,
    },
    /// LongRoPE divides each pair's frequency by its `short` factor in a sequence that fits the original context, and
    /// by its `long` factor in a longer sequence.
    Long {
        short: Vec<f32>,
        long: Vec<f32>,
        original_context: f32,
        /// The served context is longer than the original.
        is_extended: bool,
    },
    /// Only the first `pairs` pairs rotate. The others have a frequency of zero.
    Proportional {
        pairs: usize,
        factor: f32,
    },
    /// GGUF stores some scalings as one divisor for each pair of dimensions.
    Divisors(Vec<f32>),
}

fn given<'a>(config: Config<'a>, key: &str) -> Option<&'a Value> {
    Some(&config.0[key]).filter(|value| !value.is_null() && **value != json!({}))
}

impl Rope {
    /// Reads the rope that all layers share.
    pub fn read(config: Config, default_theta: f64, head_dim: usize, partial_rotary: PartialRotary) -> Result<Self> {
        let scaling = given(config, "rope_scaling");
        let newer = given(config, "rope_parameters");
        let theta = config.number("rope_theta", default_theta)?;
        // As in transformers, `rope_scaling` replaces all of `rope_parameters`.
        let mut parameters = scaling.or(newer).cloned().unwrap_or_else(|| json!({"rope_type": "default"}));
        if let Some(parameters) = parameters.as_object_mut() {
            parameters.extend(given(config, CONTEXT).map(|outer| (CONTEXT.to_owned(), outer.clone())));
            parameters.entry(SHARE).or_insert(config.0[SHARE].clone());
        }
        let rope = Self::parse(config, theta, &parameters, head_dim, partial_rotary).map_err(|error| match error {
            ConfigError::RopeType(_) => ConfigError::RopeType(scaling.or(newer).cloned().unwrap_or_default()),
            other => other,
        })?;
        if let Some(lost) = newer.and_then(|newer| newer["rope_theta"].as_f64()).filter(|&lost| lost != rope.theta) {
            // transformers would fall back to its default theta here, which would ruin a trained model's output.
            if parameters["rope_theta"].is_null() && config.0["rope_theta"].is_null() {
                let wanted =
                    format!("given a `rope_theta`, since it replaces `rope_parameters` with its theta of {lost}");
                return Err(ConfigError::invalid("rope_scaling", wanted, scaling.cloned().unwrap_or_default()));
            }
        }
        Ok(rope)
    }

    /// Reads the RoPE of full layers and then that of sliding layers, each with its own default theta and head size.
    /// `rope_scaling` applies only to the full layers.
    pub fn read_by_layer_type(config: Config, thetas: [f64; 2], head_dims: [usize; 2]) -> Result<Vec<Self>> {
        const KINDS: [&str; 2] = ["full_attention", "sliding_attention"];
        let nested = given(config, "rope_parameters").unwrap_or(&Value::Null);
        if !nested.is_null()
            && !nested.as_object().is_some_and(|kinds| kinds.keys().all(|kind| KINDS.contains(&&**kind)))
        {
            return Err(ConfigError::invalid("rope_parameters", "given for each layer type", nested.clone()));
        }
        let read = |index: usize| {
            let own = Some(&nested[KINDS[index]]).filter(|own| own.is_object());
            let mut parameters = own.cloned().unwrap_or_else(|| json!({"rope_type": "default"}));
            if let Some(scaling) = given(config, "rope_scaling").filter(|_| index == 0) {
                // Without a `rope_type`, transformers would keep the layer type's own, and so apply no scaling.
                if !scaling["rope_type"].is_string() {
                    return Err(ConfigError::invalid("rope_scaling", "given a `rope_type`", scaling.clone()));
                }
                parameters = Config(scaling).with_defaults(parameters);
            }
            // transformers doesn't look for this key within a layer type.
            Config(&parameters).require("truncate", true)?;
            Self::parse(config, thetas[index], &parameters, head_dims[index], PartialRotary::Whole)
        };
        (0..KINDS.len()).map(read).collect()
    }

    /// `parameters` may override `theta`.
    fn parse(
        config: Config,
        theta: f64,
        parameters: &Value,
        head_dim: usize,
        partial_rotary: PartialRotary,
    ) -> Result<Self> {
        let theta = parameters["rope_theta"].as_f64().unwrap_or(theta);
        if theta <= 0.0 {
            return Err(ConfigError::invalid("rope_theta", "positive", theta));
        }
        let kind = parameters["rope_type"].as_str().or(parameters["type"].as_str());
        let share = parameters[SHARE].as_f64().unwrap_or(1.0);
        let turned = (head_dim as f64 * share) as usize;
        let is_proportional = kind == Some("proportional");
        let is_whole = partial_rotary == PartialRotary::Whole && !is_proportional;
        if (is_whole && share != 1.0) || !(2..=head_dim).contains(&turned) || !turned.is_multiple_of(2) {
            return Err(ConfigError::Unsupported { key: SHARE, value: share.into() });
        }
        let width = if is_proportional { head_dim } else { turned };
        let reader = Parameters { json: parameters, max_positions: config.0["max_position_embeddings"].as_f64() };
        let (scaling, magnitude) = match kind {
            None if parameters["rope_theta"].is_number() => (Scaling::None, 1.0),
            Some("default") => (Scaling::None, 1.0),
            Some("linear") => (Scaling::Linear { factor: reader.positive("factor")? as f32 }, 1.0),
            Some("llama3") => (reader.llama3()?, 1.0),
            Some("yarn") => reader.yarn(theta, width)?,
            Some("longrope") => reader.long(width)?,
            Some("proportional") => {
                (Scaling::Proportional { pairs: turned / 2, factor: Config(parameters).positive("factor", 1.0)? }, 1.0)
            }
            Some("divisors") => (Scaling::Divisors(reader.divisors("divisors", width)?), 1.0),
            _ => return Err(ConfigError::RopeType(parameters.clone())),
        };
        Ok(Self { theta, width, scaling, magnitude, layout: RopeLayout::default() })
    }

    /// Records the longest context that will be served. If it fits the original context, LongRoPE needs only its short
    /// factors.
    pub fn serve(&mut self, context: usize) {
        if let Scaling::Long { original_context, is_extended, .. } = &mut self.scaling {
            *is_extended = context as f32 > *original_context;
        }
    }

    /// Returns the radians per position of each pair of dimensions, rounded to f32 where transformers rounds.
    pub fn frequencies(&self) -> Vec<f32> {
        (0..self.width / 2).map(|pair| self.scaled(pair, self.period(pair))).collect()
    }

    /// Returns LongRoPE's original context and the frequencies of a longer sequence, if one can be served.
    pub fn long_form(&self) -> Option<(usize, Vec<f32>)> {
        let Scaling::Long { long, original_context, is_extended: true, .. } = &self.scaling else { return None };
        let frequencies = long.iter().enumerate().map(|(pair, divisor)| 1.0 / (divisor * self.period(pair)));
        Some((*original_context as usize, frequencies.collect()))
    }

    fn period(&self, pair: usize) -> f32 {
        libm::pow(self.theta, f64::from((2 * pair) as f32 / self.width as f32)) as f32
    }

    /// `period` is the number of positions in which the pair would turn by one radian.
    fn scaled(&self, pair: usize, period: f32) -> f32 {
        let frequency = 1.0 / period;
        match self.scaling {
            Scaling::None => frequency,
            Scaling::Divisors(ref divisors) => frequency / divisors[pair],
            Scaling::Linear { factor } => frequency / factor,
            Scaling::Proportional { pairs, factor } => f32::from(pair < pairs) * frequency / factor,
            Scaling::Long { ref short, .. } => 1.0 / (short[pair] * period),
            Scaling::Llama3 { factor, low, high, original_context } => {
                let turns = original_context / (TAU / frequency);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
            Scaling::Yarn { factor, low, high } => {
                let kept = 1.0 - ((pair as f32 - low) / (high - low)).clamp(0.0, 1.0);
                1.0 / (factor * period) * (1.0 - kept) + frequency * kept
            }
        }
    }
}

/// Reads the settings of one kind of scaling.
struct Parameters<'a> {
    json: &'a Value,
    max_positions: Option<f64>,
}

impl Parameters<'_> {
    fn optional(&self, key: &str) -> Option<f64> {
        self.json[key].as_f64().filter(|&value| value > 0.0)
    }

    fn positive(&self, key: &'static str) -> Result<f64> {
        self.optional(key).ok_or(ConfigError::RopeParameter(key))
    }

    fn original_context(&self) -> Result<f64> {
        match self.max_positions {
            Some(max_positions) if self.json.get(CONTEXT).is_none() => Ok(max_positions),
            _ => self.positive(CONTEXT),
        }
    }

    /// Returns the scaling factor: the ratio of the extended context to the original one.
    fn extension(&self) -> Result<f64> {
        match self.max_positions {
            Some(extended) if self.json["factor"].is_null() => Ok(extended / self.original_context()?),
            _ => self.positive("factor"),
        }
    }

    fn divisors(&self, key: &'static str, width: usize) -> Result<Vec<f32>> {
        let divisors = Vec::<f32>::deserialize(&self.json[key]).ok();
        let divisors = divisors.filter(|all| all.len() == width / 2 && all.iter().all(|&divisor| divisor > 0.0));
        divisors
            .ok_or_else(|| ConfigError::invalid(key, format!("{} positive numbers", width / 2), self.json[key].clone()))
    }

    fn llama3(&self) -> Result<Scaling> {
        Ok(Scaling::Llama3 {
            factor: self.positive("factor")? as f32,
            low: self.positive("low_freq_factor")? as f32,
            high: self.positive("high_freq_factor")? as f32,
            original_context: self.original_context()? as f32,
        })
    }

    fn yarn(&self, theta: f64, width: usize) -> Result<(Scaling, f32)> {
        let factor = self.extension()?;
        let context = self.original_context()?;
        let pair_with_turns = |key, default: f64| {
            let turns = self.optional(key).unwrap_or(default);
            width as f64 * libm::log(context / (turns * std::f64::consts::TAU)) / (2.0 * libm::log(theta))
        };
        let mut low = pair_with_turns("beta_fast", 32.0);
        let mut high = pair_with_turns("beta_slow", 1.0);
        if Config(self.json).flag("truncate", true)? {
            low = low.floor();
            high = high.ceil();
        }
        let low = low.max(0.0) as f32;
        let high = high.min(width as f64 - 1.0) as f32;
        let grown = |weight: f64| 0.1 * weight * libm::log(factor.max(1.0)) + 1.0;
        let magnitude = match (self.optional("mscale"), self.optional("mscale_all_dim")) {
            (Some(own), Some(of_all)) => grown(own) / grown(of_all),
            _ => grown(1.0),
        };
        let scaling = Scaling::Yarn { factor: factor as f32, low, high: if low == high { high + 0.001 } else { high } };
        Ok((scaling, Config(self.json).positive("attention_factor", magnitude)?))
    }

    fn long(&self, width: usize) -> Result<(Scaling, f32)> {
        let factor = self.extension()?;
        let context = self.original_context()?;
        let short = self.divisors("short_factor", width)?;
        let long = self.divisors("long_factor", width)?;
        let magnitude = (1.0 + libm::log(factor.max(1.0)) / libm::log(context)).sqrt();
        let scaling = Scaling::Long { short, long, original_context: context as f32, is_extended: false };
        Ok((scaling, Config(self.json).positive("attention_factor", magnitude)?))
    }
}
