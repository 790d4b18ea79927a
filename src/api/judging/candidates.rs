//! Tokenizes candidates after a context, and finds their logprobs among a request's scores.
//!
//! A text candidate is tokenized together with the context's text, so it may merge with the context's last tokens. Those
//! tokens then leave the context, and every candidate is scored from there on. All candidates so have the same context,
//! and each covers the same text before its own.

use super::{Scored, ScoredPrompts};
use crate::api::error::ApiError;
use crate::api::options::TextOrIds;
use crate::api::parsing::Parsing;
use crate::api::reading::{Result, TokenIds};
use crate::engine::{CandidatePrompts, Prompt, ScorePlace, common_length};
use crate::rollout::encode::wire_logprob;
use crate::text::PromptText;

/// The most tokens in all the sequences of one request, with a shared prefix counted for each.
const MAX_JOINED_TOKENS: usize = 1 << 25;
/// A candidate is first tokenized after only this much of the context, since the context may be long.
const TAIL_BYTES: usize = 256;
/// That short cut holds if the tail and the whole context agree on this many tokens before the first that changes.
const ANCHOR_TOKENS: usize = 4;
/// Otherwise the tail grows, and this is the most text of the context that is tokenized for all candidates together.
const MAX_TAIL_BYTES: usize = 16 << 20;

/// What candidates follow.
pub struct CandidateContext {
    pub prompt: Prompt,
    /// The text of `prompt`, apart from any tokens that the tokenizer added before it. A prompt of ids has none.
    pub text: Option<PromptText>,
    /// In a chat, a candidate is a message's text, so a control token that it spells stays text.
    pub is_chat: bool,
}

/// A candidate, and the request field that an error about it names.
pub struct Candidate<'a> {
    pub field: &'a str,
    pub content: TextOrIds<'a>,
}

/// A context and its candidates, as they are scored.
pub struct Tokenized {
    pub context: Prompt,
    pub candidates: Vec<Vec<u32>>,
}

/// A candidate's tokens, which follow the first `kept` tokens of the context.
struct Joined {
    kept: usize,
    tokens: Vec<u32>,
}

/// Tokenizes text candidates together with the end of their context.
struct Joiner<'a> {
    context: &'a CandidateContext,
    text: &'a PromptText,
    /// The tails that have been needed so far, from the shortest on, each with its own tokens.
    tails: Vec<(PromptText, Vec<u32>)>,
    tokenized_bytes: usize,
}

impl CandidateContext {
    pub fn tokenize(self, parsing: &Parsing, candidates: Vec<Candidate>) -> Result<Tokenized> {
        let mut joiner =
            self.text.as_ref().map(|text| Joiner { context: &self, text, tails: Vec::new(), tokenized_bytes: 0 });
        let mut all_joined = Vec::new();
        for Candidate { field, content } in candidates {
            let joined = match (content, &mut joiner) {
                (TextOrIds::Text(""), _) => return Err(ApiError::invalid(field, "must not be empty")),
                (TextOrIds::Text(text), Some(joiner)) => joiner.join(parsing, field, text)?,
                (TextOrIds::Text(text), None) => self.after_all(encode_after_ids(parsing, field, text)?),
                (TextOrIds::Ids(TokenIds(ids)), _) => self.after_all(ids),
            };
            if joined.kept == 0 {
                let problem = "merges with the prompt's first token, so nothing is left to score it after";
                return Err(ApiError::invalid(field, problem));
            }
            if joined.tokens.is_empty() {
                return Err(ApiError::invalid(field, "adds no token to the prompt"));
            }
            all_joined.push(joined);
        }
        let kept_by_all = all_joined.iter().map(|joined| joined.kept).min().unwrap_or(self.prompt.tokens().len());
        let mut candidates = Vec::new();
        for Joined { kept, tokens } in all_joined {
            parsing.hold((kept - kept_by_all + tokens.len()) * size_of::<u32>())?;
            candidates.push([&self.prompt.tokens()[kept_by_all..kept], &tokens].concat());
        }
        let context = self.prompt.truncated(kept_by_all, false).expect("no text merges with an image's placeholder");
        Ok(Tokenized { context, candidates })
    }

    fn after_all(&self, tokens: Vec<u32>) -> Joined {
        Joined { kept: self.prompt.tokens().len(), tokens }
    }
}

impl Joiner<'_> {
    fn join(&mut self, parsing: &Parsing, field: &str, candidate: &str) -> Result<Joined> {
        let service = parsing.service;
        let context_tokens = self.context.prompt.tokens();
        let template = service.info.chat.template.as_ref();
        let guarded = template.filter(|_| self.context.is_chat && !service.limits.allow_control_tokens);
        let mut level = 0;
        loop {
            if level == self.tails.len() {
                let tail = self.text.tail(TAIL_BYTES << (3 * level));
                let alone = parsing.encode(field, &tail, false, usize::MAX)?;
                self.tails.push((tail, alone));
            }
            let (tail, alone) = &self.tails[level];
            self.tokenized_bytes += tail.text.len();
            if self.tokenized_bytes > MAX_TAIL_BYTES {
                let problem = "follows a prompt whose end is too long a word to tokenize for each candidate; send ids";
                return Err(ApiError::invalid(field, problem));
            }
            let mut text = tail.clone();
            match guarded {
                Some(template) => text.push_typed(candidate, template.controls()),
                None => text.push_str(candidate),
            }
            let limit = service.info.capacity.max_model_len + alone.len();
            let tokens = parsing.release_holds_after(|| parsing.encode(field, &text, false, limit))?;
            let common = common_length(alone, &tokens);
            let is_anchored = common >= ANCHOR_TOKENS && context_tokens.ends_with(&alone[common - ANCHOR_TOKENS..]);
            if is_anchored || tail.text.len() == self.text.text.len() {
                parsing.hold(size_of_val(&tokens[common..]))?;
                let kept = context_tokens.len().saturating_sub(alone.len() - common);
                return Ok(Joined { kept, tokens: tokens[common..].to_vec() });
            }
            level += 1;
        }
    }
}

