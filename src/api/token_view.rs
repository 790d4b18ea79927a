//! How a reply writes tokens, and what it reports about its prompt.

use std::collections::HashSet;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Serialize, Serializer};

use super::choices::Context;
use super::options::{Delivery, LogprobCounts};
use super::service::Service;
use crate::engine::{Delta, PromptReport};
use crate::npy;
use crate::rollout::encode::wire_logprob;
use crate::streamed::{Base64Words, StreamedList};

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
    /// The logprobs of `prompt_logprob_token_ids`, as base64 of a `.npy` file with a row of float32 for each position.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    prompt_token_id_logprobs: Option<Base64Words>,
}

type PromptLogprobs = StreamedList<'static, Option<Ordered<u32, PromptEntry>>>;

impl PromptFields {
    /// Writes absent fields as null, because vLLM's clients read them without checking that they exist.
    pub fn or_null(self) -> Self {
        Self {
            prompt_token_ids: Some(self.prompt_token_ids.flatten()),
            prompt_logprobs: Some(self.prompt_logprobs.flatten()),
            ..self
        }
    }
}

#[derive(Serialize, JsonSchema)]
struct PromptEntry {
    logprob: f64,
    rank: u32,
    decoded_token: String,
    /// The entropy of the position's whole distribution in nats. With `return_entropy`, the actual token's entry has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    entropy: Option<f64>,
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
            let maps = (0..context.request.prompt_of(delta.choice).len()).map(move |position| {
                let record = report.logprobs_at(position)?;
                let mut listed = record.top[..top.min(record.top.len())].to_vec();
                let best: HashSet<u32> = listed.iter().map(|token| token.id).collect();
                listed.extend(record.named.iter().filter(|token| !best.contains(&token.id)));
                let entries = record.chosen_first(&listed).map(|token| {
                    let decoded_token = view.name(token.id, || service.tokens().label(token.id));
                    let entropy = record.entropy.filter(|_| token.id == record.chosen.id).map(f64::from);
                    let logprob = wire_logprob(token.logprob);
                    (token.id, PromptEntry { logprob, rank: token.rank, decoded_token, entropy })
                });
                Some(Ordered(entries.collect()))
            });
            StreamedList::new(maps)
        };
        let has_position_ids = self.logprobs.with_position_ids;
        PromptFields {
            prompt_token_ids: self.prompt_ids(context, delta).map(Some),
            prompt_logprobs: self.logprobs.prompt_top.zip(delta.prompt.clone()).map(rows).map(Some),
            prompt_token_id_logprobs: delta.prompt.clone().filter(|_| has_position_ids).map(values_as_npy),
        }
    }
}

/// Returns the values of the scored rows, which all have the same width, as a `.npy` file.
fn values_as_npy(report: Arc<PromptReport>) -> Base64Words {
    let rows = report.scores.len();
    let width = report.scores.first().map_or(0, |score| score.values.len());
    let header = npy::header("<f4", &[rows, width]);
    let header_words = Vec::from_iter(header.as_chunks().0.iter().copied().map(u32::from_le_bytes));
    let values = (0..rows * width).map(move |cell| report.scores[cell / width].values[cell % width].to_bits());
    Base64Words::new(header_words.into_iter().chain(values))
}
