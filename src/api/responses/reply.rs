//! A response and its items, as they are sent.

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::calls::{ToolKind, ToolNames, custom_input};
use super::request::Settings;
use crate::api::output_items::{Entries, Extensions, OutputItems, Segment, text_of};
use crate::api::token_view::Ordered;
use crate::chat::EarlierCall;
use crate::chat::tool_calls::ToolCall;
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
    repeated: &'a Ordered<&'static str, Box<RawValue>>,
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
    Reasoning {
        summary: Vec<Value>,
        content: Vec<Part<'a>>,
    },
    Message {
        role: &'static str,
        content: Vec<Part<'a>>,
    },
    FunctionCall {
        call_id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<&'a str>,
        name: &'a str,
        arguments: &'a str,
    },
    CustomToolCall {
        call_id: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        namespace: Option<&'a str>,
        name: &'a str,
        input: String,
    },
    ToolSearchCall {
        call_id: String,
        execution: &'static str,
        arguments: Value,
    },
}

impl<'a> ItemBody<'a> {
    /// Builds the item for a call, with `arguments` as the part of its arguments that is written.
    fn of_call(tool_names: &'a ToolNames, call_id: String, call: &'a ToolCall, arguments: &'a str) -> Self {
        let identity = tool_names.get(&call.name);
        let namespace = identity.and_then(|identity| identity.namespace.as_deref());
        let name = identity.map_or(call.name.as_str(), |identity| identity.name.as_str());
        match tool_names.kind_of(call) {
            ToolKind::Function => Self::FunctionCall { call_id, namespace, name, arguments },
            ToolKind::Custom => Self::CustomToolCall { call_id, namespace, name, input: custom_input(arguments) },
            ToolKind::Search => {
                let arguments = EarlierCall::parse_arguments(arguments);
                Self::ToolSearchCall { call_id, execution: "client", arguments }
            }
        }
    }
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

/// Returns the id of the response that an item is from, if [`item_id`] made the item's id.
pub fn response_id_of(item_id: &str) -> String {
    format!("resp-{}", item_id.split('_').nth(1).unwrap_or_default())
}

fn is_cut(output_items: &OutputItems) -> bool {
    matches!(output_items.rest.finish, Some(Finish::Length | Finish::Abort))
}

impl<'a> Item<'a> {
    pub fn of(output_items: &'a OutputItems, tool_names: &'a ToolNames, index: usize, extent: Extent) -> Self {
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
                let body = ItemBody::of_call(tool_names, output_items.context.call_id(0, call), call, arguments);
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
        let tool_names = &settings.tool_names;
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
            output: StreamedList::new((0..items).map(move |index| Item::of(output_items, tool_names, index, extent))),
            usage: (extent != Extent::Empty).then_some(usage),
            store,
            repeated: &settings.repeated,
            extensions: output_items.extensions(extent == Extent::Whole),
        }
    }
}
