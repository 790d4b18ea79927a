//! Loading and unloading adapters. vLLM's routes answer in plain text.

use crate::api::ErrorKind;
use actix_web::http::header::{ContentType, X_CONTENT_TYPE_OPTIONS};
use actix_web::{HttpResponse, web};
use serde_json::json;

use super::trainer::{Trainer, refusal};
use crate::api::ApiError;
use crate::api::training::{AdapterUpdateRequest, LoadAdapter, UnloadAdapter};

type Reply = Result<HttpResponse, ApiError>;

async fn insert(trainer: &Trainer, payload: web::Payload, always_replaces: bool) -> Result<String, ApiError> {
    let update = trainer.read(payload, LoadAdapter::update).await?;
    let name = update.name.clone();
    let may_replace = update.may_replace || always_replaces;
    // A missing folder is a 404, on which trainers retry. A shared file system may show a new folder to the trainer
    // before it shows it to the server.
    let loaded = trainer.updates().adapter(AdapterUpdateRequest { may_replace, ..update }).await;
    loaded.map(|()| name).map_err(|error| refusal(error, "lora_path", ErrorKind::NotFound))
}

async fn remove(trainer: &Trainer, payload: web::Payload) -> Result<String, ApiError> {
    let name = trainer.read(payload, UnloadAdapter::name).await?;
    trainer.updates().unload(name.clone()).await?;
    Ok(name)
}

/// prime-rl reads `status`, and SGLang's clients read `success`.
fn done() -> HttpResponse {
    HttpResponse::Ok().json(json!({"status": "ok", "success": true}))
}

fn done_in_text(name: &str, action: &str) -> HttpResponse {
    let text = format!("Success: the adapter '{name}' was {action}.");
    HttpResponse::Ok()
        .content_type(ContentType::plaintext())
        .insert_header((X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .body(text)
}

pub async fn load(trainer: Trainer, payload: web::Payload) -> Reply {
    insert(&trainer, payload, true).await.map(|_| done())
}

pub async fn load_as_vllm(trainer: Trainer, payload: web::Payload) -> Reply {
    insert(&trainer, payload, false).await.map(|name| done_in_text(&name, "loaded"))
}

pub async fn unload(trainer: Trainer, payload: web::Payload) -> Reply {
    remove(&trainer, payload).await.map(|_| done())
}

pub async fn unload_as_vllm(trainer: Trainer, payload: web::Payload) -> Reply {
    remove(&trainer, payload).await.map(|name| done_in_text(&name, "unloaded"))
}
