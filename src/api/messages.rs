//! From a request's `messages` to the tokens of its prompt.

use serde_json::{Map, Value};

use super::error::ApiError;
use super::fields::{Field, Object};
use super::service::Service;
use super::tools::earlier_call;
use crate::text::{Chat, PromptText};

const MAX_MESSAGES: usize = 65_536;
/// Rendering makes several copies of each.
const MAX_TEMPLATE_VALUES: usize = 250_000;

pub fn continues_message(body: &Object) -> Result<bool, ApiError> {
    body.flag("continue_final_message", false)
}

pub fn chat_prompt(
    service: &Service,
    body: &Object,
    tools: &[Value],
    token_limit: usize,
) -> Result<Vec<u32>, ApiError> {
    body.refuse(&["chat_template", "documents"])?;
    for field in ["messages", "chat_template_kwargs", "tools"].into_iter().filter_map(|name| body.get(name)) {
        let values = count_values(field.value);
        if values > MAX_TEMPLATE_VALUES {
            let problem = format!("must have at most {MAX_TEMPLATE_VALUES} JSON values in all; got {values}");
            return Err(ApiError::invalid(field.path(), problem));
        }
    }
    let messages = body.require("messages")?;
    let messages = messages.items(1..=MAX_MESSAGES)?.map(|item| message(&item)).collect::<Result<_, _>>()?;
    let continue_final_message = continues_message(body)?;
    let add_generation_prompt = body.flag("add_generation_prompt", !continue_final_message)?;
    if add_generation_prompt && continue_final_message {
        return Err(ApiError::invalid("continue_final_message", "can't be true while `add_generation_prompt` is"));
    }
    let variables =
        body.read("chat_template_kwargs", Field::object)?.map_or_else(Map::new, |given| given.fields.clone());
    let Some(template) = &service.card.template else {
        return Err(ApiError::invalid(
            "messages",
            "can't be used: this model has no chat template; use /v1/completions",
        ));
    };
    let mut chat = Chat { messages, add_generation_prompt, continue_final_message, variables };
    service.tool_style.prepare(&mut chat, tools, service.takes_system);
    let text = if service.limits.allow_control_tokens {
        template.render(chat).map(PromptText::from)
    } else {
        service.card.tokenizer.controls().guard(chat, |chat| template.render(chat))
    };
    let text = text.map_err(|cause| {
        ApiError::invalid("messages", format!("were refused by the model's chat template: {cause}"))
    })?;
    service.encode("messages", &text, body.flag("add_special_tokens", false)?, token_limit)
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}

/// A message as templates expect it: `content` a string, and no nulls.
fn message(field: &Field) -> Result<Value, ApiError> {
    let given = field.object()?;
    let role = given.require("role")?;
    let role = match role.string()? {
        "developer" => "system",
        known @ ("system" | "user" | "assistant" | "tool") => known,
        _ => return Err(role.must_be("one of system, developer, user, assistant and tool")),
    };
    let content = if role == "assistant" { given.get("content") } else { Some(given.require("content")?) };
    let mut message = given.fields.clone();
    message.retain(|_, value| !value.is_null());
    message.insert("role".to_owned(), role.into());
    message.insert("content".to_owned(), content.as_ref().map(text_of).transpose()?.unwrap_or_default().into());
    message.shift_remove("tool_calls");
    let read_calls = |calls: &Field| calls.items(0..=MAX_MESSAGES)?.map(|call| earlier_call(&call)).collect();
    let calls: Vec<_> = given.read("tool_calls", read_calls)?.unwrap_or_default();
    message.extend((!calls.is_empty()).then(|| ("tool_calls".to_owned(), calls.into())));
    Ok(message.into())
}

fn text_of(content: &Field) -> Result<String, ApiError> {
    let text_part = |part: Field| {
        let part = part.object()?;
        part.refuse_unless("type", |kind| *kind == "text")?;
        Ok(part.require("text")?.string()?.to_owned())
    };
    match content.value {
        Value::String(text) => Ok(text.clone()),
        Value::Array(_) => {
            Ok(content.items(0..=MAX_MESSAGES)?.map(text_part).collect::<Result<Vec<_>, ApiError>>()?.join("\n"))
        }
        _ => Err(content.must_be("a string or a list of text parts")),
    }
}
