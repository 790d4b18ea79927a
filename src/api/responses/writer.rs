//! Writes a response, either as one object or as a stream of typed events, and stores it.

use std::io;
use std::sync::Arc;

use crate::api::ErrorKind;
use bytes::Bytes;
use serde::Serialize;
use serde_json::{Value, json};

use super::calls::{ToolKind, ToolNames, custom_input};
use super::reply::{Extent, Item, Part, Response, entries, item_id};
use super::request::Settings;
use crate::api::body::to_json;
use crate::api::error::ApiError;
use crate::api::output_items::{Change, Entries, OutputItems, Segment, text_of};
use crate::api::reply_writer::{Output, ReplyWriter, write_event};
use crate::api::response_store::{ResponsePart, StoredResponse};
use crate::budget::{Budget, Charge};
use crate::chat::Messages;
use crate::engine::{Delta, WeightVersion};

/// The state needed to store the response once it has finished.
pub struct Keeping {
    /// The messages before the response, as a JSON list.
    pub messages: String,
    /// The tools that the conversation has loaded, as a JSON list.
    pub loaded_tools: String,
    pub budget: Budget,
    pub _charge: Charge,
}

/// The part of an event that may be too large to build in memory.
#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Subject<'a> {
    Response(Box<Response<'a>>),
    Item(Item<'a>),
    Part(Part<'a>),
    Logprobs(Entries<'a>),
}

#[derive(Serialize)]
struct Event<'a, 'n> {
    r#type: &'n str,
    sequence_number: usize,
    #[serde(flatten)]
    fields: Value,
    #[serde(flatten)]
    subject: Option<Subject<'a>>,
}

struct Events<'a, 'o>(&'a mut usize, &'a mut Output<'o>);

impl Events<'_, '_> {
    fn send(&mut self, name: &str, fields: Value, subject: Option<Subject>) -> io::Result<()> {
        let name = format!("response.{name}");
        let sequence_number = *self.0;
        *self.0 += 1;
        write_event(Some(&name), &Event { r#type: &name, sequence_number, fields, subject }, self.1)
    }

    fn send_response(&mut self, name: &str, response: Response) -> io::Result<()> {
        self.send(name, json!({}), Some(Subject::Response(Box::new(response))))
    }

    fn send_change(
        &mut self,
        output_items: &OutputItems,
        tool_names: &ToolNames,
        index: usize,
        change: Change,
    ) -> io::Result<()> {
        let of_item = json!({"output_index": index});
        match change {
            Change::Began => {
                let item = Item::of(output_items, tool_names, index, Extent::Empty);
                self.send("output_item.added", of_item, Some(Subject::Item(item)))?;
                self.send_part("content_part.added", output_items, index, Extent::Empty)
            }
            Change::Grew(from) => self.send_text(output_items, tool_names, index, Some(from)),
            Change::Ended => {
                self.send_text(output_items, tool_names, index, None)?;
                self.send_part("content_part.done", output_items, index, Extent::Whole)?;
                let item = Item::of(output_items, tool_names, index, Extent::Whole);
                self.send("output_item.done", of_item, Some(Subject::Item(item)))
            }
        }
    }

    fn send_part(&mut self, name: &str, output_items: &OutputItems, index: usize, extent: Extent) -> io::Result<()> {
        match Part::of(output_items, index, extent) {
            Some(part) => self.send(name, part_fields(output_items, index), Some(Subject::Part(part))),
            None => Ok(()),
        }
    }

    /// Sends an item's text after `grown_from` as a delta. If `grown_from` is `None`, it sends the whole text as done.
    fn send_text(
        &mut self,
        output_items: &OutputItems,
        tool_names: &ToolNames,
        index: usize,
        grown_from: Option<usize>,
    ) -> io::Result<()> {
        let from = grown_from.unwrap_or(0);
        let mut fields = part_fields(output_items, index);
        let mut logprobs = None;
        let segment = &output_items.segments[index];
        let (stem, done_key, text) = match segment {
            Segment::Reasoning(tokens) | Segment::Text(tokens) => {
                logprobs = Some(Subject::Logprobs(entries(output_items, &tokens[from..])));
                let stem = if matches!(segment, Segment::Text(_)) { "output_text" } else { "reasoning_text" };
                (stem, "text", text_of(&tokens[from..]))
            }
            Segment::Call(call) => match tool_names.kind_of(call) {
                ToolKind::Function => ("function_call_arguments", "arguments", call.arguments[from..].to_owned()),
                // A custom tool's input is known only once the arguments are whole, so it goes in a single delta.
                ToolKind::Custom if grown_from.is_none() => {
                    let input = custom_input(&call.arguments);
                    let mut delta = fields.clone();
                    delta["delta"] = input.as_str().into();
                    self.send("custom_tool_call_input.delta", delta, None)?;
                    ("custom_tool_call_input", "input", input)
                }
                ToolKind::Custom | ToolKind::Search => return Ok(()),
            },
        };
        let (name, key) = if grown_from.is_some() { ("delta", "delta") } else { ("done", done_key) };
        fields[key] = text.into();
        self.send(&format!("{stem}.{name}"), fields, logprobs)
    }
}

/// Returns the fields with which an event names the content of an item.
fn part_fields(output_items: &OutputItems, index: usize) -> Value {
    json!({"item_id": item_id(output_items, index), "output_index": index, "content_index": 0})
}

/// Returns JSON in a buffer of exactly its size, which is what the store charges for.
fn stored_json(value: &impl Serialize) -> Bytes {
    to_json(value).into_bytes().into_boxed_slice().into()
}

pub struct ResponseWriter {
    output_items: OutputItems,
    settings: Settings,
    keeping: Option<Keeping>,
    /// The response has been stored, or is going to be.
    is_stored: bool,
    sent_events: usize,
}

impl ResponseWriter {
    pub fn new(output_items: OutputItems, settings: Settings, keeping: Option<Keeping>) -> Self {
        Self { output_items, settings, is_stored: keeping.is_some(), keeping, sent_events: 0 }
    }

    /// Stores the response. Call it before writing the end of the reply, because the client may then use the id as
    /// `previous_response_id` at once.
    fn store(&mut self) {
        let Some(Keeping { messages, loaded_tools, budget, .. }) = &self.keeping.take() else { return };
        let resumed = self.output_items.take_resumed_segments();
        let output_items = &self.output_items;
        let OutputItems { context, segments, .. } = output_items;
        let tool_names = &self.settings.tool_names;
        let mut turn = Messages::default();
        // The conversation goes on from the whole turn, though the response has only the part after the resumed tokens.
        for segment in resumed.iter().chain(segments) {
            match segment {
                Segment::Reasoning(tokens) => turn.push_reasoning(&text_of(tokens)),
                Segment::Text(tokens) => turn.push_assistant_text(&text_of(tokens)),
                Segment::Call(call) => turn.push_tool_call(tool_names.earlier_call(context.call_id(0, call), call)),
            }
        }
        let mut parts = Vec::new();
        for index in 0..segments.len() {
            let json = stored_json(&Item::of(output_items, tool_names, index, Extent::WithoutLogprobs));
            parts.push((ResponsePart::Item(&item_id(output_items, index)).name(), json));
        }
        // Both texts are JSON lists. They are joined by dropping the first one's `]` and the second one's `[`.
        let earlier = &messages[..messages.len() - 1];
        let turn = to_json(&turn);
        let messages = [earlier, if earlier == "[" { "" } else { "," }, &turn[1..]].concat();
        let json = stored_json(&Response::of(output_items, &self.settings, self.is_stored, Extent::WithoutLogprobs));
        parts.extend([
            (ResponsePart::Response.name(), json),
            (ResponsePart::Messages.name(), messages.into()),
            (ResponsePart::LoadedTools.name(), loaded_tools.clone().into()),
        ]);
        let response = StoredResponse { id: context.request.id.clone(), parts };
        self.is_stored = context.service.responses.insert(budget, response);
    }
}

impl ReplyWriter for ResponseWriter {
    fn whole(&mut self, choices: Vec<Delta>, output: &mut Output) -> io::Result<()> {
        for delta in choices {
            self.output_items.push(delta);
        }
        self.store();
        let response = Response::of(&self.output_items, &self.settings, self.is_stored, Extent::Whole);
        serde_json::to_writer(output, &response)?;
        Ok(())
    }

    fn keeps_deltas(&self) -> bool {
        true
    }

    fn opening(&mut self, served: Arc<WeightVersion>, output: &mut Output) -> io::Result<()> {
        self.output_items.context.version = served;
        let mut events = Events(&mut self.sent_events, output);
        for name in ["created", "in_progress"] {
            let response = Response::of(&self.output_items, &self.settings, self.is_stored, Extent::Empty);
            events.send_response(name, response)?;
        }
        Ok(())
    }

    fn is_large(&self, delta: &Delta) -> bool {
        // The last delta stores the response, which may wait for a shared store.
        delta.finish.is_some() || self.output_items.is_large(delta)
    }

    fn events(&mut self, delta: Delta, output: &mut Output) -> io::Result<()> {
        let is_over = delta.finish.is_some();
        let changes = self.output_items.push(delta);
        if is_over {
            self.store();
        }
        let mut events = Events(&mut self.sent_events, output);
        for (index, change) in changes {
            events.send_change(&self.output_items, &self.settings.tool_names, index, change)?;
        }
        if is_over {
            let response = Response::of(&self.output_items, &self.settings, self.is_stored, Extent::Whole);
            events.send_response(response.status, response)?;
        }
        Ok(())
    }

    fn failure(&mut self, error: &ApiError, output: &mut Output) -> io::Result<()> {
        let code = match error.kind {
            ErrorKind::RateLimited => "rate_limit_exceeded",
            kind if kind.is_server_fault() => "server_error",
            _ => "invalid_prompt",
        };
        let mut response = Response::of(&self.output_items, &self.settings, false, Extent::Empty);
        response.status = "failed";
        response.error = json!({"code": code, "message": error.message});
        // OpenAI's SDK raises an exception only for an event with a top-level `error` field.
        let fields = serde_json::to_value(error.body())?;
        Events(&mut self.sent_events, output).send("failed", fields, Some(Subject::Response(Box::new(response))))
    }
}
