//! A chat's choices, as they are sent.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use crate::engine::{Channel, Delta, Piece};
use crate::server::wire::entries::Entry;
use crate::server::wire::format::{Context, Ending};
use crate::server::wire::provenance::Provenance;
use crate::server::wire::token_view::TokenView;
use crate::streamed::StreamedList;
use crate::tool_calls::ToolCall;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatChoice")]
pub struct Choice {
    index: usize,
    /// The seed that this choice was sampled with. It differs from the reply's if a request without one repeats a prompt.
    seed: u64,
    #[serde(flatten)]
    text: Text,
    logprobs: Option<Logprobs>,
    token_ids: Option<Vec<u32>>,
    /// The positions of the generated tokens that were accepted drafts, if `return_kept_drafts` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    kept_drafts: Option<Vec<usize>>,
    #[serde(flatten)]
    ending: Ending,
    #[serde(flatten)]
    provenance: Provenance,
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
    /// The reply's text. It is null in a whole reply that has only tool calls.
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    /// The same text, under the name that other clients read.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

/// A tool call. In a stream, a long one goes on in deltas that have only its index and more of its arguments.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatCall")]
struct Call {
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    function: Function,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatFunction")]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// The call's arguments, as the text of a JSON object.
    arguments: String,
}

impl Call {
    fn of(call: ToolCall, choice: usize, context: &Context) -> Self {
        let begins = !call.continues;
        Self {
            index: context.streamed.then_some(call.index),
            id: begins.then(|| context.call_id(choice, &call)),
            r#type: begins.then_some("function"),
            function: Function { name: begins.then_some(call.name), arguments: call.arguments },
        }
    }
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprobs")]
struct Logprobs {
    content: StreamedList<'static, Entry>,
    reasoning_content: StreamedList<'static, Entry>,
    /// The tokens that are in neither text: the end of the sequence, markers, tool calls and the stop string.
    other: StreamedList<'static, Entry>,
}

impl Logprobs {
    fn of(context: &Context, pieces: Vec<Piece>, top: usize, view: TokenView) -> Self {
        let pieces = Arc::new(pieces);
        let list = |channel| {
            let (pieces, service) = (Arc::clone(&pieces), Arc::clone(&context.service));
            let indices: Vec<_> = (0..pieces.len()).filter(|&index| pieces[index].channel == channel).collect();
            StreamedList::new(
                indices.into_iter().map(move |index| Entry::of(&pieces[index], top, view, service.tokens())),
            )
        };
        Self {
            content: list(Channel::Content),
            reasoning_content: list(Channel::Reasoning),
            other: list(Channel::Other),
        }
    }
}

/// Returns true for the chunk that has only a choice's role.
pub fn is_opening(delta: &Delta) -> bool {
    delta.pieces.is_empty() && delta.calls.is_empty() && delta.finish.is_none()
}

impl Choice {
    pub fn of(context: &Context, view: TokenView, mut delta: Delta) -> Self {
        let is_opening = is_opening(&delta);
        let reasoning = Some(delta.text(Channel::Reasoning)).filter(|text| !text.is_empty());
        let top = view.logprobs.top.filter(|_| !is_opening);
        let message = Message {
            role: (is_opening || !context.streamed).then_some("assistant"),
            content: Some(delta.text(Channel::Content))
                .filter(|text| context.streamed || !text.is_empty() || delta.calls.is_empty()),
            tool_calls: delta.calls.drain(..).map(|call| Call::of(call, delta.choice, context)).collect(),
            reasoning_content: reasoning.clone(),
            reasoning,
        };
        Self {
            index: delta.choice,
            seed: context.request.seed_of(delta.choice),
            ending: Ending::of(&delta),
            provenance: Provenance::of(context, &delta, view.with_versions),
            kept_drafts: view.kept_drafts(&delta),
            text: if context.streamed { Text::Delta(message) } else { Text::Message(message) },
            token_ids: view.token_ids(&delta),
            logprobs: top.map(|top| Logprobs::of(context, delta.pieces, top, view)),
        }
    }
}
