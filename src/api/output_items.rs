//! Splits one choice into segments of reasoning, text and tool calls. They become the output items of the Responses
//! API, and the content blocks of the Messages API.

use schemars::JsonSchema;
use serde::Serialize;

use super::choices::Context;
use super::entries::Entry;
use super::provenance::Provenance;
use super::reply_writer::{Accepted, LARGE_DELTA_ITEMS, ReplyWriter};
use super::token_view::{PromptFields, TokenView};
use crate::chat::tool_calls::ToolCall;
use crate::engine::{Channel, Delta, OutputToken};
use crate::streamed::StreamedList;

pub enum Segment {
    Reasoning(Vec<OutputToken>),
    Text(Vec<OutputToken>),
    Call(ToolCall),
}

impl Segment {
    /// Returns the number of tokens, or for a tool call the length of its arguments in bytes.
    fn len(&self) -> usize {
        match self {
            Self::Reasoning(output_tokens) | Self::Text(output_tokens) => output_tokens.len(),
            Self::Call(call) => call.arguments.len(),
        }
    }
}

fn add_call(segments: &mut Vec<Segment>, part: ToolCall) {
    match segments.last_mut() {
        Some(Segment::Call(call)) if part.continues => call.arguments += &part.arguments,
        _ => segments.push(Segment::Call(part)),
    }
}

/// Adds tokens and calls to `segments` in the order of their positions. Returns the tokens that belong to no segment.
fn extend_segments(segments: &mut Vec<Segment>, tokens: Vec<OutputToken>, calls: Vec<ToolCall>) -> Vec<OutputToken> {
    let mut others = Vec::new();
    let mut calls = calls.into_iter().peekable();
    for token in tokens {
        while let Some(call) = calls.next_if(|call| call.continues || Some(call.position) < token.position) {
            add_call(segments, call);
        }
        match (segments.last_mut(), token.channel) {
            (_, Channel::Other) => others.push(token),
            (Some(Segment::Reasoning(earlier)), Channel::Reasoning)
            | (Some(Segment::Text(earlier)), Channel::Content) => earlier.push(token),
            (_, Channel::Reasoning) => segments.push(Segment::Reasoning(vec![token])),
            (_, Channel::Content) => segments.push(Segment::Text(vec![token])),
        }
    }
    for call in calls {
        add_call(segments, call);
    }
    others
}

pub fn text_of(output_tokens: &[OutputToken]) -> String {
    output_tokens.iter().map(|output_token| output_token.text.as_str()).collect()
}

/// How a delta changed a segment.
pub enum Change {
    Began,
    /// The segment has grown. The value is its previous length.
    Grew(usize),
    Ended,
}

pub type Entries<'a> = StreamedList<'a, Entry>;

/// The fields of a chat reply that the Responses and Messages formats have no standard place for.
#[derive(Serialize, JsonSchema)]
pub struct Extensions<'a> {
    /// Identifies everything that determines a reply bit for bit, other than the request.
    system_fingerprint: String,
    /// The seed that the reply was sampled with. Send it again to get the same reply.
    seed: u64,
    /// The tokens that belong to no text: the end-of-sequence token, markers, tool calls and the stop string.
    #[serde(skip_serializing_if = "Option::is_none")]
    other_logprobs: Option<Entries<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<&'a [u32]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kept_drafts: Option<&'a [usize]>,
    #[serde(flatten)]
    prompt: PromptFields,
    #[serde(flatten)]
    provenance: Provenance,
}

pub struct OutputItems {
    pub context: Context,
    pub view: TokenView,
    pub segments: Vec<Segment>,
    /// All the deltas so far, joined, with only the tokens that belong to no segment.
    pub rest: Delta,
    token_ids: Vec<u32>,
    kept_drafts: Option<Vec<usize>>,
    items: usize,
}

impl OutputItems {
    pub fn new(context: Context, view: TokenView) -> Self {
        Self {
            context,
            view,
            segments: Vec::new(),
            rest: Delta::default(),
            token_ids: Vec::new(),
            kept_drafts: None,
            items: 0,
        }
    }

