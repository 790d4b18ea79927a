//! Turns the steps' progress for one request into deltas of text, and counts the memory that they take.

use std::sync::Arc;

use super::call_splitter::CallSplitter;
use super::events::{ChoiceUsage, Delta, Finish, OutputToken, PromptReport, PromptScore, ResumedOutput};
use super::failure::Failure;
use super::progress::Progress;
use super::tracker::{NextToken, OutputTracker};
use super::transcript::Transcript;
use crate::chat::tool_calls::{TextEnd, ToolCall};
use crate::engine::request::{
    ValidRequest, output_token_bytes, record_bytes, routed_expert_bytes, score_bytes, text_bytes,
};
use crate::engine::version::{VersionSpans, WeightVersion};
use crate::text::TokenBytes;

struct Choice {
    transcript: Transcript,
    splitter: CallSplitter,
    scored_positions: usize,
    /// The prompt's report. It is held from the end of this choice's prefill until its first delta is sent.
    report: Option<Arc<PromptReport>>,
    usage: ChoiceUsage,
    versions: VersionSpans,
    routed_experts: Vec<u8>,
    has_begun: bool,
    has_sent: bool,
    /// The resumed output that is final, and waits for the choice's next delta.
    resumed: ResumedOutput,
}

impl Choice {
    fn new(resumed_tokens: usize) -> Self {
        Self {
            transcript: Transcript::default(),
            splitter: CallSplitter::new(resumed_tokens),
            scored_positions: 0,
            report: None,
            usage: ChoiceUsage::default(),
            versions: VersionSpans::default(),
            routed_experts: Vec::new(),
            has_begun: false,
            has_sent: false,
            resumed: ResumedOutput::default(),
        }
    }

    /// Moves the output of the first `resumed_tokens` tokens out of the two lists.
    fn set_resumed_aside(&mut self, resumed_tokens: usize, tokens: &mut Vec<OutputToken>, calls: &mut Vec<ToolCall>) {
        let is_resumed = |token: &mut OutputToken| token.position.is_some_and(|position| position < resumed_tokens);
        let resumed_calls = self.splitter.resumed_call_count();
        self.resumed.tokens.extend(tokens.extract_if(.., is_resumed));
        self.resumed.calls.extend(calls.extract_if(.., |call| call.index < resumed_calls));
    }
}

/// The state that a prompt's choices share. With the same weights, every choice computes bit-identical prompt logprobs,
/// so only the first record for each position is kept.
#[derive(Default)]
struct SharedPrompt {
    /// The weights that the scores are from.
    version: Option<Arc<WeightVersion>>,
    scores: Vec<PromptScore>,
    /// The scores move into this report once they are complete. It is dropped when every choice has sent it.
    report: Option<Arc<PromptReport>>,
    scored_positions: usize,
    choices_sent: usize,
    held_bytes: usize,
}

pub struct SizedDelta {
    pub delta: Delta,
    /// The memory that is free once this delta and those before it are dropped.
    pub bytes: usize,
}

pub struct ReplyBuilder {
    request: Arc<ValidRequest>,
    token_bytes: Arc<TokenBytes>,
    choices: Vec<Choice>,
    prompts: Vec<SharedPrompt>,
    /// The memory that the choices and prompts hold together.
    held_bytes: usize,
    unfinished: usize,
}

impl ReplyBuilder {
    pub fn new(request: Arc<ValidRequest>, token_bytes: Arc<TokenBytes>) -> Self {
        let choices = (0..request.choices()).map(|index| Choice::new(request.resumed_tokens_of(index).len())).collect();
        let prompts = request.prompts.iter().map(|_| SharedPrompt::default()).collect();
        Self { unfinished: request.choices(), request, token_bytes, choices, prompts, held_bytes: 0 }
    }

    pub fn is_finished(&self) -> bool {
        self.unfinished == 0
    }

    /// Returns the memory of all that has yet to go into a delta.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Returns the next delta of the choice at `index`, or `None` while it has nothing final to send.
    pub fn push(&mut self, index: usize, mut progress: Progress) -> Result<Option<SizedDelta>, Failure> {
        if !progress.prompt_scores.is_empty() && progress.first_scored == 0 {
            self.restart_scores(index, &progress.version);
        }
        self.add_scores(index, std::mem::take(&mut progress.prompt_scores));
        let is_aborted = progress.finish == Some(Finish::Abort);
        if !is_aborted {
            self.choices[index].usage = progress.usage;
        }
        if !progress.is_past_prompt() {
            return Ok(None);
        }
        // A choice that is aborted during prefill reports neither an echo nor prompt logprobs.
        let had_begun = std::mem::replace(&mut self.choices[index].has_begun, true);
        self.choices[index].versions.push(&progress.version, progress.emitted.len());
        if !had_begun && !is_aborted {
            self.begin(index)?;
            self.prepend_resumed(index, &mut progress);
        }

        let request = &self.request;
        let tokens = &*self.token_bytes;
        let choice = &mut self.choices[index];
        self.held_bytes += progress.reply_bytes(tokens);
        choice.routed_experts.append(&mut progress.routed_experts);
        let mut output_tokens = choice.transcript.push(&mut progress, tokens);
        let mut calls = Vec::new();
        if let Some(reader) = &request.output_rules.calls {
            let end = match progress.finish {
                None => TextEnd::Open,
                Some(Finish::Length | Finish::Abort) => TextEnd::Cut,
                Some(_) => TextEnd::Whole,
            };
            (output_tokens, calls) = choice.splitter.push(reader, output_tokens, end, tokens);
        }
        choice.set_resumed_aside(request.resumed_tokens_of(index).len(), &mut output_tokens, &mut calls);
        self.unfinished -= usize::from(progress.finish.is_some());

        let shared = &mut self.prompts[index / request.choices_per_prompt];
        // An echo is sent whole, so it waits if it ends inside a character.
        let prompt_tokens = request.prompt_of(index).len();
        let echoes = choice.report.as_ref().is_some_and(|report| report.echoed.len() == prompt_tokens);
        if output_tokens.is_empty() && calls.is_empty() && progress.finish.is_none() && !echoes {
            return Ok(None);
        }
        let is_first = !std::mem::replace(&mut choice.has_sent, true);
        let resumed = std::mem::take(&mut choice.resumed);
        let mut bytes = resumed
            .tokens
            .iter()
            .chain(&output_tokens)
            .map(|output_token| size_of_output_token(output_token, tokens))
            .sum();
        shared.choices_sent += usize::from(is_first);
        if is_first && shared.choices_sent == request.choices_per_prompt {
            shared.report = None;
            bytes += std::mem::take(&mut shared.held_bytes);
        }
        let mut delta = Delta {
            choice: index,
            is_first,
            prompt: choice.report.take(),
            output_tokens,
            calls,
            call_count: choice.splitter.call_count(),
            resumed_call_count: choice.splitter.resumed_call_count(),
            resumed,
            finish: progress.finish,
            usage: choice.usage,
            version: choice.versions.0.last().map(|(version, _)| Arc::clone(version)),
            ..Delta::default()
        };
        if delta.finish.is_some() {
            bytes += routed_expert_bytes(choice.routed_experts.len());
            delta.versions = std::mem::take(&mut choice.versions);
            delta.routed_experts = std::mem::take(&mut choice.routed_experts);
        }
        self.held_bytes -= bytes;
        Ok(Some(SizedDelta { delta, bytes }))
    }

