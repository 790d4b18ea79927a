//! The prompts of a pooling request, which are its `input` or its `messages`.

use std::sync::Arc;

use super::tokenizing::TokenizingFields;
use crate::api::chat::{MessageList, ToolFields, read_messages};
use crate::api::conversation::{TemplateFields, render};
use crate::api::error::ApiError;
use crate::api::options::{Prompts, TextOrIds};
use crate::api::reading::{Declared, Field, Lazy, Result, TokenIds, request_type};
use crate::api::unread;
use crate::chat::Ending;
use crate::engine::Prompt;
use crate::text::PromptText;

request_type! {
    pub struct InputFields<'a> {
        /// A text, a list of token ids, or a list of either.
        input: Option<Lazy<'a, Prompts<'a>>>,
        /// A chat. It gets no generation prompt unless `add_generation_prompt` is true.
        messages: Option<MessageList<'a>>,
    }
    includes { tokenizing: TokenizingFields, template: Lazy<'a, TemplateFields<'a>>, tools: Lazy<'a, ToolFields<'a>> }
}

impl<'a> InputFields<'a> {
    pub fn prompts(&self, body: &Field) -> Result<Vec<Prompt>> {
        match (&self.input, &self.messages) {
            (Some(input), Some(_)) => Err(input.field.invalid("can't be used beside `messages`")),
            (Some(input), None) => self.input_prompts(body, input.get()?),
            (None, Some(messages)) => Ok(vec![self.chat_prompt(body, messages)?]),
            (None, None) => Err(body.missing("input").with_advice("A chat goes in `messages` instead.")),
        }
    }

    fn input_prompts(&self, body: &Field, input: Prompts<'a>) -> Result<Vec<Prompt>> {
        let is_for_chats = |name: &str| TemplateFields::declares(name) || ToolFields::declares(name);
        // Clients send `add_generation_prompt` with its default, which is false on these routes.
        unread::refuse(body, |name| name == "add_generation_prompt" || !is_for_chats(name))?;
        let encoder = self.tokenizing.encoder(body.parsing, true)?;
        let mut prompts = Vec::new();
        for item in input.into_list() {
            let field = item.field.path();
            prompts.push(match item.get()? {
                TextOrIds::Text(text) => encoder.text(field, &PromptText::from(text.to_owned()))?,
                TextOrIds::Ids(TokenIds(ids)) => encoder.ids(field, &ids)?,
            });
        }
        Ok(prompts)
    }

    fn chat_prompt(&self, body: &Field, messages: &MessageList) -> Result<Prompt> {
        let field = messages.field.path();
        if body.service.info.chat.template.is_none() {
            return Err(ApiError::invalid(field, "can't be used: this model has no chat template; use `input`"));
        }
        let tools = self.tools.get()?.read_tools()?;
        if tools.must_call() {
            return Err(ApiError::invalid("tool_choice", "can't demand a call, because nothing is generated"));
        }
        let mut chat = self.template.get()?.conversation(read_messages(messages)?, Arc::new(tools), None)?;
        if chat.ending == Ending::GenerationPrompt && body.get("add_generation_prompt").is_none() {
            chat.ending = Ending::Closed;
        }
        let chat = render(body.parsing, field, chat)?;
        self.tokenizing.encoder(body.parsing, false)?.chat(field, &chat)
    }
}