    pub fn accepted<W: ReplyWriter + 'static>(self, writer: impl FnOnce(Self) -> W) -> Accepted {
        let request = self.context.request.clone();
        let is_streamed = self.context.streamed;
        Accepted { request, is_streamed, writer: Box::new(writer(self)) }
    }

    /// Returns true if the delta takes too long to write on an async thread. A delta that ends a segment makes the
    /// whole segment be written again, so then all the earlier output counts too.
    pub fn is_large(&self, delta: &Delta) -> bool {
        let goes_on = |output_token: &OutputToken| {
            matches!(
                (self.segments.last(), output_token.channel),
                (Some(Segment::Reasoning(_)), Channel::Reasoning)
                    | (Some(Segment::Text(_)), Channel::Content)
                    | (_, Channel::Other)
            )
        };
        let is_within = delta.finish.is_none()
            && delta.output_tokens.iter().all(goes_on)
            && delta.calls.iter().all(|call| call.continues);
        let rewritten_items = if is_within { 0 } else { self.items };
        self.context.items_in(delta) + rewritten_items > LARGE_DELTA_ITEMS
    }

    /// Takes the segments of the tokens that the choice resumed after. The reply leaves them out.
    pub fn take_resumed_segments(&mut self) -> Vec<Segment> {
        let resumed = std::mem::take(&mut self.rest.resumed);
        let mut segments = Vec::new();
        extend_segments(&mut segments, resumed.tokens, resumed.calls);
        segments
    }

    pub fn push(&mut self, mut delta: Delta) -> Vec<(usize, Change)> {
        let old_count = self.segments.len();
        let old_length = self.segments.last().map_or(0, Segment::len);
        self.context.note_version(&delta);
        self.items += self.context.items_in(&delta);
        self.token_ids.extend(self.view.token_ids(&delta).unwrap_or_default());
        if let Some(positions) = self.view.kept_drafts(&delta) {
            self.kept_drafts.get_or_insert_default().extend(positions);
        }
        let calls = std::mem::take(&mut delta.calls);
        delta.output_tokens = extend_segments(&mut self.segments, delta.output_tokens, calls);
        self.rest.append(delta);
        let is_over = self.rest.finish.is_some();
        if is_over && self.segments.iter().all(|segment| matches!(segment, Segment::Reasoning(_))) {
            // Clients treat a reply with no answer as an error, so an empty text is added.
            self.segments.push(Segment::Text(Vec::new()));
        }
        let mut changes = Vec::new();
        for (index, segment) in self.segments.iter().enumerate().skip(old_count.saturating_sub(1)) {
            let from = if index < old_count { old_length } else { 0 };
            if index >= old_count {
                changes.push((index, Change::Began));
            }
            if segment.len() > from {
                changes.push((index, Change::Grew(from)));
            }
            if is_over || index + 1 < self.segments.len() {
                changes.push((index, Change::Ended));
            }
        }
        changes
    }

    /// Returns `None` if the request asked for no logprobs.
    pub fn entries<'a>(&'a self, output_tokens: &'a [OutputToken]) -> Option<Entries<'a>> {
        let view = self.view;
        let tokens = self.context.service.tokens();
        view.logprobs.top.map(|top| {
            StreamedList::new(output_tokens.iter().map(move |output_token| Entry::of(output_token, top, view, tokens)))
        })
    }

    pub fn reasoning_tokens(&self) -> usize {
        self.segments.iter().filter(|segment| matches!(segment, Segment::Reasoning(_))).map(Segment::len).sum()
    }

    /// Returns the extension fields. If `has_tokens` is false, only the fingerprint and the seed are filled in.
    pub fn extensions(&self, has_tokens: bool) -> Extensions<'_> {
        let Self { context, view, rest, .. } = self;
        Extensions {
            system_fingerprint: context.fingerprint(),
            seed: context.request.sampling.seed,
            other_logprobs: self.entries(&rest.output_tokens).filter(|_| has_tokens),
            token_ids: (view.with_ids && has_tokens).then_some(&self.token_ids),
            kept_drafts: self.kept_drafts.as_deref().filter(|_| has_tokens),
            prompt: if has_tokens { view.prompt_fields(context, rest) } else { PromptFields::default() },
            provenance: if has_tokens {
                Provenance::of(context, rest, view.with_versions)
            } else {
                Provenance::default()
            },
        }
    }
}
