//! Settles within the step, on token bytes, where each token belongs and whether the reply ends with it.

use std::sync::Arc;

use super::events::{Finish, Lane};
use super::request::GenerationRequest;
use super::step::{Emitted, Progress};
use crate::sampling::TokenLogprobs;
use crate::text::{StopMatcher, TokenBytes};

pub struct OutputTracker {
    request: Arc<GenerationRequest>,
    token_bytes: Arc<TokenBytes>,
    stops: StopMatcher,
    max_tokens: usize,
    generated: usize,
    strip_next_space: bool,
}

impl OutputTracker {
    pub fn new(request: Arc<GenerationRequest>, choice: usize, token_bytes: Arc<TokenBytes>) -> Self {
        Self {
            stops: StopMatcher::new(request.output.stop_strings.clone()),
            max_tokens: request.max_tokens_of(choice),
            generated: 0,
            strip_next_space: request.output.starts_text && token_bytes.strips_leading_space(),
            request,
            token_bytes,
        }
    }

    /// Adds the next token to `progress`, which must not be finished.
    pub fn push(&mut self, id: u32, logprobs: Option<TokenLogprobs>, progress: &mut Progress) {
        let rules = &self.request.output;
        self.generated += 1;
        if rules.end_ids.contains(&id) {
            progress.finish = Some(Finish::EndOfSequence);
        } else if rules.stop_ids.contains(&id) {
            progress.finish = Some(Finish::StopId(id));
        }
        let hidden = (progress.finish.is_some() && !rules.show_stop)
            || (self.token_bytes.is_special(id) && !rules.show_special_tokens);
        let mut emitted =
            Emitted { id, lane: if hidden { Lane::Other } else { Lane::Content }, hidden_bytes: 0, logprobs };

        let mut cut_bytes = 0;
        if !hidden {
            let bytes = self.token_bytes.bytes(id);
            emitted.hidden_bytes = usize::from(std::mem::take(&mut self.strip_next_space) && bytes.starts_with(b" "));
            let found = self.stops.push(&bytes[emitted.hidden_bytes..]);
            if let Some(found) = found.filter(|_| self.generated > self.request.sampling.min_tokens) {
                cut_bytes = found.bytes_after + if rules.show_stop { 0 } else { found.text.len() };
                progress.finish = Some(Finish::StopString(found.text));
            }
        }
        if self.generated == self.max_tokens {
            progress.finish.get_or_insert(Finish::Length);
        }
        progress.withheld_bytes = if progress.finish.is_some() { cut_bytes } else { self.stops.undecided_bytes() };
        progress.emitted.push(emitted);
    }
}
