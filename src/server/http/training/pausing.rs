//! Pauses, aborts, and resetting the cache.

use crate::api::ErrorKind;
use actix_web::{HttpRequest, HttpResponse, web};
use serde_json::json;

use super::trainer::Trainer;
use crate::api::ApiError;
use crate::api::training::{AbortRequests, PauseGeneration, PauseMode, Query, SglangPauseMode, empty_body};
use crate::engine::{Command, Pause};

type Reply = Result<HttpResponse, ApiError>;

pub async fn pause(trainer: Trainer, request: HttpRequest, payload: web::Payload) -> Reply {
    let query = Query(request.query_string());
    query.refuse_others(&["mode", "clear_cache"])?;
    trainer.read(payload, empty_body).await?;
    let mode = query.pause_mode()?;
    let clears_cache = query.flag("clear_cache", true)?;
    trainer.run(Command::Pause(if mode == PauseMode::Keep { Pause::All } else { Pause::NewRequests })).await?;
    match mode {
        PauseMode::Abort => _ = trainer.run(Command::Abort(Vec::new())).await?,
        PauseMode::Wait => {
            if trainer.run(Command::AwaitIdle).await? > 0 {
                let message = "Another call ended or changed the pause while requests were still in flight.";
                return Err(ApiError::new(ErrorKind::Conflict, message).with_code("pause_interrupted"));
            }
        }
        PauseMode::Keep => {}
    }
    if clears_cache {
        trainer.run(Command::ResetCache { restarts: true }).await?;
    }
    Ok(HttpResponse::Ok().json(json!({"status": "paused"})))
}

pub async fn pause_generation(trainer: Trainer, request: HttpRequest, payload: web::Payload) -> Reply {
    Query(request.query_string()).refuse_others(&[])?;
    let mode = trainer.read(payload, PauseGeneration::mode).await?;
    trainer.run(Command::Pause(Pause::All)).await?;
    match mode {
        SglangPauseMode::Abort => _ = trainer.run(Command::Abort(Vec::new())).await?,
        SglangPauseMode::Retract => _ = trainer.run(Command::ResetCache { restarts: true }).await?,
        SglangPauseMode::InPlace => {}
    }
    Ok(HttpResponse::Ok().json(json!({"status": "ok", "message": "The server is paused."})))
}

pub async fn resume(trainer: Trainer, request: HttpRequest) -> Reply {
    trainer.run(Command::Resume).await?;
    Ok(HttpResponse::Ok().json(match request.path() {
        "/resume" => json!({"status": "resumed"}),
        _ => json!({"status": "ok", "message": "The server has resumed."}),
    }))
}

pub async fn is_paused(Trainer(call): Trainer) -> HttpResponse {
    HttpResponse::Ok().json(json!({"is_paused": call.runtime.engine.controls.status().pause.is_some()}))
}

pub async fn abort(trainer: Trainer, request: HttpRequest, payload: web::Payload) -> Reply {
    Query(request.query_string()).refuse_others(&[])?;
    let ids = trainer.read(payload, AbortRequests::ids).await?;
    let aborted = trainer.run(Command::Abort(ids)).await?;
    Ok(HttpResponse::Ok().json(json!({"status": "aborted", "aborted": aborted})))
}

pub async fn reset_cache(trainer: Trainer, request: HttpRequest, payload: web::Payload) -> Reply {
    let query = Query(request.query_string());
    // `reset_external` and `timeout` are accepted and ignored, because there is no external cache and a reset never has
    // to wait.
    query.refuse_others(&["reset_running_requests", "reset_external", "timeout"])?;
    trainer.read(payload, empty_body).await?;
    let restarts = query.flag("reset_running_requests", false)?;
    trainer.run(Command::ResetCache { restarts }).await?;
    Ok(HttpResponse::Ok().json(json!({"success": true})))
}

pub async fn refuse_sleep(_: Trainer) -> Reply {
    let message =
        "This server can't sleep and give up its memory. Use /pause and /resume, and size it with --kv-cache-tokens.";
    Err(ApiError::new(ErrorKind::InvalidRequest, message).with_code("unsupported_route"))
}
