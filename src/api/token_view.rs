//! How a reply writes tokens, and what it reports about its prompt.

use std::collections::HashSet;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::choices::Context;
use super::options::{Delivery, LogprobCounts};
use super::service::Service;
use crate::engine::{Delta, PromptReport};
use crate::rollout::encode::wire_logprob;
use crate::streamed::StreamedList;

#[derive(Clone, Copy)]
pub struct TokenView {
    pub logprobs: LogprobCounts,
    pub with_ids: bool,
    ids_as_names: bool,
    with_drafts: bool,
    pub with_versions: bool,
}

/// What a reply reports about its prompt. Only a choice's first delta has these fields.
#[derive(Default, Serialize, JsonSchema)]
pub struct PromptFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Option<Vec<u32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Option<PromptLogprobs>>,
}

type PromptLogprobs = StreamedList<'static, Option<Ordered<u32, PromptEntry>>>;

impl PromptFields {
    /// Writes absent fields as null, because vLLM's clients read them without checking that they exist.
    pub fn or_null(self) -> Self {
        Self {
            prompt_token_ids: Some(self.prompt_token_ids.flatten()),
            prompt_logprobs: Some(self.prompt_logprobs.flatten()),
        }
    }
}

#[derive(Serialize, JsonSchema)]
struct PromptEntry {
    logprob: f64,
    rank: u32,
    decoded_token: String,
}

/// A JSON object whose keys keep their order. Clients take the first key to be the actual token.
#[derive(JsonSchema)]
#[schemars(inline, bound = "V: JsonSchema")]
pub struct Ordered<K, V>(#[schemars(with = "std::collections::BTreeMap<String, V>")] pub Vec<(K, V)>);

impl<K: Serialize, V: Serialize> Serialize for Ordered<K, V> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl TokenView {
    pub fn new(service: &Service, delivery: &Delivery, logprobs: LogprobCounts) -> Self {
        Self {
            logprobs,
            with_ids: delivery.return_token_ids == Some(true),
            ids_as_names: delivery.return_tokens_as_token_ids.unwrap_or(service.limits.return_tokens_as_token_ids),
            with_drafts: delivery.return_kept_drafts == Some(true),
            with_versions: delivery.return_weight_versions == Some(true),
        }
    }

    pub fn name(&self, id: u32, text: impl FnOnce() -> String) -> String {
        if self.ids_as_names { format!("token_id:{id}") } else { text() }
    }

    pub fn token_ids(&self, delta: &Delta) -> Option<Vec<u32>> {
        self.with_ids.then(|| delta.generated_ids())
    }

    pub fn prompt_ids(&self, context: &Context, delta: &Delta) -> Option<Vec<u32>> {
        self.with_ids.then(|| context.request.prompt_of(delta.choice).to_vec())
    }

    pub fn kept_drafts(&self, delta: &Delta) -> Option<Vec<usize>> {
        self.with_drafts.then(|| {
            let accepted = delta.output_tokens.iter().filter(|token| token.was_draft);
            accepted.filter_map(|token| token.position).collect()
        })
    }

    pub fn prompt_fields(&self, context: &Context, delta: &Delta) -> PromptFields {
        if !delta.is_first {
            return PromptFields::default();
        }
        let rows = |(top, report): (usize, Arc<PromptReport>)| {
            let view = *self;
            let service = Arc::clone(&context.service);
            let maps = (0..report.logprobs.len()).map(move |position| {
                let record = &report.logprobs[position];
                let mut listed = record.top[..top.min(record.top.len())].to_vec();
                let best: HashSet<u32> = listed.iter().map(|token| token.id).collect();
                listed.extend(record.named.iter().filter(|token| !best.contains(&token.id)));
                let entries = record.chosen_first(&listed).map(|token| {
                    let decoded_token = view.name(token.id, || service.tokens().label(token.id));
                    (token.id, PromptEntry { logprob: wire_logprob(token.logprob), rank: token.rank, decoded_token })
                });
                Some(Ordered(entries.collect()))
            });
            // The prompt's first token has no logprob, since no token precedes it.
            StreamedList::new(std::iter::once(None).chain(maps))
        };
        PromptFields {
            prompt_token_ids: self.prompt_ids(context, delta).map(Some),
            prompt_logprobs: self.logprobs.prompt_top.zip(delta.prompt.clone()).map(rows).map(Some),
        }
    }
}
