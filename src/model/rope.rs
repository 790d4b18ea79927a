//! Rotary position frequencies.

use std::f32::consts::TAU;

use serde::Deserialize;
use serde_json::{Value, json};

use super::config::{Config, ConfigError, Result};

#[derive(Clone, Debug)]
pub struct Rope {
    theta: f64,
    scaling: Scaling,
}

#[derive(Clone, Debug)]
enum Scaling {
    None,
    Linear {
        factor: f32,
    },
    /// Slows the long wavelengths by `factor`, keeps the short ones, and blends between.
    Llama3 {
        factor: f32,
        low: f32,
        high: f32,
        original_context: f32,
    },
    /// GGUF stores Llama 3's scaling as one divisor for each pair of dimensions.
    Divisors(Vec<f32>),
}

impl Rope {
    pub fn read(config: Config, default_theta: f64) -> Result<Self> {
        let given = |key: &str| Some(&config.0[key]).filter(|value| !value.is_null() && **value != json!({}));
        let (scaling, newer, theta) =
            (given("rope_scaling"), given("rope_parameters"), config.number("rope_theta", default_theta)?);
        // As in transformers, `rope_scaling` replaces all of `rope_parameters`.
        let mut parameters = scaling.or(newer).cloned().unwrap_or_default();
        if let Some(parameters) = parameters.as_object_mut() {
            const CONTEXT: &str = "original_max_position_embeddings";
            parameters.extend(given(CONTEXT).map(|outer| (CONTEXT.to_owned(), outer.clone())));
            parameters.entry(CONTEXT).or_insert(config.0["max_position_embeddings"].clone());
        }
        let rope = Self::parse(theta, &parameters).map_err(|error| match error {
            ConfigError::RopeType(_) => ConfigError::RopeType(scaling.or(newer).cloned().unwrap_or_default()),
            other => other,
        })?;
        if let Some(lost) = newer.and_then(|newer| newer["rope_theta"].as_f64()).filter(|&lost| lost != rope.theta) {
            tracing::warn!(
                "`rope_scaling` replaces `rope_parameters`, as in transformers, so theta is {} and not {lost}; \
                 to keep it, put `rope_theta` into `rope_scaling`",
                rope.theta
            );
        }
        Ok(rope)
    }

    /// `parameters` may override `theta`.
    fn parse(theta: f64, parameters: &Value) -> Result<Self> {
        let positive = |key: &'static str| {
            let value = parameters[key].as_f64().filter(|value| *value > 0.0);
            value.map(|value| value as f32).ok_or(ConfigError::RopeParameter(key))
        };
        if let Some(factor) = parameters["partial_rotary_factor"].as_f64().filter(|factor| *factor != 1.0) {
            return Err(ConfigError::Unsupported { key: "partial_rotary_factor", value: factor.into() });
        }
        let scaling =
            match parameters["rope_type"].as_str().or(parameters["type"].as_str()) {
                None if parameters.is_null() || parameters["rope_theta"].is_number() => Scaling::None,
                Some("default") => Scaling::None,
                Some("linear") => Scaling::Linear { factor: positive("factor")? },
                Some("llama3") => Scaling::Llama3 {
                    factor: positive("factor")?,
                    low: positive("low_freq_factor")?,
                    high: positive("high_freq_factor")?,
                    original_context: positive("original_max_position_embeddings")?,
                },
                Some("divisors") => Scaling::Divisors(Vec::deserialize(&parameters["divisors"]).map_err(|_| {
                    ConfigError::invalid("divisors", "a list of numbers", parameters["divisors"].clone())
                })?),
                _ => return Err(ConfigError::RopeType(parameters.clone())),
            };
        let theta = parameters["rope_theta"].as_f64().unwrap_or(theta);
        if theta > 0.0 {
            Ok(Self { theta, scaling })
        } else {
            Err(ConfigError::invalid("rope_theta", "positive", theta))
        }
    }

    /// Returns the radians per position of each pair of a head's dimensions, rounded to f32 where transformers rounds.
    pub fn frequencies(&self, head_dim: usize) -> Vec<f32> {
        let base = |pair: usize| 1.0 / libm::pow(self.theta, f64::from((2 * pair) as f32 / head_dim as f32)) as f32;
        (0..head_dim / 2).map(|pair| self.scaled(pair, base(pair))).collect()
    }

    fn scaled(&self, pair: usize, frequency: f32) -> f32 {
        match self.scaling {
            Scaling::None => frequency,
            Scaling::Divisors(ref divisors) => frequency / divisors.get(pair).unwrap_or(&1.0),
            Scaling::Linear { factor } => frequency / factor,
            Scaling::Llama3 { factor, low, high, original_context } => {
                let turns = original_context / (TAU / frequency);
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - kept) * frequency / factor + kept * frequency
            }
        }
    }
}
