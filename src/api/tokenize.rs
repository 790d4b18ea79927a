//! `POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`.

use actix_web::{HttpResponse, web};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::body::{to_json, with_fields};
use super::call::Call;
use super::error::ApiError;
use super::fields::Object;
use super::messages::chat_prompt;
use super::service::Service;
use super::tools::ToolOptions;

/// Clients tokenize documents that are longer than the context, to cut them up.
const MAX_TOKENS: usize = 1 << 20;

#[derive(Serialize, JsonSchema)]
pub struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

#[derive(Serialize, JsonSchema)]
pub struct Detokenized {
    prompt: String,
}

/// From a body's fields to the reply's JSON.
pub type Conversion = fn(&Service, &Object) -> Result<String, ApiError>;

pub async fn convert(call: Call, payload: web::Payload, conversion: Conversion) -> Result<HttpResponse, ApiError> {
    let bytes = call.read_body(payload).await?;
    let work =
        call.off_thread(bytes.len(), move |service| with_fields(service, &bytes, |body| conversion(service, body)));
    call.respond(work.await?)
}

pub fn tokenize(service: &Service, body: &Object) -> Result<String, ApiError> {
    let tokens = if body.get("messages").is_some() {
        chat_prompt(service, body, &ToolOptions::parse(body)?.listed, MAX_TOKENS)?
    } else {
        let text = body.require("prompt")?.string()?.to_owned();
        service.encode("prompt", &text.into(), body.flag("add_special_tokens", true)?, MAX_TOKENS)?
    };
    let labels = || tokens.iter().map(|&id| service.tokens().label(id)).collect::<Vec<_>>();
    let token_strs = body.flag("return_token_strs", false)?.then(labels);
    Ok(to_json(&Tokenized {
        count: tokens.len(),
        max_model_len: service.card.capacity.max_model_len,
        tokens,
        token_strs,
    }))
}

pub fn detokenize(service: &Service, body: &Object) -> Result<String, ApiError> {
    let ids = body.require("tokens")?.token_ids(0..=MAX_TOKENS, service.tokens().vocabulary())?;
    let prompt = service.card.tokenizer.decode(&ids).map_err(|cause| ApiError::invalid("tokens", cause))?;
    Ok(to_json(&Detokenized { prompt }))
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
