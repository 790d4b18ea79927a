//! A classifier's linear head. It stays on the host, so that every device applies it with the same arithmetic.

use std::sync::Arc;

use xxhash_rust::xxh3::Xxh3;

use super::settings::HeadSettings;
use crate::checkpoint::{LoadError, Weights};
use crate::model::spec::ModelSpec;
use crate::text::Tokenizer;

/// Where a head's weights come from.
#[derive(PartialEq)]
pub enum HeadSource {
    /// The module `score`.
    Score { has_bias: bool },
    /// The LM head's row of each of these tokens.
    TokenRows(Vec<String>),
    /// The LM head's row of `yes`, minus that of `no`.
    TokenDifference { no: String, yes: String },
}

#[derive(PartialEq)]
pub struct HeadSpec {
    pub settings: Arc<HeadSettings>,
    pub source: HeadSource,
}

pub struct Head {
    pub settings: Arc<HeadSettings>,
    /// One row for each label.
    weights: Vec<f32>,
    /// One value for each label. A head without a bias has zeros.
    bias: Vec<f32>,
}

impl HeadSpec {
    /// Returns the names of the head's own tensors, in a file whose names begin with `prefix`.
    pub fn tensor_names(&self, prefix: &str) -> Vec<String> {
        let parts: &[&str] = match self.source {
            HeadSource::Score { has_bias: true } => &["weight", "bias"],
            HeadSource::Score { has_bias: false } => &["weight"],
            HeadSource::TokenRows(_) | HeadSource::TokenDifference { .. } => &[],
        };
        parts.iter().map(|part| format!("{prefix}score.{part}")).collect()
    }

    /// Reads the head from `weights`, whose tensor names begin with `prefix`.
    pub fn load(
        &self,
        weights: &Weights,
        prefix: &str,
        model: &ModelSpec,
        tokenizer: &Tokenizer,
    ) -> Result<Head, LoadError> {
        let labels = self.settings.labels.len();
        let mut head = Head { settings: Arc::clone(&self.settings), weights: Vec::new(), bias: vec![0.0; labels] };
        match &self.source {
            HeadSource::Score { has_bias } => {
                head.weights = weights.tensor(&format!("{prefix}score.weight"), &[labels, model.hidden])?.values();
                if *has_bias {
                    head.bias = weights.tensor(&format!("{prefix}score.bias"), &[labels])?.values();
                }
            }
            HeadSource::TokenRows(tokens) => {
                for token in tokens {
                    head.weights.extend(token_row(weights, model, tokenizer, token)?);
                }
            }
            HeadSource::TokenDifference { no, yes } => {
                let of_no = token_row(weights, model, tokenizer, no)?;
                let of_yes = token_row(weights, model, tokenizer, yes)?;
                head.weights = of_yes.iter().zip(&of_no).map(|(yes, no)| yes - no).collect();
            }
        }
        if !head.weights.iter().chain(&head.bias).all(|value| value.is_finite()) {
            return Err(weights.error("score", "it has a value that is not finite".to_owned()));
        }
        Ok(head)
    }
}

/// Returns the LM head's row for the token whose text in the vocabulary is `token`.
fn token_row(weights: &Weights, model: &ModelSpec, tokenizer: &Tokenizer, token: &str) -> Result<Vec<f32>, LoadError> {
    let Some(id) = tokenizer.id_of(token).filter(|&id| (id as usize) < model.stride) else {
        let cause = format!("`classifier_from_token` has {token:?}, which is not a token of the vocabulary");
        return Err(weights.error("config.json", cause));
    };
    let is_tied = model.ties_head && !weights.has(&model.head);
    let table = if is_tied { &model.embedding } else { &model.head };
    let mut row = vec![0.0; model.hidden];
    weights.tensor(table, &[model.stride, model.hidden])?.read_row(id as usize, &mut row);
    Ok(row)
}

impl Head {
    /// Returns each label's logit for one final hidden state. Each sum runs over the inputs in order, in f64.
    pub fn logits(&self, state: &[f32]) -> Vec<f32> {
        let mut logits = Vec::with_capacity(self.bias.len());
        for (row, &bias) in self.weights.chunks_exact(state.len()).zip(&self.bias) {
            let mut sum = f64::from(bias);
            for (&weight, &value) in row.iter().zip(state) {
                sum += f64::from(weight) * f64::from(value);
            }
            logits.push(sum as f32);
        }
        logits
    }

    pub fn bytes(&self) -> usize {
        (self.weights.len() + self.bias.len()) * size_of::<f32>()
    }

    /// Hashes the head's settings and weights. Users store fingerprints, so this must never change.
    pub fn digest(&self) -> u128 {
        let mut hasher = Xxh3::new();
        hasher.update(self.settings.identity().to_string().as_bytes());
        hasher.update(bytemuck::cast_slice(self.weights.as_slice()));
        hasher.update(bytemuck::cast_slice(self.bias.as_slice()));
        hasher.digest128()
    }
}
