//! A model's chat conventions: its template, its tool call format and its reasoning markers.

use std::sync::Arc;

use serde_json::Value;

use super::abilities;
use super::completeness::Marks;
use super::effort::Efforts;
use super::fitting::{Abilities, Fitter, has_calls};
use super::images::ChatImages;
use super::template::ChatTemplate;
use super::template_input::{ChatError, TemplateInput};
use super::tool_calls::ToolStyle;
use crate::text::{PromptText, ThinkingBudget, ThinkingMarkers, Tokenizer};

pub struct ChatModel {
    pub template: Option<ChatTemplate>,
    /// This is `None` if the template has a format of calls that we can't read.
    pub tool_style: Option<ToolStyle>,
    pub thinking_markers: Option<ThinkingMarkers>,
    pub efforts: Efforts,
    abilities: Abilities,
}

impl ChatModel {
    pub fn new(template: Option<ChatTemplate>, tokenizer: &Tokenizer) -> Self {
        let (abilities, tool_style) = match &template {
            Some(template) => abilities::probe(template, tokenizer),
            None => (Abilities::ALL, ToolStyle::find("", false, None, |text| tokenizer.marker_id(text))),
        };
        Self {
            tool_style,
            thinking_markers: ThinkingMarkers::find(tokenizer, template.as_ref().map_or("", ChatTemplate::source)),
            efforts: template.as_ref().map(Efforts::of).unwrap_or_default(),
            abilities,
            template,
        }
    }

    /// Returns the tokens that mark calls and reasoning, which a grammar's plain text must never match.
    pub fn marker_ids(&self) -> Vec<u32> {
        let of_calls = self.tool_style.as_ref().map(ToolStyle::marker_ids).unwrap_or_default();
        let of_thinking = self.thinking_markers.map(ThinkingMarkers::ids).unwrap_or_default();
        [of_calls, of_thinking].concat()
    }

    /// Returns `None` for a model that doesn't reason.
    pub fn thinking_budget(&self, max_tokens: usize, tokenizer: &Tokenizer) -> Option<ThinkingBudget> {
        let markers = self.thinking_markers?;
        let closing = Some(markers.closing_ids(tokenizer)).filter(|ids| !ids.is_empty())?;
        Some(ThinkingBudget::new(max_tokens, markers, closing.into(), Arc::clone(tokenizer.bytes())))
    }

    /// Renders a prompt that has every message and lists `tools`, or says what the template leaves out. A control token
    /// typed into a message stays plain text, unless `allows_control_tokens` is true.
    ///
    /// The prompt has one `placeholder` for each of `images`. The second result has their indices, in that order.
    pub fn render(
        &self,
        input: TemplateInput,
        tools: &[Value],
        (images, placeholder): (&ChatImages, &str),
        allows_control_tokens: bool,
    ) -> Result<(PromptText, Vec<usize>), ChatError> {
        let template = self.template.as_ref().ok_or(ChatError::NoTemplate)?;
        let has_images = !images.sources.is_empty();
        let spells_placeholder = |message: &Value| message.to_string().contains(placeholder);
        if has_images && allows_control_tokens && input.messages.iter().any(spells_placeholder) {
            return Err(ChatError::TypedPlaceholder(placeholder.to_owned()));
        }
        let fitter = Fitter { abilities: &self.abilities, style: self.tool_style.as_ref() };
        let prepare = |fitting: Fitting, mut chat: TemplateInput, tools: Vec<Value>| {
            if fitting == Fitting::WithTextResults {
                chat.messages = images.out_of_results(chat.messages);
            }
            let mut chat =
                if fitting == Fitting::AsSent { fitter.as_sent(chat, tools) } else { fitter.fitted(chat, tools) };
            let order = images.split(&mut chat.messages);
            (chat, order)
        };
        let check = |fitting: Fitting| {
            let mut marked = input.clone();
            let mut marked_tools = tools.to_vec();
            let marks = Marks::put_into(&mut marked, &mut marked_tools);
            marks.check(&template.render(prepare(fitting, marked, marked_tools).0)?)
        };
        let render = |fitting: Fitting, input: TemplateInput| {
            let (input, order) = prepare(fitting, input, tools.to_vec());
            let prompt = render_guarded(template, input, allows_control_tokens)?;
            let written = if has_images { prompt.written(placeholder).count() } else { 0 };
            let images = images.sources.len();
            if written != images || order.len() != images {
                return Err(ChatError::Placeholders { placeholder: placeholder.to_owned(), written, images });
            }
            Ok((prompt, order))
        };
        let needs_help = (!self.abilities.lists_tools && !tools.is_empty())
            || (self.abilities.calls.is_none() && input.messages.iter().any(has_calls));
        let is_whole_as_sent = !needs_help && check(Fitting::AsSent).is_ok();
        let fitting = if is_whole_as_sent { Fitting::AsSent } else { Fitting::Fitted };
        let checked = if is_whole_as_sent { Ok(()) } else { check(fitting) };
        if !has_images {
            return checked.and_then(|()| render(fitting, input));
        }
        checked.and_then(|()| render(fitting, input.clone())).or_else(|_| {
            check(Fitting::WithTextResults)?;
            render(Fitting::WithTextResults, input.clone())
        })
    }
}

/// How far a chat is rewritten for its template.
#[derive(Clone, Copy, PartialEq)]
enum Fitting {
    AsSent,
    Fitted,
    /// The images are also moved out of tools' results.
    WithTextResults,
}

fn render_guarded(
    template: &ChatTemplate,
    input: TemplateInput,
    allows_control_tokens: bool,
) -> Result<PromptText, ChatError> {
    if allows_control_tokens {
        return template.render(input).map(PromptText::from);
    }
    let TemplateInput { messages, variables, add_generation_prompt, continue_final_message, time } = input;
    template.controls().guard(messages, variables, |messages, variables| {
        template.render(TemplateInput { messages, variables, add_generation_prompt, continue_final_message, time })
    })
}
