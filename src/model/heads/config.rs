//! The keys of a `config.json` that describe a classifier's head or a model's embeddings.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::linear::{HeadSource, HeadSpec};
use super::settings::{EmbeddingSettings, HeadActivation, HeadSettings};
use crate::model::config::{Config, ConfigError, Result};

const MAX_LABELS: usize = 1 << 16;
/// transformers gives a classifier this many labels if its config doesn't say.
const DEFAULT_LABELS: usize = 2;
const TOKENS_KEY: &str = "classifier_from_token";

/// The keys are read only when a head needs them, so a bad one can't keep a model from generating.
pub struct HeadConfig {
    /// The whole config. A multimodal model has its labels there, and not in its `text_config`.
    pub json: Value,
    /// The text model's `pad_token_id`, or the family's default.
    pub pad_token_id: Value,
    /// The `activation_fn` that sentence-transformers saved beside the config, or null.
    pub saved_activation: Value,
}

impl HeadConfig {
    /// Describes the head of a checkpoint that is a classifier.
    pub fn own_head(&self, is_per_token: bool) -> Result<HeadSpec> {
        if !self.json[TOKENS_KEY].is_null() {
            return self.head_from_tokens(is_per_token);
        }
        let labels = self.labels()?;
        let activation = self.activation(labels.len())?;
        self.score_head(labels, activation, is_per_token)
    }

    /// Describes an adapter's head of `count` labels. PEFT saves no labels, so they are the model's if it has as many.
    pub fn adapter_head(&self, count: usize, is_per_token: bool) -> Result<HeadSpec> {
        let labels = self.labels()?;
        if labels.len() == count {
            return self.score_head(labels, self.activation(count)?, is_per_token);
        }
        self.score_head(numbered_labels(count)?, default_activation(count), is_per_token)
    }

    pub fn embedding(&self, normalizes: bool) -> Result<EmbeddingSettings> {
        const KEY: &str = "matryoshka_dimensions";
        // Embedding models that bring their own class do so to change the attention mask or the pooling.
        if !self.json["auto_map"]["AutoModel"].is_null() {
            return Err(ConfigError::Unsupported { key: "auto_map", value: self.json["auto_map"].clone() });
        }
        let listed = Option::<Vec<usize>>::deserialize(&self.json[KEY])
            .map_err(|_| ConfigError::invalid(KEY, "a list of widths", self.json[KEY].clone()))?;
        let matryoshka_dimensions = listed.unwrap_or_default();
        let is_matryoshka = Config(&self.json).flag("is_matryoshka", false)? || !matryoshka_dimensions.is_empty();
        Ok(EmbeddingSettings { normalizes, is_matryoshka, matryoshka_dimensions })
    }

    fn score_head(&self, labels: Vec<String>, activation: HeadActivation, is_per_token: bool) -> Result<HeadSpec> {
        let has_bias = is_per_token && Config(&self.json).flag("token_classification_bias", true)?;
        let pad_id = self.pad_id()?;
        let uses_sep_token = self.uses_sep_token(true)?;
        let settings = HeadSettings { labels, activation, pad_id, is_per_token, uses_sep_token };
        Ok(HeadSpec { settings: Arc::new(settings), source: HeadSource::Score { has_bias } })
    }

