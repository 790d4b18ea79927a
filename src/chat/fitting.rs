//! Rewrites a chat that its template can't render whole. No rewrite loses text.

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::REASONING_KEYS;
use super::jinja::python_style_json;
use super::template_input::TemplateInput;
use super::tool_calls::{ToolStyle, short_id};

/// This stands between two texts that are joined.
const GAP: &str = "\n\n";
/// Arguments that aren't a JSON object become this member of one, for a template that takes nothing else.
pub const INVALID_JSON: &str = "INVALID_JSON";

/// The form in which a template takes a call.
#[derive(Clone, Copy)]
pub struct CallForm {
    pub needs_text_arguments: bool,
    pub needs_null_content: bool,
}

/// What a template renders whole. A remark is the text of a message that also has calls.
pub struct Abilities {
    pub lists_tools: bool,
    /// A tool may lack a description and parameters.
    pub takes_bare_tools: bool,
    pub takes_system: bool,
    pub takes_further_systems: bool,
    pub takes_repeated_roles: bool,
    /// This is `None` for a template that leaves calls out.
    pub calls: Option<CallForm>,
    pub takes_null_content: bool,
    pub takes_any_id: bool,
    pub takes_any_arguments: bool,
    pub takes_parallel_calls: bool,
    pub takes_results: bool,
    pub takes_user_after_result: bool,
    /// An assistant's text may be a message of its own before one with calls.
    pub takes_text_before_call: bool,
    pub takes_remark: bool,
    /// A remark stays in the prompt after the assistant has answered.
    pub takes_answered_remark: bool,
    pub takes_reasoned_remark: bool,
}

impl Abilities {
    pub const ALL: Self = Self {
        lists_tools: true,
        takes_bare_tools: true,
        takes_system: true,
        takes_further_systems: true,
        takes_repeated_roles: true,
        calls: Some(CallForm { needs_text_arguments: false, needs_null_content: false }),
        takes_null_content: true,
        takes_any_id: true,
        takes_any_arguments: true,
        takes_parallel_calls: true,
        takes_results: true,
        takes_user_after_result: true,
        takes_text_before_call: true,
        takes_remark: true,
        takes_answered_remark: true,
        takes_reasoned_remark: true,
    };
}

fn text(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub fn has_calls(message: &Value) -> bool {
    message.get("tool_calls").is_some()
}

fn with_tools(mut chat: TemplateInput, tools: Vec<Value>) -> TemplateInput {
    if !tools.is_empty() {
        chat.variables.insert("tools".to_owned(), tools.into());
    }
    chat
}

pub fn calls_mut(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
}

fn take(message: &mut Value, key: &str) -> Option<Value> {
    message.as_object_mut()?.shift_remove(key)
}

/// Appends to a text in place, since thousands of messages may be joined into one.
fn append(target: &mut Value, gap: &str, more: &str) {
    match target {
        Value::String(text) if !text.is_empty() && !more.is_empty() => text.extend([gap, more]),
        Value::String(text) => text.push_str(more),
        _ => *target = more.into(),
    }
}

fn prepend(message: &mut Value, mut first: Value) {
    append(&mut first, GAP, text(message));
    message["content"] = first;
}

/// Adds the text, the reasoning and the calls of `later` to `earlier`.
fn join(earlier: &mut Value, mut later: Value) {
    append(&mut earlier["content"], GAP, text(&later));
    for key in REASONING_KEYS {
        if let Some(reasoning) = later[key].as_str() {
            append(&mut earlier[key], GAP, reasoning);
        }
    }
    if let Some(calls) = take(&mut later, "tool_calls") {
        earlier["tool_calls"] = calls;
    }
}

/// Replaces an id with a hash unless it is nine letters and digits, because Mistral's templates refuse any other.
fn shorten_id(holder: &mut Value, key: &str) {
    let id = holder[key].as_str().unwrap_or_default();
    if id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        holder[key] = short_id(xxh3_64(id.as_bytes())).into();
    }
}

