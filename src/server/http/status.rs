//! The routes that describe the server.

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, web};
use schemars::JsonSchema;
use serde::Serialize;

use super::runtime::Runtime;
use crate::server::actors::RequestError;
use crate::server::wire::{ApiError, Service, tokenize};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Model")]
pub struct ModelEntry<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    owned_by: &'static str,
    /// The Hub id or path that the model was loaded from.
    root: &'a str,
    max_model_len: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct ModelList<'a> {
    object: &'static str,
    data: [ModelEntry<'a>; 1],
}

#[derive(Serialize, JsonSchema)]
pub struct Health {
    status: &'static str,
}

fn description(Service { model_name, started, info, .. }: &Service) -> ModelEntry<'_> {
    let (root, max_model_len) = (&info.source, info.capacity.max_model_len);
    ModelEntry { id: model_name, object: "model", created: *started, owned_by: "verirow", root, max_model_len }
}

pub async fn models(service: web::Data<Service>) -> HttpResponse {
    HttpResponse::Ok().json(ModelList { object: "list", data: [description(&service)] })
}

pub async fn model(service: web::Data<Service>, name: web::Path<String>) -> Result<HttpResponse, ApiError> {
    service.check_model(&name)?;
    Ok(HttpResponse::Ok().json(description(&service)))
}

pub async fn tokenizer_info(service: web::Data<Service>) -> HttpResponse {
    HttpResponse::Ok().json(tokenize::tokenizer_info(&service))
}

pub async fn health(runtime: web::Data<Runtime>) -> Result<HttpResponse, ApiError> {
    if !runtime.engine.is_alive() {
        return Err(
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "The engine has stopped.").with_code("engine_stopped")
        );
    }
    if runtime.traffic.is_draining() {
        return Err(RequestError::ShuttingDown.into());
    }
    Ok(HttpResponse::Ok().json(Health { status: "ok" }))
}

pub async fn metrics(runtime: web::Data<Runtime>) -> HttpResponse {
    HttpResponse::Ok().content_type("text/plain; version=0.0.4; charset=utf-8").body(runtime.metrics.render())
}
