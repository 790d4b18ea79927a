//! Renders a conversation into prompt text with the model's chat template.

use std::sync::Arc;

use serde_json::{Map, Value};

use crate::api::error::ApiError;
use crate::api::images::{image_input, place_images, process_images};
use crate::api::options::check_agrees;
use crate::api::parsing::Parsing;
use crate::api::reading::{Field, Lazy, Result, Text, request_type};
use crate::budget::Purpose;
use crate::chat::{Conversation, Ending, Messages, Tools};
use crate::engine::Prompt;
use crate::images::Image;
use crate::text::{ControlTokens, PromptText};

/// The number of JSON values passed to a template is limited, because rendering makes several copies of each.
const MAX_TEMPLATE_VALUES: usize = 250_000;
/// Converting a message into the template's form adds about this many values. They don't count toward the limit.
const ADDED_VALUES: usize = 8;
const RENDERING_BYTES: usize = 256 << 10;

pub type Effort<'a> = Text<'a, 32>;

request_type! {
    pub struct TemplateFields<'a> {
        add_generation_prompt: Option<bool>,
        /// If true, the model continues the last message instead of starting a new one.
        continue_final_message: Option<bool>,
        /// Passed to the chat template as `reasoning_effort`, or as the nearest effort that the template knows. It also sets `enable_thinking`, which is false for
        /// `none`.
        reasoning_effort: Option<Effort<'a>>,
        /// Further variables for the chat template.
        chat_template_kwargs: Option<Lazy<'a, &'a Map<String, Value>>>,
    }
    refuses ["chat_template", "documents"]
}

impl<'a> TemplateFields<'a> {
    /// Sets the reasoning effort from the route-specific field `origin`. Fails if `reasoning_effort` differs.
    pub fn set_effort(&mut self, effort: Effort<'a>, origin: &str) -> Result<()> {
        let wanted = effort.0;
        check_agrees("reasoning_effort", self.reasoning_effort.replace(effort).map(|given| given.0), origin, wanted)
    }

    /// Makes the model continue the last message, as the route-specific field `origin` asks.
    pub fn continue_last_message(&mut self, origin: &str) -> Result<()> {
        check_agrees("continue_final_message", self.continue_final_message.replace(true), origin, true)
    }

    pub fn ending(&self) -> Result<Ending> {
        match (self.add_generation_prompt, self.continue_final_message == Some(true)) {
            (Some(true), true) => {
                Err(ApiError::invalid("continue_final_message", "can't be true while `add_generation_prompt` is"))
            }
            (_, true) => Ok(Ending::Continued),
            (Some(false), false) => Ok(Ending::Closed),
            (_, false) => Ok(Ending::GenerationPrompt),
        }
    }

    /// Builds the conversation to render. `enables_thinking` comes from a route-specific field, and the request's
    /// `chat_template_kwargs` override it.
    pub fn conversation(
        &self,
        messages: Messages,
        tools: Arc<Tools>,
        enables_thinking: Option<bool>,
    ) -> Result<Conversation> {
        let mut variables = Map::new();
        if let Some(given) = &self.chat_template_kwargs {
            check_size(&given.field)?;
            given.field.hold_copies(given.field.value, 1)?;
            variables.clone_from(given.get()?);
        }
        if let Some(enables_thinking) = enables_thinking {
            let variable = variables.entry("enable_thinking").or_insert(Value::Null);
            if variable.is_null() {
                *variable = enables_thinking.into();
            }
        }
        let effort = self.reasoning_effort.as_ref().map(|effort| effort.0.to_owned());
        if let Some(effort) = &effort {
            variables.entry("enable_thinking").or_insert((effort != "none").into());
        }
        Ok(Conversation { messages, tools, ending: self.ending()?, effort, variables })
    }
}

pub struct RenderedChat {
    /// The text has one placeholder for each span of each image.
    pub text: PromptText,
    images: Vec<Arc<Image>>,
}

impl RenderedChat {
    /// Tokenizes the text as [`Parsing::encode`] does, and gives the images their positions.
    pub fn encode(&self, parsing: &Parsing, field: &str, add_special_tokens: bool, limit: usize) -> Result<Prompt> {
        let tokens = parsing.encode(field, &self.text, add_special_tokens, limit)?;
        place_images(parsing, field, tokens, &self.images)
    }
}

