//! Writes a reply in Anthropic's format, either as one message or as a stream of events.

use std::io;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use super::error::AnthropicError;
use crate::api::error::ApiError;
use crate::api::output_items::{Change, Entries, Extensions, OutputItems, Segment, text_of};
use crate::api::reply_writer::{Output, ReplyWriter, write_event};
use crate::chat::INVALID_JSON;
use crate::engine::{Delta, Finish, OutputToken, WeightVersion};

/// Clients send a thinking block back only if it has a signature, so every block gets this one. It is never verified.
const SIGNATURE: &str = "unsigned";

#[derive(Serialize, JsonSchema)]
pub struct MessageReply<'a> {
    id: &'a str,
    r#type: &'static str,
    role: &'static str,
    model: &'a str,
    created: i64,
    content: Vec<Block<'a>>,
    #[serde(flatten)]
    stop: Stop<'a>,
    usage: MessageUsage,
    #[serde(flatten)]
    extensions: Extensions<'a>,
}

#[derive(Serialize, JsonSchema)]
struct Stop<'a> {
    /// `end_turn`, `max_tokens`, `stop_sequence`, `tool_use`, or `pause_turn` if a trainer aborted the request.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<&'a str>,
}

#[derive(Serialize, JsonSchema)]
struct MessageUsage {
    /// The number of prompt tokens, excluding those that were read from the prefix cache.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
#[schemars(rename = "OutputBlock")]
enum Block<'a> {
    Thinking {
        thinking: String,
        signature: &'static str,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<Entries<'a>>,
    },
    Text {
        text: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<Entries<'a>>,
    },
    ToolUse {
        id: String,
        name: &'a str,
        #[schemars(with = "Map<String, Value>")]
        input: Box<RawValue>,
    },
}

/// Returns a call's arguments as the object that `input` must be. Arguments that were cut off or are malformed keep
/// their text, which a stream has sent as `partial_json`.
fn input_of(arguments: &str) -> Box<RawValue> {
    let object = match serde_json::from_str::<Box<RawValue>>(arguments) {
        Ok(input) if input.get().starts_with('{') => return input,
        _ if arguments.trim().is_empty() => json!({}),
        _ => json!({INVALID_JSON: arguments}),
    };
    to_raw_value(&object).expect("it is JSON")
}

impl<'a> Block<'a> {
    /// Builds a segment's block. If `is_whole` is false, the block is left empty, as in a `content_block_start` event.
    fn of(output_items: &'a OutputItems, segment: &'a Segment, is_whole: bool) -> Self {
        let shown = |tokens: &'a [OutputToken]| {
            if is_whole { (text_of(tokens), output_items.entries(tokens)) } else { (String::new(), None) }
        };
        match segment {
            Segment::Reasoning(tokens) => {
                let (thinking, logprobs) = shown(tokens);
                Self::Thinking { thinking, signature: if is_whole { SIGNATURE } else { "" }, logprobs }
            }
            Segment::Text(tokens) => {
                let (text, logprobs) = shown(tokens);
                Self::Text { text, logprobs }
            }
            Segment::Call(call) => {
                let input = input_of(if is_whole { call.arguments.as_str() } else { "" });
                Self::ToolUse { id: output_items.context.call_id(0, call), name: &call.name, input }
            }
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Event<'a> {
    MessageStart {
        message: Box<MessageReply<'a>>,
    },
    ContentBlockStart {
        index: usize,
        content_block: Block<'a>,
    },
    ContentBlockDelta {
        index: usize,
        delta: Value,
        #[serde(skip_serializing_if = "Option::is_none")]
        logprobs: Option<Entries<'a>>,
    },
    ContentBlockStop {
        index: usize,
    },
    MessageDelta {
        delta: Stop<'a>,
        usage: MessageUsage,
        #[serde(flatten)]
        extensions: Box<Extensions<'a>>,
    },
    MessageStop,
}

impl Event<'_> {
    fn send(self, output: &mut Output) -> io::Result<()> {
        let name = match self {
            Self::MessageStart { .. } => "message_start",
            Self::ContentBlockStart { .. } => "content_block_start",
            Self::ContentBlockDelta { .. } => "content_block_delta",
            Self::ContentBlockStop { .. } => "content_block_stop",
            Self::MessageDelta { .. } => "message_delta",
            Self::MessageStop => "message_stop",
        };
        write_event(Some(name), &self, output)
    }
}

