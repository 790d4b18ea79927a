//! Assigns each token to a channel and checks the stop conditions. This runs within the step, on the tokens' bytes.

use super::events::{Channel, Finish};
use super::progress::{Emitted, Progress};
use crate::engine::request::ValidRequest;
use crate::sampling::TokenLogprobs;
use crate::text::{Part, Placing, SpecialStop, SpecialStops, StopMatcher, Thinking, TokenBytes};

pub struct NextToken {
    pub id: u32,
    pub was_draft: bool,
    /// If false, a stop id doesn't end the reply.
    pub may_stop: bool,
    pub logprobs: Option<TokenLogprobs>,
}

impl NextToken {
    pub fn resumed(id: u32, may_stop: bool) -> Self {
        Self { id, was_draft: false, may_stop, logprobs: None }
    }
}

pub struct OutputTracker {
    stops: StopMatcher,
    special_stops: SpecialStops,
    max_tokens: usize,
    generated: usize,
    thinking: Thinking,
    at_text_start: bool,
}

impl OutputTracker {
    pub fn new(request: &ValidRequest, choice: usize, token_bytes: &TokenBytes) -> Self {
        Self {
            stops: StopMatcher::new(request.output_rules.stop_strings.clone()),
            special_stops: SpecialStops::new(request.output_rules.stop_strings.clone()),
            max_tokens: request.max_tokens_of(choice),
            generated: 0,
            thinking: request.thinking_of(choice, token_bytes),
            at_text_start: request.output_rules.starts_text,
        }
    }

    /// Adds the next token to `progress`, which must not be finished.
    pub fn push(
        &mut self,
        request: &ValidRequest,
        token_bytes: &TokenBytes,
        token: NextToken,
        progress: &mut Progress,
    ) {
        let NextToken { id, was_draft, may_stop, logprobs } = token;
        let rules = &request.output_rules;
        self.generated += 1;
        if rules.end_ids.contains(&id) {
            progress.finish = Some(Finish::EndOfSequence);
        } else if may_stop && rules.stop_ids.contains(&id) {
            progress.finish = Some(Finish::StopId(id));
        }
        let hidden = (progress.finish.is_some() && !rules.show_stop)
            || (token_bytes.is_special(id) && !rules.show_special_tokens);
        let Placing { part, skipped_bytes, retracted_bytes } = self.thinking.place(id, hidden, token_bytes);
        let channel = match part {
            Part::Answer if !hidden => Channel::Content,
            Part::Reasoning if !hidden => Channel::Reasoning,
            _ => Channel::Other,
        };
        let mut emitted = Emitted { id, channel, was_draft, hidden_bytes: 0, retracted_bytes, logprobs };

        let mut cut_bytes = 0;
        let mut bytes = token_bytes.bytes(id);
        if channel != Channel::Other {
            let shown = token_bytes.shown_bytes(id, &mut self.at_text_start);
            emitted.hidden_bytes = skipped_bytes.max(bytes.len() - shown.len());
            bytes = &bytes[emitted.hidden_bytes..];
        }
        if channel == Channel::Reasoning {
            // Stop strings apply only to the answer. A match can't lie in the reasoning or span it.
            self.stops.reset();
            self.special_stops.reset();
        } else if channel == Channel::Content || (token_bytes.is_special(id) && progress.finish.is_none()) {
            let plain = if channel == Channel::Content { self.stops.push(bytes) } else { None };
            let plain = plain.map(|found| SpecialStop {
                shown_bytes: found.text.len(),
                bytes_after: found.bytes_after,
                text: found.text,
            });
            let found = plain.or(self.special_stops.push(bytes, channel == Channel::Other));
            if let Some(found) = found.filter(|_| self.generated > request.sampling.min_tokens) {
                cut_bytes = found.bytes_after + if rules.show_stop { 0 } else { found.shown_bytes };
                progress.finish = Some(Finish::StopString(found.text));
            }
        }
        if self.generated == self.max_tokens {
            progress.finish.get_or_insert(Finish::Length);
        }
        progress.withheld_bytes = if progress.finish.is_some() {
            cut_bytes
        } else {
            self.stops.undecided_bytes().max(self.special_stops.undecided_bytes())
        };
        progress.withheld_reasoning_bytes = self.thinking.closing_match().map_or(0, |found| found.0);
        progress.emitted.push(emitted);
    }
}