/// Renders a conversation, and decodes its images. Errors name `field`, the request field that held the messages.
pub fn render(parsing: &Parsing, field: &str, mut conversation: Conversation) -> Result<RenderedChat> {
    let service = parsing.service;
    let mut parts = conversation.messages.0.iter().flat_map(|message| &message.content);
    let has_images = parts.any(|part| part.as_text().is_none());
    let for_images = has_images.then(|| image_input(service, field)).transpose()?;
    let chat = for_images.and_then(|input| input.chat.as_ref()).unwrap_or(&service.info.chat);
    let Some(template) = &chat.template else {
        return Err(ApiError::invalid(field, "can't be used: this model has no chat template; use /v1/completions"));
    };
    if conversation.messages.0.is_empty() {
        return Err(ApiError::invalid(field, "must have at least 1 item; got 0"));
    }
    if let Some(effort) =
        conversation.effort.take().filter(|_| !conversation.variables.contains_key("reasoning_effort"))
    {
        let known = chat.efforts.nearest(&effort);
        let known = known
            .map_err(|known| ApiError::invalid("reasoning_effort", format!("must be one of {known} for this model")))?;
        conversation.variables.insert("reasoning_effort".to_owned(), known.into());
    }
    let tools = Arc::clone(&conversation.tools);
    let (input, images) = conversation.into_template_input(parsing.time);
    let message_values: usize = input.messages.iter().map(count_values).sum();
    check_values(field, message_values.saturating_sub(ADDED_VALUES * input.messages.len()))?;
    check_values("tools", tools.listed().iter().map(count_values).sum())?;

    let values = input.messages.iter().chain(input.variables.values()).chain(tools.listed());
    let bytes: usize = values.map(|value| rendering_bytes(value, 0, template.controls())).sum();
    parsing.hold(bytes)?;
    let _rendering = parsing.budget.charge(Purpose::Work, RENDERING_BYTES)?;
    let placeholder = for_images.map_or("", |input| &input.processor.template_placeholder.text);
    let (text, order) = chat
        .render(input, tools.listed(), (&images, placeholder), service.limits.allow_control_tokens)
        .map_err(|cause| ApiError::invalid(field, format!("were refused by the model's chat template: {cause}")))?;
    if !has_images {
        return Ok(RenderedChat { text, images: Vec::new() });
    }
    let sources = Vec::from_iter(order.into_iter().map(|index| Arc::clone(&images.sources[index])));
    let images = process_images(parsing, field, &sources)?;
    Ok(RenderedChat { text: text.replacing(placeholder, images.iter().map(|image| image.plan.text.as_str())), images })
}

/// Refuses a field that has more values than a template may be given.
pub fn check_size(field: &Field) -> Result<()> {
    check_values(field.path(), count_values(field.value))
}

fn check_values(field: &str, values: usize) -> Result<()> {
    if values > MAX_TEMPLATE_VALUES {
        let problem = format!("must have at most {MAX_TEMPLATE_VALUES} JSON values in all; got {values}");
        return Err(ApiError::invalid(field, problem));
    }
    Ok(())
}

/// Estimates the memory needed to render a value that is nested `depth` deep. The value is copied into the chat, into
/// the chat that is fitted to the template, into one with marks, and into the template's own values. Its text, escaped and indented, is
/// copied into the template's strings and into both rendered results.
fn rendering_bytes(value: &Value, depth: usize, controls: &ControlTokens) -> usize {
    const COPIES_OF_TEXT: usize = 14;
    const VALUE_BYTES: usize = 1024;
    const INDENT_BYTES: usize = 8;
    let of_text = |text: &str| {
        let escaped = text.bytes().filter(|&byte| byte < b' ' || byte == b'"' || byte == b'\\').count();
        COPIES_OF_TEXT * (text.len() + 5 * escaped + controls.mark_bytes(text))
    };
    let inner = |value| rendering_bytes(value, depth + 1, controls);
    let content_bytes: usize = match value {
        Value::String(text) => of_text(text),
        Value::Array(items) => items.iter().map(inner).sum(),
        Value::Object(fields) => fields.iter().map(|(name, value)| of_text(name) + inner(value)).sum(),
        _ => 0,
    };
    VALUE_BYTES + COPIES_OF_TEXT * INDENT_BYTES * depth + content_bytes
}

fn count_values(value: &Value) -> usize {
    1 + match value {
        Value::Array(items) => items.iter().map(count_values).sum(),
        Value::Object(fields) => fields.values().map(count_values).sum(),
        _ => 0,
    }
}
