//! `POST /v1/likelihoods`: the probability of each of several candidates after one prompt.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::answer::AnswerFrame;
use super::candidates::{
    Candidate, CandidateBatch, CandidateContext, CandidatePlaces, Tokenized, normalized, total_probability,
};
use super::{Judging, JudgingFields, ScoreReader, Scored};
use crate::api::chat::{MessageList, ToolFields, read_messages};
use crate::api::conversation::TemplateFields;
use crate::api::error::ApiError;
use crate::api::options::{Side, TextOrIds, TruncationFields, cuts_an_image};
use crate::api::parsing::MAX_TOKENS;
use crate::api::reading::{Declared, Field, Lazy, List, Result, TokenIds, request_type};
use crate::api::reply_writer::Output;
use crate::api::served::require_generation;
use crate::api::unread;
use crate::api::usage::Usage;
use crate::chat::Ending;
use crate::streamed::StreamedList;
use crate::text::ThinkingMarkers;

pub const PATH: &str = "/v1/likelihoods";
const MAX_CANDIDATES: usize = 1024;

request_type! {
    /// A request to score `candidates` after either a `prompt` or `messages`.
    #[schemars(example = serde_json::json!({"prompt": "The sky is", "candidates": [" blue", " made of cheese"]}))]
    pub struct LikelihoodsRequest<'a> {
        prompt: Option<Lazy<'a, TextOrIds<'a>>>,
        /// A chat. Each candidate is then the assistant's whole answer, and ends with the end-of-turn token.
        messages: Option<MessageList<'a>>,
        /// The texts or lists of token ids to score. No two may be the same.
        candidates: List<Lazy<'a, TextOrIds<'a>>, 1, MAX_CANDIDATES>,
        /// Whether a text `prompt` begins with the tokenizer's own tokens, such as BOS. The default is true.
        add_special_tokens: Option<bool>,
        /// Adds `prompt_token_ids` to the reply.
        return_token_ids: Option<bool>,
    }
    includes {
        shared: JudgingFields<'a>,
        truncation: TruncationFields,
        template: Lazy<'a, TemplateFields<'a>>,
        tools: Lazy<'a, ToolFields<'a>>
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Likelihoods<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    system_fingerprint: &'a str,
    data: StreamedList<'a, Likelihood>,
    /// The probability that the model continues with any of the candidates. A low value means that it wanted none.
    total_probability: f64,
    /// The ids that every candidate's `token_ids` follow, if `return_token_ids` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
    usage: &'a Usage,
}

#[derive(Serialize, JsonSchema)]
pub struct Likelihood {
    index: usize,
    /// The sum of `token_logprobs`.
    pub logprob: f64,
    /// The candidate's probability among the candidates.
    pub probability: f64,
    /// The ids that were scored. They begin with the prompt's last tokens if any candidate merges with those.
    pub token_ids: Vec<u32>,
    pub token_logprobs: Vec<f64>,
    /// Whether each of `token_ids` is the likeliest token at its position. A tie goes to the lower id.
    pub is_greedy: bool,
}

