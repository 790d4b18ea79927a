//! From a conversation to the text of its prompt, through the model's chat template.

use serde_json::{Map, Value};

use super::messages::{self, Messages};
use super::tool_choice::ToolFields;
use crate::server::wire::error::ApiError;
use crate::server::wire::reading::{Lazy, Result, request_type};
use crate::server::wire::service::Service;
use crate::text::{Chat, PromptText};

/// The values that a template is given are limited, because rendering makes several copies of each.
const MAX_TEMPLATE_VALUES: usize = 250_000;

request_type! {
    pub struct TemplateFields<'a> {
        add_generation_prompt: Option<bool>,
        /// If true, the model continues the last message instead of starting a new one.
        continue_final_message: Option<bool>,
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
    pub fn render(&self, service: &Service, messages: &Lazy<'a, Messages<'a>>, tools: &[Value]) -> Result<PromptText> {
        let variables_field = self.chat_template_kwargs.as_ref().map(|variables| &variables.field);
        for field in [Some(&messages.field), variables_field, self.tools.list_field()].into_iter().flatten() {
            let values = count_values(field.value);
            if values > MAX_TEMPLATE_VALUES {
                return Err(
                    field.invalid(format!("must have at most {MAX_TEMPLATE_VALUES} JSON values in all; got {values}"))
                );
            }
        }
        let continue_final_message = self.continues_message();
        let mut chat = Chat {
            messages: messages.get()?.0.iter().map(messages::for_template).collect::<Result<_>>()?,
            add_generation_prompt: self.add_generation_prompt.unwrap_or(!continue_final_message),
            continue_final_message,
            variables: Lazy::get_optional(&self.chat_template_kwargs)?.cloned().unwrap_or_default(),
        };
        if chat.add_generation_prompt && continue_final_message {
            return Err(ApiError::invalid("continue_final_message", "can't be true while `add_generation_prompt` is"));
        }
        let Some(template) = &service.info.template else {
            return Err(messages.field.invalid("can't be used: this model has no chat template; use /v1/completions"));
        };
        service.tool_style.prepare(&mut chat, tools, service.takes_system);
        let text = if service.limits.allow_control_tokens {
            template.render(chat).map(PromptText::from)
        } else {
            service.info.tokenizer.controls().guard(chat, |chat| template.render(chat))
        };
        text.map_err(|cause| messages.field.invalid(format!("were refused by the model's chat template: {cause}")))
    }
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}