pub struct Fitter<'a> {
    pub abilities: &'a Abilities,
    pub style: Option<&'a ToolStyle>,
}

impl Fitter<'_> {
    /// Returns the chat as transformers would get it.
    pub fn as_sent(&self, mut chat: TemplateInput, tools: Vec<Value>) -> TemplateInput {
        for message in chat.messages.iter_mut().filter(|message| message["content"].is_null()) {
            if !self.abilities.takes_null_content {
                message["content"] = "".into();
            }
        }
        with_tools(chat, tools)
    }

    /// Returns the chat with every rewrite that the template needs.
    pub fn fitted(&self, mut chat: TemplateInput, mut tools: Vec<Value>) -> TemplateInput {
        let abilities = self.abilities;
        let mut messages = std::mem::take(&mut chat.messages);
        if !abilities.lists_tools
            && !tools.is_empty()
            && let Some(style) = self.style
        {
            let instructions = style.instructions(&std::mem::take(&mut tools), !abilities.takes_results);
            match messages.first_mut().filter(|first| first["role"] == "system") {
                Some(first) => append(&mut first["content"], GAP, &instructions),
                None => messages.insert(0, json!({"role": "system", "content": instructions})),
            }
        }
        for function in
            tools.iter_mut().filter_map(|tool| tool["function"].as_object_mut()).filter(|_| !abilities.takes_bare_tools)
        {
            for (key, default) in
                [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))]
            {
                if function.get(key).is_none_or(Value::is_null) {
                    function.insert(key.to_owned(), default);
                }
            }
        }
        if abilities.calls.is_none() {
            messages.iter_mut().for_each(|message| self.write_calls_as_text(message));
        }
        if !abilities.takes_results {
            messages = results_as_user_text(messages);
        }
        messages = self.join_roles(messages);
        if let Some(form) = abilities.calls {
            messages = self.move_remarks(messages);
            if !abilities.takes_parallel_calls {
                messages = one_call_each(messages);
            }
            messages.iter_mut().for_each(|message| self.reshape_calls(message, form));
            if form.needs_null_content {
                return with_tools(TemplateInput { messages, ..chat }, tools);
            }
        }
        self.as_sent(TemplateInput { messages, ..chat }, tools)
    }

    fn write_calls_as_text(&self, message: &mut Value) {
        let Some(calls) = message["tool_calls"].as_array() else { return };
        let functions = Vec::from_iter(calls.iter().map(|call| &call["function"]));
        if let Some(written) = self.style.and_then(|style| style.write_calls(&functions)) {
            take(message, "tool_calls");
            append(&mut message["content"], "\n", &written);
        }
    }

    /// Turns a system message that can't stand where it is into user text, and joins each message that can't follow the
    /// one before it to that one.
    fn join_roles(&self, messages: Vec<Value>) -> Vec<Value> {
        let abilities = self.abilities;
        let mut joined: Vec<Value> = Vec::new();
        let mut was_system = false;
        for mut message in messages {
            let is_leading = joined.last().is_none_or(|last| last["role"] == "system");
            let is_misplaced = message["role"] == "system"
                && !(abilities.takes_system && (is_leading || abilities.takes_further_systems));
            if is_misplaced {
                message["role"] = "user".into();
            }
            let follows_system = std::mem::replace(&mut was_system, is_misplaced);
            let joins = |last: &&mut Value| match (last["role"].as_str(), message["role"].as_str()) {
                (Some("system"), Some("system")) => !abilities.takes_further_systems,
                (Some("user"), Some("user")) => is_misplaced || follows_system || !abilities.takes_repeated_roles,
                (Some("assistant"), Some("assistant")) => !abilities.takes_repeated_roles && !has_calls(last),
                (Some("tool"), Some("user")) => !abilities.takes_user_after_result,
                _ => false,
            };
            match joined.last_mut().filter(joins) {
                Some(last) => join(last, message),
                None => joined.push(message),
            }
        }
        joined
    }

    /// Moves each remark that the template would drop or refuse to the nearest place where it is rendered.
    fn move_remarks(&self, messages: Vec<Value>) -> Vec<Value> {
        let abilities = self.abilities;
        let last_answer = messages.iter().rposition(|message| message["role"] == "assistant" && !has_calls(message));
        let mut moved = Vec::new();
        let mut messages = messages.into_iter().enumerate().peekable();
        while let Some((index, mut message)) = messages.next() {
            let is_answered = last_answer.is_some_and(|answer| index < answer);
            let is_kept = if is_answered { abilities.takes_answered_remark } else { abilities.takes_remark };
            if !has_calls(&message) || text(&message).is_empty() {
                moved.push(message);
                continue;
            }
            if is_kept {
                if !abilities.takes_reasoned_remark {
                    let reasonings = REASONING_KEYS.map(|key| take(&mut message, key));
                    prepend(&mut message, reasonings.into_iter().flatten().next().unwrap_or_default());
                }
            } else if abilities.takes_text_before_call {
                moved.push(
                    json!({"role": "assistant", "content": std::mem::replace(&mut message["content"], "".into())}),
                );
            } else if let Some((_, result)) = messages.peek_mut().filter(|(_, next)| next["role"] == "tool") {
                prepend(result, std::mem::replace(&mut message["content"], "".into()));
            }
            moved.push(message);
        }
        moved
    }

    fn reshape_calls(&self, message: &mut Value, form: CallForm) {
        if !self.abilities.takes_any_id && message["role"] == "tool" {
            shorten_id(message, "tool_call_id");
        }
        if form.needs_null_content && has_calls(message) && text(message).is_empty() {
            message["content"] = Value::Null;
        }
        for call in calls_mut(message) {
            if !self.abilities.takes_any_id {
                shorten_id(call, "id");
            }
            let arguments = &mut call["function"]["arguments"];
            if form.needs_text_arguments && !arguments.is_string() {
                *arguments = python_style_json(arguments).into();
            } else if !form.needs_text_arguments && !arguments.is_object() && !self.abilities.takes_any_arguments {
                *arguments = json!({INVALID_JSON: arguments.take()});
            }
        }
    }
}

