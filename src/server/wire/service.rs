//! All that it takes to read a request and to write its reply.

use std::sync::Arc;

use actix_web::http::StatusCode;
use serde_json::json;

use super::error::{ApiError, shown};
use super::response_store::ResponseStore;
use crate::engine::{ModelInfo, TenantId};
use crate::grammar::Grammars;
use crate::rollout::routes::RouteForm;
use crate::sampling::LogprobMode;
use crate::server::adapters::{Adapters, ListedAdapter};
use crate::text::{Chat, ThinkingBudget, ThinkingMarkers, TokenBytes};
use crate::tool_calls::ToolStyle;

/// What the operator decides about requests.
pub struct Limits {
    /// The most alternatives for one token.
    pub max_logprobs: usize,
    /// The most logprobs in one reply.
    pub max_logprob_cells: usize,
    /// The kind of logprobs for a request that names none. Without it, each route has its own default.
    pub logprobs_mode: Option<LogprobMode>,
    pub return_sampling_mask: bool,
    pub return_tokens_as_token_ids: bool,
    /// Streams with `choices` report usage whatever their `stream_options` say.
    pub force_include_usage: bool,
    /// Unless it is `None`, every reply has its experts.
    pub route_form: Option<RouteForm>,
    /// Control tokens that are typed into a message become those tokens.
    pub allow_control_tokens: bool,
}

pub struct Service {
    pub limits: Limits,
    pub model_name: String,
    pub info: Arc<ModelInfo>,
    pub adapters: Arc<Adapters>,
    /// The time at which the server started, in Unix seconds.
    pub started: i64,
    pub(super) tool_style: ToolStyle,
    pub(super) thinking_markers: Option<ThinkingMarkers>,
    /// True if the chat template accepts a system message, which some refuse.
    pub(super) takes_system: bool,
    pub(super) grammars: Grammars<TenantId>,
    pub responses: ResponseStore,
}

impl Service {
    pub fn new(info: Arc<ModelInfo>, adapters: Arc<Adapters>, model_name: String, limits: Limits) -> Self {
        let tool_style = ToolStyle::new(info.template.as_ref(), &info.tokenizer);
        let thinking_markers =
            ThinkingMarkers::find(&info.tokenizer, info.template.as_ref().map_or("", |template| template.source()));
        let markers =
            [tool_style.marker_ids(), thinking_markers.map(ThinkingMarkers::ids).unwrap_or_default()].concat();
        let grammars = Grammars::new(Arc::clone(&info.tokenizer), info.defaults.end_ids.clone(), markers);
        let messages = ["system", "user"].map(|role| json!({"role": role, "content": "."})).into();
        let takes_system = info
            .template
            .as_ref()
            .is_some_and(|template| template.render(Chat { messages, ..Chat::default() }).is_ok());
        let (started, responses) = (chrono::Utc::now().timestamp(), ResponseStore::default());
        Self {
            limits,
            model_name,
            info,
            adapters,
            started,
            tool_style,
            thinking_markers,
            takes_system,
            grammars,
            responses,
        }
    }

    pub fn forget_tenant(&self, tenant: TenantId) {
        self.responses.forget_tenant(tenant);
        self.grammars.forget_tenant(&tenant);
    }

    /// Returns `None` for a model that doesn't reason.
    pub(super) fn thinking_budget(&self, most: usize) -> Option<ThinkingBudget> {
        let (markers, tokenizer) = (self.thinking_markers?, &self.info.tokenizer);
        let closing = Some(markers.closing_ids(tokenizer)).filter(|ids| !ids.is_empty())?;
        Some(ThinkingBudget::new(most, markers, closing.into(), Arc::clone(tokenizer.bytes())))
    }

    pub(super) fn tokens(&self) -> &TokenBytes {
        self.info.tokenizer.bytes()
    }

    /// Returns the adapter that `name` stands for, or `None` for the model itself.
    pub fn find_model(&self, name: &str) -> Result<Option<ListedAdapter>, ApiError> {
        let adapter = self.adapters.get(name);
        if name == self.model_name || adapter.is_some() {
            return Ok(adapter);
        }
        let others = if self.adapters.list().is_empty() { "" } else { ", and the adapters that /v1/models lists" };
        let message = format!(
            "The model {} is not served here; this server has `{}`{others}.",
            shown(&name.into()),
            self.model_name
        );
        Err(ApiError::new(StatusCode::NOT_FOUND, message).with_param("model").with_code("model_not_found"))
    }
}