/// Tokenizes a candidate that follows a prompt of ids, which it can't merge with.
fn encode_after_ids(parsing: &Parsing, field: &str, text: &str) -> Result<Vec<u32>> {
    let service = parsing.service;
    let encode = |text: String| parsing.encode(field, &text.into(), false, service.info.capacity.max_model_len);
    let spells_text = |ids: &[u32]| ids.iter().flat_map(|&id| service.tokens().bytes(id)).eq(text.as_bytes());
    let alone = encode(text.to_owned())?;
    if spells_text(&alone) {
        return Ok(alone);
    }
    // Some tokenizers put a space before the start of a text.
    let after_line = encode(format!("\n{text}"))?;
    let own = after_line.strip_prefix(&encode("\n".to_owned())?[..]).filter(|ids| spells_text(ids));
    let problem = "can't be tokenized exactly after a prompt of ids; send its ids too, or the prompt as text";
    own.map(<[u32]>::to_vec).ok_or_else(|| ApiError::invalid(field, problem))
}

/// Collects the candidates of one or more contexts into the prompts of one request.
#[derive(Default)]
pub struct CandidateBatch {
    prompts: CandidatePrompts,
    joined_tokens: usize,
}

/// Says where the logprobs of one context's candidates are.
pub struct CandidatePlaces(Vec<Vec<ScorePlace>>);

impl CandidateBatch {
    /// Adds a context's candidates. An error about their length names `field`.
    pub fn add(&mut self, parsing: &Parsing, field: &str, tokenized: &Tokenized) -> Result<CandidatePlaces> {
        let Tokenized { context, candidates } = tokenized;
        let max_model_len = parsing.service.info.capacity.max_model_len;
        let longest = context.tokens().len() + candidates.iter().map(Vec::len).max().unwrap_or(0);
        if longest > max_model_len {
            let advice = format!("That count includes the longest candidate's {}.", longest - context.tokens().len());
            return Err(ApiError::context_overflow(field, longest, max_model_len).with_advice(&advice));
        }
        // Each token has a place, and may have a row with a list of ids.
        const BYTES_PER_TOKEN: usize = 160;
        parsing.hold(candidates.iter().map(Vec::len).sum::<usize>() * BYTES_PER_TOKEN)?;
        let admit = |tokens: usize| {
            self.joined_tokens += tokens;
            if self.joined_tokens > MAX_JOINED_TOKENS {
                let problem =
                    format!("makes sequences of more than {MAX_JOINED_TOKENS} tokens in all; split the request");
                return Err(ApiError::invalid(field, problem));
            }
            parsing.hold(tokens * size_of::<u32>() + size_of_val(&context.images()[..]))
        };
        self.prompts.add(context, candidates, admit).map(CandidatePlaces)
    }

    pub fn into_prompts(self, id_prefix: &'static str) -> ScoredPrompts {
        let (prompts, scores) = self.prompts.into_parts();
        ScoredPrompts { id_prefix, prompts, scores, shares_prefixes: true }
    }
}

impl CandidatePlaces {
    /// Returns the logprobs of a candidate's tokens.
    pub fn token_logprobs(&self, scored: &Scored, candidate: usize) -> Vec<f64> {
        let logprob = |place: &ScorePlace| scored.reports[place.prompt].scores[place.row].values[place.column];
        self.0[candidate].iter().map(logprob).map(wire_logprob).collect()
    }

    /// Returns true if each of a candidate's `tokens` is the likeliest of its row.
    pub fn is_greedy(&self, scored: &Scored, candidate: usize, tokens: &[u32]) -> bool {
        let best_id = |place: &ScorePlace| scored.reports[place.prompt].scores[place.row].best_id;
        self.0[candidate].iter().map(best_id).eq(tokens.iter().copied().map(Some))
    }

    /// Returns each candidate's logprob, which is the sum over its tokens.
    pub fn logprobs(&self, scored: &Scored) -> Vec<f64> {
        (0..self.0.len()).map(|candidate| self.token_logprobs(scored, candidate).iter().sum()).collect()
    }
}

/// Returns the softmax of `logprobs`, with the same bits on every platform.
pub fn normalized(logprobs: &[f64]) -> Vec<f64> {
    let peak = logprobs.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let weights = Vec::from_iter(logprobs.iter().map(|logprob| libm::exp(logprob - peak)));
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}

/// Returns the sum of the probabilities of the candidates at `indices`, added in that order.
pub fn total_probability(logprobs: &[f64], indices: &[usize]) -> f64 {
    let total: f64 = indices.iter().map(|&index| libm::exp(logprobs[index])).sum();
    // Rounding can take the sum just past one.
    total.min(1.0)
}
