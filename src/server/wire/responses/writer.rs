//! Writes a response whole or as typed events, and stores it.

use std::io;
use std::sync::Arc;

use actix_web::http::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};

use super::reply::{Extent, Item, Part, Response, entries, item_id};
use super::request::Settings;
use crate::engine::{Delta, WeightVersion};
use crate::server::budget::{Budget, Charge};
use crate::server::wire::as_chat::Conversation;
use crate::server::wire::body::to_json;
use crate::server::wire::error::ApiError;
use crate::server::wire::outline::{Change, Entries, Outline, Segment, text_of};
use crate::server::wire::reply_writer::{Output, ReplyWriter, write_event};

/// What it takes to store the response.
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
        let (name, sequence_number) = (format!("response.{name}"), *self.0);
        *self.0 += 1;
        write_event(Some(&name), &Event { r#type: &name, sequence_number, fields, subject }, self.1)
    }

    fn send_response(&mut self, name: &str, response: Response) -> io::Result<()> {
        self.send(name, json!({}), Some(Subject::Response(Box::new(response))))
    }

    fn send_change(&mut self, outline: &Outline, index: usize, change: Change) -> io::Result<()> {
        let segment = &outline.segments[index];
        let (stem, key) = match segment {
            Segment::Reasoning(_) => ("reasoning_text", "text"),
            Segment::Text(_) => ("output_text", "text"),
            Segment::Call(_) => ("function_call_arguments", "arguments"),
        };
        let (of_item, of_part) = (
            json!({"output_index": index}),
            json!({"item_id": item_id(outline, index), "output_index": index, "content_index": 0}),
        );
        let send_text = |events: &mut Self, name: &str, key: &str, from: usize| {
            let (text, logprobs) = match segment {
                Segment::Reasoning(pieces) | Segment::Text(pieces) => {
                    (text_of(&pieces[from..]), Some(entries(outline, &pieces[from..])))
                }
                Segment::Call(call) => (call.arguments[from..].to_owned(), None),
            };
            let mut fields = of_part.clone();
            fields[key] = text.into();
            events.send(&format!("{stem}.{name}"), fields, logprobs.map(Subject::Logprobs))
        };
        let send_part = |events: &mut Self, name, extent| {
            Part::of(outline, index, extent)
                .map_or(Ok(()), |part| events.send(name, of_part.clone(), Some(Subject::Part(part))))
        };
        match change {
            Change::Began => {
                self.send("output_item.added", of_item, Some(Subject::Item(Item::of(outline, index, Extent::Empty))))?;
                send_part(self, "content_part.added", Extent::Empty)
            }
            Change::Grew(from) => send_text(self, "delta", "delta", from),
            Change::Ended => {
                send_text(self, "done", key, 0)?;
                send_part(self, "content_part.done", Extent::Whole)?;
                self.send("output_item.done", of_item, Some(Subject::Item(Item::of(outline, index, Extent::Whole))))
            }
        }
    }
}

pub struct ResponseWriter {
    outline: Outline,
    settings: Settings,
    keeping: Option<Keeping>,
    /// The response has been stored, or is going to be.
    is_stored: bool,
    sent_events: usize,
}

impl ResponseWriter {
    pub fn new(outline: Outline, settings: Settings, keeping: Option<Keeping>) -> Self {
        Self { outline, settings, is_stored: keeping.is_some(), keeping, sent_events: 0 }
    }

    /// This comes before the reply's end is written, since the client may go on from it at once.
    fn store(&mut self) {
        let Some(Keeping { conversation, budget, .. }) = &self.keeping.take() else { return };
        let (Outline { context, segments, .. }, mut turn) = (&self.outline, Conversation::default());
        for segment in segments {
            match segment {
                Segment::Reasoning(pieces) => turn.reason(&text_of(pieces)),
                Segment::Text(pieces) => turn.answer(&text_of(pieces)),
                Segment::Call(call) => turn.call(&context.call_id(0, call), &call.name, call.arguments.as_str().into()),
            }
        }
        let (earlier, turn) = (&conversation[..conversation.len() - 1], to_json(&turn.0));
        let conversation = [earlier, if earlier == "[" { "" } else { "," }, &turn[1..]].concat();
        let json = to_json(&Response::of(&self.outline, &self.settings, self.is_stored, Extent::WithoutLogprobs))
            .into_bytes()
            .into_boxed_slice();
        self.is_stored =
            context.service.responses.insert(budget, context.request.id.clone(), conversation.into(), json.into());
    }
}

impl ReplyWriter for ResponseWriter {
    fn whole(&mut self, choices: Vec<Delta>, output: &mut Output) -> io::Result<()> {
        choices.into_iter().for_each(|delta| drop(self.outline.push(delta)));
        self.store();
        Ok(serde_json::to_writer(output, &Response::of(&self.outline, &self.settings, self.is_stored, Extent::Whole))?)
    }

    fn keeps_deltas(&self) -> bool {
        true
    }

    fn opening(&mut self, served: Arc<WeightVersion>, output: &mut Output) -> io::Result<()> {
        self.outline.context.version = served;
        let mut events = Events(&mut self.sent_events, output);
        ["created", "in_progress"].into_iter().try_for_each(|name| {
            events.send_response(name, Response::of(&self.outline, &self.settings, self.is_stored, Extent::Empty))
        })
    }

    fn is_large(&self, delta: &Delta) -> bool {
        delta.finish.is_some() || self.outline.is_large(delta)
    }

    fn events(&mut self, delta: Delta, output: &mut Output) -> io::Result<()> {
        let (is_over, changes) = (delta.finish.is_some(), self.outline.push(delta));
        if is_over {
            self.store();
        }
        let mut events = Events(&mut self.sent_events, output);
        changes.into_iter().try_for_each(|(index, change)| events.send_change(&self.outline, index, change))?;
        let response = is_over.then(|| Response::of(&self.outline, &self.settings, self.is_stored, Extent::Whole));
        response.map_or(Ok(()), |response| events.send_response(response.status, response))
    }

    fn failure(&mut self, error: &ApiError, output: &mut Output) -> io::Result<()> {
        let code = match error.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_exceeded",
            status if status.is_client_error() => "invalid_prompt",
            _ => "server_error",
        };
        let mut response = Response::of(&self.outline, &self.settings, false, Extent::Empty);
        (response.status, response.error) = ("failed", json!({"code": code, "message": error.message}));
        // OpenAI's SDK raises only for an event that has an `error` of its own.
        let fields = serde_json::to_value(error.body())?;
        Events(&mut self.sent_events, output).send("failed", fields, Some(Subject::Response(Box::new(response))))
    }
}
