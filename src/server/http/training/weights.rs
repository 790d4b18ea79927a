//! Weight updates and their labels.

use crate::api::ErrorKind;
use actix_web::{HttpResponse, ResponseError, web};
use serde_json::json;

use super::trainer::{Trainer, refusal};
use crate::api::training::{
    CollectiveRpc, NewVersion, UpdateFromDisk, UpdateWeights, WeightUpdateRequest, transfer_refusal,
};
use crate::api::{ApiError, Field};
use crate::engine::{Command, WeightUpdate};

type Reply = Result<HttpResponse, ApiError>;

async fn load(
    trainer: &Trainer,
    payload: web::Payload,
    field: &str,
    read: fn(Field) -> Result<WeightUpdateRequest, ApiError>,
) -> Result<usize, ApiError> {
    let update = trainer.read(payload, read).await?;
    trainer.updates().weights(update).await.map_err(|error| refusal(error, field, ErrorKind::InvalidRequest))
}

pub async fn update(trainer: Trainer, payload: web::Payload) -> Reply {
    load(&trainer, payload, "weight_dir", UpdateWeights::update).await?;
    Ok(HttpResponse::Ok().json(json!({"status": "ok"})))
}

pub async fn reload(trainer: Trainer, payload: web::Payload) -> Reply {
    load(&trainer, payload, "kwargs.weights_path", CollectiveRpc::update).await?;
    Ok(HttpResponse::Ok().json(json!({"results": [null]})))
}

/// SGLang's clients read `success` and `message` even from an error response, so errors carry both fields.
pub async fn from_disk(trainer: Trainer, payload: web::Payload) -> HttpResponse {
    match load(&trainer, payload, "model_path", UpdateFromDisk::update).await {
        Ok(requests) => HttpResponse::Ok()
            .json(json!({"success": true, "message": "The weights were updated.", "num_paused_requests": requests})),
        Err(error) => {
            let mut body = json!(error.body());
            body["success"] = false.into();
            body["message"] = error.to_string().into();
            HttpResponse::build(error.status_code()).json(body)
        }
    }
}

pub async fn relabel(trainer: Trainer, payload: web::Payload) -> Reply {
    let (label, aborts) = trainer.read(payload, NewVersion::label_and_abort).await?;
    let update = WeightUpdate { label: label.clone(), weights: None };
    trainer.run(Command::UpdateWeights { update, aborts }).await?;
    Ok(HttpResponse::Ok().json(json!({"success": true, "new_version": label})))
}

pub async fn info(Trainer(call): Trainer) -> HttpResponse {
    let version = call.runtime.engine.controls.status().version;
    let fingerprint = version.fingerprint_with(call.service.info.own_adapter.as_ref());
    HttpResponse::Ok().json(json!({"weight_version": version.label, "system_fingerprint": fingerprint}))
}

pub async fn world_size(_: Trainer) -> HttpResponse {
    HttpResponse::Ok().json(json!({"world_size": 1}))
}

pub async fn refuse_transfer(_: Trainer) -> Reply {
    Err(transfer_refusal())
}
