//! Puts tools, earlier calls and their results into the form that the model's template takes.

use serde_json::{Value, json};
use xxhash_rust::xxh3::xxh3_64;

use super::call::short_id;
use super::families::DIALECTS;
use super::format::{CallFormat, TAG_CLOSE, TAG_OPEN, ToolStyle};
use crate::chat::jinja::python_style_json;
use crate::chat::template_input::TemplateInput;

fn instructions(tools: &[Value]) -> String {
    let listed: Vec<_> = tools.iter().map(|tool| python_style_json(&tool["function"])).collect();
    format!(
        "You can call these functions:\n<tools>\n{}\n</tools>\nTo call one, write its name and arguments as JSON in \
         this form:\n{TAG_OPEN}\n{{\"name\": \"function_name\", \"arguments\": {{\"argument_name\": \"value\"}}}}\n\
         {TAG_CLOSE}\nIts result will come back between <tool_response> and </tool_response>.",
        listed.join("\n")
    )
}

/// Appends to a message's content in place, since thousands of results may go into one message.
fn append(message: &mut Value, gap: &str, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.extend([if content.is_empty() { "" } else { gap }, text]);
    }
}

fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Replaces an id with a hash unless it is nine letters and digits, because Mistral's templates refuse any other.
fn shorten_id(holder: &mut Value, key: &str) {
    let id = holder[key].as_str().unwrap_or_default();
    if id.len() != 9 || !id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        holder[key] = short_id(xxh3_64(id.as_bytes())).into();
    }
}

impl ToolStyle {
    /// Rewrites `chat` for the model's template. The arguments of its calls must already be parsed. `takes_system` is
    /// false for a template without a system role.
    pub fn prepare(&self, chat: &mut TemplateInput, tools: &[Value], takes_system: bool) {
        if tools.is_empty() && chat.messages.iter().all(|message| message.get("tool_calls").is_none()) {
            return;
        }
        let mut messages: Vec<Value> = Vec::new();
        let mut follows_result = false;
        for mut message in std::mem::take(&mut chat.messages) {
            let is_result = message["role"] == "tool";
            let follows_result = std::mem::replace(&mut follows_result, is_result);
            if let Some(Value::Array(calls)) =
                message.as_object_mut().and_then(|fields| fields.shift_remove("tool_calls"))
            {
                self.push_calls(message, calls, &mut messages);
            } else if is_result && !self.lists_tools {
                let result = format!("<tool_response>\n{}\n</tool_response>", content(&message));
                match messages.last_mut().filter(|_| follows_result) {
                    Some(last) => append(last, "\n", &result),
                    None => messages.push(json!({"role": "user", "content": result})),
                }
            } else {
                if is_result && self.needs_short_ids() {
                    shorten_id(&mut message, "tool_call_id");
                }
                messages.push(message);
            }
        }
        if !tools.is_empty() {
            match &mut messages[0] {
                _ if self.lists_tools => drop(chat.variables.insert("tools".to_owned(), tools.into())),
                first if first["role"] == "system" => append(first, "\n\n", &instructions(tools)),
                _ if takes_system => messages.insert(0, json!({"role": "system", "content": instructions(tools)})),
                first => first["content"] = format!("{}\n\n{}", instructions(tools), content(first)).into(),
            }
        }
        chat.messages = messages;
    }

    fn needs_short_ids(&self) -> bool {
        matches!(self.format, CallFormat::Listed | CallFormat::Named { .. })
    }

    fn push_calls(&self, mut message: Value, mut calls: Vec<Value>, messages: &mut Vec<Value>) {
        if let (CallFormat::Family(index), false) = (self.format, self.writes_calls)
            && let Some(write) = DIALECTS[index].write
        {
            append(&mut message, "\n", &write(&calls));
            return messages.push(message);
        }
        if !self.writes_calls {
            for call in calls {
                let written = format!("{TAG_OPEN}\n{}\n{TAG_CLOSE}", python_style_json(&call["function"]));
                append(&mut message, "\n", &written);
            }
            return messages.push(message);
        }
        if self.needs_short_ids() {
            for call in &mut calls {
                shorten_id(call, "id");
            }
        }
        // Llama's template allows only one call per message, and drops the content of such a message.
        if self.format == CallFormat::Bare {
            return messages.extend(
                calls.into_iter().map(|call| json!({"role": "assistant", "content": "", "tool_calls": [call]})),
            );
        }
        message["tool_calls"] = calls.into();
        messages.push(message);
    }
}
