//! The routes that describe the server.

use actix_web::http::StatusCode;
use actix_web::{HttpResponse, web};
use serde_json::{Value, json};

use super::error::ApiError;
use super::service::{Runtime, Service};
use crate::engine::Failure;

fn description(service: &Service) -> Value {
    json!({
        "id": service.model_name,
        "object": "model",
        "created": service.started,
        "owned_by": "verirow",
        "root": service.card.source,
        "max_model_len": service.card.capacity.max_model_len,
    })
}

pub async fn models(service: web::Data<Service>) -> HttpResponse {
    HttpResponse::Ok().json(json!({"object": "list", "data": [description(&service)]}))
}

pub async fn model(service: web::Data<Service>, name: web::Path<String>) -> Result<HttpResponse, ApiError> {
    service.check_model(&name)?;
    Ok(HttpResponse::Ok().json(description(&service)))
}

pub async fn health(runtime: web::Data<Runtime>) -> Result<HttpResponse, ApiError> {
    if !runtime.engine.is_alive() {
        return Err(
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "The engine has stopped.").with_code("engine_stopped")
        );
    }
    if runtime.traffic.is_draining() {
        return Err(Failure::ShuttingDown.into());
    }
    Ok(HttpResponse::Ok().json(json!({"status": "ok"})))
}

pub async fn metrics(runtime: web::Data<Runtime>) -> HttpResponse {
    HttpResponse::Ok().content_type("text/plain; version=0.0.4; charset=utf-8").body(runtime.metrics.render())
}
