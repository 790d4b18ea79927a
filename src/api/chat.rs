//! `POST /v1/chat/completions`.

use std::time::Instant;

use serde::Serialize;

use super::error::ApiError;
use super::fields::Object;
use super::messages::chat_prompt;
use super::options::{MAX_TOKENS, MAX_TOP_LOGPROBS, RouteOptions, generation_request};
use super::reply::{Context, Ending, Format, wire_logprob};
use super::service::Service;
use crate::engine::{Delta, GenerationRequest, Lane, Piece};
use crate::text::TokenBytes;

#[derive(Serialize)]
pub struct Choice {
    index: usize,
    #[serde(flatten)]
    text: Text,
    logprobs: Option<Logprobs>,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Text {
    Message(Message),
    Delta(Message),
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

#[derive(Default, Serialize)]
struct Logprobs {
    content: Vec<Entry>,
    reasoning_content: Vec<Entry>,
    other: Vec<Entry>,
}

#[derive(Serialize)]
struct Entry {
    #[serde(flatten)]
    chosen: Candidate,
    position: usize,
    top_logprobs: Vec<Candidate>,
}

#[derive(Serialize)]
struct Candidate {
    token: String,
    token_id: u32,
    logprob: f64,
    bytes: Vec<u8>,
}

impl Logprobs {
    fn of(pieces: Vec<Piece>, tokens: &TokenBytes) -> Self {
        let mut lists = Self::default();
        for Piece { id, position, lane, bytes, text, logprobs } in pieces {
            let logprobs = logprobs.expect("each token of a request for logprobs has them");
            let alternatives = logprobs.top.iter().map(|other| Candidate {
                token: tokens.label(other.id),
                token_id: other.id,
                logprob: wire_logprob(other.logprob),
                bytes: tokens.bytes(other.id).to_vec(),
            });
            let chosen = Candidate { token: text, token_id: id, logprob: wire_logprob(logprobs.chosen.logprob), bytes };
            let list = match lane {
                Lane::Content => &mut lists.content,
                Lane::Other => &mut lists.other,
            };
            list.push(Entry { chosen, position, top_logprobs: alternatives.collect() });
        }
        lists
    }
}

pub struct ChatFormat {
    /// For each choice, whether its role has been sent.
    introduced: Vec<bool>,
}

impl Format for ChatFormat {
    const OBJECTS: [&'static str; 2] = ["chat.completion", "chat.completion.chunk"];
    type Choice = Choice;

    fn parse(service: &Service, body: &Object, arrived: Instant) -> Result<(GenerationRequest, Self), ApiError> {
        if body.get("tool_choice").is_none_or(|choice| *choice.value != "none") {
            body.refuse(&["tools", "functions"])?;
            body.refuse_unless("tool_choice", |choice| *choice == "auto")?;
        }
        body.refuse(&["audio", "echo"])?;
        let limit = body.get("max_completion_tokens").or_else(|| body.get("max_tokens"));
        let max_tokens = limit.map_or(Ok(MAX_TOKENS), |limit| limit.count(1..=MAX_TOKENS))?;
        let top = body.read("top_logprobs", |top| top.count(0..=MAX_TOP_LOGPROBS))?.unwrap_or(0);
        let top_logprobs = body.flag("logprobs", false)?.then_some(top);
        if top > 0 && top_logprobs.is_none() {
            return Err(ApiError::invalid("top_logprobs", format!("of {top} needs `logprobs` to be true")));
        }
        let prompt = chat_prompt(service, body)?;
        let route = RouteOptions {
            id_prefix: "chatcmpl",
            prompts: vec![("messages".to_owned(), prompt.tokens)],
            max_tokens,
            top_logprobs,
            starts_text: !prompt.continues_message,
        };
        let request = generation_request(service, body, route, arrived)?;
        let introduced = vec![false; request.choices()];
        Ok((request, Self { introduced }))
    }

    fn choice(&mut self, context: &Context, delta: Delta) -> Choice {
        let introduced = std::mem::replace(&mut self.introduced[delta.choice], true);
        let message = Message { role: (!introduced).then_some("assistant"), content: delta.text(Lane::Content) };
        Choice {
            index: delta.choice,
            text: if context.streamed { Text::Delta(message) } else { Text::Message(message) },
            logprobs: context.request.logprobs.as_ref().map(|_| Logprobs::of(delta.pieces, context.service.tokens())),
            ending: delta.finish.into(),
        }
    }
}