/// Turns each run of results into one user message, with each result between tags.
fn results_as_user_text(messages: Vec<Value>) -> Vec<Value> {
    let mut rewritten: Vec<Value> = Vec::new();
    let mut was_result = false;
    for message in messages {
        let is_result = message["role"] == "tool";
        let follows_result = std::mem::replace(&mut was_result, is_result);
        if !is_result {
            rewritten.push(message);
            continue;
        }
        let result = format!("<tool_response>\n{}\n</tool_response>", text(&message));
        match rewritten.last_mut().filter(|_| follows_result) {
            Some(last) => append(&mut last["content"], "\n", &result),
            None => rewritten.push(json!({"role": "user", "content": result})),
        }
    }
    rewritten
}

/// Gives each call a message of its own, followed by its result. Templates that take only one call name a result after
/// the call before it.
fn one_call_each(messages: Vec<Value>) -> Vec<Value> {
    let mut split = Vec::new();
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        let calls = Vec::from_iter(calls_mut(&mut message).map(Value::take));
        if calls.is_empty() {
            split.push(message);
            continue;
        }
        let mut results = indexmap::IndexMap::<String, std::collections::VecDeque<Value>>::new();
        while let Some(result) = messages.next_if(|next| next["role"] == "tool") {
            results.entry(result["tool_call_id"].to_string()).or_default().push_back(result);
        }
        for call in calls {
            let result = results.get_mut(&call["id"].to_string()).and_then(|results| results.pop_front());
            message["tool_calls"] = vec![call].into();
            split.push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            split.extend(result);
        }
        split.extend(results.into_values().flatten());
    }
    split
}
