//! From a conversation to the text of its prompt, through the model's chat template.

use serde_json::{Map, Value};

use super::messages::{self, Messages};
use super::tool_choice::ToolFields;
use crate::server::budget::Purpose;
use crate::server::wire::error::ApiError;
use crate::server::wire::reading::{Field, Lazy, Result, Text, request_type};
use crate::text::{Chat, ControlTokens, PromptText};

/// The values that a template is given are limited, because rendering makes several copies of each.
const MAX_TEMPLATE_VALUES: usize = 250_000;
/// Putting a message into the template's form adds about this many values, which aren't held against the client.
const ADDED_VALUES: usize = 8;
const RENDERING_BYTES: usize = 256 << 10;

pub type Effort<'a> = Text<'a, 32>;

request_type! {
    pub struct TemplateFields<'a> {
        add_generation_prompt: Option<bool>,
        /// If true, the model continues the last message instead of starting a new one.
        continue_final_message: Option<bool>,
        /// The template gets it under this name. It also gets `enable_thinking`, which is false for `none`.
        reasoning_effort: Option<Effort<'a>>,
        /// Further variables for the chat template.
        chat_template_kwargs: Option<Lazy<'a, &'a Map<String, Value>>>,
    }
    includes { pub tools: ToolFields<'a> }
    refuses ["chat_template", "documents"]
}

impl<'a> TemplateFields<'a> {
    pub fn continues_message(&self) -> bool {
        self.continue_final_message == Some(true)
    }

    /// Renders the conversation as a prompt that lists `tools`.
    pub fn render(&self, messages: &Lazy<'a, Messages<'a>>, tools: &[Value]) -> Result<PromptText> {
        let Field { service, parsing, .. } = messages.field;
        let variables_field = self.chat_template_kwargs.as_ref().map(|variables| &variables.field);
        for field in [Some(&messages.field), variables_field, self.tools.list_field()].into_iter().flatten() {
            check_values(field, count_values(field.value))?;
        }
        variables_field.into_iter().try_for_each(|field| field.hold_copies(field.value, 1))?;
        let continue_final_message = self.continues_message();
        let mut chat = Chat {
            messages: messages.get()?.0.iter().map(messages::for_template).collect::<Result<_>>()?,
            add_generation_prompt: self.add_generation_prompt.unwrap_or(!continue_final_message),
            continue_final_message,
            variables: Lazy::get_optional(&self.chat_template_kwargs)?.cloned().unwrap_or_default(),
            time: Some(parsing.time),
        };
        if let Some(Text(effort)) = self.reasoning_effort {
            chat.variables.entry("reasoning_effort").or_insert(effort.into());
            chat.variables.entry("enable_thinking").or_insert((effort != "none").into());
        }
        // Earlier calls' arguments have only now been parsed.
        check_values(
            &messages.field,
            chat.messages.iter().map(count_values).sum::<usize>().saturating_sub(ADDED_VALUES * chat.messages.len()),
        )?;
        if chat.add_generation_prompt && continue_final_message {
            return Err(ApiError::invalid("continue_final_message", "can't be true while `add_generation_prompt` is"));
        }
        let Some(template) = &service.info.template else {
            return Err(messages.field.invalid("can't be used: this model has no chat template; use /v1/completions"));
        };
        let controls = template.controls();
        let values = chat.messages.iter().chain(chat.variables.values()).chain(tools);
        parsing.hold(values.map(|value| rendering_bytes(value, 0, controls)).sum())?;
        let _rendering = parsing.budget.charge(Purpose::Work, RENDERING_BYTES)?;
        service.tool_style.prepare(&mut chat, tools, service.takes_system);
        let text = if service.limits.allow_control_tokens {
            template.render(chat).map(PromptText::from)
        } else {
            controls.guard(chat, |chat| template.render(chat))
        };
        text.map_err(|cause| messages.field.invalid(format!("were refused by the model's chat template: {cause}")))
    }
}

fn check_values(field: &Field, values: usize) -> Result<()> {
    let problem = || format!("must have at most {MAX_TEMPLATE_VALUES} JSON values in all; got {values}");
    if values <= MAX_TEMPLATE_VALUES { Ok(()) } else { Err(field.invalid(problem())) }
}

/// Returns the memory that rendering takes for a value at `depth`: its copies in the chat, the marked chat and the
/// template's own values, and its text in the template's strings and the two results, escaped and indented.
fn rendering_bytes(value: &Value, depth: usize, controls: &ControlTokens) -> usize {
    const COPIES_OF_TEXT: usize = 12;
    const VALUE_BYTES: usize = 768;
    const INDENT_BYTES: usize = 8;
    let of_text = |text: &str| {
        let escaped = text.bytes().filter(|&byte| byte < b' ' || byte == b'"' || byte == b'\\').count();
        COPIES_OF_TEXT * (text.len() + 5 * escaped + controls.mark_bytes(text))
    };
    let inner = |value| rendering_bytes(value, depth + 1, controls);
    VALUE_BYTES
        + COPIES_OF_TEXT * INDENT_BYTES * depth
        + match value {
            Value::String(text) => of_text(text),
            Value::Array(items) => items.iter().map(inner).sum(),
            Value::Object(fields) => fields.iter().map(|(name, value)| of_text(name) + inner(value)).sum(),
            _ => 0,
        }
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}
