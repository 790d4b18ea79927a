//! Writes a response, either as one object or as a stream of typed events, and stores it.

use std::io;
use std::sync::Arc;

use crate::api::ErrorKind;
use serde::Serialize;
use serde_json::{Value, json};

use super::reply::{Extent, Item, Part, Response, entries, item_id};
use super::request::Settings;
use crate::api::body::to_json;
use crate::api::error::ApiError;
use crate::api::output_items::{Change, Entries, OutputItems, Segment, text_of};
use crate::api::reply_writer::{Output, ReplyWriter, write_event};
use crate::budget::{Budget, Charge};
use crate::chat::{EarlierCall, Messages};
use crate::engine::{Delta, WeightVersion};

/// The state needed to store the response once it has finished.
pub struct Keeping {
    /// The messages before the response, as a JSON list.
    pub conversation: String,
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

    fn send_change(&mut self, output_items: &OutputItems, index: usize, change: Change) -> io::Result<()> {
        let segment = &output_items.segments[index];
        let (stem, key) = match segment {
            Segment::Reasoning(_) => ("reasoning_text", "text"),
            Segment::Text(_) => ("output_text", "text"),
            Segment::Call(_) => ("function_call_arguments", "arguments"),
        };
        let of_item = json!({"output_index": index});
        let of_part = json!({"item_id": item_id(output_items, index), "output_index": index, "content_index": 0});
        let send_text = |events: &mut Self, name: &str, key: &str, from: usize| {
            let (text, logprobs) = match segment {
                Segment::Reasoning(tokens) | Segment::Text(tokens) => {
                    (text_of(&tokens[from..]), Some(entries(output_items, &tokens[from..])))
                }
                Segment::Call(call) => (call.arguments[from..].to_owned(), None),
            };
            let mut fields = of_part.clone();
            fields[key] = text.into();
            events.send(&format!("{stem}.{name}"), fields, logprobs.map(Subject::Logprobs))
        };
        let send_part = |events: &mut Self, name, extent| match Part::of(output_items, index, extent) {
            Some(part) => events.send(name, of_part.clone(), Some(Subject::Part(part))),
            None => Ok(()),
        };
        match change {
            Change::Began => {
                let item = Item::of(output_items, index, Extent::Empty);
                self.send("output_item.added", of_item, Some(Subject::Item(item)))?;
                send_part(self, "content_part.added", Extent::Empty)
            }
            Change::Grew(from) => send_text(self, "delta", "delta", from),
            Change::Ended => {
                send_text(self, "done", key, 0)?;
                send_part(self, "content_part.done", Extent::Whole)?;
                let item = Item::of(output_items, index, Extent::Whole);
                self.send("output_item.done", of_item, Some(Subject::Item(item)))
            }
        }
    }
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
        let Some(Keeping { conversation, budget, .. }) = &self.keeping.take() else { return };
        let OutputItems { context, segments, .. } = &self.output_items;
        let mut turn = Messages::default();
        for segment in segments {
            match segment {
                Segment::Reasoning(tokens) => turn.push_reasoning(&text_of(tokens)),
                Segment::Text(tokens) => turn.push_assistant_text(&text_of(tokens)),
                Segment::Call(call) => turn.push_tool_call(EarlierCall {
                    id: context.call_id(0, call),
                    name: call.name.clone(),
                    arguments: EarlierCall::parse_arguments(&call.arguments),
                }),
            }
        }
        // Both texts are JSON lists. They are joined by dropping the first one's `]` and the second one's `[`.
        let earlier = &conversation[..conversation.len() - 1];
        let turn = to_json(&turn);
        let conversation = [earlier, if earlier == "[" { "" } else { "," }, &turn[1..]].concat();
        let json = to_json(&Response::of(&self.output_items, &self.settings, self.is_stored, Extent::WithoutLogprobs))
            .into_bytes()
            .into_boxed_slice();
        self.is_stored =
            context.service.responses.insert(budget, context.request.id.clone(), conversation.into(), json.into());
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
            events.send_change(&self.output_items, index, change)?;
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