impl LikelihoodsRequest<'_> {
    /// Returns the context, and the tokens that end each candidate.
    fn context(&self, body: &Field) -> Result<(CandidateContext, Vec<u32>)> {
        let context_length = body.service.info.capacity.max_model_len;
        let limit = if self.truncation.is_asked() { MAX_TOKENS.max(context_length) } else { context_length };
        match (&self.messages, &self.prompt) {
            (Some(_), Some(prompt)) => Err(prompt.field.invalid("can't be used beside `messages`")),
            (Some(messages), None) => self.chat_context(body, messages, limit),
            (None, Some(prompt)) => Ok((self.prompt_context(body, prompt, limit)?, Vec::new())),
            (None, None) => Err(body.missing("prompt").with_advice("A chat goes in `messages` instead.")),
        }
    }

    fn prompt_context<'a>(
        &self,
        body: &Field,
        prompt: &Lazy<'a, TextOrIds<'a>>,
        limit: usize,
    ) -> Result<CandidateContext> {
        unread::refuse(body, |name| !TemplateFields::declares(name) && !ToolFields::declares(name))?;
        let text = match prompt.get()? {
            TextOrIds::Ids(TokenIds(tokens)) => {
                return Ok(CandidateContext { prompt: tokens.into(), text: None, is_chat: false });
            }
            TextOrIds::Text(text) => text.to_owned().into(),
        };
        // A token that the tokenizer adds after a text is left out, because the candidates continue that text.
        let added = if self.add_special_tokens == Some(false) {
            Vec::new()
        } else {
            body.service.info.tokenizer.added_prefix()
        };
        let tokens = [added, body.parsing.encode(prompt.field.path(), &text, false, limit)?].concat();
        if tokens.is_empty() {
            return Err(prompt.field.invalid("must have at least 1 token; got 0"));
        }
        Ok(CandidateContext { prompt: tokens.into(), text: Some(text), is_chat: false })
    }

    fn chat_context(&self, body: &Field, messages: &MessageList, limit: usize) -> Result<(CandidateContext, Vec<u32>)> {
        if self.add_special_tokens == Some(true) {
            return Err(ApiError::invalid(
                "add_special_tokens",
                "can't be true for a chat, whose template writes them",
            ));
        }
        let tools = self.tools.get()?.read_tools()?;
        if tools.must_call() {
            return Err(ApiError::invalid("tool_choice", "can't demand a call, because the candidates are the answer"));
        }
        let chat = self.template.get()?.conversation(read_messages(messages)?, Arc::new(tools), Some(false))?;
        if chat.ending == Ending::Closed {
            return Err(ApiError::invalid("add_generation_prompt", "can't be false, because a candidate is an answer"));
        }
        if chat.variables["enable_thinking"] != false {
            let problem = "must be false, because candidates are scored with the reasoning closed";
            return Err(ApiError::invalid("chat_template_kwargs.enable_thinking", problem));
        }
        // Only a format with channels, such as gpt-oss's, has a place for an answer whatever the effort.
        let has_channels = matches!(body.service.info.chat.thinking_markers, Some(ThinkingMarkers::Headers(_)));
        let effort = chat.variables.get("reasoning_effort").and_then(Value::as_str).or(chat.effort.as_deref());
        if effort.is_some_and(|effort| effort != "none") && !has_channels {
            let problem = "must be none for this model, because candidates are scored with the reasoning closed";
            return Err(ApiError::invalid("reasoning_effort", problem));
        }
        let frame = AnswerFrame::new(body.parsing, &chat);
        Ok((frame.context(body.parsing, messages.field.path(), chat, limit)?, frame.closing))
    }

    fn tokenize(&self, body: &Field) -> Result<Tokenized> {
        let (context, closing) = self.context(body)?;
        let has_added_tokens = context.text.is_some() && !context.is_chat && self.add_special_tokens != Some(false);
        let mut candidates = Vec::new();
        for candidate in &self.candidates.0 {
            candidates.push(Candidate { field: candidate.field.path(), content: candidate.get()? });
        }
        let mut tokenized = context.tokenize(body.parsing, candidates)?;
        for tokens in tokenized.candidates.iter_mut().filter(|tokens| tokens.last() != closing.last()) {
            tokens.extend(&closing);
        }

        if self.truncation.is_asked() && self.truncation.truncation_side == Some(Side::Right) {
            return Err(ApiError::invalid(
                "truncation_side",
                "must be left, because candidates follow the prompt's end",
            ));
        }
        let longest = tokenized.candidates.iter().map(Vec::len).max().unwrap_or(0);
        if let Some(kept) = self.truncation.kept_tokens(body.service.info.capacity.max_model_len, longest)? {
            let added = if has_added_tokens { body.service.info.tokenizer.added_prefix().len() } else { 0 };
            // Models do badly without their BOS, so the tokenizer's own tokens stay if there is room for them.
            let length = tokenized.context.tokens().len();
            let start = if added < kept { added.min(length) } else { 0 };
            let cut = start..start + length.saturating_sub(kept);
            tokenized.context = tokenized.context.without(cut).ok_or_else(cuts_an_image)?;
        }
        Ok(tokenized)
    }
}

