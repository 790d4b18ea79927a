//! A chat's choices, as they are sent.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::engine::{Channel, Delta, Piece};
use crate::rollout::encode::wire_logprob;
use crate::server::wire::format::{Context, Ending};
use crate::server::wire::provenance::Provenance;
use crate::server::wire::token_view::TokenView;
use crate::streamed::StreamedList;
use crate::text::TokenBytes;
use crate::tool_calls::ToolCall;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatChoice")]
pub struct Choice {
    index: usize,
    #[serde(flatten)]
    text: Text,
    logprobs: Option<Logprobs>,
    #[serde(skip_serializing_if = "Option::is_none")]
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
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<Call>,
}

/// A tool call. In a stream, each call comes whole in one delta.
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
    /// The call's arguments, as the text of a JSON object.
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

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatLogprobs")]
struct Logprobs {
    content: StreamedList<'static, Entry>,
    reasoning_content: StreamedList<'static, Entry>,
    /// The tokens that are in neither text: the end of the sequence, markers, tool calls and the stop string.
    other: StreamedList<'static, Entry>,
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

impl Entry {
    fn of(piece: &Piece, top: usize, view: TokenView, tokens: &TokenBytes) -> Self {
        let logprobs = piece.logprobs.as_ref().expect("each token of a request for logprobs has them");
        let alternatives = logprobs.alternatives(top).iter().map(|other| Candidate {
            token: view.name(other.id, || tokens.label(other.id)),
            token_id: other.id,
            logprob: wire_logprob(other.logprob),
            bytes: tokens.bytes(other.id).to_vec(),
        });
        let chosen = Candidate {
            token: view.name(piece.id, || piece.text.clone()),
            token_id: piece.id,
            logprob: wire_logprob(logprobs.chosen.logprob),
            bytes: piece.bytes.clone(),
        };
        Self { chosen, position: piece.position.expect("a chat has no echo"), top_logprobs: alternatives.collect() }
    }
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

impl Choice {
    pub fn of(context: &Context, view: TokenView, mut delta: Delta) -> Self {
        let is_opening = delta.pieces.is_empty() && delta.calls.is_empty() && delta.finish.is_none();
        let top = view.logprobs.top.filter(|_| !is_opening);
        let message = Message {
            role: (is_opening || !context.streamed).then_some("assistant"),
            content: Some(delta.text(Channel::Content))
                .filter(|text| context.streamed || !text.is_empty() || delta.calls.is_empty()),
            tool_calls: delta.calls.drain(..).map(|call| Call::of(call, delta.choice, context)).collect(),
            reasoning_content: Some(delta.text(Channel::Reasoning)).filter(|text| !text.is_empty()),
        };
        Self {
            index: delta.choice,
            ending: Ending::of(&delta),
            provenance: Provenance::of(context, &delta, view.with_versions),
            kept_drafts: view.kept_drafts(&delta),
            text: if context.streamed { Text::Delta(message) } else { Text::Message(message) },
            token_ids: view.token_ids(&delta),
            logprobs: top.map(|top| Logprobs::of(context, delta.pieces, top, view)),
        }
    }
}
