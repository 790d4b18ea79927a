//! Reads and deletes a tenant's stored responses.

use actix_web::{HttpResponse, web};
use serde_json::json;

use super::call::Call;
use super::writing::respond_with;
use crate::api::{ApiError, ResponsePart, ResponseStore};
use crate::budget::Purpose;
use crate::engine::TenantId;
use crate::server::tenant::Job;

pub const PATH: &str = "/v1/responses/{id}";

/// Runs `work` on one of the tenant's threads, since a shared store makes it wait.
async fn with_store<T: Send + 'static>(
    call: &Call,
    work: impl FnOnce(&ResponseStore, TenantId) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let service = call.service.clone();
    let tenant = &call.caller.permit.tenant;
    let id = tenant.id;
    let permit = tenant.threads.permit(Job::SmallBody).await;
    web::block(move || {
        let _permit = permit;
        work(&service.responses, id)
    })
    .await?
}

pub async fn get(call: Call, id: web::Path<String>) -> Result<HttpResponse, ApiError> {
    let json = with_store(&call, move |store, tenant| store.read(tenant, &id, ResponsePart::Response)).await?;
    let charge = call.budget().charge(Purpose::Queue, json.len())?;
    Ok(respond_with(&call, json.into(), charge))
}

pub async fn delete(call: Call, id: web::Path<String>) -> Result<HttpResponse, ApiError> {
    let reply = json!({"id": *id, "object": "response.deleted", "deleted": true});
    with_store(&call, move |store, tenant| store.remove(tenant, &id)).await?;
    Ok(HttpResponse::Ok().json(reply))
}