    /// Puts the choice's resumed tokens before those of its first step. The text of the new tokens may depend on them,
    /// through a character, a stop string, a marker or a tool call that has begun.
    fn prepend_resumed(&self, index: usize, progress: &mut Progress) {
        let resumed = self.request.resumed_tokens_of(index);
        if resumed.is_empty() {
            return;
        }
        let mut tracker = OutputTracker::new(&self.request, index, &self.token_bytes);
        let mut earlier = Progress::new(&progress.version);
        // Validation has shown that only the last of them can end the reply, and the step says whether it did.
        let has_ended = progress.emitted.is_empty();
        for (position, &id) in resumed.iter().enumerate() {
            let may_stop = has_ended && position + 1 == resumed.len();
            tracker.push(&self.request, &self.token_bytes, NextToken::resumed(id, may_stop), &mut earlier);
        }
        if has_ended {
            progress.withheld_bytes = earlier.withheld_bytes;
        }
        progress.emitted.splice(..0, earlier.emitted);
    }

    /// Restarts the choice's count of prompt logprobs. If the shared logprobs come from other weights, they are dropped
    /// too.
    fn restart_scores(&mut self, index: usize, version: &Arc<WeightVersion>) {
        let choice = &mut self.choices[index];
        let shared = &mut self.prompts[index / self.request.choices_per_prompt];
        choice.scored_positions = 0;
        let previous = shared.version.replace(Arc::clone(version));
        if previous.is_some_and(|old| !old.agrees_with(version, &self.request)) {
            shared.scores = Vec::new();
            shared.report = None;
            shared.scored_positions = 0;
            self.held_bytes -= std::mem::take(&mut shared.held_bytes);
        }
    }

    fn add_scores(&mut self, index: usize, records: Vec<PromptScore>) {
        let choice = &mut self.choices[index];
        let shared = &mut self.prompts[index / self.request.choices_per_prompt];
        let known = shared.scored_positions.saturating_sub(choice.scored_positions).min(records.len());
        let bytes: usize = records[known..].iter().map(score_bytes).sum();
        self.held_bytes += bytes;
        shared.held_bytes += bytes;
        choice.scored_positions += records.len();
        shared.scored_positions += records.len() - known;
        shared.scores.extend(records.into_iter().skip(known));
    }

    /// Completes the prompt's report, if this choice is the first to get past the prompt, and starts the choice's text.
    fn begin(&mut self, index: usize) -> Result<(), Failure> {
        let request = &self.request;
        let tokens = &*self.token_bytes;
        let choice = &mut self.choices[index];
        let shared = &mut self.prompts[index / request.choices_per_prompt];
        let prompt = &request.prompts[index / request.choices_per_prompt];
        let scored = request.scored_positions(index);
        if choice.scored_positions != scored.len() {
            return Err(Failure::PromptRecords);
        }
        let echo = request.output_rules.echo;
        if shared.report.is_none() && (echo || request.outputs.prompt_scores.is_some()) {
            let echoed = if echo { Transcript::echo(prompt, tokens) } else { Vec::new() };
            let bytes = text_bytes(&prompt.tokens()[..echoed.len()], tokens);
            self.held_bytes += bytes;
            shared.held_bytes += bytes;
            let scores = std::mem::take(&mut shared.scores);
            shared.report = Some(Arc::new(PromptReport { first_scored: scored.start, scores, echoed }));
        }
        choice.report = shared.report.clone();
        let echoed = shared.report.as_ref().map_or(0, |report| report.echoed.len());
        if echo && echoed < prompt.tokens().len() {
            self.held_bytes += text_bytes(&prompt.tokens()[echoed..], tokens);
            choice.transcript = Transcript::after_echo(prompt, echoed, tokens);
        }
        Ok(())
    }
}

fn size_of_output_token(output_token: &OutputToken, tokens: &TokenBytes) -> usize {
    output_token_bytes(tokens.bytes(output_token.id).len()) + output_token.logprobs.as_ref().map_or(0, record_bytes)
}
