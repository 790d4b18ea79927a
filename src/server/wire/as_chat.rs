//! Runs a request of another format as the chat that says the same, so that both have the same bits.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::body::to_json;
use super::chat::{ChatFormat, ChatRequest};
use super::error::ApiError;
use super::format::Context;
use super::outline::Outline;
use super::reading::{Declared, Field, Result};
use super::service::Service;
use super::{tokenize, unread};

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    object: &'static str,
    input_tokens: usize,
}

pub struct ChatBody<'a> {
    source: Field<'a>,
    fields: Map<String, Value>,
    /// How the route spells the parts of a chat's fields, for errors.
    names: &'static [(&'static str, &'static str)],
}

impl<'a> ChatBody<'a> {
    /// Takes over all of the fields of `source` but for the route's `own`. `Request` declares the route's fields.
    pub fn new<Request: Declared>(
        source: Field<'a>,
        own: &[&str],
        names: &'static [(&'static str, &'static str)],
    ) -> Result<Self> {
        unread::refuse(&source, |name| Request::declares(name) || ChatRequest::declares(name))?;
        source.hold_copies(source.value, 3)?;
        let shared = source.object()?.iter().filter(|(name, _)| !own.contains(&name.as_str()));
        Ok(Self { fields: shared.map(|(name, value)| (name.clone(), value.clone())).collect(), source, names })
    }

    /// Sets a field to what the route's own field `origin` says. A null changes nothing. The request may also have the
    /// field under a chat's name, but not with another value.
    pub fn set(&mut self, name: &str, value: impl Into<Value>, origin: &str) -> Result<()> {
        let value = value.into();
        if value.is_null() {
            return Ok(());
        }
        let given = self.fields.get(name).filter(|given| !given.is_null());
        let is_same = |given: &Value| *given == value || (given.is_number() && given.as_f64() == value.as_f64());
        if given.is_some_and(|given| !is_same(given)) {
            return Err(ApiError::invalid(name, format!("can't be used beside `{origin}`, which says otherwise")));
        }
        self.fields.insert(name.to_owned(), value);
        Ok(())
    }

    pub fn set_schema(&mut self, schema: &Value, origin: &str) -> Result<()> {
        self.set("response_format", json!({"type": "json_schema", "json_schema": {"schema": schema}}), origin)
    }

    /// The request's own `chat_template_kwargs` come first.
    pub fn set_variable(&mut self, name: &str, value: bool) {
        let variables = self.fields.entry("chat_template_kwargs").or_insert(Value::Null);
        if (variables.is_null() || variables.is_object()) && variables[name].is_null() {
            variables[name] = value.into();
        }
    }

    pub fn accept(self, id_prefix: &'static str, service: Arc<Service>) -> Result<Outline> {
        let (parsing, body) = (self.source.parsing, Value::from(self.fields));
        let parsed = Field::body(&body, parsing).read().and_then(|body| ChatFormat::parse_as(id_prefix, parsing, body));
        // A field that was sent under chat's own name keeps it.
        let names = Vec::from_iter(self.names.iter().copied().filter(|(name, _)| self.source.get(name).is_none()));
        let parsed = parsed.map_err(|error| error.renamed(&names))?;
        if parsed.request.choices() > 1 {
            return Err(ApiError::invalid("n", "must be 1 on this route"));
        }
        Ok(Outline::new(Context::new(service, &parsed, parsing.time), parsed.format.view))
    }

    pub fn count_tokens(self, object: &'static str) -> Result<String> {
        self.source.refuse_members(["truncate_prompt_tokens"])?;
        let body = Value::from(self.fields);
        let body = Field::body(&body, self.source.parsing);
        let tokens = body.clone().read().and_then(|request| tokenize::encode(&body, &request));
        Ok(to_json(&TokenCount { object, input_tokens: tokens.map_err(|error| error.renamed(self.names))?.len() }))
    }
}

/// A conversation in chat's form, built from parts that other formats send one by one.
#[derive(Default)]
pub struct Conversation(pub Vec<Value>);

impl Conversation {
    pub fn say(&mut self, role: &str, text: &str) {
        self.0.push(json!({"role": role, "content": text}));
    }

    /// Returns the assistant's message that the conversation ends in, which it begins if there is none.
    fn turn(&mut self) -> &mut Value {
        if self.0.last().is_none_or(|last| last["role"] != "assistant") {
            self.say("assistant", "");
        }
        self.0.last_mut().expect("there is the assistant's")
    }

    fn add_text(&mut self, key: &str, text: &str) {
        match &mut self.turn()[key] {
            Value::String(earlier) => earlier.push_str(text),
            none => *none = text.into(),
        }
    }

    pub fn answer(&mut self, text: &str) {
        self.add_text("content", text);
    }

    pub fn reason(&mut self, text: &str) {
        if !text.is_empty() {
            self.add_text("reasoning_content", text);
        }
    }

    pub fn call(&mut self, id: &str, name: &str, arguments: Value) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.turn()["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = vec![call].into(),
        }
    }

    pub fn result(&mut self, id: &str, text: &str) {
        self.0.push(json!({"role": "tool", "tool_call_id": id, "content": text}));
    }
}

/// Returns a function in chat's form. Each of `keys` is a key of the tool's, and the name that chat has for it.
pub fn function_tool(tool: &Field, keys: &[(&str, &str)]) -> Value {
    let members = tool.value.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    let known = members.filter_map(|(key, value)| Some((keys.iter().find(|(own, _)| own == key)?.1, value.clone())));
    json!({"type": "function", "function": known.collect::<Value>()})
}
