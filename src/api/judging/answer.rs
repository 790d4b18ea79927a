//! Finds the text that a chat template writes around the assistant's answer.

use std::sync::Arc;

use super::candidates::CandidateContext;
use crate::api::conversation::render;
use crate::api::error::ApiError;
use crate::api::parsing::Parsing;
use crate::api::reading::Result;
use crate::chat::{Conversation, Ending, Message, Messages, Role};
use crate::engine::ModelInfo;
use crate::text::{Next, Thinking};

/// No template treats this word specially, or writes it by itself.
const SAMPLE_ANSWER: &str = "Zq7xV";

/// What stands between the generation prompt and an answer, and what ends the answer.
pub struct AnswerFrame {
    /// An example is the header of gpt-oss's final channel.
    opening: String,
    /// The template's tokens after an answer, up to and including the end-of-turn token.
    pub closing: Vec<u32>,
}

impl AnswerFrame {
    /// Renders a sample chat with and without an answer, with the effort and the variables of `like`.
    pub fn new(parsing: &Parsing, like: &Conversation) -> Self {
        let render_sample = |answer: Option<&str>| {
            let question = Message::new(Role::User, "?".to_owned());
            let answer = answer.map(|text| Message::new(Role::Assistant, text.to_owned()));
            let conversation = Conversation {
                ending: if answer.is_some() { Ending::Closed } else { Ending::GenerationPrompt },
                messages: Messages([question].into_iter().chain(answer).collect()),
                tools: Arc::default(),
                effort: like.effort.clone(),
                variables: like.variables.clone(),
            };
            // If the template refuses the sample, an answer follows the generation prompt and ends with the end token.
            render(parsing, "messages", conversation).map(|chat| chat.text.text).unwrap_or_default()
        };
        let unanswered = render_sample(None);
        let answered = render_sample(Some(SAMPLE_ANSWER));
        let (before, after) = answered.rsplit_once(SAMPLE_ANSWER).unwrap_or_default();
        let opening = before.strip_prefix(&unanswered).filter(|_| !unanswered.is_empty());
        Self { opening: opening.unwrap_or_default().to_owned(), closing: end_of_turn(&parsing.service.info, after) }
    }

    /// Renders and tokenizes a conversation up to the place of the answer, with any reasoning closed. A text that is
    /// far over `limit` tokens is refused without being tokenized.
    pub fn context(
        &self,
        parsing: &Parsing,
        field: &str,
        mut chat: Conversation,
        limit: usize,
    ) -> Result<CandidateContext> {
        let info = &parsing.service.info;
        let starts_answer = chat.ending == Ending::GenerationPrompt;
        if let Some(last) = chat.messages.0.last_mut().filter(|_| !starts_answer) {
            // Many templates trim a message, but the white space at its end isn't trailing once a candidate follows.
            last.push_text(SAMPLE_ANSWER);
        }
        let mut chat = render(parsing, field, chat)?;
        if starts_answer {
            chat.text.push_str(&self.opening);
        } else if !chat.text.remove_suffix(SAMPLE_ANSWER) {
            return Err(ApiError::invalid(field, "can't be continued, because the template rewrites the last one"));
        }
        let mut prompt = chat.encode(parsing, field, false, limit)?;
        if let Some(closing) = reasoning_closer(info, &chat.text.text, prompt.tokens(), starts_answer)? {
            chat.text.push_str(&closing);
            prompt = chat.encode(parsing, field, false, limit)?;
        }
        Ok(CandidateContext { prompt, text: Some(chat.text), is_chat: true })
    }
}

/// Returns the text that puts a prompt past the model's reasoning, unless the answer can already follow.
fn reasoning_closer(info: &ModelInfo, text: &str, tokens: &[u32], starts_answer: bool) -> Result<Option<String>> {
    let Some(markers) = info.chat.thinking_markers else { return Ok(None) };
    let spell = |ids: &[u32]| info.tokenizer.decode(ids).map_err(ApiError::internal);
    let close = spell(&markers.closing_ids(&info.tokenizer))?;
    // A template that handles reasoning and has no switch for it belongs to a model that always reasons.
    let source = info.chat.template.as_ref().map_or("", |template| template.source());
    let has_switch = source.contains("thinking") || source.contains("reasoning_effort");
    let always_reasons = source.contains(&close) && !has_switch;
    Ok(match Thinking::after(tokens, Some(markers), starts_answer, info.tokenizer.bytes()).next() {
        // A template that puts a line break after the opening marker puts line breaks around the closing one.
        Next::Reasoning if text.ends_with('\n') => Some(format!("\n{close}\n\n")),
        Next::Reasoning => Some(close),
        Next::AnswerOr(open) if always_reasons => Some(format!("{}\n\n{close}\n\n", spell(&[open])?)),
        _ => None,
    })
}

/// Returns the tokens of `after`, the template's text after an answer, up to the one that ends the turn. If it has no
/// such token, the model's own end token stands in.
fn end_of_turn(info: &ModelInfo, after: &str) -> Vec<u32> {
    let tokenizer = &info.tokenizer;
    let end_ids = &info.defaults.end_ids;
    // The answer comes first, because some tokenizers put a space before the start of a text.
    let encode = |text: &str| tokenizer.encode(text, false).unwrap_or_default();
    let joined = encode(&format!("{SAMPLE_ANSWER}{after}"));
    let tokens = joined.strip_prefix(&encode(SAMPLE_ANSWER)[..]).unwrap_or_default();
    match tokens.iter().position(|&id| end_ids.contains(&id) || tokenizer.bytes().is_special(id)) {
        Some(end) => tokens[..=end].to_vec(),
        None => tokenizer.end_id().or(end_ids.first().copied()).map_or_else(Vec::new, |id| vec![id]),
    }
}
