//! A model's chat conventions: its template, its tool call format and its reasoning markers.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde_json::{Value, json};

use super::template::ChatTemplate;
use super::template_input::{ChatError, TemplateInput};
use super::tool_calls::ToolStyle;
use crate::text::{PromptText, ThinkingBudget, ThinkingMarkers, Tokenizer};

const STANDARD_ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

pub struct ChatModel {
    pub template: Option<ChatTemplate>,
    pub tool_style: ToolStyle,
    pub thinking_markers: Option<ThinkingMarkers>,
    /// True if the template accepts a system message, which some refuse.
    takes_system: bool,
}

impl ChatModel {
    pub fn new(template: Option<ChatTemplate>, tokenizer: &Tokenizer) -> Self {
        let messages = ["system", "user"].map(|role| json!({"role": role, "content": "."})).into();
        let with_system = TemplateInput { messages, ..TemplateInput::default() };
        Self {
            tool_style: ToolStyle::new(template.as_ref(), tokenizer),
            thinking_markers: ThinkingMarkers::find(tokenizer, template.as_ref().map_or("", ChatTemplate::source)),
            takes_system: template.as_ref().is_some_and(|template| template.render(with_system).is_ok()),
            template,
        }
    }

    /// Returns the tokens that mark calls and reasoning, which a grammar's plain text must never match.
    pub fn marker_ids(&self) -> Vec<u32> {
        let of_thinking = self.thinking_markers.map(ThinkingMarkers::ids).unwrap_or_default();
        [self.tool_style.marker_ids(), of_thinking].concat()
    }

    /// Returns `None` for a model that doesn't reason.
    pub fn thinking_budget(&self, max_tokens: usize, tokenizer: &Tokenizer) -> Option<ThinkingBudget> {
        let markers = self.thinking_markers?;
        let closing = Some(markers.closing_ids(tokenizer)).filter(|ids| !ids.is_empty())?;
        Some(ThinkingBudget::new(max_tokens, markers, closing.into(), Arc::clone(tokenizer.bytes())))
    }

    /// Renders a prompt that lists `tools`. A control token typed into a message stays plain text, unless
    /// `allows_control_tokens` is true.
    pub fn render(
        &self,
        mut input: TemplateInput,
        tools: &[Value],
        allows_control_tokens: bool,
    ) -> Result<PromptText, ChatError> {
        let template = self.template.as_ref().ok_or(ChatError::NoTemplate)?;
        self.tool_style.prepare(&mut input, tools, self.takes_system);
        check_custom_roles(template, &input)?;
        if allows_control_tokens {
            return template.render(input).map(PromptText::from);
        }
        let TemplateInput { messages, variables, add_generation_prompt, continue_final_message, time } = input;
        template.controls().guard(messages, variables, |messages, variables| {
            template.render(TemplateInput { messages, variables, add_generation_prompt, continue_final_message, time })
        })
    }
}

/// Fails if the template drops a message with a custom role. Many templates skip roles that they don't know, and the
/// model would then silently miss part of the conversation. The check renders the chat once with a numbered marker as
/// the content of each such message, and looks for every marker in the result.
fn check_custom_roles(template: &ChatTemplate, input: &TemplateInput) -> Result<(), ChatError> {
    // No filter of a template changes these characters.
    const MARKER: &str = "~%~";
    let role_of = |index: usize| input.messages[index]["role"].as_str().unwrap_or_default();
    let mut unseen: BTreeSet<usize> =
        (0..input.messages.len()).filter(|&index| !STANDARD_ROLES.contains(&role_of(index))).collect();
    if unseen.is_empty() {
        return Ok(());
    }
    let mut marked = input.clone();
    for &index in &unseen {
        marked.messages[index]["content"] = format!("{MARKER}{index}{MARKER}").into();
    }
    let rendered = template.render(marked)?;
    for index in rendered.split(MARKER).filter_map(|between| between.parse().ok()) {
        unseen.remove(&index);
    }
    match unseen.first() {
        Some(&index) => Err(ChatError::RoleDropped(role_of(index).to_owned())),
        None => Ok(()),
    }
}
