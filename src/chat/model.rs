//! A model's chat conventions: its template, its tool call format and its reasoning markers.

use std::sync::Arc;

use serde_json::Value;

use super::abilities;
use super::completeness::Marks;
use super::effort::Efforts;
use super::fitting::{Abilities, Fitter, has_calls};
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
    pub fn render(
        &self,
        input: TemplateInput,
        tools: &[Value],
        allows_control_tokens: bool,
    ) -> Result<PromptText, ChatError> {
        let template = self.template.as_ref().ok_or(ChatError::NoTemplate)?;
        let fitter = Fitter { abilities: &self.abilities, style: self.tool_style.as_ref() };
        let check = |prepare: &dyn Fn(TemplateInput, Vec<Value>) -> TemplateInput| {
            let mut marked = input.clone();
            let mut marked_tools = tools.to_vec();
            let marks = Marks::put_into(&mut marked, &mut marked_tools);
            marks.check(&template.render(prepare(marked, marked_tools))?)
        };
        let needs_help = (!self.abilities.lists_tools && !tools.is_empty())
            || (self.abilities.calls.is_none() && input.messages.iter().any(has_calls));
        let input = if !needs_help && check(&|chat, tools| fitter.as_sent(chat, tools)).is_ok() {
            fitter.as_sent(input, tools.to_vec())
        } else {
            check(&|chat, tools| fitter.fitted(chat, tools))?;
            fitter.fitted(input, tools.to_vec())
        };
        if allows_control_tokens {
            return template.render(input).map(PromptText::from);
        }
        let TemplateInput { messages, variables, add_generation_prompt, continue_final_message, time } = input;
        template.controls().guard(messages, variables, |messages, variables| {
            template.render(TemplateInput { messages, variables, add_generation_prompt, continue_final_message, time })
        })
    }
}
