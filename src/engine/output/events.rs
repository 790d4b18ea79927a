//! What a request gets back, for a wire format to translate.

use std::sync::Arc;

use crate::chat::tool_calls::ToolCall;
use crate::engine::version::{VersionSpans, WeightVersion};
use crate::sampling::TokenLogprobs;

/// Which text a generated token belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Channel {
    Content,
    Reasoning,
    /// The token is in neither text: it ends the sequence, or is part of a marker, a tool call or the stop string.
    Other,
}

/// One generated token, or one of an echoed prompt.
#[derive(Debug)]
pub struct OutputToken {
    pub id: u32,
    /// The token's index among the generated tokens, or `None` for a token of the prompt.
    pub position: Option<usize>,
    pub channel: Channel,
    pub was_draft: bool,
    /// The token's raw bytes, less any that are cut from its channel's text.
    pub bytes: Vec<u8>,
    /// The text that the token completes, which may be empty. In [`Channel::Other`], this is the token's label.
    pub text: String,
    /// A prompt token's logprobs are in its [`PromptReport`] instead.
    pub logprobs: Option<TokenLogprobs>,
}

/// What one scored row of a prompt gives.
#[derive(Debug, Default)]
pub struct PromptScore {
    /// The record of the next prompt token, if the request asks for prompt logprobs.
    pub logprobs: Option<TokenLogprobs>,
    /// The logprobs of the row's own token ids, or else its pooled values.
    pub values: Vec<f32>,
    /// The row's likeliest token, if the row has token ids of its own. A tie goes to the lower id.
    pub best_id: Option<u32>,
}

/// What a reply says about a prompt. All choices of the prompt share it.
#[derive(Debug, Default)]
pub struct PromptReport {
    /// The position of the first scored row.
    pub first_scored: usize,
    pub scores: Vec<PromptScore>,
    /// With `echo`, these tokens come before each choice's own. If the prompt ends inside a UTF-8 character, the tokens
    /// of that character are sent with each choice instead, since their text depends on what follows.
    pub echoed: Vec<OutputToken>,
}

impl PromptReport {
    /// Returns the logprobs of the prompt token at `position`, if the row before it was scored.
    pub fn logprobs_at(&self, position: usize) -> Option<&TokenLogprobs> {
        self.scores.get(position.checked_sub(self.first_scored + 1)?)?.logprobs.as_ref()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    Length,
    EndOfSequence,
    StopId(u32),
    StopString(String),
    /// The reply was aborted through the engine's controls, as an RL trainer does.
    Abort,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct ChoiceUsage {
    pub cached_tokens: usize,
    /// The count leaves out the tokens that the choice resumes after.
    pub generated_tokens: usize,
    pub accepted_drafts: usize,
    pub rejected_drafts: usize,
    /// The numbers of accepted and rejected tokens of the request's predicted output.
    pub prediction: Option<[usize; 2]>,
}

/// The output of the tokens that a choice resumes after. A reply leaves it out, since an earlier reply has had it.
#[derive(Debug, Default)]
pub struct ResumedOutput {
    pub tokens: Vec<OutputToken>,
    /// The tool calls that end within those tokens.
    pub calls: Vec<ToolCall>,
}

/// The next part of one choice's output. It ends on a character boundary, and no later stop string can remove any of
/// it.
#[derive(Debug, Default)]
pub struct Delta {
    pub choice: usize,
    pub is_first: bool,
    /// The first delta has the report, if the request asks for an echo or for prompt scores.
    pub prompt: Option<Arc<PromptReport>>,
    pub output_tokens: Vec<OutputToken>,
    /// The tool calls, or their parts, that are new in this delta.
    pub calls: Vec<ToolCall>,
    /// The number of tool calls in the choice so far.
    pub call_count: usize,
    /// How many of those calls end within the resumed tokens.
    pub resumed_call_count: usize,
    /// The resumed output that has become final since the last delta. It precedes all of the choice's own tokens.
    pub resumed: ResumedOutput,
    pub finish: Option<Finish>,
    /// The choice's token counts so far, including those of earlier deltas.
    pub usage: ChoiceUsage,
    /// The version of the weights that the choice's latest token was sampled from.
    pub version: Option<Arc<WeightVersion>>,
    /// Only the last delta has `versions` and `routed_experts`, and they cover the whole choice.
    pub versions: VersionSpans,
    pub routed_experts: Vec<u8>,
}

impl Delta {
    /// Yields the echoed prompt tokens, and then the choice's own tokens.
    pub fn all_output_tokens(&self) -> impl Iterator<Item = &OutputToken> {
        self.prompt.iter().flat_map(|prompt| &prompt.echoed).chain(&self.output_tokens)
    }

    /// Returns the logprobs of the token at `index` of [`Self::all_output_tokens`].
    pub fn logprobs_at(&self, index: usize) -> Option<&TokenLogprobs> {
        let echoed = self.prompt.as_ref().map_or(0, |prompt| prompt.echoed.len());
        match index.checked_sub(echoed).map(|own| &self.output_tokens[own]) {
            Some(output_token) if output_token.position.is_some() => output_token.logprobs.as_ref(),
            _ => self.prompt.as_ref()?.logprobs_at(index),
        }
    }

    pub fn text(&self, channel: Channel) -> String {
        self.all_output_tokens()
            .filter(|output_token| output_token.channel == channel)
            .map(|output_token| output_token.text.as_str())
            .collect()
    }

    pub fn generated_ids(&self) -> Vec<u32> {
        self.output_tokens
            .iter()
            .filter(|output_token| output_token.position.is_some())
            .map(|output_token| output_token.id)
            .collect()
    }

    pub fn append(&mut self, later: Self) {
        if later.is_first {
            *self = later;
            return;
        }
        // Every field is named, so that the compiler asks how a new one is joined.
        let Self {
            choice: _,
            is_first: _,
            prompt: _,
            output_tokens,
            calls,
            call_count,
            resumed_call_count,
            resumed,
            finish,
            usage,
            version,
            versions,
            routed_experts,
        } = later;
        self.output_tokens.extend(output_tokens);
        for call in calls {
            match self.calls.iter_mut().rfind(|earlier| earlier.index == call.index) {
                Some(earlier) => earlier.arguments += &call.arguments,
                None => self.calls.push(call),
            }
        }
        self.finish = finish;
        self.usage = usage;
        self.call_count = call_count;
        self.resumed_call_count = resumed_call_count;
        self.resumed.tokens.extend(resumed.tokens);
        self.resumed.calls.extend(resumed.calls);
        self.version = version;
        self.versions = versions;
        self.routed_experts = routed_experts;
    }
}
