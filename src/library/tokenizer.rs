//! A model's tokenizer and chat template. They work on the caller's thread, and outlive the engine.

use std::sync::Arc;

use super::error::{Error, guarded};
use crate::api::tokenize::text_and_tokens;
use crate::api::{Service, parse_body};
use crate::budget::Budget;

pub struct Tokenizer {
    service: Arc<Service>,
    /// The most memory that rendering one chat may take.
    request_bytes: usize,
}

impl Tokenizer {
    pub(super) fn new(service: Arc<Service>, request_bytes: usize) -> Self {
        Self { service, request_bytes }
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>, Error> {
        let tokenizer = &self.service.info.tokenizer;
        guarded(|| tokenizer.encode(text, add_special_tokens).map_err(|cause| Error::refusal(Some("text"), cause)))
    }

    pub fn decode(&self, ids: &[i64], skip_special_tokens: bool) -> Result<String, Error> {
        let tokenizer = &self.service.info.tokenizer;
        let mut shown = Vec::with_capacity(ids.len());
        for &id in ids {
            let id = self.checked(id)?;
            if !(skip_special_tokens && tokenizer.bytes().is_special(id)) {
                shown.push(id);
            }
        }
        guarded(|| tokenizer.decode(&shown).map_err(|cause| Error::refusal(Some("ids"), cause)))
    }

    /// Returns the text and the tokens of a `/tokenize` body.
    pub fn render(&self, body: &[u8]) -> Result<(String, Vec<u32>), Error> {
        let budget = Budget::alone(self.request_bytes);
        guarded(|| parse_body(&self.service, &budget, None, body, text_and_tokens).map_err(Error::of_api))
    }

    /// Returns a token's text as a reply's logprobs show it.
    pub fn label(&self, id: i64) -> Result<String, Error> {
        Ok(self.service.info.tokenizer.bytes().label(self.checked(id)?))
    }

    pub fn vocabulary(&self) -> usize {
        self.service.info.tokenizer.bytes().vocabulary()
    }

    /// Returns the id of the token that the vocabulary spells as `text`.
    pub fn id_of(&self, text: &str) -> Option<u32> {
        self.service.info.tokenizer.id_of(text)
    }

    /// Returns the text of `bos_token`, `eos_token` or the like.
    pub fn named_token(&self, name: &str) -> Option<String> {
        let tokenizer = &self.service.info.tokenizer;
        let listed = tokenizer.listed_tokens();
        let token = tokenizer.named_tokens().get(name).or(listed.get(name))?;
        token.as_str().map(str::to_owned)
    }

    pub fn chat_template(&self) -> Option<String> {
        self.service.info.chat.template.as_ref().map(|template| template.source().to_owned())
    }

    fn checked(&self, id: i64) -> Result<u32, Error> {
        let vocabulary = self.vocabulary();
        let known = u32::try_from(id).ok().filter(|&id| (id as usize) < vocabulary);
        known.ok_or_else(|| {
            Error::refusal(Some("ids"), format!("`ids` must be from 0 to {}; got {id}.", vocabulary - 1))
        })
    }
}
