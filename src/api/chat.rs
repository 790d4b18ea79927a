//! `POST /v1/chat/completions`.

use schemars::JsonSchema;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::error::ApiError;
use super::fields::{Field, Object};
use super::logprob_options::{LogprobOptions, MAX_TOP_LOGPROBS, logprob_mode};
use super::messages::{chat_prompt, continues_message};
use super::options::{Arrival, MAX_TOKENS, RouteOptions, generation_request};
use super::reply::{Context, Ending, Format};
use super::service::Service;
use super::structured::Structure;
use super::token_view::{PromptFields, TokenView};
use super::tools::ToolOptions;
use crate::engine::{Delta, GenerationRequest, Lane, OutputRules, Piece};
use crate::rollout::encode::wire_logprob;
use crate::sampling::LogprobMode;
use crate::text::TokenBytes;
use crate::tools::ToolCall;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatChoice")]
pub struct Choice {
    index: usize,
    #[serde(flatten)]
    text: Text,
    logprobs: Option<Logprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
    /// With `return_kept_drafts`: the positions of the generated tokens that were drafts.
    #[serde(skip_serializing_if = "Option::is_none")]
    kept_drafts: Option<Vec<usize>>,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Text {
    Message(Message),
    Delta(Message),
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatMessage")]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Null in a whole reply that has only tool calls.
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

/// In a stream, each comes whole in one delta.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatCall")]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    id: String,
    r#type: &'static str,
    function: Function,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatFunction")]
struct Function {
    name: String,
    /// A JSON object.
    arguments: String,
}

impl Call {
    fn of(call: ToolCall, choice: usize, Context { request, streamed, .. }: &Context) -> Self {
        let prompt = request
            .prompt_of(choice)
            .iter()
            .chain(&[choice as u32])
            .flat_map(|id| id.to_le_bytes())
            .collect::<Vec<_>>();
        Self {
            index: streamed.then_some(call.index),
            id: call.id(xxh3_64_with_seed(&prompt, request.sampling.seed)),
            r#type: "function",
            function: Function { name: call.name, arguments: call.arguments },
        }
    }
}

#[derive(Default, Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprobs")]
struct Logprobs {
    content: Vec<Entry>,
    reasoning_content: Vec<Entry>,
    /// Tokens in neither text: the end, markers, tool calls, the stop string.
    other: Vec<Entry>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatEntry")]
struct Entry {
    #[serde(flatten)]
    chosen: Candidate,
    position: usize,
    top_logprobs: Vec<Candidate>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatCandidate")]
struct Candidate {
    token: String,
    token_id: u32,
    logprob: f64,
    bytes: Vec<u8>,
}

impl Logprobs {
    fn of(pieces: Vec<Piece>, top: usize, view: TokenView, tokens: &TokenBytes) -> Self {
        let mut lists = Self::default();
        for Piece { id, position, lane, bytes, text, logprobs, .. } in pieces {
            let logprobs = logprobs.expect("each token of a request for logprobs has them");
            let alternatives = logprobs.alternatives(top).iter().map(|other| Candidate {
                token: view.name(other.id, || tokens.label(other.id)),
                token_id: other.id,
                logprob: wire_logprob(other.logprob),
                bytes: tokens.bytes(other.id).to_vec(),
            });
            let chosen = Candidate {
                token: view.name(id, || text),
                token_id: id,
                logprob: wire_logprob(logprobs.chosen.logprob),
                bytes,
            };
            let list = match lane {
                Lane::Content => &mut lists.content,
                Lane::Reasoning => &mut lists.reasoning_content,
                Lane::Other => &mut lists.other,
            };
            let position = position.expect("a chat has no echo");
            list.push(Entry { chosen, position, top_logprobs: alternatives.collect() });
        }
        lists
    }
}

pub struct ChatFormat {
    view: TokenView,
}

impl Format for ChatFormat {
    const OBJECTS: [&'static str; 2] = ["chat.completion", "chat.completion.chunk"];
    const OPENS_CHOICES: bool = true;
    type Choice = Choice;
    type Header = PromptFields;

    fn parse(service: &Service, body: &Object, arrival: Arrival) -> Result<(GenerationRequest, Self), ApiError> {
        let (tools, style) = (ToolOptions::parse(body)?, &service.tool_style);
        body.refuse(&["audio", "echo"])?;
        let limit = body.get("max_completion_tokens").or_else(|| body.get("max_tokens"));
        let max_tokens = limit.map_or(Ok(MAX_TOKENS), |limit| limit.count(0..=MAX_TOKENS))?;
        let top = body.read("top_logprobs", |top| top.count(0..=MAX_TOP_LOGPROBS))?.unwrap_or(0);
        let top_logprobs = body.flag("logprobs", false)?.then_some(top);
        if top > 0 && top_logprobs.is_none() {
            return Err(ApiError::invalid("top_logprobs", format!("of {top} needs `logprobs` to be true")));
        }
        let logprobs = LogprobOptions::parse(service, body, top_logprobs)?;
        let read =
            |_: &Field| Ok(chat_prompt(service, body, &tools.listed, service.card.capacity.max_model_len)?.into());
        let thinking_markers = service.card.tokenizer.thinking_markers();
        let route = RouteOptions {
            id_prefix: "chatcmpl",
            prompts: vec![body.require("messages")?],
            read_prompt: &read,
            max_tokens,
            defaults: &service.card.defaults.sampling,
            logprobs,
            mode: logprob_mode(body)?.unwrap_or(LogprobMode::Raw),
            output: OutputRules {
                starts_text: !continues_message(body)?,
                thinking_markers,
                calls: tools.reader(style),
                ..OutputRules::default()
            },
            structure: tools.structure(style, Structure::parse(body)?)?,
        };
        Ok((generation_request(service, body, body, route, arrival)?, Self { view: TokenView::parse(body, logprobs)? }))
    }

    fn header(&self, context: &Context, first: Option<&Delta>) -> PromptFields {
        first.map(|delta| self.view.prompt_fields(context, delta)).unwrap_or_default()
    }

    fn choice(&mut self, context: &Context, mut delta: Delta) -> Choice {
        let is_opening = delta.pieces.is_empty() && delta.calls.is_empty() && delta.finish.is_none();
        let top = self.view.logprobs.top.filter(|_| !is_opening);
        let message = Message {
            role: (is_opening || !context.streamed).then_some("assistant"),
            content: Some(delta.text(Lane::Content))
                .filter(|text| context.streamed || !text.is_empty() || delta.calls.is_empty()),
            tool_calls: delta.calls.drain(..).map(|call| Call::of(call, delta.choice, context)).collect(),
            reasoning_content: Some(delta.text(Lane::Reasoning)).filter(|text| !text.is_empty()),
        };
        Choice {
            index: delta.choice,
            ending: Ending::of(&delta),
            kept_drafts: self.view.kept_drafts(&delta),
            text: if context.streamed { Text::Delta(message) } else { Text::Message(message) },
            token_ids: self.view.token_ids(&delta),
            logprobs: top.map(|top| Logprobs::of(delta.pieces, top, self.view, context.service.tokens())),
        }
    }
}