    /// Describes a head that is made of rows of the LM head, with vLLM's keys.
    fn head_from_tokens(&self, is_per_token: bool) -> Result<HeadSpec> {
        let invalid = |wanted: &str| ConfigError::invalid(TOKENS_KEY, wanted, self.json[TOKENS_KEY].clone());
        let tokens = Vec::<String>::deserialize(&self.json[TOKENS_KEY]).unwrap_or_default();
        if !(1..=MAX_LABELS).contains(&tokens.len()) {
            return Err(invalid("a list of tokens"));
        }
        let method = &self.json["method"];
        let (labels, source) = if method.is_null() || method == "from_2_way_softmax" {
            let [no, yes] = &tokens[..] else { return Err(invalid("the tokens for no and for yes")) };
            (vec![yes.clone()], HeadSource::TokenDifference { no: no.clone(), yes: yes.clone() })
        } else if method == "no_post_processing" {
            (tokens.clone(), HeadSource::TokenRows(tokens))
        } else {
            return Err(ConfigError::Unsupported { key: "method", value: method.clone() });
        };
        let activation = self.activation(labels.len())?;
        let uses_sep_token = self.uses_sep_token(false)?;
        // The head stands for the logits of the next token, so it reads the last token even if that is the pad token.
        let settings = HeadSettings { labels, activation, pad_id: None, is_per_token, uses_sep_token };
        Ok(HeadSpec { settings: Arc::new(settings), source })
    }

    fn labels(&self) -> Result<Vec<String>> {
        let listed = &self.json["id2label"];
        if listed.is_null() {
            return numbered_labels(Config(&self.json).size("num_labels", Some(DEFAULT_LABELS))?);
        }
        let count = listed.as_object().map_or(0, |labels| labels.len());
        let labels: Option<Vec<String>> =
            (0..count).map(|id| listed[id.to_string()].as_str().map(str::to_owned)).collect();
        labels
            .filter(|labels| !labels.is_empty())
            .ok_or_else(|| ConfigError::invalid("id2label", "a name for each id from 0 on", listed.clone()))
    }

    fn activation(&self, labels: usize) -> Result<HeadActivation> {
        let problem = &self.json["problem_type"];
        match problem.as_str() {
            Some("regression") => Ok(HeadActivation::Identity),
            Some("multi_label_classification") => Ok(HeadActivation::Sigmoid),
            Some("single_label_classification") if labels > 1 => Ok(HeadActivation::Softmax),
            None if problem.is_null() => self.cross_encoder_activation(labels),
            _ => Err(ConfigError::Unsupported { key: "problem_type", value: problem.clone() }),
        }
    }

    /// Reads the activation that sentence-transformers records for a cross-encoder, in any of its three places.
    fn cross_encoder_activation(&self, labels: usize) -> Result<HeadActivation> {
        let places = [
            &self.saved_activation,
            &self.json["sentence_transformers"]["activation_fn"],
            &self.json["sbert_ce_default_activation_function"],
        ];
        let Some(class) = places.into_iter().find(|class| !class.is_null()) else {
            return Ok(default_activation(labels));
        };
        match class.as_str().and_then(|path| path.rsplit('.').next()) {
            Some("Identity") => Ok(HeadActivation::Identity),
            Some("Sigmoid") => Ok(HeadActivation::Sigmoid),
            _ => Err(ConfigError::Unsupported { key: "activation_fn", value: class.clone() }),
        }
    }

    /// Some configs have a negative pad id, which no token equals.
    fn pad_id(&self) -> Result<Option<u32>> {
        let id = Option::<i64>::deserialize(&self.pad_token_id)
            .map_err(|_| ConfigError::invalid("pad_token_id", "a token's id", self.pad_token_id.clone()))?;
        Ok(id.and_then(|id| u32::try_from(id).ok()))
    }

    /// `use_pad_token` is vLLM's older name for the key.
    fn uses_sep_token(&self, default: bool) -> Result<bool> {
        let config = Config(&self.json);
        config.flag("use_sep_token", config.flag("use_pad_token", default)?)
    }
}

/// A softmax over one label would always give 1.
fn default_activation(labels: usize) -> HeadActivation {
    if labels == 1 { HeadActivation::Sigmoid } else { HeadActivation::Softmax }
}

fn numbered_labels(count: usize) -> Result<Vec<String>> {
    if !(1..=MAX_LABELS).contains(&count) {
        return Err(ConfigError::invalid("num_labels", format!("from 1 to {MAX_LABELS}"), count));
    }
    Ok((0..count).map(|id| format!("LABEL_{id}")).collect())
}
