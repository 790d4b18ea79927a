//! Scores pairs of a query and a document, with a cross-encoder's head or as the cosine of their embeddings.

use std::sync::Arc;

use schemars::JsonSchema;
use serde_json::{Map, Value};

use super::readout::{Readout, Rows, cosine};
use super::tokenizing::{Encoder, PairPart, TokenizingFields};
use crate::api::conversation::{check_size, render};
use crate::api::error::ApiError;
use crate::api::judging::{Scored, ScoredPrompts};
use crate::api::options::MAX_CHOICES;
use crate::api::reading::{Field, FromField, Lazy, List, Result, request_type};
use crate::api::served::{cross_encoder, unserved};
use crate::chat::{Conversation, Ending, Message, Messages, Role};
use crate::engine::{ModelInfo, Prompt};
use crate::model::{HeadSettings, Tasks};
use crate::text::PromptText;

/// A score template gets two messages, with these roles.
const ROLES: [&str; 2] = ["query", "document"];

/// A text, and the field that an error about it names.
pub type PairText<'a> = Lazy<'a, &'a str>;

#[derive(JsonSchema)]
#[serde(untagged)]
pub enum PairTexts<'a> {
    One(PairText<'a>),
    Many(List<PairText<'a>, 1, MAX_CHOICES>),
}

impl<'a> FromField<'a> for PairTexts<'a> {
    fn read(field: Field<'a>) -> Result<Self> {
        if field.value.is_array() { field.read().map(Self::Many) } else { field.read().map(Self::One) }
    }
}

impl<'a> PairTexts<'a> {
    pub fn as_slice(&self) -> &[PairText<'a>] {
        match self {
            Self::One(text) => std::slice::from_ref(text),
            Self::Many(List(texts)) => texts,
        }
    }
}

request_type! {
    pub struct PairFields<'a> {
        /// If false, a cross-encoder's score is its logit. A cosine doesn't depend on this.
        use_activation: Option<bool>,
        /// Further variables for a score template.
        chat_template_kwargs: Option<Lazy<'a, &'a Map<String, Value>>>,
    }
    includes { tokenizing: TokenizingFields }
    refuses ["chat_template"]
}

/// Says how a pair's score follows from the engine's rows.
#[derive(Clone, Copy)]
pub enum Scorer {
    /// Each pair is one prompt.
    CrossEncoder(Readout),
    /// The prompts are this many queries, and then the documents.
    Cosine { queries: usize },
}

impl Scorer {
    pub fn score(self, scored: &Scored, pair: usize) -> f64 {
        let values = |prompt: usize| scored.reports[prompt].scores[0].values.as_slice();
        f64::from(match self {
            Self::CrossEncoder(readout) => readout.apply(values(pair))[0],
            Self::Cosine { queries } => cosine(values(pair % queries), values(queries + pair)),
        })
    }
}

/// There is one query for all documents, or one for each.
pub struct Pairs<'t, 'a> {
    pub queries: &'t [PairText<'a>],
    pub documents: &'t [PairText<'a>],
}

impl<'a> PairFields<'a> {
    pub fn prompts(
        &self,
        body: &Field,
        tasks: &Tasks,
        id_prefix: &'static str,
        pairs: Pairs<'_, 'a>,
    ) -> Result<(ScoredPrompts, Scorer)> {
        let encoder = self.tokenizing.encoder(body.parsing, true)?;
        if let Some(head) = cross_encoder(tasks) {
            let prompts = self.joined_prompts(body, &encoder, head, pairs)?;
            let scorer = Scorer::CrossEncoder(Readout::of_logits(head, self.use_activation));
            return Ok((Rows::PooledLogits(head).of_prompts(id_prefix, prompts), scorer));
        }
        if tasks.embedding.is_none() {
            return Err(unserved(tasks));
        }
        self.refuse_variables()?;
        let mut prompts = Vec::new();
        for text in pairs.queries.iter().chain(pairs.documents) {
            prompts.push(encoder.text(text.field.path(), &prompt_text(text)?)?);
        }
        Ok((Rows::LastState.of_prompts(id_prefix, prompts), Scorer::Cosine { queries: pairs.queries.len() }))
    }

    /// Makes one prompt of each pair. An error about its length names the document.
    fn joined_prompts(
        &self,
        body: &Field,
        encoder: &Encoder,
        head: &HeadSettings,
        Pairs { queries, documents }: Pairs<'_, 'a>,
    ) -> Result<Vec<Prompt>> {
        let has_template = has_score_template(&body.service.info)?;
        if !has_template {
            self.refuse_variables()?;
        }
        let mut query_tokens = Vec::new();
        let mut query_part = PairPart::default();
        let mut prompts = Vec::new();
        for (index, document) in documents.iter().enumerate() {
            let field = document.field.path();
            // A query that serves all documents is tokenized only once.
            let new_query = queries.get(index);
            if head.uses_sep_token && !has_template {
                if let Some(query) = new_query {
                    query_tokens = encoder.tokens(query.field.path(), &prompt_text(query)?)?;
                }
                prompts.push(encoder.pair(field, &query_tokens, &encoder.tokens(field, &prompt_text(document)?)?)?);
                continue;
            }
            if let Some(query) = new_query {
                query_part = encoder.pair_part(query.field.path(), query.get()?)?;
            }
            let join = |texts: [&str; 2]| match has_template {
                true => self.rendered(body, field, texts),
                false => Ok(texts.concat().into()),
            };
            prompts.push(encoder.joined(field, [&query_part, &encoder.pair_part(field, document.get()?)?], join)?);
        }
        Ok(prompts)
    }

    fn rendered(&self, body: &Field, field: &str, texts: [&str; 2]) -> Result<PromptText> {
        let mut variables = Map::new();
        if let Some(given) = &self.chat_template_kwargs {
            check_size(&given.field)?;
            given.field.hold_copies(given.field.value, 1)?;
            variables.clone_from(given.get()?);
        }
        let mut messages = Vec::new();
        for (role, text) in ROLES.into_iter().zip(texts) {
            messages.push(Message::new(Role::Custom(role.to_owned()), text.to_owned()));
        }
        let messages = Messages(messages);
        let pair = Conversation { messages, tools: Arc::default(), ending: Ending::Closed, effort: None, variables };
        render(body.parsing, field, pair).map(|chat| chat.text)
    }

    fn refuse_variables(&self) -> Result<()> {
        match &self.chat_template_kwargs {
            Some(given) if !given.field.is_off() => {
                Err(given.field.invalid("can't be used, because this model has no score template"))
            }
            _ => Ok(()),
        }
    }
}

fn prompt_text(text: &PairText) -> Result<PromptText> {
    let text: &str = text.field.clone().read()?;
    Ok(text.to_owned().into())
}

/// Returns true if the chat template is made for pairs. Most classifiers inherit a template for chats from their base
/// model, so a template counts only if it names both roles.
fn has_score_template(info: &ModelInfo) -> Result<bool> {
    let source = info.chat.template.as_ref().map_or("", |template| template.source());
    let is_named = |role: &str| source.contains(&format!("\"{role}\"")) || source.contains(&format!("'{role}'"));
    let is_for_pairs = ROLES.into_iter().all(is_named);
    // vLLM would pass the pair through any template that the flag gives, so ignoring this one could mislead.
    if info.has_given_template && !is_for_pairs {
        let problem =
            "can't score pairs, because its --chat-template doesn't name the roles \"query\" and \"document\"";
        return Err(ApiError::invalid("model", problem));
    }
    Ok(is_for_pairs)
}
