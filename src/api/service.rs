//! What every handler shares.

use std::sync::Arc;

use actix_web::http::StatusCode;

use super::error::{ApiError, shown};
use crate::engine::Engine;
use crate::model::ModelCard;
use crate::telemetry::Metrics;
use crate::text::TokenBytes;

/// What the operator decides about logprobs.
pub struct Limits {
    /// The most alternatives for one token, on the generate route and for prompts.
    pub max_logprobs: usize,
    /// The most logprobs in one reply.
    pub max_logprob_cells: usize,
    pub return_sampling_mask: bool,
}

pub struct Service {
    pub limits: Limits,
    pub model_name: String,
    pub card: ModelCard,
    pub engine: Engine,
    pub metrics: Arc<Metrics>,
    /// Unix seconds.
    pub started: i64,
}

impl Service {
    pub(super) fn tokens(&self) -> &TokenBytes {
        self.card.tokenizer.bytes()
    }

    pub(super) fn check_model(&self, name: &str) -> Result<(), ApiError> {
        if name == self.model_name {
            return Ok(());
        }
        let message =
            format!("The model {} is not served here; this server has `{}`.", shown(&name.into()), self.model_name);
        Err(ApiError::new(StatusCode::NOT_FOUND, message).with_param("model").with_code("model_not_found"))
    }

    /// `field` names where the text came from. A text far past `limit` tokens is refused unread.
    pub(super) fn encode(
        &self,
        field: &str,
        text: &str,
        add_special_tokens: bool,
        limit: usize,
    ) -> Result<Vec<u32>, ApiError> {
        if self.card.tokenizer.surely_exceeds(text, limit) {
            return Err(ApiError::context_overflow(
                field,
                format!("more than {limit}"),
                self.card.capacity.max_model_len,
            ));
        }
        let encoded = self.card.tokenizer.encode(text, add_special_tokens);
        encoded.map_err(|cause| ApiError::invalid(field, format!("could not be tokenized: {cause}")))
    }
}
