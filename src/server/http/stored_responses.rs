//! Reads and deletes a tenant's stored responses.

use actix_web::http::header::ContentType;
use actix_web::web::Bytes;
use actix_web::{HttpResponse, web};
use serde_json::json;

use super::call::Call;
use crate::api::ApiError;

pub const PATH: &str = "/v1/responses/{id}";

pub async fn get(call: Call, id: web::Path<String>) -> Result<HttpResponse, ApiError> {
    let stored = call.service.responses.get(call.budget().tenant(), &id)?;
    Ok(HttpResponse::Ok().content_type(ContentType::json()).body(Bytes::clone(&stored.json)))
}

pub async fn delete(call: Call, id: web::Path<String>) -> Result<HttpResponse, ApiError> {
    call.service.responses.remove(call.budget().tenant(), &id)?;
    Ok(HttpResponse::Ok().json(json!({"id": *id, "object": "response.deleted", "deleted": true})))
}
