//! A chat's choices, as they are sent.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use crate::api::choices::{Context, Ending};
use crate::api::entries::Entry;
use crate::api::provenance::Provenance;
use crate::api::token_view::TokenView;
use crate::chat::tool_calls::ToolCall;
use crate::engine::{Channel, Delta, OutputToken};
use crate::streamed::StreamedList;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatChoice")]
pub struct Choice {
    index: usize,
    /// The seed that this choice was sampled with. It differs from the reply's seed if the request had no seed and this
    /// choice's prompt repeats an earlier one.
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
    /// The reply's text. It is null in a non-streamed reply that has only tool calls.
    content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    /// The same text as `reasoning_content`, for clients that read this name.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

/// A tool call. In a stream, a long call continues in deltas that have only its index and more of its arguments.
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
    /// Clients expect a reply's first call to have the index 0, so `resumed_calls` are not counted.
    fn of(call: ToolCall, choice: usize, resumed_calls: usize, context: &Context) -> Self {
        let begins = !call.continues;
        Self {
            index: context.streamed.then_some(call.index - resumed_calls),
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
    /// The tokens that belong to neither the content nor the reasoning: the end-of-sequence token, markers, tool calls
    /// and the stop string.
    other: StreamedList<'static, Entry>,
}

impl Logprobs {
    fn of(context: &Context, output_tokens: Vec<OutputToken>, top: usize, view: TokenView) -> Self {
        let output_tokens = Arc::new(output_tokens);
        let list = |channel| {
            let output_tokens = Arc::clone(&output_tokens);
            let service = Arc::clone(&context.service);
            let indices: Vec<_> =
                (0..output_tokens.len()).filter(|&index| output_tokens[index].channel == channel).collect();
            StreamedList::new(
                indices.into_iter().map(move |index| Entry::of(&output_tokens[index], top, view, service.tokens())),
            )
        };
        Self {
            content: list(Channel::Content),
            reasoning_content: list(Channel::Reasoning),
            other: list(Channel::Other),
        }
    }
}

/// Returns true for a choice's opening chunk, which has its role and no tokens.
pub fn is_opening(delta: &Delta) -> bool {
    delta.output_tokens.is_empty() && delta.calls.is_empty() && delta.finish.is_none()
}

impl Choice {
    pub fn of(context: &Context, view: TokenView, echo: &str, mut delta: Delta) -> Self {
        let is_opening = is_opening(&delta);
        let reasoning = Some(delta.text(Channel::Reasoning)).filter(|text| !text.is_empty());
        let top = view.logprobs.top.filter(|_| !is_opening);
        let begins_message = is_opening || !context.streamed;
        let mut content = delta.text(Channel::Content);
        if begins_message {
            content.insert_str(0, echo);
        }
        let message = Message {
            role: begins_message.then_some("assistant"),
            content: if context.streamed || !content.is_empty() || delta.calls.is_empty() {
                Some(content)
            } else {
                None
            },
            tool_calls: delta
                .calls
                .drain(..)
                .map(|call| Call::of(call, delta.choice, delta.resumed_call_count, context))
                .collect(),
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
            logprobs: top.map(|top| Logprobs::of(context, delta.output_tokens, top, view)),
        }
    }
}
