//! Tells a client which routes a model serves, when it has asked for another.

use super::error::{ApiError, ErrorKind};
use super::reading::{Result, ServedModel};
use super::service::Service;
use crate::model::{HeadSettings, Tasks};

const WITH_LM_HEAD: [&str; 10] = [
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/inference/v1/generate",
    "/invocations",
    "/v1/likelihoods",
    "/v1/systemone",
    "/v1/decisions",
];

/// Returns the tasks of the model or the adapter that a request's `model` names.
pub fn tasks_of(service: &Service, model: Option<&ServedModel>) -> Tasks {
    service.info.tasks_with(model.and_then(|model| model.0.as_ref()))
}

/// Returns the head if it gives values for a whole prompt.
pub fn classifier(tasks: &Tasks) -> Option<&HeadSettings> {
    tasks.head.as_deref().filter(|head| !head.is_per_token)
}

/// Returns the head if it gives one score for a whole prompt.
pub fn cross_encoder(tasks: &Tasks) -> Option<&HeadSettings> {
    classifier(tasks).filter(|head| head.labels.len() == 1)
}

pub fn require_generation(tasks: &Tasks) -> Result<()> {
    if tasks.generates { Ok(()) } else { Err(unserved(tasks)) }
}

/// Makes the error for a route or a pooling task that a model with these `tasks` can't serve.
pub fn unserved(tasks: &Tasks) -> ApiError {
    let mut routes = Vec::new();
    if tasks.generates {
        routes.extend(WITH_LM_HEAD);
    }
    if classifier(tasks).is_some() {
        routes.push("/classify");
    }
    if tasks.embedding.is_some() {
        routes.push("/v1/embeddings");
    }
    if tasks.embedding.is_some() || cross_encoder(tasks).is_some() {
        routes.extend(["/score", "/rerank"]);
    }
    routes.push(match &tasks.head {
        None => "/pooling (tasks embed, token_embed)",
        Some(head) if head.is_per_token => "/pooling (tasks token_classify, embed, token_embed)",
        Some(_) => "/pooling (tasks classify, token_classify, embed, token_embed)",
    });
    let message = format!("This model can't serve this request. It serves: {}.", routes.join(", "));
    ApiError::new(ErrorKind::InvalidRequest, message).with_param("model").with_code("unsupported_task")
}