pub struct MessageWriter(pub OutputItems);

impl MessageWriter {
    fn stop(&self) -> Stop<'_> {
        let (stop_reason, stop_sequence) = match &self.0.rest.finish {
            None => (None, None),
            Some(Finish::Length) => (Some("max_tokens"), None),
            Some(Finish::Abort) => (Some("pause_turn"), None),
            Some(_) if self.0.rest.call_count > 0 => (Some("tool_use"), None),
            Some(Finish::StopString(text)) => (Some("stop_sequence"), Some(text.as_str())),
            Some(_) => (Some("end_turn"), None),
        };
        Stop { stop_reason, stop_sequence }
    }

    fn usage(&self) -> MessageUsage {
        let usage = self.0.rest.usage;
        let prompt_tokens = self.0.context.request.prompt_tokens();
        MessageUsage {
            input_tokens: prompt_tokens - usage.cached_tokens,
            cache_read_input_tokens: usage.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: usage.generated_tokens,
        }
    }

    fn message(&self) -> MessageReply<'_> {
        let output_items @ OutputItems { context, segments, rest, .. } = &self.0;
        MessageReply {
            id: &context.request.id,
            r#type: "message",
            role: "assistant",
            model: context.model(),
            created: context.created,
            content: segments.iter().map(|segment| Block::of(output_items, segment, true)).collect(),
            stop: self.stop(),
            usage: self.usage(),
            extensions: output_items.extensions(rest.finish.is_some()),
        }
    }

    fn send_change(&self, index: usize, change: Change, output: &mut Output) -> io::Result<()> {
        let output_items = &self.0;
        let segment = &self.0.segments[index];
        let delta = |delta, logprobs| Event::ContentBlockDelta { index, delta, logprobs };
        let event = match (change, segment) {
            (Change::Began, _) => {
                Event::ContentBlockStart { index, content_block: Block::of(output_items, segment, false) }
            }
            (Change::Grew(from), Segment::Reasoning(tokens)) => delta(
                json!({"type": "thinking_delta", "thinking": text_of(&tokens[from..])}),
                output_items.entries(&tokens[from..]),
            ),
            (Change::Grew(from), Segment::Text(tokens)) => delta(
                json!({"type": "text_delta", "text": text_of(&tokens[from..])}),
                output_items.entries(&tokens[from..]),
            ),
            (Change::Grew(from), Segment::Call(call)) => {
                delta(json!({"type": "input_json_delta", "partial_json": call.arguments[from..]}), None)
            }
            (Change::Ended, Segment::Reasoning(_)) => {
                delta(json!({"type": "signature_delta", "signature": SIGNATURE}), None).send(output)?;
                Event::ContentBlockStop { index }
            }
            (Change::Ended, _) => Event::ContentBlockStop { index },
        };
        event.send(output)
    }
}

impl ReplyWriter for MessageWriter {
    fn whole(&mut self, choices: Vec<Delta>, output: &mut Output) -> io::Result<()> {
        for delta in choices {
            self.0.push(delta);
        }
        Ok(serde_json::to_writer(output, &self.message())?)
    }

    fn keeps_deltas(&self) -> bool {
        true
    }

    fn opening(&mut self, served: Arc<WeightVersion>, _: &mut Output) -> io::Result<()> {
        self.0.context.version = served;
        Ok(())
    }

    fn is_large(&self, delta: &Delta) -> bool {
        self.0.is_large(delta)
    }

    fn events(&mut self, delta: Delta, output: &mut Output) -> io::Result<()> {
        // `message_start` waits for the first delta, because the number of cached tokens isn't known before it.
        if delta.is_first {
            self.0.rest.usage.cached_tokens = delta.usage.cached_tokens;
            Event::MessageStart { message: Box::new(self.message()) }.send(output)?;
        }
        for (index, change) in self.0.push(delta) {
            self.send_change(index, change, output)?;
        }
        if self.0.rest.finish.is_none() {
            return Ok(());
        }
        let extensions = Box::new(self.0.extensions(true));
        Event::MessageDelta { delta: self.stop(), usage: self.usage(), extensions }.send(output)?;
        Event::MessageStop.send(output)
    }

    fn failure(&mut self, error: &ApiError, output: &mut Output) -> io::Result<()> {
        write_event(Some("error"), &AnthropicError::from(error), output)
    }
}
