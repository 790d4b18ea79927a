//! All that it takes to read a request and to write its reply.

use std::sync::Arc;

use actix_web::http::StatusCode;
use serde_json::json;

use super::error::{ApiError, shown};
use crate::engine::{ModelInfo, TenantId};
use crate::grammar::Grammars;
use crate::rollout::routes::RouteForm;
use crate::sampling::LogprobMode;
use crate::server::adapters::{Adapters, ListedAdapter};
use crate::text::{Chat, ThinkingMarkers, TokenBytes};
use crate::tool_calls::ToolStyle;

/// What the operator decides about requests.
pub struct Limits {
    /// The most alternatives for one token, on the generate route and for prompts.
    pub max_logprobs: usize,
    /// The most logprobs in one reply.
    pub max_logprob_cells: usize,
    /// The kind of logprobs for a request that names none. Without it, each route has its own default.
    pub logprobs_mode: Option<LogprobMode>,
    pub return_sampling_mask: bool,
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
}

impl Service {
    pub fn new(info: Arc<ModelInfo>, adapters: Arc<Adapters>, model_name: String, limits: Limits) -> Self {
        let tool_style = ToolStyle::new(info.template.as_ref(), &info.tokenizer);
        let grammars =
            Grammars::new(Arc::clone(&info.tokenizer), info.defaults.end_ids.clone(), tool_style.marker_ids());
        let messages = ["system", "user"].map(|role| json!({"role": role, "content": "."})).into();
        let takes_system = info
            .template
            .as_ref()
            .is_some_and(|template| template.render(Chat { messages, ..Chat::default() }).is_ok());
        let spelled = || ThinkingMarkers::spelled_by(info.template.as_ref()?.source());
        let (thinking_markers, started) =
            (info.tokenizer.thinking_markers().or_else(spelled), chrono::Utc::now().timestamp());
        Self { limits, model_name, info, adapters, started, tool_style, thinking_markers, takes_system, grammars }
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
