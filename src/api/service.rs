//! The state that is needed to read any request and to write its reply.

use std::sync::Arc;

use crate::api::ErrorKind;

use super::error::{ApiError, shown};
use super::response_store::ResponseStore;
use crate::engine::{ListedAdapter, ModelInfo, TenantId};
use crate::rollout::routes::RouteForm;
use crate::sampling::LogprobMode;
use crate::text::TokenBytes;

/// The limits and defaults for requests, which the server's flags set.
pub struct Limits {
    /// The most top logprobs that a request may ask for at each position.
    pub max_logprobs: usize,
    /// The most logprob entries in one reply.
    pub max_logprob_cells: usize,
    /// The logprobs mode for a request that sets none. If it is `None`, each route uses its own default.
    pub logprobs_mode: Option<LogprobMode>,
    pub return_sampling_mask: bool,
    pub return_tokens_as_token_ids: bool,
    /// Streams with `choices` report usage whatever their `stream_options` say.
    pub force_include_usage: bool,
    /// If this is set, every reply includes its routed experts in this form.
    pub routed_experts_form: Option<RouteForm>,
    /// Control tokens that are typed into a message become those tokens.
    pub allow_control_tokens: bool,
}

pub struct Service {
    pub limits: Limits,
    pub model_name: String,
    pub info: Arc<ModelInfo>,
    /// The time at which the server started, in Unix seconds.
    pub started: i64,
    pub responses: ResponseStore,
}

impl Service {
    pub fn new(info: Arc<ModelInfo>, model_name: String, limits: Limits) -> Self {
        Self { limits, model_name, info, started: chrono::Utc::now().timestamp(), responses: ResponseStore::default() }
    }

    pub fn forget_tenant(&self, tenant: TenantId) {
        self.responses.forget_tenant(tenant);
        self.info.grammars.forget_tenant(&tenant);
    }

    pub(super) fn tokens(&self) -> &TokenBytes {
        self.info.tokenizer.bytes()
    }

    /// Returns the adapter that `name` stands for, or `None` for the model itself.
    pub fn find_model(&self, name: &str) -> Result<Option<ListedAdapter>, ApiError> {
        let adapter = self.info.adapters.get(name);
        if name == self.model_name || adapter.is_some() {
            return Ok(adapter);
        }
        let others = if self.info.adapters.list().is_empty() { "" } else { ", and the adapters that /v1/models lists" };
        let message = format!(
            "The model {} is not served here; this server has `{}`{others}.",
            shown(&name.into()),
            self.model_name
        );
        Err(ApiError::new(ErrorKind::NotFound, message).with_param("model").with_code("model_not_found"))
    }
}
