//! The routes that describe the server.

use crate::api::ErrorKind;
use actix_web::{HttpRequest, HttpResponse, web};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::json;

use super::exchange;
use super::runtime::Runtime;
use crate::api::{ApiError, Service, server_info, tokenize};
use crate::engine::ListedAdapter;
use crate::server::actors::RequestError;
use crate::server::telemetry::TenantView;
use crate::tensor::PAGE_TOKENS;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Model")]
pub struct ModelEntry<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// The Hub id or path that the model was loaded from.
    root: &'a str,
    /// The model that an adapter applies to.
    #[serde(skip_serializing_if = "Option::is_none")]
    parent: Option<&'a str>,
    max_model_len: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelList<'a> {
    object: &'static str,
    data: Vec<ModelEntry<'a>>,
    /// The same models, in the form that TypeSafe's clients read.
    models: Vec<ModelSummary<'a>>,
}

#[derive(Serialize, JsonSchema)]
struct ModelSummary<'a> {
    name: &'a str,
    /// The Hub id or path that the model was loaded from.
    description: &'a str,
    /// The day on which this server loaded the model, in UTC.
    release_date: String,
}

impl<'a> ModelEntry<'a> {
    fn summary(&self) -> ModelSummary<'a> {
        let loaded = chrono::DateTime::from_timestamp(self.created, 0).unwrap_or_default();
        ModelSummary { name: self.id, description: self.root, release_date: loaded.date_naive().to_string() }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Health {
    status: &'static str,
}

fn description<'a>(service: &'a Service, adapter: Option<&'a ListedAdapter>) -> ModelEntry<'a> {
    let Service { model_name, started, info, .. } = service;
    let (id, root, created, parent) = match adapter {
        None => (model_name, &info.source, *started, None),
        Some(ListedAdapter { adapter, created }) => {
            (&adapter.name, &adapter.source, *created, Some(model_name.as_str()))
        }
    };
    let max_model_len = info.capacity.max_model_len;
    ModelEntry { id, object: "model", created, owned_by: "verirow", root, parent, max_model_len }
}

pub async fn models(service: web::Data<Service>) -> HttpResponse {
    let adapters = service.info.adapters.list();
    let data = [None].into_iter().chain(adapters.iter().map(Some)).map(|adapter| description(&service, adapter));
    let data = Vec::from_iter(data);
    let models = data.iter().map(ModelEntry::summary).collect();
    HttpResponse::Ok().json(ModelList { object: "list", data, models })
}

pub async fn model(service: web::Data<Service>, name: web::Path<String>) -> Result<HttpResponse, ApiError> {
    Ok(HttpResponse::Ok().json(description(&service, service.find_model(&name)?.as_ref())))
}

pub async fn server_info(service: web::Data<Service>) -> HttpResponse {
    HttpResponse::Ok().json(server_info::settings(&service))
}

/// A router that reads KV cache events asks for these two settings.
pub async fn cache_info(service: web::Data<Service>) -> HttpResponse {
    HttpResponse::Ok().json(json!({"model_id": service.model_name, "block_size": PAGE_TOKENS}))
}

pub async fn event_sources(runtime: web::Data<Runtime>) -> HttpResponse {
    HttpResponse::Ok().json(runtime.event_sources.as_ref().unwrap_or(&json!({})))
}

pub async fn version() -> HttpResponse {
    HttpResponse::Ok().json(server_info::version())
}

pub async fn tokenizer_info(service: web::Data<Service>) -> HttpResponse {
    HttpResponse::Ok().json(tokenize::tokenizer_info(&service))
}

pub async fn health(runtime: web::Data<Runtime>) -> Result<HttpResponse, ApiError> {
    if !runtime.engine.is_alive() {
        return Err(ApiError::new(ErrorKind::Unavailable, "The engine has stopped.").with_code("engine_stopped"));
    }
    if runtime.traffic.is_draining() {
        return Err(RequestError::ShuttingDown.into());
    }
    runtime.check_following()?;
    Ok(HttpResponse::Ok().json(Health { status: "ok" }))
}

/// Serves `/metrics` on the API's port. Anyone may scrape that port, so a tenant's own series are shown only to a
/// caller with that tenant's key. Other callers see sums over all tenants.
pub async fn metrics(runtime: web::Data<Runtime>, request: HttpRequest) -> HttpResponse {
    let access = exchange::access(&runtime, request.headers());
    metrics_page(&runtime, access.map_or(TenantView::Sums, |access| TenantView::Own(access.tenant.id)))
}

pub async fn metrics_of_each_tenant(runtime: web::Data<Runtime>) -> HttpResponse {
    metrics_page(&runtime, TenantView::Each)
}

fn metrics_page(runtime: &Runtime, view: TenantView) -> HttpResponse {
    HttpResponse::Ok().content_type("text/plain; version=0.0.4; charset=utf-8").body(runtime.metrics.render(view))
}
