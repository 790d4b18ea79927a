//! `POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use super::body::to_json;
use super::chat::{MessageList, ToolFields, read_messages};
use super::conversation::{TemplateFields, render};
use super::error::ApiError;
use super::images::{ContentPartImage, place_among_ids, process_images};
use super::options::MAX_ITEMS;
use super::parsing::MAX_TOKENS;
use super::reading::{Field, Lazy, List, Result, ServedModel, TokenIds, request_type};
use super::service::Service;
use super::unread;
use crate::text::PromptText;

request_type! {
    /// A request to tokenize either a `prompt` or `messages`.
    #[schemars(example = serde_json::json!({"prompt": "The sky is"}))]
    pub struct TokenizeRequest<'a> {
        prompt: Option<Lazy<'a, &'a str>>,
        messages: Option<MessageList<'a>>,
        add_special_tokens: Option<bool>,
        return_token_strs: Option<bool>,
        /// Images for a `prompt`, which has the chat template's placeholder for each, in the same order.
        content_parts: Option<List<ContentPartImage, 0, MAX_ITEMS>>,
    }
    includes { template: Lazy<'a, TemplateFields<'a>>, tools: Lazy<'a, ToolFields<'a>> }
    checks { model: Option<ServedModel> }
    refuses ["truncate_prompt_tokens"]
    refuses ["system", "instructions", "input"] with "This route takes a chat's `messages`, or a `prompt`."
}

request_type! {
    pub struct DetokenizeRequest {
        tokens: TokenIds<0, MAX_TOKENS>,
    }
    checks { model: Option<ServedModel> }
    refuses ["skip_special_tokens"]
}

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

/// Turns a request's body into its reply's JSON.
pub type Conversion = fn(Field) -> Result<String>;

fn encode(body: &Field, request: &TokenizeRequest) -> Result<(PromptText, Vec<u32>)> {
    // A chat's template writes its own special tokens.
    let add_special_tokens = request.add_special_tokens.unwrap_or(request.messages.is_none());
    unread::refuse(body, |name| !unread::IMAGE_SETTINGS.contains(&name))?;
    let images = ContentPartImage::sources(request.content_parts.as_ref());
    match (&request.messages, &request.prompt) {
        (Some(_), _) if !images.is_empty() => {
            Err(ApiError::invalid("content_parts", "can't be used beside `messages`"))
        }
        (Some(_), Some(prompt)) if !prompt.field.is_off() => {
            Err(prompt.field.invalid("can't be used beside `messages`"))
        }
        (Some(messages), _) => {
            let field = messages.field.path();
            let tools = Arc::new(request.tools.get()?.read_tools()?);
            let conversation = request.template.get()?.conversation(read_messages(messages)?, tools, None)?;
            let chat = render(body.parsing, field, conversation)?;
            let tokens = chat.encode(body.parsing, field, add_special_tokens, MAX_TOKENS)?.tokens().to_vec();
            Ok((chat.text, tokens))
        }
        (None, Some(prompt)) => {
            let text = prompt.get()?.to_owned().into();
            let field = prompt.field.path();
            let tokens = body.parsing.encode(field, &text, add_special_tokens, MAX_TOKENS)?;
            if images.is_empty() {
                return Ok((text, tokens));
            }
            let images = process_images(body.parsing, field, &images)?;
            Ok((text, place_among_ids(body.parsing, field, tokens, &images)?.tokens().to_vec()))
        }
        (None, None) => Err(body.missing("prompt")),
    }
}

/// Returns the text that a request to tokenize stands for, and its tokens.
pub fn text_and_tokens(body: Field) -> Result<(String, Vec<u32>)> {
    let request = body.clone().read::<TokenizeRequest>()?;
    let (prompt, tokens) = encode(&body, &request)?;
    Ok((prompt.text, tokens))
}

pub fn tokenize(body: Field) -> Result<String> {
    let service = body.service;
    let parsing = body.parsing;
    let request = body.clone().read::<TokenizeRequest>()?;
    let (_, tokens) = encode(&body, &request)?;
    parsing.hold(spelling_bytes(service, &tokens, request.return_token_strs == Some(true)))?;
    let labels = || tokens.iter().map(|&id| service.tokens().label(id)).collect::<Vec<_>>();
    let token_strs = (request.return_token_strs == Some(true)).then(labels);
    let max_model_len = service.info.capacity.max_model_len;
    Ok(to_json(&Tokenized { count: tokens.len(), max_model_len, tokens, token_strs }))
}

pub fn detokenize(body: Field) -> Result<String> {
    let service = body.service;
    let parsing = body.parsing;
    let DetokenizeRequest { tokens, .. } = body.read()?;
    parsing.hold(spelling_bytes(service, &tokens.0, true))?;
    let prompt = service.info.tokenizer.decode(&tokens.0).map_err(|cause| ApiError::invalid("tokens", cause))?;
    Ok(to_json(&Detokenized { prompt }))
}

/// Estimates the memory needed to write `ids` as JSON, and also each token's text if `with_text` is true.
fn spelling_bytes(service: &Service, ids: &[u32], with_text: bool) -> usize {
    const ID_BYTES: usize = 16;
    // A byte may be written as an escape, in a buffer that doubles as it grows.
    let text_bytes = |&id: &u32| 128 + 16 * service.tokens().bytes(id).len();
    ids.len() * ID_BYTES + if with_text { ids.iter().map(text_bytes).sum() } else { 0 }
}

pub fn tokenizer_info(Service { info, .. }: &Service) -> Map<String, Value> {
    let mut settings = info.tokenizer.settings().clone();
    settings.extend(info.tokenizer.named_tokens().clone());
    settings.entry("tokenizer_class").or_insert("PreTrainedTokenizerFast".into());
    settings.insert("chat_template".to_owned(), info.chat.template.as_ref().map(|template| template.source()).into());
    settings
}
