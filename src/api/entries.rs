//! A generated token with its logprobs, as every route for conversations reports it.

use schemars::JsonSchema;
use serde::Serialize;

use super::token_view::TokenView;
use crate::engine::OutputToken;
use crate::rollout::encode::wire_logprob;
use crate::text::TokenBytes;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatEntry")]
pub struct Entry {
    #[serde(flatten)]
    chosen: Candidate,
    position: usize,
    /// The entropy of the whole distribution in nats, if `return_entropy` is set.
    #[serde(skip_serializing_if = "Option::is_none")]
    entropy: Option<f64>,
    top_logprobs: Vec<Candidate>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "ChatCandidate")]
struct Candidate {
    token: String,
    token_id: u32,
    logprob: f64,
    bytes: Vec<u8>,
}

impl Entry {
    pub fn of(output_token: &OutputToken, top: usize, view: TokenView, tokens: &TokenBytes) -> Self {
        let logprobs = output_token.logprobs.as_ref().expect("each token of a request for logprobs has them");
        let alternatives = logprobs.alternatives(top).iter().map(|other| Candidate {
            token: view.name(other.id, || tokens.label(other.id)),
            token_id: other.id,
            logprob: wire_logprob(other.logprob),
            bytes: tokens.bytes(other.id).to_vec(),
        });
        let chosen = Candidate {
            token: view.name(output_token.id, || output_token.text.clone()),
            token_id: output_token.id,
            logprob: wire_logprob(logprobs.chosen.logprob),
            bytes: output_token.bytes.clone(),
        };
        Self {
            chosen,
            position: output_token.position.expect("a chat has no echo"),
            entropy: logprobs.entropy.map(f64::from),
            top_logprobs: alternatives.collect(),
        }
    }
}
