//! A request's `messages`, and the form in which a chat template takes each.

use serde_json::{Value, json};

use super::tool_choice::ToolType;
use crate::server::wire::options::{Content, MAX_ITEMS};
use crate::server::wire::reading::{Field, Lazy, List, Result, keywords, request_type};

pub type Messages<'a> = List<Lazy<'a, Message<'a>>, 1, MAX_ITEMS>;

request_type! {
    /// Further fields, such as `tool_call_id`, go to the template.
    pub struct Message<'a> {
        role: Role,
        /// The message's text. Only an assistant's message may leave it out.
        content: Option<Content<'a>>,
        tool_calls: Option<List<EarlierCall<'a>, 0, MAX_ITEMS>>,
    }
}

keywords! {
    enum Role { System = "system", Developer = "developer", User = "user", Assistant = "assistant", Tool = "tool" }
}

request_type! {
    struct EarlierCall<'a> {
        id: Option<&'a str>,
        function: CalledFunction<'a>,
    }
    checks { r#type: Option<ToolType> }
}

request_type! {
    struct CalledFunction<'a> {
        name: &'a str,
        /// The call's arguments, as a JSON object or as its text.
        arguments: Option<Field<'a>>,
    }
}

/// Returns a message as templates expect it: `content` is a string, and nothing is null.
pub fn for_template<'a>(lazy: &Lazy<'a, Message<'a>>) -> Result<Value> {
    let Message { role, content, tool_calls } = lazy.get()?;
    let text = match content {
        Some(content) => content.joined("\n").into_owned(),
        None if role == Role::Assistant => String::new(),
        None => return Err(lazy.field.missing("content")),
    };
    lazy.field.hold_copies(lazy.field.value, 3)?;
    let mut message = lazy.field.object()?.clone();
    message.retain(|_, value| !value.is_null());
    if role == Role::Developer {
        message.insert("role".to_owned(), "system".into());
    }
    message.insert("content".to_owned(), text.into());
    message.shift_remove("tool_calls");
    if let Some(List(calls)) = tool_calls.filter(|calls| !calls.0.is_empty()) {
        message.insert("tool_calls".to_owned(), calls.iter().map(EarlierCall::for_template).collect::<Result<_>>()?);
    }
    // Templates read earlier reasoning under one of three names.
    let reasoning = ["reasoning_content", "thinking", "reasoning"].iter().find_map(|name| message.get(*name)).cloned();
    if let Some(reasoning) = reasoning {
        if !message.contains_key("thinking") {
            message.shift_insert(0, "thinking".to_owned(), reasoning.clone());
        }
        message.entry("reasoning").or_insert(reasoning.clone());
        message.insert("reasoning_content".to_owned(), reasoning);
    }
    Ok(message.into())
}

impl EarlierCall<'_> {
    /// Returns the call as templates expect it, with its arguments parsed.
    fn for_template(&self) -> Result<Value> {
        let is_blank = |field: &&Field| field.value.as_str().is_some_and(|text| text.trim().is_empty());
        let arguments = match self.function.arguments.as_ref().filter(|field| !is_blank(field)) {
            None => json!({}),
            // Arguments that aren't JSON stay text, since a client may send back what another model garbled.
            Some(field) => field.inner_json()?.unwrap_or_else(|| field.value.clone()),
        };
        let mut call =
            json!({"id": self.id.unwrap_or_default(), "type": "function", "function": {"name": self.function.name}});
        call["function"]["arguments"] = arguments;
        Ok(call)
    }
}
