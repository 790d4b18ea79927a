//! `POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`.

use actix_web::{HttpResponse, web};
use serde_json::{Value, json};

use super::body::with_body;
use super::error::ApiError;
use super::fields::Object;
use super::messages::chat_prompt;
use super::service::Service;

/// Clients tokenize documents that are longer than the context, to cut them up.
const MAX_TOKENS: usize = 1 << 20;

pub async fn tokenize(service: web::Data<Service>, payload: web::Payload) -> Result<HttpResponse, ApiError> {
    let tokenize = |service: &Service, body: &Object| {
        let tokens = if body.get("messages").is_some() {
            chat_prompt(service, body, MAX_TOKENS)?.tokens
        } else {
            service.encode(
                "prompt",
                body.require("prompt")?.string()?,
                body.flag("add_special_tokens", true)?,
                MAX_TOKENS,
            )?
        };
        let labels = || tokens.iter().map(|&id| service.tokens().label(id)).collect::<Vec<_>>();
        Ok(json!({
            "count": tokens.len(),
            "max_model_len": service.card.capacity.max_model_len,
            "tokens": tokens,
            "token_strs": body.flag("return_token_strs", false)?.then(labels),
        }))
    };
    Ok(HttpResponse::Ok().json(with_body(&service, payload, tokenize).await?))
}

pub async fn detokenize(service: web::Data<Service>, payload: web::Payload) -> Result<HttpResponse, ApiError> {
    let detokenize = |service: &Service, body: &Object| {
        let ids = body.require("tokens")?.token_ids(0..=usize::MAX, service.tokens().vocabulary())?;
        Ok(json!({"prompt": service.card.tokenizer.decode(&ids).map_err(|cause| ApiError::invalid("tokens", cause))?}))
    };
    Ok(HttpResponse::Ok().json(with_body(&service, payload, detokenize).await?))
}

pub async fn info(service: web::Data<Service>) -> HttpResponse {
    let card = &service.card;
    let mut info = card.tokenizer.settings().clone();
    info.extend(card.tokenizer.named_tokens().map(|(name, text)| (name.to_owned(), text.into())));
    info.entry("tokenizer_class").or_insert("PreTrainedTokenizerFast".into());
    info.insert(
        "chat_template".to_owned(),
        card.template.as_ref().map_or(Value::Null, |template| template.source().into()),
    );
    HttpResponse::Ok().json(info)
}
