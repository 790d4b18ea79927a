//! A response and its items, as they are sent.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::request::Settings;
use crate::api::output_items::{Entries, Extensions, OutputItems, Segment, text_of};
use crate::engine::{Finish, OutputToken};
use crate::streamed::StreamedList;

/// How much of a response or an item is written.
#[derive(Clone, Copy, PartialEq)]
pub enum Extent {
    /// No content is written, as in the first event for a response or an item.
    Empty,
    WithoutLogprobs,
    Whole,
}

#[derive(Serialize, JsonSchema)]
pub struct Response<'a> {
    id: &'a str,
    object: &'static str,
    created_at: i64,
    model: &'a str,
    /// `completed` or `incomplete`. In a stream it may also be `in_progress` or `failed`.
    pub(super) status: &'static str,
    pub(super) error: Value,
    incomplete_details: Value,
    output: StreamedList<'a, Item<'a>>,
    usage: Option<ResponseUsage>,
    /// Whether the response is stored. In a finished response, it is false if the response was too large to store.
    store: bool,
    #[serde(flatten)]
    #[schemars(skip)]
    settings: &'a Settings,
    #[serde(flatten)]
    extensions: Extensions<'a>,
}

#[derive(Serialize, JsonSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputDetails,
    output_tokens: usize,
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct InputDetails {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct OutputDetails {
    reasoning_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OutputItem")]
pub struct Item<'a> {
    id: String,
    status: &'static str,
    #[serde(flatten)]
    body: ItemBody<'a>,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ItemBody<'a> {
    Reasoning { summary: Vec<Value>, content: Vec<Part<'a>> },
    Message { role: &'static str, content: Vec<Part<'a>> },
    FunctionCall { call_id: String, name: &'a str, arguments: &'a str },
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "OutputPart")]
pub struct Part<'a> {
    /// `output_text` or `reasoning_text`.
    r#type: &'static str,
    text: String,
    annotations: Vec<Value>,
    logprobs: Entries<'a>,
}

pub fn entries<'a>(output_items: &'a OutputItems, tokens: &'a [OutputToken]) -> Entries<'a> {
    output_items.entries(tokens).unwrap_or_else(|| StreamedList::new(std::iter::empty()))
}

impl<'a> Part<'a> {
    /// Returns `None` for a call.
    pub fn of(output_items: &'a OutputItems, index: usize, extent: Extent) -> Option<Self> {
        let (kind, tokens) = match &output_items.segments[index] {
            Segment::Reasoning(tokens) => ("reasoning_text", &tokens[..]),
            Segment::Text(tokens) => ("output_text", &tokens[..]),
            Segment::Call(_) => return None,
        };
        let text = if extent == Extent::Empty { String::new() } else { text_of(tokens) };
        Some(Self {
            r#type: kind,
            text,
            annotations: Vec::new(),
            logprobs: entries(output_items, if extent == Extent::Whole { tokens } else { &[] }),
        })
    }
}

pub fn item_id(output_items: &OutputItems, index: usize) -> String {
    let prefix = match output_items.segments[index] {
        Segment::Reasoning(_) => "rs",
        Segment::Text(_) => "msg",
        Segment::Call(_) => "fc",
    };
    format!("{prefix}_{}_{index}", output_items.context.request.id.trim_start_matches("resp-"))
}

fn is_cut(output_items: &OutputItems) -> bool {
    matches!(output_items.rest.finish, Some(Finish::Length | Finish::Abort))
}

impl<'a> Item<'a> {
    pub fn of(output_items: &'a OutputItems, index: usize, extent: Extent) -> Self {
        let content = Vec::from_iter(Part::of(output_items, index, extent).filter(|_| extent != Extent::Empty));
        let is_last = output_items
            .segments
            .get(index + 1)
            .is_none_or(|next| matches!(next, Segment::Text(tokens) if tokens.is_empty()));
        let (body, is_whole) = match &output_items.segments[index] {
            Segment::Reasoning(_) => {
                (ItemBody::Reasoning { summary: Vec::new(), content }, !(is_last && is_cut(output_items)))
            }
            Segment::Text(_) => (ItemBody::Message { role: "assistant", content }, !(is_last && is_cut(output_items))),
            Segment::Call(call) => {
                let arguments = if extent == Extent::Empty { "" } else { &call.arguments };
                let body = ItemBody::FunctionCall {
                    call_id: output_items.context.call_id(0, call),
                    name: &call.name,
                    arguments,
                };
                (body, serde_json::from_str::<IgnoredAny>(arguments).is_ok())
            }
        };
        let status = if extent == Extent::Empty {
            "in_progress"
        } else if is_whole {
            "completed"
        } else {
            "incomplete"
        };
        Self { id: item_id(output_items, index), status, body }
    }
}

impl<'a> Response<'a> {
    pub(super) fn of(output_items: &'a OutputItems, settings: &'a Settings, store: bool, extent: Extent) -> Self {
        let OutputItems { context, rest, segments, .. } = output_items;
        let input_tokens = context.request.prompt_tokens();
        let output_tokens = rest.usage.generated_tokens;
        let usage = ResponseUsage {
            input_tokens,
            input_tokens_details: InputDetails { cached_tokens: rest.usage.cached_tokens, cache_write_tokens: 0 },
            output_tokens,
            output_tokens_details: OutputDetails { reasoning_tokens: output_items.reasoning_tokens() },
            total_tokens: input_tokens + output_tokens,
        };
        let items = if extent == Extent::Empty { 0 } else { segments.len() };
        Self {
            id: &context.request.id,
            object: "response",
            created_at: context.created,
            model: context.model(),
            status: if extent == Extent::Empty {
                "in_progress"
            } else if is_cut(output_items) {
                "incomplete"
            } else {
                "completed"
            },
            error: Value::Null,
            incomplete_details: if rest.finish == Some(Finish::Length) {
                json!({"reason": "max_output_tokens"})
            } else {
                Value::Null
            },
            output: StreamedList::new((0..items).map(move |index| Item::of(output_items, index, extent))),
            usage: (extent != Extent::Empty).then_some(usage),
            store,
            settings,
            extensions: output_items.extensions(extent == Extent::Whole),
        }
    }
}