/// Refuses duplicates. Returns the candidates that don't begin with another one. They exclude each other, so their
/// probabilities add up to that of getting any candidate.
fn exclusive_candidates(candidates: &[Vec<u32>]) -> Result<Vec<usize>> {
    let mut order = Vec::from_iter(0..candidates.len());
    order.sort_by_key(|&index| &candidates[index]);
    if let Some(&[first, second]) = order.windows(2).find(|pair| candidates[pair[0]] == candidates[pair[1]]) {
        let problem = format!("has the same tokens as `candidates[{first}]`; send each candidate once");
        return Err(ApiError::invalid(&format!("candidates[{second}]"), problem));
    }
    order.dedup_by(|later, earlier| candidates[*later].starts_with(&candidates[*earlier]));
    Ok(order)
}

pub fn accept(body: Field) -> Result<Judging> {
    let request: LikelihoodsRequest = body.clone().read()?;
    require_generation(&request.shared.tasks(&body))?;
    unread::refuse(&body, LikelihoodsRequest::declares)?;
    let tokenized = request.tokenize(&body)?;
    let exclusive = exclusive_candidates(&tokenized.candidates)?;
    let mut batch = CandidateBatch::default();
    let places = batch.add(body.parsing, if request.messages.is_some() { "messages" } else { "prompt" }, &tokenized)?;
    let candidates = Arc::new(PlacedCandidates { tokenized, places, exclusive });
    let reader = ScoreReader::Likelihoods(Arc::clone(&candidates));
    let with_prompt_ids = request.return_token_ids == Some(true);
    let write = move |scored: &Scored, output: &mut Output| {
        serde_json::to_writer(output, &candidates.reply(scored, with_prompt_ids))
    };
    Ok(request.shared.into_judging(&body, batch.into_prompts("likelihoods"), write)?.with_reader(reader))
}

/// A request's candidates, and where their scores will be.
pub struct PlacedCandidates {
    tokenized: Tokenized,
    places: CandidatePlaces,
    /// The result of [`exclusive_candidates`].
    exclusive: Vec<usize>,
}

impl PlacedCandidates {
    /// Returns the ids that every candidate follows.
    pub fn context(&self) -> &[u32] {
        self.tokenized.context.tokens()
    }

    pub fn likelihoods<'a>(&'a self, scored: &'a Scored) -> impl Iterator<Item = Likelihood> + 'a {
        let logprobs = self.places.logprobs(scored);
        let probabilities = normalized(&logprobs);
        self.tokenized.candidates.iter().enumerate().map(move |(index, token_ids)| Likelihood {
            index,
            logprob: logprobs[index],
            probability: probabilities[index],
            token_ids: token_ids.clone(),
            token_logprobs: self.places.token_logprobs(scored, index),
            is_greedy: self.places.is_greedy(scored, index, token_ids),
        })
    }

    pub fn total_probability(&self, scored: &Scored) -> f64 {
        total_probability(&self.places.logprobs(scored), &self.exclusive)
    }

    fn reply<'a>(&'a self, scored: &'a Scored, with_prompt_ids: bool) -> Likelihoods<'a> {
        Likelihoods {
            id: &scored.request.id,
            object: "list",
            created: scored.created,
            model: &scored.model,
            system_fingerprint: &scored.fingerprint,
            data: StreamedList::new(self.likelihoods(scored)),
            total_probability: self.total_probability(scored),
            prompt_token_ids: with_prompt_ids.then_some(self.context()),
            usage: &scored.usage,
        }
    }
}
