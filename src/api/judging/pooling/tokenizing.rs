//! Makes a pooled prompt of a text, of ids or of a pair of texts.
//!
//! Truncation never removes the tokens that the tokenizer adds, because an embedding model pools its added end token.

use crate::api::conversation::RenderedChat;
use crate::api::error::ApiError;
use crate::api::generation::refusal;
use crate::api::options::{Side, TruncationFields, cuts_an_image};
use crate::api::parsing::{MAX_TOKENS, Parsing};
use crate::api::reading::{Result, request_type};
use crate::engine::Prompt;
use crate::text::{AddedTokens, PromptText};

request_type! {
    pub struct TokenizingFields {
        /// Whether the tokenizer adds its own tokens, such as BOS. The default is true, except for `messages`.
        add_special_tokens: Option<bool>,
    }
    includes { truncation: TruncationFields }
}

pub struct Encoder<'a> {
    parsing: &'a Parsing<'a>,
    around_text: AddedTokens,
    around_pair: AddedTokens,
    /// The most tokens that a prompt keeps, if the request asks for truncation.
    kept: Option<usize>,
    keeps_end: bool,
}

/// A query or a document.
#[derive(Default)]
pub struct PairPart<'t> {
    text: &'t str,
    /// The list is empty unless the request asks for truncation.
    tokens: Vec<u32>,
}

impl TokenizingFields {
    pub fn encoder<'a>(&self, parsing: &'a Parsing<'a>, adds_by_default: bool) -> Result<Encoder<'a>> {
        let info = &parsing.service.info;
        let adds = self.add_special_tokens.unwrap_or(adds_by_default);
        Ok(Encoder {
            parsing,
            around_text: if adds { info.tokenizer.added_to_text() } else { AddedTokens::default() },
            around_pair: if adds { info.tokenizer.added_to_pair() } else { AddedTokens::default() },
            kept: self.truncation.kept_tokens(info.capacity.max_model_len, 0)?,
            // vLLM's pooling models keep a prompt's start by default, unlike its generating models.
            keeps_end: self.truncation.truncation_side == Some(Side::Left),
        })
    }
}

impl Encoder<'_> {
    /// Returns a text's own tokens. An error names `field`.
    pub fn tokens(&self, field: &str, text: &PromptText) -> Result<Vec<u32>> {
        self.parsing.encode(field, text, false, self.limit())
    }

    fn limit(&self) -> usize {
        let context = self.parsing.service.info.capacity.max_model_len;
        if self.kept.is_some() { MAX_TOKENS.max(context) } else { context }
    }

    pub fn chat(&self, field: &str, chat: &RenderedChat) -> Result<Prompt> {
        let own = chat.encode(self.parsing, field, false, self.limit())?;
        let added = &self.around_text;
        let length = self.assemble(field, added, own.tokens(), &[])?.tokens().len() - added.count();
        Ok(own.truncated(length, self.keeps_end).ok_or_else(cuts_an_image)?.between(&added.before, &added.after))
    }

    pub fn text(&self, field: &str, text: &PromptText) -> Result<Prompt> {
        self.assemble(field, &self.around_text, &self.tokens(field, text)?, &[])
    }

    pub fn ids(&self, field: &str, ids: &[u32]) -> Result<Prompt> {
        self.assemble(field, &AddedTokens::default(), ids, &[])
    }

    /// Joins the [`Self::tokens`] of two texts as the tokenizer joins a pair.
    pub fn pair(&self, field: &str, first: &[u32], second: &[u32]) -> Result<Prompt> {
        self.assemble(field, &self.around_pair, first, second)
    }

    /// Tokenizes one text of a pair, if [`Self::joined`] may have to cut it.
    pub fn pair_part<'t>(&self, field: &str, text: &'t str) -> Result<PairPart<'t>> {
        let tokens = if self.kept.is_some() { self.tokens(field, &text.to_owned().into())? } else { Vec::new() };
        Ok(PairPart { text, tokens })
    }

    /// Makes a prompt of the one text that `join` makes of two. Truncation cuts the two before they are joined, so
    /// that each keeps a share and the text around them stays whole.
    pub fn joined(
        &self,
        field: &str,
        parts: [&PairPart; 2],
        join: impl Fn([&str; 2]) -> Result<PromptText>,
    ) -> Result<Prompt> {
        let Some(kept) = self.kept else { return self.text(field, &join(parts.map(|part| part.text))?) };
        let mut room = kept;
        loop {
            let lengths = share_room(parts.map(|part| part.tokens.len()), room);
            let first = self.cut_text(parts[0], lengths[0])?;
            let second = self.cut_text(parts[1], lengths[1])?;
            let tokens = self.parsing.release_holds_after(|| self.tokens(field, &join([&first, &second])?))?;
            let excess = (tokens.len() + self.around_text.count()).saturating_sub(kept);
            if excess == 0 {
                return self.assemble(field, &self.around_text, &tokens, &[]);
            }
            room = (lengths[0] + lengths[1]).saturating_sub(excess);
            if room < 2 {
                return Err(ApiError::invalid("truncate_prompt_tokens", "leaves no room for both texts of a pair"));
            }
        }
    }

    fn cut_text(&self, part: &PairPart, length: usize) -> Result<String> {
        if length == part.tokens.len() {
            return Ok(part.text.to_owned());
        }
        let tokenizer = &self.parsing.service.info.tokenizer;
        let text = tokenizer.decode(self.cut(&part.tokens, length)).map_err(ApiError::internal)?;
        // The cut may fall inside a character.
        Ok(text.trim_matches(char::REPLACEMENT_CHARACTER).to_owned())
    }

    fn assemble(&self, field: &str, added: &AddedTokens, first: &[u32], second: &[u32]) -> Result<Prompt> {
        let mut lengths = [first.len(), second.len()];
        if let Some(kept) = self.kept {
            let room = kept.saturating_sub(added.count());
            if room == 0 {
                let problem = format!("leaves none of the text, because the tokenizer adds {} tokens", added.count());
                return Err(ApiError::invalid("truncate_prompt_tokens", problem));
            }
            lengths = share_room(lengths, room);
        }
        // The ids are copied once more as they become a prompt.
        self.parsing.hold(2 * (added.count() + lengths[0] + lengths[1]) * size_of::<u32>())?;
        let first = self.cut(first, lengths[0]);
        let second = self.cut(second, lengths[1]);
        let prompt = Prompt::from([&added.before[..], first, &added.between[..], second, &added.after[..]].concat());
        let context = self.parsing.service.info.capacity.max_model_len;
        prompt.check_length(0, context).map_err(|error| refusal(error, field))?;
        Ok(prompt)
    }

    fn cut<'t>(&self, tokens: &'t [u32], length: usize) -> &'t [u32] {
        if self.keeps_end { &tokens[tokens.len() - length..] } else { &tokens[..length] }
    }
}

/// Returns how many tokens each of two texts keeps. The longer one loses tokens first, as in transformers.
fn share_room([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let of_shorter = first.min(second).min(room / 2);
    let of_longer = first.max(second).min(room - of_shorter);
    if first <= second { [of_shorter, of_longer] } else { [of_longer, of_shorter] }
}
